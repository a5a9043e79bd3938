"""The same files are read under the same paths however they are named, and no guess loses one."""

import glob
import io
import json
import os
import shutil
import tarfile
import tempfile
import zipfile
from pathlib import Path

import fsspec
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import EOS, assert_holds, byte_ids, jsonl, write

import defrag
from defrag import DefragError
from defrag.read.inputs import find_sources
from defrag.read.sources import ReadContext
from defrag.read.splits import infer_split
from defrag.settings import Settings


@pytest.fixture(autouse=True)
def work_in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def content_of(name):
    """Return the bytes of a file whose only text is its own name."""
    return (jsonl([{"text": name}]) if ".jsonl" in name else name).encode()


def put(names, folder="d"):
    for name in names:
        write(Path(folder, name), content_of(name))


def put_tar(path, names):
    with tarfile.open(path, "w") as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.size = len(content_of(name))
            archive.addfile(member, io.BytesIO(content_of(name)))


def expand(pattern):
    """Return the inputs that a shell makes of a glob."""
    return [Path(match) for match in sorted(glob.glob(pattern, recursive=True))]


def make_context(**options):
    return ReadContext(Settings.from_options(8, options), EOS, "uint16", None)


def read(inputs, context=None, **options):
    """Return the records that these inputs give."""
    with tempfile.TemporaryDirectory() as scratch:
        sources = find_sources(inputs, context or make_context(**options), Path(scratch))
        blocks = [read_block() for source in sources for read_block in source.blocks()]
    return [block.record_at(row) for block in blocks for row in range(len(block.lines))]


def read_texts(inputs, **options):
    return sorted(record["text"] for record in read(inputs, **options))


def list_skipped(inputs, **options):
    context = make_context(**options)
    read(inputs, context)
    return {entry["name"]: entry["reason"] for entry in context.skipped_files}


def spell_in_every_way(folder="d"):
    """Return ways to name all files of a folder."""
    files = [path for path in expand(f"{folder}/**/*") if path.is_file()]
    absolute = os.path.abspath(folder)
    return [
        folder,
        f"./{folder}/",
        absolute,
        f"../{Path.cwd().name}/{folder}",
        f"{folder}/*",
        f"{absolute}/**/*",
        expand(f"{folder}/*"),
        expand(f"{absolute}/*"),
        files,
        f"local://{absolute}",
        f"local://{absolute}/*",
    ]


# Splits


@pytest.mark.parametrize(
    ("training", "validation", "test"),
    [
        ("train.jsonl", "validation.jsonl", "test.jsonl"),
        ("x/train-0-of-1-0a1b2c3d4e5f6a7b.jsonl", "x/val-0-of-1.jsonl", "x/test-0.jsonl"),
        ("train/00.jsonl", "val.jsonl", "test.jsonl"),
        ("split=train/a.jsonl", "split=dev/a.jsonl", "split=test/a.jsonl"),
        ("c4-train.00000.jsonl", "c4-validation.00000.jsonl", "c4_test.jsonl"),
        ("train/pos/1.txt", "dev/pos/2.txt", "test/neg/3.txt"),
        ("wiki.train.raw", "wiki.valid.raw", "wiki.test.raw"),
        ("TrainData.jsonl", "ValData.jsonl", "testset.jsonl"),
        ("set=train/a.jsonl", "set=dev/a.jsonl", "set=test/a.jsonl"),
        ("train_10M/bnc.train", "dev/bnc.dev", "test/bnc.test"),
        ("train.en", "valid.en", "test.en"),
    ],
)
def test_an_unmistakable_layout_gives_its_training_split(training, validation, test):
    put([training, validation, test])
    for inputs in spell_in_every_way():
        assert read_texts(inputs) == [training]
        assert read_texts(inputs, split="train") == [training]
        assert read_texts(inputs, split="dev") == [validation]
        assert read_texts(inputs, split="all") == sorted([training, validation, test])
        with pytest.raises(DefragError, match=r"has the splits .*, not 'tset'"):
            read(inputs, split="tset")


@pytest.mark.parametrize(
    ("training", "others"),
    [
        (["train.jsonl"], ["dev.jsonl", "bus.jsonl"]),
        (["train.jsonl"], ["test_matched.jsonl"]),
        (["00.jsonl", "01.jsonl"], ["val.jsonl"]),
        (["books.jsonl"], ["wiki_test.jsonl"]),
        (["web.jsonl"], ["web_dev.jsonl"]),
        (["model_training.jsonl"], ["model_evaluation.jsonl"]),
        (["en/train.jsonl"], ["en/test.jsonl", "de/test.jsonl"]),
        (["train/a.py"], ["test/b.py", "setup.py"]),
        (["train/a.py"], ["eval/b.py"]),
        (["part-0.jsonl"], ["heldout_books.jsonl"]),
        (["main.py", "data/train.txt"], ["data/test.txt"]),
    ],
)
def test_a_doubtful_layout_stops_the_run_until_a_split_is_named(training, others):
    put(training + others)
    for inputs in spell_in_every_way():
        with pytest.raises(DefragError, match="--split train"):
            read(inputs)
        assert read_texts(inputs, split="train") == sorted(training)
        assert read_texts(inputs, split="all") == sorted(training + others)


@pytest.mark.parametrize(
    "names",
    [
        ["dog_training.jsonl", "game_dev.jsonl", "test_prep.jsonl", "contest.jsonl"],
        ["art/a.jsonl", "software_dev/a.jsonl", "lang=dev/a.jsonl"],
        ["src/a.py", "test/test_a.py", "train.py", "eval.py", "requirements-dev.txt"],
        ["train.txt", "blood_test.txt", "bus.txt"],
        ["dev.jsonl", "test.jsonl"],
    ],
)
def test_names_that_show_no_held_out_split_beside_other_data_are_all_read(names):
    put(names)
    for inputs in spell_in_every_way():
        assert read_texts(inputs) == sorted(names)


def test_the_folders_above_the_inputs_are_no_splits():
    put(["train.jsonl", "test.jsonl"], "dev")
    assert read_texts("dev") == ["train.jsonl"]
    put(["books.jsonl"], "test/old/shelf")
    put(["train.jsonl"], "dev/web")
    assert read_texts([Path("test/old/shelf"), Path("dev/web/train.jsonl")]) == [
        "books.jsonl",
        "train.jsonl",
    ]


def test_a_held_out_file_is_not_added_to_a_packed_folder_unasked(pack):
    put(["train.jsonl", "test.jsonl"])
    with pytest.raises(DefragError, match="--split"):
        pack([pack("d").path, Path("d/test.jsonl")])


@pytest.mark.parametrize("names", [("test.jsonl", "train.jsonl"), ("test/1.txt", "train/2.txt")])
def test_the_members_of_an_archive_have_splits_too(pack, names):
    test, training = names
    put_tar("a.tar", names)
    with pytest.raises(DefragError, match="--split train"):
        pack("a.tar")
    folder = pack("a.tar", split="train")
    assert_holds(folder.path, byte_ids([training]))
    assert defrag.verify(folder, "a.tar")
    assert list_skipped("a.tar", split="train") == {f"a.tar::{test}": "in the test split"}
    assert read_texts("a.tar", split="all") == [test, training]

    with zipfile.ZipFile("a.zip", "w") as archive:
        for name in names:
            archive.writestr(name, content_of(name))
    assert read_texts("zip://::a.zip") == [training]


def test_a_split_may_fill_an_archive_of_its_own(pack):
    put_tar("shard-0.tar", ["train/a.txt"])
    put_tar("shard-1.tar", ["test/b.txt"])
    with pytest.raises(DefragError, match="--split train"):
        pack("*.tar")
    assert read_texts("*.tar", split="train") == ["train/a.txt"]


def test_a_split_that_only_the_flag_shows_takes_no_other_files():
    put(["train.xx", "test.xx"])
    assert read_texts("d", split="train") == ["train.xx"]


def test_a_split_can_be_named_only_if_the_names_or_the_records_show_it():
    write(Path("marked.jsonl"), jsonl([{"text": "a", "split": "test"}]))
    write(Path("plain.jsonl"), jsonl([{"text": "b"}]))
    assert read_texts("*.jsonl", split="train") == ["a", "b"]
    assert list_skipped("*.jsonl", split="test") == {"plain.jsonl": "in no split"}
    with pytest.raises(DefragError, match="Leave out --split"):
        read("plain.jsonl", split="train")


def test_the_name_of_a_split_is_recognised_by_its_first_or_last_word():
    names = [
        "Train",
        "train_sft",
        "dev",
        "held-out",
        "test2",
        "unsupervised",
        "game_dev",
        "",
        "a_test",
    ]
    expected = ["train", "train", "validation", "validation", "test", None, None, None, "test"]
    assert list(map(infer_split, names)) == expected


# Skipped files


def test_every_skipped_file_is_recorded_as_the_input_spells_it():
    put(["train.jsonl", "test.jsonl", "README.md", "a.md5", "old/a.jsonl", "old/b.jsonl"])
    put([".git/objects/1", ".git/HEAD", "_SUCCESS"])
    os.symlink("train.jsonl", "d/link.jsonl")
    assert list_skipped("./d", exclude="old") == {
        "./d/.git": "hidden",
        "./d/_SUCCESS": "a marker or a cache",
        "./d/link.jsonl": "a link to what is read under another name",
        "./d/old": "matched by --exclude",
        "./d/README.md": "a README or a licence",
        "./d/a.md5": "a checksum or a lock",
        "./d/test.jsonl": "in the test split",
    }
    assert list_skipped("d/t*", include="train*") == {"d/test.jsonl": "not matched by --include"}
    assert list_skipped(expand("d/t*"), exclude="test*") == {"d/test.jsonl": "matched by --exclude"}


@pytest.mark.parametrize(
    "name",
    [
        "checksum.sha256",
        "_committed_12",
        "_SUCCESS",
        "dataset_info.json",
        "data/cache-0123456789abcdef.arrow",
        "sample/10BT/a.jsonl",
    ],
)
def test_a_file_that_is_surely_not_data_is_skipped(name):
    put(["data/a.jsonl", name])
    for inputs in spell_in_every_way():
        assert read_texts(inputs) == ["data/a.jsonl"]
        assert len(list_skipped(inputs)) == 1


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("data/b.jsonl.incomplete", "*.incomplete"),
        ("_temporary/0/a.jsonl", "_temporary"),
        ("data/a.jsonl.gz", "*.gz"),
        ("sample/a.jsonl", "sample"),
    ],
)
def test_a_file_that_may_hold_records_of_its_own_stops_the_run(name, pattern):
    put(["data/a.jsonl", name])
    for inputs in spell_in_every_way():
        with pytest.raises(DefragError, match="--exclude"):
            read(inputs)
        assert read_texts(inputs, exclude=pattern) == ["data/a.jsonl"]


# Paths of text files


def test_a_text_files_path_does_not_depend_on_how_it_is_named(tmp_path):
    names = ["a/src/x.py", "b/y.py", "z.txt"]
    put(names)
    expected = [
        {"id": name, "text": name, "path": name, "folder": folder, "root": root}
        for name, folder, root in zip(names, ["a/src", "b", "."], ["a", "b", None], strict=True)
    ]
    for inputs in spell_in_every_way():
        assert read(inputs) == expected
    os.chdir("d/b")
    assert read([Path("../a/src/x.py"), Path("y.py"), tmp_path / "d/z.txt"]) == expected


@pytest.mark.parametrize("pattern", ["d/*/src", "d/a/*", "d/**/*.py", "d/b/src/y.py"])
def test_a_quoted_glob_gives_the_paths_that_its_expansion_does(pattern):
    put(["a/src/x.py", "b/src/y.py"])
    assert read(pattern) == read(expand(pattern))


def test_a_folder_keeps_its_paths_beside_unrelated_inputs():
    put(["notes/a.txt", "old/books/b.txt", "web.jsonl"])
    records = read([Path("d/notes"), Path("d/old/books"), Path("d/web.jsonl")])
    assert [record.get("path") for record in records] == ["a.txt", "b.txt", None]


def test_the_id_leads_to_the_file_and_no_absolute_path_is_recorded(tmp_path):
    put(["a/x.txt", "b/y.txt"])
    os.chdir("d/a")
    inputs = [Path("x.txt"), Path("../b/y.txt")]
    sources = find_sources(inputs, make_context(), tmp_path)
    entries = [source.entries()[0] for source in sources]
    assert str(tmp_path) not in json.dumps(entries)
    for entry, record in zip(entries, read(inputs), strict=True):
        assert Path(entry["id_prefix"] + record["id"]).read_text() == record["text"]


def test_the_rules_of_release_0_3_can_still_be_followed():
    put(["train.txt", "test.txt"])
    put(["dog_training.jsonl", "game_dev.jsonl", "dog_training.jsonl.gz"], "e")
    context = make_context()
    context.follows_earlier_rules = True
    assert [record["path"] for record in read(expand("d/*"), context)] == [
        "d/test.txt",
        "d/train.txt",
    ]
    assert read("e", context) == [{"text": "dog_training.jsonl"}]


def test_a_folder_of_release_0_3_is_verified_by_the_rules_that_made_it(pack):
    put(["train/a.txt", "test/b.txt"])
    path = pack("d", split="all").path / "manifest.json"
    manifest = json.loads(path.read_text())
    # That release read both files without being asked, and listed no skipped files.
    manifest["settings"]["split"] = None
    del manifest["skipped_files"]
    path.write_text(json.dumps(manifest))
    assert defrag.verify(path.parent, "d")["against_inputs"]


def test_the_manifest_lists_skipped_files_also_after_a_repack(pack):
    put(["train.jsonl", "test.jsonl"])
    manifest = json.loads((pack(pack("d")).path / "manifest.json").read_text())
    assert manifest["skipped_files"] == [{"name": "d/test.jsonl", "reason": "in the test split"}]


# Files that say what they are


def write_delta_table():
    import deltalake

    rows = pa.table({"text": ["kept", "gone", "autre"], "lang": ["en", "en", "fr"]})
    deltalake.write_deltalake("t", rows, partition_by="lang")
    deltalake.DeltaTable("t").delete("text = 'gone'")


@pytest.mark.full
def test_a_delta_table_that_lacks_a_live_file_is_refused():
    write_delta_table()
    assert read_texts(expand("t/*")) == ["autre", "kept"]
    assert "only in old versions of a Delta table" in list_skipped("t").values()
    os.symlink("t/lang=en", "link")
    assert read_texts("link") == ["kept"]
    shutil.rmtree("t/lang=fr")
    for inputs in ("t", "t/*/*.parquet", expand("t/*"), expand("t/*/*.parquet")):
        with pytest.raises(DefragError, match="lacks lang=fr/"):
            read(inputs)
    assert read_texts("t/lang=en") == ["kept"]
    assert read_texts("t", exclude="lang=fr") == ["kept"]

    shutil.rmtree("t/lang=en")
    put(["other.jsonl"])
    with pytest.raises(DefragError, match="lacks lang=en/"):
        read([Path("d"), Path("t")])


@pytest.mark.full
def test_a_delta_table_in_a_store_is_refused_however_it_is_named(tmp_path):
    write_delta_table()
    root = f"memory://{tmp_path.name}/t"
    fsspec.filesystem("memory").put("t", root, recursive=True)
    one_file = expand("t/lang=en/*.parquet")[0].relative_to("t")
    for url in (root, f"{root}/lang=en", f"{root}/*/*.parquet", f"{root}/{one_file}"):
        with pytest.raises(DefragError, match="Delta table"):
            read(url)


@pytest.mark.parametrize(
    ("marker", "kind"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")]
)
def test_a_partition_of_a_table_with_another_log_is_refused(tmp_path, marker, kind):
    put([marker, "data/lang=en/a.parquet"])
    for inputs in ("d/data/lang=en", "d/data/*/*.parquet", f"local://{tmp_path}/d/data/lang=en"):
        with pytest.raises(DefragError, match=kind):
            read(inputs)


@pytest.mark.parametrize("name", ["000000_0", "a.jsonl", "a.csv", "a.arrow", "a.bin"])
def test_a_parquet_file_under_another_name_is_recognised(pack, name):
    pq.write_table(pa.table({"text": ["a"]}), name)
    with pytest.raises(DefragError, match=r"Parquet file\. To read it, pass --format parquet"):
        pack(name)
    assert read_texts(name, format="parquet") == ["a"]


def test_a_text_that_begins_like_a_magic_number_is_text():
    write(Path("a.txt"), "PAR1 is a receptor.")
    assert read_texts("a.txt") == ["PAR1 is a receptor."]


@pytest.mark.parametrize(
    "suffix", ["jsonl", "json.gz", "csv", "parquet", "arrow", "npy", "bin", "pt", "tar", "txt"]
)
def test_a_git_lfs_pointer_is_named_in_every_format(pack, suffix):
    if suffix == "pt":
        pytest.importorskip("torch")
    path = write(Path(f"a.{suffix}"), "version https://git-lfs.github.com/spec/v1\nsize 9\n")
    with pytest.raises(DefragError, match="Git LFS pointer"):
        pack(path)


@pytest.mark.parametrize(
    ("name", "side_name", "side_content"),
    [
        ("a.ds", "a.ds.metadata", "lab/Small|2\n3\n3 T"),
        ("a.bin", "meta.json", '{"tokenizer": "lab/Small"}'),
    ],
)
def test_token_ids_of_another_tokenizer_are_refused(name, side_name, side_content):
    np.array([1, 2, EOS], "<u2").tofile(name)
    write(Path(side_name), side_content)

    def read_with(tokenizer_name, **options):
        context = make_context(**options)
        context.tokenizer_name = tokenizer_name
        return read(name, context)

    with pytest.raises(DefragError, match=r"tokenizer lab/Small.*--format tokens"):
        read_with("lab/large")
    expected = [{"input_ids": [1, 2, EOS]}]
    assert read_with("models/small/tokenizer.json") == expected
    assert read_with("lab/large", format="tokens") == expected


def test_a_loss_mask_that_would_be_lost_is_refused():
    np.array([1, 2, EOS], "<u2").tofile("a.ds")
    write(Path("a.ds.loss"), b"\0\1\1")
    with pytest.raises(DefragError, match="masks some tokens"):
        read("a.ds")
