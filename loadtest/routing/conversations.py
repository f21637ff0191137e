"""One tenant's conversations, in the four APIs by turns: how much is cached, and how evenly the replicas work."""

import asyncio
import random
from dataclasses import dataclass
from typing import Any, NamedTuple

import click

from fairlane.bench.targets import Target, read_metric
from fairlane.bench.words import some_words
from loadtest.routing.fleet import Fleet

ROUTES = ("chat/completions", "completions", "responses", "messages")


@dataclass(frozen=True)
class Traffic:
    conversations: int
    clients: int
    turns: int
    system_tokens: int  # of a system prompt that all conversations share
    input_tokens: int
    output_tokens: int
    think_seconds: float  # the mean pause before a turn. With none, it would take the place that the last has just left


class Counts(NamedTuple):
    """One replica's, by its own metrics."""

    requests: float
    prompt_tokens: float
    cached_tokens: float
    output_tokens: float

    @property
    def service(self) -> float:
        return self.prompt_tokens - self.cached_tokens + 2 * self.output_tokens


async def run(fleet: Fleet, front: Target, traffic: Traffic, seed: str) -> list[Counts]:
    system = some_words(random.Random(seed), traffic.system_tokens)
    numbers = iter(range(traffic.conversations))

    async def client() -> None:
        for number in numbers:
            rng = random.Random(f"{seed} {number}")
            route = ROUTES[number % len(ROUTES)]
            texts: list[str] = []
            reply: dict[str, Any] = {}
            for _ in range(traffic.turns):
                await asyncio.sleep(rng.expovariate(1) * traffic.think_seconds)
                texts.append(some_words(rng, traffic.input_tokens))
                body = _body(route, system, texts, reply.get("id"), traffic.output_tokens)
                reply = await _post(fleet, front, route, body)
                texts.append(_text(route, reply) or ".")

    before = await _read_counts(fleet)
    async with asyncio.TaskGroup() as clients:
        for _ in range(traffic.clients):
            clients.create_task(client())
    after = await _read_counts(fleet)
    return [Counts(*map(float.__sub__, new, old)) for new, old in zip(after, before, strict=True)]


def render(results: dict[str, list[Counts]]) -> str:
    """The first result is one server's."""
    lines = [
        "| Target | Prompt tokens cached | Of one server's | Requests by replica | Service by replica | Furthest from the mean |",  # noqa: E501
        "|---" * 6 + "|",
    ]
    alone = hit_rate(next(iter(results.values())))
    for name, counts in results.items():
        service = [each.service for each in counts]
        cells = (
            name,
            f"{hit_rate(counts):.1%}",
            f"{hit_rate(counts) / alone:.1%}" if alone else "",
            ", ".join(f"{each.requests:.0f}" for each in counts),
            ", ".join(f"{each:.0f}" for each in service),
            f"{max(abs(each * len(service) / sum(service) - 1) for each in service):.1%}",
        )
        lines.append(f"| {' | '.join(cells)} |")
    return "\n".join(lines)


def hit_rate(counts: list[Counts]) -> float:
    return sum(each.cached_tokens for each in counts) / sum(each.prompt_tokens for each in counts)


def _body(route: str, system: str, texts: list[str], previous_id: str | None, max_tokens: int) -> dict[str, Any]:
    """As a client that knows nothing of the router writes it."""
    messages = [{"role": "assistant" if index % 2 else "user", "content": text} for index, text in enumerate(texts)]
    match route:
        case "completions":
            return {"prompt": system + "".join(texts), "max_tokens": max_tokens}
        case "responses":
            chained = {"input": texts[-1], "previous_response_id": previous_id}
            return {"instructions": system or None, **chained, "max_output_tokens": max_tokens}
        case "messages":
            return {"messages": messages, "max_tokens": max_tokens} | ({"system": system} if system else {})
        case _:
            opening = [{"role": "system", "content": system}] if system else []
            return {"messages": opening + messages, "max_tokens": max_tokens}


def _text(route: str, reply: dict[str, Any]) -> str:
    match route:
        case "completions":
            return str(reply["choices"][0]["text"])
        case "responses":
            return ""  # the server has it
        case "messages":
            return "".join(block["text"] for block in reply["content"])
        case _:
            return str(reply["choices"][0]["message"]["content"] or "")


async def _post(fleet: Fleet, front: Target, route: str, body: dict[str, Any]) -> dict[str, Any]:
    body = {"model": fleet.model, "temperature": 0} | body
    async with fleet.session.post(f"{front.url}/{route}", json=body, headers=front.headers) as response:
        if not response.ok:
            raise click.ClickException(f"/v1/{route} answered {response.status}: {await response.text()}")
        return dict(await response.json())


async def _read_counts(fleet: Fleet) -> list[list[float]]:
    names = ("requests", "prompt_tokens", "prefix_cache_hits", "generation_tokens")
    return [
        [float(await read_metric(fleet.session, replica, f"fairlane:{name}_total")) for name in names]
        for replica in fleet.replicas
    ]
