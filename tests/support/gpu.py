"""Where the Triton backend's tests run: on the GPU if there is one, and else under the interpreter."""

from copy import copy

import pytest
import torch

from fairlane.config import Settings
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.loader import read_config
from fairlane.engine.runner.device import CudaDevice, InterpretedDevice
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.gpu import load_gpu_runner
from fairlane.engine.startup.memory_plan import resolve_settings
from fairlane.engine.startup.runners import ModelSource
from tests.support.fake_device import FakeDevice

ON_GPU = torch.cuda.is_available()
DEVICE = CudaDevice() if ON_GPU else InterpretedDevice()
DTYPES = [torch.float32, torch.float16, *[torch.bfloat16] * ON_GPU]  # the interpreter gets bfloat16 wrong
TOLERANCES = {torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}

needs_fake_device = pytest.mark.skipif(ON_GPU, reason="looks inside the fake device, which needs the interpreter")


def new_device():
    return CudaDevice() if ON_GPU else FakeDevice()


def assert_close(ours, expected, tolerance):
    """In each row, the largest error over the largest number. NaN never passes."""
    ours, expected = ours.cpu().float(), expected.float()
    assert ours.shape == expected.shape
    errors = (ours - expected).abs().amax(-1) / expected.abs().amax(-1).clamp(min=1e-30)
    assert errors.max() <= tolerance


def batch_on_device(buffers):
    """A copy of a batch or sampling buffers."""
    moved = copy(buffers)
    vars(moved).update({name: t.to(DEVICE.where) for name, t in vars(buffers).items() if isinstance(t, torch.Tensor)})
    return moved


def gpu_settings(folder, **given):
    defaults = {"dtype": "float32", "kv_cache_dtype": "float32", "max_num_batched_tokens": 64, "max_num_seqs": 4}
    return resolve_settings(
        Settings(device="cuda", backend="triton", **defaults | given), read_config(folder), torch.float32
    )


def gpu_runner(folder, device=None, *, pages=16, graphs=False, adapter_slots=0, **settings):
    checkpoint = SafetensorsCheckpoint(folder, read_config(folder).scheme)
    runner = load_gpu_runner(
        gpu_settings(folder, **settings),
        ModelSource(read_config(folder), checkpoint, adapter_slots=adapter_slots),
        device or new_device(),
        CacheSize(pages, 4, 2),
    )
    if graphs:
        runner.warm_up()
        runner.capture()
    return runner
