"""Reads and replays public request traces: Azure's CSV, and Mooncake's JSON lines."""

import csv
import hashlib
import io
import itertools
import json
import math
import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, NamedTuple

import click
import msgspec

from fairlane.bench.words import some_words

BLOCK_TOKENS = 512  # the tokens that each Mooncake block hash covers

_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_MAX_TOKENS = 10**9
_MAX_HEADER_CHARACTERS = 100_000


class TraceRequest(NamedTuple):
    at_s: float
    input_tokens: int
    output_tokens: int
    blocks: Sequence[int] = ()  # block hashes: prompts with the same leading ones share a prefix


class _MooncakeLine(msgspec.Struct):
    timestamp: Annotated[float, msgspec.Meta(ge=-1e15, le=1e15)]  # ms
    input_length: float
    output_length: float
    hash_ids: list[int] = msgspec.field(default_factory=list)


def read_trace(path: Path) -> list[TraceRequest]:
    """The trace's requests, in time order."""
    data = path.read_bytes()
    text = io.StringIO(data.decode(json.detect_encoding(data), "replace"), newline=None)
    lines = [(number, line.strip()) for number, line in enumerate(text, 1) if line.strip(",;\t \n")]
    is_json = bool(lines) and lines[0][1].startswith("{")
    requests = []
    delimiter = max(",;\t", key=lines[0][1].count) if lines else ","
    header = (
        []
        if is_json or not lines
        else [cell.lower() for cell in _cells(lines.pop(0)[1][:_MAX_HEADER_CHARACTERS], delimiter)]
    )
    if not lines or not (is_json or set(_AZURE_COLUMNS) <= set(header)):
        raise click.ClickException(
            f"{path} must be CSV that begins with TIMESTAMP, ContextTokens and GeneratedTokens, or JSON lines of "
            "timestamp, input_length, output_length and hash_ids, with at least one request"
        )
    for number, line in lines:
        try:
            requests.append(_mooncake(line) if is_json else _azure(header, _cells(line, delimiter)))
        except (ValueError, csv.Error, msgspec.DecodeError) as error:
            raise click.ClickException(f"{path}, line {number}: {error}") from error
    return sorted(requests, key=lambda request: request.at_s)


def _cells(line: str, delimiter: str) -> list[str]:
    return [cell.strip() for cell in next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))]


def _mooncake(line: str) -> TraceRequest:
    request = msgspec.json.decode(line, type=_MooncakeLine)
    at_s = request.timestamp / 1000
    return TraceRequest(at_s, _tokens(request.input_length), _tokens(request.output_length), request.hash_ids)


def _azure(header: list[str], cells: list[str]) -> TraceRequest:
    if len(cells) != len(header):
        raise ValueError(f"the row has {len(cells)} cells, but the header has {len(header)}")
    time, input_cell, output_cell = (cells[header.index(name)] for name in _AZURE_COLUMNS)
    try:
        moment = datetime.fromisoformat(time.replace("/", "-"))
    except ValueError:
        raise ValueError(f"a time must begin with the year, as in 2023-11-16 18:15:46, and not be {time!r}") from None
    at_s = moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
    return TraceRequest(at_s, _tokens(input_cell), _tokens(output_cell))


def _tokens(given: str | float) -> int:
    """pandas writes a count as 374.0, and a spreadsheet as 3.74E+02. 1.000 may be a thousand, so it is refused."""
    with suppress(ValueError):
        count = float(given)
        if count.is_integer() and 0 <= count <= _MAX_TOKENS and not str(given).endswith(".000"):
            return int(count)
    raise ValueError(f"a token count must be a whole number from 0 to {_MAX_TOKENS}, in plain digits, not {given!r}")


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

    def digest(self, count: int) -> str:
        """It is the same for two replays whose first `count` requests have the same times, sizes and prefixes."""
        blocks = [list(request.blocks) for request in self._requests[:count]]
        times = [round(offset_s, 4) for offset_s in self.offsets_s(count, None)]
        described = json.dumps([times, self._input_lengths[:count], self.output_lengths[:count], blocks])
        return hashlib.sha256(described.encode()).hexdigest()[:12]

    @property
    def longest_tokens(self) -> int:
        return max(map(sum, zip(self._input_lengths, self.output_lengths, strict=True)))

    @property
    def lap_s(self) -> float:
        """From the trace's first request to the first of its repeat, before scaling."""
        return (self._requests[-1].at_s - self._requests[0].at_s) * (1 + 1 / len(self._requests))

    def endless(self, rng: random.Random) -> Iterator[tuple[float, str, int]]:
        """Each request's time, prompt and reply length, made as it is needed."""
        seed = rng.random()
        for number in itertools.count():
            output_tokens = self.output_lengths[number % len(self._requests)]
            yield self._offset_s(number) / self._speed, self._prompt(number, seed, rng), output_tokens

    def offsets_s(self, count: int, rate: float | None) -> list[float]:
        """Arrival times. With a `rate`, they are scaled to that mean rate, which keeps the trace's bursts."""
        offsets_s = list(map(self._offset_s, range(count)))
        if rate and not offsets_s[-1]:  # the trace's timestamps are too coarse to separate these requests
            return [number / rate for number in range(count)]
        speed = rate * offsets_s[-1] / (count - 1) if rate else self._speed
        return [offset_s / speed for offset_s in offsets_s]

    def prompts(self, count: int, rng: random.Random) -> list[str]:
        seed = rng.random()
        return [self._prompt(number, seed, rng) for number in range(count)]

    def _offset_s(self, number: int) -> float:
        lap, index = divmod(number, len(self._requests))
        return lap * self.lap_s + self._requests[index].at_s - self._requests[0].at_s

    def _prompt(self, number: int, seed: float, rng: random.Random) -> str:
        lap, index = divmod(number, len(self._requests))
        wanted = self._input_lengths[index]
        text = ""
        made = 0
        for position, block in enumerate(self._requests[index].blocks, 1):
            size = min(wanted, math.ceil(position * BLOCK_TOKENS * self._size_scale)) - made
            text = text + some_words(random.Random(f"{seed} {lap} {block}"), size)
            made = made + size
        return text + some_words(rng, wanted - made)

    def _scaled(self, tokens: int, limit: int) -> int:
        return min(limit, max(1, round(tokens * self._size_scale)))
