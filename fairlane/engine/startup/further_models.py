"""What the settings' further models are likely to take of the device apart from the KV arena, before any is loaded."""

import sys

from fairlane.config import Settings, settings_for
from fairlane.engine.startup.auto_settings import assume_device
from fairlane.engine.startup.memory_plan import further_model_bytes
from fairlane.engine.startup.pooling_plan import plan_pooling
from fairlane.model_folder import find_pooling_config
from fairlane.pooling_config import read_pooling_config


def promised_bytes(settings: Settings) -> dict[str, int]:
    """By name, from their configuration alone."""
    return {
        model["name"]: _likely_bytes(assume_device(settings_for(settings, model))) for model in settings.extra_models
    }


def _likely_bytes(settings: Settings) -> int:
    folder = find_pooling_config(settings.model, settings.revision)
    if pooling := read_pooling_config(folder):
        return sum(plan_pooling(settings, folder, pooling, sys.maxsize).needs.values())
    return further_model_bytes(settings, folder)
