"""One test's deployment: a folder, a stand-in cloud, its guests and a real agent."""

import contextlib
import http.client
import itertools
import json
import secrets
import socket
import statistics
import tempfile
import time
import uuid
from dataclasses import dataclass
from pathlib import Path

from metadata_proxy.demo import transport
from metadata_proxy.demo.nova import DemoInstance
from metadata_proxy.monitoring.health.checks import _REUSE_SECONDS
from tests.support import guest, wait
from tests.support.agent import COMMAND, Agent
from tests.support.fake_neutron.get_ports import Neutron
from tests.support.fake_nova import Nova

SHORT_TIMEOUTS = Path(__file__).with_name("short_timeouts.py")
SKIP_RELOAD_CHECK = Path(__file__).with_name("skip_reload_check.py")
USER_DATA = "/openstack/latest/user_data"
PASSWORD = "/openstack/2013-04-04/password"


def new_id():
    return str(uuid.uuid4())


def ini(options):
    """A config file's text. An option's name may start with its section, as in `ovn.NAME`."""
    named = ((*key.rpartition("."), value) for key, value in options.items())
    return "".join(f"[{part or 'DEFAULT'}]\n{name} = {value}\n" for part, _, name, value in named)


def owner(answer):
    """Return the instance id in a meta_data.json reply."""
    assert answer.status == 200, answer
    return json.loads(answer.body)["uuid"]


def assert_try_again(answer):
    assert (answer.status, answer.headers["Retry-After"]) == (503, "1"), answer


def past_503(fetch):
    return wait.until(lambda: (answer := fetch()).status != 503 and answer, what="an answer")


@dataclass
class Vm:
    socket: Path
    instance: DemoInstance
    port: dict
    address: str
    network: str

    def request(self, path=guest.META_DATA, **parts):
        return guest.request(self.address, path, network=self.network, **parts)

    def fetch(self, path=guest.META_DATA, timeout=30, **parts):
        return guest.send(self.socket, self.request(path, **parts), timeout)

    def assert_served(self):
        assert owner(self.fetch()) == self.instance.id

    def wait_served(self):
        """Retry until served. A short deadline may not cover a first lookup on a busy machine."""
        assert owner(past_503(self.fetch)) == self.instance.id


class Deployment(contextlib.ExitStack):
    def __init__(self):
        super().__init__()
        # pytest's own folders are private, and too long for a unix socket's path.
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory(prefix="mp-")))
        self.folder.chmod(0o755)
        self.socket = self.folder / "metadata_proxy"
        self.config = self.folder / "metadata_agent.ini"
        self.log_file = self.folder / "agent.log"
        self.broker = self.folder / "broker"
        self.broker.mkdir()
        self.neutron = Neutron(transport.url(self.broker))
        self.neutron.start()
        self.callback(self.neutron.stop)
        self.nova = Nova(secrets.token_hex())
        self.nova.start()
        self.callback(self.nova.stop)
        # Bound but not listening: the agent can bind it too, and the kernel offers it to no other.
        reserved = self.enter_context(socket.socket())
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        self.health_port = reserved.getsockname()[1]
        self._checked_at = float("-inf")

    def configure(self, report_interval=0.5, **options):
        options = {
            "host": "node-1",
            "state_path": self.folder,
            "transport_url": transport.url(self.broker),
            "metadata_workers": 1,
            "metadata_proxy_shared_secret": self.nova.secret,
            "nova_metadata_port": self.nova.server_port,
        } | options
        lines = ["[DEFAULT]", *(f"{name} = {value}" for name, value in options.items())]
        lines += ["[AGENT]", f"report_interval = {report_interval}", ""]
        self.config.write_text("\n".join(lines))

    def launch(self, *argv, command=COMMAND):
        """Start an agent on the config file as it is, without waiting for it."""
        self.agent = Agent("--config-file", self.config, *argv, command=command)
        return self.enter_context(self.agent)

    def start(self, *argv, command=COMMAND, **options):
        """Start an agent with these options and a health listener; wait for /livez."""
        self.configure(**options)
        agent = self.launch(f"--health-bind=127.0.0.1:{self.health_port}", *argv, command=command)
        wait.until(lambda: agent.children() and self.health("/livez")[0] == 200, 60, "/livez")
        return agent

    def health(self, path, method="GET"):
        """Like `ask_health`, but never with the result of an earlier call's check."""
        if "checks=false" in path:
            return self.ask_health(path, method)
        # The agent repeats its last result for a while, and nothing shows when that ends.
        time.sleep(max(0, self._checked_at + _REUSE_SECONDS - time.monotonic()))
        answer = self.ask_health(path, method)
        self._checked_at = time.monotonic()
        return answer

    def ask_health(self, path, method="GET"):
        """The status and body of a health route, or status 0 if nothing answered."""
        connection = http.client.HTTPConnection("127.0.0.1", self.health_port, timeout=20)
        try:
            connection.request(method, path)
            reply = connection.getresponse()
            return reply.status, reply.read()
        except (OSError, http.client.HTTPException):
            return 0, b""
        finally:
            connection.close()

    def wait_synced(self):
        def is_ready():
            return self.agent.children() and self.health("/readyz")[0] == 200

        wait.until(is_ready, 60, "/readyz", interval=0.1)

    def log(self):
        return self.log_file.read_text() if self.log_file.exists() else ""

    def heartbeats(self, count):
        """Wait for this many new reports and return them."""
        reports, first = self.neutron.reports, len(self.neutron.reports)
        wait.until(lambda: len(reports) >= first + count, what=f"{count} more heartbeats")
        return reports[first:]

    def assert_one_heartbeat_each(self, interval):
        """Check the median gap between heartbeats, which a second reporter would halve."""

        def in_step():
            sent = [report.sent for report in self.heartbeats(5)]
            gaps = [(b - a).total_seconds() for a, b in itertools.pairwise(sent)]
            return abs(statistics.median(gaps) - interval) < 0.3 * interval

        wait.until(in_step, 15, f"heartbeats {interval} s apart")

    def boot(self, address="10.0.0.5", network=None, user_data=None, **port_fields):
        """A new instance with one port, on a new network unless one is given."""
        network = network or new_id()
        instance = self.nova.add_instance("vm", user_data)
        fields = {"device_id": instance.id, "project_id": instance.project_id} | port_fields
        port = self.neutron.add_port(network, address, **fields)
        return Vm(self.socket, instance, port, address, network)

    def give_port(self, vm):
        """Attach this guest's port to a new instance, and return that instance."""
        new_owner = self.nova.add_instance("new_owner")
        self.neutron.update_port(
            vm.port["id"], device_id=new_owner.id, project_id=new_owner.project_id
        )
        return new_owner

    def attach(self, router, network, device_owner="network:router_interface"):
        return self.neutron.add_port(
            network, "10.0.0.1", device_id=router, device_owner=device_owner
        )
