"""A namespace's haproxy, which tells the metadata agent where a guest's request came from."""

import contextlib
import functools
import logging
import shlex
import time
from pathlib import Path

from metadata_proxy.agents.network import network_plan
from metadata_proxy.agents.network.dnsmasq import programs
from metadata_proxy.agents.network.dnsmasq.daemon import (
    Daemon,
    DaemonSpec,
    ExitWatcher,
    is_diskless,
)
from metadata_proxy.agents.network.dnsmasq.rollout import Restarter, Rollout
from metadata_proxy.agents.network.settings import HaproxyOptions
from metadata_proxy.model.constants import METADATA_V4, METADATA_V6
from metadata_proxy.privileged import daemons
from metadata_proxy.protocols.metadata.rate_limit import RateLimit
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)

_PORT = 80
_START_ATTEMPTS = 3
_LISTEN_SECONDS, _ANSWER_SECONDS = 10, 5
# haproxy answers this itself, and neither logs nor counts it.
_PROBE = "/metadata-proxy-probe"


def config(
    options: HaproxyOptions,
    network_id: str,
    identity_header: tuple[str, str],
    pid_file: Path,
    v6_device: str | None,
) -> str:
    kind, value = identity_header
    other = "Router" if kind == "Network" else "Network"
    sections = {
        "global": [
            "daemon",
            f"pidfile {shlex.quote(str(pid_file))}",
            f"{'uid' if options.user.isdecimal() else 'user'} {options.user}",
            f"{'gid' if options.group.isdecimal() else 'group'} {options.group}",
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
            *(f"timeout {name} {seconds}s" for name, seconds in options.timeouts),
        ],
        "listen guests": [
            f"bind {METADATA_V4}:{_PORT}",
            *([f"bind {METADATA_V6}:{_PORT} interface {v6_device}"] if v6_device else []),
            f"monitor-uri {_PROBE}",
            *(_limit_rules(options.rate_limit) if options.rate_limit else []),
            f"http-request del-header X-Neutron-{other}-ID",
            f"http-request set-header X-Neutron-{kind}-ID {value}",
            f"server metadata {shlex.quote(options.socket)}",
        ],
    }
    if limit := options.rate_limit:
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


def _settings_part(text: str) -> list[str]:
    """Return the config lines that come from the operator's settings, not from the network."""
    return [line for line in text.splitlines() if "bind " not in line and "X-Neutron" not in line]


def _serves(text: str, identity_header: tuple[str, str], v6_device: str | None) -> bool:
    """Return whether a config, ours or the stock agent's, has this header and IPv6 listener."""
    binds = f"{METADATA_V6}:{_PORT} interface {v6_device}" in text
    identity = "set-header X-Neutron-{}-ID {}".format(*identity_header)
    return identity in text and (binds if v6_device else METADATA_V6 not in text)


class HaproxyProcess:
    """One network's haproxy. Its files have the stock agent's names, so either agent can stop it.

    On a metadata network the stock agent names them after the router, which would collide with the
    L3 agent's files. We use the network's ID there too, because the stock agent ends a haproxy of
    that name when it starts.
    """

    def __init__(
        self,
        options: HaproxyOptions,
        network_id: str,
        kill_scripts: str,
        exit_watcher: ExitWatcher,
        rollout: Rollout,
    ) -> None:
        self._options, self._network_id = options, network_id
        self._namespace = network_plan.namespace(network_id)
        self._file, self._pid_file = options.config_file(network_id), options.pid_file(network_id)
        spec = (network_id, self._namespace, "haproxy", str(self._file), self._pid_file, network_id)
        self.process = Daemon(DaemonSpec(*spec), kill_scripts, exit_watcher)
        self.restarter = Restarter(
            rollout, network_id, "haproxy", (options.folder, options.pid_folder)
        )
        # The config text and the program with which haproxy last worked.
        self._text = self._program_digest = ""

    def adopt(self) -> None:
        """Take over from an earlier worker, or from the stock agent."""
        self._text, self._program_digest = disk.read(self._file), programs.digest("haproxy")
        self.process.adopt(expected=bool(self._text))

    def revive(self) -> None:
        """Restart an exited haproxy as it last ran. This needs no Neutron and no writable disk."""
        if self._text and self.process.should_run and not self.process.runs():
            self._start(self._text)

    def ensure(
        self, identity_header: tuple[str, str], v6_device: str | None, *, restart: bool
    ) -> None:
        """Make haproxy serve, or raise OSError. `restart` says that its device was replaced."""
        text = config(self._options, self._network_id, identity_header, self._pid_file, v6_device)
        process, restarter = self.process, self.restarter
        if not process.runs() and process.find():
            self._text = disk.read(self._file)
        urgent = restart or not _serves(self._text, identity_header, v6_device)
        if process.runs() and (urgent or self._needs_restart(text)):
            everywhere = not urgent or _settings_part(text) != _settings_part(self._text)
            anew = functools.partial(self._restart, text)
            if restarter.replace(anew, self._change(text), everywhere=everywhere, urgent=urgent):
                return
        if process.runs() and not self._answers():
            LOG.warning("Network %s: haproxy does not answer; restarting it", self._network_id)
            process.end_all_copies()
        if not process.runs():
            self._recover(text, may_keep_old=_serves(self._text, identity_header, v6_device))
        elif restart and v6_device:
            raise OSError(f"haproxy needs a restart for its new device: {restarter.refusal}")
        if not _serves(self._text, identity_header, v6_device):
            raise OSError(f"haproxy needs a restart for a change: {restarter.refusal}")

    @staticmethod
    def _change(text: str) -> tuple[str, str]:
        return text, programs.digest("haproxy")

    def _needs_restart(self, text: str) -> bool:
        """Return whether the running process should be replaced by a new one."""
        restarter = self.restarter
        if text != self._text or restarter.is_forced:
            return True
        if restarter.needs_review and (
            self._program_digest != programs.digest("haproxy") or self.process.is_superseded()
        ):
            return True
        restarter.clear_request()
        # Without a pid file, the stock agent would not find haproxy after a rollback.
        return is_diskless(self.process.arguments) and not restarter.disk_problem()

    def _recover(self, text: str, *, may_keep_old: bool) -> None:
        """Start haproxy with the current settings or the last working ones, whichever works."""
        restarter, error = self.restarter, ""
        choices = [text]
        if self._text not in ("", text):
            has_failed = restarter.has_failed(self._change(text))
            if has_failed or may_keep_old:
                choices.insert(0 if has_failed else 1, self._text)
        for choice in choices:
            try:
                self._restart(choice)
            except OSError as failure:
                error = error or str(failure)
                continue
            restarter.refusal = restarter.refusal or error
            restarter.clear_request()
            return
        raise OSError(error)

    def _restart(self, text: str) -> None:
        for _ in range(_START_ATTEMPTS):
            self._start(text)
            deadline = time.monotonic() + _LISTEN_SECONDS
            while self.process.runs() and time.monotonic() < deadline:
                if self._answers():
                    self._text = text
                    return
                time.sleep(0.05)
            if self.process.runs():
                break
        self.process.end_all_copies()
        raise OSError("haproxy was started but does not answer; see its log in syslog")

    def _start(self, text: str) -> None:
        if self._file.exists() or self.process.should_run:
            self.process.end_all_copies()
        problem = self.restarter.disk_problem()
        if disk.read(self._file) != text:
            disk.write(self._file, text)
        arguments = ["-f", str(self._file)]
        with contextlib.ExitStack() as files:
            if problem:
                LOG.warning("Network %s: haproxy has no pid file: %s", self._network_id, problem)
                arguments += ["-p", files.enter_context(disk.in_memory(""))]
            self.process.start(arguments)
        self._program_digest = programs.digest("haproxy")

    def _answers(self) -> bool:
        return daemons.answers_http(self._namespace, METADATA_V4, _PORT, _PROBE, _ANSWER_SECONDS)

    def responds(self) -> bool:
        """Return whether haproxy answers soon. Any thread may call this."""
        try:
            return daemons.answers_http(self._namespace, METADATA_V4, _PORT, _PROBE, 2)
        except OSError:
            return False

    def remove(self) -> None:
        """Stop haproxy. Its config file goes last, since that shows that a process may exist."""
        self._text = ""
        self.restarter.clear_request()
        if self._file.exists() or self.process.should_run:
            self.process.stop()
            self._file.unlink(missing_ok=True)
