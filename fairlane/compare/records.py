"""What one configuration's process hands back. Plain data, with no tensors."""

from array import array
from dataclasses import dataclass, field


@dataclass
class Choice:
    prompt: "array[int]"
    tokens: "array[int]" = field(default_factory=lambda: array("i"))
    text: str = ""  # with its reasoning and tool calls


@dataclass
class Answer:
    """To one line of the file."""

    line: int
    custom_id: str
    choices: list[Choice] = field(default_factory=list)
    error: str | None = None  # then it has no choices
    first_token_s: float = 0
    total_s: float = 0
    # Of the candidate, on the base's tokens. A token that it could not score has not agreed, and has no divergence.
    agreed_tokens: int = 0
    divergences: "array[float]" = field(default_factory=lambda: array("f"))

    @property
    def prompt_tokens(self) -> int:
        return max((len(choice.prompt) for choice in self.choices), default=0)

    @property
    def output_tokens(self) -> int:
        return sum(len(choice.tokens) for choice in self.choices)

    @property
    def text(self) -> str:
        return f"[error] {self.error}" if self.error else "\n[next choice]\n".join(each.text for each in self.choices)


@dataclass
class Run:
    model: str
    weights: str  # their format
    kv_cache_dtype: str
    answers: list[Answer]
    answering_s: float
    weight_bytes: int
    kv_bytes_per_token: float
    kv_capacity_tokens: int
    peak_host_bytes: int
    peak_gpu_bytes: int
