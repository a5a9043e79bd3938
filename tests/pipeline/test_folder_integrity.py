"""Every reader of a packed folder gets either what was written or an error.

The last tests are about the files of content hashes, which only some readers use.
"""

import json
import os
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import xxhash
from support import FIXTURES

import defrag
from defrag import DefragError, PackedFolder, pipeline
from defrag.documents.buffer import CONTENT_HASH
from defrag.folder import output, shards
from defrag.folder.caching import FollowedFolder
from defrag.folder.reader import FolderFiles, StoredFolder, check_splits_not_mixed
from defrag.folder.trace import LEFT_OUT_SCHEMA
from defrag.support.files import compute_checksum

OPTIONS = {"tokenizer": "bytes", "chunk_size": 64, "strategy": "best-fit", "workers": 1}
RECORDS = [
    {"id": f"d{i}", "prompt": f"question {i}", "completion": "é" * (1 + i % 9), "n": i}
    for i in range(60)
]
READERS = {
    "chunks": lambda path: contents(PackedFolder(path)),
    "export": lambda path: defrag.export(path, "out", format="parquet"),
    "shuffle": lambda path: defrag.shuffle(path, "out"),
    "repack": lambda path: defrag.pack(path, "out", **OPTIONS),
}


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    root = tmp_path_factory.mktemp("reading")
    packed = defrag.pack(RECORDS, root / "packed", keep_field="n", **OPTIONS)
    for seed, name in enumerate(("new", "other")):
        defrag.shuffle(packed, root / name, seed=seed, shard_chunks=4)
    return root


@pytest.fixture
def folder(made, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("defrag.earlier_releases._unindexed_spans_cache", OrderedDict())
    return shutil.copytree(made / "new", Path("folder"))


def without_indexes(path):
    """Delete a folder's index files, so that it looks as earlier releases wrote it."""
    manifest = json.loads((path / "manifest.json").read_text())
    for index in path.glob("index-*"):
        index.unlink()
        del manifest["files"][index.name]
    (path / "manifest.json").write_text(json.dumps(manifest))


def flip(path, place=-1):
    """Flip one bit of a file."""
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # the clock may be coarse


def record_checksummed_files(monkeypatch):
    """Return a list that collects the path of every file that is read in full for its checksum."""
    paths = []
    compute_checksum = FolderFiles.compute_checksum

    def record(files, name):
        paths.append(files.get_local_path(name))
        return compute_checksum(files, name)

    monkeypatch.setattr(FolderFiles, "compute_checksum", record)
    return paths


def contents(chunks):
    return [
        (c.tokens.tolist(), c.targets.tolist(), c.spans.tolist(), c.ids, c.fields) for c in chunks
    ]


@pytest.mark.parametrize("is_old", [False, True])
def test_chunks_equal_what_numpy_and_pyarrow_read_from_the_files(folder, is_old):
    if is_old:
        without_indexes(folder)
    tokens, bits = (
        np.concatenate([np.load(path) for path in sorted(folder.glob(kind))])
        for kind in ("chunks-*", "targets-*")
    )
    rows = pq.read_table(sorted(folder.glob("spans-*"))).to_pylist()
    for number, found in enumerate(contents(PackedFolder(folder))):
        own = [row for row in rows if row["chunk"] == number]
        assert found == (
            tokens[number].tolist(),
            np.unpackbits(bits[number]).astype(bool).tolist(),
            [tuple(row[name] for name in shards.SPAN_COLUMNS) for row in own],
            [row["id"] for row in own],
            {"n": [row["doc"] for row in own]},
        )


@pytest.mark.parametrize("is_old", [False, True])
@pytest.mark.parametrize("reader", READERS)
@pytest.mark.parametrize("kind", ["chunks", "targets", "spans"])
def test_a_flipped_bit_stops_every_reader(folder, kind, reader, is_old):
    if is_old:
        without_indexes(folder)
    elif (kind, reader) == ("spans", "chunks"):
        kind = "index"  # where single chunks have their spans
    (path,) = folder.glob(f"{kind}-00001.*")
    flip(path, -10)
    with pytest.raises(DefragError, match=f"{path.name} is damaged"):
        READERS[reader](folder)


def test_a_flipped_bit_anywhere_in_an_index_is_detected(folder):
    packed, path = PackedFolder(folder), folder / "index-00000.bin"
    for place in range(0, path.stat().st_size, 3):
        flip(path, place)
        with pytest.raises(DefragError, match=r"index-00000\.bin is damaged"):
            list(packed)
        flip(path, place)


def test_a_shard_swapped_in_from_another_packing_is_detected(folder, made):
    manifest = json.loads((folder / "manifest.json").read_text())
    for path in (made / "other").glob("*-00001.*"):
        shutil.copy(path, folder)
        manifest["files"][path.name]["bytes"] = path.stat().st_size  # as if the sizes were alike
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DefragError, match=r"chunks-00001\.npy is damaged"):
        PackedFolder(folder)[4]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("kind", ["chunks", "targets", "spans", "index"])
def test_an_incomplete_folder_names_the_bad_file_and_can_be_overwritten(folder, kind, harm):
    harm(path := max(folder.glob(f"{kind}-*")))
    for work in (PackedFolder, defrag.verify, READERS["repack"]):
        with pytest.raises(DefragError, match=f"{path.name} is (missing|damaged)"):
            work(folder)
    assert defrag.verify(defrag.pack(RECORDS, folder, overwrite=True, **OPTIONS))


def test_a_manifest_that_miscounts_its_shards_does_not_open(folder):
    manifest = json.loads((folder / "manifest.json").read_text())
    (folder / "manifest.json").write_text(json.dumps(manifest | {"chunks": 8}))
    with pytest.raises(DefragError, match=r"manifest\.json is damaged"):
        PackedFolder(folder)


@pytest.mark.parametrize("release", ["format-1", "format-1-targets"])
def test_files_of_a_folder_without_indexes_are_checksummed_once_until_they_change(
    release, tmp_path, monkeypatch
):
    packed = PackedFolder(shutil.copytree(FIXTURES / release, tmp_path / "old"))
    summed = record_checksummed_files(monkeypatch)
    assert len([*packed, *packed]) == 2 * len(packed) and len(summed) == len(set(summed)) > 0
    flip(packed.path / "chunks-00000.npy")
    with pytest.raises(DefragError, match="its checksum differs"):
        packed[0]


def test_reading_a_chunk_checksums_no_whole_file_and_reading_spans_no_token_file(
    folder, monkeypatch
):
    summed = record_checksummed_files(monkeypatch)
    assert contents(PackedFolder(folder)) and not summed
    assert all(shard.token_counts.all() for shard in StoredFolder(folder).shards())
    assert {path.suffix for path in summed} == {".parquet"}


@pytest.mark.parametrize("is_old", [False, True])
def test_reading_chunks_leaves_no_file_open(folder, is_old):
    if is_old:
        without_indexes(folder)
    before = len(os.listdir("/dev/fd"))
    chunks = list(PackedFolder(folder))
    assert len(os.listdir("/dev/fd")) <= before and len(chunks) > 20


@pytest.mark.parametrize("open_", [PackedFolder, lambda path: FollowedFolder(path, 5)])
def test_an_open_reader_stops_when_documents_are_removed_in_place(folder, open_):
    reader = open_(folder)
    defrag.remove(folder, folder, ids=reader[0].ids[0], overwrite=True)
    with pytest.raises(DefragError, match="was replaced"):
        reader[0]


def test_a_folder_that_is_still_being_written_checks_chunks_and_knows_its_split(
    folder, monkeypatch
):
    defrag.pack(RECORDS, "split", validation="30%", **OPTIONS)
    followers = []

    def follow(*_):
        followers.append(follower := FollowedFolder(Path("out"), 5))
        with pytest.raises(DefragError, match="out is held out"):
            check_splits_not_mixed([follower, StoredFolder(folder)])
        flip(path := output.find_job_folder(Path("out")) / "staged/chunks-00000.npy")
        with pytest.raises(DefragError, match="is damaged"):
            follower[len(follower) - 1]
        flip(path)

    monkeypatch.setattr(pipeline, "check_work_is_intact", follow)
    published = defrag.pack("split-valid", "out", **OPTIONS)
    assert contents(map(followers[0].__getitem__, range(len(published)))) == contents(published)
    assert FollowedFolder(Path("out"), 5).is_validation


def test_a_single_chunk_supports_what_a_whole_shard_does(folder):
    stored = StoredFolder(folder)
    single, row = stored.locate(5)
    from_shard = stored.shard(1).take(np.array([1]))
    assert single.table.equals(from_shard.table.select(single.column_names))
    assert contents([single.take(np.array([row]))[0]]) == contents([from_shard[0]])


def fake_hash(doc_id):
    return xxhash.xxh3_128_digest(doc_id.encode())


def rewrite_shards(path, *, with_hashes):
    """Write a folder's shards again, with hashes that follow from the ids or without any."""
    stored = StoredFolder(path)
    manifest = json.loads((path / "manifest.json").read_text())
    for hashes_path in path.glob("hashes-*"):
        hashes_path.unlink()
        del manifest["files"][hashes_path.name]
    for number, shard in enumerate(stored.shards()):
        table = shard.table
        if with_hashes:
            hashes = pa.array(map(fake_hash, table["id"].to_pylist()), shards.HASH_TYPE)
            table = table.add_column(3, CONTENT_HASH, hashes)
        chunks = shards.Chunks(shard.tokens, shard.target_bits, table, shard.starts, shard.numbers)
        manifest["files"] |= shards.write_shard(path, number, chunks)
    (path / "manifest.json").write_text(json.dumps(manifest))
    return path


def read_hashes(path):
    """Return (id, hash) for each span, as pyarrow alone reads them."""
    spans = pq.read_table(sorted(Path(path).glob("spans-*")))
    hashes = pq.read_table(sorted(Path(path).glob("hashes-*")))
    assert CONTENT_HASH not in spans.column_names
    assert hashes.schema == pa.schema({"doc": pa.int64(), "hash": pa.binary(16)})
    assert hashes["doc"].equals(spans["doc"])
    return list(zip(spans["id"].to_pylist(), hashes["hash"].to_pylist(), strict=True))


def expected_hashes(records):
    return sorted((record["id"], fake_hash(record["id"])) for record in records)


@pytest.fixture
def hashed(folder):
    """A copy of `folder` that has content hashes."""
    return rewrite_shards(shutil.copytree(folder, Path("hashed")), with_hashes=True)


def test_hashes_get_files_of_their_own_and_change_no_other_file(folder, hashed):
    rewrite_shards(folder, with_hashes=False)
    for path in folder.glob("*-0*"):
        assert path.read_bytes() == (hashed / path.name).read_bytes()
    assert sorted(read_hashes(hashed)) == expected_hashes(RECORDS)

    table = StoredFolder(hashed).read_checked_shard(1).table
    assert table[CONTENT_HASH].to_pylist() == list(map(fake_hash, table["id"].to_pylist()))
    assert CONTENT_HASH not in StoredFolder(folder).read_checked_shard(1).column_names
    assert defrag.verify(hashed, RECORDS)["files"] > defrag.verify(folder, RECORDS)["files"]


def test_traces_and_exports_do_not_show_hashes(folder, hashed):
    rewrite_shards(folder, with_hashes=False)
    for question in ({"chunk": 5}, {"id": "d3"}):
        assert PackedFolder(hashed).trace(**question) == PackedFolder(folder).trace(**question)
    defrag.export(folder, "without", format="parquet")
    defrag.export(hashed, "with", format="parquet")
    assert pq.read_table("with.parquet").equals(pq.read_table("without.parquet"))


@pytest.mark.parametrize("damage", [os.unlink, flip, lambda path: os.truncate(path, 10)])
def test_a_bad_hashes_file_stops_only_the_commands_that_use_it(folder, hashed, damage):
    damage(hashed / "hashes-00001.parquet")
    assert contents(PackedFolder(hashed)) == contents(PackedFolder(folder))
    assert len(StoredFolder(hashed).read_checked_shard(1, with_hashes=False)) == 4

    def remove(path):
        defrag.remove(path, "out", ids="d0")

    for command in (defrag.verify, READERS["shuffle"], READERS["repack"], remove):
        with pytest.raises(DefragError, match=r"hashes-00001\.parquet is (missing|damaged)"):
            command(hashed)


def test_shuffle_and_remove_carry_hashes_along(hashed):
    defrag.shuffle(hashed, "shuffled", seed=5, shard_chunks=1)
    assert sorted(read_hashes("shuffled")) == expected_hashes(RECORDS)

    # This empties a whole shard, and changes some others.
    removed_ids = {*PackedFolder("shuffled")[0].ids, "d7", "d8"}
    remaining = [record for record in RECORDS if record["id"] not in removed_ids]
    defrag.remove("shuffled", "removed", ids=removed_ids)
    defrag.shuffle("removed", "again", shard_chunks=1)
    for path in ("removed", "again"):
        assert sorted(read_hashes(path)) == expected_hashes(remaining)
        assert defrag.verify(path)


@pytest.mark.parametrize("order", [["old", "hashed"], ["hashed", "old"]])
def test_a_blend_has_null_hashes_for_a_folder_without_any(hashed, order):
    old_records = [record | {"id": f"old-{record['id']}"} for record in RECORDS[:20]]
    rewrite_shards(defrag.pack(old_records, "old", **OPTIONS).path, with_hashes=False)
    defrag.shuffle(order, "blend", shard_chunks=3)
    without_hashes = {record["id"]: None for record in old_records}
    assert dict(read_hashes("blend")) == dict(expected_hashes(RECORDS)) | without_hashes
    assert defrag.verify("blend")


@pytest.mark.parametrize("has_hashes", [True, False])
def test_left_out_records_hide_their_hashes_and_keep_them_when_removed(tmp_path, has_hashes):
    packed = defrag.pack(RECORDS, tmp_path / "packed", where="n >= 2", **OPTIONS)
    path = packed.path / "left-out.parquet"
    table = pq.read_table(path)
    assert table.schema == LEFT_OUT_SCHEMA and table.column_names[-1] == "hash"

    # Give the file known hashes, or no such column, as earlier releases wrote it.
    table = table.drop_columns(["hash"])
    hashes = [None, None]
    if has_hashes:
        hashes = [fake_hash("d0"), fake_hash("d1")]
        table = table.append_column("hash", pa.array(hashes, shards.HASH_TYPE))
    pq.write_table(table, path)
    manifest = json.loads((packed.path / "manifest.json").read_text())
    manifest["files"][path.name] = compute_checksum(path)
    (packed.path / "manifest.json").write_text(json.dumps(manifest))

    (record,) = PackedFolder(packed.path).left_out(id="d1")
    assert record["doc"] == 1 and "hash" not in record
    defrag.remove(packed.path, tmp_path / "removed", ids="d1")
    purged = pq.read_table(tmp_path / "removed/left-out.parquet")
    assert purged["id"].to_pylist() == ["d0", None]
    assert purged["hash"].to_pylist() == hashes
