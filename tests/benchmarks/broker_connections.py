"""How many connections a compute node without routers holds to the broker."""

from tests.benchmarks import report
from tests.interop.lean_host import lean_host
from tests.lab.cloud import Cloud
from tests.support import earlier_release, wait

COLUMNS = ("Measure", earlier_release.COMMIT, "Ours", "Target", "Verdict")


def count(lab, *, hints, prefix=()):
    """Count once every service has sent a heartbeat, and the host has been steady for 3 s."""
    cloud, counts = Cloud(lab), []

    def is_steady():
        counts.append(len(host.to_broker.open_connections()))
        return counts[-15:] == [counts[-1]] * 15

    with lean_host(lab, cloud, hints=hints, prefix=prefix) as host:
        services = 2 if prefix else 1
        wait.until(lambda: len(cloud.agents(host=host.name)) >= services, 60, interval=0.2)
        wait.until(is_steady, 60, interval=0.2)
    return counts[-1]


def measure(lab):
    rows = []
    with earlier_release.unpacked() as prefix:
        for name, hints, target in ("With hints", True, 5), ("Without hints", False, 4):
            earlier, ours = count(lab, hints=hints, prefix=prefix), count(lab, hints=hints)
            rows.append((name, earlier, ours, target, report.verdict(ours <= target)))
    return rows
