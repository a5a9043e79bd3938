"""A run stops where a rule cannot judge a whole input, or where only a guess could choose its data."""

import pytest
from support import EOS, assert_holds, byte_ids, jsonl, unpack, write

import defrag
from defrag import DefragError

SHARES = {"mix": "source", "share": {"web": 0.5, "books": 0.5}}
MESSAGES = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]


def make_records(tag, count=6, **fields):
    return [{"id": f"{tag}{n}", "text": f"{tag} number {n}", **fields} for n in range(count)]


def packed_tags(folder):
    return {name.rstrip("0123456789") for chunk in folder for name in chunk.ids}


@pytest.fixture
def scored(tmp_path):
    web = make_records("web", score=3, source="web")
    books = make_records("books", score=1, source="books")
    return write(tmp_path / "scored.jsonl", jsonl(web + books))


@pytest.fixture
def bare(tmp_path):
    return write(tmp_path / "bare.jsonl", jsonl(make_records("bare")))


@pytest.mark.parametrize(
    "rule",
    [
        {"where": "score >= 2"},
        {"where": "score >= 2 AND id != 'bare0'"},
        SHARES,
        {"validation": "30%", "validation_by": "source"},
    ],
)
def test_a_small_file_without_the_field_of_a_rule_stops_the_run(pack, scored, bare, rule):
    with pytest.raises(
        DefragError, match=r"bare\.jsonl( to a share)?, because no record has a value in the field"
    ):
        pack([scored, bare], **rule)


def test_a_column_of_blank_cells_has_no_values(pack, scored, tmp_path):
    table = write(tmp_path / "blank.csv", "text,score\na,\nb,\n")
    with pytest.raises(DefragError, match=r"cannot judge .*blank\.csv"):
        pack([scored, table], where="score >= 2")


@pytest.mark.parametrize(
    ("rule", "tags"),
    [
        ({"where": "score IS NULL OR score >= 2"}, {"web", "bare"}),
        ({"where": "id LIKE 'bare%' OR score >= 2"}, {"web", "bare"}),
        ({"where": "coalesce(score, 0) >= 2"}, {"web"}),
        ({"mix": "source", "share": {"web": 0.2, "*": 0.8}}, {"web", "books", "bare"}),
    ],
)
def test_a_rule_may_provide_for_an_input_without_its_field(pack, scored, bare, rule, tags):
    assert packed_tags(pack([scored, bare], **rule)) == tags


@pytest.mark.parametrize(
    "rule", [{"where": "score >= 2"}, {"where": "coalesce(score, 0) >= 2"}, SHARES]
)
def test_adding_with_a_rule_never_empties_a_folder_that_did_not_keep_the_field(
    pack, scored, tmp_path, rule
):
    folder = pack(scored).path
    before = unpack(folder)
    new = write(tmp_path / "new.jsonl", jsonl(make_records("new", score=5, source="web")))
    with pytest.raises(
        DefragError, match=rf"{folder.name}( to a share)?, because no record .*--keep-field"
    ):
        defrag.pack([folder, new], folder, chunk_size=256, overwrite=True, **rule)
    assert unpack(folder) == before

    added = pack([folder, new], where="score IS NULL OR score >= 2")
    assert packed_tags(added) == {"web", "books", "new"}


@pytest.mark.parametrize("held_out", ["test", "Validation", "dev"])
def test_held_out_records_beside_training_ones_need_a_choice(pack, held_out):
    records = make_records("learn", split="train") + make_records("exam", split=held_out)
    with pytest.raises(DefragError, match=r"--split train.*--split all.*--where"):
        pack(records, on_error="skip")
    assert packed_tags(pack(records, split="all")) == {"learn", "exam"}
    assert packed_tags(pack(records, split=held_out)) == {"exam"}
    assert packed_tags(pack(records, where="split = 'train'")) == {"learn"}

    folder = pack(records, split="train")
    assert packed_tags(folder) == {"learn"}
    assert folder.report()["ledger"]["records_left_out"] == {"filtered out": 6}
    assert defrag.verify(folder, records)


@pytest.mark.parametrize("fields", [{"split": "train"}, {}], ids=str)
def test_held_out_records_in_another_file_need_a_choice(pack, tmp_path, fields):
    first = write(tmp_path / "a.jsonl", jsonl(make_records("learn", **fields)))
    second = write(tmp_path / "b.jsonl", jsonl(make_records("exam", split="test")))
    with pytest.raises(DefragError, match=r"6 records of .*b\.jsonl in the test split"):
        pack([first, second])
    assert packed_tags(pack(second)) == {"exam"}


def test_held_out_records_beside_unlabelled_ones_need_a_choice(pack):
    records = make_records("learn") + make_records("exam", split="test")
    with pytest.raises(DefragError, match="--split train"):
        pack(records)
    assert packed_tags(pack(records, split="train")) == {"learn"}
    with pytest.raises(DefragError, match="--split test cannot judge 6 records"):
        pack(records, split="test")


def test_a_field_split_that_names_no_held_out_split_stops_nothing(pack):
    records = make_records("a", split=1) + make_records("b", split="news")
    records += make_records("c", split=["test"])
    assert packed_tags(pack(records)) == {"a", "b", "c"}


def test_the_training_split_is_not_chosen_by_a_field_that_means_something_else(pack, tmp_path):
    first = write(tmp_path / "a.jsonl", jsonl(make_records("learn", split="train")))
    second = write(tmp_path / "b.jsonl", jsonl(make_records("crawl", split="head")))
    with pytest.raises(DefragError, match=r"would drop every record of .*b\.jsonl"):
        pack([first, second], split="train")


def test_a_split_that_no_record_has_is_an_error(pack):
    with pytest.raises(DefragError, match="no document has 'tarin' in the field 'split'"):
        pack(make_records("a", split="train"), split="tarin")
    with pytest.raises(DefragError, match="--split has no effect"):
        pack(make_records("a"), split="train")


def test_a_batch_is_chosen_by_its_field_split():
    batch = {"text": ["a", "b"], "split": ["train", "test"]}
    with pytest.raises(DefragError, match="--split train"):
        defrag.pack_batch(batch, tokenizer="bytes", chunk_size=8)
    rows = defrag.pack_batch(batch, tokenizer="bytes", chunk_size=8, split="train")
    assert rows["input_ids"] == [[97, EOS]]


@pytest.mark.full
def test_a_stream_serves_no_held_out_record_unasked():
    from defrag.training import OnTheFlyStream

    records = make_records("exam", split="test") + make_records("learn", split="train")
    options = {"tokenizer": "bytes", "chunk_size": 64, "batch_size": 1, "buffer_size": 6}
    with pytest.raises(DefragError, match="--split train"):
        next(iter(OnTheFlyStream(records, **options)))
    samples = list(OnTheFlyStream(records, split="train", **options))
    assert samples and not any(ord("x") in sample["input_ids"] for sample in samples)


@pytest.mark.parametrize(
    "record",
    [
        {"text": "ab", "tokens": [1, 2]},
        {"text": "ab", "input_ids": [97]},
        {"content": "ab", "input_ids": [50_000]},
        {"text": "ab", "input_ids": [1, 2], "labels": [-100, 2]},
        {"messages": MESSAGES, "input_ids": [1, 2]},
        {"text": "An article.", "prompt": "Why?", "completion": "Because."},
        {"text": "Why? Because.", "instruction": "Why?", "output": "Because."},
        {"text": "", "content": "ab"},
    ],
)
def test_a_record_with_two_documents_stops_the_run_even_if_errors_are_skipped(pack, record):
    with pytest.raises(DefragError, match=r"line 1: Both .* could be the document.*--text-field"):
        pack([record], on_error="skip")


def test_text_field_chooses_between_a_text_and_its_ids(pack):
    records = [{"text": "ab", "tokens": [99]}]
    assert_holds(pack(records, text_field="text").path, byte_ids(["ab"]))
    assert_holds(pack(records, text_field="tokens").path, byte_ids(["c"]))


@pytest.mark.parametrize(
    "record",
    [
        {"text": "ab", "input_ids": [97, 98]},
        {"text": "ab", "input_ids": [97, 98, EOS, 0], "attention_mask": [1, 1, 1, 0]},
        {"text": "", "input_ids": [97, 98]},
        {"text": "ab", "tokens": 2},
        {"text": "Q: a A: b", "prompt": "a", "completion": "b"},
    ],
)
def test_a_record_whose_two_documents_agree_is_packed(pack, record):
    assert_holds(pack([record]).path, byte_ids(["ab"]))
