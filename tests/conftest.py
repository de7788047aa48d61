import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

INTEROP = Path(__file__).with_name("interop")
LABS = {INTEROP / "ovn": "ovn-lab", INTEROP: "lab"}

# No test may reach this machine's own Open vSwitch.
os.environ["OVS_RUNDIR"] = "/nonexistent"

pytest.register_assert_rewrite(
    *(
        f"tests.support.{name}"
        for name in ("demo", "deployment", "host_deployment", "network_node", "ovn_deployment")
    )
)

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=[HealthCheck.too_slow],
)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Under xdist, keep together the tests that share a lab or a module's agent."""
    for item in items:
        labs = (name for folder, name in LABS.items() if item.path.is_relative_to(folder))
        group = next(labs, item.module.__name__)
        if item.path.stem != "test_causes":  # Its many slow cases share nothing.
            item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI runs every test: {report.longrepr}"
    return report
