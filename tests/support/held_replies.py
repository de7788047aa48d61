"""Delay a fake server's replies until a test lets them go."""

import threading


class HeldReplies:
    """A barrier: threads that call `hold` wait until the test calls `release`."""

    def __init__(self):
        self.waiting = []
        self._released = threading.Event()

    def hold(self, item):
        self.waiting.append(item)
        self._released.wait(60)

    def release(self):
        self._released.set()
