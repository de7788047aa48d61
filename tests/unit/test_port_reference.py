import pytest

from metadata_proxy.model.port_reference import PortReference, parse

ID, MAC = "621e4a18-6afa-4637-b3a3-fe06dd5e1203", "fa:16:3e:01:02:ab"

READINGS = {
    PortReference(full_id=ID): [ID, ID.upper(), ID.replace("-", ""), f" {ID}\n"],
    PortReference(id_prefix="621e"): ["621e", "621E"],
    PortReference(id_prefix=ID[:8]): [ID[:8], ID[:9]],
    PortReference(id_prefix=ID[:11]): [
        *(kind + ID[:11] for kind in ("", "tap", "TAP", "qvo", "qvb", "qbr", "vhu", "ns-")),
        "621e4a186a",
    ],
    PortReference(address="192.168.100.200"): [
        *("192.168.100.200", "192.168.100.200/24", "::ffff:192.168.100.200")
    ],
    PortReference(address="fd00::a"): [
        "FD00::A",
        "fd00:0:0:0:0:0:0:000a",
        "[fd00::a]",
        "fd00::a/64",
    ],
    PortReference(macs=(MAC,)): [
        *(MAC, MAC.upper(), MAC.replace(":", "-"), "fa:16:3e:1:2:ab", "FA16.3E01.02AB"),
        *("fa16-3e01-02ab", "fa163e-0102ab", "fe80::f816:3eff:fe01:2ab%eth0"),
    ],
    PortReference(macs=(f"fe{MAC[2:]}", MAC)): [f"fe{MAC[2:]}"],
    PortReference(id_prefix="fa163e01-02ab", macs=(MAC,)): ["fa163e0102ab"],
}


@pytest.mark.parametrize(
    ("text", "expected"), [(text, key) for key, texts in READINGS.items() for text in texts]
)
def test_each_spelling_is_read_as_neutron_spells_it(text, expected):
    assert parse(text) == expected


@pytest.mark.parametrize(
    "text", ["", "abc", "web-1", "10.0.0", "10.0.0.256", "tap", "62-1e4a", f"{ID}0", MAC[:-3], "/8"]
)
def test_other_text_is_refused(text):
    with pytest.raises(ValueError, match="is not an instance's or a port's id"):
        parse(text)
