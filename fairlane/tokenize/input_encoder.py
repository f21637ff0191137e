"""Encodes the texts of an embedding or reranking model as sentence-transformers does, but cuts none short."""

import os
from array import array
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Final, NamedTuple

from tokenizers import Tokenizer, normalizers, pre_tokenizers

from fairlane.engine_api import PoolingInput
from fairlane.errors import StartupError
from fairlane.executor import FairExecutor
from fairlane.files import read_json
from fairlane.tokenize.loader import load_tokenizer

# For each token of the limit. A longer text's start is counted first; and no text may be longer than the second.
_LIKELY_CHARS: Final = 16
_MAX_CHARS: Final = 256

_BERT_CLASSES: Final = ("BertTokenizer", "DistilBertTokenizer", "ElectraTokenizer")


class InputTooLong(Exception):
    def __init__(self, tokens: int | None) -> None:
        self.tokens = tokens  # None if it was far too long to count


class _Frame(NamedTuple):
    """The special tokens around one text, or around and between two."""

    before: list[int]
    between: list[int]
    after: list[int]
    second_type_tokens: int | None  # of them, that have type 1 as the second text does. None if it has type 0


class InputEncoder:
    """The methods block, so call them on `pool`. They raise InputTooLong."""

    def __init__(self, tokenizer: Tokenizer, threads: int, *, is_for_pairs: bool, has_token_types: bool) -> None:
        os.environ["TOKENIZERS_PARALLELISM"] = "false"  # the library's own pool is not fair between tenants
        tokenizer.no_padding()
        tokenizer.no_truncation()
        self.pool = FairExecutor("fairlane-tokenize", threads=2 * threads, threads_per_tenant=threads)
        self._tokenizer = tokenizer
        self._frame = _frame_of(tokenizer, is_pair=is_for_pairs, has_token_types=has_token_types)
        self._special = {i: token.content for i, token in tokenizer.get_added_tokens_decoder().items() if token.special}
        self._spellings: dict[int, list[int]] = {}
        if is_for_pairs:  # a document that held the separator could pose as a query and its answer
            tokenizer.encode_special_tokens = True
            frame_ids = {*self._frame.before, *self._frame.between, *self._frame.after}
            self._spellings = {i: _spell(tokenizer, self._special[i]) for i in frame_ids & self._special.keys()}

    def encode(self, text: str, limit: int) -> list[int]:
        """With no special tokens around it."""
        if len(text) > _MAX_CHARS * limit:
            raise InputTooLong(None)
        if len(text) > _LIKELY_CHARS * limit and len(self._ids(text[: _LIKELY_CHARS * limit])) > 2 * limit:
            raise InputTooLong(None)
        ids = self._ids(text)
        if self._spellings.keys().isdisjoint(ids):
            return ids
        # SentencePiece vocabularies have the special tokens as pieces too.
        return [part for token in ids for part in self._spellings.get(token, (token,))]

    def single(self, text: str, limit: int, first_pooled: int = 0) -> PoolingInput:
        tokens = [*self._frame.before, *self.encode(text, limit), *self._frame.after]
        return PoolingInput(_checked(tokens, limit), first_pooled)

    def as_given(self, tokens: Sequence[int], limit: int) -> PoolingInput:
        return PoolingInput(_checked(tokens, limit))

    def pair(self, first: Sequence[int], second: str, limit: int) -> PoolingInput:
        """`first` is from `encode`."""
        before, between, after, second_type_tokens = self._frame
        own = self.encode(second, limit)
        tokens = _checked([*before, *first, *between, *own, *after], limit)
        return PoolingInput(tokens, 0, 0 if second_type_tokens is None else second_type_tokens + len(own))

    def prompt_tokens(self, prompt: str) -> int:
        """How many of an input's first tokens sentence-transformers takes to be its prompt."""
        ids = [*self._frame.before, *self._ids(prompt), *self._frame.after] if prompt else []
        return len(ids) - 1 if ids and ids[-1] in self._special else len(ids)

    def token_text(self, token: int) -> str | None:
        text: str | None = self._tokenizer.id_to_token(token)
        return text

    def close(self) -> None:
        self.pool.close()

    def _ids(self, text: str) -> list[int]:
        """Only the library's batch calls release the GIL."""
        ids: list[int] = self._tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids
        return ids


def load_input_encoder(folder: Path, threads: int, *, is_for_pairs: bool, lowercases: bool) -> InputEncoder:
    tokenizer = load_tokenizer(folder).tokenizer
    config = read_json(folder / "tokenizer_config.json", optional=True)
    class_name = _class_name(config, read_json(folder / "config.json"))
    _follow_class(tokenizer, class_name, config)
    if lowercases:
        steps = [normalizers.Lowercase(), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
    input_names = config.get("model_input_names") or (["token_type_ids"] if class_name in _BERT_CLASSES else [])
    return InputEncoder(tokenizer, threads, is_for_pairs=is_for_pairs, has_token_types="token_type_ids" in input_names)


def _class_name(config: dict[str, Any], model_config: dict[str, Any]) -> str:
    by_type = {"bert": "BertTokenizer", "roberta": "RobertaTokenizer", "xlm-roberta": "XLMRobertaTokenizer"}
    named = config.get("tokenizer_class") or model_config.get("tokenizer_class")
    return str(named or by_type.get(str(model_config.get("model_type")))).removesuffix("Fast")


def _follow_class(tokenizer: Tokenizer, class_name: str, config: dict[str, Any]) -> None:
    """transformers builds these parts of an encoder's tokenizer from its class, whatever tokenizer.json says."""
    if class_name in _BERT_CLASSES:
        tokenizer.normalizer = normalizers.BertNormalizer(
            handle_chinese_chars=bool(config.get("tokenize_chinese_chars", True)),
            strip_accents=config.get("strip_accents"),
            lowercase=bool(config.get("do_lower_case", True)),
        )
    elif class_name == "RobertaTokenizer":
        tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=bool(config.get("add_prefix_space")))
    elif class_name == "XLMRobertaTokenizer":
        scheme = "always" if config.get("add_prefix_space", True) else "never"
        steps = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace(prepend_scheme=scheme)]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)


def _frame_of(tokenizer: Tokenizer, *, is_pair: bool, has_token_types: bool) -> _Frame:
    framed = tokenizer.encode("a", "a" if is_pair else None)
    first, last = ([i for i, text in enumerate(framed.sequence_ids) if text == which] for which in (0, int(is_pair)))
    if not (first and last):
        raise StartupError("the model's tokenizer gives no token for the text 'a'")
    second_type_tokens = sum(framed.type_ids) - len(last) if has_token_types and framed.type_ids[last[0]] else None
    ids = framed.ids
    return _Frame(ids[: first[0]], ids[first[-1] + 1 : last[0]], ids[last[-1] + 1 :], second_type_tokens)


def _spell(tokenizer: Tokenizer, text: str) -> list[int]:
    return [token for character in text if (token := tokenizer.token_to_id(character)) is not None]


def _checked(tokens: Sequence[int], limit: int) -> "array[int]":
    if len(tokens) > limit:
        raise InputTooLong(len(tokens))
    return array("i", tokens)
