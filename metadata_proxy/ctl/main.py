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
from metadata_proxy.config import options, shared_secret
from metadata_proxy.config.files import ConfigError
from metadata_proxy.config.settings import load, logging_flags
from metadata_proxy.ctl import absent_service, config, dhcp, explain, guests, install_files, ticket
from metadata_proxy.ctl.outcome import Failure, Outcome
from metadata_proxy.model.constants import STOCK_PROGRAMS
from metadata_proxy.monitoring.logs.channel import one_line

PROGRAM = "metadata-proxy-ctl"

# The agent's program name, from which oslo.config derives the default config files.
_AGENT = "metadata-proxy"


class _CollectAgentFlag(argparse.Action):
    """Collects the agent's flags, unchanged and in order, for the agent's own config parser."""

    def __call__(
        self,
        parser: argparse.ArgumentParser,
        namespace: argparse.Namespace,
        values: object,
        option_string: str | None = None,
    ) -> None:
        word = option_string if self.nargs == 0 else f"{self.option_strings[0]}={values}"
        vars(namespace).setdefault(self.dest, []).append(word)


def _add_agent_flags(parser: argparse.ArgumentParser, dest: str) -> None:
    """Accept the agent's other flags too, so that an operator can paste its whole command line."""
    for option in *options.MASTER, *logging_flags():
        names = [option.name, *(old.name for old in option.deprecated_opts if old.name)]
        is_switch = isinstance(option, cfg.BoolOpt)
        flags = [f"--{no}{name}" for name in names for no in (("", "no") if is_switch else ("",))]
        parser.add_argument(
            *flags,
            *([f"-{option.short}"] if option.short else []),
            dest=dest,
            action=_CollectAgentFlag,
            nargs=0 if is_switch else None,
            help=argparse.SUPPRESS,
            default=argparse.SUPPRESS,
        )


def _add_common(parser: argparse.ArgumentParser, dest: str) -> None:
    for flag, metavar, text in (
        ("--config-file", "FILE", "a config file of the agent; may be repeated"),
        ("--config-dir", "DIR", "a config directory of the agent; may be repeated"),
        ("--services", "LIST", "the agent's services: metadata, dhcp, both, or ovn-metadata"),
    ):
        parser.add_argument(
            flag,
            dest=dest,
            action=_CollectAgentFlag,
            metavar=metavar,
            help=text,
            default=argparse.SUPPRESS,
        )
    _add_agent_flags(parser, dest)
    parser.add_argument(
        "--json", action="store_true", default=argparse.SUPPRESS, help="print one JSON object"
    )


def _add_program(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "program",
        nargs="?",
        default=_AGENT,
        type=lambda path: Path(path).name,
        choices=[_AGENT, *STOCK_PROGRAMS],
        metavar="PROGRAM",
        help=f"the agent's command, if it has a stock name ({', '.join(STOCK_PROGRAMS)}); "
        "the name selects the default service and config files",
    )


def build_parser() -> argparse.ArgumentParser:
    """The Debian package's man page and shell completion are generated from this too."""
    parser = argparse.ArgumentParser(
        PROGRAM,
        description="Inspect a running agent, or check a config before starting one.",
        epilog="Exit status: 0 on success, 1 if a problem was found, 2 for a usage error.",
    )
    parser.add_argument("--version", action="version", version=__version__)
    _add_common(parser, "before")
    commands = parser.add_subparsers(dest="command", required=True)

    def command(name: str, text: str) -> argparse.ArgumentParser:
        sub = commands.add_parser(name, help=text, description=text)
        _add_common(sub, "after")
        return sub

    sub = command("status", "show the agent's processes, and if it reaches its peers")
    sub.add_argument("--live", action="store_true", help="check only that the workers respond")
    sub = command("check", "check the config, this node and the agent's peers for problems")
    sub.add_argument("--offline", action="store_true", help="check only the config files")
    _add_program(sub)
    _add_program(command("config", "show each option's value in the files now, and its source"))
    sub = command("explain", "check one guest's whole path, up to the first broken step")
    sub.epilog = (
        "With --network or --router, WHAT is the guest's IP address. The command then shows only "
        "the port and instance that the address resolves to, and needs no running agent."
    )
    via = sub.add_mutually_exclusive_group()
    via.add_argument("--network", metavar="ID", help="the guest's network, if DHCP serves metadata")
    via.add_argument("--router", metavar="ID", help="the guest's router, if that serves metadata")
    sub.add_argument(
        "what",
        metavar="WHAT",
        help="an instance's id, a port's id or its start, an IP address, a MAC or a tap's name",
    )
    sub = command("guests", "list this node's guests, with their last lease and request")
    sub.add_argument(
        "--sort",
        choices=guests.SORTS,
        default="address",
        help="the order of the rows; load puts the busiest guest first (default: address)",
    )
    command("networks", "list the DHCP worker's networks, with their state and last error")
    sub = command("offer", "show the addresses and options that DHCP offers a port")
    sub.add_argument("port", metavar="PORT_ID", help="the port's full ID")
    sub = command("resync", "make the DHCP worker fetch all its networks and ports again")
    sub.add_argument(
        "--confirm-removal",
        action="store_true",
        help="remove this node's networks even if Neutron lists none of them for this agent",
    )
    sub = command("restart", "restart dnsmasq and haproxy, a few networks at a time; wait for all")
    sub.add_argument("network", metavar="NETWORK_ID", nargs="?", help="default: all networks")
    sub = command("install-files", "put the units and the other files of the wheel in place")
    sub.add_argument(
        "--root",
        metavar="DIR",
        type=lambda path: Path(path).absolute(),
        default=Path("/"),
        help="write below this folder, as when building an image (default: /)",
    )
    return parser


def _run(args: argparse.Namespace, agent_argv: Sequence[str]) -> Outcome:
    # `check` and `status` are imported only when they run: their imports would add more than
    # half to the start-up time of every other command.
    if args.command == "check":
        from metadata_proxy.ctl import check

        return check.run(agent_argv, args.program, offline=args.offline)
    if args.command == "install-files":
        return install_files.run(args.root)
    if args.command == "config":
        return config.run(agent_argv, args.program)
    if args.command == "explain" and (args.network, args.router) != (None, None):
        settings = absent_service.with_found_service(load(agent_argv, _AGENT, options.MASTER))
        return explain.run(settings, args.network, args.router, args.what)
    # The files may have become invalid since the agent read them, so read only the options that
    # locate its sockets.
    only = ["state_path", "services", *["metadata_proxy_socket"] * (args.command == "guests")]
    settings = absent_service.with_found_service(
        load(agent_argv, _AGENT, options.MASTER, only=only)
    )
    if args.command == "status":
        from metadata_proxy.ctl import status

        return status.run(settings, live_only=args.live)
    if args.command == "explain":
        return ticket.run(settings, args.what)
    if args.command == "guests":
        return guests.run(settings, args.sort)
    if args.command == "networks":
        return dhcp.networks(settings)
    if args.command == "offer":
        return dhcp.offer(settings, args.port)
    if args.command == "restart":
        return dhcp.restart(settings, args.network)
    return dhcp.resync(settings, confirm_removal=args.confirm_removal)


def main() -> None:
    args = build_parser().parse_args()
    logging.disable()  # Every problem is reported in the Outcome.
    shared_secret.use_running_units_credentials()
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
