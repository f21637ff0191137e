import json
import re
import shlex
import shutil

import pytest
from click.testing import CliRunner

from loadtest.routing.__main__ import main
from tests.support import program
from tests.support.process import COMMAND
from tests.support.tiny_models import SHAPE

pytestmark = pytest.mark.long


@pytest.fixture
def measure(tmp_path, smollm_folder):
    for name in ("haproxy", "redis-server"):
        program(name)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, tmp_path)
    config = SHAPE | {"model_type": "llama", "vocab_size": 49152, "max_position_embeddings": 8192}
    (tmp_path / "config.json").write_text(json.dumps(config))
    flags = "--port {port} --device cpu --load-format dummy --threads 1 --kv-cache-memory 64MiB --max-num-seqs 2"

    def run(kind, *options):
        result = CliRunner().invoke(main, [kind, f"{shlex.join([*COMMAND, 'serve', str(tmp_path)])} {flags}", *options])
        assert result.exit_code == 0, result.output
        return [[float(each) for each in re.findall(r"([\d.]+)%", row)] for row in result.output.splitlines()[2:]]

    return run


def test_conversations_in_every_api_keep_their_cache_behind_haproxy(measure):
    sizes = ["--conversations", "24", "--clients", "3", "--system-tokens", "0", "--think-seconds", "0.01"]
    alone, routed = measure("conversations", *sizes)
    assert alone[0] > 50
    assert routed[1] >= 90


def test_both_tenants_shares_are_reported(measure):
    everywhere, on_two = measure("shares", "--clients", "4", "--weights", "3", "2", "--warm-up", "8", "--seconds", "5")
    assert everywhere[0] + on_two[0] == pytest.approx(100, abs=0.11)
    assert on_two[1] == pytest.approx(on_two[0] / 0.4, abs=0.2)
