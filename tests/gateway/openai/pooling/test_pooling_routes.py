"""Embeddings and reranking over a socket, on tiny real models."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from fractions import Fraction

import numpy as np
import openai
import pytest
from click.testing import CliRunner
from sentence_transformers import CrossEncoder, SentenceTransformer

from fairlane.bench.words import some_words
from fairlane.gateway.pipeline import credit as renewals
from fairlane.gateway.pipeline import pooling_model
from loadtest import embeddings as load_test
from tests.support import wait_until
from tests.support.batches import ended, read, submit
from tests.support.catalogue import unload
from tests.support.command import Fairlane
from tests.support.contract import error_of
from tests.support.live import CHAT
from tests.support.money import balance, credit, set_prices
from tests.support.pooling import save_embedder

EMBED, RERANK = "/v1/embeddings", "/v1/rerank"
TEXTS = [some_words(random.Random(words), words) for words in (1, 30, 7, 188, 12)]
TOKENS = 238 + 2 * len(TEXTS)
LONG = {"input": [[7] * 15] * 10}  # ten steps of a gated server


def embed(live, key=None, headers=None, **fields):
    return live.call("POST", EMBED, {"model": "embedder", "input": TEXTS} | fields, key=key, headers=headers)


def rerank(live, **fields):
    return live.call("POST", RERANK, {"model": "reranker", "query": "a boat", "documents": TEXTS} | fields)


def vectors(reply):
    assert [each.index for each in reply.data] == list(range(len(reply.data)))
    return np.array([each.embedding for each in reply.data])


def ledger(live):
    return [(r["model"], r["outcome"], r["prompt_tokens"], r["completion_tokens"]) for r in live.records()]


def test_the_sdk_gets_sentence_transformers_embeddings_in_either_encoding(live, folders):
    oracle = SentenceTransformer(str(folders["embedder"]))
    with live.sdk() as sdk:
        reply = sdk.embeddings.create(model="embedder", input=TEXTS, user="ada")
        as_floats = sdk.embeddings.create(model="embedder", input=TEXTS, encoding_format="float")
        short = sdk.embeddings.create(model="embedder", input=TEXTS[1], dimensions=9)
        query = sdk.embeddings.create(model="embedder", input=TEXTS[1], extra_body={"prompt_name": "query"})
    assert np.abs(vectors(reply) - oracle.encode(TEXTS)).max() < 1e-5
    assert (vectors(reply) == vectors(as_floats)).all()
    assert np.abs(vectors(short) - oracle.encode(TEXTS[1], truncate_dim=9, normalize_embeddings=True)).max() < 1e-5
    assert np.abs(vectors(query) - oracle.encode(TEXTS[1], prompt_name="query")).max() < 1e-5
    assert (reply.model, reply.usage.prompt_tokens, reply.usage.total_tokens) == ("embedder", TOKENS, TOKENS)
    assert ledger(live)[0] == ("embedder", "completed", TOKENS, 0)
    assert live.records()[0]["user"] == "ada"
    openai.types.CreateEmbeddingResponse.model_validate(embed(live).json, strict=True)


def test_token_ids_are_embedded_as_they_are(live, folders):
    ids = SentenceTransformer(str(folders["embedder"])).tokenizer(TEXTS).input_ids
    by_text = embed(live).json
    assert embed(live, input=ids).json == by_text
    assert embed(live, input=ids[0]).json["data"] == by_text["data"][:1]


def test_the_most_inputs_come_back_in_order(live):
    texts = [some_words(random.Random(number % 100), 3) for number in range(2048)]
    with live.sdk() as sdk:
        found = vectors(sdk.embeddings.create(model="embedder", input=texts))
    assert (found[100:] == found[:-100]).all()
    assert len(np.unique(found, axis=0)) == 100
    assert error_of(embed(live, input=[*texts, "a"]), 400)["param"] == "input"


def test_documents_are_ranked_by_the_cross_encoders_scores(live, folders):
    expected = CrossEncoder(str(folders["reranker"])).rank("a boat", TEXTS)
    reply = rerank(live).json
    assert reply["results"] == [
        {"index": each["corpus_id"], "relevance_score": pytest.approx(each["score"], abs=1e-5)} for each in expected
    ]
    assert reply["usage"]["total_tokens"] == TOKENS + 3 * len(TEXTS) == ledger(live)[0][2]
    best = rerank(live, documents=[{"text": text, "id": 1} for text in TEXTS], top_n=2, return_documents=True).json
    assert best["results"] == [each | {"document": {"text": TEXTS[each["index"]]}} for each in reply["results"][:2]]
    assert len(rerank(live, top_n=99).json["results"]) == len(TEXTS)


def test_bad_input_is_a_400_that_names_it_and_costs_nothing(live, monkeypatch):
    monkeypatch.setattr(pooling_model, "MAX_REQUEST_TOKENS", 1000)
    too_long = TEXTS[3] + " boat"
    cases = [
        (embed(live, input=["a", too_long]), "input[1]", "takes 190 tokens, and it has 191"),
        (embed(live, input=too_long), "input", "too long"),
        (embed(live, input="boat " * 100_000), "input", "far more"),
        (embed(live, input="boat " * 5000), "input", "far more"),
        (embed(live, input=[[5] * 191]), "input[0]", "it has 191"),
        (embed(live, input=[[5], [100_000]]), "input[1]", "Its ids are 0 to"),
        (embed(live, input=[[-1]]), "input[0][0]", "an integer from 0"),
        (embed(live, input=[[]]), "input[0]", "1 or more items"),
        (embed(live, input=[]), "input", "1 or more items"),
        (embed(live, input=["a", ""]), "input[1]", "1 or more characters"),
        (embed(live, input=["a", 1]), "input", "an array of strings"),
        (embed(live, input=None), "input", "required"),
        (embed(live, input=[TEXTS[3]] * 6), "input", "over 1,000 tokens in all"),
        (embed(live, dimensions=61), "dimensions", "from 1 to 60"),
        (embed(live, dimensions=0), "dimensions", "1 or more"),
        (embed(live, encoding_format="int8"), "encoding_format", '"float"'),
        (embed(live, prompt_name="passage"), "prompt_name", "'query'"),
        (embed(live, input=[5], prompt_name="query"), "prompt_name", "is for text"),
        (embed(live, truncate_prompt_tokens=5), "truncate_prompt_tokens", "not a known parameter"),
        (rerank(live, documents=["a", "boat " * 196]), "documents[1]", "with the query is too long"),
        (rerank(live, query="boat " * 198), "query", "too long"),
        (rerank(live, documents=[]), "documents", "1 to 2,048"),
        (rerank(live, documents=[{"title": "a"}]), "documents[0].text", "required"),
        (rerank(live, top_n=-1), "top_n", "1 or more"),
        (rerank(live, model="embedder"), "model", "/v1/embeddings"),
        (embed(live, model="reranker"), "model", "/v1/rerank"),
        (live.post(CHAT), "model", "/v1/embeddings"),
    ]
    for reply, param, words in cases:
        assert error_of(reply, 400)["param"] == param
        assert words in reply.json["error"]["message"]
    assert cases[0][0].json["error"]["code"] == "context_length_exceeded"
    assert not live.records()


def test_a_tenant_sees_only_the_models_that_it_may_use(live):
    key = live.new_tenant("acme", models=["reranker"])
    assert error_of(embed(live, key), 404)["code"] == "model_not_found"
    assert [(m["id"], m["task"]) for m in live.call("GET", "/v1/models", key=key).json["data"]] == [
        ("reranker", "rerank")
    ]


def test_a_balance_pays_for_whole_requests(redis_url, live):
    set_prices(live)
    key = live.new_tenant("acme", prepaid=True)
    credit(live, "acme", "0.4")
    assert embed(live, key).status == 200
    assert error_of(embed(live, key), 429)["code"] == "insufficient_quota"
    assert balance(live, "acme") == Fraction("0.4") - Fraction(TOKENS, 1000)


def test_a_rate_limit_counts_every_input_and_is_in_the_headers(live):
    key = live.new_tenant("acme", limits={"tokens_per_minute": 300})
    assert embed(live, key).headers["x-ratelimit-limit-tokens"] == "300"
    assert error_of(embed(live, key), 429)["code"] == "rate_limit_exceeded"
    assert live.metric("prompt_tokens_total", tenant="acme") == TOKENS


def test_a_keyed_request_is_replayed_and_billed_once(live):
    first, again = (embed(live, headers={"idempotency-key": "one"}, input=TEXTS * 40) for _ in range(2))
    assert (again.text, again.headers["idempotent-replayed"]) == (first.text, "true")
    assert ledger(live) == [("embedder", "completed", 40 * TOKENS, 0)]
    assert embed(live, headers={"idempotency-key": "one"}).status == 422


def test_a_disconnect_stops_the_work_and_bills_what_was_computed(gated):
    engine = gated.gateway.engine_client.engine
    with gated.connect(gated.raw_request(EMBED, **LONG, prompt=None)):
        gated.gate.steps.release(2)
        wait_until(lambda: gated.gate.entered == 3)
    wait_until(engine._inbox.qsize)
    gated.gate.open()
    assert wait_until(lambda: ledger(gated)) == [("embedder", "cancelled", 45, 0)]


def test_a_deadline_is_refused_or_enforced(gated):
    assert error_of(embed(gated, deadline_ms=0.001), 429)["code"] == "deadline_exceeded"
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, gated, **LONG, deadline_ms=1000)
        wait_until(lambda: gated.gate.entered and gated.gateway.engine_client.engine._inbox.qsize())
        gated.gate.open()
        assert error_of(reply.result(), 504)["code"] == "deadline_exceeded"
    assert ledger(gated) == [("embedder", "deadline_exceeded", 15, 0)]


def test_a_long_request_renews_its_lease_and_so_finds_its_tenant_suspended(gated, monkeypatch):
    monkeypatch.setattr(renewals, "RENEW_EVERY_S", 0.01)
    engine, aborted = gated.gateway.engine_client.engine, []
    monkeypatch.setattr(engine, "abort", lambda name, abort=engine.abort: (abort(name), aborted.append(name)))
    with ThreadPoolExecutor() as pool:
        reply = pool.submit(embed, gated, **LONG)
        wait_until(lambda: gated.gate.entered)
        assert gated.admin("PATCH", "/tenants/default", {"suspended": True}).status == 200
        wait_until(lambda: aborted)
        gated.gate.open()
        assert error_of(reply.result(), 403)["code"] == "tenant_suspended"


def test_a_fault_in_the_engine_is_free_and_the_next_request_works(gated):
    runner, gated.gate._runner = gated.gate._runner, None
    gated.gate.open()
    assert error_of(embed(gated), 500)["code"] == "engine_error"
    gated.gate._runner = runner
    assert embed(gated).status == 200
    assert ledger(gated) == [("embedder", "failed", 0, 0), ("embedder", "completed", TOKENS, 0)]


def test_a_batch_of_embeddings_is_billed_once_in_the_batch_tier(live):
    bodies = [{"model": "embedder", "input": given} for given in (TEXTS, ["a"] * 500, "boat " * 200)]
    lines = [json.dumps({"custom_id": str(n), "method": "POST", "url": EMBED, "body": b}) for n, b in enumerate(bodies)]
    with live.sdk() as sdk:
        batch = ended(sdk, submit(sdk, lines, EMBED))
        answers, (failure,) = read(sdk, batch.output_file_id), read(sdk, batch.error_file_id)
    assert sorted((r["tier"], r["prompt_tokens"]) for r in live.records()) == [("batch", TOKENS), ("batch", 1500)]
    assert (batch.model, batch.usage.input_tokens) == ("embedder", TOKENS + 1500)
    assert answers[0]["response"]["body"] == embed(live).json
    assert failure["response"]["body"]["error"]["code"] == "context_length_exceeded"


def test_a_model_is_loaded_and_unloaded_while_another_serves(live, tmp_path):
    folder = save_embedder(tmp_path / "decoder", "Qwen3", "lasttoken", [])
    assert live.admin("POST", "/models", {"model": str(folder), "name": "decoder"}).status < 300
    while (reply := embed(live, model="decoder", input="a boat")).status == 503:
        assert embed(live).status == 200
    expected = SentenceTransformer(str(folder)).encode("a boat")
    assert np.abs(reply.json["data"][0]["embedding"] - expected).max() < 0.01
    assert live.admin("DELETE", "/models/decoder").status < 300
    wait_until(lambda: "decoder" not in live.gateway.engine_client.engine._models)
    with live.sdk() as sdk, pytest.raises(openai.NotFoundError):
        sdk.embeddings.create(model="decoder", input="a boat")


def test_an_alias_keeps_a_tenant_on_one_target_or_routes_by_length(start, folders):
    live = start(extra_models=({"model": str(folders["embedder"]), "name": "short", "max_model_len": 20},))
    live.admin("PUT", "/aliases/mixed", {"targets": [{"model": "embedder"}, {"model": "short"}]})
    assert len({embed(live, model="mixed", input=str(n), user=str(n)).json["model"] for n in range(12)}) == 1
    targets = [{"model": "short", "max_prompt_tokens": 20}, {"model": "embedder", "min_prompt_tokens": 21}]
    live.admin("PUT", "/aliases/sized", {"targets": targets})
    assert [embed(live, model="sized", input=TEXTS[:n]).json["model"] for n in (1, 2)] == ["short", "embedder"]


def test_an_alias_moves_no_tenant_to_another_model_while_its_own_is_not_loaded(start, folders):
    def answers(alias):
        replies = [embed(live, key, model=alias, input="a boat").json for key in keys]
        return [reply.get("model") or reply["error"]["code"] for reply in replies]

    live = start(extra_models=({"model": str(folders["embedder"]), "name": "other"},))
    keys = [live.new_tenant(f"t{number}") for number in range(16)]
    for name, targets in {
        "mixed": [{"model": "embedder"}, {"model": "other"}],
        "standby": [{"model": "embedder", "weight": 0}, {"model": "other"}],
        "only": [{"model": "other"}],
        "sized": [{"model": "embedder", "max_prompt_tokens": 20}, {"model": "other", "min_prompt_tokens": 21}],
    }.items():
        live.admin("PUT", f"/aliases/{name}", {"targets": targets})
    before = answers("mixed")
    assert set(before) == {"embedder", "other"}
    unload(live, "other")
    assert answers("mixed") == [name.replace("other", "model_unavailable") for name in before]
    assert {*answers("standby"), *answers("only")} == {"model_unavailable"}
    assert set(answers("sized")) == {"embedder"}
    assert error_of(embed(live, model="sized"), 503)["code"] == "model_unavailable"
    live.gateway.catalogue.loading.add("other")
    assert answers("mixed") == [name.replace("other", "model_loading") for name in before]


@pytest.mark.parametrize("text", ["a boat", " ".join(TEXTS * 20)], ids=["short", "past the context"])
def test_a_text_is_tokenized_as_each_model_reads_it(live, folders, text):
    def tokenize(model, **fields):
        return live.call("POST", "/tokenize", {"model": model, "prompt": text, **fields}).json

    single = SentenceTransformer(str(folders["embedder"])).tokenizer
    ids = single(text).input_ids
    assert tokenize("embedder", return_token_strs=True) == {
        "count": len(ids),
        "max_model_len": live.call("GET", "/v1/models/embedder").json["max_model_len"],
        "tokens": ids,
        "token_strs": single.convert_ids_to_tokens(ids),
    }
    assert tokenize("embedder", prompt_name="query")["tokens"] == single("the question is: " + text).input_ids
    pair = CrossEncoder(str(folders["reranker"])).tokenizer
    assert tokenize("reranker", query="a boat")["tokens"] == pair("a boat", text).input_ids
    assert tokenize("reranker")["tokens"] == pair("", text).input_ids
    assert live.records() == []


def test_what_cannot_be_tokenized_is_named(live):
    for body, param, code in [
        ({"prompt": "a"}, "model", "missing_required_parameter"),
        ({"model": "embedder", "messages": [{"role": "user", "content": "a"}]}, "messages", "unsupported_parameter"),
        ({"model": "embedder", "prompt": "a", "query": "a"}, "query", "unsupported_parameter"),
        ({"model": "reranker", "prompt": "a", "prompt_name": "query"}, "prompt_name", "unsupported_parameter"),
        ({"model": "embedder", "prompt": "a", "add_special_tokens": False}, "add_special_tokens", "invalid_value"),
        ({"model": "embedder", "prompt": "a " * 270_000}, "prompt", "context_length_exceeded"),
    ]:
        error = error_of(live.call("POST", "/tokenize", body), 400)
        assert (error["param"], error["code"]) == (param, code)
    assert "model is required" in error_of(live.call("POST", "/detokenize", {"tokens": [5]}), 400)["message"]


def test_a_price_is_set_with_no_output_price_and_no_advice_on_caching(live):
    fairlane = Fairlane(live)
    live.admin("PUT", "/aliases/vectors", {"targets": [{"model": "embedder"}]})
    for name in ("embedder", "reranker", "vectors"):
        price = fairlane.json("prices", "set", "--model", name, "--input", "0.5")["prices"][name]["default"]
        assert (price["input"], price["output"], fairlane.notes) == ("0.5", "0", "")
    flex = ("--model", "embedder", "--tier", "flex")
    assert "so give --input" in fairlane("prices", "set", *flex, "--output", 1, fails=True)


def test_the_load_test_compares_a_server_with_sentence_transformers(start, folders, monkeypatch):
    monkeypatch.setattr(load_test, "MAX_WORDS", 150)
    monkeypatch.setattr(load_test.signal, "signal", lambda *given: None)
    live = start()
    options = ["--key", live.key, "--texts", "20", "--per-request", "3", "--batch-size", "4"]
    result = CliRunner().invoke(
        load_test.main, [f"ours={live.url}", *options, "--sentence-transformers", str(folders["embedder"])]
    )
    assert result.output.count("| 1.000000 |") == 2, result.output
    assert "times the fastest other, sentence-transformers, batches of 4" in result.output


def test_a_tenants_prompt_limit_is_for_each_input_and_for_a_query_with_each_document(start):
    live = start(default_max_prompt_tokens=12)
    assert live.call("POST", EMBED, {"model": "embedder", "input": [[7] * 12] * 3}).status == 200
    for path, body, param in [
        (EMBED, {"model": "embedder", "input": [[7], [7] * 13]}, "input[1]"),
        (EMBED, {"model": "embedder", "input": ["a", "word " * 5000]}, "input[1]"),
        (RERANK, {"model": "reranker", "query": TEXTS[2], "documents": [TEXTS[0], TEXTS[2]]}, "documents[1]"),
    ]:
        error = error_of(live.call("POST", path, body), 400)
        assert (error["code"], error["param"]) == ("context_length_exceeded", param)
        assert "max_prompt_tokens" in error["message"]
    assert len(live.records()) == 1


def test_the_steps_of_a_model_that_does_not_generate_cannot_be_changed(start):
    live = start()
    assert live.admin("GET", "/settings").json["data"] == []
    for named in ({}, {"model": "embedder"}):
        assert (
            "generate text" in error_of(live.admin("PATCH", "/settings", {"max_num_seqs": 1, **named}), 400)["message"]
        )
