"""What the kernel says a process may do."""

from pathlib import Path


def kernel_status(process):
    lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
    return {name: value.split() for name, value in (line.split(":", 1) for line in lines)}


def assert_unprivileged(process):
    status = kernel_status(process)
    for name in "CapInh", "CapPrm", "CapEff", "CapAmb":
        assert int(status[name][0], 16) == 0, name
    assert status["NoNewPrivs"] == ["1"]
