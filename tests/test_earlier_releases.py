"""Every command works on a pair of folders that release 0.3 wrote. Never write the fixture again.

These commands made it:

    defrag pack notes.jsonl -o whole --tokenizer bytes --chunk-size 128 --strategy related \\
        --dedupe exact --validation 25% --keep-field shelf
    defrag remove whole -o notes --id note-4
"""

import json
import shutil
import sys
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import EOS, FIXTURES, load, unpack

import defrag
from defrag import PackedFolder, earlier_releases
from defrag.folder.reader import StoredFolder

TRAINING_DOCS = {0, 1, 2, 6, 7, 9, 10}
VALIDATION_DOCS = {3, 5, 8, 11}


@pytest.fixture(autouse=True)
def work_on_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "release-0.3", tmp_path / "copy"))


def tokens_of(docs):
    """Return the tokens of these records of the input, by their numbers."""
    lines = Path("notes.jsonl").read_text().splitlines()
    return {doc: [*json.loads(lines[doc])["text"].encode(), EOS] for doc in docs}


def ids_in(path):
    return {doc_id for chunk in PackedFolder(path) for doc_id in chunk.ids}


@pytest.mark.parametrize(
    ("path", "docs"), [("notes", TRAINING_DOCS), ("notes-valid", VALIDATION_DOCS)]
)
def test_it_opens_and_verifies(path, docs):
    folder = PackedFolder(path)
    assert [chunk.tokens.tolist() for chunk in folder] == load(path)[0].tolist()
    assert ids_in(path) == {f"note-{doc}" for doc in docs}
    assert defrag.verify(path, "notes.jsonl")["chunks"] == len(folder)


def test_it_reports():
    folder = PackedFolder("notes")
    report = folder.report()
    assert report["ledger"]["tokens_left_out"] == {"duplicate": 66, "removed": 46}
    assert report["validation"]["documents"] == len(VALIDATION_DOCS)
    assert "notes.jsonl" in folder.card()
    folder.write_page("page.html")
    assert "says that the" in Path("page.html").read_text()


def test_it_traces_kept_dropped_and_removed_records():
    folder = PackedFolder("notes")
    (span,) = folder.trace(id="note-6")
    assert (span["file"], span["line"], span["fields"]) == ("notes.jsonl", 7, {"shelf": "shelf-3"})
    (dropped,) = folder.left_out(id=["copy"])
    assert (dropped["reason"], dropped["matched_doc"]) == ("duplicate", 1)
    with pytest.raises(defrag.DefragError, match="no chunk that holds id note-4"):
        folder.trace(id="note-4")


def test_a_repack_keeps_both_splits():
    defrag.pack("notes", "again", chunk_size=200, strategy="best-fit")
    assert unpack("again") == tokens_of(TRAINING_DOCS)
    assert unpack("again-valid") == tokens_of(VALIDATION_DOCS)
    assert defrag.verify("again")


def test_packing_the_text_over_it_does_not_bring_back_what_was_removed():
    options = {"tokenizer": "bytes", "chunk_size": 128, "strategy": "best-fit", "dedupe": "exact"}
    defrag.pack("notes.jsonl", "notes", validation="25%", overwrite=True, **options)
    assert unpack("notes") == tokens_of(TRAINING_DOCS)
    assert unpack("notes-valid") == tokens_of(VALIDATION_DOCS)


def test_it_shuffles():
    defrag.shuffle("notes", "shuffled", seed=1, shard_chunks=2)
    assert unpack("shuffled") == tokens_of(TRAINING_DOCS)
    assert defrag.verify("shuffled", "notes.jsonl")


def test_documents_are_removed_from_both_splits_and_from_the_left_out_list():
    defrag.remove("notes", "less", ids=["note-0", "note-3", "copy"])
    assert unpack("less") == tokens_of(TRAINING_DOCS - {0})
    assert ids_in("less-valid") == {"note-5", "note-8", "note-11"}
    assert PackedFolder("less").left_out(id=["copy"]) == []
    assert defrag.verify("less", "notes.jsonl")


def test_it_exports():
    defrag.export("notes", "rows", format="parquet")
    rows = pq.read_table("rows.parquet")["input_ids"].to_pylist()
    exported = [token for row in rows for token in row]
    expected = [token for tokens in tokens_of(TRAINING_DOCS).values() for token in tokens]
    assert sorted(exported) == sorted(expected)


def test_a_shuffled_folder_of_release_0_2_keeps_its_traits():
    original = FIXTURES / "format-1-lineage/repacked"
    traits = StoredFolder(original).traits
    assert traits.sizes_blocks_by_tokens_alone and traits.numbers_splits_separately
    defrag.shuffle(original, "shuffled")
    assert StoredFolder(Path("shuffled")).traits == traits


def test_a_new_folder_is_read_without_the_code_for_earlier_releases():
    defrag.pack("notes.jsonl", "new", tokenizer="bytes", chunk_size=128, strategy="best-fit")
    files_run = set()
    sys.setprofile(lambda frame, event, argument: files_run.add(frame.f_code.co_filename))
    try:
        folder = PackedFolder("new")
        assert list(folder) and folder.report() and folder.trace(doc=0)
        defrag.shuffle("new", "shuffled", workers=1)
        defrag.pack("new", "again", chunk_size=200, strategy="best-fit", workers=1)
    finally:
        sys.setprofile(None)
    assert sys.modules[StoredFolder.__module__].__file__ in files_run
    assert earlier_releases.__file__ not in files_run
