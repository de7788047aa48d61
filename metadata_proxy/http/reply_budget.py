"""Bound the memory of large replies, for each guest and in all.

A request's thread reserves the bytes before it reads them from Nova, and the server releases them
once the guest has them. When all memory is taken, the guest that holds least is served first, at
the cost of a slow reply to the guest that holds most.
"""

import threading
import time
from collections import Counter
from dataclasses import dataclass

BYTES_PER_GUEST = 32 * 2**20
BYTES_IN_ALL = 128 * 2**20
# A reply that has been on its way for less than this is never revoked.
GRACE_SECONDS = 2.0

_LOOK_SECONDS = 0.1


@dataclass(eq=False)
class Reservation:
    """One reply's bytes. The server sets `sending_since`, and gives up if it sees `revoked`."""

    budget: "ReplyBudget"
    guest: str
    size: int = 0
    sending_since: float = float("inf")
    revoked: bool = False

    def resize(self, size: int, deadline: float = 0) -> bool:
        """Whether there was room for `size` bytes, now or by the deadline."""
        return self.budget.resize(self, size, deadline)

    def release(self) -> None:
        if self.size:
            self.resize(0)


class ReplyBudget:
    """Any thread may use it."""

    def __init__(self, per_guest: int = BYTES_PER_GUEST, in_all: int = BYTES_IN_ALL) -> None:
        self._per_guest, self._in_all = per_guest, in_all
        self._held: set[Reservation] = set()
        self._held_by: Counter[str] = Counter()
        self._waiting: dict[Reservation, int] = {}  # With the bytes that each lacks; oldest first.
        self._changed = threading.Condition()

    def resize(self, reservation: Reservation, size: int, deadline: float) -> bool:
        with self._changed:
            if size > reservation.size and not self._wait(reservation, size, deadline):
                return False
            self._held_by[reservation.guest] += size - reservation.size
            reservation.size = size
            if size:
                self._held.add(reservation)
            else:
                self._held.discard(reservation)
            if not self._held_by[reservation.guest]:
                del self._held_by[reservation.guest]
            self._changed.notify_all()
            return True

    def _wait(self, reservation: Reservation, size: int, deadline: float) -> bool:
        lacking = self._waiting[reservation] = size - reservation.size
        try:
            while not reservation.revoked:
                is_next = self._next() is reservation
                if is_next and self._held_by.total() + lacking <= self._in_all:
                    return True
                if (seconds := deadline - time.monotonic()) <= 0:
                    break
                if is_next:
                    self._make_room(reservation.guest, lacking)
                self._changed.wait(min(seconds, _LOOK_SECONDS))
            return False
        finally:
            del self._waiting[reservation]

    def _next(self) -> Reservation | None:
        within_their_share = (
            each
            for each, lacking in self._waiting.items()
            if self._held_by[each.guest] + lacking <= self._per_guest and not each.revoked
        )
        return min(within_their_share, key=lambda each: self._held_by[each.guest], default=None)

    def _make_room(self, guest: str, lacking: int) -> None:
        staying = [each for each in self._held if not each.revoked]
        if sum(each.size for each in staying) + lacking <= self._in_all:
            return
        slow = [
            each
            for each in staying
            if time.monotonic() - each.sending_since > GRACE_SECONDS
            and self._held_by[each.guest] > self._held_by[guest]
        ]
        if slow:
            victim = max(slow, key=lambda each: (self._held_by[each.guest], each.size))
            # Its guest's waiting requests are older than ours, and would take the room back.
            for each in victim, *self._waiting:
                each.revoked |= each.guest == victim.guest
