"""Runs at URLs keep the promises of runs on a disk, and no credential gets out."""

import traceback
import uuid
from pathlib import Path

import fsspec
import pytest
import xarray as xr
from fsspec.implementations.local import LocalFileSystem
from store.planted import record
from store.stores import PASSWORD, TOKEN, Vault, new_folder

import attnres_lens as al
from attnres_lens.hooks.recording import retrying_writer
from attnres_lens.hooks.recording.retrying_writer import RetryingWriter
from attnres_lens.store import RunWriter, lease, local_path, run_location
from attnres_lens.store.credentials import without_login

MEMORY = fsspec.filesystem("memory")


@pytest.fixture
def folder():
    return f"memory://{uuid.uuid4().hex}/runs [1]"


@pytest.fixture
def short_lease(monkeypatch):
    monkeypatch.setattr(lease, "RENEW_SECONDS", 0.05)
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 0.2)


def values_of(path):
    return al.open_run(path)["depth"]["n_tokens"].values.tolist()


def test_runs_are_saved_found_and_opened(folder, tmp_path):
    local = al.save_run({0: record(1), 5: record(2)}, tmp_path / "local.zarr")
    saved = al.save_run({0: record(1), 5: record(2)}, f"{folder}/a.zarr")
    al.save_run({0: record(3)}, f"{folder}/deep/b.zarr/")
    assert isinstance(local, Path) and str(saved) == f"{folder}/a.zarr"
    assert saved == run_location(f"{folder}/a.zarr/") == run_location(Path(f"{folder}/a.zarr"))
    runs = al.open_runs(folder)
    assert list(runs) == list(al.open_runs([saved, f"{folder}/deep/b.zarr"])) == ["a", "deep/b"]
    assert list(al.open_runs(saved)) == ["a"] and len(al.open_runs([saved, local])) == 2
    xr.testing.assert_equal(runs["a"], al.open_run(local))
    with pytest.raises(al.OccupiedError, match="already holds a run"):
        al.save_run({0: record(1)}, saved)
    with pytest.raises(al.OccupiedError, match="is not a run"):
        al.save_run({0: record(1)}, folder)
    for missing in (al.open_run, al.open_runs):
        with pytest.raises(al.NotFoundError):
            missing(f"{folder}/none")


def test_a_file_url_is_a_local_path(tmp_path):
    assert al.save_run({0: record(1)}, (tmp_path / "a b.zarr").as_uri()) == tmp_path / "a b.zarr"


def test_a_store_with_real_folders_gets_whole_files(tmp_path):
    class Mounted(LocalFileSystem):
        protocol = "mounted"

        @classmethod
        def _strip_protocol(cls, path):
            return super()._strip_protocol(path.removeprefix("mounted://"))

    fsspec.register_implementation("mounted", Mounted, clobber=True)
    al.save_run({0: record(1), 1: record(2)}, f"mounted://{tmp_path}/run.zarr")
    assert values_of(tmp_path / "run.zarr") == values_of(f"mounted://{tmp_path}/run.zarr") == [1, 2]
    assert not list(tmp_path.rglob("*.partial"))


def test_what_was_not_committed_is_unseen_and_a_rewind_is_noticed(folder):
    path = al.save_run({0: record(1), 1: record(2)}, f"{folder}/run.zarr")
    writer = RunWriter(path, resume=True)
    writer.append(2, record(-7, gained=-7.0))
    opened = al.open_run(path)
    assert values_of(path) == [1, 2]
    writer.close(None)
    with RunWriter(path, resume=True) as writer:
        shelf = writer.rewind(1)
        writer.append(1, record(3))
    assert (values_of(path), values_of(shelf), list(al.open_runs(folder))) == ([1, 3], [2], ["run"])
    assert not MEMORY.exists(f"{path}/depth/gained")
    with pytest.raises(al.StoreError, match="Open it again"):
        opened.load()


def test_a_lost_chunk_is_damage_and_an_outage_is_not(monkeypatch):
    folder = new_folder()
    path = al.save_run({0: record(1)}, f"{folder}/run.zarr")
    (path / "depth/n_tokens/c.0").unlink()
    with pytest.warns(al.LensWarning, match="damaged.*missing"):
        assert not al.open_runs(folder, skip_damaged=True)
    monkeypatch.setattr(Vault, "is_down", True)
    with pytest.raises(al.StoreError, match="Cannot reach"):
        al.open_runs([path], skip_damaged=True)


def test_a_second_writer_is_refused(folder, short_lease, monkeypatch):
    monkeypatch.setattr(lease, "EXPIRY_SECONDS", 30)
    with RunWriter(f"{folder}/run.zarr") as writer, pytest.raises(al.OccupiedError, match="Another writer"):
        RunWriter(writer.path, resume=True)


def test_a_writer_that_was_taken_for_dead_writes_nothing_more(folder, short_lease, monkeypatch):
    monkeypatch.setattr(lease.Lease, "_renew", lambda self: None)
    old = RunWriter(f"{folder}/run.zarr")
    old.append(0, record(1))
    old.commit()
    with RunWriter(old.path, resume=True) as new:
        for write in (lambda: old.append(1, record(-7)), old.commit, lambda: old.close("finished")):
            with pytest.raises(al.StoreError, match="taken over"):
                write()
        new.append(1, record(2))
    assert values_of(old.path) == [1, 2]


def test_a_writer_leaves_alone_a_run_that_takes_its_url(folder):
    old = RunWriter(f"{folder}/run.zarr")
    old.append(0, record(1))
    old.commit()
    old.path.remove()
    al.save_run({0: record(2)}, old.path)
    for write in (lambda: old.append(1, record(-7)), old.commit, lambda: old.close("finished")):
        with pytest.raises(al.StoreError, match="was replaced"):
            write()
    assert values_of(old.path) == [2]


def test_little_waits_for_a_store_that_hangs_and_the_run_lists_the_rest(monkeypatch):
    monkeypatch.setattr(retrying_writer, "MAX_WAITING", 2)
    monkeypatch.setattr(retrying_writer, "MAX_WAITING_VALUES", 3)
    retrying = RetryingWriter(RunWriter(f"{new_folder()}/run.zarr"), lambda topic, message: None)
    Vault.answers.clear()
    try:
        for step in range(12):
            retrying.add_record(step, record(step))
            retrying.add_scalars({step: {"loss": step}})
            retrying.send()
    finally:
        Vault.answers.set()
    retrying.close("finished")
    run = al.open_run(retrying.writer.path)
    stored, logged = (run[group]["step"].values.tolist() for group in ("depth", "scalars"))
    assert stored == values_of(retrying.writer.path) and len(stored) <= 4 and stored[-2:] == [10, 11]
    assert sorted(stored + run.attrs["missing_steps"]) == list(range(12))
    [[first, last]] = run.attrs["missing_scalars"]
    assert len(logged) <= 7 and {*logged, *range(first, last + 1)} == set(range(12))


def test_no_credential_reaches_a_run_a_repr_a_warning_or_an_error(monkeypatch):
    monkeypatch.setattr(retrying_writer, "CLOSE_SECONDS", 0.2)
    monkeypatch.setattr(retrying_writer, "RETRY_SECONDS", 0.01)
    url, access, shown = f"{new_folder()}/run.zarr", {"storage_options": {"token": TOKEN}}, []
    path = al.save_run({0: record(1), 1: record(2)}, url, **access)
    writer = RunWriter(url, resume=True, **access)
    writer.rewind(1)
    run = al.open_run(url, **access)
    shown += [repr(path), str(path), repr(run), repr(run.encoding), repr(writer.path.parent.parent.parent.parent)]
    shown += [repr(file.getvalue()) for file in MEMORY.store.values()]
    retrying = RetryingWriter(writer, lambda _, message: shown.append(message))
    monkeypatch.setattr(Vault, "is_down", True)
    retrying.add_record(1, record(3))
    retrying.close("finished")
    for call in (run.load, lambda: al.open_runs(url, **access), lambda: local_path(url), lambda: local_path(Path(url))):
        with pytest.raises(al.LensError) as caught:
            call()
        shown += traceback.format_exception(caught.value)
    text = " ".join(shown)
    assert "login with" in text and "1 records" in text
    assert not any(secret in text for secret in (*PASSWORD.split("/"), TOKEN) if secret != "pass")


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("sftp://me:se/cr@t@host:22/runs", "sftp://host:22/runs"),
        ("https://token@host/runs?sig=abc&x=1", "https://host/runs"),
        ("zip://runs::ftp://me:secret@host/a.zip", "zip://runs::ftp://host/a.zip"),
        ("http://host:8080/model@step5.zarr", "http://host:8080/model@step5.zarr"),
        ("s3://bucket/model@step5.zarr", "s3://bucket/model@step5.zarr"),
    ],
)
def test_a_url_is_shown_without_its_login(url, shown):
    assert without_login(url) == shown


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("absent://bucket/run.zarr", "pip install absentfs"),
        (Path("absent://bucket/run.zarr"), "pip install absentfs"),
        ("misspelt://bucket/run.zarr", "Protocol not known"),
        ("simplecache::memory://bucket/run.zarr", "through a cache"),
    ],
)
def test_a_url_that_cannot_be_written_is_refused_and_makes_no_folder(tmp_path, monkeypatch, url, message):
    fsspec.register_implementation("absent", "absentfs.FileSystem", clobber=True)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(al.InputError, match=message):
        al.save_run({0: record(1)}, url)
    assert not list(tmp_path.iterdir())
