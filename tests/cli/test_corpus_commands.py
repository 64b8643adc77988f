"""A corpus on the command line, in a series of checkpoints, and in the report."""

import io
import json

import numpy as np
import pandas as pd
import pytest
from oracles import assert_same_record, last_record, ours, tokens

import attnres_lens as al
from attnres_lens.cli import main

pytestmark = pytest.mark.slow

TEXTS = ["One day.", "It rained,\nand then it stopped.", "Né?"]
IDS = tokens(3, 12).numpy()
MODELS = """
import transformers
from oracles import ours
from zoo.families import tiny

small = lambda: ours(n_layers=2)
other = lambda: ours(n_layers=2, seed=1)
t5 = tiny("t5", transformers.AutoModelForSeq2SeqLM, d_ff=48, num_decoder_layers=2, decoder_start_token_id=0)
"""


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "corpus_models.py").write_text(MODELS)
    (tmp_path / "texts").mkdir()
    (tmp_path / "nothing").mkdir()
    for number, text in enumerate([*TEXTS, ""]):
        (tmp_path / "texts" / f"{number}.txt").write_text(text, encoding="utf-8-sig", newline="\r\n")
    (tmp_path / "one.txt").write_text("\n \n\n".join(TEXTS) + "\n", encoding="utf-16")
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in TEXTS))
    np.save(tmp_path / "rows.npy", IDS.reshape(4, 9))
    IDS.astype("<u2").tofile(tmp_path / "ids.bin")


def capture(*flags):
    return main(["capture", "corpus_models:small", "--out", "run.zarr", "--batch-size", "2", *flags])


@pytest.mark.parametrize(
    ("flags", "documents"),
    [
        (["texts"], TEXTS),
        (["one.txt"], TEXTS),
        (["rows.jsonl", "--field", "body"], TEXTS),
        (["rows.npy"], IDS.reshape(4, 9)),
        (["ids.bin", "--token-dtype", "uint16"], IDS),
    ],
    ids=lambda value: str(value[0])[:10],
)
def test_each_format_gives_the_record_of_its_documents(flags, documents, capsys):
    assert capture("--max-length", "12", "--corpus", *flags) == 0
    expected = al.capture(ours(n_layers=2), documents, max_length=12)
    assert_same_record(
        last_record("run.zarr"), expected, ("output_rms", "contribution_low", "position_input_rms", "loss")
    )
    assert ("3 documents (1 cut to 12 tokens)" in capsys.readouterr().out) == (documents is TEXTS)


@pytest.mark.parametrize(
    ("flags", "message"),
    [(["nothing"], "corpus is empty"), (["absent"], "no file or folder"), (["texts", "--text", "A."], "not both")],
)
def test_a_bad_corpus_gets_a_message_and_leaves_no_run(flags, message, capsys, tmp_path):
    assert capture("--corpus", *flags) == 2
    assert message in capsys.readouterr().err and not (tmp_path / "run.zarr").exists()


def test_a_series_reads_an_iterator_once_and_is_continued_only_on_the_same_corpus():
    names = ["corpus_models:small", "corpus_models:other"]
    al.capture_checkpoints(names, iter(TEXTS), "run.zarr", batch_size=2)
    assert_same_record(last_record("run.zarr"), al.capture(ours(n_layers=2, seed=1), TEXTS))
    al.capture_checkpoints(names, iter(TEXTS), "run.zarr", batch_size=3)
    with pytest.raises(al.OccupiedError, match="another input"):
        al.capture_checkpoints(names, iter(TEXTS[:2]), "run.zarr")


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_the_stack_can_be_chosen(capsys):
    flags = ["corpus_models:t5", "--stack", "encoder", "--tokenizer", "bytes", "--text", "Some text."]
    assert main(["capture", *flags, "--out", "run.zarr"]) == 0
    assert al.open_run("run.zarr").attrs["stack"] == "encoder"
    capsys.readouterr()
    assert main(["audit", *flags, "--show-wiring"]) == 0
    assert "stack='encoder'" in capsys.readouterr().out


def test_the_report_shows_the_use_of_depth_and_later_effects_and_a_table_keeps_a_row_per_edit():
    model = ours(n_layers=2)
    result = al.ablate(model, iter(TEXTS), max_length=12)
    al.save_ablation(result, al.save_run({0: al.capture(model, iter(TEXTS), max_length=12)}, "run.zarr"))
    page = al.reporting.report(al.open_run("run.zarr"), "report.html").read_text(encoding="utf-8")
    assert all(text in page for text in ("Use of depth", "Effect on later sources", "1 of the 3 documents were cut"))
    rows = [len(pd.read_csv(io.StringIO(al.reporting.to_csv(part)))) for part in (result, result["output_change"])]
    assert rows == [5, 25]
