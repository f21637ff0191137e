"""Loads models into the engine, each with what the gateway needs to serve it, and unloads them."""

import gc
import math
import weakref
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any, NamedTuple

from msgspec.structs import replace

from fairlane.config import Settings, settings_for
from fairlane.engine.core import Engine
from fairlane.engine.kv_cache.event_publisher import KVEventPublisher
from fairlane.engine.kv_cache.exporter import PageExporter
from fairlane.engine.machine import usable_cores
from fairlane.engine.model_loop import ModelLoop
from fairlane.engine.models.config import ModelConfig, require_even_split
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.build import EngineParts, build_engine
from fairlane.engine.startup.further_models import promised_bytes
from fairlane.engine.startup.memory_plan import FURTHER_MODEL_BYTES
from fairlane.engine.startup.peers import share_pages
from fairlane.engine.startup.pooling import build_pooling
from fairlane.engine.startup.pooling_plan import read_backbone
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.errors import StartupError
from fairlane.gateway.pipeline.catalogue import HostedModel
from fairlane.gateway.pipeline.generation_config import Defaults, read_defaults
from fairlane.gateway.pipeline.generative_model import GenerativeModel
from fairlane.gateway.pipeline.logits_processors import LogitsProcessors, import_processors
from fairlane.gateway.pipeline.pooling_model import EmbeddingModel, RerankModel
from fairlane.gateway.pipeline.served_model import describe_model
from fairlane.grammar.runtime import GrammarRuntime
from fairlane.heap import trim_heap
from fairlane.logits_processors import Model
from fairlane.model_folder import commit_of, find_model
from fairlane.parsers.registry import detect_formats
from fairlane.pooling_config import read_pooling_config
from fairlane.tokenize.encoder import PromptEncoder, load_encoder
from fairlane.tokenize.input_encoder import load_input_encoder


class Built(NamedTuple):
    model: HostedModel
    loop: ModelLoop
    settings: Settings  # with what was chosen or measured
    parts: EngineParts | None = None  # of a model that generates
    buffer_bytes: int = FURTHER_MODEL_BYTES
    exporter: PageExporter | None = None  # if other replicas may have its KV pages


class _Loaded(NamedTuple):
    built: Built
    resources: ExitStack


class ModelLoader:
    """Its methods block, and may run on another thread while the engine serves."""

    def __init__(self, settings: Settings, engine: Engine) -> None:
        self._settings = settings
        self._engine = engine
        self._processor_classes = import_processors(settings.logits_processors)
        self._shared = SharedDevice(engine.call)
        self._loaded: dict[str, _Loaded] = {}
        # So that the KV arena, which the first of them sizes, leaves room for all that the settings name.
        self._promised_bytes = promised_bytes(settings)

    def load_first(self) -> Built:
        """The model that the server's own settings describe."""
        return self._load(self._settings)

    def load(self, settings: Mapping[str, Any]) -> HostedModel:
        if self._settings.ranks > 1:
            raise StartupError("a server with tensor or pipeline parallelism serves one model")
        try:
            return self._load(settings_for(self._settings, settings)).model
        except MemoryError as error:
            raise StartupError("the model does not fit in the memory that is free") from error
        finally:
            trim_heap()

    def unload(self, name: str) -> None:
        self._engine.remove_model(name)
        loop = weakref.ref(self._loaded[name].built.loop)
        self._loaded.pop(name).resources.close()
        gc.collect()
        if loop():  # it was loaded at start, and its cycles are frozen with the libraries' objects
            gc.unfreeze()
            gc.collect()
            gc.freeze()
        trim_heap()

    def close(self) -> None:
        while self._loaded:
            self._loaded.popitem()[1].resources.close()

    def _load(self, settings: Settings) -> Built:
        self._shared.is_serving = self._engine.healthy
        self._promised_bytes.pop(settings.model_name, None)
        loaded_bytes = (
            each.built.model.capacity.weight_bytes + each.built.buffer_bytes for each in self._loaded.values()
        )
        self._shared.others_bytes = sum(self._promised_bytes.values()) + sum(loaded_bytes)
        with ExitStack() as resources:
            is_only_model = settings is self._settings and not settings.extra_models
            pooling = _build_pooling(settings, self._shared, resources, is_only_model=is_only_model)
            built = pooling or self._build_generative(settings, resources)
            self._engine.add_model(built.model.name, built.loop, built.exporter)
            self._loaded[built.model.name] = _Loaded(built, resources.pop_all())
        return built

    def _build_generative(self, settings: Settings, resources: ExitStack) -> Built:
        folder, config, defaults, encoder = _read_model(settings, resources)
        formats = detect_formats(encoder.template, settings.tool_call_parser, settings.reasoning_parser)
        settings = replace(settings, revision=commit_of(settings.model, folder))
        parts = resources.enter_context(closing(build_engine(settings, folder, config, self._shared)))
        if (events := settings.kv_events_config) and events.is_enabled:
            publisher = resources.enter_context(closing(KVEventPublisher(events, settings.block_size)))
            parts.step_loop.scheduler.kv_cache.report_to(publisher.queue)
        if parts.interpreted:
            self._engine.stuck_after_s = math.inf
        served = describe_model(
            settings.model_name,
            encoder,
            defaults,
            formats,
            vocab_size=config.vocab_size,
            context_tokens=parts.context_tokens,
        )
        grammar_runtime = None
        if served.end_tokens:
            grammar_runtime = GrammarRuntime(
                encoder.tokenizer, encoder.vocabulary, served.vocab_size, served.end_tokens, served.marker_tokens
            )
            resources.callback(grammar_runtime.close)
        kv_format, exporter = share_pages(parts, folder) if settings.has_peers else (None, None)
        described = Model(served.name, encoder.tokenizer, served.vocab_size, served.end_tokens, parts.settings.device)
        processors = resources.enter_context(closing(LogitsProcessors(self._processor_classes, described)))
        model = GenerativeModel(served, parts.settings, parts.capacity, grammar_runtime, kv_format, processors)
        return Built(model, parts.step_loop, parts.settings, parts, exporter=exporter)


def _build_pooling(
    settings: Settings, shared: SharedDevice, resources: ExitStack, *, is_only_model: bool
) -> Built | None:
    """None for a model that generates. The configuration may refuse the model before its weights are downloaded."""
    folder = find_model(settings.model, settings.revision, weights=False)
    if not (config := read_pooling_config(folder)):
        return None
    if settings.has_peers and is_only_model:
        raise StartupError(f"{settings.peers_flag} is for models that generate text, and {settings.model} does not")
    read_backbone(folder)
    if settings.load_format != "dummy" and find_model(settings.model, settings.revision, weights=True) != folder:
        # The hub had the weights only at a newer commit.
        return _build_pooling(settings, shared, resources, is_only_model=is_only_model)
    is_reranker = config.task == "rerank"
    threads = settings.threads or usable_cores()
    encoder = load_input_encoder(folder, threads, is_for_pairs=is_reranker, lowercases=config.lowercases)
    resources.callback(encoder.close)
    settings = replace(settings, revision=commit_of(settings.model, folder))
    parts = resources.enter_context(closing(build_pooling(settings, folder, config, shared)))
    kind = RerankModel if is_reranker else EmbeddingModel
    sizes = {"context_tokens": parts.context_tokens, "vocab_size": parts.vocab_size}
    model = kind(settings.model_name, config, encoder, parts.capacity, **sizes)
    return Built(model, parts.loop, parts.settings, buffer_bytes=max(FURTHER_MODEL_BYTES, parts.buffer_bytes))


def _read_model(settings: Settings, resources: ExitStack) -> tuple[Path, ModelConfig, Defaults, PromptEncoder]:
    """Reads the configuration files, which may refuse the model, and only then downloads the weights."""
    folder = find_model(settings.model, settings.revision, weights=False)
    require_even_split(settings, config := read_config(folder).served_with(settings))
    defaults = read_defaults(folder, ignore=settings.generation_config == "ignore")
    encoder = resources.enter_context(
        closing(load_encoder(folder, settings.threads or usable_cores(), settings.chat_template))
    )
    if settings.load_format != "dummy" and find_model(settings.model, settings.revision, weights=True) != folder:
        return _read_model(settings, resources)  # the hub had the weights only at a newer commit
    return folder, config, defaults, encoder
