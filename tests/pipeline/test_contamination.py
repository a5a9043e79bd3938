"""Decontamination drops exactly the documents that contain a question, however it is spelled."""

import textwrap
import unicodedata

import pytest
from support import cli, jsonl, load, topical, write

import defrag

FILLER = [record["text"] for record in topical(30)]
QUESTION = "If Zoë's train leaves the U.S. at 3.45 and doesn't stop, how far has it gone by noon on Friday?"
PASSAGE = "The railway was opened in the spring, and soon carried more coal than any canal had done before it."


def around(text):
    return f"{FILLER[0]}\n{text} {FILLER[1]}"


def left_out(pack, tmp_path, items, texts, name="test.jsonl", **options):
    path = write(tmp_path / name, jsonl(items) if isinstance(items, list) else items)
    folder = pack([*texts, *FILLER], decontaminate=path, **options)
    return [row["doc"] for row in folder.left_out(doc=range(len(texts) + len(FILLER)))]


def test_a_question_is_found_whatever_its_case_spacing_and_punctuation(pack, tmp_path):
    forms = [QUESTION.upper(), textwrap.fill(QUESTION, 17), unicodedata.normalize("NFD", QUESTION)]
    forms += [
        "".join(c if c.isalnum() or c == " " else mark for c in QUESTION) for mark in ("", " ", "’")
    ]
    texts = list(map(around, forms * 4))
    assert left_out(pack, tmp_path, [{"question": QUESTION}], texts) == list(range(24))


def test_a_question_in_a_script_without_spaces_is_found(pack, tmp_path):
    question = "京都で最も古い寺院はいつ誰によって建てられましたか"
    texts = [around(f"「{question[:9]}、\n{question[9:]}？」"), around(question[:12])]
    assert left_out(pack, tmp_path, [{"problem": question}], texts) == [0]


def test_the_article_that_a_question_quotes_is_kept(pack, tmp_path):
    items = [{"context": PASSAGE, "question": QUESTION, "answer": PASSAGE}]
    items += [
        {"prompt": f"{FILLER[2]} {PASSAGE} When was the railway opened, and what did it carry?"}
    ]
    texts = [around(f"{FILLER[2]} {PASSAGE}"), around(QUESTION[:50]), around(items[1]["prompt"])]
    assert left_out(pack, tmp_path, items, texts) == [2]


@pytest.mark.parametrize("count", [4, 12])
def test_a_phrase_that_many_questions_share_is_not_a_match(pack, tmp_path, count):
    items = [
        {"question": f"{PASSAGE} {PASSAGE[::-1]} {text[:60]}"} for text in FILLER[3 : 3 + count]
    ]
    texts = [around(f"{PASSAGE} {PASSAGE[::-1]} something else"), around(items[1]["question"])]
    assert left_out(pack, tmp_path, items * 9, texts) == [1]


def test_a_short_question_matches_only_with_its_answer(pack, tmp_path, caplog):
    short = "who wrote the novel about a whale"
    items = [
        {"question": short, "answer": ["Herman Melville"]},
        {"question": "Why?", "answer": "So."},
    ]
    texts = [around(f"{short}? Nobody knows."), around(f"Q: {short}?\nA: herman melville")]
    assert left_out(pack, tmp_path, items, texts) == [1]
    assert "1 of the 2 evaluation items are empty or too short" in caplog.text


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.txt", f"{PASSAGE[::-1]}\r\n\r\n{QUESTION}\r\n", {}),
        ("a.csv", f'\ufeffQuestion,Answer\r\n"{QUESTION}",4\r\n', {}),
        (
            "a.jsonl",
            [
                {
                    "messages": [
                        {"role": "system", "content": PASSAGE},
                        {"role": "user", "content": QUESTION},
                    ]
                }
            ],
            {},
        ),
        (
            "a.jsonl",
            [{"instruction": PASSAGE, "input": own} for own in (QUESTION, PASSAGE[::-1])],
            {},
        ),
        ("a.jsonl", [{"question": {"stem": QUESTION}}], {}),
        ("a.jsonl", [{"text": PASSAGE, "frage": QUESTION}], {"question_field": "frage"}),
    ],
)
def test_evaluation_sets_are_read_in_any_format(pack, tmp_path, name, content, options):
    assert left_out(
        pack, tmp_path, content, [around(PASSAGE), around(QUESTION)], name, **options
    ) == [1]


@pytest.mark.parametrize(
    ("items", "options", "message"),
    [
        ([{"frage": QUESTION, "quelle": PASSAGE}], {}, "frage, quelle. Pass --question-field"),
        ('{"question": "Cut off', {}, "line 1: The record is not valid JSON"),
        ([{"question": "Why?"}], {}, "all of its questions are empty, or too short"),
        ([{"text": PASSAGE, "frage": QUESTION}], {"question_field": "frag"}, "field 'frag'"),
        ("", {}, "test.jsonl"),
    ],
)
def test_evaluation_sets_that_cannot_be_used_are_refused(pack, tmp_path, items, options, message):
    with pytest.raises(defrag.DefragError, match=message):
        left_out(pack, tmp_path, items, [], **options)


def test_the_report_and_trace_say_what_matched(pack, tmp_path):
    files = [
        write(tmp_path / f"{n}.txt", f"\n{text}") for n, text in enumerate([PASSAGE, QUESTION])
    ]
    folder = pack(
        [{"id": "x", "text": around(QUESTION.upper())}, {"text": "a"}], decontaminate=files
    )
    match = {"doc": 0, "id": "x", "line": 2, "words": QUESTION.upper()[:-1]}
    assert [own["matches"] for own in folder.report()["contamination"]] == [[], [match]]
    assert (
        f"line 2 of {files[1]} in these words: {match['words']}"
        in cli("trace", folder.path, "--id", "x").stdout
    )
    defrag.remove(folder, tmp_path / "less", ids="x")
    assert "TRAIN" not in (tmp_path / "less/manifest.json").read_text()


def test_remove_finds_a_question_that_spans_chunks_and_removes_documents_by_number(pack, tmp_path):
    corpus = write(
        tmp_path / "a.jsonl", jsonl({"text": text} for text in [*FILLER, around(QUESTION)])
    )
    folder, items = pack(corpus, 32), write(tmp_path / "items.txt", QUESTION)
    said = cli(
        "remove", folder.path, "-o", less := tmp_path / "less", "--decontaminate", items, "--doc", 3
    )
    assert "Removed 2 documents" in said.stdout and "doc 30 has the item in line 1" in said.stdout
    for _ in range(2):
        assert {span["doc"] for span in load(less)[1]} == set(range(30)) - {3}
        assert defrag.verify(less, corpus)
        defrag.pack(corpus, less, tokenizer="bytes", chunk_size=32, overwrite=True)
    blend = defrag.shuffle([pack(FILLER[:5], 32), folder], tmp_path / "blend")
    assert defrag.remove(blend, tmp_path / "b", decontaminate=items)["documents"] == 1
    with pytest.raises(defrag.DefragError, match="numbered from 0 to 30"):
        defrag.remove(folder, tmp_path / "c", docs=[31])


def test_the_files_of_a_shells_glob_are_all_evaluation_sets(tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl({"text": t} for t in [*FILLER, around(QUESTION)]))
    files = [write(tmp_path / f"{n}.txt", text) for n, text in enumerate([PASSAGE, QUESTION])]
    flags = ["--share", "*@300=0.5", "*=0.5", "--tokenizer", "bytes", "--chunk-size", 64]
    cli("pack", corpus, "--decontaminate", *files, "-o", tmp_path / "out", *flags)
    report = defrag.PackedFolder(tmp_path / "out").report()
    assert report["ledger"]["records"] == 31 and len(report["mix"]) == 2
    assert [own["documents"] for own in report["contamination"]] == [0, 1]
