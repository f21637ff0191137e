"""Tiny draft heads in their published layouts, each with a plain torch version written from its paper.

An oracle takes a sequence's tokens and the drafts so far, and returns the logits of the next draft token.
"""

import json

import torch
import transformers
from safetensors.torch import load_file, save_file
from torch.nn import functional

from tests.support.families import FAMILY_CASES, FULL
from tests.support.tiny_models import SHAPE, save_tiny

VOCAB_SIZE = 12  # so small that a random head is often right
HIDDEN = SHAPE["hidden_size"]


def random_weights(shapes):
    generator = torch.Generator().manual_seed(1)
    return {
        name: torch.randn(shape, generator=generator) * 0.15 + (1 if "norm" in name else 0)
        for name, shape in shapes.items()
    }


def write(folder, config, weights, file_name):
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file_name.endswith(".safetensors") else torch.save)(weights, folder / file_name)


def hidden_states(model, tokens):
    """Each layer's input, and then the final norm's output."""
    return [each[0] for each in model(torch.tensor([tokens]), output_hidden_states=True).hidden_states]


def rms_norm(x, weight, eps=1e-6):
    return x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * weight


def save_eagle(folder, model, layout):
    """`layout` is "makers", "specforge" or "speculators"."""
    heads, kv_heads, head_dim = 4, 2, 14
    layer = {"model_type": "llama", "hidden_size": HIDDEN, "vocab_size": VOCAB_SIZE, "intermediate_size": 50}
    layer |= {"num_hidden_layers": 1, "num_attention_heads": heads, "num_key_value_heads": kv_heads}
    layer |= {"head_dim": head_dim, "rope_theta": 300.0}
    taps = {"makers": [2, 3, 4], "specforge": [1, 2, 6], "speculators": [0, 3, 5]}[layout]  # of seven layers
    taps = [0, 0, 0] if model.config.num_hidden_layers == 1 else taps
    config = {"draft_vocab_size": 9} | {
        "makers": layer,
        "specforge": layer | {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [0, 1, 5]}},
        "speculators": {"transformer_layer_config": layer, "norm_before_residual": True}
        | {"eagle_aux_hidden_state_layer_ids": taps},
    }[layout]
    at = "layers.0" if layout == "speculators" else "midlayer"
    shapes = {"fc": (HIDDEN, 3 * HIDDEN), "norm": (HIDDEN,), "lm_head": (9, HIDDEN)}
    shapes |= {f"{at}.{name}": (HIDDEN,) for name in ("input_layernorm", "hidden_norm", "post_attention_layernorm")}
    shapes |= {f"{at}.self_attn.{n}_proj": (head_dim * (heads if n == "q" else kv_heads), 2 * HIDDEN) for n in "qkv"}
    shapes |= {f"{at}.self_attn.o_proj": (HIDDEN, heads * head_dim), f"{at}.mlp.down_proj": (HIDDEN, 50)}
    shapes |= {f"{at}.mlp.{name}_proj": (50, HIDDEN) for name in ("gate", "up")}
    shapes |= {"embed_tokens": (VOCAB_SIZE, HIDDEN)} if layout == "speculators" else {}
    weights = random_weights({f"{name}.weight": shape for name, shape in shapes.items()})
    weights |= {"d2t": torch.tensor([0, 0, 0, 1, 1, 1, 1, 3, 3]), "t2d": torch.ones(VOCAB_SIZE, dtype=torch.bool)}
    write(folder, config, weights, "pytorch_model.bin" if layout == "makers" else "model.safetensors")
    return eagle_oracle(model, weights, layer | config, taps)


def eagle_oracle(model, weights, config, taps):
    own = {name.removeprefix("midlayer.").removeprefix("layers.0."): each.float() for name, each in weights.items()}
    w = {name.removesuffix(".weight").split(".")[-1]: each for name, each in own.items()}
    embedding = w.get("embed_tokens", model.model.embed_tokens.weight)
    head_dim, eps = config["head_dim"], config.get("rms_norm_eps", 1e-6)

    def rotated(x):
        x = x.view(len(x), -1, head_dim).transpose(0, 1)
        angles = torch.arange(x.shape[1])[:, None] * config["rope_theta"] ** (-torch.arange(0, head_dim, 2) / head_dim)
        turned = torch.complex(*x.chunk(2, -1)) * torch.polar(torch.ones_like(angles), angles)
        return torch.cat([turned.real, turned.imag], -1)

    def layer(states, tokens):
        normed = rms_norm(states, w["hidden_norm"], eps)
        x = torch.cat([rms_norm(embedding[tokens], w["input_layernorm"], eps), normed], 1)
        values = (x @ w["v_proj"].T).view(len(x), -1, head_dim).transpose(0, 1)
        queries, keys = rotated(x @ w["q_proj"].T), rotated(x @ w["k_proj"].T)
        attended = functional.scaled_dot_product_attention(queries, keys, values, is_causal=True, enable_gqa=True)
        states = normed if config.get("norm_before_residual") else states
        states = states + attended.transpose(0, 1).flatten(1) @ w["o_proj"].T
        x = rms_norm(states, w["post_attention_layernorm"], eps)
        return states + (functional.silu(x @ w["gate_proj"].T) * (x @ w["up_proj"].T)) @ w["down_proj"].T

    def oracle(tokens, drafts):
        read = hidden_states(model, tokens[:-1])
        states = torch.cat([read[tap] for tap in taps], 1) @ w["fc"].T
        for depth in range(len(drafts) + 1):
            states = torch.cat([states, layer(states, tokens[1:] + drafts[:depth])[-1:]])
        logits = torch.full([len(embedding)], -torch.inf)
        logits[torch.arange(len(w["d2t"])) + w["d2t"].long()] = w["lm_head"] @ rms_norm(states[-1], w["norm"], eps)
        return logits

    return oracle


def save_medusa(folder, model, layout):
    """`layout` is "makers" or "vllm"."""
    is_vllms, shapes = layout == "vllm", {}
    for head in range(3):
        blocks = [f"blocks.{head}.layers.{n}" if is_vllms else f"{head}.{n}.linear" for n in range(2)]
        shapes |= {f"{block}.weight": (HIDDEN, HIDDEN) for block in blocks}
        shapes |= {} if is_vllms else {f"{block}.bias": (HIDDEN,) for block in blocks}
        shapes[f"lm_heads.{head}.weight" if is_vllms else f"{head}.2.weight"] = VOCAB_SIZE, HIDDEN
    weights = random_weights(shapes)
    config = {"model_type": "medusa", "num_heads": 3} if is_vllms else {"medusa_num_heads": 3, "medusa_num_layers": 2}
    write(folder, config, weights, "model.safetensors" if is_vllms else "medusa_lm_head.pt")

    def oracle(tokens, drafts):
        x, head = hidden_states(model, tokens[:-1])[-1][-1], len(drafts)
        for block in (f"blocks.{head}.layers.{n}" if is_vllms else f"{head}.{n}.linear" for n in range(2)):
            x = x + functional.silu(weights[f"{block}.weight"] @ x + weights.get(f"{block}.bias", 0))
        return weights[f"lm_heads.{head}.weight" if is_vllms else f"{head}.2.weight"] @ x

    return oracle


def save_with_mtp(folder, case):
    """Saves a model with one layer too many, and then makes that its MTP layer. transformers runs the layer itself."""
    family, config = FAMILY_CASES[case]
    layers, is_qwen = config.get("num_hidden_layers", 2), "layer_types" in config
    longer = {"num_hidden_layers": layers + 1} | ({"layer_types": [*config["layer_types"], FULL]} if is_qwen else {})
    whole = save_tiny(folder, family, **config | longer | {"vocab_size": VOCAB_SIZE})
    saved = json.loads((folder / "config.json").read_text()) | {name: config.get(name, layers) for name in longer}
    (folder / "config.json").write_text(json.dumps(saved))
    stored, last = load_file(folder / "model.safetensors"), f"model.layers.{layers}."
    names = [f"{last}{name}.weight" for name in ("enorm", "hnorm", "shared_head.norm", "eh_proj")]
    if is_qwen:
        names = [f"mtp.{name}.weight" for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm", "fc")]
        stored = {name.replace(last, "mtp.layers.0."): tensor for name, tensor in stored.items()}
    own = random_weights(dict(zip(names, [(HIDDEN,)] * 3 + [(HIDDEN, 2 * HIDDEN)], strict=True)))
    save_file(stored | own, folder / "model.safetensors", {"format": "pt"})
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, experts_implementation="eager")
    *norms, projection = own.values()
    embedding_norm, hidden_norm, final_norm = (norm + (1 if is_qwen else 0) for norm in norms)

    def normed(x, weight):
        return rms_norm(x, weight, saved["rms_norm_eps"])

    def layer(x):
        outputs, block = [], whole.model.layers[-1]
        with (
            block.register_forward_pre_hook(lambda _, arguments: (x[None], *arguments[1:])),
            block.register_forward_hook(lambda *seen: outputs.append(seen[-1])),
        ):
            whole(torch.zeros(1, len(x), dtype=torch.long), use_cache=False)
        return outputs[0][0]

    def oracle(tokens, drafts):
        states = hidden_states(model, tokens[:-1])[-1]
        for depth in range(len(drafts) + 1):
            embedded = model.model.embed_tokens.weight[tokens[1:] + drafts[:depth]]
            joined = torch.cat([normed(embedded, embedding_norm), normed(states, hidden_norm)], 1)
            states = torch.cat([states, normed(layer(joined @ projection.T)[-1:], final_norm)])
        return model.lm_head.weight @ states[-1]

    return oracle


def saved(folder, case, **config):
    """The settings that serve with the head, and its oracle."""
    kind, layout = case.split()
    if kind == "mtp":
        return {"speculative": kind}, save_with_mtp(folder, layout)
    model = save_tiny(folder, "Llama", **{"num_hidden_layers": 7, "vocab_size": VOCAB_SIZE} | config)
    save = save_eagle if kind == "eagle" else save_medusa
    return {"speculative": kind, "draft_model": str(folder / "head")}, save(folder / "head", model, layout)


def generate(parts, requests):
    """Each request's tokens and usage."""
    tokens, usage = {request.id: [] for request in requests}, {}
    for request in requests:
        assert not parts.scheduler.add(request)
    while parts.step_loop.has_work:
        for delta in parts.step_loop.step():
            tokens[delta.request_id] += delta.tokens
            if delta.finish:
                usage[delta.request_id] = delta.finish.reason, delta.finish.usage.completion_tokens
    parts.scheduler.audit()
    return tokens, usage


def head_of(parts):
    drafter = parts.step_loop.speculator._drafter
    return getattr(drafter, "_head", drafter)


def make_peaked(parts):
    """A random head is unsure of everything, and would never look past its first token."""
    drafter = head_of(parts)
    chances = drafter._chances
    drafter._chances = lambda *given: [(0.8 * 0.4**n, token) for n, (_, token) in enumerate(chances(*given))]


def watch_guesses(parts):
    """A list that gets the tokens, the drafts so far and the candidates, for each level of each draft."""
    drafter, seen, paths = head_of(parts), [], {}
    chances_of = drafter._chances

    def chances(sequence, candidates, depth):
        path = paths[sequence] = paths[sequence] if depth else []
        seen.append((list(sequence.tokens), list(path), candidates))
        found = chances_of(sequence, candidates, depth)
        path.append(found[0][1])
        return found

    drafter._chances = chances
    return seen


@torch.no_grad()
def largest_error(guesses, oracle):
    errors = []
    for tokens, drafts, candidates in guesses:
        expected = oracle(tokens, drafts).log_softmax(0)
        found = torch.tensor(candidates.logprobs)
        errors += [found - expected[candidates.tokens], found - expected.topk(len(found)).values]
    return float(torch.cat(errors).abs().max())
