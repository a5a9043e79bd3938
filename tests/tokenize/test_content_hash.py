"""The content hash of each kind of record. Folders store it, so these values must never change."""

import pyarrow as pa
import pytest
import xxhash
from byte_level_bpe import save_tokenizer
from support import EOS, TEXTS, jsonl, write

from defrag.documents.buffer import CONTENT_HASH, ID_FIELD_NAME
from defrag.documents.fetch import TOKENS
from defrag.read.files import InputFile
from defrag.read.json_files import JsonLines
from defrag.read.records import PARTIAL_COLUMN, RecordBlock
from defrag.settings import Settings
from defrag.tokenize import content_hash
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import load_tokenizer

BOS = 257  # of the bytes tokenizer
CHAT_TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.reasoning_content }}{{ m.content }}"
    "{% if m.tool_calls %}{{ m.tool_calls | tojson }}{% endif %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
QUESTION = {"role": "user", "content": "Hi"}
ANSWER = {"role": "assistant", "content": "Hello"}


def block_tokenizer_with(tokenizer="bytes", chunk_size=256, **options):
    settings = Settings.from_options(chunk_size, options)
    return BlockTokenizer(load_tokenizer(tokenizer, settings.options), settings)


def rows_of(records, file="corpus.jsonl"):
    return RecordBlock(records, file, range(1, len(records) + 1), 0, 0)


def hashes(records, tokenizer="bytes", file="corpus.jsonl", **options):
    """Return the hashes in the block that these records, a list or a table, become."""
    block = block_tokenizer_with(tokenizer, **options).tokenize_block(
        lambda: rows_of(records, file)
    )
    assert block.table[CONTENT_HASH].type == pa.binary(16)
    return block.table[CONTENT_HASH].to_pylist()


def digests(texts):
    return [xxhash.xxh3_128_digest(text.encode()) if text else None for text in texts]


@pytest.fixture(scope="module")
def byte_level(tmp_path_factory):
    """A byte-level BPE tokenizer with a few merges, which starts each text with a BOS."""
    merges = [("t", "h"), ("th", "e"), ("e", "r")]
    return save_tokenizer(tmp_path_factory.mktemp("byte_level"), merges=merges)


@pytest.fixture(scope="module")
def chat(tmp_path_factory):
    """The options under which conversations can be packed."""
    return {"chat_template": write(tmp_path_factory.mktemp("chat") / "t.jinja", CHAT_TEMPLATE)}


CALL = {"type": "function", "function": {"name": "f", "arguments": {"b": 1, "a": "é"}}}


@pytest.mark.parametrize(
    ("record", "options", "encoded", "expected"),
    [
        ({"text": "Smørrebrød"}, {}, "Smørrebrød".encode(), "12a46a3be91740aa6879ad78b4c04041"),
        (
            {"input_ids": [BOS, 104, 259, 105, EOS]},
            {},
            b"h<mask>i",
            "4dcbf4ab9b5445ef146af6e4b06e7d2b",
        ),
        (
            {"Q": "Why?", "a": 42},
            {"text_template": "{Q} {a}"},
            b"\xfffields\xfea\xff42\xfeq\xffWhy?",
            "1682346761e9182437f7b714ff3ce625",
        ),
        (
            {"messages": [QUESTION, ANSWER]},
            {},
            b"\xffconversation\xfeuser\xffHi\xff\xfeassistant\xffHello\xff",
            "0541d3543c070adfd0eb2df0002958cb",
        ),
        (
            {"messages": [QUESTION, ANSWER | {"thinking": "Hm", "tool_calls": [CALL]}]},
            {},
            b"\xffconversation\xfeuser\xffHi\xff\xfeassistant\xffHello\xffHm"
            b'\xfff\xff{"a":"\xc3\xa9","b":1}',
            "af2244be3dc83ae9adedf2656822cb3c",
        ),
    ],
)
def test_the_hashes_have_their_documented_values(chat, record, options, encoded, expected):
    assert xxhash.xxh3_128_hexdigest(encoded) == expected
    if "messages" in record:
        options = chat
    assert hashes([record], **options) == [bytes.fromhex(expected)]


@pytest.mark.parametrize("texts", [TEXTS, [*TEXTS, "", "<|turn|>a</s>\n", "<s> once"]])
def test_a_texts_hash_depends_on_no_tokenizer_format_file_or_id(tmp_path, byte_level, texts):
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    (read,) = JsonLines(InputFile.local(str(write(tmp_path / "c.jsonl", jsonl(records))))).blocks()
    from_file = (
        block_tokenizer_with(byte_level).tokenize_block(read).table[CONTENT_HASH].to_pylist()
    )
    sliced_table = pa.table({"content": ["before", *texts]}).slice(1)
    assert from_file == digests(texts)
    assert hashes(records, bos=True) == digests(texts)
    assert hashes(sliced_table, byte_level, file="other.parquet") == digests(texts)
    assert hashes([{"id": "x", "body": text.encode()} for text in texts]) == digests(texts)


def test_half_a_surrogate_pair_is_hashed_as_a_replacement_character():
    assert hashes([{"text": "cut \ud83d"}]) == digests(["cut \ufffd"])


def test_a_filtered_or_bad_record_has_a_hash_if_its_text_can_be_read():
    records = [{"text": text, "keep": True} for text in ("a", "", None, 7, "long id")]
    records[-1]["id"] = "x" * 100_000
    records += [{"text": "b", "keep": False}, {"input_ids": [999], "keep": True}]
    found = hashes(records, on_error="skip", where="keep = true")
    assert found == [*digests(["a"]), *[None] * 3, *digests(["long id", "b"]), None]


@pytest.mark.parametrize("field", ["text", "content"])
def test_a_template_that_uses_the_usual_text_does_not_change_the_hash(byte_level, field):
    records = [{"title": "Title", field: text} for text in TEXTS]
    for template in (f"<|turn|>{{title}}: {{{field}}}", f"{{{field.upper()}}}"):
        assert hashes(records, text_template=template, allow_control_tokens=False) == digests(TEXTS)
        assert hashes(records, byte_level, text_template=template) == digests(TEXTS)


def test_other_fields_are_hashed_whatever_the_templates_wording_and_order():
    pairs = [("ab", "c"), ("a", "bc"), ("c", "ab"), ("", "abc"), ("", "")]
    records = [{"content": first, "body": second} for first, second in pairs]
    found = hashes(records, text_template="{content}{body}")
    assert found == hashes(records, text_template="B: {body}, C: {content}, again {body}")
    assert len(set(found)) == len(pairs) and found[-1] is None
    assert hashes(records, text_template="B: {body}") == hashes(records, text_field="body")


def test_records_with_an_empty_text_differ_by_the_templates_other_fields():
    records = [{"title": title, "text": ""} for title in "ab"]
    assert len(set(hashes(records, text_template="{title}{text}")) - {None}) == 2


def test_all_spellings_of_a_conversation_have_one_hash(chat, byte_level):
    in_parts = ANSWER | {"content": [{"type": "text", "text": "Hello"}]}
    records = [
        {"messages": [QUESTION, ANSWER]},
        {"messages": [QUESTION, in_parts]},
        {"conversations": [{"from": "human", "value": "Hi"}, {"from": "gpt", "value": "Hello"}]},
        {"instruction": "Hi", "output": "Hello"},
        {"prompt": "Hi", "completion": "Hello"},
        {"prompt": [QUESTION], "completion": [ANSWER]},
    ]
    (expected,) = set(hashes(records, **chat))
    assert set(hashes(records, byte_level, **chat)) == {expected} != {None}
    assert hashes([{"prompt": "H", "completion": "iHello"}]) != [expected]


def test_a_role_that_the_chat_template_names_is_hashed_under_its_standard_name(tmp_path, chat):
    template = write(tmp_path / "t.jinja", "{% set name = 'human' %}" + CHAT_TEMPLATE)
    found = hashes([{"messages": [QUESTION | {"role": "human"}, ANSWER]}], chat_template=template)
    assert found == hashes([{"messages": [QUESTION, ANSWER]}], **chat)


def test_tool_calls_count_by_their_names_and_arguments(chat):
    def as_openai(arguments):
        call = {"id": "c1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {"messages": [QUESTION, {"role": "assistant", "tool_calls": [call]}]}

    call = {"from": "function_call", "value": '{"name": "f", "arguments": {"b": 2, "a": 1}}'}
    as_sharegpt = {"conversations": [{"from": "human", "value": "Hi"}, call]}
    found = hashes([as_sharegpt, as_openai('{"a":1,"b":2}'), as_openai('{"a":1}')], **chat)
    assert found[0] == found[1] != found[2]


def test_truncation_does_not_change_the_hash(chat):
    ids = list(b"abc" * 40)
    records = [
        {"messages": [QUESTION, ANSWER | {"content": "word " * 30}]},
        {"prompt": "Hi", "completion": "word " * 30},
        {"input_ids": ids, "labels": ids},
    ]
    whole = hashes(records, **chat)
    assert None not in whole
    assert hashes(records, chunk_size=64, too_long="truncate", **chat) == whole
    assert hashes(records, chunk_size=64, too_long="skip", **chat) == whole


@pytest.mark.parametrize("window", [7, 50, 1 << 17])
@pytest.mark.parametrize("bos", [None, False])
def test_token_ids_have_the_hash_of_their_text(byte_level, monkeypatch, window, bos):
    monkeypatch.setattr(content_hash, "_TOKENS_DECODED_AT_ONCE", window)
    texts = [*TEXTS, "a", "the", "a<|turn|>b"]
    tokenizer = block_tokenizer_with(byte_level).tokenizer
    encode = tokenizer.reference_backend(special_as_text=False)
    bare = [encode([text]).ids.tolist() for text in texts]
    marked = [[tokenizer.bos_id, *ids, tokenizer.eos_id] for ids in bare]
    for ids in (bare, marked):
        for columns in ({"input_ids": ids}, {"input_ids": ids, "labels": ids}):
            found = hashes(pa.table(columns), byte_level, bos=bos, on_error="skip")
            assert found == digests(texts)


def test_every_record_that_has_tokens_has_a_hash():
    records = [{"input_ids": ids} for ids in ([], [EOS], [BOS, EOS])]
    assert hashes(records) == [None, *[xxhash.xxh3_128_digest(b"")] * 2]


def test_a_packed_folder_keeps_its_hashes_and_gains_those_that_it_lacks():
    tokens = pa.array([[97, EOS], [98, EOS], [], []], pa.large_list(pa.uint16()))
    table = pa.table({TOKENS: tokens, PARTIAL_COLUMN: [0] * 4, ID_FIELD_NAME: list("abcd")})
    stored = pa.array([b"s" * 16, None, b"t" * 16, None], pa.binary(16))
    assert hashes(table) == digests(["a", "b", "", ""])
    found = hashes(table.append_column(CONTENT_HASH, stored))
    assert found == [b"s" * 16, *digests(["b"]), b"t" * 16, None]
