"""The load test of prefill/decode separation."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest

from fairlane.bench.client import RequestResult
from loadtest.disaggregation import Figures
from tests.support import program
from tests.support.tiny_models import SHAPE


def test_streams_count_only_while_long_prompts_are_open():
    figures = Figures()
    long = RequestResult(10, 14, [13.0], prompt_tokens=4000)
    stream = RequestResult(0, 21, [1.0, 9.0, 11.0, 12.0, 15.0, 21.0], output_tokens=12)
    figures.add([long], [stream])
    assert (figures.seconds, figures.gaps_ms, figures.stream_tokens) == (4, [2000, 1000, 3000], 4)
    assert (figures.long_ttft_ms, figures.stream_ttft_ms) == ([3000], [])


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="it pins replicas to two cores")
def test_it_runs_both_pairs_and_the_decode_replica_hands_every_long_prompt_over(tmp_path, smollm_folder):
    program("redis-server")
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, tmp_path)
    config = SHAPE | {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    serve = f"{sys.executable} -m fairlane serve {tmp_path} --load-format dummy --device cpu --threads 1"
    serve += " --kv-cache-memory 16MiB --port {port}"
    small = ["--streams", "2", "--prompts", "1", "--prompt-tokens", "641", "--rounds", "1", "--tenants", "one"]
    done = subprocess.run(
        [sys.executable, "-m", "loadtest.disaggregation", serve, *small], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.search(r"\| two mixed \|.*\n\| prefill \+ decode \|.*\nThe p99 gap is [\d.]+x", done.stdout)
    assert f"Tokens prefilled remotely: {3 * 640}. Fallbacks: 0." in done.stdout
