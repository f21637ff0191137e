"""The command with several ranks: started by itself or by torchrun, stopped, and killed."""

import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support import SMOLLM, wait_until
from tests.support.haproxy import free_port
from tests.support.live import CHAT, TEXT, read_until
from tests.support.process import COMMAND, clean_environment, server_process, tiny_server_process

pytestmark = pytest.mark.long

STAGES = ("--pipeline-parallel-size", "2", "--kv-cache-memory", "32MiB")
FRANCE = [{"role": "user", "content": "What is the capital of France?"}]


def are_gone(processes):
    def is_gone(process):
        try:
            return process.status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return wait_until(lambda: all(map(is_gone, processes)), 15)


@pytest.mark.parametrize("fate", [signal.SIGKILL, signal.SIGSTOP], ids=["dies", "hangs"])
def test_a_lost_rank_ends_open_requests_with_an_error_and_stops_the_server(tmp_path, smollm_folder, fate):
    with tiny_server_process(tmp_path, smollm_folder, *STAGES, "--shutdown-delay", "100") as server:
        (rank,) = psutil.Process(server.process.pid).children()
        with server.connect(server.raw_request(TEXT, max_tokens=8000, ignore_eos=True, stream=True)) as stream:
            read_until(stream, b"data:")
            rank.send_signal(fate)
            assert b"engine_unavailable" in read_until(stream)
        assert (server.process.wait(10), are_gone([rank])) == (1, True)
    assert ("lost a rank: rank 1" in server.log.read_text(), "Traceback" in server.log.read_text()) == (True, False)


def test_ranks_follow_a_live_change_of_the_steps_up_to_their_buffers_with_the_same_replies(tmp_path, smollm_folder):
    with tiny_server_process(tmp_path, smollm_folder, *STAGES) as server, ThreadPoolExecutor(4) as pool:

        def ask(number):
            fields = {"prompt": [number + 5] * 2500, "max_tokens": 40, "ignore_eos": True, "temperature": 0}
            return server.post(TEXT, cache_salt=os.urandom(4).hex(), **fields).json["choices"]

        expected = list(pool.map(ask, range(4)))
        maximum = server.admin("GET", "/settings").json["data"][0]["maximum"]
        assert maximum == {"max_num_seqs": 32, "max_num_batched_tokens": 2048}
        for change in (maximum, {"max_num_seqs": 1, "max_num_batched_tokens": 100}):
            replies = pool.map(ask, range(4))
            assert server.admin("PATCH", "/settings", change).status == 200
            assert list(replies) == expected
        assert server.admin("GET", "/status").json["load"]["retried_steps"] == 0


def test_no_rank_outlives_rank_0(tmp_path, smollm_folder):
    with server_process(tmp_path, *STAGES) as server:
        assert "Paris" in server.post(CHAT, messages=FRANCE, temperature=0).text
        ranks = psutil.Process(server.process.pid).children()
        server.process.kill()
        assert (len(ranks), are_gone(ranks)) == (1, True)


def test_torchrun_starts_ranks_as_two_machines_which_serve_json_and_stop_together(tmp_path, smollm_folder, monkeypatch):
    monkeypatch.setitem(os.environ, "GLOO_SOCKET_IFNAME", "lo")
    meeting = ["--nnodes", "2", "--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    first, second = (
        [sys.executable, "-m", "torch.distributed.run", *meeting, "--node-rank", rank, *COMMAND[1:]] for rank in "01"
    )
    with subprocess.Popen([*second, "serve", SMOLLM, "--device", "cpu", *STAGES], env=clean_environment()) as other:
        try:
            with server_process(tmp_path, *STAGES, command=first) as server:
                schema = {
                    "type": "object",
                    "properties": {"city": {"enum": ["Paris", "Rome"]}},
                    "required": ["city"],
                    "additionalProperties": False,
                }
                reply = server.post(CHAT, messages=FRANCE, temperature=0, structured_outputs={"json": schema})
                assert json.loads(reply.json["choices"][0]["message"]["content"]) == {"city": "Paris"}
                (rank_0,) = psutil.Process(server.process.pid).children()
                rank_0.terminate()
                assert (server.process.wait(60), other.wait(60)) == (0, 0)
        finally:
            other.terminate()
