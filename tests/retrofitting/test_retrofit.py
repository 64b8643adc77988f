import copy
import io

import numpy as np
import pytest
import torch
import transformers
from oracles import assert_same_weights, gpt2, hooks_on, next_token_loss, ours, tokens
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint
from zoo.families import FAMILIES
from zoo.ports import make_port

import attnres_lens as al
from attnres_lens.cli.measuring import DEFAULT_TEXT

pytestmark = pytest.mark.slow


def with_random_queries(model, block_size=2):
    handle = al.retrofit(model, block_size)
    for parameter in handle.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    return handle


def by_hand(model, handle, ids, size):
    """GPT-2's own modules, copied before the retrofit, in the paper's loop."""
    body = model.transformer
    sources = [body.wte(ids) + body.wpe.weight[: ids.shape[1]]]
    steps = [step for layer in body.h for step in ((layer.ln_1, layer.attn), (layer.ln_2, layer.mlp))]
    for (norm, sublayer), reader in zip([*steps, (body.ln_f, model.lm_head)], handle.depth.readers, strict=True):
        blocks = torch.stack([sources[0], *(sum(sources[at : at + size]) for at in range(1, len(sources), size))])
        alpha = (F.rms_norm(blocks, [48], reader.key_gain, 1e-6) @ reader.query).softmax(0)
        h = (alpha[..., None] * blocks).sum(0)
        output = sublayer(F.layer_norm(h, [48], norm.weight, norm.bias, norm.eps / len(blocks) ** 2))
        sources.append(output[0] if isinstance(output, tuple) else output)
    return sources[-1], alpha


def gradients(model, *losses):
    model.zero_grad()
    sum(losses).backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters()}


@pytest.mark.parametrize("block_size", [1, 3])
def test_it_is_the_papers_model_and_reports_its_alpha(block_size):
    model = gpt2().double()
    original = copy.deepcopy(model)
    handle = with_random_queries(model, block_size)
    logits, alpha = by_hand(original, handle, tokens(), block_size)
    torch.testing.assert_close(model(tokens()).logits, logits, rtol=0, atol=1e-12)
    actual, expected = (
        torch.autograd.grad(output.sin().sum(), list(handle.parameters()))
        for output in (model(tokens()).logits, logits)
    )
    torch.testing.assert_close(actual, expected)
    record = al.capture(model, tokens())
    np.testing.assert_allclose(record["alpha"].sel(reader="final"), alpha.detach().mean((1, 2)), rtol=1e-9)
    assert record["unexplained"].max() < 1e-9
    report = al.audit(model, tokens())
    assert (report.block_size, report.departures) == (block_size, ())


@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "phi", "opt", "bloom", "gemma2", "mixtral", "gptj"])
def test_other_families_keep_their_function_and_are_explained(family, block_size):
    model, ids = FAMILIES[family].make(random_gains=True)
    before = model(ids).logits
    handle = al.retrofit(model, block_size)
    torch.testing.assert_close(model(ids).logits, before, rtol=0, atol=1e-5)
    alpha = al.capture(model, ids)["alpha"]
    np.testing.assert_allclose((alpha * alpha["n_visible"]).mean("block"), 1, rtol=1e-5)
    for parameter in handle.parameters():
        torch.nn.init.normal_(parameter, std=0.4)
    record = al.capture(model, ids)
    assert record["unexplained"].max() < 1e-5
    np.testing.assert_allclose(record["alpha"].sum("block"), 1, rtol=1e-5)
    assert (model(ids).logits - before).abs().max() > 1e-2


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: FAMILIES["olmo2"].make()[0], "not PreNorm"),
        (lambda: FAMILIES["granite"].make()[0], "not a plain sum, but 'scaled'"),
        (lambda: ours("block"), "not a plain sum, but 'block'"),
        (lambda: make_port(), "not a plain sum"),
    ],
)
def test_a_model_that_would_change_is_refused_and_left_alone(make, reason):
    model = make()
    twin = copy.deepcopy(model)
    with pytest.raises(al.InputError, match=reason):
        al.retrofit(model)
    assert_same_weights(model, twin)
    assert hooks_on(model) == []


def test_a_change_to_the_stream_that_only_the_real_weights_show_is_refused():
    model = gpt2().eval()

    def only_when_small(module, args):  # the stand-in weights of a trace are larger
        return (args[0] + 0.05 * args[0].roll(1, -1) * (args[0].std() < 0.1), *args[1:])

    model.transformer.h[1].register_forward_pre_hook(only_when_small)
    with pytest.raises(al.InputError, match="its output changed"):
        al.retrofit(model)
    assert len(hooks_on(model)) == 1 and not hasattr(model.config, "attnres_retrofit")


def test_generation_with_a_cache_equals_the_forward_pass():
    model = gpt2().double().eval()
    with_random_queries(model)
    options = {"use_cache": True, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made = model.generate(tokens(), min_new_tokens=4, max_new_tokens=4, **options)
    torch.testing.assert_close(torch.stack(made.logits, 1), model(made.sequences).logits[:, 4:-1].float())


@pytest.mark.parametrize("block_size", [1, 3])
@pytest.mark.parametrize("family", ["llama", "gpt_neox", "phi", "opt", "gptj"])
def test_decoding_equals_the_forward_pass_in_sequential_and_parallel_layers(family, block_size):
    """GPT-NeoX reads twice before it writes twice. Phi and GPT-J have one reader for two sources."""
    model, ids = FAMILIES[family].make(random_gains=True)
    with_random_queries(model.eval(), block_size)
    options = {"use_cache": True, "output_logits": True, "return_dict_in_generate": True, "pad_token_id": 0}
    made = model.generate(ids[:, :1], attention_mask=torch.ones_like(ids[:, :1]), max_new_tokens=4, **options)
    mask = torch.ones_like(made.sequences)
    expected = model(made.sequences, attention_mask=mask).logits[:, :-1]
    torch.testing.assert_close(torch.stack(made.logits, 1), expected, rtol=0, atol=1e-5)


def test_decoding_keeps_the_precision_of_a_stream_that_is_finer_than_the_queries():
    model = gpt2().double().eval()
    with_random_queries(model).float()
    with torch.no_grad():
        decoded = model(tokens()[:, :1]).logits
    torch.testing.assert_close(decoded, model(tokens()).logits[:, :1], rtol=0, atol=1e-12)


@pytest.mark.filterwarnings("ignore:The .grad attribute")  # dynamo's own, at a graph break
@pytest.mark.parametrize("how", ["layers", "whole model", "compiled"])
def test_checkpointing_keeps_every_gradient_of_two_passes_in_one_backward(how):
    model = gpt2(dropout=0.1).train()
    with_random_queries(model)
    batches = [tokens(seed=1), tokens(seed=2)]
    torch.manual_seed(1)
    expected = gradients(model, *(next_token_loss(model, ids) for ids in batches))
    run = model
    if how == "whole model":
        run = lambda ids: checkpoint(lambda: model(ids).logits, use_reentrant=False)  # noqa: E731
    else:
        model.activation_checkpointing_enable({"use_reentrant": False})
        run = torch.compile(model, backend="eager") if how == "compiled" else model
    torch.manual_seed(1)
    torch.testing.assert_close(gradients(model, *(next_token_loss(run, ids) for ids in batches)), expected)


def test_reentrant_checkpointing_is_refused_by_name():
    model = gpt2().train()
    al.retrofit(model)
    model.activation_checkpointing_enable({"use_reentrant": True})
    with pytest.raises(al.InputError, match="use_reentrant=False"):
        model(tokens())


def test_queries_are_saved_and_loaded_and_it_is_undone(tmp_path):
    model = gpt2().eval()
    original, other = copy.deepcopy(model), copy.deepcopy(model)
    handle = with_random_queries(model)
    expected = model(tokens()).logits
    path = handle.save(tmp_path / "queries.safetensors")
    with pytest.raises(al.InputError, match="block_size 2; this has 3"):
        al.retrofit(copy.deepcopy(other), 3).load(path)
    with pytest.raises(al.OccupiedError):
        handle.save(path)
    with pytest.raises(al.InputError, match="already"):
        al.retrofit(model)
    al.retrofit(other, 2).load(path)
    torch.save(model, pickled := io.BytesIO())
    copies = [other, copy.deepcopy(model), torch.load(io.BytesIO(pickled.getvalue()), weights_only=False)]

    handle.remove()
    assert torch.equal(model(tokens()).logits, original(tokens()).logits)
    assert model.state_dict().keys() == original.state_dict().keys()
    assert model.config.to_dict() == original.config.to_dict()
    assert hooks_on(model) == [] and "alpha" not in al.capture(model, tokens())
    for twin in copies:
        torch.testing.assert_close(twin(tokens()).logits, expected)
        twin.attnres_retrofit.remove()
        torch.testing.assert_close(twin(tokens()).logits, original(tokens()).logits)


@pytest.mark.parametrize("shard_size", ["1GB", "20KB"])
def test_trainer_tunes_the_queries_and_its_saved_model_loads_with_them(tmp_path, shard_size):
    model = gpt2().requires_grad_(False)
    al.retrofit(model, 2)
    settings = {"max_steps": 4, "learning_rate": 0.05, "use_cpu": True, "save_strategy": "no", "report_to": []}
    rows = [{"input_ids": row, "labels": row} for row in tokens(8, 6)]
    callback = al.TrainerCallback(tmp_path / "run.zarr", every=3)
    args = transformers.TrainingArguments(tmp_path, disable_tqdm=True, **settings)
    transformers.Trainer(model, args, train_dataset=rows, callbacks=[callback]).train()
    alpha = al.open_run(tmp_path / "run.zarr")["depth"]["alpha"].sel(reader="final")
    np.testing.assert_allclose(alpha[0], 1 / 3, rtol=1e-6)
    assert abs(alpha[-1] - 1 / 3).max() > 0.05

    model.eval().save_pretrained(tmp_path / "saved", max_shard_size=shard_size)
    torch.testing.assert_close(al.load_model(tmp_path / "saved")(tokens()).logits, model(tokens()).logits)


@pytest.mark.parametrize("name", ["openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M"])
def test_pretrained_models_keep_their_loss(pretrained, name):
    model = pretrained(name).float()
    ids = torch.tensor([model.tokenizer.encode(DEFAULT_TEXT)])
    with torch.no_grad():
        before = next_token_loss(model, ids)
        al.retrofit(model, block_size=4)
        assert float(next_token_loss(model, ids)) == pytest.approx(float(before), abs=1e-4)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_queries_and_gains_train_in_a_half_precision_model(dtype):
    model = gpt2().to(dtype).requires_grad_(False)
    handle = al.retrofit(model, 2)
    optimizer = torch.optim.AdamW(handle.parameters(), 1e-3)
    for _ in range(4):
        next_token_loss(model, tokens()).backward()
        optimizer.step()
    assert 1e-3 < (handle.depth.readers[-1].key_gain - 1).abs().max() < 1e-2


def test_a_folder_that_lost_its_queries_loads_plain_and_a_retrofitted_body_loads_whole(tmp_path):
    model = gpt2().eval()
    plain = model(tokens()).logits
    with_random_queries(model.transformer)
    model.save_pretrained(tmp_path / "body")
    torch.testing.assert_close(al.load_model(tmp_path / "body")(tokens()).logits, model(tokens()).logits)
    type(model).from_pretrained(tmp_path / "body").save_pretrained(tmp_path / "dropped")
    with pytest.warns(al.LensWarning, match="loaded plain"):
        torch.testing.assert_close(al.load_model(tmp_path / "dropped")(tokens()).logits, plain)
