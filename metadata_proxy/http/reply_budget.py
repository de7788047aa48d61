"""Limit the memory that large replies use, per guest and in total.

A request reserves the bytes before it reads them from Nova, and the server releases them
once the guest has received them. When the budget is exhausted, the guest with the fewest reserved
bytes is served first, and a slow reply to the guest with the most is aborted to free memory.
"""

import asyncio
import time
from collections import Counter
from dataclasses import dataclass

BYTES_PER_GUEST = 32 * 2**20
BYTES_IN_ALL = 128 * 2**20
# A reply is never aborted (revoked) during its first seconds of sending.
GRACE_SECONDS = 2.0

_POLL_SECONDS = 0.1


@dataclass(eq=False, slots=True)
class Reservation:
    """The memory reserved for one reply. The server aborts the reply if `revoked` is set."""

    budget: "ReplyBudget"
    guest: str
    size: int = 0
    sending_since: float = float("inf")
    revoked: bool = False

    def resize(self, size: int) -> bool:
        """Reserve `size` bytes in all, if that is possible now. Returns whether it was."""
        return self.budget.resize(self, size)

    async def wait_for(self, size: int, deadline: float) -> bool:
        """Like `resize`, but wait for the memory until the deadline."""
        return await self.budget.wait_for(self, size, deadline)

    def release(self) -> None:
        if self.size:
            self.resize(0)


class ReplyBudget:
    """The reservations of one worker. Only its event loop uses them."""

    def __init__(self, per_guest: int = BYTES_PER_GUEST, in_all: int = BYTES_IN_ALL) -> None:
        self._per_guest, self._in_all = per_guest, in_all
        self._held: set[Reservation] = set()
        self._held_by: Counter[str] = Counter()
        self._waiting: dict[Reservation, int] = {}  # Oldest first, with the bytes each needs.
        self._wakers: set[asyncio.Future[None]] = set()

    def resize(self, reservation: Reservation, size: int) -> bool:
        if size > reservation.size:
            lacking = self._waiting[reservation] = size - reservation.size
            fits = self._next() is reservation and self._has_room(lacking)
            del self._waiting[reservation]
            if not fits:
                return False
        self._assign(reservation, size)
        return True

    async def wait_for(self, reservation: Reservation, size: int, deadline: float) -> bool:
        lacking = self._waiting[reservation] = size - reservation.size
        try:
            while not reservation.revoked:
                is_next = self._next() is reservation
                if is_next and self._has_room(lacking):
                    self._assign(reservation, size)
                    return True
                if (seconds := deadline - time.monotonic()) <= 0:
                    break
                if is_next:
                    self._revoke_slow_reply(reservation.guest, lacking)
                self._wakers.add(waker := asyncio.get_running_loop().create_future())
                await asyncio.wait([waker], timeout=min(seconds, _POLL_SECONDS))
                self._wakers.discard(waker)
            return False
        finally:
            del self._waiting[reservation]

    def _has_room(self, size: int) -> bool:
        return self._held_by.total() + size <= self._in_all

    def _assign(self, reservation: Reservation, size: int) -> None:
        self._held_by[reservation.guest] += size - reservation.size
        reservation.size = size
        if size:
            self._held.add(reservation)
        else:
            self._held.discard(reservation)
        if not self._held_by[reservation.guest]:
            del self._held_by[reservation.guest]
        while self._wakers:
            self._wakers.pop().set_result(None)

    def _next(self) -> Reservation | None:
        within_their_share = (
            each
            for each, lacking in self._waiting.items()
            if self._held_by[each.guest] + lacking <= self._per_guest and not each.revoked
        )
        return min(within_their_share, key=lambda each: self._held_by[each.guest], default=None)

    def _revoke_slow_reply(self, guest: str, lacking: int) -> None:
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
            # Also revoke that guest's waiting requests, which are older and would take the memory.
            for each in victim, *self._waiting:
                each.revoked |= each.guest == victim.guest
