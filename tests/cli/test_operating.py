"""The operator's commands and signals."""

import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from click.testing import CliRunner

from fairlane.cli import main
from fairlane.engine.backends.cpu.backend import CpuBackend
from tests.support import SMOLLM, wait_until
from tests.support.batches import assert_billed_once, ended, line, once, read, submit
from tests.support.live import CHAT, TEXT, read_until
from tests.support.process import COMMAND, clean_environment, server_process, tiny_server_process


def invoke(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


@pytest.mark.long
def test_after_kill_9_a_batch_resumes_and_each_line_is_answered_and_billed_once(tmp_path, smollm_folder):
    lines = [line(n, "tiny", max_tokens=30 + n % 7, ignore_eos=True) for n in range(150)]
    flags = ("--max-num-seqs", "8")
    with tiny_server_process(tmp_path, smollm_folder, *flags) as first, first.sdk() as sdk:
        batch = once(sdk, submit(sdk, lines), lambda now: now.request_counts.completed > 10, 120)
        first.process.kill()
    with tiny_server_process(tmp_path, smollm_folder, *flags) as second, second.sdk(first.key) as sdk:
        answers = read(sdk, ended(sdk, batch, 120).output_file_id)
        assert [answer["custom_id"] for answer in answers] == list(map(str, range(150)))
        assert_billed_once(answers, second.records())
        assert 0 < second.metric("requests_total") < 140


@pytest.mark.parametrize(
    "formats", [[], ["--quantization", "int8", "--kv-cache-dtype", "fp8"]], ids=["16 bits", "8 bits"]
)
@pytest.mark.long
def test_the_plan_agrees_with_the_server_which_then_drains_on_sigterm(tmp_path, smollm_folder, formats):
    (alone := tmp_path / "config-alone").mkdir()
    shutil.copy(smollm_folder / "config.json", alone)
    options = ["--device", "cpu", "--max-model-len", "1000", *formats]
    money = ["--price-per-hour", 3.6, "--tokens-per-second", 500]
    plan = json.loads(invoke("plan", alone, "--memory", "1GiB", "--json", *options, *money).output)
    assert (plan["cost_per_million_tokens"], plan["concurrent_sequences"]) == (2, plan["kv_capacity_tokens"] // 1008)
    with server_process(tmp_path, "--kv-cache-memory", str(plan["kv_cache_memory"]), *options) as server:
        status = server.admin("GET", "/status").json
        for name in ("weight_bytes", "kv_bytes_per_token", "kv_capacity_tokens"):
            assert plan[name] == pytest.approx(status[name], rel=0.05)
        with server.connect(server.raw_request(TEXT, max_tokens=60, ignore_eos=True, stream=True)) as stream:
            request_id = re.search(rb"x-request-id: (\w+)", read_until(stream, b"data:"))[1].decode()
            server.process.terminate()
            wait_until(lambda: server.call("GET", "/ready").status == 503)
            assert b"[DONE]" in read_until(stream)
        assert server.process.wait(30) == 0
    (logged,) = (json.loads(text) for text in server.log.read_text().splitlines() if request_id in text)
    assert (logged["outcome"], logged["completion_tokens"]) == ("completed", 60)


def test_the_plan_for_a_gpu_needs_none(tmp_path):
    llama_8b = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    llama_8b |= {"num_attention_heads": 32, "num_key_value_heads": 8, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps({"model_type": "llama", **llama_8b}))
    shown = invoke("plan", tmp_path, "--device", "cuda", "--memory", "80GiB").output
    assert all(text in shown for text in ("14.96 GiB in bfloat16", "131,072 bytes", "53 at once"))
    (tmp_path / "plain.toml").write_text("max_loras = 0")
    plain = invoke("plan", tmp_path, "--device", "cuda", "--memory", "80GiB", "--config", tmp_path / "plain.toml")
    assert "55 at once" in plain.output
    halves = invoke("plan", tmp_path, "--device", "cuda", "--memory", "80GiB", "--tensor-parallel-size", 2).output
    assert all(text in halves for text in ("8.46 GiB", "65,536 bytes"))
    assert "does not fit" in invoke("plan", tmp_path, "--device", "cuda", "--memory", "16GB").output
    assert "give both" in invoke("plan", tmp_path, "--price-per-hour", 2).output
    assert "give a unit" in invoke("plan", tmp_path, "--memory", "24").output
    assert "not a size" in invoke("plan", tmp_path, "--memory", "lots").output


def test_the_doctor_passes_beside_a_running_server(redis_url, live):
    result = invoke("doctor", SMOLLM, "--data-dir", live.folder, *(["--redis-url", redis_url] if redis_url else []))
    verdicts = [text.split()[:2] for text in result.stdout.splitlines()]
    assert (result.exit_code, verdicts) == (
        0,
        [["ok", name] for name in ("device", "model", "kernels", "store", *(["ledger"] if redis_url else []), "files")],
    )


def test_the_doctor_names_a_wrong_kernel_a_damaged_store_and_an_unsafe_redis(tmp_path, monkeypatch, redis_server):
    add_norm = CpuBackend.add_norm
    monkeypatch.setattr(
        CpuBackend, "add_norm", lambda self, x, update, scale, norm: add_norm(self, x, update, scale / 2, norm)
    )
    (tmp_path / "fairlane.db").write_text("not a database" * 99)
    result = invoke("doctor", SMOLLM, "--data-dir", tmp_path, "--device", "cpu")
    assert (result.exit_code, re.findall(r"FAIL +(\w+)", result.stdout)) == (1, ["kernels", "store"])
    redis_server.command("CONFIG", "SET", "appendfsync", "everysec")
    shown = invoke("doctor", "./nowhere", "--redis-url", redis_server.url, "--data-dir", tmp_path).stdout
    assert re.search(r"FAIL +model.*\nskip +kernels.*\nFAIL +store +Redis has appendfsync everysec", shown)


@pytest.mark.parametrize(("key", "line"), [("", "FAIL +peers +--role decode needs FAIR"), ("k" * 16, "ok +peers")])
def test_the_doctor_checks_what_a_replica_with_a_role_needs(tmp_path, redis_server, key, line):
    flags = ["./nowhere", "--role", "decode", "--redis-url", redis_server.url, "--data-dir", str(tmp_path)]
    environment = clean_environment() | {"FAIRLANE_PEER_KEY": key}
    shown = subprocess.run([*COMMAND, "doctor", *flags], env=environment, capture_output=True, text=True, check=False)
    assert re.search(line, shown.stdout)


@pytest.mark.long
def test_the_batch_command_needs_no_server_and_resumes_after_an_interruption(tmp_path, smollm_folder):
    france = {"messages": [{"role": "user", "content": "What is the capital of France?"}], "temperature": 0}
    lines = [line("france", SMOLLM, CHAT, **france), "", line("bad", SMOLLM, n=0)]
    lines += [line(n, SMOLLM, max_tokens=8, ignore_eos=True) for n in range(80)]
    (tmp_path / "in.jsonl").write_text("\r\n".join(lines), "utf-16")
    command = [*COMMAND, "batch", "in.jsonl", "-o", "out.jsonl", "--max-num-seqs", "4", "--device", "cpu"]
    options = {"cwd": tmp_path, "env": clean_environment(), "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **options) as first:
        wait_until(lambda: any(path.read_bytes().count(b'"billed"') > 5 for path in tmp_path.glob("*.partial")), 200)
        first.send_signal(signal.SIGSTOP)
        assert "another run" in subprocess.run(command, **options).stderr
        first.send_signal(signal.SIGINT)
        first.send_signal(signal.SIGCONT)
        assert "run the same command again to resume" in first.communicate()[1]
    kept = re.findall(r'request_id\\":\\"(\w+)', next(tmp_path.glob("*.partial")).read_text())
    second = subprocess.run(command, **options)
    assert (second.returncode, "82/82" in second.stderr, "in.jsonl, line 3: n must be" in second.stderr) == (
        1,
        True,
        True,
    )
    outputs = [json.loads(text) for text in (tmp_path / "out.jsonl").read_bytes().splitlines()]
    assert [output["custom_id"] for output in outputs] == ["france", "bad", *map(str, range(80))]
    assert "Paris" in outputs[0]["response"]["body"]["choices"][0]["message"]["content"]
    assert set() < set(kept) < {output["response"]["request_id"] for output in outputs}
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in.jsonl", "out.jsonl"]


def test_the_batch_command_names_bad_lines_before_it_loads_a_model(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("FAIRLANE_TREADS", "1")
    (source := Path(tmp_path, "in.jsonl")).write_text(f"{line(1)}\n\nnonsense\n{line(1)}")
    result = invoke("batch", source, "-o", tmp_path / "out.jsonl")
    assert (result.exit_code, re.findall(r"line (\d): ", result.output)) == (1, ["3", "4"])
    assert caplog.text.count("FAIRLANE_TREADS is not a setting") == 1
    assert "overwrite the input" in invoke("batch", source, "-o", source).output
