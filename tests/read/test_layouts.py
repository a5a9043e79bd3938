"""A corpus in a published layout gives each document once, or an error that says what to do."""

import gzip
import io
import json
import os
import struct
import tarfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import EOS, assert_holds, byte_ids, cli, jsonl, load, members, topical

import defrag
from defrag.read import token_files

TEXTS = [record["text"] for record in topical(12, words=(5, 30))]
WHOLE = byte_ids(TEXTS)
FLAT = np.concatenate(WHOLE).astype("<u2")


@pytest.fixture(autouse=True)
def work_in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(files):
    """Write files by their paths. A list of texts is written as JSON lines."""
    for name, content in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, list):
            content = jsonl({"text": text} for text in content)
        Path(name).write_bytes(content.encode() if isinstance(content, str) else content)


def holds(folder, inputs, documents=WHOLE):
    """Assert that a folder holds exactly these documents, and verifies against its inputs."""
    assert_holds(folder.path, documents)
    assert defrag.verify(folder, inputs)


def test_a_linked_file_is_read_once_and_under_its_real_name(pack):
    put({"d/src/a.py": TEXTS[0], "d/src/z.py": TEXTS[1], "outside/b.py": TEXTS[2]})
    for link, target in (("d/lib", "src"), ("d/src/link.py", "z.py"), ("d/vendor", "../outside")):
        os.symlink(target, link)
    ids = {span["id"] for span in load(pack("d").path)[1]}
    assert ids == {"src/a.py", "src/z.py", "vendor/b.py"}
    with pytest.raises(defrag.DefragError, match="more than once"):
        pack([Path("d/src/z.py"), Path("d/lib/link.py")])


@pytest.mark.full
def test_only_the_current_files_of_a_delta_table_are_read(pack):
    import deltalake

    rows = pa.table({"text": [*TEXTS, "gone"], "lang": ["a b"] * 13})
    deltalake.write_deltalake("t", rows, partition_by="lang")
    deltalake.DeltaTable("t").delete("text = 'gone'")
    for given in ("t", "t/*/*.parquet", sorted(Path("t").glob("*/*.parquet"))):
        holds(pack(given, where="lang = 'a b'"), given)


@pytest.mark.parametrize(
    ("name", "message"),
    [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi"), ("chunk-0-0.bin", "LitData")],
)
def test_an_unsupported_table_format_is_refused_by_name(pack, name, message):
    put({"d/data/a.jsonl": TEXTS, f"d/{name}": "{}"})
    with pytest.raises(defrag.DefragError, match=message):
        pack("d")


def test_fields_from_the_file_path_work_with_every_flag(pack):
    put({"d/year=2020/art/a.jsonl": TEXTS[:6], "d/year=2021/law/a.jsonl": TEXTS[6:]})
    folder = pack("d", 4096, within="folder", keep_field="year", text_template="{folder} {text}")
    assert sorted(map(sorted, members(folder.path))) == [[*range(6)], [*range(6, 12)]]
    assert folder.trace(doc=7)[0]["fields"] == {"year": 2021}
    assert_holds(
        folder.path, byte_ids(f"{'law' if i > 5 else 'art'} {t}" for i, t in enumerate(TEXTS))
    )


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_a_list_field_gives_one_document_per_item_and_a_keep_together_set(pack, name):
    files = [{"path": f"{9 - i % 4}.py", "content": text} for i, text in enumerate(TEXTS)]
    rows = [{"repo": "r", "files": files[i : i + 4]} for i in (0, 4, 8)] + [
        {"repo": "s", "files": []}
    ]
    pq.write_table(pa.Table.from_pylist(rows), "a.parquet")
    put({"a.jsonl": jsonl(rows)})
    options = {"keep_together": "row", "order_by": "files.path", "keep_field": "repo"}
    folder = pack(name, 700, text_field="files.content", **options)
    assert defrag.verify(folder, name) and folder.report()["ledger"]["empty_documents"] == 1
    assert sorted(members(folder.path, "chunk", "group")) == [
        [3, 2, 1, 0],
        [7, 6, 5, 4],
        [11, 10, 9, 8],
    ]
    assert (folder.trace(doc=5)[0]["line"], folder.trace(doc=5)[0]["fields"]) == (2, {"repo": "r"})


def tar(files, mode="w"):
    with tarfile.open(fileobj=(held := io.BytesIO()), mode=mode) as archive:
        for name, data in files.items():
            (entry := tarfile.TarInfo(name)).size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return held.getvalue()


def wet(kind, text):
    head = f"WARC/1.0\r\nWARC-Type: {kind}\r\nWARC-Target-URI: http://a/\r\nContent-Length: {len(text)}"
    return f"{head}\r\n\r\n{text}\r\n\r\n".encode()


def mds(texts):
    layout = {
        "column_names": ["n", "text"],
        "column_encodings": ["int", "str"],
        "column_sizes": [8, None],
    }
    head, samples = (
        json.dumps(layout).encode(),
        [struct.pack("<Iq", len(t), 7) + t.encode() for t in texts],
    )
    edges = 4 * (len(texts) + 2) + len(head) + np.cumsum([0, *map(len, samples)])
    return struct.pack(f"<{len(texts) + 2}I", len(texts), *edges) + head + b"".join(samples)


MEMBERS = {f"{i:03}.txt": text.encode() for i, text in enumerate(TEXTS)}
SAMPLES = {
    name.replace("txt", suffix): data
    for name, text in MEMBERS.items()
    for suffix, data in (("jpg", b"\0\1"), ("json", b'{"url": "u"}'), ("txt", text))
}
WET = wet("warcinfo", "about") + b"".join(wet("conversion", text) for text in TEXTS)
WIKI = "".join(
    f'<doc id="{i}" url="u" title="A &amp; B">\n{t}\n</doc>\n' for i, t in enumerate(TEXTS)
)
SEPARATOR = {"separator": "<|endoftext|>"}
MANY_IN_ONE = {
    "stories.txt": ("\ufeff" + "".join(f"{t}\r\n<|endoftext|>\r\n" for t in TEXTS), SEPARATOR),
    "wiki_00": (WIKI, {"format": "wikiextractor"}),
    "crawl.txt": (WET, {"format": "wet"}),
    "subset_data.xz": (tar(MEMBERS, "w:xz"), {"format": "tar"}),
}


@pytest.mark.parametrize("name", MANY_IN_ONE)
def test_a_file_of_many_documents_is_refused_as_text_and_the_advised_flag_reads_it(pack, name):
    content, options = MANY_IN_ONE[name]
    put({name: content})
    ((flag, value),) = options.items()
    with pytest.raises(defrag.DefragError, match=f"pass --{flag} '?{value.replace('|', '.')}"):
        pack(name)
    holds(pack(name, **options), name)


COLLECTIONS = {
    "a.warc.wet.gz": (gzip.compress(WET), {}),
    "shard.tar": (tar(SAMPLES), {"where": "url = 'u'"}),
    "nested.tar.gz": (tar({"a_data.xz": tar(MEMBERS, "w:xz")}, "w:gz"), {}),
    "records.tgz": (tar({"a.jsonl": jsonl({"text": t} for t in TEXTS).encode()}, "w:gz"), {}),
    "shard.00000.mds": (mds(TEXTS), {"where": "n = 7"}),
    "inline.txt": ("<|endoftext|>".join(TEXTS), SEPARATOR),
    "spaced.txt": (" \n\n<|endoftext|> \n \n".join(TEXTS), SEPARATOR),
    "blank.txt": ("\n \n\n".join(TEXTS), {"separator": ""}),
    "wiki_01": (WIKI, {"format": "wikiextractor", "where": "title = 'A & B'"}),
}


@pytest.mark.parametrize("name", COLLECTIONS)
def test_archives_and_separated_files_give_their_documents(pack, name):
    put({name: COLLECTIONS[name][0]})
    holds(pack(name, **COLLECTIONS[name][1]), name)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.wet", WET[:-20], {}), ("a.wet", WET[: WET.rindex(b"Content-L")], {}),
        ("a.tar", tar(MEMBERS)[:2048], {}), ("a.tar", tar(MEMBERS)[:1560], {}),
        ("a.mds", mds(TEXTS)[:-1], {}), ("wiki_00", WIKI[:-9], {"format": "wikiextractor"}),
        ("a.bin", struct.pack("<256i", 20240520, 1, 9, *[0] * 253) + FLAT[:8].tobytes(), {}),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 9 else "",
)  # fmt: skip
def test_an_archive_or_token_file_that_is_cut_off_is_refused(pack, name, content, options):
    put({name: content})
    with pytest.raises(defrag.DefragError, match=r"cut off|not a whole"):
        pack(name, **options)


ENDS = np.cumsum(list(map(len, WHOLE)))
BARE = np.concatenate([document[:-1] for document in WHOLE])
TOKEN_FILES = {
    "llm.c": {"a.bin": struct.pack("<256i", 20240520, 1, len(FLAT), *[0] * 253) + FLAT.tobytes()},
    "litgpt": {"a.bin": b"LITPKDS" + struct.pack("<QBQ", 1, 8, len(FLAT)) + FLAT.tobytes()},
    "datatrove": {
        "a.ds": BARE.astype("<u4").tobytes(),
        "a.ds.index": (ENDS - np.arange(1, 13)).astype("<u8").tobytes(),
        "a.ds.loss": b"\1",
    },
    "dolma": {
        "a.npy": FLAT.tobytes(),
        "a.csv.gz": gzip.compress("".join(f"0,{end},d{end},f,1\r\n" for end in ENDS).encode()),
    },
}


@pytest.mark.parametrize("writer", TOKEN_FILES)
def test_token_files_of_other_tools_are_read(pack, monkeypatch, writer):
    monkeypatch.setattr(token_files, "BLOCK_BYTES", 1000)
    put({f"d/{name}": content for name, content in TOKEN_FILES[writer].items()})
    holds(pack("d"), "d")


@pytest.mark.parametrize("size", [30, 200, int(ENDS[3])])
def test_documents_run_across_numbered_shards(pack, monkeypatch, caplog, size):
    monkeypatch.setattr(token_files, "BLOCK_BYTES", 400)
    put(
        {
            f"d/s_{i:03}.bin": FLAT[at:][:size].tobytes()
            for i, at in enumerate(range(0, len(FLAT), size))
        }
    )
    holds(pack("d"), "d")
    holds(pack(named := sorted(Path("d").iterdir())), named)
    assert "mid-document" not in caplog.text


def test_unnumbered_token_files_are_not_joined_and_a_lone_eos_is_an_empty_document(pack, caplog):
    put(
        {
            "d/a.bin": FLAT[:-1].tobytes(),
            "d/b.bin": np.r_[EOS, FLAT, [EOS] * 9].astype("<u2").tobytes(),
        }
    )
    ledger = pack("d").report()["ledger"]
    assert (ledger["records"], ledger["empty_documents"]) == (34, 10) and ledger[
        "tokens_in"
    ] == 2 * len(FLAT)
    assert (
        "nothing but an EOS token, so it is counted as empty. This applies to 10 records"
        in caplog.text
        and "mid-document" in caplog.text
    )


def test_rows_that_were_concatenated_and_cut_are_read_as_the_rows_flag_says(pack):
    rows = FLAT[: len(FLAT) // 64 * 64].reshape(-1, 64).tolist()
    put({"a.jsonl": jsonl({"input_ids": row, "labels": row} for row in rows)})
    np.save("a.npy", rows)
    count = np.searchsorted(ENDS, 64 * len(rows), "right")
    rest = FLAT[ENDS[count - 1] : 64 * len(rows)].tolist()
    for name in ("a.jsonl", "a.npy"):
        with pytest.raises(
            defrag.DefragError, match=r"already concatenated and cut.*--rows in-order"
        ):
            pack(name)
        holds(pack(name, rows="in-order"), name, [*WHOLE[:count], rest])
        holds(pack(name, 64, rows="whole"), name, rows)
        pieces = (np.split(row, 1 + np.flatnonzero(np.equal(row, EOS))) for row in rows)
        holds(
            pack(name, rows="shuffled"), name, [p.tolist() for own in pieces for p in own if len(p)]
        )


@pytest.mark.full
@pytest.mark.parametrize("spell", [str, lambda own: str(np.array(own))], ids=["list", "numpy"])
def test_embeddings_may_be_written_as_text_or_be_missing(pack, caplog, spell):
    vectors = [[(i // 2 == k and 1.5) or 0.0 for k in range(30)] for i in range(12)]
    cells = [spell(vector) if i != 4 else "" for i, vector in enumerate(vectors)]
    put({"a.csv": "text,v\n" + "".join(f'{t},"{c}"\n' for t, c in zip(TEXTS, cells, strict=True))})
    groups = members(pack("a.csv", 4096, retriever="dense", embeddings="v").path, "chunk", "group")
    assert sorted(map(sorted, groups)) == [[0, 1], [2, 3], [4], [5], [6, 7], [8, 9], [10, 11]]
    assert (
        "no embedding in the field 'v' is treated as unrelated to all others. "
        "This applies to 1 record," in caplog.text
    )


def test_the_command_announces_its_inputs_before_reading_them():
    put(
        {
            "d/a.jsonl": jsonl([{"content": "a"}]),
            "d/b.jsonl": jsonl([{"content": "b"}]),
            "d/x.md5": "",
        }
    )
    said = cli("pack", "d", "-o", "out", "--tokenizer", "bytes", "--chunk-size", 8).stderr
    assert "Reading 2 files as jsonl (0.0 MB). The documents come from the field 'content'" in said
    assert "x.md5" in said


def test_a_split_with_a_custom_name_can_be_chosen(pack):
    parts = {"train_sft-0": TEXTS[:4], "train_gen-0": TEXTS[4:8], "test_sft-0": TEXTS[8:]}
    put({f"d/training_data/{name}.jsonl": texts for name, texts in parts.items()})
    holds(pack("d", split="train_sft"), "d", WHOLE[:4])
    assert pack("d").report()["ledger"]["records"] == 8
    with pytest.raises(defrag.DefragError, match="not 'test_gen'"):
        pack("d", split="test_gen")


@pytest.mark.parametrize("name", ["s-{:05}-of-00012.bin", "s_{}.bin"])
def test_shards_are_joined_by_their_numbers(pack, name):
    put({f"d/{name.format(i)}": part.tobytes() for i, part in enumerate(np.array_split(FLAT, 12))})
    lengths = {span["doc"]: span["doc_length"] for span in load(pack("d").path)[1]}
    assert sorted(lengths.values()) == sorted(map(len, WHOLE))


def test_json_in_a_tar_archive_is_read_as_records_and_never_as_text(pack):
    records = [json.dumps({"text": text}).encode() for text in TEXTS]
    dotted = {f"2101.{name}": data for name, data in SAMPLES.items()} | {"2101.011.cls": b"3"}
    put({"a.tar": tar(dotted), "b.tar": tar({"a.json.gz": gzip.compress(b"\n".join(records))})})
    put({"c.tar": tar({f"2101.{i:03}.json": record for i, record in enumerate(records)})})
    for name in ("a.tar", "b.tar", "c.tar"):
        holds(pack(name), name)
    put({"d.tar": tar(dict.fromkeys(["train.jsonl", "README.md"], b"\n".join(records)))})
    with pytest.raises(defrag.DefragError, match="unpack it"):
        pack("d.tar")


def test_recut_rows_keep_their_fields_and_lose_no_mask(pack):
    ids = [[1, EOS, 2, 3], [4, EOS, 5, EOS]]
    pq.write_table(pa.table({"input_ids": ids, "n": [0, 1]}), "a.parquet")
    assert_holds(
        pack("a.parquet", rows="in-order", where="n = 1").path, [[], [2, 3, 4, EOS], [5, EOS]]
    )
    masked = [{"input_ids": row, "labels": [-100, *row[1:]]} for row in ids]
    assert pack(masked, 4, rows="whole")[0].targets.tolist() == [False, True, True, True]
    with pytest.raises(defrag.DefragError, match="would lose what 'labels' masks"):
        pack(masked, rows="shuffled")


def test_a_separator_must_occur_in_at_least_one_file(pack):
    put({"d/a.txt": "alone", "d/b.txt": "one\n\ntwo"})
    assert_holds(pack("d", separator="").path, byte_ids(["alone", "one", "two"]))
    with pytest.raises(defrag.DefragError, match=r"--separator .* does not occur in d/a\.txt"):
        pack("d", separator=r"\n\n")
