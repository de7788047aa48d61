"""Read how many packets the nftables rate limits have dropped, from the set that counts them.

The set holds only the taps that have exceeded a limit, and netlink dumps it without the rules. So
the cost of reading does not depend on the number of taps.
"""

import collections
import contextlib
import struct
import threading
import time
from collections.abc import Iterable, Iterator, Mapping

from metadata_proxy.privileged import links, nft_socket, nft_table

_NFT_MSG_GETSETELEM = 0xA0D
_LIST_TABLE, _LIST_SET, _LIST_ELEMENTS = 1, 2, 3
_ELEM_KEY, _ELEM_EXPR, _DATA_VALUE, _EXPR_DATA, _COUNTER_PACKETS = 1, 7, 1, 2, 2
# A change of a count is noticed up to one poll late.
_LATE_SECONDS = 60
_REPLACING_POLL_SECONDS = 0.01


def read(set_name: str) -> dict[int, int]:
    """Return the set's packet counts by mark. A set that does not exist has none."""
    names = {_LIST_TABLE: nft_socket.TABLE_NAME, _LIST_SET: set_name}
    counts: dict[int, int] = {}
    for message in nft_socket.dump(_NFT_MSG_GETSETELEM, names):
        for _, element in links.attributes(message.get(_LIST_ELEMENTS, b"")):
            (mark,) = struct.unpack("I", _nested(element, _ELEM_KEY, _DATA_VALUE))
            packets = _nested(element, _ELEM_EXPR, _EXPR_DATA, _COUNTER_PACKETS)
            counts[mark] = int.from_bytes(packets)
    return counts


def _nested(data: bytes, *path: int) -> bytes:
    for kind in path:
        data = dict(links.attributes(data)).get(kind, b"")
    return data


class DropBaseline:
    """Turns successive readings of one set into the drops since the previous reading. No I/O."""

    def __init__(self) -> None:
        self._seen: dict[int, tuple[int, float]] = {}  # By mark: the count, and when it changed.

    def counts(self) -> list[tuple[int, int]]:
        return [(mark, count) for mark, (count, _) in self._seen.items()]

    def advance(self, counts: Mapping[int, int], now: float) -> dict[int, int]:
        new, timeout = {}, nft_table.DROP_TIMEOUT_SECONDS
        for mark, count in counts.items():
            before, changed_at = self._seen.get(mark, (0, now))
            if count == before:
                continue
            self._seen[mark] = count, now
            # A count falls if its element has expired and started again, or if a firewall has
            # restored an older copy of the table, whose drops have been counted already.
            if count > before:
                new[mark] = count - before
            elif now - changed_at > timeout - _LATE_SECONDS:
                new[mark] = count
        # An element that is missing before its timeout may come back with a restored table.
        for mark in self._seen.keys() - counts.keys():
            if now - self._seen[mark][1] > timeout - _LATE_SECONDS:
                del self._seen[mark]
        return new


class DropCollector:
    """Collects drops across replacements of the table, and hands each out once. Thread-safe."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._set_name, self._baseline = "", DropBaseline()
        self._collected: collections.Counter[int] = collections.Counter()

    def take(self) -> dict[int, int]:
        """Return the drops since the last call, by mark."""
        self._collect()
        with self._lock:
            taken, self._collected = self._collected, collections.Counter()
        return taken

    def export(self) -> tuple[str, list[tuple[int, int]]]:
        """Return the set's name and the counts that have been read, for the next helper."""
        with self._lock:
            return self._set_name, self._baseline.counts()

    def adopt(self, set_name: str, counts: Iterable[tuple[int, int]]) -> None:
        with self._lock:
            self._set_name, self._baseline = set_name, DropBaseline()
            self._baseline.advance(dict(counts), time.monotonic())

    def _collect(self) -> None:
        with self._lock:
            if self._set_name:
                counts = read(self._set_name)
                self._collected.update(self._baseline.advance(counts, time.monotonic()))

    @contextlib.contextmanager
    def replacing(self, set_name: str) -> Iterator[None]:
        """Wrap the transaction that replaces the table, whose new set has this name.

        The old set's counts go with the old table, and nft may run for seconds before it commits.
        So the old set is read repeatedly until the transaction has ended.
        """
        ended = threading.Event()

        def collect() -> None:
            with contextlib.suppress(OSError):  # The rules matter more than the counts.
                self._collect()

        def keep_collecting() -> None:
            while not ended.wait(_REPLACING_POLL_SECONDS):
                collect()

        collect()
        with contextlib.suppress(RuntimeError):  # At the thread limit, a few drops go uncounted.
            threading.Thread(target=keep_collecting, name="drops", daemon=True).start()
        try:
            yield
        finally:
            ended.set()
        with self._lock:
            self._set_name, self._baseline = set_name, DropBaseline()
