"""Writes the docs' page of the models that were tried: `make table`."""

import sys
from collections import Counter
from importlib.metadata import version
from pathlib import Path

import numpy as np
import transformers
from oracles import rms

import attnres_lens as al
from zoo.families import FAMILIES
from zoo.sweep import MODEL_TYPES, try_family

PAGE = """# Models tried

Made by `make table`, with {versions}.
Every model is tiny and random, in float32, and is captured with no `wiring=`.

## Every causal-LM family in transformers

Of {n_families} families, {n_built} can be built at a width of 64 with four layers.
Their gains and biases are randomised.

| outcome | families | meaning |
|---|---|---|
| explained | {explained} ({share:.1%}) | [proved](wiring.md#the-proof), and only rounding is left of every reader |
| unexplained | {unexplained} | there is a record, with a warning |
| refused | {refused} | an error says why the model cannot be wired |
| crashed | {crashed} | any other error |

### Not explained

| family | outcome | what the user is told |
|---|---|---|
{failures}

### Explained

The worst reader of them all leaves {worst:.0e} unexplained.

**As weighted sums:** {plain}.

**With sources [carried](wiring.md#postnorm-and-other-carried-streams) through norms or gains:** {carried}.

### Not built

These were not tried, since they do not run when their configurations are shrunk as `tests/zoo/sweep.py` does.

| family | its own error |
|---|---|
{not_built}

## Checked against their source code

Each of these is captured once fresh and once with randomised norm gains, and *unexplained* is the worst reader of both.
*True sources* says that every source's RMS equals that of the sublayer output named in the model's own source code,
taken by a plain hook. The last two columns are from `al.audit`.

| model | readers | sources | unexplained | true sources | alpha | scheme | departures |
|---|---|---|---|---|---|---|---|
{checked}
"""


def table_row(*cells):
    return f"| {' | '.join(str(cell).replace('|', '/') for cell in cells)} |"


def checked_row(name, family):
    worst, has_true_sources = 0.0, True
    for random_gains in (False, True):
        model, inputs = family.make(random_gains)
        record = al.capture(model, inputs, **family.options)
        found = record["output_rms"].sel(stat="mean").values[1:]
        expected = [rms(output).mean() for output in family.true_outputs(model, inputs)]
        has_true_sources &= len(found) == len(expected) and np.allclose(found, expected, rtol=1e-5)
        worst = max(worst, float(record["unexplained"].max(skipna=False)))
    report = al.audit(model, inputs)
    scheme = f"block of {report.block_size}" if report.scheme == "block" else report.scheme
    flags = ["yes" if flag else "no" for flag in (has_true_sources, "alpha" in record)]
    departures = ", ".join(f"`{departure.name}`" for departure in report.departures)
    return table_row(name, record.sizes["reader"], record.sizes["source"], f"{worst:.0e}", *flags, scheme, departures)


def page(outcomes, checked_rows):
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    n_built = len(outcomes) - counts["not built"]
    explained = {name: outcome for name, outcome in outcomes.items() if outcome.verdict == "explained"}
    failures, not_built = [], []
    for name, outcome in outcomes.items():
        if outcome.verdict == "not built":
            not_built.append(table_row(f"`{name}`", f"`{outcome.reason.replace('`', '')}`"))
        elif name not in explained:
            failures.append(table_row(f"`{name}`", outcome.verdict, outcome.reason))
    return PAGE.format(
        versions=", ".join(f"{name} {version(name)}" for name in ("transformers", "attn-res", "x-transformers")),
        n_families=len(outcomes),
        n_built=n_built,
        share=len(explained) / n_built,
        worst=max(outcome.unexplained for outcome in explained.values()),
        plain=", ".join(f"`{name}`" for name, outcome in explained.items() if not outcome.carried),
        carried=", ".join(f"`{name}`" for name, outcome in explained.items() if outcome.carried),
        failures="\n".join(failures),
        not_built="\n".join(not_built),
        checked="\n".join(checked_rows),
        **{verdict: counts[verdict] for verdict in ("explained", "unexplained", "refused", "crashed")},
    )


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    outcomes = {model_type: try_family(model_type) for model_type in MODEL_TYPES}
    checked_rows = [checked_row(name, family) for name, family in sorted(FAMILIES.items())]
    Path(sys.argv[1]).write_text(page(outcomes, checked_rows), encoding="utf-8")
