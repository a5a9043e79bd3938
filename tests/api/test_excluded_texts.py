"""A removed, contaminated or held-out text stays out of training, under any id, path or tokenizer."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import FIXTURES, cli, jsonl, load, topical, write

import defrag
from defrag import DefragError
from defrag.documents.exclusions import HASH_DTYPE, Exclusion, Exclusions, hashes_to_numpy

RECORDS = topical(60, words=(8, 20))
QUESTION = "Which river runs past the old paper mill before it reaches the northern sea?"
QUIZ = {"id": "quiz", "text": f"Tonight's quiz. {QUESTION}"}


@pytest.fixture(autouse=True)
def work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write(Path("eval.jsonl"), jsonl([{"question": QUESTION}]))


def pack(inputs, output, **options):
    defaults = {"tokenizer": "bytes", "chunk_size": 512, "strategy": "best-fit", "workers": 1}
    return defrag.pack(inputs, output, **defaults | options)


def save(name, records):
    return write(Path(name), jsonl(records))


def renamed(records):
    return [record | {"id": f"mirror-{record['id']}"} for record in records]


def ids_in(folder):
    return sorted(span["id"] for span in load(folder)[1] if span["start"] == 0)


def original_ids_in(folder):
    return {document_id.removeprefix("mirror-") for document_id in ids_in(folder)}


def reasons_listed_by(folder):
    return set(pq.read_table(Path(folder, "excluded.parquet"))["reason"].to_pylist())


# Held-out texts


def test_a_text_that_one_input_held_out_is_held_out_under_every_id():
    pack(RECORDS, "first", validation="30%")
    pack(renamed(RECORDS), "second", validation="30%")
    held_out = original_ids_in("first-valid") | original_ids_in("second-valid")
    assert held_out != original_ids_in("first-valid")

    merged = pack([Path("second"), Path("first")], "merged", dedupe="exact")
    assert original_ids_in("merged-valid") == held_out
    assert original_ids_in("merged") == {record["id"] for record in RECORDS} - held_out
    assert merged.report()["validation"]["near_duplicates"] == []


def test_a_near_duplicate_of_a_held_out_text_leaves_training_when_two_folders_are_merged():
    records = topical(40, words=(60, 90))
    pack(records, "first", validation="30%", chunk_size=1024)
    edited = [record | {"text": record["text"] + " ps"} for record in renamed(records)]
    pack(edited, "second", validation="30%", chunk_size=1024)
    pack([Path("first"), Path("second")], "merged", chunk_size=1024)
    assert original_ids_in("merged").isdisjoint(original_ids_in("merged-valid"))


def test_records_of_one_text_share_a_split_although_a_template_makes_them_differ():
    titles = iter(topical(120, words=(20, 30), seed=1))
    records = [record | {"title": next(titles)["text"]} for record in RECORDS + renamed(RECORDS)]
    pack(records, "packed", validation="30%", text_template="{title}\n{text}")
    assert original_ids_in("packed").isdisjoint(original_ids_in("packed-valid"))


@pytest.mark.parametrize("other_options", [{}, {"validation": "5%"}], ids=["unsplit", "smaller"])
def test_a_blend_that_would_train_on_a_held_out_text_is_refused(other_options):
    pack(RECORDS, "split", validation="30%")
    shutil.rmtree("split-valid")  # The training folder's own list is enough.
    pack(RECORDS, "other", **other_options)
    with pytest.raises(DefragError, match=r"other holds .* whose text is listed as held out"):
        defrag.shuffle(["split", "other"], "blend")
    assert not Path("blend/manifest.json").exists()


def test_the_list_is_handed_on_by_repacks_blends_and_removals():
    pack(RECORDS, "split", validation="30%")
    pack(topical(10, seed=5), "unrelated", chunk_size=1024)
    pack("split", "longer", chunk_size=1024)
    defrag.shuffle(["longer", "unrelated"], "blend")
    defrag.remove("blend", "cleaned", ids=ids_in("split")[-1], keep_copies=True)
    assert reasons_listed_by("cleaned") == {"held out"}

    inputs = [Path("cleaned"), save("mirror.jsonl", renamed(RECORDS))]
    with pytest.raises(DefragError, match="cleaned is missing its validation folder"):
        pack(inputs, "grown", chunk_size=1024)
    pack([*inputs, Path("longer-valid")], "grown", chunk_size=1024)
    mirrors = {name.removeprefix("mirror-") for name in ids_in("grown") if "mirror" in name}
    assert mirrors and mirrors.isdisjoint(ids_in("split-valid"))


def test_only_validation_none_lets_held_out_texts_be_trained_on():
    pack(RECORDS, "packed", validation="30%")
    with pytest.raises(DefragError, match="lists as held out"):
        pack(renamed(RECORDS), "packed", validation="30%", overwrite=True)
    with pytest.raises(DefragError, match="would delete the validation folder"):
        pack(topical(10, seed=5), "packed", overwrite=True)

    pack("packed", "packed", validation="none", overwrite=True)
    assert len(ids_in("packed")) == len(RECORDS)
    assert not Path("packed/excluded.parquet").exists()


@pytest.mark.full
def test_a_loader_compares_a_combination_of_folders_only_once():
    from defrag.training import PackedDataset

    pack(RECORDS, "split", validation="30%")
    pack(renamed(RECORDS), "mirror")
    pack(topical(10, seed=5), "unrelated")
    with pytest.raises(DefragError, match="listed as held out"):
        PackedDataset(["split", "mirror"])

    first_length = len(PackedDataset(["split", "unrelated"]))
    for path in Path().glob("*/hashes-*.parquet"):
        path.unlink()
    assert len(PackedDataset(["unrelated", "split"])) == first_length


@pytest.mark.full
def test_a_stream_does_not_add_unscreened_files_to_a_folder_that_excludes_texts():
    from defrag.training import OnTheFlyStream

    pack(RECORDS, "split", validation="30%")
    inputs = [Path("split"), save("mirror.jsonl", renamed(RECORDS))]
    with pytest.raises(DefragError, match="a stream cannot screen"):
        OnTheFlyStream(inputs, chunk_size=512, batch_size=1)


@pytest.mark.full
def test_megatron_does_not_train_on_a_text_that_its_validation_folder_holds():
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    from defrag.training import MegatronPackedDataset

    def build(training_folder):
        config = GPTDatasetConfig(
            random_seed=0,
            sequence_length=512,
            blend_per_split=[([training_folder], None), (["split-valid"], None), None],
            tokenizer=SimpleNamespace(vocab_size=260, eod=256, unique_identifiers={}),
            reset_position_ids=False,
            reset_attention_mask=False,
            eod_mask_loss=False,
        )
        builder = BlendedMegatronDatasetBuilder(
            MegatronPackedDataset, [None] * 3, lambda: True, config
        )
        return builder.build()[0]

    folder = pack(RECORDS, "split", validation="30%")
    pack(renamed(RECORDS), "mirror")
    assert len(build("split")) == len(folder)
    with pytest.raises(DefragError, match="listed as held out"):
        build("mirror")


def as_templated_ids(records):
    return [{"id": f"ids-{r['id']}", "tokens": list(f"# {r['text']}".encode())} for r in records]


def test_a_blend_finds_a_templated_text_that_was_held_out_as_token_ids():
    pack(as_templated_ids(RECORDS), "split", validation="30%")
    pack(RECORDS, "templated", text_template="# {text}")
    with pytest.raises(DefragError, match="listed as held out"):
        defrag.shuffle(["split", "templated"], "blend")


# Removed texts


def test_a_removed_document_that_was_cut_does_not_return_as_token_ids():
    pack(RECORDS[:3], "packed", text_template="# {text}", chunk_size=16)
    defrag.remove("packed", "packed", ids="d1", overwrite=True)
    pack(as_templated_ids(RECORDS[:3]), "packed", overwrite=True)
    assert ids_in("packed") == ["ids-d0", "ids-d2"]


@pytest.mark.parametrize("named", ["long", "mirror-long"])
def test_a_removed_record_that_was_set_aside_stays_out_with_its_copies(named):
    short = {"id": "short", "prompt": "Say a.", "completion": "a"}
    long = {"id": "long", "prompt": "Say more.", "completion": "secret " * 20}
    records = [short, long, *renamed([long])]
    pack(save("chat.jsonl", records), "packed", chunk_size=32, too_long="skip")
    defrag.remove("packed", "packed", ids=named, overwrite=True)
    assert "secret" not in Path("packed/set-aside.jsonl").read_text()
    pack(save("chat.jsonl", records[::-1]), "packed", overwrite=True)
    assert ids_in("packed") == ["short"]


def test_the_name_of_a_removed_text_file_leaves_the_manifest():
    pack([write(Path(f"notes/{name}.txt"), name) for name in ("kept", "secret")], "packed")
    defrag.remove("packed", "cleaned", ids="secret.txt")
    assert "secret" not in Path("cleaned/manifest.json").read_text()


def test_removing_a_document_removes_its_exact_copies_and_lists_them():
    pack(RECORDS + renamed(RECORDS[:2]), "packed", chunk_size=32)
    printed = cli("remove", "packed", "-o", "cleaned", "--id", "d1").stdout
    assert "also removed as an exact copy: mirror-d1" in printed
    assert set(ids_in("packed")) - set(ids_in("cleaned")) == {"d1", "mirror-d1"}
    assert reasons_listed_by("cleaned") == {"removed"}
    defrag.verify("cleaned")


def test_kept_copies_stay_through_a_repack_but_the_removed_record_does_not_return():
    records = RECORDS + renamed(RECORDS[:2])
    pack(records, "packed")
    result = defrag.remove("packed", "packed", ids="d1", keep_copies=True, overwrite=True)
    assert (result["documents"], result["copies"]) == (1, [])
    pack([Path("packed"), save("again.jsonl", records)], "grown")
    assert ids_in("grown") == sorted(record["id"] for record in records if record["id"] != "d1")


@pytest.mark.parametrize(
    ("rule", "named"),
    [
        ({"dedupe": "exact"}, "d1"),
        ({"dedupe": "exact"}, "mirror-d1"),
        ({"where": "id NOT LIKE '%d1'"}, "d1"),
    ],
)
def test_a_removed_text_does_not_return_through_a_copy_that_a_rule_left_out(rule, named):
    records = RECORDS + renamed(RECORDS[:2])
    pack(save("corpus.jsonl", records), "packed", **rule)
    defrag.remove("packed", "packed", ids=named, overwrite=True)
    assert "d1" not in original_ids_in("packed")
    pack(save("moved/corpus.jsonl", records[::-1]), "packed", overwrite=True)
    assert original_ids_in("packed") == {record["id"] for record in RECORDS} - {"d1"}


def test_a_removed_text_does_not_return_under_another_tokenizer(wide_tokenizer):
    records = [{"id": f"d{number}", "text": f"w{number + 2} w9"} for number in range(5)]
    pack(records, "packed")
    defrag.remove("packed", "packed", ids="d3", overwrite=True)
    pack(renamed(records), "packed", tokenizer=wide_tokenizer, overwrite=True)
    assert original_ids_in("packed") == {"d0", "d1", "d2", "d4"}

    as_ids = [{"id": f"t{n}", "tokens": list(r["text"].encode())} for n, r in enumerate(records)]
    pack(as_ids, "packed", overwrite=True)
    assert ids_in("packed") == ["t0", "t1", "t2", "t4"]


@pytest.mark.parametrize("keep_copies", [False, True])
def test_a_blend_or_a_copy_that_would_bring_a_removed_record_back_is_refused(keep_copies):
    pack(RECORDS, "whole")
    pack(RECORDS[:5], "part")
    defrag.remove("part", "part", ids="d1", keep_copies=keep_copies, overwrite=True)
    with pytest.raises(DefragError, match=r"1 document \(it has the id 'd1'\)"):
        defrag.shuffle(["part", "whole"], "blend")
    with pytest.raises(DefragError, match="part is not replaced"):
        defrag.shuffle("whole", "part", overwrite=True)
    with pytest.raises(DefragError, match="part is not replaced"):
        defrag.remove("whole", "part", ids="d2", overwrite=True)
    defrag.remove("whole", "part", ids=["d1", "d2"], overwrite=True)


def test_removing_by_id_from_a_folder_without_ids_is_an_error():
    pack([record["text"] for record in RECORDS], "packed")
    with pytest.raises(DefragError, match="No document in packed has an id"):
        defrag.remove("packed", "cleaned", ids="https://example.org/3")
    assert defrag.remove("packed", "cleaned", docs=[3])["documents"] == 1


# Contaminated texts


def test_data_that_is_added_to_a_decontaminated_folder_must_be_screened_too():
    pack([*RECORDS, QUIZ], "packed", decontaminate="eval.jsonl")
    pack("packed", "longer", chunk_size=1024)
    other_quiz = {"id": "other", "text": f"{QUESTION} Answers on a postcard."}
    inputs = [Path("longer"), save("new.jsonl", [other_quiz, *renamed([QUIZ, RECORDS[0]])])]
    with pytest.raises(DefragError, match=r"decontaminated against eval\.jsonl"):
        pack(inputs, "grown")

    moved_set = shutil.move("eval.jsonl", "renamed.jsonl")
    ledger = pack(inputs, "grown", decontaminate=moved_set).report()["ledger"]
    assert ledger["records_left_out"] == {"contaminated": 1, "contaminated earlier": 1}
    assert set(ids_in("grown")) - set(ids_in("packed")) == {"mirror-d0"}

    pack(inputs, "unscreened", decontaminate="none")
    assert {"other", "mirror-quiz"} < set(ids_in("unscreened"))


def test_a_contaminated_text_is_not_trained_on_by_a_blend_or_by_packing_over_its_folder():
    pack([*RECORDS, QUIZ], "packed", decontaminate="eval.jsonl")
    pack(renamed([QUIZ]), "other")
    with pytest.raises(DefragError, match="listed as contaminated"):
        defrag.shuffle(["packed", "other"], "blend")
    with pytest.raises(DefragError, match="--decontaminate none"):
        pack([*RECORDS, QUIZ], "packed", overwrite=True)


def test_added_data_must_be_screened_by_the_same_question_field():
    save(
        "eval.jsonl",
        [{"question": "Is this long question about the passage true?" * 2, "passage": QUESTION}],
    )
    options = {"decontaminate": "eval.jsonl", "question_field": "passage"}
    pack(RECORDS, "packed", **options)
    inputs = [Path("packed"), save("new.jsonl", [QUIZ])]
    with pytest.raises(DefragError, match="again with --question-field passage"):
        pack(inputs, "grown", decontaminate="eval.jsonl")
    pack(inputs, "grown", **options)
    assert "quiz" not in ids_in("grown")


def test_a_blend_counts_as_screened_only_if_all_its_folders_were():
    pack(RECORDS[:20], "first", decontaminate="eval.jsonl")
    pack(RECORDS[20:], "second", decontaminate="eval.jsonl")
    pack([QUIZ], "unscreened")
    defrag.shuffle(["first", "unscreened"], "blend")
    with pytest.raises(DefragError, match="another input was not"):
        pack([Path("blend"), Path("second")], "merged")


# Folders without content hashes


@pytest.fixture
def older_records():
    """Copy a pair of folders of release 0.3 here, and return the records that they were made of."""
    shutil.copytree(FIXTURES / "release-0.3", ".", dirs_exist_ok=True)
    return [json.loads(line) for line in Path("notes.jsonl").read_text().splitlines()]


def test_an_older_folder_keeps_its_held_out_and_removed_texts_out_of_a_blend(older_records):
    by_id = {record["id"]: record for record in older_records}
    for name, reason in (("note-3", "held out"), ("note-4", "removed")):
        pack([by_id[name]], name, chunk_size=128)
        with pytest.raises(DefragError, match=f"listed as {reason}"):
            defrag.shuffle(["notes", name], "blend")

    defrag.shuffle("notes", "copy")
    assert reasons_listed_by("copy") == {"held out"}


def test_a_text_that_a_new_folder_removed_is_found_in_an_older_one(older_records):
    pack(renamed(older_records[:3]), "new", chunk_size=128)
    defrag.remove("new", "new", ids="mirror-note-0", overwrite=True)
    with pytest.raises(DefragError, match="notes holds 1 document"):
        defrag.shuffle(["notes", "new"], "blend")


def test_a_text_that_is_removed_from_an_older_folder_stays_out_under_another_id(older_records):
    defrag.remove("notes", "cleaned", ids="note-0")
    pack([Path("cleaned"), save("mirror.jsonl", renamed(older_records[:3]))], "grown")
    assert "note-0" not in original_ids_in("grown") | original_ids_in("grown-valid")
    assert "mirror-note-2" in ids_in("grown")


# The list itself


def test_the_list_gives_the_same_answers_as_a_dict(tmp_path):
    rng = np.random.default_rng(0)
    # With only the bytes 0 and 1, many hashes end in zeros, which numpy's strings leave out.
    hashes = rng.integers(0, 2, (3000, 16), np.uint8).view(HASH_DTYPE).ravel()
    hashes = hashes[hashes != b""]
    expected = {}
    parts = []
    for reason in Exclusion:
        chosen = rng.choice(hashes, 800)
        parts.append(Exclusions.of(chosen, reason))
        for text_hash in chosen.tolist():
            expected[text_hash] = expected.get(text_hash, 0) | reason

    Exclusions.union(parts).write(tmp_path / "list.parquet")
    exclusions = Exclusions.read(tmp_path / "list.parquet")
    assert exclusions.look_up(hashes).tolist() == [expected.get(h, 0) for h in hashes.tolist()]


def test_a_missing_hash_is_read_as_zeros_also_from_a_slice():
    column = pa.array([b"a" * 16, None, b"b" * 16, None], pa.binary(16))
    assert hashes_to_numpy(column[1:]).tolist() == [b"", b"b" * 16, b""]
