"""The public name of pipeline-parallel training, which lives in `training`."""

from attnres_lens.training.pipeline import Pipeline

__all__ = ["Pipeline"]
