"""What each residual scheme moves and keeps, by the formulas of arXiv:2603.15031. Nothing here is measured."""

import math
from collections.abc import Sequence

import xarray as xr

from attnres_lens.errors import InputError, require_count


def cost_table(
    *,
    n_sublayers: int,
    d_model: int,
    block_size: int,
    n_streams: int = 4,
    tokens: int = 1,
    bytes_per_value: int = 2,
    ranks: int = 1,
    virtual_stages: int = 1,
) -> xr.Dataset:
    """Return the memory traffic, block memory and pipeline traffic of a model's residuals, along `scheme`.

    Full AttnRes's memory traffic is that of two-phase inference in groups of `block_size` sublayers.

    Args:
        n_sublayers: The model's attention and MLP sublayers, together.
        d_model: The width of the stream.
        block_size: The sublayers in a block.
        n_streams: The streams of mHC.
        tokens: The tokens whose blocks are in memory.
        bytes_per_value: The size of one value in that memory.
        ranks: The devices of the pipeline.
        virtual_stages: The stages on each device.
    """
    shape = dict(locals())
    for name, value in shape.items():
        require_count(name, value)
    stages = ranks * virtual_stages
    if max(block_size, stages) > n_sublayers:
        raise InputError(
            f"{n_sublayers} sublayers cannot fill a block of {block_size}, or {stages} pipeline stages, with one each."
        )
    d, m, n_blocks = d_model, n_streams, math.ceil(n_sublayers / block_size)
    traffic = [3 * d, (n_blocks / block_size + 5) * d, (block_size + n_blocks) * d, (8 * m + 2) * d + 2 * m**2 + 4 * m]
    kept = [1, n_blocks, n_sublayers, m]

    def pipeline(sends: float) -> list[float]:
        """A stream is handed over once per stage. Blocks pile up, so one stage's are sent `sends` times in all."""
        return [(stages - 1) * d, sends * n_blocks / stages * d, sends * n_sublayers / stages * d, (stages - 1) * m * d]

    columns: dict[str, tuple[Sequence[float], str, str]] = {
        "memory_traffic": (traffic, "memory traffic", "values per token and sublayer"),
        "block_memory": (
            [count * tokens * d * bytes_per_value for count in kept],
            "memory of blocks or streams",
            "bytes",
        ),
        "pipeline_traffic": (pipeline(stages * (stages - 1) / 2), "pipeline traffic", "values per token"),
        "cached_pipeline_traffic": (
            pipeline(ranks * (ranks - 1) / 2 + (virtual_stages - 1) * ranks**2),
            "pipeline traffic, blocks cached",
            "values per token",
        ),
    }
    return xr.Dataset(
        {
            name: ("scheme", list(map(float, values)), {"long_name": long_name, "units": units})
            for name, (values, long_name, units) in columns.items()
        },
        {"scheme": ["standard", "block", "full", "mhc"]},
        shape,
    )
