"""A build hook that gives the light wheel exactly the files of the whole one, so that the two cannot drift apart."""

from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface
from hatchling.builders.wheel import WheelBuilder


class SameFilesHook(BuildHookInterface):
    """Asks the project in the folder above what its wheel holds. That leaves out what git ignores, such as `.env`."""

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        """Add those files to this wheel."""
        whole = WheelBuilder(str(Path(self.root).parent))
        for file in whole.recurse_included_files():
            build_data["force_include"][file.path] = file.distribution_path
