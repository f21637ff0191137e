"""Where attention keeps things in a thread's scratch, in floats."""

from typing import Final

from fairlane.engine.backends.cpu.attention_tiles import MAX_ROWS, SCORE_STRIDE, TILE_ROWS, TREE_KEYS
from fairlane.engine.backends.cpu.prefetch_streams import STATE_SIZE
from fairlane.engine.backends.cpu.processor import LANES

# For a draft tree, as in attention_tree.py.
FIRST_FORK: Final = 0  # of all a task's rows
FORKS: Final = FIRST_FORK + 16
PATHS: Final = FORKS + MAX_ROWS
PATH_SCALES: Final = PATHS + MAX_ROWS * TREE_KEYS  # for one row at a time

# For a block of keys.
_BLOCK: Final = -(-(PATH_SCALES + SCORE_STRIDE) // 1024) * 1024
_TABLE: Final = 2 * SCORE_STRIDE  # an int64 for each key, and some more
RUN_STARTS, RUN_SCALES, RUN_COLUMNS, VALUE_STARTS, PREFETCHES = range(_BLOCK, _BLOCK + 5 * _TABLE, _TABLE)
VALUE_SCALES: Final = PREFETCHES + 16 * -(-STATE_SIZE // 8)

# For each row of a tile.
SCORES: Final = VALUE_SCALES + SCORE_STRIDE
BLOCK_PEAKS: Final = SCORES + TILE_ROWS * SCORE_STRIDE
PROB_SCALES: Final = BLOCK_PEAKS + 16
PROB_FACTORS: Final = PROB_SCALES + 16

# For each row of a task. The queries follow the sums, and then comes a block of latent values.
ROW_TOKENS, CONTEXTS, PEAKS, QUERY_SCALES, TOTALS = range(PROB_FACTORS + 16, PROB_FACTORS + 16 + 5 * MAX_ROWS, MAX_ROWS)
SUMS: Final = TOTALS + MAX_ROWS * LANES
