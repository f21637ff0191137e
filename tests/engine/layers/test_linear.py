import pytest
import torch

from fairlane.engine.backends.reference import ReferenceBackend
from fairlane.errors import StartupError
from tests.support.tiny_models import EXPERTS, build, save_tiny


@pytest.mark.parametrize(
    ("quantization", "linear", "embedding"),
    [("int8", "int8", "int8"), ("int4", "int4", "int8"), ("fp8", "fp8", "float32")],
)
def test_each_linear_has_its_name_and_the_weight_format_of_its_kind(tmp_path, quantization, linear, embedding):
    save_tiny(tmp_path, "Mixtral", **EXPERTS)
    model = build(tmp_path, backend="reference", quantization=quantization).runner.model
    layer = model.layers[1]
    linears = *layer.self_attn.qkv_proj._linears, layer.mlp.down_proj, layer.mlp.router, model.lm_head._linear
    assert {each.name: each.weight_format.name for each in linears} == {
        "model.layers.1.self_attn.qkv_proj": linear,
        "model.layers.1.experts.down_proj": linear,
        "model.layers.1.block_sparse_moe.gate": "float32",
        "lm_head": embedding,
    }


def test_a_weight_format_that_the_backend_lacks_is_refused_by_name(tmp_path, monkeypatch):
    save_tiny(tmp_path, "Llama")
    monkeypatch.setattr(ReferenceBackend, "weight_dtypes", [torch.float32])
    with pytest.raises(StartupError, match=r"layers\.0\.self_attn\.qkv_proj has fp8 weights, for which the reference"):
        build(tmp_path, backend="reference", quantization="fp8")
