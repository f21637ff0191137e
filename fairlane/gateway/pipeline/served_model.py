"""What the gateway knows of the model: its name, limits, tokenizer and sampling defaults."""

import logging
import time
from dataclasses import dataclass
from functools import cached_property

from fairlane.gateway.pipeline.generation_config import Defaults
from fairlane.parsers.registry import ChatFormats
from fairlane.tokenize.encoder import PromptEncoder

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class ServedModel:
    name: str
    created_at: int
    vocab_size: int
    context_tokens: int
    encoder: PromptEncoder
    defaults: Defaults
    end_tokens: frozenset[int]
    formats: ChatFormats

    @cached_property
    def marker_tokens(self) -> frozenset[int]:
        """The special tokens that mark reasoning and tool calls, which stay visible to the parser and the grammar."""
        return frozenset(
            token for text in self.formats.markers if (token := self.encoder.tokenizer.token_to_id(text)) is not None
        )


def describe_model(
    name: str, encoder: PromptEncoder, defaults: Defaults, formats: ChatFormats, *, vocab_size: int, context_tokens: int
) -> ServedModel:
    if (known := encoder.tokenizer.get_vocab_size()) > vocab_size:
        logger.warning(
            "The tokenizer has %d tokens and the model only %d; prompts that use the others are refused",
            known,
            vocab_size,
        )
    end_tokens = {defaults.eos_token_id} if isinstance(defaults.eos_token_id, int) else set(defaults.eos_token_id)
    # A chat model's end-of-turn token is sometimes named only by its tokenizer.
    if (named := encoder.tokenizer.token_to_id(encoder.named_tokens.get("eos_token", ""))) is not None:
        end_tokens.add(named)
    in_range = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
    return ServedModel(name, int(time.time()), vocab_size, context_tokens, encoder, defaults, in_range, formats)
