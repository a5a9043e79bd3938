"""A record that --where rejects is not tokenized, but gets the hash that it would have had."""

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import jsonl, write

from defrag.documents.buffer import CONTENT_HASH
from defrag.read.records import RecordBlock
from defrag.settings import Settings
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.content_hash import hash_text
from defrag.tokenize.tokenizer import load_tokenizer

TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<end>{% endfor %}"
MESSAGES = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]


def hashes(records, **options):
    settings = Settings.from_options(256, options)
    tokenizing = BlockTokenizer(load_tokenizer("bytes", settings.options), settings)
    rows = RecordBlock(records, "corpus.jsonl", range(1, len(records) + 1), 0, 0)
    return tokenizing.tokenize_block(lambda: rows).table[CONTENT_HASH].to_pylist()


@pytest.mark.parametrize("as_table", [False, True])
@pytest.mark.parametrize(
    ("record", "options"),
    [
        ({"text": "a text"}, {}),
        ({"page": {"body": "a text"}}, {"text_field": "page.body"}),
        ({"title": "A", "story": "b"}, {"text_template": "{title}: {story}"}),
        ({"input_ids": [65, 66, 0], "attention_mask": [1, 1, 0]}, {}),
        ({"input_ids": [65, 66], "labels": [-100, 66]}, {}),
        ({"prompt": "q", "completion": "a"}, {}),
        ({"messages": MESSAGES, "system": "Be brief."}, {"chat_template": TEMPLATE}),
        ({"instruction": "q", "output": "a"}, {"chat_template": TEMPLATE}),
    ],
)
def test_a_rejected_record_has_the_hash_of_a_kept_one(tmp_path, record, options, as_table):
    if "chat_template" in options:
        options = {"chat_template": write(tmp_path / "chat.jinja", TEMPLATE)}
    records = [record | {"keep": True}, record | {"keep": False}]
    if as_table:
        records = pa.Table.from_pylist(records)
    kept, rejected = hashes(records, where="keep", **options)
    assert kept is not None and rejected == kept


def test_a_rejected_record_that_cannot_be_read_has_no_hash_and_stops_nothing():
    unreadable = [
        {"text": 5},
        {"text": ""},
        {"title": "no text"},
        {"body": "a", "content": "b"},
        {"input_ids": [999]},
        {"messages": [{"content": "no role"}]},
        {"prompt": "q", "completion": 4},
    ]
    records = [{"text": "a", "keep": True}, *(record | {"keep": False} for record in unreadable)]
    assert hashes(records, where="keep") == [hash_text("a")] + [None] * len(unreadable)


def test_a_damaged_value_in_a_table_costs_only_its_own_hash():
    texts = pa.array([b"a", b"b", b"\xff", b"c"]).view(pa.string())
    table = pa.table({"text": texts, "keep": [True, False, False, False]})
    assert hashes(table, where="keep") == [hash_text("a"), hash_text("b"), None, hash_text("c")]


def test_the_list_of_left_out_records_has_the_hashes_of_raw_and_packed_inputs(pack, tmp_path):
    records = [{"text": f"Text number {number}.", "score": number} for number in range(4)]
    source = write(tmp_path / "scored.jsonl", jsonl(records))
    for inputs in (source, pack(source, keep_field=["score"]).path):
        left_out = pq.read_table(pack(inputs, where="score >= 2").path / "left-out.parquet")
        assert left_out["hash"].to_pylist() == [hash_text(r["text"]) for r in records[:2]]
