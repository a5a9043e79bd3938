"""The external shuffle loses no row, and commands give the same bytes however work is divided."""

import json
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import assert_holds, byte_ids, data_files, jsonl, write

import defrag
from defrag.batches.order import Blend
from defrag.folder import write as writing
from defrag.read import json_files, table_files
from defrag.read import records as rows
from defrag.read.inputs import find_sources
from defrag.read.sources import ReadContext, distribute_blocks
from defrag.report import audit
from defrag.select import duplicates
from defrag.settings import Settings
from defrag.support import external_shuffle
from defrag.support.arrays import numbers_to_arrow
from defrag.support.workers import INLINE_WORKERS, start_workers


@settings(max_examples=30)
@given(st.integers(1, 60), st.lists(st.lists(st.integers(0, 59)), max_size=5), st.booleans())
def test_each_row_reaches_its_partition_once(count, targets_by_task, in_sections):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patch:
        patch.setattr(external_shuffle, "_MAX_FAN_OUT", 4)
        with external_shuffle.open_external_shuffle(
            Path(name, "shuffle"), count, INLINE_WORKERS, in_sections
        ) as shuffle:
            scattered, expected = [], [[] for _ in range(count)]
            for task, targets in enumerate(np.array(own, int) % count for own in targets_by_task):
                values = 1000 * task + np.arange(len(targets))
                scattered.append(
                    shuffle.scatter(task, pa.table({"v": numbers_to_arrow(values)}), targets)
                )
                for value, target in zip(values, targets, strict=True):
                    expected[target].append(value)

            def read(partition):
                return sorted(
                    value for table in partition.tables() for value in table["v"].to_pylist()
                )

            assert (
                list(shuffle.map_partitions(INLINE_WORKERS, "", read, scattered, [()] * count))
                == expected
            )
        assert not list(Path(name).iterdir())


def test_no_damaged_byte_of_a_partition_is_read(tmp_path):
    with external_shuffle.open_external_shuffle(tmp_path / "shuffle", 3, INLINE_WORKERS) as shuffle:
        ((path, *_),) = shuffle.scatter("a", pa.table({"v": [1, 2]}), np.array([0, 2]))
        data = path.read_bytes()
        cut = [data[:size] for size in range(0, len(data), 7)]
        flipped = [data[:i] + bytes([data[i] ^ 1]) + data[i + 1 :] for i in range(0, len(data), 5)]
        for damaged in (*cut, *flipped, bytes(len(data))):
            path.write_bytes(damaged)
            try:
                found = [
                    external_shuffle.Partition([(path, number)]).table() for number in range(3)
                ]
            except defrag.DefragError:
                continue
            assert [table and table["v"].to_pylist() for table in found] == [[1], None, [2]]


@settings(max_examples=40)
@given(
    st.lists(st.tuples(st.integers(1, 20), st.integers(1, 3)), min_size=1, max_size=4),
    st.sampled_from(["stop", "repeat", "reweigh"]),
    st.integers(0, 9),
)
def test_finding_a_chunks_positions_is_the_inverse_of_the_blends_order(corpora, exhausted, seed):
    sizes, weights = zip(*corpora, strict=True)
    blend, found = Blend([[size] for size in sizes], weights, exhausted, seed), {}
    for corpus, size in enumerate(sizes):
        chunks, places = blend.find_positions(
            corpus, np.arange(size), range(blend.counts[corpus] // size + 1)
        )
        found |= {place: (corpus, chunk) for chunk, place in zip(chunks, places, strict=True)}
    assert found == dict(
        enumerate(zip(*blend.chunks_at_positions(0, len(blend), 0, False), strict=True))
    )


def run_all_commands(folder, corpus, **how):
    """Run every command that writes files, and return those files' contents by name."""
    choice = {"dedupe": "near", "budget": 120_000, "validation": "10%", "link_field": "links"}
    packed = defrag.pack(
        corpus, folder / "p", tokenizer="bytes", chunk_size=512, buffer_size=90, **choice, **how
    )
    defrag.pack(
        packed.path, folder / "again", chunk_size=300, strategy="best-fit", link_field="", **how
    )
    defrag.shuffle(packed, folder / "s", shard_chunks=7, **how)
    defrag.remove(folder / "s", folder / "s", ids=packed[0].ids, overwrite=True, **how)
    for form in ("megatron", "bin", "longalign", "sorted", "parquet"):
        options = {"longalign_length": 512} if form == "longalign" else {}
        output = folder / f"x/{form}"
        defrag.export(folder / "s", output, format=form, budget="150chunks", **options, **how)
    assert defrag.verify(packed, corpus, **how) and defrag.verify(folder / "s", **how)
    found = {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*.*")}
    return {
        name: json.loads(data)["ledger"]
        if name.suffix == ".json" and name.parts[0] != "x"
        else data
        for name, data in found.items()
    }


@pytest.fixture(scope="module")
def linked(tmp_path_factory, records):
    copies = [
        own | {"id": f"c{n}", "text": own["text"] + " x" * (n % 2)}
        for n, own in enumerate(records[::9])
    ]
    every = [
        own | {"links": [f"d{n * 7 % 600}"] * (n % 3 == 0)}
        for n, own in enumerate(records + copies)
    ]
    return write(
        tmp_path_factory.mktemp("linked") / "a.jsonl.zst",
        pa.compress(jsonl(every).encode(), "zstd", True),
    )


def test_small_partitions_and_extra_shuffle_rounds_give_the_same_bytes(
    linked, tmp_path, monkeypatch
):
    monkeypatch.setattr(writing, "chunks_per_shard", lambda *_: 9)
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 20_000)
    expected = run_all_commands(tmp_path / "whole", linked, workers=1)
    monkeypatch.setattr(external_shuffle, "_MAX_FAN_OUT", 3)
    monkeypatch.setattr(external_shuffle, "SCATTER_BYTES", 30_000)
    monkeypatch.setattr("defrag.documents.fetch._MAX_BYTES_IN_PLACE", 0)
    monkeypatch.setattr(audit, "_DOCUMENTS_PER_TASK", 70)
    monkeypatch.setattr(duplicates, "_DOCUMENTS_PER_PARTITION", 200)
    monkeypatch.setattr("defrag.read.packed._MAX_RANDOM_ACCESS_BYTES", 40_000)
    assert run_all_commands(tmp_path / "parted", linked, workers=3) == expected


def test_text_beside_examples_is_the_same_read_in_place_or_shuffled(records, tmp_path, monkeypatch):
    examples = [{"prompt": record["id"], "completion": record["text"][:200]} for record in records]
    inputs = [
        write(tmp_path / "a.jsonl", jsonl(records)),
        write(tmp_path / "b.jsonl", jsonl(examples)),
    ]
    options = {"tokenizer": "bytes", "chunk_size": 1024, "buffer_size": 400}
    defrag.pack(inputs, tmp_path / "in-place", **options)
    monkeypatch.setattr("defrag.documents.fetch._MAX_BYTES_IN_PLACE", 0)
    defrag.pack(inputs, tmp_path / "shuffled", **options)
    assert data_files(tmp_path / "in-place") == data_files(tmp_path / "shuffled")
    assert defrag.verify(tmp_path / "in-place", inputs)["against_inputs"]


@pytest.mark.full
def test_an_executor_of_other_processes_gives_the_same_bytes(linked, tmp_path):
    with ProcessPoolExecutor(1, get_context("spawn")) as executor:
        found = run_all_commands(tmp_path / "there", linked, workers=2, executor=executor)
    assert found == run_all_commands(tmp_path / "here", linked, workers=1)


@pytest.mark.parametrize("name", ["a.parquet", "a.jsonl.zst", "a.csv"])
def test_processes_share_a_file_and_decode_it_once(records, tmp_path, monkeypatch, pack, name):
    for module in (rows, json_files, table_files):
        monkeypatch.setattr(module, "BLOCK_BYTES", 4000)
    monkeypatch.setattr("defrag.read.sources.BLOCK_BYTES", 4000)
    pq.write_table(pa.Table.from_pylist(records), tmp_path / "a.parquet", 25)
    write(tmp_path / "a.jsonl.zst", pa.compress(jsonl(records).encode(), "zstd", True))
    write(
        tmp_path / "a.csv", "id,text\n" + "".join(f"{own['id']},{own['text']}\n" for own in records)
    )
    (source,) = find_sources(
        tmp_path / name, ReadContext(Settings.from_options(8, {}), 0, "uint16", None), tmp_path
    )
    decoded, real = [], type(source).blocks
    monkeypatch.setattr(
        type(source), "blocks", lambda self: (decoded.append(1) or b for b in real(self))
    )
    with (
        start_workers(4, INLINE_WORKERS.executor) as others,
        distribute_blocks([source], others, tmp_path) as shares,
    ):
        blocks = sorted(
            (number, read().document_ids(None)) for _, own in shares for number, read in own
        )
    assert len(shares) >= 4 and len(decoded) == len(blocks) > 20
    assert [name for _, ids in blocks for name in ids] == [record["id"] for record in records]
    packed = pack(tmp_path / name, strategy="pad", workers=4, executor=INLINE_WORKERS.executor)
    assert_holds(packed.path, byte_ids(record["text"] for record in records))
    assert packed.trace(id="d599")[0]["line"] == 600 + name.endswith("csv")


def test_examples_keep_their_targets_through_the_external_shuffle(pack, records, monkeypatch):
    examples = [{"prompt": own["id"], "completion": own["text"][:200]} for own in records]
    first = pack(examples, 301, strategy="best-fit")
    expected = data_files(pack(first.path, 500, strategy="best-fit").path)
    monkeypatch.setattr("defrag.read.packed._MAX_RANDOM_ACCESS_BYTES", 20_000)
    again = pack(first.path, 500, strategy="best-fit")
    assert data_files(again.path) == expected and defrag.verify(again, examples)
