"""Creates ports in one request and times them until Neutron shows them all ACTIVE."""

import subprocess
import time
import uuid

from tests.lab import processes, services
from tests.lab.cloud import Cloud
from tests.lab.layout import AGENT_HOST


def wait_until_active(lab, port_ids, seconds=300):
    """Return how many ports never became ACTIVE.

    Asks the database, because polling the API would compete with the agent for CPU.
    """
    listed = ",".join(f"'{uuid.UUID(port_id)}'" for port_id in port_ids)
    query = f"SELECT COUNT(*) FROM ports WHERE status != 'ACTIVE' AND id IN ({listed});"
    client = ["mariadb", "--no-defaults", "-BNn", f"--socket={lab.mysql_socket}", "neutron"]
    end = time.monotonic() + seconds
    with subprocess.Popen(client, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as sql:
        while True:
            print(query, file=sql.stdin, flush=True)
            waiting = int(sql.stdout.readline())
            if not waiting or time.monotonic() > end:
                return waiting
            time.sleep(0.03)


def measure(lab, network, count, agent):
    """`agent` is the pid that leads the DHCP agent's session."""
    leaders = {"agent": agent, "neutron-rpc": services.pid_of(lab, "neutron-rpc")}
    common = {
        "network_id": network.network_id,
        "project_id": network.project_id,
        "device_owner": "compute:nova",
        "binding:host_id": AGENT_HOST,
    }
    wanted = [{**common, "device_id": str(uuid.uuid4())} for _ in range(count)]
    before = {name: processes.cpu_seconds(pid) for name, pid in leaders.items()}
    began = time.monotonic()
    ports = Cloud(lab).call("POST", "ports", {"ports": wanted})["ports"]
    created = time.monotonic()
    waiting = wait_until_active(lab, [port["id"] for port in ports])
    return {
        "ports": count,
        "never_active": waiting,
        "api_s": round(created - began, 2),
        "active_after_api_s": round(time.monotonic() - created, 2),
        "cpu_ms_per_port": {
            name: round((processes.cpu_seconds(pid) - before[name]) * 1000 / count, 1)
            for name, pid in leaders.items()
        },
        "agent_pss_mib": round(processes.pss_mib(agent), 1),
    }
