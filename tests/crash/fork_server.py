"""A process that has done its imports, and forks a real server for each line of its input."""

import asyncio
import gc
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
import traceback
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from unittest import mock

from tests.crash.clock import Clock, shared_integers

GRANT_TOKENS = 8  # in place of the server's own largest grant, so that a short reply needs several
LETTER = "a"  # the one token that the model says
ADAPTER_TARGETS = {"model.layers.0.self_attn.q_proj": (3, 5)}
_REQUEST_SEEDS = 8
_PART_BYTES = 1024  # so that a short stream with an Idempotency-Key is stored in several


class ForkServer:
    def __init__(self, folder, environment):
        self.generated = shared_integers(folder / "generated", _REQUEST_SEEDS)  # tokens, by their request's `seed`
        self._process = subprocess.Popen(
            [sys.executable, "-m", __name__, folder / "generated"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            bufsize=0,
            cwd=Path(__file__).parents[2],
            env=os.environ | environment,
        )

    def close(self):
        self._process.communicate()

    def fork(self, log, folder, **settings):
        """One server at a time."""
        self._process.stdin.write(json.dumps([str(log), str(folder), settings]).encode() + b"\n")
        return Server(self._process.stdout)


class Server:
    def __init__(self, reports):
        self._reports = reports
        self.pid = json.loads(reports.readline())["pid"]
        self._status = None

    def await_port(self):
        """None if it ends before it serves."""
        report = json.loads(self._reports.readline())
        self._status = report.get("status")
        return report.get("port")

    def kill(self, signal_number=signal.SIGKILL):
        if self._status is None:
            with suppress(ProcessLookupError):
                os.kill(self.pid, signal_number)

    def wait(self):
        """Returns the exit status, as `subprocess` gives it."""
        while self._status is None:
            self._status = json.loads(self._reports.readline()).get("status")
        return self._status


def _report(**fields):
    os.write(1, json.dumps(fields).encode() + b"\n")


def _load(generated):
    """Imports the server, and returns `serving` for it."""
    # No grammar or SDK is used, and torch, which xgrammar imports, would treble the cost of a fork.
    sys.modules |= {name: mock.MagicMock() for name in ("xgrammar", "openai")}
    mock.patch("uvloop.run", asyncio.run).start()  # uvloop's timers would not follow the clock
    mock.patch("fairlane.gateway.pipeline.credit.MAX_CREDIT_TOKENS", GRANT_TOKENS).start()
    mock.patch("fairlane.gateway.inference.idempotency.recording.PART_BYTES", _PART_BYTES).start()
    from fairlane.tokenize.encoder import PromptEncoder
    from tests.support.live import TEXT, serving
    from tests.support.tiny_tokenizers import tiny_tokenizer

    tokenizer = tiny_tokenizer("byte-level")

    def next_token(output, sampling):
        generated[sampling.seed if sampling.seed in range(_REQUEST_SEEDS) else 0] += 1
        return tokenizer.token_to_id(LETTER)

    # From the first step on, because a stored batch resumes before `serving` yields.
    says_letter = property(lambda runner: next_token, lambda runner, script: None)
    mock.patch("tests.support.fake_runner.ScriptedRunner.next_token", says_letter, create=True).start()

    with (  # for what is imported or built on first use
        tempfile.TemporaryDirectory() as folder,
        closing(PromptEncoder(tokenizer, None, 1)) as encoder,
        serving(Path(folder), encoder) as live,
    ):
        live.post(TEXT, max_tokens=1)
    encoder = PromptEncoder(tokenizer, None, 1)  # whose threads start with its first prompt
    return partial(serving, encoder=encoder, adapter_targets=ADAPTER_TARGETS)


def _serve(run, log, folder, settings):
    """The forked process. It ends at once if any of its threads fails, as when it refuses to start."""

    def fail(error):
        traceback.print_exception(error)
        os._exit(1)

    _report(pid=os.getpid())
    os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
    threading.excepthook = lambda failure: fail(failure.exc_value)
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        with run(Path(folder), **settings) as live:
            _report(port=live.port)
            signal.sigwait([signal.SIGTERM])
    except BaseException as error:
        fail(error)
    os._exit(0)


def main():
    Clock(os.environ["CRASH_CLOCK"]).install()
    run = _load(shared_integers(sys.argv[1], _REQUEST_SEEDS))
    gc.disable()  # a forked server is short-lived, and a collection would copy every page
    for line in sys.stdin:
        if not (pid := os.fork()):
            _serve(run, *json.loads(line))
        _report(status=os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1]))


if __name__ == "__main__":
    main()
