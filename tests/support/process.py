"""`fairlane serve` as a process of its own."""

import os
import re
import subprocess
import sys
from contextlib import contextmanager

from tests.support import SMOLLM, wait_until
from tests.support.live import ADMIN_KEY, Http

COMMAND = [sys.executable, "-m", "fairlane"]


def clean_environment(**variables):
    return {name: value for name, value in os.environ.items() if not name.startswith("FAIRLANE_")} | variables


@contextmanager
def server_process(folder, *flags, command=COMMAND, admin_key=ADMIN_KEY, model=SMOLLM):
    """Yields a client of the server, with its `process`, its `log` and its `greeting`."""
    arguments = [*command, "serve", model, "--port", "0", "--device", "cpu", "--data-dir", str(folder / "data"), *flags]
    log, environment = (
        folder / "server.log",
        clean_environment(FAIRLANE_ADMIN_KEY=admin_key, FAIRLANE_SHUTDOWN_TIMEOUT="5"),
    )
    with (
        log.open("w") as out,
        subprocess.Popen(arguments, stdout=out, stderr=out, env=environment, cwd=folder) as process,
    ):
        try:
            wait_until(lambda: "Serving" in log.read_text() or process.poll() is not None, timeout_s=240)
            greeting = log.read_text()
            assert process.poll() is None, greeting
            key = re.search(r"Bearer (fl-\w+)", greeting)
            client = Http(int(re.search(r"Serving.*:(\d+)/v1", greeting)[1]), key and key[1], model)
            client.process, client.greeting, client.log = process, greeting, log
            yield client
        finally:
            process.terminate()
