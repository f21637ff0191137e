"""The accuracy that quantized weights or KV cost a real model, against the same model in 16 bits."""

import random
import statistics
from collections.abc import Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple

import click
import torch
from tokenizers import Tokenizer
from tqdm import tqdm

from fairlane.config import load_settings
from fairlane.engine.models.loader import read_config
from fairlane.engine.startup.build import EngineParts, build_engine
from fairlane.engine.step_plan import Chunk, NewRequestData, StepPlan, run_plan
from fairlane.engine_api import EngineRequest, SamplingParams
from fairlane.errors import StartupError
from fairlane.model_folder import find_model
from fairlane.tokenize.encoder import load_encoder

_OPENINGS = [
    "The history of the printing press",
    "def parse_arguments(",
    "To make a good bread at home,",
    "The patient was admitted with",
    "Once upon a time,",
    "Theorem. Every bounded sequence",
    "The central bank said on Tuesday",
    "Dear neighbours,",
]
_PLACES = ["harbour", "library", "garden", "museum", "station", "bakery", "tower", "cellar", "school", "market"]
_FILLER = [
    "The {} was quiet that morning.",
    "Some people walked past the {} and did not stop.",
    "It had rained on the {} during the night.",
    "A bird sat for a while on the roof of the {}.",
]
ANSWER_TOKENS = 8


class Question(NamedTuple):
    prompt: list[int]
    number: str


def _generate(
    parts: EngineParts, prompts: Sequence[list[int]], sampling: Callable[[int], SamplingParams]
) -> list[list[int]]:
    step_loop, outputs = parts.step_loop, [list[int]() for _ in prompts]
    for number, prompt in enumerate(prompts):
        parts.scheduler.add(EngineRequest(str(number), "", prompt, own := sampling(number), (), own.max_tokens))
    while step_loop.has_work:
        for delta in step_loop.step():
            outputs[int(delta.request_id)] += [token.id for token in delta.tokens]
    return outputs


def _logprobs(parts: EngineParts, texts: list[list[int]], position: int) -> torch.Tensor:
    """[text, vocabulary], after each text's token at `position`. Overwrites the pool's first pages."""
    each = -(-len(texts[0]) // parts.settings.block_size)
    new_request = None if position else NewRequestData(SamplingParams(max_tokens=1), [0], ())
    chunks = [
        Chunk(row, position, [text[position]], range(row * each, (row + 1) * each), True, new_request)
        for row, text in enumerate(texts)
    ]
    run_plan(parts.runner, StepPlan(chunks))
    return parts.runner.logits().double().log_softmax(1)


def _haystack(tokenizer: Tokenizer, tokens: int, rng: random.Random) -> tuple[list[int], dict[str, str]]:
    """A text with a number for each place, at even depths."""
    numbers, text = (
        {place: str(rng.randrange(10_000, 100_000)) for place in rng.sample(_PLACES, len(_PLACES))},
        list[int](),
    )
    for index, (place, number) in enumerate(numbers.items(), 1):
        text += tokenizer.encode(f" The secret number of the {place} is {number}.", add_special_tokens=not text).ids
        while len(text) < tokens * index // len(numbers):
            text += tokenizer.encode(
                " " + rng.choice(_FILLER).format(rng.choice(_PLACES)), add_special_tokens=False
            ).ids
    return text[:tokens], numbers


def planted_questions(tokenizer: Tokenizer, context_tokens: int, seed: int) -> list[Question]:
    """One haystack, followed by a question for each of its numbers. The context also has room for the answer."""
    asks = {p: tokenizer.encode(f"\nThe secret number of the {p} is", add_special_tokens=False).ids for p in _PLACES}
    room = context_tokens - ANSWER_TOKENS - max(map(len, asks.values()))
    text, numbers = _haystack(tokenizer, room, random.Random(seed))
    return [Question(text + asks[place], number) for place, number in numbers.items()]


def _facts_found(parts: EngineParts, tokenizer: Tokenizer, context_tokens: int, seed: int) -> int:
    questions = planted_questions(tokenizer, context_tokens, seed)
    replies = _generate(parts, [question.prompt for question in questions], lambda _: SamplingParams(ANSWER_TOKENS, 0))
    return sum(each.number in tokenizer.decode(reply) for each, reply in zip(questions, replies, strict=True))


@click.command(context_settings={"show_default": True})
@click.argument("model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
@click.option("--kv-cache-dtype", default="fp8", help="KV cache format to compare with the 16-bit one.")
@click.option("--quantization", help="Weight format to compare with the 16-bit one.")
@click.option("--cpu-activations", help="Number format of the CPU's GEMMs, to compare with the default one.")
@click.option("--tokens", type=click.IntRange(min=32), default=512, help="Tokens in each of the 8 texts.")
@click.option("--context", type=click.IntRange(min=256), help="Tokens in a haystack. Default: the model's context.")
@click.option("--haystacks", type=click.IntRange(min=0), default=3, help="Long texts to search, with 10 facts in each.")
def fidelity(model: str, tokens: int, context: int | None, haystacks: int, **tried: Any) -> None:
    """Top-1 agreement and KL on text that the 16-bit model wrote, and facts found at the longest context."""
    try:
        folder: Path = find_model(model, weights=True)
        limits: dict[str, Any] = {"max_num_seqs": len(_PLACES), "max_model_len": context and max(context, tokens)}
        # On a GPU, the two engines share its memory.
        limits |= {"gpu_memory_utilization": 0.45} if torch.cuda.is_available() else {}
        engines = [
            build_engine(load_settings(limits | own, {}, None), folder, read_config(folder)) for own in ({}, tried)
        ]
    except StartupError as error:
        raise click.ClickException(str(error)) from error
    with closing(load_encoder(folder, 1)) as encoder:
        tokenizer = encoder.tokenizer
    context = context or min(engine.context_tokens for engine in engines)
    if len(_OPENINGS) * (tokens + 16) > engines[0].capacity.kv_tokens or tokens > engines[0].context_tokens:
        raise click.ClickException(f"--tokens {tokens} is too many for this model's context or the KV pool")

    openings = [tokenizer.encode(opening).ids for opening in _OPENINGS]
    written = _generate(engines[0], openings, lambda n: SamplingParams(tokens - len(openings[n]), top_p=0.95, seed=n))
    found = [
        sum(_facts_found(engine, tokenizer, context, seed) for seed in tqdm(range(haystacks), "Haystacks", leave=False))
        for engine in engines
    ]
    texts, agreed, divergences = [a + b for a, b in zip(openings, written, strict=True)], [], []
    for position in tqdm(range(tokens), "Positions", leave=False):  # last, as it overwrites cached pages
        wide, narrow = (_logprobs(engine, texts, position) for engine in engines)
        agreed += (wide.argmax(1) == narrow.argmax(1)).tolist()
        divergences += (wide.exp() * (wide - narrow)).sum(1).tolist()

    wide_bytes, narrow_bytes = (engine.runner.model.cache.layout.page_bytes for engine in engines)
    click.echo(f"tokens in the same KV memory: {wide_bytes / narrow_bytes:.2f}x")
    click.echo(f"top-1 agreement over {len(agreed)} positions: {statistics.fmean(agreed):.1%}")
    worst = statistics.quantiles(divergences, n=100)[-1]
    click.echo(f"KL from the 16-bit model, in nats: mean {statistics.fmean(divergences):.2g}, p99 {worst:.2g}")
    if haystacks:
        facts = haystacks * len(_PLACES)
        click.echo(f"facts found in {context} tokens: {found[1]} of {facts}, against {found[0]} with 16 bits")
