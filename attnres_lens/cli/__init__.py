"""The command line: parse, call, print. Torch is imported only by the commands that need it."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from typing import Any

import tyro

from attnres_lens.cli import measuring, reporting, serving, training
from attnres_lens.errors import LensError, LensWarning

BAD_INPUT, INTERRUPTED = 2, 130
COMMANDS: dict[str, Any] = serving.COMMANDS | measuring.COMMANDS | training.COMMANDS | reporting.COMMANDS


def main(args: Sequence[str] | None = None) -> int:
    """Returns the exit status: 0, 1 for a failed audit, 2 for bad input."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack √ and …
    # So that runs are closed and the server is stopped.
    handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with warnings.catch_warnings():
            show = warnings.showwarning
            warnings.showwarning = lambda message, kind, *rest: (
                print(f"warning: {message}", file=sys.stderr) if kind is LensWarning else show(message, kind, *rest)
            )
            about = "See how a transformer mixes information across depth."
            command = tyro.extras.subcommand_cli_from_dict(COMMANDS, args=args, prog="attnres-lens", description=about)
            return command.run() or 0
    except (LensError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except Exception:  # in the user's model, perhaps; status 1 would pass for an audit's verdict
        traceback.print_exc()
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, handler)
