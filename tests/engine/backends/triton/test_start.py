"""A GPU's start: the pool's size, and the self-check."""

import pytest
import torch

from fairlane.engine.backends.triton import backend
from fairlane.engine.kv_cache.pool import PageOwner, PagePool
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.config import WeightSizes
from fairlane.engine.models.loader import read_config
from fairlane.engine.runner.device import Memory
from fairlane.engine.runner.device_buffers import BatchShape
from fairlane.engine.startup import self_check
from fairlane.engine.startup.gpu import start_on_gpu
from fairlane.engine.startup.memory_plan import GpuMemoryBudget
from fairlane.engine.startup.runners import ModelSource
from fairlane.engine.startup.shared_device import SharedDevice
from fairlane.errors import StartupError
from tests.support.fake_device import FakeDevice
from tests.support.gpu import gpu_settings, needs_fake_device, new_device
from tests.support.tiny_models import EXPERTS, build, save_tiny

GIB = 1 << 30
SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "num_hidden_layers": 1}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", **SMALL)
    return path


@pytest.fixture(autouse=True)
def short_self_check(monkeypatch):
    if not torch.cuda.is_available():
        monkeypatch.setattr(self_check, "LONG_PROMPT_TOKENS", 20)


def start(folder, device, shared=None, **settings):
    limits = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "kv_cache_memory": 1 << 20}
    model = ModelSource(read_config(folder), SafetensorsCheckpoint(folder))
    runner, _, size = start_on_gpu(gpu_settings(folder, **limits | settings), [model], device, shared or SharedDevice())
    return runner, size.pages


@needs_fake_device
@pytest.mark.long
def test_the_pool_is_what_the_profiling_pass_leaves_of_the_allowed_share(folder):
    readings = iter([Memory(4 * GIB, 3 * GIB), Memory(4 * GIB, 2 * GIB)])
    device = FakeDevice(lambda: next(readings), peak_bytes=(GIB - (256 << 20) - 10**6) // 2)
    runner, pages = start(folder, device, kv_cache_memory=None, gpu_memory_utilization=0.5)
    assert pages == len(runner.model.cache.pools[0]) == 10**6 // (2 * 16 * 30 * 4)
    assert device.replays


@pytest.mark.long
def test_the_self_check_passes_with_fp8_and_experts(tmp_path):
    save_tiny(tmp_path, "Mixtral", **SMALL | EXPERTS)
    runner, pages = start(tmp_path, new_device(), dtype="float16", kv_cache_dtype="fp8", quantization="fp8")
    assert pages == (1 << 20) // runner.model.cache.layout.page_bytes


def test_a_kernel_that_is_wrong_is_refused(folder, monkeypatch):
    attend = backend.paged.attend
    monkeypatch.setattr(
        backend.paged, "attend", lambda q, p, c, scale, window, chip, sinks: attend(q, p, c, scale, 2, chip)
    )
    with pytest.raises(StartupError, match="the kernels and the reference differ by"):
        start(folder, new_device())


@pytest.mark.long
def test_a_scoring_kernel_that_is_wrong_is_refused(folder, monkeypatch):
    score = backend.sampler.score
    monkeypatch.setattr(backend.sampler, "score", lambda logits, *buffers: score(logits * 2, *buffers))
    with pytest.raises(StartupError, match="the kernels and the reference differ by"):
        start(folder, new_device())


@pytest.mark.long
def test_a_graph_that_does_not_replay_is_refused(folder):
    device = new_device()
    capture = device.capture
    device.capture = lambda work: capture(work) if work.args[0] != BatchShape(1, 1, 1, 1) else lambda: None
    with pytest.raises(StartupError, match="CUDA graphs and eager launches differ by"):
        start(folder, device)


def test_a_failure_to_compile_suggests_the_cpu(folder, monkeypatch):
    monkeypatch.setattr(backend.norm_activation, "embed", lambda *_: [][0])
    monkeypatch.setattr(self_check.SelfCheck, "check_kernels", lambda *_, **__: None)
    with pytest.raises(StartupError, match=r"could not start: list index.*--device cpu"):
        start(folder, new_device())


def test_a_fault_of_the_device_is_not_blamed_on_the_compiler(folder, monkeypatch):
    def fault(*_):
        raise torch.AcceleratorError("CUDA error: an illegal memory access\nFor debugging, pass some variable")

    monkeypatch.setattr(self_check, "check_kernels", fault)
    with pytest.raises(StartupError, match="could not start: CUDA error: an illegal memory access; `make gpu-check`"):
        start(folder, new_device())


@needs_fake_device
@pytest.mark.long
def test_with_a_gpu_the_engine_is_built_on_it_and_overlaps_steps(folder, monkeypatch):
    monkeypatch.setattr("fairlane.engine.startup.auto_settings.why_no_gpu", lambda: None)
    monkeypatch.setattr("fairlane.engine.runner.device.CudaDevice", FakeDevice)
    parts = build(folder, device="auto", max_num_seqs=2, max_num_batched_tokens=16)
    assert (parts.settings.device, parts.settings.backend, parts.step_loop.overlaps) == ("cuda", "triton", True)


def test_weights_that_cannot_fit_are_refused_before_they_are_read(folder):
    with pytest.raises(StartupError, match=r"does not fit: it needs 1 MiB for weights, but the limit is"):
        start(folder, FakeDevice(lambda: Memory(GIB, 1000)))


@pytest.mark.parametrize(
    ("free", "settings", "message"),
    [
        (
            80,
            {},
            "needs 70.00 GiB for weights and buffers + 4.25 GiB for activations and CUDA graphs "
            "+ 1 MiB for one KV page = 74.25 GiB, "
            "but the limit is 72.00 GiB, --gpu-memory-utilization 0.9 of the GPU's 80.00 GiB",
        ),
        (71, {}, "the limit is 71.00 GiB, what is free of the GPU's 80.00 GiB"),
        (80, {"kv_cache_memory": 8 * GIB}, "+ 8.00 GiB for --kv-cache-memory = 82.25 GiB, but the limit is 80.00 GiB"),
    ],
)
def test_a_model_that_does_not_fit_gets_the_arithmetic(folder, free, settings, message):
    budget = GpuMemoryBudget(Memory(80 * GIB, free * GIB), gpu_settings(folder, **settings))
    with pytest.raises(StartupError) as refusal:
        budget.pool_bytes(Memory(80 * GIB, (free - 70) * GIB), 2 * GIB, 1 << 20)
    assert message in str(refusal.value)


@pytest.mark.parametrize(("family", "config"), [("Llama", {"tie_word_embeddings": True}), ("Mixtral", EXPERTS)])
def test_the_weights_size_is_known_from_the_config(tmp_path, family, config):
    model = save_tiny(tmp_path, family, **config)
    parameters = sum(p.numel() for p in model.parameters() if p.dim() > 1)
    assert read_config(tmp_path).weight_bytes(WeightSizes(2, 2, 2, 2)) == 2 * parameters


@pytest.mark.long
def test_a_second_model_starts_in_the_first_ones_arena_and_leaves_its_pages_alone(folder, tmp_path):
    save_tiny(tmp_path, "Llama", **SMALL | {"num_hidden_layers": 2})
    shared = SharedDevice()
    first, pages = start(folder, new_device(), shared)
    pool = PagePool(pages, 16, pages=())
    share = shared.arena.join(pool, first.model.cache.layout.page_bytes)
    used = pool.allocate(PageOwner(), (), 20)
    first.model.cache.pools[0].fill_(7)
    second, second_pages = start(tmp_path, new_device(), shared)
    assert second_pages == pages // 2
    assert second.model.cache.pools[0].data_ptr() == first.model.cache.pools[0].data_ptr()
    assert (first.model.cache.pools[0][used] == 7).all()
    assert (first.model.cache.pools[0] != 7).any()
    assert shared.arena.shares == [share]
