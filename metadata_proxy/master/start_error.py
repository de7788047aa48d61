"""Why a child could not start, passed to the master through shared memory."""

import mmap
import re

_BYTES = 1024
_URL_PASSWORD = re.compile(r"([/,][^\s/,:@]*:)[^\s@]*@")


def one_line(text: str) -> str:
    """Flatten the text and mask passwords: health replies show it, and it may quote a URL."""
    return _URL_PASSWORD.sub(r"\1***@", " ".join(text.split()))[:_BYTES]


class StartError:
    """One child's error message. Create it before the fork."""

    def __init__(self) -> None:
        self._memory = mmap.mmap(-1, _BYTES)

    def write(self, error: BaseException) -> None:
        data = one_line(str(error) or type(error).__name__).encode(errors="replace")[:_BYTES]
        self._memory[: len(data)] = data

    def read(self) -> str:
        return self._memory[:].rstrip(b"\0").decode(errors="replace")
