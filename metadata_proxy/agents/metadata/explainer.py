"""The metadata agent's steps of `explain`: the lookup, the guest's last request, and Nova."""

import time
import uuid
from collections.abc import Iterator, Sequence

from metadata_proxy.agents.explaining import nova_step, search, steps
from metadata_proxy.model.diagnosis import Step
from metadata_proxy.model.identity import InstanceNotFound, MetadataClient
from metadata_proxy.model.instance_lookup import InstanceLookup
from metadata_proxy.model.port import Port
from metadata_proxy.monitoring import activity
from metadata_proxy.protocols.metadata.nova_client import NovaClient


class MetadataExplainer:
    """Implements Explainer. The only ports that this agent has met are those that have asked it."""

    def __init__(self, lookup: InstanceLookup, nova: NovaClient) -> None:
        self._lookup, self._nova = lookup, nova

    def local_port_ids(self, prefix: str) -> set[str]:
        return {key for key, _ in activity.TABLE.read().guests if key.startswith(prefix)}

    def synced_ports(self) -> list[Port]:
        return []

    def steps(self, port: Port, earlier: Sequence[Step]) -> Iterator[Step]:
        results = {each.step: each.result for each in earlier}
        if nova_step.NAME in results:  # In host mode, the DHCP worker serves metadata itself.
            return
        if "binding" not in results:
            yield steps.binding(port)
        yield self._identify(port)
        record = activity.TABLE.read()
        gap = steps.record_gap(port, record.since)
        # Without a known lease, the guest may have booted before its network came to this node.
        if results.get("proxy", "ok") != "ok" or results.get("dhcp") == "unknown":
            gap = "the guest may have asked another node"
        must_ask = (results.get("dhcp"), results.get("proxy")) == ("skipped", "ok")
        yield steps.last_metadata(record, port, gap, time.time(), must_ask=must_ask)
        yield nova_step.ask(self._nova, port)

    def _identify(self, port: Port) -> Step:
        """Repeat the lookup that a request from the port's first address would get."""
        key = port.fixed_ips[0].address if port.fixed_ips else port.mac
        client = MetadataClient("network", port.network_id, key, key, by_mac=not port.fixed_ips)
        deadline = time.monotonic() + search.SECONDS
        try:
            identity = self._lookup.identify(client, f"req-{uuid.uuid4()}", deadline).result()
        except InstanceNotFound as error:
            fix = "attach the port to its instance, and remove any other port with its address"
            return Step("lookup", "broken", f"the guest gets 404: {error}", fix)
        return Step("lookup", "ok", f"{key} is answered as instance {identity.instance_id}")
