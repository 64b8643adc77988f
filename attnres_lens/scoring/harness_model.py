"""Any causal language model, as lm-evaluation-harness wants to talk to it.

The harness's own adapter takes Hugging Face models with Hugging Face tokenizers only, and refuses an answer that is
longer than the context, which is common for a small model that reads bytes.
"""

import math
import warnings
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from jaxtyping import Float
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM
from lm_eval.models.utils import normalize_gen_kwargs, resolve_max_length
from torch import Tensor, nn
from tqdm import tqdm

from attnres_lens.errors import InputError, LensWarning
from attnres_lens.hooks.core.inputs import device_of, prepare, vocabulary_size
from attnres_lens.hooks.core.losses import is_encoder_decoder, logits_of
from attnres_lens.hooks.core.tensors import at_least_float32
from attnres_lens.models import Transformer
from attnres_lens.models.config import TRAINED_LENGTH
from attnres_lens.scoring.tokenising import Tokenising

#: The harness takes this for the context of a model that states none.
ASSUMED_CONTEXT = 2048
#: An answer is written this many tokens at a time, and then searched for the text that ends it.
TOKENS_PER_ROUND = 32
#: In single precision, rounding moves less probability than this between two passes over the same tokens.
ROUNDING = 1e-3


class Window(NamedTuple):
    """The model reads all `tokens` but the last, and is scored on the last `n_scored`."""

    request: int
    tokens: list[int]
    n_scored: int


class HarnessModel(LM):
    """This answers the harness's three kinds of request. `evaluate` says what its arguments are."""

    def __init__(
        self, model: nn.Module, tokenizer: Any, max_length: int | None, batch_size: int, use_bos: bool | None
    ) -> None:
        super().__init__()
        self.model: Any = model
        self.batch_size = batch_size
        self._require_causal()
        if use_bos is None:
            use_bos = not isinstance(model, Transformer) and _trained_length(model) is None
        self.text = Tokenising.of(model, tokenizer, use_bos)
        self.max_length = _context_of(model, self.text.tokenizer, max_length)
        #: By task, the documents in which a question lost its beginning, and those that were read in several windows.
        self.cut_questions: dict[str, set[int]] = defaultdict(set)
        self.long_texts: dict[str, set[int]] = defaultdict(set)

    def loglikelihood(self, requests: list[Instance]) -> list[tuple[float, bool]]:
        """Return each answer's log-likelihood after its question, and whether it is the model's greedy answer."""
        pairs = [self.text.question_and_answer(*request.args) for request in requests]
        return self._score(requests, pairs, self.cut_questions)

    def loglikelihood_rolling(self, requests: list[Instance]) -> list[float]:
        """Return each whole text's log-likelihood. Every token is scored once."""
        pairs = [self.text.question_and_answer("", *request.args) for request in requests]
        return [loglikelihood for loglikelihood, _ in self._score(requests, pairs, self.long_texts)]

    def generate_until(self, requests: list[Instance]) -> list[str]:
        """Return each question's greedy answer, up to the first text that ends it."""
        return [self._answer(request) for request in tqdm(requests, "Writing answers", disable=None)]

    def _score(
        self, requests: list[Instance], pairs: list[tuple[list[int], list[int]]], too_long: dict[str, set[int]]
    ) -> list[tuple[float, bool]]:
        """Score each pair's second tokens after its first, and note in `too_long` those that exceed the context."""
        windows = []
        for index, (question, answer) in enumerate(pairs):
            windows += self._windows(index, question, answer)
            if len(question) + len(answer) - 1 > self.max_length:
                too_long[requests[index].task_name].add(requests[index].doc_id)
        windows.sort(key=lambda window: -len(window.tokens))  # little padding, and a lack of memory shows at once
        totals, are_greedy = [0.0] * len(pairs), [True] * len(pairs)
        for start in tqdm(range(0, len(windows), self.batch_size), "Scoring", disable=None):
            batch = windows[start : start + self.batch_size]
            for window, logits in zip(batch, self._logits([window.tokens[:-1] for window in batch]), strict=True):
                loglikelihood, is_greedy = _score_window(window, logits)
                totals[window.request] += loglikelihood
                are_greedy[window.request] &= is_greedy
        return list(zip(totals, are_greedy, strict=True))

    def _windows(self, request: int, question: list[int], answer: list[int]) -> list[Window]:
        """Cut the answer into pieces of the context's length. Each is read with as much before it as still fits."""
        tokens = question + answer
        windows = []
        for start in range(len(question), len(tokens), self.max_length):
            stop = min(start + self.max_length, len(tokens))
            windows.append(Window(request, tokens[max(0, stop - self.max_length - 1) : stop], stop - start))
        return windows

    def _logits(self, rows: list[list[int]]) -> Float[Tensor, "row pos vocab"]:
        """Return the logits of these sequences, which are padded on the right."""
        call = prepare(self.model, rows).call
        logits = logits_of(self.model(*call.args, **call.kwargs))
        has_places = logits is not None and logits.shape[:-1] == (len(rows), max(map(len, rows)))
        if logits is None or not has_places or logits.shape[-1] < (vocabulary_size(self.model) or 0):
            raise _not_causal(self.model, "it gives no logits as [batch, pos, vocab]")
        return logits

    def _require_causal(self) -> None:
        """Refuse a model that sees the token which it should predict, or predicts nothing."""
        if is_encoder_decoder(self.model):
            raise _not_causal(self.model, "it is an encoder-decoder")
        if hasattr(self.model, "can_generate") and not self.model.can_generate():
            raise _not_causal(self.model, "it cannot generate")
        logits = self._logits([[1, 2], [1, 3]])
        _require_numbers(logits)
        first, second = logits[:, 0].double().softmax(dim=-1)
        if (first - second).abs().sum() > ROUNDING and _is_single_precision(self.model):
            raise _not_causal(self.model, "a later token changes its earlier logits")

    def _answer(self, request: Instance) -> str:
        question, options = request.args
        options = normalize_gen_kwargs(options)
        if options["do_sample"]:
            raise InputError(f"The task {request.task_name} samples its answers, but only greedy ones are supported.")
        prompt = self.text.prompt(question)
        answer: list[int] = []
        text = ""
        while len(answer) < options["max_gen_toks"]:
            n_new = min(TOKENS_PER_ROUND, self.max_length // 2, options["max_gen_toks"] - len(answer))
            room = self.max_length - n_new + 1  # the last new token is never read
            if len(prompt) + len(answer) > room:
                self.cut_questions[request.task_name].add(request.doc_id)
            answer += self._continuation((prompt + answer)[-room:], n_new)
            text, has_ended = self.text.answer(answer, options["until"])
            if has_ended:
                break
        return text

    def _continuation(self, tokens: list[int], n_new: int) -> Sequence[int]:
        """Return from one to `n_new` greedy tokens, from the model's own KV cache if it is known to have one."""
        ids = torch.tensor([tokens], device=device_of(self.model))
        if isinstance(self.model, Transformer):
            ids = self.model.generate(ids, n_new)
        elif hasattr(self.model, "can_generate"):
            greedy = {"do_sample": False, "num_beams": 1, "pad_token_id": 0, "attention_mask": torch.ones_like(ids)}
            ids = self.model.generate(ids, max_new_tokens=n_new, **greedy)
        else:
            return [int(self._logits([tokens])[0, -1].argmax())]
        return ids[0, len(tokens) :].tolist()


def _score_window(window: Window, logits: Float[Tensor, "pos vocab"]) -> tuple[float, bool]:
    n_read = len(window.tokens) - 1
    log_probabilities = at_least_float32(logits[n_read - window.n_scored : n_read]).log_softmax(dim=-1)
    scored = window.tokens[-window.n_scored :]
    if max(scored) >= logits.shape[-1]:
        raise InputError(
            f"Token id {max(scored)} is outside the vocabulary of {logits.shape[-1]}. Is this the model's tokenizer?"
        )
    targets = torch.tensor(scored, device=logits.device)
    of_targets = log_probabilities.gather(-1, targets[:, None])
    _require_numbers(of_targets)
    return math.fsum(of_targets.flatten().tolist()), bool((log_probabilities.argmax(dim=-1) == targets).all())


def _require_numbers(values: Tensor) -> None:
    """The harness would take the first of several NaN for the best answer, and give an accuracy near chance."""
    if values.isnan().any():
        raise InputError("The model's logits are NaN, so it cannot be scored. Has it diverged, or overflowed float16?")


def _is_single_precision(model: nn.Module) -> bool:
    """In less, a mixture of experts rounds a token differently when other tokens take other experts."""
    return all(parameter.element_size() >= 4 for parameter in model.parameters())


def _not_causal(model: nn.Module, reason: str) -> InputError:
    return InputError(f"Only a causal language model can be scored, and {type(model).__name__} is not one: {reason}.")


def _trained_length(model: nn.Module) -> int | None:
    """Return the length of the sequences on which `train` made this model of transformers, or None if it did not."""
    return getattr(getattr(model, "config", None), TRAINED_LENGTH, None)


def _context_of(model: nn.Module, tokenizer: Any, max_length: int | None) -> int:
    """Return the context to score with: the one asked for, or else the one that the model was trained on or states."""
    config = getattr(model, "config", None)
    if max_length is not None:
        stated = resolve_max_length(config, default=0)
        if 0 < stated < max_length:
            raise InputError(f"max_length is {max_length:,}, but the model's context is {stated:,}.")
        return max_length
    trained_length = _trained_length(model)
    if trained_length is not None:
        return trained_length
    stated = resolve_max_length(config, None if isinstance(model, Transformer) else tokenizer, default=0)
    if stated > 0:
        return stated
    warnings.warn(
        f"The model states no context, so {ASSUMED_CONTEXT:,} tokens are assumed. A model does badly beyond the length "
        "that it was trained on: give that as max_length (--max-length).",
        LensWarning,
        stacklevel=4,
    )
    return ASSUMED_CONTEXT
