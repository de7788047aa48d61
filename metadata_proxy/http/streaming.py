"""A large body that is passed on to the client while the rest of it is still arriving."""

import asyncio
import mmap
from collections.abc import Callable


class StreamedBody:
    """A body of known length. The reader of the upstream reply fills it at the upstream's pace.

    `ended` gets None once the body is complete, or the error that cut it short. Cancelling `ended`
    tells the reader to give up.
    """

    def __init__(self, length: int) -> None:
        # Anonymous pages take memory only once they are written, and are freed with the mapping.
        self._memory = mmap.mmap(-1, length, mmap.MAP_PRIVATE)
        self.write, self.tell = self._memory.write, self._memory.tell
        self.ended: asyncio.Future[OSError | None] = asyncio.get_running_loop().create_future()
        self.on_progress: Callable[[], None] | None = None

    def __len__(self) -> int:
        return len(self._memory)

    def arrived(self) -> memoryview:
        return memoryview(self._memory)[: self.tell()]
