"""The traffic to tune for: a named shape, a trace or an exported ledger, and a sample of it that fits a server."""

import itertools
import random
import statistics
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Final

from fairlane.bench.traces import BLOCK_TOKENS, read_trace
from fairlane.bench.workloads import WORKLOADS
from fairlane.errors import StartupError
from fairlane.files import read_text
from fairlane.tuning.ledger_file import is_trace, read_ledger
from fairlane.tuning.requests import Request

SHAPES: Final = ("chat", "prefix", "long")

_MIN_TIMED_REQUESTS: Final = 20  # fewer say too little about bursts
_PIECES: Final = 4  # of a long file, that make up a sample
_PAUSE_S: Final = 600  # a longer gap is a change of load, and no part of a burst's pattern


@dataclass(frozen=True)
class Traffic:
    name: str
    requests: Sequence[Request]  # in time order
    has_times: bool = False  # if not, arrivals are Poisson
    blocks: Sequence[Sequence[int]] = ()  # each request's block hashes, if a trace has them
    notes: Sequence[str] = field(default_factory=list)

    def fitted(self, *, size_scale: float, context_tokens: int, kv_tokens: int) -> "Traffic":
        """Scaled, and cut to the context. A trace's block hashes become the hits of an LRU cache of the KV's size."""
        requests = self.requests
        if any(self.blocks):
            hits = _lru_hits(self.blocks, int(kv_tokens / size_scale / BLOCK_TOKENS))
            requests = [each._replace(cached_tokens=BLOCK_TOKENS * n) for each, n in zip(requests, hits, strict=True)]
        fitted = []
        cut = 0
        for request in requests:
            prompt, output, cached = (round(size_scale * tokens) for tokens in request[1:4])
            if prompt + output > context_tokens:
                cut += 1
                output = min(output, max(context_tokens // 2, context_tokens - prompt))
            output = max(1, min(output, context_tokens - 1))
            prompt = max(1, min(prompt, context_tokens - output))
            fitted.append(Request(request.at_s, prompt, output, min(cached, prompt - 1), request.tenant))
        notes = [f"{cut / len(fitted):.1%} of the requests were cut to the context of {context_tokens:,} tokens."]
        return replace(self, requests=fitted, blocks=(), notes=[*self.notes, *(notes if cut else [])])

    def sample(self, count: int) -> list[Request]:
        """At one request a second on average, with the traffic's bursts. Tenants are numbered as they appear."""
        size = len(self.requests)
        if size <= count:
            pieces = [self.requests]
        else:
            length = -(-count // _PIECES)
            starts = (number * (size - length) // (_PIECES - 1) for number in range(_PIECES))
            pieces = [self.requests[start : start + length] for start in starts]
        rng = random.Random(0)
        sample: list[Request] = []
        at_s = 0.0
        for piece in itertools.cycle(pieces):
            gaps = _unit_gaps(piece) if self.has_times else None
            for request, gap in zip(piece, gaps or (rng.expovariate(1) for _ in piece), strict=True):
                sample.append(request._replace(at_s=at_s))
                at_s += gap
                if len(sample) == count:
                    return renumbered([each._replace(at_s=each.at_s * count / at_s if at_s else 0) for each in sample])
        raise AssertionError

    def hourly_requests(self) -> list[int]:
        """In each hour of the clock from the first request's to the last's."""
        hours = Counter(int(request.at_s // 3600) for request in self.requests) if self.has_times else Counter()
        return [hours[hour] for hour in range(min(hours, default=0), max(hours, default=-1) + 1)]


def renumbered(requests: Sequence[Request]) -> list[Request]:
    numbers: dict[int, int] = {}
    return [request._replace(tenant=numbers.setdefault(request.tenant, len(numbers))) for request in requests]


def read_traffic(source: str, model_name: str, tenants: int | None) -> Traffic:
    """A shape's or a trace's requests are dealt to `tenants` at random."""
    rng = random.Random(0)
    if (shape := source.strip().lower()) in SHAPES:
        load = WORKLOADS[shape]
        request = Request(0, load.shared_tokens + load.input_tokens, load.output_tokens, load.shared_tokens)
        dealt = [*range(tenants or 1)] * 16
        return Traffic(shape, [request._replace(tenant=tenant) for tenant in rng.sample(dealt, len(dealt))])
    if not (path := Path(source).expanduser()).exists():
        raise StartupError(f"--traffic {source!r} is neither a file nor one of {', '.join(SHAPES)}")
    text = read_text(path)
    blocks: list[Sequence[int]] = []
    notes: list[str] = []
    if is_trace(text):
        trace = read_trace(path)
        requests = [Request(*each[:3], tenant=rng.randrange(tenants or 1)) for each in trace]
        blocks = [each.blocks for each in trace]
    elif tenants:
        raise StartupError("--tenants is for a shape or a trace; a ledger names its own tenants")
    else:
        requests, notes = read_ledger(path, text, model_name)
    if len(requests) < _MIN_TIMED_REQUESTS or requests[0].at_s == requests[-1].at_s:
        notes.append("The file has too few requests or times to show its bursts, so arrivals are Poisson.")
        return Traffic(path.name, requests, blocks=blocks, notes=notes)
    return Traffic(path.name, _spread(requests, rng), has_times=True, blocks=blocks, notes=notes)


def _spread(requests: Sequence[Request], rng: random.Random) -> list[Request]:
    """A coarse clock gives requests one time although they did not come together, so each gets a place in its tick."""
    times_s = [request.at_s for request in requests]
    tick_s = min(later - earlier for earlier, later in itertools.pairwise(times_s) if later > earlier)
    if len(set(times_s)) < len(times_s):
        times_s = sorted(at_s + tick_s * rng.random() for at_s in times_s)
    return [request._replace(at_s=at_s) for request, at_s in zip(requests, times_s, strict=True)]


def _unit_gaps(piece: Sequence[Request]) -> list[float] | None:
    """After each request, with a mean of 1. None if they have no length."""
    gaps_s = [later.at_s - earlier.at_s for earlier, later in itertools.pairwise(piece)]
    median_s = statistics.median(gaps_s or [0])
    gaps_s = [median_s if gap_s > max(_PAUSE_S, 20 * median_s) else gap_s for gap_s in gaps_s]
    mean_s = statistics.fmean(gaps_s or [0])
    return [*(gap_s / mean_s for gap_s in gaps_s), 1.0] if mean_s else None


def _lru_hits(prompts: Sequence[Sequence[int]], capacity: int) -> list[int]:
    """How many of each prompt's leading blocks are cached when it arrives. Tails are evicted before heads."""
    cached: OrderedDict[int, None] = OrderedDict()
    hits = []
    for blocks in prompts:
        hits.append(len(list(itertools.takewhile(cached.__contains__, blocks))))
        for block in reversed(blocks):
            cached[block] = None
            cached.move_to_end(block)
        while len(cached) > capacity:
            cached.popitem(last=False)
    return hits
