"""Compiles what real runners launch, for a GPU that is not here: `python -m tests.support.ahead_of_time 90`.

Runners are built on torch's meta device and warmed up as at a real start. Triton's own binder turns each launch into a
signature; only the driver is a stand-in. It prints a line of JSON for each variant.
"""

import json
import re
import subprocess
import sys
import tempfile
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget

from fairlane.config import Settings
from fairlane.engine.backends.triton.kernels.chip import Chip
from fairlane.engine.models.checkpoint import DummyCheckpoint
from fairlane.engine.models.heads.eagle import read_eagle
from fairlane.engine.runner.device import InterpretedDevice
from fairlane.engine.spec_decode.device_head_plan import DeviceHeadChunk
from fairlane.engine.spec_decode.head_plan import HeadChunk
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.drafts import tapped
from fairlane.engine.startup.gpu import load_gpu_runner, load_gpu_runners
from fairlane.engine.startup.runners import ModelSource
from fairlane.engine.step_plan import Chunk, NewRequestData, Scoring, StepPlan
from fairlane.engine_api import SamplingParams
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
    real_configs,
)

KV_DTYPES = ("bfloat16", "float16", "float32", "fp8")
# (shape, dtype, KV dtype, quantization, block size): each head size with each KV format, each GEMM in each dtype,
# and each way in which a page can lie in a tile.
RUNNERS = [
    *(
        (config, "bfloat16", kv_dtype, None, 16)
        for config in (LLAMA_8B, HEADS_OF_96, GRANITE)
        for kv_dtype in KV_DTYPES
    ),
    *((config, "bfloat16", "fp8", "fp8", 16) for config in (HEADS_OF_96, QWEN3_30B)),
    *((GRANITE, dtype, kv_dtype, None, 16) for dtype in ("float16", "float32") for kv_dtype in KV_DTYPES),
    *((GRANITE, dtype, "fp8", "fp8", 16) for dtype in ("float16", "float32")),
    *((GRANITE, "bfloat16", kv_dtype, None, size) for kv_dtype in ("bfloat16", "fp8") for size in (5, 128)),
    *(
        (config, "bfloat16", kv_dtype, None, 16)
        for config in (GEMMA4_26B, GPT_OSS_20B, DEEPSEEK_V3, QWEN3_5_27B)
        for kv_dtype in ("bfloat16", "fp8")
    ),
]
# Each kind of code, with and without zeros, act-order and input scales. A dict is a quantization_config.
RUNNERS += [
    (LLAMA_8B, "float16", "float16", {"quant_method": "awq"}, 16),
    (GRANITE, "bfloat16", "bfloat16", "int4", 16),
    (GRANITE, "float16", "float16", {"quant_method": "gptq", "bits": 8, "group_size": 32, "desc_act": True}, 16),
    (GPT_OSS_20B | {"num_local_experts": 4}, "bfloat16", "bfloat16", {"quant_method": "mxfp4"}, 16),
    (GRANITE, "bfloat16", "bfloat16", {"quant_method": "fp8", "weight_block_size": [128, 128]}, 16),
]
REAL_RUNNERS = [
    (json.loads(path.read_text()) | {"quantization_config": None}, "bfloat16", "bfloat16", None, 16)
    for path in real_configs()
]


class Driver:
    def __init__(self, capability):
        self.get_current_target = lambda: GPUTarget("cuda", capability, 32)
        self.get_current_device = lambda: 0
        self.get_current_stream = lambda device: 0


class MetaDevice(InterpretedDevice):
    where = torch.device("meta")

    def __init__(self, capability):
        self.chip = Chip(capability, 132)

    def copy(self, target, source):
        pass


class MetaCheckpoint(DummyCheckpoint):
    """Only quantized weights are real."""

    def tensor(self, name, *shape):
        if name == "d2t":
            return torch.zeros(shape)
        return torch.ones(1) if name.endswith("layer_scalar") else torch.empty(shape, device="meta")


@contextmanager
def recording_variants():
    """Yields the compiled kernels that were launched, by hash."""
    variants, run = {}, triton.JITFunction.run

    def compile_only(kernel, *arguments, warmup, **options):
        compiled = run(kernel, *arguments, warmup=True, **options)
        variants[compiled.hash] = compiled

    triton.JITFunction.run = compile_only
    yield variants
    triton.JITFunction.run = run


def launch_steps(runner):
    new_request = NewRequestData(SamplingParams(max_tokens=1), [0], ())
    pages = range(61 * len(runner.model.config.cache_groups))
    for lengths in ([1], [1] * 17, [1] * 256, [4, 1], [40], [600, 1], [1100], [1793, *[1] * 255]):
        runner.forward(
            plan := StepPlan([Chunk(r, 0, [0] * n, pages, True, new_request) for r, n in enumerate(lengths)])
        )
        runner.sample(plan, {})
    for rows in (8, 17, 256):
        runner.forward(StepPlan([Chunk(row, 300, [0], pages, True, new_request) for row in range(rows)]))
    for lengths in ([1], [1] * 17, [40, 3], [1100, 1]):
        setups = [replace(new_request, adapter_slot=row % 3) for row in range(len(lengths))]
        runner.forward(StepPlan([Chunk(r, 0, [0] * n, pages, True, setups[r]) for r, n in enumerate(lengths)]))
    for nodes, prompt_tokens in ((2, 1), (16, 1), (5, 1100)) if runner.takes_trees else ():
        tree = Chunk(0, 9, [0] * (1 + nodes), pages, True, new_request, nodes, parents=[-1] * nodes)
        runner.forward(StepPlan([tree, Chunk(1, 0, [0] * prompt_tokens, pages, True, new_request)]))
    for length in (1, 3, 40, 300, 2047):
        chunk = Chunk(0, 0, [0] * length, pages, False, new_request, scoring=Scoring(0, [0] * length, 1))
        runner.forward(plan := StepPlan([chunk]))
        runner.sample(plan, {})


def head_variants(capability):
    """Of an 8B Llama with an EAGLE-3 head: the head's own, and the sampler's with draft tokens."""
    dtypes = {"dtype": "bfloat16", "kv_cache_dtype": "bfloat16"}
    settings = Settings(backend="triton", max_num_seqs=256, max_model_len=8192, **dtypes)
    config = config_of(LLAMA_8B)
    head = read_eagle(LLAMA_8B | {"num_hidden_layers": 1, "draft_vocab_size": 32000}, config)
    sources = [ModelSource(each, MetaCheckpoint(each.hf)) for each in (tapped(config, head.reads), head)]
    models = [(settings, source) for source in sources]
    runner, head_runner = load_gpu_runners(models, MetaDevice(capability), CacheSize(1, 1), [None, None])
    with recording_variants() as warmed:
        runner.warm_up()
        head_runner.warm_up()
    with recording_variants() as served:
        for lengths in ([1], [1] * 17, [5] * 3, [5] * 128, [600, 5], [1100], [1793, *[1] * 255]):
            chunks = [Chunk(row, 0, [0] * count, range(120), True) for row, count in enumerate(lengths)]
            head_runner.launch([DeviceHeadChunk(HeadChunk(chunk, chunk.tokens)) for chunk in chunks], 0)
    assert served
    assert served.keys() <= warmed.keys(), "the head's warm-up misses a variant"
    return warmed


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(compiled.asm["cubin"])
        tool = triton.knobs.nvidia.cuobjdump.path
        usage = subprocess.run([tool, "--dump-resource-usage", file.name], capture_output=True, text=True, check=True)
    names, ptx = compiled.src.fn.arg_names, compiled.asm["ptx"]
    return {
        "name": compiled.name,
        "types": {name: kind for name, kind in compiled.src.signature.items() if kind.startswith("*")},
        "constants": {names[path[0]]: value for path, value in compiled.src.constants.items()},
        "shared_bytes": compiled.metadata.shared,
        "registers": int(re.search(r"REG:(\d+)", usage.stdout)[1]),
        "spilled_bytes": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage.stdout))),
        "tensor_cores": bool(re.search(r"mma\.sync|wgmma\.mma_async|tcgen05\.mma", ptx)),
        "native_fp8": bool(re.search("e4m3|f8f6f4", ptx)),
    }


def main(capability):
    triton.runtime.driver.set_active(Driver(capability))
    everything = head_variants(capability)
    for config, dtype, kv_dtype, quantization, block_size in RUNNERS + (REAL_RUNNERS if capability == 90 else []):
        if isinstance(quantization, dict):
            config, quantization = config | {"quantization_config": quantization}, None
        chosen = {"dtype": dtype, "kv_cache_dtype": kv_dtype, "quantization": quantization, "block_size": block_size}
        settings = Settings(backend="triton", max_num_seqs=256, max_model_len=8192, **chosen)
        config = config_of(config)
        config = replace(config, layers=(*dict.fromkeys(config.layers), config.layers[0]), tied_embeddings=True)
        checkpoint = DummyCheckpoint if quantization == "int4" else MetaCheckpoint
        source = ModelSource(config, checkpoint(config.hf, config.scheme), adapter_slots=3)
        runner = load_gpu_runner(settings, source, MetaDevice(capability), CacheSize(1, 1))
        with recording_variants() as warmed:
            runner.warm_up()
            if runner.takes_trees:
                runner.capture_trees()
        runner.model.cache.allocate(1 << 17, 300)
        with recording_variants() as served:
            launch_steps(runner)
        assert served
        assert served.keys() <= warmed.keys(), f"warm-up misses a variant with {chosen}"
        everything |= warmed
    for compiled in everything.values():
        print(json.dumps(describe(compiled)))


if __name__ == "__main__":
    main(int(sys.argv[1]))
