"""The commands, with real embedding and reranking models."""

import json
import shlex
import subprocess

import numpy as np
import pytest
from click.testing import CliRunner
from sentence_transformers import CrossEncoder, SentenceTransformer

from fairlane.cli.doctor import doctor
from fairlane.cli.plan import plan
from fairlane.model_folder import find_model
from tests.support import SMOLLM, program
from tests.support.contract import error_of
from tests.support.live import CHAT
from tests.support.pooling import MINILM, MS_MARCO, build, edit_json, save_embedder
from tests.support.process import COMMAND, clean_environment, server_process

QUERY = "How many people live in Berlin?"
TEXTS = ["Berlin is well known for its museums.", "Berlin had a population of 3,520,031 inhabitants.", "Soup."]


@pytest.mark.long
def test_one_server_embeds_reranks_and_chats(tmp_path):
    with (
        server_process(tmp_path, "--extra-models", f"{MS_MARCO},{SMOLLM}", model=MINILM) as server,
        server.sdk() as sdk,
    ):
        embeddings = [each.embedding for each in sdk.embeddings.create(model=MINILM, input=TEXTS).data]
        ranked = server.call("POST", "/v1/rerank", {"model": MS_MARCO, "query": QUERY, "documents": TEXTS}).json
        assert server.post(CHAT, model=SMOLLM, max_tokens=4).status == 200
        refused = server.call("POST", "/v1/embeddings", {"model": SMOLLM, "input": "Hello"})
        example = next(line for line in server.greeting.splitlines() if "curl" in line)
        tried = subprocess.run([program("curl"), *shlex.split(example)[1:]], capture_output=True, check=True)
    assert np.abs(embeddings - SentenceTransformer(str(find_model(MINILM, weights=True))).encode(TEXTS)).max() < 1e-3
    expected = CrossEncoder(str(find_model(MS_MARCO, weights=True))).rank(QUERY, TEXTS)
    assert [(each["index"], each["relevance_score"]) for each in ranked["results"]] == [
        (each["corpus_id"], pytest.approx(each["score"], abs=0.02)) for each in expected
    ]
    assert "/v1/chat/completions" in error_of(refused, 400)["message"]
    assert len(json.loads(tried.stdout)["data"][0]["embedding"]) == 384
    assert '"route":"/v1/rerank"' in server.log.read_text()


@pytest.mark.long
def test_a_file_of_embeddings_runs_with_no_server(tmp_path):
    bodies = ({"model": MINILM, "input": text} for text in TEXTS)
    lines = ({"custom_id": n, "method": "POST", "url": "/v1/embeddings", "body": body} for n, body in enumerate(bodies))
    (tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    command = [*COMMAND, "batch", "in.jsonl", "-o", "out.jsonl", "--device", "cpu"]
    subprocess.run(command, cwd=tmp_path, env=clean_environment(), check=True)
    answers = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    embeddings = [answer["response"]["body"]["data"][0]["embedding"] for answer in answers]
    assert np.abs(embeddings - SentenceTransformer(str(find_model(MINILM, weights=True))).encode(TEXTS)).max() < 1e-3


def test_plan_predicts_the_weights_that_are_loaded():
    sizes = json.loads(CliRunner().invoke(plan, [MINILM, "--device", "cpu", "--json"]).stdout)
    assert (sizes["task"], sizes["dimensions"], sizes["context_tokens"]) == ("embed", 384, 256)
    assert sizes["weight_bytes"] == pytest.approx(
        build(find_model(MINILM, weights=True)).capacity.weight_bytes, rel=0.02
    )
    assert "512 tokens long. Each gives a relevance score" in CliRunner().invoke(plan, [MS_MARCO]).stdout
    assert "does not fit" in str(CliRunner().invoke(plan, [MINILM, "--device", "cpu", "--memory", "500MiB"]).exception)


def test_doctor_checks_an_embedding_model(tmp_path, monkeypatch):
    monkeypatch.setattr("logging.Logger.setLevel", lambda *given: None)
    arguments = [str(save_embedder(tmp_path, "Qwen3")), "--device", "cpu", "--data-dir", str(tmp_path / "data")]
    result = CliRunner().invoke(doctor, arguments)
    assert result.exit_code == 0
    assert "for embeddings of inputs of up to 190 tokens" in result.stdout
    edit_json(tmp_path / "1_Pooling/config.json", pooling_mode="median")
    assert "median" in CliRunner().invoke(doctor, arguments).stdout
