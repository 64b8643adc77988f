"""Messages between ranks, each of which names its step, so that no rank can shift or hang another.

A rank that needs a message asks for it. If the other has given the step up, or has passed it without recording, it
says so at once, whatever its training thread is doing. Nothing here uses a process group of the training's.
"""

import math
import threading
import time
from collections.abc import Callable, Hashable, Iterable
from functools import partial, reduce
from typing import Any, NamedTuple, TypeVar

from attnres_lens.hooks.recording.lost_step import OtherRankFailed, describe_fault
from attnres_lens.hooks.recording.parallel.links import Link

Value = TypeVar("Value")

#: Why a conversation ended is remembered for this many of the latest.
MAX_REASONS = 256


class Subject(NamedTuple):
    """What a conversation is about."""

    step: int
    attempt: int
    """How often the loop had entered this step before."""
    part: str


class _Message(NamedTuple):
    subject: Subject
    topic: Hashable
    content: Any = None


_ARE_YOU_THERE, _ENDED = "are you there?", "ended"


def children_of(rank: int, n_ranks: int) -> list[int]:
    """Return a rank's children in a binomial tree. With their descendants they are the next ranks, in order."""
    distances = [2**level for level in range(n_ranks.bit_length()) if rank % 2 ** (level + 1) == 0]
    return [rank + distance for distance in distances if rank + distance < n_ranks]


def parent_of(rank: int) -> int:
    """Return a rank's parent in that tree. Rank 0 is its own."""
    return rank & (rank - 1)


class Mailbox:
    """Keeps what other ranks have sent until it is needed, and answers for conversations that are over.

    Args:
        rank: This process's.
        n_ranks: How many record together.
        patience: The seconds for which a message is waited for.
    """

    def __init__(self, rank: int, n_ranks: int, patience: float) -> None:
        self.rank, self.n_ranks = rank, n_ranks
        self._patience, self._deadline = patience, math.inf
        self._links: dict[int, Link] = {}
        self._changed = threading.Condition()
        self._arrived: dict[Subject, dict[tuple[int, Hashable], Any]] = {}
        self._open: set[Subject] = set()
        self._reasons: dict[Subject, str] = {}
        self._askers: set[tuple[int, Subject]] = set()
        self._gone: set[int] = set()
        self._reached: tuple[float, int] = (-1, 0)
        self._completed = -1

    def connect(self, group: Any, peers: Iterable[int]) -> None:
        """Open links to these ranks, which must name this one too, and to this rank's neighbours in the tree."""
        neighbours = {*peers, parent_of(self.rank), *children_of(self.rank, self.n_ranks)} - {self.rank}
        self._links = {peer: Link(group, peer, partial(self._take, peer)) for peer in neighbours}
        for link in self._links.values():
            link.start()

    def enter(self, step: int, parts: Iterable[str]) -> list["Conversation"]:
        """Note that the loop has come to a step, and open a conversation for each of these parts of recording it."""
        with self._changed:
            attempt = self._reached[1] + 1 if step == self._reached[0] else 0
            self._reached = max(self._reached, (step, attempt))
            subjects = [Subject(step, attempt, part) for part in parts]
            self._open.update(subjects)
            self._settle()
        return [Conversation(self, subject) for subject in subjects]

    def expect(self, step: int, part: str) -> "Conversation":
        """Open one more conversation about the step that is entered next."""
        with self._changed:
            subject = Subject(step, self._reached[1] + 1 if step == self._reached[0] else 0, part)
            self._open.add(subject)
        return Conversation(self, subject)

    def complete(self, step: int) -> None:
        """Note that this rank will not try a step again, so that another rank's second try waits for nothing."""
        with self._changed:
            self._completed = step
            self._settle()

    def leave(self, patience: float | None = None) -> None:
        """Note that no more steps will come. With `patience`, all waiting ends within that many seconds."""
        with self._changed:
            self._reached = (math.inf, 0)
            if patience is not None:
                self._deadline = time.monotonic() + patience
            self._settle()

    def close(self) -> None:
        """End the links."""
        for link in self._links.values():
            link.close()

    def end(self, subject: Subject, reason: str | None) -> None:
        """End a conversation. Whoever still waits for this rank in it is given the reason."""
        with self._changed:
            if subject in self._open and reason is not None:
                self._reasons[subject] = reason
                if len(self._reasons) > MAX_REASONS:
                    del self._reasons[next(iter(self._reasons))]
            self._open.discard(subject)
            self._settle()

    def send(self, peer: int, subject: Subject, topic: Hashable, content: Any) -> None:
        """Send a message, without waiting."""
        if peer == self.rank:
            self._take(peer, _Message(subject, topic, content))
        else:
            self._links[peer].send(_Message(subject, topic, content))

    def receive(self, peer: int, subject: Subject, topic: Hashable) -> Any:
        """Wait for a message. If it will not come, raise an `OtherRankFailed` that says why."""
        deadline = time.monotonic() + self._patience
        has_asked = False
        with self._changed:
            while True:
                arrived = self._arrived.get(subject, {})
                if (peer, topic) in arrived:
                    return arrived.pop((peer, topic))
                if (peer, _ENDED) in arrived:
                    raise OtherRankFailed(arrived[peer, _ENDED])
                if peer == self.rank or subject not in self._open:  # nothing more can come
                    raise OtherRankFailed(self._reasons.get(subject, "The stages did not run in the model's order."))
                if peer in self._gone:
                    raise OtherRankFailed(f"Rank {peer} has closed its recorder, or has died.")
                if not has_asked:
                    self.send(peer, subject, _ARE_YOU_THERE, None)
                    has_asked = True
                seconds_left = min(deadline, self._deadline) - time.monotonic()
                if seconds_left <= 0:
                    raise OtherRankFailed(f"Rank {peer} did not finish the step in time.")
                self._changed.wait(seconds_left)

    def _take(self, peer: int, message: _Message | None) -> None:
        with self._changed:
            if message is None:
                self._gone.add(peer)
            elif message.topic == _ARE_YOU_THERE:
                self._askers.add((peer, message.subject))
            else:
                self._arrived.setdefault(message.subject, {})[peer, message.topic] = message.content
            self._settle()

    def _settle(self) -> None:
        """Answer those who wait in vain, forget what nobody will need, and wake this rank's own waiting threads."""
        for peer, subject in list(self._askers):
            if self._is_over(subject):
                self._askers.remove((peer, subject))
                reason = self._reasons.get(subject, f"Rank {self.rank} did not record the same passes of this step.")
                self.send(peer, subject, _ENDED, reason)
        for subject in list(filter(self._is_over, self._arrived)):
            del self._arrived[subject]
        self._changed.notify_all()

    def _is_over(self, subject: Subject) -> bool:
        is_past = (subject.step, subject.attempt) <= self._reached or subject.step == self._completed
        return is_past and subject not in self._open


class Conversation:
    """The messages of one part of recording one step."""

    def __init__(self, mailbox: Mailbox, subject: Subject) -> None:
        self._mailbox, self._subject = mailbox, subject
        self.rank = mailbox.rank
        self._children = children_of(mailbox.rank, mailbox.n_ranks)

    def send(self, peer: int, topic: Hashable, content: Any) -> None:
        """Send a value, whose tensors must be on the CPU."""
        self._mailbox.send(peer, self._subject, topic, content)

    def receive(self, peer: int, topic: Hashable) -> Any:
        """Wait for a value, or raise `OtherRankFailed`."""
        return self._mailbox.receive(peer, self._subject, topic)

    def reduce(self, topic: str, value: Value, combine: Callable[[Value, Value], Value]) -> Value:
        """Combine all ranks' values in their order. Only rank 0 gets the whole, and no rank hears from many."""
        return self.reduce_at_once(topic, value, partial(reduce, combine))

    def reduce_at_once(self, topic: str, value: Value, combine: Callable[[list[Value]], Value]) -> Value:
        """Do the same with one call of `combine` on each rank, so that large values are copied only once there."""
        value = combine([value, *(self.receive(child, topic) for child in self._children)])
        if self.rank:
            self.send(parent_of(self.rank), topic, value)
        return value

    def broadcast(self, topic: str, value: Any) -> Any:
        """Return rank 0's value on every rank."""
        if self.rank:
            value = self.receive(parent_of(self.rank), topic)
        for child in self._children:
            self.send(child, topic, value)
        return value

    def describe(self, fault: BaseException | str) -> str:
        """Return a reason as the other ranks are told it."""
        if isinstance(fault, OtherRankFailed):
            return str(fault)
        text = fault if isinstance(fault, str) else describe_fault(fault)
        return text if self._mailbox.n_ranks == 1 else f"On rank {self.rank}: {text}"

    def end(self, fault: BaseException | str | None = None) -> None:
        """Say nothing more. Any rank that waits for this one hears of the fault, and passes it on in the same way."""
        self._mailbox.end(self._subject, None if fault is None else self.describe(fault))
