"""Asks each question twice with the same prompt: with a grammar, and as free text."""

import asyncio
import json
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import aiohttp
import click

from fairlane.bench.targets import Target

Json = dict[str, Any]

_CLIENTS = 16


@dataclass(frozen=True)
class Question:
    name: str
    constrained: Json  # a chat request
    free: Json  # a chat or text completion request
    is_right: Callable[[Any], bool]  # judges the JSON found in a reply


@dataclass(frozen=True)
class Answer:
    is_right: bool
    text: str
    prompt_tokens: int
    output_tokens: int


@dataclass(frozen=True)
class Pair:
    name: str
    constrained: Answer
    free: Answer


async def ask_all(
    session: aiohttp.ClientSession, target: Target, model: str, questions: Sequence[Question]
) -> list[Pair]:
    clients = asyncio.Semaphore(_CLIENTS)

    async def ask(question: Question, body: Json) -> Answer:
        url = target.url + ("/chat/completions" if "messages" in body else "/completions")
        async with session.post(url, json={"model": model, **body}, headers=target.headers) as response:
            if not response.ok:
                raise click.ClickException(f"{question.name}: HTTP {response.status}: {(await response.text())[:300]}")
            reply = await response.json()
        text = _text_of(reply["choices"][0])
        usage = reply["usage"]
        return Answer(question.is_right(first_json(text)), text, usage["prompt_tokens"], usage["completion_tokens"])

    async def ask_twice(question: Question) -> Pair:
        async with clients:
            pair = Pair(question.name, await ask(question, question.constrained), await ask(question, question.free))
        if (counts := (pair.constrained.prompt_tokens, pair.free.prompt_tokens))[0] != counts[1]:
            raise click.ClickException(
                f"{question.name}: the two prompts differ, with {counts[0]} and {counts[1]} tokens"
            )
        return pair

    return await asyncio.gather(*map(ask_twice, questions))


def first_json(text: str) -> Any:
    """The first object or array in a text, so that free text may have words and markup around it."""
    for start in re.finditer(r"[\[{]", text):
        with suppress(ValueError):
            return json.JSONDecoder().raw_decode(text, start.start())[0]
    return None


def _text_of(choice: Json) -> str:
    if calls := choice.get("message", {}).get("tool_calls"):
        functions = (call["function"] for call in calls)
        return "[" + ", ".join(f'{{"name": "{f["name"]}", "arguments": {f["arguments"]}}}' for f in functions) + "]"
    text: str = choice["text"] if "text" in choice else choice["message"]["content"]
    return text
