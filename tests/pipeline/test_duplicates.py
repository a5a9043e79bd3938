"""Duplicates are found by their text or their turns, whatever the tokenizer and the template."""

import itertools
import random
import textwrap

import numpy as np
import pytest
from support import jsonl, load, write
from tokenizers import Tokenizer, models, pre_tokenizers

from defrag.select import similarity
from defrag.tokenize.backends import Texts

LETTERS = "abcdefghijklmnopqrstuvwxyz"
TEMPLATES = {
    "system turn": "{% if messages[0].role == 'user' %}system: Be brief.{{ eos_token }}{% endif %}"
    "{% if tools %}tools: {{ tools | tojson }}{{ eos_token }}{% endif %}"
    "{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}",
    "within the user's turn": "[USER] {% if tools %}{{ tools | tojson }}\n\n{% endif %}"
    "{% for m in messages %}{% if m.role == 'user' %}{{ m.content }} [BOT] "
    "{% elif m.role == 'assistant' %}{{ m.content }}{{ eos_token }}"
    "{% if not loop.last %}[USER] {% endif %}{% else %}{{ m.content }}\n\n{% endif %}{% endfor %}",
}


def words(seed, count):
    rng = random.Random(seed)
    return " ".join("".join(rng.choices(LETTERS, k=rng.randint(3, 8))) for _ in range(count))


def symbols(seed, alphabet, count):
    return "".join(random.Random(seed).choices(alphabet, k=count))


def conversation(system, question, answer, role="system"):
    turns = [(role, system), ("user", question), ("assistant", answer)]
    return {"messages": [{"role": role, "content": text} for role, text in turns if text]}


def originals(folder):
    """Map each dropped document to the one that was kept in its place."""
    records = range(folder.report()["ledger"]["records"])
    return {row["doc"]: row["matched_doc"] for row in folder.left_out(doc=records)}


@pytest.fixture
def pack_examples(pack):
    return lambda inputs, **options: pack(inputs, 4096, strategy="best-fit", **options)


@pytest.fixture(params=TEMPLATES)
def template(request, tmp_path):
    return write(tmp_path / "chat.jinja", TEMPLATES[request.param])


def train_subword_tokenizer(texts):
    """Return a tokenizer that marks the starts of words, as SentencePiece does."""
    from tokenizers import trainers  # The base install's release has no such module.

    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    trainer = trainers.BpeTrainer(vocab_size=900, special_tokens=["</s>"], show_progress=False)
    tokenizer.train_from_iterator(texts, trainer)
    return tokenizer


@pytest.mark.parametrize("has_subwords", [False, pytest.param(True, marks=pytest.mark.full)])
def test_texts_are_compared_without_white_space_under_any_tokenizer(pack, has_subwords):
    code = "".join(f"if {words(n, 1)}:\n\t{words(n + 50, 2)}\n" for n in range(1, 40))
    japanese = symbols(0, [chr(point) for point in range(0x3041, 0x3090)], 400)
    ruler = "-=" * 10 + "\n"
    different = [
        code,
        japanese,
        *(symbols(seed, "ACGT", 5000) for seed in range(3)),
        *(symbols(seed, "01", 5000) for seed in range(3)),
        *(ruler * 200 + words(seed, 20) for seed in range(3)),
        "a+b",
        "a-b",
        "total: 120",
        "total: 121",
    ]
    copies = [
        (0, code.replace("\n", "\r\n").replace("\t", "    ")),
        (1, textwrap.fill(japanese, 17, subsequent_indent="\u3000\u00a0")),
        (2, textwrap.fill(different[2], 60)),
        (11, "a + b\n"),
    ]
    edited = [(0, code.replace("if", "while", 2)), (1, f"{japanese[:200]}。{japanese[200:]}")]
    texts = different + [text for _, text in copies + edited]
    options = {"strategy": "best-fit"}
    if has_subwords:
        options |= {"tokenizer": train_subword_tokenizer(texts), "eos": "</s>"}

    for dedupe, dropped in (("exact", copies), ("near", copies + edited)):
        expected = {len(different) + n: original for n, (original, _) in enumerate(dropped)}
        assert originals(pack(texts, dedupe=dedupe, **options)) == expected


def test_special_tokens_tell_documents_apart(pack):
    records = [{"input_ids": ids} for ids in ([97, 258], [97, 259], [97], [97, 259])]
    assert originals(pack(records, dedupe="exact", strategy="best-fit")) == {3: 1}


def test_shingles_are_counted_as_sets_of_bytes_count_them():
    base = symbols(0, "ab c", 300).replace(" ", "")
    strings = [base, base[40:] + "cab", base * 2, base[:20], base[:19], "ab", "ab"]
    texts = Texts.from_strings(strings)
    pairs = np.array(list(itertools.combinations(range(len(strings)), 2)))
    sets = [{text[i : i + 20] for i in range(max(len(text) - 19, 1))} for text in strings]
    shared, unshared = similarity._count_shingles(texts.data, texts.offsets, pairs, 20)
    assert shared.tolist() == [len(sets[a] & sets[b]) for a, b in pairs]
    assert unshared.tolist() == [len(sets[a] ^ sets[b]) for a, b in pairs]


def test_a_very_long_pair_is_compared_by_a_sample_of_its_shingles():
    text = np.random.default_rng(0).integers(97, 123, 2_200_000, np.uint8)
    data = np.concatenate([text[:2_000_000], text[200_000:]])
    offsets = np.array([0, 2_000_000, 4_000_000])
    counts = similarity._count_shingles(data, offsets, np.array([[0, 1]]), 20)
    assert np.concatenate(counts) == pytest.approx([1_800_000, 400_000], rel=0.02)


def test_conversations_are_compared_by_their_turns_also_in_a_repack(pack_examples, template):
    system = f"{words(0, 150)}\n\n{words(1, 150)}"
    passage = words(2, 150)
    different = [
        *(conversation(system, words(n, 8), "Yes") for n in range(10, 14)),
        *(conversation(system, "Why?", words(n, 8)) for n in range(20, 24)),
        *(conversation(system, passage, answer) for answer in ("Yes", "No")),
    ]
    copies = [
        (0, conversation(words(3, 200), words(10, 8), "Yes", role="developer")),
        (1, conversation(None, words(11, 8).replace(" ", "\n"), "Yes")),
        (8, conversation("Be kind.", f"{passage} Please!", "Yes")),
    ]
    records = different + [record for _, record in copies]
    expected = {len(different) + n: original for n, (original, _) in enumerate(copies)}

    assert originals(pack_examples(records, chat_template=template, dedupe="near")) == expected
    whole = pack_examples(records, chat_template=template)
    assert originals(pack_examples(whole.path, dedupe="near")) == expected


def test_a_conversation_is_a_duplicate_in_any_layout(pack_examples, template, tmp_path):
    question = words(0, 10)
    answer = words(1, 10)
    turns = [{"from": "human", "value": question}, {"from": "gpt", "value": answer}]
    completion = {"prompt": question, "completion": answer}
    records = [
        {"conversations": turns, "system": "Be kind."},
        {"instruction": question, "output": answer},
        conversation(None, question, answer) | {"tools": [{"name": "f"}]},
        {"prompt": question[:-1], "completion": question[-1] + answer},
    ]
    packed = pack_examples([completion | {"id": "packed"}], chat_template=template)
    added = write(tmp_path / "added.jsonl", jsonl(records))
    assert originals(pack_examples([packed.path, added], dedupe="exact")) == {1: 0, 2: 0, 3: 0}


def test_shared_tools_make_no_duplicates_where_the_turns_are_unknown(
    pack_examples, template, tmp_path
):
    def with_tools(seed, question, answer):
        tools = [{"name": "look_up", "description": words(seed, 300)}]
        return conversation(None, question, answer) | {"tools": tools}

    answer = words(1, 100)
    different = [with_tools(0, words(n, 8), "Yes") for n in range(10, 40)]
    different.append(with_tools(0, "Why?", answer))
    packed = pack_examples(different, chat_template=template)
    assert originals(pack_examples(packed.path, dedupe="near")) == {}
    split = pack_examples(packed.path, validation="30%")
    assert 2 < len(load(f"{split.path}-valid")[1]) < 20

    new = [different[2] | {"id": "copy"}, with_tools(0, "Why?", f"{answer} Bye!")]
    new += [with_tools(seed, "When?", "Now") for seed in (2, 3)]
    added = write(tmp_path / "added.jsonl", jsonl(new))
    folder = pack_examples([packed.path, added], dedupe="near")
    assert originals(folder) == {31: 2, 32: 30, 34: 33}
    again = pack_examples([folder.path, added], dedupe="near")
    assert len(load(again.path)[1]) == len(load(folder.path)[1]) == 32


def test_the_split_parts_conversations_by_their_turns(pack_examples, template):
    records = [
        conversation(system, words(n, 80) + ending, words(n + 50, 8)) | {"id": f"{n}/{ending}"}
        for n in range(1, 31)
        for system, ending in ((words(100, 300), ""), (words(101, 300), "?"))
    ]
    folder = pack_examples(records, chat_template=template, validation="30%")
    training, held_out = (
        {span["id"].split("/")[0] for span in load(f"{folder.path}{suffix}")[1]}
        for suffix in ("", "-valid")
    )
    assert 3 < len(held_out) < 18 and not training & held_out


def test_examples_that_truncation_makes_equal_are_duplicates(pack):
    records = [{"prompt": "Go on", "completion": words(0, 60) + ending} for ending in "ab"]
    assert originals(pack(records, dedupe="exact", too_long="truncate")) == {1: 0}
