"""What KV compression saves and loses: memory, decoding speed and planted numbers, beside the full cache."""

import statistics
import time
from collections.abc import Sequence
from contextlib import closing
from typing import NamedTuple

import click
from tokenizers import Tokenizer

from fairlane.engine.kv_cache.compressing_manager import CompressingManager
from fairlane.engine.startup.build import EngineParts
from fairlane.engine_api import EngineRequest, SamplingParams
from fairlane.model_folder import find_model
from fairlane.tokenize.encoder import load_encoder
from loadtest.inside.engine import engine, model_argument
from loadtest.inside.fidelity import ANSWER_TOKENS, Question, planted_questions

_FIRST_TOKENS = 2  # of a reply. The second follows the prompt's compression


class _Run(NamedTuple):
    """Of one haystack's questions, which run together."""

    found: int
    kv_bytes: float  # that a sequence holds, on average while it decodes
    tokens_per_s: float
    prompt_compression_s: float  # for each question


def _ask(parts: EngineParts, tokenizer: Tokenizer, questions: Sequence[Question], reply_tokens: int) -> _Run:
    """Every sequence is parked after its first tokens, so that decoding is timed alone, with all of them running.

    No two may share pages while they decode, or the full cache would be smaller and faster than with distinct prompts.
    A compressed sequence shares none, so it may take its prompt from the prefix cache.
    """
    scheduler, step_loop, kv_cache = parts.scheduler, parts.step_loop, parts.scheduler.kv_cache
    compressing = kv_cache if isinstance(kv_cache, CompressingManager) else None
    replies, used_pages = [list[int]() for _ in questions], list[int]()

    def drain() -> None:
        while step_loop.has_work:
            deltas = step_loop.step()
            if deltas and scheduler.stats().running == len(questions):
                used_pages.append(kv_cache.pool.used_pages)
            for delta in deltas:
                if delta.finish and delta.finish.reason != "length":
                    raise click.ClickException(f"a request ended with {delta.finish.reason!r}")
                replies[int(delta.request_id)] += [token.id for token in delta.tokens]

    before_s = compressing.compactions_s if compressing else 0.0
    for number, question in enumerate(questions):
        namespace = () if compressing else (str(number),)
        sampling = SamplingParams(reply_tokens, 0)
        if scheduler.add(EngineRequest(str(number), "tenant", question.prompt, sampling, namespace, _FIRST_TOKENS)):
            raise click.ClickException("a request was refused; --context may be too long for the KV cache")
        drain()
    compression_s = compressing.compactions_s - before_s if compressing else 0.0

    used_pages.clear()
    for number in range(len(questions)):
        scheduler.grant(str(number), reply_tokens)
    began_s = time.perf_counter()
    drain()
    decode_s = time.perf_counter() - began_s
    if scheduler.stats().preemptions:
        raise click.ClickException("the KV cache does not hold all the questions at once; lower --context")
    answers = (tokenizer.decode(reply[:ANSWER_TOKENS]) for reply in replies)
    return _Run(
        found=sum(question.number in answer for question, answer in zip(questions, answers, strict=True)),
        kv_bytes=statistics.fmean(used_pages) * parts.runner.model.cache.layout.page_bytes / len(questions),
        tokens_per_s=len(questions) * (reply_tokens - _FIRST_TOKENS) / decode_s,
        prompt_compression_s=compression_s / len(questions),
    )


@click.command(context_settings={"show_default": True})
@model_argument
@click.option("--context", type=click.IntRange(min=256), default=2048, help="Tokens in each prompt.")
@click.option("--reply-tokens", type=click.IntRange(min=ANSWER_TOKENS), default=130, help="Tokens in each reply.")
@click.option("--haystacks", type=click.IntRange(min=1), default=1, help="Texts to search, with 10 numbers in each.")
@click.option("--questions", type=click.IntRange(1, 10), default=10, help="Numbers that are asked for in each text.")
def compression(model: str, context: int, reply_tokens: int, haystacks: int, questions: int) -> None:
    """KV memory, decoding speed and planted numbers found, keeping all, a half and a quarter of the context."""
    with closing(load_encoder(find_model(model, weights=True), 1)) as encoder:
        tokenizer = encoder.tokenizer
    texts = [planted_questions(tokenizer, context + ANSWER_TOKENS, seed)[:questions] for seed in range(haystacks)]
    click.echo(f"{questions} sequences at once, with prompts of about {context} tokens and replies of {reply_tokens}")
    click.echo("| Method | Tokens kept | KV MiB a sequence | Tokens/s | Numbers found | Seconds to compress a prompt |")
    click.echo("|---|---|---|---|---|---|")
    setups = [("off", None), *((method, context // share) for method in ("snapkv", "h2o") for share in (2, 4))]
    for method, kept_tokens in setups:
        flags = {"kv_compression": method, "kv_compression_tokens": kept_tokens}
        with engine(model, speculative="off", max_num_seqs=questions, **flags) as parts:
            runs = [_ask(parts, tokenizer, text, reply_tokens) for text in texts]
        found, kv_bytes, tokens_per_s, compression_s = map(statistics.fmean, zip(*runs, strict=True))
        click.echo(
            f"| {method} | {kept_tokens or 'all'} | {kv_bytes / 2**20:.2f} | {tokens_per_s:.0f} "
            f"| {found * haystacks:.0f} of {questions * haystacks} | {compression_s:.2f} |"
        )
