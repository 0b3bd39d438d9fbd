"""Takes this distribution's files from spanwatch's own source, so that there is one copy of them."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PARTS = ("__init__.py", "py.typed", "agent", "content", "protocol", "recording", "spans")


class Subset(BuildHookInterface):
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        here = Path(self.root)
        source = here if (here / "PKG-INFO").exists() else here.parents[1]  # an unpacked sdist, or the repository
        build_data["force_include"] |= {str(source / "spanwatch" / part): f"spanwatch/{part}" for part in PARTS}
        licence = "extra_metadata" if self.target_name == "wheel" else "force_include"
        build_data[licence][str(source / "LICENSE")] = "LICENSE"
