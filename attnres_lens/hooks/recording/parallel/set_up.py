"""Agreeing whether the recorder works, so that all ranks raise a fault of its set-up or none does."""

from typing import NamedTuple

import torch

from attnres_lens.errors import InputError, LensError
from attnres_lens.hooks.recording.lost_step import LostStep, OtherRankFailed
from attnres_lens.hooks.recording.parallel.conversations import Conversation

OUT_OF_MEMORY = (torch.OutOfMemoryError, MemoryError)


class _Outcome(NamedTuple):
    """How the step went on some ranks."""

    all_work: bool
    all_have_errors: bool
    error: LensError | None
    """The first that will come again for certain."""


def agree_on_set_up(conversation: Conversation, fault: Exception | None) -> bool:
    """Return whether every rank has measured the step. If any has a fault that will come again, raise it on all.

    Where only some ranks ran out of memory in discovery, they try again at the next record.
    This is the one time that the training thread waits for other ranks to end a step.
    """
    own_error = None if isinstance(fault, (LostStep, *OUT_OF_MEMORY)) else fault
    certain = None
    if own_error is not None and not isinstance(own_error.__cause__, OUT_OF_MEMORY):
        certain = _for_other_ranks(own_error, conversation)
    try:
        outcome = conversation.reduce("outcome", _Outcome(fault is None, own_error is not None, certain), _together)
        outcome = conversation.broadcast("outcome of all", outcome)
    except OtherRankFailed as failure:  # some rank has given the step up, so the next record will tell
        conversation.end(failure)
        return False
    if outcome.error is not None or outcome.all_have_errors:
        raise own_error or outcome.error
    return outcome.all_work


def _for_other_ranks(error: Exception, conversation: Conversation) -> LensError:
    if isinstance(error, LensError):
        return type(error)(conversation.describe(str(error)))
    return InputError(conversation.describe(error))


def _together(one: _Outcome, other: _Outcome) -> _Outcome:
    all_have_errors = one.all_have_errors and other.all_have_errors
    return _Outcome(one.all_work and other.all_work, all_have_errors, one.error or other.error)
