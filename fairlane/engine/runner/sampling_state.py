"""Keeps each row's sampling parameters and penalty counts up to date in the sampler's buffers."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from fairlane.engine.backends.head_costs import HeadCosts
from fairlane.engine.backends.sampling_buffers import ADJUSTED, MAX_CANDIDATES, NO_TOKEN, SamplingBuffers
from fairlane.engine.runner.processor_step import ProcessedOutput, ProcessedSequence
from fairlane.engine.step_plan import GREEDY_BELOW, Chunk, Masks, NewRequestData, StepResult, uniform
from fairlane.engine_api import SamplingParams, Token


class SamplingState(SamplingBuffers):
    """The sampler's buffers in host memory. Each step calls `prepare`, `constrain` and `collect`, in that order."""

    def __init__(self, rows: int, vocab_size: int, head_costs: HeadCosts | None = None) -> None:
        """Without `head_costs`, nothing is pruned."""
        super().__init__(rows, vocab_size)
        self._head_costs = head_costs
        self._settings = self.settings.numpy()
        self._bias = self.bias.numpy()
        self._seen = self.seen.numpy()
        self._output_rows = self.output_rows.numpy()
        self._uniforms = self.uniforms.numpy()
        self._full_rows = self.full_rows.numpy()
        self._masked = self.masked.numpy()
        self._masks = self.masks.numpy()
        self._candidate_counts = self.candidate_counts.numpy()
        self._candidates = self.candidates.numpy()
        self._tokens = self.tokens.numpy()
        self._logprobs = self.logprobs.numpy()
        # Jump-forward tokens are never sampled, so rows with a grammar and penalties track how many `seen` covers.
        self._counted_tokens: dict[int, int] = {}
        self._sampling: dict[int, SamplingParams] = {}
        self._banned_for = [0] * rows  # output tokens still to come before a stop token is allowed
        self._sampled_rows: list[int] = []
        self._processed: dict[int, ProcessedSequence] = {}  # by row

    def prepare(self, chunks: Sequence[Chunk]) -> None:
        """Sets up the rows that have a new sequence, and draws a number for each output."""
        self._sampled_rows = []
        for chunk in chunks:
            if chunk.new_request:
                self._init_row(chunk.row, chunk.new_request)
            known = len(chunk.tokens) - chunk.drafts
            if chunk.row in self._counted_tokens:
                for token in chunk.tokens[self._counted_tokens[chunk.row] - chunk.start : known]:
                    self._count(chunk.row, token)
            if chunk.samples:
                sampling, output = self._sampling[chunk.row], len(self._sampled_rows)
                self._output_rows[output] = chunk.row
                self._uniforms[output] = uniform(sampling.seed, sampling.choice, chunk.start + known)
                self._sampled_rows.append(chunk.row)
        for row in self._sampled_rows if self._processed else ():
            if row in self._processed and self._has_bias(row):
                self._write_bias(row)  # as the last step's logits processors have added to it

    def constrain(self, masks: Masks, drafts: Sequence[int] = (), *, has_logits: bool = False) -> list[int]:
        """Masks or prunes this step's outputs, and returns those that need the whole LM head.

        `drafts` is how many more positions the head would compute for each output.
        """
        self._masked[:] = self._candidate_counts[:] = 0
        if masked := [output for output, row in enumerate(self._sampled_rows) if masks.get(row)]:
            joined = b"".join([masks[self._sampled_rows[output]] for output in masked])
            words = np.frombuffer(joined, "<i4").reshape(len(masked), -1)
            self._masked[masked], self._masks[masked] = 1, words
            for output in () if has_logits else self._worth_pruning(masked, words, drafts):
                self._prune(output)
        full: list[int] = np.flatnonzero(self._candidate_counts[: len(self._sampled_rows)] == 0).tolist()
        self._full_rows[full] = range(len(full))
        return full

    def set_full_rows(self, full_rows: list[int]) -> None:
        """Gives each output's row in the logits, when those include draft tokens' rows too."""
        self._full_rows[: len(full_rows)] = full_rows

    def processed_outputs(self) -> list[ProcessedOutput]:
        """Those that use logits processors, once their rows in the logits are known."""
        outputs = []
        for output, row in enumerate(self._sampled_rows if self._processed else ()):
            if sequence := self._processed.get(row):
                is_masked = self._masked[output]
                legal = int(np.bitwise_count(self._masks[output].view(np.uint32)).sum()) if is_masked else None
                logits_row = int(self._full_rows[output])
                outputs.append(ProcessedOutput(sequence, row, output, logits_row, legal, self._has_bias(row)))
        return outputs

    def _has_bias(self, row: int) -> bool:
        return bool(self._sampling[row].logit_bias or self._banned_for[row])

    def _needs_whole_head(self, row: int) -> bool:
        """Logprobs are the unmasked model's, and logits processors take whole rows."""
        return self._sampling[row].top_logprobs is not None or row in self._processed

    def _worth_pruning(self, masked: list[int], words: NDArray[np.int32], drafts: Sequence[int]) -> list[int]:
        if self._head_costs is None:
            return []
        counts = np.bitwise_count(words.view(np.uint32)).sum(1, dtype=np.uint32).tolist()
        few = {
            output: count
            for output, count in zip(masked, counts, strict=True)
            if 0 < count <= MAX_CANDIDATES and not self._needs_whole_head(self._sampled_rows[output])
        }
        drafting = {output: count for output, count in enumerate(drafts) if count}
        return self._head_costs.choose(few, drafting, len(self._sampled_rows), self.vocab_size)

    def _prune(self, output: int) -> None:
        words = self._masks[output]
        (used,) = words.nonzero()
        (bits,) = np.unpackbits(words[used].view(np.uint8), bitorder="little").nonzero()
        self._candidates[output, : len(bits)] = used[bits >> 5] * 32 + (bits & 31)
        self._candidate_counts[output], self._masked[output] = len(bits), 0

    def collect(self) -> StepResult:
        """Reads what the sampler wrote, and counts it toward the penalties."""
        result = StepResult(pruned_rows=int(np.count_nonzero(self._candidate_counts)))
        for output, row in enumerate(self._sampled_rows):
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

    def _init_row(self, row: int, new_request: NewRequestData) -> None:
        sampling = self._sampling[row] = new_request.sampling
        self._banned_for[row] = max(0, sampling.min_tokens - len(new_request.output))
        penalties = (sampling.repetition_penalty, sampling.frequency_penalty, sampling.presence_penalty)
        self._processed.pop(row, None)
        if new_request.processing:
            self._processed[row] = ProcessedSequence(sampling, new_request.prompt, new_request.processing)
        adjusted = penalties != (1, 0, 0) or self._has_bias(row) or row in self._processed
        self._settings[row] = (
            sampling.temperature if sampling.temperature >= GREEDY_BELOW else 0,
            sampling.top_k if sampling.top_k < self.vocab_size else 0,
            sampling.top_p,
            sampling.min_p,
            *penalties,
            adjusted,
            0 if sampling.top_logprobs is None else 1 + min(sampling.top_logprobs, self.vocab_size),
            sampling.final_min_p,
        )
        self._counted_tokens.pop(row, None)
        if adjusted and new_request.constrained:
            self._counted_tokens[row] = len(new_request.prompt) + len(new_request.output)
        if adjusted:
            self._seen[row] = 2 * np.bincount(np.array(new_request.output, dtype=np.int64), minlength=self.vocab_size)
            self._seen[row, list(new_request.prompt)] |= 1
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
            if row in self._counted_tokens:
                self._counted_tokens[row] += 1
        if self._banned_for[row]:
            self._banned_for[row] -= 1
            if not self._banned_for[row]:
                self._write_bias(row)
