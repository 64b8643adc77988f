"""The processes that record together."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar

import torch.distributed as dist

from attnres_lens.errors import LensError
from attnres_lens.hooks.recording.parallel.conversations import Conversation, Mailbox

Shared = TypeVar("Shared")

#: How long a rank is waited for that neither finishes a step nor gives it up.
TIMEOUT = timedelta(minutes=10)
#: The same after the training has failed, when the others may be stuck in one of its collectives.
SECONDS_AFTER_FAILURE = 10.0


@dataclass(frozen=True)
class Turn:
    """What the ranks say to each other about one recorded step."""

    passes: Conversation
    """While the step runs."""
    set_up: Conversation
    """As it ends, until there has been a step that all could measure."""
    report: Conversation
    """Afterwards, off the training thread."""

    def give_up(self, fault: BaseException | str) -> None:
        """Tell every rank that waits for this one why it need not."""
        for conversation in (self.passes, self.set_up, self.report):
            conversation.end(fault)


class Ranks:
    """Talks on a gloo group of its own, which never mixes with the training's collectives and outlives them.

    Args:
        together: Whether every rank makes a recorder. If not, this process is treated as the only one.
    """

    def __init__(self, together: bool) -> None:
        together = together and dist.is_available() and dist.is_initialized()
        self.count = dist.get_world_size() if together else 1
        self.rank = dist.get_rank() if together else 0
        self.writes = self.rank == 0
        self._group = dist.new_group(backend="gloo", timeout=TIMEOUT) if self.count > 1 else None
        self._mailbox = Mailbox(self.rank, self.count, TIMEOUT.total_seconds())

    def each(self, action: Callable[[], Shared]) -> list[Shared]:
        """While the recorder is made: do something on every rank, and return all results or raise the first refusal."""
        outcome: Any
        try:
            outcome = action()
        except (LensError, OSError) as refusal:
            outcome = refusal
        outcomes = [outcome] * self.count
        if self._group is not None:
            dist.all_gather_object(outcomes, outcome, group=self._group)
        for found in [outcome, *outcomes]:
            if isinstance(found, Exception):
                raise found
        return outcomes

    def connect(self, peers: Iterable[int]) -> None:
        """End the making of the recorder. From now on there are only conversations, also with these further ranks."""
        self._mailbox.connect(self._group, peers)

    def expect(self, step: int, part: str) -> Conversation:
        """Open a conversation about the step that the loop is coming to, whether that is recorded or not."""
        return self._mailbox.expect(step, part)

    def pass_by(self, step: int) -> None:
        """Note that the loop has come to a step that this rank does not record."""
        if self.count > 1:
            self._mailbox.enter(step, ())

    def take_turn(self, step: int) -> Turn:
        """Note that the loop has come to a step that this rank records."""
        return Turn(*self._mailbox.enter(step, ("passes", "set-up", "report")))

    def complete(self, step: int) -> None:
        """Note that the loop has gone through a step that this rank records."""
        self._mailbox.complete(step)

    def leave(self, has_failed: bool) -> None:
        """Note that no more steps will come."""
        self._mailbox.leave(SECONDS_AFTER_FAILURE if has_failed else None)

    def close(self) -> None:
        """Let go of the other ranks."""
        self._mailbox.close()
        if self._group is not None:
            with suppress(ValueError):  # the loop has destroyed all groups already
                dist.destroy_process_group(self._group)
            self._group = None
