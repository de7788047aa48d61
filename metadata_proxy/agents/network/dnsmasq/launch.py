"""The saved record of how a dnsmasq was started, so that any worker can start it the same way."""

import contextlib
import ipaddress
import json
import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path

from metadata_proxy.agents.network.dnsmasq import conffile, programs
from metadata_proxy.model.port import Cidr
from metadata_proxy.runtime import disk

FILE = "launch.json"

_FORMAT = 1
_LONGEST_COPY = 2**18
_CONFIG, _RANGE, _LOG = "--conf-file=", "--dhcp-range=", "--log-facility="
_FROM_NETWORK = _RANGE, "--dhcp-option-force=option:mtu,", "--interface="
# The lease limit depends on both the network and the settings; the exclusion on the device.
_DERIVED = "--dhcp-lease-max=", "--except-interface="


@dataclass(frozen=True)
class LaunchRecord:
    """One start of dnsmasq. `config` copies its config and includes, unless unknown or too long."""

    arguments: list[str]
    program_digest: str
    config_digest: str
    config: str | None

    @property
    def log_file(self) -> Path | None:
        logs = (each.removeprefix(_LOG) for each in self.arguments if each.startswith(_LOG))
        return next(map(Path, logs), None)

    @property
    def settings(self) -> tuple[str, ...]:
        """The parts of the launch that come from the operator, not from the network."""
        words = (each for each in self.arguments if not each.startswith(_FROM_NETWORK + _DERIVED))
        return self.program_digest, self.config_digest, *words, *self._lease_times()

    def _ranges(self) -> list[list[str]]:
        """Split each --dhcp-range into tag, first address, mode, mask or prefix, and lease time."""
        found = (each.split(",") for each in self.arguments if each.startswith(_RANGE))
        return [fields for fields in found if len(fields) == 5]

    def _lease_times(self) -> set[str]:
        return {fields[4] for fields in self._ranges()}

    def cidrs(self) -> list[Cidr]:
        return [ipaddress.ip_network(f"{each[1]}/{each[3]}", False) for each in self._ranges()]

    def serves_as(self, arguments: Sequence[str]) -> bool:
        """Return whether these arguments have the same subnets, MTU and device as this launch."""
        return _network_part(self.arguments) == _network_part(arguments)


def _network_part(arguments: Sequence[str]) -> set[str]:
    return {
        word.rpartition(",")[0] if word.startswith(_RANGE) else word
        for word in arguments
        if word.startswith(_FROM_NETWORK)
    }


def _config_file(arguments: Sequence[str]) -> str:
    return next((each.removeprefix(_CONFIG) for each in arguments if each.startswith(_CONFIG)), "")


def now(arguments: Sequence[str]) -> LaunchRecord:
    """Return the record that a start with these arguments would have now."""
    config = conffile.read(_config_file(arguments))
    text = None if config.unread or len(config.text) > _LONGEST_COPY else config.text
    return LaunchRecord([*arguments], programs.digest("dnsmasq"), config.digest, text)


def adopted(arguments: Sequence[str], started_at: float) -> LaunchRecord:
    """Make a record for a process without one. Its config is unknown if edited since it started."""
    config = conffile.read(_config_file(arguments))
    if config.changed_at > started_at:
        return replace(now(arguments), config_digest="", config=None)
    return now(arguments)


@contextlib.contextmanager
def command_line(launch: LaunchRecord, leases: str | None) -> Iterator[list[str]]:
    """Yield the arguments for a start. They name files that exist only inside the block.

    If the config has changed, the saved copy is used. If `leases` gives the lease file's text,
    dnsmasq writes nothing to any disk.
    """
    words, config = launch.arguments, launch.config
    with contextlib.ExitStack() as files:
        if config is not None and leases is not None:
            config = re.sub(r"(?m)^log-facility\s*=.*/.*\n", "", config)
        if config is not None and config != now(words).config:
            copy = _CONFIG + files.enter_context(disk.in_memory(config))
            words = [copy if word.startswith(_CONFIG) else word for word in words]
        if leases is not None:
            # Override the paths in a config file, so the command line still identifies the process.
            text = f"pid-file=\ndhcp-leasefile={files.enter_context(disk.in_memory(leases))}\n"
            words = [word for word in words if not word.startswith(_LOG)]
            words += ["-C", files.enter_context(disk.in_memory(text))]
        yield words


def save(folder: Path, launch: LaunchRecord, pid: int | None) -> None:
    """Save the record if possible. A full disk must not keep dnsmasq from serving."""
    with contextlib.suppress(OSError):
        record = {"format": _FORMAT, "pid": pid, "launch": asdict(launch)}
        disk.write(folder / FILE, json.dumps(record), mode=0o600)


def load(folder: Path) -> tuple[LaunchRecord | None, int | None]:
    """Return the saved launch and PID. Root runs its arguments, so ignore another user's file."""
    with contextlib.suppress(OSError, ValueError), open(folder / FILE, "rb") as file:
        if os.fstat(file.fileno()).st_uid != os.geteuid():
            return None, None
        match json.load(file):
            case {
                "format": version,
                "pid": int(pid),
                "launch": {
                    "arguments": list(words),
                    "program_digest": str(program),
                    "config_digest": str(digest),
                    "config": str() | None as config,
                },
            } if version == _FORMAT:
                return LaunchRecord([*map(str, words)], program, digest, config), pid
    return None, None
