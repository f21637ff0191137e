"""Bills, and what happens to them when the store fails."""

import csv
import io
import threading
from concurrent.futures import ThreadPoolExecutor
from decimal import Decimal

import pytest

from fairlane.engine_api import MAX_DRAFT_TOKENS
from fairlane.gateway.errors import GatewayError
from fairlane.gateway.pipeline import credit
from fairlane.gateway.pipeline.structured_output import StructuredOutput
from fairlane.prices import Price
from fairlane.spreadsheet import csv_lines
from fairlane.tenancy import ledger_writer
from fairlane.tenancy.store_api import StoreUnavailable
from tests.support import wait_until
from tests.support.contract import error_of
from tests.support.live import CHAT, TEXT, read_until


def count_failures(live, monkeypatch):
    failures, settle = [], live.gateway.store.ledger.settle

    async def spy(*arguments):
        try:
            return await settle(*arguments)
        except StoreUnavailable:
            failures.append(arguments)
            raise

    monkeypatch.setattr(live.gateway.store.ledger, "settle", spy)
    return failures


def test_prices_are_recorded_by_tier_and_a_later_change_leaves_old_records_alone(redis_url, start):
    live = start(
        prices={
            "default": Price(Decimal("0.1"), Decimal("0.3"), Decimal("0.01")),
            "flex": Price(Decimal(0), Decimal(1)),
        }
    )
    ids = [
        live.post(TEXT, prompt=[7] * 40, service_tier=tier).headers["x-request-id"] for tier in ("auto", "auto", "flex")
    ]
    live.admin("PATCH", "/tenants/default", {"prices": {"default": {"input": 1000.1, "output": "0"}}})
    ids.append(live.post(TEXT, prompt=[7] * 40, service_tier="flex").headers["x-request-id"])
    costs = ["0.0000058", "0.00000292", "0.000006", "0.040004"]
    assert [(record["request_id"], record["cost"]) for record in live.records()] == list(zip(ids, costs, strict=True))
    usage = live.admin("GET", "/tenants/default/usage?group_by=tier&from=2020-01-01").json
    assert (usage["cost"], [(row["tier"], row["cost"]) for row in usage["data"]]) == (
        "0.04001872",
        [("default", "0.00000872"), ("flex", "0.04001")],
    )
    assert live.admin("GET", "/tenants/default/usage?to=2020-01-01T00:00:00Z").json["requests"] == 0
    exported = live.admin("GET", "/ledger?format=csv&tenant=default")
    assert [row["cost"] for row in csv.DictReader(io.StringIO(exported.text))] == costs
    assert live.admin("GET", f"/ledger?after={exported.headers['x-next-cursor']}").json["data"] == []


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", "\r=1", "  =1", '=a,"b"\n'])
def test_a_cell_that_looks_like_a_formula_stays_text(text):
    assert list(csv.reader(io.StringIO("".join(csv_lines(["a"], [{"a": text}])), newline=""))) == [["a"], ["'" + text]]


def test_neither_prompts_nor_replies_nor_keys_are_stored(live):
    live.say("Zanzibar")
    live.post(TEXT, prompt="Timbuktu", metadata={"place": "Kathmandu"})
    stored = b"".join(path.read_bytes() for path in live.folder.iterdir())
    assert (
        b"req_" in stored,
        [word for word in ("Zanzibar", "Timbuktu", "Kathmandu", live.key) if word.encode() in stored],
    ) == (True, [])


def test_while_the_store_is_down_new_work_gets_503_and_costs_nothing(outage, live):
    live.admin("PATCH", "/tenants/default", {"limits": {"max_concurrent": 1}})
    with outage():
        assert error_of(live.post(CHAT, stream=True), 503)["code"] == "store_unavailable"
    assert (live.runner.steps_begun, live.post(CHAT).status, len(live.ledger())) == (0, 200, 1)


def test_a_full_disk_is_a_503(live):
    writer = live.gateway.store.database.writer
    writer.execute(f"PRAGMA max_page_count = {writer.execute('PRAGMA page_count').fetchone()[0]}")
    live.execute(
        "CREATE TRIGGER filler AFTER INSERT ON leases BEGIN INSERT INTO audit VALUES (NULL, zeroblob(99999)); END"
    )
    assert error_of(live.post(CHAT), 503)["code"] == "store_unavailable"
    writer.execute("PRAGMA max_page_count = 1000000")
    assert live.post(CHAT).status == 200


def test_after_a_brief_failure_the_ledger_equals_what_clients_saw(outage, live, monkeypatch):
    failures = count_failures(live, monkeypatch)
    live.admin("PATCH", "/tenants/default", {"limits": {"max_concurrent": 8}})
    live.runner.hold()
    with ThreadPoolExecutor(8) as pool:
        replies = pool.map(lambda n: live.post(TEXT, max_tokens=n), range(1, 9))
        wait_until(lambda: len(live.gateway.engine_client._receivers) == 8)
        with outage():
            live.runner.let_go()
            wait_until(lambda: len(failures) >= 8)
        seen = {reply.headers["x-request-id"]: reply.json["usage"]["completion_tokens"] for reply in replies}
    assert sorted((record["request_id"], record["completion_tokens"]) for record in live.records()) == sorted(
        seen.items()
    )


def test_a_reply_whose_record_cannot_be_committed_ends_with_an_error_and_costs_nothing(outage, live, monkeypatch):
    monkeypatch.setattr(ledger_writer, "SETTLE_TIMEOUT_S", 2.8)
    near_the_end = threading.Event()
    live.runner.next_token = lambda output, sampling: (len(output) == 299 and near_the_end.wait(30) and 0) or 19556
    with live.connect(live.raw_request(TEXT, max_tokens=300, stream=True)) as connection:
        data = b""
        while data.count(b"Hello") < 299 - MAX_DRAFT_TOKENS:  # the rest may be in the step that is held
            data += connection.recv(65536)
        with outage():
            near_the_end.set()
            data = read_until(connection, b"store_unavailable")
    assert (b"length" in data, b"[DONE]" in data) == (False, False)
    wait_until(lambda: live.ledger() == [("failed", 0, 0)])  # it replaces a record that was written too late


def test_a_commit_that_worked_but_was_not_confirmed_is_not_made_twice(redis_url, live, monkeypatch):
    settle, calls = live.gateway.store.ledger.settle, []

    async def lose_the_first_answer(*arguments):
        calls.append(await settle(*arguments))
        if len(calls) == 1:
            raise StoreUnavailable
        return calls[-1]

    monkeypatch.setattr(live.gateway.store.ledger, "settle", lose_the_first_answer)
    assert (live.post(TEXT).status, calls, live.ledger()) == (200, [True, True], [("completed", 1, 6)])


def test_a_request_that_cannot_renew_stops_within_its_credit_and_before_its_lease_ends(outage, live, monkeypatch):
    assert credit.RENEW_EVERY_S < credit.GIVE_UP_AFTER_S < credit.LEASE_S
    monkeypatch.setattr(credit, "GIVE_UP_AFTER_S", 1.5)
    live.runner.hold()
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(live.post, TEXT, max_tokens=1000, ignore_eos=True)
        wait_until(lambda: live.runner.steps_begun)
        with outage():
            live.runner.let_go()
            assert error_of(reply.result(), 503)["code"] == "store_unavailable"
    assert (live.runner.computed_tokens, wait_until(live.ledger)) == (credit.MAX_CREDIT_TOKENS, [("failed", 0, 0)])


def test_a_tier_that_a_tenants_prices_leave_out_takes_the_servers(start):
    live = start(prices={"default": Price(Decimal(10**6), Decimal(0))})
    key = live.new_tenant("acme", prices={"flex": {"input": 0, "output": 0}})
    for tier in ("default", "flex"):
        live.post(TEXT, key=key, prompt=[5, 6, 7], service_tier=tier)
    assert [record["cost"] for record in live.records()] == ["3", "0"]


def test_a_redis_that_lost_its_data_is_an_outage_and_not_a_wrong_key(redis_server, start):
    live = start(redis_url=redis_server.url)
    redis_server.command("FLUSHALL")
    assert (live.post(TEXT).status, live.admin("POST", "/tenants", {"id": "new"}).status) == (503, 503)


@pytest.mark.parametrize(("status", "outcome"), [(400, "cancelled"), (500, "failed")])
def test_a_streamed_document_that_cannot_be_validated_is_billed_unless_the_fault_is_ours(
    live, monkeypatch, status, outcome
):
    async def fail(*_):
        raise GatewayError(status, "No verdict.", code="no_verdict")

    monkeypatch.setattr(StructuredOutput, "validate_output", fail)
    live.say('"Hello there, world!"')
    asked = {"type": "json_schema", "json_schema": {"name": "s", "strict": True, "schema": {"type": "string"}}}
    assert "no_verdict" in live.post(CHAT, stream=True, response_format=asked).text
    ((recorded, _, tokens),) = live.ledger()
    assert recorded == outcome
    assert (tokens > 0) == (status < 500)


@pytest.mark.parametrize("stream", [False, True])
def test_a_list_of_prompts_with_one_too_long_for_its_deadline_costs_nothing(live, stream):
    cost_model = live.scheduler.cost_model
    cost_model.token_s, cost_model.observe_idle = 0.1, lambda idle_s: None
    refused = live.post(TEXT, prompt=[[9], [9] * 1000, [8]], deadline_ms=30_000, stream=stream)
    assert error_of(refused, 429)["code"] == "deadline_exceeded"
    assert (live.ledger(), live.runner.computed_tokens) == ([], 0)
