"""A recipe gives the same bytes from any working folder, and the manifest names no folder for it."""

import json
import multiprocessing
import os
import shutil
import threading
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from zipfile import ZipFile

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import SMOL, data_files, jsonl, topical, write

import defrag

OPTIONS = {"tokenizer": "bytes", "chunk_size": 256, "strategy": "best-fit", "workers": 1}
RECORDS = topical(60)


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """Work in a project inside a home folder, with three files in `data`."""
    project = tmp_path / "alice" / "thesis"
    for number, name in enumerate(["a.jsonl", "b.jsonl", "old/c.jsonl"]):
        write(project / "data" / name, jsonl(RECORDS[number::3]))
    monkeypatch.setenv("HOME", str(project.parent))
    monkeypatch.chdir(project)
    return project


def pack_recipe(text, path):
    """Save a recipe at this path, pack it, and return the data files."""
    arguments = defrag.read_recipe(write(path, text))
    return data_files(defrag.pack(**arguments, output=path.with_suffix(""), workers=1))


def assert_names_no_folder(folder):
    text = Path(folder, "manifest.json").read_text() + folder.card()
    assert "alice" not in text and "thesis" not in text


@pytest.mark.parametrize(
    ("inputs", "options"),
    [
        ("data/a.jsonl", {}),
        ("data/*.jsonl", {}),
        ("data", {"exclude": ["data/old/*"]}),
        (".", {"include": ["data/a*"]}),
        ("file://data/a.jsonl", {}),
    ],
)
def test_a_printed_recipe_works_from_another_folder(tmp_path, inputs, options):
    folder = defrag.pack(inputs, "out/packed", **OPTIONS, **options)
    assert_names_no_folder(folder)
    os.chdir(tmp_path)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


def test_paths_that_lead_out_of_the_working_folder_are_found_again(tmp_path):
    Path("scripts").mkdir()
    os.chdir("scripts")
    folder = defrag.pack("../data", "../packed", **OPTIONS, exclude=["../data/old/*"])
    assert_names_no_folder(folder)
    os.chdir(tmp_path)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


def test_a_recipe_names_a_member_of_a_local_archive(tmp_path):
    pytest.importorskip("fsspec")
    with ZipFile("all.zip", "w") as archive:
        archive.write("data/a.jsonl", "a.jsonl")
    folder = defrag.pack("zip://a.jsonl::all.zip", "packed", **OPTIONS)
    os.chdir(tmp_path)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


def test_a_written_recipe_excludes_the_same_files_from_any_folder(project):
    text = 'inputs = "data"\nexclude = ["data/old/*"]\ntokenizer = "bytes"\nchunk_size = 256'
    expected = pack_recipe(text, Path("here.toml"))
    assert pack_recipe(text, project / "absolute.toml") == expected
    os.chdir("data")
    assert pack_recipe(text, Path("../relative.toml")) == expected


def test_a_recipe_follows_a_project_that_was_copied(tmp_path, project):
    expected = data_files(defrag.pack("data", "packed", **OPTIONS))
    os.chdir(tmp_path)
    shutil.copytree(project, "copy", copy_function=shutil.copyfile)
    shutil.rmtree(project)
    assert pack_recipe(defrag.PackedFolder("copy/packed").recipe(), Path("again.toml")) == expected


@pytest.mark.parametrize("inputs", ["data", "data/a.jsonl", "data/*.jsonl"])
def test_a_moved_folder_does_not_take_other_files_of_the_same_name(tmp_path, project, inputs):
    expected = data_files(defrag.pack(inputs, "packed", **OPTIONS))
    write(tmp_path / "other/data/a.jsonl", jsonl(RECORDS[::3]).replace("b", "c"))
    moved = defrag.PackedFolder(shutil.move("packed", tmp_path / "other"))
    assert pack_recipe(moved.recipe(), tmp_path / "again.toml") == expected

    os.chdir(tmp_path / "other")
    with pytest.raises(defrag.DefragError, match="from the folder in which `pack` ran"):
        moved.recipe()


def test_an_output_outside_the_working_folder_does_not_name_it(tmp_path):
    folder = defrag.pack("data", tmp_path / "packed", **OPTIONS)
    assert_names_no_folder(folder)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


def test_an_opened_folder_is_named_as_it_was_typed():
    first = defrag.pack("data", "first", **OPTIONS)
    assert_names_no_folder(defrag.pack(first, "second", chunk_size=128, workers=1))


def test_a_tilde_in_a_recipe_does_not_name_the_home_folder():
    write(Path("../corpus.jsonl"), jsonl(RECORDS))
    pack_recipe('inputs = "~/corpus.jsonl"\ntokenizer = "bytes"\nchunk_size = 256', Path("r.toml"))
    assert_names_no_folder(defrag.PackedFolder("r"))


def test_a_local_tokenizer_is_found_again_and_not_named(tmp_path, wide_tokenizer):
    shutil.copytree(wide_tokenizer, "words")
    folder = defrag.pack("data", "packed", **OPTIONS | {"tokenizer": "words", "eos": "0"})
    assert_names_no_folder(folder)
    os.chdir(tmp_path)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


def test_a_recipe_does_not_take_its_tokenizer_from_the_working_folder(tmp_path):
    Path("words").mkdir()
    with pytest.raises(defrag.DefragError, match="'words' is in the working folder"):
        defrag.read_recipe(write(tmp_path / "r.toml", 'tokenizer = "words"'))


def test_a_stored_recipe_with_absolute_paths_is_printed_as_it_is(tmp_path, project):
    folder = defrag.pack(project / "data", "packed", **OPTIONS)
    assert "base_folder" not in json.loads(Path("packed/manifest.json").read_text())["recipe"]
    moved = defrag.PackedFolder(shutil.move(folder.path, tmp_path))
    os.chdir(tmp_path)
    assert pack_recipe(moved.recipe(), tmp_path / "again.toml") == data_files(moved)


def test_an_evaluation_file_is_named_as_it_was_typed():
    write(Path("items.txt"), RECORDS[0]["text"])
    assert_names_no_folder(defrag.pack("data", "packed", **OPTIONS, decontaminate=["items.txt"]))


@pytest.mark.full
def test_the_folder_of_a_chat_tokenizer_is_named_as_it_was_typed(tmp_path):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMOL).save_pretrained("model")
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    write(Path("chat.jsonl"), jsonl([{"messages": turns}]))
    folder = defrag.pack("chat.jsonl", "packed", **OPTIONS | {"tokenizer": "model"})
    assert_names_no_folder(folder)
    assert defrag.verify(folder, "chat.jsonl")
    os.chdir(tmp_path)
    assert pack_recipe(folder.recipe(), tmp_path / "again.toml") == data_files(folder)


@pytest.mark.full
def test_a_worker_in_another_folder_gets_the_same_chat_tokenizer(tmp_path, capfd):
    from transformers import AutoTokenizer

    AutoTokenizer.from_pretrained(SMOL).save_pretrained("model")
    turns = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Good day"}]
    write(Path("chat.jsonl"), jsonl([{"messages": turns}]))
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, context, initializer=os.chdir, initargs=(tmp_path,)) as executor:
        defrag.pack("chat.jsonl", "packed", **OPTIONS | {"tokenizer": "model"}, executor=executor)
    assert "transformers cannot load" not in capfd.readouterr().err


def test_a_recipe_is_found_although_its_glob_matches_the_output_too():
    pq.write_table(pa.Table.from_pylist(RECORDS), "data/x.parquet")
    folder = defrag.pack("**/*.parquet", "a", **OPTIONS)
    assert "*.parquet" in folder.recipe()


@pytest.mark.full
def test_the_manifest_holds_no_signature_of_an_archives_url(project):
    with ZipFile("texts.zip", "w") as archive:
        archive.writestr("a.txt", "Some text.")
    handler = partial(SimpleHTTPRequestHandler, directory=project)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        url = (
            f"zip://*.txt::simplecache::http://127.0.0.1:{server.server_port}/texts.zip?sig=SECRET"
        )
        try:
            defrag.pack(url, "packed", **OPTIONS)
        finally:
            server.shutdown()
    assert "SECRET" not in Path("packed/manifest.json").read_text()


def test_a_dry_run_reads_the_inputs_that_pack_reads():
    inputs = [Path("data/a.jsonl"), Path("data/b.jsonl")]
    for options, records in (({"limit": 1}, [1, 0]), ({"exclude": "a.*"}, [0, 20])):
        estimated = defrag.estimate(inputs, **OPTIONS, **options)["inputs"]
        assert [entry["records"] for entry in estimated] == records
    with pytest.raises(defrag.DefragError, match="named more than once"):
        defrag.estimate([Path("data"), *inputs], **OPTIONS)
