"""Progress, and the table and chart in which every benchmark ends."""

import os
import statistics
import sys

COLUMNS = ("Measure", "Stock", "Ours", "Our range", "To stock", "Target", "Verdict")


def progress(text):
    print(f"{text}, load {os.getloadavg()[0]:.1f}", file=sys.stderr, flush=True)


def number(value):
    return f"{value:,.0f}" if value >= 100 or value == int(value) else f"{value:.3g}"


def compare(name, stock, ours, *, at_least=None, at_most=None, flawed=False):
    """A row of COLUMNS, from the medians. The targets are multiples of the stock figure."""
    ratio = statistics.median(ours) / statistics.median(stock)
    target, met = "", None
    if at_least:
        target, met = f"{at_least:g} times", ratio >= at_least
    elif at_most is not None:
        target, met = f"{at_most:.0%}", ratio <= at_most
    return (
        name,
        number(statistics.median(stock)),
        number(statistics.median(ours)),
        f"{number(min(ours))} to {number(max(ours))}",
        f"{ratio:.0%}" if ratio < 1 else f"{ratio:.1f} times",
        target,
        verdict(met and not flawed) if target else "",
    )


def verdict(met):
    return "met" if met else "missed"


def table(columns, rows):
    lines = (columns, ["---"] * len(columns), *rows)
    return "".join(f"| {' | '.join(map(str, line))} |\n" for line in lines)


def chart(rows, path):
    """For rows of COLUMNS that have a target: how many times better than stock we are."""
    import matplotlib.figure  # Only the bench environment has it.

    bars = {}
    for name, stock, ours, *_, target, outcome in rows:
        if not (target and stock):
            continue
        low, high = (float(text.replace(",", "")) for text in (stock, ours))
        if high:
            bars[name] = (high / low if "times" in target else low / high), outcome
    figure = matplotlib.figure.Figure(figsize=(10, 1 + 0.35 * len(bars)), layout="constrained")
    axes = figure.subplots()
    colours = ["tab:blue" if outcome == "met" else "tab:orange" for _, outcome in bars.values()]
    drawn = axes.barh([*bars], [factor for factor, _ in bars.values()], color=colours, log=True)
    axes.bar_label(drawn, fmt="%.1f", padding=3)
    axes.invert_yaxis()
    axes.margins(x=0.1)
    axes.set_xlabel("Times better than stock; orange misses its target")
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})
