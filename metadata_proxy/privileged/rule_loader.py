"""Load host mode's nftables rules, and remember which rules the table should hold."""

import contextlib
import itertools
import secrets
import socket
from collections.abc import Sequence

from metadata_proxy.privileged import nft_rules, rule_inspection, system
from metadata_proxy.privileged.drop_counts import DropCollector
from metadata_proxy.privileged.nft_rules import FRAMES, STACK, TapRedirect


class RuleLoader:
    """Owns the nftables table. One thread may change the rules while others inspect them."""

    def __init__(self) -> None:
        self.drops = DropCollector()
        self._serials = itertools.count()
        self._loaded: dict[int, tuple[TapRedirect, int]] = {}
        self._ruleset_id = ""
        self._changes = 0  # Incremented before and after each change, so odd during one.

    def redirects(self) -> list[TapRedirect]:
        return [each for each, _ in list(self._loaded.values())]

    def apply(self, added: Sequence[TapRedirect], removed: Sequence[int], afresh: bool) -> None:
        """Add and remove taps' rules. `removed` has redirect IDs; `afresh` removes all."""
        self._changes += 1
        try:
            self._apply(added, removed, afresh)
        finally:
            self._changes += 1

    def _apply(self, added: Sequence[TapRedirect], removed: Sequence[int], afresh: bool) -> None:
        ruleset_id = secrets.token_hex(8)
        indexes = socket.if_nametoindex(FRAMES), socket.if_nametoindex(STACK)
        new = {each.redirect_id: (each, next(self._serials)) for each in added}
        gone = set(self._loaded) if afresh else self._loaded.keys() & {*removed, *new}
        # Each table's set has a new name, so that one table's counts are never taken for another's.
        drop_set = f"drops_{ruleset_id}"
        if afresh:
            parts = [nft_rules.new_table(drop_set)]
        else:
            parts = [nft_rules.remove(*self._loaded[n]) for n in gone]
        parts += [nft_rules.add(each, serial, *indexes) for each, serial in new.values()]
        with self.drops.replacing(drop_set) if afresh else contextlib.nullcontext():
            system.run("nft", "-f", "-", text="".join([*parts, nft_rules.sign(ruleset_id)]))
        self._ruleset_id = ruleset_id
        for redirect_id in gone:
            del self._loaded[redirect_id]
        self._loaded.update(new)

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

    def forget(self) -> None:
        """Stop expecting any rule, so that removing the table is not reported as damage."""
        self._loaded.clear()

    def remove_table(self) -> None:
        system.run("nft", "-f", "-", text=nft_rules.remove_table())
