import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from oracles import assert_same_weights, next_token_loss, ours, paper_formula, tokens

import attnres_lens as al
from attnres_lens.models import ModelConfig, Transformer, load_checkpoint, save_checkpoint


@pytest.mark.slow
@given(n_layers=st.integers(1, 4), block_size=st.integers(1, 9), residual=st.sampled_from(["full", "block"]))
def test_logits_follow_the_formula(n_layers, block_size, residual):
    model = ours(residual, n_layers=n_layers, block_size=block_size).double()
    _, _, logits, _ = paper_formula(model, tokens())
    torch.testing.assert_close(model(tokens()), logits, rtol=0, atol=1e-12)


@pytest.mark.parametrize(("residual", "block_size"), [("full", 1), ("block", 2), ("block", 4)])
def test_zero_queries_give_the_standard_model(residual, block_size):
    models = []
    for scheme in ("standard", residual):
        torch.manual_seed(1)
        config = ModelConfig(residual=scheme, block_size=block_size, n_layers=3, d_model=32, norm_eps=0)
        models.append(Transformer(config).double())
        next_token_loss(models[-1], tokens()).backward()
    torch.testing.assert_close(models[1](tokens()), models[0](tokens()), rtol=0, atol=1e-13)
    for name, parameter in models[0].named_parameters():
        torch.testing.assert_close(models[1].get_parameter(name).grad, parameter.grad, rtol=0, atol=1e-13)


def test_cache_has_every_reader_source_and_alpha():
    model = ours(block_size=4).double()
    readers, sources, _, _ = paper_formula(model, tokens())
    _, cache = model.run_with_cache(tokens())
    places = [*(f"layers.{n}.{kind}" for n in range(3) for kind in ("attn", "mlp")), "final"]
    assert [cache[f"{place}.hook_alpha"].shape[-1] for place in places] == [1, 2, 2, 2, 2, 3, 3]
    for place, (alpha, h, _) in zip(places, readers, strict=True):
        torch.testing.assert_close(cache[f"{place}.hook_alpha"], alpha)
        torch.testing.assert_close(cache[f"{place}.hook_in"], h)
    for name, source in zip(["hook_embed", *(f"{place}.hook_out" for place in places[:-1])], sources, strict=True):
        torch.testing.assert_close(cache[name], source)


def test_a_hook_on_alpha_changes_the_mix():
    model = ours()

    def only_embedding(alpha, hook):
        return torch.eye(alpha.shape[-1])[0].expand_as(alpha)

    logits = model.run_with_hooks(tokens(), fwd_hooks=[("final.hook_alpha", only_embedding)])
    torch.testing.assert_close(logits, model.head(model.final.norm(model.embed(tokens()))))


def test_attention_is_causal_and_knows_the_order():
    model, ids = ours(n_layers=1), tokens(1, 6)
    later_changed, swapped = ids.clone(), ids[:, [1, 0, 2, 3, 4, 5]]
    later_changed[0, 4] += 1
    assert torch.equal(model(ids)[0, :4], model(later_changed)[0, :4])
    assert (model(ids)[0, -1] - model(swapped)[0, -1]).abs().max() > 1e-3


@pytest.mark.parametrize("tied", [False, True])
def test_checkpoint_round_trip(tmp_path, tied):
    model = ours(tie_embeddings=tied).bfloat16()
    save_checkpoint(model, tmp_path / "saved")
    state = torch.get_rng_state()
    loaded = al.load_model(tmp_path / "saved")
    assert torch.equal(state, torch.get_rng_state())
    assert_same_weights(loaded, model)
    assert loaded.config == model.config
    assert (loaded.head.weight is loaded.embed.weight) == tied
    assert torch.equal(loaded(tokens()), model(tokens()))
    with pytest.raises(FileExistsError, match="never overwritten"):
        save_checkpoint(model, tmp_path / "saved")


def test_bad_checkpoints_are_named(tmp_path):
    folder = save_checkpoint(ours(), tmp_path / "saved")
    (folder / "model.safetensors").write_bytes(b"cut short")
    with pytest.raises(al.InputError, match="damaged"):
        load_checkpoint(folder)
    header = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(header | {"format_version": 2}))
    with pytest.raises(al.InputError, match="Upgrade"):
        load_checkpoint(folder)


@pytest.mark.parametrize("bad", [{"residual": "blok"}, {"block_size": 0}, {"d_model": 30}, {"n_layers": 1.5}])
def test_impossible_configs_are_refused(bad):
    with pytest.raises(al.InputError, match=next(iter(bad))):
        ModelConfig(**bad)
