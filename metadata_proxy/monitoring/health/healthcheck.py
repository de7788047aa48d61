"""Readiness in oslo.middleware's convention, for load balancers and tools that expect it."""

from collections.abc import Callable

from oslo_middleware.healthcheck import Healthcheck, pluginbase

from metadata_proxy.http.routes import Handler
from metadata_proxy.monitoring.health.checks import Failing


class HealthcheckBackend(pluginbase.HealthcheckBaseExtension):
    """The plugin that oslo.middleware loads by entry point. `handler` passes it the check."""

    def healthcheck(self, server_port: int) -> pluginbase.HealthcheckResult:
        failing = self.conf["check"]()
        reason = "; ".join(f"{part}: {why}" for part, why in failing.items())
        return pluginbase.HealthcheckResult(available=not failing, reason=reason or "OK")


def handler(check: Callable[[], Failing]) -> Handler:
    app = Healthcheck(None, {"backends": ["metadata_proxy"], "check": check})
    return lambda request: request.get_response(app)
