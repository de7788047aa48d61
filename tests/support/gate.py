"""Delay a fake server's replies until a test lets them go."""

import threading


class Gate:
    """A barrier: threads that call `hold` wait until the test calls `release`."""

    def __init__(self):
        self.waiting = []
        self._open = threading.Event()

    def hold(self, item):
        self.waiting.append(item)
        self._open.wait(60)

    def open(self):
        self._open.set()
