"""Runs with planted values, for the tests of what reads and draws them."""

import numpy as np
import xarray as xr

from attnres_lens import schema


def run_of(records, scalars=None, **attrs):
    """A run in memory, from records by step and from each scalar's values by step."""
    depth = xr.concat(list(records.values()), xr.DataArray(list(records), dims="step", name="step"), data_vars="all")
    groups = {"/": xr.Dataset(attrs=depth.attrs | attrs), "depth": depth.drop_attrs(deep=False)}
    if scalars:
        curves = {
            name.replace("/", "."): xr.DataArray(
                list(values.values()), {"step": list(values)}, attrs={"long_name": name}
            )
            for name, values in scalars.items()
        }
        groups["scalars"] = xr.merge([curve.astype(float).rename(key) for key, curve in curves.items()], join="outer")
    return xr.DataTree.from_dict(groups)


def with_statistic(record, name, shift=0.0):
    """The record with a statistic of a user's, whose values are those of RMS plus `shift`."""
    variables = {}
    for variable, definition in schema.statistic_variables(name, name).items():
        values = record[variable.removesuffix(name) + "rms"] + shift
        attrs = {"long_name": definition.long_name, "definition": definition.text, "statistic": name}
        variables[variable] = (values.dims, values.values, attrs)
    return record.assign(variables)


def with_skipped(record, source, reader):
    """The record as LayerDrop leaves it when this sublayer does not run."""
    record = record.copy(deep=True)
    for name in ("output_rms", "output_grad_rms"):
        record[name].loc[{"source": source}] = np.nan
    record["contribution"].loc[{"source": source}] = 0
    for name in ("mixing", "contribution", "input_rms", "unexplained"):
        record[name].loc[{"reader": reader}] = np.nan
    row = record["status"].loc[{"reader": reader}]
    record["status"].loc[{"reader": reader}] = row.where(row == schema.Status.NOT_VISIBLE, schema.Status.UNKNOWN)
    return record
