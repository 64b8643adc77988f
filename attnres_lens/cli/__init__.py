"""The command line: parse, call, print. Torch is imported only by the commands that need it."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, redirect_stderr
from typing import Any

import tyro

from attnres_lens.cli import measuring, reporting, serving, training
from attnres_lens.errors import LensError, LensWarning

BAD_INPUT, INTERRUPTED = 2, 130
DESCRIPTION = "See how a transformer mixes information across depth."
COMMANDS: dict[str, Any] = serving.COMMANDS | measuring.COMMANDS | training.COMMANDS | reporting.COMMANDS


def main(args: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status: 0, 1 for a failed audit or sweep, or 2 for bad input.

    Args:
        args: The command and its options. By default they are the process's own.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # a terminal may lack √ and …
    # SIGTERM acts like Ctrl-C, so that runs are closed and the server is stopped.
    earlier_handler = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        with _one_line_warnings():
            return _parse(args).run() or 0
    except (LensError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        return BAD_INPUT
    except Exception:  # it may be in the user's model, and Python's status 1 would pass for an audit's verdict
        traceback.print_exc()
        return BAD_INPUT
    except KeyboardInterrupt:
        return INTERRUPTED
    finally:
        signal.signal(signal.SIGTERM, earlier_handler)


@contextmanager
def _one_line_warnings() -> Iterator[None]:
    """Print our own warnings without a file name or a line of source, which mean nothing to a command's user."""
    show_as_usual = warnings.showwarning

    def show(message: Warning | str, category: type[Warning], *details: Any) -> None:
        if issubclass(category, LensWarning):
            print(f"warning: {message}", file=sys.stderr)
        else:
            show_as_usual(message, category, *details)

    with warnings.catch_warnings():
        warnings.showwarning = show  # type: ignore[assignment]
        yield


def _parse(args: Sequence[str] | None) -> Any:
    """Return the command that `args` describe.

    If a configuration refuses its values, that error is raised. tyro would show it in a box, under the name of its
    own internals, so what tyro prints is held back until it is known to be about something else.
    """
    printed = io.StringIO()
    try:
        with redirect_stderr(printed):
            return tyro.extras.subcommand_cli_from_dict(
                COMMANDS, args=args, prog="attnres-lens", description=DESCRIPTION
            )
    except SystemExit as stop:
        cause = stop.__context__
        while cause is not None and not isinstance(cause, LensError):
            cause = cause.__context__
        if cause is None:
            raise
        printed.truncate(0)
        raise cause from None
    finally:
        sys.stderr.write(printed.getvalue())
