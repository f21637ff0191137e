"""A real haproxy on loopback, with the project's own configuration."""

import socket
import subprocess
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support import program, wait_until
from tests.support.live import Http

DEPLOY = Path(__file__).parents[2] / "deploy"


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def haproxy(replicas, configuration=DEPLOY / "haproxy.cfg"):
    """Yields a client, with the first replica's key."""
    front = Http(free_port(), replicas[0].key, replicas[0].model)
    addresses = {f"REPLICA_{n}": f"127.0.0.1:{replica.port}" for n, replica in enumerate(replicas, 1)}

    def answers():
        with suppress(OSError):
            return front.call("GET", "/ready").status == 200

    command = [program("haproxy"), "-db", "-q", "-f", configuration]
    with subprocess.Popen(command, env=addresses | {"LISTEN": f"127.0.0.1:{front.port}"}) as process:
        try:
            wait_until(answers)
            yield front
        finally:
            process.kill()
