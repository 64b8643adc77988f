"""The table of commands, and the way from a command line to one of them."""

import io
import sys
from collections.abc import Sequence
from contextlib import redirect_stderr
from typing import Any

import tyro

from attnres_lens.cli import measuring, reporting, scoring, serving, training
from attnres_lens.errors import LensError

DESCRIPTION = "See how a transformer mixes information across depth."
COMMANDS: dict[str, Any] = (
    serving.COMMANDS | measuring.COMMANDS | training.COMMANDS | scoring.COMMANDS | reporting.COMMANDS
)


def parse(args: Sequence[str] | None) -> Any:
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
