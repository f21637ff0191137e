"""Three real servers with a tiny model, on one Redis, behind HAProxy."""

import http.client
import itertools
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from fractions import Fraction

import pytest

from tests.support import wait_until
from tests.support.batches import assert_billed_once, ended, line, read, submit
from tests.support.haproxy import free_port, haproxy
from tests.support.live import TEXT, read_until
from tests.support.money import balance, cost_of, credit, set_prices
from tests.support.process import tiny_server_process

pytestmark = pytest.mark.long


@pytest.fixture
def launch(tmp_path, smollm_folder, redis_server):
    flags = ["--max-num-seqs", "4", "--redis-url", redis_server.url, "--files-dir", str(tmp_path / "files")]
    flags += ["--shutdown-timeout", "60"]
    numbers = itertools.count()
    with ExitStack() as servers:

        def start(port):
            (folder := tmp_path / str(next(numbers))).mkdir()
            return servers.enter_context(tiny_server_process(folder, smollm_folder, *flags, "--port", str(port)))

        yield start


@pytest.fixture
def replicas(launch):
    with ThreadPoolExecutor(3) as pool:
        started = list(pool.map(launch, [free_port() for _ in range(3)]))
    (key,) = (replica.key for replica in started if replica.key)  # only one of them makes the first tenant
    for replica in started:
        replica.key = key
    return started


def test_a_shared_quota_is_never_passed_and_a_killed_replicas_credit_slot_and_batch_come_back(replicas):
    key = replicas[0].new_tenant("small", limits={"tokens_per_day": 2000})
    with ThreadPoolExecutor(18) as pool:
        replies = list(pool.map(lambda each: each.post(TEXT, key=key, max_tokens=90, ignore_eos=True), replicas * 12))
    served = sum(reply.json["usage"]["total_tokens"] for reply in replies if reply.status == 200)
    assert ({reply.status for reply in replies}, 1900 < served <= 2000) == ({200, 429}, True)
    assert replicas[2].call("GET", "/v1/usage", key=key).json["remaining"]["tokens_per_day"] == 2000 - served

    with replicas[0].sdk(batch_key := replicas[0].new_tenant("batches")) as sdk:
        batch = submit(sdk, [line(n, replicas[0].model, max_tokens=30, ignore_eos=True) for n in range(300)])
    doomed = wait_until(lambda: next((r for r in replicas if r.metric("requests_total", tenant="batches")), None))
    other = next(replica for replica in replicas if replica is not doomed)
    other.admin("PATCH", "/tenants/default", {"limits": {"max_concurrent": 1, "tokens_per_day": 10**6}})
    with doomed.connect(doomed.raw_request(TEXT, max_tokens=8000, ignore_eos=True, stream=True)) as stream:
        read_until(stream, b"data:")
        doomed.process.kill()
    assert (other.post(TEXT).status, other.admin("GET", "/tenants/batches/usage").json["requests"] < 300) == (429, True)
    wait_until(lambda: other.call("GET", "/v1/usage").json["remaining"]["max_concurrent"], 60)
    usage = other.call("GET", "/v1/usage").json
    assert usage["remaining"]["tokens_per_day"] == 10**6 - usage["prompt_tokens"] - usage["completion_tokens"]
    assert (other.post(TEXT).status, len(other.admin("GET", "/status").json["replicas"])) == (200, 2)
    with other.sdk(batch_key) as sdk:
        answers = read(sdk, ended(sdk, batch, 120).output_file_id)
    assert [answer["custom_id"] for answer in answers] == list(map(str, range(300)))
    assert_billed_once(answers, other.records())


def test_a_balance_is_exact_through_kills_and_outages_under_fifty_streams(replicas, launch, redis_server):
    """The credit comes in three parts, so that each fault strikes with money left, and the last while it runs out."""
    request = {"prompt": [7] * 20, "max_tokens": 200, "ignore_eos": True, "stream": True}
    one_requests_worth = Fraction("2.02")
    set_prices(replicas[0])
    key = replicas[0].new_tenant("acme", prepaid=True)
    done = threading.Event()
    balances = []

    def until_done(work, pause_s):
        while not done.is_set():
            with suppress(OSError, http.client.HTTPException):
                if work(random.choice(replicas)).status == 200:
                    continue
            done.wait(pause_s)

    def read_balance(replica):
        if (reply := replica.admin("GET", "/tenants/acme/credits")).status == 200:
            balances.append((Fraction(reply.json["balance"]), Fraction(reply.json["reserved"])))
        done.wait(0.02)
        return reply

    def add_credit(name):
        """To a balance that has run out, and returns once streams are spending it."""
        wait_until(lambda: credit(replicas[2], "acme", "120.005", name).status in (200, 201))
        wait_until(lambda: balances and 10 < balances[-1][1] < balances[-1][0] < 110, 120)

    def await_the_end():
        wait_until(lambda: balances[-1][0] - balances[-1][1] < one_requests_worth, 120)

    with ThreadPoolExecutor(51) as pool:
        clients = [pool.submit(until_done, lambda each: each.post(TEXT, key=key, **request), 0.5) for _ in range(50)]
        clients.append(pool.submit(until_done, read_balance, 0.02))
        try:
            add_credit("first")
            replicas[0].process.kill()
            await_the_end()
            add_credit("second")
            redis_server.kill()
            time.sleep(3)
            redis_server.start()
            await_the_end()
            replicas[0] = launch(replicas[0].port)
            add_credit("third")
            await_the_end()
            replicas[1].process.kill()
            redis_server.kill()
            redis_server.start()
            wait_until(lambda: balances[-1][0] < one_requests_worth and not balances[-1][1], 120)
        finally:
            done.set()
        for client in clients:
            client.result()
    wait_until(lambda: replicas[2].admin("GET", "/tenants/acme/credits").json["reserved"] == "0", 60)
    records = replicas[2].records()
    left = balance(replicas[2], "acme")
    assert left == 3 * Fraction("120.005") - cost_of(records)
    assert 0 <= left < one_requests_worth
    assert all(0 <= reserved <= total for total, reserved in balances)
    assert {"completed", "interrupted"} <= {record["outcome"] for record in records}
    print(f"{len(records)} records, {len(balances)} readings, {float(left)} left")


def test_a_rolling_restart_under_load_fails_no_request(replicas, launch):
    keys, stop = [replicas[0].new_tenant(f"t{number}") for number in range(6)], []

    def client(key):
        replies = []
        while not stop:
            replies.append(front.post(TEXT, key=key, max_tokens=100, ignore_eos=True, stream=len(replies) % 2 == 1))
        return replies

    with haproxy(replicas) as front, ThreadPoolExecutor(6) as pool:
        clients = [pool.submit(client, key) for key in keys]
        try:
            for old in replicas:
                wait_until(lambda old=old: old.metric("num_requests_running"))
                old.process.terminate()
                assert old.process.wait(90) == 0
                new = launch(old.port)
                wait_until(lambda new=new: new.metric("requests_total"), 60)
        finally:
            stop.append(True)
        replies = [reply for each in clients for reply in each.result()]
    assert [reply.text for reply in replies if reply.status != 200 or '"length"' not in reply.text] == []
    sums = [new.admin("GET", f"/tenants/t{number}/usage").json for number in range(6)]
    assert [sum(each[name] for each in sums) for name in ("requests", "completion_tokens")] == [
        len(replies),
        100 * len(replies),
    ]
