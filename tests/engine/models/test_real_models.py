import asyncio

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from fairlane.model_folder import find_model
from fairlane.tokenize.chat_template import Conversation
from fairlane.tokenize.encoder import load_encoder
from tests.support import GRANITE, SMOLLM
from tests.support.fake_runner import make_request
from tests.support.tiny_models import assert_scores, build, run_to_end, score

LARGER = [GRANITE, "ibm-granite/granite-4.0-350m", "allenai/OLMo-2-0425-1B-Instruct", "HuggingFaceTB/SmolLM3-3B"]
QUESTIONS = ["What is the capital of France?", "Write a Python function that reverses a list.", "Explain tides. 🌊"]


@pytest.mark.parametrize(
    "name", [SMOLLM, *(pytest.param(name, marks=[pytest.mark.slow, pytest.mark.timeout(1800)]) for name in LARGER)]
)
def test_greedy_text_matches_transformers_with_float32_kv(name):
    folder = find_model(name, weights=True)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(folder),
        AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
    )
    encoder, requests, expected = load_encoder(folder, 1), [], {}
    for question in QUESTIONS:
        messages = [{"role": "system", "content": "Be helpful."}, {"role": "user", "content": question}]
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        prompt = asyncio.run(encoder.encode_first([Conversation(messages)], 1000))
        assert prompt == inputs["input_ids"][0].tolist()
        expected[question] = model.generate(**inputs, do_sample=False, max_new_tokens=48)[0, len(prompt) :].tolist()
        end = frozenset([tokenizer.eos_token_id])
        requests.append(make_request(question, prompt, temperature=0, max_tokens=48, stop_tokens=end))
    encoder.close()
    text = [*prompt, *expected[question]]
    for backend in ("cpu", "reference"):
        parts = build(folder, backend=backend, kv_cache_memory=128 << 20, max_num_batched_tokens=20)
        outputs = run_to_end(parts.scheduler, parts.runner, requests)
        assert {question: [token.id for token in tokens] for question, tokens in outputs.items()} == expected
        if backend == "cpu":  # the text is in the prefix cache by now
            assert_scores(score(parts.scheduler, parts.runner, text, 5), model, text, 5, 1e-3)
            del model
