import pytest
import torch

from fairlane.config import Settings
from fairlane.engine.backends.cpu.processor import HAS_INT16_PAIRS
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.auto_settings import select_device
from fairlane.engine.startup.memory_plan import resolve_settings
from fairlane.errors import StartupError


@pytest.fixture
def machine(monkeypatch, tmp_path, caplog):
    caplog.set_level("WARNING", "fairlane")
    monkeypatch.setattr("fairlane.engine.startup.auto_settings._DEVICES", tmp_path)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)

    def pretend(capability=None, interpreted=False):
        monkeypatch.setenv("TRITON_INTERPRET", str(int(interpreted)))
        monkeypatch.setattr(torch.version, "cuda", "13.0")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda index: capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "T4")

    return pretend


@pytest.fixture
def resolved(smollm_folder):
    return lambda **given: resolve_settings(
        select_device(Settings(**given)), read_config(smollm_folder), torch.bfloat16
    )


CPU_KV = "int16" if HAS_INT16_PAIRS else "float16"


@pytest.mark.parametrize(
    ("gpu", "given", "expected"),
    [
        ({"capability": (9, 0)}, {}, ("cuda", "triton", "bfloat16", "bfloat16", 256)),
        ({"capability": (9, 0)}, {"device": "cpu"}, ("cpu", "cpu", "bfloat16", CPU_KV, 32)),
        ({"capability": (9, 0)}, {"backend": "reference"}, ("cpu", "reference", "bfloat16", "float16", 32)),
        ({"capability": (7, 5)}, {}, ("cpu", "cpu", "bfloat16", CPU_KV, 32)),
        ({}, {}, ("cpu", "cpu", "bfloat16", CPU_KV, 32)),
        ({"interpreted": True}, {"backend": "triton"}, ("cpu", "triton", "float32", "float16", 32)),
    ],
)
def test_auto_follows_the_machine_and_stays_put_once_chosen(machine, resolved, gpu, given, expected):
    machine(**gpu)
    s = resolved(**given)
    assert (s.device, s.backend, s.dtype, s.kv_cache_dtype, s.max_num_seqs) == expected
    assert select_device(s) == s


@pytest.fixture
def old_driver(machine, monkeypatch, tmp_path):
    def init():
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12020)")

    machine()
    (tmp_path / "nvidia3").touch()
    monkeypatch.setattr(torch.cuda, "init", init)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_a_gpu_whose_driver_torch_cannot_use_stops_the_start(old_driver, device):
    with pytest.raises(StartupError, match=r"built for CUDA 13\.0, cannot use this machine's GPU: .* too old"):
        select_device(Settings(device=device))


def test_such_a_machine_serves_on_the_cpu_if_that_is_asked_for(old_driver, monkeypatch):
    assert [select_device(Settings(**given)).device for given in ({"device": "cpu"}, {"backend": "cpu"})] == ["cpu"] * 2
    for hidden in ("", "-1", "NoDevFiles"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", hidden)
        assert select_device(Settings()).device == "cpu"


def test_torchs_cpu_build_on_a_machine_with_a_gpu_is_named(old_driver, monkeypatch, caplog):
    monkeypatch.setattr(torch.version, "cuda", None)
    assert select_device(Settings()).device == "cpu"
    assert caplog.messages == [f"The GPU is not used: torch {torch.__version__} was built without CUDA"]


def test_a_gpu_that_is_too_old_is_named(machine, caplog):
    machine((7, 5))
    select_device(Settings())
    assert caplog.messages == ["The GPU is not used: T4 is sm_75, and the minimum is sm_80"]


@pytest.mark.parametrize(
    ("gpu", "given", "message"),
    [
        ({}, {"device": "cuda"}, "--device cuda cannot be used: torch finds no GPU"),
        ({"capability": (9, 0), "interpreted": True}, {"device": "cuda"}, "TRITON_INTERPRET is set"),
        ({"capability": (9, 0)}, {"device": "cuda", "backend": "cpu"}, "--backend cpu runs only on --device cpu"),
        ({}, {"backend": "triton"}, "set TRITON_INTERPRET=1"),
        ({"interpreted": True}, {"backend": "triton", "dtype": "bfloat16"}, "does not support bfloat16"),
        ({"interpreted": True}, {"backend": "triton", "kv_cache_dtype": "bfloat16"}, "does not support bfloat16"),
        ({}, {"quantization": "fp8"}, "--quantization fp8 needs a GPU"),
    ],
)
def test_what_cannot_run_is_refused_and_never_replaced(machine, resolved, gpu, given, message):
    machine(**gpu)
    with pytest.raises(StartupError, match=message):
        resolved(**given)
