"""Runs in the machine: asks for metadata as haproxy does, and prints each instance id or failure.

The arguments are a guest's address, its network and for how many seconds to go on asking.
"""

import json
import signal
import sys
import time

from tests.support import guest

address, network, seconds = sys.argv[1:]
end, stopped = time.monotonic() + float(seconds), []
signal.signal(signal.SIGTERM, lambda *_: stopped.append(True))
while True:
    answer = guest.fetch("/var/lib/neutron/metadata_proxy", address, network=network, timeout=150)
    failure = repr(answer.error or answer.status)
    print(json.loads(answer.body)["uuid"] if answer.status == 200 else failure, flush=True)
    if stopped or time.monotonic() > end:
        break
    time.sleep(0.2)
