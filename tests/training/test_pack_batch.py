"""`pack_batch` works inside `datasets`' own `map`, and gives the rows that `pack_dataset` does."""

import json
import subprocess
import sys

import datasets
import pytest
from support import byte_ids

import defrag
from defrag.api import datasets as module

OPTIONS = {"tokenizer": "bytes", "chunk_size": 512}


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)


def mapped(data, size, options=OPTIONS, **how):
    names = data.column_names
    return data.map(
        defrag.pack_batch,
        batched=True,
        batch_size=size,
        remove_columns=names,
        fn_kwargs=options,
        **how,
    )


@pytest.mark.parametrize("labelled", [False, True])
def test_one_batch_gives_the_rows_of_pack_dataset(records, labelled):
    pairs = [
        {"prompt": r["id"], "completion": r["text"][:99], "topic": r["topic"]} for r in records
    ]
    data, options = (
        datasets.Dataset.from_list(pairs if labelled else records),
        OPTIONS | {"keep_field": "topic"},
    )
    assert mapped(data, None, options).to_list() == defrag.pack_dataset(data, **options).to_list()


@pytest.mark.parametrize("how", ["processes", "stream"])
def test_no_token_is_lost_in_many_batches(records, how):
    records = [{"text": ""}] * 70 + [{"text": r["text"] * 2} for r in records[:200]]
    data = datasets.Dataset.from_list(records)
    rows = (
        mapped(data, 64, num_proc=2)
        if how == "processes"
        else mapped(data.to_iterable_dataset(), 64)
    )
    found = [token for row in rows for token in row["input_ids"]]
    assert sorted(found) == sorted(
        token for ids in byte_ids(r["text"] for r in records) for token in ids
    )


def test_pack_batch_is_lazy_and_loads_the_tokenizer_once():
    def endless():
        while True:
            yield {"text": "again"}

    module._load_requested_tokenizer.cache_clear()
    features = datasets.Features({"text": datasets.Value("string")})
    assert (
        len(list(mapped(datasets.IterableDataset.from_generator(endless, features), 10).take(5)))
        == 5
    )
    assert module._load_requested_tokenizer.cache_info().misses == 1


def test_pack_batch_needs_no_torch_and_refuses_options_that_would_lose_tokens():
    script = (
        "import sys, defrag; defrag.pack_batch({'text': ['a']}, tokenizer='bytes', chunk_size=8); "
    )
    subprocess.run([sys.executable, "-c", script + "assert 'torch' not in sys.modules"], check=True)
    for options in ({"strategy": "random", "drop_last": True}, {"within": "topik"}):
        with pytest.raises(defrag.DefragError, match=r"needs `pack`|topik"):
            defrag.pack_batch({"text": ["a"]}, **OPTIONS, **options)


def test_a_dataset_dict_keeps_its_splits_apart(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "test")}
    packed = defrag.pack_dataset(datasets.DatasetDict(splits), output=tmp_path / "kept", **OPTIONS)
    assert {name: bytes(rows[0]["input_ids"][:-1]).decode() for name, rows in packed.items()} == {
        n: n for n in splits
    }
    assert len(defrag.PackedFolder(tmp_path / "kept/test")) == 1


@pytest.mark.parametrize(
    "option",
    [
        {"limit": 1},
        {"pad_id": 0},
        {"format": "jsonl"},
        {"include": "*.jsonl"},
        {"exclude": "*.txt"},
        {"encoding": "latin-1"},
        {"newline_marker": "<br>"},
        {"token_dtype": "uint16"},
        {"subset": "en"},
    ],
    ids=lambda option: next(iter(option)),
)
def test_options_that_a_batch_cannot_honour_are_refused(option):
    flag = "--" + next(iter(option)).replace("_", "-")
    with pytest.raises(defrag.DefragError, match=f"{flag} has no effect in pack_batch"):
        defrag.pack_batch({"text": ["a", "b"]}, **OPTIONS, **option)


def kept_by_id(rows, name):
    pairs = (zip(row["doc_ids"], row[name], strict=True) for row in rows)
    return {doc: value for own in pairs for doc, value in own}


def test_a_kept_list_of_floats_is_the_same_as_in_pack_dataset():
    vectors = {f"d{i}": [i + place / 7 for place in range(17)] for i in range(5)}
    data = datasets.Dataset.from_list([{"id": i, "text": i, "v": v} for i, v in vectors.items()])
    options = OPTIONS | {"keep_field": "v"}
    rows = mapped(data, None, options).to_list()
    assert rows == defrag.pack_dataset(data, **options).to_list()
    assert {doc: json.loads(text) for doc, text in kept_by_id(rows, "v").items()} == vectors


@pytest.mark.parametrize(
    "value", ["a", 7, 0.5, [1, 2], [0.5], ["a"], [{"a": 1}], {"a": 1}], ids=repr
)
def test_a_kept_field_may_be_null_throughout_the_first_batch(value):
    stored = json.dumps(value) if isinstance(value, list | dict) else value
    records = [{"id": f"d{i}", "text": "text", "tag": value if i >= 4 else None} for i in range(8)]
    data, options = datasets.Dataset.from_list(records), OPTIONS | {"keep_field": "tag"}
    rows = mapped(data, 4, options)
    assert kept_by_id(rows, "tag") == {f"d{i}": stored if i >= 4 else None for i in range(8)}
    assert rows.features == defrag.pack_dataset(data, **options).features


@pytest.mark.parametrize("texts", [[], ["", ""]], ids=["no records", "no tokens"])
def test_an_empty_batch_gives_every_column_and_no_row(texts):
    options = OPTIONS | {"keep_field": "tag"}
    columns = defrag.pack_batch({"text": ["a"], "tag": ["b"]}, **options)
    empty = defrag.pack_batch({"text": texts, "tag": texts}, **options)
    assert "tag" in columns and empty == {name: [] for name in columns}
