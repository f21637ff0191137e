"""KV events, read as llm-d's indexer reads them: by position, with keys of its own made from tokens and extra keys."""

import json
import random
import socket
from contextlib import closing
from dataclasses import replace

import msgspec
import pytest
import zmq

from fairlane.config import load_settings
from fairlane.config.kv_events import KVEventsConfig
from fairlane.engine.kv_cache.event_publisher import KVEventPublisher
from fairlane.engine.kv_cache.events import AllBlocksCleared, BlockRemoved, KVEventQueue, namespace_key
from fairlane.errors import StartupError
from tests.support import wait_until
from tests.support.bench import Bench, OffloadOverlapBench, SpeculativeBench, WindowBench
from tests.support.fake_runner import make_request
from tests.support.haproxy import free_port
from tests.support.live import TEXT
from tests.support.process import tiny_server_process


class Index:
    def __init__(self):
        self.known = {}  # each block's hash, to all that precedes and fills it
        self.cached = set()

    def read(self, events):
        for tag, *fields in events:
            if tag == "BlockStored":
                hashes, parent, tokens, size, _, medium, _, extra_keys = fields
                assert (len(tokens), medium) == (size * len(hashes), "GPU")
                chain = self.known[parent] if parent else ()
                for number, (block_hash, keys) in enumerate(zip(hashes, extra_keys, strict=True)):
                    chain += (*(keys or ()), *tokens[number * size : (number + 1) * size])
                    assert self.known.setdefault(block_hash, chain) == chain
                    assert block_hash not in self.cached
                    self.cached.add(block_hash)
            elif tag == "BlockRemoved":
                for block_hash in fields[0]:
                    self.cached.remove(block_hash)
            else:
                assert (tag, fields) == ("AllBlocksCleared", [])
                self.cached.clear()


@pytest.mark.parametrize("bench_class", [Bench, OffloadOverlapBench, SpeculativeBench, WindowBench])
def test_the_events_keep_an_index_equal_to_the_cache_and_never_give_two_namespaces_one_key(bench_class):
    rng = random.Random(0)
    bench = bench_class(pages=40)
    kv_cache = bench.scheduler.kv_cache
    kv_cache.report_to(queue := KVEventQueue(4, 10**6))
    index = Index()
    for number in range(200):
        tenant = rng.choice("ab")
        prompt = [1] * rng.randint(1, 20) + [rng.randrange(3) for _ in range(rng.randint(0, 12))]
        request = make_request(str(number), prompt, max_tokens=rng.randint(1, 9), tenant=tenant)
        bench.add(replace(request, cache_namespace=("tenant", tenant, rng.choice(["", "tenant:a:x"]))))
        bench.step()
        if rng.random() < 0.02:
            bench.note(bench.scheduler.forget(tenant))
        while events := queue.take(rng.randint(1, 9)):
            index.read(msgspec.msgpack.decode(msgspec.msgpack.encode(events)))
        hashes = (each for each in kv_cache.pool._page_by_hash if len(each) == 32)
        assert index.cached == {int.from_bytes(each[-8:], "big") for each in hashes}
    assert len(set(index.known.values())) == len(index.known) > 2 * len(index.cached)


def test_a_salt_is_shown_only_if_it_names_its_own_namespaces_owner():
    own = ("tenant", "a", "tenant:a:x")
    others = [("tenant", "b", own[2]), ("group", "a", own[2]), (*own, "adapter"), ("tenant", "a", "x")]
    others += [("group", "a:b", "group:a:b:"), ("tenant", "b", namespace_key(("tenant", "a", "x")))]
    assert namespace_key(own) == "tenant:a:x"
    keys = set(map(namespace_key, others))
    assert len(keys) == len(others)
    assert not any(":" in key for key in keys)


def test_a_full_queue_is_dropped_and_the_router_is_told_to_forget_all():
    queue = KVEventQueue(4, 3)
    for number in range(4):
        queue.removed([number.to_bytes(32, "big")])
    assert queue.take(9) == [AllBlocksCleared(), BlockRemoved([3])]


@pytest.fixture
def subscriber():
    with zmq.Context() as context, context.socket(zmq.SUB) as listener:
        listener.subscribe(b"kv@")
        listener.linger = 0
        yield listener


def test_a_publisher_can_connect_to_a_router_and_is_not_held_up_when_that_stops_reading(subscriber):
    subscriber.rcvhwm = 1
    port = subscriber.bind_to_random_port("tcp://127.0.0.1")
    config = KVEventsConfig(endpoint=f"tcp://127.0.0.1:{port}", bind=False, topic="kv@pod@model", hwm=1)
    with closing(KVEventPublisher(config, 4)) as publisher:
        wait_until(lambda: publisher.queue.cleared() or subscriber.poll(50))
        for _ in range(20_000):
            publisher.queue.removed([b"x" * 32] * 100)
        wait_until(lambda: not publisher.queue._events)
    assert subscriber.recv_multipart()[0] == b"kv@pod@model"


def test_a_port_that_is_taken_stops_the_start():
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(StartupError, match="already in use"):
        KVEventPublisher(KVEventsConfig(endpoint=f"tcp://127.0.0.1:{taken.getsockname()[1]}"), 4)


def config_of(text):
    return load_settings({"kv_events_config": text}, {}, None).kv_events_config


def test_events_are_off_and_on_loopback_unless_told_otherwise():
    assert config_of(None) is None
    assert not config_of('{"topic": "kv@"}').is_enabled
    assert not config_of('{"enable_kv_cache_events": true, "publisher": "null"}').is_enabled
    config = config_of('{"enable_kv_cache_events": true}')
    assert (config.is_enabled, config.endpoint, config.binds) == (True, "tcp://127.0.0.1:5557", True)
    assert [config_of(json.dumps({"endpoint": f"tcp://{host}:1"})).binds for host in ("*", "router")] == [True, False]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("true", "give a JSON object"),
        ("{", "give a JSON object"),
        ('{"replay_endpoint": "tcp://*:5558"}', "'replay_endpoint' is not supported; the keys are enable_kv"),
        ('{"hwm": 0}', "hwm cannot be 0; give a whole number"),
        ('{"publisher": "nats"}', 'give "zmq" or "null"'),
        ('{"endpoint": "5557"}', "is not like tcp://HOST:PORT"),
        ('{"endpoint": "tcp://*:99999"}', "is not like tcp://HOST:PORT"),
    ],
)
def test_a_wrong_configuration_is_named(text, cause):
    with pytest.raises(StartupError, match=f"--kv-events-config: .*{cause}"):
        config_of(text)


@pytest.mark.long
def test_a_real_server_publishes_a_prompts_blocks_and_a_deleted_tenants_removal(tmp_path, smollm_folder, subscriber):
    endpoint = f"tcp://127.0.0.1:{free_port()}"
    config = json.dumps({"enable_kv_cache_events": True, "endpoint": endpoint, "topic": "kv@pod@tiny"})
    index = Index()
    numbers = []

    def cached_chains():
        while subscriber.poll(50):
            topic, number, batch = subscriber.recv_multipart()
            numbers.append(int.from_bytes(number, "big"))
            time_s, events = msgspec.msgpack.decode(batch)
            assert (topic, type(time_s)) == (b"kv@pod@tiny", float)
            index.read(events)
        return {index.known[each] for each in index.cached}

    with tiny_server_process(tmp_path, smollm_folder, "--kv-events-config", config) as server:
        subscriber.connect(endpoint)
        wait_until(
            lambda: server.post(TEXT, prompt=random.choices(range(99), k=16), max_tokens=1) and subscriber.poll(50)
        )
        prompt = list(range(100, 132))
        assert server.post(TEXT, key=server.new_tenant("a"), prompt=prompt, cache_salt="tenant:a:", max_tokens=1)
        wait_until(lambda: ("tenant:a:", *prompt) in cached_chains())
        assert server.admin("GET", "/status").json["settings"]["kv_events_config"]["endpoint"] == endpoint
        assert server.admin("DELETE", "/tenants/a").status == 200
        wait_until(lambda: not any(chain[0] == "tenant:a:" for chain in cached_chains()))
        assert cached_chains()
    assert cached_chains() == set()
    assert numbers == list(range(numbers[0], numbers[-1] + 1))
