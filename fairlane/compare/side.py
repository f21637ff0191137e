"""Loads one configuration, answers the file with it, and takes its distributions. It runs in a process of its own."""

import resource
import sys
import time
from contextlib import ExitStack
from pathlib import Path

import torch
from msgspec.structs import replace
from tqdm import tqdm

from fairlane.compare import distributions
from fairlane.compare.answering import answer_lines
from fairlane.compare.job import Job
from fairlane.compare.records import Run
from fairlane.config import Settings
from fairlane.errors import StartupError
from fairlane.server import open_gateway
from fairlane.tenancy.stores.sqlite.file_system import mark_temporary

_UNLIMITED = 1 << 30


def run_side(job: Job) -> Run:
    with ExitStack() as resources:
        loop, gateway, parts = open_gateway(_apart(job.settings, job.scratch / job.role), resources)
        if parts is None:
            raise StartupError(f"{job.settings.model} generates no text, so there are no replies to compare")
        began_s = time.monotonic()
        with tqdm(total=job.lines, desc=f"Answering with the {job.role}", unit=" lines") as progress:
            answers = loop.run(answer_lines(gateway, job.source, progress))
        scheme, capacity = parts.runner.model.config.scheme, parts.capacity
        run = Run(
            model=job.settings.model,
            weights=scheme.name if scheme else parts.settings.quantization or parts.settings.dtype,
            kv_cache_dtype=parts.settings.kv_cache_dtype,
            answers=answers,
            answering_s=time.monotonic() - began_s,
            weight_bytes=capacity.weight_bytes,
            kv_bytes_per_token=capacity.kv_bytes_per_token,
            kv_capacity_tokens=capacity.kv_tokens,
            peak_host_bytes=resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
            * (1 if sys.platform == "darwin" else 1024),
            peak_gpu_bytes=torch.cuda.max_memory_reserved() if parts.settings.device == "cuda" else 0,
        )
        if job.shares_tokenizer:
            progress = resources.enter_context(
                tqdm(total=job.lines, desc=f"Scoring with the {job.role}", unit=" lines")
            )
            file = resources.enter_context((job.scratch / "distributions").open("wb" if job.base is None else "rb"))
            if job.base is None:
                distributions.save_base(parts, answers, file, progress)
            else:
                distributions.score_candidate(parts, answers, job.base, file, progress)
        return run


def _apart(settings: Settings, folder: Path) -> Settings:
    """A settings file may be a running server's, whose data must not be touched, and whose limits are for tenants."""
    folder.mkdir()
    mark_temporary(folder)
    return replace(
        settings.alone(),
        data_dir=str(folder),
        extra_models=(),
        request_log=False,
        otlp_traces_endpoint=None,
        kv_host_memory=None,
        kv_disk_space=None,
        max_queue_depth=_UNLIMITED,
        max_tenant_queue_depth=_UNLIMITED,
    )
