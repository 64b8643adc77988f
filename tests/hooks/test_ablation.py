"""Ablations against the same edit made by hand, and logit shares against the logit."""

import copy
from functools import partial

import numpy as np
import pytest
import torch
import transformers
import xarray as xr
from oracles import BY_HAND, VARIANTS, assert_same_weights, gpt2, hooks_on, ours, tokens
from scipy import stats
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from zoo.families import FAMILIES
from zoo.ports import make_port

import attnres_lens as al
from attnres_lens.models.sublayers import Positions

pytestmark = pytest.mark.slow

IDS = tokens(4, 6, vocab=50)
close = lambda actual, expected: np.testing.assert_allclose(actual, expected, rtol=1e-6, atol=1e-8)  # noqa: E731


def losses(logits):
    return F.cross_entropy(logits[:, :-1].mT, IDS[:, 1:], reduction="none").mean(1)


@torch.no_grad()
def by_hand(model, source=lambda i, v: v, alpha=lambda r, a: a, part=lambda r, i, v: v):
    """Each sequence's loss, in GPT-2 or in our model with blocks of 2, with a place for each kind of edit."""
    if is_gpt2 := hasattr(model, "transformer"):
        body = model.transformer
        embedding = body.wte(IDS) + body.wpe.weight[:6]
        steps = [
            step
            for layer in body.h
            for step in (lambda h, b=layer: b.attn(b.ln_1(h))[0], lambda h, b=layer: b.mlp(b.ln_2(h)))
        ]
        steps.append(lambda h: model.lm_head(body.ln_f(h)))
    else:
        embedding = model.embed(IDS)
        positions = Positions.of(model.config, embedding, None)
        steps = [
            lambda h, sub=sub: sub.fn(sub.norm(h), positions)
            for layer in model.layers
            for sub in (layer.attn, layer.mlp)
        ]
        steps.append(lambda h: model.head(model.final.norm(h)))
    sources, output = [], embedding
    for reader, step in enumerate(steps):
        sources.append(source(reader, output))
        mixing = torch.ones(*IDS.shape, len(sources))
        if not is_gpt2:
            own = model.scheme.readers[reader]
            blocks = torch.stack([sources[0], *(sum(sources[at : at + 2]) for at in range(1, len(sources), 2))], -2)
            weights = alpha(reader, (F.rms_norm(blocks, [48], own.key_gain, 1e-6) @ own.query).softmax(-1))
            mixing = weights[..., [(index + 1) // 2 for index in range(len(sources))]]
        output = step(sum(mixing[..., [i]] * part(reader, i, v) for i, v in enumerate(sources)))
    return losses(output)


def change(model, **edit):
    return float((by_hand(model, **edit) - by_hand(model)).mean())


def stand_in(how, v):
    return torch.zeros_like(v) if how == "zero" else v.mean((0, 1)).expand_as(v)


def without(alpha, block):
    if block >= alpha.shape[-1] or alpha.shape[-1] == 1:
        return alpha
    alpha = alpha.index_fill(-1, torch.tensor(block), 0)
    return alpha / alpha.sum(-1, keepdim=True)


MODELS = {"gpt2": (gpt2, None), "reported": (ours, None), "solved": (ours, BY_HAND)}


@pytest.fixture(params=MODELS)
def case(request):
    make, wiring = MODELS[request.param]
    model = make().double().eval()
    return model, al.find_wiring(model, IDS, wiring=wiring)


@pytest.mark.parametrize("how", ["zero", "mean"])
def test_sources_and_blocks(case, how):
    model, wiring = case
    twin, clean = copy.deepcopy(model), []
    by_hand(model, source=lambda i, v: clean.append(v) or v)
    n = len(clean)
    for by, groups in {
        "source": [[index] for index in range(n)],
        "block": [[0], *([first, first + 1] for first in range(1, n, 2))],
    }.items():
        result = al.ablate(model, IDS, by, how=how, wiring=wiring)
        assert result.sizes[by] == len(groups)
        for index, group in enumerate(groups):
            each = by_hand(
                model, source=lambda i, v, group=group: stand_in(how, clean[i]) if i in group else v
            ) - by_hand(model)
            row = result.isel({by: index})
            close(row["loss_change"], each.mean())
            close([row["loss_change_low"], row["loss_change_high"]], stats.ttest_1samp(each, 0).confidence_interval())
        close(result["loss"], by_hand(model).mean())
        assert abs(result["rounding"]) < 1e-9
    assert_same_weights(model, twin)
    assert hooks_on(model) == []


@pytest.mark.parametrize("how", ["zero", "mean"])
def test_edges_and_their_first_order_estimates(case, how):
    model, wiring = case
    result = al.ablate(model, IDS, "edge", how=how, exact=100, wiring=wiring)
    n = result.sizes["source"]
    assert (result["loss_change"].notnull() == np.tri(n, dtype=bool)).all()
    for edge in zip(*np.tril_indices(n), strict=True):

        def moved(by, edge=edge):
            return change(model, part=lambda r, i, v: v + by * (stand_in(how, v) - v) if (r, i) == edge else v)

        close(result["loss_change"][edge], moved(1))
        assert float(result["estimate"][edge]) == pytest.approx((moved(1e-5) - moved(-1e-5)) / 2e-5, rel=1e-5, abs=1e-8)


def test_only_the_strongest_or_the_listed_edges_are_run():
    result = al.ablate(ours(), IDS, "edge", exact=2)
    sizes = abs(result["estimate"]), al.capture(ours(), IDS)["contribution"]
    assert int(result["loss_change"].count()) == 2
    assert all(size.where(result["loss_change"].notnull()).max() == size.max() for size in sizes)
    listed = al.ablate(ours(), IDS, "edge", exact=[("final", "attn.1")])["loss_change"]
    assert int(listed.count()) == 1 and listed.sel(reader="final", source="attn.1").notnull()
    close(result["weight"], al.capture(ours(), IDS)["mixing"])


@pytest.mark.parametrize("wiring", [None, BY_HAND], ids=["reported", "solved"])
def test_renormalised_uniform_and_frozen_alpha(wiring):
    model, means = ours().double(), {}
    blocks = al.ablate(model, IDS, "block", how="renormalise", wiring=wiring)
    close(
        blocks["loss_change"],
        [change(model, alpha=lambda r, a, removed=removed: without(a, removed)) for removed in range(4)],
    )
    edges = al.ablate(model, IDS, "edge", how="renormalise", exact=100, wiring=wiring)["loss_change"]
    assert edges.dims == ("reader", "block") and edges.count("block").values.tolist() == [0, 2, 2, 3, 3, 4, 4]
    for reader, block in np.argwhere(edges.notnull().values):
        close(
            edges[reader, block],
            change(model, alpha=lambda r, a, at=reader, removed=block: without(a, removed) if r == at else a),
        )
    by_hand(model, alpha=lambda r, a: means.setdefault(r, a))
    forced = al.ablate(model, IDS, "alpha", wiring=wiring)["loss_change"]
    close(forced.sel(alpha="uniform"), change(model, alpha=lambda r, a: torch.full_like(a, 1 / a.shape[-1])))
    close(forced.sel(alpha="frozen"), change(model, alpha=lambda r, a: means[r].mean((0, 1)).expand_as(a)))


@pytest.mark.parametrize("options", [{"layout": "pos"}, {"layout": "flat"}, {"norm": "fused"}, {"embed": "scaled"}])
def test_layouts_and_hidden_norms_change_nothing(options):
    plain, other = make_port(eps=1e-12).double(), make_port(eps=1e-12, **options).double()
    if "embed" in options:
        plain = copy.deepcopy(other)
        with torch.no_grad():
            expected = losses(plain(IDS)).mean()
            plain.wte.weight.zero_()
            close(al.ablate(other, IDS)["loss_change"][0], losses(plain(IDS)).mean() - expected)
        return
    for norm in (
        module for model in (plain, other) for module in model.modules() if isinstance(module, torch.nn.RMSNorm)
    ):
        norm.eps = 1e-12
    for by, how in [("source", "mean"), ("edge", "zero"), ("edge", "renormalise"), ("alpha", "zero")]:
        results = [al.ablate(model, IDS, by, how=how, exact=4) for model in (other, plain)]
        for name in {"loss_change", "estimate"} & set(results[0]):
            np.testing.assert_allclose(results[0][name], results[1][name], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("variant", ["mhc", "highway", "sigmoid", "heads", "window"])
def test_an_empty_edit_changes_the_loss_by_rounding_only(variant):
    result = al.ablate(ours(**VARIANTS[variant]), IDS, "edge", exact=2)
    assert abs(result["rounding"]) < 1e-5 < abs(result["loss_change"]).min()


def test_a_retrofitted_model_without_its_queries_is_the_original():
    model = gpt2().double().eval()
    before, expected = by_hand(model).mean(), al.ablate(model, IDS)["loss_change"]
    handle = al.retrofit(model, 2)
    close(al.ablate(model, IDS)["loss_change"], expected)
    for parameter in handle.parameters():
        torch.nn.init.normal_(parameter, std=0.5)
    result = al.ablate(model, IDS, "alpha")
    close(result["loss"] + result["loss_change"].sel(alpha="uniform"), before)


def test_padding_never_counts_and_one_sequence_has_no_interval():
    model, ids = gpt2().double(), IDS[:1]
    padded = {"input_ids": F.pad(ids, (3, 0)), "attention_mask": F.pad(torch.ones_like(ids), (3, 0))}
    for by in ("source", "edge"):
        results = [al.ablate(model, inputs, by, how="mean", exact=3) for inputs in (padded, ids)]
        xr.testing.assert_allclose(*results)
        labels = padded["input_ids"].masked_fill(padded["attention_mask"] == 0, -100)
        xr.testing.assert_allclose(al.ablate(model, padded | {"labels": labels}, by, how="mean", exact=3), results[1])
        assert results[0]["loss_change_low"].isnull().all()


@pytest.mark.parametrize("by", ["source", "edge"])
def test_a_mask_between_all_tokens_and_a_packed_row_give_the_result_of_plain_rows(by):
    model, ids = gpt2().double(), IDS[:2]
    expected = al.ablate(model, ids, by, how="mean", exact=3)
    is_real = F.pad(torch.ones_like(ids), (0, 3)).bool()
    attends = torch.ones(9, 9, dtype=torch.bool).tril() & is_real[:, None, None]
    padded = {"input_ids": F.pad(ids, (0, 3)), "attention_mask": attends}
    xr.testing.assert_allclose(al.ablate(model, padded, by, how="mean", exact=3), expected)

    within_documents = torch.block_diag(*torch.ones(2, 6, 6).tril()).bool()[None, None]
    positions = torch.arange(6).repeat(1, 2)
    packed = {"input_ids": ids.view(1, 12), "attention_mask": within_documents, "position_ids": positions}
    result = al.ablate(model, packed, by, how="mean", exact=3)
    close(result["loss"], expected["loss"])
    close(result["loss_change"], expected["loss_change"])


def test_a_loss_of_ones_own_with_a_value_per_sequence():
    expected = al.ablate(ours(), IDS)
    xr.testing.assert_allclose(al.ablate(ours(), IDS, loss=lambda logits, ids: losses(logits)), expected, atol=1e-5)


class AddsIntoGrad(torch.autograd.Function):
    """A product whose backward pass writes the weight's gradient itself, as fused kernels do."""

    @staticmethod
    def forward(ctx, x, layer):
        ctx.x, ctx.layer = x.detach(), layer
        return F.linear(x, layer.weight, layer.bias)

    @staticmethod
    def backward(ctx, grad):
        weight = ctx.layer.weight
        own = torch.einsum("...o,...i->oi", grad, ctx.x)
        weight.grad = own if weight.grad is None else weight.grad.add_(own)
        return grad @ weight, None


def test_a_layer_that_writes_its_own_gradient_changes_neither_the_estimates_nor_the_users_gradients():
    model = make_port(fault="standard").double()
    wiring = al.find_wiring(model, IDS)
    expected = al.ablate(model, IDS, "edge", exact=0, wiring=wiring)
    layer = model.steps[1].fn.up
    layer.forward = lambda x: AddsIntoGrad.apply(x, layer)
    layer.weight.grad = torch.ones_like(layer.weight)
    close(al.ablate(model, IDS, "edge", exact=0, wiring=wiring)["estimate"], expected["estimate"])
    assert (layer.weight.grad == 1).all()


def test_a_loss_without_a_gradient_has_no_estimates_but_edges_are_run():
    edge = [("final", "attn.1")]
    result = al.ablate(ours(), IDS, "edge", exact=edge, loss=lambda logits, ids: losses(logits).detach())
    assert result["estimate"].isnull().all()
    xr.testing.assert_allclose(
        result["loss_change"], al.ablate(ours(), IDS, "edge", exact=edge)["loss_change"], atol=1e-5
    )


def test_layers_that_are_always_checkpointed_give_the_same_estimates():
    model = gpt2().double()
    expected = al.ablate(model, IDS, "edge", exact=0)
    for layer in model.transformer.h:
        layer.forward = partial(checkpoint, layer.forward, use_reentrant=False)
    close(al.ablate(model, IDS, "edge", exact=0)["estimate"], expected["estimate"])


def translator(kind):
    """Return an encoder-decoder, and the path of the last sublayer's output in each stack."""
    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "d_model": 48}
    if kind == "t5":
        config = transformers.T5Config(**sizes, d_kv=12, d_ff=64, num_layers=2, num_heads=4, decoder_start_token_id=0)
        paths = {
            "encoder": "encoder.block.1.layer.1.DenseReluDense",
            "decoder": "decoder.block.1.layer.2.DenseReluDense",
        }
        return transformers.T5ForConditionalGeneration(config), paths
    paths = {stack: f"model.{stack}.layers.1.fc2" for stack in ("encoder", "decoder")}
    for stack in paths:
        sizes |= {f"{stack}_layers": 2, f"{stack}_attention_heads": 2, f"{stack}_ffn_dim": 64}
    return transformers.BartForConditionalGeneration(transformers.BartConfig(**sizes, init_std=0.2)), paths


@pytest.mark.parametrize("stack", ["encoder", "decoder"])
@pytest.mark.parametrize("kind", ["t5", "bart"])
def test_a_source_of_either_stack_is_replaced_on_that_stacks_real_tokens(kind, stack):
    model, last_sublayers = translator(kind)
    model = model.double().eval()
    is_real = {
        "encoder": torch.arange(6) < torch.tensor([[6], [3]]),
        "decoder": torch.arange(6) < torch.tensor([[4], [6]]),
    }
    labels = IDS[2:].masked_fill(~is_real["decoder"], -100)
    inputs = {"input_ids": IDS[:2], "attention_mask": is_real["encoder"].long(), "labels": labels}
    result = al.ablate(model, inputs, how="mean", stack=stack)
    assert result["loss_change"].notnull().all()
    if kind == "bart":  # it is PostNorm
        assert result["rounding"].isnull()
        with pytest.raises(al.InputError, match="only whole sources"):
            al.ablate(model, inputs, "edge", stack=stack)

    before = model(**inputs).loss.item()
    last = model.get_submodule(last_sublayers[stack])
    last.register_forward_hook(lambda module, args, output: output[is_real[stack]].mean(0).expand_as(output))
    close(result["loss"], before)
    np.testing.assert_allclose(result["loss_change"][-1], model(**inputs).loss.item() - before, rtol=1e-5)


def test_a_reader_on_the_stream_itself_is_refused():
    wiring = al.Wiring(
        reads=["transformer.h.*", "transformer.h.*.ln_2", "transformer.ln_f"],
        writes=["transformer.h.*.attn", "transformer.h.*.mlp"],
    )
    with pytest.raises(al.WiringError, match="carried on to mlp"):
        al.ablate(gpt2(), IDS, "edge", wiring=wiring)


@pytest.mark.parametrize(
    ("make", "options", "cause"),
    [
        (ours, {"by": "layer"}, "source, block, edge, alpha"),
        (gpt2, {"how": "renormalise"}, "no alpha"),
        (ours, {"how": "renormalise"}, "by='block'"),
        (ours, {"by": "edge", "exact": [("attn.0", "mlp.2")]}, "not an edge"),
        (ours, {"loss": lambda logits, ids: logits}, "one for each sequence"),
    ],
)
def test_what_cannot_be_done_is_named(make, options, cause):
    with pytest.raises(al.InputError, match=cause):
        al.ablate(make(), IDS, **options)


def test_results_are_stored_with_their_run_and_survive_a_resume(tmp_path):
    model, path = ours(), tmp_path / "run.zarr"

    def record(step):
        with al.Recorder(model, path, every=1, probe=IDS, resume=True) as rec, rec.step(step):
            losses(model(IDS)).mean().backward()

    record(0)
    results = {"ablation-edge-zero": al.ablate(model, IDS, "edge"), "ablation-alpha": al.ablate(model, IDS, "alpha")}
    for result in results.values():
        al.save_ablation(result, path, step=0)
    record(5)
    al.save_ablation(results["ablation-alpha"], path, step=5)
    with pytest.raises(al.OccupiedError, match="step 5 already"):
        al.save_ablation(results["ablation-alpha"], path, step=5)
    with pytest.raises(al.InputError, match="another model"):
        al.save_ablation(al.ablate(gpt2(), IDS), path)
    with pytest.raises(al.InputError, match="another model"):
        al.save_ablation(al.ablate(ours("full"), IDS, "block"), path)
    with pytest.raises(al.InputError, match="no record at step 3"):
        al.save_ablation(results["ablation-alpha"], path, step=3)
    assert al.open_run(path)["ablation-alpha"]["step"].values.tolist() == [0, 5]
    record(3)
    with xr.open_datatree(path) as run:
        assert run.attrs["state"] == "finished"
        for group, result in results.items():
            np.testing.assert_array_equal(run[group]["loss_change"], [result["loss_change"]])

    al.save_run({0: al.capture(ours(seed=1), IDS)}, tmp_path / "other.zarr")
    with pytest.raises(al.InputError, match="other weights"):
        al.save_ablation(results["ablation-alpha"], tmp_path / "other.zarr")


def test_a_result_goes_to_the_recorded_step_that_had_its_weights(tmp_path):
    model, path = ours(), tmp_path / "run.zarr"
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with al.Recorder(model, path, every=1) as recorder:
        for step in range(3):
            if step == 1:
                result = al.ablate(model, IDS)
            with recorder.step(step):
                losses(model(IDS)).mean().backward()
            optimizer.step()
    al.save_ablation(result, path)
    assert al.open_run(path)["ablation-source-zero"]["step"].values.tolist() == [1]
    with pytest.raises(al.InputError, match="other weights"):
        al.save_ablation(al.ablate(ours(seed=1), IDS, "block"), path)


@pytest.mark.parametrize("name", ["block", "mhc", "gpt2", "gemma", "phi", "granite", "cohere", "fused", "pos"])
def test_logit_shares_add_up_to_the_logit(name):
    if name in FAMILIES:
        model, ids = FAMILIES[name].make(random_gains=True)
    else:
        ports = {"fused": {"norm": "fused"}, "pos": {"layout": "pos"}}
        model, ids = make_port(**ports[name]) if name in ports else ours(name), IDS
    record = al.capture(model, ids, per_token=True)
    output = model(ids)
    logit, predicted = getattr(output, "logits", output).detach().flatten(0, 1).max(-1)
    total = record["token_logit_share"].sum("source", skipna=False) + record["token_logit_bias"]
    np.testing.assert_allclose(total, logit, rtol=1e-4, atol=1e-5)
    np.testing.assert_allclose(record["token_logit"], logit, rtol=1e-5)
    assert record["token_predicted_id"].values.tolist() == predicted.tolist()


def test_each_logit_share_is_the_sources_part_through_the_frozen_norm():
    model, sources = gpt2().double().eval(), []
    norm = model.transformer.ln_f
    torch.nn.init.normal_(norm.weight), torch.nn.init.normal_(norm.bias)
    by_hand(model, source=lambda i, v: sources.append(v.flatten(0, 1)) or v)
    record = al.capture(model, IDS, per_token=True)
    rows = model.lm_head.weight[record["token_predicted_id"].values].detach()
    scale = (sum(sources).var(-1, correction=0, keepdim=True) + norm.eps).rsqrt()
    parts = [
        ((source - source.mean(-1, keepdim=True)) * scale * norm.weight.detach() * rows).sum(-1) for source in sources
    ]
    close(record["token_logit_share"], torch.stack(parts, 1))
    close(record["token_logit_bias"], rows @ norm.bias.detach())


def test_a_hidden_layer_before_the_vocabulary_is_not_taken_for_the_head():
    sizes = {"hidden_size": 48, "ffn_dim": 32, "num_hidden_layers": 2, "num_attention_heads": 2, "vocab_size": 50}
    model = transformers.OPTForCausalLM(transformers.OPTConfig(word_embed_proj_dim=64, **sizes))
    assert "token_logit_share" not in al.capture(model, IDS, per_token=True)


def test_readers_that_share_a_norm_are_renormalised_once():
    model = FAMILIES["phi"].make()[0].double()
    handle = al.retrofit(model, 2)
    for parameter in handle.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    result = al.ablate(model, IDS, "block", how="renormalise")
    for reader in handle.depth.readers:
        reader.hook_alpha.register_forward_hook(lambda module, args, alpha: without(alpha, 1))
    close(result["loss"] + result["loss_change"][1], losses(model(IDS).logits.detach()).mean())


def test_uniform_weights_stay_inside_a_window():
    model = al.models.Transformer(al.models.ModelConfig(residual="full", window=2, n_layers=3)).double()
    close(al.ablate(model, IDS, "alpha")["loss_change"], [0, 0])
