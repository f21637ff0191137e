"""SnapKV and H2O in plain torch, as attention for transformers. Nothing is moved: an evicted token is masked."""

from collections import defaultdict

import torch
import transformers
from torch.nn import functional


def snapkv_choice(probabilities, kept_tokens):
    """From [KV head, query head, query, key] of a prompt's last 32 tokens, to [KV head, key]: whether it is kept."""
    votes = functional.avg_pool1d(probabilities[..., :-32].sum((1, 2)), kernel_size=21, stride=1, padding=10)
    return _with_recent(votes, kept_tokens - 32, 32)


def h2o_choice(totals, kept_tokens):
    """From [KV head, key]: all the attention that each key has had."""
    recent = kept_tokens // 2
    return _with_recent(totals[:, :-recent], kept_tokens - recent, recent)


def _with_recent(scores, count, recent):
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter(1, scores.topk(count).indices, True)
    return functional.pad(chosen, (0, recent), value=True)


class PlainAttention:
    def __init__(self, method, kept_tokens):
        self.method, self.kept_tokens = method, kept_tokens
        self.kept, self.totals = {}, {}  # by layer: [KV head, key]
        self.keys, self.values = defaultdict(list), defaultdict(list)

    def __call__(self, module, queries, keys, values, mask, scaling, **ignored):
        layer = module.layer_idx
        self.keys[layer].append(keys)
        self.values[layer].append(values)
        keys, values = torch.cat(self.keys[layer], 2), torch.cat(self.values[layer], 2)
        (_, kv_heads, length, _), new = keys.shape, queries.shape[2]
        kept = functional.pad(self.kept.get(layer, torch.ones(kv_heads, 0, dtype=torch.bool)), (0, new), value=True)
        is_visible = kept[:, None, None] & torch.ones(length, length, dtype=torch.bool).tril()[-new:]
        logits = torch.einsum("hgqd,hkd->hgqk", queries[0].unflatten(0, (kv_heads, -1)), keys[0]) * scaling
        probabilities = logits.masked_fill(~is_visible, -torch.inf).softmax(-1)
        totals = functional.pad(self.totals.get(layer, torch.zeros(kv_heads, 0)), (0, new)) + probabilities.sum((1, 2))
        if self.method == "snapkv" and new == length > self.kept_tokens:
            kept = snapkv_choice(probabilities[:, :, -32:], self.kept_tokens)
        if self.method == "h2o" and kept[0].sum() >= self.kept_tokens + 32:
            kept = h2o_choice(totals.masked_fill(~kept, -torch.inf), self.kept_tokens)
        self.kept[layer], self.totals[layer] = kept, totals
        return torch.einsum("hgqk,hkd->qhgd", probabilities, values[0]).flatten(1, 2)[None], None


@torch.no_grad()
def plain_logprobs(model, method, kept_tokens, prompt, output):
    """Of each output token."""
    transformers.AttentionInterface.register("plain_compression", PlainAttention(method, kept_tokens))
    model.set_attn_implementation("plain_compression")
    start, logprobs = 0, []
    for given, token in zip([prompt, *([token] for token in output)], output, strict=False):
        positions = torch.arange(start, start := start + len(given))
        logits = model(torch.tensor([given]), position_ids=positions[None], use_cache=False).logits
        logprobs.append(logits[0, -1].log_softmax(0)[token])
    return torch.stack(logprobs)
