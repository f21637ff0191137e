"""Readies a built engine to exchange KV pages with other replicas."""

from pathlib import Path

from fairlane.engine.kv_cache.exporter import PageExporter
from fairlane.engine.machine import format_size
from fairlane.engine.startup.build import EngineParts, kv_fingerprint
from fairlane.engine_api import MAX_RUN_BYTES, KVFormat
from fairlane.errors import StartupError

# A run is copied in between two steps, and so is part of every stream's token gap.
_RUN_TOKENS = {"cpu": 48, "cuda": 1024}


def share_pages(parts: EngineParts, folder: Path) -> tuple[KVFormat, PageExporter]:
    settings = parts.settings
    copier = parts.copier
    if copier.page_bytes > MAX_RUN_BYTES:
        raise StartupError(
            f"{settings.peers_flag} takes KV pages of up to {format_size(MAX_RUN_BYTES)}, and this model's have "
            f"{format_size(copier.page_bytes)}; lower --block-size"
        )
    most_pages = MAX_RUN_BYTES // copier.page_bytes
    run_pages = max(1, min(most_pages, _RUN_TOKENS[settings.device] // settings.block_size))
    identity = kv_fingerprint(settings, folder, has_long_rope=parts.has_long_rope)
    kv_cache = parts.scheduler.kv_cache
    kv_cache.peer_copier = copier
    step_pages = most_pages if settings.role == "prefill" else run_pages
    exporter = PageExporter(kv_cache, copier, step_pages, parts.scheduler.final_cached_tokens)
    return KVFormat(identity, settings.block_size, copier.page_bytes, run_pages), exporter
