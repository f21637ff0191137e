"""The HTTP phases of `make gpu-check`, on a tiny model and the CPU."""

import re
from dataclasses import replace

import click
import pytest
from tokenizers import Tokenizer

from fairlane.bench.words import WORDS
from loadtest.gpu import ranks
from loadtest.gpu.model import LLAMA_8B, write_model
from loadtest.gpu.serving import Trial, check_server
from loadtest.gpu.setups import SETUPS, SPLIT_SETUPS

TINY = LLAMA_8B | {"vocab_size": 2000, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
TINY |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 1024}
FLAGS = ["--device", "cpu", "--backend", "reference", "--threads", "1", "--kv-cache-memory", "4MiB"]
FLAGS += ["--max-num-seqs", "4", "--max-num-batched-tokens", "128"]
SMALL = {
    load.name: replace(
        load,
        clients=2,
        requests=4,
        input_tokens=8,
        shared_tokens=min(load.shared_tokens, 64),
        output_tokens=load.output_tokens if load.constrained else 16,
    )
    for load in Trial().workloads
}


def test_the_tokenizer_has_the_models_size_and_each_word_as_one_token(tmp_path):
    write_model(tmp_path, LLAMA_8B)
    tokenizer = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    assert tokenizer.get_vocab_size() == 128256
    assert [tokenizer.decode([token]) for token in tokenizer.encode(" " + " ".join(WORDS)).ids] == [
        f" {word}" for word in WORDS
    ]
    assert tokenizer.decode(tokenizer.encode(text := '{"Zoë": 7}\n').ids) == text


@pytest.mark.long
@pytest.mark.parametrize(
    ("setup", "status"),
    [
        ("serve-speculation", r"float16 KV of 256 bytes a token, [1-9]\d* of \d+ draft tokens accepted"),
        ("serve-fp8-kv", "fp8 KV of 72 bytes a token"),
        ("serve-pipeline", "float16 KV of 128 bytes a token"),
    ],
    ids=["speculation", "fp8", "pipeline"],
)
def test_every_workload_is_measured_and_the_status_shows_the_setup(setup, status, capsys):
    setup = (SETUPS | SPLIT_SETUPS)[setup]
    config = TINY | {"num_hidden_layers": 2} if setup.split else TINY
    check_server(setup, Trial(config, FLAGS, list(SMALL.values()), probe_s=0.01))
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines()[1:])
    assert list(lines) == ["chat", "prefix", "documents", "copy", "neighbour", "scoring", "status"]
    assert " over 512 tokens; " in lines["scoring"]
    assert lines["chat"].endswith("0 of 32 prompt tokens cached")
    assert re.search(r" [1-9]\d* of 288 prompt tokens cached", lines["prefix"])
    assert lines["documents"].endswith("4 of 4")
    assert re.search(status, lines["status"])
    assert not re.search(r"\b(nan|inf)x?\b", " ".join(lines.values()))


@pytest.mark.long
def test_a_heads_drafts_are_accepted_and_rejected_and_its_replies_are_scored_again(capsys):
    check_server(SETUPS["serve-head"], Trial(TINY, FLAGS, [SMALL["chat"]]))
    lines = dict(line.split(": ", 1) for line in capsys.readouterr().out.splitlines()[1:])
    assert re.fullmatch(r"\d+ tokens/s in 1 and \d+ tokens/s in 4 streams; .* off by 0\.00\d+ at most", lines["head"])


@pytest.mark.long
def test_failed_requests_cut_documents_and_features_that_stayed_off_each_fail_the_check(monkeypatch):
    setup = replace(SETUPS["serve"], speculation=True, fp8_kv=True)
    monkeypatch.setattr(type(setup), "flags", lambda *_: ["--speculative", "off"])
    workloads = [replace(SMALL["chat"], input_tokens=2000), replace(SMALL["documents"], output_tokens=3)]
    with pytest.raises(click.ClickException) as raised:
        check_server(setup, Trial(TINY, FLAGS, workloads))
    assert re.match("chat: 4 requests failed with HTTP 400", raised.value.message)
    assert raised.value.message.splitlines()[1:5] == [
        "documents: 4 documents are invalid",
        "no draft token was accepted",
        "no draft token was rejected",
        "the KV pool is no smaller than a 16-bit one",
    ]


@pytest.mark.long
def test_two_ranks_are_compared_with_one_before_and_after_kv_offload(capsys):
    ranks.check_ranks(TINY | {"num_hidden_layers": 3}, ["--device", "cpu", "--backend", "reference", "--threads", "1"])
    lines = capsys.readouterr().out.splitlines()
    assert [line.split(":")[0] for line in lines] == ["tensor", "pipeline"]
    assert all(re.search(r"off by 0\.00.*; [1-9]\d* tokens came back", line) for line in lines)


def test_other_logprobs_and_pages_that_did_not_come_back_each_fail_the_ranks():
    one = ranks.Answers([-1.0, -2.0], [-1.0, -2.0], 0)
    assert not list(ranks.faults(one._replace(restored_tokens=16), one))
    assert list(ranks.faults(ranks.Answers([-1.0, -3.0], [-1.0, float("nan")], 0), one)) == [
        "its logprobs are not one rank's",
        "its logprobs are not one rank's after KV offload",
        "no page came back from host memory",
    ]
