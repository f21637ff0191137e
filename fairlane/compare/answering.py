"""Answers a batch file's lines as live requests, through the server's own adapters and pipeline."""

import asyncio
import dataclasses
import time
from array import array
from collections.abc import Callable, Sequence
from contextlib import aclosing, closing
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace
from tqdm import tqdm

from fairlane.batches.lines import Line, read_lines
from fairlane.compare.records import Answer, Choice
from fairlane.engine_api import Delta, EngineRequest, Submission
from fairlane.errors import StartupError
from fairlane.gateway.app import Gateway
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.lifecycle import running
from fairlane.gateway.observability.request_stats import RequestStats
from fairlane.gateway.openai.adapter.call import parse_call
from fairlane.gateway.openai.pooling.calls import POOLING_PARSERS
from fairlane.gateway.openai.responses.protocol import RESPONSES_PATH
from fairlane.gateway.pipeline.engine_client import EngineClient
from fairlane.gateway.pipeline.events import ChoiceDelta, Output
from fairlane.gateway.pipeline.request import GenerationRequest, RequestContext
from fairlane.tenancy.records import Tenant

_TENANT = Tenant("compare", 0)


class _Recorder(EngineClient):
    """Passes one request's choices on to the engine, and keeps their tokens."""

    def __init__(self, client: EngineClient) -> None:
        super().__init__(client.engine)
        self.stopped = client.stopped
        self.choices: dict[str, Choice] = {}
        self.first_token_at_s: float | None = None
        self._client = client

    def submit(self, requests: Sequence[Submission], receiver: Callable[[Delta], None]) -> None:
        def receive(delta: Delta) -> None:
            self.first_token_at_s = self.first_token_at_s or time.monotonic()
            self.choices[delta.request_id].tokens.extend(token.id for token in delta.tokens)
            receiver(delta)

        self.choices |= {
            request.id: Choice(array("i", request.prompt)) for request in requests if isinstance(request, EngineRequest)
        }
        self._client.submit(requests, receive)


async def answer_lines(gateway: Gateway, source: Path, progress: "tqdm[Any]") -> list[Answer]:
    """As many at a time as the engine runs together, so that no request's times include a wait in the queue."""
    await gateway.directory.add_tenant(_TENANT)
    lines = ((number, line) for number, line in read_lines(source) if isinstance(line, Line))
    answers: list[Answer] = []

    async def work() -> None:
        for number, line in lines:
            if not gateway.state.engine.healthy:
                return
            answers.append(await _answer(gateway, number, line))
            progress.update()

    async with running(gateway):
        await asyncio.gather(*(work() for _ in range(gateway.settings.max_num_seqs or 1)))
        if not gateway.state.engine.healthy:
            raise StartupError("the engine stopped; its log is above")
    return sorted(answers, key=lambda answer: answer.line)


async def _answer(gateway: Gateway, number: int, line: Line) -> Answer:
    if line.url in POOLING_PARSERS:
        return Answer(number, line.custom_id_text, error=f"Only generated text is compared, and not {line.url}.")
    began_s, body = time.monotonic(), _for_model(line.body, gateway.catalogue.default_name())
    stats = RequestStats("POST", line.url, tenant=_TENANT.id)
    context = RequestContext(stats=stats, tenant=_TENANT, key_id="", tier="default", aborted=asyncio.Event())
    responses, recorder = (
        dataclasses.replace(gateway.line_dependencies.responses, may_store=False),
        _Recorder(gateway.engine_client),
    )
    pipeline, outputs = dataclasses.replace(gateway.pipeline, engine_client=recorder), dict[int, ChoiceDelta]()
    try:
        call = responses.parse(body) if line.url == RESPONSES_PATH else parse_call(line.url, body)
        request, reply = await call.open(context)
        with closing(reply):
            async with aclosing(pipeline.generate(_repeatable(request, number), context)) as events:
                async for event in events:
                    for delta in event.deltas if isinstance(event, Output) else ():
                        outputs.setdefault(delta.index, ChoiceDelta(delta.index)).extend(delta)
    except GatewayError as error:
        return Answer(number, line.custom_id_text, error=error.message)
    choices = list(recorder.choices.values())
    for index, choice in enumerate(choices):
        choice.text = _text(outputs.get(index, ChoiceDelta(index)))
        del choice.tokens[stats.longest_choice_tokens :]  # the engine may have run on past a stop string
    ended_s = time.monotonic()
    first_token_s = (recorder.first_token_at_s or ended_s) - began_s
    return Answer(number, line.custom_id_text, choices, None, first_token_s, ended_s - began_s)


def _for_model(body: msgspec.Raw, model: str) -> bytes:
    try:
        return msgspec.json.encode(msgspec.json.decode(body, type=dict[str, msgspec.Raw]) | {"model": model})
    except msgspec.ValidationError:  # the adapter says what is wrong
        return bytes(body)


def _repeatable(request: GenerationRequest, number: int) -> GenerationRequest:
    """With the same random numbers in both configurations."""
    seed = number if request.sampling.seed is None else request.sampling.seed
    return replace(request, sampling=replace(request.sampling, seed=seed))


def _text(output: ChoiceDelta) -> str:
    reasoning = [f"[reasoning] {output.reasoning}"] if output.reasoning else []
    calls = [f"[tool call] {call.name} {call.arguments}" for call in output.tool_calls.values()]
    return "\n".join([*reasoning, *filter(None, [output.text]), *calls])
