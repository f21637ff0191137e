"""The buffers of a step's input batch, which backends read in place."""

from typing import Final

import torch

from fairlane.engine.backends.lora import Segments, Site
from fairlane.engine.step_plan import StateSlots

MIN_PREFIX_GROUP: Final = 8  # decodes
MAX_PREFIX_GROUP: Final = 32
PREFIX_UNIT_TOKENS: Final = 32  # a shared prefix is a multiple of this


class BatchLayout:
    """The tokens of all chunks, end to end. An output is a token whose hidden state is wanted.

    Three things about a token are given apart, and no backend derives one from another:

    - `positions`: its position for RoPE;
    - `slots`: where its key and value are written, as page * page_tokens + offset;
    - `context_lens`: it attends to this many keys, from the start of its row's page table. A layer with a sliding
      window keeps the last `window` of them. The Triton kernel needs them to rise by one a token within a chunk.

    A draft tree's nodes take consecutive slots, so a node's context has other branches in it. If bit n of its entry in
    `tree_masks` is set, it does not see the key that is n before its own, and a window does not count that key.

    Slots and page tables are by cache group. A block that has left a window may name any page, and is not to be read.
    """

    def __init__(self, *, max_tokens: int, max_rows: int, max_pages: int, max_drafts: int = 0, groups: int = 1) -> None:
        self.max_tokens = max_tokens
        self.max_rows = max_rows
        self.max_outputs = max_rows + max_drafts  # that can have logits at once. Any token may be an output
        self.token_count = 0
        self.chunk_count = 0
        self.longest_chunk = 0
        self.output_count = 0
        self.full_count = 0  # outputs that need the whole LM head
        self.sampled_count = 0  # outputs that are being sampled: at most one a row
        self.prefix_group_count = 0  # of decodes that share a prefix. Only the GPU's runner looks for them
        self.has_adapters = False  # if not, the segments' counts are 0
        self.has_trees = False  # if not, no token has a tree mask
        self.tokens = torch.zeros(max_tokens, dtype=torch.int32)
        self.positions = torch.zeros(max_tokens, dtype=torch.int32)
        self.slots = torch.zeros(groups, max_tokens, dtype=torch.int32)
        self.context_lens = torch.zeros(max_tokens, dtype=torch.int32)
        self.tree_masks = torch.zeros(max_tokens, dtype=torch.int32)
        self.token_rows = torch.zeros(max_tokens, dtype=torch.int32)
        self.chunk_starts = torch.zeros(max_rows + 1, dtype=torch.int32)  # followed by the end of the last chunk
        self.output_indices = torch.zeros(max_tokens, dtype=torch.int32)  # into `tokens`
        self.full_outputs = torch.zeros(self.max_outputs, dtype=torch.int32)  # indices into the outputs
        self.sampled_outputs = torch.zeros(max_rows, dtype=torch.int32)
        self.prefix_groups = torch.zeros(max_rows // MIN_PREFIX_GROUP, MAX_PREFIX_GROUP, dtype=torch.int32)  # chunks
        self.prefix_lens = torch.zeros(max_rows, dtype=torch.int32)  # by chunk; 0 if it is in no group
        self.page_tables = torch.zeros(groups, max_rows, max_pages, dtype=torch.int32)
        self.states = torch.zeros(max_rows, len(StateSlots._fields), dtype=torch.int32)  # by chunk
        self.token_segments = Segments(max_tokens, max_rows)
        self.output_segments = Segments(max_tokens, max_rows)

    def segments_of(self, site: Site) -> Segments:
        return self.output_segments if site.of_outputs else self.token_segments
