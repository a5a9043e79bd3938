"""Any file gives the right documents or a clear error, wherever its blocks begin."""

import bz2
import gzip
import json
import lzma
import os
import zipfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import zstandard
from hypothesis import given, settings
from hypothesis import strategies as st
from support import GPT2, TEXTS, assert_holds, byte_ids, jsonl, load, unpack, write

import defrag
from defrag import DefragError
from defrag.read import json_files as lines
from defrag.read import records as rows
from defrag.read import table_files as tables
from defrag.read import text_files as texts
from defrag.read.files import InputFile
from defrag.tokenize import tokenizer as tokenizer_module

COMPRESSORS = {
    "gz": gzip.compress,
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zst": zstandard.ZstdCompressor(write_checksum=True).compress,
}
ONE = jsonl({"text": text} for text in TEXTS).encode()


def packed_into(factory, inputs, **options):
    options = {"tokenizer": "bytes", "chunk_size": 256, "strategy": "pad", "workers": 1} | options
    return defrag.pack(inputs, factory.mktemp("out"), **options)


@pytest.mark.parametrize("suffix", COMPRESSORS)
@settings(max_examples=60)
@given(st.data())
def test_a_damaged_compressed_file_never_passes_for_a_shorter_one(tmp_path_factory, suffix, data):
    stream = COMPRESSORS[suffix](ONE)
    damaged, place = bytearray(stream * 3), data.draw(st.integers(0, 3 * len(stream) - 1))
    if flipped := data.draw(st.sampled_from([0, 1, 128, 255, damaged[place]])):
        damaged[place] ^= flipped
    else:  # a cut between two streams leaves a valid file
        del damaged[place + (place and not place % len(stream)) :]
    path = write(tmp_path_factory.mktemp("in") / f"a.jsonl.{suffix}", bytes(damaged))
    try:
        assert_holds(packed_into(tmp_path_factory, path).path, byte_ids(TEXTS * 3))
    except DefragError as error:
        assert path.name in str(error)


def test_padded_and_empty_compressed_streams_are_read(pack, tmp_path):
    one, two = lzma.compress(ONE), bz2.compress(ONE)
    padded = write(tmp_path / "a.jsonl.xz", one + bytes(200_000) + one + bytes(4))
    assert_holds(
        pack([padded, write(tmp_path / "b.jsonl.bz2", bz2.compress(b"") + two)]).path,
        byte_ids(TEXTS * 3),
    )


RECORDS = st.sampled_from(
    [
        {"text": "a"}, {"id": 1, "content": "bb"}, {"_id": "x", "text": "c", "code": "200"}, {"text": None},
        {"text": None, "body": "d"}, {"input_ids": [65, 66]}, {"input_ids": []}, {"tokens": 3, "text": "e"},
        {"input_ids": [67, 0], "attention_mask": [True, False]}, {"input_ids": [1, True]}, {"other": 1},
        {"input_ids": [1, 2.0]}, {"input_ids": [68], "attention_mask": "no"}, {"text": 5},
    ]
)  # fmt: skip
EXAMPLES = st.sampled_from(
    [
        {"prompt": "q", "completion": "a"}, {"input_ids": [1, 2], "labels": [-100, 2], "id": 7},
        {"input_ids": [3, 4], "completion_mask": [0, 1]}, {"prompt": None, "completion": None}, {"other": 1},
    ]
)  # fmt: skip


@settings(max_examples=40)
@given(
    st.one_of(
        *(
            st.lists(kind, max_size=8).map(lambda more, last=last: [*more, last])
            for kind, last in (
                (RECORDS, {"text": "z"}),
                (EXAMPLES, {"prompt": "y", "completion": "z"}),
            )
        )
    ),
    st.integers(20, 120),
)
def test_no_result_depends_on_where_a_block_begins(tmp_path_factory, records, size):
    path, found = write(tmp_path_factory.mktemp("in") / "a.jsonl", jsonl(records)), []
    for block in (1, size, 1 << 20):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(lines, "BLOCK_BYTES", max(block, 12))
            folder = packed_into(tmp_path_factory, path, on_error="skip")
        chunks, spans = load(folder.path)
        found.append((chunks.tolist(), spans, folder.report()["ledger"]))
    assert found[0] == found[1] == found[2]


def test_records_of_one_input_may_use_different_fields(pack):
    padded = {"input_ids": [67, 0], "attention_mask": [True, False]}
    records = [{"text": "a"}, {"id": 2**70 + 1, "content": "b"}, {"input_ids": [65, 66.0]}, padded]
    packed = pack(records)
    assert_holds(packed.path, byte_ids(["a", "b", "AB", "C"]))
    assert packed.trace(doc=1)[0]["id"] == str(2**70 + 1)


@pytest.mark.parametrize(
    ("records", "options", "said"),
    [
        (
            [{"text": "a"}, {"text": None, "content": "b"}],
            {},
            "line 2: The field 'text' is null, but 'content'",
        ),
        ([{"key": 1, "text": "a"}], {"id_field": "kye"}, "'kye'"),
        ([{"id": "x" * 5000, "text": "a"}], {}, "limit of 4,096"),
        ([{"f": "x" * 50_000, "text": "a"}], {"keep_field": "f"}, "limit of 32 KB"),
        ([{"input_ids": [1, True]}], {}, "True, which is not a token id"),
        ([{"input_ids": [1], "attention_mask": "no"}], {}, "attention_mask"),
    ],
)
def test_records_whose_content_would_be_lost_are_refused(pack, records, options, said):
    with pytest.raises(DefragError, match=said):
        pack(records, **options)


@pytest.mark.parametrize("depth", [950, 1020, 5000])
@pytest.mark.parametrize("field", ["text", "id", "other"])
def test_a_record_that_is_nested_too_deeply_is_set_aside(pack, tmp_path, field, depth):
    deep = f'{{"text": "b", "{field}": {"[" * depth}{"]" * depth}}}'
    packed = pack(write(tmp_path / "a.jsonl", f'{{"text": "a"}}\n{deep}\n'), on_error="skip")
    assert "nested deeper" in json.loads((packed.path / "set-aside.jsonl").read_text())["cause"]


def test_encodings_are_named_and_never_guessed(pack, tmp_path):
    note, source = "# Encoding: latin-1 explained\ncafé\n", "# coding: latin-1\ncafé\n"
    files = [write(tmp_path / "a.md", note), write(tmp_path / "b.py", source.encode("latin-1"))]
    assert_holds(pack(files).path, byte_ids([note, source]))
    for name, content in (
        ("c.txt", "富士"),
        ("c.csv", "text\n富士"),
        ("c.jsonl", '{"text": "富士"}'),
    ):
        path = write(tmp_path / name, content.encode("shift_jis"))
        with pytest.raises(DefragError, match="--encoding"):
            pack(path)
        packed = pack(path, encoding="shift_jis")
        assert defrag.verify(packed, path)
        assert_holds(packed.path, byte_ids(["富士"]))
    with pytest.raises(DefragError, match=r"--encoding must name a text encoding .*not 'latin-99'"):
        pack(path, encoding="latin-99")


def test_an_ambiguous_file_is_refused_with_advice(pack, tmp_path, caplog):
    path = write(tmp_path / "a.tsv", 'id\ttext\n1\t"open\n2\tnext\n3\tis 5"\n')
    with pytest.raises(DefragError, match="--format tsv"):
        pack(path)
    assert_holds(pack(path, format="tsv").path, byte_ids(['"open', "next", 'is 5"']))
    assert_holds(pack(path, format="csv").path, byte_ids(["open\n2\tnext\n3\tis 5"]))
    assert_holds(
        pack(write(path, 'id\ttext\n1\t"two\n\tlines"\n')).path, byte_ids(["two\n\tlines"])
    )
    with pytest.raises(DefragError, match="remove any title above it"):
        pack(write(tmp_path / "a.csv", "My export,\r\n,\r\nid,text\r\n1,a\r\n"))
    with pytest.raises(DefragError, match=r"b\.jl holds JSON"):
        pack([write(tmp_path / "a.txt", "plain"), write(tmp_path / "b.jl", ONE)], on_error="skip")


@pytest.mark.parametrize(
    "named",
    [
        "d/**/*.jsonl",
        "d/*",
        "d",
        "local://{}/d/*",
        "local://{}/d/*/*.jsonl",
        "shell",
        "zip://d/*/*::file://{}/d.zip",
        "zip://::file://{}/d.zip",
    ],
)
@pytest.mark.parametrize("pattern", ["test", "b.jsonl", "*test/*"])
def test_exclude_applies_however_the_input_is_named(pack, tmp_path, monkeypatch, named, pattern):
    monkeypatch.chdir(tmp_path)
    with zipfile.ZipFile("d.zip", "w") as archive:
        for name, text in (("d/train/a.jsonl", "train"), ("d/test/b.jsonl", "test")):
            archive.write(write(tmp_path / name, jsonl([{"text": text}])), name)
    inputs = sorted(tmp_path.glob("d/*/*")) if named == "shell" else named.format(tmp_path)
    assert_holds(pack(inputs, exclude=pattern).path, byte_ids(["train"]))


@pytest.mark.parametrize("pattern", ["test/*", "d/test", "test/a.txt"])
@pytest.mark.parametrize("named", ["d", "d/*", "d/**/*", "shell"])
def test_an_exclude_pattern_may_name_folders(pack, tmp_path, monkeypatch, named, pattern):
    monkeypatch.chdir(tmp_path)
    files = [write(Path(f"d/{split}/a.txt"), split) for split in ("test", "train")]
    write(Path("d/train/__pycache__/a.txt"), "cache")
    assert_holds(
        pack(files if named == "shell" else named, exclude=pattern).path, byte_ids(["train"])
    )


def test_exclude_ignores_the_folders_above_an_input(pack, tmp_path):
    write(tmp_path / "build/project/build/a.txt", "built")
    inputs = [write(tmp_path / "build/project/a.txt", "a").parent, write(tmp_path / "b.txt", "b")]
    assert_holds(pack(inputs, exclude="build").path, byte_ids("ab"))


def test_an_arrow_stream_must_end_at_its_end_marker(pack, tmp_path):
    table, sink = pa.table({"text": ["a", "b"]}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    for damaged in ((whole := sink.getvalue().to_pybytes())[:-8], whole * 2):
        with pytest.raises(DefragError, match="end marker"):
            pack(write(tmp_path / "a.arrow", damaged))


def test_a_glob_does_not_match_the_output_folder(tmp_path):
    write(tmp_path / "a.jsonl", ONE + b"broken\n")
    for _ in range(2):
        options = {"tokenizer": "bytes", "chunk_size": 256, "on_error": "skip", "overwrite": True}
        packed = defrag.pack(f"{tmp_path}/**/*.jsonl", tmp_path / "out", **options)
    assert packed.report()["ledger"]["records"] == len(TEXTS) + 1


@pytest.mark.full
def test_the_transform_and_format_of_a_dataset_are_honoured(pack):
    from datasets import Dataset

    data = Dataset.from_dict({"text": ["a secret"], "content": ["shown"]})
    redacted = data.with_transform(
        lambda b: {"text": [t.replace("secret", "X") for t in b["text"]]}
    )
    assert_holds(pack(redacted).path, byte_ids(["a X"]))
    assert_holds(pack(data.with_format(columns=["content"])).path, byte_ids(["shown"]))


def test_tables_with_unusual_column_types_are_read(pack, tmp_path):
    far, views = (
        pa.array([2**60] * 3, pa.timestamp("us")),
        pa.array(["a", "b", "c"], pa.string_view()),
    )
    with pa.ipc.new_file(
        tmp_path / "a.arrow", (table := pa.table({"text": views, "seen": far})).schema
    ) as file:
        file.write(table)
    assert_holds(pack(tmp_path / "a.arrow", limit=2).path, byte_ids("ab"))
    for name, ids in (("a", [[], []]), ("b", [[65]])):
        pq.write_table(pa.table({"input_ids": ids}), tmp_path / f"{name}.parquet")
    pq.write_table(
        pa.table({"page": pa.StructArray.from_arrays([pa.array("xyz"), far], ["body", "seen"])}),
        tmp_path / "pq",
    )
    assert_holds(
        pack(tmp_path / "pq", format="parquet", text_field="page.body").path, byte_ids("xyz")
    )
    assert_holds(pack(f"{tmp_path}/*.parquet").path, byte_ids(["", "", "A"]))


def test_unreadable_files_in_a_source_tree_can_be_skipped(pack, tmp_path):
    write(tmp_path / "tree/a.py", "a")
    write(tmp_path / "tree/b.py", "version https://git-lfs.github.com/spec/v1\n")
    os.symlink("c.py", tmp_path / "tree/c.py")
    with pytest.raises(DefragError, match=r"b\.py: The file is a Git LFS pointer"):
        pack(tmp_path / "tree")
    assert pack(tmp_path / "tree", on_error="skip").report()["ledger"]["records_set_aside"] == {
        "unreadable": 2
    }


def test_blocks_are_sized_by_decoded_bytes(tmp_path, monkeypatch):
    for module in (rows, tables, texts):
        monkeypatch.setattr(module, "BLOCK_BYTES", 100_000)
    repeated = pa.repeat("x" * 10_000, 500)
    pq.write_table(pa.table({"text": repeated}), tmp_path / "a")
    with pa.ipc.new_file(
        tmp_path / "b", (table := pa.table({"text": repeated.dictionary_encode()})).schema
    ) as file:
        file.write(table)
    logs = [
        InputFile.local(str(write(tmp_path / f"{n}.gz", gzip.compress(b"x" * 10_000))))
        for n in range(500)
    ]
    a, b = (InputFile.local(str(tmp_path / name)) for name in "ab")
    for source in (tables.Parquet(a), tables.Arrow(b), texts.TextFiles("logs", logs, "", True)):
        counts = [len(read().lines) for read in source.blocks()]
        assert sum(counts) == 500 and max(counts) < 15


def test_bundled_small_files_keep_their_names_and_line_numbers(pack, tmp_path, monkeypatch):
    monkeypatch.setattr(rows, "BLOCK_RECORDS", 7)
    for n in range(30):
        write(tmp_path / f"in/{n:02}.jsonl", "\n" * n + jsonl([{"text": str(n)}]))
    pq.write_table(pa.table({"text": ["table"]}), tmp_path / "in/10.parquet")
    packed = pack(tmp_path / "in")
    assert [(s["file"][-8:], s["line"]) for s in packed.trace(doc=[10, 11, 30])] == [
        ("10.jsonl", 11),
        (".parquet", 1),
        ("29.jsonl", 30),
    ]
    write(tmp_path / "in/20.jsonl", "\n\nbroken\n")
    with pytest.raises(DefragError, match=r"20\.jsonl, line 3: The record is not valid JSON"):
        pack(tmp_path / "in")


@pytest.mark.full
@pytest.mark.parametrize("name", [GPT2, "google-t5/t5-small", "google-bert/bert-base-uncased"])
def test_a_long_text_is_tokenized_in_pieces_and_gets_the_same_ids(pack, monkeypatch, name):
    from tokenizers import Tokenizer

    monkeypatch.setattr(tokenizer_module, "_PIECE_BYTES", 5001)
    monkeypatch.setattr(tokenizer_module, "_BATCH_BYTES", 5001)
    runs = ["a" * 40_003, "7" * 30_001, "富士山" * 9001, "ab cd, " * 7000, "=" * 30_001]
    reference = Tokenizer.from_pretrained(name)
    reference.no_truncation()
    found = unpack(pack(runs, 4096, name, eos=1, bos=False).path)
    assert [found[doc][:-1] for doc in range(5)] == [
        reference.encode(run, add_special_tokens=False).ids for run in runs
    ]
