"""Writes a recording in Chrome's JSON trace format, which Perfetto reads."""

import math
from collections.abc import Iterator, Sequence
from datetime import UTC, datetime
from itertools import chain, islice
from typing import Any, Final

import msgspec

from fairlane import __version__
from fairlane.engine.profiling.recording import BEGAN, ENDED, TASKS, Recording, Span

_PART_EVENTS: Final = 500  # about a millisecond's work
_TICK_US: Final = 0.125  # shorter than a kernel, and exact both as a float and in Perfetto's nanoseconds
_PROCESS: Final = 1
# Tracks are numbered as threads. The CPU's threads and the GPU's streams follow their first.
_ENGINE_TRACK: Final = 2
_FIRST_CPU_TRACK: Final = 100
_FIRST_GPU_TRACK: Final = 100_000

Event = dict[str, Any]


def encode(recording: Recording) -> Iterator[bytes]:
    """Each part is made when it is asked for, so the caller can do other work in between."""
    about = {
        "version": __version__,
        "started_at": datetime.fromtimestamp(recording.began_at, UTC),
        "seconds": round(recording.ended_s - recording.began_s, 3),
        "notes": list(recording.notes),
    }
    yield b'{"otherData":' + msgspec.json.encode(about) + b',"traceEvents":['
    events = _Events(recording).all()
    separator = b""
    while some := list(islice(events, _PART_EVENTS)):
        yield separator + msgspec.json.encode(some)[1:-1]
        separator = b",\n"
    yield b"]}\n"


class _Events:
    """Times are whole ticks from the recording's start, so that rounding cannot make two slices overlap."""

    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._named_tracks: set[int] = set()

    def all(self) -> Iterator[Event]:
        """A slice comes before those inside it, which may begin at the same time."""
        recording = self._recording
        return chain(
            [{"ph": "M", "name": "process_name", "pid": _PROCESS, "args": {"name": "fairlane"}}],
            self._name_once(_ENGINE_TRACK, "Steps"),
            self._notes(),
            self._steps(),
            (self._slice(span, "phase", _ENGINE_TRACK) for span in recording.phases),
            (self._slice(span, "logits_processor", _ENGINE_TRACK) for span in recording.calls),
            self._cpu_kernels(),
            self._device_kernels(),
        )

    def _notes(self) -> Iterator[Event]:
        for text, at_s in self._recording.notes.items():
            yield {"ph": "i", "s": "p", "cat": "note", "name": text, "pid": _PROCESS, "ts": self._us(at_s)}

    def _steps(self) -> Iterator[Event]:
        for step in self._recording.steps:
            sizes = {"rows": step.rows, "tokens": step.tokens, "predicted_ms": round(1000 * step.predicted_s, 3)}
            yield self._slice(step.span, "step", _ENGINE_TRACK) | {"args": sizes}
            load = {"running": step.running, "waiting": step.waiting, "kv_used_tokens": step.kv_used_tokens}
            yield {"ph": "C", "name": step.span.name, "pid": _PROCESS, "ts": self._us(step.span.ended_s), "args": load}

    def _cpu_kernels(self) -> Iterator[Event]:
        for kernels, times in self._recording.runs:
            for thread, own in enumerate(times):
                track = _FIRST_CPU_TRACK + thread
                yield from self._name_once(track, f"CPU kernels {thread}")
                yield from self._stages(kernels, own.tolist(), track)

    def _stages(self, kernels: Sequence[str], times: list[list[int]], track: int) -> list[Event]:
        """Each lasts a tick at least, or a reader would put it inside the next.

        A shorter one grows backward, since a phase may end at once after its last kernel.
        """
        events = []
        began_us = math.inf
        for stage, noted in reversed(list(enumerate(times))):
            if noted[TASKS]:
                ended_us = min(began_us, self._us(noted[ENDED] / 1e9))
                began_us = min(ended_us - _TICK_US, self._us(noted[BEGAN] / 1e9))
                event = _complete(kernels[stage], "kernel", track, began_us, ended_us)
                events.append(event | {"args": {"stage": stage, "tasks": noted[TASKS]}})
        return events[::-1]

    def _device_kernels(self) -> Iterator[Event]:
        for stream, span in self._recording.device_kernels:
            yield from self._name_once(_FIRST_GPU_TRACK + stream, f"GPU stream {stream}")
            yield self._slice(span, "kernel", _FIRST_GPU_TRACK + stream)

    def _name_once(self, track: int, name: str) -> Iterator[Event]:
        if track not in self._named_tracks:
            self._named_tracks.add(track)
            yield {"ph": "M", "name": "thread_name", "pid": _PROCESS, "tid": track, "args": {"name": name}}

    def _slice(self, span: Span, category: str, track: int) -> Event:
        return _complete(span.name, category, track, self._us(span.began_s), self._us(span.ended_s))

    def _us(self, at_s: float) -> float:
        return max(0, (at_s - self._recording.began_s) * 1e6 // _TICK_US * _TICK_US)


def _complete(name: str, category: str, track: int, began_us: float, ended_us: float) -> Event:
    times = {"ts": began_us, "dur": ended_us - began_us}
    return {"ph": "X", "cat": category, "name": name, "pid": _PROCESS, "tid": track, **times}
