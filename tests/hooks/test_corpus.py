"""A corpus gives the record of one large batch, with intervals over documents and profiles by position."""

import gc

import numpy as np
import pandas as pd
import pytest
import scipy.stats
import torch
import transformers
from oracles import gpt2, hooks_on, ours, tokens
from plain_hooks import make, stream_of

import attnres_lens as al
from attnres_lens.hooks.measure import merging
from attnres_lens.hooks.measure.documents import context_of
from attnres_lens.hooks.measure.intervals import SampledDocuments, t_quantile

pytestmark = pytest.mark.slow

LENGTHS = (9, 3, 1, 1, 12, 5, 7)
DOCUMENTS = [tokens(1, length, seed)[0].tolist() for seed, length in enumerate(LENGTHS)]


def assert_same_values(actual, expected, rtol=2e-4, atol=2e-5):
    assert set(actual.data_vars) == set(expected.data_vars)
    for name, values in expected.items():
        if values.dtype.kind != "f":
            assert actual[name].equals(values), name
        else:
            np.testing.assert_allclose(actual[name], values, rtol=rtol, atol=atol, err_msg=name)


@pytest.mark.parametrize("scheme", ["standard", "block", "postnorm"])
def test_a_corpus_equals_one_large_batch(scheme):
    model = make(scheme)
    whole = al.capture(model, DOCUMENTS, tokens=20, per_token=True)
    hooks = hooks_on(model)
    in_batches = al.capture(model, iter(DOCUMENTS), tokens=20, per_token=True, batch_size=2)
    assert_same_values(in_batches, whole)
    assert in_batches.attrs["data"]["digest"] == whole.attrs["data"]["digest"]
    assert (in_batches.attrs["data"]["sequences"], in_batches.attrs["data"]["cut"]) == (7, 0)
    assert hooks_on(model) == hooks and all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_gradients_of_many_batches_add_up_in_half_precision(dtype):
    documents = [DOCUMENTS[0]] * 40
    model = ours("standard", n_layers=1).to(dtype)
    one, many = al.capture(model, documents[:1]), al.capture(model, documents, batch_size=1, tokens=9)
    for name in ("param_grad_norm", "output_grad_rms", "loss"):
        np.testing.assert_allclose(many[name], one[name], rtol=2e-3, err_msg=name)


def test_texts_are_cut_to_the_context_and_the_record_says_so():
    model, tokenizer, texts = gpt2(), ours().tokenizer, ["long " * 1000, "Short.", "x" * 65]
    record = al.capture(model, (text for text in texts), tokenizer=tokenizer)
    assert_same_values(record, al.capture(model, [text[:64] for text in texts], tokenizer=tokenizer))
    assert al.analysis.caveats({"mine": record}) == ["In mine, 2 of the 3 documents were cut to their first 64 tokens."]
    assert al.capture(model, texts, tokenizer=tokenizer, max_length=5)["n_tokens"] == 15


def test_the_context_of_roberta_is_less_than_its_table_of_positions():
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1, "vocab_size": 50}
    assert context_of(transformers.RobertaModel(transformers.RobertaConfig(max_position_embeddings=34, **sizes))) == 32
    assert (context_of(gpt2()), context_of(ours())) == (64, None)


def test_a_corpus_that_draws_random_numbers_goes_on_drawing():
    al.capture(ours(), (torch.randint(256, (4,)) for _ in range(3)), batch_size=1, grads=False)
    after = torch.rand(1)
    ours()
    for _ in range(3):
        torch.randint(256, (4,))
    assert after == torch.rand(1)


@pytest.mark.parametrize(
    ("documents", "options", "message"),
    [
        ([], {}, "corpus is empty"),
        (iter(()), {}, "corpus is empty"),
        (["One.", "Two.", ""], {}, "Document 2 of the corpus is empty"),
        ([[1, 2], []], {}, "Document 1 of the corpus is empty"),
        ([{"text": "One."}], {}, "Give one column"),
        ([1, 2, 3], {}, "Document 0 .* must be a text or one sequence"),
        ({"input_ids": [[1, 2]]}, {}, "must be an iterable of texts"),
        ([[1], [2], [3]], {}, "at least two tokens"),
        ([[1, 2], [3, 4], [5, 999]], {}, "outside the vocabulary"),
        (["One."], {"batch_size": 0}, "batch_size must be"),
    ],
)
def test_a_bad_corpus_gets_a_clear_message(documents, options, message):
    model = ours()
    with pytest.raises(al.InputError, match=message):
        al.capture(model, documents, **{"batch_size": 2} | options)
    assert not hooks_on(model)


def test_profiles_by_position_equal_plain_hooks():
    model, ids = make("block"), tokens(3, 9)
    record, stream = al.capture(model, ids, batch_size=2), stream_of("block", model, ids)
    per_token = {
        "input_rms": stream.readers.square().mean(-1).sqrt(),
        "output_absmax": stream.sources.abs().amax(-1),
        "write_ratio": stream.sources.norm(dim=-1) / stream.readers.norm(dim=-1).roll(1, dims=-1),
    }
    per_token["write_ratio"][..., 0] = torch.nan
    for start, stop in ((0, 1), (1, 2), (2, 4), (4, 8), (8, 9)):
        row = record.sel(position=start)
        assert row["position_n_tokens"] == row["position_n_solved"] == 3 * (stop - start)
        for name, values in per_token.items():
            np.testing.assert_allclose(row[f"position_{name}"], values[:, start:stop].mean((0, 1)), rtol=1e-5)
        np.testing.assert_allclose(row["position_alpha"][-1], stream.alphas[-1][:, start:stop].mean((0, 1)), rtol=1e-5)
    assert record["position_input_rms"].sel(position=16).isnull().all()


def test_documents_of_one_length_get_students_interval_and_one_document_gets_none():
    record = al.capture(ours(), tokens(5, 6), per_token=True)
    by_document = record["token_contribution"].values.reshape(5, 6, 7, 7).mean(axis=1)[:, -1]
    low, high = scipy.stats.t.interval(0.95, 4, by_document.mean(axis=0), scipy.stats.sem(by_document))
    np.testing.assert_allclose(record["contribution_low"][-1], low, rtol=1e-5)
    np.testing.assert_allclose(record["contribution_high"][-1], high, rtol=1e-5)
    assert (record["alpha_low"].isnull() == record["alpha"].isnull()).all()
    assert "contribution_low" not in al.capture(ours(), tokens(1, 6))


def test_the_quantile_is_scipys():
    degrees = [1, 2, 3, 10, 100, 100_000]
    np.testing.assert_allclose([t_quantile(count) for count in degrees], scipy.stats.t.ppf(0.975, degrees), rtol=1e-5)


@pytest.mark.parametrize(
    ("n_documents", "share_sampled", "copies"), [(8, 1, 1), (40, 1, 1), (300, 0.02, 1), (150, 0.02, 5)]
)
def test_intervals_cover_a_planted_mean_about_95_times_in_100(n_documents, share_sampled, copies):
    """The documents differ in length, and the tokens of one are alike. Each column is a corpus whose true mean is 0."""
    random, covered = np.random.default_rng(0), []
    for _ in range(20):
        document = np.repeat(np.arange(n_documents), random.integers(5, 60, n_documents))
        values = random.normal(size=(n_documents, 100))[document] * (copies == 1)
        values += random.normal(size=values.shape)
        (key,) = np.nonzero(random.random(len(document)) < share_sampled)
        sampled = np.concatenate([document[key] + copy * n_documents for copy in range(copies)])
        keys = np.tile(key, copies)
        low, high = SampledDocuments(sampled, keys, copies * len(document)).interval(values[keys])
        covered.append((low < 0) & (high > 0))
    assert np.mean(covered) == pytest.approx(0.95, abs=0.02)


def test_a_models_intervals_cover_the_mean_of_the_population_that_its_corpus_is_drawn_from():
    model, random = ours(n_layers=2), np.random.default_rng(0)
    # Each document has a few words of its own, so its tokens are alike.
    population = np.array([random.choice(random.integers(256, size=3), 8) for _ in range(600)])
    names = ("contribution", "alpha", "signed_share", "write_ratio", "write_cosine", "alpha_max")
    truth, covered = al.capture(model, population, tokens=population.size, grads=False), []
    for _ in range(30):
        record = al.capture(model, population[random.integers(600, size=24)], tokens=96, grads=False)
        for name in names:
            low, high = record[f"{name}_low"].values, record[f"{name}_high"].values
            covered += list(((low <= truth[name].values) & (truth[name].values <= high))[high - low > 1e-4])
    assert np.mean(covered) == pytest.approx(0.95, abs=0.03)


def test_what_is_held_does_not_grow_and_a_peak_outside_the_sample_keeps_its_channel(monkeypatch):
    monkeypatch.setattr(merging, "MEDIAN_TOKENS", 16)
    model, ids, held = ours(n_layers=1), tokens(60, 8), []

    def documents():
        for number, row in enumerate(ids):
            if number in (12, 56):
                gc.collect()
                held.append(sum(value.numel() for value in gc.get_objects() if type(value) is torch.Tensor))
            yield row

    record, whole = al.capture(model, documents(), batch_size=4, tokens=8), al.capture(model, ids)
    assert held[1] <= held[0]
    for name in ("output_absmax_channel", "output_grad_absmax_channel"):
        assert record[name].equals(whole[name])
    # The medians are of the tokens with the smallest keys, which are also those that are solved.
    sampled = al.capture(model, ids, tokens=16, per_token=True)
    embedded = model.embed.weight[sampled["token_id"].values].detach()
    median = record["output_absmax"].sel(source="embed", stat="median")
    assert median == pytest.approx(np.median(embedded.abs().amax(-1)))


def test_two_corpora_on_one_model_compare_without_a_warning_but_two_models_on_a_corpus_each_do_not():
    code, prose = ["a = 1", "b(c)", "d[0]"], ["One day.", "It rained.", "So."]
    pair = {"code": al.capture(ours(), iter(code)), "prose": al.capture(ours(), iter(prose))}
    gap = al.analysis.difference(pair, "write_ratio")
    np.testing.assert_allclose(gap, pair["code"]["write_ratio"] - pair["prose"]["write_ratio"])
    with pytest.warns(al.LensWarning, match="different text"):
        al.analysis.measure(pair | {"prose": al.capture(ours("full"), iter(prose))}, "write_ratio")


@pytest.mark.parametrize(
    ("by", "how"), [("source", "mean"), ("block", "renormalise"), ("edge", "mean"), ("alpha", "zero")]
)
def test_an_ablation_of_a_corpus_equals_that_of_one_large_batch(by, how):
    model, documents = ours(n_layers=2), [document for document in DOCUMENTS if len(document) > 1]
    whole = al.ablate(model, documents, by, how=how, exact=4)
    assert_same_values(al.ablate(model, iter(documents), by, how=how, exact=4, batch_size=2), whole)


@pytest.mark.parametrize("scheme", ["standard", "postnorm"])
def test_the_change_in_later_outputs_equals_plain_hooks(scheme):
    model, ids = make(scheme), tokens(2, 6)
    result, before = al.ablate(model, ids), stream_of(scheme, model, ids).sources
    first_mlp = model.transformer.h[0].mlp if scheme == "standard" else model.bert.encoder.layer[0].output.dense
    first_mlp.register_forward_hook(lambda _module, _args, output: 0 * output)
    change = (stream_of(scheme, model, ids).sources - before).norm(dim=-1) / before.norm(dim=-1)
    expected = np.r_[np.full(3, np.nan), change.mean((0, 1))[3:]]
    np.testing.assert_allclose(result["output_change"].sel(source="mlp.0"), expected, rtol=1e-4)
    np.testing.assert_array_equal(al.plot.later_effects(result).data[0].z, result["output_change"])


def test_a_loss_of_one_value_counts_each_batch_by_its_tokens():
    def masked_loss(logits, inputs):
        targets = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)
        return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), targets[:, 1:].flatten())

    model, documents = ours(n_layers=1), [list(range(1, 13)), [5, 3, 9], [7, 7, 8, 2]]
    own, default = (al.ablate(model, documents, batch_size=2, loss=loss) for loss in (masked_loss, None))
    np.testing.assert_allclose(own["loss_change"], default["loss_change"], atol=1e-5)
    assert own["loss_change_low"].isnull().all()
    record = al.capture(model, documents, batch_size=2, loss=masked_loss)
    assert record["loss"] == pytest.approx(float(default["loss"]), rel=1e-5)
    assert record["contribution_low"].min() >= 0 and record["reader_cosine_high"].max() < 1 + 1e-6


def test_a_table_is_refused_and_a_column_of_ids_is_one_sequence():
    with pytest.raises(al.InputError, match="one column"):
        al.capture(ours(), pd.DataFrame({"text": ["Some text."]}))
    assert al.capture(ours(), pd.Series([1, 2, 3]))["n_tokens"] == 3
