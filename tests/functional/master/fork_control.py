"""The design that the master avoids: `fork_control.py URL thread|no-thread`.

With `thread`, a reporting thread is inside its first call when the process forks. A line on stdin
triggers the fork. The child makes a call on the inherited transport, and prints its stack if that
has not ended after three seconds. Both processes end when stdin does.
"""

import faulthandler
import os
import sys
import threading

import oslo_messaging
from oslo_config import cfg


def main(url, mode):
    transport = oslo_messaging.get_rpc_transport(cfg.ConfigOpts(), url)
    client = oslo_messaging.get_rpc_client(transport, oslo_messaging.Target(topic="t"), timeout=1)

    def call(method):
        threading.Thread(target=client.call, args=({}, method), daemon=True).start()

    if mode == "thread":
        call("report_state")
    sys.stdin.readline()
    if os.fork() == 0:
        faulthandler.dump_traceback_later(3, file=sys.stdout, exit=True)
        call("get_ports")
    sys.stdin.read()
    os._exit(0)


if __name__ == "__main__":
    main(*sys.argv[1:])
