"""`config`: print each option's effective value and where it came from. It asks no agent."""

import dataclasses
from collections.abc import Sequence

from metadata_proxy.config import options, origins, shared_secret
from metadata_proxy.config.origins import EffectiveOption
from metadata_proxy.config.settings import load
from metadata_proxy.ctl.outcome import Outcome

_NOTE = (
    "These are the values that the files give now. A running agent has them only after a reload, "
    "or a restart for some."
)
_SOURCE_COLUMN = 56


def run(argv: Sequence[str], program: str) -> Outcome:
    settings = load(argv, program, options.MASTER)
    found = origins.effective(settings, argv)
    sources = [each.source for each in settings.files]
    lines, section = [f"# {_NOTE}", f"# Read {', '.join(sources) or 'no file'}"], None
    lines += [f"# Warning: {warning}" for warning in settings.warnings]
    for option in found:
        if option.section != section:
            section = option.section
            lines += ["", f"[{section}]"]
        lines.append(_line(option))
    return Outcome(
        ok=all(not each.error or shared_secret.OUTSIDE_UNIT in each.error for each in found),
        data={
            "note": _NOTE,
            "files": sources,
            "warnings": list(settings.warnings),
            "options": [dataclasses.asdict(option) for option in found],
        },
        lines=lines,
    )


def _line(option: EffectiveOption) -> str:
    value = "" if option.value is None else option.value
    text = ",".join(map(str, value)) if isinstance(value, list) else value
    source = option.place if option.source == "file" else f"{option.source} {option.place or ''}"
    remarks = [str(source).strip(), option.ignored and f"ignored: {option.ignored}", option.error]
    return f"{f'{option.name} = {text}':{_SOURCE_COLUMN}} # {'; '.join(filter(None, remarks))}"
