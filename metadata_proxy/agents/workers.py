"""Picks the workers that a config asks for. A new agent is added here."""

from metadata_proxy.agents.worker_spec import WorkerSpec
from metadata_proxy.config.settings import Settings
from metadata_proxy.model.constants import CALICO, OVN_SERVICE


def specs(settings: Settings) -> list[WorkerSpec]:
    """One spec for each service that has workers. Raises ConfigError."""
    return [_spec(service, settings) for service in settings.worker_services]


def _spec(service: str, settings: Settings) -> WorkerSpec:
    # An agent is imported only when it runs, because imports are most of the node's memory.
    if service == "metadata":
        from metadata_proxy.agents.metadata import worker as metadata_worker

        return metadata_worker.spec(settings)
    if service == OVN_SERVICE:
        from metadata_proxy.agents.compute.ovn import worker as ovn_worker

        return ovn_worker.spec(settings)
    if settings.host_mode:
        from metadata_proxy.agents.compute import host_mode

        return host_mode.spec(settings)
    if settings.mode == CALICO:
        from metadata_proxy.agents.compute.calico import mode as calico_mode

        return calico_mode.spec(settings)
    if settings.mode == "builtin":
        from metadata_proxy.agents.network.builtin import worker as builtin_worker

        return builtin_worker.spec(settings)
    from metadata_proxy.agents.network import worker as network_worker

    return network_worker.spec(settings)
