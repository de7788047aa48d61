"""Runs in the machine: takes shell scripts from a virtio port, one JSON object on each line."""

import json
import subprocess
import tempfile
import time

with open("/dev/virtio-ports/control", "r+b", buffering=0) as port:
    lines = open(port.fileno(), "rb", closefd=False)  # noqa: SIM115
    while True:
        if not (line := lines.readline()):
            time.sleep(0.05)  # Nobody is connected.
            continue
        job = json.loads(line)
        with tempfile.TemporaryFile("w+", errors="replace") as output:
            command = ["timeout", str(job["timeout"]), "bash", "-ec", job["script"]]
            status = subprocess.call(
                command, stdin=subprocess.DEVNULL, stdout=output, stderr=output
            )
            output.seek(0)
            reply = json.dumps({"id": job["id"], "status": status, "output": output.read()})
        rest = f"\n{reply}\n".encode()
        while rest:
            rest = rest[port.write(rest) :]
