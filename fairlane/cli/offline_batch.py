"""Runs one batch file through the server's own adapter and pipeline, with no socket and a temporary store."""

import asyncio
import dataclasses
import fcntl
import hashlib
import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from msgspec.structs import replace
from tqdm import tqdm

from fairlane import disk
from fairlane.batches import results
from fairlane.batches.journal import Journal
from fairlane.batches.records import BATCH_PREFIX, new_id
from fairlane.batches.steps import finish
from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.gateway.app import Gateway
from fairlane.gateway.batch.line_runner import LineRunner
from fairlane.gateway.batch.tenant_slots import TenantSlots
from fairlane.gateway.lifecycle import running
from fairlane.gateway.tasks import background
from fairlane.server import follow_unless_rank_zero, open_gateway
from fairlane.tenancy.records import Tenant
from fairlane.tenancy.stores.sqlite.file_system import mark_temporary

_TENANT = Tenant("batch", 0)
_PROGRESS_EVERY_S = 0.2


def run_batch_file(
    settings: Settings, source: Path, output: Path, lines: int, *, overwrite: bool
) -> list[tuple[int, str]]:
    """Returns the number and the error of each line that failed."""
    follow_unless_rank_zero(settings)
    with ExitStack() as resources:
        scratch = resources.enter_context(tempfile.TemporaryDirectory(prefix="fairlane-"))
        mark_temporary(Path(scratch))
        settings = replace(settings.alone(), data_dir=scratch, request_log=False)
        try:
            partial = _journal_path(settings, source, output, Path(scratch))
            _lock(resources.enter_context(open(partial, "ab", opener=disk.private)), output)
            journal = resources.enter_context(closing(Journal(partial)))
            finish(journal.replay())
            resources.callback(lambda: None if journal.finished else partial.unlink(missing_ok=True))
            if len(journal.finished) < lines:
                loop, gateway, _ = open_gateway(settings, resources)
                loop.run(_run_lines(gateway, source, journal, lines))
            if len(journal.finished) < lines:
                done = len(journal.finished)
                raise StartupError(f"stopped after {done} of {lines} lines; run the same command again to resume")
            with _open_output(output, f"{partial.stem}.writing", overwrite=overwrite) as file:
                failures = _write_output(source, journal, file)
            partial.unlink()
        except OSError as error:
            raise StartupError(f"cannot write {output}: {error}") from error
    return failures


def _journal_path(settings: Settings, source: Path, output: Path, scratch: Path) -> Path:
    """The name hashes the input and the model, so that another run's results are never taken for these."""
    if output.exists() and not output.is_file():  # a pipe or a terminal
        return scratch / "journal"
    with source.open("rb") as file:
        digest = hashlib.file_digest(file, lambda: hashlib.sha256(settings.model.encode()))
    return output.with_name(f"{output.name}.{digest.hexdigest()[:16]}.partial")


def _lock(journal_file: BinaryIO, output: Path) -> None:
    try:
        fcntl.flock(journal_file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError as error:
        raise StartupError(f"another run of this file is already writing its results to {output}") from error


async def _run_lines(gateway: Gateway, source: Path, journal: Journal, lines: int) -> None:
    await gateway.directory.add_tenant(_TENANT)
    served = gateway.line_dependencies
    dependencies = dataclasses.replace(served, responses=dataclasses.replace(served.responses, may_store=False))
    runner = LineRunner(dependencies, _TENANT.id, "", new_id(BATCH_PREFIX), journal, TenantSlots(gateway.settings))
    for stop_signal in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(stop_signal, runner.stop)
    async with running(gateway), background(runner.run(source)) as (work,):
        with tqdm(total=lines, initial=len(journal.finished), desc="Answering", unit=" lines") as progress:
            while not work.done():
                await asyncio.wait([work], timeout=_PROGRESS_EVERY_S)
                progress.update(len(journal.finished) - progress.n)
                if not gateway.state.engine.healthy:
                    runner.stop()


@contextmanager
def _open_output(output: Path, temporary_name: str, *, overwrite: bool) -> Iterator[BinaryIO]:
    """A regular file appears whole or not at all, so an interrupted run leaves nothing that keeps it from resuming."""
    if output.exists() and not output.is_file():
        with output.open("wb") as stream:
            yield stream
        return
    target = output.resolve()
    temporary = target.with_name(temporary_name)
    try:
        with open(temporary, "wb", opener=disk.private) as file:
            yield file
        if disk.size_of(target) and not overwrite:
            raise StartupError(f"{output} was created during the run; move it away, and run the same command again")
        disk.publish(temporary, target)
    finally:
        temporary.unlink(missing_ok=True)


def _write_output(source: Path, journal: Journal, file: BinaryIO) -> list[tuple[int, str]]:
    failures = []
    for succeeded, data in filter(None, results.ordered_output(source, journal, "cancelled")):
        file.write(data)
        if not succeeded:
            failed = json.loads(data)
            failures.append((failed["line"], failed["response"]["body"]["error"]["message"]))
    return failures
