"""The options of Calico mode. They keep the names and meanings of calico-dhcp-agent's."""

from oslo_config import cfg

from metadata_proxy.config.option_types import HostList

CALICO = [
    cfg.Opt(
        "etcd_host",
        type=HostList(type_name="list of host addresses"),
        default="127.0.0.1",
        help="The host of etcd, or several members of one cluster, separated by commas. Calico's "
        "own programs accept only one host.",
    ),
    cfg.PortOpt("etcd_port", default=2379, min=1, help="The port of etcd's client API."),
    cfg.FloatOpt(
        "etcd_timeout",
        default=60,
        min=1,
        max=3600,
        help="The most seconds that a read of etcd may take. A first try is given at most 10.",
    ),
    cfg.StrOpt(
        "etcd_ca_cert_file",
        help="The CA that has signed etcd's certificate. Default: system CAs. Each of the three "
        "file options turns TLS on.",
    ),
    cfg.StrOpt("etcd_cert_file", help="The TLS client certificate for etcd."),
    cfg.StrOpt("etcd_key_file", help="The private key of etcd_cert_file."),
    cfg.StrOpt("etcd_username", help="The user to log in to etcd as. It needs only read access."),
    cfg.StrOpt("etcd_password", secret=True, help="The password of etcd_username."),
    cfg.StrOpt(
        "openstack_region",
        help="The region of this host, if several OpenStack regions share one etcd. It must equal "
        "the same option on the Neutron server.",
    ),
]
