"""Adding data to a packed folder is idempotent, and a repack keeps the folder's shares."""

import shutil
from collections import Counter
from pathlib import Path

import pytest
from support import FIXTURES, jsonl, load, topical, write

import defrag
from defrag import DefragError

RECORDS = topical(80, words=(8, 40))
OLD = RECORDS[:40]
NEW = RECORDS[40:]


@pytest.fixture(autouse=True)
def work_in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def pack(inputs, output, **options):
    defaults = {"tokenizer": "bytes", "chunk_size": 512, "strategy": "best-fit", "workers": 1}
    return defrag.pack(inputs, output, **defaults | options)


def save(name, records):
    return write(Path(name), jsonl(records))


def count_ids(folder):
    return Counter(span["id"] for span in load(folder)[1] if span["start"] == 0)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"min_tokens": 100},
        {"dedupe": "near"},
        {"validation": "20%"},
        {"budget": 6000},
        {"budget": 20_000, "max_repeats": 3},
    ],
    ids=str,
)
def test_adding_a_file_again_changes_no_document(options):
    pack(save("old.jsonl", OLD), "packed")
    inputs = [Path("packed"), save("new.jsonl", NEW)]
    pack(inputs, "packed", overwrite=True, **options)
    after_first_run = count_ids("packed")
    assert after_first_run.keys() & {record["id"] for record in NEW}

    ledger = pack(inputs, "packed", overwrite=True, **options).report()["ledger"]
    assert count_ids("packed") == after_first_run
    assert ledger["records_left_out"]["already there"] > 0


@pytest.mark.parametrize(("dedupe", "edit"), [("exact", ""), ("near", ".")])
def test_a_duplicate_stays_out_on_a_second_run_although_its_original_was_not_drawn(dedupe, edit):
    pack(save("old.jsonl", OLD), "packed")
    copies = [{"id": f"copy-{record['id']}", "text": record["text"] + edit} for record in OLD]
    inputs = [Path("packed"), save("new.jsonl", NEW + copies)]
    results = []
    for _ in range(3):
        pack(inputs, "packed", overwrite=True, dedupe=dedupe, budget=6000)
        results.append(count_ids("packed"))
    assert results[0] == results[1] == results[2]


def test_a_file_that_has_grown_adds_only_its_new_records_wherever_it_is_named():
    pack(save("corpus.jsonl", OLD), "packed")
    inputs = [save("elsewhere/renamed.jsonl", RECORDS).absolute(), Path("packed")]
    grown = pack(inputs, "grown")
    assert count_ids("grown") == Counter(record["id"] for record in RECORDS)
    assert grown.report()["ledger"]["records_left_out"] == {"already there": len(OLD)}
    defrag.verify("grown", inputs)


def test_occurrences_count_and_both_the_text_and_the_id_must_match():
    pack(["same", "same", {"id": "a", "text": "first"}], "packed")
    assert len(load("packed")[1]) == 3
    added = [
        *[{"text": "same"}] * 3,
        {"id": "a", "text": "edited"},
        {"id": "b", "text": "first"},
        {"id": "a", "text": "first"},
    ]
    pack([Path("packed"), save("added.jsonl", added)], "grown")
    assert count_ids("grown") == {None: 3, "a": 2, "b": 1}


def test_two_packings_of_one_file_give_each_record_once():
    corpus = save("corpus.jsonl", RECORDS)
    pack(corpus, "short", max_tokens=150)
    pack(corpus, "long", min_tokens=100)
    pack([Path("short"), Path("long")], "both")
    assert count_ids("both") == Counter(record["id"] for record in RECORDS)


def test_text_files_are_recognised_from_another_folder_and_equal_files_keep_their_own_paths():
    write(Path("tree/b/notes.txt"), "The same notes.")
    write(Path("tree/b/other.txt"), "Other notes.")
    pack("tree", "packed")
    pack([Path("packed"), Path("tree/b")], "same")
    assert count_ids("same") == count_ids("packed")

    write(Path("tree/a/notes.txt"), "The same notes.")
    pack([Path("packed"), Path("tree")], "grown")
    assert count_ids("grown") == {"a/notes.txt": 1, "b/notes.txt": 1, "b/other.txt": 1}


def test_an_older_folder_recognises_its_records_by_their_tokens():
    shutil.copytree(FIXTURES / "release-0.3", ".", dirs_exist_ok=True)
    pack([Path("notes"), Path("notes.jsonl")], "grown")
    before = count_ids("notes") + count_ids("notes-valid")
    assert count_ids("grown") + count_ids("grown-valid") == before + Counter(["copy"])


# Repeats


@pytest.fixture
def blend():
    """Return a blend in which a small source is repeated until it has half of the chunks."""
    pack(RECORDS[5:], "large")
    pack(RECORDS[:5], "small")
    defrag.shuffle(["large", "small"], "blend", weights=[0.5, 0.5], exhausted="repeat")
    assert count_ids("blend")["d0"] > 5
    return "blend"


def test_a_repack_uses_each_document_as_often_as_its_folder_did(blend):
    pack(blend, "longer", chunk_size=2048)
    pack("longer", "shorter", chunk_size=128)
    assert count_ids("longer") == count_ids("shorter") == count_ids(blend)
    defrag.verify("shorter")


def test_the_user_can_choose_to_take_each_document_once(blend):
    pack(blend, "once", max_repeats=1)
    assert set(count_ids("once").values()) == {1}
    with pytest.raises(DefragError, match="changes its shares"):
        pack(blend, "sample", budget=3000)


@pytest.mark.full
def test_a_stream_does_not_change_the_shares_unasked(blend):
    from defrag.training import OnTheFlyStream

    with pytest.raises(DefragError, match="max_repeats=1"):
        OnTheFlyStream(blend, chunk_size=512, batch_size=1)
    samples = OnTheFlyStream(blend, chunk_size=512, batch_size=1, max_repeats=1)
    assert sum(len(sample["fragment_lens"]) for sample in samples) == len(RECORDS)


@pytest.mark.parametrize("seed", range(3))
def test_a_document_that_any_pass_holds_whole_survives_a_repack(seed):
    options = {"budget": 30_000, "max_repeats": 4, "strategy": "random", "drop_last": True}
    pack(RECORDS, "packed", seed=seed, **options)
    tokens_by_pass = Counter()
    whole = set()
    for span in load("packed")[1]:
        tokens_by_pass[span["id"], span["repeat"]] += span["length"]
        if tokens_by_pass[span["id"], span["repeat"]] == span["doc_length"]:
            whole.add(span["id"])
    pack("packed", "repacked", on_error="skip")
    assert count_ids("repacked").keys() == whole
