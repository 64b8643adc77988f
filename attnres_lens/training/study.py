"""A study's TOML file, checked and spelled out as one trial per run."""

import difflib
import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from attnres_lens.errors import InputError, NotFoundError
from attnres_lens.models.config import ModelConfig
from attnres_lens.studies.design import PAPER_NUMBERS, Against, Design
from attnres_lens.text import read_text
from attnres_lens.training.config import DataConfig, TrainConfig

SHIPPED = Path(__file__).parent / "shipped"
STANDARD_LIBRARY = "python-stdlib"
MAX_RUNS = 10_000

_MODEL, _TRAIN, _DATA = (get_type_hints(it) for it in (ModelConfig, TrainConfig, DataConfig))
_SETTINGS = {name: hint for name, hint in (_MODEL | _TRAIN).items() if name != "seed"}
_TABLES = dict.fromkeys(("settings", "arms", "grid", "paper"), dict)
_TOP = {"name": str, "data": str, "seeds": list, "against": Against, **_DATA, **_TABLES}
_WORDS = {int: "a whole number", float: "a number", bool: "true or false", str: "text", list: "a list", dict: "a table"}

Axis = dict[str, dict[str, Any]]  # settings by label


@dataclass(frozen=True)
class Trial:
    """One arm at one point of the grid, under one seed."""

    arm: str
    point: str
    model: ModelConfig
    train: TrainConfig

    @property
    def name(self) -> str:
        """Fit for a file on any system."""
        words = "-".join(filter(None, (self.arm, self.point)))
        stem = re.sub(r"[^\w.=+]+", "-", words).strip(".-")
        return f"{stem or 'arm'}-seed{self.train.seed}"


@dataclass(frozen=True)
class Study:
    name: str
    data: Path | Literal["python-stdlib"] | None
    reading: DataConfig
    design: Design
    trials: tuple[Trial, ...]
    """Seeds vary fastest, so that every n-th trial makes a slice of about the same cost."""


def read_study(study: str, data: str | None = None, overrides: Mapping[str, Any] | None = None) -> Study:
    """A TOML file, or a shipped study by name. `data` and `overrides` replace its own top-level keys."""
    shipped = {it.stem: it for it in sorted(SHIPPED.glob("*.toml"))}
    path = Path(study).expanduser()
    if not path.is_file():
        if study not in shipped:
            raise NotFoundError(
                f"There is no study file at {study}. These ship with the package: {', '.join(shipped)}."
            )
        path = shipped[study]
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text) | dict(overrides or {}), path, data)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_shard(text: str) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise InputError(f"--shard is i/n, with i from 1 to n; got {text!r}.")
    return slice(int(found[1]) - 1, None, int(found[2]))


def _parse(top: dict[str, Any], path: Path, data: str | None) -> Study:
    if misplaced := [name for name in top if name in _SETTINGS]:
        raise InputError(f"{misplaced[0]} belongs under [settings].")
    top = _checked(top, _TOP, "at the top")
    name, seeds = top.get("name", path.stem), top.get("seeds", [0, 1, 2])
    if re.search(r"[/\\\0]|^\.|^\s*$", name):
        raise InputError(f"The name becomes a folder's, so it cannot be blank, hidden or hold a slash; got {name!r}.")
    if not seeds or any(type(it) is not int for it in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a list of different whole numbers; got {seeds!r:.80}.")
    shared = _settings(top.get("settings", {}), "in [settings]")
    axes = [_axis(key, values) for key, values in top.get("grid", {}).items()]
    if "arms" in top:
        axes.insert(0, _named(top["arms"], "arms"))
    if not axes:
        raise InputError("A study needs [arms] or a [grid].")
    if (count := math.prod(map(len, axes)) * len(seeds)) > MAX_RUNS:
        raise InputError(f"The grid has {count:,} runs, and the limit is {MAX_RUNS:,}. Split the study.")

    arms, *grid = axes
    trials = [
        _trial(arm, labels, [arms[arm], *(axis[it] for axis, it in zip(grid, labels, strict=True))], shared, seed)
        for labels, arm, seed in product(product(*grid), arms, seeds)
    ]
    _require_distinct_names(trials)
    points = tuple(dict.fromkeys(it.point for it in trials))
    design = Design(tuple(arms), points, tuple(seeds), top.get("against", "arm"), _paper(top.get("paper", {}), arms))
    source: Any = top.get("data") if data is None else data
    if source not in (None, STANDARD_LIBRARY):
        source = (path.parent if data is None else Path()) / Path(source).expanduser()
    reading = DataConfig(**{key: top[key] for key in _DATA if key in top})
    return Study(name, source, reading, design, tuple(trials))


def _trial(arm: str, labels: tuple[str, ...], parts: list[dict[str, Any]], shared: dict[str, Any], seed: int) -> Trial:
    point = ", ".join(labels)
    own: dict[str, Any] = {}
    where = f"{arm!r} at {point!r}" if point else repr(arm)
    for part in parts:
        if twice := part.keys() & own.keys():
            raise InputError(f"{where} is given {min(twice)} twice, by its arm or the grid. Keep one.")
        own |= part
    settings: dict[str, Any] = shared | own | {"seed": seed}
    try:
        model = ModelConfig(**{key: it for key, it in settings.items() if key in _MODEL})
        return Trial(arm, point, model, TrainConfig(**{key: it for key, it in settings.items() if key in _TRAIN}))
    except InputError as error:
        raise InputError(f"{where} is impossible. {error}") from None


def _axis(key: str, values: Any) -> Axis:
    """One setting's list of values, or a table of named groups of settings that change together."""
    if isinstance(values, dict):
        return _named(values, f"grid.{key}")
    if not isinstance(values, list) or not values:
        raise InputError(f"{key} in [grid] must be a list of values, or a table of named settings; got {values!r}.")
    axis = {f"{key}={it}": _settings({key: it}, "in [grid]") for it in values}
    if len(axis) < len(values):
        raise InputError(f"{key} in [grid] has a value twice.")
    return axis


def _named(table: dict[str, Any], place: str) -> Axis:
    if not table:
        raise InputError(f"[{place}] is empty.")
    _checked(table, dict.fromkeys(table, dict), f"in [{place}]")
    return {label: _settings(it, f"in {label!r} of [{place}]") for label, it in table.items()}


def _settings(table: dict[str, Any], place: str) -> dict[str, Any]:
    if "seed" in table:
        raise InputError(
            f"seed cannot be set {place}, since arms share their seeds. Write seeds = [0, 1, 2] at the top."
        )
    if misplaced := [name for name in table if name in _TOP]:
        raise InputError(f"{misplaced[0]} belongs at the top of the file, before any [table], and not {place}.")
    return _checked(table, _SETTINGS, place)


def _paper(table: dict[str, Any], arms: Collection[str]) -> dict[str, dict[str, float]]:
    _checked(table, dict.fromkeys(PAPER_NUMBERS, dict), "in [paper]")
    return {name: _checked(it, dict.fromkeys(arms, float), f"in [paper.{name}]") for name, it in table.items()}


def _require_distinct_names(trials: list[Trial]) -> None:
    seen: dict[str, Trial] = {}
    for trial in trials:
        if len(os.fsencode(trial.name)) > 200:
            raise InputError(f"{trial.name} is too long for a file's name. Give its settings a short label.")
        if (other := seen.setdefault(trial.name.casefold(), trial)) is not trial:
            first, second = (f"{it.arm} {it.point}".strip() for it in (other, trial))
            raise InputError(f"{first!r} and {second!r} would share the file {trial.name}.zarr. Rename one.")


def _checked(table: dict[str, Any], hints: Mapping[str, Any], place: str) -> dict[str, Any]:
    for key, value in table.items():
        if key not in hints:
            (nearest,) = difflib.get_close_matches(key.lower(), hints, n=1, cutoff=0)
            raise InputError(f"There is no key {key!r} {place}. Closest: {nearest!r}.")
        options = _options(hints[key])
        if not any(_fits(value, it) for it in options):
            wanted = " or ".join(_WORDS.get(it) or repr(it) for it in options)
            raise InputError(f"{key} {place} must be {wanted}; got {value!r:.80}.")
    return table


def _options(hint: Any) -> list[Any]:
    """The types and literal values that a hint allows. TOML has no None."""
    if get_origin(hint) in (Literal, Union, UnionType):
        return [option for it in get_args(hint) for option in _options(it)]
    return [] if hint is NoneType else [hint]


def _fits(value: Any, option: Any) -> bool:
    if option is float:
        return type(value) in (int, float) and math.isfinite(value)
    return type(value) is option or value == option
