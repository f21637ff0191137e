"""Pages that one real engine exports give another the very reply that it would have computed."""

from concurrent.futures import Future
from contextlib import closing
from dataclasses import replace

import pytest

from fairlane.engine.kv_cache.page_table import PageTable
from fairlane.engine.startup.peers import share_pages
from fairlane.engine_api import PageRun
from fairlane.errors import StartupError
from tests.support.fake_runner import make_request
from tests.support.families import FAMILY_CASES
from tests.support.tiny_models import build, random_tokens, save_tiny

PAGE_BYTES = 2 * 2 * 2 * 10 * 4 * 16  # layers, keys and values, heads, head_dim, bytes, tokens
PROMPT = random_tokens(100, 1)
HASHES = PageTable(None, ("a", ""), PROMPT, 16).block_hashes(0, 6)


@pytest.fixture
def folder(tmp_path):
    save_tiny(tmp_path, "Llama")
    return tmp_path


class Arrived:
    """A source, and its stream, that has all its pages."""

    def __init__(self, pages):
        self.runs = [PageRun(pages, was_cached=False)]

    def open(self, tokens, block_hashes):
        assert block_hashes == HASHES
        return self

    def take(self):
        return self.runs.pop()

    @property
    def has_ended(self):
        return not self.runs

    def close(self):
        pass


def ask(parts, prompt=PROMPT, source=None):
    deltas = parts.scheduler.add(replace(make_request("r", prompt, top_logprobs=2), kv_source=source))
    while parts.step_loop.has_work:
        deltas += parts.step_loop.step()
    return [token for delta in deltas for token in delta.tokens], deltas[-1].finish.usage


def export(exporter, hashes=HASHES, producer="", open_requests=()):
    exporter.add(hashes, producer, pages := Future())
    exporter.serve(open_requests)
    return pages


@pytest.mark.parametrize(
    ("case", "settings"),
    [
        (("Llama", {}), {"kv_cache_dtype": "fp8"}),
        (FAMILY_CASES["gemma3"], {}),
        (FAMILY_CASES["gemma4-shared-kv"], {}),
        (FAMILY_CASES["deepseek_v3"], {}),
    ],
    ids=["fp8", "sliding-window", "shared-kv", "latent"],
)
def test_a_prompts_pages_serve_another_engine(tmp_path, case, settings):
    save_tiny(tmp_path, case[0], **case[1])
    with (
        closing(build(tmp_path, role="prefill", **settings)) as prefill,
        closing(build(tmp_path, role="decode", max_num_seqs=3, kv_cache_memory=3 << 20, **settings)) as decode,
    ):
        (kv_format, exporter), (other_format, _) = share_pages(prefill, tmp_path), share_pages(decode, tmp_path)
        assert kv_format == other_format
        expected = ask(prefill)
        assert ask(decode, source=Arrived(export(exporter).result(0).pages)) == expected
        assert decode.scheduler.stats().prefilled_tokens == 4


def test_weights_and_kv_format_are_part_of_the_identity(folder):
    def identity(**settings):
        with closing(build(folder, role="decode", **settings)) as parts:
            return share_pages(parts, folder)[0].identity

    found = [identity(), identity(kv_cache_dtype="float16"), identity(block_size=32)]
    weights = bytearray((folder / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (folder / "model.safetensors").write_bytes(weights)
    assert len({*found, identity()}) == 4


def test_an_export_waits_only_while_its_producer_is_open(folder):
    with closing(build(folder, role="prefill")) as parts:
        exporter = share_pages(parts, folder)[1]
        assert export(exporter).result(0).pages == []
        waiting, cancelled, orphan = (export(exporter, HASHES, name, ["r", "x"]) for name in "rrx")
        assert (waiting.done(), orphan.done()) == (False, False)
        cancelled.cancel()
        exporter.serve(["r"])
        assert (orphan.result(0).pages, waiting.done()) == ([], False)
        ask(parts, PROMPT[:70])
        exporter.serve([])
        assert (len(waiting.result(0).pages), exporter.cached_pages(HASHES)) == (4, 4)
        parts.scheduler.forget("a")
        assert (export(exporter).result(0).pages, exporter.cached_pages(HASHES)) == ([], 0)


def test_a_replica_with_streams_copies_out_one_run_between_two_steps(folder):
    with closing(build(folder, role="decode")) as parts:
        kv_format, exporter = share_pages(parts, folder)
        ask(parts)
        for pages in (exports := [Future() for _ in range(3)]):
            exporter.add(HASHES, "", pages)
        assert exporter.serve([])
        assert sum(len(each.result().pages) for each in exports if each.done()) == kv_format.run_pages
        assert [exporter.serve([]) for _ in range(2)] == [True, False]
        assert [len(each.result(0).pages) for each in exports] == [kv_format.run_pages] * 3


def test_offloaded_pages_are_exported_too(folder):
    with closing(build(folder, role="prefill", kv_cache_memory=8 * PAGE_BYTES, kv_host_memory=1 << 20)) as parts:
        exporter = share_pages(parts, folder)[1]
        ask(parts)
        from_pool = export(exporter).result(0).pages
        ask(parts, random_tokens(120, 2))
        assert HASHES[0] not in parts.scheduler.kv_cache.pool
        assert (export(exporter).result(10).pages, len(from_pool)) == (from_pool, 6)


def test_a_model_with_linear_attention_is_refused_by_name(tmp_path):
    family, config = FAMILY_CASES["qwen3_5"]
    save_tiny(tmp_path, family, **config)
    with pytest.raises(StartupError, match="--role decode does not work with linear attention"):
        build(tmp_path, role="decode")
