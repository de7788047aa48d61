"""OpenFlow rules that drop the requests that host mode answers, for the userspace datapath.

Open vSwitch's userspace datapath reads a tap before nftables does, so it also sees the redirected
frames. Without these flows it would forward them, and a second server could answer too.
"""

import contextlib
import json
import re
import subprocess
import threading
import time
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from metadata_proxy.model.constants import LOCALPORT_DEVICE
from metadata_proxy.privileged import nft_rules, system
from metadata_proxy.privileged.nft_rules import TapRedirect

COOKIE = "0x6d70726f7879"

_OFCTL = ("ovs-ofctl", "--timeout=10")
_VERSIONS = "OpenFlow10,OpenFlow13,OpenFlow14"
_TRUNK_PREFIX = "tbr-"
_TABLES = {"Bridge": "name,ports", "Port": "_uuid,name", "Interface": "name,ofport"}
# `ovs-ofctl monitor` gets a time limit, so that a killed helper does not leave it running.
_MONITOR_SECONDS, _RETRY_SECONDS = 60, 0.5
# After its longest drain, a worker has 0.6 s left to stop.
_OVERLAP_SECONDS = 0.3


def matches(each: TapRedirect) -> Iterator[str]:
    """The frames that `nft_rules` redirects from this tap, as OpenFlow matches."""
    for mac in each.macs():
        for address in each.neighbours():
            asks = "icmp6,icmp_type=135,nd_target" if ":" in address else "arp,arp_op=1,arp_tpa"
            yield f"dl_src={mac},{asks}={address}"
    for mac in each.dhcp_macs:
        for server in each.dhcp_servers():
            yield f"dl_src={mac},udp,nw_dst={server},tp_src=68,tp_dst=67"
        if each.dhcp6:
            yield f"dl_src={mac},udp6,ipv6_dst=ff02::1:2,tp_dst=547"
    for server, protocol, port in each.services():
        suffix, field = ("6", "ipv6") if ":" in server else ("", "nw")
        for mac, source, _ in each.sources:
            if nft_rules.family(source) == nft_rules.family(server):
                between = f"{field}_src={source},{field}_dst={server}"
                yield f"dl_src={mac},{protocol}{suffix},{between},tp_dst={port}"


def _members(value: list[Any]) -> list[str]:
    """OVSDB writes a set of one as that member alone (RFC 7047, section 5.1)."""
    return [each[1] for each in (value[1] if value[0] == "set" else [value])]


def _switch_ports() -> dict[str, dict[str, int]]:
    """For each bridge, the OpenFlow numbers of its ports. A trunk's parent has its own bridge."""
    lists = [word for t, c in _TABLES.items() for word in ("--", f"--columns={c}", "list", t)]
    output = system.run("ovs-vsctl", "--timeout=10", "--format=json", *lists)
    bridges, ports, interfaces = (json.loads(line)["data"] for line in output.splitlines())
    names = {uuid[1]: name for uuid, name in ports}
    numbers = {name: number for name, number in interfaces if type(number) is int and number > 0}
    return {
        bridge: {names[uuid]: numbers[names[uuid]] for uuid in _members(members)
                 if names[uuid] in numbers}
        for bridge, members in bridges
    }  # fmt: skip


def _count(bridge: str) -> int:
    output = system.run(
        *_OFCTL, "-O", "OpenFlow14", "dump-aggregate", bridge, f"cookie={COOKIE}/-1"
    )
    found = re.search(r"flow_count=(\d+)", output)
    return int(found[1]) if found else -1


def _replace(bridge: str, flows: Collection[str]) -> None:
    lines = [f"delete cookie={COOKIE}/-1"]
    lines += [f"add table=0,priority=65000,cookie={COOKIE},{flow},actions=drop" for flow in flows]
    system.run(*_OFCTL, "--bundle", "add-flows", bridge, "-", text="\n".join([*lines, ""]))


def remove_leftovers(keep: Collection[str] = ()) -> None:
    """Delete the drop flows from all bridges except `keep`. Errors are ignored."""
    with contextlib.suppress(OSError):
        for bridge in {*system.run("ovs-vsctl", "--timeout=2", "list-br").split()} - {*keep}:
            with contextlib.suppress(OSError):
                command = ("del-flows", system.checked(bridge), f"cookie={COOKIE}/-1")
                system.run("ovs-ofctl", "--timeout=2", "-O", _VERSIONS, *command)


class DropFlows:
    """Keeps the drop flows in step with the redirects.

    When Neutron's L2 agent starts, it deletes all flows but its own from the integration bridge. So
    a thread watches that bridge, and restores the drop flows as soon as they are deleted.
    """

    def __init__(self, integration_bridge: str) -> None:
        self._bridge = system.checked(integration_bridge)
        self._lock, self._closed = threading.Lock(), threading.Event()
        self._written: dict[str, frozenset[str]] = {}
        self._removed_leftovers = self._is_abandoned = False
        self._monitor: subprocess.Popen[str] | None = None
        threading.Thread(target=self._watch, name="flow monitor", daemon=True).start()

    def sync(self, redirects: Collection[TapRedirect]) -> list[str]:
        """Write the flows for these redirects. Returns the taps that are on no bridge yet."""
        bridges = _switch_ports()
        if self._bridge not in bridges:
            raise OSError(f"Open vSwitch has no bridge {self._bridge}")
        with self._lock:
            if self._is_abandoned:
                return []
            redirects = () if self._closed.is_set() else redirects
            self._written = {name: self._written[name] for name in self._written.keys() & bridges}
            for bridge, numbers in bridges.items():
                self._sync_bridge(bridge, numbers, redirects)
            if (
                not self._removed_leftovers
            ):  # An earlier run may have had another integration bridge.
                self._removed_leftovers = True
                remove_leftovers(keep=self._written)
        # Only the switch sends to a localport's device, so that needs no flows.
        taps = (each.tap for each in redirects if not LOCALPORT_DEVICE.fullmatch(each.tap))
        return [tap for tap in taps if not any(tap in each for each in bridges.values())]

    def _sync_bridge(
        self, bridge: str, numbers: Mapping[str, int], redirects: Collection[TapRedirect]
    ) -> None:
        flows = frozenset(
            f"in_port={numbers[each.tap]},vlan_tci=0,{match}"
            for each in redirects
            if each.tap in numbers
            for match in matches(each)
        )
        # An earlier helper may have left flows on any bridge to which Neutron plugs guests.
        is_neutrons = bridge == self._bridge or bridge.startswith(_TRUNK_PREFIX)
        if not (flows or is_neutrons or self._written.get(bridge)):
            return
        if self._written.get(bridge) != flows or _count(bridge) != len(flows):
            self._written.pop(bridge, None)
            _replace(system.checked(bridge), flows)
            self._written[bridge] = flows

    def admit_udp(self) -> None:
        """Remove the UDP drop flows, as the first step of stopping.

        The TCP flows stay until the redirects are gone: two answers to a datagram do no harm, but
        two answers to a SYN cause a reset.
        """
        with self._lock, contextlib.suppress(OSError):  # `close` reports a lasting fault.
            self._closed.set()
            lines = "".join(f"delete cookie={COOKIE}/-1,{each}\n" for each in ("udp", "udp6"))
            for bridge in self._written:
                system.run("ovs-ofctl", "--timeout=2", "add-flows", bridge, "-", text=lines)
            if any(self._written.values()):
                # The datapath's cache still drops for a moment. Only we can answer what it has
                # dropped, and our replies need the redirects, so those must stay a little longer.
                time.sleep(_OVERLAP_SECONDS)

    def close(self) -> None:
        self._stop_watching()
        self.sync([])

    def abandon(self) -> None:
        """Leave the flows as they are, for the next helper."""
        with self._lock:
            self._is_abandoned = True
            self._stop_watching()

    def _stop_watching(self) -> None:
        self._closed.set()
        if monitor := self._monitor:
            monitor.kill()

    def _watch(self) -> None:
        argv = ["ovs-ofctl", f"--timeout={_MONITOR_SECONDS}", "--unixctl=none", "monitor"]
        argv += [self._bridge, "watch:!initial,!add,!modify,!actions,table=0"]
        while not self._closed.is_set():
            with contextlib.suppress(OSError), system.start(*argv) as self._monitor:
                # The first reply confirms the monitor, and each later one reports deleted flows.
                # Check after the first too, since flows may have been deleted before it.
                for line in self._monitor.stdout or ():
                    if "FLOW_MONITOR reply" in line:
                        self._restore()
            self._closed.wait(_RETRY_SECONDS)

    def _restore(self) -> None:
        with self._lock, contextlib.suppress(OSError):  # The next `sync` reports a lasting fault.
            flows = self._written.get(self._bridge)
            if flows and not self._closed.is_set() and _count(self._bridge) != len(flows):
                _replace(self._bridge, flows)
