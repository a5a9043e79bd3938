"""This module holds what the evaluation scripts share: their flags, their corpus and their tables."""

import argparse
import json
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import fsspec

from defrag.cli.commands import main
from defrag.documents.buffer import Buffer
from defrag.experiments.sampling import read_sample
from defrag.report.text import MARKDOWN, Table, render_table
from defrag.settings import Settings
from defrag.support.errors import escape_unprintable
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import load_tokenizer

if __package__:
    from .stdlib_corpus import prepare_stdlib_corpus
else:  # This module was imported by a script that was run by its path.
    from stdlib_corpus import prepare_stdlib_corpus

DEFAULT_TOKENIZER = "openai-community/gpt2"
# A sample of this size is the whole of any corpus.
_ALL_RECORDS = 1 << 62


class CorpusParser(argparse.ArgumentParser):
    """An argument parser with an optional corpus, which defaults to Python's standard library."""

    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        self.add_argument(
            "corpus",
            nargs="?",
            help="JSONL with a 'text' field. Default: the standard library's functions and classes.",
        )

    def parse_args(self, *arguments: Any) -> argparse.Namespace:
        """Parse the arguments. The default corpus brings its own fields of topics and links."""
        args = super().parse_args(*arguments)
        if args.corpus is None:
            args.corpus = prepare_stdlib_corpus()
            for option, field in (("topic_field", "topics"), ("link_field", "links")):
                if option in args and getattr(args, option) is None:
                    setattr(args, option, field)
        return args


def make_corpus_parser(description: str | None, chunk_size: int = 2048) -> argparse.ArgumentParser:
    """Return a parser for a corpus, a tokenizer and a chunk size. `chunk_size` is the default."""
    parser = CorpusParser(description=description)
    parser.add_argument("--tokenizer", default=DEFAULT_TOKENIZER)
    parser.add_argument("--chunk-size", type=int, default=chunk_size)
    return parser


def run_compare(description: str | None, default_flags: dict[str, str]) -> None:
    """Run `defrag compare` with the script's arguments, and with any `default_flags` that they lack."""
    arguments = sys.argv[1:]
    default_flags = {"--tokenizer": DEFAULT_TOKENIZER} | default_flags
    if "-h" in arguments or "--help" in arguments:
        print(description)
        print("Unless given:")
        for flag, value in default_flags.items():
            print(flag, value)
    elif not arguments or arguments[0].startswith("-"):
        arguments.insert(0, prepare_stdlib_corpus())
        default_flags |= {"--topic-field": "topics", "--link-field": "links"}

    users_flags = {argument.partition("=")[0] for argument in arguments}
    for flag, value in default_flags.items():
        if flag not in users_flags:
            arguments.append(f"{flag}={value}")
    sys.argv[1:] = ["compare", *arguments]
    main()


def read_records(corpus: str) -> Iterator[dict[str, Any]]:
    """Yield the records of a JSONL file, which may be compressed."""
    with fsspec.open(corpus, "rt", compression="infer", encoding="utf-8") as lines:
        for line in lines:
            if line.strip():
                yield json.loads(line)


def write_records(path: Path, records: Iterable[Mapping[str, Any]]) -> None:
    """Write the records as a JSONL file."""
    with path.open("w", encoding="utf-8") as file:
        for record in records:
            file.write(json.dumps(record, ensure_ascii=False) + "\n")


def read_texts(corpus: str) -> list[str]:
    """Return the 'text' field of each record of a JSONL file, which may be compressed."""
    return [record["text"] for record in read_records(corpus)]


def tokenize_corpus(corpus: str, tokenizer: str) -> Buffer:
    """Return the tokens of a whole corpus, in memory."""
    # The chunk size has no effect on tokenizing plain text.
    settings = Settings.from_options(2, {})
    tokenizing = BlockTokenizer(load_tokenizer(tokenizer, settings.options), settings)
    return read_sample(corpus, tokenizing, _ALL_RECORDS).buffer


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Print a Markdown table for pasting into the docs. Cells may hold Markdown of their own."""
    print(render_table(Table(header, rows), MARKDOWN._replace(escape=escape_unprintable)))
