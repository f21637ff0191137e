import json

from click.testing import CliRunner

from loadtest.inside.__main__ import main as inside
from tests.support import program
from tests.support.tiny_models import save_tiny


def test_each_microbenchmark_runs(tmp_path, smollm_folder):
    program("redis-server")
    (trace := tmp_path / "trace.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n2024-01-01,50,5\n2024-01-01,9,30\n"
    )
    cases = [
        {"id": "a", "schema": {"type": "null"}, "tests": [{"data": None, "valid": valid}]} for valid in (True, False)
    ]
    (schemas := tmp_path / "schemas.jsonl").write_text("\n".join(map(json.dumps, cases)))
    (calls := tmp_path / "calls.jsonl").write_text(
        '{"timestamp": 0, "input_length": 1100, "output_length": 1, "hash_ids": [0, 1, 2]}\n' * 4
    )
    save_tiny(tiny := tmp_path / "tiny", "Llama")
    for arguments, status, expected in [
        (["eviction", calls], 0, "LRU, hits (and work saved): 0.5M 75.0% (75.0%)"),
        (["eviction", trace], 1, "with hash_ids"),
        (["limits", tiny], 0, "prefix, tokens/s at most"),
        (["kernels", tiny, "--kv-cache-memory", "16MiB"], 0, "16 x 1 tokens after 192: all"),
        (["growth", tiny, "--rounds", 1, "--output-tokens", 16], 0, "320 short requests"),
        (["resume", tiny, "--tokens", 160, "--rounds", 1], 0, "kv_host_memory: 0."),
        (["fairness", trace, "--tenants", 6, "--steps", 50], 0, "weight 4"),
        (
            ["store", "--requests", 2, "--replicas", 2, "--rounds", 1, "--output-tokens", 8],
            0,
            "of Redis CPU time a request",
        ),
        (["schemas", schemas], 1, "{'right': 1, 'accepts an invalid instance': 1}"),
    ]:
        result = CliRunner().invoke(inside, list(map(str, arguments)), catch_exceptions=False)
        assert (result.exit_code, expected in result.output) == (status, True), result.output
