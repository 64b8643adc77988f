"""Tokens as people read them: whole characters, lines that fit, and a count of those that were left out."""

from io import StringIO
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tokenizers
import torch
import transformers
from oracles import gpt2, ours, tokens

import attnres_lens as al
from attnres_lens.hooks.core.token_text import token_text
from attnres_lens.plot.tokens import columns_within
from attnres_lens.reporting import tables

TEXT = "“é” 你🙂"
LABELS = ["“", "⋯", "⋯", "é", "⋯", "”", "⋯", "⋯", " ", "你", "⋯", "⋯", "🙂", "⋯", "⋯", "⋯"]


def byte_level():
    """A vocabulary like GPT-2's, without merges."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE({letter: n for n, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def byte_fallback():
    """A vocabulary like Llama 2's, in which every character falls back to its bytes."""
    vocabulary = {f"<0x{byte:02X}>": 255 - byte for byte in range(256)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.decoder = tokenizers.decoders.ByteFallback()
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer)


@pytest.mark.slow
@pytest.mark.parametrize("make", [byte_level, byte_fallback, lambda: None])
def test_a_character_that_spans_tokens_is_shown_whole(make):
    record = al.capture(ours(n_layers=1), TEXT, tokenizer=make(), per_token=True, grads=False)
    assert al.analysis.tokens(record)["label"].values.tolist() == LABELS
    assert "\ufffd" not in "".join(record["token_predicted_text"].values)
    assert "⋯ the rest of a character" in [trace.name for trace in al.plot.text(record).data]

    # Without its middle byte, the first quote must not be guessed, nor joined to what follows.
    sample = record.drop_isel(token=1)
    assert al.analysis.tokens(sample)["label"].values.tolist()[:4] == ["\\xe2", "\\x9c", "é", "⋯"]


def test_every_byte_of_a_byte_level_vocabulary_is_known():
    tokenizer = byte_level()
    text = "".join(map(chr, [*range(0x80, 0x800, 7), 0x4F60, 0x1F642]))
    assert [token_text(tokenizer, token) for token in tokenizer.encode(text)] == [f"\\x{b:02x}" for b in text.encode()]


def test_a_tokenizer_that_does_not_tell_its_bytes_keeps_its_own_text():
    assert token_text(SimpleNamespace(decode=lambda ids: "a\ufffd"), 3) == "a\ufffd"


@pytest.fixture(scope="module")
def sampled():
    return al.capture(ours(n_layers=1), tokens(1, 60), per_token=True, tokens=40, grads=False)


@pytest.mark.parametrize("pixels", [340, 700, 1100])
def test_lines_fit_the_width_that_they_are_set_for(sampled, pixels):
    figure = al.plot.text(sampled, columns=columns_within(pixels))
    bars, axis, margin = figure.data[0], figure.layout.xaxis.range, figure.layout.margin
    pixels_per_column = (pixels - margin.l - margin.r) / (axis[1] - axis[0])
    assert (bars.base + bars.x).max() <= axis[1]
    assert pixels_per_column >= 0.602 * bars.textfont.size  # the advance of a monospace letter
    assert bars.constraintext == "inside"


def test_a_sample_says_how_many_tokens_it_is_of(sampled):
    assert "40 of 60 tokens" in al.plot.text(sampled).layout.annotations[0].text
    whole = al.capture(ours(n_layers=1), tokens(1, 6), per_token=True, grads=False)
    assert " of 6" not in al.plot.text(whole).layout.annotations[0].text


@pytest.mark.slow
def test_the_table_of_a_logit_adds_up_to_it():
    model, ids = gpt2().eval(), tokens(1, 6)
    with torch.no_grad():
        model.transformer.ln_f.bias.normal_()
        logit = model(ids).logits[0, 4].max().item()
    record = al.capture(model, ids, per_token=True, grads=False)
    table = pd.read_csv(StringIO(tables.of_token({"mine": record}, "token_logit_share", 4, None)))
    assert table["token_logit_share"].sum() == pytest.approx(logit, abs=1e-4)
    assert abs(table.set_index("source")["token_logit_share"]["bias"]) > 0.01
    assert (set(table["run"]), set(table["token_position"])) == ({"mine"}, {4})
    np.testing.assert_allclose(al.plot.logit_shares(record, 4).data[0].y, table["token_logit_share"])
