"""The helper's entry points with which host mode records and checks which instance uses a tap.

A pin is a digest of a port and its instance. It is stored in the tap's interface alias, so it
survives agent restarts and the loss of the state file, and disappears with the device. Format 1 is
one word, after any text that the alias already had:
`metadata-proxy/1/NAME/CARRIER_UP_COUNT/DIGEST`. A pin is valid only while the device has that name
and that count.
"""

import json
import re
import shutil
import threading
from collections.abc import Callable, Sequence

from metadata_proxy.model.constants import TAP_NAME
from metadata_proxy.privileged import CONTEXT, links, ovsdb, system
from metadata_proxy.privileged.links import Link

DIGEST = re.compile(r"[0-9a-f]{64}")

_WORD = re.compile(rb" ?metadata-proxy/1/(\S+)/(\d+)/([0-9a-f]{64})")
_OVSDB_SECONDS = 2
# os-vif writes the first of these keys, and libvirt the second.
_INSTANCE_KEYS = ("vm-uuid", "vm-id")

_lock = threading.Lock()


def pin_of(link: Link) -> str:
    """The device's valid pin. Empty if it has none, or only an earlier guest's."""
    holder = link.name.encode(errors="replace"), b"%d" % (link.carrier_up_count or 0)
    found = (word[3] for word in _WORD.finditer(link.alias) if word.group(1, 2) == holder)
    return next(found, b"").decode()


def alias_with(link: Link, pin: str) -> bytes:
    """The device's alias with this pin added. A valid pin is never replaced."""
    if pin_of(link):
        return link.alias
    word = f"metadata-proxy/1/{link.name}/{link.carrier_up_count or 0}/{pin}".encode()
    other_text = _WORD.sub(b"", link.alias)[: links.MAX_ALIAS_BYTES - len(word) - 1]
    return other_text + b" " + word if other_text else word


@CONTEXT.entrypoint
def pin_taps(wanted: Sequence[tuple[str, int, int | None, str]]) -> None:
    """Pin taps. Each item is a tap's name, index and carrier_up_count, and its pin.

    The worker parses guests' packets and is not trusted, so it can neither change a valid pin nor
    pin a tap that another guest has opened since.
    """
    for name, index, count, pin in wanted:
        if not (TAP_NAME.fullmatch(name) and DIGEST.fullmatch(pin)):
            raise OSError(f"{name!r} is not a tap, or {pin!r} is not a pin")
        with _lock:
            link = links.read(index)
            if not link or (link.name, link.carrier_up_count) != (name, count):
                continue
            try:
                links.set_alias(index, alias_with(link, pin))
            except OSError as error:
                if links.read(index):
                    raise OSError(f"cannot set the alias of {name}: {error.strerror}") from None


@CONTEXT.entrypoint
def switch_instances() -> dict[str, list[str]] | None:
    """The instance IDs that Open vSwitch records, by tap. None if it is absent or not running."""
    if not shutil.which("ovs-vsctl", path=system.search_path()):
        return None
    options = f"--timeout={_OVSDB_SECONDS}", "--format=json", "--columns=name,external_ids"
    try:
        listing = system.run("ovs-vsctl", *options, "list", "Interface")
    except OSError as error:
        if "database connection failed" in str(error):
            return None
        raise
    found: dict[str, list[str]] = {}
    for name, (_, pairs) in json.loads(listing)["data"]:
        # With hybrid plugging the tap is on a Linux bridge, and its veth qvo… is on the switch.
        if TAP_NAME.fullmatch(tap := re.sub(r"^qvo", "tap", name)):
            named = [value for key, value in pairs if key in _INSTANCE_KEYS and value]
            found.setdefault(tap, []).extend(named)
    return found


@CONTEXT.entrypoint
def switch_port(tap: str) -> tuple[int | None, str] | None:
    """A tap's VLAN tag and iface-id. None if it is not on Open vSwitch, or that is not running."""
    if not TAP_NAME.fullmatch(tap):
        raise OSError(f"{tap!r} is not a tap")
    if not shutil.which("ovs-vsctl", path=system.search_path()):
        return None
    try:
        return ovsdb.port_record((), tap) or ovsdb.port_record((), f"qvo{tap[3:]}")
    except OSError as error:
        if "database connection failed" in str(error):
            return None
        raise


ENTRY_POINTS: tuple[Callable[..., object], ...] = (pin_taps, switch_instances, switch_port)
