"""Run the benchmarks in the lab, and write results.md and chart.svg. Exits 1 on a missed target."""

import argparse
import contextlib
import logging
import sys
from pathlib import Path

from tests.benchmarks import (
    builtin,
    calico,
    cloud,
    dhcp,
    dns,
    growth,
    handover,
    host,
    lean,
    metadata,
    ovn,
    recovery,
    report,
    tickets,
)
from tests.lab import control
from tests.lab.layout import Lab, LabError

SUITES = (
    "metadata",
    "boots",
    "workers",
    "dhcp",
    "growth",
    "builtin",
    "host",
    "dns",
    "handover",
    "lean",
    "tickets",
    "recovery",
    "ovn",
    "calico",
    "cloud",
    "soak",
)


def tables(suite, lab, args):
    """Run a suite, and give each of its tables as a title, columns and rows."""
    if suite == "metadata":
        rates, shares = metadata.rates(lab, args.rounds, args.seconds)
        return [
            ("Metadata", metadata.RATE_COLUMNS, rates),
            ("Metadata beside a bare haproxy", metadata.SHARE_COLUMNS, shares),
        ]
    if suite == "boots":
        return [("Boots", report.COLUMNS, metadata.boots(lab, args.rounds))]
    if suite == "workers":
        rows = metadata.pools(lab, args.rounds, args.seconds)
        return [("Workers", metadata.POOL_COLUMNS, rows)]
    if suite == "soak":
        return [("Soak", metadata.SOAK_COLUMNS, metadata.soak(lab, args.minutes))]
    if suite == "dhcp":
        rows = dhcp.measure(lab, args.rounds, args.networks, args.ports)
        return [("DHCP with dnsmasq", report.COLUMNS, rows)]
    if suite == "growth":
        return [("Growth", growth.COLUMNS, growth.measure(args.rounds, args.networks, args.ports))]
    if suite == "builtin":
        rows = builtin.measure(lab, args.rounds, args.ports, 10 * args.networks)
        return [("The built-in mode", builtin.COLUMNS, rows)]
    if suite == "host":
        return [("Host mode", host.COLUMNS, host.measure(args.rounds, args.taps))]
    if suite == "dns":
        return [("DNS in host mode", dns.COLUMNS, dns.measure(args.rounds))]
    if suite == "handover":
        return [("Reloads and restarts", handover.COLUMNS, handover.measure(args.rounds))]
    if suite == "lean":
        return [("A lean host", lean.COLUMNS, lean.measure(lab))]
    if suite == "tickets":
        return [("Tickets", tickets.COLUMNS, tickets.measure(args.rounds))]
    if suite == "recovery":
        return [("Recovery", recovery.COLUMNS, recovery.measure(lab, args.rounds))]
    if suite == "ovn":
        with control.fresh(Lab.from_environment(has_ovn=True)) as ovn_lab:
            rows = ovn.measure(ovn_lab, args.rounds, args.seconds, args.networks, args.other_ports)
        return [("OVN", report.COLUMNS, rows)]
    if suite == "calico":
        return [("Calico", calico.COLUMNS, calico.measure(args.hosts))]
    return cloud.measure(lab, args.hosts, args.factor, args.spread, args.outage)


def parse():
    parser = argparse.ArgumentParser(prog="tox -e bench --", description=__doc__)
    parser.add_argument("suites", nargs="*", help=f"of {', '.join(SUITES)}; by default all")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4, help="of load in each metadata sample")
    parser.add_argument("--networks", type=int, default=50, help="on the host, in dhcp and ovn")
    parser.add_argument("--ports", type=int, default=1000, help="on the network that gets casts")
    parser.add_argument("--taps", type=int, default=10_000, help="on the largest compute host")
    parser.add_argument("--other-ports", type=int, default=20_000, help="in the large OVN cloud")
    parser.add_argument("--hosts", type=int, default=2000, help="in cloud and calico")
    parser.add_argument("--factor", type=int, default=4, help="by which its intervals are longer")
    parser.add_argument("--spread", type=float, default=460, help="its host_start_spread")
    parser.add_argument("--outage", type=float, default=60, help="seconds until Neutron restarts")
    parser.add_argument("--minutes", type=float, default=20, help="of the soak")
    parser.add_argument("--output", type=Path, default=Path("build/benchmarks"))
    args = parser.parse_args()
    if unknown := set(args.suites) - set(SUITES):
        parser.error(f"there is no suite {unknown.pop()}")
    if min(each for each in vars(args).values() if isinstance(each, int | float)) < 1:
        parser.error("each number must be at least 1")
    if not 10 <= args.other_ports <= 30_000:
        parser.error("--other-ports must be from 10 to 30,000")
    if not 1000 < args.taps <= 60_000:
        parser.error("--taps must be above 1,000 and at most 60,000")
    return args


def main():
    args, done, output = parse(), [], sys.stdout
    # The benchmark's own client libraries would log every outage that a suite causes.
    logging.disable(logging.ERROR)
    args.output.mkdir(parents=True, exist_ok=True)
    # The suite `ovn` starts a lab of its own, and `calico` needs none.
    needs_lab = {*(args.suites or SUITES)} - {"ovn", "calico"}
    # A closing agent prints its log, which does not belong among the tables.
    with (
        control.for_run(Lab.from_environment()) if needs_lab else contextlib.nullcontext() as lab,
        open(args.output / "agents.log", "w") as log,
        contextlib.redirect_stdout(log),
        open(args.output / "results.md", "w", buffering=1) as results,
    ):
        for suite in args.suites or SUITES:
            for title, columns, rows in tables(suite, lab, args):
                done.append((columns, rows))
                for stream in output, results:
                    print(f"## {title}\n\n{report.table(columns, rows)}", file=stream, flush=True)
    if compared := [row for names, rows in done if names[:5] == report.COLUMNS[:5] for row in rows]:
        report.chart(compared, args.output / "chart.svg")
    return int(any(row[-1] == "missed" for _, rows in done for row in rows))


if __name__ == "__main__":
    try:
        sys.exit(main())
    except LabError as error:
        sys.exit(str(error))
