"""Measure what --decontaminate finds and what it spares, on published evaluation sets.

Clone these repositories into one folder, and pass it as --sets: openai/grade-school-math,
openai/human-eval, suzgunmirac/BIG-Bench-Hard, google-deepmind/xquad, ybisk/ybisk.github.io,
ruixiangcui/AGIEval and haonan-li/CMMLU. Their files are given to `pack` as they are, without flags.

This script reads the sets with code of its own, writes each item out as a web page would, with its
choices or its answer, and plants it in the middle of an article of the corpus.
"""

import csv
import gzip
import json
import random
import re
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import defrag
from eval.common import make_corpus_parser, read_texts

#: An item is planted in so many characters of an article.
ARTICLE_CHARACTERS = 1500


def main() -> None:
    parser = make_corpus_parser(__doc__, chunk_size=8192)
    parser.add_argument("--sets", type=Path, required=True, help="The folder of repositories.")
    args = parser.parse_args()
    articles = read_texts(args.corpus)

    def count_dropped(texts: Sequence[str], files: Sequence[Path]) -> int:
        with tempfile.TemporaryDirectory() as scratch:
            folder = defrag.pack(
                [{"text": text} for text in [*texts, "One document must be left."]],
                Path(scratch, "packed"),
                tokenizer=args.tokenizer,
                chunk_size=args.chunk_size,
                strategy="best-fit",
                decontaminate=files,
                progress=False,
            )
            return folder.report()["ledger"].get("records_left_out", {}).get("contaminated", 0)

    def measure(planted: Sequence[str], files: Sequence[Path]) -> str:
        return f"{count_dropped(plant(planted, articles), files) / len(planted):.1%}"

    print(f"| set | items | {' | '.join(CHANGES)} | the other half |")
    print("|---" * (len(CHANGES) + 3) + "|")
    all_files = []
    for name, layout in SETS.items():
        files = sorted(args.sets.glob(layout.pattern))
        all_files += files
        items = [layout.write_out(item) for file in files for item in layout.read(file)]
        rng = random.Random(0)
        cells = [
            measure([change(item, rng) for item in items], files) for change in CHANGES.values()
        ]
        with tempfile.TemporaryDirectory() as scratch:
            half_files, other_half = split_in_half(layout, files, Path(scratch))
            cells.append(measure(other_half, half_files))
        print(f"| {name} | {len(items):,} | {' | '.join(cells)} |", flush=True)

    files = sorted(args.sets.glob(SETS["XQuAD"].pattern))
    paragraphs = list({item["context"]: 0 for file in files for item in read_squad(file)})
    dropped = count_dropped(plant(paragraphs, articles), files)
    print(f"\nXQuAD's source paragraphs: {dropped} of {len(paragraphs):,} are dropped.")
    dropped = count_dropped(articles, all_files)
    print(f"Articles with nothing planted, against all sets: {dropped} of {len(articles):,}.")


def plant(planted: Sequence[str], articles: Sequence[str]) -> list[str]:
    """Put each text on lines of its own in the middle of the start of an article."""
    texts = []
    for number, text in enumerate(planted):
        article = articles[number % len(articles)][:ARTICLE_CHARACTERS]
        middle = max(article.find(" ", len(article) // 2), 0)
        texts.append(f"{article[:middle]}\n{text}\n{article[middle:]}")
    return texts


# An item as it is planted, and the changes to it


@dataclass(frozen=True)
class WrittenItem:
    """An item as a page would have it: a passage if it has one, the question, and what follows."""

    question: str
    choices_or_answer: str
    passage: str = ""

    def text(self, question: str | None = None) -> str:
        parts = [self.passage, question or self.question, self.choices_or_answer]
        return "\n".join(part.strip("\n") for part in parts if part)


def make_typo(item: WrittenItem, rng: random.Random) -> str:
    """Lose, double, change or swap one letter of the question."""
    question = item.question
    places = [place for place, character in enumerate(question) if character.isalpha()]
    if not places:
        return item.text()
    place = rng.choice(places)
    letter, following = question[place], question[place + 1 : place + 2]
    other = question[rng.choice(places)]
    typos = [following, 2 * letter + following, other + following]
    if following.isalpha():
        typos.append(following + letter)
    return item.text(question[:place] + rng.choice(typos) + question[place + 2 :])


def change_first_line(item: WrittenItem, rng: random.Random) -> str:
    """Replace the first line. If it is over a quarter of the question, replace its first word."""
    first_line, _, rest = item.text().partition("\n")
    if item.passage or len(first_line) <= len(item.question) / 4:
        return f"Try this one from last week's class.\n{rest}"
    return re.sub(r"^\W*([\u0e00-\u0e7f\u3400-\u9fff]|\w+)", "Exercise 7:", item.text(), count=1)


def change_last_line(item: WrittenItem, rng: random.Random) -> str:
    """Replace the last line, which is an answer, a choice or a line of code."""
    return item.text().rpartition("\n")[0] + "\nThe key is on the next page."


CHANGES: dict[str, Callable[[WrittenItem, random.Random], str]] = {
    "word for word": lambda item, rng: item.text(),
    "one typo": make_typo,
    "first line": change_first_line,
    "last line": change_last_line,
}


# The sets

Record = dict[str, Any]


@dataclass(frozen=True)
class Layout:
    """Where a set's files are, how to read and write them, and how a page shows an item."""

    pattern: str
    read: Callable[[Path], list[Record]]
    write: Callable[[Path, list[Record]], object]
    write_out: Callable[[Record], WrittenItem]


def split_in_half(layout: Layout, files: list[Path], folder: Path) -> tuple[list[Path], list[str]]:
    """Write every other item of each file to a new file. Return those, and the remaining items."""
    half_files = []
    other_half = []
    for file in files:
        items = layout.read(file)
        half_files.append(folder / file.name.removesuffix(".gz"))
        layout.write(half_files[-1], items[::2])
        other_half += [layout.write_out(item).text() for item in items[1::2]]
    return half_files, other_half


def read_lines(path: Path) -> list[Record]:
    data = gzip.decompress(path.read_bytes()) if path.suffix == ".gz" else path.read_bytes()
    return [json.loads(line) for line in data.splitlines() if line.strip()]


def write_lines(path: Path, items: list[Record]) -> None:
    path.write_text("".join(json.dumps(item) + "\n" for item in items))


def read_csv(path: Path) -> list[Record]:
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def write_csv(path: Path, items: list[Record]) -> None:
    with path.open("w", newline="", encoding="utf-8") as file:
        writer = csv.DictWriter(file, list(items[0]))
        writer.writeheader()
        writer.writerows(items)


def read_squad(path: Path) -> list[Record]:
    return [
        item | {"context": paragraph["context"]}
        for article in json.loads(path.read_bytes())["data"]
        for paragraph in article["paragraphs"]
        for item in paragraph["qas"]
    ]


def write_squad(path: Path, items: list[Record]) -> None:
    by_context: dict[str, list[Record]] = {}
    for item in items:
        question = {key: value for key, value in item.items() if key != "context"}
        by_context.setdefault(item["context"], []).append(question)
    paragraphs = [{"context": context, "qas": qas} for context, qas in by_context.items()]
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))


def list_choices(choices: Sequence[str]) -> str:
    return "\n".join(f"{letter}. {text}" for letter, text in zip("ABCD", choices, strict=False))


SETS = {
    "GSM8K": Layout(
        "grade-school-math/grade_school_math/data/test.jsonl",
        read_lines,
        write_lines,
        lambda item: WrittenItem(item["question"], item["answer"]),
    ),
    "HumanEval": Layout(
        "human-eval/data/HumanEval.jsonl.gz",
        read_lines,
        write_lines,
        lambda item: WrittenItem(item["prompt"], item["canonical_solution"]),
    ),
    "BIG-Bench-Hard": Layout(
        "BIG-Bench-Hard/bbh/*.json",
        lambda path: json.loads(path.read_bytes())["examples"],
        lambda path, items: path.write_text(json.dumps({"examples": items})),
        lambda item: WrittenItem(item["input"], item["target"]),
    ),
    "XQuAD": Layout(
        "xquad/xquad.*.json",
        read_squad,
        write_squad,
        lambda item: WrittenItem(item["question"], item["answers"][0]["text"]),
    ),
    "PIQA": Layout(
        "ybisk.github.io/piqa/data/valid.jsonl",
        read_lines,
        write_lines,
        lambda item: WrittenItem(item["goal"], list_choices([item["sol1"], item["sol2"]])),
    ),
    "AGIEval": Layout(
        "AGIEval/data/v1/*.jsonl",
        read_lines,
        write_lines,
        lambda item: WrittenItem(
            item["question"], "\n".join(item["options"] or [item["answer"]]), item["passage"] or ""
        ),
    ),
    "CMMLU": Layout(
        "CMMLU/data/test/*.csv",
        read_csv,
        write_csv,
        lambda item: WrittenItem(item["Question"], list_choices([item[key] for key in "ABCD"])),
    ),
}


if __name__ == "__main__":
    main()
