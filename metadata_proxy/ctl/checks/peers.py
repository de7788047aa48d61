"""Check that the broker, Neutron and Nova answer, and that Neutron knows this host."""

import asyncio
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import oslo_messaging

from metadata_proxy.agents import metadata_settings
from metadata_proxy.config import shared_secret
from metadata_proxy.config.settings import HOST_AGENT, Settings
from metadata_proxy.ctl import access
from metadata_proxy.ctl.checks import SECONDS, Finding
from metadata_proxy.model.constants import OVN_SERVICE
from metadata_proxy.protocols.metadata import nova_check
from metadata_proxy.protocols.metadata.nova_client import NovaClient, NovaEndpoint
from metadata_proxy.runtime.upstream_health import Unavailable
from metadata_proxy.sources.neutron import port_finder
from metadata_proxy.sources.neutron.client import RpcClient, RpcMethod
from metadata_proxy.sources.neutron.parsing import DATA

GET_AGENTS = RpcMethod("get_agents", topic="q-reports-plugin", version="1.4")

_ADVICE = {
    "broker": "check transport_url, [oslo_messaging_rabbit] and that RabbitMQ runs",
    "neutron": "check that Neutron's RPC server runs, on this virtual host and control_exchange",
    "nova": "check nova_metadata_host, _port and _protocol, the TLS options and that Nova runs",
}


def broker_configured(settings: Settings) -> Iterator[Finding]:
    if not oslo_messaging.TransportURL.parse(settings.conf).hosts:
        message = "transport_url names no host; unless RabbitMQ runs on the node, add neutron.conf"
        yield Finding("broker", "warning", message)


def secret_configured(settings: Settings) -> Iterator[Finding]:
    if not shared_secret.read(settings.conf):
        message = "metadata_proxy_shared_secret is empty; set it here and in nova.conf"
        yield Finding("secret", "warning", message)


def _failed(error: Unavailable) -> Finding:
    return Finding(error.peer, "error", f"{error.reason}; {_ADVICE.get(error.peer, 'try again')}")


def neutron(settings: Settings) -> Iterator[Finding]:
    client = access.connect(settings)
    try:
        port_finder.ping(client, SECONDS)
    except Unavailable as error:
        if error.peer == "neutron":
            yield Finding("broker", "ok", "accepts messages")
        yield _failed(error)
        return
    yield Finding("broker", "ok", "accepts messages")
    yield Finding("neutron", "ok", "answers a lookup")
    for service in settings.worker_services:
        yield _host(client, settings.agent_type(service), settings.host)


def _host(client: RpcClient, agent_type: str, host: str) -> Finding:
    try:
        agents = client.call(GET_AGENTS, {"agent_type": agent_type}, SECONDS)
    except Unavailable:
        message = (
            f"this Neutron cannot list agents; look in `openstack network agent list` for {host}"
        )
        return Finding("host", "note", message)
    hosts = [agent.get(DATA, agent)["host"] for agent in agents]
    return compare_host(host, hosts, agent_type)


def compare_host(host: str, listed: Sequence[str], agent_type: str) -> Finding:
    if host in listed:
        return Finding("host", "ok", f"matches Neutron's existing {agent_type} on {host}")
    short = host.partition(".")[0].lower()
    if alike := [other for other in listed if other.partition(".")[0].lower() == short]:
        message = f"Neutron has a {agent_type} on {alike[0]}, not {host}; set host = {alike[0]}"
    elif agent_type == HOST_AGENT:
        return Finding("host", "note", f"check that this node's ports have binding:host_id {host}")
    else:
        message = f"Neutron has no {agent_type} on {host}; unless this node is new, correct host"
    return Finding("host", "warning", message)


def nova(settings: Settings) -> Iterator[Finding]:
    has_haproxy = OVN_SERVICE not in settings.services
    endpoints = metadata_settings.parse(settings.conf, has_haproxy=has_haproxy).nova.per_host()
    with ThreadPoolExecutor(len(endpoints)) as pool:
        results = list(pool.map(lambda each: asyncio.run(_check_host(settings, each)), endpoints))
    for endpoint, findings in zip(endpoints, results, strict=True):
        for each in findings:
            is_clear = len(endpoints) == 1 or endpoint.authority in each.message
            yield (
                each if is_clear else replace(each, message=f"{endpoint.authority}: {each.message}")
            )


async def _check_host(settings: Settings, endpoint: NovaEndpoint) -> list[Finding]:
    """The checks block, so they run in a thread while this loop does the client's I/O."""
    server = NovaClient(endpoint)
    server.open()
    try:
        return await asyncio.to_thread(list, _nova_host(settings, endpoint, server))
    finally:
        server.close_idle()


def _nova_host(settings: Settings, endpoint: NovaEndpoint, server: NovaClient) -> Iterator[Finding]:
    try:
        nova_check.check_api(server, SECONDS)
        yield Finding("nova", "ok", f"answers at {endpoint.authority}")
        nova_check.check_secret(server, SECONDS)
    except nova_check.NovaMisconfigured as error:
        yield Finding("nova" if error.cause == "not nova" else "secret", "error", error.reason)
    except Unavailable as error:
        yield _failed(error)
    else:
        if endpoint.secret:
            yield Finding("secret", "ok", "Nova accepts the shared secret")
        yield from secret_configured(settings)
