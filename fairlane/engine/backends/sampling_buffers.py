"""The buffers that a backend's sampler reads and writes.

Every backend samples in this order: grammar mask, logit bias, penalties, temperature, min-p, top-k, top-p and the final
min-p. Tokens that tie with the last one kept are kept too. The token is then drawn from the cumulative weights, in id
order, with one uniform number. An output whose mask leaves few tokens is pruned: only those candidates get logits.
"""

from typing import Final

import torch

from fairlane.engine_api import MAX_TOP_LOGPROBS

NO_TOKEN: Final = -1  # what a sampler writes when a row's logits are not finite, or all are banned
MAX_CANDIDATES: Final = 1024

# Columns of `SamplingBuffers.settings`.
TEMPERATURE, TOP_K, TOP_P, MIN_P, REPETITION, FREQUENCY, PRESENCE, ADJUSTED, LOGPROB_COUNT, FINAL_MIN_P = range(10)
SETTING_COUNT: Final = 10
LOGPROB_COLUMNS: Final = 1 + MAX_TOP_LOGPROBS  # the chosen token, then the top ones


class SamplingBuffers:
    """Inputs by row, and this step's random numbers and results by output."""

    def __init__(self, rows: int, vocab_size: int) -> None:
        self.vocab_size = vocab_size
        self.settings = torch.zeros(rows, SETTING_COUNT, dtype=torch.float32)
        # These two hold meaning only in rows whose ADJUSTED is set, so other rows never touch their memory.
        self.bias = torch.empty(rows, vocab_size, dtype=torch.float32)
        self.seen = torch.empty(rows, vocab_size, dtype=torch.int32)  # 2 * times in the output + 1 if in the prompt
        self.output_rows = torch.zeros(rows, dtype=torch.int32)
        self.uniforms = torch.zeros(rows, dtype=torch.float64)
        self.full_rows = torch.zeros(rows, dtype=torch.int32)  # an output's row among the full logits, unless pruned
        self.masked = torch.zeros(rows, dtype=torch.int32)  # whether a full row has its bits in `masks`
        self.masks = torch.zeros(rows, -(-vocab_size // 32), dtype=torch.int32)
        self.candidate_counts = torch.zeros(rows, dtype=torch.int32)  # 0 unless pruned
        self.candidates = torch.zeros(rows, MAX_CANDIDATES, dtype=torch.int32)  # in id order
        # With a head on a GPU: how many draft tokens precede an output, and then those. They count as `seen`.
        self.paths: torch.Tensor | None = None
        self.tokens = torch.zeros(rows, LOGPROB_COLUMNS, dtype=torch.int32)
        self.logprobs = torch.zeros(rows, LOGPROB_COLUMNS, dtype=torch.float32)
