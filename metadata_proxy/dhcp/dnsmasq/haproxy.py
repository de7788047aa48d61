"""A namespace's haproxy, which tells the metadata agent where a guest's request came from."""

import logging
import shlex
import time
from pathlib import Path

from metadata_proxy.dhcp import disk
from metadata_proxy.dhcp.dnsmasq import layout
from metadata_proxy.dhcp.dnsmasq.process import Identity, Process, Watch
from metadata_proxy.dhcp.dnsmasq.settings import Haproxy, RateLimit
from metadata_proxy.forms import METADATA_V4, METADATA_V6
from metadata_proxy.privileged import daemons

LOG = logging.getLogger(__name__)

_PORT = 80
_LISTEN_SECONDS, _ANSWER_SECONDS = 10, 5
# haproxy answers this itself, and neither logs nor counts it.
_PROBE = "/metadata-proxy-probe"


def config(
    own: Haproxy, network_id: str, asks_as: tuple[str, str], pid_file: Path, v6_device: str | None
) -> str:
    kind, value = asks_as
    other = "Router" if kind == "Network" else "Network"
    sections = {
        "global": [
            "daemon",
            f"pidfile {shlex.quote(str(pid_file))}",
            f"{'uid' if own.user.isdecimal() else 'user'} {own.user}",
            f"{'gid' if own.group.isdecimal() else 'group'} {own.group}",
            "log /dev/log local0 info",
            f"log-tag haproxy-metadata-proxy-{network_id}",
            "maxconn 1024",
            "nbthread 2",
        ],
        "defaults": [
            "mode http",
            "log global",
            *(f"option {n}" for n in ("httplog", "dontlognull", "http-server-close", "forwardfor")),
            "retries 3",
            *(f"timeout {name} {seconds}s" for name, seconds in own.timeouts),
        ],
        "listen guests": [
            f"bind {METADATA_V4}:{_PORT}",
            *([f"bind {METADATA_V6}:{_PORT} interface {v6_device}"] if v6_device else []),
            f"monitor-uri {_PROBE}",
            *(_limit_rules(own.rate_limit) if own.rate_limit else []),
            f"http-request del-header X-Neutron-{other}-ID",
            f"http-request set-header X-Neutron-{kind}-ID {value}",
            f"server metadata {shlex.quote(own.socket)}",
        ],
    }
    if limit := own.rate_limit:
        keep = max(limit.base[0], limit.burst[0])
        table = f"stick-table type {'ip' if limit.version == 4 else 'ipv6'} size 10k expire {keep}s"
        for name, (seconds, _) in ("base", limit.base), ("burst", limit.burst):
            sections[f"backend {name}"] = [f"{table} store http_req_rate({seconds}s)"]
    return "".join(
        f"{name}\n" + "".join(f"    {line}\n" for line in lines) for name, lines in sections.items()
    )


def _limit_rules(limit: RateLimit) -> list[str]:
    rules = []
    for counter, (name, (_, most)) in enumerate((("base", limit.base), ("burst", limit.burst))):
        rules.append(f"http-request track-sc{counter} src table {name}")
        rules.append(
            f"http-request deny deny_status 429 if {{ sc_http_req_rate({counter}) gt {most} }}"
        )
    return rules


class Proxy:
    """Its files have the stock agent's names, so that either agent can stop the other's.

    On a metadata network stock uses the router's id, which would collide with the L3 agent's
    files. We keep the network's there too: stock ends a haproxy of that name when it starts.
    """

    def __init__(self, own: Haproxy, network_id: str, kill_scripts: str, watch: Watch) -> None:
        self._own, self._network_id = own, network_id
        self._namespace = layout.namespace(network_id)
        self._file = own.folder / f"{network_id}.conf"
        self._pid_file = own.pid_folder / f"{network_id}.pid.haproxy"
        who = (network_id, self._namespace, "haproxy", str(self._file), self._pid_file, network_id)
        self.process = Process(Identity(*who), kill_scripts, watch)
        self._serving = ""

    def ensure(self, asks_as: tuple[str, str], v6_device: str | None, *, restart: bool) -> None:
        text = config(self._own, self._network_id, asks_as, self._pid_file, v6_device)
        if not restart and self._serving == text and self.process.runs():
            if self._answers():
                return
            LOG.warning("Network %s: haproxy does not answer; restarting it", self._network_id)
            restart = True
        self._serving = ""
        if restart or disk.read(self._file) != text or not self.process.find():
            self.remove()
            disk.make_folder(self._own.folder)
            disk.make_folder(self._own.pid_folder)
            disk.write(self._file, text)
            self.process.start(["-f", str(self._file)])
        deadline = time.monotonic() + _LISTEN_SECONDS
        while not self._answers():
            if time.monotonic() > deadline or not self.process.runs():
                self.remove()
                raise OSError("haproxy was started but does not answer; see its log in syslog")
            time.sleep(0.05)
        self._serving = text

    def _answers(self) -> bool:
        return daemons.answers_http(self._namespace, METADATA_V4, _PORT, _PROBE, _ANSWER_SECONDS)

    def remove(self) -> None:
        """The config is written before a start and removed after a stop, so it marks both."""
        if self._file.exists() or self.process.pid:
            self.process.stop()
            self._file.unlink(missing_ok=True)
