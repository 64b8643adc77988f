"""Sequence-sharded prefill on real gloo processes, against one process."""

import pytest
import torch
from oracles import VARIANTS, llama, ours, paper_formula, tokens
from workers.forking import launch, outcomes
from workers.prefill import LONG, PROMPTS, model_of, padded_prompts, results_of, state_bytes

import attnres_lens as al
from attnres_lens.models import shard_prefill

pytestmark = pytest.mark.slow

EXACTLY = {"rtol": 1e-9, "atol": 1e-12}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return launch("prefill", tmp_path_factory.mktemp("prefill"))


def of_ranks(folder, case):
    return [torch.load(folder / f"{case}.rank{rank}.pt") for rank in range(len(outcomes(folder, case)))]


@pytest.mark.parametrize("n_ranks", [2, 4])
def test_any_length_and_chunk_give_the_logits_and_tokens_of_one_process(folder, n_ranks):
    model = model_of()
    expected = {(length, chunk): results_of(model, tokens(2, length)) for length, chunk in PROMPTS[n_ranks]}
    ranks = of_ranks(folder, f"lengths-{n_ranks}")
    torch.testing.assert_close(ranks, [expected] * n_ranks, **EXACTLY)
    _, _, by_formula, _ = paper_formula(model, tokens(2, 7))
    torch.testing.assert_close(ranks[-1][7, 1024]["prompt"], by_formula, **EXACTLY)


def test_every_scheme_and_ablation_can_be_sharded(folder):
    expected = {variant: results_of(model_of(variant), tokens(2, 7)) for variant in VARIANTS}
    torch.testing.assert_close(of_ranks(folder, "schemes"), [expected] * 2, **EXACTLY)


def test_padding_sampling_and_torchs_modes(folder):
    model = model_of(tie_embeddings=True)
    ids, mask = padded_prompts()
    expected = {
        "padded": results_of(model, ids, attention_mask=mask),
        "sampled": results_of(model, ids, temperature=1.0, generator=torch.Generator().manual_seed(0)),
        "inference mode": results_of(model, ids),
    }
    for found in of_ranks(folder, "uses"):
        torch.testing.assert_close({name: found[name] for name in expected}, expected, **EXACTLY)
        assert found["autocast"].dtype == torch.bfloat16
        torch.testing.assert_close(found["autocast"].double(), model_of()(ids), rtol=0, atol=0.1)


def test_a_hook_sees_the_ranks_own_tokens(folder):
    readers, *_ = paper_formula(model_of(tie_embeddings=True), padded_prompts()[0])
    alpha, _, _ = readers[-1]
    seen = [found["alpha"] for found in of_ranks(folder, "uses")]
    torch.testing.assert_close(seen, [alpha[:, :5], alpha[:, 5:]], **EXACTLY)


def test_each_part_of_a_larger_mesh_continues_its_own_prompts(folder):
    expected = [results_of(model_of(), tokens(2, 7, seed=replica)) for replica in (0, 0, 1, 1)]
    torch.testing.assert_close(of_ranks(folder, "two-meshes"), expected, **EXACTLY)


@pytest.mark.parametrize(("variant", "n_blocks"), [("block", 4), ("full", 7)])
def test_a_rank_holds_half_of_the_blocks(folder, variant, n_blocks):
    whole = state_bytes(model_of(variant), tokens(1, LONG), LONG)
    assert whole >= n_blocks * LONG * 48 * 8  # the paper's N·T·d values
    for found in of_ranks(folder, "memory"):
        assert found[variant, LONG] == pytest.approx(whole / 2, rel=0.01)
        assert found[variant, LONG // 4] == pytest.approx(whole / 2 / 4, rel=0.01)


def test_every_rank_refuses_what_would_hang_or_mislead(folder):
    expected = {
        "heads": "must divide n_heads=3 and d_mlp=128; got 2 ranks",
        "mlp": "must divide n_heads=2 and d_mlp=33; got 2 ranks",
        "configs": "the same n_layers.",
        "twice": "sharded already",
        "prompts": "the same input_ids.",
        "chunks": "the same chunk_size.",
        "masks": "the same attention_mask.",
        "id": "999 is outside the vocabulary",
        "saving": "Save it before",
        "capture": "Measure it before",
    }
    for outcome in outcomes(folder, "refusals"):
        for name, words in expected.items():
            assert words in outcome["result"][name]


def test_what_cannot_be_sharded_is_refused_and_left_as_it_was():
    retrofitted = ours("standard")
    al.retrofit(retrofitted, block_size=2)
    for model, message in [(llama(), "got LlamaForCausalLM"), (retrofitted, "retrofitted"), (ours(), "torchrun")]:
        with pytest.raises(al.InputError, match=message):
            shard_prefill(model)
        assert any(weight.requires_grad for weight in model.parameters())
