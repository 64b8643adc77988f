"""Turning a task's questions and answers into tokens, in the harness's way, for tokenizers and for bytes alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any

from torch import nn

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.inputs import find_tokenizer, vocabulary_size
from attnres_lens.text import ByteTokenizer

#: No UTF-8 text has this byte, so it stands in for an id that is no byte.
NOT_A_CHARACTER = 0xFF


@dataclass(frozen=True)
class Tokenising:
    """This holds a tokenizer, and what a model expects around a text."""

    tokenizer: Any
    start: list[int]
    """These tokens go before every question."""
    separator: int
    """A text's first token is predicted from this one."""
    ends: frozenset[int]
    """Each of these tokens ends an answer."""

    @classmethod
    def of(cls, model: nn.Module, tokenizer: Any, use_bos: bool) -> "Tokenising":
        """Find out how `model` reads text. `evaluate` says what the other arguments are."""
        if tokenizer is None:
            tokenizer = find_tokenizer(model, "text")
        if tokenizer is None and vocabulary_size(model) == ByteTokenizer.vocab_size:
            tokenizer = ByteTokenizer()
        if tokenizer is None:
            raise InputError("The model has no tokenizer. Give the one that it was trained with (--tokenizer).")
        bos = getattr(tokenizer, "bos_token_id", None) if use_bos else None
        eos = getattr(tokenizer, "eos_token_id", None)
        start = [bos] if bos is not None and tokenizer.encode("a")[0] == bos else []
        # Without either token, `train` puts a newline between documents.
        separator = next(token for token in (bos, eos, *_encode(tokenizer, "\n")[::-1], 0) if token is not None)
        return cls(tokenizer, start, separator, _ends(model, eos))

    def prompt(self, question: str) -> list[int]:
        """Return the tokens of a question, of which there is at least one."""
        return self._started(question) or [self.separator]

    def question_and_answer(self, question: str, answer: str) -> tuple[list[int], list[int]]:
        """Return the tokens of a question, and those that the answer adds.

        They are tokenised as one text. Space at the question's end goes to the answer, whose first word has it in its
        token.
        """
        whole = question + answer
        question = question.rstrip()
        question_ids = self._started(question) if question else []
        if not question_ids:
            return [self.separator], _encode(self.tokenizer, whole)
        answer_ids = self._started(whole)[len(question_ids) :]
        # An answer that merges into the question's last token would otherwise count as certain.
        return question_ids, answer_ids or _encode(self.tokenizer, whole[len(question) :])

    def answer(self, ids: Sequence[int], until: Sequence[str]) -> tuple[str, bool]:
        """Return the text of `ids` before any end token and any of the texts `until`, and whether there was one."""
        kept = list(takewhile(lambda token: token not in self.ends, ids))
        if isinstance(self.tokenizer, ByteTokenizer):
            text = bytes(min(token, NOT_A_CHARACTER) for token in kept).decode(errors="replace")
        else:
            text = self.tokenizer.decode(kept, **_if_from_hugging_face(self.tokenizer, skip_special_tokens=True))
        stops = [text.index(stop) for stop in until if stop and stop in text]
        return text[: min(stops, default=None)], bool(stops) or len(kept) < len(ids)

    def _started(self, text: str) -> list[int]:
        ids = _encode(self.tokenizer, text)
        return ids if ids[:1] == self.start else self.start + ids


def _encode(tokenizer: Any, text: str) -> list[int]:
    return list(tokenizer.encode(text, **_if_from_hugging_face(tokenizer, add_special_tokens=False, verbose=False)))


def _if_from_hugging_face(tokenizer: Any, **options: bool) -> dict[str, bool]:
    return options if hasattr(tokenizer, "model_max_length") else {}


def _ends(model: nn.Module, eos: int | None) -> frozenset[int]:
    """Return the tokens that end a text. Without one of the tokenizer's, the configuration's are mere defaults."""
    if eos is None:
        return frozenset()
    configured = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    others = [configured] if isinstance(configured, int) else configured or []
    return frozenset([eos, *others])
