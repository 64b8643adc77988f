"""Scores against log-likelihoods that are worked out here, one token at a time."""

import copy
import importlib
import json
import math
import random
import sys
from functools import partial

import architectures
import numpy as np
import pytest
import torch
import transformers
from oracles import gpt2, llama, ours
from scipy.stats import sem
from scoring.local_tasks import (
    QUESTIONS,
    TEXTS,
    as_bytes,
    greedy,
    loglikelihood,
    of_choice,
    small_tokenizer,
    write_task,
)

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.models import save_checkpoint
from attnres_lens.text import ByteTokenizer

pytestmark = pytest.mark.slow

CONTEXT, ROOMY = 24, 128


def tiny(residual="block", **config):
    return ours(residual, **{"n_layers": 1, "d_model": 16} | config).double()


def retrofitted():
    model = llama(num_hidden_layers=1).double()
    with torch.no_grad():
        for parameter in al.retrofit(model, block_size=1).parameters():
            parameter.normal_(std=0.5)
    return model


def score(scores, task, metric):
    chosen = scores.sel(task=task, metric=metric)
    return chosen["value"].item(), chosen["stderr"].item()


def right_choices(model, context, per_character=False):
    right = []
    for row in QUESTIONS:
        totals = np.array([of_choice(model, row, choice, context) for choice in range(3)])
        lengths = [len(choice) if per_character else 1 for choice in row["choices"]]
        right.append(np.argmax(totals / lengths) == row["answer"])
    return np.array(right, float)


def perplexity_of_endings(model, context, encode=as_bytes):
    return math.exp(-np.mean([of_choice(model, row, row["answer"], context, encode) for row in QUESTIONS]))


def bits_per_byte(model, context, encode=as_bytes, first=10):
    total = sum(loglikelihood(model, [first], encode(text), context) for text in TEXTS)
    return -total / len("".join(TEXTS).encode()) / math.log(2)


@pytest.fixture
def only_local_tasks(monkeypatch):
    """Listing the harness's own thousands of tasks takes longer than all of these tests."""
    from attnres_lens.scoring import harness_tasks

    manager = harness_tasks.TaskManager
    monkeypatch.setattr(harness_tasks, "TaskManager", lambda **given: manager(**given | {"include_defaults": False}))


def test_scores_of_bytes_with_texts_longer_than_the_context(tmp_path):
    model, tasks = tiny(), [write_task(tmp_path, kind) for kind in ("choice", "ending", "text")]
    with pytest.warns(al.LensWarning, match="context of 24 tokens.*3 of choice, 2 of ending"):
        scores = al.evaluate(model, tasks, max_length=CONTEXT, batch_size=5)
    for metric, per_character in [("acc", False), ("acc_norm", True)]:
        right = right_choices(model, CONTEXT, per_character)
        assert 0 < right.mean() < 1
        assert score(scores, "choice", metric) == pytest.approx((right.mean(), sem(right)))
    assert score(scores, "ending", "perplexity")[0] == pytest.approx(perplexity_of_endings(model, CONTEXT), rel=1e-9)
    assert score(scores, "text", "bits_per_byte")[0] == pytest.approx(bits_per_byte(model, CONTEXT), rel=1e-9)
    assert scores["n_cut"].values.tolist() == [3, 2, 2]
    assert scores["n_documents"].values.tolist() == [8, 8, 4]
    assert math.isnan(score(scores, "text", "acc")[0])


def test_an_answer_longer_than_the_context_is_scored_whole(tmp_path):
    model, row = tiny(), QUESTIONS[4] | {"answer": 1}
    with pytest.warns(al.LensWarning, match="1 of ending"):
        scores = al.evaluate(model, write_task(tmp_path, "ending", documents=[row]), max_length=10)
    value, stderr = score(scores, "ending", "perplexity")
    assert -math.log(value) == pytest.approx(of_choice(model, row, 1, 10), rel=1e-9)
    assert math.isnan(stderr)


@pytest.mark.parametrize("make", [retrofitted, lambda: gpt2(dropout=0.5, n_layer=1, n_positions=ROOMY).double()])
def test_a_transformers_model_with_no_tokenizer_reads_bytes_and_is_left_as_it_was(tmp_path, make):
    model = make().train()
    before, random_state = copy.deepcopy(model.state_dict()), (random.getstate(), torch.get_rng_state().tolist())
    scores = al.evaluate(model, write_task(tmp_path, "ending"))
    assert model.training and (random.getstate(), torch.get_rng_state().tolist()) == random_state
    torch.testing.assert_close(model.state_dict(), before, rtol=0, atol=0)
    assert scores["max_length"].item() == model.config.max_position_embeddings
    assert score(scores, "ending", "perplexity")[0] == pytest.approx(perplexity_of_endings(model.eval(), ROOMY), 1e-5)


def test_our_model_gets_no_start_token_since_train_shows_it_none(tmp_path):
    tokenizer, model = small_tokenizer(adds_bos=True), tiny(vocab_size=300)
    tasks = [write_task(tmp_path, kind) for kind in ("ending", "text")]
    scores = al.evaluate(model, tasks, tokenizer=tokenizer, max_length=ROOMY)
    encode = partial(tokenizer.encode, add_special_tokens=False)
    assert score(scores, "ending", "perplexity")[0] == pytest.approx(perplexity_of_endings(model, ROOMY, encode))
    assert score(scores, "text", "bits_per_byte")[0] == pytest.approx(bits_per_byte(model, ROOMY, encode, first=0))


@pytest.mark.parametrize("adds_bos", [False, True])
def test_a_hugging_face_model_scores_as_with_the_harness_own_adapter(tmp_path, monkeypatch, adds_bos):
    import lm_eval.evaluator
    from lm_eval.models.huggingface import HFLM

    model = llama(vocab_size=300, num_hidden_layers=1, max_position_embeddings=40, initializer_range=0.3).eval()
    model.tokenizer = small_tokenizer(adds_bos)
    # For whole texts, the harness's adapter scores the start token as if it were text.
    kinds = ["choice", "ending"] if adds_bos else ["choice", "ending", "text"]
    tasks = [str(write_task(tmp_path, kind, fewshot_split="test")) for kind in kinds[:2]]
    tasks += [str(write_task(tmp_path, kind, num_fewshot=0)) for kind in kinds[2:]]
    with pytest.warns(al.LensWarning, match="do not fit"):
        scores = al.evaluate(model, tasks, shots=2, limit=6)
    assert scores["shots"].values.tolist() == [2, 2, 0][: len(kinds)]

    monkeypatch.setattr(lm_eval.evaluator, "add_env_info", lambda results: None)
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    options = {"num_fewshot": 2, "limit": 6, "bootstrap_iters": 0}
    options["task_manager"] = lm_eval.tasks.TaskManager(include_defaults=False)
    theirs = lm_eval.simple_evaluate(HFLM(model, tokenizer=model.tokenizer, device="cpu"), tasks=tasks, **options)
    found = scores["value"].to_series().dropna().to_dict()
    assert len(found) == (4 if adds_bos else 7)
    assert found == pytest.approx(
        {(task, metric): theirs["results"][task][f"{metric},none"] for task, metric in found}, 1e-4
    )


class WithoutGenerate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.inner = tiny()

    def forward(self, ids):
        return self.inner(ids)


@pytest.mark.parametrize("make", [tiny, retrofitted, WithoutGenerate])
def test_written_answers_are_greedy_and_end_where_the_task_says(tmp_path, make):
    model, rows = make().eval(), QUESTIONS[1:3]
    written = [bytes(greedy(model, as_bytes(row["question"]), 40)).decode(errors="replace") for row in rows]
    stop = next(character for character in written[0][::-1] if written[0].index(character) > 0)
    documents = [row | {"written": text.partition(stop)[0]} for row, text in zip(rows, written, strict=True)]
    documents.append(rows[0] | {"written": "something else"})
    changes = {"generation_kwargs": {"until": [stop], "max_gen_toks": 40}, "doc_to_target": "written"}
    scores = al.evaluate(model, write_task(tmp_path, "writing", documents=documents, **changes), max_length=ROOMY)
    assert np.sign(scores["deviation"].values.ravel()).tolist() == [1, 1, -1]
    assert score(scores, "writing", "exact_match")[0] == pytest.approx(2 / 3)


def test_errors_of_perplexities_and_of_their_differences_agree_with_a_jackknife(tmp_path):
    chooser = random.Random(0)
    texts = ["".join(chooser.choices("ab cé", k=chooser.randint(2, 6))) for _ in range(40)]
    task = write_task(tmp_path, "text", documents=[{"text": text} for text in texts])
    models = {"standard": tiny("standard"), "block": tiny()}
    scores = {name: al.evaluate(model, task, max_length=ROOMY) for name, model in models.items()}
    sizes = np.array([len(text.encode()) for text in texts])
    without_one = {}
    for name, model in models.items():
        totals = np.array([loglikelihood(model, [10], as_bytes(text), ROOMY) for text in texts])
        without_one[name] = -(totals.sum() - totals) / (sizes.sum() - sizes)
    table = al.analysis.score_table(scores)["block"].droplevel(["task", "settings"])
    for metric, of_nats in [("bits_per_byte", lambda nats: nats / math.log(2)), ("byte_perplexity", np.exp)]:
        own, baseline = of_nats(without_one["block"]), of_nats(without_one["standard"])
        expected = [math.sqrt(39) * np.std(values) for values in (own, own - baseline)]
        assert table.loc[metric, ["stderr", "difference_stderr"]].tolist() == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("by_size", [True, False])
def test_a_group_has_one_score_whose_error_is_paired_too(tmp_path, only_local_tasks, by_size):
    write_task(tmp_path, "choice", "first", QUESTIONS[:3])
    write_task(tmp_path, "choice", "second", QUESTIONS[3:])
    mean = {"metric": "acc_norm", "weight_by_size": by_size}
    (tmp_path / "both.yaml").write_text(
        json.dumps({"group": "both", "task": ["first", "second"], "aggregate_metric_list": [mean]})
    )
    models = {"one": tiny(), "other": tiny(seed=3)}
    scores = {
        name: al.evaluate(model, "both", include_path=tmp_path, max_length=ROOMY) for name, model in models.items()
    }
    gains = right_choices(models["other"], ROOMY, True) - right_choices(models["one"], ROOMY, True)
    assert gains.any()
    weights = np.array([3 / 8, 5 / 8] if by_size else [0.5, 0.5])
    difference = weights @ [gains[:3].mean(), gains[3:].mean()]
    stderr = np.linalg.norm(weights * [sem(gains[:3]), sem(gains[3:])])
    table = al.analysis.score_table(scores)
    assert table.index.tolist() == [("both", "acc_norm", "0-shot, 8 documents")]
    assert table["other"][["difference", "difference_stderr"]].iloc[0].tolist() == pytest.approx([difference, stderr])


def test_other_shots_documents_wording_or_metrics_are_other_questions(tmp_path):
    task = write_task(tmp_path, "choice", fewshot_split="test")
    model = tiny()
    evaluate = partial(al.evaluate, max_length=2 * ROOMY, limit=2)
    same = [evaluate(model, task), evaluate(tiny(seed=1), task, batch_size=1, shots=0)]
    others = [evaluate(model, task, shots=1), evaluate(model, task, limit=3)]
    others.append(evaluate(model, write_task(tmp_path, "choice", doc_to_text="Q: {{question}}")))
    others.append(
        evaluate(
            model,
            write_task(
                tmp_path, "choice", metric_list=[{"metric": "acc", "aggregation": "nanmean"}, {"metric": "acc_norm"}]
            ),
        )
    )
    digests = [scores["digest"].item() for scores in same + others]
    assert digests[0] == digests[1] and len(set(digests)) == 5


def test_a_metric_that_is_no_mean_gets_its_error_by_resampling(tmp_path, capfd):
    model, rows = tiny(), QUESTIONS[:7]
    metrics = [{"metric": "perplexity", "aggregation": "median", "higher_is_better": True}]
    task = write_task(tmp_path, "ending", documents=rows, metric_list=metrics)
    scores = al.evaluate(model, task, max_length=ROOMY)
    totals = [of_choice(model, row, row["answer"], ROOMY) for row in rows]
    resampled = np.median(np.random.default_rng(0).choice(totals, (20_000, 7)), axis=1)
    value, stderr = score(scores, "ending", "perplexity")
    assert value == pytest.approx(np.median(totals)) and stderr == pytest.approx(resampled.std(), rel=0.15)
    assert scores["deviation"].isnull().all() and not capfd.readouterr().out


def diverged():
    model = tiny()
    model.head.weight.data[5] = math.nan
    return model


def bert(kind):
    sizes = {"vocab_size": 256, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    return kind(transformers.BertConfig(**sizes, intermediate_size=16, initializer_range=0.5))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (diverged, {}, "logits are NaN"),
        (lambda: bert(transformers.BertForMaskedLM), {}, "not one: it cannot generate"),
        (lambda: bert(transformers.BertLMHeadModel), {}, "a later token changes"),
        (lambda: torch.nn.Embedding(256, 8), {}, "gives no logits"),
        (lambda: tiny(vocab_size=300), {}, "no tokenizer"),
        (lambda: tiny(vocab_size=100), {"tokenizer": ByteTokenizer()}, "outside the vocabulary"),
        (gpt2, {}, "the model's context is 64"),
        (tiny, {"limit": 0.5}, "limit must be a whole number"),
        (lambda: "runs/checkpoint", {}, "al.load_model"),
    ],
)
def test_what_would_give_a_meaningless_score_is_refused(tmp_path, make, options, message):
    with pytest.raises(al.InputError, match=message):
        al.evaluate(make(), write_task(tmp_path, "choice"), max_length=ROOMY, **options)


def test_a_task_that_cannot_be_run_is_named(tmp_path, only_local_tasks):
    (tmp_path / "broken.yaml").write_text("task: [unclosed")
    lost = write_task(tmp_path, "choice", "lost")
    (tmp_path / "lost.jsonl").unlink()
    sampling = {"generation_kwargs": {"do_sample": True, "temperature": 1.0}, "doc_to_target": "question"}
    cases = [
        ("losr", "no task 'losr'. Closest: lost"),
        (tmp_path / "absent.yaml", "no task file at"),
        (tmp_path / "broken.yaml", "not a task of lm-evaluation-harness"),
        (lost, "data of .*lost.yaml is not within reach"),
        (write_task(tmp_path, "choice", "unsafe", unsafe_code=True), "runs code"),
        (write_task(tmp_path, "writing", **sampling), "only greedy"),
        ([], "at least one task"),
    ]
    for task, message in cases:
        with pytest.raises(al.LensError, match=message):
            al.evaluate(tiny(), task, max_length=ROOMY, include_path=tmp_path)


def test_the_command_says_what_to_install(monkeypatch, capsys):
    importlib.import_module("attnres_lens.cli.parsing")
    monkeypatch.setattr(sys, "path", [])
    monkeypatch.delitem(sys.modules, "lm_eval", raising=False)
    assert main(["evaluate", "nowhere", "--tasks", "hellaswag"]) == 2
    assert 'pip install "lm-eval' in capsys.readouterr().err


@pytest.mark.filterwarnings("default::attnres_lens.LensWarning")
def test_the_command_warns_of_a_checkpoint_whose_context_is_unknown(tmp_path, capsys):
    model = tiny()
    checkpoint = save_checkpoint(model, tmp_path / "model")
    assert main(["evaluate", str(checkpoint), "--tasks", str(write_task(tmp_path, "choice"))]) == 0
    printed, right = capsys.readouterr(), right_choices(model, ROOMY)
    assert f"choice acc {right.mean():.2f} ± {sem(right):.2f} 0-shot, 8 documents" in " ".join(printed.out.split())
    assert "states no context" in printed.err


@pytest.mark.filterwarnings("default::attnres_lens.LensWarning")
@pytest.mark.parametrize("has_tokenizer", [False, True])
def test_the_command_reads_text_as_train_did_and_stores_the_scores(tmp_path, monkeypatch, capsys, has_tokenizer):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "corpus.txt").write_text(" ".join(TEXTS) * 20, "utf-8")
    tokenizer = small_tokenizer(adds_bos=True)
    tokenizer.save_pretrained("tokenizer")
    training = ["train", "corpus.txt", "--steps=2", "--n-layers=1", "--d-model=16", "--seq-len=16", "--batch-size=2"]
    assert (
        main([*training, "--checkpoint-every=1", "--out=runs/a.zarr", *["--tokenizer=tokenizer"] * has_tokenizer]) == 0
    )
    model = al.load_model("runs/a.checkpoints/checkpoint-2")
    reading = (partial(tokenizer.encode, add_special_tokens=False), 0) if has_tokenizer else ()
    expected = bits_per_byte(model, 16, *reading)

    command = ["evaluate", "runs/a.checkpoints", "--tasks", str(write_task(tmp_path, "text"))]
    assert main(command) == 0 and "context 16" in capsys.readouterr().out
    assert main([*command, "--run", "runs/a.zarr"]) == 0 and "Stored at step 2" in capsys.readouterr().out
    stored = al.analysis.score_table(al.open_runs("runs"))["a"].xs("bits_per_byte", level="metric").iloc[0]
    assert stored[["value", "step"]].tolist() == pytest.approx([expected, 2], rel=1e-5)

    assert main([*command, "--run", "runs/a.zarr"]) == 2
    printed = capsys.readouterr()
    assert "--replace" in printed.err and "bits_per_byte" not in printed.out
    assert main([*command, "--run", "runs/a.zarr", "--dtype", "bfloat16"]) == 2
    printed = capsys.readouterr()
    assert "in the same dtype" in printed.err and "bits_per_byte" not in printed.out


@pytest.fixture
def evaluate_into_run(tmp_path):
    """Return a function that scores a tiny model into its run by the command, and gives the exit status."""
    model = tiny()
    checkpoint = save_checkpoint(model, tmp_path / "model")
    run = al.save_run({0: al.capture(model, "Some text.")}, tmp_path / "run.zarr")
    command = ["evaluate", checkpoint, "--run", run, "--max-length", ROOMY, "--tasks"]
    return lambda *arguments: main([str(argument) for argument in (*command, *arguments)])


@pytest.mark.parametrize("kind", ["choice", "ending", "text", "writing", "group"])
def test_stored_questions_are_refused_before_the_model_answers_any(
    tmp_path, monkeypatch, capsys, only_local_tasks, evaluate_into_run, kind
):
    if kind == "group":
        write_task(tmp_path, "choice")
        group = {"group": "group", "task": ["choice"], "aggregate_metric_list": [{"metric": "acc"}]}
        (tmp_path / "group.yaml").write_text(json.dumps(group))
        arguments = ["group", "--include-path", tmp_path, "--shots", 2]
    elif kind == "writing":
        rows = [row | {"written": "no"} for row in QUESTIONS[:2]]
        arguments = [write_task(tmp_path, kind, documents=rows, generation_kwargs={"max_gen_toks": 2})]
    else:
        arguments = [write_task(tmp_path, kind)]
    assert evaluate_into_run(*arguments) == 0
    monkeypatch.setattr(al, "evaluate", lambda *_, **__: pytest.fail("The model was scored."))
    assert evaluate_into_run(*arguments) == 2
    assert f"has scores of {kind} at step 0 already" in capsys.readouterr().err


def test_other_questions_of_a_stored_task_need_no_replace(tmp_path, evaluate_into_run):
    task = write_task(tmp_path, "choice")
    for options in ([], ["--limit", 4], ["--shots", 1], ["--replace"]):
        assert evaluate_into_run(task, *options) == 0
    assert evaluate_into_run(write_task(tmp_path, "choice", doc_to_text="Q: {{question}}")) == 0
    assert sum(name.startswith("scores-choice") for name in al.open_run(tmp_path / "run.zarr").children) == 4


def test_a_task_that_fails_on_blank_answers_is_scored_and_its_stored_scores_are_kept(
    tmp_path, monkeypatch, capsys, evaluate_into_run
):
    monkeypatch.setattr("attnres_lens.scoring.rehearsal.BlankAnswers.loglikelihood", lambda *_: 1 / 0)
    task = write_task(tmp_path, "choice")
    assert [evaluate_into_run(task, "--limit", limit) for limit in (4, 5, 5)] == [0, 0, 2]
    assert "--replace" in capsys.readouterr().err


@pytest.mark.filterwarnings("default::attnres_lens.LensWarning")
def test_a_checkpoint_of_another_architecture_is_scored_on_bytes(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(architectures.command(architectures.KIMI | {"vocab_size": 300}, "--out=runs/kimi.zarr")) == 0
    task = str(write_task(tmp_path, "text", documents=[{"text": "Öl für 猫, and a dog."}, {"text": "So."}]))
    assert main(["evaluate", "runs/kimi.checkpoints", "--tasks", task, "--run", "runs/kimi.zarr"]) == 0
    model = al.load_model("runs/kimi.checkpoints/checkpoint-4")
    texts = [as_bytes("Öl für 猫, and a dog."), as_bytes("So.")]
    nats = -sum(loglikelihood(model, [10], text, 16) for text in texts) / sum(map(len, texts))
    stored = al.analysis.score_table(al.open_runs("runs"))["kimi"].xs("bits_per_byte", level="metric").iloc[0]
    assert stored[["value", "step"]].tolist() == pytest.approx([nats / math.log(2), 4], rel=1e-5)


def test_a_checkpoint_of_an_architecture_reads_and_writes_as_it_was_trained_without_its_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tokenizer = small_tokenizer(adds_bos=True)
    tokenizer.save_pretrained("tokenizer")
    assert main(architectures.command(architectures.LLAMA, "--tokenizer=tokenizer", "--steps=1", "--out=a.zarr")) == 0
    model = al.load_model("a.checkpoints/checkpoint-1")
    assert model.generation_config.eos_token_id == 0  # Llama's own is 2, which is "!" here
    expected = bits_per_byte(model, 16, partial(tokenizer.encode, add_special_tokens=False), 0)
    scores = al.evaluate(model, write_task(tmp_path, "text"))
    assert score(scores, "text", "bits_per_byte")[0] == pytest.approx(expected, rel=1e-5)
    with pytest.raises(al.NotFoundError, match=r"such as a\.checkpoints.checkpoint-1"):
        al.load_model("a.checkpoints")


@pytest.mark.parametrize("setting", ["doc_to_text", "doc_to_target"])
def test_a_misspelt_column_is_reported(tmp_path, setting):
    with pytest.warns(al.LensWarning, match=f"{setting} of ending is 'questoin'.*question, choices, answer"):
        al.evaluate(tiny(), write_task(tmp_path, "ending", **{setting: "questoin"}), max_length=ROOMY, limit=2)


def test_two_tasks_of_one_name_and_too_many_shots_are_refused(tmp_path):
    task = write_task(tmp_path, "choice", fewshot_split="test")
    with pytest.raises(al.InputError, match="are both the task 'choice'"):
        al.evaluate(tiny(), [task, write_task(tmp_path, "choice", "copy", task="choice")], max_length=ROOMY)
    with pytest.raises(al.InputError, match="at most 7 shots; got 8"):
        al.evaluate(tiny(), task, shots=8, max_length=ROOMY)
    assert al.evaluate(tiny(), task, shots=7, limit=1, max_length=512)["shots"].item() == 7
