"""Load host mode's nftables rules, and remember which rules the table should hold.

nft needs about 5 KiB of memory for each rule of a transaction, so many taps' rules are loaded in
batches. Each tap's rules still change in a single transaction.

To replace a table that is in use, the new chains are first added beside the old ones, paused. One
last transaction then deletes the old chains and resumes the new ones. So a tap is never without
rules, and the old and the new redirect IDs are never in use at the same time.
"""

import contextlib
import functools
import hashlib
import itertools
import secrets
import socket
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from metadata_proxy.model.constants import METADATA_V6, SERVER_MAC, SERVER_V4, SERVER_V6
from metadata_proxy.privileged import nft_rules, nft_table, rule_inspection, system
from metadata_proxy.privileged.drop_counts import DropCollector
from metadata_proxy.privileged.nft_rules import (
    FRAMES,
    STACK,
    AllowedSource,
    ServerAddress,
    TapRedirect,
)

# A batch has this many commands, which is about 100 taps' rules. Each run of nft first reads every
# chain's name and every device, so on a host with thousands of taps the batches are larger.
BATCH_COMMANDS, _BATCH_COMMANDS_PER_TAP = 4500, 2


class _TapChange(NamedTuple):
    """The commands that change one tap's chains. `new` is its redirect and serial, if any."""

    redirect_id: int
    commands: str
    new: tuple[TapRedirect, int] | None = None


class RuleLoader:
    """Owns the nftables table. One thread may change the rules while others inspect them."""

    def __init__(self) -> None:
        self.drops = DropCollector()
        self._loaded: dict[int, tuple[TapRedirect, int]] = {}
        self._ruleset_id = ""
        self._changes = 0  # Incremented before and after each change, so odd during one.
        self._is_closed = False

    @functools.cached_property
    def _serials(self) -> Iterator[int]:
        """Start at random, so that no chain is named like one that an earlier helper has left.

        The start is drawn at first use, because an agent that runs as root forks each of its
        helpers with the loader that the master made.
        """
        return itertools.count(secrets.randbelow(10**12))

    def redirects(self) -> list[TapRedirect]:
        return [each for each, _ in list(self._loaded.values())]

    def apply(
        self, added: Sequence[TapRedirect], removed: Sequence[int], afresh: bool
    ) -> dict[int, str]:
        """Add and remove taps' rules. `removed` has redirect IDs; `afresh` removes all.

        Returns nft's errors for the taps that it has refused, by redirect ID. Those taps are left
        without rules. Raises OSError if nft fails and no tap is at fault.
        """
        self._changes += 1
        try:
            return self._replace(added) if afresh else self._update(added, removed)
        finally:
            self._changes += 1

    def _update(self, added: Sequence[TapRedirect], removed: Iterable[int]) -> dict[int, str]:
        gone = (self._loaded.keys() & removed) - {each.redirect_id for each in added}
        replacements = (
            change._replace(commands=self._removal(change.redirect_id).commands + change.commands)
            for change in self._additions(added)
        )
        changes = itertools.chain(map(self._removal, gone), replacements)
        refused: dict[int, str] = {}
        for batch in _batches(changes, max(len(added), len(self._loaded))):
            refused |= _load_what_nft_accepts(batch, self._commit)
        # A refused tap must not keep its older rules.
        outdated = map(self._removal, refused.keys() & self._loaded.keys())
        for batch in _batches(outdated, len(self._loaded)):
            self._commit(batch)
        return {key: error for key, error in refused.items() if key not in gone}

    def _replace(self, added: Sequence[TapRedirect]) -> dict[int, str]:
        first, *more = [*itertools.islice(_batches(self._additions(added), len(added)), 2)] or [[]]
        if not more:
            with contextlib.suppress(OSError):  # One tap may be at fault, which is found below.
                self._commit_table(nft_table.remove(), first)
                return {}
        if rule_inspection.is_table_active():
            # If this fails, another program has changed the table too much to build on it.
            with contextlib.suppress(OSError):
                return self._replace_in_batches(added)
        self._commit_table(nft_table.remove(), [])
        return self._update(added, ())

    def _replace_in_batches(self, added: Sequence[TapRedirect]) -> dict[int, str]:
        pause_chain = f"paused_{next(self._serials)}"
        paused: list[_TapChange] = []

        def load(batch: Sequence[_TapChange]) -> None:
            _nft(nft_table.require(pause_chain), *(each.commands for each in batch))
            paused.extend(each._replace(commands="") for each in batch)

        _nft(nft_table.pause(pause_chain))
        refused: dict[int, str] = {}
        for batch in _batches(self._additions(added, pause_chain), len(added)):
            refused |= _load_what_nft_accepts(batch, load)
        serials = [serial for _, serial in _new_taps(paused)]
        resume = nft_table.resume(pause_chain, serials, rule_inspection.table_contents())
        if "accept" not in system.run("nft", f"list chain {nft_rules.TABLE} {pause_chain}"):
            raise OSError("something has flushed the paused chains")
        self._commit_table(resume, paused)
        return refused

    def _additions(
        self, added: Sequence[TapRedirect], pause_chain: str = ""
    ) -> Iterator[_TapChange]:
        indexes = socket.if_nametoindex(FRAMES), socket.if_nametoindex(STACK)
        for each, serial in zip(added, self._serials, strict=False):
            commands = nft_rules.add_chains(each, serial, *indexes, pause_chain)
            yield _TapChange(each.redirect_id, commands, (each, serial))

    def _removal(self, redirect_id: int) -> _TapChange:
        old = self._loaded.get(redirect_id)
        return _TapChange(redirect_id, nft_rules.remove(*old) if old else "")

    def _commit(self, batch: Sequence[_TapChange]) -> None:
        self._run_signed("", batch)
        for each in batch:
            if each.new:
                self._loaded[each.redirect_id] = each.new
            else:
                self._loaded.pop(each.redirect_id, None)

    def _commit_table(self, clearing: str, batch: Sequence[_TapChange]) -> None:
        """In one transaction, clear the table and make it serve exactly the batch's taps."""
        # Each table's set has a new name, so that one table's counts are never taken for another's.
        drop_set = f"drops_{secrets.token_hex(8)}"
        with self.drops.replacing(drop_set):
            self._run_signed(clearing + nft_table.create(drop_set), batch)
        self._loaded = {each.redirect_id: each.new for each in batch if each.new}

    def _run_signed(self, preamble: str, batch: Sequence[_TapChange]) -> None:
        if self._is_closed:
            raise OSError("the agent is stopping")
        ruleset_id = secrets.token_hex(8)
        elements = nft_rules.add_elements(_new_taps(batch))
        _nft(preamble, *(each.commands for each in batch), elements, nft_table.sign(ruleset_id))
        self._ruleset_id = ruleset_id

    def export(self) -> dict[str, Any]:
        """Describe the table, so that the next helper can change it without rewriting it."""
        return {
            "fingerprint": _fingerprint(),
            "ruleset_id": self._ruleset_id,
            "loaded": [(each.fields(), serial) for each, serial in self._loaded.values()],
            "next_serial": next(self._serials),
            "drops": self.drops.export(),
        }

    def adopt(self, exported: Mapping[str, Any]) -> bool:
        """Take over the table that `export` described, unless this release has other rules."""
        self.drops.adopt(*exported["drops"])
        if exported["fingerprint"] != _fingerprint():
            return False
        loaded = [(TapRedirect.of(fields), int(serial)) for fields, serial in exported["loaded"]]
        self._loaded = {each.redirect_id: (each, serial) for each, serial in loaded}
        self._serials = itertools.count(int(exported["next_serial"]))
        self._ruleset_id = exported["ruleset_id"]
        return True

    def has_last_ruleset(self) -> bool:
        """Whether the table is as the last change left it, not flushed or an older copy."""
        try:
            # Listing the table, or even its name, would make nft read every tap's rules.
            chain = system.run("nft", f"list chain {nft_rules.TABLE} from_frames")
        except OSError:
            return False
        return f'"{self._ruleset_id}"' in chain

    def inspect(self) -> tuple[bool, str]:
        """Whether the rules seem intact, and which other rule, if any, blocks every guest."""
        changes, loaded = self._changes, list(self._loaded.values())
        if not loaded:
            return True, ""
        are_intact = (
            rule_inspection.is_table_active()
            and self.has_last_ruleset()
            and rule_inspection.has_rules(*secrets.choice(loaded))
        )
        # A change by this loader during the inspection may explain any difference.
        are_intact |= bool(changes % 2) or changes != self._changes or not self._loaded
        return are_intact, rule_inspection.obstacle([each.tap for each, _ in loaded])

    def close(self) -> None:
        """Stop expecting any rule, so that removing the table is not reported as damage.

        A long `apply` may still be running. It now fails, instead of creating the table again.
        """
        self._is_closed = True
        self._loaded.clear()

    def remove_table(self) -> None:
        _nft(nft_table.remove())


def _nft(*commands: str) -> None:
    system.run("nft", "-f", "-", text="".join(commands))


def _new_taps(changes: Iterable[_TapChange]) -> list[tuple[TapRedirect, int]]:
    return [each.new for each in changes if each.new]


def _batches(changes: Iterable[_TapChange], tap_count: int) -> Iterator[list[_TapChange]]:
    """Group the changes by their size, since a tap may have anything from 30 to 1,000 rules."""
    batch: list[_TapChange] = []
    size = 0
    for each in changes:
        if size >= max(BATCH_COMMANDS, _BATCH_COMMANDS_PER_TAP * tap_count):
            yield batch
            batch, size = [], 0
        batch.append(each)
        size += each.commands.count("\n")
    if batch:
        yield batch


def _load_what_nft_accepts(
    batch: Sequence[_TapChange], load: Callable[[Sequence[_TapChange]], None]
) -> dict[int, str]:
    """Load a batch, and return the errors of the taps that nft refuses, by redirect ID.

    A refused batch is split in halves, so that one bad tap does not block the others.
    """
    try:
        load(batch)
    except OSError as error:
        load([])  # If this fails too, no tap is at fault.
        if half := len(batch) // 2:
            refused = _load_what_nft_accepts(batch[:half], load)
            return refused | _load_what_nft_accepts(batch[half:], load)
        return {batch[0].redirect_id: str(error)}
    return {}


def _fingerprint() -> str:
    """Hash a sample of the rules, to tell whether an earlier release wrote the same rules."""
    macs = "02:00:00:00:00:01", "02:00:00:00:00:02"
    sources = [AllowedSource(macs[0], "192.0.2.1", 2), AllowedSource(macs[1], "fe80::/64", 3)]
    addresses = {SERVER_V4: macs[1], SERVER_V6: SERVER_MAC, METADATA_V6: SERVER_MAC}
    servers = [ServerAddress(*each, number) for number, each in enumerate(addresses.items())]
    services = True, True, True, True
    sample = TapRedirect(1, "tap0", 1, macs[:1], sources, servers, *services, 1, (), True)
    text = nft_table.create("drops") + nft_rules.add_chains(sample, 1, 2, 3, "")
    text += nft_rules.add_elements([(sample, 1)]) + nft_table.sign("")
    return hashlib.sha256(text.encode()).hexdigest()
