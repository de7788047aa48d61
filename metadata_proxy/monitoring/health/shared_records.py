"""JSON records in shared memory. Each has one writer, and a checksum takes the place of a lock."""

import json
import mmap
import struct
import time
import zlib
from typing import Any

_HEADER = struct.Struct("II")


class SharedRecords:
    """Create it before forking. A record that nobody has written reads as None."""

    def __init__(self, count: int, size: int) -> None:
        self._memory, self._size = mmap.mmap(-1, count * size), size

    def write(self, index: int, value: object) -> None:
        data = json.dumps(value).encode()
        record = _HEADER.pack(len(data), zlib.crc32(data)) + data
        if len(record) > self._size:
            raise OverflowError("the record is too long for its place in shared memory")
        self._memory[index * self._size : index * self._size + len(record)] = record

    def read(self, index: int) -> Any:
        start = index * self._size + _HEADER.size
        for _ in range(100):
            length, checksum = _HEADER.unpack(self._memory[start - _HEADER.size : start])
            data = self._memory[start : start + length]
            if zlib.crc32(data) == checksum:
                return json.loads(data) if data else None
            time.sleep(0.001)
        raise TimeoutError("a process is stuck while writing to shared memory")

    def close(self) -> None:
        self._memory.close()
