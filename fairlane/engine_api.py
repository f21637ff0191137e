"""All that the gateway and the engine share: requests go in, deltas come out."""

from array import array
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, NamedTuple, Protocol, get_args

import msgspec

from fairlane.distribution import Distribution, powers_of_two
from fairlane.logits_processors import LogitsProcessor

# "shed": dropped from a full queue. "deadline": it could not have finished in time. Neither has computed anything.
# "grammar_failed": its grammar reached a limit or a dead end.
# "processor_failed": a logits processor is at fault. "no_token_left": its processors' bans left nothing to sample.
FinishReason = Literal[
    "stop", "length", "abort", "error", "shed", "deadline", "grammar_failed", "processor_failed", "no_token_left"
]
ServiceTier = Literal["priority", "default", "flex"]  # that a request can ask for
Tier = Literal["priority", "default", "flex", "batch"]  # the Batch API's requests take only idle capacity
KVCompression = Literal["snapkv", "h2o"]

SERVICE_TIERS: tuple[ServiceTier, ...] = get_args(ServiceTier)  # highest first
TIERS: tuple[Tier, ...] = get_args(Tier)

# Of a step. "forward" and "sample" are the kernels; the rest is Python.
Phase = Literal["plan", "draft", "prepare", "forward", "sample", "commit", "deliver"]
PHASES: tuple[Phase, ...] = get_args(Phase)

DEFAULT_MAX_SLOWDOWN = 1.6
MAX_TOP_LOGPROBS = 20
MAX_PROFILE_S = 60
MAX_DRAFT_TOKENS = 16  # for one request in one step
MAX_RUN_BYTES = 32 << 20  # of KV pages that travel between replicas together

_STEP_BOUNDS_S = (0.001, 0.0025, 0.005, 0.01, 0.015, 0.02, 0.035, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 10)


@dataclass(eq=False, slots=True)
class InstalledProcessor:
    """One model's instance of a logits processor."""

    name: str  # as in --logits-processors
    order: int  # its place there
    instance: LogitsProcessor
    failures: int = 0  # that the engine has counted


class ProcessorUse(NamedTuple):
    processor: InstalledProcessor
    arguments: object  # from its `prepare`


@dataclass(frozen=True, slots=True)
class SamplingParams:
    """How one choice picks its tokens and when it ends."""

    max_tokens: int  # with 0 only the prompt is computed, which needs no credit
    temperature: float = 1.0
    top_k: int = 0  # 0 keeps every token
    top_p: float = 1.0
    min_p: float = 0.0  # before top-k and top-p, as vLLM applies a request's
    final_min_p: float = 0.0  # after them, as transformers applies a model's own
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None  # None reports no logprobs; 0 reports the chosen token's alone
    prompt_logprobs: int | None = None  # likewise, for the prompt's tokens
    seed: int = 0
    choice: int = 0
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    processors: Sequence[ProcessorUse] = ()


class GrammarFailed(Exception):
    pass


class GrammarMatcher(Protocol):
    """Holds one choice to a grammar. Once the request is submitted, only the engine may use it."""

    @property
    def jump_token(self) -> int | None:
        """The next token, if the grammar allows only one."""

    def mask(self) -> bytes:
        """A bit for each token that may come next, lowest first, in whole 32-bit words."""

    def advance(self, token: int) -> bool:
        """Takes the token if it is legal. Raises GrammarFailed if it then cannot go on."""


@dataclass(frozen=True, slots=True)
class Adapter:
    """A LoRA adapter, as a safetensors file that the gateway has checked against the model's `AdapterTargets`.

    For each module that it changes, the file has `MODULE.lora_A` [rank, inputs], `MODULE.lora_B` [outputs, rank] and
    `MODULE.scale`, one float32. The module's output grows by scale * B @ A @ input.
    """

    content_hash: str  # SHA-256 of the file, in hex
    path: Path
    rank: int  # the highest of any module


@dataclass(frozen=True, slots=True)
class KVFormat:
    """Replicas whose models have one `identity` can use each other's KV pages."""

    identity: bytes  # a hash of the weights, and of every setting that keys and values depend on
    page_tokens: int
    page_bytes: int
    run_pages: int  # that travel together, and that one step copies in


Page = bytes | memoryview


class PageRun(NamedTuple):
    pages: Sequence[Page]
    was_cached: bool  # on the other replica. If not, it computed them for this request


class ExportedPages(NamedTuple):
    pages: list[Page]
    cached_tokens: int | None = None  # the producer's, if it is open and has begun to compute


class PageStream(Protocol):
    """A sequence's next KV pages, on their way from other replicas. The engine's thread uses it, and never waits."""

    @property
    def has_ended(self) -> bool:
        """All that arrived has been taken, and no more will come. What is still missing is to be computed."""

    def take(self) -> PageRun | None:
        """The next pages in order, if any have arrived."""

    def close(self) -> None:
        """Cancels the other replica's work."""


class KVSource(Protocol):
    """Other replicas, as a source of one prompt's KV pages."""

    def open(self, tokens: Sequence[int], block_hashes: Sequence[bytes]) -> PageStream | None:
        """For the pages with these hashes, which are the last of `tokens`. None if they are better computed here."""


class Submission(Protocol):
    """What the engine reads of a request of any kind."""

    @property
    def id(self) -> str: ...

    @property
    def tenant(self) -> str: ...

    @property
    def tier(self) -> Tier: ...

    @property
    def model(self) -> str: ...


AdapterTargets = Mapping[str, tuple[int, int]]  # the outputs and inputs of each module, by its name in transformers


@dataclass(frozen=True, slots=True)
class EngineRequest:
    """One choice of one prompt. A call with `n` choices is `n` requests, which share the prompt's pages."""

    id: str
    tenant: str
    prompt: Sequence[int]
    sampling: SamplingParams
    cache_namespace: tuple[str, ...]  # only requests with equal namespaces share cached pages
    credit_tokens: int  # output tokens that it may generate before it needs a grant
    weight: float = 1.0  # the tenant's
    tier: Tier = "default"
    deadline_s: float | None = None  # on the monotonic clock. The engine plans by it; the gateway enforces it
    matcher: GrammarMatcher | None = None
    model: str = ""  # as `Engine.add_model` was told
    adapter: Adapter | None = None
    kv_source: KVSource | None = None


class PoolingInput(NamedTuple):
    """A text to embed, or a query and a document to score, with its special tokens."""

    tokens: Sequence[int]
    first_pooled: int = 0  # the tokens before it are a prompt that the pooling leaves out
    second_type_tokens: int = 0  # at the end, which have token type 1


@dataclass(frozen=True, slots=True)
class PoolingRequest:
    """All the inputs of one embeddings or rerank call. Their results come in order, in `Delta.pooled`."""

    id: str
    tenant: str
    inputs: Sequence[PoolingInput]
    dimensions: int | None = None  # that are kept of each embedding
    weight: float = 1.0
    tier: Tier = "default"
    deadline_s: float | None = None
    model: str = ""


class Token(msgspec.Struct, frozen=True, gc=False):
    """An output token. Logprobs are the model's own, before penalties, bias and temperature."""

    id: int
    logprob: float | None = None
    top_logprobs: Sequence[tuple[int, float]] = ()


@dataclass(frozen=True, slots=True)
class PromptLogprobs:
    """The scores of a prompt's tokens from the second on, in arrays, as a long prompt has millions of them.

    Each token has a row of `columns` entries in `tokens` and `logprobs`: itself, and then the top tokens in its place.
    """

    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    logprobs: "array[float]" = field(default_factory=lambda: array("f"))
    ranks: "array[int]" = field(default_factory=lambda: array("i"))  # one a row. The likeliest token's is 1

    @property
    def rows(self) -> int:
        return len(self.ranks)

    @property
    def columns(self) -> int:
        return len(self.tokens) // max(1, self.rows)

    def extend(self, later: "PromptLogprobs") -> None:
        self.tokens.extend(later.tokens)
        self.logprobs.extend(later.logprobs)
        self.ranks.extend(later.ranks)


@dataclass(frozen=True, slots=True)
class Usage:
    """Token counts. `cached_tokens` is the part of `prompt_tokens` that came from the prefix cache."""

    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            self.prompt_tokens + other.prompt_tokens,
            self.cached_tokens + other.cached_tokens,
            self.completion_tokens + other.completion_tokens,
        )


@dataclass(frozen=True, slots=True)
class Finish:
    """How a request ended, and the work that was done for it."""

    reason: FinishReason
    usage: Usage
    scheduled_at_s: float | None = field(default=None, compare=False)  # when it first ran, on the monotonic clock
    preemptions: int = field(default=0, compare=False)


class Delta(msgspec.Struct, frozen=True, gc=False):
    """What one step generated for one request. Exactly one delta of each request, its last, has a `finish`."""

    request_id: str
    tokens: Sequence[Token] = ()
    finish: Finish | None = None
    cached_tokens: int = 0  # of its prompt
    prompt_logprobs: PromptLogprobs | None = None  # if asked for; the same whole prompt's in each, unless it ends early
    pooled: bytes = b""  # the results of a pooling request's next inputs, end to end, as little-endian float32
    kv_compression: KVCompression | None = None  # once tokens have been evicted from its KV cache


@dataclass(slots=True)
class GrammarStats:
    """Totals over the requests that have had a grammar."""

    sampled_rows: int = 0
    pruned_rows: int = 0  # of those: the LM head was computed only for their candidates
    tokens: int = 0
    jump_tokens: int = 0  # of those: appended without sampling
    seconds: float = 0.0  # in grammar matchers


@dataclass(slots=True)
class SpecDecodeStats:
    """Totals over the drafts that were verified."""

    drafted_tokens: int = 0
    accepted_lengths: list[int] = field(default_factory=lambda: [0] * (MAX_DRAFT_TOKENS + 1))  # drafts, by length

    @property
    def accepted_tokens(self) -> int:
        return sum(length * drafts for length, drafts in enumerate(self.accepted_lengths))


@dataclass(frozen=True, slots=True)
class StepStats:
    """The time and size of each step that has computed anything. Draft tokens are among its tokens."""

    seconds: Distribution = field(default_factory=lambda: Distribution.over(_STEP_BOUNDS_S))
    rows: Distribution = field(default_factory=lambda: Distribution.over(powers_of_two(1024)))
    tokens: Distribution = field(default_factory=lambda: Distribution.over(powers_of_two(16_384)))

    def __add__(self, other: "StepStats") -> "StepStats":
        return StepStats(self.seconds + other.seconds, self.rows + other.rows, self.tokens + other.tokens)


@dataclass(frozen=True, slots=True)
class QueueWait:
    """Totals over the live tiers' queue."""

    seconds: float = 0.0  # including those of the requests that are still waiting
    departures: int = 0


@dataclass(frozen=True, slots=True)
class EngineStats:
    """The engine's state between two steps."""

    steps: int = 0
    retried_steps: int = 0  # in which the runner raised
    running: int = 0
    waiting: int = 0  # not counting the batch tier, which is meant to wait
    parked: int = 0  # out of credit
    batch_waiting: int = 0
    preemptions: int = 0  # sequences that lost their pages
    displacements: int = 0  # sequences that lost only their row
    kv_used_tokens: int = 0
    kv_live_tokens: int = 0  # of those, the ones that the live tiers hold
    kv_used_share: float = field(default=0, compare=False)  # the same two, of the memory that all models share
    kv_live_share: float = field(default=0, compare=False)
    kv_bytes: int = field(default=0, compare=False)  # of that memory, in use or not
    restored_tokens: int = 0  # from host memory or disk
    prefilled_tokens: int = field(default=0, compare=False)  # in chunks of more than one
    queue_wait: QueueWait = field(default_factory=QueueWait, compare=False)
    grammar_stats: GrammarStats = field(default_factory=GrammarStats, compare=False)
    speculation: SpecDecodeStats = field(default_factory=SpecDecodeStats, compare=False)
    phases_s: Mapping[Phase, float] = field(default_factory=dict, compare=False)  # totals


@dataclass(frozen=True, slots=True)
class Capacity:
    """What a model was loaded with."""

    kv_tokens: int  # if it had the KV cache to itself
    kv_bytes_per_token: float = 0
    weight_bytes: int = 0
    adapter_targets: AdapterTargets = field(default_factory=dict)  # empty if the model takes no adapters


class StepSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What an admin has changed on a live server, for one model. None is the value from the start."""

    max_num_seqs: int | None = None
    max_num_batched_tokens: int | None = None


@dataclass(frozen=True, slots=True)
class StepBounds:
    """The steps that a model was loaded for."""

    rows: int  # its row limit at the start, for which the buffers are sized
    budget_tokens: int  # at the start
    max_budget_tokens: int  # that the buffers hold

    def budget_under(self, settings: StepSettings) -> int:
        return min(settings.max_num_batched_tokens or self.budget_tokens, self.max_budget_tokens)

    def rows_under(self, settings: StepSettings) -> int:
        """At most the budget, so that every running sequence can decode."""
        return min(settings.max_num_seqs or self.rows, self.rows, self.budget_under(settings))


class FlowId(NamedTuple):
    """One tenant's work for one model, in one tier."""

    model: str
    tier: Tier
    tenant: str


class FlowReport(NamedTuple):
    """What a flow has had since the last report."""

    service: float
    weight: float  # the tenant's
    is_backlogged: bool  # it has had a request in the queue for all that time


Deliver = Callable[[list[Delta]], object]


class EnginePort(Protocol):
    """The engine as the gateway sees it. An id that has finished is ignored."""

    @property
    def stats(self) -> EngineStats:
        """Of all models together."""

    def stats_of(self, model: str) -> EngineStats: ...

    @property
    def step_stats(self) -> Mapping[str, StepStats]:
        """Of each model that has taken a step, even if it has been unloaded since."""

    @property
    def busy_s(self) -> float:
        """The time spent in steps, with the one that is under way. It never falls, if only one thread reads it."""

    @property
    def kv_waste_share(self) -> float:
        """Of the slots in the KV pages that sequences hold at about this moment, those that no token is meant for."""

    @property
    def healthy(self) -> bool: ...

    def start(self, deliver: Deliver) -> None:
        """Begin stepping. `deliver` is called on the engine's thread, at most once a step."""

    def stop(self) -> None:
        """Ends the loop after the current step. Open requests end with an error."""

    def join(self, timeout_s: float) -> None:
        """Waits for that. It is the one call that blocks."""

    def submit(self, requests: Sequence[Submission]) -> None:
        """Queues the choices of one API request. If the scheduler refuses one, it refuses all, with no work done."""

    def grant(self, request_id: str, tokens: int) -> None:
        """Add to a request's credit, and wake it if it was parked."""

    def abort(self, request_id: str) -> None: ...

    def cached_pages(self, model: str, block_hashes: Sequence[bytes]) -> int:
        """How many of them, from the first, it could export at about this moment."""

    def export_pages(self, model: str, block_hashes: Sequence[bytes], producer: str = "") -> Future[ExportedPages]:
        """Copies of those pages, up to the first that is not cached.

        While the request `producer` is open, it waits until there is at least one. It may be cancelled.
        """

    def audit(self) -> Future[str | None]:
        """Checks the KV cache's reference counts between two steps. The result describes the fault, if any."""

    def start_profile(self) -> None:
        """Records steps, phases and kernels, from the next step on. One profile is taken at a time."""

    def stop_profile(self) -> Future[Iterator[bytes]]:
        """The trace, in Chrome's JSON format. Any thread may iterate, and each part takes about a millisecond."""

    def abandon(self) -> None:
        """Ends every open request now, with an error, without waiting for a step that may never end."""

    def set_weight(self, tenant: str, weight: float) -> None:
        """For work that is already open. A new request brings its tenant's weight with it."""

    def step_bounds(self, model: str) -> StepBounds | None:
        """None unless the model is loaded, and generates text."""

    def set_step_settings(self, by_model: Mapping[str, StepSettings]) -> None:
        """Replaces all earlier ones, from the next step on. A model that is loaded later gets its own then."""

    def report_flows(self) -> Future[dict[FlowId, FlowReport]]:
        """Of the flows that have had a request open since the last call. It runs between two steps."""

    def discount_flows(self, discounts: Mapping[FlowId, float]) -> None:
        """Divides these flows' weights in the fair queue, and restores all others'."""

    def forget(self, tenant: str) -> None:
        """Aborts a tenant's requests, and drops every cached page that it computed."""
