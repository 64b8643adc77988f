"""Records in TensorBoard."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np
import xarray as xr

from attnres_lens.errors import InputError
from attnres_lens.loggers.contents import PER_SUBLAYER, Contents, checked_variables


class TensorBoardLogger:
    """Shows each record in TensorBoard, under its own step: headline numbers, values per sublayer, and heatmaps.

        al.Recorder(model, "runs/mine.zarr", loggers=[al.TensorBoardLogger("boards/mine")])

    Args:
        writer: The loop's `SummaryWriter`, or a folder. A folder is opened only on the rank that writes the run.
        variables: Those of the record to log for each sublayer. Of a statistic, the median over tokens is logged.
    """

    def __init__(self, writer: Any, *, variables: Sequence[str] = PER_SUBLAYER) -> None:
        self._variables = checked_variables(variables)
        self._folder = self._writer = None
        if isinstance(writer, str | os.PathLike):
            import tensorboard  # noqa: F401  (if it is missing, say so before the training begins)

            self._folder = os.path.expanduser(writer)  # noqa: PTH111  (it may be a URL)
        elif hasattr(writer, "add_scalar"):
            self._writer = writer
        else:
            raise InputError(f"TensorBoardLogger takes a SummaryWriter or a folder; got {writer!r:.80}.")

    def log_record(self, step: int, record: xr.Dataset) -> None:
        """Write one record. The recorder calls this, and so can you with a record from `al.capture`.

        Args:
            step: The step that the record is of, however late it comes.
            record: One record.
        """
        if self._writer is None:
            from torch.utils.tensorboard import SummaryWriter

            self._writer = SummaryWriter(self._folder)
        contents = Contents.of(step, record, self._variables)
        for name, value in contents.numbers.items():
            self._writer.add_scalar(name, value, step)
        for name, image in contents.heatmaps().items():
            self._writer.add_image(name, np.asarray(image), step, dataformats="HWC")
        self._writer.flush()
