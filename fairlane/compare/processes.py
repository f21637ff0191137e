"""Runs the two configurations one after the other, each in a new process, so that its memory is its own."""

import logging
import multiprocessing
import os
import signal
import tempfile
import threading
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path

from tqdm import tqdm

from fairlane.compare.job import Job
from fairlane.compare.records import Run
from fairlane.config import Settings
from fairlane.errors import StartupError

_MAX_ERRORS_SHOWN = 3


def run_both(
    base: Settings, candidate: Settings, source: Path, lines: int, *, shares_tokenizer: bool
) -> tuple[Run, Run]:
    with tempfile.TemporaryDirectory(prefix="fairlane-") as scratch:
        job = Job(base, source, lines, Path(scratch), shares_tokenizer)
        first = _run_apart(job)
        if not any(answer.output_tokens for answer in first.answers):
            errors = [f"\n{source}, line {each.line}: {each.error}" for each in first.answers if each.error]
            raise StartupError(
                "the base wrote no tokens, so there is nothing to compare" + "".join(errors[:_MAX_ERRORS_SHOWN])
            )
        return first, _run_apart(replace(job, settings=candidate, base=first.answers))


def _run_apart(job: Job) -> Run:
    context = multiprocessing.get_context("spawn")
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_serve, args=(job, sender))
    process.start()
    sender.close()
    try:
        result: Run | str = receiver.recv()
    except EOFError:
        process.join()
        cause = "it may have run out of memory" if process.exitcode == -signal.SIGKILL else "its log is above"
        result = f"its process ended with status {process.exitcode}; {cause}"
    except BaseException:
        process.kill()
        raise
    finally:
        process.join()
    if isinstance(result, str):
        raise StartupError(f"the {job.role} could not run: {result}")
    return result


def _serve(job: Job, sender: Connection) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent gets it too, and ends this process
    threading.Thread(target=_end_with_parent, daemon=True).start()
    tqdm.set_lock(threading.RLock())  # its own lock is a semaphore, which a killed process would leak
    logging.basicConfig(format="%(asctime)s %(levelname)s %(message)s")
    logging.getLogger("fairlane").setLevel(logging.INFO)
    from fairlane.compare.side import run_side  # the parent has no need of torch

    try:
        sender.send(run_side(job))
    except (StartupError, OSError) as error:
        sender.send(str(error))


def _end_with_parent() -> None:
    if parent := multiprocessing.parent_process():
        parent.join()
        os._exit(1)
