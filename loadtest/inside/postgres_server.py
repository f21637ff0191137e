"""A PostgreSQL server of one's own, on loopback, in a temporary folder."""

import asyncio
import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

import asyncpg

PASSWORD = "ledger-secret"

_START_TIMEOUT_S = 60


def find_programs() -> Path | None:
    """Their folder. Debian keeps it off PATH."""
    packaged = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    found = packaged[-1] if packaged else shutil.which("initdb")
    return Path(found).parent if found else None


class PostgresServer:
    def __init__(self, programs: Path) -> None:
        """PostgreSQL refuses to run as root, so root runs it as `nobody`."""
        self._programs = programs
        self._user = "nobody" if os.geteuid() == 0 else None
        self._folder = Path(tempfile.mkdtemp(prefix="fairlane-postgres-"))
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.port: int = probe.getsockname()[1]
        (self._folder / "password").write_text(PASSWORD)
        if self._user:
            shutil.chown(self._folder, self._user)
            shutil.chown(self._folder / "password", self._user)
        options = ["-U", "fairlane", "--pwfile=password", "-A", "scram-sha-256", "-E", "UTF8", "--no-locale", "-N"]
        if self._spawn("initdb", "-D", "data", *options).wait():
            raise RuntimeError(f"initdb failed; see {self._folder / 'log'}")
        self.start()

    def url(self, database: str = "postgres") -> str:
        return f"postgresql://fairlane:{PASSWORD}@127.0.0.1:{self.port}/{database}"

    def start(self) -> None:
        self.process = self._spawn("postgres", "-D", "data", "-h", "127.0.0.1", "-p", str(self.port), "-k", "")
        deadline_s = time.monotonic() + _START_TIMEOUT_S
        while self._spawn("pg_isready", "-h", "127.0.0.1", "-p", str(self.port), "-U", "fairlane").wait():
            if self.process.poll() is not None or time.monotonic() > deadline_s:
                raise RuntimeError(f"PostgreSQL did not start: {(self._folder / 'log').read_text()[-1000:]}")
            time.sleep(0.05)

    def crash(self) -> None:
        """An immediate shutdown, after which a start recovers from the write-ahead log."""
        self.process.send_signal(signal.SIGQUIT)
        self.process.wait()

    def close(self) -> None:
        self.crash()
        shutil.rmtree(self._folder)

    def query(self, sql: str, database: str = "postgres") -> list[tuple[Any, ...]]:
        async def fetch() -> list[tuple[Any, ...]]:
            connection = await asyncpg.connect(self.url(database))
            try:
                return list(map(tuple, await connection.fetch(sql)))
            finally:
                await connection.close()

        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # it leaves the thread's own loop set
            return runner.run(fetch())

    def _spawn(self, program: str, *arguments: str) -> subprocess.Popen[bytes]:
        with (self._folder / "log").open("ab") as log:
            command = [str(self._programs / program), *arguments]
            return subprocess.Popen(command, cwd=self._folder, user=self._user, stdout=log, stderr=log)
