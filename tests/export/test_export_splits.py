"""An export writes a folder's validation folder beside its training data, and never a stale one."""

import os
import shutil

import pyarrow.parquet as pq
import pytest
from support import load, topical

import defrag
from defrag import DefragError
from defrag.exports.formats import EXPORT_FORMATS

RECORDS = [record | {"lang": ["en", "de"][i % 2]} for i, record in enumerate(topical(60))]
EXACT = {"exact": True, "drop_last": True}


def packed_ids(folder):
    return {span["id"] for span in load(folder)[1]}


def exported_ids(stem):
    rows = pq.read_table(f"{stem}.parquet")["doc_ids"].to_pylist()
    return {doc_id for row in rows for doc_id in row}


def read_files(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in files}


def list_splits(result):
    return [output["split"] for output in result["outputs"]]


@pytest.fixture(scope="module")
def split(tmp_path_factory):
    """Return a packed folder without padding that has a validation folder. No test may change it."""
    output = tmp_path_factory.mktemp("split") / "packed"
    defrag.pack(RECORDS, output, tokenizer="bytes", chunk_size=256, validation="30%", **EXACT)
    return output


@pytest.mark.parametrize(
    "format_name",
    [
        pytest.param(name, marks=pytest.mark.full) if name == "pt-batches" else name
        for name in EXPORT_FORMATS
    ],
)
def test_each_format_writes_both_splits_as_it_would_write_each_alone(split, tmp_path, format_name):
    options = {"format": format_name}
    if format_name == "masked":
        options["mask_token"] = "<mask>"
    if format_name == "longalign":
        options["longalign_length"] = 256
    result = defrag.export(split, tmp_path / "together/x", **options)
    assert list_splits(result) == ["train", "validation"]

    training_alone = shutil.copytree(split, tmp_path / "training")
    defrag.export(training_alone, tmp_path / "apart/x", **options)
    validation_name = "x" if format_name == "minillm" else "x-valid"
    defrag.export(f"{split}-valid", tmp_path / "apart" / validation_name, overwrite=True, **options)
    files = read_files(tmp_path / "together")
    assert files == read_files(tmp_path / "apart")
    assert 2 * sum("valid" in name for name in files) == len(files) > 0


def test_a_budget_applies_to_the_training_data_only(split, tmp_path):
    result = defrag.export(split, tmp_path / "x", format="parquet", budget="3chunks")
    chunk_counts = [output["chunks"] for output in result["outputs"]]
    assert chunk_counts == [3, len(load(f"{split}-valid")[0])]
    assert result["left_out"]["chunks"] == len(load(split)[0]) - 3
    assert exported_ids(tmp_path / "x") < packed_ids(split)
    assert exported_ids(tmp_path / "x-valid") == packed_ids(f"{split}-valid")


@pytest.mark.parametrize("is_blend", [False, True])
def test_per_source_writes_a_validation_output_for_each_source(pack, tmp_path, is_blend):
    by_language = {"en": RECORDS[0::2], "de": RECORDS[1::2]}
    if is_blend:
        for name, records in by_language.items():
            defrag.pack(
                records, tmp_path / name, tokenizer="bytes", chunk_size=256, validation="30%"
            )
        for suffix in ("", "-valid"):
            sources = [tmp_path / f"{name}{suffix}" for name in by_language]
            defrag.shuffle(sources, tmp_path / f"blend{suffix}")
        folder = tmp_path / "blend"
    else:
        folder = pack(RECORDS, within="lang", validation="30%").path

    defrag.export(folder, tmp_path / "out/x", format="parquet", per_source=True)
    assert len(os.listdir(tmp_path / "out")) == 4
    for name, records in by_language.items():
        source_ids = {record["id"] for record in records}
        for suffix in ("", "-valid"):
            expected = source_ids & packed_ids(f"{folder}{suffix}")
            assert exported_ids(tmp_path / f"out/x-{name}{suffix}") == expected


def test_overwrite_replaces_both_splits(split, pack, tmp_path):
    defrag.export(split, tmp_path / "x", format="parquet")
    other = pack(RECORDS, validation="10%")
    (tmp_path / "x.parquet").unlink()
    with pytest.raises(DefragError, match=r"x-valid\.parquet exists"):
        defrag.export(other, tmp_path / "x", format="parquet")
    defrag.export(other, tmp_path / "x", format="parquet", overwrite=True)
    assert exported_ids(tmp_path / "x") == packed_ids(other.path)
    assert exported_ids(tmp_path / "x-valid") == packed_ids(f"{other.path}-valid")


@pytest.mark.parametrize("format_name", ["bin", "minillm", "nanotron"])
def test_old_validation_files_stop_an_export_that_has_none(split, pack, tmp_path, format_name):
    defrag.export(split, tmp_path / "out/x", format=format_name)
    before = read_files(tmp_path / "out")
    with pytest.raises(DefragError, match=r"valid\S* may be from an earlier split"):
        defrag.export(
            pack(RECORDS, **EXACT), tmp_path / "out/x", format=format_name, overwrite=True
        )
    assert read_files(tmp_path / "out") == before


def test_old_files_of_a_source_that_the_budget_leaves_out_stop_an_export(pack, tmp_path):
    folder = pack(RECORDS, within="lang")
    options = {"format": "parquet", "per_source": True, "budget": "1chunks", "overwrite": True}
    (output,) = defrag.export(folder, tmp_path / "x", **options)["outputs"]
    (left_out,) = {"en", "de"} - {output["source"]}
    (tmp_path / f"x-{left_out}-valid.parquet").touch()
    with pytest.raises(DefragError, match="may be from an earlier split"):
        defrag.export(folder, tmp_path / "x", **options)


@pytest.mark.parametrize("beside", ["nothing", "another split", "another chunk size"])
def test_a_missing_or_mismatched_validation_folder_gets_a_note(
    split, pack, tmp_path, caplog, beside
):
    folder = defrag.shuffle(split, tmp_path / "copy")
    if beside == "another split":
        other = pack(RECORDS[:40], validation="50%")
        shutil.copytree(f"{other.path}-valid", tmp_path / "copy-valid")
    elif beside == "another chunk size":
        defrag.pack(f"{split}-valid", tmp_path / "copy-valid", chunk_size=128, on_error="skip")
    result = defrag.export(folder, tmp_path / "out/x", format="parquet")
    assert os.listdir(tmp_path / "out") == ["x.parquet"]
    assert result["notes"][0].startswith("Only training data is exported")
    assert result["notes"][0] in caplog.text


def test_a_folder_without_a_split_gets_no_note_about_one(pack, tmp_path):
    result = defrag.export(pack(RECORDS), tmp_path / "x", format="parquet")
    assert list_splits(result) == ["train"]
    assert not any("validation" in note for note in result["notes"])


@pytest.mark.parametrize("format_name", ["parquet", "sorted", "megatron"])
def test_a_validation_folder_that_remove_has_emptied_is_not_exported(pack, tmp_path, format_name):
    folder = pack(RECORDS, validation="10%").path
    defrag.remove(folder, tmp_path / "thinned", ids=sorted(packed_ids(f"{folder}-valid")))
    result = defrag.export(tmp_path / "thinned", tmp_path / "out/x", format=format_name)
    assert list_splits(result) == ["train"]
    assert result["notes"][0].startswith("Only training data is exported")


def test_an_export_is_not_written_into_the_validation_folder(split):
    with pytest.raises(DefragError, match="inside the packed folder"):
        defrag.export(split, f"{split}-valid/x", format="bin")
