"""Each command parses its flags, calls the Python API, and prints the result."""

import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

import defrag

from .._errors import DefragError
from . import options, tables


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(defrag.__version__)
def commands() -> None:
    """Pack language-model training data into chunks that are related, whole and full."""


def _print(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@commands.command()
@click.option("-o", "--output", required=True, metavar="DIR", help="The folder to write.")
@options.packing()
@options.workers
@options.overwrite
@options.as_json
def pack(inputs: tuple[str, ...], output: str, as_json: bool, **settings: Any) -> None:
    """Pack files, globs or folders into fixed-length chunks."""
    _print(
        defrag.pack([Path(name) for name in inputs], output, **settings).report(),
        as_json,
        tables.report,
    )


@commands.command()
@click.argument("folder", metavar="DIR")
@options.as_json
def report(folder: str, as_json: bool) -> None:
    """Print a packed folder's figures beside random packing's."""
    _print(defrag.PackedFolder(folder).report(), as_json, tables.report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("chunk", type=int)
@options.as_json
def show(folder: str, chunk: int, as_json: bool) -> None:
    """Show a chunk's documents, and why they are together."""
    packed = defrag.PackedFolder(folder)
    if not 0 <= chunk < len(packed):
        raise DefragError(f"{folder} has chunks 0 to {len(packed) - 1}, not {chunk}")
    _print(packed.explain(chunk), as_json, lambda spans: tables.chunk(spans, packed.chunk_size))


@commands.command()
@options.packing(without=("strategy", "retriever", "drop_last"))
@options.several(
    "--strategy", "strategies", "related", "Strategies to run beside random and best-fit."
)
@options.several("--retriever", "retrievers", "bm25", "Retrievers for each strategy that uses one.")
@click.option(
    "--sample", default=100_000, metavar="N", show_default=True, help="Most records to use."
)
@click.option("--topic-field", metavar="FIELD", help="A field of topics, for topic mates.")
@click.option("--link-field", metavar="FIELD", help="A field of linked ids, for link mates.")
@click.option("--model", metavar="NAME", help="A causal language model, for the context gain.")
@click.option(
    "--model-documents", default=100, metavar="N", show_default=True, help="Documents it scores."
)
@options.several("--attention", "attention", "chunk,group,document", "Attention modes it tries.")
@click.option("--html", metavar="FILE", help="Also write the report as a web page.")
@options.workers
@options.overwrite
@options.as_json
def compare(inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Measure what strategies and retrievers would buy on a corpus."""
    _print(defrag.compare([Path(name) for name in inputs], **settings), as_json, tables.comparison)
