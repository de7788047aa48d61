"""The master's list of its children, in shared memory for the health listener to read."""

import dataclasses
import json
import mmap
import struct
import time
import zlib
from collections.abc import Sequence
from dataclasses import dataclass

_HEADER = struct.Struct("II")
_SIZE = 2**17


@dataclass(frozen=True)
class Process:
    role: str
    pid: int
    state: str
    started: float  # By time.monotonic().


class ProcessList:
    """Make it before forking. In place of a lock, a reader checks a sum and tries again."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _SIZE)
        self.publish([])

    def publish(self, processes: Sequence[Process]) -> None:
        data = json.dumps([dataclasses.astuple(each) for each in processes]).encode()
        record = _HEADER.pack(len(data), zlib.crc32(data)) + data
        self._memory[: len(record)] = record

    def read(self) -> list[Process]:
        for _ in range(100):
            length, checksum = _HEADER.unpack(self._memory[: _HEADER.size])
            data = self._memory[_HEADER.size : _HEADER.size + length]
            if zlib.crc32(data) == checksum:
                return [Process(*fields) for fields in json.loads(data)]
            time.sleep(0.001)
        raise TimeoutError("the master is stuck while writing its list of children")

    def close(self) -> None:
        self._memory.close()
