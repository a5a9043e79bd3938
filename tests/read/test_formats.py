"""Tables, token files, streams and URLs give the documents that JSONL would."""

import csv
import functools
import gzip
import http.server
import io
import json
import os
import threading

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import EOS, TEXTS, assert_holds, byte_ids, cli, jsonl, load, topical, write

import defrag
from defrag import DefragError
from defrag.read import json_files, table_files, token_files

RECORDS = [{"ID": f"r{i}", "Text": text} for i, text in enumerate(TEXTS)]
IDS = byte_ids(TEXTS)


SMALL = ("--tokenizer", "bytes", "--chunk-size", 64)


def delimited(delimiter, records=RECORDS):
    text = io.StringIO(newline="")
    csv.writer(text, delimiter=delimiter).writerows(
        [list(records[0]), *(r.values() for r in records)]
    )
    return text.getvalue()


def table(writer, records=RECORDS, rows=2):
    data, sink = pa.Table.from_pylist(records), io.BytesIO()
    with writer(sink, data.schema) as open_writer:
        open_writer.write_table(data, rows)
    return sink.getvalue()


SAME = {
    "array.json": json.dumps(RECORDS, indent=1),
    "one-line.json.gz": gzip.compress(json.dumps(RECORDS).encode()),
    "pretty.jsonl": "\n".join(json.dumps(record, indent=2) for record in RECORDS),
    "comma.csv": delimited(","),
    "excel.csv": "\ufeffsep=;\r\n" + delimited(";") + ";\r\n",
    "wide.tsv": delimited("\t").encode("utf-16"),
    "groups.parquet": table(pq.ParquetWriter),
    "ids.parquet": table(
        pq.ParquetWriter, [{"id": f"r{i}", "input_ids": ids} for i, ids in enumerate(IDS)], 4
    ),
    "padded.parquet": table(
        pq.ParquetWriter,
        [
            {"id": f"r{i}", "input_ids": [*ids, 0], "attention_mask": [1] * len(ids) + [0]}
            for i, ids in enumerate(IDS)
        ],
    ),
    "file.arrow": table(pa.ipc.new_file),
    "stream.arrow": table(pa.ipc.new_stream),
}
REFUSED = {
    "cut.json": (json.dumps(RECORDS, indent=1)[:-2], "cut off"),
    "broken.json": ('[\n{"text": "a"},\n{"text": b}]', "line 3: The file is not valid JSON"),
    "deep.json": ("[" * 100_000, "nested deeper"),
    "deep.jsonl": ('{"text": ' + "[" * 100_000, "line 1: .*nested deeper"),
    "quote.csv": ('id,text\n1,a\n2,"open\n3,b\n', "line 3: The file is not valid CSV"),
    "ragged.csv": ("id,text\n1,one, two\n", "line 2: The row has 3 cells, but the header has 2"),
    "latin.csv": (b"text\ncaf\xe9\n", "line 2: The line is not valid UTF-8"),
    "pointer.parquet": ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
    "cut.parquet": (table(pq.ParquetWriter)[:-20], "cut off"),
    "cut.arrow": (table(pa.ipc.new_stream)[:-8], "cut off"),
    "range.parquet": (
        table(pq.ParquetWriter, [{"tokens": [1]}] * 2 + [{"tokens": [-5]}]),
        "row 3: The token id -5",
    ),
    "null.parquet": (
        table(pq.ParquetWriter, [{"tokens": [1, None]}]),
        "row 1: .*None, which is not a token id",
    ),
    "odd.bin": (bytes(7), "cut off"),
    "no-eos.bin": (bytes(8), "has no EOS"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_format_gives_the_same_documents_and_ids(pack, tmp_path, name):
    folder = pack(write(tmp_path / name, SAME[name]))
    assert_holds(folder.path, IDS)
    assert all(span["id"] == f"r{span['doc']}" for span in load(folder.path)[1])


@pytest.mark.parametrize("name", REFUSED)
def test_the_error_for_a_damaged_file_names_the_file_and_the_cause(pack, tmp_path, name):
    with pytest.raises(DefragError, match=f"{name}.*{REFUSED[name][1]}"):
        pack(write(tmp_path / name, REFUSED[name][0]))


@pytest.mark.parametrize("name", ["a.json", "a.parquet", "a.arrow", "a.bin", "a.npy", "a.idx"])
@pytest.mark.filterwarnings("ignore")
@pytest.mark.full
def test_small_blocks_and_several_readers_lose_no_row(pack, tmp_path, monkeypatch, name):
    monkeypatch.setattr(json_files, "_READ_BYTES", 7)
    monkeypatch.setattr(table_files, "BLOCK_BYTES", 900)
    monkeypatch.setattr("defrag.read.records.BLOCK_BYTES", 900)
    monkeypatch.setattr(token_files, "BLOCK_BYTES", 400)
    documents = byte_ids(record["text"] for record in topical(50, words=(1, 40)))
    records = [{"tokens": ids} for ids in documents]
    flat = np.concatenate(documents).astype("u2")
    path = tmp_path / name
    if name == "a.idx":
        import torch
        from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

        builder = IndexedDatasetBuilder(str(tmp_path / "a.bin"), np.int32)
        for ids in documents:
            builder.add_document(torch.tensor(ids[:-1]), [2, len(ids) - 3])
        builder.finalize(str(path))
    elif name == "a.npy":
        np.save(path, flat)
    else:
        forms = {
            "a.json": json.dumps(records),
            "a.parquet": table(pq.ParquetWriter, records, 23),
            "a.arrow": table(pa.ipc.new_stream, records, 23),
        }
        write(path, forms.get(name, flat.tobytes()))
    folder = pack(tmp_path if name == "a.idx" else path, workers=3)
    assert_holds(folder.path, documents)
    assert name == "a.json" or all(span["line"] == span["doc"] + 1 for span in load(folder.path)[1])
    assert_holds(pack(path, limit=31).path, documents[:31])


def test_dotted_names_reach_the_nested_fields_of_a_table(pack, tmp_path):
    path = write(
        tmp_path / "a.parquet",
        table(
            pq.ParquetWriter, [{"page": {"body": t}} for t in TEXTS] + [{"page": {"body": None}}]
        ),
    )
    assert_holds(pack(path, text_field="page.body").path, IDS)


def test_text_can_be_read_as_one_document_on_each_line(pack, tmp_path):
    path = write(
        tmp_path / "data.txt", "\r\n\r\n".join(text.replace("\n", "<@x(x!>") for text in TEXTS)
    )
    assert_holds(pack(path, newline_marker="<@x(x!>").path, IDS)


@pytest.mark.full
def test_hugging_face_datasets_are_read(pack, tmp_path):
    import datasets

    whole = datasets.Dataset.from_list(RECORDS)
    datasets.DatasetDict(train=whole.select([5, 0]), test=whole).save_to_disk(tmp_path / "saved")
    assert_holds(pack(tmp_path / "saved/test").path, IDS)
    assert_holds(pack(tmp_path / "saved", split="train").path, [IDS[5], IDS[0]])
    for named in (
        tmp_path / "saved",
        sorted((tmp_path / "saved").iterdir()),
        f"{tmp_path}/saved/*",
    ):
        assert_holds(pack(named).path, [IDS[5], IDS[0]])
    datasets.DatasetDict(train=whole, extra=whole).save_to_disk(tmp_path / "unclear")
    with pytest.raises(DefragError, match=r"splits train, extra\. Choose one with --split"):
        pack(tmp_path / "unclear")
    write(tmp_path / "local/train.jsonl", jsonl(RECORDS[:1]))
    write(tmp_path / "local/validation.jsonl", jsonl(RECORDS))
    assert_holds(
        pack(tmp_path / "local", format="dataset", split="validation", limit=4).path, IDS[:4]
    )


def test_records_are_read_from_standard_input(tmp_path):
    cli(
        "pack",
        "-",
        "-o",
        tmp_path / "out",
        *SMALL,
        input=jsonl(RECORDS),
    )
    assert_holds(tmp_path / "out", IDS)


def test_inputs_are_read_from_urls(pack, tmp_path):
    write(tmp_path / "in/1.jsonl.gz", gzip.compress(jsonl(RECORDS[:2]).encode()))
    write(tmp_path / "in/2.parquet", table(pq.ParquetWriter, RECORDS[2:]))
    for url in (f"file://{tmp_path}/in", f"file://{tmp_path}/in/*"):
        assert_holds(pack(url).path, IDS)
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "in")
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        root = f"http://127.0.0.1:{server.server_port}"
        try:
            cli(
                "pack",
                f"{root}/1.jsonl.gz?key=secret",
                f"{root}/2.parquet",
                "-o",
                tmp_path / "out",
                *SMALL,
            )
            with pytest.raises(DefragError, match=r"3\.jsonl cannot be read"):
                pack(f"{root}/3.jsonl")
        finally:
            server.shutdown()
    assert_holds(tmp_path / "out", IDS)
    assert "secret" not in (tmp_path / "out/manifest.json").read_text()


@pytest.mark.parametrize("compress", [bytes, gzip.compress])
def test_bad_records_are_set_aside_with_their_line_numbers(pack, tmp_path, monkeypatch, compress):
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 20)
    monkeypatch.setattr(json_files, "MAX_RECORD_BYTES", 100)
    content = [
        '{"txt": "a"}',
        '{"text": "b"}',
        "",
        "{oops",
        json.dumps({"text": "x" * 700}),
        '{"text": 4}',
        '{"text": "c"}',
    ]
    path = write(tmp_path / "a.jsonl", compress("\n".join(content).encode()))
    folder = pack(path, on_error="skip")
    assert_holds(folder.path, [[], [98, EOS], [], [], [], [99, EOS]])
    aside = [
        json.loads(line) for line in (folder.path / "set-aside.jsonl").read_text().splitlines()
    ]
    assert [(entry["doc"], entry["line"], entry["record"]) for entry in aside] == [
        (0, 1, {"txt": "a"}),
        (2, 4, "{oops"),
        (3, 5, None),
        (4, 6, {"text": 4}),
    ]
    assert "larger than the limit" in aside[2]["cause"] and aside[0]["file"] == str(path)
    ledger = folder.report()["ledger"]
    assert (ledger["records"], ledger["empty_documents"], ledger["records_set_aside"]) == (
        6,
        0,
        {"unreadable": 4},
    )


def test_skipping_never_hides_a_cut_off_file(pack, tmp_path):
    with pytest.raises(DefragError, match="cut off"):
        pack(
            write(tmp_path / "a.jsonl.gz", gzip.compress(jsonl(topical(99)).encode())[:-50]),
            on_error="skip",
        )


def test_a_megatron_pair_named_by_both_its_files_is_read_once(pack, tmp_path):
    defrag.export(pack(TEXTS, 64), tmp_path / "x", format="megatron")
    one, both = (
        pack([tmp_path / name for name in names]).report()["ledger"]["tokens_in"]
        for names in (["x.idx"], ["x.bin", "x.idx"])
    )
    assert one == both


def test_records_without_a_suffix_and_a_file_named_twice_are_refused(pack, tmp_path):
    path = write(tmp_path / "part-00000", jsonl(RECORDS))
    with pytest.raises(DefragError, match="--format jsonl"):
        pack(path)
    assert pack(path, format="text").report()["ledger"]["records"] == 1
    with pytest.raises(DefragError, match="named more than once"):
        pack([path, path], format="jsonl")


@pytest.mark.parametrize(("suffix", "form"), [(".jsonl", None), (".txt", "jsonl"), ("", "jsonl")])
def test_a_data_file_that_is_named_like_a_licence_is_read(pack, tmp_path, suffix, form):
    for name in ("license", "python"):
        write(tmp_path / "in" / f"{name}{suffix}", jsonl([{"text": name}]))
    write(tmp_path / "in" / "README.txt", "About these.")
    assert_holds(pack(tmp_path / "in", format=form).path, byte_ids(["license", "python"]))


def test_equal_paths_in_two_folders_are_not_one_keep_together_set(pack, tmp_path):
    folders = [write(tmp_path / name / "src/a.py", name).parent.parent for name in ("x", "old/y")]
    with pytest.raises(DefragError, match="name the folder above them"):
        pack(folders, keep_together="root")


def test_files_of_equal_size_and_time_are_not_duplicate_inputs(pack, tmp_path):
    paths = [write(tmp_path / f"{name}.jsonl", jsonl([{"text": name}])) for name in "abcd"]
    for path in paths:
        os.utime(path, (0, 0))
    assert_holds(pack([pack(paths[:2]), pack(paths[2:])]).path, byte_ids("abcd"))


def test_wide_tokens_are_not_read_as_narrow_ones(pack, tmp_path):
    np.concatenate(IDS).astype(np.uint32).tofile(path := tmp_path / "wide.bin")
    with pytest.raises(DefragError, match="--token-dtype"):
        pack(path)
    assert_holds(pack(path, token_dtype="uint32").path, [ids for ids in IDS if ids])


def test_a_glob_reads_the_folders_that_it_matches_and_respects_exclude(pack, tmp_path):
    (tmp_path / "in/sub").mkdir(parents=True)
    for name in ("a.txt", "b.txt", "sub/c.txt"):
        write(tmp_path / "in" / name, name)
    folder = pack(str(tmp_path / "in/*"), exclude="b.*")
    assert_holds(folder.path, byte_ids(["a.txt", "sub/c.txt"]))
