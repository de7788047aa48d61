"""A port's `extra_dhcp_opts`: what each means, and that an invalid one affects no other."""

import pytest
from hypothesis import given, settings

from metadata_proxy.protocols.dhcp import extra_opts, values
from tests.support.dhcp_samples import DUAL, MAC, hostile_option, port

GOOD = ("225", "good", 4)


def read(*options, placed=DUAL):
    return extra_opts.read(port(*placed, options=options))


@pytest.mark.parametrize(
    ("version", "name", "text", "code", "data"),
    [
        (4, "router", "10.0.0.1, 10.0.0.2", 3, b"\x0a\0\0\1\x0a\0\0\2"),
        (4, "router", "", 3, b""),
        (4, "MTU", "9", 26, b"\0\x09"),
        (4, "time-offset", "-1", 2, b"\xff" * 4),
        (4, "T1", "10m", 58, (600).to_bytes(4)),
        (4, "bootfile-name", "10.0.0.1", 67, b"10.0.0.1"),
        (4, "domain-search", "a.b,c", 119, b"\1a\1b\0\1c\0"),
        (4, "121", "10.9.0.0/16,10.0.0.9", 121, b"\x10\x0a\x09\x0a\0\0\x09"),
        (4, "224", "300", 224, b"\1\x2c"),
        (4, "224", "7i", 224, b"\0\0\0\7"),
        (4, "224", "1:a:FF", 224, b"\1\x0a\xff"),
        (4, "224", '"1:2"', 224, b"1:2"),
        (4, "224", r'"a\"b\n"', 224, b'a"b\n'),
        (6, "dns-server", "[::1],::2", 23, (1).to_bytes(16) + (2).to_bytes(16)),
        (6, "ntp-server", "[::1]", 56, b"\0\1\0\x10" + (1).to_bytes(16)),
        (6, "bootfile-param", "a,bc", 60, b"\0\1a\0\2bc"),
    ],
)
def test_option_values_are_parsed_into_bytes(version, name, text, code, data):
    [option] = read((name, text, version)).options
    assert (option.version, option.code, option.value.data) == (version, code, data)


@pytest.mark.parametrize(
    ("name", "text", "reason"),
    [
        ("router", "10.0.0.1\n", "control character"),
        ("router\n3", "10.0.0.1", "control character"),
        ("router", "gateway", "IPv4 addresses"),
        ("no-such", "1", "no such option"),
        ("256", "1", "no such option"),
        ("54", "10.0.0.9", "only the server"),
        ("encap:175,1", "1", "name is not valid"),
        ("default-ttl", "256", "does not fit"),
        ("121", "10.0.0.0/33,10.0.0.1", "prefix length"),
        ("224", 'a"b', "quotes"),
        ("224", "é" * 128, "255 bytes"),
        ("224", "a" * 256, "too long"),
        ("bootfile-name", "", "needs a value"),
        ("client-id", "a,ignore", "client id"),
        ("client-id", "*", "client id"),
        ("61", "01:fa:16:3e:00:00:02", "another MAC"),
    ],
)
def test_bad_option_is_skipped_with_its_reason(name, text, reason):
    found = read((name, text, 4), GOOD)
    assert (found.options, found.client_id) == (read(GOOD).options, b"")
    [said] = found.skipped
    assert reason in said


def test_tags_are_parsed_from_the_option_name():
    [option] = read(("tag:!ipxe,tag:efi,67", "a", 4)).options
    assert (option.code, option.tags) == (67, ("!ipxe", "efi"))


@pytest.mark.parametrize(
    ("text", "data"), [("blade-7", b"blade-7"), (f"01:{MAC}", b"\1\xfa\x16\x3e\0\0\1")]
)
def test_client_ids_are_parsed_and_validated(text, data):
    assert read(("client-id", text, 4)) == extra_opts.ExtraDhcpOpts(client_id=data)


def test_option_needs_an_address_of_its_family():
    assert read(("23", "[::1]", 6), placed=DUAL[:1]) == extra_opts.ExtraDhcpOpts()


def test_number_of_options_is_bounded():
    found = read(*[GOOD] * (extra_opts.MAX_OPTIONS + 1))
    assert (len(found.options), len(found.skipped)) == (extra_opts.MAX_OPTIONS, 1)


@settings(max_examples=500)
@given(hostile_option)
def test_any_option_is_accepted_or_skipped_without_affecting_others(option):
    found = read(option, GOOD)
    assert found.options[-1:] == read(GOOD).options
    assert len(found.options[:-1]) + len(found.skipped) + bool(found.client_id) == 1
    assert "".join(found.skipped).isprintable()
    for taken in found.options:
        assert values.read(taken.version, taken.code, taken.value.spelling).data == taken.value.data
