"""Evaluation items are read from the layouts in which sets are published, and found in documents.

These tests search texts directly. `test_contamination.py` runs the same search through `pack`.
"""

import csv
import io
import json
import random
import tempfile
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import jsonl, write

from defrag import DefragError
from defrag.select.decontamination import index
from defrag.select.decontamination.evaluation import Evaluation
from retrievers import Fragments

QUESTION = "Why does a glassblower keep turning the pipe while the glass is still soft?"
SHORT = "How do you open a stuck jar?"
CHOICES = ["Run warm water over the lid", "Leave it in the freezer", "Paint it", "Shake it hard"]
PASSAGE = "The lighthouse at Karn Point was lit in 1871. Its keepers burned whale oil until 1902."


@pytest.fixture(autouse=True)
def work_in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def find(sets, texts, hints=()):
    """Return the positions of the texts that hold an item. `sets` is a list of items or of paths."""
    if isinstance(sets[0], dict):
        sets = [write(Path("test.jsonl"), jsonl(sets))]
    screen = Evaluation.read(sets, hints).save(Path(tempfile.mkdtemp(dir=".")))
    pages = [f"From our weekly newsletter.\n{text}\nSee you all on Monday." for text in texts]
    return sorted({match.row for match in screen.find_matches(Fragments.from_texts(pages))})


def assert_verdicts(sets, leaks, innocent, hints=()):
    assert find(sets, [*leaks, *innocent], hints) == list(range(len(leaks)))


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows(rows)
    return text.getvalue()


def with_choices(question, choices=CHOICES):
    return "\n".join([question, *(f"{n}) {choice}" for n, choice in enumerate(choices, 1))])


def random_words(rng, count):
    return " ".join("".join(rng.choices("bcdfghklmnprstaeiou", k=6)) for _ in range(count))


# Layouts

BY_LETTER = dict(zip("ABCD", CHOICES, strict=True))
LAYOUTS = {
    "numbered.jsonl": jsonl([{"goal": SHORT, "sol1": CHOICES[0], "sol2": CHOICES[1]}]),
    "nested.jsonl": jsonl(
        [{"question": {"stem": SHORT, "choices": [{"text": c} for c in CHOICES]}}]
    ),
    "inline.jsonl": jsonl([{"query": with_choices(SHORT) + "\nAnswer:", "choices": list("ABCD")}]),
    "category.jsonl": jsonl([{"premise": SHORT, "question": "cause", "options": CHOICES}] * 3),
    "unusual.jsonl": jsonl([{"frage": SHORT, "options": CHOICES, "topic": "kitchen"}]),
    "keys.json": json.dumps(
        {"prompt_id": 1, "examples": [{"input": SHORT, "target_scores": dict.fromkeys(CHOICES, 0)}]}
    ),
    "by-id.json": json.dumps(
        {"q1": {"question": QUESTION}, "q2": {"question": SHORT, "options": BY_LETTER}}, indent=1
    ),
    "parallel.txt": json.dumps({"questions": [QUESTION, SHORT], "options": [["a", "b"], CHOICES]}),
    "one-cell.csv": as_csv([["question", "choices"], [SHORT, CHOICES]]),
    "one-line.jsonl": jsonl(
        [{"question": SHORT + "".join(f" ({n}) {c}" for n, c in BY_LETTER.items())}]
    ),
    "header.csv": as_csv([["", "Question", *"ABCD", "Answer"], [0, SHORT, *CHOICES, "A"]]),
    "bare.csv": as_csv([[SHORT, *CHOICES, "A"], ["Is |x| = |y|; or |z|?", 1, 1, 2, 3, "B"]]),
    "awkward.csv": as_csv([["Is |a|\n= |b|; or |c|?", 1, 1, 2, 3, "B"], [SHORT, *CHOICES, "A"]]),
    "bare.tsv": as_csv([[7, SHORT, *CHOICES, 0], [8, QUESTION, *"wxyz", 1]], delimiter="\t"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_short_question_is_found_with_its_choices_in_any_layout(name):
    innocent = [f"{SHORT} Nobody knew.", with_choices(SHORT, ["Tap it", "Ask a friend"])]
    assert_verdicts([write(Path(name), LAYOUTS[name])], [with_choices(SHORT)], innocent)


@pytest.mark.parametrize(
    "title", [["Quiz"], ["Quiz", "", "", ""], ["About", "Side", "Side", "Key"]]
)
def test_a_title_above_a_table_is_refused(title):
    rows = [title, ["Question", "A", "B", "Answer"], [QUESTION, "Heat", "Gravity", "B"]]
    with pytest.raises(DefragError, match=r"line 2: .* Remove any title"):
        Evaluation.read([write(Path("test.csv"), as_csv(rows))], [])


def test_a_table_of_nested_columns_is_read():
    row = {"question": SHORT, "choices": {"text": CHOICES, "label": list("ABCD")}}
    pq.write_table(pa.Table.from_pylist([row]), "test.parquet")
    assert_verdicts(["test.parquet"], [with_choices(SHORT)], [SHORT])


def test_questions_below_a_paragraph_get_it_as_their_passage():
    questions = [
        {"question": "When was it lit?", "answers": [{"text": "in 1871", "answer_start": 37}]},
        {"question": "What did its keepers burn until the year 1902 came?", "answers": []},
    ]
    data = {"data": [{"title": "Karn", "paragraphs": [{"context": PASSAGE, "qas": questions}]}]}
    path = write(Path("dev.json"), json.dumps(data))
    leaks = [f"{PASSAGE}\nWhen was it lit?", questions[1]["question"]]
    assert_verdicts([path], leaks, [PASSAGE, "When was it lit? Long ago."])
    assert Evaluation.read([path], []).files[0]["items"] == 2


def test_items_that_cannot_be_used_are_counted_and_the_others_are_found():
    Path("test").mkdir()
    for number, problem in enumerate([QUESTION, "Find $x$.", ""]):
        write(Path(f"test/{number}.json"), json.dumps({"problem": problem}, indent=2))
    for paths in (["test"], sorted(Path("test").iterdir())):
        assert [file["unusable"] for file in Evaluation.read(paths, []).files] == [0, 1, 1]
        assert_verdicts(paths, [QUESTION], ["Find $x$."])


def test_other_files_in_a_published_folder_are_skipped_with_a_warning(caplog):
    write(Path("set/test.jsonl"), jsonl([{"question": QUESTION}]))
    write(Path("set/task.json"), json.dumps({"name": "A quiz on crafts", "description": PASSAGE}))
    write(Path("set/terms.txt"), PASSAGE)
    assert_verdicts(["set"], [QUESTION], [PASSAGE])
    assert "such as terms.txt, are not read" in caplog.text


def test_an_item_counts_for_every_file_that_has_it():
    files = [write(Path(f"{n}.jsonl"), jsonl([{"question": QUESTION, "answer": n}])) for n in "ab"]
    matches = Evaluation.read(files, []).save(Path()).find_matches(Fragments.from_texts([QUESTION]))
    assert [match.file for match in matches] == [0, 1]


def test_a_hint_applies_to_the_files_that_need_it_or_that_it_names():
    story = "He rowed out at dawn, hauled up all six pots, and found that each one held a lobster"
    write(Path("cloze.jsonl"), jsonl([{"context": story, "note": "from a novel"}]))
    write(Path("reading.jsonl"), jsonl([{"context": PASSAGE, "question": QUESTION}]))
    both = ["cloze.jsonl", "reading.jsonl"]
    assert_verdicts(both, [story, QUESTION], [PASSAGE], ["context"])
    assert_verdicts(both, [story, QUESTION], [PASSAGE], ["cloze.*=context"])
    assert_verdicts(both, [story, PASSAGE], [QUESTION], ["context", "reading.jsonl=context"])
    assert_verdicts(both[1:], [PASSAGE], [QUESTION], ["context"])
    with pytest.raises(DefragError, match=r"other.jsonl=context: None of the evaluation files"):
        Evaluation.read(both, ["other.jsonl=context"])


# Matching


def test_any_single_typo_leaves_a_question_found():
    leaks = []
    for place in range(len(QUESTION) - 2):
        before, after = QUESTION[:place], QUESTION[place + 2 :]
        first, second = QUESTION[place : place + 2]
        for middle in (second, "x" + second, second + first, first + first + second):
            leaks.append(before + middle + after)
    assert_verdicts([{"question": QUESTION}], leaks, [QUESTION[:40], QUESTION[30:]])


@pytest.mark.parametrize(
    ("question", "copy"),
    [
        (f"Question: {QUESTION}\nAnswer:", QUESTION),
        (f"{QUESTION}\n[asy]\n{'draw((0,0)--(4,1)); label(A); ' * 9}\n[/asy]", QUESTION),
        (f"<image 1> {QUESTION}", QUESTION),
        (QUESTION, QUESTION.replace(" the ", '&nbsp;<a href="x.html">th&#101;</a><br />')),
        (QUESTION, QUESTION.replace("pipe", "[pipe](https://example.org/wiki/Blowpipe)")),
        (f"{PASSAGE} {QUESTION}", f"{PASSAGE} {QUESTION.replace('the pipe', 'the long pipe')}"),
        (
            "Which of the five fish first flew off the flat field at noon?",
            "Which of the ﬁve ﬁsh ﬁrst ﬂew oﬀ the ﬂat ﬁeld at noon?",
        ),
        (
            "[header] How to wax a sledge [step] Warm the runners by a stove, and",
            "How to wax a sledge. Warm the runners by a stove, and",
        ),
        (
            "The potter sold the vase to the baker because _ needed money for more clay.",
            "The potter sold the vase to the baker because the poor young potter needed money "
            "for more clay. That is the first of the two options.",
        ),
        (
            "请问长城最东端的起点位于（  ）省的哪一座城市",
            "请问长城最东端的起点位于（辽宁）省的哪一座城市",
        ),
        ("Größe und Gewicht:\n\tWie viel wiegt ein Würfel aus Blei von 3 cm?", None),
    ],
)
def test_labels_figures_blanks_and_escapes_do_not_hide_a_question(question, copy):
    item = {"question": question}
    assert_verdicts([item], [copy or question, json.dumps(item), json.dumps(json.dumps(item))], [])


def test_a_docstring_is_found_under_another_name():
    def write_function(name):
        return (
            f'def {name}(shelves):\n    """Return how many shelves hold more jars than both of\n'
            "    their neighbours do. The outermost shelves have only one neighbour.\n"
            f'    >>> {name}([1, 3, 2])\n    1\n    """\n'
        )

    items = [{"prompt": write_function("count_crowded_shelves")}]
    assert_verdicts(items, [write_function("f")], ["def count_crowded_shelves(shelves): pass"])


@pytest.mark.parametrize(
    ("question", "answer", "source"),
    [
        ("The keepers of the lighthouse at Karn Point burned what?", "whale oil", None),
        ("In 1871 who lit the lighthouse that stands at Karn Point?", "Ada Lind", None),
        (
            "谁在一八七一年点亮了卡恩角的那座古老灯塔？",
            "她",
            "她在一八七一年点亮了卡恩角的那座古老灯塔。",
        ),
        (f"{PASSAGE}\nName the fuel that was used at first.", "whale oil", PASSAGE),
        (f"Translate into Danish:\nSay this aloud to the class.\n{PASSAGE}", "Fyret", PASSAGE),
    ],
)
def test_the_source_of_a_question_is_kept(question, answer, source):
    source = source or question.replace("what?", f"{answer}.").replace("who", answer)[:-1]
    assert_verdicts([{"question": question, "answer": answer}], [f"{question} {answer}"], [source])


def test_a_premise_that_has_its_hypothesis_is_kept_unless_the_hypothesis_follows():
    hypothesis = "its keepers burned whale oil in it until the year 1902"
    premise = f"Nobody in the village believes that {hypothesis}, but they did."
    items = [{"premise": premise, "hypothesis": hypothesis, "label": 0}]
    assert_verdicts(items, [f"{premise}\nDoes it follow that {hypothesis}?"], [premise])


def test_a_stock_question_counts_only_with_its_passage_or_choices():
    stock = "Which one of the following statements is best supported by the text above?"
    items = [{"passage": PASSAGE, "question": stock, "options": CHOICES}]
    leaks = [f"{PASSAGE}\n{stock}", with_choices(stock), with_choices(stock, CHOICES[::-1])]
    assert_verdicts(items, leaks, [stock, PASSAGE, with_choices(stock, ["Owls", "Mice"])])


def test_an_instruction_that_all_items_share_may_be_lacking_and_matches_nothing():
    rng = random.Random(0)
    instruction = "Read the riddle below, and then say in one word what it describes."
    riddles = [random_words(rng, 9) + "?" for _ in range(5)]
    items = [{"input": f"{instruction}\n{riddle}"} for riddle in riddles]
    assert_verdicts(items, riddles, [instruction, f"{instruction}\n{random_words(rng, 9)}?"])


@pytest.mark.parametrize("kind", ["steps", "sums", "brackets"])
def test_items_from_one_template_are_told_apart(kind):
    rng = random.Random(0)

    def make_question():
        if kind == "steps":
            steps = [
                f"Walk {rng.randint(1, 4)} blocks {rng.choice(['north', 'east'])}." for _ in "12345"
            ]
            return f"You start at the town hall. {' '.join(steps)} Where are you now?"
        if kind == "sums":
            return "(({} + {}) * ({} - {}) - ({} * {})) =".format(*rng.choices(range(10, 14), k=6))
        return "Close every bracket that is open. Input: " + " ".join(rng.choices("([{<", k=7))

    questions = list(dict.fromkeys(make_question() for _ in range(200)))
    items = [{"input": question, "target": "42"} for question in questions[::2]]
    pages = [f"{question}\n42" for question in questions]
    assert find(items, pages) == list(range(0, len(pages), 2))


def test_a_question_with_many_sampled_answers_is_not_a_stock_phrase():
    items = [{"question": QUESTION, "answer": f"Reason {n}"} for n in range(20)]
    assert_verdicts(items, [QUESTION], [])


# Size


def test_an_index_is_the_same_when_it_is_built_in_small_parts(monkeypatch):
    rng = random.Random(0)
    phrases = [random_words(rng, 4) for _ in range(40)]
    path = write(
        Path("a.jsonl"), jsonl({"question": " ".join(rng.sample(phrases, 3))} for _ in range(200))
    )
    whole = Evaluation.read([path], []).digest
    monkeypatch.setattr(index, "_WINDOWS_PER_BATCH", 500)
    monkeypatch.setattr(index, "_WINDOWS_PER_SORT", 3000)
    assert Evaluation.read([path], []).digest == whole


def test_items_that_do_not_fit_the_memory_are_refused():
    path = write(Path("a.jsonl"), jsonl([{"question": "Is it so? " * 10_000}]))
    with pytest.raises(DefragError, match="need more than --memory 301MB"):
        Evaluation.read([path], [], memory="301MB")
