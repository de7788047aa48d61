from metadata_proxy.demo.dhcp_client import parse_routes


def test_a_routes_destination_has_only_its_significant_bytes():
    value = bytes([32, 192, 0, 2, 9, 10, 0, 0, 2, 9, 10, 128, 10, 0, 0, 3, 0, 10, 0, 0, 1])
    assert parse_routes(value) == (
        ("192.0.2.9/32", "10.0.0.2"),
        ("10.128.0.0/9", "10.0.0.3"),
        ("0.0.0.0/0", "10.0.0.1"),
    )
