"""Adapters give peft's logits, mixed in one batch with others and with rows that have none."""

from contextlib import closing

import pytest
import torch
import transformers

from fairlane.model_folder import find_model
from tests.support import SMOLLM
from tests.support.families import FAMILY_CASES
from tests.support.lora import expected_logits, install, mixed_logits, random_tensors, save_adapter, with_peft
from tests.support.tiny_models import EXPERTS, build, random_tokens, save_tiny

CASES = {"llama": ("Llama", {"mlp_bias": True}), "qwen2": ("Qwen2", {}), "mixtral": ("Mixtral", EXPERTS)} | FAMILY_CASES
SLOTS = [0, None, 1, 0, 2]
PROMPTS = [random_tokens(length, length) for length in (21, 5, 2, 18, 9)]


def three_adapters(targets, size=1.0):
    some = dict(list(targets.items())[2::3])
    return [
        random_tensors(targets, 18, 0, size=size),
        random_tensors(some, 3, 1, torch.float16, size),
        random_tensors(targets, 64, 2, torch.bfloat16, size),
    ]


def load(parts, folder, adapters):
    for slot, tensors in enumerate(adapters):
        install(parts.runner, slot, save_adapter(folder, tensors))


def oracle(model, adapters):
    models = dict(enumerate(with_peft(model, tensors) for tensors in adapters))
    return expected_logits([models.get(slot, model) for slot in SLOTS], PROMPTS)


def relative_errors(ours, expected):
    """By row."""
    return ((ours - expected).square().mean((0, 2)) / expected.var((0, 2))).sqrt()


@pytest.mark.parametrize("case", CASES)
def test_each_family_gives_pefts_logits(tmp_path, case):
    model = save_tiny(tmp_path, CASES[case][0], **CASES[case][1])
    runners = [build(tmp_path, backend=backend, max_num_seqs=8) for backend in ("reference", "cpu")]
    targets = runners[0].capacity.adapter_targets
    assert targets == {name: tuple(model.get_submodule(name).weight.shape) for name in targets}
    expected = oracle(model, adapters := three_adapters(targets))
    assert (relative_errors(expected_logits([model] * 5, PROMPTS), expected)[[0, 2, 3, 4]] > 0.05).all()
    for parts in runners:
        load(parts, tmp_path, adapters)
        assert relative_errors(mixed_logits(parts.runner, PROMPTS, SLOTS), expected).max() < 1e-4


def test_every_linear_layer_of_a_dense_model_is_a_target_under_its_fused_name(tmp_path):
    model = save_tiny(tmp_path, "Phi3")
    linear = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    assert set(build(tmp_path).capacity.adapter_targets) == linear - {"lm_head"}


@pytest.mark.parametrize("quantization", [None, "int8", "int4"])
def test_on_rounded_weights_the_cpu_gives_the_references_logits(tmp_path, quantization):
    save_tiny(tmp_path, "Llama", dtype=torch.bfloat16)
    logits = []
    for backend in ("cpu", "reference"):
        rounding = {"cpu_activations": "int16"} if backend == "cpu" else {}
        parts = build(tmp_path, backend=backend, dtype="bfloat16", quantization=quantization, **rounding)
        load(parts, tmp_path, three_adapters(parts.capacity.adapter_targets))
        logits.append(mixed_logits(parts.runner, PROMPTS, SLOTS))
    assert relative_errors(*logits).max() < 5e-3


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "float16"}])
def test_on_the_cpu_a_rows_logits_do_not_depend_on_the_batch_or_the_slot(tmp_path, settings):
    save_tiny(tmp_path, "Llama")
    parts = build(tmp_path, **settings)
    before = mixed_logits(parts.runner, PROMPTS, [None] * 5)
    load(parts, tmp_path, 2 * three_adapters(parts.capacity.adapter_targets))
    together = mixed_logits(parts.runner, PROMPTS, SLOTS)
    assert torch.equal(together[:, 1], before[:, 1])
    for row, (prompt, slot) in enumerate(zip(PROMPTS, SLOTS, strict=True)):
        alone = mixed_logits(parts.runner, [prompt], [None if slot is None else slot + 3])
        assert torch.equal(alone[:, 0], together[:, row])
    assert torch.equal(mixed_logits(parts.runner, PROMPTS, [None] * 5), before)


@pytest.mark.parametrize("settings", [{}, {"dtype": "bfloat16", "kv_cache_dtype": "float16"}])
def test_many_rows_of_adapters_with_one_rank_give_what_each_gives_alone(tmp_path, settings):
    save_tiny(tmp_path, "Llama")
    parts = build(tmp_path, **settings)
    load(parts, tmp_path, [random_tensors(parts.capacity.adapter_targets, 8, seed) for seed in range(5)])
    slots = [0, 1, 1, 2, 3, None, 4, 4, 0, 3, 2, 1, 0, 4]
    prompts = [random_tokens(2 + 5 * (row % 6), row) for row in range(len(slots))]  # more than one group of the GEMM's
    together = mixed_logits(parts.runner, prompts, slots)
    for row, (prompt, slot) in enumerate(zip(prompts, slots, strict=True)):
        assert torch.equal(mixed_logits(parts.runner, [prompt], [slot])[:, 0], together[:, row])


def test_factors_beyond_float16s_range_lose_nothing(tmp_path):
    save_tiny(tmp_path, "Llama")
    parts = build(tmp_path, dtype="bfloat16", kv_cache_dtype="float16")
    tensors = random_tensors(parts.capacity.adapter_targets, 8)
    factors = {"lora_A": 2.0**30, "lora_B": 2.0**-40, "scale": 2.0**10}
    load(parts, tmp_path, [tensors, {name: t * factors[name.rpartition(".")[2]] for name, t in tensors.items()}])
    logits = mixed_logits(parts.runner, [PROMPTS[0]] * 2, [0, 1])
    assert torch.equal(logits[:, 0], logits[:, 1])


def test_ranks_of_unlike_sizes_lose_nothing(tmp_path):
    save_tiny(tmp_path, "Llama")
    parts = build(tmp_path, dtype="bfloat16", kv_cache_dtype="float16")
    tensors = random_tensors(parts.capacity.adapter_targets, 8)
    sizes = 2.0 ** torch.arange(-12, 12, 3)
    unlike = {name: t * sizes[: len(t), None] for name, t in tensors.items() if name.endswith("lora_A")}
    unlike |= {name: t / sizes[: t.shape[1]] for name, t in tensors.items() if name.endswith("lora_B")}
    load(parts, tmp_path, [tensors, tensors | unlike])
    logits = mixed_logits(parts.runner, [PROMPTS[0]] * 2, [0, 1])
    assert torch.equal(logits[:, 0], logits[:, 1])


def test_factors_of_equal_numbers_overflow_no_integer_sum(tmp_path):
    save_tiny(tmp_path, "Llama", dtype=torch.bfloat16)
    logits = []
    for backend, rounding in (("cpu", {"cpu_activations": "int16"}), ("reference", {})):
        parts = build(tmp_path, backend=backend, dtype="bfloat16", **rounding)
        tensors = random_tensors(parts.capacity.adapter_targets, 64)
        equal = {name: torch.full_like(t, 1 if name.endswith("scale") else 255 / 8192) for name, t in tensors.items()}
        load(parts, tmp_path, [equal])
        logits.append(mixed_logits(parts.runner, PROMPTS[:2], [0, None]))
    assert relative_errors(*logits).max() < 5e-3


@pytest.mark.long
@pytest.mark.parametrize(("settings", "tolerance"), [({"dtype": "float32"}, 1e-4), ({"kv_cache_dtype": "auto"}, 0.01)])
def test_smollm2_gives_pefts_logits(tmp_path, settings, tolerance):
    folder = find_model(SMOLLM, weights=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    with closing(build(folder, kv_cache_memory=64 << 20, **settings)) as parts:
        load(parts, tmp_path, adapters := three_adapters(parts.capacity.adapter_targets, 0.5))
        expected = oracle(model, adapters)
        assert (relative_errors(expected_logits([model] * 5, PROMPTS), expected)[[0, 2, 3, 4]] > 0.05).all()
        print(errors := relative_errors(mixed_logits(parts.runner, PROMPTS, SLOTS), expected))
        assert errors.max() < tolerance
