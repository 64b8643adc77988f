"""Reading a study's TOML file, and spelling it out as one trial for each run."""

import json
import math
import os
import re
import tomllib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from typing import Any, Literal, get_type_hints

from attnres_lens.errors import InputError, NotFoundError
from attnres_lens.models.config import ModelConfig
from attnres_lens.studies.design import PAPER_NUMBERS, Against, Design
from attnres_lens.text import read_text
from attnres_lens.training.config import STANDARD_LIBRARY, ArchitectureConfig, DataConfig, TrainConfig
from attnres_lens.training.toml_tables import TableSchema

SHIPPED = Path(__file__).parent / "shipped"
MAX_RUNS = 10_000
MAX_NAME_BYTES = 200

_MODEL_TYPES = get_type_hints(ModelConfig)
_TRAIN_TYPES = get_type_hints(TrainConfig)
_DATA_TYPES = get_type_hints(DataConfig)
_ARCHITECTURE_TYPES = get_type_hints(ArchitectureConfig) | {"architecture": str | dict}
_SETTINGS = TableSchema(
    {name: kind for name, kind in (_MODEL_TYPES | _TRAIN_TYPES | _ARCHITECTURE_TYPES).items() if name != "seed"}
)
_TOP_LEVEL = TableSchema(
    {"name": str, "data": str, "seeds": list, "against": Against, **_DATA_TYPES}
    | {"settings": dict, "arms": dict, "grid": dict, "paper": dict}
)

#: The arms, or one axis of the grid: the settings that go with each label.
GridAxis = dict[str, dict[str, Any]]


@dataclass(frozen=True)
class Trial:
    """A trial is one arm at one point of the grid, under one seed."""

    arm: str
    point: str
    model: ModelConfig
    train: TrainConfig
    architecture: ArchitectureConfig
    """If it names a configuration, `model` gives only the residual and the block size."""

    @property
    def name(self) -> str:
        """Return a name for the trial's run that suits a file on any system."""
        labels = "-".join(label for label in (self.arm, self.point) if label)
        stem = re.sub(r"[^\w.=+]+", "-", labels).strip(".-")
        return f"{stem or 'arm'}-seed{self.train.seed}"


@dataclass(frozen=True)
class Study:
    """This is what a study's file says, once it has been checked."""

    name: str
    data: Path | Literal["python-stdlib"] | None
    data_config: DataConfig
    design: Design
    trials: tuple[Trial, ...]
    """Seeds vary fastest, so that every n-th trial makes a slice of about the same cost."""


def read_study(study: str, data: str | None = None, overrides: Mapping[str, Any] | None = None) -> Study:
    """Read and check a study.

    Args:
        study: The path of a TOML file, or the name of a study that ships with the package.
        data: The data to train on instead of the study's own. A path is relative to the working folder.
        overrides: Top-level keys that replace the file's.
    """
    path = _find_file(study)
    text = read_text(path)
    try:
        return _parse(tomllib.loads(text) | dict(overrides or {}), path, data)
    except tomllib.TOMLDecodeError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from error
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def parse_shard(text: str) -> slice:
    """Turn "i/n" into the slice that takes every n-th trial, starting with the i-th."""
    match = re.fullmatch(r"(\d+)/(\d+)", text.strip())
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise InputError(f"--shard is i/n, with i from 1 to n; got {text!r}.")
    return slice(int(match[1]) - 1, None, int(match[2]))


def _find_file(study: str) -> Path:
    path = Path(study).expanduser()
    if path.is_file():
        return path
    shipped = {file.stem: file for file in sorted(SHIPPED.glob("*.toml"))}
    if study not in shipped:
        raise NotFoundError(f"There is no study file at {study}. These ship with the package: {', '.join(shipped)}.")
    return shipped[study]


def _parse(content: dict[str, Any], path: Path, data: str | None) -> Study:
    for key in content:
        if key in _SETTINGS.keys:
            raise InputError(f"{key} belongs under [settings].")
    _TOP_LEVEL.check(content, "at the top")
    name = content.get("name", path.stem)
    if re.search(r"[/\\\0]|^\.|^\s*$", name):
        raise InputError(f"The name becomes a folder's, so it cannot be blank, hidden or hold a slash; got {name!r}.")
    seeds = content.get("seeds", [0, 1, 2])
    if not seeds or any(type(seed) is not int for seed in seeds) or len(set(seeds)) < len(seeds):
        raise InputError(f"seeds must be a list of different whole numbers; got {seeds!r:.80}.")

    shared_settings = _checked_settings(content.get("settings", {}), "in [settings]")
    arms, *grid = _axes(content)
    trials = _trials(arms, grid, shared_settings, seeds, path.parent)
    points = tuple(dict.fromkeys(trial.point for trial in trials))
    paper = _checked_paper(content.get("paper", {}), arms)
    design = Design(tuple(arms), points, tuple(seeds), content.get("against", "arm"), paper)
    source = _locate_data(content.get("data"), path.parent) if data is None else _locate_data(data, Path())
    return Study(name, source, DataConfig(**_subset(content, _DATA_TYPES)), design, tuple(trials))


def _subset(table: Mapping[str, Any], keys: Collection[str]) -> dict[str, Any]:
    return {key: value for key, value in table.items() if key in keys}


def _locate_data(data: str | None, relative_to: Path) -> Path | Literal["python-stdlib"] | None:
    if data is None:
        return None
    return STANDARD_LIBRARY if data == STANDARD_LIBRARY else relative_to / Path(data).expanduser()


def _axes(content: dict[str, Any]) -> list[GridAxis]:
    """Return the arms and then the grid's axes. Without [arms], the grid's first axis serves as the arms."""
    axes = [_grid_axis(key, values) for key, values in content.get("grid", {}).items()]
    if "arms" in content:
        axes.insert(0, _labelled_settings(content["arms"], "arms"))
    if not axes:
        raise InputError("A study needs [arms] or a [grid].")
    return axes


def _grid_axis(key: str, values: Any) -> GridAxis:
    """Read one setting's list of values, or a table of named groups of settings that change together."""
    if isinstance(values, dict):
        return _labelled_settings(values, f"grid.{key}")
    if not isinstance(values, list) or not values:
        raise InputError(f"{key} in [grid] must be a list of values, or a table of named settings; got {values!r}.")
    axis = {f"{key}={value}": _checked_settings({key: value}, "in [grid]") for value in values}
    if len(axis) < len(values):
        raise InputError(f"{key} in [grid] has a value twice.")
    return axis


def _labelled_settings(table: dict[str, Any], heading: str) -> GridAxis:
    if not table:
        raise InputError(f"[{heading}] is empty.")
    TableSchema(dict.fromkeys(table, dict)).check(table, f"in [{heading}]")
    return {label: _checked_settings(settings, f"in {label!r} of [{heading}]") for label, settings in table.items()}


def _checked_settings(table: dict[str, Any], place: str) -> dict[str, Any]:
    if "seed" in table:
        raise InputError(
            f"seed cannot be set {place}, since arms share their seeds. Write seeds = [0, 1, 2] at the top."
        )
    for key in table:
        if key in _TOP_LEVEL.keys:
            raise InputError(f"{key} belongs at the top of the file, before any [table], and not {place}.")
    _SETTINGS.check(table, place)
    return table


def _checked_paper(table: dict[str, Any], arms: Collection[str]) -> dict[str, dict[str, float]]:
    TableSchema(dict.fromkeys(PAPER_NUMBERS, dict)).check(table, "in [paper]")
    for name, numbers in table.items():
        TableSchema(dict.fromkeys(arms, float)).check(numbers, f"in [paper.{name}]")
    return table


def _trials(
    arms: GridAxis, grid: list[GridAxis], shared_settings: dict[str, Any], seeds: list[int], folder: Path
) -> list[Trial]:
    n_runs = len(arms) * math.prod(len(axis) for axis in grid) * len(seeds)
    if n_runs > MAX_RUNS:
        raise InputError(f"The grid has {n_runs:,} runs, and the limit is {MAX_RUNS:,}. Split the study.")
    trials = []
    for labels in product(*grid):
        point = ", ".join(labels)
        point_settings = [axis[label] for axis, label in zip(grid, labels, strict=True)]
        for arm, seed in product(arms, seeds):
            trials.append(_trial(arm, point, shared_settings | {"seed": seed}, [arms[arm], *point_settings], folder))
    _require_distinct_names(trials)
    return trials


def _trial(
    arm: str, point: str, shared_settings: dict[str, Any], own_tables: Sequence[dict[str, Any]], folder: Path
) -> Trial:
    """Make a trial. Its arm and its point may replace shared settings, but not each other's."""
    description = f"{arm!r} at {point!r}" if point else repr(arm)
    own_settings: dict[str, Any] = {}
    for table in own_tables:
        repeated = table.keys() & own_settings.keys()
        if repeated:
            raise InputError(f"{description} is given {min(repeated)} twice, by its arm or the grid. Keep one.")
        own_settings |= table
    settings = shared_settings | own_settings
    if "architecture" in settings:
        settings["architecture"] = _architecture_source(
            shared_settings.get("architecture"), settings["architecture"], folder
        )
    try:
        model = ModelConfig(**_subset(settings, _MODEL_TYPES))
        train = TrainConfig(**_subset(settings, _TRAIN_TYPES))
        architecture = ArchitectureConfig(**_subset(settings, _ARCHITECTURE_TYPES))
        architecture.check_scheme(model.residual, given=_subset(settings, _MODEL_TYPES))
    except InputError as error:
        raise InputError(f"{description} is impossible. {error}") from None
    return Trial(arm, point, model, train, architecture)


def _architecture_source(shared: str | dict | None, own: str | dict, folder: Path) -> str:
    """Return a trial's architecture as `train` takes it. A table of its own adds to a shared table."""
    if isinstance(own, dict):
        return json.dumps(shared | own if isinstance(shared, dict) else own, default=str)
    path = folder / Path(own).expanduser()
    return str(path) if os.path.exists(path) else own  # noqa: PTH110  # Path.exists raises for a long name


def _require_distinct_names(trials: list[Trial]) -> None:
    trial_of_name: dict[str, Trial] = {}
    for trial in trials:
        if len(os.fsencode(trial.name)) > MAX_NAME_BYTES:
            raise InputError(f"{trial.name} is too long for a file's name. Give its settings a short label.")
        # Some file systems do not tell upper from lower case.
        earlier = trial_of_name.setdefault(trial.name.casefold(), trial)
        if earlier is not trial:
            first = f"{earlier.arm} {earlier.point}".strip()
            second = f"{trial.arm} {trial.point}".strip()
            raise InputError(f"{first!r} and {second!r} would share the file {trial.name}.zarr. Rename one.")
