"""The option names that `extra_dhcp_opts` accepts, and the kind of value that each takes.

The names are dnsmasq's (`dnsmasq --help dhcp`), since Neutron's API defines none of its own.
"""

import enum


class ValueKind(enum.Enum):
    """The type of an option's value. For an integer type, the value is its length in bytes."""

    BYTE = 1
    SHORT = 2
    LONG = 4
    ANY = "any"
    ADDRESSES = "addresses"
    TEXT = "text"
    TEXTS = "texts"
    DOMAINS = "domains"
    SECONDS = "seconds"


_V4 = {
    ValueKind.ADDRESSES: """
        netmask=1 router=3 dns-server=6 log-server=7 lpr-server=9 swap-server=16 policy-filter=21
        broadcast=28 router-solicitation=32 static-route=33 nis-server=41 ntp-server=42
        netbios-ns=44 netbios-dd=45 x-windows-fs=48 x-windows-dm=49 nis+-server=65
        mobile-ip-home=68 smtp-server=69 pop3-server=70 nntp-server=71 irc-server=74
        tftp-server-address=150 server-ip-address=255""",
    ValueKind.TEXT: """
        hostname=12 domain-name=15 root-path=17 extension-path=18 nis-domain=40 nis+-domain=64
        tftp-server=66 bootfile-name=67 posix-timezone=100 tzdb-timezone=101""",
    ValueKind.BYTE: """
        ip-forward-enable=19 non-local-source-routing=20 default-ttl=23 all-subnets-local=27
        router-discovery=31 trailer-encapsulation=34 ethernet-encap=36 tcp-ttl=37
        netbios-nodetype=46""",
    ValueKind.SHORT: "boot-file-size=13 max-datagram-reassembly=22 mtu=26 client-arch=93",
    ValueKind.LONG: "time-offset=2 arp-timeout=35 tcp-keepalive=38 ipv6-only=108",
    ValueKind.SECONDS: "t1=58 t2=59",
    ValueKind.DOMAINS: "domain-search=119",
    ValueKind.ANY: """
        vendor-encap=43 netbios-scope=47 vendor-class=60 user-class=77 rapid-commit=80
        client-interface-id=94 client-machine-id=97 sip-server=120 classless-static-route=121
        vendor-id-encap=125""",
}
_V6 = {
    ValueKind.ADDRESSES: "sip-server=22 dns-server=23 nis-server=27 nis+-server=28 sntp-server=31",
    ValueKind.DOMAINS: "sip-server-domain=21 domain-search=24 nis-domain=29 nis+-domain=30",
    ValueKind.SECONDS: "information-refresh-time=32",
    ValueKind.TEXT: "posix-timezone=41 tzdb-timezone=42 bootfile-url=59",
    ValueKind.TEXTS: "bootfile-param=60",
    ValueKind.ANY: "ntp-server=56",
}
_ROWS = [
    (version, name, int(code), kind)
    for version, table in ((4, _V4), (6, _V6))
    for kind, entries in table.items()
    for name, code in (entry.split("=") for entry in entries.split())
]

CODES = {(version, name): code for version, name, code, _ in _ROWS}
KINDS = {(version, code): kind for version, _, code, kind in _ROWS}

# Tenants may not set these options, because they control the DHCP exchange itself.
RESERVED = {
    4: {0, *range(50, 58), 61, 81, 82, 118},
    6: {*range(17), 39},
}
