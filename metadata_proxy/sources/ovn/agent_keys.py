"""The keys in a chassis's `Chassis_Private` row by which Neutron lists a metadata agent. No I/O.

Neutron raises `SB_Global.nb_cfg` to ask who is alive, and an agent answers by copying the number.
"""

import uuid
from collections.abc import Mapping

from metadata_proxy.sources.ovn import schema, southbound
from metadata_proxy.sources.ovn.schema import INTEGER, STRING, STRING_MAP, Clause, Database

DATABASE = Database(
    southbound.NAME,
    {
        "SB_Global": {"nb_cfg": INTEGER},
        "Chassis_Private": {"name": STRING, "external_ids": STRING_MAP},
    },
)

ID, SB_CFG, BRIDGE = "neutron:ovn-metadata-id", "neutron:ovn-metadata-sb-cfg", "neutron:ovn-bridge"
# neutron-ovn-agent's keys. While they exist, Neutron 27 and later ignore the first two above.
OVN_AGENT_ID, OVN_AGENT_SB_CFG = "neutron:ovn-neutron-agent-id", "neutron:ovn-neutron-agent-sb-cfg"

# The namespace in which Neutron's agents turn a chassis name into a UUID.
_CHASSIS_NAMES = uuid.UUID("d34bf9f6-da32-4871-9af8-15a4626b41ab")


def row_of(chassis: str) -> Clause:
    return ["name", "==", chassis]


def agent_id(chassis: str) -> str:
    """The id that the stock agent has on this chassis."""
    try:
        chassis_id = uuid.UUID(chassis)
    except ValueError:
        chassis_id = uuid.uuid5(_CHASSIS_NAMES, chassis)
    return str(uuid.uuid5(chassis_id, "metadata_agent"))


def has_ovn_agent(keys: Mapping[str, str]) -> bool:
    return OVN_AGENT_ID in keys or OVN_AGENT_SB_CFG in keys


def changes(
    keys: Mapping[str, str], chassis: str, bridge: str, nb_cfg: int, *, ovn_agent_runs: bool
) -> dict[str, str | None]:
    """Return the keys that must change for us to be listed as alive. None deletes a key."""
    wanted: dict[str, str | None] = {
        ID: keys.get(ID) or agent_id(chassis),
        SB_CFG: str(nb_cfg),
        BRIDGE: bridge,
    }
    if not ovn_agent_runs:
        wanted |= {OVN_AGENT_ID: None, OVN_AGENT_SB_CFG: None}
    return {key: value for key, value in wanted.items() if keys.get(key) != value}


def update(chassis: str, changed: Mapping[str, str | None]) -> schema.Operation:
    return schema.set_keys("Chassis_Private", row_of(chassis), changed)
