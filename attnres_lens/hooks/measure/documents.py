"""A corpus: any iterable of texts or of sequences of token ids, read one batch at a time."""

import hashlib
import pickle
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from dataclasses import replace
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from attnres_lens.errors import InputError, require_count
from attnres_lens.hooks.core.inputs import find_tokenizer, prepare
from attnres_lens.hooks.core.losses import Batch
from attnres_lens.hooks.measure.provenance import EXCERPT
from attnres_lens.text import require_characters

Document = str | list[int]
Documents = Iterable[str | Sequence[int] | Tensor | np.ndarray]

DEFAULT_BATCH_SIZE = 8
SECONDS_BEFORE_PROGRESS_BAR = 2
#: Of a long text, this many characters for each token that is kept are tried first. Tokenising a book takes gigabytes.
CHARACTERS_PER_TOKEN = 32


def is_corpus(inputs: Any, batch_size: int | None, max_length: int | None) -> bool:
    """Return whether the input is to be read in batches. A list or a tensor is one batch, unless told otherwise."""
    if batch_size is not None or max_length is not None:
        return True
    is_one_batch = isinstance(inputs, str | bytes | list | tuple | range | Mapping | Tensor | np.ndarray)
    is_one_batch |= getattr(getattr(inputs, "dtype", None), "kind", "O") in "iuf"  # as a pandas Series of ids is
    return not is_one_batch and (isinstance(inputs, Iterable) or _is_indexed(inputs))


def _is_indexed(inputs: Any) -> bool:
    """Return whether Python iterates over this by index, as over a torch `Dataset`."""
    return hasattr(inputs, "__getitem__") and isinstance(inputs, Sized)


def checked_documents(documents: Any) -> Iterator[Document]:
    """Yield each document as a text or a list of ids, and raise an error for anything else or for none at all."""
    if isinstance(documents, str):
        documents = [documents]
    if hasattr(documents, "columns"):  # iterating over a table gives the names of its columns
        raise InputError('The corpus is a table. Give one column, as in table["text"].')
    if isinstance(documents, Mapping | bytes) or not (isinstance(documents, Iterable) or _is_indexed(documents)):
        raise InputError(f"A corpus must be an iterable of texts or of lists of ids; got {type(documents).__name__}.")
    number = -1
    for number, document in enumerate(documents):
        yield _checked(document, number)
    if number < 0:
        raise InputError("The corpus is empty: it has no document. An iterator is empty once it has been read.")


def _checked(document: Any, number: int) -> Document:
    if isinstance(document, Tensor | np.ndarray):
        document = document.tolist()
    if isinstance(document, str | list | tuple | range) and not len(document):
        raise InputError(f"Document {number} of the corpus is empty. Leave empty ones out, as filter(len, texts) does.")
    if isinstance(document, str):
        return require_characters(str(document))
    if isinstance(document, list | tuple | range) and all(isinstance(token, int | np.integer) for token in document):
        return [int(token) for token in document]
    hint = ' Give one column, as in (row["text"] for row in rows).' if isinstance(document, Mapping) else ""
    raise InputError(
        f"Document {number} of the corpus must be a text or one sequence of token ids; got {document!r:.60}.{hint}"
    )


class StoredDocuments:
    """Documents that were read once and are kept in a temporary file, for work that goes through them several times."""

    def __init__(self, documents: Any) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._count = 0
        digest = hashlib.blake2b(digest_size=8)
        for document in checked_documents(documents):
            pickle.dump(document, self._file)
            digest.update(repr(document).encode())
            self._count += 1
        self.digest = digest.hexdigest()

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Document]:
        offset = 0
        for _ in range(self._count):
            self._file.seek(offset)
            document = pickle.load(self._file)
            offset = self._file.tell()
            yield document


class CorpusBatches:
    """The batches of a corpus, as this model takes them. Making one reads the first batch, and iterating the rest.

    Args:
        model: The model, without wrappers.
        documents: Texts, or sequences of token ids.
        tokenizer: For texts; by default the model's own.
        batch_size: How many documents go into one pass.
        max_length: Documents are cut to this many tokens, or to the model's context if that is shorter.
    """

    def __init__(
        self, model: nn.Module, documents: Any, tokenizer: Any, batch_size: int | None, max_length: int | None
    ) -> None:
        for name, count in (("batch_size", batch_size), ("max_length", max_length)):
            if count is not None:
                require_count(name, count)
        self._model, self._batch_size = model, batch_size or DEFAULT_BATCH_SIZE
        self._total = len(documents) if isinstance(documents, Sized) and not isinstance(documents, str) else None
        checked = checked_documents(documents)
        opening = next(checked)
        self._documents = chain([opening], checked)
        self.tokenizer = find_tokenizer(model, opening) if tokenizer is None else tokenizer
        self._max_length = min(filter(None, (max_length, context_of(model))), default=None)
        self._n_documents, self._n_cut, self._excerpt = 0, 0, ""
        self._digest = hashlib.blake2b(digest_size=8)
        self.first_ids = self._read()
        self.first = self._prepared(self.first_ids)

    def __iter__(self) -> Iterator[Batch]:
        from tqdm.auto import tqdm  # the light install captures single inputs without it

        bar = tqdm(total=self._total, unit="document", delay=SECONDS_BEFORE_PROGRESS_BAR, leave=False, disable=None)
        with bar:
            yield self.first
            bar.update(len(self.first_ids))
            for rows in iter(self._read, []):
                yield self._prepared(rows)
                bar.update(len(rows))

    def _prepared(self, rows: list[list[int]]) -> Batch:
        """Give a user's loss every batch in the same form, whether it needed padding or not."""
        batch = prepare(self._model, rows)
        if isinstance(batch.given, Tensor):
            return replace(batch, given={"input_ids": batch.given, "attention_mask": torch.ones_like(batch.given)})
        return batch

    def describe(self) -> dict[str, Any]:
        """Return what a record says about the documents that have been read. The digest is that of one large batch."""
        data = {
            "kind": "corpus",
            "digest": self._digest.hexdigest(),
            "sequences": self._n_documents,
            "batch_size": self._batch_size,
            "max_length": self._max_length,
            "cut": self._n_cut,
        }
        return data | ({"text": self._excerpt.removesuffix("\n")[:EXCERPT]} if self._excerpt else {})

    def _read(self) -> list[list[int]]:
        rows = []
        for document in islice(self._documents, self._batch_size):
            ids = self._encoded(document) if isinstance(document, str) else document
            if not ids:
                raise InputError(f"Document {self._n_documents} of the corpus is empty: its text gives no token.")
            kept = ids[: self._max_length]
            self._n_documents += 1
            self._n_cut += len(kept) < len(ids)
            self._digest.update(np.array(kept, float).tobytes())
            rows.append(kept)
        return rows

    def _encoded(self, text: str) -> list[int]:
        if self.tokenizer is None:
            raise InputError(
                "The corpus is text, but the model has no tokenizer. Give token ids, or a tokenizer (--tokenizer)."
            )
        if len(self._excerpt) <= EXCERPT:
            self._excerpt += text[:EXCERPT] + "\n"
        # Hugging Face's tokenizers would warn of a text that is too long.
        quiet = {"verbose": False} if hasattr(self.tokenizer, "model_max_length") else {}
        if self._max_length is not None and len(text) > CHARACTERS_PER_TOKEN * self._max_length:
            of_opening = list(self.tokenizer.encode(text[: CHARACTERS_PER_TOKEN * self._max_length], **quiet))
            if len(of_opening) > 2 * self._max_length:  # so the place where the text was cut is far from those kept
                return of_opening
        return list(self.tokenizer.encode(text, **quiet))


def context_of(model: nn.Module) -> int | None:
    """Return the most tokens that the model's configuration allows in a sequence, if it says."""
    config = getattr(model, "config", None) or getattr(model, "cfg", None)
    stated = [getattr(config, name, None) for name in ("max_position_embeddings", "n_ctx")]
    context = next((size for size in stated if isinstance(size, int) and size > 0), None)
    for module in model.modules():
        # RoBERTa and its relatives count positions from after their padding id.
        if isinstance(module, nn.Embedding) and module.num_embeddings == context and module.padding_idx is not None:
            is_of_tokens = module.num_embeddings == getattr(config, "vocab_size", None)
            if not is_of_tokens:
                return module.num_embeddings - module.padding_idx - 1
    return context
