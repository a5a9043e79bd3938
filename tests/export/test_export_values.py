"""The values of fields reach an export as they were in the input."""

import json

import pyarrow.parquet as pq
import pytest
from support import jsonl, write

import defrag

HUGE = 2**60 + 1


def make_records(values):
    return [
        {"id": f"d{n}", "text": f"text of {value}", "k": value} for n, value in enumerate(values)
    ]


def flatten(column):
    return [value for row in column for value in row]


def export_values(folder, output):
    defrag.export(folder, output, format="parquet")
    return flatten(pq.read_table(f"{output}.parquet")["k"].to_pylist())


def test_integers_beside_floats_become_floats_if_that_is_exact(pack, tmp_path):
    folder = pack(make_records([3, 2**60, 0.5]), keep_field=["k"])
    assert sorted(export_values(folder, tmp_path / "x")) == [0.5, 3, 2**60]


def test_a_huge_integer_beside_a_float_is_not_rounded(pack, tmp_path):
    folder = pack(write(tmp_path / "a.jsonl", jsonl(make_records([HUGE, 0.5]))), keep_field=["k"])
    assert sorted(map(json.loads, export_values(folder, tmp_path / "x"))) == [0.5, HUGE]


def test_a_huge_integer_is_not_rounded_by_a_float_of_another_source(pack, tmp_path):
    folders = [pack(make_records([value]), keep_field=["k"]) for value in (-HUGE, 0.5)]
    assert export_values(folders[0], tmp_path / "alone") == [-HUGE]
    blend = defrag.shuffle(folders, tmp_path / "blend")
    assert sorted(map(json.loads, export_values(blend, tmp_path / "x"))) == [-HUGE, 0.5]


def test_both_splits_get_the_same_column_type(pack, tmp_path):
    values = [HUGE, *(n + 0.5 for n in range(40))]
    folder = pack(make_records(values), keep_field=["k"], validation="30%")
    defrag.export(folder, tmp_path / "x", format="parquet")
    assert pq.read_schema(tmp_path / "x.parquet") == pq.read_schema(tmp_path / "x-valid.parquet")


@pytest.mark.full
def test_pack_dataset_and_pack_batch_keep_a_huge_integer():
    options = {"tokenizer": "bytes", "chunk_size": 64, "keep_field": ["k"]}
    dataset = defrag.pack_dataset(make_records([HUGE, 0.5]), **options)
    batch = defrag.pack_batch({"text": ["a", "b"], "k": [HUGE, 0.5]}, **options)
    for rows in (dataset, batch):
        assert sorted(map(json.loads, flatten(rows["k"]))) == [0.5, HUGE]


def test_a_missing_value_of_within_is_not_the_text_none(pack, tmp_path):
    folder = pack(make_records(["None", None, 5, 5.0, "5"]), within="k")
    result = defrag.export(folder, tmp_path / "x", format="bin", per_source=True)
    assert [output["source"] for output in result["outputs"]] == [None, "5", "None"]
    assert len({output["path"] for output in result["outputs"]}) == 3
