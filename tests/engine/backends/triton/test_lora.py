"""LoRA adapters in the Triton backend, against the reference."""

import random
import time
from collections import defaultdict
from dataclasses import replace

import pytest
import torch
from msgspec import structs

from fairlane.engine.backends.batch_layout import BatchLayout
from fairlane.engine.backends.lora import Factors, Part, Site
from fairlane.engine.backends.reference_lora import ReferenceSlots
from fairlane.engine.backends.triton.lora_slots import TritonSlots
from fairlane.engine.lora import store
from fairlane.engine.runner.adapter_rows import AdapterRows
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.startup import adapter_slots, auto_settings
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import Chunk
from tests.support.fake_runner import fake_kv_cache, make_request
from tests.support.gpu import (
    DEVICE,
    DTYPES,
    TOLERANCES,
    assert_close,
    gpu_runner,
    gpu_settings,
    needs_fake_device,
    new_device,
)
from tests.support.lora import install, mixed_logits, random_tensors, save_adapter
from tests.support.tiny_models import build, random_tokens, save_tiny

SMALL = {"num_attention_heads": 2, "num_key_value_heads": 1, "hidden_size": 32, "intermediate_size": 24}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama", **SMALL)
    return path


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("inputs", "sizes"), [(70, [150, 9, 30]), (1100, [32])])
def test_segments_of_several_ranks_give_the_references_deltas(dtype, inputs, sizes):
    torch.manual_seed(0)
    sites = [
        Site(5, [Part(0, 7)], 0, False),
        Site(inputs, [Part(sum(sizes[:n]), s) for n, s in enumerate(sizes)], 1, False),
    ]
    ours, reference = TritonSlots(sites, 3, 40, dtype, DEVICE.where), ReferenceSlots()
    ours._adapters.numbers.fill_(torch.nan)
    shapes = [(site.inputs, part.outputs) for site in sites for part in site.parts]
    for slot, ranks in enumerate([[3, 40, 0, 17], [0, 1, 16, 5], [2, 0, 0, 0]]):
        ranks = ranks[: len(shapes)]
        used = [(rank, *shape) for rank, shape in zip(ranks, shapes, strict=True) if rank]
        factors = [
            Factors(torch.rand(r, i) - 0.5, torch.rand(o, r) - 0.5, random.Random(r).random()) for r, i, o in used
        ]
        reference.assign(slot, reference.pack(ranks, factors))
        for target, source in ours.assign(slot, ours.pack(ranks, factors)):
            target.view(-1)[: source.numel()] = source.view(-1)
    batch = BatchLayout(max_tokens=40, max_rows=6, max_pages=1)
    rows = AdapterRows(batch.token_segments, batch.output_segments)
    rows.slots = {0: 1, 2: 0, 3: 2, 4: 1}
    rows.fill([Chunk(row, 0, [0] * length, (), True) for row, length in enumerate([1, 2, 19, 1, 3])])
    batch.chunk_count = 5
    x, y = torch.randn(28, inputs).to(dtype), torch.randn(28, sum(sizes)).to(dtype)
    expected = y + reference.deltas(x.float(), sites[1], batch.token_segments)
    vars(batch.token_segments).update({name: t.to(DEVICE.where) for name, t in vars(batch.token_segments).items()})
    ours.add_deltas(batch, result := y.to(DEVICE.where, copy=True), x.to(DEVICE.where), sites[1])
    assert_close(result, expected, TOLERANCES[dtype])
    assert torch.equal(result.cpu()[[1, 2, 22, 26, 27]], y[[1, 2, 22, 26, 27]])


@pytest.mark.parametrize(
    ("quantization", "tolerance"), [("int4", 1e-4), pytest.param("fp8", 0.1, marks=pytest.mark.long)]
)
def test_on_quantized_weights_a_mixed_batch_gives_the_references_logits(
    folder, tmp_path, monkeypatch, quantization, tolerance
):
    formats = auto_settings.weight_formats  # or with int4 the reference alone would have an int8 embedding
    monkeypatch.setattr(auto_settings, "weight_formats", lambda own: formats(structs.replace(own, backend="triton")))
    settings = {"quantization": quantization, "max_lora_rank": 8, "dtype": "float32"}
    runners = gpu_runner(folder, adapter_slots=2, **settings), build(folder, backend="reference", **settings).runner
    adapters = [save_adapter(tmp_path, random_tensors(runners[0].adapter_store.targets, n, n)) for n in (3, 8)]
    for runner in runners:
        for slot, adapter in enumerate(adapters):
            install(runner, slot, adapter)
    prompts = [random_tokens(length) for length in (4, 3, 2)]
    assert_close(*(mixed_logits(runner, prompts, [1, None, 0]) for runner in runners), tolerance)


@needs_fake_device
def test_a_step_with_no_adapter_launches_nothing_for_them(folder, tmp_path):
    launches = []
    for slots, own in ((0, None), (1, None), (1, 0)):
        runner = gpu_runner(folder, device := new_device(), adapter_slots=slots)
        if slots:
            install(runner, 0, save_adapter(tmp_path, random_tensors(runner.adapter_store.targets, 4)))
        mixed_logits(runner, [[1, 2]], [own])
        launches.append([name for run in device.eager_runs for name, *_ in run.launches])
    assert launches[0] == launches[1]
    assert launches[2].count("_lora_expand") == 2 * 2 * 4


def serve(runner, adapters):
    scheduler = Scheduler(
        fake_kv_cache(16, 16), rows=3, budget_tokens=16, context_tokens=64, adapter_store=runner.adapter_store
    )
    for number, adapter in enumerate(adapters):
        request = make_request(str(number), random_tokens(3 + number), max_tokens=3, temperature=0, top_logprobs=0)
        scheduler.add(replace(request, adapter=adapter))
    step_loop, logprobs = StepLoop(scheduler, runner), defaultdict(list)
    while step_loop.has_work:
        for delta in step_loop.step():
            logprobs[delta.request_id] += [token.logprob for token in delta.tokens]
        time.sleep(0.002 if step_loop.is_blocked else 0)
    scheduler.adapter_pager.close()
    return torch.tensor([logprobs[name] for name in sorted(logprobs)])


@pytest.mark.long
def test_graphs_and_overlap_give_the_references_logprobs_while_slots_are_refilled(folder, tmp_path, monkeypatch):
    monkeypatch.setattr(store, "UPLOAD_BYTES", 20_000)  # so that an upload takes several steps
    limits = {"max_num_seqs": 3, "max_num_batched_tokens": 16, "max_lora_rank": 20}
    runner = gpu_runner(folder, device := new_device(), graphs=True, adapter_slots=2, **limits)
    eager_runs = len(getattr(device, "eager_runs", ()))
    adapters = [save_adapter(tmp_path, random_tensors(runner.adapter_store.targets, n, n)) for n in (20, 2, 7, 16)]
    adapters = [*adapters, None, adapters[0]]
    expected = serve(build(folder, backend="reference", **limits).runner, adapters)
    torch.testing.assert_close(serve(runner, adapters), expected, atol=1e-4, rtol=0)
    assert len(getattr(device, "eager_runs", ())) == eager_runs


def test_by_default_slots_take_a_small_share_of_the_gpu_and_their_size_is_known_from_the_config(folder):
    runner, settings = gpu_runner(folder, adapter_slots=1), gpu_settings(folder)
    config, slot_bytes = runner.model.config, runner.model.adapters.slots._adapters.numbers.nbytes
    assert adapter_slots.slot_bytes(settings, config) == slot_bytes
    assert [adapter_slots.on_gpu(settings, config, n * slot_bytes) for n in (5, 250, 5000)] == [1, 7, 32]
