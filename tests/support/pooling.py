"""Tiny embedding and reranking models written by sentence-transformers, and ways to run them through Fairlane."""

import json
import threading
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import torch
import transformers
import uvloop
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers import processors

from fairlane.bench.words import WORDS
from fairlane.config import Settings
from fairlane.engine.core import Engine
from fairlane.engine.startup.pooling import build_pooling
from fairlane.engine_api import PoolingRequest
from fairlane.gateway.app import Gateway
from fairlane.gateway.http.listeners import open_listeners
from fairlane.gateway.lifecycle import serve_until_stopped
from fairlane.model_loading import ModelLoader
from fairlane.pooling_config import read_pooling_config
from fairlane.tenancy.store_factory import open_store, prepare_store
from fairlane.tokenize.input_encoder import load_input_encoder
from tests.support import wait_until
from tests.support.live import ADMIN_KEY, Http
from tests.support.tiny_tokenizers import tiny_tokenizer

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
E5 = "intfloat/e5-small-v2"
MS_MARCO = "cross-encoder/ms-marco-MiniLM-L6-v2"

# No size is a multiple of a vector's width, so that every kernel's tail is used.
SHAPE = {
    "hidden_size": 60,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 3,
    "max_position_embeddings": 200,
}
ENCODERS = ("Bert", "Roberta", "XLMRoberta")
_LETTERS = [chr(code) for code in range(33, 127)]


def _tokenizer(family):
    if family == "Bert":
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *_LETTERS, *(f"##{c}" for c in _LETTERS), *WORDS]
        vocab = {piece: index for index, piece in enumerate(dict.fromkeys(pieces))}
        return transformers.BertTokenizer(vocab, do_lower_case=False)
    specials = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    if family == "XLMRoberta":
        pieces = dict.fromkeys(["▁", *_LETTERS, *(f"▁{word}" for word in WORDS)], -5.0)
        return transformers.XLMRobertaTokenizer([*dict.fromkeys(specials, 0.0).items(), *pieces.items()])
    trained = tiny_tokenizer("split-regex" if family.startswith("Qwen") else "byte-level")
    if family == "Roberta":
        model = json.loads(trained.to_str())["model"]
        vocab = {piece: index for index, piece in enumerate(dict.fromkeys([*specials, *model["vocab"]]))}
        return transformers.RobertaTokenizer(vocab, list(map(tuple, model["merges"])))
    trained.post_processor = processors.TemplateProcessing("$A </s>", special_tokens=[("</s>", 2)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=trained, eos_token="</s>", pad_token="</s>")


def save_checkpoint(folder, family, head="Model", **config):
    """As transformers saves it, with none of sentence-transformers' files."""
    torch.manual_seed(0)
    tokenizer = _tokenizer(family)
    model_class = getattr(transformers, family + head)
    own = {"pad_token_id": tokenizer.pad_token_id}
    own |= {} if family in ENCODERS else {"num_key_value_heads": 1, "head_dim": 20, "bos_token_id": None}
    model = model_class(model_class.config_class(vocab_size=len(tokenizer) + 2, **SHAPE | own | config))
    with torch.no_grad():
        for name, tensor in model.named_parameters():
            tensor.normal_(float(name.lower().endswith("norm.weight")), 0.15)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, family="Bert", mode="mean", later=(), *, include_prompt=True, config=None, **options):
    transformer = Transformer(str(save_checkpoint(folder / "base", family, **config or {})), max_seq_length=190)
    pooling = Pooling(transformer.get_embedding_dimension(), mode, include_prompt=include_prompt)
    SentenceTransformer(modules=[transformer, pooling, *later], **options).save(str(folder), create_model_card=False)
    return folder


def save_reranker(folder, family="Bert", **options):
    base = save_checkpoint(folder / "base", family, "ForSequenceClassification", num_labels=1)
    CrossEncoder(str(base), **options).save(str(folder), create_model_card=False)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def build(folder, **settings):
    return build_pooling(Settings(**{"device": "cpu", "threads": 2} | settings), folder, read_pooling_config(folder))


def encode(folder, texts, query=None, limit=512):
    """The inputs that the gateway would submit, with the model's default prompt."""
    config = read_pooling_config(folder)
    prompt = config.prompts.get(config.default_prompt_name, "")
    with closing(load_input_encoder(folder, 1, is_for_pairs=bool(query), lowercases=config.lowercases)) as encoder:
        if query:
            return [encoder.pair(encoder.encode(prompt + query, limit), text, limit) for text in texts]
        first_pooled = 0 if config.includes_prompt else encoder.prompt_tokens(prompt)
        return [encoder.single(prompt + text, limit, first_pooled) for text in texts]


def results(loop, inputs, dimensions=None):
    """[input, number]"""
    assert not loop.add(PoolingRequest("id", "tenant", inputs, dimensions))
    deltas = []
    while loop.has_work:
        deltas += loop.step()
        loop.audit()
    assert deltas[-1].finish.reason == "stop"
    assert deltas[-1].finish.usage.prompt_tokens == sum(len(each.tokens) for each in inputs)
    return np.frombuffer(b"".join(delta.pooled for delta in deltas), "<f4").reshape(len(inputs), -1)


def run(folder, texts, query=None, **settings):
    with closing(build(folder, **settings)) as parts:
        return results(parts.loop, encode(folder, texts, query))


@contextmanager
def serving(data, **given):
    """The real server with real models, on a thread. Yields a client that also has `gateway`."""
    settings = Settings(
        **{"data_dir": str(data), "port": 0, "request_log": False, "device": "cpu", "threads": 2} | given
    )
    engine = Engine()
    with ExitStack() as resources:
        loader = resources.enter_context(closing(ModelLoader(settings, engine)))
        first = loader.load_first()
        store = open_store(settings)
        models = [first.model, *map(loader.load, settings.extra_models)]
        gateway = Gateway(first.settings, models, engine, store, admin_key=ADMIN_KEY, loader=loader)
        listeners = open_listeners(settings, resources)
        server = gateway.http_server(listeners)
        keys = []

        async def serve():
            try:
                keys.extend(await prepare_store(store, settings, has_admin_key=True))
                await serve_until_stopped(gateway, server)
            finally:
                await store.aclose()

        thread = threading.Thread(target=lambda: uvloop.run(serve()))
        thread.start()
        try:
            wait_until(lambda: server.started)
            client = Http(listeners.main.getsockname()[1], keys[1], first.model.name)
            client.gateway = gateway
            yield client
        finally:
            gateway.state.stopping = True
            thread.join()
