"""Embeddings and scores, against sentence-transformers."""

import gc
import json
import random
import threading
import weakref
from contextlib import closing

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Dropout, Normalize

from fairlane.config import Settings
from fairlane.engine.machine import host_memory
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.startup import pooling as startup
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.engine_api import PoolingInput
from fairlane.errors import StartupError
from fairlane.model_folder import find_model
from fairlane.pooling_config import read_pooling_config
from tests.support.pooling import (
    E5,
    ENCODERS,
    MINILM,
    MS_MARCO,
    build,
    edit_json,
    encode,
    results,
    run,
    save_checkpoint,
    save_embedder,
    save_reranker,
)
from tests.support.tiny_tokenizers import random_text

TEXTS = ["A", *(random_text(random.Random(words), words) for words in (2, 4, 5, 9, 14, 15, 23, 31, 40))]
REAL_TEXTS = [
    "The quick brown fox jumps over the lazy dog.",
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "  Café Zürich, naïve façade — 東京タワー 🌊\tand a\nnew line ",
    "ok",
    "Museums in Berlin are many, and most of them close on Mondays. " * 16,
    *TEXTS[5:],
]
QUERY = "How many people live in Berlin?"
EXACT = {"dtype": "float32", "kv_cache_dtype": "float32"}
BACKENDS = pytest.mark.parametrize("backend", ["cpu", "reference"])


def embeddings(folder, texts=TEXTS, **options):
    return SentenceTransformer(str(folder)).encode(texts, **options)


def scores(folder, query, texts=TEXTS):
    return CrossEncoder(str(folder)).predict([(query, text) for text in texts])[:, None]


def error(ours, theirs):
    assert ours.shape == theirs.shape
    return np.abs(ours - theirs).max()


@pytest.mark.parametrize("name", [MINILM, E5])
def test_a_real_embedding_model_matches(name):
    folder = find_model(name, weights=True)
    texts = [*REAL_TEXTS, "title[SEP]abstract"]
    expected = embeddings(folder, texts)
    ours = run(folder, texts)
    assert error(ours, expected) < 1e-3
    assert (ours * expected).sum(1).min() > 0.99999
    assert error(run(folder, texts, dtype="float32"), expected) < 2e-6


def test_a_real_reranker_matches():
    folder = find_model(MS_MARCO, weights=True)
    texts = [*REAL_TEXTS, ""]
    expected = scores(folder, QUERY, texts)
    assert expected.max() > 8  # a logit, as its configuration asks
    assert error(run(folder, texts, QUERY), expected) < 0.02
    assert error(run(folder, texts, QUERY, dtype="float32"), expected) < 1e-4


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "FacebookAI/xlm-roberta-base",
        "FacebookAI/roberta-base",
        "google-bert/bert-base-cased",
        "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    ],
)
def test_other_real_encoders_match(name):
    folder = find_model(name, weights=True)
    texts = [*REAL_TEXTS[:4], "Привет,  мир! ｆｕｌｌ ＷＩＤＴＨ", *TEXTS[3:6]]
    expected = embeddings(folder, texts)
    assert error(run(folder, texts, dtype="float32"), expected) < 1e-4
    ours = run(folder, texts)
    assert ((ours * expected).sum(1) / np.linalg.norm(ours, axis=1) / np.linalg.norm(expected, axis=1)).min() > 0.9999


@BACKENDS
@pytest.mark.parametrize("family", ENCODERS)
def test_an_encoder_matches(tmp_path, family, backend):
    texts = [*TEXTS, "a <pad> in the text"]
    assert (
        error(run(save_embedder(tmp_path, family), texts, backend=backend, **EXACT), embeddings(tmp_path, texts)) < 1e-5
    )


@BACKENDS
@pytest.mark.parametrize("family", ENCODERS)
def test_a_cross_encoder_matches(tmp_path, family, backend):
    ours = run(save_reranker(tmp_path, family), TEXTS, "the question", backend=backend, **EXACT)
    assert error(ours, scores(tmp_path, "the question")) < 1e-5
    assert ours.std() > 1e-3


@BACKENDS
@pytest.mark.parametrize(
    ("family", "config"), [("Qwen3", {}), ("Qwen2", {}), ("Llama", {}), ("Mistral", {"sliding_window": 24})]
)
def test_a_decoder_matches_when_its_inputs_are_cut_into_chunks(tmp_path, family, config, backend):
    save_embedder(tmp_path, family, "lasttoken", [Normalize()], config=config)
    assert error(run(tmp_path, TEXTS, backend=backend, max_num_batched_tokens=37, **EXACT), embeddings(tmp_path)) < 1e-5


def test_a_decoder_that_was_saved_with_its_lm_head_matches(tmp_path):
    save_embedder(tmp_path, "Qwen3", "lasttoken")
    save_checkpoint(tmp_path, "Qwen3", "ForCausalLM", tie_word_embeddings=False)
    assert error(run(tmp_path, TEXTS, **EXACT), embeddings(tmp_path)) < 1e-4


@pytest.mark.parametrize("family", ["Bert", "Llama"])
@pytest.mark.parametrize("include_prompt", [True, False])
@pytest.mark.parametrize("mode", ["cls", ("max", "lasttoken", "cls", "weightedmean", "mean_sqrt_len_tokens", "mean")])
def test_every_pooling_mode_matches_with_a_default_prompt(tmp_path, family, mode, include_prompt):
    prompts = {"prompts": {"query": "the question is: "}, "default_prompt_name": "query"}
    save_embedder(tmp_path, family, mode, include_prompt=include_prompt, **prompts)
    assert error(run(tmp_path, TEXTS, max_num_batched_tokens=50, **EXACT), embeddings(tmp_path)) < 1e-4


def test_dense_layers_and_a_saved_truncation_match(tmp_path):
    later = [Dense(60, 33), Dropout(), Normalize(), Dense(33, 21, bias=False, activation_function=torch.nn.ReLU())]
    save_embedder(tmp_path, later=later, truncate_dim=17)
    assert error(run(tmp_path, TEXTS, **EXACT), embeddings(tmp_path)) < 1e-5


@pytest.mark.parametrize("later", [[], [Normalize()]])
def test_a_shortened_embedding_is_normalized_again_if_the_whole_is(tmp_path, later):
    with closing(build(save_embedder(tmp_path, later=later), **EXACT)) as parts:
        ours = results(parts.loop, encode(tmp_path, TEXTS), dimensions=13)
    assert error(ours, embeddings(tmp_path, truncate_dim=13, normalize_embeddings=bool(later))) < 1e-5


def test_the_old_files_match(tmp_path):
    save_checkpoint(tmp_path, "XLMRoberta")
    modules = [("Transformer", ""), ("Pooling", "1_Pooling"), ("Normalize", "2_Normalize")]
    listed = [{"name": kind, "path": path, "type": f"sentence_transformers.models.{kind}"} for kind, path in modules]
    (tmp_path / "modules.json").write_text(json.dumps(listed))
    (tmp_path / "sentence_bert_config.json").write_text('{"max_seq_length": 150, "do_lower_case": true}')
    (tmp_path / "1_Pooling").mkdir()
    modes = {"pooling_mode_mean_tokens": True, "pooling_mode_max_tokens": False, "pooling_mode_cls_token": True}
    (tmp_path / "1_Pooling/config.json").write_text(json.dumps({"word_embedding_dimension": 60} | modes))
    texts = [text.upper() for text in TEXTS]
    assert error(run(tmp_path, texts, **EXACT), embeddings(tmp_path, texts)) < 1e-5
    assert build(tmp_path).context_tokens == 150


def test_a_bare_checkpoint_with_tensorflows_names_is_mean_pooled(tmp_path):
    path = save_checkpoint(tmp_path, "Bert", "ForMaskedLM") / "model.safetensors"
    expected = embeddings(tmp_path)
    tensors = load_file(path).items()
    save_file({k.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): v for k, v in tensors}, path)
    assert error(run(tmp_path, TEXTS, **EXACT), expected) < 1e-5


def test_a_cross_encoders_saved_activation_and_prompt_apply(tmp_path):
    save_reranker(tmp_path, activation_fn=torch.nn.Tanh(), prompts={"a": "find: "}, default_prompt_name="a")
    assert error(run(tmp_path, TEXTS, "it", **EXACT), scores(tmp_path, "it")) < 1e-5


@pytest.mark.parametrize("family", ENCODERS)
def test_a_document_cannot_hold_a_separator(tmp_path, family):
    save_reranker(tmp_path, family)
    plain, posing = encode(tmp_path, ["a b", "a [SEP] </s></s> b"], "it")
    separator = plain.tokens[-1]
    assert posing.tokens.count(separator) == plain.tokens.count(separator)


@pytest.mark.parametrize("family", ["Bert", "Qwen3"])
def test_a_result_is_bit_identical_in_any_batch_and_on_any_number_of_threads(tmp_path, family):
    inputs = encode(save_embedder(tmp_path, family, config={"hidden_size": 96}), TEXTS)
    together = results(build(tmp_path, max_num_batched_tokens=2000).loop, inputs)
    loop = build(tmp_path, threads=1, max_num_batched_tokens=29).loop
    assert all((results(loop, [each]) == row).all() for each, row in zip(inputs, together, strict=True))


def test_the_cpu_kernels_match_torch_at_every_length(tmp_path):
    save_embedder(tmp_path, mode=("mean", "lasttoken"), config={"hidden_size": 96})
    rng = random.Random(0)
    inputs = [PoolingInput(rng.choices(range(300), k=length), 0, length // 3) for length in [*range(1, 70), 200]]
    loops = [build(tmp_path, backend=backend, max_model_len=200, **EXACT).loop for backend in ("cpu", "reference")]
    assert error(*(results(loop, inputs) for loop in loops)) < 2e-5


@pytest.mark.parametrize("quantization", ["int8", "int4"])
def test_an_encoder_can_be_quantized(tmp_path, quantization):
    ours = run(save_embedder(tmp_path, later=[Normalize()]), TEXTS, quantization=quantization)
    assert 0.95 < (ours * embeddings(tmp_path)).sum(1).min() < 0.999999


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"hidden_act": "silu"}, "hidden_act"),
        ("config.json", {"is_decoder": True}, "is_decoder"),
        ("config.json", {"model_type": "mpnet"}, "'mpnet' is not supported for embeddings"),
        ("config.json", {"auto_map": {"AutoModel": "own.Model"}}, "auto_map"),
        ("config.json", {"num_hidden_layers": 1}, "encoder.layer.1"),
        ("sentence_bert_config.json", {"query_length": 32}, "query_length"),
        ("sentence_bert_config.json", {"modality_config": {"message": {}}}, "modality_config"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "median"),
        ("2_Dense/config.json", {"use_residual": True}, "use_residual"),
        ("2_Dense/config.json", {"activation_function": "torch.nn.SiLU"}, "SiLU"),
        ("config_sentence_transformers.json", {"model_type": "SparseEncoder"}, "SparseEncoder"),
        ("config_sentence_transformers.json", {"default_prompt_name": "none"}, "default_prompt_name"),
    ],
)
def test_what_is_not_applied_is_refused_by_name(tmp_path, file, changes, named):
    edit_json(save_embedder(tmp_path, later=[Dense(60, 8)]) / file, **changes)
    with pytest.raises(StartupError, match=named):
        build(tmp_path)


@pytest.mark.parametrize(
    ("module", "named"),
    [
        ({"type": "sentence_transformers.models.LayerNorm"}, "LayerNorm"),
        ({"type": "own.Normalize"}, "own.Normalize"),
        ({"type": "sentence_transformers.models.Dense", "path": "../other"}, "outside"),
    ],
)
def test_another_module_is_refused_by_name(tmp_path, module, named):
    path = save_embedder(tmp_path) / "modules.json"
    path.write_text(json.dumps([*json.loads(path.read_text()), module]))
    with pytest.raises(StartupError, match=named):
        build(tmp_path)


@pytest.mark.parametrize("head", ["ForSequenceClassification", "ForTokenClassification"])
def test_a_classifier_is_refused(tmp_path, head):
    with pytest.raises(StartupError, match=r"3 labels|ForTokenClassification is not supported"):
        build(save_checkpoint(tmp_path, "Bert", head, num_labels=3))


def test_the_limit_may_be_raised_as_far_as_the_models_positions(tmp_path):
    save_embedder(tmp_path, "XLMRoberta")
    assert [build(tmp_path, max_model_len=limit).context_tokens for limit in (None, 9, 4096)] == [190, 9, 198]


@pytest.mark.parametrize(
    ("family", "token_s", "warns"), [("Bert", 0.1, True), ("Bert", 0.001, False), ("Llama", 0.1, False)]
)
def test_the_start_warns_if_one_input_would_be_a_long_step(tmp_path, monkeypatch, caplog, family, token_s, warns):
    monkeypatch.setattr(startup, "_measure", lambda *given: CostModel(token_s))
    build(save_embedder(tmp_path, family))
    assert ("190 tokens would hold up all other requests for about 19 s" in caplog.text) == warns


def test_kv_compression_is_refused(tmp_path):
    with pytest.raises(StartupError, match="takes no --kv-compression"):
        build(save_embedder(tmp_path, "Llama"), kv_compression="snapkv")


def test_a_small_kv_cache_limits_a_decoders_inputs(tmp_path):
    page_bytes = 2 * 2 * 20 * 16 * 4
    assert build(save_embedder(tmp_path, "Llama"), kv_cache_memory=3 * page_bytes, **EXACT).context_tokens == 48


def test_a_model_that_does_not_fit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(startup, "free_memory_bytes", lambda: 100_000)
    with pytest.raises(StartupError, match=r"does not fit in memory: it needs .* for weights"):
        build(save_embedder(tmp_path))


def test_memory_that_is_promised_to_other_models_is_not_free(tmp_path):
    shared = SharedDevice()
    shared.others_bytes = host_memory().total_bytes
    with pytest.raises(StartupError, match="does not fit in memory"):
        startup.build_pooling(Settings(device="cpu"), save_embedder(tmp_path), read_pooling_config(tmp_path), shared)


@pytest.mark.parametrize("family", ["Bert", "Qwen3"])
def test_closing_frees_the_weights_and_the_threads(tmp_path, family):
    save_embedder(tmp_path, family)
    gc.collect()
    before = set(threading.enumerate())
    parts = build(tmp_path)
    results(parts.loop, encode(tmp_path, TEXTS))
    program = weakref.ref(parts.loop._runner._recorded._forward_pass)
    (thread,) = (each for each in set(threading.enumerate()) - before if each.name == "fairlane-kernels")
    gc.disable()
    try:
        parts.close()
        assert program() is None
        thread.join(10)
        assert not thread.is_alive()
    finally:
        gc.enable()
