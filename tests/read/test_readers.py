"""JSON lines, source files and folders are read correctly, and bad input gets a clear error."""

import bz2
import gzip
import io
import json
import lzma
from pathlib import Path

import pytest
import zstandard
from support import TEXTS, assert_holds, byte_ids, jsonl, load, topical, write

from defrag import DefragError
from defrag.read import json_files
from defrag.read.files import InputFile
from defrag.read.json_files import JSONL

RECORDS = [{"id": i, "text": text} for i, text in enumerate(TEXTS)]
CLEAN, FRONT, BACK = (jsonl(part).encode() for part in (RECORDS, RECORDS[:2], RECORDS[2:]))
BOM = "\ufeff".encode()

SAME = {
    "marks.jsonl": BOM + FRONT + BOM + BACK,
    "windows.jsonl": CLEAN.replace(b"\n", b"\r\n"),
    "gaps.ndjson": b"\n" + CLEAN.replace(b"}\n", b"}\n \t\n").rstrip(),
    "wide.JSONL": CLEAN.decode().encode("utf-16"),
    "nan.jsonl": jsonl({**record, "score": float("inf")} for record in RECORDS),
    "other-field.json": jsonl({"Content": text, "tokens": 12} for text in TEXTS),
    "members.json.gz": gzip.compress(FRONT) + gzip.compress(BACK),
    "frames.jsonl.zst": zstandard.compress(FRONT) + zstandard.compress(BACK),
    "a.jsonl.bz2": bz2.compress(CLEAN),
    "a.jsonl.xz": lzma.compress(CLEAN),
    "unnamed-gzip.jsonl": gzip.compress(CLEAN),
    "[odd] name.jsonl": CLEAN,
}
REFUSED = {
    "empty.jsonl": (b"", "no documents"),
    "blank.jsonl": (jsonl([{"text": ""}]), "every document is empty"),
    "broken.jsonl": (FRONT + b'\n{"text": "open\n' + BACK, "line 4: The record is not valid JSON"),
    "latin.jsonl": (FRONT + b'{"text": "caf\xe9"}\n', "line 3: The record is not valid UTF-8"),
    "fields.jsonl": (
        jsonl([{"q": "a", "r": "b"}]),
        r"line 1: The record has no field 'text'\. Its fields include: q, r\. .*--text-field",
    ),
    "two.jsonl": (jsonl([{"body": "a", "content": "b"}]), "line 1: Both .* --text-field"),
    "later.jsonl": (FRONT + b'{"txet": "a"}', "line 3: The record has no field 'text'"),
    "number.jsonl": (FRONT + b'{"text": 5}', "line 3: .*must be text"),
    "scalar.jsonl": (FRONT + b"5", "line 3: .*must be a JSON object"),
    "negative.jsonl": (jsonl([{"tokens": [1]}, {"tokens": [2, -1]}]), "line 2: The token id -1"),
    "wrapping.jsonl": (jsonl([{"tokens": [65_537]}]), "line 1: The token id 65537 is outside"),
    "fraction.jsonl": (jsonl([{"tokens": [1, 2.5]}]), "line 1: .* 2.5, which is not a token id"),
    "cut.jsonl.gz": (gzip.compress(CLEAN)[:-4], "cut off"),
    "cut.jsonl.zst": (zstandard.compress(FRONT) + zstandard.compress(BACK)[:-3], "cut off"),
    "cut.jsonl.xz": (lzma.compress(CLEAN)[:-9], "cut off"),
    "picture.png": (b"\x89PNG\0\0", "binary file"),
    "latin.txt": (b"one\ncaf\xe9", "line 2 is not valid UTF-8"),
}


@pytest.mark.parametrize("name", SAME)
def test_every_encoding_and_compression_of_a_corpus_gives_the_same_documents(pack, tmp_path, name):
    assert_holds(pack(write(tmp_path / name, SAME[name])).path, byte_ids(TEXTS))


@pytest.mark.parametrize("name", REFUSED)
def test_bad_input_is_refused_with_its_file_and_line_and_nothing_is_published(pack, tmp_path, name):
    content, cause = REFUSED[name]
    with pytest.raises(DefragError, match=f"{name}.*{cause}"):
        pack(write(tmp_path / name, content))
    assert not [*tmp_path.glob("*/chunks-*"), *tmp_path.glob("*/manifest.json")]


def test_empty_documents_keep_their_numbers(pack):
    folder = pack([{"text": None}, {"text": "a"}, {"text": ""}, {"text": "b"}])
    assert_holds(folder.path, byte_ids(["", "a", "", "b"]))
    assert folder.report()["ledger"]["empty_documents"] == 2


def test_text_and_id_fields_may_be_nested_and_in_any_letter_case(pack):
    records = [
        {"text": "no", "doc": {"Body": text}, "meta": {"url": f"u{i}"}}
        for i, text in enumerate(TEXTS)
    ]
    folder = pack(records, text_field="doc.body", id_field="meta.url")
    assert_holds(folder.path, byte_ids(TEXTS))
    assert all(span["id"] == f"u{span['doc']}" for span in load(folder.path)[1])


def test_inputs_may_be_files_globs_or_folders(pack, tmp_path):
    first = write(tmp_path / "in/a/1.jsonl", FRONT)
    second = write(tmp_path / "in/b.jsonl.gz", gzip.compress(BACK))
    for name in ("_SUCCESS", ".hidden", "README.md"):
        write(tmp_path / "in" / name, "not data")
    for inputs in (tmp_path / "in", str(tmp_path / "in/**/*.jsonl*"), [first, second]):
        assert_holds(pack(inputs).path, byte_ids(TEXTS))
    assert_holds(pack([second, first]).path, byte_ids(TEXTS[2:] + TEXTS[:2]))
    with pytest.raises(DefragError, match="look like file names"):
        pack([str(first)])
    for inputs in ([str(tmp_path), str(first)], [tmp_path, str(first)]):
        with pytest.raises(DefragError, match="look like file names"):
            pack(inputs)
    with pytest.raises(DefragError, match="no such file"):
        pack(tmp_path / "*.csv")


def test_source_files_are_one_document_each(pack, tmp_path):
    files = {
        "a.py": "print('é')\r\n",
        "b/c.py": "# coding: latin-1\n'é'",
        "b/d.md": "notes",
        "gen/e.py": "x",
    }
    for name, text in files.items():
        write(tmp_path / "src" / name, text.encode("latin-1" if "latin" in text else "utf-8"))
    folder = pack(tmp_path / "src", include="*.py", exclude=["gen"])
    assert_holds(folder.path, byte_ids([files["a.py"], files["b/c.py"]]))
    assert {Path(row["file"]) for row in folder.explain(0)} == {
        tmp_path / "src/a.py",
        tmp_path / "src/b/c.py",
    }
    write(tmp_path / "src/package.json", "{}")
    with pytest.raises(DefragError, match="mixes data files"):
        pack(tmp_path / "src")
    assert pack(tmp_path / "src", format="text").report()["ledger"]["records"] == 5


@pytest.mark.parametrize("compress", [bytes, zstandard.compress])
@pytest.mark.parametrize("block_bytes", [97, 1000])
def test_block_boundaries_lose_no_record_and_no_line_number(
    pack, tmp_path, monkeypatch, compress, block_bytes
):
    monkeypatch.setattr(json_files, "BLOCK_BYTES", block_bytes)
    records = topical(40, words=(1, 40))
    content = "".join(json.dumps(record) + "\n\n" for record in records).encode()
    folder = pack(write(tmp_path / "a.jsonl", compress(content)), workers=3)
    assert_holds(folder.path, byte_ids(record["text"] for record in records))
    assert all(span["line"] == 2 * span["doc"] + 1 for span in load(folder.path)[1])
    with pytest.raises(DefragError, match="line 81: The record is not valid JSON"):
        pack(write(tmp_path / "b.jsonl", compress(content + b"{\n")), workers=3)


def test_a_small_file_is_opened_once(tmp_path, monkeypatch):
    path = write(tmp_path / "a.jsonl", jsonl([{"text": "one"}, {"text": "two"}]))
    source, opened = JSONL.source_per_file(InputFile.local(str(path)), None), []
    monkeypatch.setattr("builtins.open", lambda *how: opened.append(how) or io.FileIO(*how))
    records = [record for read in source.blocks() for record in read().records]
    assert records == [{"text": "one"}, {"text": "two"}]
    assert len(opened) == 1


@pytest.mark.parametrize("between", [b"\r", b" ", b""])
def test_records_that_share_a_line_are_refused_with_the_cause(tmp_path, pack, between):
    with pytest.raises(DefragError, match=r"line 1: .*each line holds one record, and ends in \\n"):
        pack(write(tmp_path / "a.jsonl", CLEAN.replace(b"\n", between)))
