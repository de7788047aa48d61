"""The shipped alert rules and dashboard, and Debian's Prometheus to try them with."""

import contextlib
import http.client
import json
import socket
import subprocess
import urllib.parse

import yaml

from tests.lab import install
from tests.support import manual, wait
from tests.support.units import ETC

RULES_FILE = ETC / "prometheus/metadata-proxy.rules.yml"
RULES = {
    rule["alert"]: rule
    for group in yaml.safe_load(RULES_FILE.read_text())["groups"]
    for rule in group["rules"]
}
DASHBOARD = json.loads((ETC / "grafana/metadata-proxy.json").read_text())
QUERIES = [each["expr"] for panel in DASHBOARD["panels"] for each in panel.get("targets", ())]


def expand(query):
    """Fill in the variables of a dashboard's query, as Grafana does."""
    return query.replace("$instance", ".*").replace("$__rate_interval", "5m")


def promtool(*argv, **options):
    install.apt("prometheus")
    done = subprocess.run(["promtool", *argv], capture_output=True, **options)
    assert done.returncode == 0, (done.stdout + done.stderr).decode()
    return done.stdout.decode()


class Prometheus(contextlib.ExitStack):
    """A server on a namespace's loopback, with the install page's config and the shipped rules.

    Only the targets and the two intervals differ from the page.
    """

    def __init__(self, folder, namespace, targets):
        super().__init__()
        install.apt("prometheus")
        self._namespace = namespace
        config = yaml.safe_load(manual.block("Load the alert rules", "yaml"))
        config |= {"global": {"evaluation_interval": "1s"}, "rule_files": [str(RULES_FILE)]}
        job = {"scrape_interval": "5s", "static_configs": [{"targets": targets}]}
        config["scrape_configs"][0] |= job
        (folder / "prometheus.yml").write_text(yaml.safe_dump(config))
        with namespace.inside(), socket.create_server(("127.0.0.1", 0)) as free:
            self._port = free.getsockname()[1]
        argv = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        argv.append(f"--web.listen-address=127.0.0.1:{self._port}")
        server = subprocess.Popen([*namespace.prefix, "prometheus", *argv], cwd=folder)
        self.enter_context(server)
        self.callback(server.kill)

    def _get(self, path):
        with self._namespace.inside():
            connection = http.client.HTTPConnection("127.0.0.1", self._port, timeout=30)
            with contextlib.closing(connection):
                connection.request("GET", path)
                reply = connection.getresponse()
                return reply.status, reply.read()

    def wait_ready(self):
        def is_ready():
            with contextlib.suppress(ConnectionError):
                return self._get("/-/ready")[0] == 200

        wait.until(is_ready, 60, "Prometheus to start", interval=0.2)

    def query(self, expression):
        """Each series that has a number, as its labels and its value."""
        status, body = self._get("/api/v1/query?" + urllib.parse.urlencode({"query": expression}))
        assert status == 200, body
        series = json.loads(body)["data"]["result"]
        return [(s["metric"], float(s["value"][1])) for s in series if s["value"][1] != "NaN"]

    def firing(self):
        return [labels for labels, _ in self.query('ALERTS{alertstate="firing"}')]
