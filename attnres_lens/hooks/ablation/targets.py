"""From the tokens that a user names, as text or as ids, to one id for each prompt."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from attnres_lens.errors import InputError
from attnres_lens.hooks.core.inputs import is_text
from attnres_lens.hooks.core.token_text import token_text
from attnres_lens.text import require_characters

Targets = str | int | Sequence[str] | Sequence[int] | Tensor | np.ndarray


def target_ids(role: str, given: Any, prompts: Any, n_prompts: int, tokenizer: Any) -> list[int]:
    """Return one token id for each prompt. `role` names the argument in messages."""
    given = given.tolist() if isinstance(given, Tensor | np.ndarray) else given
    tokens = list(given) if isinstance(given, list | tuple) else [given]
    if len(tokens) not in (1, n_prompts):
        raise InputError(f"{role} must have one token for each prompt; got {len(tokens)} for {n_prompts} prompts.")
    texts = [prompts] if isinstance(prompts, str) else prompts if is_text(prompts) else [None] * n_prompts
    tokens = tokens * n_prompts if len(tokens) == 1 else tokens
    return [_one_id(role, token, text, tokenizer) for token, text in zip(tokens, texts, strict=True)]


def _one_id(role: str, token: Any, prompt: str | None, tokenizer: Any) -> int:
    if isinstance(token, str):
        if tokenizer is None:
            raise InputError(f"The {role} {token!r} is text, but the model has no tokenizer. Give its id.")
        ids = _encoded(require_characters(token), prompt, tokenizer)
    else:
        ids = list(token) if isinstance(token, list | tuple) else [token]
    if not all(isinstance(piece, int | np.integer) and not isinstance(piece, bool) for piece in ids):
        raise InputError(f"The {role} must be a text or a token id; got {token!r:.60}.")
    if not ids:
        raise InputError(f"The {role} {token!r} is empty. It must be exactly one token.")
    if len(ids) > 1:
        pieces = [token_text(tokenizer, piece) for piece in ids] if isinstance(token, str) else ids
        raise InputError(
            f"The {role} {token!r:.60} is {len(ids)} tokens, {pieces!r:.200}, but a logit belongs to a single token. "
            f"Give the first, {pieces[0]!r}, or move all but the last into the prompt."
        )
    return int(ids[0])


def _encoded(text: str, prompt: str | None, tokenizer: Any) -> list[int]:
    """Return the text's ids as they follow the prompt. On its own, some tokenizers would put a space before it."""
    plain = {"add_special_tokens": False} if hasattr(tokenizer, "all_special_ids") else {}
    if prompt is not None:
        before, together = (list(tokenizer.encode(part, **plain)) for part in (prompt, prompt + text))
        if together[: len(before)] == before:
            return together[len(before) :]
    return list(tokenizer.encode(text, **plain))
