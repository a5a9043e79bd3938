"""A packed folder that is read as an input passes on the content hashes of its documents."""

from types import SimpleNamespace

import pyarrow as pa
import pytest

from defrag.documents.buffer import CONTENT_HASH
from defrag.folder.reader import StoredFolder
from defrag.read.packed import open_packed_source
from defrag.read.where import WhereFilter

EMPTY_DOC = 7


def fake_hash(doc):
    return doc.to_bytes(16, "little")


@pytest.fixture
def read_blocks(pack, records, small_parts, tmp_path):
    """Return a function that reads one folder's blocks, as if it did or did not store hashes."""
    texts = [record["text"] for record in records]
    texts[EMPTY_DOC] = ""
    path = pack(texts, 128, strategy="best-fit").path

    def read(*, has_hashes):
        folder = StoredFolder(path)
        read_real_shard = folder.read_checked_shard

        def read_shard(number):
            shard = read_real_shard(number)
            names = [name for name in shard.column_names if name != CONTENT_HASH]
            table = shard.table.select(names)
            if has_hashes:
                hashes = pa.array(map(fake_hash, table["doc"].to_pylist()), pa.binary(16))
                table = table.append_column(CONTENT_HASH, hashes)
            return SimpleNamespace(table=table, column=shard.column, column_names=names)

        folder.read_checked_shard = read_shard
        source = open_packed_source("input", [folder], tmp_path / f"scratch-{has_hashes}")
        return [read_block() for read_block in source.blocks()]

    return read


def read_hashes(blocks):
    assert {block.records[CONTENT_HASH].type for block in blocks} == {pa.binary(16)}
    return [value for block in blocks for value in block.records[CONTENT_HASH].to_pylist()]


def test_each_record_has_its_hash_and_a_record_that_is_not_held_has_null(read_blocks, records):
    expected = [fake_hash(doc) for doc in range(len(records))]
    expected[EMPTY_DOC] = None
    assert read_hashes(read_blocks(has_hashes=True)) == expected


def test_a_folder_without_hashes_gives_nulls_and_the_same_blocks(read_blocks, records):
    old_blocks = read_blocks(has_hashes=False)
    new_blocks = read_blocks(has_hashes=True)
    assert read_hashes(old_blocks) == [None] * len(records)
    assert len(old_blocks) > 2
    old_sizes = [(len(block.lines), block.size) for block in old_blocks]
    assert old_sizes == [(len(block.lines), block.size) for block in new_blocks]


def test_the_hash_is_not_mistaken_for_one_of_the_users_fields(read_blocks):
    block = read_blocks(has_hashes=True)[0]
    assert CONTENT_HASH not in block.field_names()
    assert CONTENT_HASH not in block.column("absent")[0].cause
    result = WhereFilter(f'"{CONTENT_HASH}" IS NOT NULL').evaluate(block)
    assert not result.is_true.any()
    assert not any(mask.any() for mask in result.has_value.values())
