"""The whole product: the command, real weights and the official SDK."""

import math
import re
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http.client import HTTPException
from pathlib import Path

import pytest
import redis
import torch

from fairlane.gateway.pipeline.credit import MAX_CREDIT_TOKENS
from fairlane.tenancy.stores.redis.schema import PREFIX
from tests.support import SMOLLM, wait_until
from tests.support.contract import check, error_of
from tests.support.live import CHAT, TEXT
from tests.support.process import COMMAND, clean_environment, server_process, tiny_server_process

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


@pytest.fixture(scope="module")
def server(tmp_path_factory, smollm_folder):
    with server_process(
        tmp_path_factory.mktemp("server"), "--kv-cache-memory", "16MiB", "--max-num-seqs", "8"
    ) as server:
        yield server


def test_the_sdk_streams_a_real_answer(server):
    with server.sdk() as sdk:
        assert sdk.models.retrieve(SMOLLM).id == SMOLLM
        chunks = list(sdk.chat.completions.create(model=SMOLLM, messages=FRANCE, temperature=0, stream=True))
    assert "Paris" in "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    assert chunks[-1].choices[0].finish_reason == "stop"


def test_real_logprobs_follow_the_contract(server):
    reply = server.post(CHAT, messages=FRANCE, temperature=0, max_tokens=5, logprobs=True, top_logprobs=20)
    entries = check("CreateChatCompletionResponse", reply.json)["choices"][0]["logprobs"]["content"]
    assert len(entries) == 5
    for entry in entries:
        assert (entry["token"], entry["logprob"]) == (
            entry["top_logprobs"][0]["token"],
            entry["top_logprobs"][0]["logprob"],
        )
        assert 0.5 < sum(math.exp(top["logprob"]) for top in entry["top_logprobs"]) <= 1.0001


def test_a_seed_gives_the_same_text_alone_and_under_load_with_preemption_and_bad_requests(server):
    def story(seed):
        fields = {"max_tokens": 64, "ignore_eos": True, "n": 2, "logprobs": 0, "frequency_penalty": 0.3}
        assert error_of(server.post(TEXT, temperature=-1), 400)["param"] == "temperature"
        return server.post(TEXT, prompt=f"Story {seed}." + " Once upon a time," * 12, seed=seed, **fields).json[
            "choices"
        ]

    alone = story(0)
    with ThreadPoolExecutor(8) as pool:
        crowded = list(pool.map(story, [1, 2, 3, 0, 4, 5, 0]))
    assert crowded[3] == crowded[6] == alone
    assert alone[0]["text"] != alone[1]["text"]
    load = server.admin("GET", "/status").json["load"]
    assert (load["preemptions"] > 0, load["kv_used_tokens"]) == (True, 0)


def test_the_status_shows_the_models_commit(server, smollm_folder):
    assert re.fullmatch("[0-9a-f]{40}", smollm_folder.name)
    assert server.admin("GET", "/status").json["revision"] == smollm_folder.name


def test_a_prompt_that_can_never_fit_the_pool_is_a_400(server):
    status = server.admin("GET", "/status").json
    assert (status["backend"], status["kv_capacity_tokens"]) == ("cpu", 704)
    assert error_of(server.post(TEXT, prompt=" the" * 704, stream=True), 400)["code"] == "context_length_exceeded"


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_first_start_shows_keys_that_work_and_the_second_remembers_them(tmp_path, smollm_folder):
    with tiny_server_process(tmp_path, smollm_folder, admin_key="") as first:
        admin_key = re.search(r"fl-admin-\w+", first.greeting)[0]
        curl = re.search(r"curl .*", first.greeting)[0]
        assert '"chat.completion"' in subprocess.run(curl, shell=True, capture_output=True, text=True).stdout
        first.process.kill()
    with tiny_server_process(tmp_path, smollm_folder, admin_key="") as second:
        assert "fl-" not in second.greeting
        usage = second.call("GET", "/admin/tenants/default/usage", key=admin_key).json
        assert usage["requests"] == second.call("GET", "/v1/usage", key=first.key).json["requests"] == 1
    assert second.process.returncode == 0


@pytest.mark.long
def test_after_kill_9_under_load_every_completed_reply_is_in_the_ledger_once(tmp_path, smollm_folder, redis_url):
    flags, completed = ["--redis-url", redis_url] if redis_url else [], {}

    def client(server):
        with suppress(OSError, HTTPException):
            while True:
                reply = server.post(TEXT, max_tokens=5, ignore_eos=True)
                completed[reply.headers["x-request-id"]] = reply.json["usage"]["completion_tokens"]

    with tiny_server_process(tmp_path, smollm_folder, *flags) as first, ThreadPoolExecutor(6) as pool:
        for _ in range(6):
            pool.submit(client, first)
        wait_until(lambda: len(completed) > 20)
        with first.connect(first.raw_request(TEXT, max_tokens=4000, ignore_eos=True, stream=True, logprobs=0)) as long:
            data = b""
            while (seen := data.count(b"token_logprobs")) < 200:
                data += long.recv(65536)
            first.process.kill()
    if redis_url:  # as if the leases' time had run out
        with redis.Redis.from_url(redis_url) as database:
            database.zunionstore(PREFIX + "leases", {PREFIX + "leases": 0})
    with tiny_server_process(tmp_path, smollm_folder, *flags) as second:
        long_id = re.search(rb"x-request-id: (\w+)", data)[1].decode()
        wait_until(lambda: any(record["request_id"] == long_id for record in second.records()))
        records = {record["request_id"]: record for record in second.records()}
        assert len(records) == len(second.records()) >= len(completed) > 20
    assert all(
        (records[i]["outcome"], records[i]["completion_tokens"]) == ("completed", n) for i, n in completed.items()
    )
    assert (records[long_id]["outcome"], records[long_id]["prompt_tokens"]) == ("interrupted", 1)
    assert records[long_id]["completion_tokens"] >= seen - MAX_CREDIT_TOKENS


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_stays_within_the_pool_plus_1_gb(server):
    assert server.post(TEXT, prompt=" the" * 700).status == 200
    peak_kib = int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[1])
    cuda_library_bytes = 280 << 20 if torch.version.cuda else 0  # what `import torch` alone takes beyond the CPU build
    assert peak_kib * 1024 < (16 << 20) + 10**9 + cuda_library_bytes


def test_a_taken_port_and_a_missing_folder_are_named(tmp_path):
    def failure(*arguments):
        command = [*COMMAND, "serve", "--data-dir", tmp_path, *arguments]
        run = subprocess.run(command, capture_output=True, text=True, env=clean_environment())
        assert (run.returncode, "Traceback" in run.stderr) == (1, False)
        return run.stderr

    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "choose another --host or --port" in failure("--port", str(taken.getsockname()[1]))
    assert "./nowhere is not a folder" in failure("./nowhere", "--port", "0")
