"""Server settings. A flag overrides a FAIRLANE_* variable, which overrides the TOML file."""

from fairlane.config.fields import flag, help_text, placeholder
from fairlane.config.loading import load_settings
from fairlane.config.models import parse_model, settings_for
from fairlane.config.settings import ReasoningParser, Settings, ToolCallParser
from fairlane.config.values import parse_size

__all__ = [
    "ReasoningParser",
    "Settings",
    "ToolCallParser",
    "flag",
    "help_text",
    "load_settings",
    "parse_model",
    "parse_size",
    "placeholder",
    "settings_for",
]
