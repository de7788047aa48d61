"""Picks the workers that a config asks for. A new agent is added here."""

from metadata_proxy.agents.metadata import worker as metadata_worker
from metadata_proxy.agents.worker_spec import WorkerSpec
from metadata_proxy.config.settings import Settings


def specs(settings: Settings) -> list[WorkerSpec]:
    """One spec for each service. Raises ConfigError."""
    return [_spec(service, settings) for service in settings.services]


def _spec(service: str, settings: Settings) -> WorkerSpec:
    if service == "metadata":
        return metadata_worker.spec(settings)
    # A DHCP agent is imported only when it runs, because every process carries the master's
    # imports. Both agents need oslo.privsep, and the compute agent needs dnspython too.
    if settings.host_mode:
        from metadata_proxy.agents.compute import worker as compute_worker

        return compute_worker.spec(settings)
    from metadata_proxy.agents.network import worker as network_worker

    return network_worker.spec(settings)
