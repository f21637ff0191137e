"""Random LoRA adapters: as files for the engine, and applied by peft."""

import hashlib
from copy import deepcopy

import torch
from safetensors.torch import save

from fairlane.engine.step_plan import NO_STATE, Chunk, NewRequestData, StateSlots, StepPlan, run_plan
from fairlane.engine_api import Adapter, SamplingParams


def random_tensors(targets, rank, seed=0, dtype=torch.float32, size=1.0):
    """Every other module has half the rank, and so twice the scale."""
    generator, tensors = torch.Generator().manual_seed(seed), {}
    for number, (module, (outputs, inputs)) in enumerate(targets.items()):
        own = max(1, rank >> number % 2)
        tensors[f"{module}.lora_A"] = (torch.randn(own, inputs, generator=generator) * inputs**-0.5).to(dtype)
        tensors[f"{module}.lora_B"] = (torch.randn(outputs, own, generator=generator) * 0.3 * size).to(dtype)
        tensors[f"{module}.scale"] = torch.tensor([rank**0.5 / own])
    return tensors


def save_adapter(folder, tensors):
    data = save(tensors)
    content_hash = hashlib.sha256(data).hexdigest()
    (path := folder / f"{content_hash}.safetensors").write_bytes(data)
    return Adapter(content_hash, path, max(len(t) for name, t in tensors.items() if name.endswith("lora_A")))


def with_peft(model, tensors):
    """A copy of transformers' model, with the adapter."""
    import peft

    ranks = {name.removesuffix(".lora_A"): len(t) for name, t in tensors.items() if name.endswith(".lora_A")}
    alphas = {module: rank * float(tensors[f"{module}.scale"]) for module, rank in ranks.items()}
    config = peft.LoraConfig(target_modules=list(ranks), rank_pattern=ranks, alpha_pattern=alphas)
    adapted = deepcopy(model)
    # Or peft would take the names of a mixture's dense MLPs for those of its experts.
    model_type, adapted.config.model_type = adapted.config.model_type, "plain"
    peft.inject_adapter_in_model(config, adapted)
    adapted.config.model_type = model_type
    for module in ranks:
        for kind in ("lora_A", "lora_B"):
            getattr(adapted.get_submodule(module), kind)["default"].weight.data.copy_(tensors[f"{module}.{kind}"])
    return adapted.eval()


def install(runner, slot, adapter):
    list(runner.adapter_store.install(slot, runner.adapter_store.read(adapter)))


def mixed_logits(runner, prompts, slots, pages_each=4):
    """[2, row, vocabulary]: after a step of all but each prompt's last token, and after a step of the last."""
    pages_each *= len(runner.model.config.cache_groups)
    steps = [[], []]
    for row, (prompt, slot) in enumerate(zip(prompts, slots, strict=True)):
        pages, last = range(row * pages_each, (row + 1) * pages_each), len(prompt) - 1
        setup = NewRequestData(SamplingParams(max_tokens=1), prompt, (), adapter_slot=slot)
        steps[0].append(Chunk(row, 0, prompt[:-1], pages, True, setup, state=StateSlots(NO_STATE, row, last - 1)))
        steps[1].append(Chunk(row, last, prompt[-1:], pages, True, state=StateSlots(row, row, last - 1)))
    logits = []
    for chunks in steps:
        run_plan(runner, StepPlan(chunks))
        logits.append(runner.logits())
    return torch.stack(logits)


def expected_logits(models, prompts):
    with torch.no_grad():
        return torch.stack([m(torch.tensor([p])).logits[0, -2:] for m, p in zip(models, prompts, strict=True)], 1)
