"""The claims of arXiv:2603.15031, set against runs."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from attnres_lens.analysis import evaluation, seeds
from attnres_lens.analysis.joining import OTHER_TEXT, caveats
from attnres_lens.analysis.losses import comparable_loss_names
from attnres_lens.analysis.regrouping import regroup
from attnres_lens.analysis.scaling import t_quantile
from attnres_lens.analysis.selection import (
    Data,
    Run,
    attributes,
    by_name,
    group,
    load,
    logged,
    record_at,
    records,
    steps,
)
from attnres_lens.analysis.weights import ReaderWeights, mean, newest_places
from attnres_lens.errors import InputError
from attnres_lens.schema import SIGNIFICANT

HOLDS, FAILS, UNKNOWN = "holds", "does not hold", "cannot tell"

#: Less than this share is rounding, however well the seeds agree.
LEAST = 1e-3
#: With a mean `preference` below this, the weights have learned too little to bear out any claim.
UNMOVED = 0.05
#: Two models are a match if their sizes and their tokens seen agree within this share.
MATCH = 0.05
#: The settings by which a model departs from the paper's AttnRes, with the paper's values.
PAPER = {"depth_gate": "softmax", "key_norm": True, "depth_heads": 1, "query": "learned", "window": None}
#: The settings that fix the held-out text of our trainer.
HELD_OUT_TEXT = ("text_digest", "seq_len", "held_out_sequences")
OF_PROBE = "loss on the measured text"

CardRow = dict[str, str | float]


@dataclass(frozen=True)
class ComparedRun:
    """One run at the step of the comparison."""

    run: Run
    step: int | None

    @cached_property
    def record(self) -> xr.Dataset:
        record = record_at(self.run, self.step)
        assert record is not None
        needed = {"alpha", "alpha_entropy", "block_rms", "param_grad_norm", "loss", "tokens_seen"}
        return load(record.drop_vars(set(record.data_vars) - needed))

    def value(self, name: str) -> float:
        """Return a metric that is one number, from the medians over tokens."""
        return float(evaluation.derive(self.record, name).sel(stat="median")[name])

    def beside_uniform(self, name: str, kind: str) -> tuple[float, float]:
        """Return a metric's mean over one kind of reader, and the same under uniform weights."""
        part = regroup(evaluation.derive(self.record, name), "kind").reindex(kind=[kind])
        return part[name].item(), part[f"{name}_uniform"].item()

    def evenness(self, kind: str) -> float:
        """Return the mean entropy of one kind of reader, as a share of that of uniform weights."""
        weights = ReaderWeights.of(self.record)
        ratio = self.record.variables["alpha_entropy"] / xr.ufuncs.log(weights.choosing(weights.n_blocks))
        counted = (self.record.variables["reader_kind"] == kind) & (weights.n_blocks > 1)
        return float(mean(ratio, counted, "reader"))

    @cached_property
    def losses(self) -> dict[str, float]:
        """The losses that are known at this very step, the logged ones first."""
        scalars, found = logged(self.run), {}
        for name in comparable_loss_names(self.run):
            if self.step in scalars[name]["step"].values:
                found[name] = float(scalars[name].sel(step=self.step))
        found[OF_PROBE] = float(self.record["loss"])
        return {name: loss for name, loss in found.items() if not math.isnan(loss)}


@dataclass(frozen=True)
class Claim:
    """One of the paper's claims, and how it is put to the test."""

    rule: str
    sign: int
    """Whether the claim is that the value is above (1) or below (−1) its reference."""
    margin: float
    """With one seed, the share by which they must differ."""
    of_run: Callable[[ComparedRun], float] | None = None
    """For a claim against the standard model."""
    of_weights: Callable[[ComparedRun], tuple[float, float]] | None = None
    """For a claim within the AttnRes model: the value and its reference."""


CLAIMS = {
    "lower loss": Claim("The held-out loss, or else the record's, is below the standard model's.", -1, 0.05),
    "bounded magnitudes": Claim(
        "block_growth (median) is below the standard model's. Part of that gap is there untrained, "
        "since a block sums fewer outputs.",
        -1,
        0.1,
        lambda side: side.value("block_growth"),
    ),
    "flatter gradients": Claim(
        "gradient_evenness is above the standard model's.", 1, 0.1, lambda side: side.value("gradient_evenness")
    ),
    "locality": Claim(
        "The mean weight on the newest block is above uniform.",
        1,
        0.1,
        of_weights=lambda side: side.beside_uniform("locality", "all"),
    ),
    "embedding persistence": Claim(
        "The mean weight of pre-attention readers on the embedding is above half of uniform.",
        1,
        0.1,
        of_weights=lambda side: tuple(np.multiply(side.beside_uniform("embedding_weight", "attn"), (1, 0.5))),
    ),
    "sharper pre-MLP readers": Claim(
        "Entropy over that of uniform weights is lower before MLPs than before attention.",
        -1,
        0.1,
        of_weights=lambda side: (side.evenness("mlp"), side.evenness("attn")),
    ),
}


def scorecard(data: Data, step: int | None = None) -> xr.Dataset:
    """Return, for each AttnRes model, whether each of the paper's claims holds, does not, or cannot be told.

    Seeds are grouped. Each model is set against the standard one whose settings are nearest, at the latest step that
    all their runs share. A gap must lie outside its 95% interval over seeds or, with one seed, beyond a fixed margin.

    Args:
        data: A record, a run, or a dict of them by name.
        step: Compare at this step at the latest.
    """
    runs = by_name(data)
    latest = records(runs, step)
    groups = seeds.group_seeds({name: runs[name] for name in latest}) if latest else {}
    members = {label: [runs[name] for name in names] for label, names in groups.items()}
    models = {label: members[label] for label, names in groups.items() if "alpha" in latest[names[0]]}
    if not models:
        raise InputError("The scorecard needs an AttnRes run, and none of these has alpha.")
    standard = _standard_groups(members, step)
    cards = []
    for model in models.values():
        label = _nearest(model[0], standard)
        cards.append(_card(model, standard.get(label, []), step).assign_coords(baseline=label))
    card = xr.concat(cards, "model", data_vars="all", coords="all", compat="equals", join="exact")
    rules = [
        f"{claim.rule} Margin: the 95% interval over seeds, or {claim.margin:.0%} with one."
        for claim in CLAIMS.values()
    ]
    return card.assign_coords(model=list(models), claim=list(CLAIMS), rule=("claim", rules))


def own_baselines(runs: Mapping[str, Run], step: int | None) -> dict[str, list[str]]:
    """Return, for each run that is not standard, the runs of the standard model that `scorecard` would set it against.

    The one with the run's own seed comes first. If no run is standard, the result is empty.
    """
    latest = records(runs, step)
    groups = seeds.group_seeds({name: runs[name] for name in latest}) if latest else {}
    members = {label: [runs[name] for name in names] for label, names in groups.items()}
    standard = _standard_groups(members, step)
    baselines = {}
    for label, names in groups.items():
        if standard and label not in standard:
            candidates = groups[_nearest(members[label][0], standard)]
            for name in names:
                baselines[name] = sorted(candidates, key=lambda other: _seed(runs[other]) != _seed(runs[name]))
    return baselines


def _standard_groups(members: Mapping[str, list[Run]], step: int | None) -> dict[str, list[Run]]:
    """Keep the groups of seeds that have standard residuals."""
    without_alpha = {label: runs for label, runs in members.items() if "alpha" not in (record_at(runs[0], step) or ())}
    return {label: runs for label, runs in without_alpha.items() if any(map(is_standard, runs))}


def _nearest(model: Run, standard: Mapping[str, Sequence[Run]]) -> str:
    """Return the label of the standard group whose settings are nearest to the model's, or "" if there is none."""
    return min(standard, key=lambda label: len(differing_settings(model, standard[label][0])), default="")


def is_standard(run: Run) -> bool:
    """Return whether M is 1 at both ends of a run. DenseFormer starts so, and a diverged run ends with no values."""
    depth = group(run, "depth")
    assert depth is not None
    matrices = depth[["mixing", "mixing_error"]]
    verdicts = []
    for record in (record_at(matrices, 0), record_at(matrices)):
        assert record is not None
        reached = np.arange(record.sizes["source"]) <= newest_places(record)[:, None]
        excess = abs(record.variables["mixing"].values - 1) - SIGNIFICANT * record.variables["mixing_error"].values
        excess = excess[reached & ~np.isnan(excess)]
        if excess.size > 1:
            verdicts.append(bool(excess.max() < 0.01))
    return bool(verdicts) and all(verdicts)


def differing_settings(model: Run, standard: Run) -> list[str]:
    """Return the settings, other than the residual scheme, in which two runs differ."""
    ours, theirs = PAPER | seeds.without_seeds(model), PAPER | seeds.without_seeds(standard)
    scheme: tuple[str, ...] = ("residual", "block_size", "attnres_retrofit.block_size", "model.architecture")
    # What a study notes about an arm follows from its settings.
    scheme += ("arm", "parameters", "compute") if "study" in ours else ()
    return sorted(key for key in ours | theirs if key not in scheme and ours.get(key) != theirs.get(key))


def _shared_step(runs: Sequence[Run], step: int | None) -> tuple[int | None, bool]:
    """Return the latest step with a record in every run, and whether there is one. Lone looks at models need none."""
    stepped = [run for run in runs if "step" in records(run).popitem()[1].coords]
    if not stepped:
        return None, True
    in_all = set.intersection(*(set(steps(run)) for run in stepped))
    shared = [found for found in in_all if step is None or found <= step]
    if shared == [0] and step != 0 and len(steps(runs[0])) > 1:  # any two runs share that one
        shared = []
    return (max(shared), len(stepped) == len(runs)) if shared else (step, False)


def _seed(run: Run) -> str:
    return repr(seeds.seeds_of(run))


def _card(model: Sequence[Run], standard: Sequence[Run], step: int | None) -> xr.Dataset:
    """Judge every claim for one model's seeds. The card's `step` is that of their records, or NaN if those differ."""
    compared_step, is_shared = _shared_step([*model, *standard], step)
    if not is_shared:  # the claims within the model can still be judged
        compared_step, _ = _shared_step(model, step)
    ours = [ComparedRun(run, compared_step) for run in sorted(model, key=_seed)]
    theirs = [ComparedRun(run, compared_step) for run in sorted(standard, key=_seed)]
    record_steps = {float(side.record.coords.get("step", math.nan)) for side in ours}
    rows = []
    for claim in CLAIMS.values():
        obstacle = "" if claim.of_weights else _obstacle(claim, ours, theirs, is_shared)
        if 0 in record_steps:
            rows.append(_undecided("Nothing is trained yet at step 0."))
        elif claim.of_weights:
            rows.append(_judge_weights(claim, claim.of_weights, ours))
        elif obstacle:
            rows.append(_undecided(obstacle))
        else:
            rows.append(_judge_against(claim, ours, theirs))
    columns = {key: ("claim", [row[key] for row in rows]) for key in rows[0]}
    return xr.Dataset(columns, {"step": record_steps.pop() if len(record_steps) == 1 else math.nan})


def _judge_weights(
    claim: Claim, of_weights: Callable[[ComparedRun], tuple[float, float]], ours: Sequence[ComparedRun]
) -> CardRow:
    """Judge a claim within the AttnRes model."""
    if max(side.beside_uniform("preference", "all")[0] for side in ours) < UNMOVED:
        return _undecided("The weights have hardly left uniform.")
    values, references = np.array([of_weights(side) for side in ours]).T
    return _judge(claim, values, references, paired=True, note="")


def _judge_against(claim: Claim, ours: Sequence[ComparedRun], theirs: Sequence[ComparedRun]) -> CardRow:
    """Judge a claim against the standard model."""
    # Runs of one seed may share their initial weights and their batches, so they are compared seed by seed.
    paired = [_seed(side.run) for side in ours] == [_seed(side.run) for side in theirs]
    differing = differing_settings(ours[0].run, theirs[0].run)
    note = f" The runs also differ in {', '.join(differing[:6])}." if differing else ""
    sides = [*ours, *theirs]
    if claim.of_run:
        numbers = np.array([claim.of_run(side) for side in sides])
    else:
        in_all = [name for name in ours[0].losses if all(name in side.losses for side in sides)]
        if not in_all:
            return _undecided("Not every run has a finite held-out or probe loss at this step.")
        numbers = np.array([side.losses[in_all[0]] for side in sides])
        note = f" By {in_all[0]}.{note}"
    return _judge(claim, numbers[: len(ours)], numbers[len(ours) :], paired, note)


def _obstacle(claim: Claim, ours: Sequence[ComparedRun], theirs: Sequence[ComparedRun], is_shared: bool) -> str:
    """Return why the two sides cannot be compared, or nothing if they can."""
    if not theirs:
        return "There is no standard run to compare with."
    if not is_shared:
        return "The runs have no record at the same step."
    runs = {str(number): side.run for number, side in enumerate([*ours, *theirs])}
    rests_on_records = claim.of_run is not None or not _share_held_out_text([*ours, *theirs])
    if rests_on_records and any(OTHER_TEXT in caveat for caveat in caveats(runs)):
        return "The runs were measured on different text."
    departures = [key for key in differing_settings(ours[0].run, theirs[0].run) if key in PAPER]
    if departures:
        return f"The runs are no match: they differ in {', '.join(departures)}, so this is not the paper's AttnRes."
    sizes: Mapping[str, Callable[[ComparedRun], float]] = {
        "parameters": lambda side: attributes(side.run).get("model", {}).get("n_parameters", math.nan),
        "sublayers": lambda side: side.record.sizes["source"] - 1,
        "tokens seen": lambda side: float(side.record["tokens_seen"]),
    }
    for what, size in sizes.items():
        if abs(size(ours[0]) - size(theirs[0])) > MATCH * size(theirs[0]):
            return f"The runs are no match: {size(ours[0]):,.0f} {what} against {size(theirs[0]):,.0f}."
    return ""


def _share_held_out_text(sides: Sequence[ComparedRun]) -> bool:
    """Return whether all logged a loss of the same held-out text, as our trainer's runs do whatever their probes."""
    stated = [seeds.settings(side.run) for side in sides]
    texts = {tuple(settings.get(key) for key in HELD_OUT_TEXT) for settings in stated}
    logged_by_all = set.intersection(*(set(side.losses) for side in sides)) - {OF_PROBE}
    return len(texts) == 1 and None not in texts.pop() and bool(logged_by_all)


def _undecided(evidence: str) -> CardRow:
    return {"verdict": UNKNOWN, "value": math.nan, "reference": math.nan, "margin": math.nan, "evidence": evidence}


def _judge(claim: Claim, values: np.ndarray, references: np.ndarray, paired: bool, note: str) -> CardRow:
    if not (np.isfinite(values).all() and np.isfinite(references).all()):
        return _undecided("A run lacks a finite value for it.")
    value, reference = float(values.mean()), float(references.mean())
    if min(len(values), len(references)) > 1:
        # Welch's interval. The tiny term keeps it defined where the seeds agree exactly.
        samples = [values - references] if paired else [values, references]
        counts = np.array([len(sample) for sample in samples])
        variances = np.array([sample.var(ddof=1) for sample in samples]) / counts + 1e-100
        freedom = variances.sum() ** 2 / (variances**2 / (counts - 1)).sum()
        margin = max(t_quantile(freedom) * variances.sum() ** 0.5, LEAST * abs(reference))
        basis = f"margin {margin:.2g} from {len(values)} seeds"
    else:
        margin = claim.margin * abs(reference)
        basis = f"margin {margin:.2g} for one seed"
    gap = claim.sign * (value - reference)
    verdict = HOLDS if gap > margin else FAILS if gap < -margin else UNKNOWN
    evidence = f"{value:.4g} against {reference:.4g}; {basis}.{note}"
    return {"verdict": verdict, "value": value, "reference": reference, "margin": margin, "evidence": evidence}
