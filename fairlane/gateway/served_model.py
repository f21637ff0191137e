"""What the gateway knows of the model: its name, limits, tokenizer and sampling defaults."""

import logging
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Annotated

import msgspec

from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.gateway.body import without_nulls
from fairlane.gateway.errors import ApiError, shorten
from fairlane.gateway.wire import Count, Repetition, Share, TopK
from fairlane.grammar.calls import THINK_END, CallFormat, detect_format
from fairlane.tokenize.encoder import Encoder
from fairlane.tokenize.template import read_named_tokens

logger = logging.getLogger(__name__)

# Keys of generation_config.json that would change transformers' text, with the values at which they do nothing.
_NOT_APPLIED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "typical_p", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "no_repeat_ngram_size", "penalty_alpha"), 0),
    **dict.fromkeys(("epsilon_cutoff", "eta_cutoff", "presence_penalty", "frequency_penalty"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias", "stop_strings"), ()),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id"), None),
}


class Defaults(msgspec.Struct, frozen=True):
    """Named as in generation_config.json."""

    do_sample: bool = True
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_p: Share = 1.0
    top_k: TopK = 0
    min_p: Share = 0.0
    repetition_penalty: Repetition = 1.0
    max_new_tokens: Count | None = None
    eos_token_id: int | list[int] = []


@dataclass(frozen=True)
class ServedModel:
    name: str
    created_at: int
    vocab_size: int
    context_tokens: int
    encoder: Encoder
    defaults: Defaults
    end_tokens: frozenset[int]

    @cached_property
    def call_format(self) -> CallFormat:
        return detect_format(self.encoder.template_source)

    @cached_property
    def can_think(self) -> bool:
        return THINK_END in self.encoder.template_source

    def require(self, name: str) -> None:
        if name != self.name:
            message = f"The model {shorten(name)!r} does not exist; this server has {self.name!r}"
            raise ApiError(404, message, param="model", code="model_not_found")


def describe_model(name: str, folder: Path, encoder: Encoder, *, vocab_size: int, context_tokens: int) -> ServedModel:
    path = folder / "generation_config.json"
    given = without_nulls({"eos_token_id": read_json(folder / "config.json").get("eos_token_id")})
    given |= without_nulls(read_json(path, optional=True))
    try:
        defaults = msgspec.convert(given, Defaults)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path}: {error}") from error
    if ignored := [key for key, idle in _NOT_APPLIED.items() if given.get(key, idle) not in (idle, [])]:
        logger.warning("%s sets %s, which this server does not apply", path, ", ".join(ignored))
    if (known := encoder.tokenizer.get_vocab_size()) > vocab_size:
        logger.warning(
            "The tokenizer has %d tokens and the model %d; a prompt with the rest is refused", known, vocab_size
        )
    end_tokens = {defaults.eos_token_id} if isinstance(defaults.eos_token_id, int) else set(defaults.eos_token_id)
    # A chat model's end-of-turn token is sometimes named only by its tokenizer.
    if (named := encoder.tokenizer.token_to_id(read_named_tokens(folder).get("eos_token", ""))) is not None:
        end_tokens.add(named)
    in_range = frozenset(token for token in end_tokens if 0 <= token < vocab_size)
    return ServedModel(name, int(time.time()), vocab_size, context_tokens, encoder, defaults, in_range)
