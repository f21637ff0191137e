"""A token's position, KV slot and context are separate inputs, and each changes only what it should."""

import pytest
import torch

from fairlane.engine.runner.input_batch import InputBatch
from fairlane.engine.step_plan import Chunk, StepPlan
from tests.support.tiny_models import build, logits_at, random_tokens, save_tiny

TOKENS = random_tokens(20)


def test_a_plan_is_laid_out_with_a_position_a_slot_and_a_context_for_each_token():
    batch = InputBatch(max_tokens=6, max_rows=3, max_pages=2, page_tokens=4, max_drafts=1)
    chunks = [
        Chunk(2, 5, [9], [7, 3], True),
        Chunk(0, 3, [1, 2], [5, 1], False),
        Chunk(1, 0, [4, 5, 6], [2], True, drafts=1),
    ]
    batch.fill(StepPlan(chunks))
    assert batch.positions.tolist() == [5, 3, 4, 0, 1, 2]
    assert batch.slots.tolist() == [[13, 23, 4, 8, 9, 10]]
    assert batch.context_lens.tolist() == [6, 4, 5, 1, 2, 3]
    assert batch.output_indices[: batch.output_count].tolist() == [0, 4, 5]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    save_tiny(path := tmp_path_factory.mktemp("model"), "Llama")
    return path


def logits_after(change, folder, backend, monkeypatch):
    """The last token's logits, when `change` edits the batch after it is filled."""
    runner, fill = build(folder, backend=backend).runner, InputBatch.fill
    with monkeypatch.context() as patch:
        patch.setattr(InputBatch, "fill", lambda batch, plan: (fill(batch, plan), change(batch)))
        return logits_at(runner, TOKENS, [len(TOKENS)])


def unchanged(batch):
    pass


def shift_positions(batch):
    batch.positions += 100


def spread_positions(batch):
    batch.positions *= 3


def see_everything(batch):
    batch.context_lens[:] = len(TOKENS)


def see_everything_in_reversed_slots(batch):
    see_everything(batch)
    batch.slots[0, : len(TOKENS)] = batch.slots[0, : len(TOKENS)].flip(0)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
@pytest.mark.parametrize(
    ("change", "same_as"), [(shift_positions, unchanged), (see_everything_in_reversed_slots, see_everything)]
)
def test_only_relative_positions_and_the_set_of_visible_keys_matter(folder, monkeypatch, backend, change, same_as):
    ours, expected = (logits_after(each, folder, backend, monkeypatch) for each in (change, same_as))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("change", [spread_positions, see_everything])
def test_the_cpu_backend_follows_other_positions_and_contexts_as_the_reference_does(folder, monkeypatch, change):
    ours, expected = (logits_after(change, folder, backend, monkeypatch) for backend in ("cpu", "reference"))
    torch.testing.assert_close(ours, expected, atol=5e-5, rtol=0)
    assert (ours - logits_after(unchanged, folder, "cpu", monkeypatch)).abs().max() > 0.01
