"""Replicas with a scripted model, on one Redis. What needs whole processes is in test_replicated_servers."""

import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from unittest import mock

import pytest

from fairlane.bench.words import WORDS
from fairlane.gateway import replica_registry
from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, read, submit
from tests.support.haproxy import DEPLOY, haproxy
from tests.support.live import TEXT, read_until, serving


@pytest.fixture
def add_replica(tmp_path, smollm_encoder, redis_server, monkeypatch):
    monkeypatch.setattr(replica_registry, "_HEARTBEAT_EVERY_S", 0.1)
    started = []
    with ExitStack() as servers:

        def add(**settings):
            given = {"redis_url": redis_server.url, "files_dir": str(tmp_path / "shared")} | settings
            started.append(
                replica := servers.enter_context(serving(tmp_path / str(len(started)), smollm_encoder, **given))
            )
            replica.key = started[0].key
            return replica

        yield add


@pytest.fixture
def replicas(add_replica):
    return [add_replica() for _ in range(3)]


def test_a_key_works_everywhere_at_once_and_stops_everywhere_at_once(replicas):
    made = replicas[0].admin("POST", "/tenants/default/keys", {}).json
    assert [replica.post(TEXT, key=made["key"]).status for replica in replicas] == [200] * 3
    replicas[1].admin("DELETE", f"/tenants/default/keys/{made['id']}")
    assert [replica.post(TEXT, key=made["key"]).status for replica in replicas] == [401] * 3
    assert [len(replica.records()) for replica in replicas] == [3] * 3


def test_buckets_and_slots_are_shared(replicas):
    key = replicas[0].new_tenant("a", limits={"requests_per_minute": 2})
    assert [replica.post(TEXT, key=key).status for replica in replicas] == [200, 200, 429]
    replicas[0].admin("PATCH", "/tenants/default", {"limits": {"max_concurrent": 1}})
    replicas[0].runner.hold()
    with replicas[0].connect(replicas[0].raw_request(TEXT)):
        wait_until(lambda: replicas[0].engine._open_ids)
        assert replicas[2].post(TEXT).status == 429


def test_the_status_lists_live_replicas_and_names_their_drift(add_replica, tmp_path):
    first, second = add_replica(), add_replica()

    def status_with(count):
        return wait_until(lambda: len((now := first.admin("GET", "/status").json)["replicas"]) == count and now)

    status = status_with(2)
    assert {entry["url"] for entry in status["replicas"]} == {each.url.removesuffix("/v1") for each in (first, second)}
    assert {(e["version"], e["settings_hash"]) for e in status["replicas"]} == {
        (status["version"], status["settings_hash"])
    }
    assert status["drift"] == []
    odd = add_replica(max_choices=3, admin_key="another", files_dir=str(tmp_path / "its own"))
    status = status_with(3)
    assert (status["drift"], len({e["settings_hash"] for e in status["replicas"]})) == (
        ["admin_key", "files_dir", "max_choices"],
        2,
    )
    assert list(status["drift_values"]) == ["max_choices"]
    assert status["drift_values"]["max_choices"][odd.gateway.registry.id] == 3
    odd.stop()
    status_with(2)
    wait_until(lambda: first.admin("GET", "/status").json["drift"] == [])


def test_a_replica_that_cannot_read_its_folder_for_a_while_is_still_known_to_share_it(add_replica, monkeypatch):
    first, second = add_replica(), add_replica()
    wait_until(lambda: len(first.admin("GET", "/status").json["replicas"]) == 2)
    identity = mock.Mock(side_effect=OSError("Input/output error"))
    monkeypatch.setattr(second.gateway.registry._storage.folder, "identity", identity)
    wait_until(lambda: identity.call_count > 2)
    assert first.admin("GET", "/status").json["drift"] == []


def test_a_batch_is_run_by_one_replica_at_a_time_and_handed_on_at_a_stop(replicas):
    script = replicas[0].runner.next_token
    for replica in replicas:
        replica.runner.next_token = lambda *given: time.sleep(0.002) or script(*given)
    with replicas[0].sdk() as sdk:
        batch = submit(sdk, map(line, range(300)))
    wait_until(lambda: len(replicas[0].records()) > 120)
    (worker,) = (replica for replica in replicas if replica.runner.steps_begun)
    worker.stop()
    other = next(replica for replica in replicas if replica is not worker)
    with other.sdk() as sdk:
        answers = read(sdk, ended(sdk, batch).output_file_id)
    assert (len(answers), sum(bool(replica.runner.steps_begun) for replica in replicas)) == (300, 2)
    assert_billed_once(answers, other.records())


def test_across_a_restart_of_redis_no_completed_reply_is_missing(replicas, redis_server):
    completed, stop = {}, []

    def client(replica):
        while not stop:
            if (reply := replica.post(TEXT)).status == 200:
                completed[reply.headers["x-request-id"]] = reply.json["usage"]["completion_tokens"]
            else:
                assert reply.json["error"]["code"] == "store_unavailable"

    with ThreadPoolExecutor(9) as pool:
        clients = [pool.submit(client, replica) for replica in replicas * 3]
        try:
            wait_until(lambda: len(completed) > 50)
            redis_server.kill()
            time.sleep(0.5)
            before = len(completed)
            assert not replicas[0].admin("GET", "/status").json["store_answers"]
            redis_server.start()
            wait_until(lambda: len(completed) > before + 50)
        finally:
            stop.append(True)
    assert [each.result() for each in clients] == [None] * 9
    billed = [(r["request_id"], r["completion_tokens"]) for r in replicas[0].records() if r["outcome"] == "completed"]
    assert sorted(billed) == sorted(completed.items())


def hit_rate(front, name):
    """Twelve tenants converse at once, each with two keys in turn, which it sends in different headers."""

    def converse(number):
        keys = [
            front.new_tenant(tenant := f"{name}-{number}"),
            front.admin("POST", f"/tenants/{tenant}/keys", {}).json["key"],
        ]
        prompts = (" " + " ".join(WORDS[: 48 * turn]) for turn in range(1, 7))
        headers = [{"authorization": f"Bearer {keys[0]}"}, {"x-api-key": keys[1]}]
        return [
            front.call("POST", TEXT, front.body(TEXT, prompt=prompt), key="", headers=headers[turn % 2]).json["usage"]
            for turn, prompt in enumerate(prompts)
        ]

    with ThreadPoolExecutor(12) as pool:
        usages = [usage for each in pool.map(converse, range(12)) for usage in each]
    return sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) / sum(u["prompt_tokens"] for u in usages)


def test_haproxy_keeps_a_conversation_with_its_cache_where_round_robin_does_not(replicas, tmp_path):
    alone = hit_rate(replicas[0], "alone")
    with haproxy(replicas) as front:
        assert hit_rate(front, "hashed") >= 0.9 * alone
    assert all(replica.metric("requests_total") for replica in replicas)
    lines = [line for line in (DEPLOY / "haproxy.cfg").read_text().splitlines() if "use-server" not in line]
    (plain := tmp_path / "plain.cfg").write_text("\n".join([*lines, ""]).replace("leastconn", "roundrobin"))
    with haproxy(replicas, plain) as front:
        assert hit_rate(front, "turns") < 0.85 * alone


def test_haproxy_keeps_a_chain_of_stored_responses_with_its_cache(replicas):
    with haproxy(replicas) as front, front.sdk() as client:
        for number in range(8):
            earlier = client.responses.create(model=front.model, input=" ".join(WORDS[number : number + 48]))
            for _ in range(2):
                reply = client.responses.create(model=front.model, input="Go on. " * 9, previous_response_id=earlier.id)
                assert reply.usage.input_tokens_details.cached_tokens > earlier.usage.input_tokens - 16
                earlier = reply
    assert sum(1 for replica in replicas if replica.metric("requests_total")) > 1


def test_haproxy_spreads_a_flood_passes_each_token_on_at_once_and_passes_on_a_disconnect(replicas):
    for replica in replicas:
        replica.runner.hold()
    with haproxy(replicas) as front, ExitStack() as connections:
        first = connections.enter_context(front.connect(front.raw_request(TEXT, prompt="a" * 200, stream=True)))
        home = wait_until(lambda: next((replica for replica in replicas if replica.runner.steps_begun), None))
        for word in (b"Hello", b" there"):
            home.runner.gate.release()
            assert word in read_until(first, word)
        for _ in range(11):
            connections.enter_context(front.connect(front.raw_request(TEXT, prompt="a" * 200)))
        wait_until(lambda: sum(len(replica.engine._open_ids) for replica in replicas) == 12)
        assert len(home.engine._open_ids) == 8  # the first, and then 1.25 times the mean and two more
        connections.close()
        time.sleep(0.5)
        for replica in replicas:
            replica.runner.let_go()
        wait_until(lambda: [record["outcome"] for record in replicas[0].records()] == ["cancelled"] * 12)


def test_a_revocation_a_new_weight_and_a_deletion_reach_the_other_replicas(add_replica, monkeypatch):
    here, there = add_replica(), add_replica()
    calls = []
    for name in ("set_weight", "forget"):
        monkeypatch.setattr(there.engine, name, lambda *arguments: calls.append(arguments))
    there.runner.next_token = lambda output, sampling: time.sleep(0.02) or 19556
    with there.connect(there.raw_request(TEXT, stream=True, max_tokens=1500)) as stream:
        read_until(stream, b"Hello")
        (key,) = here.admin("GET", "/tenants/default/keys").json["data"]
        here.admin("DELETE", f"/tenants/default/keys/{key['id']}")
        assert b"[DONE]" not in read_until(stream, b"invalid_api_key")
    assert wait_until(here.ledger)[0][0] == "cancelled"
    here.admin("PATCH", "/tenants/default", {"weight": 3})
    wait_until(lambda: calls == [("default", 3)])
    assert there.gateway.pipeline.recent_prompts.of("default")
    here.admin("DELETE", "/tenants/default")
    wait_until(lambda: not there.gateway.pipeline.recent_prompts.of("default"))
    assert calls[1:] == [("default",), ("default/shadow",)]
    assert there.metric("requests_total", tenant="default") == 0
