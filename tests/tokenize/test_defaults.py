"""With no option set, documents look as the tokenizer's model expects, or the run is refused."""

import pytest
from byte_level_bpe import BOS, END, TURN, save_tokenizer, shown
from support import assert_holds, byte_ids, cli, jsonl, write
from tokenizers import Tokenizer

import defrag
from defrag import DefragError
from defrag.read.record_layout import find_no_training_flag


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_tokenizer(tmp_path_factory.mktemp("llama"))


@pytest.mark.parametrize(
    ("record", "options", "expected"),
    [
        ("a</s>b", {"allow_control_tokens": True}, "{B}a{E}b{E}"),
        ("<|turn|>a", {"allow_control_tokens": False, "bos": False}, "<|turn|>a{E}"),
        ("a", {"text_template": r"<s>{text}</s>\n"}, "{B}a{E}"),
        ("a", {"text_template": "<a_b>{text}", "allow_control_tokens": False}, "{B}<a_b>a{E}"),
        ({"input_ids": [64]}, {}, "{B}a{E}"),
        ({"input_ids": [256, 64, 257]}, {}, "{B}a{E}"),
        ({"prompt": "q", "completion": "a"}, {}, "{B}qa{E}"),
    ],
)
def test_each_record_layout_gets_its_bos_eos_and_control_tokens(
    pack, llama, record, options, expected
):
    assert shown(pack([record], tokenizer=llama, **options)) == [expected]


@pytest.mark.parametrize(
    ("single", "config", "expected"),
    [
        ("$A", {}, "a{E}"),
        ("$A", {"add_bos_token": True}, "{B}a{E}"),
        (f"{TURN} $A <unk>", {}, "{T}a{U}"),
    ],
)
def test_bos_and_eos_come_from_the_tokenizers_files(pack, tmp_path, single, config, expected):
    assert shown(pack(["a"], tokenizer=save_tokenizer(tmp_path / "own", single, **config))) == [
        expected
    ]


@pytest.mark.full
@pytest.mark.parametrize("name", ["google-bert/bert-base-uncased", "FacebookAI/roberta-base"])
def test_an_encoders_documents_start_and_end_with_its_special_tokens(pack, name):
    expected = Tokenizer.from_pretrained(name).encode("Hello there").ids
    assert_holds(pack(["Hello there"], tokenizer=name).path, [expected])


def test_repacking_a_folder_without_bos_adds_none(pack, llama, tmp_path):
    source, old = write(tmp_path / "a.jsonl", jsonl([{"text": "<s>a"}])), tmp_path / "old"
    flags = "--no-bos", "--no-allow-control-tokens"  # which earlier manifests state
    cli("pack", source, "-o", old, "--tokenizer", llama, "--chunk-size", 16, *flags)
    assert defrag.verify(old, source)
    added = [old, write(tmp_path / "b.txt", "b")]
    assert shown(pack(added, tokenizer=llama)) == ["<s>a{E}", "b{E}"]
    with pytest.raises(DefragError, match="--no-bos means another BOS"):
        pack(pack(["a"], tokenizer=llama), tokenizer=None, bos=False)


def test_documents_packed_in_memory_get_a_bos_too(llama):
    rows = defrag.pack_batch({"text": ["a"]}, tokenizer=llama, chunk_size=8, strategy="pad")
    assert rows["input_ids"] == [[256, 64, 257]]


PAIR = {"prompt": "q", "completion": "a"}


@pytest.mark.parametrize(
    ("record", "options", "said"),
    [
        (PAIR, {"text_template": "{prompt} {completion}"}, "prompts trained on"),
        ("a", {"text_template": "<file_sep><b>{text}"}, "has no token <file_sep>"),
        ("a", {"too_long": "skip"}, "--too-long has no effect on plain"),
        ({"instruction": "q", "output": "a", "text": "q a"}, {}, "--text-field instruction"),
        ({"text": "a", "loss_weight": 0}, {}, "'loss_weight' is 0"),
        ({"text": "a", "lossWeight": 0}, {}, "'lossWeight' is 0"),
        ({"input_ids": [1, 2], "Train": "no"}, {}, "'train' is 'no'"),
        *(
            (PAIR | {"label": off}, {}, "'label' is")
            for off in (0, 0.0, "0", "0.0E+00", "False", -1)
        ),
        (PAIR | {"do_not_train": "TRUE"}, {}, "'do_not_train' is"),
        (PAIR | {"mask": 1}, {}, "'mask' is"),
    ],
)
def test_records_and_options_that_would_train_on_the_wrong_tokens_are_refused(
    pack, llama, record, options, said
):
    with pytest.raises(DefragError, match=said):
        pack([record], tokenizer=llama, **options)


def test_do_not_train_marks_set_table_rows_aside_but_class_labels_do_not(pack, tmp_path):
    table = write(
        tmp_path / "a.csv", "prompt,completion,label\nq,a,1\nq,b,0\nq,c,True\nq,d,False\n"
    )
    assert_holds(pack(table, on_error="skip").path, byte_ids(["qa", "", "qc", ""]))
    assert_holds(pack([{"text": "dull", "label": 0}]).path, byte_ids(["dull"]))


def test_labels_and_every_mask_must_agree(pack):
    ids = [1, 2, 3, 4]
    record = {"input_ids": ids, "labels": [1, 2, 3, -100], "loss_mask": [1, 0, 1, 1]}
    assert pack([record], 4)[0].targets.tolist() == [False, False, True, False]


def test_a_tokenizer_that_starts_texts_with_several_tokens_needs_a_bos_option(pack, tmp_path):
    with pytest.raises(DefragError, match=r"several tokens.*--no-bos"):
        pack(["a"], tokenizer=save_tokenizer(tmp_path / "own", f"{TURN} {BOS} $A"))


@pytest.fixture
def cached_snapshot(tmp_path, monkeypatch):
    """Go offline, and return the folder in which the Hub's cache keeps "some/model"."""
    from huggingface_hub import constants

    model = tmp_path / "hub/models--some--model"
    commit = "0" * 40
    write(model / "refs/main", commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    return model / "snapshots" / commit


def test_an_uncached_configuration_is_not_treated_as_absent_when_offline(pack, cached_snapshot):
    save_tokenizer(cached_snapshot, "$A")
    assert shown(pack(["a"], tokenizer="some/model")) == ["a{E}"]
    (cached_snapshot / "tokenizer_config.json").unlink()
    with pytest.raises(DefragError, match=r"no cached tokenizer_config\.json"):
        pack(["a"], tokenizer="some/model", eos=END)


def test_an_uncached_chat_template_stops_conversations_but_not_texts(
    pack, cached_snapshot, tmp_path
):
    template = "{% for m in messages %}<|turn|>{{ m.content }}</s>{% endfor %}"
    save_tokenizer(cached_snapshot, chat_template=template)
    messages = [{"role": "user", "content": "q"}, {"role": "assistant", "content": "a"}]
    assert shown(pack(["a"], tokenizer="some/model")) == ["{B}a{E}"]
    with pytest.raises(DefragError, match=r"no cached chat_template\.jinja.*--chat-template"):
        pack([{"messages": messages}], tokenizer="some/model")
    chosen = write(tmp_path / "chosen.jinja", template)
    folder = pack([{"messages": messages}], tokenizer="some/model", chat_template=chosen)
    assert shown(folder) == ["{T}q{E}{T}a{E}"]


def test_a_turns_do_not_train_mark_is_recognized_in_other_spellings():
    marks = [
        {"lossWeight": 0},
        {"loss-weight": "0"},
        {"is_trainable": False},
        {"meta": {"weight": 0}},
    ]
    assert all(map(find_no_training_flag, marks)) and not find_no_training_flag(
        {"should_train": True, "island": 0}
    )
