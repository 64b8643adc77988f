"""The claims of arXiv:2603.15031, set against runs."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import xarray as xr

from attnres_lens.analysis import evaluation, seeds
from attnres_lens.analysis.joining import OTHER_TEXT, caveats
from attnres_lens.analysis.regrouping import regroup
from attnres_lens.analysis.scaling import t_quantile
from attnres_lens.analysis.selection import Data, Run, attributes, by_name, load, record_at, records, steps
from attnres_lens.analysis.weights import Weights, mean, newest_places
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
HELD_OUT = re.compile(r"(?<![a-z])(held|heldout|val|valid|validation|eval|test)(?![a-z])", re.IGNORECASE)


@dataclass(frozen=True)
class Side:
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
        return float(evaluation.derive(self.record, name).sel(stat="median")[name])

    def beside_uniform(self, name: str, kind: str) -> tuple[float, float]:
        part = regroup(evaluation.derive(self.record, name), "kind").reindex(kind=[kind])
        return part[name].item(), part[f"{name}_uniform"].item()

    def evenness(self, kind: str) -> float:
        weights = Weights.of(self.record)
        ratio = self.record.variables["alpha_entropy"] / xr.ufuncs.log(weights.choosing(weights.n_blocks))
        counted = (self.record.variables["reader_kind"] == kind) & (weights.n_blocks > 1)
        return float(mean(ratio, counted, "reader"))

    @cached_property
    def losses(self) -> dict[str, float]:
        """Those known at this very step, the held-out ones first."""
        found = {
            name: float(it.sel(step=self.step))
            for name, it in evaluation.logged(self.run).items()
            if "loss" in name.lower() and HELD_OUT.search(name) and self.step in it["step"].values
        }
        found["loss on the measured text"] = float(self.record["loss"])
        return {name: it for name, it in found.items() if not math.isnan(it)}


@dataclass(frozen=True)
class Claim:
    rule: str
    sign: int
    """Whether the claim is that the value is above (1) or below (−1) its reference."""
    margin: float
    """With one seed, the share by which they must differ."""
    of_run: Callable[[Side], float] | None = None
    """For a claim against the standard model."""
    of_weights: Callable[[Side], tuple[float, float]] | None = None
    """For a claim within the AttnRes model: the value and its reference."""


CLAIMS = {
    "lower loss": Claim("The held-out loss, or else the record's, is below the standard model's.", -1, 0.05),
    "bounded magnitudes": Claim(
        "block_growth (median) is below the standard model's. Part of that gap is there untrained, "
        "since a block sums fewer outputs.",
        -1,
        0.1,
        lambda it: it.value("block_growth"),
    ),
    "flatter gradients": Claim(
        "gradient_evenness is above the standard model's.", 1, 0.1, lambda it: it.value("gradient_evenness")
    ),
    "locality": Claim(
        "The mean weight on the newest block is above uniform.",
        1,
        0.1,
        of_weights=lambda it: it.beside_uniform("locality", "all"),
    ),
    "embedding persistence": Claim(
        "The mean weight of pre-attention readers on the embedding is above half of uniform.",
        1,
        0.1,
        of_weights=lambda it: tuple(np.multiply(it.beside_uniform("embedding_weight", "attn"), (1, 0.5))),
    ),
    "sharper pre-MLP readers": Claim(
        "Entropy over that of uniform weights is lower before MLPs than before attention.",
        -1,
        0.1,
        of_weights=lambda it: (it.evenness("mlp"), it.evenness("attn")),
    ),
}


def scorecard(data: Data, step: int | None = None) -> xr.Dataset:
    """For each AttnRes model among the runs, whether each of the paper's claims holds, does not, or cannot be told.

    Seeds are grouped. Each model is set against the standard one whose settings are nearest, at the latest step that
    all their runs share. A gap must lie outside its 95% interval over seeds or, with one seed, beyond a fixed margin.
    """
    runs = by_name(data)
    latest = records(runs, step)
    groups = seeds.group_seeds({name: runs[name] for name in latest}) if latest else {}
    models = {label: [runs[it] for it in names] for label, names in groups.items() if "alpha" in latest[names[0]]}
    if not models:
        raise InputError("The scorecard needs an AttnRes run, and none of these has alpha.")
    standard = {
        label: [runs[it] for it in names]
        for label, names in groups.items()
        if label not in models and any(is_standard(runs[it]) for it in names)
    }
    cards = []
    for model in models.values():
        label = min(standard, key=lambda it: len(_differences(model[0], standard[it][0])), default="")
        cards.append(_card(model, standard.get(label, []), step).assign_coords(baseline=label))
    card = xr.concat(cards, "model", data_vars="all", coords="all", compat="equals", join="exact")
    rules = [f"{it.rule} Margin: the 95% interval over seeds, or {it.margin:.0%} with one." for it in CLAIMS.values()]
    return card.assign_coords(model=list(models), claim=list(CLAIMS), rule=("claim", rules))


def is_standard(run: Run) -> bool:
    """Judged at both ends: DenseFormer starts as a standard model, and one that diverged ends with no values."""
    verdicts = []
    for record in (record_at(run, 0), record_at(run)):
        assert record is not None
        record = record[["mixing", "mixing_error"]].compute()
        reached = np.arange(record.sizes["source"]) <= newest_places(record)[:, None]
        excess = (abs(record["mixing"] - 1) - SIGNIFICANT * record["mixing_error"]).where(reached)
        if excess.count() > 1:
            verdicts.append(bool(excess.max() < 0.01))
    return bool(verdicts) and all(verdicts)


def _differences(model: Run, standard: Run) -> list[str]:
    ours, theirs = PAPER | seeds.without_seeds(model), PAPER | seeds.without_seeds(standard)
    scheme: tuple[str, ...] = ("residual", "block_size", "model.architecture")
    # What a study notes about an arm follows from its settings.
    scheme += ("arm", "parameters", "compute") if "study" in ours else ()
    return sorted(key for key in ours | theirs if key not in scheme and ours.get(key) != theirs.get(key))


def _shared_step(runs: Sequence[Run], step: int | None) -> tuple[int | None, bool]:
    """The latest step with a record in every run, and whether there is one. Lone looks at models need none."""
    stepped = [it for it in runs if "step" in records(it).popitem()[1].coords]
    if not stepped:
        return None, True
    shared = [it for it in set.intersection(*(set(steps(it)) for it in stepped)) if step is None or it <= step]
    if shared == [0] and step != 0 and len(steps(runs[0])) > 1:  # any two runs share that one
        shared = []
    return (max(shared), len(stepped) == len(runs)) if shared else (step, False)


def _seed(run: Run) -> str:
    return repr(seeds.seeds_of(run))


def _card(model: Sequence[Run], standard: Sequence[Run], step: int | None) -> xr.Dataset:
    at, is_shared = _shared_step([*model, *standard], step)
    ours, theirs = ([Side(run, at) for run in sorted(side, key=_seed)] for side in (model, standard))
    # Runs of one seed may share their initial weights and their batches, so they are compared seed by seed.
    paired = sorted(map(_seed, model)) == sorted(map(_seed, standard))
    obstacle = _obstacle(ours, theirs, is_shared)
    differing = _differences(model[0], standard[0]) if standard else []
    rows = []
    for claim in CLAIMS.values():
        note = f" The runs also differ in {', '.join(differing[:6])}." if differing else ""
        if at == 0:
            rows.append(_undecided("Nothing is trained yet at step 0."))
        elif claim.of_weights and max(it.beside_uniform("preference", "all")[0] for it in ours) < UNMOVED:
            rows.append(_undecided("The weights have hardly left uniform."))
        elif claim.of_weights:
            values, references = np.array([claim.of_weights(it) for it in ours]).T
            rows.append(_judge(claim, values, references, True, ""))
        elif obstacle:
            rows.append(_undecided(obstacle))
        elif claim.of_run:
            values, references = (np.array([claim.of_run(it) for it in side]) for side in (ours, theirs))
            rows.append(_judge(claim, values, references, paired, note))
        elif name := next((key for key in ours[0].losses if all(key in it.losses for it in (*ours, *theirs))), None):
            values, references = (np.array([it.losses[name] for it in side]) for side in (ours, theirs))
            rows.append(_judge(claim, values, references, paired, f" By {name}.{note}"))
        else:
            rows.append(_undecided("Not every run has a finite held-out or probe loss at this step."))
    columns = {key: ("claim", [row[key] for row in rows]) for key in rows[0]}
    return xr.Dataset(columns, {"step": math.nan if at is None else float(at)})


def _obstacle(ours: Sequence[Side], theirs: Sequence[Side], is_shared: bool) -> str:
    if not theirs:
        return "There is no standard run to compare with."
    if not is_shared:
        return "The runs have no record at the same step."
    if any(OTHER_TEXT in it for it in caveats({str(n): it.run for n, it in enumerate([*ours, *theirs])})):
        return "The runs were measured on different text."
    if departures := [it for it in _differences(ours[0].run, theirs[0].run) if it in PAPER]:
        return f"The runs are no match: they differ in {', '.join(departures)}, so this is not the paper's AttnRes."
    sizes: Mapping[str, Callable[[Side], float]] = {
        "parameters": lambda it: attributes(it.run).get("model", {}).get("n_parameters", math.nan),
        "sublayers": lambda it: it.record.sizes["source"] - 1,
        "tokens seen": lambda it: float(it.record["tokens_seen"]),
    }
    for what, size in sizes.items():
        if abs(size(ours[0]) - size(theirs[0])) > MATCH * size(theirs[0]):
            return f"The runs are no match: {size(ours[0]):,.0f} {what} against {size(theirs[0]):,.0f}."
    return ""


def _undecided(evidence: str) -> dict[str, str | float]:
    return {"verdict": UNKNOWN, "value": math.nan, "reference": math.nan, "margin": math.nan, "evidence": evidence}


def _judge(claim: Claim, values: np.ndarray, references: np.ndarray, paired: bool, note: str) -> dict[str, str | float]:
    if not (np.isfinite(values).all() and np.isfinite(references).all()):
        return _undecided("A run lacks a finite value for it.")
    value, reference = float(values.mean()), float(references.mean())
    if min(len(values), len(references)) > 1:
        samples = [values - references] if paired else [values, references]
        variances = np.array([it.var(ddof=1) / len(it) for it in samples]) + 1e-100
        freedom = variances.sum() ** 2 / sum(v**2 / (len(it) - 1) for v, it in zip(variances, samples, strict=True))
        margin = max(t_quantile(freedom) * variances.sum() ** 0.5, LEAST * abs(reference))
        basis = f"margin {margin:.2g} from {len(values)} seeds"
    else:
        margin = claim.margin * abs(reference)
        basis = f"margin {margin:.2g} for one seed"
    gap = claim.sign * (value - reference)
    verdict = HOLDS if gap > margin else FAILS if gap < -margin else UNKNOWN
    evidence = f"{value:.4g} against {reference:.4g}; {basis}.{note}"
    return {"verdict": verdict, "value": value, "reference": reference, "margin": margin, "evidence": evidence}
