"""Streamlit's own command, run as the launcher's child. It makes no look-ups, and ends when the launcher does."""

import os
import signal
import sys
import threading

from streamlit import net_util
from streamlit.web.cli import main


def _end_with_parent() -> None:
    """Wait until the launcher's end of the pipe closes, and then stop this process."""
    while os.read(sys.stdin.fileno(), 1024):
        pass
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    # Whatever its settings, Streamlit asks the internet for this machine's address when a foreign page connects.
    net_util.get_external_ip = net_util.get_internal_ip = lambda: None  # type: ignore[assignment]
    threading.Thread(target=_end_with_parent, daemon=True).start()
    main(prog_name="streamlit")
