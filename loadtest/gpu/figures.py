"""Attention and the whole engine, each against a limit that is measured on the same device."""

import json
import random
import statistics
import tempfile
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn import functional

from fairlane.config import Settings
from fairlane.engine.backends import fp8
from fairlane.engine.backends.base import GroupedProjection
from fairlane.engine.backends.batch_layout import MAX_PREFIX_GROUP, MIN_PREFIX_GROUP, PREFIX_UNIT_TOKENS
from fairlane.engine.backends.kv_layout import KvLayout
from fairlane.engine.backends.triton.backend import TritonBackend
from fairlane.engine.backends.triton.kernels.attention import Chunks, attend
from fairlane.engine.backends.triton.kernels.pages import Pages
from fairlane.engine.backends.triton.kernels.shared_prefix import Prefixes
from fairlane.engine.models.checkpoint import DummyCheckpoint
from fairlane.engine.models.config import ModelConfig
from fairlane.engine.models.loader import read_config
from fairlane.engine.models.quantized.awq import Awq
from fairlane.engine.runner.device import CudaDevice, Device, Work
from fairlane.engine.startup.build import EngineParts, build_engine
from fairlane.engine_api import EngineRequest, SamplingParams
from loadtest.gpu.model import LLAMA_8B

_PAGE_TOKENS = 16


@dataclass(frozen=True)
class Scale:
    config: dict[str, Any] = field(default_factory=LLAMA_8B.copy)
    dtype: str = "bfloat16"
    copy_bytes: int = 1 << 30
    matrix_side: int = 8192
    decode_rows: int = 32  # so that their keys and values are far larger than any cache
    context_tokens: int = 8192
    prefill_tokens: int = 4096
    batches: tuple[int, ...] = (1, 32, 256)
    prompt_tokens: int = 128
    timed_steps: int = 100
    repeats: int = 20


class Bench:
    def __init__(self, device: Device, scale: Scale, config: ModelConfig) -> None:
        self._device, self._scale, self._config = device, scale, config
        self._shape = config.layers[0].attention
        self._dtype = getattr(torch, scale.dtype)
        source = self._random(scale.copy_bytes // self._dtype.itemsize)
        target, square = torch.empty_like(source), self._random(scale.matrix_side, scale.matrix_side)
        self.bytes_per_s = 2 * source.nbytes / self._time(lambda: target.copy_(source))  # read and written
        self.flops = 2 * scale.matrix_side**3 / self._time(lambda: square @ square)

    def decode_attention(self, kv_dtype: torch.dtype) -> tuple[float, int]:
        """Seconds, and the bytes that it must read."""
        queries, pages, chunks = self._attention_inputs(
            kv_dtype, self._scale.decode_rows, self._scale.context_tokens, 1
        )
        return self._attention_s(queries, pages, chunks), pages.pool.nbytes

    def shared_prefix_s(self, *, grouped: bool) -> float:
        """Decodes whose contexts are one prefix and a page each."""
        rows, tokens = max(self._scale.decode_rows, MIN_PREFIX_GROUP), self._scale.context_tokens
        queries, pages, chunks = self._attention_inputs(self._dtype, rows, tokens, 1)
        pages.tables[:, :-1] = pages.tables[0, :-1].clone()
        if grouped:
            members = torch.arange(rows + -rows % MAX_PREFIX_GROUP).int().view(-1, MAX_PREFIX_GROUP).to(queries.device)
            lens = torch.full_like(
                chunks.token_rows, (tokens - _PAGE_TOKENS) // PREFIX_UNIT_TOKENS * PREFIX_UNIT_TOKENS
            )
            chunks = chunks._replace(prefixes=Prefixes(members.where(members < rows, -1), lens))
        return self._attention_s(queries, pages, chunks)

    def prefill_attention_s(self) -> float:
        tokens = self._scale.prefill_tokens
        return self._attention_s(*self._attention_inputs(self._dtype, 1, tokens, tokens))

    def sdpa_s(self) -> float:
        shape, tokens = self._shape, self._scale.prefill_tokens
        q, k, v = (self._random(1, n, tokens, shape.head_dim) for n in (shape.heads, shape.kv_heads, shape.kv_heads))
        return self._time(lambda: functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))

    def int4_speedups(self, row_counts: Iterable[int]) -> Iterator[float]:
        """Of the gate and up projections, over the same in 16 bits."""
        backend, mlp = TritonBackend(self._dtype, self._device.where, self._device.chip), self._config.layers[0].mlp
        shape = 2 * mlp.intermediate_size, mlp.hidden_size
        weight = DummyCheckpoint(self._config.hf, Awq("awq")).quantized("model.layers.0", *shape)
        assert weight
        packed, wide = backend.pack_grouped([GroupedProjection(weight)]), self._random(*shape)
        for rows in row_counts:
            x = self._random(rows, mlp.hidden_size)
            yield self._time(partial(functional.linear, x, wide)) / self._time(partial(backend.linear, x, packed))

    def roofline_step_s(self, rows: int) -> float:
        """Reading the weights or multiplying by them, whichever is slower, and then reading the contexts."""
        config, itemsize = self._config, self._dtype.itemsize
        weights = config.layer_parameters + config.vocab_size * config.hidden_size  # with the LM head
        token_bytes: int = len(config.layers) * 2 * self._shape.kv_heads * self._shape.head_dim * itemsize
        context_bytes = rows * (self._scale.prompt_tokens + self._scale.timed_steps / 2) * token_bytes
        gemm_s = max(weights * itemsize / self.bytes_per_s, 2 * weights * rows / self.flops)
        return gemm_s + context_bytes / self.bytes_per_s

    def _attention_s(self, queries: torch.Tensor, pages: Pages, chunks: Chunks) -> float:
        return self._time(lambda: attend(queries, pages, chunks, pages.head_dim**-0.5, None, self._device.chip))

    def _attention_inputs(
        self, kv_dtype: torch.dtype, rows: int, context_tokens: int, new_tokens: int
    ) -> tuple[torch.Tensor, Pages, Chunks]:
        shape, each = self._shape, -(-context_tokens // _PAGE_TOKENS)
        layout = KvLayout(_PAGE_TOKENS, shape.kv_heads, shape.head_dim, kv_dtype)
        with self._device.where:
            pool, at = torch.empty(layout.shape(rows * each), dtype=kv_dtype), torch.arange(rows * each * _PAGE_TOKENS)
            for part in torch.split(at, 1 << 14):
                layout.write(
                    pool,
                    part // _PAGE_TOKENS,
                    part % _PAGE_TOKENS,
                    *torch.randn(2, len(part), shape.kv_heads, shape.head_dim),
                )
            pages = Pages(pool, torch.randperm(rows * each).int().view(rows, each), _PAGE_TOKENS, shape.head_dim)
            token = torch.arange(rows * new_tokens).int()
            starts, context_lens = (
                torch.arange(rows + 1).int() * new_tokens,
                token % new_tokens + context_tokens - new_tokens + 1,
            )
        chunks = Chunks(starts, token // new_tokens, context_lens, new_tokens)
        return self._random(len(token), shape.heads * shape.head_dim).to(pages.dtype), pages, chunks

    def _random(self, *shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=self._dtype, device=self._device.where)

    def _time(self, work: Work) -> float:
        """The median of three rounds of replays."""
        self._device.run(work)
        replay, rounds_s = self._device.capture(work), []
        for _ in range(3):
            self._device.record_event()()
            began_s = time.perf_counter()
            for _ in range(self._scale.repeats):
                replay()
            self._device.record_event()()
            rounds_s.append((time.perf_counter() - began_s) / self._scale.repeats)
        return statistics.median(rounds_s)


def _decoded_tokens_per_s(parts: EngineParts, rows: int, scale: Scale, vocab_size: int) -> float:
    """Through the scheduler and the sampler, once every row is decoding."""
    step_loop, rng = parts.step_loop, random.Random(rows)
    max_tokens, names = parts.context_tokens - scale.prompt_tokens, [f"{rows}/{row}" for row in range(rows)]
    for seed, name in enumerate(names):
        sampling = SamplingParams(max_tokens, temperature=0.8, top_k=40, top_p=0.95, seed=seed)
        parts.scheduler.add(
            EngineRequest(name, "", rng.choices(range(vocab_size), k=scale.prompt_tokens), sampling, (), max_tokens)
        )
    while len(step_loop.step()) < rows:
        if parts.scheduler.stats().preemptions or not step_loop.has_work:
            raise RuntimeError(f"{rows} rows cannot all decode: the KV pool is too small, or a step failed")
    began_s = time.perf_counter()
    tokens = sum(len(delta.tokens) for _ in range(scale.timed_steps) for delta in step_loop.step())
    elapsed_s = time.perf_counter() - began_s
    for name in names:
        parts.scheduler.abort(name)
    while step_loop.has_work:
        step_loop.step()
    return tokens / elapsed_s


def figures(device: Device, scale: Scale) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        (Path(name) / "config.json").write_text(json.dumps(scale.config))
        bench = Bench(device, scale, config := read_config(Path(name)))
        yield f"copy bandwidth {bench.bytes_per_s / 1e9:.0f} GB/s; GEMM {bench.flops / 1e12:.0f} TFLOP/s"
        (wide_s, wide_bytes), (fp8_s, _) = map(bench.decode_attention, (getattr(torch, scale.dtype), fp8.CODES))
        yield (
            f"decode attention, {scale.decode_rows} rows of {scale.context_tokens} tokens: {1e6 * wide_s:.0f} us, "
            f"{wide_bytes / wide_s / bench.bytes_per_s:.0%} of the bandwidth (aim 80%)"
        )
        yield f"the same in FP8: {1e6 * fp8_s:.0f} us, {wide_s / fp8_s:.2f}x as fast (aim 1.6x)"
        apart_s, grouped_s = (bench.shared_prefix_s(grouped=grouped) for grouped in (False, True))
        yield f"decodes that share their context: {1e6 * grouped_s:.0f} us, {apart_s / grouped_s:.2f}x as fast as apart"
        prefill_s = bench.prefill_attention_s()
        yield (
            f"prefill attention, {scale.prefill_tokens} tokens: {1e6 * prefill_s:.0f} us, "
            f"{bench.sdpa_s() / prefill_s:.2f}x as fast as torch's SDPA"
        )
        row_counts = (*scale.batches, scale.prefill_tokens)
        speedups = (
            f"{each:.2f}x at {rows}" for rows, each in zip(row_counts, bench.int4_speedups(row_counts), strict=True)
        )
        yield f"quantized GEMM, 4 bits against 16, by rows: {', '.join(speedups)}"
        chosen: dict[str, Any] = {"device": device.where.type, "dtype": scale.dtype, "max_num_seqs": max(scale.batches)}
        parts = build_engine(Settings(backend="triton", load_format="dummy", **chosen), Path(name), config)
    for rows in scale.batches:
        speed = _decoded_tokens_per_s(parts, rows, scale, config.vocab_size)
        share = speed * bench.roofline_step_s(rows) / rows
        yield f"batch {rows}: {speed:.0f} tokens/s, {share:.0%} of the roofline (aim 75%)"


if __name__ == "__main__":
    for line in figures(CudaDevice(), Scale()):
        print(line, flush=True)
