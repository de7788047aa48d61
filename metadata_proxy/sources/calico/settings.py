"""Read and check the options that say how to reach etcd."""

import ssl
from dataclasses import dataclass, field

from oslo_config import cfg

from metadata_proxy.config import tls
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required, required_number


@dataclass(frozen=True)
class EtcdSettings:
    hosts: tuple[str, ...]
    port: int
    timeout: float = 60
    tls: ssl.SSLContext | None = None
    username: str = ""
    password: str = field(default="", repr=False)


def parse(conf: cfg.ConfigOpts) -> EtcdSettings:
    group = conf.calico
    if bool(group.etcd_username) != bool(group.etcd_password):
        raise ConfigError("set both etcd_username and etcd_password, or neither")
    return EtcdSettings(
        hosts=tuple(required(group, "etcd_host").split(",")),
        port=int(required(group, "etcd_port")),
        timeout=required_number(group, "etcd_timeout"),
        tls=_tls(group),
        username=group.etcd_username or "",
        password=group.etcd_password or "",
    )


def _tls(group: cfg.ConfigOpts) -> ssl.SSLContext | None:
    if group.etcd_key_file and not group.etcd_cert_file:
        raise ConfigError("etcd_key_file needs etcd_cert_file")
    if not (group.etcd_ca_cert_file or group.etcd_cert_file):
        return None
    context = tls.trusting("etcd_ca_cert_file", group.etcd_ca_cert_file or None)
    if group.etcd_cert_file:
        tls.add_certificate(context, group, "etcd_cert_file", "etcd_key_file")
    return context
