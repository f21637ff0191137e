"""Adapters that the real peft saved, uploaded to real servers, against peft's own results."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pytest
import torch
import transformers

from tests.support.live import TEXT
from tests.support.peft_files import adapters_key, save_adapter, upload
from tests.support.process import server_process
from tests.support.tiny_models import save_tiny

pytestmark = pytest.mark.long

FLAGS = ("--dtype", "float32", "--kv-cache-dtype", "float32", "--kv-cache-memory", "64MiB", "--max-model-len", "256")
OPTIONS = [
    {"r": 16, "lora_alpha": 32},
    {"r": 5, "use_rslora": True, "target_modules": ["q_proj", "v_proj", "down_proj"], "rank_pattern": {"v_proj": 3}},
]
NEW_TOKENS = 16


def greedy_text(model, tokenizer, prompt):
    tokens = tokenizer(prompt, return_tensors="pt")
    output = model.generate(**tokens, max_new_tokens=NEW_TOKENS, do_sample=False, eos_token_id=2, pad_token_id=2)
    return tokenizer.decode(output[0, tokens.input_ids.shape[1] :], skip_special_tokens=True)


def served_text(server, model, prompt):
    reply = server.post(TEXT, model=model, prompt=prompt, max_tokens=NEW_TOKENS, temperature=0)
    assert reply.status == 200, reply.text
    return reply.json["choices"][0]["text"]


def test_smollm2_with_each_adapter_and_with_none_gives_pefts_greedy_text_in_one_batch(tmp_path, smollm_folder):
    prompt = "The three most important things to know about the ocean are"
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    model = transformers.AutoModelForCausalLM.from_pretrained(smollm_folder, dtype=torch.float32)
    with server_process(tmp_path, *FLAGS) as server:
        server.key = adapters_key(server, "acme")
        expected = {server.model: greedy_text(model, tokenizer, prompt)}
        for number, options in enumerate(OPTIONS):
            files, oracle = save_adapter(model, tmp_path / "adapter", std=0.05, **options)
            assert upload(server, f"a{number}", files).status == 200
            expected[f"a{number}"] = greedy_text(oracle, tokenizer, prompt)
        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(lambda name: served_text(server, name, prompt), expected)) == list(expected.values())
    assert len(set(expected.values())) == 3


def test_an_upload_to_one_replica_serves_on_another_and_a_replacement_reuses_no_cache(
    tmp_path, smollm_folder, redis_server
):
    prompt = "A prompt that is long enough to fill pages of the cache. " * 6
    model = save_tiny(tmp_path / "model", "Llama", vocab_size=49152)
    tokenizer = transformers.AutoTokenizer.from_pretrained(smollm_folder)
    tokenizer.save_pretrained(tmp_path / "model")
    flags = (*FLAGS, "--threads", "1", "--redis-url", redis_server.url, "--files-dir", str(tmp_path / "files"))
    with ExitStack() as servers:
        for name in "12":
            (tmp_path / name).mkdir()
        first, second = (
            servers.enter_context(server_process(tmp_path / name, *flags, model=str(tmp_path / "model")))
            for name in "12"
        )
        first.key = second.key = adapters_key(first, "acme")
        texts = {served_text(second, second.model, prompt)}
        for options in OPTIONS:
            files, oracle = save_adapter(model, tmp_path / "adapter", **options)
            assert upload(first, "a", files).status == 200
            texts.add(expected := greedy_text(oracle, tokenizer, prompt))
            assert [served_text(each, "a", prompt) for each in (second, second, first)] == [expected] * 3
        assert len(texts) == 3
        assert [bool(record["cached_tokens"]) for record in first.records()] == [False, *[False, True, False] * 2]
        second.call("DELETE", "/v1/adapters/a")
        assert first.post(TEXT, model="a").status == 404
