"""The scheme for each quant_method."""

from typing import Any, Final

import msgspec

from fairlane.engine.models.quantized.awq import Awq
from fairlane.engine.models.quantized.compressed_tensors import CompressedTensors
from fairlane.engine.models.quantized.fp8 import Fp8
from fairlane.engine.models.quantized.gptq import Gptq
from fairlane.engine.models.quantized.mxfp4 import Mxfp4
from fairlane.engine.models.quantized.scheme import Scheme, require
from fairlane.errors import StartupError

_SCHEMES: Final[dict[str, type[Scheme]]] = {
    "awq": Awq,
    "compressed-tensors": CompressedTensors,
    "fbgemm_fp8": Fp8,
    "fp8": Fp8,
    "gptq": Gptq,
    "mxfp4": Mxfp4,
}


def read_scheme(config: dict[str, Any]) -> Scheme | None:
    """From config.json's keys. compressed-tensors once wrote compression_config."""
    if not (stored := config.get("quantization_config") or config.get("compression_config")):
        return None
    try:
        method = msgspec.convert(stored, Scheme).quant_method.lower()
        require("quant_method", method, *_SCHEMES)
        scheme = msgspec.convert(stored | {"quant_method": method}, _SCHEMES[method])
    except msgspec.ValidationError as error:
        raise StartupError(f"quantization_config: {error}") from error
    return scheme if scheme.has_weights else None
