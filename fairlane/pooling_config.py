"""Reads how a model turns a text into a vector or a score, from sentence-transformers' files, old or new."""

import json
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import Annotated, Any, Final, Literal, TypeVar, get_args

import msgspec

from fairlane.errors import StartupError
from fairlane.files import read_json, read_text

Task = Literal["embed", "rerank"]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]
Activation = Literal["Identity", "Tanh", "Sigmoid", "ReLU"]
Positive = Annotated[int, msgspec.Meta(ge=1)]

ENCODER_TYPES: Final = ("bert", "roberta", "xlm-roberta")
DECODER_TYPES: Final = ("llama", "mistral", "qwen2", "qwen3")
MODULES_FILE: Final = "modules.json"

_MODEL_FILE: Final = "config_sentence_transformers.json"
_TRANSFORMER_FILES: Final = [f"sentence_{name}_config.json" for name in ("bert", "roberta", "xlm-roberta")]
_OLD_MODE_KEYS: Final[dict[str, PoolingMode]] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_EMBEDDING: Final = {"module_input_name": "sentence_embedding", "module_output_name": "sentence_embedding"}
_TRANSFORMER_VALUES: Final[dict[Task, dict[str, object]]] = {
    "embed": {
        "transformer_task": "feature-extraction",
        "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
        "module_output_name": "token_embeddings",
    },
    "rerank": {
        "transformer_task": "sequence-classification",
        "modality_config": {"text": {"method": "forward", "method_output_name": "logits"}},
        "module_output_name": "scores",
    },
}

Parsed = TypeVar("Parsed", bound=msgspec.Struct)


@dataclass(frozen=True)
class Dense:
    folder: Path  # of its weights
    inputs: int
    outputs: int
    has_bias: bool
    activation: Activation


@dataclass(frozen=True)
class Normalize:
    pass


@dataclass(frozen=True)
class PoolingConfig:
    task: Task
    dimensions: int  # of a result. A score has 1
    max_seq_length: int | None  # as the files give it. The model's positions may be fewer
    modes: tuple[PoolingMode, ...] = ("cls",)  # whose vectors are concatenated
    modules: tuple[Dense | Normalize, ...] = ()  # that follow the pooling
    score_activation: Activation = "Identity"
    includes_prompt: bool = True  # in the tokens that are pooled
    lowercases: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # by name. One is put before the text
    default_prompt_name: str | None = None


class _Module(msgspec.Struct):
    type: str
    path: str = ""

    @property
    def kind(self) -> str:
        package, _, name = self.type.rpartition(".")
        return name if package.partition(".")[0] == "sentence_transformers" else self.type


class _ModelFile(msgspec.Struct):
    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    activation_fn: str | None = None
    truncate_dim: Positive | None = None


class _TransformerFile(msgspec.Struct):
    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    unpad_inputs: bool | None = None  # changes no result


class _PoolingFile(msgspec.Struct):
    embedding_dimension: int | None = None
    word_embedding_dimension: int | None = None
    pooling_mode: PoolingMode | list[PoolingMode] = []
    include_prompt: bool = True


class _DenseFile(msgspec.Struct):
    in_features: Positive
    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"


class _HFFile(msgspec.Struct):
    hidden_size: Positive = 768
    architectures: list[str] | None = None
    id2label: dict[str, Any] | None = None
    num_labels: int | None = None
    sentence_transformers: dict[str, Any] = {}
    sbert_ce_default_activation_function: str | None = None


def read_pooling_config(folder: Path) -> PoolingConfig | None:
    """None for a model that generates text. It needs no weights."""
    raw = read_json(folder / "config.json")
    model_type = raw.get("model_type")
    modules = _read_modules(folder)
    has_pooling = any(module.kind == "Pooling" for module in modules)
    if model_type not in ENCODER_TYPES and not has_pooling:
        return None
    if model_type not in (*ENCODER_TYPES, *DECODER_TYPES):
        raise StartupError(
            f"{folder}: model_type {model_type!r} is not supported for embeddings; "
            f"supported are {', '.join((*ENCODER_TYPES, *DECODER_TYPES))}"
        )
    if "AutoModel" in str(raw.get("auto_map")):
        raise StartupError(f"{folder}: auto_map names the model's own code, which this server does not run")
    hf = _parse(folder / "config.json", _HFFile, raw)
    described = _parse(folder / _MODEL_FILE, _ModelFile) if modules else _ModelFile()
    task = "embed" if has_pooling else _task_of(folder, hf)
    _check_order(folder, modules, task)
    transformer = _read_transformer(folder, task) if modules else _TransformerFile()
    prompts = {name: text or "" for name, text in described.prompts.items()}
    if described.default_prompt_name not in (None, *prompts):
        raise StartupError(f"{folder / _MODEL_FILE}: default_prompt_name names none of its prompts")
    common: dict[str, Any] = {
        "max_seq_length": transformer.max_seq_length or _tokenizer_limit(folder),
        "lowercases": transformer.do_lower_case,
        "prompts": prompts,
        "default_prompt_name": described.default_prompt_name,
    }
    if task == "rerank":
        return PoolingConfig(task, 1, score_activation=_score_activation(folder, hf, described), **common)
    modes, includes_prompt = _read_pooling(folder / modules[1].path) if modules else (("mean",), True)
    later, width = _read_later_modules(folder, modules[2:], len(modes) * hf.hidden_size)
    dimensions = min(width, described.truncate_dim or width)
    return PoolingConfig(task, dimensions, modes=modes, modules=later, includes_prompt=includes_prompt, **common)


def module_files(folder: Path, *, weights: bool) -> list[str]:
    """The other files that a folder's modules.json calls for. Some of them may not exist."""
    if not (modules := _read_modules(folder)):
        return []
    names = [_MODEL_FILE, *_TRANSFORMER_FILES]
    names += [f"{module.path}/config.json" for module in modules if module.path]
    return names + [f"{module.path}/model.safetensors" for module in modules if weights and module.kind == "Dense"]


def _read_modules(folder: Path) -> list[_Module]:
    path = folder / MODULES_FILE
    try:
        modules = msgspec.json.decode(read_text(path), type=list[_Module]) if path.exists() else []
    except msgspec.DecodeError as error:
        raise StartupError(f"{path} must be a list of modules, each with a type and a path: {error}") from error
    for module in modules:
        if module.path.startswith("/") or ".." in PurePosixPath(module.path).parts:
            raise StartupError(f"{path}: the path {module.path!r} is outside the model's folder")
    return modules


def _task_of(folder: Path, hf: _HFFile) -> Task:
    """An encoder with no head, or with that of its pretraining, is mean-pooled, as in sentence-transformers."""
    name = (hf.architectures or ["Model"])[0]
    if name.endswith("ForSequenceClassification"):
        return "rerank"
    if not name.endswith(("Model", "ForMaskedLM", "ForPreTraining")):
        raise StartupError(
            f"{folder}: architecture {name} is not supported; an encoder must be a base model, for embeddings, or "
            "ForSequenceClassification, for reranking"
        )
    return "embed"


def _check_order(folder: Path, modules: list[_Module], task: Task) -> None:
    first = ["Transformer", "Pooling"] if task == "embed" else ["Transformer"]
    later = ["Dense", "Normalize", "Dropout"] if task == "embed" else []
    kinds = [module.kind for module in modules]
    if kinds and (kinds[: len(first)] != first or not set(kinds[len(first) :]) <= set(later)):
        then = f", and then any of {', '.join(later)}" if later else " alone"
        raise StartupError(
            f"{folder / MODULES_FILE}: the modules {', '.join(kinds)} are not supported; "
            f"supported is {', '.join(first)}{then}"
        )
    if modules and modules[0].path not in ("", "."):
        raise StartupError(
            f"{folder / MODULES_FILE}: the Transformer is in {modules[0].path}, and must be in the model's own folder; "
            "load and save the model with a current sentence-transformers"
        )


def _read_transformer(folder: Path, task: Task) -> _TransformerFile:
    path = next((folder / name for name in _TRANSFORMER_FILES if (folder / name).exists()), None)
    return _parse(path, _TransformerFile, only=_TRANSFORMER_VALUES[task]) if path else _TransformerFile()


def _tokenizer_limit(folder: Path) -> int | None:
    limit = read_json(folder / "tokenizer_config.json", optional=True).get("model_max_length")
    return limit if isinstance(limit, int) and 0 < limit < 2**31 else None


def _read_pooling(folder: Path) -> tuple[tuple[PoolingMode, ...], bool]:
    raw = read_json(path := folder / "config.json")
    old_modes = [mode for key, mode in _OLD_MODE_KEYS.items() if raw.pop(key, False)]
    pooling = _parse(path, _PoolingFile, raw, only={})
    modes = [pooling.pooling_mode] if isinstance(pooling.pooling_mode, str) else pooling.pooling_mode
    return tuple(modes or old_modes or ["mean"]), pooling.include_prompt


def _read_later_modules(folder: Path, modules: list[_Module], width: int) -> tuple[tuple[Dense | Normalize, ...], int]:
    """Also returns the width of what the last one gives."""
    found: list[Dense | Normalize] = []
    for module in modules:
        path = folder / module.path / "config.json"
        if module.kind == "Normalize":
            if module.path:
                _parse(path, msgspec.Struct, only=_ON_EMBEDDING)
            found.append(Normalize())
        elif module.kind == "Dense":
            dense = _parse(path, _DenseFile, read_json(path), only=_ON_EMBEDDING)
            if dense.in_features != width:
                raise StartupError(f"{path}: in_features is {dense.in_features}, but the module before gives {width}")
            activation = _activation(path, dense.activation_function)
            found.append(Dense(path.parent, width, dense.out_features, dense.bias, activation))
            width = dense.out_features
    return tuple(found), width


def _score_activation(folder: Path, hf: _HFFile, described: _ModelFile) -> Activation:
    if (labels := len(hf.id2label or ()) or hf.num_labels or 2) != 1:
        raise StartupError(f"{folder}: the classifier has {labels} labels, and a reranker must have one, its score")
    name = described.activation_fn or hf.sentence_transformers.get("activation_fn")
    return _activation(folder, str(name or hf.sbert_ce_default_activation_function or "torch.nn.Sigmoid"))


def _activation(path: Path, full_name: str) -> Activation:
    names: tuple[Activation, ...] = get_args(Activation)
    for name in names:
        if full_name.startswith("torch.nn.") and full_name.endswith(f".{name}"):
            return name
    raise StartupError(f"{path}: the activation {full_name} is not supported; supported are torch's {', '.join(names)}")


def _parse(
    path: Path, kind: type[Parsed], raw: dict[str, Any] | None = None, *, only: dict[str, Any] | None = None
) -> Parsed:
    """With `only`, a key that `kind` lacks must be empty or have the value there, as it could change the result."""
    raw = read_json(path, optional=True) if raw is None else raw
    for key, value in raw.items():
        if only is not None and key not in kind.__struct_fields__ and value and value != only.get(key):
            supported = f"; only {json.dumps(only[key])} is" if key in only else ""
            raise StartupError(f"{path}: {key} {json.dumps(value)[:200]} is not supported{supported}")
    try:
        return msgspec.convert(raw, kind)
    except msgspec.ValidationError as error:
        raise StartupError(f"{path} is not supported: {error}") from error
