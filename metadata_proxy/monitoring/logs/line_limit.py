"""Token buckets that limit how many lines each cause may log. They are not thread-safe."""

from collections import OrderedDict
from collections.abc import Hashable
from dataclasses import dataclass

MAX_CAUSES = 10_000


@dataclass(slots=True)
class _Bucket:
    tokens: float
    filled_at: float
    suppressed: int = 0


class LineLimit:
    """Each cause may log `burst` lines at once, and `per_second` in the long run."""

    def __init__(self, burst: int, per_second: float) -> None:
        self._burst, self._per_second = burst, per_second
        self._buckets: OrderedDict[Hashable, _Bucket] = OrderedDict()

    def admit(self, cause: Hashable, now: float) -> int | None:
        """Returns None to suppress this line, or else how many were suppressed just before it."""
        if bucket := self._buckets.get(cause):
            self._buckets.move_to_end(cause)
        else:
            bucket = self._buckets[cause] = _Bucket(self._burst, now)
            if len(self._buckets) > MAX_CAUSES:
                self._buckets.popitem(last=False)
        earned = (now - bucket.filled_at) * self._per_second
        bucket.tokens, bucket.filled_at = min(self._burst, bucket.tokens + earned), now
        if bucket.tokens < 1:
            bucket.suppressed += 1
            return None
        bucket.tokens -= 1
        suppressed, bucket.suppressed = bucket.suppressed, 0
        return suppressed
