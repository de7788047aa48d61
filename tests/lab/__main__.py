"""A small, real OpenStack control plane on loopback. See tests/lab/README.md."""

import argparse
import json
import shlex
import signal
import sys

from tests.lab import broker, control, install, ready, seed, services
from tests.lab.layout import Lab, LabError


def status(lab, _):
    names = services.core(lab) if lab.has_ovn else services.NAMES[len(services.OVN) :]
    pids = {name: services.pid_of(lab, name) for name in names}
    for name, pid in pids.items():
        print(f"{name:15}", f"up, pid {pid}" if pid else "down")
    return 0 if all(pids[name] for name in services.core(lab)) else 1


def up(lab, args):
    control.up(lab)
    return status(lab, args)


def down(lab, args):
    control.down(lab)
    if args.wipe:
        control.wipe(lab)


def env(lab, args):
    if args.json:
        print(json.dumps(lab.summary(), indent=2))
    else:
        for name, value in lab.summary().items():
            print(f"export {name}={shlex.quote(value)}")


def one_service(lab, args):
    getattr(services, args.verb)(lab, args.service)


def stock(lab, args):
    services.restart_stock(lab, args.verb, dict(args.set))


def add_guests(lab, args):
    guests = seed.seed(lab, args.networks, args.ports, args.hosts)
    print(f"added {len(guests)} guests to {lab.inventory}")


def tap(lab, args):
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    broker.tap(lab, args.seconds, lambda message: print(json.dumps(message), flush=True))


def time_ports(lab, args):
    networks, _ = seed.inventory(lab)
    if args.network >= len(networks):
        raise LabError(f"the inventory has {len(networks)} networks: run seed")
    if not (agent := args.session or services.pid_of(lab, "stock-dhcp")):
        raise LabError("no DHCP agent: run stock-dhcp, or give --session")
    print(json.dumps(ready.measure(lab, networks[args.network], args.ports, agent)))


def assignment(text):
    option, value = text.split("=", 1)
    return option, value


def parser():
    top = argparse.ArgumentParser(prog="python -m tests.lab", description=__doc__)
    top.add_argument("--ovn", action="store_true", help="act on the ML2/OVN lab")
    verbs = top.add_subparsers(dest="verb", required=True)

    def verb(name, run, text):
        sub = verbs.add_parser(name, help=text)
        sub.set_defaults(run=run)
        return sub.add_argument

    verb("install", lambda lab, _: install.everything(lab), "install what is missing")
    verb("up", up, "install, then start the control plane")
    option = verb("down", down, "stop everything")
    option("--wipe", action="store_true", help="also delete the databases and logs")
    verb("status", status, "list the services")
    option = verb("env", env, "print endpoints and config paths")
    option("--json", action="store_true")
    for name in ("start", "stop", "freeze", "thaw"):
        option = verb(name, one_service, f"{name} one service")
        option("service", choices=services.NAMES)
    for name in services.STOCK:
        option = verb(name, stock, "start or restart this stock agent")
        option("--set", action="append", default=[], type=assignment, metavar="[SECTION.]NAME=V")
    verb(
        "clean-dhcp",
        lambda lab, _: control.remove_dhcp_leftovers(lab),
        "remove the dnsmasq processes and namespaces a stopped DHCP agent left",
    )
    option = verb("seed", add_guests, "add a router, networks, ports and instances")
    option("--networks", type=int, default=2)
    option("--ports", type=int, default=5, help="on each network")
    option("--hosts", type=int, default=4)
    option = verb("tap", tap, "print RPC messages as JSON lines")
    option("--seconds", type=float, default=60)
    option = verb("ready", time_ports, "time new ports until they are ACTIVE")
    option("--ports", type=int, default=1)
    option("--network", type=int, default=0, help="its place in the inventory")
    option("--session", type=int, help="session id of the DHCP agent, if it is not stock")
    return top


def main():
    args = parser().parse_args()
    try:
        return args.run(Lab.from_environment(has_ovn=args.ovn), args)
    except LabError as error:
        return str(error)


if __name__ == "__main__":
    sys.exit(main())
