"""Each row's sampling settings and penalty counts, as fixed buffers that a backend's sampler reads.

Every backend samples alike: bias, then penalties, temperature, min-p, top-k and top-p. Tokens that tie with the
last one kept are kept too. The token is then read off the cumulative weights, in id order, at one uniform number.
"""

import hashlib
from collections.abc import Sequence
from typing import Final

import numpy as np
import torch

from fairlane.engine.plan import Chunk, History, StepResult
from fairlane.messages import MAX_TOP_LOGPROBS, Sampling, Token

GREEDY_BELOW: Final = 1e-5
NO_TOKEN: Final = -1  # what a sampler answers when a row's logits are not finite, or all are banned

# Columns of `SamplingTable.settings`.
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE, ADJUSTED, LOGPROB_COUNT = range(9)
SETTING_COUNT: Final = 9
LOGPROB_COLUMNS: Final = 1 + MAX_TOP_LOGPROBS  # the chosen token, then the likeliest


def uniform(seed: int, choice: int, position: int) -> float:
    """A number in [0, 1) that depends on nothing else, so batching and preemption cannot change a seeded reply."""
    digest = hashlib.blake2b(f"{seed} {choice} {position}".encode(), digest_size=8).digest()
    return (int.from_bytes(digest, "little") >> 11) / (1 << 53)


class SamplingTable:
    """Inputs by row, and this step's draws and results by output."""

    def __init__(self, rows: int, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.settings = torch.zeros(rows, SETTING_COUNT, dtype=torch.float32)
        # These two hold meaning only in rows whose ADJUSTED is set, so other rows never touch their memory.
        self.bias = torch.empty(rows, vocab_size, dtype=torch.float32)
        self.seen = torch.empty(rows, vocab_size, dtype=torch.int32)  # 2 * times in the output + 1 if in the prompt
        self.output_rows = torch.zeros(rows, dtype=torch.int32)
        self.uniforms = torch.zeros(rows, dtype=torch.float64)
        self.tokens = torch.zeros(rows, LOGPROB_COLUMNS, dtype=torch.int32)
        self.logprobs = torch.zeros(rows, LOGPROB_COLUMNS, dtype=torch.float32)
        self._settings, self._bias, self._seen = self.settings.numpy(), self.bias.numpy(), self.seen.numpy()
        self._output_rows, self._uniforms = self.output_rows.numpy(), self.uniforms.numpy()
        self._tokens, self._logprobs = self.tokens.numpy(), self.logprobs.numpy()
        self._sampling: dict[int, Sampling] = {}
        self._banned_for = [0] * rows  # output tokens still to come before a stop token is allowed
        self._drawn_rows: list[int] = []

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        """Sets up the rows that have a new sequence, and draws a number for each output."""
        self._drawn_rows = []
        for chunk in chunks:
            if chunk.history:
                self._seat(chunk.row, chunk.history)
            if chunk.samples:
                sampling, output = self._sampling[chunk.row], len(self._drawn_rows)
                self._output_rows[output] = chunk.row
                self._uniforms[output] = uniform(sampling.seed, sampling.choice, chunk.start + len(chunk.tokens))
                self._drawn_rows.append(chunk.row)

    def collect(self) -> StepResult:
        """Reads what the sampler wrote, and counts it toward the penalties."""
        result = StepResult()
        for output, row in enumerate(self._drawn_rows):
            token = self._read(output, self._sampling[row].top_logprobs)
            if token.id == NO_TOKEN:
                result.failed_rows.add(row)
            else:
                result.tokens[row] = [token]
                self._count(row, token.id)
        return result

    def _read(self, output: int, top_logprobs: int | None) -> Token:
        if top_logprobs is None:
            return Token(int(self._tokens[output, 0]))
        end = 1 + min(top_logprobs, self.vocab_size)
        tokens, logprobs = self._tokens[output, :end].tolist(), self._logprobs[output, :end].tolist()
        return Token(tokens[0], logprobs[0], list(zip(tokens[1:], logprobs[1:], strict=True)))

    def _seat(self, row: int, history: History) -> None:
        sampling = self._sampling[row] = history.sampling
        self._banned_for[row] = max(0, sampling.min_tokens - len(history.output))
        penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        adjusted = bool(penalties != (1, 0, 0) or sampling.logit_bias or self._banned_for[row])
        self._settings[row] = (
            sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
            sampling.top_k if sampling.top_k < self.vocab_size else 0,
            sampling.top_p,
            sampling.min_p,
            *penalties,
            adjusted,
            0 if sampling.top_logprobs is None else 1 + min(sampling.top_logprobs, self.vocab_size),
        )
        if adjusted:
            self._seen[row] = 2 * np.bincount(np.array(history.output, dtype=np.int64), minlength=self.vocab_size)
            self._seen[row, list(history.prompt)] |= 1
            self._write_bias(row)

    def _write_bias(self, row: int) -> None:
        sampling = self._sampling[row]
        self._bias[row] = 0
        self._bias[row, list(sampling.logit_bias)] = list(sampling.logit_bias.values())
        if self._banned_for[row]:
            self._bias[row, list(sampling.stop_tokens)] = -np.inf

    def _count(self, row: int, token: int) -> None:
        if self._settings[row, ADJUSTED]:
            self._seen[row, token] += 2
        if self._banned_for[row]:
            self._banned_for[row] -= 1
            if not self._banned_for[row]:
                self._write_bias(row)
