"""A model's own defaults for sampling and stopping. What would change its text is applied, or refused at start."""

from pathlib import Path
from typing import Annotated, Any

import msgspec

from fairlane.errors import StartupError
from fairlane.files import read_json
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.pipeline.request import Count, Penalty, Probability, RepetitionPenalty, Stops, TopK
from fairlane.gateway.validation import convert, without_nulls
from fairlane.model_folder import text_config

# Keys that change transformers' text and that this server lacks, with the value at which each does nothing.
_UNSUPPORTED_IN_SAMPLING: dict[str, object] = {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0}
_UNSUPPORTED: dict[str, object] = {
    **dict.fromkeys(("num_beams", "num_beam_groups", "guidance_scale", "encoder_repetition_penalty"), 1),
    **dict.fromkeys(("min_length", "min_new_tokens", "penalty_alpha"), 0),
    **dict.fromkeys(("no_repeat_ngram_size", "encoder_no_repeat_ngram_size"), 0),
    **dict.fromkeys(("suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"), None),
    **dict.fromkeys(("forced_bos_token_id", "forced_eos_token_id", "force_words_ids", "constraints"), None),
    **dict.fromkeys(("exponential_decay_length_penalty", "watermarking_config", "dola_layers", "max_time"), None),
    "token_healing": False,
}
# Older versions of transformers wrote their own defaults into config.json. They are not the model's choices.
_LIBRARY_DEFAULTS = {"max_length": 20, "do_sample": False, "top_k": 50}


class Defaults(msgspec.Struct, frozen=True):
    """Named as in generation_config.json."""

    do_sample: bool = True
    temperature: Annotated[float, msgspec.Meta(ge=0)] = 1.0
    top_p: Probability = 1.0
    top_k: TopK = 0
    min_p: Probability = 0.0
    repetition_penalty: RepetitionPenalty = 1.0
    frequency_penalty: Penalty = 0.0
    presence_penalty: Penalty = 0.0
    max_new_tokens: Count | None = None
    max_length: Count | None = None  # of prompt plus reply; max_new_tokens overrides it
    stop_strings: Stops = []
    eos_token_id: int | list[int] = []


def read_defaults(folder: Path, *, ignore: bool = False) -> Defaults:
    """With `ignore`, only the end tokens are taken. A model with no generation_config.json has them in config.json."""
    config = text_config(read_json(folder / "config.json"))
    path = folder / "generation_config.json"
    if path.exists():
        given = without_nulls({"eos_token_id": config.get("eos_token_id")}) | without_nulls(read_json(path))
    else:
        path = folder / "config.json"
        given = {key: value for key, value in without_nulls(config).items() if value != _LIBRARY_DEFAULTS.get(key)}
    if ignore:
        given = {"eos_token_id": given.get("eos_token_id", [])}
    remedy = "" if ignore else "; change the file, or pass --generation-config ignore to serve without its defaults"
    if keys := _unsupported_keys(given):
        raise StartupError(f"{path} sets {', '.join(keys)}, which this server cannot apply{remedy}")
    try:
        return convert(given, Defaults)
    except GatewayError as error:
        raise StartupError(f"{path}: {error.message.rstrip('.')}{remedy}") from error


def _unsupported_keys(given: dict[str, Any]) -> list[str]:
    unsupported = _UNSUPPORTED | (_UNSUPPORTED_IN_SAMPLING if given.get("do_sample", True) else {})
    return [key for key, no_op in unsupported.items() if given.get(key, no_op) not in (no_op, [], {})]
