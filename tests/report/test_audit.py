"""`verify` accepts valid folders and names each kind of damage, and `trace` finds documents."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, TEXTS, assert_holds, byte_ids, cli, jsonl, load, write

import defrag
from defrag import DefragError
from defrag.support.files import compute_checksum


@pytest.fixture
def folder(pack, corpus, tmp_path):
    """Return the path of a folder with several shards, whose documents are cut into fragments."""
    return defrag.shuffle(pack(corpus, 300), tmp_path / "folder", shard_chunks=300).path


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


def update_checksum(path):
    """Record a changed file's checksum in the manifest, as a faulty writer would have done."""
    edit_manifest(
        path.parent, lambda manifest: manifest["files"].update({path.name: compute_checksum(path)})
    )


def flip_one_bit(path):
    data = bytearray(path.read_bytes())
    data[130] ^= 1
    path.write_bytes(data)


def test_a_valid_folder_passes(folder, corpus, pack):
    assert "is there unchanged" in cli("verify", folder, corpus).stdout
    assert defrag.verify(pack(corpus, 2048, exact=True, drop_last=True), corpus)["against_inputs"]
    rows = [{"prompt": "p", "completion": "c" * n} for n in (3, 9, 30)]
    assert defrag.verify(pack(rows, 16, too_long="truncate"), rows)["tokens"] == 32


def test_damaged_missing_and_swapped_files_are_named(folder):
    flip_one_bit(folder / "chunks-00002.npy")
    (folder / "spans-00000.parquet").write_bytes((folder / "spans-00000.parquet").read_bytes()[:-9])
    (folder / "spans-00001.parquet").unlink()
    shutil.copy(folder / "chunks-00000.npy", folder / "chunks-00001.npy")
    shutil.copy(folder / "chunks-00000.npy", folder / "chunks-00009.npy")
    message = cli("verify", folder, ok=False).stderr
    for fault in (
        "chunks-00002.npy is damaged: its checksum", "spans-00000.parquet is damaged: it has",
        "spans-00001.parquet is missing",
        "chunks-00001.npy is swapped: it holds the content of chunks-00000.npy",
        "chunks-00009.npy is not in the manifest",
    ):  # fmt: skip
        assert fault in message


@pytest.mark.parametrize(
    ("moved", "message"), [(True, r"document \d+.* (repeated|missing)"), (False, "spans overlap")]
)
def test_a_repeated_span_is_found_although_the_checksum_matches(folder, moved, message):
    table = pq.read_table(path := folder / "spans-00000.parquet")
    rows = table.to_pylist()
    a, b = [row for row in rows if row["length"] == 300][:2]
    if moved:
        b.update({key: a[key] for key in ("doc", "start", "doc_length")})
    else:
        rows.insert(0, rows[0])
    pq.write_table(pa.Table.from_pylist(rows, table.schema), path)
    update_checksum(path)
    with pytest.raises(DefragError, match=message):
        defrag.verify(folder)


def test_verifying_against_inputs_finds_a_changed_token_and_a_different_corpus(
    folder, corpus, records, tmp_path
):
    with pytest.raises(DefragError, match="599 records"):
        defrag.verify(folder, records[:-1])
    flip_one_bit(folder / "chunks-00000.npy")
    update_checksum(folder / "chunks-00000.npy")
    defrag.verify(folder)
    with pytest.raises(
        DefragError,
        match=f"line {load(folder)[1][0]['line']}: The record for document .* other tokens",
    ):
        defrag.verify(folder, corpus)


def test_further_columns_in_the_table_of_dropped_records_are_ignored(pack, records):
    path = pack(records, min_tokens=300).path / "left-out.parquet"
    table = pq.read_table(path)
    pq.write_table(table.append_column("extra", pa.array([b"0" * 16] * len(table))), path)
    update_checksum(path)
    assert defrag.verify(path.parent, records)["against_inputs"]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda m: m["ledger"].update(tokens_in=5), "does not balance"),
        (lambda m: m["ledger"].pop("records"), "damaged"),
        (lambda m: m.update(format_version=3), "format version 3.*upgrade"),
        (lambda m: m["files"].update({"../outside.npy": {}}), "not a file of a packed folder"),
    ],
)
def test_a_wrong_manifest_is_refused(folder, change, message):
    edit_manifest(folder, change)
    with pytest.raises(DefragError, match=message):
        defrag.verify(folder)


def test_a_pickled_array_is_never_loaded(folder):
    np.save(folder / "chunks-00000.npy", np.array([{}]), allow_pickle=True)
    with pytest.raises(DefragError, match="damaged"):
        defrag.PackedFolder(folder)[0]


def test_trace_leads_from_a_document_to_its_chunks_and_back(pack, tmp_path):
    files = [
        write(tmp_path / "a.jsonl", jsonl([{"id": "x", "text": "a"}])),
        write(tmp_path / "b.jsonl", "\n" + jsonl([{"id": "y", "text": "b" * 20}])),
    ]
    folder = pack(files, 8)
    spans = json.loads(cli("trace", folder.path, "--id", "y", "--json").stdout)
    assert [(s["file"], s["line"], s["doc"]) for s in spans] == [(str(files[1]), 2, 1)] * 3
    assert [t for s in spans for t in folder[s["chunk"]].tokens[s["offset"] :][: s["length"]]] == [
        98
    ] * 20 + [256]
    assert spans == folder.trace(doc=1) and spans[0] in folder.trace(chunk=spans[0]["chunk"])
    with pytest.raises(DefragError, match="no chunk that holds id z"):
        folder.trace(id="z")


def test_a_folder_from_the_first_release_can_be_verified_shuffled_and_traced(tmp_path):
    """The fixtures were written by the first release. Never write them again."""
    plain, tuning = FIXTURES / "format-1", FIXTURES / "format-1-targets"
    assert defrag.verify(plain, [{"text": text} for text in TEXTS]) and defrag.verify(tuning)
    assert_holds(defrag.shuffle(plain, tmp_path / "again").path, byte_ids(TEXTS))
    assert defrag.PackedFolder(plain).trace(id="t3")[0]["line"] == 4
    assert defrag.PackedFolder(tuning)[0].targets.tolist() == [0, 0, 1, 1, 1, 0, 0, 0]
    assert "in the chunks + 0 dropped." in cli("report", plain).stdout


@pytest.mark.skipif(sys.platform != "linux", reason="counts threads in /proc")
def test_reading_spans_starts_no_thread_that_could_abort_the_exit(packed):
    script = """
import os, sys, defrag
folder, before = defrag.PackedFolder(sys.argv[1]), os.listdir("/proc/self/task")
folder[0]
assert os.listdir("/proc/self/task") == before
"""
    subprocess.run([sys.executable, "-c", script, packed.path], check=True)
