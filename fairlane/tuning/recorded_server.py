"""`python -m fairlane.tuning.recorded_server FOLDER PORT`: the server of the folder's settings file, on loopback.

It describes itself and logs its steps in that folder. No FAIRLANE_ variable applies, as one may name a live store.
"""

import dataclasses
import logging
import os
import pickle
import sys
import threading
import time
from array import array
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Final

from fairlane.config import load_settings
from fairlane.errors import StartupError
from fairlane.tuning.replica import Replica

if TYPE_CHECKING:
    from fairlane.engine.startup.build import EngineParts

SETTINGS_FILE: Final = "settings.toml"
REPLICA_FILE: Final = "replica"
STEPS_FILE: Final = "steps"
WRITE_EVERY_S: Final = 0.2


class _StepLog:
    """A thread of its own writes the file, because the engine's would give up the GIL to do so."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._steps: deque[tuple[float, ...]] = deque()
        self._parent = os.getppid()
        path.touch()
        threading.Thread(target=self._write_while_parent_lives, daemon=True).start()

    def add(self, counts: Sequence[float], duration_s: float) -> None:
        """In the order of `step_times.py`'s columns."""
        tokens, _, samples, pairs, reads, *_ = counts
        self._steps.append((time.monotonic(), duration_s, tokens, samples, pairs, reads))

    def _write_while_parent_lives(self) -> None:
        with self._path.open("ab", buffering=0) as file:
            while os.getppid() == self._parent:
                time.sleep(WRITE_EVERY_S)
                file.write(array("d", [number for _ in range(len(self._steps)) for number in self._steps.popleft()]))
        os._exit(1)


def describe(parts: "EngineParts") -> Replica:
    kv_cache = parts.scheduler.kv_cache
    config = parts.runner.model.config
    return Replica(
        settings=parts.settings,
        timing=parts.timing,
        cost_model=dataclasses.replace(parts.scheduler.cost_model),
        pages=kv_cache.pool.page_count,
        context_tokens=parts.context_tokens,
        vocab_size=config.vocab_size,
        attention_tokens=config.attention_tokens,
        groups=kv_cache.groups,
        state_slots=kv_cache.states.pool.page_count if kv_cache.states else 0,
        overlaps=parts.runner.is_async,
    )


def _serve(folder: Path, port: str) -> None:
    log = _StepLog(folder / STEPS_FILE)
    from fairlane import server  # the tuner imports this module too, and has no need of torch
    from fairlane.gateway.http.listeners import open_listeners
    from fairlane.tenancy.stores.sqlite.file_system import mark_temporary

    (data_folder := folder / "data").mkdir()
    mark_temporary(data_folder)
    own = {"host": "127.0.0.1", "port": port, "data_dir": str(data_folder)}
    settings = load_settings(own, {}, folder / SETTINGS_FILE)
    with ExitStack() as resources:
        listeners = open_listeners(settings, resources)
        loop, gateway, parts = server.open_gateway(settings, resources, os.environ["FAIRLANE_ADMIN_KEY"])
        if parts is None:
            raise StartupError(f"{settings.model} generates no text, so it has no first token or token gap to tune for")
        (folder / REPLICA_FILE).write_bytes(pickle.dumps(describe(parts)))
        parts.scheduler.cost_model.on_observed = log.add
        loop.run(server.run(gateway, listeners))


if __name__ == "__main__":
    logging.basicConfig(format="%(levelname)s %(message)s")
    try:
        _serve(Path(sys.argv[1]), sys.argv[2])
    except StartupError as error:
        sys.exit(str(error))
