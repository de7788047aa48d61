"""A guest as it runs for months: its DHCP client stays up, and the guest follows each lease."""

import contextlib
import http.client
import ipaddress
import itertools
import json
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

import dns.exception
import dns.message
import dns.query

from tests.support import guest, wait
from tests.support.dhcp_clients import DEVICE

# dhclient's own script would rewrite the machine's resolv.conf, so this one stands in for it.
_SCRIPT = """#!/bin/sh
case $reason in BOUND | RENEW | REBIND | REBOOT) ;; *) exit 0 ;; esac
ip address replace "$new_ip_address/$new_subnet_mask" dev "$interface"
case $reason in BOUND | REBOOT | "$also_routes_at") set -- $new_routes ;; esac
while [ $# -gt 0 ]; do
    width=$1 target=
    shift
    for bits in 0 8 16 24; do
        if [ "$width" -gt $bits ]; then target=$target.$1; shift; else target=$target.0; fi
    done
    ip route replace "${target#.}/$width" via "$1.$2.$3.$4" dev "$interface"
    shift 4
done
echo "$reason $new_dhcp_server_identifier $new_domain_name_servers" >>"$0.leases"
"""
_CONFIG = """option routes code 121 = array of unsigned integer 8;
request subnet-mask, routers, domain-name-servers, routes, dhcp-renewal-time, dhcp-rebinding-time;
"""
_SECONDS = 15


@dataclass(frozen=True)
class Lease:
    reason: str
    server: str
    resolvers: list[str]

    @property
    def is_link_local(self):
        return ipaddress.ip_address(self.server).is_link_local


class RunningGuest(contextlib.ExitStack):
    """dhclient in `vm`, a `compute_host.Vm`. The block begins when it has its first lease.

    As on Debian, it keeps its first lease's routes. With `renews_routes` it takes those of each
    renewal, as dhcpcd and systemd-networkd do.
    """

    def __init__(self, vm, *, renews_routes=False):
        super().__init__()
        self.vm, self._renews_routes = vm, renews_routes
        self._dir = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            undo.push(self)
            script, config, database = (self._dir / n for n in ("script", "config", "database"))
            script.write_text(_SCRIPT)
            script.chmod(0o755)
            config.write_text(_CONFIG)
            database.touch()
            (self._dir / "script.leases").touch()
            options = ["-sf", script, "-cf", config, "-lf", database]
            options += ["-e", "also_routes_at=RENEW"] if self._renews_routes else []
            with open(self._dir / "log", "w") as log:
                client = subprocess.Popen(
                    [*self.vm.prefix, "dhclient", "-4", "-d", "-v", "--no-pid", *options, DEVICE],
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                )
            self.callback(client.wait)
            self.callback(client.kill)
            wait.until(self.leases, 90, "the first lease", interval=0.1)
            undo.pop_all()
        return self

    def leases(self):
        """Each lease so far, oldest first."""
        lines = (self._dir / "script.leases").read_text().splitlines()
        return [Lease(reason, server, rest) for reason, server, *rest in map(str.split, lines)]

    def renewed(self):
        """Wait for a renewal that begins after this call, and return its lease."""
        wanted = len(self.leases()) + 2
        wait.until(lambda: len(self.leases()) >= wanted, 90, "two renewals", interval=0.1)
        return self.leases()[-1]

    def unanswered(self):
        """Return the messages since the first lease that dhclient had to send again."""
        lines = (self._dir / "log").read_text().partition("bound to")[2].splitlines()
        messages = [line for line in lines if line.startswith("DHCP")]
        pairs = itertools.pairwise(messages)
        return [first for first, then in pairs if "DHCPACK" not in first + then]

    def resolve(self, name):
        """Query the lease's first resolver once. Return the addresses, or the error."""
        query, resolver = dns.message.make_query(name, "A"), self.leases()[-1].resolvers[0]
        try:
            with self.vm.inside():
                reply = dns.query.udp(query, resolver, timeout=_SECONDS)
        except (OSError, dns.exception.DNSException) as error:
            return error
        return [record.to_text() for records in reply.answer for record in records]

    def instance_id(self):
        """Fetch metadata once by the lease's routes. Return the instance id, status or error."""
        try:
            answer = self.vm.fetch(guest.META_DATA, timeout=_SECONDS)
        except (OSError, http.client.HTTPException) as error:
            return error
        return json.loads(answer.body)["uuid"] if answer.status == 200 else answer.status

    def forget_neighbours(self):
        self.vm.ip(f"neighbour flush dev {DEVICE}")
