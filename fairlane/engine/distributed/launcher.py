"""Rank 0 starts the other ranks, unless torchrun has, and makes sure that none outlives it."""

import atexit
import logging
import os
import subprocess
import sys
import tempfile
import threading
import time
from pathlib import Path

import msgspec
from msgspec.structs import replace
from torch.distributed import FileStore  # type: ignore[attr-defined]

from fairlane.config import Settings
from fairlane.engine.distributed.process_group import GroupCommunicator
from fairlane.engine.distributed.shard import Shard
from fairlane.engine.distributed.torchrun import torchrun_rank
from fairlane.errors import StartupError

logger = logging.getLogger(__name__)

ARRIVED = "arrived"  # counts the local ranks that have started

_LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_EXIT_WAIT_S = 2
_STUCK_START_S = 30


class RankLauncher:
    def __init__(self, settings: Settings, folder: Path, taps: tuple[object, ...]) -> None:
        """`settings` are resolved. The other ranks receive them, and ignore their own. `taps` is the model config's."""
        self._children: list[subprocess.Popen[bytes]] = []
        self._failures: list[str] = []
        self._ending, self._closing = threading.Lock(), threading.Event()
        self._rendezvous = tempfile.TemporaryDirectory(prefix="fairlane-ranks-")
        shard = Shard.of(settings)
        try:
            store = self._start_locally(shard, settings.device) if torchrun_rank(settings) is None else None
            self.group = GroupCommunicator(shard, on_gpu=settings.device == "cuda", store=store)
            if self._children:
                settings = replace(settings, model=str(folder.absolute()), revision=None)
            settings = replace(settings, redis_url=None, ledger_url=None, otlp_traces_endpoint=None)
            self.group.broadcast(msgspec.json.encode((settings, taps)))
        except BaseException:
            self._stop_children(0)
            self._rendezvous.cleanup()
            raise
        threading.Thread(target=self._watch, name="fairlane-ranks", daemon=True).start()

    def close(self) -> None:
        """Raises if a rank was lost."""
        self._closing.set()
        self.group.end()
        failure_reason, failures = self.group.failure_reason, self._stop_children(_EXIT_WAIT_S)
        if failure_reason and self.group.loaded:
            atexit.register(_exit_now)
        else:
            self.group.close()
        self._rendezvous.cleanup()
        if failure_reason:
            raise StartupError(f"the server has stopped, as it lost a rank: {failures or failure_reason}")

    def _watch(self) -> None:
        """After a rank is lost, kills any that hangs, which unblocks the step that waits for it."""
        self.group.ended.wait()
        if not self.group.failure_reason:
            return
        failures = self._stop_children(_EXIT_WAIT_S)
        if not (self.group.loaded or self._closing.wait(_STUCK_START_S)):  # in a collective that will never end
            logger.error("The server cannot start, as it lost a rank: %s", failures or self.group.failure_reason)
            self._rendezvous.cleanup()
            _exit_now()

    def _start_locally(self, shard: Shard, device: str) -> FileStore:
        """The rendezvous is a file, so that the only sockets are the collectives' own, on loopback."""
        os.environ["GLOO_SOCKET_IFNAME"] = os.environ["NCCL_SOCKET_IFNAME"] = _LOOPBACK
        path = str(Path(self._rendezvous.name, "store"))
        environment = {name: value for name, value in os.environ.items() if not name.startswith("FAIRLANE_")}
        environment["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, sys.path))  # so that they run this very code
        for rank in range(1, shard.ranks):
            arguments = map(str, (path, device, rank, shard.tensor_size, shard.stages))
            command = [sys.executable, "-P", "-m", "fairlane.engine.startup.worker_rank", *arguments]
            # In a session of their own, so that a terminal's Ctrl-C reaches only rank 0, which drains first.
            child = subprocess.Popen(command, stdin=subprocess.PIPE, env=environment, start_new_session=True)
            self._children.append(child)
        store = FileStore(path, shard.ranks)
        while store.add(ARRIVED, 0) < len(self._children):
            if any(child.poll() is not None for child in self._children):
                raise StartupError(f"a rank did not start: {self._stop_children(0)}")
            time.sleep(0.05)
        return store

    def _stop_children(self, wait_s: float) -> str:
        """Returns which ranks had died or hung. One that exited because another was lost does not count."""
        with self._ending:
            end_s = time.monotonic() + wait_s
            for rank, child in enumerate(self._children, 1):
                with child:
                    try:
                        status = child.wait(max(0, end_s - time.monotonic()))
                        outcome = f"got signal {-status}" if status < 0 else "failed; its error is logged above"
                    except subprocess.TimeoutExpired:
                        status, outcome = 1 if wait_s else 0, "does not respond"
                        child.kill()
                if status not in (0, os.EX_UNAVAILABLE):
                    self._failures.append(f"rank {rank} {outcome}")
            self._children = []
            return ", ".join(self._failures)


def _exit_now() -> None:
    """A collective may still be waiting for the lost rank, and an orderly exit would wait for it."""
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(1)
