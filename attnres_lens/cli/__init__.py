"""The command line: parse, call, print. Torch is imported only by the commands that need it."""

import io
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import lazy_loader

from attnres_lens.errors import LensError, LensWarning

BAD_INPUT, INTERRUPTED = 2, 130
__getattr__, _, _ = lazy_loader.attach(__name__, submod_attrs={"parsing": ["COMMANDS"]})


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
        from attnres_lens.cli.parsing import parse  # in here, since the light install lacks what it imports

        with _one_line_warnings():
            return parse(args).run() or 0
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
