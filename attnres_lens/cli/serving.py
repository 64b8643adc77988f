"""The commands that serve the dashboard: `demo` and `dashboard`."""

from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path

from tyro.conf import Positional

from attnres_lens.cli import launch


@dataclass(frozen=True, kw_only=True)
class ServingOptions:
    """These options are shared by the commands that serve the dashboard."""

    port: int | None = None
    """By default the first free one from 8501."""
    browser: bool = True
    """Open the dashboard in a browser."""


@dataclass(frozen=True, kw_only=True)
class DemoCommand(ServingOptions):
    """Train a standard, a Block and a Full AttnRes model side by side, and watch them."""

    folder: Positional[Path | None] = None
    """Where the runs go; by default $ATTNRES_LENS_RUNS, or runs."""
    steps: int = 400
    """Optimizer steps for each model."""
    device: str = "auto"
    """auto, cpu, cuda, cuda:N or mps."""
    dashboard: bool = True
    """Serve the dashboard until Ctrl-C. Without it, only train."""

    def run(self) -> None:
        """Start the dashboard, train, and then serve until Ctrl-C."""
        folder = launch.output_path(self.folder)
        serving = launch.dashboard(folder, self.port, self.browser) if self.dashboard else nullcontext()
        with serving as server:
            # These are imported only now, so that the dashboard starts while torch loads.
            from attnres_lens.cli.demo import train_demo
            from attnres_lens.loading import choose_device

            train_demo(folder, self.steps, choose_device(self.device), watched=self.dashboard)
            if server is not None:
                print("To add GPT-2, in another terminal: attnres-lens capture openai-community/gpt2")
                launch.wait(server)


@dataclass(frozen=True, kw_only=True)
class DashboardCommand(ServingOptions):
    """Show a folder's runs."""

    folder: Positional[str | None] = None
    """A folder or a URL; by default $ATTNRES_LENS_RUNS, or runs."""

    def run(self) -> None:
        """Serve the dashboard until Ctrl-C."""
        from attnres_lens.store import reached

        folder = self.folder or launch.runs_folder_as_given()
        reached(folder)  # a missing driver or a store that is down is reported here, and not on a page
        with launch.dashboard(folder, self.port, self.browser) as server:
            launch.wait(server)


COMMANDS = {"demo": DemoCommand, "dashboard": DashboardCommand}
