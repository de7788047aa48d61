"""Real haproxy with the settings of Neutron's agents, and a recording server as its backend."""

import contextlib
import socketserver
import subprocess
import threading
import urllib.parse

from tests.support import haproxy, wait


@contextlib.contextmanager
def running(vm, port, backend, folder):
    """Run haproxy in the guest's own namespace, so that requests come from the guest's address."""
    address, config = vm.port["fixed_ips"][0]["ip_address"], folder / f"haproxy-{port}.conf"
    config.write_text(
        haproxy.stock_config([f"{address}:{port}"], "network", vm.port["network_id"], backend)
    )

    def listens():
        with contextlib.suppress(ConnectionError), vm.connect(address, port):
            return True

    with subprocess.Popen([*vm.prefix, "haproxy", "-db", "-f", config]) as process:
        try:
            wait.until(listens, what="haproxy")
            yield address, port
        finally:
            process.kill()


class _Recording(socketserver.StreamRequestHandler):
    def handle(self):
        with contextlib.suppress(ValueError, OSError):  # haproxy gave up in the middle.
            method, target, _ = self.rfile.readline().decode().split()
            lines = iter(lambda: self.rfile.readline().rstrip(b"\r\n").lower(), b"")
            headers = dict(line.split(b":", 1) for line in lines)
            if b"transfer-encoding" in headers:
                body = b""
                while size := int(self.rfile.readline(), 16):
                    body += self.rfile.read(size + 2)[:-2]
            else:
                body = self.rfile.read(int(headers.get(b"content-length", 0)))
            if not target.startswith("/") and (url := urllib.parse.urlsplit(target)).scheme:
                target = url.path or "/"
            self.server.seen.append((method.upper(), target, body))
            self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 0\r\nConnection: close\r\n\r\n")


class RecordingServer(socketserver.ThreadingUnixStreamServer):
    """Records the method, target and body of each request from haproxy, and answers 200."""

    daemon_threads = True

    def __init__(self, path):
        super().__init__(str(path), _Recording)
        self.seen = []
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()
