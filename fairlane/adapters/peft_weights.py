"""Checks the names, types and shapes of a PEFT file's tensors against its config and the model."""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from fairlane.adapters.errors import BadAdapter, UnsupportedAdapter, quoted
from fairlane.adapters.peft_config import LoraConfig
from fairlane.adapters.targeting import ModuleLora, plan_modules
from fairlane.adapters.tensor_file import ITEM_BYTES, Tensor
from fairlane.batches.steps import Steps
from fairlane.engine_api import AdapterTargets

_PREFIX = "base_model.model."
_MATRIX = re.compile(rf"{re.escape(_PREFIX)}(.+)\.(lora_[AB])\.weight")
_TRAINING_STATE = re.compile(r"\.lora_(velora_embed|monteclora_sampler)\b")  # which PEFT does not use for inference
_EMBEDDINGS = re.compile(r"\b(embed_tokens|lm_head|lora_embedding_[AB])\b")
_SAME_ADAPTER = "Send the two files of one adapter."


class LoraModule(NamedTuple):
    lora_a: Tensor
    lora_b: Tensor
    scale: float

    @property
    def rank(self) -> int:
        return self.lora_a.shape[0]


def check_modules(
    tensors: Mapping[str, Tensor], config: LoraConfig, targets: AdapterTargets, max_rank: int
) -> Steps[dict[str, LoraModule]]:
    matrices: defaultdict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in tensors.items():
        yield
        if not _TRAINING_STATE.search(name):
            module, matrix = _parse_name(name, tensor, targets)
            matrices[module][matrix] = tensor
    if not matrices:
        raise BadAdapter("weights", "weights has no LoRA tensors.")
    plan = yield from plan_modules(config, targets, matrices)
    modules = {}
    for module, pair in matrices.items():
        yield
        if module not in plan:
            raise BadAdapter("config", f"weights has {module}, which config does not target. {_SAME_ADAPTER}")
        modules[module] = _check_module(module, pair, plan[module], targets[module], max_rank)
    if missing := [module for module in plan if module not in modules]:
        raise BadAdapter(
            "weights",
            f"config targets {missing[0]}, and weights has no tensors for it. Was the adapter trained on this model? "
            "If the module was left out on purpose, name it in exclude_modules.",
        )
    return modules


def _parse_name(name: str, tensor: Tensor, targets: AdapterTargets) -> tuple[str, str]:
    found = _MATRIX.fullmatch(name)
    if not found or found[1] not in targets:
        raise _not_applied(name, targets)
    if tensor.dtype not in ITEM_BYTES:
        message = f"{quoted(name)} has the type {quoted(tensor.dtype)}. Save it as float32, float16 or bfloat16."
        raise UnsupportedAdapter("weights", message)
    return found[1], found[2]


def _not_applied(name: str, targets: AdapterTargets) -> BadAdapter:
    subject = f"weights has the tensor {quoted(name)}"
    if _EMBEDDINGS.search(name):
        problem = (
            "Changes to the embeddings and to lm_head are not supported. Leave them out of target_modules and "
            "modules_to_save, and save with save_embedding_layers=False."
        )
    elif "lora_magnitude_vector" in name:
        problem = "DoRA is not supported. Train with use_dora=False."
    elif name.endswith(".bias"):
        problem = "Trained biases are not supported. Train with bias='none' and lora_bias=False."
    elif _MATRIX.fullmatch(name):
        kinds = ", ".join(dict.fromkeys(module.rpartition(".")[2] for module in targets))
        problem = (
            f"This model has no such module that takes LoRA. It has {kinds}, such as {next(reversed([*targets]))}."
        )
    else:
        problem = f"Only {_PREFIX}MODULE.lora_A.weight and lora_B.weight are supported, as PEFT saves them."
    return UnsupportedAdapter("weights", f"{subject}. {problem}")


def _check_module(
    module: str, pair: Mapping[str, Tensor], planned: ModuleLora, target: tuple[int, int], max_rank: int
) -> LoraModule:
    outputs, inputs = target
    rank = planned.rank
    if rank > max_rank:
        raise UnsupportedAdapter("config", f"{module} has rank {rank:,}, and the highest allowed is {max_rank}.")
    for matrix, shape in (("lora_A", (rank, inputs)), ("lora_B", (outputs, rank))):
        if matrix not in pair:
            raise BadAdapter("weights", f"weights has no {matrix} for {module}.")
        if pair[matrix].shape != shape:
            raise BadAdapter(
                "weights",
                f"{module}.{matrix} has the shape {list(pair[matrix].shape)}, and this model needs {list(shape)} at "
                f"config's rank of {rank}. Was the adapter trained on this model, with this config?",
            )
    return LoraModule(pair["lora_A"], pair["lora_B"], planned.scale)
