"""Real replicas with a tiny model, on one Redis, that exchange KV pages by NIXL. A lone server is the oracle."""

import asyncio
import ipaddress
import itertools
import json
import shutil
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from fairlane.gateway.peers.channel import connect
from fairlane.gateway.peers.messages import KeepAlive, Pull, Work
from tests.support import program, wait_until
from tests.support.live import TEXT
from tests.support.peft_files import adapters_key, save_adapter, upload
from tests.support.process import COMMAND, server_process
from tests.support.redis_server import RedisServer
from tests.support.tiny_models import random_tokens, save_tiny

pytestmark = pytest.mark.long

FAULTY_PEER = Path(__file__).with_name("faulty_peer.py")
PEER_KEY = "the-peer-key-of-the-suite"
TOKENS = 700
PAGED = 688  # of those, in full pages
RUN = 48
FLAGS = ["--threads", "1", "--kv-cache-memory", "16MiB", "--served-model-name", "tiny"]
FLAGS += ["--max-num-batched-tokens", "256", "--remote-prefill-tokens", "200"]
seeds = itertools.count()


class Fleet:
    def __init__(self, folder, smollm_folder, redis_url, servers):
        self.folder, self.redis_url, self.servers = folder, redis_url, servers
        self.model = save_tiny(folder / "model", "Llama", vocab_size=49152, max_position_embeddings=4096)
        for name in ("tokenizer.json", "tokenizer_config.json"):
            shutil.copy(smollm_folder / name, folder / "model")
        self.numbers = itertools.count()
        self.key = None
        with ThreadPoolExecutor(3) as pool:
            lone = pool.submit(self.start)
            decode = pool.submit(self.replica, "--role", "decode")
            self._prefill = self.new_prefill()
            self.lone, self.decode = lone.result(), decode.result()
        self.key = self.decode.key = self._prefill.key = adapters_key(self.decode, "acme")
        self.lone.key = adapters_key(self.lone, "acme")

    def start(self, *flags, command=COMMAND):
        (folder := self.folder / str(next(self.numbers))).mkdir()
        (folder / "cue").touch()
        (folder / "finished").touch()
        started = server_process(folder, *FLAGS, *flags, model=str(self.folder / "model"), command=command)
        server = self.servers.enter_context(started)
        server.folder = folder
        server.key = self.key
        return server

    def replica(self, *flags, command=COMMAND, peer_key=PEER_KEY):
        shared = ["--redis-url", self.redis_url, "--files-dir", str(self.folder / "files"), "--peer-timeout", "300"]
        return self.start(*shared, *flags, command=["env", f"FAIRLANE_PEER_KEY={peer_key}", *command])

    def new_prefill(self):
        return self.replica("--role", "prefill", command=[sys.executable, str(FAULTY_PEER)])

    def prefill(self, asker=None):
        """One that is alive, has no cue, and is in use."""
        if self._prefill.process.poll() is not None:
            self._prefill = self.new_prefill()
        cue(self._prefill, "")
        wait_until(lambda: ask(asker or self.decode, new_prompt())[1].get("remote_prefill_tokens"), 60)
        wait_until(lambda: not is_busy(self._prefill))
        (self._prefill.folder / "finished").write_text("")
        return self._prefill

    def stop_prefill(self):
        stop(self._prefill)
        wait_until(lambda: not self.decode.metric("kv_peers", role="prefill"), 60)

    def compare(self, server, prompt, **fields):
        """The request's log line, once its reply and usage have been found to be the lone server's."""
        reply, line = ask(server, prompt, **fields)
        assert reply == ask(self.lone, prompt, **fields)[0]
        (record,) = (each for each in server.records() if each["request_id"] == line["request_id"])
        counts = [record[name] for name in ("prompt_tokens", "cached_tokens", "completion_tokens")]
        usage = reply["usage"]
        cached_tokens = usage["prompt_tokens_details"]["cached_tokens"]
        assert counts == [usage["prompt_tokens"], cached_tokens, usage["completion_tokens"]]
        assert server.admin("GET", "/pages").json["balanced"]
        return line


@pytest.fixture(scope="module")
def fleet(tmp_path_factory, smollm_folder):
    program("redis-server")
    folder = tmp_path_factory.mktemp("fleet")
    with ExitStack() as servers:
        redis = RedisServer(folder)
        servers.callback(redis.kill)
        yield Fleet(folder, smollm_folder, redis.url, servers)


def new_prompt(tokens=TOKENS):
    return random_tokens(tokens, next(seeds), 49152)


def ask(server, prompt, **fields):
    """The reply, whose logprobs would show any difference in keys and values, and its line in the request log."""
    sampling = {"max_tokens": 8, "ignore_eos": True, "seed": 1, "logprobs": 2}
    reply = server.post(TEXT, prompt=prompt, **sampling | fields)
    assert reply.status == 200, reply.text
    mark = f'"request_id":"{reply.headers["x-request-id"]}"'
    line = wait_until(lambda: next((each for each in server.log.read_text().split("\n")[:-1] if mark in each), None))
    return {name: reply.json[name] for name in ("choices", "usage")}, json.loads(line)


def cue(server, text):
    (server.folder / "next_cue").write_text(text)
    (server.folder / "next_cue").replace(server.folder / "cue")


def finished(server):
    return [json.loads(line) for line in (server.folder / "finished").read_text().splitlines()]


def is_busy(server):
    return server.metric("num_requests_running") + server.metric("num_requests_waiting")


def stop(server):
    server.process.terminate()
    server.process.wait(60)


def received(server):
    return server.metric("kv_peer_received_tokens_total")


def begin_held(fleet, prefill, prompt, key=None, **fields):
    """The connection of a request whose first pages have arrived, and whose next are not being computed."""
    cue(prefill, "hold computed 128")
    before = received(fleet.decode)
    connection = fleet.decode.connect(fleet.decode.raw_request(TEXT, key, prompt=prompt, **fields))
    wait_until(lambda: received(fleet.decode) >= before + 128)
    return closing(connection)


def test_a_long_prompt_is_computed_on_the_prefill_replica_and_billed_once_as_uncached(fleet):
    prefill = fleet.prefill()
    before = received(fleet.decode), prefill.metric("kv_peer_sent_tokens_total", kind="prefill")
    records = len(fleet.decode.records())
    line = fleet.compare(fleet.decode, new_prompt())
    assert (line["remote_prefill_tokens"], line["cached_tokens"], line.get("peer_fallback")) == (PAGED, 0, None)
    assert line["peer"] == prefill.admin("GET", "/status").json["replica"]
    assert received(fleet.decode) == before[0] + PAGED
    wait_until(lambda: prefill.metric("kv_peer_sent_tokens_total", kind="prefill") == before[1] + PAGED)
    assert len(fleet.decode.records()) == records + 1
    assert prefill.metric("request_queue_time_seconds_count", tenant="acme")


def test_it_makes_no_difference_where_in_a_page_the_prompt_ends(fleet):
    fleet.prefill()
    lines = [fleet.compare(fleet.decode, new_prompt(tokens), temperature=0.5) for tokens in (320, 321, 322, 335)]
    assert [line["remote_prefill_tokens"] for line in lines] == [304, 320, 320, 320]


def test_short_cached_and_scored_prompts_stay_on_the_decode_replica(fleet):
    fleet.prefill()
    assert "peer" not in fleet.compare(fleet.decode, new_prompt(190))
    assert "peer" not in fleet.compare(fleet.decode, new_prompt(), echo=True)
    fleet.compare(fleet.decode, prompt := new_prompt())
    line = fleet.compare(fleet.decode, prompt + new_prompt(50))
    assert ("peer" in line, line["cached_tokens"]) == (False, PAGED)


def test_the_choices_of_a_prompt_receive_it_once(fleet):
    fleet.prefill()
    assert fleet.compare(fleet.decode, [new_prompt(), new_prompt()], n=3)["remote_prefill_tokens"] == 2 * PAGED


def test_what_the_prefill_replica_had_cached_counts_as_cached_and_only_in_its_namespace(fleet):
    prefill = fleet.prefill()
    fleet.compare(prefill, start := new_prompt(330))
    line = fleet.compare(fleet.decode, prompt := start + new_prompt(370))
    assert (line["cached_tokens"], line["remote_cached_tokens"], line["remote_prefill_tokens"]) == (320, 320, 368)
    for fields in ({"cache_salt": "other"}, {"key": fleet.decode.new_tenant("stranger")}):
        line = ask(fleet.decode, prompt, **fields)[1]
        assert (line["cached_tokens"], line["remote_prefill_tokens"]) == (0, PAGED)


@pytest.mark.parametrize(("own_tokens", "shared_tokens"), [(300, 400), (0, PAGED)])
def test_a_prefix_that_two_decode_replicas_ask_for_at_once_is_billed_as_uncached_once(fleet, own_tokens, shared_tokens):
    other = fleet.replica("--role", "decode")
    fleet.prefill(other)
    cue(prefill := fleet.prefill(), "hold computed 0")
    start = new_prompt(TOKENS - own_tokens)
    with ThreadPoolExecutor(2) as pool:
        asked = [pool.submit(ask, server, start + new_prompt(own_tokens)) for server in (fleet.decode, other)]
        wait_until(lambda: prefill.metric("num_requests_waiting") == 2)
        cue(prefill, "")
        assert sorted(each.result()[1]["cached_tokens"] for each in asked) == [0, shared_tokens]
    stop(other)


def test_the_prefill_replica_fetches_a_conversations_earlier_turns_from_the_decode_replica(fleet):
    prefill = fleet.prefill()
    wait_until(lambda: prefill.metric("kv_peers", role="decode"))
    prompt = []
    for _ in range(3):  # each turn is too short to be handed over
        fleet.compare(fleet.decode, prompt := prompt + new_prompt(160))
    before = received(prefill)
    line = fleet.compare(fleet.decode, prompt + new_prompt(300))
    assert (line["cached_tokens"], line["remote_prefill_tokens"], received(prefill) - before) == (480, 288, 480)


def test_an_adapters_prompt_is_computed_with_it_and_shares_no_pages_with_the_base_model(fleet, tmp_path):
    fleet.prefill()
    files, _ = save_adapter(fleet.model, tmp_path)
    assert [upload(server, "tuned", files).status for server in (fleet.decode, fleet.lone)] == [200, 200]
    prompt = new_prompt()
    for model in ("tiny", "tuned"):
        assert fleet.compare(fleet.decode, prompt, model=model)["remote_prefill_tokens"] == PAGED


def test_prompts_wait_on_the_prefill_replica_as_their_tenants_and_tiers_work(fleet):
    prefill = fleet.prefill()
    quiet = {"key": fleet.decode.new_tenant("quiet", weight=3), "deadline_ms": 250_000}
    cue(prefill, "hold computed 0")
    with ThreadPoolExecutor(7) as pool:
        asked = [pool.submit(ask, fleet.decode, new_prompt()) for _ in range(5)]
        asked.append(pool.submit(ask, fleet.decode, new_prompt(), service_tier="flex"))
        wait_until(lambda: prefill.metric("num_requests_waiting") == 6)
        asked.append(pool.submit(ask, fleet.decode, new_prompt(), **quiet))
        wait_until(lambda: prefill.metric("num_requests_waiting") == 7)
        assert ask(fleet.decode, new_prompt(20))[0]["choices"]  # the decode replica serves on meanwhile
        cue(prefill, "")
        assert [each.result()[1]["remote_prefill_tokens"] for each in asked] == [PAGED] * 7
    order = finished(prefill)
    assert {"tenant": "quiet", "tier": "default", "weight": 3, "reason": "length", "has_deadline": True} in order[:2]
    assert [each["tier"] for each in order].count("flex") == 1


def test_a_hang_up_cancels_the_remote_prefill_and_is_billed_for_what_arrived(fleet):
    prefill = fleet.prefill()
    key = fleet.decode.new_tenant("leaver")
    before = received(fleet.decode)
    with begin_held(fleet, prefill, new_prompt(), key):
        pass
    assert [each["reason"] for each in wait_until(lambda: finished(prefill))] == ["abort"]
    (record,) = wait_until(lambda: [each for each in fleet.decode.records() if each["tenant"] == "leaver"])
    assert (record["outcome"], record["cached_tokens"], record["completion_tokens"]) == ("cancelled", 0, 0)
    assert record["prompt_tokens"] <= received(fleet.decode) - before < PAGED


def test_a_deadline_ends_the_remote_prefill(fleet):
    prefill = fleet.prefill()
    cue(prefill, "hold computed 0")
    reply = fleet.decode.post(TEXT, prompt=new_prompt(), deadline_ms=3000)
    assert (reply.status, reply.json["error"]["code"]) == (504, "deadline_exceeded")
    assert [each["reason"] for each in wait_until(lambda: finished(prefill))] == ["abort"]


def test_a_deleted_tenants_pages_do_not_come_back_from_either_replica(fleet):
    prefill = fleet.prefill()
    doomed, heir = (fleet.decode.new_tenant(name, cache_group="shared") for name in ("doomed", "heir"))
    ask(fleet.decode, whole := new_prompt(), key=doomed)
    with begin_held(fleet, prefill, half := new_prompt(), doomed):
        assert fleet.decode.admin("DELETE", "/tenants/doomed").status == 200
        wait_until(lambda: not (is_busy(prefill) or is_busy(fleet.decode)))
    wait_until(lambda: not prefill.metric("request_queue_time_seconds_count", tenant="doomed"))  # it has heard
    cue(prefill, "")
    for prompt in (whole, half):
        line = ask(fleet.decode, prompt, key=heir)[1]
        assert (line["cached_tokens"], line["remote_prefill_tokens"]) == (0, PAGED)


def test_a_replica_refuses_a_pull_that_is_not_for_its_model_or_a_live_tenants_namespace(fleet):
    prefill = fleet.prefill()
    fleet.decode.new_tenant("gone")
    fleet.decode.admin("DELETE", "/tenants/gone")

    def refusal(server, **fields):
        status = server.admin("GET", "/status").json
        (peer,) = (each["peer"] for each in status["replicas"] if each["id"] == status["replica"])
        usual = Pull(bytes.fromhex(peer["formats"][0]), "acme", ("tenant", "acme", ""), [bytes(32)], 300, work)

        async def pull():
            async with connect(peer["host"], peer["port"], PEER_KEY.encode()) as channel:
                channel.send(replace(usual, **fields))
                while isinstance(answer := await channel.receive(), KeepAlive):
                    pass
                return answer.detail

        return asyncio.run(pull())

    work = Work([7] * 16, "default", None, None, None)
    assert "no model with those weights" in refusal(prefill, identity=bytes(32))
    assert "no such tenant" in refusal(prefill, tenant="gone", cache_namespace=("tenant", "gone", ""))
    assert "not the tenant's" in refusal(prefill, cache_namespace=("tenant", "default", ""))
    assert "does not have the adapter" in refusal(prefill, work=replace(work, adapter_name="none", adapter_hash="0"))
    assert "vocabulary" in refusal(prefill, work=replace(work, tokens=[49152] * 16))
    assert "not a prefill replica" in refusal(fleet.decode)
    assert not finished(prefill)
    assert "has not computed the pages" in refusal(prefill)  # its tokens do not have that block hash


def test_a_damaged_page_is_dropped_with_its_run_and_the_rest_is_computed_locally(fleet):
    cue(fleet.prefill(), "damage staged 2")
    line = fleet.compare(fleet.decode, new_prompt())
    assert line["peer_fallback"] == "damaged"
    assert 0 < line["remote_prefill_tokens"] <= RUN
    assert fleet.decode.metric("kv_peer_fallbacks_total", reason="damaged") == 1


def test_replicas_listen_only_on_loopback_and_log_no_key(fleet):
    for server in (fleet.prefill(), fleet.decode):
        sockets = psutil.Process(server.process.pid).net_connections("inet")
        listening = [each.laddr.ip for each in sockets if not each.raddr]
        assert len(listening) == 3  # the API, the peer port and NIXL
        assert all(ipaddress.ip_address(address).is_loopback for address in listening)
        assert PEER_KEY not in server.log.read_text() + server.admin("GET", "/status").text


def test_a_prefill_replica_that_is_slow_or_frozen_is_given_up_on(fleet):
    impatient = fleet.replica("--role", "decode", "--peer-timeout", "10")
    prefill = fleet.prefill(impatient)
    cue(prefill, "hold computed 128")
    line = fleet.compare(impatient, new_prompt())
    assert (line["peer_fallback"], 0 < line["remote_prefill_tokens"] < PAGED) == ("slow", True)
    assert [each["reason"] for each in wait_until(lambda: finished(prefill))] == ["abort"]

    cue(fleet.prefill(impatient), "freeze offered 2")  # in the middle of NIXL's read
    try:
        line = fleet.compare(impatient, new_prompt())
    finally:
        prefill.process.send_signal(signal.SIGCONT)
    assert (line["peer_fallback"], 0 < line["remote_prefill_tokens"] <= RUN) == ("slow", True)
    fleet.prefill(impatient)
    assert fleet.compare(impatient, new_prompt())["remote_prefill_tokens"] == PAGED
    stop(impatient)


@pytest.mark.parametrize(
    ("stage", "kept_runs"),
    [("probed 1", 0), ("answered 1", 0), ("asked 1", 0), ("staged 2", 1), ("offered 3", 2), ("taken 3", 3)],
)
def test_text_and_usage_are_the_same_when_the_prefill_replica_is_killed(fleet, stage, kept_runs):
    prefill = fleet.prefill()
    cue(prefill, f"kill {stage}")
    line = fleet.compare(fleet.decode, new_prompt())
    assert prefill.process.wait(60) == -signal.SIGKILL
    assert line["peer_fallback"] == "unreachable"
    assert 16 * kept_runs <= line.get("remote_prefill_tokens", 0) <= RUN * kept_runs


def test_text_and_usage_are_the_same_when_it_is_killed_while_the_prompt_waits_or_is_being_computed(fleet):
    prefill = fleet.prefill()
    cue(prefill, "hold computed 128")
    before = received(fleet.decode)
    with ThreadPoolExecutor(2) as pool:
        computing = pool.submit(fleet.compare, fleet.decode, new_prompt())
        wait_until(lambda: received(fleet.decode) >= before + 128)
        waiting = pool.submit(fleet.compare, fleet.decode, new_prompt())
        wait_until(lambda: prefill.metric("num_requests_waiting"))
        prefill.process.kill()
        prefill.process.wait()
    assert [each.result()["peer_fallback"] for each in (computing, waiting)] == ["unreachable"] * 2
    assert computing.result()["remote_prefill_tokens"] >= 128
    assert "remote_prefill_tokens" not in waiting.result()


def test_a_prefill_replica_that_is_missing_or_has_another_key_or_format_is_not_used(fleet):
    fleet.stop_prefill()
    assert fleet.compare(fleet.decode, new_prompt())["peer_fallback"] == "no_peer"
    for fault, flags, peer_key in (
        ("different", ["--kv-cache-dtype", "float32"], PEER_KEY),
        ("unauthorized", [], PEER_KEY + "!"),
    ):
        other = fleet.replica("--role", "prefill", *flags, peer_key=peer_key)
        wait_until(lambda fault=fault: ask(fleet.decode, new_prompt())[1]["peer_fallback"] == fault, 60)
        line = fleet.compare(fleet.decode, new_prompt())
        assert (line["peer_fallback"], "peer" in line) == (fault, False)
        assert bool(other.metric("kv_peer_rejected_connections_total")) == (fault == "unauthorized")
        assert ("peer_key" in fleet.decode.admin("GET", "/status").json["drift"]) == (fault == "unauthorized")
        assert fleet.decode.log.read_text().count("its version, weights or KV format differ") == 1
        stop(other)


def test_a_mixed_replica_fetches_a_prefix_that_another_has_cached(fleet):
    mixed = fleet.replica("--peer-port", "0")
    fleet.compare(fleet.decode, start := new_prompt())
    wait_until(lambda: mixed.metric("kv_peers", role="decode"), 60)
    line = fleet.compare(mixed, start + new_prompt(400))
    assert (line["cached_tokens"], line["remote_cached_tokens"], line["remote_prefill_tokens"]) == (PAGED, PAGED, 0)
    assert "peer_fallback" not in line
    assert "peer" not in fleet.compare(mixed, new_prompt())
