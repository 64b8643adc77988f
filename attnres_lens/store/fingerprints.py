"""Telling from their fingerprints which steps of a run hold the same weights."""

import warnings
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

import xarray as xr

from attnres_lens.errors import LensWarning
from attnres_lens.store.root import plain
from attnres_lens.store.writer import RunWriter


def steps_with_weights(run: xr.DataTree, fingerprints: Mapping[str, Any]) -> dict[int, bool | None]:
    """Return whether the run had these weights, for each recorded step and for the end of its training.

    Args:
        run: An open run.
        fingerprints: The weights' `fingerprint` and `sample_fingerprint`, where known.

    Returns:
        True or False by step, or None where the step has no fingerprint to compare with.
    """
    verdicts: dict[int, bool | None] = {}
    if "depth" in run.children:
        depth = run["depth"].to_dataset()
        steps = depth["step"].values.tolist()
        verdicts = dict.fromkeys(steps)
        for kind in ("sample_fingerprint", "fingerprint"):  # the second is of all the weights, so it overrules
            if kind not in depth or not fingerprints.get(kind):
                continue
            for step, stored in zip(steps, depth[kind].values.tolist(), strict=True):
                if stored:
                    verdicts[step] = _agree(stored, fingerprints[kind])
    final = run.attrs.get("final_weights")
    if final and fingerprints.get("sample_fingerprint") and verdicts.get(final["step"]) is None:
        verdicts[final["step"]] = _agree(final["sample_fingerprint"], fingerprints["sample_fingerprint"])
    return verdicts


def latest_matching_step(run: xr.DataTree, has_weights: Mapping[int, bool | None]) -> int | None:
    """Return the latest recorded step that has the weights, or else the end of the training if that has them.

    A loop may end with a record and no update. Its ending then repeats that record's weights under the next step.
    """
    matching = {step for step, verdict in has_weights.items() if verdict}
    recorded = run["depth"].coords["step"].values.tolist() if "depth" in run.children else ()
    return max(matching.intersection(recorded) or matching, default=None)


def is_same_model(given: Mapping[str, Any], recorded: Mapping[str, Any]) -> bool:
    """Return whether two descriptions of a model, as in a record's attribute `model`, are of the same one.

    Our schemes can have the same parameters, so their settings count too. Other people's drift harmlessly.
    """
    if given["architecture"] != recorded.get("architecture"):
        return False
    settings = given["config"].keys() & recorded["config"].keys() if "residual" in given["config"] else set()
    return all(plain(given["config"][name]) == recorded["config"][name] for name in settings)


def report_identical(writer: RunWriter, fingerprints: Mapping[int, str]) -> None:
    """Warn of steps with the same weights, whose flat curves would pass for a finding, and note them in the run."""
    longest_form: dict[str, str] = {}
    previous = ""
    for fingerprint in sorted(set(fingerprints.values()), reverse=True):  # a short one follows those that it begins
        if not previous.startswith(fingerprint):
            previous = fingerprint
        longest_form[fingerprint] = previous

    steps_by_weights = defaultdict(list)
    for step in sorted(fingerprints):
        if fingerprints[step]:
            steps_by_weights[longest_form[fingerprints[step]]].append(int(step))
    groups = [steps for steps in steps_by_weights.values() if len(steps) > 1]
    if groups:
        writer.attrs["identical_weights"] = groups
        listed = "; ".join(", ".join(map(str, steps)) for steps in groups)
        warnings.warn(f"These steps hold identical weights: {listed}.", LensWarning, stacklevel=3)


def _agree(first: str, second: str) -> bool:
    """Compare two fingerprints as far as both go: those of version 0.1 are the beginning of today's."""
    return first.startswith(second) or second.startswith(first)
