"""The flags and the output that the comparison scripts share."""

import argparse
import json
import sys
from typing import Any

import fsspec

from defrag.cli.commands import main
from defrag.documents.buffer import Buffer
from defrag.experiments.sampling import read_sample
from defrag.options import Settings
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import load_tokenizer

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


def run_compare(description: str | None, defaults: dict[str, str]) -> None:
    """`defrag compare` with the script's arguments, and with these flags where they are not given."""
    given = sys.argv[1:]
    defaults = {"--tokenizer": "openai-community/gpt2"} | defaults
    if {"-h", "--help"} & {*given}:
        print(
            description, "Unless given:", *(" ".join(pair) for pair in defaults.items()), sep="\n"
        )
    elif not given or given[0].startswith("-"):
        given.insert(0, str(stdlib_corpus()))
        defaults |= {"--topic-field": "topics", "--link-field": "links"}
    flags = {word.partition("=")[0] for word in given}
    sys.argv[1:] = ["compare", *given, *(f"{f}={v}" for f, v in defaults.items() if f not in flags)]
    main()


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
