"""Directions and outliers, against plain hooks in float64."""

import numpy as np
import pytest
import scipy.stats
import torch
from loops import train
from oracles import gpt2, last_record, next_token_loss, ours, tokens
from plain_hooks import SCHEMES, hidden_by_norms, make, stream_of
from torch.nn.functional import cosine_similarity

import attnres_lens as al
from attnres_lens.statistics import outliers

IDS = tokens(3, 9)
GEOMETRY = ("signed_share", "source_cosine", "reader_cosine", "write_ratio", "write_cosine", "alpha_max")
OUTLIERS = [f"{site}_{name}" for site in ("input", "output", "output_grad") for name in ("absmax", "kurtosis")]


@pytest.fixture(scope="module", params=SCHEMES)
def measured(request):
    model = make(request.param)
    return al.capture(model, IDS), stream_of(request.param, model, IDS)


def mean(values):
    return values.mean(dim=(0, 1)).numpy()


def pairs(vectors):
    return cosine_similarity(vectors[:, :, :, None], vectors[:, :, None], dim=-1)


def summaries(values):
    """From [batch, pos, tap] to [tap, stat], without the tokens that have no value."""
    flat = values.reshape(-1, values.shape[-1])
    return np.stack([np.nanmean(flat, 0), np.nanmedian(flat, 0), np.nanmax(flat, 0), values[:, 0].mean(0)], axis=1)


def test_cosines_and_writes_equal_plain_hooks(measured):
    record, stream = measured
    np.testing.assert_allclose(record["source_cosine"], mean(pairs(stream.sources)), atol=1e-5)
    np.testing.assert_allclose(record["reader_cosine"], mean(pairs(stream.readers)), atol=1e-5)
    written, read = stream.sources[:, :, 1:], stream.readers[:, :, :-1]
    np.testing.assert_allclose(
        record["write_ratio"], np.r_[np.nan, mean(written.norm(dim=-1) / read.norm(dim=-1))], 1e-5
    )
    np.testing.assert_allclose(
        record["write_cosine"], np.r_[np.nan, mean(cosine_similarity(written, read, -1))], atol=1e-5
    )
    typical = stream.readers.abs().median(dim=-1).values.flatten(0, 1)
    np.testing.assert_allclose(record["typical_input"], np.median(typical, axis=0), rtol=1e-4)


def test_signed_shares_and_largest_weights_equal_plain_hooks(measured):
    record, stream = measured
    for index, parts in enumerate(stream.parts):
        reader = stream.readers[:, :, index, None]
        expected = mean((parts * reader).sum(-1) / reader.square().sum(-1))
        np.testing.assert_allclose(record["signed_share"][index, : index + 1], expected, atol=1e-4)
        assert record["signed_share"][index, index + 1 :].isnull().all()
    assert ("alpha_max" in record) == (stream.alphas is not None)
    if stream.alphas:
        np.testing.assert_allclose(record["alpha_max"], [mean(alpha.amax(-1)) for alpha in stream.alphas], rtol=1e-5)


def test_block_influence_and_angular_distance_follow_the_layers_inputs(measured):
    record, stream = measured
    cosines = mean(pairs(stream.readers[:, :, ::2]))
    influence = al.analysis.measure(record, "block_influence")
    np.testing.assert_allclose(influence, 1 - np.diag(cosines, 1), atol=1e-5)
    assert influence["layer"].values.tolist() == list(range(len(cosines) - 1))
    over_two = al.analysis.measure(record, "angular_distance").sel(span=2)
    np.testing.assert_allclose(over_two, np.r_[np.arccos(np.diag(cosines, 2)) / np.pi, np.nan], atol=1e-5)
    low, high = (al.analysis.measure(record, f"block_influence_{end}") for end in ("low", "high"))
    assert ((low < influence) & (influence < high)).all()


def test_outliers_equal_plain_hooks(measured):
    record, stream = measured
    for site, vectors in (("input", stream.readers), ("output", stream.sources)):
        np.testing.assert_allclose(record[f"{site}_absmax"], summaries(vectors.abs().amax(-1).numpy()), rtol=1e-5)
        kurtosis = scipy.stats.kurtosis(vectors, axis=-1, fisher=False)
        np.testing.assert_allclose(record[f"{site}_kurtosis"], summaries(kurtosis), rtol=1e-4)
        channels = vectors.abs().amax(dim=(0, 1)).argmax(-1)
        assert record[f"{site}_absmax_channel"].values.tolist() == channels.tolist()


def test_the_gradients_kurtosis_leaves_out_the_last_token_whose_gradient_is_zero():
    model, seen = gpt2().double(), []
    model.transformer.h[0].mlp.register_forward_hook(lambda *call: seen.append(call[2]))
    (grad,) = torch.autograd.grad(next_token_loss(model, IDS) * IDS.numel(), seen)
    assert not grad[:, -1].any()
    record = al.capture(gpt2(), IDS).sel(source="mlp.0")
    kurtosis = scipy.stats.kurtosis(grad[:, :-1, None], axis=-1, fisher=False)
    np.testing.assert_allclose(record["output_grad_kurtosis"], summaries(kurtosis)[0], rtol=1e-4)
    np.testing.assert_allclose(record["output_grad_absmax"], summaries(grad.abs().amax(-1, True).numpy())[0], rtol=1e-4)
    assert record["output_grad_absmax_channel"] == int(grad.abs().amax(dim=(0, 1)).argmax())


@pytest.mark.parametrize("scale", [1e-30, 1e-12, 1e12, 1e30])
def test_kurtosis_holds_where_fourth_powers_leave_float32(scale):
    vectors = torch.randn(4, 50) + 2
    expected = scipy.stats.kurtosis(vectors.double(), axis=-1, fisher=False)
    np.testing.assert_allclose(outliers(vectors * scale)["kurtosis"], expected, rtol=1e-4)


def test_a_record_in_training_over_unequal_micro_batches_has_the_same_values(record):
    def in_parts(model):
        for part in IDS.split([1, 2]):
            (next_token_loss(model, part) * len(part) / 3).backward()

    recorded, _ = record(ours, in_parts)
    captured = al.capture(ours(), IDS)
    for name in (*GEOMETRY, *OUTLIERS, "input_absmax_channel", "output_grad_absmax_channel", "typical_input"):
        np.testing.assert_allclose(recorded[name], captured[name], rtol=1e-4, atol=1e-6, err_msg=name)
    assert "contribution_low" not in recorded and "position" not in recorded.dims


def test_a_zero_source_has_no_direction_and_one_that_diverged_has_no_values():
    model = gpt2()
    with torch.no_grad():
        model.transformer.h[0].mlp.c_proj.weight.zero_()
    wiring = al.find_wiring(gpt2(), IDS)
    silent = al.capture(model, IDS, wiring=wiring).sel(source="mlp.0")
    assert silent["write_ratio"] == 0
    for name in ("write_cosine", "source_cosine", "output_kurtosis", "output_absmax_channel"):
        assert silent[name].isnull().all(), name

    def diverge(_module, _args, output):
        return output.index_put((torch.tensor(0), torch.tensor(-1)), torch.tensor(torch.inf))

    model = gpt2()
    model.transformer.h[1].mlp.register_forward_hook(diverge)
    diverged = al.capture(model, IDS, wiring=wiring, grads=False)
    assert diverged["write_ratio"].notnull().values.tolist() == [False, True, True, True, False]
    assert diverged["reader_cosine"].sel(reader="attn.0").notnull().values.tolist() == [True] * 4 + [False]


@pytest.mark.slow
def test_a_skipped_layer_has_no_geometry(path):
    class Dropping(torch.nn.ModuleList):
        def __iter__(self):
            layers = list(super().__iter__())
            return iter([layers[0], layers[2]] if self.training else layers)

    model = gpt2(n_layer=3)
    model.transformer.h = Dropping(model.transformer.h)
    with al.Recorder(model.train(), path, every=1) as rec:
        train(model, rec, [0])
    skipped = last_record(path)
    ran = [True, True, True, False, False, True, True]
    assert skipped["source_cosine"].sel(source="embed").notnull().values.tolist() == ran
    assert skipped["reader_cosine"].sel(reader="final").notnull().values.tolist() == [*ran[1:], True]
    for name in ("write_ratio", "write_cosine"):
        assert skipped[name].notnull().values.tolist() == [False, *ran[1:]]


def test_an_input_that_a_norm_hides_keeps_its_direction_and_loses_its_size():
    plain, hidden = (al.capture(make("standard"), IDS, wiring=wiring) for wiring in (None, hidden_by_norms()))
    for name in ("reader_cosine", "write_cosine", "signed_share"):
        np.testing.assert_allclose(hidden[name], plain[name], atol=1e-4, err_msg=name)
    for name in ("write_ratio", "input_kurtosis", "input_absmax_channel", "typical_input", "position_input_rms"):
        assert hidden[name].isnull().all(), name


def test_without_a_final_reader_nothing_is_taken_for_it():
    whole = al.find_wiring(gpt2(), IDS)
    wiring = al.Wiring(whole.readers[:-1], whole.sources, softmax=False)
    record = al.capture(gpt2(), IDS, wiring=wiring)
    assert al.analysis.measure(record, "block_influence").notnull().values.tolist() == [True, False]
    assert al.analysis.measure(record, "final_share").isnull().all()
    with pytest.raises(al.InputError, match="no final reader"):
        al.logit_lens(gpt2(), IDS, wiring=wiring)


def with_massive_value(positions, cancelled=True):
    model, value = gpt2(n_layer=3).double(), torch.zeros(9, 48)
    value[positions, 17] = 500
    model.transformer.h[0].mlp.register_forward_hook(lambda _module, _args, output: output + value)
    if cancelled:
        model.transformer.h[2].attn.c_proj.register_forward_hook(lambda _module, _args, output: output - value)
    return al.capture(model, IDS, wiring=al.find_wiring(gpt2(n_layer=3), IDS), grads=False)


@pytest.mark.parametrize(
    ("positions", "cancelled", "phrases"),
    [
        ([0], True, ["attn.2 cancels it", "sink is normal"]),
        ([4], False, ["No later source cancels it", "a few tokens"]),
        (slice(None), True, ["attn.2 cancels it", "has run away"]),
    ],
)
def test_a_massive_activation_is_found_with_its_writer_channel_and_canceller(positions, cancelled, phrases):
    found = al.analysis.findings(with_massive_value(positions, cancelled)).to_dataframe()
    (finding,) = found[found["kind"] == "massive_activation"].to_dict("records")
    assert (finding["where"], finding["value"]) == ("mlp.0", pytest.approx(500, abs=1))
    assert [phrase for phrase in ("channel 17", *phrases) if phrase not in finding["text"]] == []


def test_a_stream_that_is_large_all_over_has_no_massive_activation():
    model = gpt2()
    with torch.no_grad():
        model.transformer.wte.weight *= 1e4
    record = al.capture(model, IDS, wiring=al.find_wiring(gpt2(), IDS), grads=False)
    assert record["input_absmax"].min() > 100
    assert "massive_activation" not in al.analysis.findings(record)["kind"].values
