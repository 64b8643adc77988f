"""The errors and the warning that the package raises. Each error is a `LensError` and also the fitting built-in."""

from numbers import Integral


class LensError(Exception):
    """This is the base of every error that comes from the caller's input and not from a bug."""


class InputError(LensError, ValueError):
    """An argument, a text or a configuration cannot be used."""


class NotFoundError(LensError, FileNotFoundError):
    """A run, a model or a file is not where it was said to be."""


class WiringError(LensError, ValueError):
    """A model's readers and sources could not be found, or do not match the given `Wiring`."""


class OccupiedError(LensError, FileExistsError):
    """Writing here would overwrite something, or another writer is at work."""


class StoreError(LensError, OSError):
    """A run is damaged, is in a newer format, or cannot be written."""


class MissingPackageError(LensError, ModuleNotFoundError):
    """A part of attnres-lens needs a package that is not installed."""


class LensWarning(UserWarning):
    """A result is there, but part of it is missing or should not be trusted."""


def require_count(name: str, value: object, least: int = 1) -> None:
    """Raise an `InputError` about `name` unless `value` is a whole number of at least `least`."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise InputError(f"{name} must be a whole number of at least {least}; got {value!r}.")
