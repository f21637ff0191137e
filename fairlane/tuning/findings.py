"""What the tuner is asked, and what it finds."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from fairlane.bench.metrics import Metrics, Slo
from fairlane.config import Settings
from fairlane.tuning.checks import Check
from fairlane.tuning.isolation import Isolation
from fairlane.tuning.replica import Candidate
from fairlane.tuning.search import Found
from fairlane.tuning.simulator import Machine
from fairlane.tuning.traffic import Traffic


@dataclass(frozen=True)
class Job:
    settings: Settings
    slo: Slo
    traffic: Traffic
    size_scale: float
    candidates: int  # to check on a real server, beside the base
    trial_s: float
    time_limit_s: float
    trades_isolation: bool
    price_per_hour: float | None
    busy_hours: int

    @property
    def base(self) -> Candidate:
        return Candidate(self.settings.max_num_seqs, self.settings.max_num_batched_tokens)


@dataclass
class Findings:
    """It is filled in as the tuner goes, and some stays empty if no setting meets the SLO."""

    job: Job
    machine: Machine
    traffic: Traffic  # fitted to the machine
    sample_requests: int
    stretch_requests: int = 0
    candidates_tried: int = 0
    is_search_cut: bool = False  # by the time limit
    isolations: Mapping[Candidate, Isolation] = field(default_factory=dict)
    passed_over: Found | None = None  # the best of those that would weaken isolation, if it beats the others
    checks: list[Check] = field(default_factory=list)
    unchecked: list[Found] = field(default_factory=list)  # for want of time
    frontiers: Mapping[Candidate, Sequence[tuple[float, Metrics]]] = field(default_factory=dict)  # by rate, simulated
    failure: str | None = None
    duration_s: float = 0.0

    @property
    def chosen(self) -> Check | None:
        return max((check for check in self.checks if check.rate), key=lambda check: check.rate, default=None)

    @property
    def base_rate(self) -> float:
        return next((check.rate for check in self.checks if check.found.candidate == self.job.base), 0.0)
