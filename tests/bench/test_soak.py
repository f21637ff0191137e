"""`fairlane soak`: a short run on the scripted model, and that each check can fail."""

import json
import random
import re
import time
from decimal import Decimal

import pytest
from click.testing import CliRunner

from fairlane.bench.adapter_files import _projections
from fairlane.bench.soak import checks, money_checks, run, timeline
from fairlane.bench.soak.accounts import BALANCE, SPEND_PER_DAY, SPEND_PER_MONTH, Account, TopUp
from fairlane.bench.soak.catalogue import choose_models
from fairlane.bench.soak.observations import Latency, Observations, Usage
from fairlane.cli.soak import soak

SHAPES = {"hidden_size": 16, "intermediate_size": 24, "num_attention_heads": 2, "num_hidden_layers": 1}
TRACE = "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01 00:00:00,40,6\n2024-01-01 00:00:00.4,3000,2\n"
COST = Decimal("0.00001491105")  # of `record()`: (6 * 1.37 + 4 * 0.1103 + 2 * 4.19) / 10**6, less 12.5%


def invoke(live, *arguments):
    given = [live.url, "--admin-key", live.admin_key, *arguments]
    return CliRunner().invoke(soak, list(map(str, given)), catch_exceptions=False)


@pytest.fixture
def patient_clock(monkeypatch):
    """A soak's clock stops short of its end until every kind has gone through and every limit has run out."""
    plain_send = run._Soak.send

    async def send(soak):
        def elapsed_s(observed):
            real_s = time.monotonic() - observed.began_s
            has_run_out = all(account.times_run_out for account in soak._accounts if account.limit)
            is_covered = has_run_out and set(soak._kinds) <= set(observed.kinds)
            return real_s if is_covered or observed.faults else min(real_s, 0.9 * soak._plan.duration_s)

        monkeypatch.setattr(Observations, "elapsed_s", property(elapsed_s))
        await plain_send(soak)

    monkeypatch.setattr(run._Soak, "send", send)


@pytest.mark.long
@pytest.mark.usefixtures("patient_clock")
def test_a_short_soak_meets_every_kind_of_client_and_the_ledger_and_the_money_agree(tmp_path, start, monkeypatch):
    monkeypatch.setattr(random.Random, "uniform", lambda self, low, high: 0.01 * self.random())
    live = start(adapter_targets=_projections(SHAPES), rows=16)
    (tmp_path / "config.json").write_text(json.dumps(SHAPES))
    (trace := tmp_path / "trace.csv").write_text(TRACE)
    replay = ["--trace", trace, "--context-tokens", 100]
    result = invoke(live, "--minutes", 0.1, "--shapes", tmp_path, *replay, "--html", page := tmp_path / "page.html")
    others = [text for text in result.stdout.splitlines() if not text.startswith("ok") and "memory" not in text]
    assert [text.partition(":")[0] for text in others] == ["skip  embeddings", "skip  rerank", "skip  kills"], (
        result.output
    )
    assert re.search(r"\d+ adapters, .* \d+ trace, ", result.stdout)
    assert any(record["adapter"] for record in live.records())
    assert page.read_text().count("<svg") == 2
    assert "trace p99" in page.read_text()
    assert live.admin("GET", "/aliases").json["data"] == []
    assert live.admin("GET", "/webhooks").json["data"] == []


@pytest.mark.parametrize(
    ("text", "cause"),
    [(TRACE, "a request of 3002 tokens"), (TRACE.replace("00.4", "00"), "all its requests have the same time")],
)
def test_a_trace_that_cannot_be_replayed_is_refused(tmp_path, live, text, cause):
    (trace := tmp_path / "trace.csv").write_text(text)
    result = invoke(live, "--trace", trace)
    assert result.exit_code == 2
    assert cause in result.output


def test_a_server_that_stops_fails_the_soak_and_still_gets_its_page(tmp_path, live, monkeypatch):
    read_metric = run.read_metric

    async def read_and_stop(*arguments):
        value = await read_metric(*arguments)
        live.state.stopping = True
        return value

    monkeypatch.setattr(run, "read_metric", read_and_stop)
    monkeypatch.setattr(run, "_MAX_SAMPLE_S", 0.05)
    result = invoke(live, "--flood", "none", "--html", page := tmp_path / "page.html")
    assert result.exit_code == 1
    assert "FAIL  the soak stopped after" in result.stdout
    assert page.read_text().count("<svg") == 2


def test_models_are_chosen_by_task_and_what_is_missing_is_named():
    tasks = {"e": "embed", "t": "generate", "u": "generate"}
    listed = [{"id": name, "task": task, "takes_adapters": False} for name, task in tasks.items()]
    models, left_out = choose_models(listed, "alias", None)
    assert (models.text, models.embed, models.rerank, models.adapters) == ("t", "e", None, ())
    assert [text.partition(":")[0] for text in left_out] == ["rerank", "adapters"]


def record(request_id="a", **changes):
    tokens = {"prompt_tokens": 10, "cached_tokens": 4, "completion_tokens": 2}
    labels = {"tenant": "t", "tier": "default", "outcome": "completed", "adapter": None, "client_request_id": None}
    return {"request_id": request_id, "cost": str(COST), "finished_at": "2027-01-01T10:00"} | tokens | labels | changes


@pytest.mark.parametrize(
    ("completed", "hung_up", "others", "generated_tokens", "failing"),
    [
        ({}, {}, [], 9, []),
        ({}, {}, [record("c", outcome="correction", completion_tokens=0)], 9, []),
        ({"completion_tokens": 1}, {}, [], 9, [0]),
        ({"cached_tokens": 0}, {}, [], 9, [0]),
        ({"adapter": "tuned"}, {}, [], 9, [0]),
        ({}, {"completion_tokens": 4}, [], 9, [1]),
        ({}, {}, [], 8, [2]),
        ({}, {}, [record("c", completion_tokens=0)], 9, [3]),
    ],
)
def test_each_check_of_the_ledger_can_fail(completed, hung_up, others, generated_tokens, failing):
    observed = Observations(completed={"a": Usage(10, 4, 2)}, hung_up={"b": (5, 9)})
    records = [record("a", **completed), record("b", completion_tokens=7) | hung_up, *others]
    verdicts = checks.ledger(observed, records, generated_tokens)
    assert [number for number, (passed, _) in enumerate(verdicts) if not passed] == failing


def test_each_other_check_can_fail():
    assert checks.memory(list(enumerate([1, 100, 101])), 3)[0]
    assert not checks.memory(list(enumerate([100, 100, 103])), 3)[0]
    assert not checks.memory([(0, 100), (2, 100)], 3)[0]
    reports = [{"t": record(requests=1) | wrong} for wrong in ({}, {"requests": 2}, {"prompt_tokens": 2})]
    assert [checks.totals([record()], reported)[0] for reported in reports] == [True, False, False]
    assert not checks.pages({"balanced": True, "fault": None, "kv_used_tokens": 16})[0]
    keyed = Observations(idempotency_keys={"k"})
    bills = [record(client_request_id="k")] * 2
    assert [checks.retries(keyed, bills[:count])[0] for count in range(3)] == [False, True, False]
    assert not checks.webhooks({"t", "u"}, {"t"})[0]
    assert not checks.clients(Observations(), ["chat"])[0]


def failing_money_checks(limit=BALANCE, *, second=None, first_allowed=COST, ran_out=True, **statements):
    """An account runs out after one request, is topped up, and makes another."""
    top_up = TopUp(first_allowed, "2027-01-01T10:00", ran_out)
    account = Account("t", limit, allowed=3 * COST, top_ups=[top_up])
    records = [record(), record("b", finished_at="2027-01-01T11:00") | (second or {})]
    paid = 2 * COST if limit == BALANCE else 0
    right = {
        "invoice": {
            "total": 2 * COST,
            "paid_from_balance": paid,
            "due": 2 * COST - paid,
            "lines": [{"amount": COST}] * 2,
        },
        "credits": {"balance": COST, "data": [{"amount": COST}, {"amount": 2 * COST}]},
        "used": {"spend_today": 2 * COST, "spend_this_month": 2 * COST, "spend_held": "0", "open": 0},
    }
    stated = {name: document | statements.get(name, {}) for name, document in right.items()}
    books = money_checks.Books(account, records, today="2027-01-01", **stated)
    return [text.partition(":")[0] for passed, text in money_checks.all_checks([books]) if not passed]


@pytest.mark.parametrize(
    ("changes", "failing"),
    [
        ({}, []),
        ({"second": {"tier": "flex"}}, ["costs"]),
        ({"second": {"outcome": "correction"}}, ["costs"]),
        ({"invoice": {"due": "1e-24"}}, ["invoices"]),
        ({"invoice": {"lines": []}}, ["invoices"]),
        ({"used": {"spend_held": "0.1"}}, ["meters"]),
        ({"used": {"spend_today": COST}}, ["meters"]),
        ({"credits": {"balance": COST + Decimal("1e-24")}}, [BALANCE]),
        ({"credits": {"data": [{"amount": COST}] * 4}}, [BALANCE]),
        ({"ran_out": False}, [BALANCE]),
        ({"first_allowed": COST - Decimal("1e-24")}, [BALANCE]),
        ({"limit": SPEND_PER_MONTH, "second": {"finished_at": "2027-01-01T09:00"}}, [SPEND_PER_MONTH]),
        ({"limit": SPEND_PER_DAY, "second": {"finished_at": "2027-01-01T09:00"}}, [SPEND_PER_DAY]),
        ({"limit": SPEND_PER_DAY, "second": {"finished_at": "2026-12-31T23:00"}}, ["meters"]),
    ],
)
def test_each_check_of_money_can_fail(changes, failing):
    assert failing_money_checks(**changes) == failing


def test_samples_are_grouped_by_the_minute_and_a_minute_without_streams_is_left_empty():
    latencies = [Latency("trace", 5, 100, 10), Latency("trace", 59, 300, None), Latency("trace", 130, 50, 20)]
    observed = Observations(latencies=latencies, resident_bytes=[(1, 2**20), (2, 3 * 2**20), (70, 2**20)])
    assert timeline.table(timeline.by_minute(observed)).splitlines()[2:] == [
        "| 1 | 2 / 3 | 2 | 200 / 298 | 10 / 10 |",
        "| 2 | 1 / 1 | - | - / - | - / - |",
        "| 3 | - / - | 1 | 50 / 50 | 20 / 20 |",
    ]
