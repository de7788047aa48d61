"""`dnsmasq_txt_record` in the built-in mode. The expected data is what dnsmasq 2.90 serves."""

import pytest

from metadata_proxy.agents.network.builtin import settings as builtin_settings
from metadata_proxy.config.settings import load


@pytest.mark.parametrize(
    ("text", "data"),
    [
        (",one two", b"\x07one two"),
        (', "x,y" , z', b'\x02"x\x03y" \x02 z'),
        ("", b"\x00"),
        pytest.param(
            f",{'q' * 300},,e", b"\xff%b\x2d%b\x00\x01e" % (b"q" * 255, b"q" * 45), id="long"
        ),
    ],
)
def test_the_record_is_split_as_on_dnsmasqs_command_line(tmp_path, text, data):
    (path := tmp_path / "conf").write_text(f"[DEFAULT]\ndnsmasq_txt_record = A.test{text}\n")
    conf = load(["--config-file", str(path), "--config-dir", "/dev/null"], "metadata-proxy").conf
    assert builtin_settings.parse(conf).txt_record == (b"\x01a\x04test\x00", data)
