"""The start-up self-check passes at real models' sizes, whose tiles the tiny models never reach."""

import pytest
import torch

from fairlane.config import Settings
from fairlane.engine.startup.gpu import check_kernels
from fairlane.engine.startup.memory_plan import resolve_settings
from tests.support.gpu import ON_GPU, new_device
from tests.support.shapes import (
    DEEPSEEK_V3,
    GEMMA4_26B,
    GPT_OSS_20B,
    GRANITE,
    HEADS_OF_96,
    LLAMA_8B,
    QWEN3_5_27B,
    QWEN3_30B,
    config_of,
    shape,
)

pytestmark = pytest.mark.skipif(not ON_GPU, reason="needs a GPU: the interpreter would take hours")

SHAPES = {
    "llama-8b": LLAMA_8B,
    "smollm2-135m": shape("llama", 576, 1536, 9, 3, 64, 49152),
    "qwen2.5-7b": shape("qwen2", 3584, 18944, 28, 4, 128, 152064),
    "qwen3-30b": QWEN3_30B,
    "granite": GRANITE,
    "gemma4-26b": GEMMA4_26B,
    "gpt-oss-20b": GPT_OSS_20B,
    "deepseek-v3": DEEPSEEK_V3,
    "qwen3.5-27b": QWEN3_5_27B,
    "heads-of-96": HEADS_OF_96,
    "heads-of-256-in-a-window": shape("mistral", 1024, 2048, 8, 2, 256, 32000, sliding_window=100),
    "heads-of-32-in-one-group": shape("llama", 1024, 2048, 32, 1, 32, 32000),
}
FORMATS = {"bfloat16": {}, "fp8-kv": {"kv_cache_dtype": "fp8"}, "fp8-weights": {"quantization": "fp8"}}


@pytest.mark.parametrize("formats", FORMATS.values(), ids=FORMATS)
@pytest.mark.parametrize("config", SHAPES.values(), ids=SHAPES)
def test_the_kernels_agree_with_the_reference(config, formats):
    config = config_of(config)
    settings = resolve_settings(Settings(device="cuda", backend="triton", **formats), config, torch.bfloat16)
    check_kernels(settings, config, new_device())  # raises if they do not
