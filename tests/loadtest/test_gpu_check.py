"""A rehearsal of `make gpu-check` at a size that the interpreter can take, and of the FP8 report."""

import re

import pytest
import torch
from click.testing import CliRunner

from loadtest.gpu.__main__ import main, run_tests
from loadtest.gpu.figures import LLAMA_8B, Scale, figures
from loadtest.inside.fidelity import fidelity
from tests.support.gpu import DEVICE


def test_every_figure_is_measured():
    sizes = {"vocab_size": 99, "hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1}
    config = LLAMA_8B | sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 64}
    lines = list(figures(DEVICE, Scale(config, "float16", 4096, 16, 2, 40, 20, (1, 3), 4, 2, 1)))
    assert [re.match("[a-z ]+", line)[0].strip() for line in lines] == [
        *("copy bandwidth", "decode attention", "the same in", "prefill attention", "batch", "batch")
    ]
    assert not re.search("nan|inf", " ".join(lines))


def test_one_failing_file_fails_the_check_and_is_shown(tmp_path, capfd):
    for name, outcome in (("good", True), ("bad", False)):
        (tmp_path / f"test_{name}.py").write_text(f"def test_{name}():\n    assert {outcome}\n")
    assert not run_tests(tmp_path)
    assert re.search(r"(?s)assert False.*test_bad\.py.*1 failed, 1 passed", capfd.readouterr().out)


@pytest.mark.skipif(torch.cuda.is_available(), reason="there is a GPU")
def test_without_a_gpu_it_fails_and_says_why():
    result = CliRunner().invoke(main)
    assert (result.exit_code, "this needs a GPU" in result.output) == (1, True)


@pytest.mark.parametrize("kv_dtype", ["auto", "fp8"])
def test_fidelity_is_perfect_against_itself_and_close_in_fp8(smollm_folder, kv_dtype):
    flags = ["--kv-cache-dtype", kv_dtype, "--tokens", "32", "--context", "256", "--haystacks", "1"]
    output = CliRunner().invoke(fidelity, flags, catch_exceptions=False).stdout
    agreement, divergence, found = (float(re.search(p, output)[1]) for p in (r"([\d.]+)%", r"mean (\S+),", r"(\d+) of"))
    assert (agreement, divergence) == (100, 0) if kv_dtype == "auto" else agreement > 85 and 0 < divergence < 0.05
    assert found >= 5
