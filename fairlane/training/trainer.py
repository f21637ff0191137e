"""Trains the head to predict the model's probabilities, from the model's features and then from its own states."""

import random
import time
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Final

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from tqdm import tqdm

from fairlane import disk
from fairlane.engine.backends.cpu.processor import HAS_BFLOAT16_PAIRS
from fairlane.files import reading_tensors
from fairlane.training.muon import Muon
from fairlane.training.network import EagleNetwork
from fairlane.training.samples import Sample, SampleRef

_DEPTH_WEIGHTS: Final = (1.0, 0.6)
_BATCH_SAMPLES: Final = 8
_SORTED_BATCHES: Final = 16  # whose samples are sorted by length together, so that little is padding
_MATRIX_RATE: Final = 0.02
_NORM_RATE: Final = 0.01
_WEIGHT_DECAY: Final = 0.05
_WARM_UP_STEPS: Final = 10
_SAVE_EVERY_S: Final = 60.0


def likeliest_tokens(refs: Sequence[SampleRef], vocab_size: int, count: int) -> Tensor:
    """The draft vocabulary, in id order."""
    mass = torch.zeros(vocab_size)
    for ref in refs:
        tokens, probabilities = ref.read("top_tokens", "top_probabilities")
        mass.index_add_(0, tokens.flatten(), probabilities.flatten())
    return mass.argsort(descending=True, stable=True)[:count].sort().values


def feature_scales(refs: Sequence[SampleRef]) -> Tensor:
    """Over the sampled tokens only, as a conversation's first token has huge activations."""
    samples = [Sample(*ref.read()) for ref in refs[:64]]
    features = torch.cat([each.features[:-1][each.top_probabilities[1:, 0] > 0] for each in samples]).float()
    return features.square().mean(0).clamp(min=1e-12).rsqrt()


class Trainer:
    """The order of the batches depends only on the samples, so a resumed run takes the same steps."""

    def __init__(self, network: EagleNetwork, refs: Sequence[SampleRef], epochs: int, checkpoint: Path) -> None:
        self._network = network
        self._checkpoint = checkpoint
        self._batches = list(chain.from_iterable(_batches(refs, seed) for seed in range(epochs)))
        self._schedule = [len(refs), epochs]
        device = network.token_ids.device
        self._dtype = torch.bfloat16 if device.type == "cuda" or HAS_BFLOAT16_PAIRS else torch.float32
        self._optimizers: list[torch.optim.Optimizer] = [
            Muon([each for each in network.parameters() if each.ndim == 2], _MATRIX_RATE, _WEIGHT_DECAY, self._dtype),
            torch.optim.Adam([each for each in network.parameters() if each.ndim == 1], _NORM_RATE, (0.9, 0.95)),
        ]
        self._draft_ids = torch.full([len(network.embedding)], -1, device=device)
        self._draft_ids[network.token_ids] = torch.arange(len(network.token_ids), device=device)

    def train(self) -> None:
        done = self._resume()
        saved_at_s = time.monotonic()
        with tqdm(desc="Training", total=len(self._batches), initial=done, unit=" steps", mininterval=1) as progress:
            for step in range(done, len(self._batches)):
                progress.set_postfix_str(f"loss {self._step(step):.2f}", refresh=False)
                progress.update()
                if time.monotonic() - saved_at_s > _SAVE_EVERY_S or step + 1 == len(self._batches):
                    self._save(step + 1)
                    saved_at_s = time.monotonic()

    @torch.no_grad()
    def agreement(self, refs: Sequence[SampleRef]) -> list[float]:
        """By depth, how often the head's likeliest token is the model's."""
        right, total = torch.zeros(len(_DEPTH_WEIGHTS)), torch.zeros(len(_DEPTH_WEIGHTS))
        for batch in _batches(refs, 0):
            for depth, (logits, top_ids, _) in enumerate(self._predict(batch)):
                right[depth] += int((logits.argmax(1) == top_ids[:, 0]).sum())
                total[depth] += len(logits)
        return (right / total.clamp(min=1)).tolist()

    def _step(self, step: int) -> float:
        loss = torch.zeros((), device=self._draft_ids.device)
        for weight, (logits, top_ids, probabilities) in zip(
            _DEPTH_WEIGHTS, self._predict(self._batches[step]), strict=True
        ):
            logprobs = logits.log_softmax(1).gather(1, top_ids.clamp(min=0))
            loss = loss - weight * (logprobs * probabilities * (top_ids >= 0)).sum() / max(1, len(logits))
        torch.autograd.backward(loss)
        share = min((step + 1) / _WARM_UP_STEPS, 1 - step / len(self._batches))
        for optimizer in self._optimizers:
            optimizer.param_groups[0]["lr"] = share * optimizer.defaults["lr"]
            optimizer.step()
            optimizer.zero_grad()
        return loss.item() / sum(_DEPTH_WEIGHTS)

    def _predict(self, refs: Sequence[SampleRef]) -> list[tuple[Tensor, Tensor, Tensor]]:
        """By depth, for each sampled position: the head's logits, and the model's top tokens and probabilities."""
        network, depths, device = self._network, len(_DEPTH_WEIGHTS), self._draft_ids.device
        fields = zip(*(ref.read() for ref in refs), strict=True)
        batch = Sample(*(_padded(own, depths).to(device) for own in fields))
        length = batch.tokens.shape[1] - depths - 1
        predictions = []
        with torch.autocast(device.type, torch.bfloat16, enabled=self._dtype == torch.bfloat16):
            for depth, states in enumerate(network(batch.features[:, :length].float(), batch.tokens, depths)):
                predicted = slice(depth + 2, depth + 2 + length)
                probabilities = batch.top_probabilities[:, predicted]
                is_sampled = probabilities[..., 0] > 0
                top_ids = self._draft_ids[batch.top_tokens[:, predicted][is_sampled]]
                predictions.append(
                    ((states[is_sampled] @ network.lm_head.T).float(), top_ids, probabilities[is_sampled])
                )
        return predictions

    def _resume(self) -> int:
        """With other text or another number of epochs, the steps start again, from the weights so far."""
        if not self._checkpoint.exists():
            return 0
        with reading_tensors(self._checkpoint, "delete it, and training starts again on the text so far"):
            saved = torch.load(self._checkpoint, map_location="cpu", weights_only=True)
            self._network.load_state_dict(saved["network"])
        if saved["schedule"] != self._schedule:
            return 0
        for optimizer, state in zip(self._optimizers, saved["optimizers"], strict=True):
            optimizer.load_state_dict(state)
        return int(saved["steps"])

    def _save(self, steps: int) -> None:
        states = {"network": self._network.state_dict(), "optimizers": [each.state_dict() for each in self._optimizers]}
        with disk.replacing(self._checkpoint) as file:
            torch.save(states | {"schedule": self._schedule, "steps": steps}, file)


def _batches(refs: Sequence[SampleRef], seed: int) -> list[Sequence[SampleRef]]:
    rng = random.Random(seed)
    shuffled = rng.sample(refs, len(refs))
    size = _BATCH_SAMPLES * _SORTED_BATCHES
    runs = (
        sorted(shuffled[first : first + size], key=lambda ref: ref.end - ref.start)
        for first in range(0, len(refs), size)
    )
    batches = [run[first : first + _BATCH_SAMPLES] for run in runs for first in range(0, len(run), _BATCH_SAMPLES)]
    return rng.sample(batches, len(batches))


def _padded(parts: Sequence[Tensor], extra: int) -> Tensor:
    padded = pad_sequence(list(parts), batch_first=True)
    return torch.cat([padded, padded.new_zeros(len(parts), extra, *padded.shape[2:])], 1)
