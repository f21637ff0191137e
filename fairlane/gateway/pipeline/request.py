"""What an API's adapter gives the pipeline: a generation request, and the context in which it runs."""

import asyncio
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from fairlane.engine_api import MAX_TOP_LOGPROBS, TIERS, ServiceTier, Tier
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.grammar.spec import OutputSpec
from fairlane.parsers.tool_format import Message
from fairlane.prices import PriceTable
from fairlane.tenancy.records import Key, Tenant

MAX_STOPS = 16
MAX_STOP_CHARS = 256

_OPENING_ITEMS = 4096  # characters or tokens

# The values that the engine can sample with. An API's request types may narrow them.
Count = Annotated[int, Meta(ge=1, le=2**31 - 1)]
Probability = Annotated[float, Meta(ge=0, le=1)]
TopK = Annotated[int, Meta(ge=-1, le=2**31 - 1)]
RepetitionPenalty = Annotated[float, Meta(ge=0.01, le=100)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopLogprobs = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(min_length=1, max_length=MAX_STOP_CHARS)]
Stops = Stop | Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
TokenBudget = Annotated[int, Meta(ge=0, le=2**31 - 1)]
ProcessorArguments = Annotated[dict[str, Any], Meta(max_length=64, description="an object of at most 64 entries")]
ReasoningEffort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# The fields that the pipeline's errors may blame.
FieldName = Literal[
    "model",
    "prompt",
    "n",
    "max_tokens",
    "min_tokens",
    "stop",
    "stop_token_ids",
    "ignore_eos",
    "logit_bias",
    "tools",
    "schema_in_prompt",
    "deadline_ms",
    "continue_final_message",
    "thinking_token_budget",
    "logprobs",
    "prompt_logprobs",
]


class ChatInput(Struct, frozen=True, kw_only=True):
    """A conversation, with its messages and tools in the form that Hugging Face's chat templates take."""

    messages: list[Message]
    tools: list[Message] = field(default_factory=list)
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    schema_in_prompt: bool | None = False  # shows the model the answer's schema; None leaves it to the server's flag
    schema_description: str = ""
    add_special_tokens: bool = False  # a chat template writes its own
    add_generation_prompt: bool = True  # opens the assistant's turn; not used with `continue_final_message`
    continue_final_message: bool = False  # the reply continues the last message's text
    reasoning_effort: ReasoningEffort | None = None
    thinking_token_budget: int | None = None  # after this many tokens of reasoning, the answer must begin


class TextInput(Struct, frozen=True, kw_only=True):
    """Prompts to continue, as text or as token ids."""

    prompts: Sequence[str | Sequence[int]]
    echo: bool = False  # each choice begins with its prompt
    add_special_tokens: bool = True


class SamplingOptions(Struct, frozen=True, kw_only=True):
    """None leaves a value to the model's generation_config.json. The adapter has checked the ranges."""

    max_tokens: int | None = None  # 0 only computes the prompt
    clamps_max_tokens: bool = False  # to the rest of the context, which it otherwise must fit
    default_max_tokens: int | None = None  # if the model has no default either; None is the rest of the context
    min_tokens: int = 0
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    processor_arguments: dict[str, Any] = field(default_factory=dict)  # unchecked; for the logits processors
    seed: int | None = None
    stop: Sequence[str] | None = None
    stop_token_ids: Sequence[int] = ()
    ignore_eos: bool = False
    top_logprobs: int | None = None  # None reports no logprobs, and 0 only the sampled token's
    prompt_logprobs: int | None = None  # likewise, for each token of the prompt


class GenerationRequest(Struct, frozen=True, kw_only=True):
    model: str
    input: ChatInput | TextInput
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    output: OutputSpec = field(default_factory=OutputSpec)
    n: int = 1  # choices for each prompt
    skip_special_tokens: bool = True
    cache_salt: str = ""
    field_names: Mapping[FieldName, str] = field(default_factory=dict)  # the API's own names, where they differ

    @property
    def prompt_count(self) -> int:
        return len(self.input.prompts) if isinstance(self.input, TextInput) else 1

    @property
    def choice_count(self) -> int:
        return self.prompt_count * self.n

    @property
    def echo_logprobs(self) -> int | None:
        """The number of top logprobs for each echoed token, if those have logprobs."""
        return self.sampling.top_logprobs if isinstance(self.input, TextInput) and self.input.echo else None

    @property
    def scored_logprobs(self) -> int | None:
        """The number that the engine must find for each prompt token, if the prompt is scored."""
        wanted = [top for top in (self.echo_logprobs, self.sampling.prompt_logprobs) if top is not None]
        return max(wanted, default=None)

    @property
    def opening(self) -> str:
        """What the later turns of its conversation have too: the first message of the user, or a text prompt."""
        if isinstance(self.input, TextInput):
            return str(self.input.prompts[0][:_OPENING_ITEMS])
        first = next((message for message in self.input.messages if message["role"] == "user"), self.input.messages[0])
        return str(first["content"] or "")[:_OPENING_ITEMS]

    def param(self, name: FieldName) -> str:
        """What the caller knows a field as."""
        return self.field_names.get(name, name)


class RequestContext(Struct, frozen=True, kw_only=True):
    """Who is asking, and at what priority."""

    stats: RequestStats
    tenant: Tenant  # with its plan's settings
    key_id: str
    tier: Tier
    aborted: asyncio.Event  # once it is set, the request ends with RequestAborted, wherever it is
    deadline_s: float | None = None  # on the monotonic clock
    key: Key | None = None  # the one with that id, or for a batch the latest that has replaced it
    price_tables: Sequence[PriceTable] = ()
    user: str = ""
    queued_at: float | None = None  # when its batch was created
    is_billed: bool = False  # a batch's line whose answer was lost. No limit refuses it

    @property
    def queue(self) -> str:
        """For thread pools. A tenant's batch lines queue apart, so that they do not delay its live requests."""
        return f"{self.tenant.id}/batch" if self.stats.is_batch else self.tenant.id

    def cache_namespace(self, salt: str) -> tuple[str, ...]:
        return cache_namespace(self.tenant, salt)


def cache_namespace(tenant: Tenant, salt: str) -> tuple[str, ...]:
    return ("group", tenant.cache_group, salt) if tenant.cache_group else ("tenant", tenant.id, salt)


def may_use_model(tenant: Tenant, key: Key | None, name: str) -> bool:
    return all(models is None or name in models for models in (tenant.models, key.models if key else None))


def allowed_tier(requested: ServiceTier | None, tenant: Tenant) -> Tier:
    """Lowers a request's tier to the highest that its tenant may use."""
    return max(requested or tenant.default_service_tier, tenant.max_service_tier, key=TIERS.index)
