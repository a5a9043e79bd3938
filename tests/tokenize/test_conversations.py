"""Conversations of any layout get the right text and the right targets from real chat templates."""

import json
import re
from pathlib import Path

import datasets
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import trl
from support import cli, jsonl, write
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import defrag
from defrag import DefragError

TEMPLATES = Path(trl.__file__).with_name("chat_templates")
WITH_TRAINING_VERSION = sorted(
    p.stem for p in TEMPLATES.glob("*.jinja") if p.with_stem(f"{p.stem}_training").exists()
)
PLAIN = (
    "{{ tools | tojson if tools }}{% for m in messages %}<{{ m.role }}>{{ m.reasoning_content }}{{ m.content }}"
    "{% for c in m.tool_calls %}{{ c.function | tojson }}{% endfor %}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def user(text):
    return {"role": "user", "content": text}


def answer(text, *cities, **more):
    calls = [
        {
            "type": "function",
            "id": city.ljust(9, "0"),
            "function": {"name": "weather", "arguments": {"city": city}},
        }
        for city in cities
    ]
    return {
        "role": "assistant",
        "content": text,
        **({"tool_calls": calls} if calls else {}),
        **more,
    }


def result(text, city):
    return {"role": "tool", "name": "weather", "tool_call_id": city.ljust(9, "0"), "content": text}


def tool(name="weather", key="city"):
    parameters = {
        "type": "object",
        "properties": {key: {"type": "string", "description": "Which."}},
    }
    return {
        "type": "function",
        "function": {"name": name, "description": "Looks it up.", "parameters": parameters},
    }


SYSTEM = {"role": "system", "content": "Keep it short."}
CONVERSATIONS = [
    {"messages": [user("Pick a bird."), answer("Wren."), user("One more?"), answer("Heron.")]},
    {
        "messages": [
            SYSTEM,
            user("Half of 8?"),
            answer("Four.", reasoning_content="Halve it."),
            user("Of 6?"),
            answer("Three.", reasoning_content="Again."),
        ]
    },
    {
        "tools": [tool()],
        "messages": [
            SYSTEM,
            user("In Oslo?"),
            answer("", "Oslo", reasoning_content="Ask."),
            result("sleet", "Oslo"),
            answer("Wet.", reasoning_content="Tell."),
            user("In Lima?"),
            answer("", "Lima"),
            result("haze", "Lima"),
            answer("Grey."),
        ],
    },
    {
        "tools": [tool()],
        "messages": [
            user("In both?"),
            answer("Checking.", "Oslo", "Lima"),
            result("sleet", "Oslo"),
            result("haze", "Lima"),
            answer("Dull."),
            user("In Rome?"),
            answer("", "Rome"),
        ],
    },
]
# The text on which we and TRL's training version of a template differ about what is trained on.
# docs/reference/fine-tuning.md says why.
KEPT_DIFFERENCES = {
    "nemotron_3": "<think>",
    "gemma4_v10": r"<\|channel>thought",
    "deepseekv4_1|laguna": "</think>",
    "diffusion_gemma": r"<\|turn>model",
    "qwen3_5_nothink|laguna|minicpmv4": r"(<think>)?(Halveit\.|Again\.|Ask\.|Tell\.)(</think>)?",
}


def byte_level(*special):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    built = Tokenizer(models.BPE({letter: i for i, letter in enumerate(alphabet)}, []))
    built.pre_tokenizer, built.decoder = (
        pre_tokenizers.ByteLevel(add_prefix_space=False),
        decoders.ByteLevel(),
    )
    built.add_special_tokens(["<s>", "</s>", *special])
    return built


def tokenizer_for(template):
    special = sorted(set(re.findall(r"<[|｜][^<>\s]*>|<[^<>\s]*\|>|<\w+_of_\w+>", template)))
    return PreTrainedTokenizerFast(
        tokenizer_object=byte_level(*special),
        bos_token="<s>",
        eos_token="</s>",
        chat_template=template,
    )


def examples(packed):
    found = {}
    for chunk in packed:
        for offset, doc, _, length, _ in chunk.spans.tolist():
            found[doc] = (
                chunk.tokens[offset:][:length].tolist(),
                chunk.targets[offset:][:length].tolist(),
            )
    return found


def marked(packed):
    spans = sorted(
        (s for n in range(len(packed)) for s in packed.explain(n)), key=lambda s: s["doc"]
    )
    return [
        "".join(f"[[{r['text']}]]" if r["trained"] else r["text"] for r in s["runs"]) for s in spans
    ]


def applied(tokenizer, record, **options):
    try:
        return tokenizer.apply_chat_template(record["messages"], record.get("tools"), **options)
    except Exception:  # not every template takes every conversation
        return None


def has_lost_something(record, text):
    if SYSTEM in record["messages"] and SYSTEM["content"] not in text:
        return True  # Mistral's older templates write it only before a last question
    if "tools" not in record:
        return record["messages"][-1]["reasoning_content"] not in text
    calls = sum(len(message.get("tool_calls", ())) for message in record["messages"])
    return "Looks it up." not in text or text.count("city") <= calls


@pytest.mark.parametrize(
    "name", [name for name in WITH_TRAINING_VERSION if not re.match("idefics|smolvlm|llava", name)]
)
def test_real_templates_train_the_same_tokens_without_generation_blocks(pack, name):
    def unmarked(source):
        source = re.sub(r"(\{%[-+]?\s*)generation\b", r"\1if true", source)
        return re.sub(r"(\{%[-+]?\s*)endgeneration\b", r"\1endif", source)

    own, training_template = (
        (TEMPLATES / f"{name}{end}.jinja").read_text() for end in ("", "_training")
    )
    tokenizer, compared = tokenizer_for(training_template), 0
    kept = "|".join(what for which, what in KEPT_DIFFERENCES.items() if re.match(which, name))
    for template in (unmarked(own), unmarked(training_template), training_template):
        tokenizer.chat_template = template
        records = [record for record in CONVERSATIONS if applied(tokenizer, record)]
        found = examples(pack(records, 8192, tokenizer, strategy="pad", workers=1, on_error="skip"))
        for doc, record in enumerate(records):
            if doc not in found:
                assert has_lost_something(record, applied(tokenizer, record, tokenize=False))
                continue
            ids, trained = found[doc]
            assert ids == applied(tokenizer, record)["input_ids"]
            learnt = tokenizer.decode([token for token, on in zip(ids, trained, strict=True) if on])
            assert not [
                m for m in record["messages"] if m["role"] != "assistant" and m["content"] in learnt
            ]
            theirs = applied(
                tokenizer,
                record,
                chat_template=training_template,
                return_assistant_tokens_mask=True,
            )
            if theirs and theirs["input_ids"] == ids:
                pairs = zip(ids, trained, theirs["assistant_masks"], strict=True)
                differing = "".join(tokenizer.decode([t for t, a, b in pairs if a != b]).split())
                assert re.fullmatch(
                    "" if template == training_template else f"({kept})*", differing
                ), (
                    doc,
                    differing,
                )
                compared += 1
    assert compared >= 2


@pytest.fixture(scope="module")
def plain():
    return tokenizer_for(PLAIN)


CALL = '{"name": "weather", "arguments": {"city": "Oslo"}}'
CALLED = f"<user>q</s><assistant>[[{CALL}</s>]]<tool>r</s><assistant>[[a</s>]]"
ANSWERED = "<user>q</s><assistant>[[a</s>]]"
SECOND = "<user>p</s><assistant>no</s>" + ANSWERED


def sharegpt(*turns):
    return {"conversations": [{"from": who, "value": text} for who, text in turns]}


def called(turn):
    return {"messages": [user("q"), turn, {"role": "tool", "content": "r"}, answer("a")]}


@pytest.mark.parametrize(
    ("record", "expected"),
    [
        ({"instruction": "q", "input": "", "output": "a"}, ANSWERED),
        (
            {
                "instruction": "q",
                "input": "i",
                "output": "a",
                "system": "s",
                "history": [["p", "b"]],
            },
            "<system>s</s><user>p</s><assistant>[[b</s>]]<user>q\ni</s><assistant>[[a</s>]]",
        ),
        (
            sharegpt(("human", "q"), ("function_call", CALL), ("observation", "r"), ("gpt", "a")),
            CALLED,
        ),
        (called({"role": "tool_call", "content": f"[{CALL}]"}), CALLED),
        (called({"role": "assistant", "content": None, "function_call": json.loads(CALL)}), CALLED),
        (
            called(
                {"role": "assistant", "tool_calls": json.dumps(answer("", "Oslo")["tool_calls"])}
            ),
            CALLED,
        ),
        (
            called(
                answer(
                    "",
                    tool_calls=[{"function": {"name": "weather", "arguments": '{"city":"Oslo"}'}}],
                )
            ),
            CALLED,
        ),
        ({"messages": json.dumps([user("q"), answer("a")])}, ANSWERED),
        (
            {
                "messages": [
                    user([{"type": "text", "text": "q"}]),
                    answer([{"type": "text", "content": "a"}]),
                ]
            },
            ANSWERED,
        ),
        ({"messages": [user("q"), answer("", reasoning="a")]}, ANSWERED),
        ({"prompt": [user("q")], "completion": "a"}, ANSWERED),
        (
            {
                "conversation": [
                    {"input": "p", "output": "no", "output_with_loss": False},
                    {"input": "q", "output": "a"},
                ]
            },
            SECOND,
        ),
        *(
            ({"messages": [user("p"), answer("no", **flag), user("q"), answer("a")]}, SECOND)
            for flag in (
                {"weight": 0},
                {"train": False},
                {"training": False},
                {"loss": False},
                {"masked": True},
                {"loss_weight": 0.0},
                {"Label": "False"},
            )
        ),
    ],
)
def test_every_conversation_layout_gives_the_same_text_and_targets(pack, plain, record, expected):
    assert marked(pack([record], tokenizer=plain)) == [expected]


def test_a_turn_flagged_as_untrained_stays_so_inside_a_generation_block(pack):
    tokenizer = tokenizer_for((TEMPLATES / "qwen2_5_training.jinja").read_text())
    (text,) = marked(
        pack(
            [{"messages": [user("p"), answer("no", loss=False), user("q"), answer("a")]}],
            999,
            tokenizer,
        )
    )
    assert re.findall(r"(?s)\[\[.*?\]\]", text) == ["[[a<|im_end|>\n]]"]


@pytest.mark.parametrize(
    "name",
    [
        "qwen3",
        "qwen3_5_think",
        "mistral_large_4",
        "mistral_medium_3_5",
        "gemma4",
        "gptoss",
        "llama3_1",
    ],
)
def test_sharegpt_calls_and_unwrapped_tools_are_accepted_by_strict_templates(pack, name):
    record = sharegpt(
        ("human", "q"), ("function_call", CALL), ("observation", "sleet"), ("gpt", "Wet.")
    )
    record["tools"] = json.dumps([tool()["function"]])
    (text,) = marked(pack([record], 8192, tokenizer_for((TEMPLATES / f"{name}.jinja").read_text())))
    call, reply = re.findall(r"(?s)\[\[.*?\]\]", text)
    assert "Oslo" in call and "Wet." in reply and "sleet" in text and "sleet" not in call + reply


def test_the_same_rows_give_the_same_tokens_however_they_are_stored(pack, plain, tmp_path):
    other = answer(
        "",
        tool_calls=[
            {"type": "function", "function": {"name": "moon", "arguments": {"day": "Monday"}}}
        ],
    )
    rows = [
        {"tools": [tool()], "messages": [user("q"), answer("", "Oslo")]},
        {"tools": [tool("moon", "day")], "messages": [user("q"), other]},
    ]
    pq.write_table(table := pa.Table.from_pylist(rows), tmp_path / "structs.parquet")
    with_json = datasets.load_dataset(
        "json", data_files=str(write(tmp_path / "a.jsonl", jsonl(rows))), cache_dir=tmp_path
    )["train"]
    with_json.to_parquet(tmp_path / "json.parquet")
    structs, expected = datasets.Dataset(table), examples(pack(rows, 999, plain))
    for stored in (*tmp_path.glob("*.parquet"), structs, structs.to_iterable_dataset(), with_json):
        assert examples(pack(stored, 999, plain)) == expected
    rows = defrag.pack_batch(structs[:], tokenizer=plain, chunk_size=999, strategy="pad")
    assert sorted(rows["input_ids"]) == sorted(ids for ids, _ in expected.values())


def test_the_template_and_its_variables_are_those_that_transformers_takes(pack, tmp_path):
    write(tmp_path / "tokenizer.json", byte_level("<u>").to_str())
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": "old" + PLAIN}
    write(tmp_path / "tokenizer_config.json", json.dumps(config))
    write(
        tmp_path / "special_tokens_map.json",
        '{"eos_token": {"content": "</s>"}, "bos_token": "<s>"}',
    )
    write(tmp_path / "chat_template.jinja", "{{ bos_token }}{{ mood }}" + PLAIN)
    write(tmp_path / "additional_chat_templates/tool_use.jinja", "with tools" + PLAIN)
    records = [CONVERSATIONS[0] | {"chat_template_kwargs": {"mood": "calm"}}, CONVERSATIONS[2]]
    theirs, found = AutoTokenizer.from_pretrained(tmp_path), examples(pack(records, 999, tmp_path))
    for doc, record in enumerate(records):
        assert (
            found[doc][0]
            == applied(theirs, record, **record.get("chat_template_kwargs", {}))["input_ids"]
        )
    assert marked(pack(records[:1], 999, tmp_path, eos="<u>"))[0].endswith("[[Heron.<u>]]")


@pytest.mark.parametrize(
    ("dropped", "said"),
    [
        ("{{ m.reasoning_content }}", "drops the reasoning of a trained turn"),
        ("{{ c.function | tojson }}", "drops a tool call"),
        ("{{ tools | tojson if tools }}", "drops the list of tools"),
        ("{{ eos_token }}", "no end marker"),
        (" if m.role != 'tool'", "drops the text of a message from 'tool'"),
    ],
)
def test_a_conversation_is_refused_if_the_template_drops_part_of_it(pack, dropped, said):
    template = (
        PLAIN.replace(dropped, "")
        if dropped in PLAIN
        else PLAIN.replace("in messages", "in messages" + dropped)
    )
    record = CONVERSATIONS[2] | {"messages": CONVERSATIONS[2]["messages"][:5]}
    with pytest.raises(DefragError, match=f"line 2: The chat template .*{said}"):
        pack([{"text": ""}, record], 999, tokenizer_for(template))


def test_reasoning_that_is_dropped_from_earlier_turns_is_logged_once(pack, caplog):
    tokenizer = tokenizer_for((TEMPLATES / "qwen3.jinja").read_text())
    notes = pack([{"text": ""}, *[CONVERSATIONS[1]] * 3], 999, tokenizer).report()["notes"]
    (note,) = (note for note in notes if "drops the reasoning" in note)
    assert note.endswith("3 records, first at <input>, line 2.") and caplog.text.count(note) == 1


@pytest.mark.parametrize(
    ("record", "said"),
    [
        (CONVERSATIONS[0] | {"images": ["a.png"]}, "'images'"),
        (
            {"messages": [user([{"type": "image_url", "image_url": "a.png"}]), answer("a")]},
            "'image_url'",
        ),
        (
            {"prompt": "q", "chosen": "a", "rejected": "b"},
            "preference data, with 'chosen' and 'rejected'",
        ),
        ({"prompt": "q", "completion": "a", "label": False}, "'label' is False"),
        ({"messages": [user("q"), answer("a", mask=0)]}, "read both ways"),
        ({"messages": [user("q"), answer([{"text": "a", "train": False}])]}, "only whole turns"),
    ],
)
def test_images_and_preferences_are_refused_by_name(pack, plain, record, said):
    with pytest.raises(DefragError, match=f"line 2: .*{said}"):
        pack([{"prompt": "q", "completion": "a", "label": True}, record], tokenizer=plain)


@pytest.mark.parametrize("opening", ["", "{{ bos_token }}"])
def test_a_conversation_has_only_its_templates_bos(pack, opening):
    tokenizer = tokenizer_for(opening + PLAIN)
    adds_bos = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 256)])
    tokenizer.backend_tokenizer.post_processor = adds_bos
    (text,) = marked(pack([{"messages": [user("q"), answer("a")]}], tokenizer=tokenizer))
    assert text == ("<s>" if opening else "") + ANSWERED


def test_the_show_command_marks_the_trained_tokens(pack, plain):
    shown = cli("show", pack(CONVERSATIONS[:1], tokenizer=plain).path).stdout
    # The legend's entry, "trained [[...]]:", is not a run of tokens.
    assert re.findall(r"trained +\[\[(.*)\]\](?!:)", shown) == ["Wren.</s>", "Heron.</s>"]


def around_a_call(text, found):
    return [user("q"), answer(text, "Oslo"), result(found, "Oslo"), answer("a")]


@pytest.mark.parametrize(
    ("name", "messages", "expected"),
    [
        ("gptoss", [user("p"), answer("<p>b</p>"), user("q"), answer("a")], "<p>b</p><|end|>]]"),
        ("gptoss", [user("p"), answer(""), user("q"), answer("a")], "<|message|><|end|>]]"),
        ("gemma4", around_a_call("b", ""), "<tool_response|>[[b<turn|>]]"),
        ("gemma4", around_a_call("<think>b</think>", "r"), "[[<think>b</think><turn|>]]"),
        ("mistral_v2", [user("q"), answer("no", weight=0), answer("a")], "no\n\n[[a</s>]]"),
        ("mistral_v2", [user("q"), answer("a"), answer("no", weight="0")], "[[a]]\n\nno</s>"),
        ("llama3_1", [user("q"), answer("a", tool_calls=[])], "[[a<|eot_id|>]]"),
        ("qwen3", [user("q"), {"role": "Assistant", "content": "a"}], "a<|im_end|>]]"),
        ("qwen3", around_a_call("", [{"type": "file", "name": "a.txt"}]), '"name": "a.txt"'),
        (
            "qwen3",
            [
                user("q"),
                {"role": "function_call", "content": CALL.replace("arguments", "parameters")},
            ],
            CALL,
        ),
        (
            "qwen3",
            [
                user("q"),
                answer("a"),
                {"role": "function_call", "content": CALL, "reasoning_content": "why"},
            ],
            "[[<think>\nwhy",
        ),
    ],
)
def test_unusual_turns_get_the_right_targets_with_real_templates(pack, name, messages, expected):
    tokenizer = tokenizer_for((TEMPLATES / f"{name}.jinja").read_text())
    assert expected in marked(pack([{"messages": messages}], 4096, tokenizer, workers=1))[0]


def test_a_second_system_text_and_images_in_a_message_are_not_silently_dropped(pack, plain):
    with pytest.raises(DefragError, match="'system' differs"):
        pack([{"messages": [SYSTEM, user("q"), answer("a")], "system": "Other."}], 256, plain)
    with pytest.raises(DefragError, match="has 'images'"):
        pack([{"messages": [user("q") | {"images": ["a.png"]}, answer("a")]}], 256, plain)
    with pytest.raises(DefragError, match="'history' must be a list"):
        pack([{"instruction": "q", "output": "a", "history": 5}], 256, plain)
