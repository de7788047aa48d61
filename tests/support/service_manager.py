"""A stand-in for what systemd does around the DHCP or OVN unit, by the unit's settings.

It has the notify socket, the file descriptor store, the stop and restart signals, and ExecStopPost.
"""

import contextlib
import fcntl
import os
import signal
import socket
import threading

from tests.support import units, wait

UNIT = "metadata-proxy-dhcp.service"


def run_stop_post(host, folder, result, status="0", job="stop", unit=UNIT, switch="ovs"):
    """Run the unit's ExecStopPost. It reaches only the switch in `folder`, and no systemd."""
    (stubs := folder / "stubs").mkdir(exist_ok=True)
    (stubs / "systemctl").write_text(f"#!/bin/sh\necho 7 {unit} {job} running\n")
    (stubs / "systemctl").chmod(0o755)
    variables = [f"SERVICE_RESULT={result}", f"EXIT_STATUS={status}"]
    variables.append(f"OVS_RUNDIR={folder / switch}")
    host.run("env", *variables, f"PATH={stubs}:{os.environ['PATH']}", *units.stop_post(unit))


class ServiceManager(contextlib.AbstractContextManager):
    """Runs a HostDeployment's or Node's agent. `store` pairs each descriptor with its name."""

    def __init__(self, site, unit=UNIT, switch="ovs"):
        self._site, self._unit, self._path = site, units.settings(unit), site.folder / "notify"
        self._names = unit, switch
        self.store, self.ready_count = [], 0
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM)
        self._socket.bind(str(self._path))
        self._path.chmod(0o666)
        self._caught_up = threading.Event()
        self._thread = threading.Thread(target=self._listen, daemon=True)
        self._thread.start()

    def __exit__(self, *_):
        self._socket.sendto(b"EXIT", str(self._path))
        self._thread.join()
        self._socket.close()
        self._remove(lambda name: True)

    def _listen(self):
        while (message := socket.recv_fds(self._socket, 4096, 253))[0] != b"EXIT":
            fields = dict(line.partition("=")[::2] for line in message[0].decode().split("\n"))
            for descriptor in message[1]:
                has_room = len(self.store) < int(self._unit["FileDescriptorStoreMax"][0])
                if fields.get("FDSTORE") == "1" and has_room:
                    # High numbers stay clear of those that the descriptors get in the agent.
                    copy = fcntl.fcntl(descriptor, fcntl.F_DUPFD_CLOEXEC, 100)
                    self.store.append((fields["FDNAME"], copy))
                os.close(descriptor)
            if fields.get("FDSTOREREMOVE") == "1":
                self._remove(fields["FDNAME"].__eq__)
            self.ready_count += fields.get("READY") == "1"
            if "BARRIER" in fields:
                self._caught_up.set()

    def _remove(self, matches):
        removed = [each for each in self.store if matches(each[0])]
        self.store = [each for each in self.store if each not in removed]
        for _, descriptor in removed:
            os.close(descriptor)

    def launch(self, prefix=(), **options):
        """Start the agent with the stored descriptors, without waiting. systemd's order varies."""
        stored = self.store[::-1]
        moves = " ".join(f"{3 + at}<&{fd} {fd}<&-" for at, (_, fd) in enumerate(stored))
        names = ":".join(name for name, _ in stored)
        listen = f"export LISTEN_PID=$$ LISTEN_FDS={len(stored)} LISTEN_FDNAMES={names};"
        unset = " ".join(self._unit.get("UnsetEnvironment", ()))
        script = f'{listen * bool(stored)} unset {unset}; exec "$@" {moves}'
        prefix = ["env", f"NOTIFY_SOCKET={self._path}", "bash", "-c", script, "-", *prefix]
        return self._site.start(prefix=prefix, pass_fds=[fd for _, fd in stored], **options)

    def start(self, **options):
        before, agent = self.ready_count, self.launch(**options)
        wait.until(lambda: agent.children() and self.ready_count > before, 90, "READY=1")
        return agent

    def reload(self):
        """Reload, and wait until the master has applied or refused the config."""
        before = self.ready_count
        self._site.agent.signal(signal.SIGHUP)
        wait.until(lambda: self.ready_count > before, 90, "READY=1")

    def stop(self, job="stop"):
        """Do a stop job, or the first half of a restart job. Returns the master's exit status."""
        name = self._unit["RestartKillSignal"][0] if job == "restart" else "SIGTERM"
        self._site.agent.signal(signal.Signals[name])
        return self.reap(job)

    def reap(self, job):
        """Wait for the master to exit, and clean up. Only a stop job empties the store."""
        status = self._site.agent.popen.wait(60)
        self._caught_up.clear()
        self._socket.sendto(b"BARRIER=1", str(self._path))
        assert self._caught_up.wait(60)
        is_clean = str(status) in ["0", *self._unit["SuccessExitStatus"]]
        result = "success" if is_clean else "exit-code" if status > 0 else "signal"
        run_stop_post(self._site.host, self._site.folder, result, status, job, *self._names)
        if job == "stop":
            self._remove(lambda name: True)
        return status

    def restart(self, **options):
        self.stop("restart")
        return self.start(**options)
