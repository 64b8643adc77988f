"""Finding the folder of runs, and starting the dashboard: on loopback only, and sending nothing anywhere."""

import atexit
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
import tomllib
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from attnres_lens.errors import InputError, LensError

if TYPE_CHECKING:
    from attnres_lens.store import Location

RUNS_VARIABLE = "ATTNRES_LENS_RUNS"
HOST = "127.0.0.1"
FIRST_PORT = 8501
START_SECONDS = 60
PACKAGE = Path(__file__).parent.parent
EXAMPLES = PACKAGE / "example_runs.zip"  # as folders, they would be 1,800 small files


def runs_folder() -> Path:
    """Return the folder where runs go and are looked for, unless a command is told otherwise."""
    return Path(runs_folder_as_given()).expanduser()


def runs_folder_as_given() -> str:
    """Return the folder of runs as text, which unlike a `Path` can hold a URL."""
    return os.environ.get(RUNS_VARIABLE) or "runs"


def output_location(given: str | None, default_name: str = "") -> "Location":
    """Return where a command's run or folder of runs is, as `output_path` does, but take a URL too."""
    from attnres_lens.store import run_location

    path = given or runs_folder_as_given()
    location = run_location(path)
    if isinstance(location, Path) and not path.startswith("file:"):
        location = Path(path).expanduser()
    return location / default_name if default_name and not given else location


def output_path(given: Path | None, default_name: str = "") -> Path:
    """Return where a command's run or folder of runs is, and refuse a URL.

    A relative path stays relative, so that messages show it as the user wrote it.

    Args:
        given: The path on the command line, if there was one.
        default_name: Otherwise, the name to use in the folder of runs. Without one, it is that folder itself.
    """
    from attnres_lens.store import local_path  # the store takes a second to import, which `--help` must not wait for

    path = given or runs_folder() / default_name
    local_path(path)
    return path.expanduser()


@cache
def example_runs() -> Path:
    """Unpack the runs that ship with the package, and return their folder, which lasts until this process ends.

    They are 3 schemes under 3 seeds, a run with a planted loss spike, and GPT-2.
    """
    folder = tempfile.mkdtemp(prefix="attnres-lens-examples-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(EXAMPLES, folder)
    return Path(folder)


@contextmanager
def dashboard(folder: Path | str, port: int | None = None, browser: bool = True) -> Iterator[subprocess.Popen]:
    """Serve the dashboard until the block ends. Yield the server's process at once, before it is up.

    Args:
        folder: The runs to show: a folder or a URL.
        port: By default it is the first free one from 8501.
        browser: Open the dashboard in a browser once it is up.
    """
    port = _free_port(port)
    url = f"http://{HOST}:{port}"
    # A URL may hold a password. Every user of the machine can read a process's arguments, but not its environment.
    environment = os.environ | {RUNS_VARIABLE: os.fspath(folder)}
    command = _server_command(port)
    # The server's standard input is our end of a pipe, by which it notices if we are killed.
    with subprocess.Popen(command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
        try:
            print(f"Dashboard: {url}", flush=True)
            if browser and _has_display():
                threading.Thread(target=_open_when_up, args=(server, port, url), daemon=True).start()
            yield server
        finally:
            server.terminate()


def wait(server: subprocess.Popen) -> None:
    """Wait until the user presses Ctrl-C. Raise an error if `server` fails before that."""
    print("Press Ctrl-C to stop.", flush=True)
    try:
        status = server.wait()
    except KeyboardInterrupt:
        return
    if status != 0:
        raise LensError(f"The dashboard stopped with status {status}.")


def wait_until_up(server: subprocess.Popen, port: int) -> bool:
    """Wait until `server` accepts connections on `port`. Return False if it ends first, or takes a minute."""
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return True
        time.sleep(0.2)
    return False


def _server_command(port: int) -> list[str]:
    app = PACKAGE / "_app" if (PACKAGE / "_app").is_dir() else PACKAGE.parent / "app"  # in a wheel, or in a clone
    flags = [f"--server.port={port}", "--logger.hideWelcomeMessage=true"]
    # As flags, the app's settings also win over the user's own Streamlit configuration.
    settings = tomllib.loads((app / ".streamlit" / "config.toml").read_text())
    for section in ("server", "browser"):
        for name, setting in settings[section].items():
            values = setting if isinstance(setting, list) else [setting]
            flags += [f"--{section}.{name}={value}" for value in values]
    streamlit = [sys.executable, "-m", "attnres_lens.cli.serve"]
    return [*streamlit, "run", str(app / "dashboard.py"), *flags]


def _open_when_up(server: subprocess.Popen, port: int, url: str) -> None:
    if wait_until_up(server, port):
        webbrowser.open(url)


def _is_free(port: int) -> bool:
    with socket.socket() as probe:
        if os.name != "nt":  # a port that a closed connection still lingers on is free
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def _free_port(port: int | None) -> int:
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"The port must be between 1 and 65535; got {port}.")
    candidates = range(FIRST_PORT, FIRST_PORT + 100) if port is None else [port]
    for candidate in candidates:
        if _is_free(candidate):
            return candidate
    raise InputError(f"Port {candidates[0]} is in use. Choose another with --port.")


def _has_display() -> bool:
    """Tell whether a browser's window can open. Without a display, Python would start a text browser."""
    if sys.platform != "linux":
        return True
    return any(os.environ.get(variable) for variable in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))
