"""The public interface, a fact to a line. Run this file to add what is new to `data/interface.txt`."""

import contextlib
import importlib
import inspect
import io
import re
from pathlib import Path

from attnres_lens import cli, schema

PINNED = Path(__file__).parent / "data" / "interface.txt"
PACKAGES = ("", ".analysis", ".models", ".pipeline", ".plot", ".reporting", ".studies")
#: Modules of the package call these on each other, and only `al.retrofit` makes a `Retrofit`.
INTERNAL = ("al.Retrofit(", "al.Wiring.complete", "al.Wiring.reach", "al.models.Transformer.features")


def signature(name, function, is_method=False):
    yield name
    for place, it in enumerate(list(inspect.signature(function).parameters.values())[is_method:]):
        where = {it.KEYWORD_ONLY: "keyword", it.VAR_KEYWORD: "**", it.VAR_POSITIONAL: "*"}.get(it.kind, place)
        default = f"={it.default!r}" if it.default is not it.empty else "" if "*" in str(where) else " required"
        yield f"{name}({where}: {it.name}{default})"


def of_class(name, kind):
    if issubclass(kind, BaseException):
        yield from (f"{name} is a {it.__name__}" for it in kind.__mro__[1:-3])
        return
    yield from signature(name, kind.__init__, True)
    for key, member in vars(kind).items():
        if not key.startswith("_") and (inspect.isfunction(member) or isinstance(member, property)):
            yield from signature(f"{name}.{key}", member, True) if callable(member) else [f"{name}.{key}"]


def facts():
    return (it for it in _facts() if not it.startswith(INTERNAL))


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
        yield from (f"variable {name} {' '.join(it.dims)}".strip() for name, it in table.items())
    yield from (f"quantity {it}" for it in importlib.import_module("attnres_lens.analysis").QUANTITIES)
    for command in cli.COMMANDS:
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            cli.main([command, "--help"])
        options = re.findall(r"^\W (--?\w[-\w]*)(?: [^\s,]+)?(?:, (--[-\w]+))?", text.getvalue(), re.MULTILINE)
        yield from (f"attnres-lens {command} {flag}" for it in options for flag in it if flag)


def pinned():
    return set(PINNED.read_text(encoding="utf-8").splitlines()) if PINNED.exists() else set()


if __name__ == "__main__":
    PINNED.write_text("".join(f"{it}\n" for it in sorted(pinned() | set(facts()))), encoding="utf-8")
