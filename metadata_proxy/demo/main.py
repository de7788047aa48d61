"""The `metadata-proxy-demo` command: the real agent against a stand-in cloud.

It shows the metadata service, and then DHCP and `explain` if the machine allows that. It needs no
root, broker or OpenStack, and leaves no process or file behind. The exit status is 0 only if every
step that ran had the expected result.
"""

import argparse
import logging
import signal
import sys
import tempfile
from pathlib import Path

from metadata_proxy.demo import builtin_mode, metadata_service, sandbox
from metadata_proxy.demo.steps import StepFailed, say

_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


def _run(keep: bool) -> None:
    steps = "Every step"
    with tempfile.TemporaryDirectory(prefix="mp-demo-") as folder:
        metadata_service.show(Path(folder), keep)
    if not keep:
        if obstacle := sandbox.obstacle():
            say(f"Skipped the DHCP lease and `explain`: {obstacle}")
            steps = "Every other step"
        else:
            sandbox.run(builtin_mode.__name__)
    say(f"Stopped the agent and cleaned up. {steps} passed.")


def _interrupt(*_: object) -> None:
    # A second Ctrl-C must not cut the clean-up short.
    for number in _STOP_SIGNALS:
        signal.signal(number, signal.SIG_IGN)
    raise KeyboardInterrupt


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="metadata-proxy-demo",
        description="Run the agent against a stand-in cloud, without root or OpenStack.",
    )
    parser.add_argument(
        "--keep",
        action="store_true",
        help="leave the metadata service running, with curl commands to try; omits the DHCP part",
    )
    keep = parser.parse_args().keep
    # oslo.messaging warns about RabbitMQ features that the folder transport lacks.
    logging.basicConfig(level=logging.ERROR)
    for number in _STOP_SIGNALS:
        signal.signal(number, _interrupt)
    try:
        _run(keep)
    except StepFailed as error:
        print(error.report(), file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("Interrupted; cleaned up.", file=sys.stderr)
        return 130
    return 0
