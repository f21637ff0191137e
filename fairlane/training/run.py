"""The outline of `fairlane train-draft`: write the text, train on it, and save the head. Each part can be resumed."""

import dataclasses
import gc
import json
from contextlib import closing
from pathlib import Path
from typing import Final, NamedTuple

import torch
from msgspec.structs import replace
from safetensors.torch import save
from tqdm import tqdm

from fairlane import disk
from fairlane.config import Settings
from fairlane.engine.layers.embedding import EMBEDDING, LM_HEAD
from fairlane.engine.machine import format_size, usable_cores
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.features import Taps
from fairlane.engine.models.heads.eagle import usual_taps
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.auto_settings import select_device
from fairlane.engine.startup.build import build_engine, kv_fingerprint
from fairlane.errors import StartupError
from fairlane.gateway.pipeline.generation_config import read_defaults
from fairlane.gateway.pipeline.served_model import describe_model
from fairlane.model_folder import TRAINING_MARK, WEIGHTS_FILE, find_model
from fairlane.parsers.registry import detect_formats
from fairlane.tokenize.encoder import load_encoder
from fairlane.training.generation import Writer, conversation_tokens
from fairlane.training.network import EagleNetwork
from fairlane.training.prompts import read_frame
from fairlane.training.samples import Sample, SampleStore
from fairlane.training.trainer import Trainer, feature_scales, likeliest_tokens

WORK_FOLDER: Final = TRAINING_MARK.parent

_SHARD_TOKENS: Final = 16_384
_SEEDS_PER_SHARD: Final = 1_000_000  # so that a resumed run repeats no conversation
_HELD_OUT_EVERY: Final = 40  # conversations
_MIN_DRAFT_VOCAB_SIZE: Final = 8192
_MAX_DRAFT_VOCAB_SIZE: Final = 32_000


class Outcome(NamedTuple):
    tokens: int
    agreement: list[float]  # with the model's likeliest token, by depth, on conversations that were held out


def train_draft(settings: Settings, output: Path, tokens: int, epochs: int) -> Outcome:
    _require_own_folder(output)
    folder = find_model(settings.model, settings.revision, weights=True)
    config = read_config(folder)
    config = dataclasses.replace(config, taps=Taps(tuple(usual_taps(len(config.layers)))))
    settings = select_device(replace(settings, speculative="off", max_loras=0))
    store = _open_store(output / WORK_FOLDER, settings, folder)
    if store.tokens < tokens:
        _require_room(output, config, tokens - store.tokens)
        _write_text(settings, folder, config, store, tokens)
        gc.collect()  # the model's weights, as training needs their room

    torch.set_num_threads(settings.threads or usable_cores())
    held_out = store.refs[::_HELD_OUT_EVERY]
    trained_on = [ref for index, ref in enumerate(store.refs) if index % _HELD_OUT_EVERY]
    network = _new_network(folder, config, store).to(settings.device)
    trainer = Trainer(network, trained_on, epochs, output / WORK_FOLDER / "checkpoint.pt")
    trainer.train()
    _publish(output, network, config)
    return Outcome(store.tokens, trainer.agreement(held_out))


def _require_own_folder(output: Path) -> None:
    """A head's files have the names of a model's, which must never be replaced."""
    if not (output / TRAINING_MARK).exists() and any(path.name != WORK_FOLDER.name for path in output.glob("*")):
        raise StartupError(f"{output} has other files, and no training to resume; choose a new or empty folder")


def _open_store(work: Path, settings: Settings, folder: Path) -> SampleStore:
    """The features on disk are of no use to another model. Rounding does not matter, so only the weights count."""
    identity = kv_fingerprint(Settings(), folder, has_long_rope=False, version="").hex()
    work.mkdir(parents=True, exist_ok=True)
    if not (path := work / TRAINING_MARK.name).exists():
        with disk.replacing(path) as file:
            file.write(identity.encode())
    if path.read_text() != identity:
        raise StartupError(f"{work.parent} is for another model than {settings.model}; choose another folder")
    return SampleStore(work)


def _require_room(output: Path, config: ModelConfig, tokens: int) -> None:
    needed_bytes = tokens * (2 * len(config.taps.layers) * config.hidden_size + 136)
    if needed_bytes > (spare_bytes := disk.spare_bytes(output)):
        raise StartupError(
            f"the hidden states of {tokens:,} tokens take {format_size(needed_bytes)}, and the disk of {output} has "
            f"{format_size(max(0, spare_bytes))} to spare; lower --tokens, or choose another folder"
        )


def _write_text(settings: Settings, folder: Path, config: ModelConfig, store: SampleStore, tokens: int) -> None:
    with closing(load_encoder(folder, 1, settings.chat_template)) as encoder:
        formats = detect_formats(encoder.template, settings.tool_call_parser, settings.reasoning_parser)
        sizes = {"vocab_size": config.vocab_size, "context_tokens": config.context_tokens}
        served = describe_model(settings.model, encoder, read_defaults(folder, ignore=False), formats, **sizes)
        frame = read_frame(encoder, min(served.end_tokens, default=0))
    settings = replace(settings, max_model_len=min(config.context_tokens, conversation_tokens(frame)))
    with (
        closing(build_engine(settings, folder, config)) as parts,
        tqdm(desc="Writing text", total=tokens, initial=store.tokens, unit=" tokens", mininterval=1) as progress,
    ):
        writer = Writer(parts, frame, frozenset(served.end_tokens), store.shards * _SEEDS_PER_SHARD)
        shard: list[Sample] = []
        for sample in writer.write(tokens - store.tokens):
            shard.append(sample)
            progress.update(min(len(sample.tokens), tokens - progress.n))
            if sum(len(each.tokens) for each in shard) >= _SHARD_TOKENS:
                store.add(shard)
                shard = []
        if shard:
            store.add(shard)


def _new_network(folder: Path, config: ModelConfig, store: SampleStore) -> EagleNetwork:
    checkpoint, shape = (
        SafetensorsCheckpoint(folder, config.scheme, quiet=True),
        (config.vocab_size, config.hidden_size),
    )
    tables = []
    for name in (f"{EMBEDDING}.weight", f"{LM_HEAD}.weight"):
        if name in checkpoint:
            quantized = checkpoint.quantized(name, *shape)
            tables.append(quantized.dequantize() if quantized else checkpoint.tensor(name, *shape))
    draft_vocab_size = min(max(_MIN_DRAFT_VOCAB_SIZE, 8 * config.hidden_size), _MAX_DRAFT_VOCAB_SIZE)
    token_ids = likeliest_tokens(store.refs, config.vocab_size, draft_vocab_size)
    torch.manual_seed(0)
    return EagleNetwork(tables[0], tables[-1], token_ids, feature_scales(store.refs))


def _publish(output: Path, network: EagleNetwork, config: ModelConfig) -> None:
    """Readable by all, as a model's files are, so that a server under another user can load them."""
    head_config = network.published_config(list(config.taps.layers), config.context_tokens)
    contents = {
        WEIGHTS_FILE: save(network.published_weights()),
        "config.json": json.dumps(head_config, indent=2).encode(),
    }
    for name, content in contents.items():
        with disk.replacing(output / name) as file:
            file.write(content)
        (output / name).chmod(0o644)
