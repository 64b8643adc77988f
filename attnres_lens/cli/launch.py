"""Starting the dashboard: on loopback only, and sending nothing anywhere."""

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

from attnres_lens.errors import InputError, LensError

HOST = "127.0.0.1"
FIRST_PORT = 8501
START_SECONDS = 60
EXAMPLES = Path(__file__).parent.parent / "example_runs.zip"  # as folders, they would be 1,800 small files


def runs_folder() -> Path:
    """Where runs go and are looked for, unless a command is told otherwise."""
    return Path(os.environ.get("ATTNRES_LENS_RUNS") or "runs").expanduser()


@cache
def example_runs() -> Path:
    """The runs that ship with the package, unpacked until this process ends: 3 schemes × 3 seeds, and GPT-2."""
    folder = tempfile.mkdtemp(prefix="attnres-lens-examples-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    shutil.unpack_archive(EXAMPLES, folder)
    return Path(folder)


@contextmanager
def dashboard(folder: Path, port: int | None = None, browser: bool = True) -> Iterator[subprocess.Popen]:
    """Serve a folder's runs from a child process, until the block ends. Does not wait for it to be up."""
    port = _free_port(port)
    package = Path(__file__).parent.parent
    app = package / "_app" if (package / "_app").is_dir() else package.parent / "app"
    # As flags, these settings also win over the user's own Streamlit configuration.
    settings = tomllib.loads((app / ".streamlit" / "config.toml").read_text())
    flags = [
        f"--{section}.{name}={item}"
        for section in ("server", "browser")
        for name, value in settings[section].items()
        for item in (value if isinstance(value, list) else [value])
    ]
    flags += [f"--server.port={port}", "--logger.hideWelcomeMessage=true"]
    command = [
        sys.executable,
        "-m",
        "attnres_lens.cli.serve",
        "run",
        str(app / "dashboard.py"),
        *flags,
        "--",
        str(folder.absolute()),
    ]
    url = f"http://{HOST}:{port}"
    # Its standard input is our end of a pipe, by which it notices if we are killed.
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL) as server:
        try:
            print(f"Dashboard: {url}", flush=True)
            if browser and _has_display():
                threading.Thread(
                    target=lambda: wait_until_up(server, port) and webbrowser.open(url), daemon=True
                ).start()
            yield server
        finally:
            server.terminate()


def wait(server: subprocess.Popen) -> None:
    """Until Ctrl-C."""
    print("Press Ctrl-C to stop.", flush=True)
    try:
        if status := server.wait():
            raise LensError(f"The dashboard stopped with status {status}.")
    except KeyboardInterrupt:
        pass


def _taken(port: int) -> bool:
    with socket.socket() as probe:
        if os.name != "nt":  # a port that a closed connection still lingers on is free
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return True
    return False


def _free_port(port: int | None) -> int:
    if port is not None and not 0 < port < 2**16:
        raise InputError(f"The port must be between 1 and 65535; got {port}.")
    candidates = range(FIRST_PORT, FIRST_PORT + 100) if port is None else [port]
    if free := next((it for it in candidates if not _taken(it)), None):
        return free
    raise InputError(f"Port {candidates[0]} is in use. Choose another with --port.")


def _has_display() -> bool:
    """Without one, Python would start a text browser in the terminal."""
    return sys.platform != "linux" or any(os.environ.get(it) for it in ("DISPLAY", "WAYLAND_DISPLAY", "BROWSER"))


def wait_until_up(server: subprocess.Popen, port: int) -> bool:
    deadline = time.monotonic() + START_SECONDS
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if probe.connect_ex((HOST, port)) == 0:
                return True
        time.sleep(0.2)
    return False
