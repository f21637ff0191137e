"""`serve`, `plan` and `doctor` size and refuse alike, in made-up containers."""

import json

import pytest
import torch
from click.testing import CliRunner

from fairlane.cli import doctor_checks, main
from fairlane.config import Settings
from fairlane.engine import machine
from fairlane.engine.backends.cpu import instructions, processor
from fairlane.engine.machine import host_memory
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup import auto_settings, memory_plan
from fairlane.engine.startup.build import build_engine
from fairlane.errors import StartupError
from tests.support import heads
from tests.support.machine import MIB, pretend_container, pretend_machine
from tests.support.tiny_tokenizers import tiny_tokenizer


@pytest.fixture
def model(tmp_path, monkeypatch):
    """With 256 MiB of weights, if it had any, on a processor that does not compress them."""
    monkeypatch.setattr(instructions, "choose_activations", lambda settings: torch.float32)
    shape = {"hidden_size": 1024, "intermediate_size": 1024, "num_hidden_layers": 16, "vocab_size": 16384}
    shape |= {"num_attention_heads": 16, "num_key_value_heads": 16, "max_position_embeddings": 2048}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", "tie_word_embeddings": True, **shape}))
    tiny_tokenizer("byte-level").save(str(tmp_path / "tokenizer.json"))
    return tmp_path


def served_pool_bytes(model, **given):
    settings, config = auto_settings.select_device(Settings(device="cpu", **given)), read_config(model)
    return memory_plan.resolve_settings(settings, config, torch.bfloat16).kv_cache_memory


def plan(model, *flags):
    arguments = ["plan", str(model), "--device", "cpu", "--json", *flags]
    return CliRunner().invoke(main, arguments, catch_exceptions=False).output


def doctor(model, **given):
    findings = doctor_checks.examine(Settings(model=str(model), device="cpu", load_format="dummy", **given))
    return next(finding for finding in findings if finding.subject == "model")


@pytest.mark.parametrize(("limit_mib", "pool_mib"), [(900, 52), (2048, 512), (65536, 4096)])
def test_the_default_pool_leaves_room_for_the_rest(monkeypatch, model, limit_mib, pool_mib):
    pretend_container(monkeypatch, model, limit_mib)
    assert served_pool_bytes(model) == pool_mib * MIB
    assert json.loads(plan(model))["kv_cache_memory"] == pool_mib * MIB
    assert f"KV for {pool_mib * 16:,} tokens" in doctor(model).text


@pytest.mark.parametrize(
    ("limit_mib", "given", "terms"),
    [
        (700, {}, "540 MiB for the process + 256 MiB for weights + 1 MiB for one KV page = 797 MiB"),
        (1024, {"kv_cache_memory": 300 * MIB}, "256 MiB for weights + 300 MiB for --kv-cache-memory = 1.07 GiB"),
        (1024, {"kv_cache_memory": 200 * MIB, "kv_host_memory": 200 * MIB}, "+ 200 MiB for --kv-host-memory +"),
        (1024, {"draft_model": "."}, "+ 256 MiB for --draft-model + 2 MiB for one KV page = 1.03 GiB"),
        (1024, {"kv_disk_space": 1 << 40}, "+ 512 MiB for the write buffer of --kv-disk-space +"),
        (1024, {"dtype": "float32"}, "+ 512 MiB for weights +"),
        (
            1600,
            {"kv_cache_memory": 200 * MIB, "tensor_parallel_size": 2},
            "1.05 GiB for 2 ranks' processes + 256 MiB for weights + 400 MiB for --kv-cache-memory = 1.70 GiB",
        ),
    ],
)
def test_serve_plan_and_doctor_refuse_with_the_same_sum(monkeypatch, model, limit_mib, given, terms):
    pretend_container(monkeypatch, model, limit_mib)
    monkeypatch.chdir(model)
    with pytest.raises(StartupError) as refusal:
        build_engine(Settings(device="cpu", load_format="dummy", **given), model, read_config(model))
    assert terms in str(refusal.value)
    limit = {700: "700 MiB", 1024: "1.00 GiB", 1600: "1.56 GiB"}[limit_mib]
    assert f"but only {limit} is free of the {limit} limit" in str(refusal.value)
    assert str(refusal.value) in plan(model, *(f"--{name.replace('_', '-')}={value}" for name, value in given.items()))
    assert doctor(model, **given) == ("FAIL", "model", str(refusal.value))


@pytest.mark.skipif(not processor.HAS_INT16_PAIRS, reason="needs AVX2")
@pytest.mark.parametrize(
    ("flags", "mib"),
    [([], 192), (["--dtype=float16"], 256), (["--kv-cache-dtype=float32"], 256), (["--quantization=int8"], 128)],
)
def test_bfloat16_weights_count_for_12_bits_where_they_are_multiplied_as_integers(monkeypatch, model, flags, mib):
    monkeypatch.undo()
    assert json.loads(plan(model, "--memory=2GiB", *flags))["weight_bytes"] == mib * MIB


def test_torchs_cuda_build_takes_more_even_on_a_cpu(monkeypatch, model):
    pretend_container(monkeypatch, model, 900)
    monkeypatch.setattr(machine, "requires", lambda package: ['nvidia-nccl-cu13==2.29.7; platform_system == "Linux"'])
    with pytest.raises(StartupError, match="needs 680 MiB for the process"):
        served_pool_bytes(model)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("generation_config.json", '{"top_h": 0.4}', "top_h"),
        ("chat_template.jinja", "{% if %}", "chat template"),
        ("tokenizer.json", "{", "tokenizer.json"),
        ("model.safetensors", "version https://git-lfs.github.com/spec/v1", "LFS"),
    ],
)
def test_the_doctor_fails_a_folder_that_a_start_would_refuse(model, name, text, cause):
    (model / name).write_text(text)
    _, finding, *_ = doctor_checks.examine(Settings(model=str(model), device="cpu", data_dir=str(model)))
    assert finding.verdict == "FAIL"
    assert cause in finding.text


def test_others_in_the_group_count_but_the_doctor_only_warns_as_one_may_be_the_server(monkeypatch, model):
    pretend_container(monkeypatch, model, 1500, others_mib=800)
    with pytest.raises(StartupError, match=r"but only 700 MiB is free of the 1\.46 GiB limit") as refusal:
        served_pool_bytes(model)
    assert doctor(model).verdict == "warn"
    assert str(refusal.value) in doctor(model).text


def test_the_pool_planned_for_a_container_is_accepted_in_it(monkeypatch, model):
    pretend_machine(monkeypatch)
    planned = json.loads(plan(model, "--memory", "2GiB", "--kv-host-memory", "100MiB"))["kv_cache_memory"]
    pretend_container(monkeypatch, model, 2048, others_mib=10)
    assert served_pool_bytes(model, kv_cache_memory=planned, kv_host_memory=100 * MIB) == planned > 1024 * MIB


def test_the_pool_leaves_room_for_further_models(monkeypatch, model):
    pretend_machine(monkeypatch)
    alone, together = (
        json.loads(plan(model, "--memory", "2GiB", *flags)) for flags in ([], ["--extra-models", f"{model}/."])
    )
    assert together["other_models_bytes"] > alone["weight_bytes"]
    assert together["kv_cache_memory"] == alone["kv_cache_memory"] - together["other_models_bytes"]


def test_on_a_gpu_only_the_process_and_kv_offload_take_host_memory(monkeypatch, model):
    pretend_container(monkeypatch, model, 700)
    on_gpu = {"device": "cuda", "kv_cache_memory": 1 << 36}
    assert memory_plan.fit_host_memory(Settings(**on_gpu), read_config(model), (), host_memory()) == 1 << 36
    with pytest.raises(StartupError, match="200 MiB for --kv-host-memory = 740 MiB"):
        memory_plan.fit_host_memory(Settings(**on_gpu, kv_host_memory=200 * MIB), read_config(model), (), host_memory())


def test_under_torchrun_a_machine_counts_only_its_own_ranks(monkeypatch, model):
    pretend_container(monkeypatch, model, 600)
    for name, value in {"TORCHELASTIC_RUN_ID": "a", "WORLD_SIZE": "2", "RANK": "1", "LOCAL_WORLD_SIZE": "1"}.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(StartupError, match=r"540 MiB for the process \+ 126 MiB for weights"):  # 18 of 30 layers
        served_pool_bytes(model, pipeline_parallel_size=2)


def test_plan_counts_an_mtp_layer_that_is_not_downloaded_if_it_is_asked_for(tmp_path):
    heads.save_with_mtp(tmp_path, "glm4_moe")
    (tmp_path / "model.safetensors").unlink()
    without = json.loads(plan(tmp_path, "--memory", "4GiB"))
    with_layer = json.loads(plan(tmp_path, "--memory", "4GiB", "--speculative", "mtp"))
    assert with_layer["weight_bytes"] > without["weight_bytes"]
