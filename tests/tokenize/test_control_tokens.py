"""A spelled special token stays text unless the user says otherwise, and a templated input asks."""

import pytest
from byte_level_bpe import END, TURN, save_tokenizer, shown
from support import jsonl, write

import defrag
from defrag import DefragError

PAGES = [f"This is page {number}." for number in range(40)]
CHATS = [f"<|turn|>Question {number}</s>\n<|turn|>Answer</s>\n" for number in range(5)]
REPOSITORY = '<|turn|>a.py\nEND = "</s>"\n<|turn|>b.py\npass\n</s>\n'
WAYS_TO_READ = [{}, {"text_template": "{text}"}]


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("llama"))


def as_text(texts):
    return ["{B}" + text + "{E}" for text in texts]


def write_texts(path, texts):
    return write(path, jsonl({"text": text} for text in texts))


@pytest.mark.parametrize("options", WAYS_TO_READ)
@pytest.mark.parametrize("odd_text", ["<s>Sold out</s>", "The end.</s>", CHATS[0], REPOSITORY])
def test_one_odd_text_among_many_stays_text(pack, llama, options, odd_text):
    texts = [*PAGES, odd_text]
    folder = pack(texts, tokenizer=llama, **options)
    assert shown(folder) == as_text(texts)
    assert defrag.verify(folder, texts)


@pytest.mark.parametrize(
    "texts",
    [
        ["<s>Sold out</s>"],
        ["The end.</s>"],
        ["It costs <s>9</s>"] * 3,
        ["<s>was</s> now"] * 3,
        ["It ends with </s>", "<|turn|> opens a turn.", "<unk>s of the <unk>"],
    ],
)
def test_html_and_mentions_stop_no_run(pack, llama, texts):
    assert shown(pack(texts, tokenizer=llama)) == as_text(texts)


@pytest.mark.parametrize("options", WAYS_TO_READ)
@pytest.mark.parametrize("texts", [CHATS, [REPOSITORY], ["<s>[INST] q [/INST] a</s>"] * 2])
def test_a_templated_input_stops_the_run_even_if_errors_are_skipped(pack, llama, options, texts):
    with pytest.raises(DefragError, match=r"--control-token.*--allow-control.*--no-allow-control"):
        pack(texts, tokenizer=llama, on_error="skip", **options)
    assert shown(pack(texts, tokenizer=llama, allow_control_tokens=False)) == as_text(texts)


def test_a_small_templated_file_is_found_in_a_folder_of_other_text(pack, llama, tmp_path):
    write_texts(tmp_path / "data/pages.jsonl", PAGES * 10)
    write_texts(tmp_path / "data/chats.jsonl", CHATS)
    with pytest.raises(DefragError, match=r"chats\.jsonl looks as if .* 5 of its 5 documents"):
        pack(tmp_path / "data", tokenizer=llama)


@pytest.mark.parametrize("options", WAYS_TO_READ)
def test_the_advised_flags_keep_a_layout_and_leave_a_quoted_eos_as_text(pack, llama, options):
    with pytest.raises(DefragError, match=r"Pass --control-token '<\|turn\|>' to encode"):
        pack([REPOSITORY], tokenizer=llama, **options)
    folder = pack([REPOSITORY], tokenizer=llama, control_token=[TURN], **options)
    assert shown(folder) == ['{B}{T}a.py\nEND = "</s>"\n{T}b.py\npass\n{E}']
    assert folder.report()["ledger"]["examples_with_control_tokens"] == 1
    assert defrag.verify(folder, [REPOSITORY])


@pytest.mark.parametrize("options", WAYS_TO_READ)
@pytest.mark.parametrize("choice", [{"allow_control_tokens": True}, {"control_token": [TURN, END]}])
def test_allowed_tokens_are_tokens_and_a_final_eos_comes_once(pack, llama, options, choice):
    folder = pack(CHATS[:1], tokenizer=llama, **choice, **options)
    assert shown(folder) == ["{B}{T}Question 0{E}\n{T}Answer{E}"]


def test_prompts_and_completions_follow_the_same_rule(pack, llama):
    templated = [{"prompt": "Q<|turn|>A:", "completion": "a</s>\n"}] * 2
    with pytest.raises(DefragError, match="--control-token"):
        pack(templated, tokenizer=llama)
    assert shown(pack(templated, tokenizer=llama, control_token=TURN)) == ["{B}Q{T}A:a{E}"] * 2

    mention = [{"prompt": "What is </s>?", "completion": "A tag."}]
    assert shown(pack(mention, tokenizer=llama)) == ["{B}What is </s>?A tag.{E}"]


def test_a_batch_follows_the_same_rule(llama):
    options = {"tokenizer": llama, "chunk_size": 64, "strategy": "pad"}
    with pytest.raises(DefragError, match="--control-token"):
        defrag.pack_batch({"text": CHATS}, **options)
    rows = defrag.pack_batch({"text": ["<|turn|>a"]}, control_token=[TURN], **options)
    assert rows["input_ids"] == [[256, 258, 64, 257]]


def test_a_control_token_must_be_one_of_the_tokenizer(pack, llama):
    with pytest.raises(DefragError, match="'<file_sep>' is not a special token"):
        pack(["a"], tokenizer=llama, control_token=["<file_sep>"])
    with pytest.raises(DefragError, match="not both"):
        pack(["a"], tokenizer=llama, control_token=[TURN], allow_control_tokens=True)
