"""The `[recording]` table of the settings file."""

from typing import Self

from pydantic import Field, model_validator

from spanwatch.common.plugins import import_plugin
from spanwatch.common.section import Section
from spanwatch.recording.masking import Masking


class RecordingSettings(Section):
    otlp: bool = Field(default=False, description="Record the flagged runs of agents that send plain OTLP.")
    megabytes: float = Field(default=256, ge=4, description="The memory for the content of runs that are not flagged.")
    patterns: list[str] = Field(default=[], description="Regular expressions for more things to mask.")
    function: str | None = Field(default=None, description="MODULE:NAME of a function that masks a text further.")

    def masking(self) -> Masking:
        function = import_plugin(self.function) if self.function else None
        if not (function is None or callable(function)):
            raise ValueError(f"{self.function} is not a function")
        return Masking(self.patterns, function)

    @model_validator(mode="after")
    def _usable(self) -> Self:
        self.masking()
        return self
