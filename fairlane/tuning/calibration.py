"""Times a real server's steps on the traffic, so that the simulator's clock can be fitted to them."""

import statistics
from collections.abc import Sequence
from typing import Final

import numpy as np

from fairlane.bench.metrics import ttft_ms
from fairlane.tuning.replica import Candidate
from fairlane.tuning.requests import Request
from fairlane.tuning.simulator import Machine
from fairlane.tuning.step_times import DURATION_S, LOG_COLUMNS, Log, fit, slowdown
from fairlane.tuning.trial_server import TrialServer

BUDGET_TOKENS: Final = 2048  # of the first server, so that steps of every size are timed

_PROBE: Final = Request(0, 8, 1)
_PROBES: Final = 9
_PROMPT_TOKENS: Final = (24, 48, 96, 192, 384, 768, 1536)
_MAX_PROMPT_MS: Final = 500  # after which no longer prompt is tried
_LOADS: Final = ((0, 0.1), (1 / 8, 0.15), (1, 0.4))  # clients as a share of the rows, for a share of a trial's time


class Calibration:
    """It keeps every server's steps. The latest count for the most."""

    def __init__(self) -> None:
        self._log: Log = np.empty((0, LOG_COLUMNS))
        self._gateway_s = 0.0

    def measure(self, server: TrialServer, sample: Sequence[Request], trial_s: float) -> Machine:
        """Lone prompts of growing size, and then the traffic at growing concurrency."""
        replica = server.replica
        probe = _PROBE._replace(prompt_tokens=min(_PROBE.prompt_tokens, replica.context_tokens - 1))
        server.one_by_one([probe])
        server.new_steps()  # the first pays for page faults
        probe_ms = statistics.median(map(ttft_ms, server.one_by_one([probe] * _PROBES)))
        self._gateway_s = max(0.0, probe_ms / 1000 - float(np.median(self._read(server)[:, DURATION_S])))
        for tokens in _PROMPT_TOKENS:
            if tokens >= replica.context_tokens:
                break
            if min(map(ttft_ms, server.one_by_one([Request(0, tokens, 1)] * 2))) > _MAX_PROMPT_MS:
                break
        for rows_share, time_share in _LOADS:
            clients = max(1, round(rows_share * replica.rows(Candidate())))
            server.keep_busy(sample, clients, time_share * trial_s)
        return self.update(server)

    def update(self, server: TrialServer) -> Machine:
        self._read(server)
        return Machine(server.replica, fit(self._log), self._gateway_s)

    def slowdown(self, server: TrialServer, machine: Machine) -> float:
        """How long the steps since the last call took, over what `machine` predicts for them."""
        return slowdown(machine.step_times, self._read(server))

    def _read(self, server: TrialServer) -> Log:
        self._log = np.vstack([self._log, steps := server.new_steps()])
        return steps
