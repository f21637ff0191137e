"""The engine's thread, which alone touches the models' schedulers and runners."""

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import TypeVar

from fairlane.engine import stats_total
from fairlane.engine.device_queue import DeviceQueue
from fairlane.engine.kv_cache.exporter import PageExporter
from fairlane.engine.model_loop import Demand, ModelLoop
from fairlane.engine.profiling import chrome_trace
from fairlane.engine.profiling.recording import DeviceProfiler, Recording, current_recording
from fairlane.engine.step_meter import StepMeter
from fairlane.engine.step_plan import RunnerLost
from fairlane.engine_api import (
    DEFAULT_MAX_SLOWDOWN,
    Deliver,
    Delta,
    EngineStats,
    ExportedPages,
    Finish,
    FlowId,
    FlowReport,
    StepBounds,
    StepSettings,
    StepStats,
    Submission,
    Usage,
)

logger = logging.getLogger(__name__)

_BLOCKED_POLL_S = 0.002
_SHARED_S = 5.0  # for which a model that has had work is likely to get more

Command = Callable[[], list[Delta] | None]
Result = TypeVar("Result")


class Engine:
    """Commands come in through one inbox, and deltas leave through one call a step. Models take turns at steps."""

    def __init__(
        self,
        models: Mapping[str, ModelLoop] | None = None,
        *,
        stuck_after_s: float = math.inf,
        max_slowdown: float = DEFAULT_MAX_SLOWDOWN,
        new_device_profiler: Callable[[], DeviceProfiler | None] = lambda: None,
    ) -> None:
        self.stuck_after_s = stuck_after_s
        self._new_device_profiler = new_device_profiler
        self._models = dict(models or {})  # replaced and never changed, as other threads read it
        self._exporters: dict[str, PageExporter] = {}  # likewise; of the models whose pages other replicas may have
        self._stats: dict[str | None, EngineStats] = {None: EngineStats()}  # None has the models that have gone
        self._step_settings: Mapping[str, StepSettings] = {}
        self._queue = DeviceQueue(max_slowdown)
        self._latest: str | None = None  # the model that took the last step
        self._switched_at_s = -math.inf
        self._blocked: set[str] = set()  # models that could compute nothing, since the last step of any
        self._inbox: SimpleQueue[Command] = SimpleQueue()
        self._open_ids: dict[str, str] = {}  # submitted, and still owed a final delta; with each one's model
        self._calls: set[Future[object]] = set()
        self._lock = threading.Lock()  # so that no request or delta slips past the loop's end
        self._serving = False
        self._abandoned = False  # some requests have had their final delta without the scheduler
        self._step_began_s: float | None = None
        self._meter = StepMeter()
        self._reported_busy_s = 0.0
        self._thread = threading.Thread(target=self._run, name="fairlane-engine", daemon=True)

    @property
    def stats(self) -> EngineStats:
        return stats_total.total(*self._stats.values())

    def stats_of(self, model: str) -> EngineStats:
        return self._stats.get(model) or EngineStats()

    @property
    def step_stats(self) -> Mapping[str, StepStats]:
        return self._meter.by_model

    @property
    def busy_s(self) -> float:
        busy_s = self._meter.busy_s  # read first, so that a step which ends meanwhile is not counted twice
        if (began_s := self._step_began_s) is not None:
            busy_s += time.monotonic() - began_s
        self._reported_busy_s = max(self._reported_busy_s, busy_s)
        return self._reported_busy_s

    @property
    def kv_waste_share(self) -> float:
        shares = [loop.kv_waste_share() for loop in self._models.values()]
        used_share = sum(stats.kv_used_share for stats in self._stats.values())
        return min(1.0, sum(shares) / used_share) if used_share else 0.0

    @property
    def healthy(self) -> bool:
        began_s = self._step_began_s
        return self._serving and (began_s is None or time.monotonic() - began_s < self.stuck_after_s)

    def start(self, deliver: Deliver) -> None:
        self._deliver = deliver
        self._serving = True
        self._thread.start()

    def stop(self) -> None:
        self._serving = False
        self._inbox.put(lambda: None)

    def join(self, timeout_s: float) -> None:
        self._thread.join(timeout_s)

    def call(self, function: Callable[[], Result]) -> Result:
        """Blocks until the function has run between two steps, with nothing on the device. Not for the event loop."""
        if not self._thread.is_alive():
            return function()
        outcome: Future[object] = Future()

        def run() -> list[Delta]:
            deltas = self._pause()
            with self._lock:
                self._calls.discard(outcome)
            try:
                outcome.set_result(function())
            except Exception as error:
                outcome.set_exception(error)
            return deltas

        with self._lock:
            if not self._serving:
                raise RunnerLost("the engine has stopped")
            self._calls.add(outcome)
            self._inbox.put(run)
        return outcome.result()  # type: ignore[return-value]

    def add_model(self, name: str, loop: ModelLoop, exporter: PageExporter | None = None) -> None:
        """Blocks, as `call` does."""

        def add() -> None:
            if name in self._step_settings:
                loop.set_step_settings(self._step_settings[name])
            self._models = self._models | {name: loop}
            if exporter:
                self._exporters = self._exporters | {name: exporter}

        self.call(add)

    def remove_model(self, name: str) -> None:
        """A request of it that is still open ends with an error. Blocks, as `call` does."""

        def remove() -> None:
            gone = stats_total.total(self._stats[None], stats_total.counters_of(self._models[name].stats()))
            self._stats = {other: stats for other, stats in self._stats.items() if other != name} | {None: gone}
            self._exporters = {other: exporter for other, exporter in self._exporters.items() if other != name}
            with self._lock:
                self._models = {other: loop for other, loop in self._models.items() if other != name}
                if left := [request_id for request_id, model in self._open_ids.items() if model == name]:
                    self._abandoned = True
                    self._deliver([_failure(request_id) for request_id in left])
                    self._open_ids = {each: model for each, model in self._open_ids.items() if model != name}

        self.call(remove)

    def submit(self, requests: Sequence[Submission]) -> None:
        first = requests[0]
        with self._lock:
            if self._serving and first.model in self._models:
                self._open_ids |= {request.id: request.model for request in requests}
                self._inbox.put(partial(self._models[first.model].add, *requests))
                for name, loop in self._models.items():
                    loop.announce(first.tenant, first.tier, is_own=name == first.model)
            else:
                self._deliver([_failure(request.id) for request in requests])

    def grant(self, request_id: str, tokens: int) -> None:
        if loop := self._loop_of(request_id):
            self._inbox.put(partial(loop.grant, request_id, tokens))

    def abort(self, request_id: str) -> None:
        if loop := self._loop_of(request_id):
            self._inbox.put(partial(loop.abort, request_id))

    def cached_pages(self, model: str, block_hashes: Sequence[bytes]) -> int:
        return self._exporters[model].cached_pages(block_hashes)

    def export_pages(self, model: str, block_hashes: Sequence[bytes], producer: str = "") -> Future[ExportedPages]:
        pages: Future[ExportedPages] = Future()
        self._inbox.put(partial(self._exporters[model].add, block_hashes, producer, pages))
        return pages

    def audit(self) -> Future[str | None]:
        verdict: Future[str | None] = Future()
        verdict.set_running_or_notify_cancel()

        def check() -> None:
            try:
                self._audit()
                verdict.set_result(None)
            except RuntimeError as error:
                verdict.set_result(str(error))

        self._inbox.put(check)
        return verdict

    def start_profile(self) -> None:
        self._inbox.put(lambda: self._record_into(Recording(self._new_device_profiler())))

    def stop_profile(self) -> Future[Iterator[bytes]]:
        trace: Future[Iterator[bytes]] = Future()
        trace.set_running_or_notify_cancel()

        def stop() -> None:
            if recording := current_recording.get():
                recording.finish()
                self._record_into(None)
                trace.set_result(chrome_trace.encode(recording))

        self._inbox.put(stop)
        return trace

    def abandon(self) -> None:
        with self._lock:
            for request_id in self._open_ids:
                self._abandoned = True
                self.abort(request_id)  # in case the step does end
            self._deliver([_failure(request_id) for request_id in self._open_ids])
            self._open_ids.clear()

    def set_weight(self, tenant: str, weight: float) -> None:
        for loop in self._models.values():
            self._inbox.put(partial(loop.set_weight, tenant, weight))

    def step_bounds(self, model: str) -> StepBounds | None:
        loop = self._models.get(model)
        return loop.step_bounds if loop else None

    def set_step_settings(self, by_model: Mapping[str, StepSettings]) -> None:
        def apply() -> None:
            for name, loop in self._models.items():
                if by_model.get(name) != self._step_settings.get(name):
                    loop.set_step_settings(by_model.get(name, StepSettings()))
            self._step_settings = by_model

        self._inbox.put(apply)

    def report_flows(self) -> Future[dict[FlowId, FlowReport]]:
        reports: Future[dict[FlowId, FlowReport]] = Future()
        reports.set_running_or_notify_cancel()

        def report() -> None:
            each_model = (loop.fair_queue.report(name).items() for name, loop in self._models.items())
            reports.set_result({flow: report for items in each_model for flow, report in items})

        self._inbox.put(report)
        return reports

    def discount_flows(self, discounts: Mapping[FlowId, float]) -> None:
        for name, loop in self._models.items():
            self._inbox.put(partial(loop.fair_queue.discount, name, discounts))

    def forget(self, tenant: str) -> None:
        self._inbox.put(lambda: [delta for loop in self._models.values() for delta in loop.forget(tenant)])

    def _loop_of(self, request_id: str) -> ModelLoop | None:
        model = self._open_ids.get(request_id)
        return None if model is None else self._models.get(model)

    def _record_into(self, recording: Recording | None) -> None:
        current_recording.set(recording)
        self._restart_timers()

    def _restart_timers(self) -> None:
        for loop in self._models.values():
            loop.timer.restart()

    def _audit(self) -> None:
        for loop in self._models.values():
            loop.audit()

    def _run(self) -> None:
        try:
            while self._serving:
                self._iterate()
            self._audit()
        except RunnerLost as error:
            logger.error("The step loop has stopped: %s", error)
        except Exception:
            logger.exception("The step loop has stopped")
        finally:
            self._serving = False
            self.abandon()
            with self._lock:
                for outcome in self._calls:
                    outcome.set_exception(RunnerLost("the engine has stopped"))

    def _iterate(self) -> None:
        deltas = self._wait_for_command()() or []
        self._restart_timers()
        for _ in range(self._inbox.qsize()):
            deltas += self._inbox.get()() or []
        ready = {name: loop for name, loop in self._models.items() if loop.has_work and name not in self._blocked}
        if ready:
            self._step_began_s = began_s = time.monotonic()
            deltas += self._step(ready)
            self._step_began_s = None
            self._count_turn(time.monotonic() - began_s)
        self._stats = self._stats | {name: loop.stats() for name, loop in self._models.items()}
        with self._lock:
            if self._abandoned:
                deltas = [delta for delta in deltas if delta.request_id in self._open_ids]
            if deltas:
                for delta in deltas:
                    if delta.finish:
                        self._open_ids.pop(delta.request_id, None)
                self._deliver(deltas)
        for exporter in self._exporters.values():
            if exporter.serve(self._open_ids):
                self._inbox.put(lambda: None)  # so that an idle engine does not wait with exports left
        if self._latest in ready:
            ready[self._latest].timer.lap("deliver")
            if recording := current_recording.get():
                recording.end_step(self._latest, ready[self._latest].last_step_s, self._stats[self._latest])

    def _step(self, ready: Mapping[str, ModelLoop]) -> list[Delta]:
        now_s = time.monotonic()
        is_contested = len(ready) > 1 or now_s - self._switched_at_s < _SHARED_S
        name = self._queue.choose({name: loop.demand() if is_contested else Demand({}) for name, loop in ready.items()})
        deltas = []
        if self._latest not in (None, name):
            self._switched_at_s = now_s
            deltas = self._pause()
        self._latest = name
        loop = ready[name]
        deltas += loop.step(is_shared=is_contested)
        if loop.is_blocked:
            self._blocked.add(name)
        else:
            self._blocked.clear()
            self._queue.charge(name, loop.last_step_s)
        return deltas

    def _count_turn(self, elapsed_s: float) -> None:
        assert self._latest is not None
        loop = self._models[self._latest]
        is_drained = loop.is_blocked or not loop.has_work
        self._meter.add_turn(self._latest, elapsed_s, loop.timer.rows, loop.timer.tokens, is_drained=is_drained)

    def _pause(self) -> list[Delta]:
        return self._models[self._latest].pause() if self._latest in self._models else []

    def _wait_for_command(self) -> Command:
        """Waits while there is no work, and briefly while all the work is blocked."""
        with_work = {name for name, loop in self._models.items() if loop.has_work}
        if with_work <= self._blocked:
            self._blocked.clear()
            with suppress(Empty):
                return self._inbox.get(timeout=_BLOCKED_POLL_S if with_work else None)
        return lambda: None


def _failure(request_id: str) -> Delta:
    return Delta(request_id, finish=Finish("error", Usage()))
