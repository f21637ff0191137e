"""Reads and replays public request traces: Azure's CSV, and Mooncake's JSON lines."""

import csv
import io
import json
import math
import random
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import click
import msgspec

from fairlane.bench.words import some_words

BLOCK_TOKENS = 512  # the tokens that each Mooncake block hash covers

_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_Length = Annotated[int, msgspec.Meta(ge=0, le=10**9)]


class TraceRequest(NamedTuple):
    at_s: float
    input_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()  # block hashes: prompts with the same leading ones share a prefix


class _MooncakeLine(msgspec.Struct):
    timestamp: float  # ms
    input_length: _Length
    output_length: _Length
    hash_ids: list[int] = msgspec.field(default_factory=list)


def read_trace(path: Path) -> list[TraceRequest]:
    """The trace's requests, in time order."""
    data = path.read_bytes()
    text = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline=None)
    lines = [(number, line.strip()) for number, line in enumerate(text, 1) if line.strip(",;\t \n")]
    is_json = bool(lines) and lines[0][1].startswith("{")
    requests = []
    delimiter = max(",;\t", key=lines[0][1].count) if lines else ","
    header = [] if is_json or not lines else [cell.lower() for cell in _cells(lines.pop(0)[1], delimiter)]
    if not lines or not (is_json or set(_AZURE_COLUMNS) <= set(header)):
        raise click.ClickException(
            f"{path} must be CSV that begins with TIMESTAMP, ContextTokens and GeneratedTokens, or JSON lines of "
            "timestamp, input_length, output_length and hash_ids, with at least one request"
        )
    for number, line in lines:
        try:
            requests.append(_mooncake(line) if is_json else _azure(header, _cells(line, delimiter)))
        except (ValueError, msgspec.DecodeError) as error:
            raise click.ClickException(f"{path}, line {number}: {error}") from error
    return sorted(requests, key=lambda request: request.at_s)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _mooncake(line: str) -> TraceRequest:
    request = msgspec.json.decode(line, type=_MooncakeLine)
    return TraceRequest(request.timestamp / 1000, request.input_length, request.output_length, request.hash_ids)


def _azure(header: list[str], cells: list[str]) -> TraceRequest:
    if len(cells) != len(header):
        raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
    time, *lengths = (cells[header.index(name)] for name in _AZURE_COLUMNS)
    if not all(length.isdigit() for length in lengths):
        raise ValueError(f"token counts must be whole numbers, not {' and '.join(map(repr, lengths))}")
    moment = datetime.fromisoformat(time)
    return TraceRequest(moment.replace(tzinfo=moment.tzinfo or UTC).timestamp(), int(lengths[0]), int(lengths[1]))


class Replay:
    """A trace, scaled in time and size. If more requests are needed than it has, it repeats with new text."""

    def __init__(
        self, name: str, requests: list[TraceRequest], *, speed: float, size_scale: float, context_tokens: int
    ) -> None:
        self._title = f"{name} at {speed:g} times its speed and {size_scale:g} times its sizes"
        self._requests = requests
        self._speed = speed
        self._size_scale = size_scale
        self.output_lengths = tuple(self._scaled(request.output_tokens, context_tokens // 2) for request in requests)
        self._input_lengths = [
            self._scaled(request.input_tokens, context_tokens - output_tokens)
            for request, output_tokens in zip(requests, self.output_lengths, strict=True)
        ]

    def __str__(self) -> str:
        return self._title

    def offsets_s(self, count: int, rate: float | None) -> list[float]:
        """Arrival times. With a `rate`, they are scaled to that mean rate, which keeps the trace's bursts."""
        requests = self._requests
        size = len(self._requests)
        lap_s = (requests[-1].at_s - requests[0].at_s) * (1 + 1 / size)
        offsets_s = [
            number // size * lap_s + requests[number % size].at_s - requests[0].at_s for number in range(count)
        ]
        if rate and not offsets_s[-1]:  # the trace's timestamps are too coarse to separate these requests
            return [number / rate for number in range(count)]
        speed = rate * offsets_s[-1] / (count - 1) if rate else self._speed
        return [offset_s / speed for offset_s in offsets_s]

    def prompts(self, count: int, rng: random.Random) -> list[str]:
        seed = rng.random()
        prompts = []
        for number in range(count):
            lap, index = divmod(number, len(self._requests))
            wanted = self._input_lengths[index]
            text = ""
            made = 0
            for position, block in enumerate(self._requests[index].blocks, 1):
                size = min(wanted, math.ceil(position * BLOCK_TOKENS * self._size_scale)) - made
                text = text + some_words(random.Random(f"{seed} {lap} {block}"), size)
                made = made + size
            prompts.append(text + some_words(rng, wanted - made))
        return prompts

    def _scaled(self, tokens: int, limit: int) -> int:
        return min(limit, max(1, round(tokens * self._size_scale)))
