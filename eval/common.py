"""The flags and the output that the comparison scripts share."""

import argparse
import json
from collections.abc import Iterable
from typing import Any

import fsspec

from defrag._documents.buffer import Buffer
from defrag._evaluate.drawing import read_sample
from defrag._options.settings import Settings
from defrag._tokenize.load import load_tokenizer
from defrag._tokenize.tokenizing import Tokenizing

if __package__:
    from .stdlib_corpus import stdlib_corpus
else:  # imported by a script that was run by its path
    from stdlib_corpus import stdlib_corpus


class CorpusParser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        text = "JSONL with a 'text' field. Default: the standard library's functions and classes."
        self.add_argument("corpus", nargs="?", help=text)

    def parse_args(self, *given: Any) -> argparse.Namespace:
        args = super().parse_args(*given)
        if args.corpus is None:
            args.corpus = stdlib_corpus()
            for name, field in (("topic_field", "topics"), ("link_field", "links")):
                if name in args and getattr(args, name) is None:
                    setattr(args, name, field)
        return args


def corpus_parser(description: str | None, chunk_size: int = 2048) -> argparse.ArgumentParser:
    parser = CorpusParser(description=description)
    parser.add_argument("--tokenizer", default="openai-community/gpt2")
    parser.add_argument("--chunk-size", type=int, default=chunk_size)
    return parser


def compare_parser(description: str | None) -> argparse.ArgumentParser:
    parser = corpus_parser(description)
    parser.add_argument("--sample", type=int, default=100_000)
    parser.add_argument("--topic-field")
    parser.add_argument("--link-field")
    return parser


def related(result: dict[str, Any]) -> dict[str, Any]:
    """The default packing of a comparison, and not the one that is given the links."""
    return next(row for row in result["packings"] if row["name"].startswith("related"))


def print_packings(label: str, packings: Iterable[tuple[object, dict[str, Any]]]) -> None:
    """A Markdown table, a row at a time. The first figures are those of group attention."""
    seen = ("cache_gain_over_alone", "topic_mates", "link_mates")
    whole = ("cache_gain", "topic_mates", "link_mates")
    own = ("fill", "near_duplicate_rate", "seconds")
    names = [label, "related context", *(f"seen {key}" for key in seen)]
    names += [*whole, *own, "needless cuts"]
    print(f"| {' | '.join(names).replace('_', ' ')} |\n{'|---' * len(names)}|")
    for name, row in packings:
        group, chunk = row["attention"]["group"], row["attention"]["chunk"]
        figures = [group["related_context"], *(group[key] and group[key]["mean"] for key in seen)]
        figures += [chunk[key] and chunk[key]["mean"] for key in whole]
        cells = ["" if x is None else f"{x:.3f}" for x in (*figures, *(row[key] for key in own))]
        print(f"| {name} | {' | '.join(cells)} | {row['needless_cuts']:,} |", flush=True)


def read_texts(corpus: str) -> list[str]:
    """The 'text' field of a JSONL file, which may be compressed."""
    with fsspec.open(corpus, "rt", compression="infer", encoding="utf-8") as lines:
        return [json.loads(line)["text"] for line in lines if line.strip()]


def tokenized(corpus: str, tokenizer: str) -> Buffer:
    """A whole corpus's tokens in memory."""
    settings = Settings.of(2, {})
    tokenizing = Tokenizing(load_tokenizer(tokenizer, settings.options), settings)
    buffer, _ = read_sample(corpus, tokenizing, 1 << 62)
    return buffer
