"""Finding out which questions a scoring would ask, without a model that answers them."""

import warnings
from collections.abc import Collection

from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from attnres_lens.files import PathLike
from attnres_lens.scoring.harness_tasks import answer_tasks, load_tasks
from attnres_lens.scoring.results import HarnessRun


class BlankAnswers(LM):
    """This gives the same answer to every request, at no cost."""

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Return the same log-likelihood for every answer."""
        return [(-1.0, False)] * len(requests)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Return the same log-likelihood for every text."""
        return [-1.0] * len(requests)

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return an empty answer to every question."""
        return [""] * len(requests)


def repeated_tasks(
    scored: Collection[tuple[str, str]],
    names: list[str],
    shots: int | None,
    limit: int | None,
    include_path: PathLike | None,
) -> list[str]:
    """Return the tasks in which `evaluate` would ask the very same questions again.

    The harness makes its prompts only as it runs, so it is run with blank answers. A task whose metrics fail on those
    cannot be told, and then nothing is returned.

    Args:
        scored: The name and the digest of each task that has been scored.
        names: The tasks to score, one to an entry.
        shots: As in `evaluate`.
        limit: As in `evaluate`.
        include_path: As in `evaluate`.
    """
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # the real scoring gives those that are not about the blank answers
        loaded = load_tasks(names, shots, include_path)
        if not any(task in loaded["tasks"] or task in loaded["groups"] for task, _ in scored):
            return []
        try:
            rehearsal = HarnessRun(loaded, answer_tasks(BlankAnswers(), loaded, limit, resamplings=0))
        except Exception:  # a task runs code of its own, and the real scoring reports what is wrong with that
            return []
    return [task for task in rehearsal.asked_for() if (task, rehearsal.digest(task)) in scored]
