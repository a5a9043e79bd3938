"""Whoever reads a packed folder gets what was written, or an error."""

import json
import os
import shutil
from collections import OrderedDict
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
import pytest
from support import FIXTURES

import defrag
from defrag import DefragError, PackedFolder
from defrag.folder import access, output, shards
from defrag.folder.following import FollowedFolder
from defrag.folder.reader import StoredFolder, refuse_mixed_sides
from defrag.run import stages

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
    monkeypatch.setattr("defrag.folder.reader._held_spans", OrderedDict())
    return shutil.copytree(made / "new", Path("folder"))


def without_indexes(path):
    """As earlier releases wrote it."""
    manifest = json.loads((path / "manifest.json").read_text())
    for index in path.glob("index-*"):
        index.unlink()
        del manifest["files"][index.name]
    (path / "manifest.json").write_text(json.dumps(manifest))


def flip(path, place=-1):
    data = bytearray(path.read_bytes())
    data[place] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(0, path.stat().st_mtime_ns + 1))  # the clock may be coarse


def contents(chunks):
    return [
        (c.tokens.tolist(), c.targets.tolist(), c.spans.tolist(), c.ids, c.fields) for c in chunks
    ]


@pytest.mark.parametrize("is_old", [False, True])
def test_chunks_are_what_numpy_and_parquet_read(folder, is_old):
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


def test_any_flipped_bit_of_an_index_is_found(folder):
    packed, path = PackedFolder(folder), folder / "index-00000.bin"
    for place in range(0, path.stat().st_size, 3):
        flip(path, place)
        with pytest.raises(DefragError, match=r"index-00000\.bin is damaged"):
            list(packed)
        flip(path, place)


def test_a_whole_shard_of_another_packing_is_found(folder, made):
    manifest = json.loads((folder / "manifest.json").read_text())
    for path in (made / "other").glob("*-00001.*"):
        shutil.copy(path, folder)
        manifest["files"][path.name]["bytes"] = path.stat().st_size  # as if the sizes were alike
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DefragError, match=r"chunks-00001\.npy is damaged"):
        PackedFolder(folder)[4]


@pytest.mark.parametrize("harm", [os.unlink, lambda path: os.truncate(path, 10)])
@pytest.mark.parametrize("kind", ["chunks", "targets", "spans", "index"])
def test_an_incomplete_folder_does_not_open_but_is_explained_and_replaced(folder, kind, harm):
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
def test_a_releases_folder_is_checked_once_and_again_if_it_changes(release, tmp_path, monkeypatch):
    packed, summed = PackedFolder(shutil.copytree(FIXTURES / release, tmp_path / "old")), []
    real = access.describe_file
    monkeypatch.setattr(access, "describe_file", lambda path: summed.append(path) or real(path))
    assert len([*packed, *packed]) == 2 * len(packed) and len(summed) == len(set(summed)) > 0
    flip(packed.path / "chunks-00000.npy")
    with pytest.raises(DefragError, match="its checksum differs"):
        packed[0]


def test_a_chunk_costs_no_whole_file_and_spans_cost_no_tokens(folder, monkeypatch):
    summed, real = [], access.describe_file
    monkeypatch.setattr(access, "describe_file", lambda path: summed.append(path) or real(path))
    assert contents(PackedFolder(folder)) and not summed
    assert all(shard.loads.all() for shard in StoredFolder(folder).shards())
    assert {path.suffix for path in summed} == {".parquet"}


@pytest.mark.parametrize("is_old", [False, True])
def test_no_file_stays_open(folder, is_old):
    if is_old:
        without_indexes(folder)
    before = len(os.listdir("/dev/fd"))
    chunks = list(PackedFolder(folder))
    assert len(os.listdir("/dev/fd")) <= before and len(chunks) > 20


@pytest.mark.parametrize("open_", [PackedFolder, lambda path: FollowedFolder(path, 5)])
def test_a_removed_document_is_not_served_again(folder, open_):
    reader = open_(folder)
    defrag.remove(folder, folder, ids=reader[0].ids[0], overwrite=True)
    with pytest.raises(DefragError, match="was replaced"):
        reader[0]


def test_a_follower_checks_its_chunks_and_knows_its_side(folder, monkeypatch):
    defrag.pack(RECORDS, "split", validation="30%", **OPTIONS)
    followers = []

    def follow(*_):
        followers.append(follower := FollowedFolder(Path("out"), 5))
        with pytest.raises(DefragError, match="out is held out"):
            refuse_mixed_sides([follower, StoredFolder(folder)])
        flip(path := output.job_folder(Path("out")) / "staged/chunks-00000.npy")
        with pytest.raises(DefragError, match="is damaged"):
            follower[len(follower) - 1]
        flip(path)

    monkeypatch.setattr(stages, "refuse_damaged", follow)
    published = defrag.pack("split-valid", "out", **OPTIONS)
    assert contents(map(followers[0].__getitem__, range(len(published)))) == contents(published)
    assert FollowedFolder(Path("out"), 5).is_validation
