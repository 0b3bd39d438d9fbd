"""The settings, and how they are read."""

from spanwatch.settings.loading import load_settings
from spanwatch.settings.sections import Settings

__all__ = ["Settings", "load_settings"]
