"""Debian's real etcd on loopback: one server or a cluster, with or without TLS and logins."""

import base64
import contextlib
import http.client
import json
import shutil
import signal
import socket
import ssl
import subprocess

import psutil
import trustme

from tests.support import wait

PACKAGES = ("etcd-server", "etcd-client")
ROOT_PASSWORD = "root's password"
_MOST_IN_TRANSACTION = 128


def _base64(data):
    return base64.b64encode(data if isinstance(data, bytes) else data.encode()).decode()


class Member:
    def __init__(self, etcd, number):
        self._etcd, self.name, self.address = etcd, f"member-{number}", f"127.0.0.{number}"
        self.data, self.process = etcd.folder / self.name, None
        self.url = f"{'https' if etcd.authority else 'http'}://{self.address}:{etcd.port}"
        self.peer_url = f"http://{self.address}:{etcd.peer_port}"

    def _identity(self):
        cluster = ",".join(f"{each.name}={each.peer_url}" for each in self._etcd.members)
        argv = [f"--name={self.name}", f"--data-dir={self.data}", f"--initial-cluster={cluster}"]
        return [*argv, f"--initial-advertise-peer-urls={self.peer_url}"]

    def launch(self):
        argv = ["etcd", *self._identity(), f"--listen-peer-urls={self.peer_url}"]
        argv += [f"--listen-client-urls={self.url}", f"--advertise-client-urls={self.url}"]
        with (self._etcd.folder / f"{self.name}.log").open("a") as log:
            self.process = subprocess.Popen([*argv, *self._etcd.flags], stdout=log, stderr=log)

    def start(self):
        self.launch()
        self.wait_ready()

    def assert_runs(self):
        assert self.process.poll() is None, (self._etcd.folder / f"{self.name}.log").read_text()

    def wait_ready(self):
        def answers():
            self.assert_runs()
            with contextlib.suppress(OSError, http.client.HTTPException):
                return self.request("/health").get("health") == "true"

        wait.until(answers, 90, "etcd", interval=0.05)

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.wait()

    @contextlib.contextmanager
    def stopped(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    @contextlib.contextmanager
    def frozen(self):
        self.process.send_signal(signal.SIGSTOP)
        try:
            yield
        finally:
            self.process.send_signal(signal.SIGCONT)

    def restore(self, snapshot):
        with self.stopped():
            shutil.rmtree(self.data)
            self._etcd.ctl("snapshot", "restore", snapshot, *self._identity())

    def watchers(self):
        """The number of watches that are open."""
        return self.metric("etcd_debugging_mvcc_watcher_total")

    def metric(self, name):
        lines = self.request("/metrics").splitlines()
        return next(float(line.split()[1]) for line in lines if line.startswith(f"{name} "))

    def request(self, path, body=None, token=""):
        place, tls = (self.address, self._etcd.port), self._etcd.tls
        connection = (
            http.client.HTTPSConnection(*place, timeout=20, context=tls)
            if tls
            else http.client.HTTPConnection(*place, timeout=20)
        )
        with contextlib.closing(connection):
            login = {"Authorization": token} if token else {}
            connection.request("POST" if body else "GET", path, body and json.dumps(body), login)
            reply = connection.getresponse()
            if reply.status != 200:
                raise OSError(f"etcd said {reply.status}: {reply.read()}")
            data = reply.read()
            return data.decode() if path == "/metrics" else json.loads(data)


class Etcd(contextlib.ExitStack):
    """A context manager. The members have one `port`, on 127.0.0.1 and the next addresses."""

    def __init__(self, folder, size=1, *, tls=False, flags=()):
        super().__init__()
        # With its default logger, etcd 3.4.23 panics when it is too busy to confirm a read.
        self.folder, self.flags = folder, ["--unsafe-no-fsync", "--logger=zap", *flags]
        self.authority, self.tls, self._has_logins = trustme.CA() if tls else None, None, False
        folder.mkdir(exist_ok=True)
        with contextlib.ExitStack() as undo:
            undo.push(self)
            self.port, self.peer_port = self._reserve_port(), self._reserve_port()
            if tls:
                self._require_certificates(size)
            self.members = [Member(self, n + 1) for n in range(size)]
            for each in self.members:
                self.callback(each.kill)
                each.launch()
            for each in self.members:
                each.wait_ready()
            undo.pop_all()

    def _reserve_port(self):
        """Bound but not listening: etcd can bind it too, and the kernel offers it to no other."""
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        return reserved.getsockname()[1]

    def _require_certificates(self, size):
        self.ca_file = self.folder / "ca.pem"
        self.authority.cert_pem.write_to_path(self.ca_file)
        own = self.issue("server", *(f"127.0.0.{n + 1}" for n in range(size)))
        self.flags += [f"--cert-file={own}", f"--key-file={own}", "--client-cert-auth"]
        self.flags.append(f"--trusted-ca-file={self.ca_file}")
        self.tls = ssl.create_default_context(cafile=self.ca_file)
        self.tls.load_cert_chain(own)

    def issue(self, name, *addresses, common_name=None):
        """Write a key and its certificate into one file."""
        issued = self.authority.issue_cert(*addresses or ["client.test"], common_name=common_name)
        issued.private_key_and_cert_chain_pem.write_to_path(path := self.folder / f"{name}.pem")
        return path

    @property
    def first(self):
        return self.members[0]

    def _running(self):
        alive = (each for each in self.members if each.process.poll() is None)
        return next(m for m in alive if psutil.Process(m.process.pid).status() != "stopped")

    def ctl(self, *argv):
        flags = [f"--endpoints={self.first.url}", "--command-timeout=60s", "--dial-timeout=60s"]
        flags += [f"--user=root:{ROOT_PASSWORD}"] * self._has_logins
        if self.tls:
            own = self.folder / "server.pem"
            flags += [f"--cacert={self.ca_file}", f"--cert={own}", f"--key={own}"]
        command = ["etcdctl", *flags, *map(str, argv)]
        done = subprocess.run(command, capture_output=True, text=True, timeout=90)
        assert done.returncode == 0, done
        return done.stdout

    def add_reader(self, name, password, *prefixes):
        self.ctl("role", "add", name)
        for prefix in prefixes:
            self.ctl("role", "grant-permission", name, "--prefix", "read", prefix)
        self.ctl("user", "add", f"{name}:{password}")
        self.ctl("user", "grant-role", name, name)

    def require_logins(self):
        self.ctl("user", "add", f"root:{ROOT_PASSWORD}")
        self.ctl("auth", "enable")
        self._has_logins = True

    def call(self, path, body):
        """Make a call as root, again if the cluster is electing a leader."""

        def attempt():
            member, token = self._running(), ""
            try:
                if self._has_logins:
                    login = {"name": "root", "password": ROOT_PASSWORD}
                    token = member.request("/v3/auth/authenticate", login)["token"]
                return member.request(f"/v3/{path}", body, token)
            except OSError as error:
                print(error)

        return wait.until(attempt, 60, f"etcd's {path}", interval=0.2)

    def write(self, values):
        """Put each value, or delete its key if it is None. Returns the last revision."""
        steps = [
            {"request_delete_range": {"key": _base64(key)}}
            if value is None
            else {"request_put": {"key": _base64(key), "value": _base64(value)}}
            for key, value in values.items()
        ]
        for at in range(0, len(steps), _MOST_IN_TRANSACTION):
            reply = self.call("kv/txn", {"success": steps[at : at + _MOST_IN_TRANSACTION]})
        return int(reply["header"]["revision"])

    def read(self, prefix):
        found = self.call("kv/range", {"key": _base64(prefix), "range_end": _base64(prefix + "~")})
        pairs = ((base64.b64decode(kv[n]) for n in ("key", "value")) for kv in found.get("kvs", ()))
        return {key.decode(): value for key, value in pairs}

    def compact(self):
        self.call("kv/compaction", {"revision": self.write({"/other": "x"}), "physical": True})

    def snapshot(self):
        self.ctl("snapshot", "save", path := self.folder / "snapshot")
        return path
