"""From a study's runs to its table."""

from collections.abc import Mapping
from pathlib import PurePosixPath
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.analysis.losses import comparable_loss_names
from attnres_lens.analysis.scaling import compute_multiplier, fit_scaling, t_quantile
from attnres_lens.analysis.seeds import PACING
from attnres_lens.analysis.selection import logged
from attnres_lens.errors import InputError, NotFoundError
from attnres_lens.files import PathLike
from attnres_lens.schema import listed
from attnres_lens.store import open_runs
from attnres_lens.studies.design import Design

StudyRuns = Mapping[str, xr.DataTree]
StudySource = PathLike | StudyRuns

ENDS = ("", "_low", "_high")
COMPUTE_TOLERANCE = 0.05
LONG_NAMES = {
    "seed_loss": "held-out loss after the last step, in nats per token",
    "n_seeds": "finished runs",
    "n_diverged": "finished runs whose loss is not finite",
    "loss": "held-out loss, mean over seeds",
    "change": "loss minus the baseline's under the same seed, mean over seeds",
    "parameters": "parameters that a token uses, without the input embedding",
    "tokens": "tokens trained on",
    "compute": "6 × parameters × tokens, in FLOP",
    "aspect": "width per layer",
    "exponent": "of the power law through each size's mean loss",
    "multiplier": "how many times this arm's largest compute the baseline needs for the same loss",
    "best_aspect": "width per layer of the lowest mean loss",
}


def find(source: StudySource) -> dict[str, dict[str, xr.DataTree]]:
    """Return each study's runs, by the study's name. Runs that belong to no study are passed over.

    A study goes by the name of its folder, so that one study on two corpora stays two.

    Args:
        source: A folder of runs, or opened runs by name.
    """
    runs = source if isinstance(source, Mapping) else open_runs(source)
    found: dict[str, dict[str, xr.DataTree]] = {}
    for name, run in runs.items():
        config = run.attrs.get("config")
        if isinstance(config, Mapping) and {"study", "arm", "point", "design"} <= config.keys():
            folder, study = PurePosixPath(name).parent, config["study"]
            label = study
            if folder.name:
                label = str(folder) if folder.name == study else f"{folder} ({study})"
            found.setdefault(label, {})[name] = run
    return found


def table(source: StudySource) -> xr.Dataset:
    """Return one study's results by `arm` and `point` of the grid, with the paper's as `paper_loss` and its like.

    `NAME_low` and `NAME_high` bound a 95% interval; for `loss` and `change`, Student's over two seeds or more.
    Unfinished runs are left out. A run that diverged makes its mean NaN, so that losing a seed cannot improve an arm.

    Args:
        source: A folder of runs, or opened runs by name.
    """
    return table_under(source, None)


def table_under(source: StudySource, design: Design | None) -> xr.Dataset:
    """Return `table` under a design. Without one the newest run's holds, since a study may have grown."""
    runs = _one_study(source)
    newest = max(runs.values(), key=lambda run: run.attrs["created"]).attrs["config"]
    design = design or Design(**newest["design"])
    result = _by_seed(runs, design)
    losses, finished = result["seed_loss"], result["finished"]
    result["n_seeds"] = finished.sum("seed")
    result["n_diverged"] = (finished & losses.isnull()).sum("seed")
    result.update(_over_seeds("loss", losses, finished))
    baseline = result.isel(arm=0, drop=True)
    paired = finished & baseline["finished"] & (result["arm"] != result["arm"].values[0])
    result.update(_over_seeds("change", losses - baseline["seed_loss"], paired))
    if design.against == "compute":
        result.update(_power_laws(result))
    if design.against == "aspect":
        result.update(_best_aspects(result))
    for name, numbers in design.paper.items():
        result[f"paper_{name}"] = ("arm", [float(numbers.get(arm, np.nan)) for arm in result["arm"].values])
    if "paper_loss" in result:
        result["paper_change"] = result["paper_loss"] - result["paper_loss"].isel(arm=0, drop=True)
        result["paper_change"].loc[{"arm": design.arms[0]}] = np.nan
    for name in LONG_NAMES.keys() & result.data_vars.keys():
        result[name].attrs["long_name"] = LONG_NAMES[name]
    about = {"study": newest["study"], "against": design.against, "baseline": design.arms[0], "text": newest["text"]}
    caveats = _caveats(result, design)
    for key in ("seq_len", "held_out_sequences"):
        if len({run.attrs["config"].get(key) for run in runs.values()}) > 1:
            caveats.append(f"The runs differ in {key}, so their losses are on different held-out text.")
    return result.assign_attrs(about, caveats=caveats)


def fits(result: xr.Dataset) -> dict[str, xr.Dataset]:
    """Return the power law of each arm that has a loss at every size.

    It goes through the means: seeds of one size share that size's departure from the line, so they are not independent.
    """
    arms = {str(name): result.sel(arm=name) for name in result["arm"].values}
    return {
        name: fit_scaling(arm["compute"].values, arm["loss"].values)
        for name, arm in arms.items()
        if (arm["loss"] > 0).all() and np.unique(arm["compute"]).size > 1
    }


def _one_study(source: StudySource) -> StudyRuns:
    found = find(source)
    where = "these runs" if isinstance(source, Mapping) else source
    if not found:
        raise NotFoundError(f"There is no run of a study in {where}. Make some with `attnres-lens sweep`.")
    if len(found) > 1:
        raise InputError(f"There are several studies in {where}: {listed(found)}. Choose one.")
    return next(iter(found.values()))


def _by_seed(runs: StudyRuns, design: Design) -> xr.Dataset:
    configs = {name: run.attrs["config"] for name, run in runs.items()}
    _require_comparable(configs)
    planned = {"arm": design.arms, "point": design.points, "seed": design.seeds}
    present = {dim: [config[dim] for config in configs.values()] for dim in planned}
    labels = {dim: list(dict.fromkeys([*planned[dim], *present[dim]])) for dim in planned}
    shape = [len(labels[dim]) for dim in labels]
    losses, finished = np.full(shape, np.nan), np.zeros(shape, bool)
    sizes = {name: np.full(shape[:2], np.nan) for name in ("parameters", "tokens", "compute", "aspect")}
    for name, config in configs.items():
        place = tuple(labels[dim].index(config[dim]) for dim in labels)
        for key, values in sizes.items():
            values[place[:2]] = config["d_model"] / config["n_layers"] if key == "aspect" else config[key]
        final_loss = _final_loss(runs[name])
        if final_loss is not None:
            losses[place], finished[place] = final_loss, True
    losses[~np.isfinite(losses)] = np.nan
    variables = {"seed_loss": (list(labels), losses), "finished": (list(labels), finished)}
    return xr.Dataset(variables | {name: (["arm", "point"], size) for name, size in sizes.items()}, labels)


def _final_loss(run: xr.DataTree) -> float | None:
    """Return the held-out loss after the last step, or None if the run did not get there."""
    names, last_step = comparable_loss_names(run), run.attrs["config"]["steps"]
    if run.attrs["state"] != "finished" or not names:
        return None
    curve = logged(run)[names[0]]
    return float(curve.sel(step=last_step)) if last_step in curve["step"] else None


def _require_comparable(configs: Mapping[str, Mapping[str, Any]]) -> None:
    first_run = next(iter(configs))
    cells: dict[tuple, str] = {}
    places: dict[tuple, str] = {}
    for name, config in configs.items():
        if config["text_digest"] != configs[first_run]["text_digest"]:
            raise InputError(f"{first_run} and {name} were trained on different data, so their losses do not compare.")
        twin = places.setdefault((config["arm"], config["point"], config["seed"]), name)
        if twin != name:
            raise InputError(f"{twin} and {name} are the same arm under the same seed. Move one away.")
        other = cells.setdefault((config["arm"], config["point"]), name)
        shared = (config.keys() & configs[other].keys()) - {"seed", "design", "text", "tokenizer", *PACING}
        differing = sorted(key for key in shared if config[key] != configs[other][key])
        if differing:
            raise InputError(f"{other} and {name} should differ in their seed alone, but do in {listed(differing)}.")


def _over_seeds(name: str, values: xr.DataArray, counted: xr.DataArray) -> dict[str, xr.DataArray]:
    """Return the mean over the counted seeds, with the ends of Student's 95% interval."""
    count = counted.sum("seed")
    mean = values.where(counted, 0).sum("seed", skipna=False) / count.where(count > 0)
    variance = ((values - mean) ** 2).where(counted, 0).sum("seed", skipna=False) / (count - 1).where(count > 1)
    margin = xr.apply_ufunc(np.vectorize(t_quantile), count - 1) * (variance / count) ** 0.5
    return {name: mean, f"{name}_low": mean - margin, f"{name}_high": mean + margin}


def _by_arm(result: xr.Dataset, name: str, found: Mapping[str, Any]) -> dict[str, tuple]:
    arms = result["arm"].values
    return {
        name + end: ("arm", [float(found[arm][name + end]) if arm in found else np.nan for arm in arms]) for end in ENDS
    }


def _power_laws(result: xr.Dataset) -> dict[str, tuple]:
    laws, baseline = fits(result), result["arm"].values[0]
    gains = {
        arm: compute_multiplier(laws[baseline], law)
        for arm, law in laws.items()
        if baseline in laws and arm != baseline
    }
    return (
        _by_arm(result, "coefficient", laws) | _by_arm(result, "exponent", laws) | _by_arm(result, "multiplier", gains)
    )


def _best_aspects(result: xr.Dataset) -> dict[str, tuple]:
    """Return each arm's best shape. Its ends span the shapes whose loss cannot be told from the best one's."""
    found = {}
    for name in result["arm"].values:
        arm = result.sel(arm=name)
        if arm["loss"].notnull().all():
            best = arm.sel(point=arm["loss"].idxmin("point"), drop=True)
            gap = _over_seeds("gap", arm["seed_loss"] - best["seed_loss"], arm["finished"] & best["finished"])
            rivals = arm["aspect"].where(~(gap["gap_low"] > 0))
            found[name] = {
                "best_aspect": best["aspect"],
                "best_aspect_low": rivals.min(),
                "best_aspect_high": rivals.max(),
            }
    return _by_arm(result, "best_aspect", found)


def _caveats(result: xr.Dataset, design: Design) -> list[str]:
    caveats, finished = [], result["finished"]
    if not finished.all():
        caveats.append(f"Only {int(finished.sum())} of {finished.size} runs are finished.")
    diverged = int(result["n_diverged"].sum())
    if diverged:
        caveats.append(f"{diverged} of the runs diverged, so their arms have no mean.")
    spread = float(result["compute"].max() / result["compute"].min())
    if design.against == "aspect" and spread > 1 + COMPUTE_TOLERANCE:
        caveats.append(f"Compute is not fixed: it differs by up to {spread - 1:.0%} between the models.")
    return caveats
