"""The public interface, a fact to a line. Run this file to add what is new to `data/interface.txt`."""

import contextlib
import importlib
import inspect
import io
import re
from inspect import Parameter
from pathlib import Path

from attnres_lens import cli, schema

PINNED = Path(__file__).parent / "data" / "interface.txt"
PACKAGES = ("", ".analysis", ".models", ".pipeline", ".plot", ".reporting", ".studies")
#: Modules of the package call these on each other, and only `al.retrofit` makes a `Retrofit`.
INTERNAL = ("al.Retrofit(", "al.Wiring.complete", "al.Wiring.reach", "al.models.Transformer.features")
PLACES = {Parameter.KEYWORD_ONLY: "keyword", Parameter.VAR_KEYWORD: "**", Parameter.VAR_POSITIONAL: "*"}


def signature(name, function, is_method=False):
    yield name
    for place, parameter in enumerate(list(inspect.signature(function).parameters.values())[is_method:]):
        where = PLACES.get(parameter.kind, place)
        default = "" if "*" in str(where) else " required"
        if parameter.default is not parameter.empty:
            default = f"={parameter.default!r}"
        yield f"{name}({where}: {parameter.name}{default})"


def of_class(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {base.__name__}" for base in kind.__mro__[1:-3])
        return
    yield from signature(name, kind.__init__, True)
    for key, member in vars(kind).items():
        if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield from signature(f"{name}.{key}", member, True) if callable(member) else [f"{name}.{key}"]


def facts():
    return (fact for fact in _facts() if not fact.startswith(INTERNAL))


def _facts():
    for suffix in PACKAGES:
        package = importlib.import_module(f"attnres_lens{suffix}")
        for key in package.__all__:
            name, value = f"al{suffix}.{key}", getattr(package, key)
            if inspect.isclass(value):
                yield from of_class(name, value)
            else:
                yield from signature(name, value) if callable(value) else [name]
    yield from (f"ablation variable {name}" for name in schema.ABLATION)
    for table in (schema.VARIABLES, schema.COORDINATES):
        yield from (f"variable {name} {' '.join(variable.dims)}".strip() for name, variable in table.items())
    yield from (f"quantity {quantity}" for quantity in importlib.import_module("attnres_lens.analysis").QUANTITIES)
    for command in cli.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        options = re.findall(r"^\W (--?\w[-\w]*)(?: [^\s,]+)?(?:, (--[-\w]+))?", text.getvalue(), re.MULTILINE)
        yield from (f"attnres-lens {command} {flag}" for option in options for flag in option if flag)


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines()) if PINNED.exists() else set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{fact}\n" for fact in sorted(pinned() | set(facts()))), encoding="utf-8")
