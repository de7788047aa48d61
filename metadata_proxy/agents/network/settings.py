"""The network agent's options, checked and frozen. The built-in mode reads most of them too."""

import os
from dataclasses import dataclass
from pathlib import Path

from oslo_config import cfg

from metadata_proxy.agents.settings import call_seconds, parse_dhcp_settings, required_int
from metadata_proxy.config import dhcp_options
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import required
from metadata_proxy.privileged import interface_drivers
from metadata_proxy.protocols.dhcp.policy import DhcpSettings
from metadata_proxy.protocols.metadata.rate_limit import RateLimit

_STOCK_DRIVER = "neutron.agent.linux.dhcp.Dnsmasq"
_INTERFACE_DRIVERS = {
    "neutron.agent.linux.interface.OVSInterfaceDriver": interface_drivers.OPENVSWITCH,
    "neutron.agent.linux.interface.BridgeInterfaceDriver": interface_drivers.LINUXBRIDGE,
    "neutron.agent.linux.interface.NullDriver": interface_drivers.NULL,
}


@dataclass(frozen=True)
class DnsmasqOptions:
    config_file: str = ""
    forwarders: tuple[str, ...] = ()
    local_resolv: bool = False
    log_folder: str = ""
    txt_record: str = ""
    lease_max: int = 2**24


@dataclass(frozen=True)
class HaproxyOptions:
    folder: Path
    pid_folder: Path
    socket: str
    user: str
    group: str
    timeouts: tuple[tuple[str, int], ...]
    rate_limit: RateLimit | None

    def config_file(self, network_id: str) -> Path:
        return self.folder / f"{network_id}.conf"

    def pid_file(self, network_id: str) -> Path:
        return self.pid_folder / f"{network_id}.pid.haproxy"


@dataclass(frozen=True)
class DnsmasqSettings:
    dhcp_settings: DhcpSettings
    folder: Path
    driver: interface_drivers.InterfaceDriver
    dnsmasq: DnsmasqOptions
    haproxy: HaproxyOptions
    kill_scripts: str
    calls_at_once: int
    call_seconds: float
    longest_call_seconds: float
    retry_seconds: float
    audit_seconds: float


def parse(conf: cfg.ConfigOpts) -> DnsmasqSettings:
    if conf.dhcp_driver != _STOCK_DRIVER:
        raise ConfigError(f"dhcp_driver {conf.dhcp_driver} is not supported; only {_STOCK_DRIVER}")
    return DnsmasqSettings(
        dhcp_settings=parse_dhcp_settings(conf),
        folder=Path(os.path.abspath(required(conf, "dhcp_confs"))),
        driver=_driver(conf),
        dnsmasq=DnsmasqOptions(
            config_file=(conf.dnsmasq_config_file or "").strip(),
            forwarders=tuple(filter(None, conf.dnsmasq_dns_servers)),
            local_resolv=bool(conf.dnsmasq_local_resolv),
            log_folder=conf.dnsmasq_base_log_dir or "",
            txt_record=conf.dnsmasq_txt_record or "",
            lease_max=required_int(conf, "dnsmasq_lease_max"),
        ),
        haproxy=_haproxy(conf),
        kill_scripts=conf.agent.kill_scripts_path or "",
        calls_at_once=required_int(conf, "num_sync_threads"),
        call_seconds=call_seconds(conf),
        longest_call_seconds=required_int(conf, "rpc_response_max_timeout"),
        retry_seconds=max(1, required_int(conf, "resync_interval")),
        audit_seconds=required_int(conf.agent, "check_child_processes_interval"),
    )


def _driver(conf: cfg.ConfigOpts) -> interface_drivers.InterfaceDriver:
    name = required(conf, "interface_driver")
    kind = _INTERFACE_DRIVERS.get(name, name)
    if kind not in _INTERFACE_DRIVERS.values():
        raise ConfigError(
            f"interface_driver {name} is not supported; choose from "
            f"{', '.join(_INTERFACE_DRIVERS.values())}"
        )
    if kind != interface_drivers.OPENVSWITCH:
        return interface_drivers.InterfaceDriver(kind, veth=kind == interface_drivers.LINUXBRIDGE)
    ovs = conf.ovs
    vsctl = [
        f"--db={required(ovs, 'ovsdb_connection')}",
        f"--timeout={required_int(ovs, 'ovsdb_timeout')}",
    ]
    if ovs.ovsdb_connection.startswith("ssl:"):
        files = {
            "private-key": ovs.ssl_key_file,
            "certificate": ovs.ssl_cert_file,
            "ca-cert": ovs.ssl_ca_cert_file,
        }
        if not all(files.values()):
            raise ConfigError(
                "an ssl: ovsdb_connection needs ssl_key_file, ssl_cert_file and ssl_ca_cert_file"
            )
        vsctl += [f"--{flag}={path}" for flag, path in files.items()]
    bridge = required(ovs, "integration_bridge")
    return interface_drivers.InterfaceDriver(kind, bool(conf.ovs_use_veth), bridge, tuple(vsctl))


def _haproxy(conf: cfg.ConfigOpts) -> HaproxyOptions:
    limits, rate_limit = conf.metadata_rate_limiting, None
    if limits.rate_limit_enabled:
        if len(set(limits.ip_versions)) != 1:
            raise ConfigError("[metadata_rate_limiting] ip_versions must be either 4 or 6")
        base, burst = (
            (
                required_int(limits, f"{kind}_window_duration"),
                required_int(limits, f"{kind}_query_rate_limit"),
            )
            for kind in ("base", "burst")
        )
        rate_limit = RateLimit(limits.ip_versions[0], base, burst)
    return HaproxyOptions(
        folder=Path(os.path.abspath(required(conf, "state_path")), "ns-metadata-proxy"),
        pid_folder=Path(os.path.abspath(required(conf, "external_pids"))),
        socket=os.path.abspath(required(conf, "metadata_proxy_socket")),
        user=conf.metadata_proxy_user or str(os.geteuid()),
        group=conf.metadata_proxy_group or str(os.getegid()),
        timeouts=tuple(
            (
                name.removeprefix("timeout_").replace("_", "-"),
                required_int(conf.metadata_haproxy, name),
            )
            for name in (option.dest for option in dhcp_options.HAPROXY)
        ),
        rate_limit=rate_limit,
    )
