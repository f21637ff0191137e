"""Tiny random checkpoints written by transformers, and ways to run them through Fairlane."""

from copy import deepcopy

import torch
import transformers

from fairlane.config import Settings
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.build import build_engine
from fairlane.engine.step import StepLoop
from fairlane.engine.step_plan import NO_STATE, Chunk, NewRequestData, StateSlots, StepPlan, run_plan
from fairlane.engine_api import EngineRequest, SamplingParams

# No size is a multiple of a vector's width, so that every kernel's tail is used.
SHAPE = {
    "vocab_size": 211,
    "hidden_size": 60,
    "intermediate_size": 70,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "max_position_embeddings": 256,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
}
EXPERTS = {"num_local_experts": 5, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 22, "head_dim": 24}
MULTIPLIERS = {
    "embedding_multiplier": 3.0,
    "residual_multiplier": 0.4,
    "attention_multiplier": 0.2,
    "logits_scaling": 2.0,
}


def randomized(model):
    """The defaults would leave biases 0 and norms 1, and a recurrent state would soon forget."""
    buffers = [each for each in model.named_buffers() if each[0].endswith(("layer_scalar", "correction_bias"))]
    is_offset = model.config.model_type.startswith(("gemma3", "qwen3_5"))
    with torch.no_grad():
        for name, tensor in [*model.named_parameters(), *buffers]:
            is_factor = "scal" in name or ("norm" in name and (not is_offset or "linear_attn" in name))
            tensor.normal_(-3.0 if name.endswith("A_log") else float(is_factor), 0.15)
            if "k_norm" in name and model.config.model_type.startswith("gemma4"):  # which does not scale its scores
                tensor *= len(tensor) ** -0.5
    return model


def save_tiny(folder, family, *, dtype=torch.float32, save=None, **config):
    """Returns the model in float32, with the very weights that were saved."""
    torch.manual_seed(0)
    model_class = getattr(transformers, f"{family}ForCausalLM")
    model = randomized(model_class(model_class.config_class(**deepcopy(SHAPE | config))))
    model.to(dtype).save_pretrained(folder, **save or {})
    return transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )


def build(folder, **settings):
    defaults = {"kv_cache_dtype": "float32", "kv_cache_memory": 4 << 20, "max_num_batched_tokens": 512, "threads": 2}
    return build_engine(Settings(**{"device": "cpu"} | defaults | settings), folder, read_config(folder))


def random_tokens(count, seed=0, vocab_size=SHAPE["vocab_size"]):
    return torch.randint(vocab_size, (count,), generator=torch.Generator().manual_seed(seed)).tolist()


def logits_at(runner, tokens, ends, pages=None):
    """Feeds `tokens` in chunks that end at `ends`, and returns the logits after each chunk."""
    rows, slot = [], NO_STATE
    pages = pages or range(16 * len(runner.model.config.cache_groups))
    for start, end in zip([0, *ends], ends, strict=False):
        new_request = None if start else NewRequestData(SamplingParams(max_tokens=1), tokens, ())
        state = StateSlots(slot, slot := int(slot == 0), end - 1)
        run_plan(runner, StepPlan([Chunk(0, start, tokens[start:end], pages, True, new_request, state=state)]))
        rows.append(runner.logits()[0])
    return torch.stack(rows)


def score_all(scheduler, runner, prompts, top_logprobs):
    """The prompt logprobs of prompts that run together."""
    sampling, scores = SamplingParams(max_tokens=0, prompt_logprobs=top_logprobs), {}
    for number, prompt in enumerate(prompts):
        assert not scheduler.add(EngineRequest(str(number), "a", prompt, sampling, ("a", ""), 0))
    step_loop = StepLoop(scheduler, runner)
    while step_loop.has_work:
        for delta in step_loop.step():
            assert delta.finish.reason == "length"
            scores[int(delta.request_id)] = delta.prompt_logprobs
    return [scores[number] for number in range(len(prompts))]


def score(scheduler, runner, prompt, top_logprobs):
    return score_all(scheduler, runner, [prompt], top_logprobs)[0]


def assert_scores(scores, model, prompt, top_logprobs, tolerance):
    """Against transformers. Near ties may come in either order, so tokens and ranks are judged by their logprobs."""
    with torch.no_grad():
        expected = model(torch.tensor([prompt])).logits[0, :-1].log_softmax(-1)
    tokens, logprobs = (torch.tensor(each).view(-1, 1 + top_logprobs) for each in (scores.tokens, scores.logprobs))
    ranked = expected.sort(descending=True).values
    assert tokens[:, 0].tolist() == prompt[1:]
    assert (logprobs - expected.gather(1, tokens)).abs().max() < tolerance
    assert ((logprobs[:, 1:] - ranked[:, :top_logprobs]).abs() < tolerance).all()
    assert (logprobs[:, :1] - ranked.gather(1, torch.tensor(scores.ranks)[:, None] - 1)).abs().max() < tolerance


def run_to_end(scheduler, runner, requests):
    """The output tokens of each request, by id."""
    outputs = {request.id: [] for request in requests}
    for request in requests:
        assert not scheduler.add(request)
    step_loop = StepLoop(scheduler, runner)
    while step_loop.has_work:
        for delta in step_loop.step():
            assert delta.finish is None or delta.finish.reason in ("stop", "length")
            outputs[delta.request_id] += delta.tokens
    scheduler.audit()
    return outputs
