"""One dnsmasq. A start or reload succeeds only once dnsmasq answers from the new files."""

import contextlib
import functools
import ipaddress
import logging
import os
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import last_lease, launch, leases, probe, render
from metadata_proxy.agents.network.dnsmasq.daemon import Daemon, is_diskless
from metadata_proxy.agents.network.dnsmasq.launch import LaunchRecord
from metadata_proxy.agents.network.dnsmasq.lease_reader import LeaseReader
from metadata_proxy.agents.network.dnsmasq.leases import LeaseOwner
from metadata_proxy.agents.network.dnsmasq.rollout import Restarter
from metadata_proxy.model.port import Cidr
from metadata_proxy.monitoring import metrics
from metadata_proxy.privileged import daemons
from metadata_proxy.runtime import disk

LOG = logging.getLogger(__name__)

# Reloading takes dnsmasq a time that grows with the square of its hosts.
_ANSWER_SECONDS = 10
_ANSWER_SECONDS_PER_HOST = 0.003
_START_ATTEMPTS = _RELEASE_ATTEMPTS = 3
_RELEASE_SECONDS = 0.3
# Each release makes dnsmasq rewrite its lease file, so past this many a restart is quicker.
_MOST_RELEASES = 100
_MOST_RELEASES_V6 = 4


@dataclass(frozen=True)
class DnsmasqSpec:
    """What a dnsmasq should serve.

    `arguments` lists the acceptable command lines. A running process may have any of them, and a
    new process gets the first.
    """

    arguments: Sequence[list[str]]
    files: render.DnsmasqFiles
    owners: Mapping[str, LeaseOwner]
    probe_target: probe.ProbeTarget
    cidrs: Sequence[Cidr]

    def hands_out(self, address: str) -> bool:
        """Return whether the address is in this segment, so its lease can be released here."""
        return _is_in(address, self.cidrs)


def _is_in(address: str, cidrs: Sequence[Cidr]) -> bool:
    parsed = ipaddress.ip_address(address)
    return any(parsed in block for block in cidrs)


class DnsmasqProcess:
    def __init__(self, folder: Path, process: Daemon, restarter: Restarter) -> None:
        self.folder, self.process, self.restarter = folder, process, restarter
        self.lease_reader = LeaseReader(folder)
        self._launch: LaunchRecord | None = None
        self._launch_pid: int | None = None
        self._loaded_generation: bytes | None = None
        self._owners: Mapping[str, LeaseOwner] | None = None

    def adopt(self) -> None:
        """Take over from an earlier worker, or from the stock agent."""
        saved, pid = launch.load(self.folder)
        # If the folder has been moved, the saved arguments name files that no longer exist.
        if saved and self.process.cmdline_marker in saved.arguments:
            self._launch, self._launch_pid = saved, pid
        self.process.adopt(expected=bool(self._launch) and (self.folder / "interface").exists())
        self._learn_launch()

    def _learn_launch(self) -> None:
        pid, words = self.process.pid, self.process.arguments
        if not pid or pid == self._launch_pid:
            return
        # Only this agent passes files in memory. A full disk may have kept it from saving the PID.
        if self._launch and any(
            word.startswith(("/proc/", "--conf-file=/proc/")) for word in words
        ):
            self._remember(self._launch)
            return
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):
            self._remember(launch.adopted(words, daemons.started_at(pid)))

    def _remember(self, started: LaunchRecord) -> None:
        self._launch, self._launch_pid = started, self.process.pid
        launch.save(self.folder, started, self.process.pid)

    def revive(self) -> None:
        """Restart an exited dnsmasq as it last ran. This needs no Neutron and no writable disk."""
        if self._launch and self.process.should_run and not self.process.runs():
            self._start(self._launch, leases.owners_in(disk.read(self.folder / "host")))
            self._remember(self._as_started(self._launch))

    def ensure(self, wanted: DnsmasqSpec, *, verify: bool) -> None:
        """Start, reload or restart dnsmasq until it serves `wanted`, or raise OSError."""
        process = self.process
        if verify or not process.runs():
            self._loaded_generation = None
            process.find()
            self._learn_launch()
        needs_restart = process.runs() and self._needs_restart(wanted)
        if (
            process.runs()
            and not needs_restart
            and self._loaded_generation == wanted.files.generation
        ):
            return
        self._loaded_generation = None
        changed = self._write(wanted.files)
        if not (needs_restart and self._replace(wanted)):
            if not (process.runs() and self._reload(wanted, changed=changed)):
                self._recover(wanted)
            elif not self._release(wanted):
                self._restart_without_stale_leases(wanted)
        if (earlier := self.folder / "host.earlier").exists():
            earlier.unlink()
        self._loaded_generation, self._owners = wanted.files.generation, wanted.owners
        if not self._serves(wanted):
            raise OSError(f"dnsmasq needs a restart for a change: {self.restarter.refusal}")

    def _serves(self, wanted: DnsmasqSpec) -> bool:
        return any(self._launch and self._launch.serves_as(each) for each in wanted.arguments)

    def _needs_restart(self, wanted: DnsmasqSpec) -> bool:
        """Return whether the running process should be replaced by a new one."""
        old, restarter = self._launch, self.restarter
        if not old or old.arguments not in wanted.arguments or restarter.is_forced:
            return True
        if restarter.needs_review and (
            old != launch.now(old.arguments) or self.process.is_superseded()
        ):
            return True
        restarter.clear_request()
        # A diskless dnsmasq hides its leases from us, so replace it once the disk works again.
        return is_diskless(self.process.arguments) and not self._disk_problem(old)

    def _replace(self, wanted: DnsmasqSpec) -> bool:
        old, new = self._launch, launch.now(wanted.arguments[0])
        serves = self._serves(wanted)
        return self.restarter.replace(
            functools.partial(self._restart, new, wanted),
            new,
            everywhere=serves or not old or old.settings != new.settings,
            urgent=not serves,
        )

    def _restart_without_stale_leases(self, wanted: DnsmasqSpec) -> None:
        if self.process.runs() and (why := self.restarter.preflight_problem()):
            raise OSError(f"dnsmasq needs a restart to drop stale leases: {why}")
        self._recover(wanted)

    def _recover(self, wanted: DnsmasqSpec) -> None:
        """Start dnsmasq with the last working settings or the current ones, whichever works."""
        restarter, old, new = self.restarter, self._launch, launch.now(wanted.arguments[0])
        error = restarter.preflight_problem()
        choices = [] if error else [new]
        if old and old != new:
            # An edited config file takes effect only when the operator asks for that.
            keeps_old = old.arguments in wanted.arguments and not restarter.needs_review
            choices.insert(0 if keeps_old or restarter.has_failed(new) else len(choices), old)
        for choice in choices or ([old] if old else []):
            try:
                self._restart(choice, wanted)
            except OSError as failure:
                error = error or str(failure)
                continue
            if choice is not new:
                restarter.refusal = restarter.refusal or error
                LOG.warning("The dnsmasq of %s runs with its earlier settings", self.folder)
            restarter.clear_request()
            return
        raise OSError(error)

    def _restart(self, chosen: LaunchRecord, wanted: DnsmasqSpec) -> None:
        for _ in range(_START_ATTEMPTS):
            self._start(chosen, wanted.owners)
            if self._await_reload_check(wanted):
                self._remember(self._as_started(chosen))
                return
            if self.process.runs():
                break
        outcome = "does not answer" if self.process.runs() else "ended"
        self.process.end_all_copies()
        raise OSError(
            f"dnsmasq was started but {outcome}; "
            "see its log in syslog, and check dnsmasq_config_file"
        )

    @staticmethod
    def _as_started(chosen: LaunchRecord) -> LaunchRecord:
        """Return what a start really used: the installed program, and any saved config copy."""
        present = launch.now(chosen.arguments)
        if chosen.config is None:
            return present
        return replace(chosen, program_digest=present.program_digest)

    def _start(self, chosen: LaunchRecord, owners: Mapping[str, LeaseOwner]) -> None:
        self._loaded_generation = None
        if (self.folder / "leases").exists() or self.process.should_run:
            self.process.end_all_copies()
        cidrs = chosen.cidrs()
        owners = {key: owner for key, owner in owners.items() if _is_in(key, cidrs)}
        seeds = leases.seeded(self._leases(), owners, self._earlier_owners())
        with contextlib.suppress(OSError):
            disk.write(self.folder / "leases", seeds)
            seeds = ""
        problem = self._disk_problem(chosen) or ("cannot write its leases" if seeds else "")
        if problem:
            LOG.warning("The dnsmasq of %s keeps its leases in memory: %s", self.folder, problem)
            seeds = seeds or disk.read(self.folder / "leases")
        with launch.command_line(chosen, seeds if problem else None) as arguments:
            self.process.start(arguments)
        metrics.DNSMASQ.add("start")

    def _disk_problem(self, chosen: LaunchRecord) -> str:
        log = chosen.log_file
        if log and log.parent.exists() and os.statvfs(log.parent).f_flag & os.ST_RDONLY:
            return f"{log} is read-only"
        return self.restarter.disk_problem()

    def _earlier_owners(self) -> Mapping[str, LeaseOwner]:
        if self._owners is None:
            earlier = self.folder / "host.earlier"
            text = disk.read(earlier if earlier.exists() else self.folder / "host")
            self._owners = leases.owners_in(text)
        return self._owners

    def answers(self, probe_target: probe.ProbeTarget) -> bool:
        """Return whether dnsmasq still answers from the files that last passed the reload check."""
        try:
            return bool(
                self._loaded_generation
                and probe.has_loaded(probe_target, self._loaded_generation, 2)
            )
        except OSError:
            return False

    def responds(self, probe_target: probe.ProbeTarget) -> bool:
        """Like `answers`, but any thread may call this. During a reload, any answer will do."""
        generation = self._loaded_generation
        try:
            is_current = probe.has_loaded(probe_target, generation or b"", 2)
        except OSError:
            return False
        return is_current is not None and (is_current or generation != self._loaded_generation)

    def _write(self, files: render.DnsmasqFiles) -> bool:
        differing = {n: t for n, t in files.texts.items() if disk.read(self.folder / n) != t}
        self._earlier_owners()
        # An IPv6 lease has no MAC, so keep the old host file to identify its owner after a crash.
        hosts, earlier = self.folder / "host", self.folder / "host.earlier"
        if differing and hosts.exists() and not earlier.exists():
            disk.write(earlier, disk.read(hosts))
        for name, text in files.texts.items():
            if name in differing or not (self.folder / name).exists():
                disk.write(self.folder / name, text)
        return bool(differing)

    def _reload(self, wanted: DnsmasqSpec, *, changed: bool) -> bool:
        # A SIGHUP kills a dnsmasq that has no signal handlers yet; the caller then restarts it.
        if not changed and probe.has_loaded(wanted.probe_target, wanted.files.generation, 1):
            return True
        self.process.signal(signal.SIGHUP)
        metrics.DNSMASQ.add("reload")
        if self._await_reload_check(wanted):
            return True
        outcome = "does not answer" if self.process.runs() else "ended"
        LOG.warning("The dnsmasq of %s %s after a reload; starting it again", self.folder, outcome)
        if changed:
            # Some builds crash at a reload, and ports may change often.
            self.process.reset_crash_count()
        return False

    def _await_reload_check(self, wanted: DnsmasqSpec) -> bool:
        allowed = _ANSWER_SECONDS + _ANSWER_SECONDS_PER_HOST * len(wanted.owners)
        deadline, pause = time.monotonic() + allowed, 0.002
        while self.process.runs() and time.monotonic() < deadline:
            if probe.has_loaded(wanted.probe_target, wanted.files.generation, 0.25):
                return self.process.runs()
            time.sleep(pause := min(0.1, 2 * pause))
        return False

    def _leases(self) -> leases.LeaseFile:
        return leases.parse(disk.read(self.folder / "leases"))

    def lease_record(self) -> last_lease.LeaseRecord | None:
        """Read the leases, unless dnsmasq does not keep them on disk. Any thread may call this."""
        if not (started := self._launch) or is_diskless(self.process.arguments):
            return None
        return self.lease_reader.record(started)

    def _release(self, wanted: DnsmasqSpec) -> bool:
        """Release the stale leases, which block their addresses. Return whether none is left."""
        before = self._owners or {}
        for attempt in range(_RELEASE_ATTEMPTS + 1):
            held = self._stable_leases(wanted)
            stale = [
                each
                for each in held.leases
                if leases.is_stale(each, wanted.owners, before) and wanted.hands_out(each.address)
            ]
            in_v6 = sum(lease.is_v6 for lease in stale)
            if not stale or len(stale) > _MOST_RELEASES or in_v6 > _MOST_RELEASES_V6:
                break
            if attempt == _RELEASE_ATTEMPTS:
                break
            time.sleep(_RELEASE_SECONDS * bool(attempt))
            for lease in stale:
                probe.release(wanted.probe_target, lease, held.server_id)
            # dnsmasq reads one packet from each socket in turn, so each probe waits for one
            # release.
            for _ in stale:
                probe.has_loaded(wanted.probe_target, wanted.files.generation, 2)
        return not stale

    def _stable_leases(self, wanted: DnsmasqSpec) -> leases.LeaseFile:
        """Read the lease file between rewrites. dnsmasq answers no probe while it writes."""
        text, again = None, disk.read(self.folder / "leases")
        for _ in range(5):
            if text == again:
                break
            probe.has_loaded(wanted.probe_target, wanted.files.generation, 2)
            text, again = again, disk.read(self.folder / "leases")
        return leases.parse(again)
