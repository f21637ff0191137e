"""The named workloads, and the request bodies that they make."""

import itertools
import random
from dataclasses import dataclass
from typing import Any

from fairlane.bench import documents
from fairlane.bench.questions import QUESTIONS
from fairlane.bench.traces import Replay
from fairlane.bench.words import some_words

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "ignore_eos": True}


@dataclass(frozen=True)
class Workload:
    name: str
    clients: int
    requests: int
    input_tokens: int
    output_tokens: int
    shared_tokens: int = 0  # a prefix that all of a round's prompts begin with, before their own input
    rate: float | None = None  # Poisson arrivals a second, instead of a closed loop
    interval_s: float | None = None  # or a fixed interval between arrivals
    output_lengths: tuple[int, ...] = ()  # cycled through, instead of `output_tokens`
    notes: bool = False  # greedy chat requests of one order note each, instead of random words
    constrained: bool = False  # replies follow the order's strict schema
    enums: int = 0  # or else one of this many 40-way enums, and all have the same note
    copies: bool = False  # greedy requests to repeat `input_tokens` words of order notes
    questions: bool = False  # chat requests of everyday questions, whose replies end by themselves
    is_greedy: bool = False
    counts_prompts: bool = False  # its throughput is in prompt tokens
    replay: Replay | None = None  # a trace's sizes and times, at its own pace unless there is a `rate`

    @property
    def is_open_loop(self) -> bool:
        return bool(self.rate or self.interval_s or self.replay)

    @property
    def unit(self) -> str:
        """What its throughput counts."""
        return "Valid documents" if self.constrained else "Prompt tokens" if self.counts_prompts else "Tokens"

    def offsets_s(self, rng: random.Random) -> list[float]:
        """When each request of an open loop is due."""
        if self.replay:
            return self.replay.offsets_s(self.requests, self.rate)
        gaps = (self.interval_s or rng.expovariate(self.rate or 1) for _ in range(self.requests - 1))
        return list(itertools.accumulate(gaps, initial=0.0))

    def prompts(self, rng: random.Random) -> list[str]:
        if self.replay:
            return self.replay.prompts(self.requests, rng)
        if self.enums:
            return [documents.order_note(random.Random(0))] * self.requests
        if self.notes:
            return [documents.order_note(rng) for _ in range(self.requests)]
        if self.questions:
            return list(itertools.islice(itertools.cycle(QUESTIONS), self.requests))
        if self.copies:
            return [_copy_task(rng, self.input_tokens) for _ in range(self.requests)]
        shared = some_words(rng, self.shared_tokens)
        return [shared + some_words(rng, self.input_tokens) for _ in range(self.requests)]

    def body(self, model: str, prompt: str, number: int, *, chat: bool) -> dict[str, Any]:
        text = {"messages": [{"role": "user", "content": prompt}]} if chat else {"prompt": prompt}
        streaming = {"stream": True, "stream_options": {"include_usage": True}}
        # Other servers do not put the schema in the prompt, and every server must get the same prompt.
        schema = documents.enum_schema(self.enums, 40) if self.enums else documents.SCHEMA
        constraint = {"response_format": documents.response_format(schema), "schema_in_prompt": False}
        ending = constraint if self.constrained else {"ignore_eos": True}
        sampling = {"temperature": 0, **ending} if self.notes or self.copies else SAMPLING
        if self.questions:  # seeded, so that servers that are exact write the same text
            sampling = SAMPLING | {"ignore_eos": False, "seed": number} | ({"temperature": 0} if self.is_greedy else {})
        lengths = self.replay.output_lengths if self.replay else self.output_lengths or (self.output_tokens,)
        return {"model": model, **text, "max_tokens": lengths[number % len(lengths)], **sampling, **streaming}


def _copy_task(rng: random.Random, word_count: int) -> str:
    words: list[str] = []
    while len(words) < word_count:
        words += documents.order_note(rng).split()
    return f"Text:\n{' '.join(words[:word_count])}\n\nThe same text again:\n{' '.join(words[:4])}"


WORKLOADS = {
    workload.name: workload
    for workload in (
        Workload("solo", clients=1, requests=4, input_tokens=32, output_tokens=128),
        Workload("questions", 1, len(QUESTIONS), input_tokens=0, output_tokens=128, questions=True),
        Workload("questions-greedy", 1, len(QUESTIONS), 0, output_tokens=128, questions=True, is_greedy=True),
        Workload("chat", clients=16, requests=32, input_tokens=128, output_tokens=128),
        Workload("prefix", clients=16, requests=48, input_tokens=32, output_tokens=64, shared_tokens=1024),
        Workload("long", clients=2, requests=4, input_tokens=1900, output_tokens=4, counts_prompts=True),
        Workload("copy", clients=1, requests=4, input_tokens=120, output_tokens=128, copies=True),
        Workload("documents", clients=16, requests=48, input_tokens=0, output_tokens=128, notes=True, constrained=True),
        Workload("enums", 1, requests=16, input_tokens=0, output_tokens=256, notes=True, constrained=True, enums=12),
    )
}
