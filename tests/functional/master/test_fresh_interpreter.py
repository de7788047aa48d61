"""What depends on how a process starts: its locale, and which modules it imports."""

import os
import subprocess
import sys

import pytest

LOAD = "import sys; from metadata_proxy.config.settings import load; "
RARELY_USED = ("jinja2", "oslo_middleware", "oslo_reports.guru_meditation_report")
LAYOUT = """
import gc
from metadata_proxy.monitoring import metrics
from metadata_proxy.runtime import scoreboard
found = [each for each in gc.get_objects() if type(each) in scoreboard.Metric.__subclasses__()]
print(sorted((each.name, each.columns) for each in found), scoreboard._table.columns_used)
"""


def run(code, *arguments, env=None):
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.check_output(command, env=env, text=True, timeout=60)


def test_config_files_are_read_as_utf_8_in_any_locale(tmp_path):
    config = tmp_path / "a.ini"
    config.write_bytes("[DEFAULT]\nmetadata_proxy_shared_secret = s3cr\u00e9t\n".encode())
    code = LOAD + "print(ascii(load(sys.argv[1:], 'a').conf.metadata_proxy_shared_secret))"
    ascii_only = os.environ | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert run(code, "--config-file", config, env=ascii_only) == "'s3cr\\xe9t'\n"


def test_scoreboard_layout_does_not_depend_on_import_order():
    """The reporter shares the master's scoreboard, but imports the modules afresh."""
    first_imports = [
        "metadata_proxy.runtime.agent_state",
        "metadata_proxy.monitoring.metrics",
        "metadata_proxy.master.main",
        "metadata_proxy.agents.compute.host_mode",
        "metadata_proxy.agents.compute.calico.mode",
        "metadata_proxy.agents.network.worker",
        "reporter.main",
    ]
    (layout,) = {run(f"import {module}{LAYOUT}") for module in first_imports}
    assert "last_heartbeat" in layout
    assert "log_lines_dropped" in layout


@pytest.mark.parametrize(
    ("service", "mode", "imported"),
    [
        ("metadata", "host", {"metadata_proxy.agents.metadata"}),
        ("dhcp", "dnsmasq", {"oslo_privsep", "metadata_proxy.agents.network"}),
        ("dhcp", "host", {"oslo_privsep", "metadata_proxy.agents.compute", "dns"}),
    ],
)
def test_master_imports_only_the_agents_that_it_runs(tmp_path, service, mode, imported):
    config = tmp_path / "a.ini"
    config.write_text(f"[DEFAULT]\ndhcp_mode = {mode}\ninterface_driver = openvswitch\n")
    code = (
        "import sys; from metadata_proxy.master import main; "
        "main.process_plan.read(sys.argv[1:], 'metadata-proxy'); print(*sys.modules)"
    )
    modules = run(code, "--config-file", config, "--services", service).split()
    agents = (f"metadata_proxy.agents.{name}" for name in ("compute", "metadata", "network"))
    assert {"oslo_privsep", "dns", *agents, *RARELY_USED} & set(modules) == imported


def test_calico_mode_imports_no_messaging(tmp_path):
    (config := tmp_path / "a.ini").write_text("[DEFAULT]\ndhcp_mode = calico\n")
    code = (
        "import sys; from metadata_proxy.master import main; "
        "main.process_plan.read(sys.argv[1:], 'metadata-proxy'); print(*sys.modules)"
    )
    modules = run(code, "--config-file", config, "--services", "metadata,dhcp").split()
    assert "metadata_proxy.sources.calico.source" in modules
    assert not {"oslo_messaging", "kombu"} & set(modules)


def test_reporter_imports_no_http_server_and_no_rarely_used_library():
    modules = run("import sys, reporter.main; print(*sys.modules)").split()
    assert not {"webob", "metadata_proxy.http.server", *RARELY_USED} & set(modules)
