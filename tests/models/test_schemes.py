"""Each scheme against the paper's table of mixing matrices, and each ablation against its formula."""

import numpy as np
import pytest
import torch
from oracles import BY_HAND, VARIANTS, assert_same_weights, next_token_loss, ours, tokens

import attnres_lens as al
from attnres_lens.models import ModelConfig, Scheme, Transformer, register_scheme, save_checkpoint
from attnres_lens.models.config import RESIDUALS
from attnres_lens.models.schemes.registry import SCHEMES

PLACES = [*(f"layers.{n}.{kind}" for n in range(3) for kind in ("attn", "mlp")), "final"]
every_variant = pytest.mark.parametrize("variant", VARIANTS)


def normed(x):
    return x / (x.square().mean(-1, keepdim=True) + 1e-6).sqrt()


def sources_and_readers(model):
    _, cache = model.run_with_cache(tokens())
    names = ["hook_embed", *(f"{place}.hook_out" for place in PLACES[:-1])], [f"{place}.hook_in" for place in PLACES]
    return [torch.stack([cache[name].flatten(0, 1) for name in group], dim=1) for group in names]


def highway_row(scheme, v):
    """One token's last row: a source's gate times every later 1 − g."""
    row = torch.ones(1, dtype=v.dtype)
    for index in range(len(v) - 1):
        gate = torch.sigmoid(scheme.gates[index] @ normed(row @ v[: index + 1]) + scheme.biases[index])
        row = torch.cat([row * (1 - gate), gate])
    return row


def hyper_row(model, v):
    """a_lᵀ (product of the later A) β_i, where the embedding's β and the final reader's a are all ones."""
    m = model.config.n_streams
    ones, writes, transitions = torch.ones(m, dtype=v.dtype), [], []

    def reach(source):
        vector = writes[source - 1] if source else ones
        for transition in transitions[source:]:
            vector = transition @ vector
        return vector

    for index in range(len(v)):
        columns = torch.stack([reach(source) for source in range(index + 1)], dim=1)
        if index == model.config.n_sublayers:
            return ones @ columns
        own = model.scheme.connections[index]
        scales = own.scale.repeat_interleave(torch.tensor([m, m, m * m]))
        raw = scales * (own.projection @ normed((columns @ v[: index + 1]).flatten())) + own.bias
        a, beta, transition = raw[:m], raw[m : 2 * m], raw[2 * m :].view(m, m)
        if model.config.residual == "mhc":
            a, beta, transition = a.sigmoid(), 2 * beta.sigmoid(), transition.exp()
            for _ in range(20):
                transition = transition / transition.sum(0)
                transition = transition / transition.sum(1, keepdim=True)
        writes.append(beta)
        transitions.append(transition)
    return a @ columns


def attention_row(model, v):
    """[head, source]: each source has its block's weight."""
    config, reader = model.config, model.scheme.readers[len(v) - 1]
    size = 1 if config.residual == "full" else config.block_size
    owner = [0, *(1 + output // size for output in range(len(v) - 1))]
    blocks = torch.stack([v[torch.tensor(owner) == block].sum(0) for block in range(owner[-1] + 1)])
    if config.query == "static":
        logits = reader.logits.view(len(blocks), -1)
    else:
        query = reader.query @ normed(blocks[-1]) / 48**0.5 if config.query == "input" else reader.query
        keys = normed(blocks) * reader.key_gain if config.key_norm else blocks
        groups = zip(keys.chunk(config.depth_heads, -1), query.chunk(config.depth_heads), strict=True)
        logits = torch.stack([k @ q for k, q in groups], dim=1)
    oldest = len(blocks) - config.window if config.window else 0
    seen = [block for block in range(len(blocks)) if block == 0 or block >= oldest]
    weights = torch.zeros_like(logits)
    weights[seen] = logits[seen].softmax(0) if config.depth_gate == "softmax" else logits[seen].sigmoid()
    return weights[owner].T


@torch.no_grad()
def closed_form(model, sources):
    """[token, head, reader, source]"""
    row = {
        "standard": lambda v: torch.ones(len(v)),
        "denseformer": lambda v: model.scheme.weights[len(v) - 1],
        "highway": lambda v: highway_row(model.scheme, v),
        "hc": lambda v: hyper_row(model, v),
        "mhc": lambda v: hyper_row(model, v),
    }.get(model.config.residual, lambda v: attention_row(model, v))
    matrix = torch.zeros(len(sources), model.config.depth_heads, 7, 7, dtype=torch.float64)
    for token, v in enumerate(sources):
        for reader in range(7):
            matrix[token, :, reader, : reader + 1] = row(v[: reader + 1])
    return matrix


@every_variant
def test_readers_and_records_follow_the_closed_form(variant):
    model = ours(**VARIANTS[variant]).double()
    heads = model.config.depth_heads
    sources, readers = sources_and_readers(model)
    expected = closed_form(model, sources)
    parts = torch.einsum("thrs,tshc->trshc", expected, sources.unflatten(-1, (heads, -1))).flatten(-2)
    torch.testing.assert_close(readers, parts.sum(2), rtol=1e-10, atol=1e-12)

    solved = [al.Wiring(BY_HAND.reads, BY_HAND.writes, softmax=False)] if heads == 1 else []
    for wiring in (None, *solved):
        record = al.capture(model, tokens(), per_token=True, wiring=wiring)
        np.testing.assert_allclose(record["token_mixing"].fillna(0), expected.mean(1), rtol=1e-7, atol=1e-7)
        shares = parts.norm(dim=-1) / readers.norm(dim=-1)[..., None]
        np.testing.assert_allclose(record["token_contribution"].fillna(0), shares, rtol=1e-7, atol=1e-7)
        assert record["unexplained"].max() < 1e-9
        assert (record["mixing_error"].max() > 0) or wiring is None


@pytest.mark.slow
def test_only_a_softmax_has_alpha_and_heads_are_labelled():
    records = {name: al.capture(ours(**settings), tokens()) for name, settings in VARIANTS.items()}
    with_alpha = [name for name, record in records.items() if "alpha" in record]
    assert with_alpha == ["full", "block", "raw keys", "heads", "input query", "static", "window"]
    for name in with_alpha:
        np.testing.assert_allclose(records[name]["alpha"].sum("block"), 1, rtol=1e-5)
    assert "mean of 4 heads" in records["heads"]["alpha"].long_name


@every_variant
@pytest.mark.slow
def test_it_learns_and_comes_back_from_a_checkpoint(variant, tmp_path):
    torch.manual_seed(0)
    model = Transformer(ModelConfig(n_layers=2, d_model=32, block_size=2, **VARIANTS[variant]))
    before = {name: weight.detach().clone() for name, weight in model.scheme.named_parameters()}
    optimizer, losses = torch.optim.Adam(model.parameters(), 1e-2), []
    with al.Recorder(model, tmp_path / "run.zarr", every=7) as rec:
        for step in range(8):
            with rec.step(step), torch.autocast("cpu", torch.bfloat16):
                losses.append(next_token_loss(model, tokens()))
                losses[-1].backward()
            assert all(weight.grad is not None for weight in model.parameters())  # or DDP would wait for ever
            optimizer.step()
            optimizer.zero_grad()
    assert losses[-1] < losses[0] / 2
    moved = [not torch.equal(weight, before[name]) for name, weight in model.scheme.named_parameters()]
    assert sum(moved) >= len(moved) * 0.75
    assert al.open_run(tmp_path / "run.zarr")["depth"]["mixing"].sel(step=7, reader="final").notnull().all()
    loaded = al.load_model(save_checkpoint(model, tmp_path / "saved"))
    assert_same_weights(loaded, model)
    assert torch.equal(loaded(tokens()), model(tokens()))


@pytest.mark.parametrize("variant", [name for name in VARIANTS if name not in ("window", "combined")])
def test_every_scheme_starts_as_the_standard_model(variant):
    logits = []
    for settings in ({"residual": "standard"}, VARIANTS[variant]):
        torch.manual_seed(3)
        logits.append(Transformer(ModelConfig(n_layers=3, d_model=32, norm_eps=0, **settings)).double()(tokens()))
    torch.testing.assert_close(*logits, rtol=0, atol=1e-7)  # initial values are rounded to float32


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"residual": "standard", "depth_gate": "sigmoid"}, "only for residual full or block"),
        ({"residual": "mhc", "window": 2}, "only for residual full or block"),
        ({"residual": "block", "window": 2}, "Use residual full"),
        ({"query": "static", "key_norm": False}, "no keys"),
        ({"depth_heads": 5}, "must divide"),
        ({"residual": "full", "window": 0}, "window"),
        ({"query": "inputs"}, "learned, input, static"),
        ({"key_norm": "no"}, "key_norm"),
        ({"residual": "hc", "n_streams": 0}, "n_streams"),
    ],
)
def test_impossible_combinations_are_refused(settings, cause):
    with pytest.raises(al.InputError, match=cause):
        ModelConfig(**settings)


def test_a_scheme_of_ones_own_is_measured_saved_and_loaded(tmp_path):
    class Halving(Scheme):
        def __init__(self):
            super().__init__()
            self.register_buffer("factor", torch.tensor(0.1))
            self.one = torch.ones(())

        def read(self, state, index):
            return state[0], state

        def write(self, state, output, index):
            return [state[0] * self.factor + output * self.one]

    register_scheme("halving", lambda config: Halving())
    try:
        model = ours("halving")
        model.scheme.factor.fill_(0.5)
        mixing = al.capture(al.load_model(save_checkpoint(model, tmp_path / "saved")), tokens())["mixing"]
    finally:
        RESIDUALS.remove("halving")
        del SCHEMES["halving"]
    np.testing.assert_allclose(mixing.sel(reader="final"), 0.5 ** np.arange(6, -1, -1), atol=1e-5)
    with pytest.raises(al.InputError, match="halving"):
        al.load_model(tmp_path / "saved")
    with pytest.raises(al.InputError, match="built-in"):
        register_scheme("block", Halving)
