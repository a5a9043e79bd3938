"""What is made from a packed folder keeps its splits, grouping constraints, sources and removals."""

import json
import shutil
from datetime import datetime
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import cli, data_files, jsonl, load, write

import defrag
from defrag import DefragError
from defrag.folder import shards
from defrag.read import packed as packed_module

RELEASED = Path(__file__).parents[1] / "fixtures/format-1-lineage"


def notes(count, name="n"):
    return [
        {
            "id": f"{name}{i}",
            "text": f"{name} number {i}",
            "repo": f"r{i % 20}",
            "links": [f"{name}{i ^ 1}"],
        }
        for i in range(count)
    ]


def ids(folder):
    return sorted(span["id"] for span in load(folder)[1])


def valid(folder):
    """Return the path of the validation folder beside a packed folder."""
    return Path(f"{Path(folder)}-valid")


def manifest(folder):
    return json.loads(Path(folder, "manifest.json").read_text())


def parted(folder, records, key):
    """Count the values of `key(record)` whose documents lie in more than one group."""
    value_of, homes = {record["id"]: key(record) for record in records}, {}
    for span in load(folder)[1]:
        homes.setdefault(value_of[span["id"]], set()).add((span["chunk"], span["group"]))
    return sum(len(own) > 1 for own in homes.values())


@pytest.fixture
def here(tmp_path, monkeypatch):
    """Work in a temporary folder that holds the corpora a.jsonl and b.jsonl."""
    monkeypatch.chdir(tmp_path)
    write(tmp_path / "a.jsonl", jsonl(notes(100, "a")))
    write(tmp_path / "b.jsonl", jsonl(notes(40, "b")))


def again(inputs, output, **options):
    """Pack the space-separated `inputs` into `output`, replacing whatever is there."""
    paths = [Path(name) for name in inputs.split()]
    return defrag.pack(
        paths, output, **{"tokenizer": "bytes", "chunk_size": 128, "overwrite": True} | options
    )


def test_repacking_keeps_splits_and_document_numbers_and_lists_each_input_once(pack):
    folder = first = pack(notes(100), validation="30%", keep_together="repo")
    for seed in range(3):
        before, folder = folder, pack([folder, valid(folder)] if seed else folder, seed=seed)
        assert defrag.verify(folder, before.path) and defrag.verify(valid(folder), before.path)
    assert (ids(folder), ids(valid(folder))) == (ids(first), ids(valid(first)))
    assert manifest(folder)["split"]["records"] == 100 and len(manifest(folder)["inputs"]) == 4


def test_only_validation_none_moves_a_validation_document_to_training(pack):
    first = pack(notes(200), validation="30%", validation_by="repo")
    held = set(ids(valid(first)))
    assert set(ids(valid(pack(first, validation="1%")))) == held
    assert set(ids(valid(pack(first, keep_together="id")))) == held
    assert set(ids(valid(pack(first, validation_by="id")))) > held
    assert set(ids(valid(pack(first, validation="60%")))) > held
    whole = pack(first, validation="none")
    assert len(ids(whole)) == 200 and not valid(whole).exists()


def test_a_validation_folder_keeps_its_split_and_is_not_blended_with_training_data(pack, tmp_path):
    first = pack(notes(100), validation="30%")
    defrag.pack(valid(first), valid(first), chunk_size=64, overwrite=True)
    assert ids(valid(pack(first))) == ids(valid(first))
    with pytest.raises(DefragError, match="is held out"):
        defrag.shuffle([first, valid(first)], tmp_path / "mix")


def test_replacing_a_training_folder_neither_leaks_nor_loses_its_validation_folder(here):
    again("a.jsonl", "P", validation="30%")
    held = ids("P-valid")
    with pytest.raises(DefragError, match="--validation none"):
        again("a.jsonl", "P")
    for other in ({"validation": "10%"}, {"validation": "30%", "keep_together": "repo"}):
        with pytest.raises(DefragError, match="lists as held out"):
            again("a.jsonl", "P", **other)
    Path("link").symlink_to("P")
    with pytest.raises(DefragError, match="lists as held out"):
        again("a.jsonl", "link")
    assert len(ids(again("P-valid a.jsonl", "Q", validation="none"))) == 100
    defrag.shuffle("P", "copy")
    with pytest.raises(DefragError, match="is missing its validation folder"):
        again("copy b.jsonl", "P")
    with pytest.raises(DefragError, match="left over"):
        defrag.shuffle(again("a.jsonl", "other", validation="10%"), "P", overwrite=True)
    assert ids("P-valid") == held
    assert (
        len(ids(again("a.jsonl", "P", validation="none"))) == 100 and not Path("P-valid").exists()
    )


def test_a_documents_split_does_not_depend_on_eos(pack):
    texts = [f"text {i}" for i in range(100)]
    splits = [valid(pack(texts, validation="30%", eos=eos)) for eos in (None, ord("x"))]
    ours, theirs = ({span["doc"] for span in load(split)[1]} for split in splits)
    assert ours == theirs


def test_grouping_constraints_are_inherited_through_a_strategy_that_cannot_follow_them(
    pack, caplog
):
    records = notes(100)
    first = pack(records, keep_together="repo", order_by="text")
    plain = pack(first, strategy="best-fit")
    assert "--keep-together repo, which is not followed" in caplog.text
    assert parted(plain, records, lambda record: record["repo"]) > 0
    assert parted(pack(plain, 200), records, lambda record: record["repo"]) == 0
    assert data_files(pack(plain)) == data_files(pack(first))
    assert pack(first, keep_together="").report()["sets"] is None


def test_a_repack_inherits_link_field_and_within(pack):
    first = pack(notes(100), 32, link_field="links")
    assert pack(first, 32).report()["links"] == {"kept": 100, "parted": 0, "dangling": 0}
    assert all(len(chunk.ids) == 5 for chunk in pack(pack(notes(100), within="repo"), 512))


def test_folders_with_different_grouping_constraints_need_an_explicit_option(pack):
    folders = [
        pack(notes(40, name), keep_together=field) for name, field in (("a", "repo"), ("b", "id"))
    ]
    with pytest.raises(DefragError, match="--keep-together id, and with repo"):
        pack(folders)
    assert pack(folders, keep_together="repo").report()["sets"] == {"whole": 20, "parted": 0}


@pytest.mark.parametrize("option", ["keep_together", "within", "related_by"])
def test_documents_are_not_grouped_by_a_field_that_their_folder_did_not_keep(here, option):
    again("a.jsonl", "P")
    with pytest.raises(DefragError, match="P has no field 'repo'"):
        again("P b.jsonl", "P", **{option: "repo"})
    again("b.jsonl", "B", **{option: "repo"})
    assert len(ids(again("P B", "P"))) == 140


def test_a_repacked_blend_keeps_its_sources(here):
    again("a.jsonl", "a", keep_together="repo"), again("b.jsonl", "b")
    write(Path("c.jsonl"), jsonl(notes(10, "c")))
    defrag.shuffle(["a", "b"], "mix")
    folder = again(f"{again('mix c.jsonl', 'once').path}", "twice", chunk_size=256)
    defrag.export(folder, "rows", format="parquet")
    rows = pq.read_table("rows.parquet").to_pylist()
    found = {(row["source"], name[0]) for row in rows for name in row["doc_ids"]}
    assert found == {("a", "a"), ("b", "b"), ("(other inputs)", "c")}
    assert len(defrag.export(folder, "each", format="bin", per_source=True)["outputs"]) == 3
    assert folder.report()["sets"] == {"whole": 10, "parted": 10}  # by source
    assert defrag.verify(folder, "once")


def test_a_file_that_a_packed_input_already_holds_is_not_added_again(here):
    again("a.jsonl b.jsonl", "P")  # which bundles the two
    assert ids(again("P b.jsonl", "Q")) == ids("P")
    assert defrag.verify("Q", [Path("P"), Path("b.jsonl")])
    assert len(ids(again("P b.jsonl", "Q", text_field="repo"))) == 180  # These are other texts.


def test_a_removal_reaches_both_splits_and_survives_rerunning_earlier_commands(here):
    again("a.jsonl", "P", validation="30%")
    defrag.shuffle("P", "copy")
    gone = [ids("P")[0], ids("P-valid")[0]]
    assert defrag.remove("P", "P", ids=gone, overwrite=True)["documents"] == 2
    left = ids("P"), ids("P-valid")
    with pytest.raises(DefragError, match="listed as removed there"):
        defrag.shuffle("copy", "P", overwrite=True)
    shutil.copy("a.jsonl", "renamed.jsonl")
    for inputs in ("a.jsonl", "renamed.jsonl"):
        folder = again(inputs, "P", validation="30%")
        assert (ids("P"), ids("P-valid")) == left
        assert len(folder.report()["ledger"]["spans_left_out"]) == 2 and defrag.verify(
            folder, inputs
        )
    write(Path("other.jsonl"), jsonl([{"id": gone[0], "text": "another document of that id"}]))
    assert gone[0] in ids(again("P other.jsonl", "Q"))


def test_a_removed_record_that_was_set_aside_stays_out(here):
    write(Path("c.jsonl"), jsonl([*notes(5), {"id": "bad", "text": ["secret"]}]))
    defrag.remove(again("c.jsonl", "P", on_error="skip"), "P", ids="bad", overwrite=True)
    again("c.jsonl", "P", on_error="skip")
    assert "secret" not in Path("P/set-aside.jsonl").read_text()


def test_spaces_in_a_file_of_ids_count_only_where_an_id_has_them(pack, tmp_path):
    folder = pack([{"id": name, "text": f"about [{name}]"} for name in ("x", "x ", "y", "z")])
    listed = write(tmp_path / "ids.txt", "x \r\n y\r\n\r\n")
    for _ in range(2):
        cli("remove", folder.path, "--ids", listed, "-o", folder.path, "--overwrite")
        assert ids(folder) == ["x", "z"]


def test_a_removal_clears_the_scores_and_link_counts_that_involved_the_document(pack, tmp_path):
    chain = [
        {"id": i, "text": text, "links": [i - 1]} for i, text in enumerate(["ab", "cd", "ef", "gh"])
    ]
    defrag.remove(pack(chain, link_field="links"), tmp_path / "left", ids=2)
    scores = {span["id"]: span["score"] > 0 for span in load(tmp_path / "left")[1]}
    assert scores == {"0": False, "1": True, "3": False}
    assert defrag.PackedFolder(tmp_path / "left").report()["links"] is None


@pytest.mark.parametrize("option", ["keep_field", "order_by"])
def test_a_field_value_over_the_size_limit_makes_a_bad_record(pack, tmp_path, option):
    records = notes(30)
    records[7]["repo"] = "x" * (5 << 20)
    corpus = write(tmp_path / "c.jsonl", jsonl(records))
    with pytest.raises(DefragError, match="line 8: The field 'repo' is over the limit"):
        pack(corpus, **{option: "repo"})
    folder = pack(corpus, on_error="skip", validation="30%", **{option: "repo"})
    assert len(ids(folder) + ids(valid(folder))) == 29
    assert defrag.verify(folder, corpus) and defrag.verify(valid(folder), corpus)


def test_large_fields_limit_the_size_of_shards_and_of_a_repacks_partitions(
    pack, tmp_path, monkeypatch
):
    for module in (shards, packed_module):
        monkeypatch.setattr(module, "MAX_SHARD_FIELD_BYTES", 40_000)
    # The large values lie together, so equal runs of documents would not bound a partition.
    records = [
        record | {"meta": "m" * (2000 if i < 200 else 1)} for i, record in enumerate(notes(2000))
    ]
    first = pack(records, 64, keep_field="meta", strategy="best-fit")
    for folder in (first, defrag.shuffle(first, tmp_path / "shuffled")):
        assert (
            max(pq.read_table(path)["field:meta"].nbytes for path in folder.path.glob("spans-*"))
            < 80_000
        )
    packed_module.open_packed_source("first", [first._stored], tmp_path / "pile")
    assert max(path.stat().st_size for path in tmp_path.glob("pile-*")) < 350_000
    assert [chunk.fields for chunk in pack(first, 64, strategy="best-fit")] == [
        c.fields for c in first
    ]


def test_repacking_refuses_the_same_vocabulary_with_another_pre_tokenizer(
    pack, wide_tokenizer, tmp_path
):
    first, other = (
        pack(["w5 w6"], tokenizer=wide_tokenizer),
        shutil.copytree(wide_tokenizer, tmp_path / "t"),
    )
    rules = json.loads((other / "tokenizer.json").read_text()) | {"pre_tokenizer": None}
    write(other / "tokenizer.json", json.dumps(rules))
    with pytest.raises(DefragError, match="means another tokenizer"):
        pack(first, tokenizer=other)


@pytest.mark.parametrize(
    "inputs, options",
    [
        ("a.jsonl", {"strategy": "best-fit", "fill": 0.9}),
        ("a.jsonl", {"strategy": "random", "retriever": "rank-bm25"}),
        ("a.jsonl", {"strategy": "chain", "effort": 2}),
        ("a.jsonl", {"embeddings": "e"}),
        ("a.jsonl", {"token_dtype": "uint32"}),
        ("a.jsonl", {"newline_marker": "<br>"}),
        ("a.jsonl", {"include": "*.jsonl"}),
        ("P", {"encoding": "latin-1"}),
        ("P", {"id_field": "repo"}),
    ],
    ids=str,
)
def test_an_option_that_would_be_ignored_is_refused(here, inputs, options):
    again("a.jsonl", "P")
    with pytest.raises(DefragError, match=f"--{[*options][-1].replace('_', '-')} has no effect"):
        again(inputs, "Q", **options)


def test_folders_of_an_earlier_release_verify_and_keep_their_splits(pack, caplog):
    sets, repacked = RELEASED / "sets", RELEASED / "repacked"
    for split in (sets, valid(sets)):
        assert defrag.verify(split, RELEASED / "notes.jsonl")
    for split in (repacked, valid(repacked)):
        assert defrag.verify(split, [sets, valid(sets)])
    for old in (sets, repacked):
        new = pack(old)
        assert (ids(new), ids(valid(new))) == (ids(old), ids(valid(old)))
    assert (
        "--keep-together repo, which is not followed in this run, because that field was not kept"
        in caplog.text
    )


def test_a_blend_of_an_earlier_release_keeps_its_keep_together_sets_and_sources(pack):
    new = pack(RELEASED / "blend", 128)
    assert ids(new) == ids(RELEASED / "blend") and new.report()["sets"] == {"whole": 6, "parted": 0}
    assert {(s["source_name"], s["id"][0]) for s in new.trace(chunk=range(len(new)))} == {
        ("kept", "n"), ("memos", "m"),
    }  # fmt: skip


def test_a_blend_of_training_folders_pairs_with_the_blend_of_their_validation_folders(here):
    for name in "ab":
        again(f"{name}.jsonl", name, validation="30%")
    for _ in range(2):
        defrag.shuffle(["a", "b"], "X", overwrite=True)
        defrag.shuffle(["a-valid", "b-valid"], "X-valid", overwrite=True)
    gone, *held = ids("X-valid")
    defrag.remove("X", "X", ids=gone, overwrite=True)
    assert ids(valid(again("X", "X"))) == held and len(ids("X")) == 139 - len(held)
    defrag.shuffle(["a", "b"], "Y"), defrag.shuffle("a-valid", "Y-valid")
    with pytest.raises(DefragError, match="would delete the validation folder"):
        again("Y", "Y")


def test_a_packed_folder_is_added_once_and_a_grown_file_adds_its_new_record(here):
    again("a.jsonl", "P"), again("b.jsonl", "B")
    assert [len(ids(again("P B", "P"))) for _ in range(3)] == [140] * 3
    write(Path("a.jsonl"), jsonl(notes(101, "a")))
    assert ids(again("P a.jsonl", "Q")) == sorted([*ids("P"), "a100"])


def test_one_source_may_keep_a_field_that_another_uses_as_a_grouping_constraint(here):
    again("a.jsonl", "a", keep_together="repo"), again("b.jsonl", "b", keep_field="repo")
    folder = again(str(defrag.shuffle(["a", "b"], "mix").path), "Q")
    assert all(span["field:repo"] for span in load(folder)[1])


def test_a_new_document_is_packed_even_if_a_removed_one_had_its_id_and_file_name(here):
    defrag.remove(again("a.jsonl", "P"), "P", ids="a3", overwrite=True)
    assert "a3" not in ids(again(str(Path("a.jsonl").absolute()), "P", eos=0))
    write(Path("a.jsonl"), jsonl([{"id": "a3", "text": "the next day's"}]))
    assert "a3" in ids(again("P a.jsonl", "P"))


def test_adding_keep_together_in_a_repack_does_not_change_how_splits_are_assigned(here):
    again("a.jsonl", "P", validation="30%", keep_field="repo")
    again("P", "Q", keep_together="repo")
    write(Path("edited.jsonl"), jsonl([note | {"text": note["id"]} for note in notes(100, "a")]))
    assert set(ids(valid(again("Q edited.jsonl", "R")))) >= set(ids("P-valid"))


def test_splits_are_the_same_when_pandas_stored_the_ids_as_floats(pack, tmp_path):
    records = [{"id": i, "text": str(i), "at": datetime(2020, 1, 1, i % 24)} for i in range(60)]
    table = pa.Table.from_pylist([record | {"id": float(record["id"])} for record in records])
    pq.write_table(table, tmp_path / "t.parquet")
    for by in (None, "at"):
        splits = (
            pack(own, validation=0.3, validation_by=by) for own in (records, tmp_path / "t.parquet")
        )
        ours, theirs = ({span["doc"] for span in load(valid(split))[1]} for split in splits)
        assert ours == theirs


def test_a_folder_of_an_earlier_release_with_removals_is_not_overwritten_from_its_inputs(here):
    shutil.copytree(RELEASED / "blend", "P")
    with pytest.raises(DefragError, match="documents were removed from it"):
        again("a.jsonl", "P")
    assert ids(again("P", "P")) == ids(RELEASED / "blend")
