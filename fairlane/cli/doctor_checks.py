"""The checks of `fairlane doctor`. Each does what a start would, so opening an older store also migrates it."""

import asyncio
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, aclosing, closing
from pathlib import Path
from typing import Literal, NamedTuple

import torch
from msgspec.structs import replace

from fairlane.backup.report import counted
from fairlane.batches.folder import check_usable
from fairlane.cli.plan_pooling import size_pooling
from fairlane.cli.secrets import read_secret
from fairlane.config import Settings
from fairlane.engine.machine import DoesNotFit, format_size, free_memory_bytes, usable_cores
from fairlane.engine.models.checkpoint import SafetensorsCheckpoint
from fairlane.engine.models.loader import read_config
from fairlane.engine.runner.cpu import CpuRunner
from fairlane.engine.startup import auto_settings, memory_plan, self_check
from fairlane.engine.startup.cache_size import CacheSize
from fairlane.engine.startup.further_models import promised_bytes
from fairlane.engine.startup.runners import ModelSource, cpu_backend, load_cpu_runner
from fairlane.errors import StartupError
from fairlane.gateway.http.listeners import load_tls
from fairlane.gateway.peers.link import open_peer_link
from fairlane.gateway.pipeline.generation_config import read_defaults
from fairlane.gateway.pipeline.logits_processors import import_processors
from fairlane.model_folder import commit_of, find_config, find_model, find_pooling_config
from fairlane.parsers.registry import detect_formats
from fairlane.pooling_config import PoolingConfig, read_pooling_config
from fairlane.tenancy.store_api import LedgerStatus, StoreUnavailable
from fairlane.tenancy.store_factory import open_store
from fairlane.tenancy.stores.sqlite.data_folder import require_finished, require_not_moved
from fairlane.tenancy.stores.sqlite.file_system import require_shared_locks
from fairlane.tenancy.stores.sqlite.integrity import has_store
from fairlane.tenancy.stores.sqlite.schema import FILE_NAME
from fairlane.tokenize.encoder import load_encoder
from fairlane.tokenize.input_encoder import load_input_encoder

Verdict = Literal["ok", "warn", "FAIL", "skip"]
Result = tuple[Verdict, str]

_LOW_DISK_BYTES = 1 << 30
_REDIS_WARNING_SHARE = 0.5  # as the alert FairlaneRedisFilling


class Finding(NamedTuple):
    verdict: Verdict
    subject: str
    text: str


def examine(settings: Settings) -> Iterator[Finding]:
    checks: dict[str, Callable[[Settings], Result]] = {
        "device": _device,
        "model": _model,
        "kernels": _kernels,
        "store": _store,
        **({"ledger": _ledger} if settings.redis_url else {}),
        "files": _files,
        **({"peers": _peers} if settings.has_peers else {}),
        **({"logits": _logits_processors} if settings.logits_processors else {}),
        **({"tls": _tls} if settings.ssl_certfile else {}),
    }
    failed: set[str] = set()
    for subject, check in checks.items():
        if subject in ("model", "kernels") and failed:
            yield Finding("skip", subject, f"the {' and '.join(sorted(failed))} check must pass first")
            continue
        if subject == "ledger" and "store" in failed:
            yield Finding("skip", subject, "the store check must pass first")
            continue
        try:
            verdict, text = check(settings)
        except (StartupError, StoreUnavailable, OSError) as error:
            verdict, text = "FAIL", str(error)
        except Exception as error:  # from a compiler or a driver
            verdict, text = "FAIL", f"{type(error).__name__}: {str(error)[-300:]}"
        failed |= {subject} if verdict == "FAIL" else set()
        yield Finding(verdict, subject, text)


def _device(settings: Settings) -> Result:
    if auto_settings.select_device(settings).device == "cuda":
        free_bytes, total_bytes = torch.cuda.mem_get_info()
        return (
            "ok",
            f"{torch.cuda.get_device_name(0)}, with {format_size(free_bytes)} free of {format_size(total_bytes)}",
        )
    vectors = torch.backends.cpu.get_cpu_capability()
    text = f"{usable_cores()} cores ({vectors}), with {format_size(free_memory_bytes())} free"
    if settings.device != "auto":
        return "ok", text
    has_unused_gpu = auto_settings.has_gpu() or shutil.which("nvidia-smi")
    return "warn" if has_unused_gpu else "ok", f"{text}; no GPU is used, as {auto_settings.why_no_gpu()}"


def _model(settings: Settings) -> Result:
    pooling = read_pooling_config(folder := find_pooling_config(settings.model, settings.revision))
    verdict = _pooling_size(settings, folder, pooling) if pooling else _size(settings)
    folder = find_model(settings.model, settings.revision, weights=False)
    if pooling:
        load_input_encoder(folder, 1, is_for_pairs=pooling.task == "rerank", lowercases=pooling.lowercases).close()
    else:
        read_defaults(folder, ignore=settings.generation_config == "ignore")
        with closing(load_encoder(folder, 1, settings.chat_template)) as encoder:
            detect_formats(encoder.template, settings.tool_call_parser, settings.reasoning_parser)
    if settings.load_format != "dummy" and not commit_of(settings.model, folder):  # a hub model's are not fetched
        SafetensorsCheckpoint(folder)
    return verdict


def _size(settings: Settings) -> Result:
    try:
        size = memory_plan.plan_memory(settings, None, sum(promised_bytes(settings).values()))
    except DoesNotFit as error:
        if not error.fits_alone:
            raise
        return "warn", f"until other processes, such as a running server, free their memory, {error}"
    return (
        "ok",
        f"{settings.model}: {format_size(size.weight_bytes)} of weights, and KV for {size.kv_capacity_tokens:,} tokens",
    )


def _pooling_size(settings: Settings, folder: Path, pooling: PoolingConfig) -> Result:
    size = size_pooling(settings, folder, pooling, None)
    use = "embeddings of" if pooling.task == "embed" else "reranking"
    weights = format_size(size.weight_bytes)
    return "ok", f"{settings.model}: {weights} of weights, for {use} inputs of up to {size.context_tokens:,} tokens"


def _kernels(settings: Settings) -> Result:
    if read_pooling_config(folder := find_config(settings.model, settings.revision)):
        return "skip", "they are checked only for a model that generates text"
    config = read_config(folder)
    settings = auto_settings.fill_defaults(
        auto_settings.select_device(settings), config, memory_plan.stored_dtype(folder)
    )
    if settings.backend == "reference" or (settings.backend, settings.device) == ("triton", "cpu"):
        return "warn", f"--backend {settings.backend} is for comparison, and is slow; it was not checked"

    def load(own: Settings, model: ModelSource, size: CacheSize) -> CpuRunner:
        return load_cpu_runner(own, model, cpu_backend(own), size)

    if settings.device == "cuda":
        from fairlane.engine.runner import device
        from fairlane.engine.startup import gpu

        gpu.check_kernels(settings, config, device.CudaDevice())
        return "ok", "the triton backend agrees with the reference on layers of this model's shape"
    from fairlane.engine.backends.cpu import instructions

    self_check.check_kernels(settings, config, load)
    arithmetic = instructions.describe(settings, config.scheme.typical.code if config.scheme else None)
    return (
        "ok",
        f"the cpu backend agrees with the reference on layers of this model's shape, and multiplies {arithmetic}",
    )


def _store(settings: Settings) -> Result:
    folder = settings.data_folder
    if not (settings.redis_url or has_store(folder)):
        require_shared_locks(folder / FILE_NAME)
        require_not_moved(folder)
        require_finished(folder)
        return _disk_space(folder, f"the first start will create {folder / FILE_NAME}")

    async def check() -> list[str]:
        store = open_store(settings, beside_server=True)
        try:
            return await store.check()
        finally:
            await store.aclose()

    if risks := asyncio.run(check()):
        return "warn", "; ".join(risks)
    return (
        ("ok", "Redis accepts writes, and syncs each to disk")
        if settings.redis_url
        else _disk_space(folder, f"{folder / FILE_NAME} passes its integrity check")
    )


def _ledger(settings: Settings) -> Result:
    async def check() -> tuple[list[str], LedgerStatus]:
        async with aclosing(open_store(settings, beside_server=True)) as store:
            assert store.keeper
            risks = await store.keeper.start()
            await store.probe()
            return risks, store.keeper.status

    risks, status = asyncio.run(check())
    if status.fault:
        return "FAIL", status.fault
    text = f"Redis holds {counted(status.records_in_redis or 0, 'usage record')}"
    if (used_bytes := status.redis_used_bytes) and (max_bytes := status.redis_max_bytes):
        text += f", and uses {format_size(used_bytes)} of {format_size(max_bytes)}"
        if used_bytes > _REDIS_WARNING_SHARE * max_bytes:
            risks.append("Redis is filling up")
    if settings.ledger_url:
        text += "; the database at --ledger-url has all that have left it"
    else:
        text += "; without --ledger-url it keeps each for ever"
    return "warn" if risks else "ok", "; ".join([*risks, text])


def _files(settings: Settings) -> Result:
    check_usable(settings.files_folder)
    return _disk_space(settings.files_folder, f"{settings.files_folder} can be written")


def _peers(settings: Settings) -> Result:
    """On a free port, as a running server may have --peer-port."""
    with ExitStack() as resources:
        link = open_peer_link(replace(settings, peer_port=0), read_secret("FAIRLANE_PEER_KEY"), resources)
        assert link
        return "ok", f"FAIRLANE_PEER_KEY is set, and NIXL starts on {link.listener.getsockname()[0]}"


def _logits_processors(settings: Settings) -> Result:
    classes = import_processors(settings.logits_processors)
    return "ok", "; ".join(f"{each.name} takes {', '.join(sorted(each.keys)) or 'no arguments'}" for each in classes)


def _tls(settings: Settings) -> Result:
    load_tls(settings)
    return "ok", "the certificate and its key match"


def _disk_space(folder: Path, text: str) -> Result:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    try:
        with tempfile.TemporaryFile(dir=nearest, buffering=0) as file:
            file.write(b"\0")
    except OSError as error:
        raise StartupError(f"cannot write in {nearest}: {error.strerror}") from error
    free_bytes = shutil.disk_usage(nearest).free
    return "warn" if free_bytes < _LOW_DISK_BYTES else "ok", f"{text}; its disk has {format_size(free_bytes)} free"
