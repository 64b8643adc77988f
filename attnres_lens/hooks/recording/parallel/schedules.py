"""Following what a schedule of `torch.distributed.pipelining` does besides running the stages."""

import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol
from unittest.mock import patch

from torch import nn

from attnres_lens.hooks.core.calls import unwrap


class Follower(Protocol):
    """One who watches a stage."""

    is_rehearsing: bool
    """Set while the schedule runs the stage once more, only to learn its shapes."""

    def see_division(self, divisor: int) -> None:
        """The schedule has divided the stage's gradients."""

    def see_gradients_final(self) -> None:
        """The schedule is done with the stage's gradients."""


@contextmanager
def following_schedules(followers: dict[nn.Module, Follower]) -> Iterator[None]:
    """Inside, each stage's follower hears what a schedule does with it. A pipeline run by other means needs nothing."""
    stages = sys.modules.get("torch.distributed.pipelining.stage")

    def rehearse(follower: Follower, run: Callable[[], Any], *_: Any) -> Any:
        with patch.object(follower, "is_rehearsing", True):
            return run()

    def divide(follower: Follower, run: Callable[[], Any], divisor: int) -> None:
        run()
        follower.see_division(divisor)

    def finish(follower: Follower, run: Callable[[], Any], *_: Any) -> None:
        run()
        follower.see_gradients_final()

    def followed(owner: type, name: str, around: Callable[..., Any]) -> Any:
        method = getattr(owner, name)

        def followed_method(stage: Any, *args: Any, **kwargs: Any) -> Any:
            follower = followers.get(unwrap(stage.submod))
            if follower is None:
                return method(stage, *args, **kwargs)
            return around(follower, lambda: method(stage, *args, **kwargs), *args, *kwargs.values())

        return patch.object(owner, name, followed_method)

    with ExitStack() as patches:
        if stages is not None:
            patches.enter_context(followed(stages.PipelineStage, "_compute_outputs", rehearse))
            patches.enter_context(followed(stages._PipelineStageBase, "scale_grads", divide))
            patches.enter_context(followed(stages._PipelineStageBase, "perform_reduce_grad", finish))
        yield
