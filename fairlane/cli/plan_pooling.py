"""What `fairlane plan` and `doctor` say of an embedding or reranking model, which keeps no KV cache."""

from pathlib import Path

import torch

from fairlane.config import Settings
from fairlane.engine.machine import host_memory, process_bytes
from fairlane.engine.startup import auto_settings
from fairlane.engine.startup.pooling_plan import PoolingPlan, plan_pooling
from fairlane.errors import StartupError
from fairlane.pooling_config import PoolingConfig


def size_pooling(settings: Settings, folder: Path, pooling: PoolingConfig, memory_bytes: int | None) -> PoolingPlan:
    """For a device of `memory_bytes`, or with None for this machine."""
    settings = auto_settings.assume_device(settings)
    if settings.device == "cpu":
        return plan_pooling(settings, folder, pooling, (memory_bytes or host_memory().free_bytes) - process_bytes())
    if memory_bytes is None and auto_settings.why_no_gpu():
        raise StartupError("give the GPU's size with --memory, such as --memory 80GB")
    return plan_pooling(settings, folder, pooling, memory_bytes or torch.cuda.mem_get_info()[1])
