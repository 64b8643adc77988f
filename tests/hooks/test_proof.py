"""Models on which a good fit would lead to a false wiring."""

import numpy as np
import pytest
import torch
from oracles import VARIANTS, assert_same_weights, hooks_on, ours, rms, tokens
from torch import nn
from torch.nn import functional as F
from zoo.families import x_transformers
from zoo.ports import make_port
from zoo.random_schemes import RandomScheme

import attnres_lens as al

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WIDTH, VOCAB = 48, 40
IDS = tokens(2, 6, vocab=VOCAB)


class Toy(nn.Module):
    """Four PreNorm MLPs and a head, which `body(model, embedding)` joins up as it likes."""

    def __init__(self, body):
        super().__init__()
        self.body = body
        self.embed = nn.Embedding(VOCAB, WIDTH)
        self.norms = nn.ModuleList(nn.LayerNorm(WIDTH) for _ in range(5))
        self.mlps = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH)) for _ in range(4)
        )
        self.bridge, self.head = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCAB)
        self.queries = nn.Parameter(0.2 * torch.randn(4, WIDTH))

    def sublayer(self, index, stream):
        return self.mlps[index](self.norms[index](stream))

    def run(self, stream, layers=range(4)):
        for index in layers:
            stream = stream + self.sublayer(index, stream)
        return stream

    def finish(self, stream):
        return self.head(self.norms[4](stream))

    def forward(self, ids):
        return self.body(self, self.embed(ids))


def outputs_of(model, modules):
    seen = []
    handles = [module.register_forward_hook(lambda _, __, output: seen.append(output)) for module in modules]
    model(IDS)
    for handle in handles:
        handle.remove()
    return [output[0] if isinstance(output, tuple) else output for output in seen]


def test_a_source_that_only_looks_like_one_is_refused():
    def body(model, stream):
        for index in range(4):
            output = model.sublayer(index, stream)
            # The values come from a second computation, which no hook sees. Only the gradient takes the module's way.
            up, _, down = model.mlps[index]
            normed = model.norms[index].forward(stream)
            twin = F.linear(F.gelu(F.linear(normed, up.weight, up.bias)), down.weight, down.bias)
            stream = stream + twin.detach() + (output - output.detach())
        return model.finish(stream)

    model = Toy(body)
    with pytest.raises(al.WiringError, match=r"look like its sources, but when they are changed.*norms\.1"):
        al.capture(model, IDS)
    assert not hooks_on(model)


def test_a_head_that_reads_more_than_the_final_reader_is_reported():
    def body(model, stream):
        halfway = model.run(stream, range(2))
        return model.finish(model.run(halfway, range(2, 4))) + model.head(model.bridge(halfway))

    with pytest.warns(al.LensWarning, match=r"in other ways than through norms\.4"):
        record = al.capture(Toy(body), IDS)
    np.testing.assert_allclose(record["mixing"][-1], 1, atol=1e-4)


def test_a_head_whose_input_no_hook_sees_gets_no_reader():
    model = Toy(lambda model, stream: model.finish(model.run(stream).mean(dim=1)))
    with pytest.warns(al.LensWarning, match="input of the head has no reader"):
        record = al.capture(model, IDS, loss=lambda output, _: output.square().mean(), per_token=True)
    assert record["reader"].values.tolist() == ["mlp.0", "mlp.1", "mlp.2", "mlp.3"]
    np.testing.assert_allclose(record["mixing"], np.where(np.tri(4, 5), 1, np.nan), atol=1e-4)
    assert record["output_grad_rms"].notnull().all()


def test_the_proof_leaves_the_model_and_the_random_state_as_they_were():
    model, twin = (torch.manual_seed(1) and Toy(lambda model, stream: model.finish(model.run(stream))) for _ in "ab")
    state = torch.get_rng_state()
    al.find_wiring(model, IDS)
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(model, twin)


@pytest.mark.parametrize("cut", ["no_grad", "detach", "detached embedding", "one sublayer"])
def test_layers_that_are_cut_off_from_the_gradient_are_found(cut):
    def body(model, stream):
        stream = stream.detach() if cut == "detached embedding" else stream
        with torch.set_grad_enabled(cut != "no_grad"):
            stream = model.run(stream, range(2))
        with torch.set_grad_enabled(cut != "one sublayer"):
            output = model.sublayer(2, stream)
            model.logged = output.detach().numpy()
        stream = stream + output
        return model.finish(model.run(stream.detach() if cut == "detach" else stream, [3]))

    model = Toy(body)
    record = al.capture(model, IDS)
    expected = [rms(output).mean() for output in outputs_of(model, [model.embed, *model.mlps])]
    np.testing.assert_allclose(record["output_rms"].sel(stat="mean"), expected, rtol=1e-5)
    np.testing.assert_allclose(record["mixing"], np.where(np.tri(5), 1, np.nan), atol=1e-4)


def test_a_gate_on_the_embedding_alone_does_not_pass_for_a_norm():
    model = ours(**VARIANTS["sigmoid"])
    reported = al.capture(model, IDS)
    model.lens_wiring = None
    np.testing.assert_allclose(al.capture(model, IDS)["mixing"], reported["mixing"], atol=1e-5)


def test_a_stream_that_goes_through_a_projection_is_refused():
    def body(model, stream):
        return model.finish(model.run(model.bridge(model.run(stream, range(2))), range(2, 4)))

    with pytest.raises(al.WiringError, match=r"(?s)mlps\.0.*not in the same residual stream.*Found so far"):
        al.capture(Toy(body), IDS)


def test_a_second_stack_that_is_left_out_is_named():
    first = Toy(lambda model, stream: model.bridge(model.run(stream, range(2))))
    model = nn.ModuleDict({"first": first, "second": Toy(None)})
    model.forward = lambda ids: model.second.finish(model.second.run(model.first(ids)))
    with pytest.warns(al.LensWarning, match=r"further residual stream.*first\.mlps\.0"):
        assert al.capture(model, IDS).sizes["source"] == 5


def test_a_side_head_with_layers_of_its_own_is_left_out():
    def body(model, stream):
        trunk = model.norms[4](model.run(stream, range(3)))
        return model.head(trunk), model.head(model.run(model.bridge(trunk), [3]))

    record = al.capture(Toy(body), IDS)
    np.testing.assert_allclose(record["mixing"], np.where(np.tri(4), 1, np.nan), atol=1e-4)


def test_streams_in_the_batch_leave_the_final_reader_at_the_head():
    weights = torch.tensor([0.5, 1.0, 2.0])[:, None, None, None]

    def body(model, embedding):
        streams = embedding.expand(3, -1, -1, -1)
        for index in range(4):
            streams = streams + weights * model.sublayer(index, streams.mean(0))
        model.streams = streams
        return model.head(model.norms[4](streams.flatten(0, 1)).unflatten(0, (3, -1)).sum(0))

    model = Toy(body)
    final = al.capture(model, IDS, per_token=True).sel(reader="final")
    outputs = outputs_of(model, model.mlps)
    factor = (weights / (model.streams.var(-1, unbiased=False, keepdim=True) + 1e-5).sqrt()).sum(0)
    carried = factor * (outputs[0] - outputs[0].mean(-1, keepdim=True))
    np.testing.assert_allclose(final["token_mixing"][:, 1], (rms(carried) / rms(outputs[0])).flatten(), rtol=1e-4)


def test_a_head_that_subtracts_part_of_a_block_leaves_the_other_readers_their_alpha():
    def body(model, embedding):
        outputs, model.alphas = [], []
        for index in range(4):
            blocks = torch.stack([embedding, *(sum(outputs[start : start + 2]) for start in range(0, index, 2))])
            model.alphas.append((F.rms_norm(blocks, (WIDTH,)) @ model.queries[index]).softmax(0))
            outputs.append(model.sublayer(index, (model.alphas[-1][..., None] * blocks).sum(0)))
        return model.finish(outputs[2] + outputs[3] - 0.2 * outputs[0])

    model = Toy(body)
    record = al.capture(model, IDS)
    model(IDS)
    np.testing.assert_allclose(record["alpha"].sel(reader="mlp.3"), model.alphas[3].detach().mean((1, 2)), atol=1e-5)
    np.testing.assert_allclose(record["mixing"].sel(reader="final"), [0, -0.2, 0, 1, 1], atol=1e-5)


def test_averaged_blocks_behind_a_function_have_no_alpha_and_fail_the_audit():
    model = RandomScheme("averaged blocks", "function without gain", depth=6, block_size=3)
    with pytest.warns(al.LensWarning, match="final have no alpha"):
        assert al.capture(model, IDS)["alpha"].sel(reader="final").isnull().all()
    assert [departure.name for departure in al.audit(model, IDS).departures] == ["softmax_unproved"]


def test_the_advice_on_a_bias_behind_a_norm_gives_the_true_alpha():
    model = make_port(fault="twice", norm="fused")  # a second copy of the embedding is a bias of log 2
    with pytest.warns(al.LensWarning, match="delete softmax=False"):
        code = str(al.find_wiring(model, IDS))
    record = al.capture(model, IDS, wiring=eval(code.replace(", softmax=False", "")))
    model(IDS)
    first, second, *others = model.alphas[-1].mean((0, 1))
    np.testing.assert_allclose(record["alpha"].sel(reader="final"), [first + second, *others], atol=1e-4)


def test_every_capture_and_the_audit_say_that_the_head_has_no_reader():
    model = Toy(lambda model, stream: model.finish(model.run(stream).mean(dim=1)))
    for _ in range(2):
        with pytest.warns(al.LensWarning, match="input of the head has no reader"):
            al.capture(model, IDS, grads=False)
    with pytest.warns(al.LensWarning, match="input of the head has no reader"):
        (note,) = al.audit(model, IDS).notes
    assert "no reader for the head" in note


def test_a_reader_with_a_gate_per_channel_stays_that_reader():
    model = RandomScheme("channel gate", "rms module")
    with pytest.warns(al.LensWarning, match=r"do not explain readers mlp\.0, mlp\.1"):
        record = al.capture(model, IDS)
    assert record.sizes["reader"] == 5 and record["mixing"].isnull().all()
    report = al.audit(model, IDS)
    assert (report.scheme, [departure.name for departure in report.departures]) == ("other", ["unexplained"])


@pytest.mark.slow
def test_hyper_connections_have_their_true_sources_and_can_be_audited():
    model = x_transformers(num_residual_streams=4)().eval()
    record = al.capture(model, IDS)
    outputs = outputs_of(model, [layer[1] for layer in model.attn_layers.layers])
    expected = [rms(output).mean() for output in outputs]
    np.testing.assert_allclose(record["output_rms"].sel(stat="mean")[1:], expected, rtol=1e-5)
    assert record["unexplained"].max() < 1e-5 and (record["mixing"][:, 0] > 0).all()
    # Each stream has a learned vector of its own, which is zero only at first.
    assert [departure.name for departure in al.audit(model, IDS).departures] == ["unexplained"]


@pytest.mark.slow
def test_a_reader_with_a_vector_per_head_is_not_replaced_by_its_ingredients():
    model = x_transformers(attn_aggregated_residuals=True, attn_aggregated_residual_heads=4)().eval()
    with pytest.warns(al.LensWarning, match=r"layers\.2\.1.*has no reader"):
        record = al.capture(model, IDS)
    assert record["reader"].values.tolist() == ["attn.0", "mlp.0", "mlp.1", "mlp.2", "final"]
    assert record["source"].values.tolist()[1:] == [f"{kind}.{n}" for n in range(3) for kind in ("attn", "mlp")]
