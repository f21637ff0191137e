"""Chooses a drafter, and how many of its tokens a step verifies."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from fairlane.config import Settings
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.runner.head import BaseHeadRunner, CpuHeadRunner
from fairlane.engine.scheduler.cost_model import CostModel
from fairlane.engine.scheduler.scheduler import Scheduler
from fairlane.engine.spec_decode.device_head import DeviceHeadDrafter
from fairlane.engine.spec_decode.device_speculator import DeviceSpeculator
from fairlane.engine.spec_decode.draft_lengths import AdaptiveLengths, DraftLengths, FixedLengths, HeadLengths
from fairlane.engine.spec_decode.draft_model import ModelDrafter
from fairlane.engine.spec_decode.drafter import Drafter
from fairlane.engine.spec_decode.head_and_lookup import HeadAndLookup
from fairlane.engine.spec_decode.head_cache import HeadCache
from fairlane.engine.spec_decode.head_drafter import HeadDrafter
from fairlane.engine.spec_decode.ngram import NgramDrafter
from fairlane.engine.spec_decode.speculator import Speculator
from fairlane.engine.startup import token_budget

if TYPE_CHECKING:
    from fairlane.engine.runner.gpu import GpuRunner
    from fairlane.engine.runner.gpu_head import GpuHeadRunner


def new_drafter(
    settings: Settings,
    runner: "CpuRunner | GpuRunner",
    draft: "CpuRunner | GpuRunner | CpuHeadRunner | GpuHeadRunner | None",
    timings: Sequence[token_budget.Timing],
    context_tokens: int,
    cost_model: CostModel,
) -> Drafter:
    """`timings` has a draft model's."""
    target_groups = len(runner.model.config.cache_groups)
    if draft is None:
        return NgramDrafter()
    if isinstance(draft, BaseHeadRunner):
        cache = HeadCache(settings.block_size, target_groups)
        if isinstance(draft, CpuHeadRunner):
            return HeadDrafter(draft, cache, has_trees=runner.takes_trees)
        step_share = draft.model.weight_bytes / runner.model.weight_bytes  # as reading them bounds both
        return DeviceHeadDrafter(draft, cache, cost_model, step_share=step_share, has_trees=runner.takes_trees)
    return ModelDrafter(
        draft,
        page_tokens=settings.block_size,
        target_groups=target_groups,
        context_tokens=min(context_tokens, draft.model.config.context_tokens),
        budget_tokens=token_budget.draft_budget(settings, timings[0], draft.max_tokens),
        step_s=timings[0].decode_s or 1,
    )


def new_speculator(
    settings: Settings, scheduler: Scheduler, runner: "CpuRunner | GpuRunner", drafter: Drafter
) -> Speculator | None:
    """Only a head's drafts can overlap. With a runner that overlaps steps, `auto` prefers that to n-gram drafts."""
    is_default = settings.speculative == "auto" and isinstance(drafter, NgramDrafter)
    if settings.speculative == "off" or (is_default and runner.is_async):
        return None
    head = drafter if isinstance(drafter, HeadDrafter) else None
    lengths: DraftLengths
    if settings.speculative != "auto":
        lengths = FixedLengths()
    elif isinstance(drafter, DeviceHeadDrafter):
        lengths = HeadLengths(scheduler.cost_model, drafter)
    elif not head:
        lengths = AdaptiveLengths(scheduler.cost_model, drafter)
    else:
        lengths = drafter = HeadAndLookup(scheduler.cost_model, head)
    if isinstance(drafter, DeviceHeadDrafter):
        return DeviceSpeculator(scheduler, drafter, lengths, max_outputs=runner.max_outputs)
    return Speculator(
        scheduler,
        drafter,
        lengths,
        max_outputs=runner.max_outputs,
        takes_trees=runner.takes_trees,
        read_pass=head.read_pass if head else None,
    )
