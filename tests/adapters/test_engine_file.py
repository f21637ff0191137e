"""From the files that the real peft saves to the engine's."""

import dataclasses
import hashlib
import io
import json
import random
import tracemalloc
from copy import deepcopy

import peft
import pytest
import safetensors.torch
import torch

from fairlane.adapters import peft_config
from fairlane.adapters.engine_file import convert, fits
from fairlane.adapters.errors import BadAdapter, UnsupportedAdapter
from fairlane.batches.steps import finish
from tests.support.peft_files import save_adapter, targets_of
from tests.support.tiny_models import random_tokens, save_tiny

QUERY = "model.layers.1.self_attn.q_proj"
LORA_A = f"base_model.model.{QUERY}.lora_A.weight"
LORA_B = f"base_model.model.{QUERY}.lora_B.weight"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny(tmp_path_factory.mktemp("model"), "Llama", num_hidden_layers=3)


@pytest.fixture(scope="module")
def plain(model, tmp_path_factory):
    return save_adapter(model, tmp_path_factory.mktemp("plain"))[0]


@pytest.fixture
def converted(model, tmp_path):
    def run(files, max_rank=16):
        (tmp_path / "upload").write_bytes(files.weights)
        output = io.BytesIO()
        result = finish(convert(files.config, tmp_path / "upload", output.write, targets_of(model), max_rank))
        return result, output.getvalue()

    return run


def merged(model, data):
    tensors = safetensors.torch.load(data)
    copy = deepcopy(model)
    for module in {name.rpartition(".")[0] for name in tensors}:
        lora_a, lora_b, scale = (tensors[f"{module}.{name}"].float() for name in ("lora_A", "lora_B", "scale"))
        copy.get_submodule(module).weight.data += scale * lora_b @ lora_a
    return copy


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"lora_alpha": 13, "use_rslora": True, "lora_dropout": 0.3, "dtype": torch.bfloat16},
        {"lora_alpha": 2.5, "target_modules": None, "task_type": None, "dtype": torch.float16},
        {"rank_pattern": {"q_proj": 7, r"^model.layers.1\..*": 2, "proj": 9}, "alpha_pattern": {"[uv]p?_proj": 30}},
        {"alpha_pattern": {"v_proj": 1, "1.self_attn.v_proj": 40, "0.mlp.up_proj|k_proj": 0}, "use_rslora": True},
        {"target_modules": r"^(?!.*mlp).*\.[02]\..*_proj", "exclude_modules": ".*0.*o_proj"},
        {"target_modules": ["q_proj", "mlp.up_proj"], "layers_to_transform": [0, 2], "layers_pattern": "layers"},
        {"target_modules": ["v_proj", QUERY], "layers_to_transform": 0},
        {"exclude_modules": ["down_proj"], "fan_in_fan_out": True, "ensure_weight_tying": True},
        *({"init_lora_weights": init} for init in (False, "gaussian", "eva", "orthogonal", "mica", "nora")),
        {"velora_config": {"num_groups": 2}},
        {"monteclora_config": {"num_samples": 2}},
    ],
    ids=str,
)
def test_the_converted_file_gives_pefts_logits(model, converted, tmp_path, options):
    files, oracle = save_adapter(model, tmp_path, **options)
    result, data = converted(files)
    tokens = torch.tensor([random_tokens(12)])
    with torch.no_grad():
        expected = oracle(tokens).logits
        assert (merged(model, data)(tokens).logits - expected).abs().max() < 1e-4
        assert (model(tokens).logits - expected).abs().max() > 1e-2
    assert result.content_hash == hashlib.sha256(data).hexdigest()
    assert result.size_bytes == len(data)
    assert result.rank == max(len(each) for name, each in files.tensors().items() if "lora_A" in name)


def test_every_option_of_the_installed_peft_has_been_considered():
    known = {*peft_config._EXPECTED, *peft_config._WITHOUT_EFFECT, *peft_config._NOT_APPLIED}
    options = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert options - known == {"peft_type", "task_type", "bias", "init_lora_weights"}


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"use_dora": True}, "use_dora"),
        ({"bias": "all"}, "bias 'all'"),
        ({"lora_bias": True}, "lora_bias"),
        ({"modules_to_save": ["norm"]}, "modules_to_save"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"alora_invocation_tokens": [0]}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 2], [1, 3]]}, "layer_replication"),
        ({"target_modules": ["q_proj", "lm_head"]}, "lm_head"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "embed_tokens"),
        ({"init_lora_weights": "pissa_niter_2"}, "path_initial_model_for_weight_conversion"),
        ({"init_lora_weights": "olora"}, "init_lora_weights 'olora'"),
        ({"r": 17}, "rank 17, and the highest allowed is 16"),
        ({"rank_pattern": {QUERY: 17}}, f"{QUERY} has rank 17"),
    ],
    ids=str,
)
def test_what_peft_would_apply_and_we_do_not_is_refused_by_name(model, converted, tmp_path, options, named):
    with pytest.raises(UnsupportedAdapter, match=named):
        converted(save_adapter(model, tmp_path, **options)[0])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"peft_type": "IA3"}, "peft_type 'IA3'"),
        ({"peft_type": None}, "no peft_type"),
        ({"task_type": "SEQ_CLS"}, "task_type 'SEQ_CLS'"),
        ({"init_lora_weights": "loftq"}, "init_lora_weights 'loftq'"),
        ({"use_next_years_trick": True}, "'use_next_years_trick' is unknown"),
        ({"r": 8}, r"has the shape \[4, \d+\], and this model needs \[8, \d+\]"),
        ({"r": 0}, "r in config must be a positive integer"),
        ({"r": True}, "r in config must be"),
        ({"lora_alpha": "16"}, "lora_alpha in config must be a finite number"),
        ({"lora_alpha": float("nan")}, "lora_alpha in config must be a finite number"),
        ({"lora_alpha": 10**400}, "lora_alpha in config must be a finite number"),
        ({"lora_alpha": 1e9}, "the scale 2.5e"),
        ({"use_rslora": "false"}, "use_rslora in config must be true or false"),
        ({"target_modules": ["q_proj"]}, "which config does not target"),
        ({"target_modules": ["\ud800"]}, "which config does not target"),
        ({"layers_to_transform": [0], "target_modules": ["q_proj"]}, "which config does not target"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_a_bad_config_is_refused_with_its_cause(converted, plain, options, message):
    with pytest.raises(BadAdapter, match=message):
        converted(plain.with_options(**options))


def test_an_unknown_option_that_is_off_is_accepted(converted, plain):
    assert converted(plain.with_options(a=None, b=False, c=[], d={}, r=4.0))[0].rank == 4


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_config_that_windows_saved_is_read(converted, plain, encoding):
    config = plain.config.decode().replace("\n", "\r\n").encode(encoding)
    assert converted(plain._replace(config=config))[0].rank == 4


@pytest.mark.parametrize("config", [b"", b"[]", b"{", b"\xff\xfe\xfd", b"[" * 100_000, b'{"r": 4, "r": 8}'], ids=len)
def test_a_config_that_is_no_json_object_is_refused(converted, plain, config):
    with pytest.raises(BadAdapter, match=r"JSON|twice"):
        converted(plain._replace(config=config))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({LORA_B: None}, f"no lora_B for {QUERY}"),
        ({LORA_A: None, LORA_B: None}, f"config targets {QUERY}, and weights has no tensors"),
        ({LORA_A: torch.zeros(4, 61)}, r"\[4, 61\], and this model needs \[4, 60\]"),
        ({LORA_B: torch.zeros(240)}, r"has the shape \[240\]"),
        ({LORA_A: torch.zeros(4, 60, dtype=torch.int8)}, "has the type 'I8'"),
        ({LORA_A.replace(".1.", ".3."): torch.zeros(4, 60)}, r"layers\.3.*no such module"),
        ({LORA_A.replace("lora_A.weight", "lora_magnitude_vector"): torch.ones(60)}, "DoRA"),
        ({LORA_B.replace("weight", "bias"): torch.ones(60)}, "biases"),
        ({"base_model.model.model.norm.weight": torch.ones(60)}, "model.norm.weight"),
    ],
)
def test_tensors_that_do_not_fit_are_refused_by_name(converted, plain, changes, message):
    with pytest.raises(BadAdapter, match=message):
        converted(plain.with_tensors(changes))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    ("value", "message"),
    [(float("nan"), "not finite"), (-float("inf"), "not finite"), (-40_000, "after scaling"), (30_000, None)],
)
def test_values_must_be_finite_and_fit_float16_after_scaling(converted, plain, dtype, value, message):
    matrix = torch.zeros(60, 4, dtype=dtype)
    matrix[-1, -1] = value
    files = plain.with_tensors({LORA_B: matrix})
    if message:
        with pytest.raises(BadAdapter, match=f"{QUERY}.lora_B .*{message}"):
            converted(files)
    else:
        assert torch.equal(safetensors.torch.load(converted(files)[1])[f"{QUERY}.lora_B"], matrix)


def test_other_kinds_of_file_are_refused_with_the_remedy(converted, plain):
    for is_zip in (True, False):
        torch.save(plain.tensors(), pickled := io.BytesIO(), _use_new_zipfile_serialization=is_zip)
        with pytest.raises(BadAdapter, match=r"pickle.*safe_serialization=True"):
            converted(plain._replace(weights=pickled.getvalue()))
    for weights, message in [
        (b"", "empty"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (plain.config, "not a safetensors file"),
        (plain.weights[:-1], "not a whole safetensors file"),
        (plain.weights + b"\0", "not a whole safetensors file"),
        (safetensors.torch.save({}), "no LoRA tensors"),
    ]:
        with pytest.raises(BadAdapter, match=message):
            converted(plain._replace(weights=weights))


def test_a_damaged_header_is_refused_or_read_as_safetensors_reads_it(converted, plain):
    rng = random.Random(0)
    header_end = 8 + int.from_bytes(plain.weights[:8], "little")
    refused = 0
    for _ in range(400):
        weights = bytearray(plain.weights)
        weights[rng.randrange(header_end)] = rng.choice(b'0123456789"[]{},-e\0\xff')
        try:
            tensors = safetensors.torch.load(converted(plain._replace(weights=bytes(weights)))[1])
        except BadAdapter:
            refused += 1
        else:
            assert torch.equal(tensors[f"{QUERY}.lora_A"], plain.tensors()[LORA_A])
    assert refused > 350


def test_a_large_adapter_is_converted_in_little_memory(tmp_path):
    tensors = {
        f"base_model.model.wide.lora_{name}.weight": torch.ones(shape)
        for name, shape in (("A", (8, 1 << 20)), ("B", (2, 8)))
    }
    safetensors.torch.save_file(tensors, tmp_path / "upload")
    config = json.dumps({"peft_type": "LORA"}).encode()
    tracemalloc.start()
    try:
        result = finish(convert(config, tmp_path / "upload", len, {"wide": (2, 1 << 20)}, 8))
        assert tracemalloc.get_traced_memory()[1] < 4 << 20
    finally:
        tracemalloc.stop()
    assert result.size_bytes > 32 << 20


def test_a_converted_file_fits_only_a_model_with_its_modules(model, converted, plain, tmp_path):
    targets = targets_of(model)
    path = tmp_path / "converted"

    def fits_model(changed):
        with open(path, "rb") as file:
            return fits(file, changed)

    path.write_bytes(converted(plain)[1])
    assert fits_model(targets | {"another": (1, 1)})
    assert not fits_model(targets | {QUERY: (60, 61)})
    assert not fits_model(targets | {QUERY: (61, 60)})
    assert not fits_model({name: shape for name, shape in targets.items() if name != QUERY})
