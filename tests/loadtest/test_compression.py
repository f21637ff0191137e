import shutil

import pytest
from click.testing import CliRunner

from loadtest.inside.compression import compression
from tests.support.tiny_models import save_tiny


@pytest.mark.long
def test_the_measurement_shows_less_memory_for_fewer_kept_tokens(tmp_path, smollm_folder):
    save_tiny(tmp_path, "Llama", vocab_size=49152, max_position_embeddings=1024)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(smollm_folder / name, tmp_path)
    arguments = [str(tmp_path), "--context", "768", "--questions", "2", "--reply-tokens", "8"]
    result = CliRunner().invoke(compression, arguments, catch_exceptions=False)
    rows = [line.strip("| ").split(" | ") for line in result.stdout.splitlines()[3:]]
    assert [row[0] for row in rows] == ["off", "snapkv", "snapkv", "h2o", "h2o"]
    full, *compressed = (float(row[2]) for row in rows)
    assert full > compressed[0] > compressed[1]
    assert full > compressed[2] > compressed[3]
