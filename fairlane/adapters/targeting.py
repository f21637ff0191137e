"""Which modules a config puts LoRA on, and each one's rank and scale. The rules are those of PEFT's tuners_utils.py."""

import re
from collections.abc import Collection, Mapping
from typing import NamedTuple, TypeVar

from fairlane.adapters.module_patterns import ModuleNames
from fairlane.adapters.peft_config import LoraConfig
from fairlane.batches.steps import Steps

_LAYER_NUMBER = re.compile(r".*?\.[^.]*\.(\d+)\.")
_NAME_ENDING = r"(.*\.)?({})$"

Value = TypeVar("Value")


class ModuleLora(NamedTuple):
    rank: int
    scale: float


def plan_modules(
    config: LoraConfig, in_model: Collection[str], in_weights: Collection[str]
) -> Steps[dict[str, ModuleLora]]:
    """A config that leaves the choice of modules to PEFT is taken to mean those in the weights."""
    names = ModuleNames(in_model)
    yield
    if config.target_modules is None or str(config.target_modules).lower() == "all-linear":
        targeted = set(in_weights)
    else:
        targeted = _selected("target_modules", config.target_modules, in_model, names)
    if isinstance(config.target_modules, list):
        targeted -= yield from _in_other_layers(config, targeted - set(config.target_modules), names)
    targeted -= _selected("exclude_modules", config.exclude_modules or [], in_model, names)
    ranks = yield from _by_module("rank_pattern", config.rank_pattern or {}, names)
    alphas = yield from _by_module("alpha_pattern", config.alpha_pattern or {}, names)
    plan = {}
    for module in filter(targeted.__contains__, in_model):
        rank = ranks.get(module, config.r)
        plan[module] = ModuleLora(rank, config.scale(alphas.get(module, config.lora_alpha), rank))
    return plan


def _selected(option: str, selection: list[str] | str, modules: Collection[str], names: ModuleNames) -> set[str]:
    """A string is a pattern for the whole name, and a list has names or their last parts."""
    if isinstance(selection, str):
        return names.matching(option, selection, whole=True)
    endings = set(selection)
    return {
        module
        for module in modules
        if any(module.split(".", count)[-1] in endings for count in range(module.count(".") + 1))
    }


def _in_other_layers(config: LoraConfig, modules: set[str], names: ModuleNames) -> Steps[set[str]]:
    layers = config.layers_to_transform
    if layers is None or layers == []:
        return set()
    wanted = {layers} if isinstance(layers, int) else set(layers)
    kept = {module for module in modules if (found := _LAYER_NUMBER.match(module)) and int(found[1]) in wanted}
    if patterns := config.layers_pattern:
        in_stack: set[str] = set()
        for pattern in [patterns] if isinstance(patterns, str) else patterns:
            yield
            in_stack |= names.matching("layers_pattern", pattern, whole=False, template=r"(?:^|.*?\.){}\.\d+\.")
        kept &= in_stack
    return modules - kept


def _by_module(option: str, by_pattern: Mapping[str, Value], names: ModuleNames) -> Steps[dict[str, Value]]:
    """The first pattern that matches a module decides."""
    values: dict[str, Value] = {}
    for pattern, value in by_pattern.items():
        yield
        values = dict.fromkeys(names.matching(option, pattern, whole=False, template=_NAME_ENDING), value) | values
    return values
