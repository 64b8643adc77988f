"""Files become the ids that they hold, however they were saved."""

import gc
import gzip
import json
import pickle
import tracemalloc

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import attnres_lens as al
from attnres_lens.cli import main
from attnres_lens.training import data
from attnres_lens.training.config import DataConfig
from attnres_lens.training.data import Corpus

DOCUMENTS = ["Ünïcode, 中文 and 🙂.\nA second line.", "One\u2028line, for JSON.", "The end of it all."]
TINY = ["--steps=2", "--n-layers=1", "--d-model=16", "--seq-len=4", "--batch-size=2", "--device=cpu"]


def ids_of(path, **config):
    return Corpus.read(path, DataConfig(**config)).tokens.read().tolist()


@pytest.fixture(scope="module")
def bpe(tmp_path_factory):
    """The folder of a small byte-level BPE tokenizer, and the library's own object."""
    core = tokenizers.ByteLevelBPETokenizer()
    core.train_from_iterator(DOCUMENTS * 3, vocab_size=300, special_tokens=["<end>"], show_progress=False)
    folder = tmp_path_factory.mktemp("tokenizer")
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer.from_str(core.to_str()), eos_token="<end>"
    )
    wrapped.save_pretrained(folder)
    return str(folder), core


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r\n  \r\n"])
def test_json_lines_are_read_as_people_save_them(tmp_path, encoding, ending):
    lines = [json.dumps({"id": n, "body": text}, ensure_ascii=n == 0) + ending for n, text in enumerate(DOCUMENTS)]
    path = tmp_path / "my [data] #1.JSONL"
    path.write_bytes("".join(lines).encode(encoding))
    assert bytes(ids_of(path, field="body")) == "\n".join(DOCUMENTS).encode()


@pytest.mark.parametrize("indent", [None, 2])
def test_a_folder_of_json_files_gives_their_texts(tmp_path, indent):
    for number, document in enumerate(DOCUMENTS):
        (tmp_path / f"{number}.json").write_text(json.dumps({"id": number, "text": document}, indent=indent))
    assert bytes(ids_of(tmp_path)) == "\n".join(DOCUMENTS).encode()


def test_a_json_file_that_describes_json_lines_is_left_out(tmp_path):
    (tmp_path / "train.jsonl").write_text(json.dumps({"text": DOCUMENTS[0]}))
    (tmp_path / "info.json").write_text('{"rows": 1}')
    with pytest.warns(al.LensWarning, match=r"mostly JSON Lines: info\.json"):
        assert bytes(ids_of(tmp_path)) == DOCUMENTS[0].encode()


def word_like_ids(vocabulary, count=5000):
    """As in real text, low ids are the frequent ones."""
    return (vocabulary ** np.random.default_rng(0).random(count)).astype(np.int64) - 1


@pytest.mark.parametrize("token_dtype", [None, "uint16"])
def test_a_bin_file_from_np_save_is_read_by_its_header(tmp_path, token_dtype):
    ids = word_like_ids(128_000).astype(np.uint32)
    with (tmp_path / "ids.bin").open("wb") as file:
        np.save(file, ids)
    assert ids_of(tmp_path / "ids.bin", token_dtype=token_dtype) == ids.tolist()


@pytest.mark.parametrize(
    ("vocabulary", "written_as", "misread_as"),
    [
        (128_000, "uint32", "uint16"),
        (262_000, "int32", "uint16"),
        (128_000, "int64", "uint16"),
        (50_257, "uint16", "uint8"),
        (256, "uint8", None),
    ],
)
def test_ids_are_read_in_their_own_width_and_no_narrower(tmp_path, vocabulary, written_as, misread_as):
    ids = word_like_ids(vocabulary)
    for count in (64, len(ids)):
        ids[:count].astype(written_as).tofile(tmp_path / "ids.bin")
        assert ids_of(tmp_path / "ids.bin", token_dtype=written_as) == ids[:count].tolist()
    if misread_as:
        with pytest.raises(al.InputError, match="a wider --token-dtype"):
            ids_of(tmp_path / "ids.bin", token_dtype=misread_as)


@pytest.mark.slow
def test_a_tokenizer_gives_its_own_ids_with_end_of_text_between_documents(tmp_path, bpe):
    folder, core = bpe
    path = tmp_path / "data.jsonl"
    path.write_text("\n".join(json.dumps({"text": text}) for text in DOCUMENTS))
    first, second, third = (core.encode(text).ids for text in DOCUMENTS)
    end = core.token_to_id("<end>")
    assert ids_of(path, tokenizer=folder) == [*first, end, *second, end, *third]

    assert main(["train", str(path), f"--tokenizer={folder}", f"--out={tmp_path}/run.zarr", *TINY]) == 0
    run = al.open_run(tmp_path / "run.zarr")
    assert run.attrs["config"]["vocab_size"] == core.get_vocab_size() > 256
    assert float(run["scalars"]["held_out_loss"][0]) == pytest.approx(np.log(core.get_vocab_size()), abs=0.1)


def test_long_text_is_tokenised_in_pieces_to_the_same_ids(tmp_path, bpe, monkeypatch):
    monkeypatch.setattr(data, "PIECE", 40)
    text = " ".join(DOCUMENTS * 9)
    path = tmp_path / "long.txt"
    path.write_text(text, encoding="utf-8")
    assert ids_of(path, tokenizer=bpe[0]) == bpe[1].encode(text).ids
    path.write_text("中" * 500, encoding="utf-8")
    assert bytes(ids_of(path)).decode() == "中" * 500


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """0 to 999, over files of every kind."""
    folder = tmp_path_factory.mktemp("shards")
    np.arange(300, dtype="<u2").tofile(folder / "a.bin")
    np.save(folder / "b.npy", np.arange(300, 900, dtype=">i4").reshape(20, 30))
    (folder / "c.bin").touch()
    header = np.array([20240520, 1, 100, *[0] * 253], "<i4")
    (folder / "d.bin").write_bytes(header.tobytes() + np.arange(900, 1000, dtype="<u2").tobytes())
    (folder / "e.bin").symlink_to(folder / "a.bin")
    (folder / "README.md").write_text("How these were made.")
    with pytest.warns(al.LensWarning, match=r"mostly token files: README\.md"):
        return Corpus.read(folder, DataConfig(token_dtype="uint16"))


@given(st.integers(0, 999), st.integers(1, 1000))
def test_token_files_follow_each_other(shards, start, length):
    assert len(shards.tokens) == 1000 and shards.largest_id == 999
    assert shards.tokens[start : start + length].read().tolist() == list(range(start, min(1000, start + length)))


@pytest.mark.slow
@pytest.mark.parametrize(("seq_len", "first_held"), [(8, 950), (99, 900)])
def test_training_reaches_every_token_but_the_held_out_ones(shards, seq_len, first_held):
    training, held = shards.split(seq_len)
    windows = training.random_windows(8000, seq_len + 1, seed=0, step=0)
    assert (np.diff(windows) == 1).all()
    assert np.unique(windows).tolist() == list(range(first_held))
    scored = held.spread_windows(64, seq_len + 1).ravel()
    assert scored.min() == first_held and scored.max() == 999 and len(set(scored)) == len(scored)


@pytest.mark.slow
def test_a_corpus_is_never_held_in_memory(tmp_path):
    np.save(tmp_path / "ids.npy", np.ones(20_000_000, np.uint8))
    (tmp_path / "one-line.txt").write_text("word " * 4_000_000)
    for name in ("ids.npy", "one-line.txt"):
        tracemalloc.start()
        Corpus.read(tmp_path / name).split(64)[0].random_windows(16, 65, 0, 0)
        _, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert peak < 3_000_000, name
    gc.collect()  # a temporary file left open would warn here


def saved(array):
    return lambda path: np.save(path, array)


def saved_twice(path):
    with path.open("wb") as file:
        np.save(file, np.arange(99))
        np.save(file, np.arange(99))


def saved_by_torch(**options):
    return lambda path: torch.save(torch.arange(99), path, **options)


def written(content):
    return lambda path: path.write_bytes(content)


@pytest.mark.parametrize(
    ("name", "make", "options", "message"),
    [
        ("a.txt", written(b""), [], "has 0 tokens"),
        ("a.txt", written(b"fine\ncaf\xe9\n"), [], "line 2: byte 0xe9"),
        ("a.txt", written(b"long enough text"), ["--tokenizer=./nowhere"], "no tokenizer"),
        ("a.jsonl", written(b'{"text": "a"}\n\n{"text": "b'), [], "Line 3 of a.jsonl is not JSON"),
        ("a.jsonl", written(b'{"content": "a"}'), [], "only ['content']"),
        ("a.jsonl", written(b'{"text": null}'), [], "null under 'text'"),
        ("a.jsonl", written(rb'{"text": "\ud83d"}'), [], "surrogate"),
        ("a.json", written(b'[{"text": "a"}]'), [], "not a JSON object"),
        ("a.bin", written(bytes(range(100))), [], "Pass --token-dtype"),
        ("a.bin", written(bytes(101)), ["--token-dtype=uint16"], "no whole number of uint16"),
        ("a.bin", written(np.arange(99, dtype="<u4").tobytes()), ["--token-dtype=uint16"], "a wider --token-dtype"),
        ("a.bin", written(np.array([20240520, 1, 99], "<i4").tobytes()), [], "promises 99 tokens"),
        ("a.npy", saved(np.arange(257)), [], "id 256, outside the vocabulary of 256"),
        ("a.npy", saved(np.array([5, -100] * 20)), [], "id -100"),
        ("a.npy", saved(np.ones(99)), [], "holds float64"),
        ("a.npy", saved(np.array([[1], [1, 2]], object)), [], "plain numbers"),
        ("a.npy", saved(np.ones((9, 9), int, order="F")), [], "by columns"),
        ("a.json", written(b'[\n  {"text": "a"}\n]'), [], "is a list"),
        ("a.json", written(b'{\n  "text": "a'), [], "object from line 1 of a.json is not JSON"),
        ("a.jsonl.gz", written(gzip.compress(b'{"text": "a"}')), [], "it is a compressed file"),
        ("a.pt", saved_by_torch(), [], "as torch.save"),
        ("a.bin", saved_by_torch(), ["--token-dtype=uint16"], "as torch.save"),
        ("a.bin", saved_by_torch(_use_new_zipfile_serialization=False), ["--token-dtype=uint8"], "a pickle"),
        ("a.bin", written(pickle.dumps(list(range(99)))), ["--token-dtype=uint8"], "a pickle"),
        ("a.dat", written(np.arange(65, 165, dtype="<u2").tobytes()), [], "NUL bytes"),
        ("a.npy", saved_twice, [], "goes on after its first array"),
        ("a.npy", written(b""), [], "not a whole .npy"),
    ],
)
def test_bad_data_is_one_line_and_leaves_no_run(tmp_path, monkeypatch, capsys, name, make, options, message):
    monkeypatch.chdir(tmp_path)
    make(tmp_path / name)
    assert main(["train", name, "--out=run.zarr", *TINY, *options]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line
    assert [path.name for path in tmp_path.iterdir()] == [name]
