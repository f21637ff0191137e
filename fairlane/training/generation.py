"""Has the model write conversations, and keeps its hidden states and its likeliest tokens at each position."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Final, Literal

import torch
from torch import Tensor

from fairlane.engine.startup.build import EngineParts
from fairlane.engine.step_plan import StepPlan, run_plan
from fairlane.engine_api import Delta, EngineRequest, SamplingParams, Token
from fairlane.errors import StartupError
from fairlane.training.prompts import Frame
from fairlane.training.samples import TOP_TOKENS, Sample

QUESTION_TOKENS: Final = 64
REPLY_TOKENS: Final = 192
# Left to itself, a model asks few kinds of question, on few topics. So a question's first tokens are sampled hot.
_OPENING_TOKENS: Final = 5
_OPENING_TEMPERATURE: Final = 2.5
_OPENING_TOP_K: Final = 60
_QUESTION_TEMPERATURE: Final = 0.9
_REPLY_TEMPERATURES: Final = (0.0, 0.7)  # in turn, as traffic has both


@dataclass
class _Conversation:
    seed: int
    tokens: list[int]
    features: Tensor
    sampled: dict[int, Token] = field(default_factory=dict)  # by position
    part: Literal["opening", "question", "reply"] = "opening"


class Writer:
    def __init__(self, parts: EngineParts, frame: Frame, end_tokens: frozenset[int], first_seed: int) -> None:
        features = parts.runner.model.features
        assert features
        self._features = features
        self._parts = parts
        self._frame = frame
        self._end_tokens = end_tokens
        self._seeds = itertools.count(first_seed)
        self._open: dict[str, _Conversation] = {}
        self._max_tokens = min(parts.context_tokens, conversation_tokens(frame))
        if self._max_tokens <= len(frame.before) + QUESTION_TOKENS + len(frame.after):
            raise StartupError(f"a context of {parts.context_tokens} tokens leaves no room for a reply to train on")

    def write(self, tokens: int) -> Iterator[Sample]:
        """Conversations of at least so many tokens in all."""
        scheduler, rows = self._parts.scheduler, self._parts.settings.max_num_seqs or 1
        while tokens > 0 or self._open:
            while len(self._open) < rows and len(self._open) * self._max_tokens // 2 < tokens:
                self._ask()
            plan = scheduler.schedule(may_be_large=False)
            result = run_plan(self._parts.runner, plan)
            self._keep_features(plan)
            for delta in scheduler.commit(scheduler.launch(plan), result):
                if sample := self._advance(delta):
                    tokens -= len(sample.tokens)
                    yield sample

    def _ask(self) -> None:
        features = torch.zeros(self._max_tokens, self._features.width, dtype=torch.bfloat16)
        conversation = _Conversation(next(self._seeds), list(self._frame.before), features)
        self._submit(conversation, _OPENING_TOKENS, _OPENING_TEMPERATURE, _OPENING_TOP_K)

    def _submit(self, conversation: _Conversation, max_tokens: int, temperature: float, top_k: int = 0) -> None:
        """Conversations share no cached pages, as those would have no features."""
        name = str(conversation.seed)
        sampling = SamplingParams(
            max_tokens,
            temperature,
            top_k=top_k,
            top_p=0.95,
            top_logprobs=TOP_TOKENS,
            seed=conversation.seed,
            stop_tokens=self._end_tokens,
        )
        self._open[name] = conversation
        if self._parts.scheduler.add(EngineRequest(name, "", list(conversation.tokens), sampling, (name,), max_tokens)):
            raise StartupError("the KV cache cannot hold a conversation; raise --kv-cache-memory")

    def _keep_features(self, plan: StepPlan) -> None:
        rows = self._features.rows[: plan.token_count].to("cpu", torch.bfloat16)
        sequences = self._parts.scheduler.sequences_in(plan)
        for chunk, own in zip(
            plan.chunks, rows.split_with_sizes([len(chunk.tokens) for chunk in plan.chunks]), strict=True
        ):
            self._open[sequences[chunk.row].request.id].features[chunk.start : chunk.end] = own

    def _advance(self, delta: Delta) -> Sample | None:
        conversation = self._open[delta.request_id]
        for token in delta.tokens:
            conversation.sampled[len(conversation.tokens)] = token
            conversation.tokens.append(token.id)
        if not delta.finish:
            return None
        del self._open[delta.request_id]
        if delta.finish.reason == "error":
            raise StartupError("the model's logits are not finite: its weights are damaged, or overflow --dtype")
        if conversation.part == "reply" or (delta.finish.reason == "stop" and not self._frame.after):
            return _sample(conversation)
        if conversation.part == "opening" and delta.finish.reason != "stop":
            conversation.part = "question"
            self._submit(conversation, QUESTION_TOKENS - _OPENING_TOKENS, _QUESTION_TEMPERATURE)
            return None
        if delta.finish.reason == "stop":  # the template has its own end of a turn
            conversation.tokens.pop()
        conversation.tokens += self._frame.after
        conversation.part = "reply"
        temperature = _REPLY_TEMPERATURES[conversation.seed % len(_REPLY_TEMPERATURES)]
        self._submit(conversation, min(REPLY_TOKENS, self._max_tokens - len(conversation.tokens)), temperature)
        return None


def conversation_tokens(frame: Frame) -> int:
    return len(frame.before) + QUESTION_TOKENS + len(frame.after) + REPLY_TOKENS


def _sample(conversation: _Conversation) -> Sample:
    length = len(conversation.tokens)
    top_tokens, top_probabilities = torch.zeros(length, TOP_TOKENS, dtype=torch.int32), torch.zeros(length, TOP_TOKENS)
    top = torch.tensor([token.top_logprobs for token in conversation.sampled.values()], dtype=torch.float64)
    top_tokens[list(conversation.sampled), : top.shape[1]] = top[..., 0].int()
    top_probabilities[list(conversation.sampled), : top.shape[1]] = top[..., 1].exp().float()
    return Sample(torch.tensor(conversation.tokens), conversation.features[:length], top_tokens, top_probabilities)
