"""One soak: four tenants' clients, chores and batches, beside one flood after another, with kills early on."""

import asyncio
import itertools
import random
import socket
import time
from collections.abc import Sequence
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from typing import Any
from urllib.parse import quote

import aiohttp
import click

from fairlane.bench.floods.process import flooding
from fairlane.bench.soak import checks, chores, clients, money_checks, replay, webhooks
from fairlane.bench.soak.accounts import LIMITS, Account, delete_if_up
from fairlane.bench.soak.caller import Caller, Kind, Models, UnexpectedReply
from fairlane.bench.soak.catalogue import choose_models
from fairlane.bench.soak.checks import Check, Record
from fairlane.bench.soak.observations import Observations
from fairlane.bench.targets import Target, call_admin, kill_and_restart, prepare, read_metric
from fairlane.bench.traces import Replay

_FLOOD_CYCLES = 6  # through every kind, so that each third of the run has the same floods
_MIN_FLOOD_S = 2
_MAX_SAMPLE_S = 5
_CHORES = 500  # at most, for each tenant, and as many batches. A tenant may make only 10,000 keys and batches
_TOP_UPS = 200  # about as many as each account gets
_MAX_DRY_S = 1  # for which an account stays out of money
_DRAIN_S = 30
_DAY_S = 86_400


@dataclass(frozen=True)
class Plan:
    duration_s: float
    clients: int
    kills: int
    floods: Sequence[str]
    seed: str
    shapes: str | None = None
    replay: Replay | None = None


@dataclass(frozen=True)
class Outcome:
    facts: dict[str, Any]
    checks: list[Check]
    left_out: list[str]  # what was not covered, and why
    observed: Observations


async def run_soak(target: Target, plan: Plan) -> Outcome:
    connector = aiohttp.TCPConnector(limit=0, socket_factory=_small_socket)
    async with aiohttp.ClientSession(connector=connector, read_bufsize=16 << 10) as session, AsyncExitStack() as stack:
        limits = [*LIMITS, None] if plan.replay else LIMITS  # the trace has a tenant of its own
        facts = await prepare(session, target, None, len(limits))
        if not target.tenant_ids:
            raise click.ClickException("the soak needs a Fairlane server that has its admin routes on its main port")
        run = _Soak(session, target, plan, list(map(Account, target.tenant_ids, limits)))
        await run.set_up(stack)
        try:
            await run.send()
            await run.drain()
            results = await run.check()
        except* (aiohttp.ClientError, TimeoutError, click.ClickException) as errors:
            # The minutes before a server died are the ones that most need their plot.
            stopped = f"the soak stopped after {run.observed.elapsed_s / 60:.1f} minutes"
            results = [(False, f"{stopped}: {describe_failure(target, errors.exceptions[0])}")]
        return Outcome(facts, results, run.left_out, run.observed)


def describe_failure(target: Target, error: BaseException) -> str:
    if isinstance(error, click.ClickException):
        return error.message
    log = f" Its last output:\n{target.last_output()}" if target.process else ""
    return f"a call to the server failed: {str(error) or 'it timed out'}.{log}"


def _small_socket(address: Any) -> socket.socket:
    """With the usual buffer, the kernel would hide a slow reader from the server."""
    made = socket.socket(*address[:3])
    made.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    return made


class _Dealer:
    """Deals a deck in a new order each time through, so that even a short run has every kind."""

    def __init__(self, deck: Sequence[Kind], rng: random.Random) -> None:
        self._deck = deck
        self._rng = rng
        self._left: list[Kind] = []

    async def deal_to(self, caller: Caller) -> None:
        """A kind that is refused for lack of money goes to the next caller."""
        self._left = self._left or self._rng.sample(self._deck, len(self._deck))
        kind = self._left.pop()
        if not await caller.attempt(kind) and kind not in self._left:
            self._left.append(kind)


class _Soak:
    def __init__(self, session: aiohttp.ClientSession, target: Target, plan: Plan, accounts: list[Account]) -> None:
        self._session = session
        self._target = target
        self._plan = plan
        self._accounts = accounts
        self._name = target.tenant_ids[0].rpartition("-")[0]  # with which each of its tenants' ids begins
        self._admin = partial(call_admin, session, target)
        self._began_at = int(time.time())
        self._models: Models
        self._cursor = ""  # of the ledger's last record before the soak
        self._reached: set[str] | None = None  # the tenants of `limit.reached` webhooks
        self._flood_tenants: list[str] = []
        self._generated_tokens = 0.0  # by the processes that were killed
        self.left_out: list[str] = []
        self.observed = Observations()

    async def set_up(self, stack: AsyncExitStack) -> None:
        for record in (await self._admin("GET", "/admin/ledger?order=desc&limit=1"))["data"]:
            self._cursor = record["cursor"]
        for account in self._accounts:
            await account.open(self._admin)
        async with self._session.get(f"{self._target.url}/models", headers=self._accounts[0].headers) as reply:
            listed = (await reply.json())["data"]
        self._models, self.left_out = choose_models(listed, self._name, self._plan.shapes)
        self._require_room_for_trace(next(each for each in listed if each["id"] == self._models.text))
        alias_path = f"/admin/aliases/{self._models.alias}"
        await self._admin("PUT", alias_path, {"targets": [{"model": self._models.text, "weight": 1}]})
        stack.push_async_callback(delete_if_up, self._admin, alias_path)
        await self._upload_adapters()
        if self._target.is_on_loopback:
            self._reached = await stack.enter_async_context(webhooks.receiving(self._admin))
        else:
            self.left_out.append("webhooks: the server is on another machine")
        if not self._plan.kills:
            self.left_out.append("kills: " + ("--kills is 0" if self._target.process else "the target is a URL"))

    async def send(self) -> None:
        plan = self._plan
        self.observed.began_s = time.monotonic()
        self.observed.is_up.set()
        rng = random.Random(plan.seed)
        requests = _Dealer(clients.deck(self._models), rng)
        errands = _Dealer(chores.deck(self._models), rng)
        pause_s = max(plan.duration_s / _CHORES, self._dry_s)
        accounts = self._accounts[: len(LIMITS)]
        async with asyncio.TaskGroup() as tasks:
            for number, account in zip(range(plan.clients), itertools.cycle(accounts)):
                tasks.create_task(self._repeat(self._caller(account, number), requests))
            for account in accounts:
                tasks.create_task(self._repeat(self._caller(account, "chores"), errands, pause_s))
                tasks.create_task(self._run_batches(self._caller(account, "batch"), pause_s))
                if account.limit:
                    tasks.create_task(self._top_up(self._caller(account, "payments")))
            if plan.replay:
                caller = self._caller(self._accounts[-1], replay.KIND)
                tasks.create_task(replay.replay_trace(caller, plan.replay, plan.duration_s))
            tasks.create_task(self._sample_memory())
            await self._flood_and_kill()

    async def drain(self) -> None:
        """Waits for the requests that clients have left behind, and for the last webhooks."""
        drain_by_s = time.monotonic() + _DRAIN_S
        while time.monotonic() < drain_by_s:
            await asyncio.sleep(0.5)
            tenants = (await self._admin("GET", "/admin/tenants?used=true"))["data"]
            is_notified = self._reached is None or self._ran_out <= self._reached
            if is_notified and not any(tenant["used"]["open"] for tenant in tenants):
                break

    async def check(self) -> list[Check]:
        get = partial(self._admin, "GET")
        observed = self.observed
        records = await self._records()
        own = [record for record in records if record["tenant"] in self._target.tenant_ids]
        tenants = [*self._target.tenant_ids, *self._flood_tenants]
        reported = {tenant: await get(f"/admin/tenants/{tenant}/usage") for tenant in tenants}
        return [
            checks.clients(observed, self._kinds),
            checks.memory(observed.resident_bytes, self._plan.duration_s),
            checks.pages(await get("/admin/pages")),
            *checks.ledger(observed, own, self._generated_tokens + await self._read_generated_tokens()),
            checks.retries(observed, own),
            checks.totals(records, reported),
            *money_checks.all_checks([await self._books(account, own) for account in self._accounts]),
            *([] if self._reached is None else [checks.webhooks(self._ran_out, self._reached)]),
        ]

    @property
    def _kinds(self) -> list[str]:
        kinds = [kind.__name__ for kind in (*clients.deck(self._models), *chores.deck(self._models), chores.batch)]
        return [*kinds, replay.KIND] if self._plan.replay else kinds

    @property
    def _progress(self) -> float:
        return self.observed.elapsed_s / self._plan.duration_s

    @property
    def _dry_s(self) -> float:
        return min(_MAX_DRY_S, self._plan.duration_s / 60)

    @property
    def _ran_out(self) -> set[str]:
        return {account.id for account in self._accounts if account.times_run_out}

    def _caller(self, account: Account, name: object) -> Caller:
        rng = random.Random(f"{self._plan.seed} {account.limit} {name}")
        return Caller(self._session, self._target, account, self._models, self.observed, rng)

    def _require_room_for_trace(self, model: dict[str, Any]) -> None:
        if self._plan.replay and self._plan.replay.longest_tokens > model["max_model_len"]:
            raise click.UsageError(
                f"the trace has a request of {self._plan.replay.longest_tokens} tokens, and the context of "
                f"{model['id']} is {model['max_model_len']}; lower --context-tokens or --size-scale"
            )

    async def _upload_adapters(self) -> None:
        try:
            for account, name in itertools.product(self._accounts[: len(LIMITS)], self._models.adapters):
                await chores.upload_adapter(self._caller(account, name), name)
        except UnexpectedReply as error:
            self.left_out.append(f"adapters: the server refused one that was made for a Llama's shape: {error}")
            self._models = replace(self._models, adapters=())

    async def _repeat(self, caller: Caller, dealer: _Dealer, pause_s: float = 0) -> None:
        while self._progress < 1:
            await dealer.deal_to(caller)
            await asyncio.sleep(pause_s)

    async def _run_batches(self, caller: Caller, pause_s: float) -> None:
        """A waiting batch keeps part of an allowance reserved, so an account must run out between two batches."""
        account = caller.account
        times_run_out = 0
        while self._progress < 1:
            if not account.limit or account.times_run_out > times_run_out:
                await caller.attempt(chores.batch)
                times_run_out = account.times_run_out
            await asyncio.sleep(pause_s)

    async def _top_up(self, caller: Caller) -> None:
        def admin(*call: Any) -> Any:
            return caller.despite_kills(lambda: self._admin(*call))

        pace_s = max(self._plan.duration_s / _TOP_UPS, 5 * self._dry_s)
        while self._progress < 1:
            topped_up_s = self.observed.elapsed_s
            with suppress(TimeoutError):
                await asyncio.wait_for(caller.account.needs_top_up.wait(), self._plan.duration_s - topped_up_s)
            if caller.account.needs_top_up.is_set():
                is_early = self.observed.elapsed_s - topped_up_s < pace_s
                await asyncio.sleep(self._dry_s)
                await caller.account.top_up(admin, is_early=is_early)

    async def _sample_memory(self) -> None:
        caller = self._caller(self._accounts[0], "memory")
        read = partial(read_metric, self._session, self._target, "process_resident_memory_bytes")
        while self._progress < 1:
            resident_bytes = await caller.despite_kills(read)
            self.observed.resident_bytes.append((self.observed.elapsed_s, resident_bytes))
            await asyncio.sleep(min(_MAX_SAMPLE_S, self._plan.duration_s / 60))

    async def _flood_and_kill(self) -> None:
        plan = self._plan
        observed = self.observed
        flood_s = max(_MIN_FLOOD_S, plan.duration_s / _FLOOD_CYCLES / len(plan.floods))
        for number, kind in enumerate(itertools.cycle(plan.floods)):
            if self._progress >= 1:
                return
            seed = f"{plan.seed} {number}"
            async with flooding(self._session, self._target, self._models.text, kind, seed, prepared=False) as flood:
                self._flood_tenants.append(flood.tenant_id)
                ends_s = min(observed.elapsed_s + flood_s, plan.duration_s)
                while observed.kills < plan.kills and self._next_kill_s <= ends_s:
                    await asyncio.sleep(self._next_kill_s - observed.elapsed_s)
                    await self._kill()
                await asyncio.sleep(ends_s - observed.elapsed_s)
            memory = f"{observed.resident_bytes[-1][1] / 2**20:.1f} MiB" if observed.resident_bytes else "no memory yet"
            figures = f"{observed.kinds.total()} requests, {observed.faults.total()} faults, {memory}"
            click.echo(f"{min(self._progress, 1):.0%}: {figures}; {kind} got {dict(flood.replies)}", err=True)

    @property
    def _next_kill_s(self) -> float:
        return self._plan.duration_s / 3 * (self.observed.kills + 1) / (self._plan.kills + 1)

    async def _kill(self) -> None:
        observed = self.observed
        async with observed.no_kill:
            self._generated_tokens += await self._read_generated_tokens()
            observed.kills_s.append(observed.elapsed_s)
            observed.is_up.clear()
            await kill_and_restart(self._session, self._target)
            observed.is_up.set()

    async def _read_generated_tokens(self) -> float:
        label = f'tenant="{self._name}'
        return await read_metric(self._session, self._target, "fairlane:generation_tokens_total", label)

    async def _records(self) -> list[Record]:
        found: list[Record] = []
        after = self._cursor
        while (page := await self._admin("GET", f"/admin/ledger?after={quote(after)}"))["data"]:
            found += page["data"]
            after = page["next"]
        return found

    async def _books(self, account: Account, records: Sequence[Record]) -> money_checks.Books:
        period = f"from={self._began_at - _DAY_S}&to={int(time.time()) + _DAY_S}"  # the server's clock may differ
        return money_checks.Books(
            account,
            [record for record in records if record["tenant"] == account.id],
            invoice=await self._admin("GET", f"{account.path}/invoice?{period}"),
            credits=await self._admin("GET", f"{account.path}/credits"),
            used=(await self._admin("GET", f"{account.path}?used=true"))["used"],
            today=datetime.now(UTC).date().isoformat(),
        )
