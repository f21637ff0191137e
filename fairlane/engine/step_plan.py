"""What the scheduler asks of a model runner, and what it gets back. Plain data, with no tensors."""

import ctypes
import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Final, NamedTuple, Protocol, TypeVar

import msgspec

from fairlane.engine_api import Adapter, FinishReason, PromptLogprobs, SamplingParams, Token

PLACEHOLDER: Final = -1  # stands for a token that has been launched for sampling, and is not yet known to the host
NO_PAGE: Final = -1  # in a page table, for a block that has left a sliding window
NO_STATE: Final = -1
ROOT: Final = -1  # of a draft: the token before its first
GREEDY_BELOW: Final = 1e-5


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so batching and preemption cannot change a seeded reply."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class Processing(NamedTuple):
    """What a sequence's logits processors need."""

    tenant: str
    tokens: Sequence[int]  # the scheduler's own list, so it has every accepted token, and perhaps a placeholder


class Processed(NamedTuple):
    """What a row's logits processors did for one token."""

    elapsed_s: float
    failure: FinishReason | None = None  # if so, the row has no token


@dataclass(frozen=True, slots=True)
class NewRequestData:
    """All that a runner needs to set a row up for a sequence, new or resumed."""

    sampling: SamplingParams
    prompt: Sequence[int]
    output: Sequence[int]
    constrained: bool = False  # later chunks may hold jump-forward tokens, which the runner never sampled
    adapter_slot: int | None = None  # which keeps its adapter for as long as the sequence keeps the row
    processing: Processing | None = None  # if it uses logits processors


class Scoring(NamedTuple):
    """A run of a chunk's tokens whose logits give prompt logprobs."""

    offset: int  # of the first, in the chunk
    targets: Sequence[int]  # the prompt token that follows each
    top_logprobs: int


class StateSlots(NamedTuple):
    """Where a chunk's linear attention reads and writes. kv_cache/states.py says what a slot holds."""

    source: int  # NO_STATE at the start of a sequence
    target: int
    position: int  # the target gets the state of this many tokens, unless the source's has more


class QuerySlots(NamedTuple):
    """Where a chunk's last tokens leave their queries, for KV compression to score."""

    offset: int  # of the first, in the chunk
    first: int  # its place among the tokens whose queries the pages hold
    pages: Sequence[int]


class Chunk(msgspec.Struct, frozen=True, gc=False):
    """Consecutive tokens of one sequence, to be computed in this step. A Struct, as those are quick to make."""

    row: int
    start: int  # position of tokens[0]
    tokens: Sequence[int]
    pages: Sequence[int]  # the whole page table, by block and cache group. A row's pages change only as `evicted` does
    samples: bool  # the chunk reaches the sequence's end, so the next token is to be sampled
    new_request: NewRequestData | None = None  # given with the first chunk after the sequence takes the row
    drafts: int = 0  # how many of the last tokens are drafts. The token in the first draft's position is sampled
    scoring: Scoring | None = None
    state: StateSlots | None = None
    evicted: int = 0  # tokens that KV compression has dropped. A token's place in `pages` is its position less this
    queries: QuerySlots | None = None
    # If the drafts are a tree: each node's parent's index, or ROOT. While it is verified, the drafts are the nodes
    # after the one that is sampled, and the other tokens are the end of the path to that one.
    parents: Sequence[int] | None = None
    # If the device both makes the drafts and verifies them: their depth. Their tokens are then references, and the
    # row's next chunk, if it begins with a placeholder, starts as many tokens later as were accepted.
    max_accepted: int = 0

    @property
    def scored_tokens(self) -> int:
        return len(self.scoring.targets) if self.scoring else 0

    @property
    def end(self) -> int:
        """The position after the last token that is not a draft."""
        return self.start + len(self.tokens) - self.drafts

    def after(self, accepted: list[int]) -> "Chunk | None":
        """The chunk that samples the token after these, if they are a path in its drafts."""
        drafts = self.tokens[-self.drafts :]
        nodes = len(self.parents or drafts)
        path = follow_draft(drafts, self.parents, nodes - self.drafts - 1, accepted)
        if len(path) < len(accepted):
            return None
        left = nodes - 1 - path[-1]
        tokens = [*accepted, *drafts[self.drafts - left :]]
        return Chunk(self.row, self.end, tokens, self.pages, True, None, left, parents=self.parents)


def follow_draft(drafts: Sequence[int], parents: Sequence[int] | None, node: int, tokens: Iterable[int]) -> list[int]:
    """The nodes that `tokens` lead through from `node`, while they match. `drafts` may lack the nodes up to it."""
    path: list[int] = []
    count = len(drafts) if parents is None else len(parents)
    for token in tokens:
        for child in range(node + 1, count):
            if drafts[child - count] == token and (child - 1 if parents is None else parents[child]) == node:
                break
        else:
            break
        path.append(node := child)
    return path


class Interrupt:
    """A flag that any thread may set, and that native code reads at `address` as an int32."""

    def __init__(self) -> None:
        self._flag = ctypes.c_int32()
        self.address = ctypes.addressof(self._flag)

    def set(self) -> None:
        self._flag.value = 1

    def clear(self) -> None:
        self._flag.value = 0

    def is_set(self) -> bool:
        return bool(self._flag.value)


@dataclass(frozen=True, slots=True)
class StepPlan:
    """One step's work. A row has at most one chunk, and no chunk depends on another."""

    chunks: Sequence[Chunk]
    verifies_drafts: bool = False  # the chunks are tails of the last forward pass's, to be sampled at a later position
    interrupt: Interrupt | None = None  # once it is set, `forward` may return unfinished, and the step is given up
    is_eager: bool = False  # its forward pass uses no CUDA graph. NCCL needs all ranks to agree on that
    is_shifted: bool = False  # some chunks start later than they say, and rank 0's device tells the others how much

    @property
    def token_count(self) -> int:
        return sum([len(chunk.tokens) for chunk in self.chunks])


@dataclass(slots=True)
class StepResult:
    """Zero or more new tokens for each row, and the rows that could not be computed."""

    tokens: dict[int, list[Token]] = field(default_factory=dict)
    failed_rows: set[int] = field(default_factory=set)
    pruned_rows: int = 0
    prompt_logprobs: dict[int, PromptLogprobs] = field(default_factory=dict)  # by row: its chunk's targets'
    processed: dict[int, Processed] = field(default_factory=dict)  # by row
    accepted_nodes: dict[int, list[int]] = field(default_factory=dict)  # by row, for drafts that the device verified

    @property
    def processors_s(self) -> float:
        return sum([each.elapsed_s for each in self.processed.values()])


Masks = Mapping[int, bytes]  # by row, as `GrammarMatcher.mask` gives them. A row without one may sample any token


class RunnerLost(Exception):
    """The runner can compute nothing more."""


class ModelRunner(Protocol):
    """Runs a step as `forward`, `sample`, `collect`. If either of the first two raises, the chunks may be run again."""

    @property
    def is_async(self) -> bool:
        """Whether the next `forward`, with placeholder tokens, may be launched before this step's `collect`."""

    def forward(self, plan: StepPlan) -> None:
        """Launches the model's layers."""

    def sample(self, plan: StepPlan, masks: Masks) -> None:
        """Launches the LM head and the sampler, and the scoring of prompts.

        `plan` is the last `forward`'s with no placeholders. It may have lost chunks, and some may no longer sample.
        If it verifies a tree, this first moves the KV of its chunks' accepted tokens to the sequences' own slots.
        """

    def collect(self) -> StepResult:
        """Waits for the last `sample`."""

    def synchronize(self) -> None:
        """Waits for all launched work, and raises if the device is broken."""


class PipelineRunner(ModelRunner, Protocol):
    """Rank 0's, with pipeline stages. `forward` is the two calls below, and several steps may be between them."""

    def begin_forward(self, plan: StepPlan) -> None:
        """Launches the first stage, and leaves the later ones to follow. The plan has no placeholders."""

    def end_forward(self) -> None:
        """Takes the oldest step's hidden states from the last stage. `sample` then refers to that step."""


class AdapterUnusable(Exception):
    """An adapter's file is missing or damaged, or does not fit the model."""


class LoadedAdapter(NamedTuple):
    packed: object  # in the backend's layout, on the host
    share_of_weights: float  # its size over the model's


class AdapterStore(Protocol):
    """A runner's slots for LoRA adapters."""

    @property
    def slot_count(self) -> int: ...

    def read(self, adapter: Adapter) -> LoadedAdapter:
        """On any thread. Raises AdapterUnusable."""

    def install(self, slot: int, loaded: LoadedAdapter) -> Iterator[None]:
        """Between steps, a piece for each iteration. Steps that were launched before still see the slot as it was."""

    def clear(self, slot: int) -> None: ...

    def close(self) -> None:
        """Frees every slot, once no more steps will run."""


Result = TypeVar("Result")


class Turns(Protocol):
    def __call__(self, function: Callable[[], Result]) -> Result:
        """Runs it while no model steps."""


def run_plan(runner: ModelRunner, plan: StepPlan, masks: Masks | None = None) -> StepResult:
    """Runs one plan to its end."""
    runner.forward(plan)
    runner.sample(plan, masks or {})
    return runner.collect()
