"""The command line: parse, call, print. Torch is imported only by the commands that need it."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Sequence
from contextlib import redirect_stderr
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
            return _parse(args).run() or 0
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


def _parse(args: Sequence[str] | None) -> Any:
    """tyro would show a configuration's own refusal in a box, under the name of its internals."""
    about, said = "See how a transformer mixes information across depth.", io.StringIO()
    try:
        with redirect_stderr(said):
            return tyro.extras.subcommand_cli_from_dict(COMMANDS, args=args, prog="attnres-lens", description=about)
    except SystemExit as stop:
        cause = stop.__context__
        while cause is not None and not isinstance(cause, LensError):
            cause = cause.__context__
        if cause is None:
            raise
        said = io.StringIO()
        raise cause from None
    finally:
        sys.stderr.write(said.getvalue())
