"""Writes the docs' table of the models that were tried: `make table`."""

import sys
from importlib.metadata import version
from pathlib import Path

import numpy as np
from oracles import rms

import attnres_lens as al
from zoo.families import FAMILIES

HEAD = """# Models tried

Made by `make table`, with {versions}.
Each is a tiny random model in float32, captured with no `wiring=`, once fresh and once with randomised norm gains.
*Unexplained* is the worst reader of both. *True sources* says that every source's RMS equals that of the
sublayer output named in the model's own source code, taken by a plain hook. The last two columns are from `al.audit`.

| model | readers | sources | unexplained | true sources | alpha | scheme | departures |
|---|---|---|---|---|---|---|---|
"""


def row(name, family):
    worst, true = 0.0, True
    for random_gains in (False, True):
        model, inputs = family.make(random_gains)
        record = al.capture(model, inputs, **family.options)
        found = record["output_rms"].sel(stat="mean").values[1:]
        expected = [rms(it).mean() for it in family.true_outputs(model, inputs)]
        true &= len(found) == len(expected) and np.allclose(found, expected, rtol=1e-5)
        worst = max(worst, float(record["unexplained"].max(skipna=False)))
    report = al.audit(model, inputs)
    scheme = f"block of {report.block_size}" if report.scheme == "block" else report.scheme
    flags = ["yes" if it else "no" for it in (true, "alpha" in record)]
    departures = ", ".join(f"`{it.name}`" for it in report.departures)
    cells = [name, record.sizes["reader"], record.sizes["source"], f"{worst:.0e}", *flags, scheme, departures]
    return f"| {' | '.join(map(str, cells))} |\n"


if __name__ == "__main__":
    versions = ", ".join(f"{it} {version(it)}" for it in ("transformers", "attn-res", "x-transformers"))
    rows = [row(name, family) for name, family in sorted(FAMILIES.items())]
    Path(sys.argv[1]).write_text(HEAD.format(versions=versions) + "".join(rows))
