"""Sealed network namespaces, and guests in them that run real DHCP clients. Needs root."""

import contextlib
import ctypes
import json
import os
import secrets
import socket
import subprocess
import tempfile
import time
from pathlib import Path

import dns.message
import dns.query
import dns.rcode
import dpkt
import psutil

from tests.support import wait

PACKAGES = ("udhcpc", "isc-dhcp-client", "dhcpcd-base", "iproute2", "ethtool")
DEVICE = "eth0"

_CLONE_NEWNET = 0x40000000
_libc = ctypes.CDLL(None, use_errno=True)

# This replaces each client's own script, which would rewrite resolv.conf and the host name.
_RECORD = """#!/bin/sh
case "${reason:-$1}" in bound|BOUND|BOUND6|REBOOT|REBOOT6|REBIND6)
    env > "$0.new" && mv "$0.new" "$0.lease"
esac
"""
# The clients keep leases and control sockets in these, under the device's name.
_PRIVATE = 'mount -t tmpfs none /run && mount -t tmpfs none /var/lib && exec "$@"'


def _enter(file):
    if _libc.setns(file.fileno(), _CLONE_NEWNET):
        raise OSError(ctypes.get_errno(), "setns failed")


class Namespace:
    """A named network namespace. As a context manager it is made, then removed with all in it."""

    def __init__(self, name=None):
        self.name = name or f"mp-{secrets.token_hex(5)}"
        self.path = Path("/run/netns", self.name)
        self.prefix = ["nsenter", f"--net={self.path}"]

    def __enter__(self):
        subprocess.run(["ip", "netns", "add", self.name], check=True)
        self.ip("link set lo up")
        return self

    def __exit__(self, *_):
        self.remove()

    def remove(self):
        if not self.path.exists():
            return
        while found := self.processes():
            for process in found:
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
        subprocess.run(["ip", "netns", "delete", self.name], check=True)

    def processes(self, name=None):
        """Return the namespace's processes except the caller, whose threads may have entered it."""
        found, own = [], self.path.stat()
        for pid in set(psutil.pids()) - {os.getpid()}:
            with contextlib.suppress(OSError, psutil.NoSuchProcess):
                if os.path.samestat(os.stat(f"/proc/{pid}/ns/net"), own):
                    process = psutil.Process(pid)
                    found += [process] if name in (None, process.name()) else []
        return found

    @contextlib.contextmanager
    def inside(self):
        """Sockets that this thread opens meanwhile belong to the namespace."""
        with open("/proc/thread-self/ns/net") as home, open(self.path) as there:
            _enter(there)
            try:
                yield
            finally:
                _enter(home)

    def run(self, *argv, **options):
        command = [*self.prefix, *map(str, argv)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=60, **options)
        assert done.returncode == 0, done
        return done.stdout

    def ip(self, *commands):
        self.run("ip", "-batch", "-", input="\n".join([*commands, ""]))

    def show(self, *what):
        return json.loads(self.run("ip", "-json", *what) or "[]")

    def devices(self):
        with self.inside():
            return {name for _, name in socket.if_nameindex()} - {"lo"}

    def ask(self, device, mac, kind=dpkt.dhcp.DHCPDISCOVER, options=(), address=None, seconds=10):
        """One DHCPv4 exchange by broadcast. Returns dpkt's reply, or None if there is none."""
        request = dpkt.dhcp.DHCP(
            xid=secrets.randbits(32),
            flags=0x8000,
            chaddr=bytes.fromhex(mac.replace(":", "")),
            ciaddr=int.from_bytes(socket.inet_aton(address or "0.0.0.0")),
            opts=[(dpkt.dhcp.DHCP_OPT_MSGTYPE, bytes([kind])), *options],
        )
        with self.inside(), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as client:
            client.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
            client.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, device.encode())
            client.bind(("", 68))
            client.sendto(bytes(request).ljust(300, b"\0"), ("255.255.255.255", 67))
            deadline = time.monotonic() + seconds
            with contextlib.suppress(TimeoutError):
                while (left := deadline - time.monotonic()) > 0:
                    client.settimeout(left)
                    if (reply := dpkt.dhcp.DHCP(client.recv(4096))).xid == request.xid:
                        return reply
        return None


def offered(reply):
    """The address in a reply from `Namespace.ask`, or None."""
    return socket.inet_ntoa(reply.yiaddr.to_bytes(4)) if reply and reply.yiaddr else None


class Lease(dict):
    """What a client told its script, under the client's own names, without their `new_`."""

    def _first(self, *names):
        return next((self[name] for name in names if name in self), "")

    @property
    def address(self):
        return self._first("ip", "ip_address", "ip6_address", "dhcp6_ia_na1_ia_addr1")

    @property
    def hostname(self):
        return self._first("hostname", "host_name")

    @property
    def routers(self):
        return self._first("router", "routers").split()

    @property
    def resolvers(self):
        return self._first("dns", "domain_name_servers", "dhcp6_name_servers").split()


class Guest(Namespace):
    """A guest whose eth0 has this MAC. The veth's other end, `outer`, is in the Namespace `host`.

    `outer` joins `bridge` if one is given. Of the clients, only dhcpcd gives eth0 an address; see
    `use`.
    """

    def __init__(self, mac, host, bridge=None, outer=None):
        super().__init__()
        self.mac, self._host, self._bridge = mac, host, bridge
        self.outer = outer or f"vm{secrets.token_hex(5)}"

    def __enter__(self):
        with contextlib.ExitStack() as undo:
            super().__enter__()
            undo.callback(self.remove)
            with self.inside():
                Path("/proc/sys/net/ipv6/conf/default/accept_dad").write_text("0")
            peer = f"peer name {DEVICE} address {self.mac} netns {self.name}"
            master = f" master {self._bridge}" if self._bridge else ""
            # Created up: if Open vSwitch already has a port of this name, it reads the new
            # device's flags and writes them back, which can undo a later `link set up`.
            self._host.ip(f"link add {self.outer} up{master} type veth {peer}")
            self.run("ethtool", "-K", DEVICE, "tx", "off")
            self.ip(f"link set {DEVICE} up")
            wait.until(lambda: self.show("-6", "address", "show", DEVICE), what="the link")
            undo.pop_all()
        return self

    def use(self, *addresses):
        """Give eth0 these addresses, each with its prefix length, in place of any others."""
        adding = (f"address add {each} dev {DEVICE}" for each in addresses)
        self.ip(f"address flush dev {DEVICE} scope global", *adding)

    def resolve(self, server, name, kind="A"):
        """Resolve a name, retrying after SERVFAIL as a guest's resolver would."""

        def ask():
            with self.inside():
                reply = dns.query.udp(dns.message.make_query(name, kind), server, timeout=10)
            return reply.rcode() != dns.rcode.SERVFAIL and reply

        reply = wait.until(ask, what=f"an answer about {name}", interval=0.2)
        return sorted(record.to_text() for records in reply.answer for record in records)

    def lease(self, client, version=4, *extra, seconds=30):
        """Run udhcpc, dhclient or dhcpcd until it is bound, then kill it: nothing is released."""
        with tempfile.TemporaryDirectory(prefix="mp-") as name:
            script, result, log = (Path(name, n) for n in ("script", "script.lease", "log"))
            script.write_text(_RECORD)
            script.chmod(0o755)
            argv = [*_COMMANDS[client](version, script), *extra]
            argv += [] if client == "udhcpc" else [DEVICE]
            private = ["ip", "netns", "exec", self.name, "unshare", "--mount", "--uts"]
            before = self.processes()
            with log.open("w") as output:
                running = subprocess.Popen(
                    [*private, "sh", "-c", _PRIVATE, "-", *map(str, argv)],
                    stdin=subprocess.DEVNULL,
                    stdout=output,
                    stderr=output,
                )
            try:
                with contextlib.suppress(AssertionError):
                    wait.until(lambda: result.exists() or running.poll() is not None, seconds)
            finally:
                running.kill()
                running.wait()
                for helper in set(self.processes()) - set(before):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        helper.kill()
            assert result.exists(), f"{client} got no lease:\n{log.read_text()}"
            pairs = (line.partition("=") for line in result.read_text().splitlines())
            return Lease({key.removeprefix("new_"): value for key, _, value in pairs})


def _udhcpc(version, script):
    assert version == 4, "Debian's busybox has no udhcpc6"
    return ["udhcpc", "-f", "-T1", "-t60", "-i", DEVICE, "-s", script]


def _dhclient(version, script):
    leases = script.with_name("leases")
    leases.touch()
    same_id = ["-D", "LL"] if version == 6 else []
    return ["dhclient", f"-{version}", *same_id, "-d", "--no-pid", "-sf", script, "-lf", leases]


def _dhcpcd(version, script):
    config = script.with_name("dhcpcd.conf")
    wanted = "host_name, domain_name, domain_name_servers, classless_static_routes, interface_mtu"
    lines = ["noarp", "noipv4ll", "nodelay", "noipv6rs", f"option {wanted}"]
    if version == 6:
        # The same id in every run. No router advertises here, so it is told to ask for an address.
        lines += ["duid ll", "option dhcp6_name_servers", f"interface {DEVICE}", "ia_na"]
    config.write_text("\n".join([*lines, ""]))
    return ["dhcpcd", f"-{version}", "-B", "-f", config, "-c", script]


_COMMANDS = {"udhcpc": _udhcpc, "dhclient": _dhclient, "dhcpcd": _dhcpcd}
CLIENTS = tuple(_COMMANDS)
