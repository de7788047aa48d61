"""The `metadata-proxy-ctl` command."""

import argparse
import json
import logging
import os
import sys
from collections.abc import Sequence
from pathlib import Path

from oslo_config import cfg

from metadata_proxy import __version__
from metadata_proxy.config import options
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load, logging_flags
from metadata_proxy.ctl import check, dhcp, explain, status
from metadata_proxy.ctl.outcome import Failure, Outcome
from metadata_proxy.model.constants import STOCK_NAMES
from metadata_proxy.monitoring.logs.channel import one_line

PROGRAM = "metadata-proxy-ctl"

# The config is found as the agent finds it.
_AGENT = "metadata-proxy"


class _ForTheAgent(argparse.Action):
    """Collects flags that are passed on as they are, and in order."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        word = option_string if self.nargs == 0 else f"{self.option_strings[0]}={values}"
        vars(namespace).setdefault(self.dest, []).append(word)


def _add_agents_flags(parser: argparse.ArgumentParser, dest: str) -> None:
    """With these, the agent's whole command line can be repeated."""
    for option in *options.MASTER, *logging_flags():
        names = [option.name, *(old.name for old in option.deprecated_opts if old.name)]
        is_switch = isinstance(option, cfg.BoolOpt)
        flags = [f"--{no}{name}" for name in names for no in (("", "no") if is_switch else ("",))]
        parser.add_argument(
            *flags,
            *([f"-{option.short}"] if option.short else []),
            dest=dest,
            action=_ForTheAgent,
            nargs=0 if is_switch else None,
            help=argparse.SUPPRESS,
            default=argparse.SUPPRESS,
        )


def _add_common(parser: argparse.ArgumentParser, dest: str) -> None:
    for flag, metavar, text in (
        ("--config-file", "FILE", "one of the agent's config files; may be repeated"),
        ("--config-dir", "DIR", "one of its config folders; may be repeated"),
        ("--services", "LIST", "as given to the agent"),
    ):
        parser.add_argument(
            flag,
            dest=dest,
            action=_ForTheAgent,
            metavar=metavar,
            help=text,
            default=argparse.SUPPRESS,
        )
    _add_agents_flags(parser, dest)
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
    )


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        PROGRAM, epilog="Exit status: 0 if all is well, 1 if not, 2 for a wrong command line."
    )
    parser.add_argument("--version", action="version", version=__version__)
    _add_common(parser, "before")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        _add_common(sub, "after")
        return sub

    sub = command("status", "show the running agent's processes and peers")
    sub.add_argument("--live", action="store_true", help="ask only whether the workers answer")
    sub = command("check", "find what would break, given the agent's command line")
    sub.add_argument("--offline", action="store_true", help="check the files, not node or peers")
    sub.add_argument(
        "program",
        nargs="?",
        default=_AGENT,
        type=lambda path: Path(path).name,
        choices=[_AGENT, *STOCK_NAMES.values()],
        metavar="PROGRAM",
        help="the name or path by which the agent is started, if that is a stock agent's",
    )
    sub = command("explain", "show which port and instance a guest's address resolves to")
    via = sub.add_mutually_exclusive_group(required=True)
    via.add_argument("--network", metavar="ID")
    via.add_argument("--router", metavar="ID")
    sub.add_argument("address")
    command("networks", "list the DHCP worker's networks, with their state and last error")
    command("offer", "show what DHCP offers a port").add_argument("port", metavar="PORT_ID")
    sub = command("resync", "make the DHCP worker fetch everything again")
    sub.add_argument(
        "--confirm-removal",
        action="store_true",
        help="tear down the networks found on disk even if Neutron lists none of them",
    )
    sub = command("restart", "restart dnsmasq and haproxy, a few networks at a time, and wait")
    sub.add_argument("network", metavar="NETWORK_ID", nargs="?", help="by default, every network")
    return parser


def _run(args: argparse.Namespace, agent_argv: Sequence[str]) -> Outcome:
    if args.command == "check":
        return check.run(agent_argv, args.program, offline=args.offline)
    if args.command == "explain":
        settings = load(agent_argv, _AGENT, options.MASTER)
        return explain.run(settings, args.network, args.router, args.address)
    # The agent may be running well on an earlier config, so read only what it takes to find it.
    settings = load(agent_argv, _AGENT, options.MASTER, only=("state_path", "services"))
    if args.command == "status":
        return status.run(settings, live_only=args.live)
    if args.command == "networks":
        return dhcp.networks(settings)
    if args.command == "offer":
        return dhcp.offer(settings, args.port)
    if args.command == "restart":
        return dhcp.restart(settings, args.network)
    return dhcp.resync(settings, confirm_removal=args.confirm_removal)


def main() -> None:
    args = _parser().parse_args()
    logging.disable()  # The outcome says it all.
    stream = sys.stdout
    try:
        outcome = _run(args, getattr(args, "before", []) + getattr(args, "after", []))
    except (ConfigError, Failure) as error:
        outcome = Outcome(False, {"error": str(error)}, [f"{PROGRAM}: {error}"])
        stream = sys.stderr
    if "json" in args:
        print(json.dumps({"ok": outcome.ok, **outcome.data}, indent=2), flush=True)
    else:
        print(*(one_line(line, 2000) for line in outcome.lines), sep="\n", file=stream, flush=True)
    # A call may still be blocked inside oslo.messaging, and a normal exit would wait for it.
    os._exit(0 if outcome.ok else 1)
