"""Each command parses its flags, calls the Python API, and prints the result.

The command line. Results go to standard output; progress, warnings and errors do not.
"""

import atexit
import gc
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, get_args

import click
from click.core import ParameterSource

import defrag
from defrag import options
from defrag.cli import tables
from defrag.experiments.text import format_comparison
from defrag.options import (
    Attention,
    CompareOptions,
    Exhausted,
    ExportFormatName,
    PackOptions,
    PathString,
)
from defrag.report.text import format_report
from defrag.settings import collect_options
from defrag.support.errors import DefragError, escape_unprintable, format_flag

Command = Callable[..., Any]

switch = partial(click.option, is_flag=True)
required = partial(click.option, required=True)
repeated = partial(click.option, multiple=True)
json_flag = switch("--json", "as_json", help="Print JSON instead of a table.")
overwrite_flag = switch("--overwrite", help="Replace an existing output.")
workers_flag = click.option("--workers", type=int, metavar="N", help="Cores to use. Default: all.")
_WORK = "A folder on a disk for the work, if the output is a URL. Default: in the cache."


def running(work: str = _WORK) -> Callable[[Command], Command]:
    """The flags of every command that goes through a whole folder."""
    cluster = "A Dask cluster, with a shared file system."
    scheduler = click.option("--scheduler", metavar="ADDRESS", help=cluster)
    return lambda command: workers_flag(
        scheduler(click.option("--work", metavar="DIR", help=work)(command))
    )


_TOKENIZER_HELP = "A Hugging Face name, a path, or 'bytes'. A packed input brings its own."
_RETRIEVERS_HELP = (
    "Retrievers for each strategy that uses one. One may have a name and options of its own, as in "
    "lsa=dense,embeddings=lsa.npy."
)
_STYLE = {"help_option_names": ["-h", "--help"], "max_content_width": 100, "show_default": True}

_NEEDED = "output tokenizer chunk_size"
_EVERYDAY = "text_field strategy strategies retriever retrievers overwrite"
_STRUCTURE = "link_field related_by keep_together order_by within"
_MEASURING = "seeds sweep sample topic_field with_links model model_documents attention"
_DENSE = "embedding_model embedding_tokens embedding_device embeddings"
# A flag stands under the first title that lists it.
_SECTIONS = {
    "Everyday": [*_NEEDED.split(), *_EVERYDAY.split()],
    "Measuring": [*_MEASURING.split(), "html", "csv", "plot"],
    "The trial": ["minutes", "relatives", "device"],
    "Finding and reading input": list(collect_options(options.ReadOptions)),
    "From records to tokens": list(collect_options(options.TokenizeOptions)),
    "Choosing documents": [*collect_options(options.ChoiceOptions), "config", "dry_run"],
    "Your own links and sets": _STRUCTURE.split(),
    "Dense retrieval": _DENSE.split(),
    "Filling chunks": list(collect_options(options.PlanOptions)),
    "What the folder holds": [
        *collect_options(options.WriteOptions),
        *collect_options(options.SplitOptions),
    ],
    "Large runs": [*collect_options(options.RouteOptions), "workers", "scheduler", "work"],
}


def several(flag: str, name: str, default: str, text: str) -> Callable[[Command], Command]:
    """A flag that takes names separated by commas, and may be repeated."""

    def split(context: Any, option: Any, values: tuple[str, ...]) -> list[str]:
        return [part.strip() for value in values for part in value.split(",")]

    return repeated(flag, name, default=[default], callback=split, metavar="A,B", help=text)


def packing(
    settings: type, needs_size: bool = True, needs_inputs: bool = True
) -> Callable[[Command], Command]:
    """The inputs, the tokenizer, the chunk size, and a flag for each setting."""
    flags = [
        click.argument("inputs", nargs=-1, required=needs_inputs, metavar="INPUT..."),
        click.option("--tokenizer", metavar="NAME", help=_TOKENIZER_HELP),
        click.option(
            "--chunk-size", required=needs_size, type=int, metavar="N", help="Tokens in a chunk."
        ),
    ]
    for name, option in collect_options(settings).items():
        form: dict[str, Any] = {"default": option.default, "multiple": option.is_repeatable}
        spelling = format_flag(name)
        if option.value_type is bool:
            form = {"is_flag": True, "default": option.default}
            spelling += f"/{format_flag(f'no_{name}')}" if option.default is None else ""
        elif option.choices:
            form["type"] = click.Choice(option.choices)
        elif option.value_type in (int, float) and not option.counted_unit:
            form |= {"type": option.value_type, "metavar": "N"}
        else:
            form |= {"type": str, "metavar": option.metavar}
        flags.append(click.option(spelling, help=option.help_text, **form))

    def decorate(command: Command) -> Command:
        for flag in reversed(flags):
            command = flag(command)
        return command

    return decorate


def _with_flags_repeated(args: list[str]) -> Iterator[str]:
    """Two flags take all values up to the next flag. Otherwise the files of a shell's glob after
    --decontaminate would, but for the first, be trained on."""
    flag, has_value = None, False
    for word in args:
        if word.startswith("-"):
            name, _, value = word.partition("=")
            flag, has_value = name if name in ("--decontaminate", "--share") else None, bool(value)
        elif flag and has_value:
            yield flag
        else:
            has_value = True
        yield word


class _Command(click.Command):
    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """click itself would keep the last value of a flag that is given twice."""
        args = list(_with_flags_repeated(args))
        _, _, given = self.make_parser(ctx).parse_args(list(args))
        for flag, count in Counter(given).items():
            if count > 1 and isinstance(flag, click.Option) and not (flag.multiple or flag.is_flag):
                problem = f"{flag.opts[-1]} takes one value, but is given {count} times"
                raise click.UsageError(problem, ctx)
        return super().parse_args(ctx, args)


class _Packing(_Command):
    """Its long list of flags is grouped by purpose."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        flags = (flag for flag in self.get_params(ctx) if isinstance(flag, click.Option))
        rows = {flag.name or "": row for flag in flags if (row := flag.get_help_record(ctx))}
        for title, names in {**_SECTIONS, "Other": list(rows)}.items():
            if own := [rows.pop(name) for name in names if name in rows]:
                with formatter.section(title):
                    formatter.write_dl(own)


@click.group(context_settings=_STYLE)
@click.version_option(defrag.__version__)
def commands() -> None:
    """Pack language-model training data into chunks that are related, whole and full."""


commands.command_class = _Command


def choice(names: Any) -> Any:
    return click.Choice(get_args(names))


def _print(result: Any, as_json: bool, as_text: Callable[[Any], str]) -> None:
    click.echo(json.dumps(result, indent=2) if as_json else as_text(result))


@commands.command(cls=_Packing)
@click.option("-o", "--output", metavar="DIR", help="The folder to write.")
@packing(PackOptions, needs_size=False, needs_inputs=False)
@click.option("--config", metavar="FILE", help="A recipe in TOML. Flags override it.")
@switch("--dry-run", help="Estimate tokens, disk and time from a sample, and write nothing.")
@running()
@overwrite_flag
@json_flag
@click.pass_context
def pack(
    ctx: click.Context, /, config: str | None, dry_run: bool, as_json: bool, **flags: Any
) -> None:
    """Pack files, globs, folders or packed folders into fixed-length chunks."""
    flags["inputs"] = list(map(PathString, flags["inputs"]))
    given = [
        name for name in flags if ctx.get_parameter_source(name) is ParameterSource.COMMANDLINE
    ]
    settings = flags | (defrag.read_recipe(config) if config else {})
    settings |= {name: flags[name] for name in given if flags[name] != []}
    needed = ("inputs", "chunk_size") if dry_run else ("inputs", "output", "chunk_size")
    for parameter in ctx.command.params:
        if parameter.name in needed and settings[parameter.name] in (None, []):
            raise click.MissingParameter(ctx=ctx, param=parameter)
    if dry_run:
        own = {
            k: v
            for k, v in settings.items()
            if k not in ("output", "scheduler", "overwrite", "work")
        }
        _print(defrag.estimate(**own), as_json, tables.format_dry_run)
    else:
        _print(defrag.pack(**settings).report(), as_json, format_report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.option("--html", metavar="FILE", help="Also write a page with plots, and chunks to read.")
@switch("--recipe", help="Print the recipe that makes this folder again.")
@switch("--card", help="Print a data card, in Markdown.")
@overwrite_flag
@json_flag
def report(folder: str, html: str | None, overwrite: bool, **forms: bool) -> None:
    """Print a packed folder's figures beside random packing's."""
    if sum(forms.values()) > 1:
        raise click.UsageError("give one of --recipe, --card and --json")
    packed = defrag.PackedFolder(folder)
    if html:
        packed.write_page(html, overwrite=overwrite)
    if forms["recipe"] or forms["card"]:
        click.echo(packed.recipe() if forms["recipe"] else packed.card(), nl=False)
    else:
        _print(packed.report(), forms["as_json"], format_report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("chunk", type=int, required=False)
@click.option("--largest", type=int, metavar="N", help="The N chunks with the largest groups.")
@click.option("--weakest", type=int, metavar="N", help="The N chunks with the weakest groups.")
@click.option("--random", type=int, metavar="N", help="N chunks at random.")
@click.option("--seed", default=0, metavar="N", help="Of --random.")
@json_flag
def show(folder: str, chunk: int | None, seed: int, as_json: bool, **ways: Any) -> None:
    """Show a chunk's documents, and why they are together. By default, the largest group's."""
    packed = defrag.PackedFolder(folder)
    if sum(way is not None for way in (chunk, *ways.values())) > 1:
        raise click.UsageError("give one of CHUNK, --largest, --weakest and --random")
    by: Any = next((way for way in ways if ways[way] is not None), "largest")
    count = 1 if ways[by] is None else ways[by]
    numbers = packed.find(by, count, seed) if chunk is None else [chunk]
    spans = [span for number in numbers for span in packed.explain(number)]
    if not spans and not as_json:
        click.echo("only padding: the documents that were here have been removed")
        return
    _print(spans, as_json, lambda found: tables.format_chunks(found, packed.report()))


@commands.command(cls=_Packing)
@packing(CompareOptions, needs_size=False)
@several("--strategy", "strategies", "related", "Strategies to run beside random and best-fit.")
@repeated("--retriever", "retrievers", default=["bm25"], metavar="A,B", help=_RETRIEVERS_HELP)
@click.option("--seeds", default=1, metavar="N", help="Runs of each contender, on one sample.")
@click.option("--sweep", metavar="OPTION=A,B", help="Run all contenders at each of these values.")
@click.option("--sample", default="100k", metavar="N", help="Most records to use.")
@click.option("--topic-field", metavar="FIELD", help="A field of topics, for topic mates.")
@click.option("--link-field", metavar="FIELD", help="A field of linked ids, for link mates.")
@switch("--with-links", help="Also run each contender with those links.")
@click.option("--model", metavar="NAME", help="A causal language model, for the context gain.")
@click.option("--model-documents", default=100, metavar="N", help="Documents it scores.")
@several("--attention", "attention", "chunk,group,document", "Attention modes it tries.")
@click.option("--html", metavar="FILE", help="Also write the report as a web page.")
@click.option("--csv", metavar="FILE", help="Also write the table, with intervals and settings.")
@click.option("--plot", metavar="FILE", help="Also draw the figure that decides, as SVG.")
@workers_flag
@overwrite_flag
@json_flag
def compare(inputs: tuple[str, ...], sweep: str | None, as_json: bool, **settings: Any) -> None:
    """Measure what strategies and retrievers would buy on a corpus."""
    if sweep is not None:
        option, _, values = sweep.partition("=")
        settings["sweep"] = {option.strip(): [v.strip() for v in values.split(",") if v.strip()]}
    if click.get_current_context().get_parameter_source("routing") is ParameterSource.DEFAULT:
        del settings["routing"]
    _print(defrag.compare(list(map(PathString, inputs)), **settings), as_json, format_comparison)


@commands.command(cls=_Packing)
@packing(PackOptions)
@click.option("-o", "--output", default="defrag-trial", metavar="DIR", help="For runs and a plot.")
@click.option("--minutes", default=10.0, metavar="N", help="Sizes the models and their data.")
@several("--attention", "attention", "group,chunk", "Your packing is an arm with each.")
@click.option("--seeds", default=3, metavar="N", help="Runs of each arm.")
@click.option("--relatives", metavar="FIELD", help="Links or shared values. Default: by BM25.")
@click.option("--sample", default="100k", metavar="N", help="Most records to choose from.")
@click.option("--device", metavar="NAME", help="As cpu or cuda:1. Default: a GPU, if any.")
@workers_flag
@json_flag
def trial(inputs: tuple[str, ...], as_json: bool, **settings: Any) -> None:
    """Train small models on your packing and on fair controls. Text needs no tokenizer."""
    _print(defrag.trial(list(map(PathString, inputs)), **settings), as_json, tables.format_trial)


@commands.command()
@click.argument("folder", metavar="DIR")
@required("--format", type=choice(ExportFormatName), help="The trainer's.")
@required("-o", "--output", metavar="PATH", help="A prefix or a folder.")
@click.option("--attention", type=choice(Attention), help="Default: group; document for examples.")
@click.option("--budget", metavar="SIZE", help="Training data to write, as 2B tokens or 500chunks.")
@switch("--per-source", help="One output for each source of a blend, or --within value.")
@click.option("--batch-size", type=int, metavar="N", help="For sorted (8) and pt-batches (1024).")
@click.option("--seed", type=int, metavar="N", help="Of the split, the sorting and the masking.")
@click.option("--mask-token", metavar="TOKEN", help="For masked: the mask token, or its id.")
@click.option("--mask-p", type=float, metavar="P", help="A token's chance of being masked (0.12),")
@click.option("--random-p", type=float, metavar="P", help="replaced at random (0.015),")
@click.option("--keep-p", type=float, metavar="P", help="or kept but predicted (0.015).")
@running()
@overwrite_flag
@json_flag
def export(folder: str, output: str, as_json: bool, **settings: Any) -> None:
    """Write a packed folder in a trainer's format."""
    given = {name: value for name, value in settings.items() if value is not None}
    _print(defrag.export(folder, output, **given), as_json, tables.format_export)


@commands.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@required("-o", "--output", metavar="DIR", help="The folder to write.")
@click.option("--weights", metavar="A,B", help="Their shares of chunks. Default: every chunk once.")
@click.option("--exhausted", type=choice(Exhausted), help="When a folder runs out.")
@click.option("--seed", default=0, metavar="N", help="Seed of the shuffle.")
@click.option("--shard-chunks", type=int, metavar="N", help="Chunks in each file.")
@running()
@overwrite_flag
@json_flag
def shuffle(folders: tuple[str, ...], weights: str | None, as_json: bool, **settings: Any) -> None:
    """Shuffle and re-shard a packed folder, or blend several."""
    shares = None if weights is None else [click.FLOAT(part) for part in weights.split(",")]
    packed = defrag.shuffle(folders, weights=shares, **settings)
    _print(packed.report(), as_json, format_report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@running("A folder for scratch files. Default: a temporary one, or on a cluster beside DIR.")
@json_flag
def verify(folder: str, inputs: tuple[str, ...], as_json: bool, **how: Any) -> None:
    """Check a folder's files, spans and ledger; with its inputs, every token too."""
    _print(
        defrag.verify(folder, list(map(PathString, inputs)) or None, **how),
        as_json,
        tables.format_verification,
    )


@commands.command()
@click.argument("folder", metavar="DIR")
@repeated("--id", metavar="ID", help="A document, by its own id.")
@repeated("--doc", type=int, metavar="N", help="A document, by its position in the input.")
@repeated("--chunk", type=int, metavar="N", help="A chunk.")
@json_flag
def trace(folder: str, as_json: bool, **wanted: Any) -> None:
    """From a document to its chunks, or from a chunk to its files and lines. Flags may be repeated."""
    packed, given = defrag.PackedFolder(folder), {by: own for by, own in wanted.items() if own}
    gone: list[Any] = packed.left_out(**given) if [*given] in (["id"], ["doc"]) else []
    spans = packed.trace(**given)
    _print([*spans, *gone], as_json, lambda _: tables.format_trace(spans, gone))


@commands.command()
@click.argument("folder", metavar="DIR")
@required("-o", "--output", metavar="DIR", help="The folder to write.")
@repeated("--ids", "id_files", metavar="FILE", help="A file with one id a line.")
@repeated("--id", "ids", metavar="ID", help="One id; may be repeated.")
@repeated("--doc", "docs", type=int, metavar="N", help="A document, by its position in the input.")
@repeated("--decontaminate", metavar="FILE...", help="Those that hold an item of these sets.")
@repeated("--question-field", metavar="FIELD", help="Has such an item's question.")
@running()
@overwrite_flag
@json_flag
def remove(folder: str, output: str, as_json: bool, **settings: Any) -> None:
    """Take documents out of a packed folder. Every chunk keeps its number."""
    _print(defrag.remove(folder, output, **settings), as_json, tables.format_removal)


@commands.command()
def warm() -> None:
    """Compile the kernels of the common jobs, as when building an image."""
    click.echo(defrag.warm())


class _Lines(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        return f"defrag: {escape_unprintable(record.getMessage())}"


def main() -> None:
    # Imports and records make a million objects and few cycles; looking for those takes a tenth of
    # a short run, also at exit.
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)
    handler = logging.StreamHandler()
    handler.setFormatter(_Lines())
    log = logging.getLogger("defrag")
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(commands.main(prog_name="defrag", standalone_mode=False))
    except click.ClickException as error:
        error.show()
        sys.exit(error.exit_code)
    except click.Abort:
        log.error("interrupted; the same pack command will resume its work")
        sys.exit(130)
    except DefragError as error:
        log.error("error: %s", error)
    except OSError as error:
        named = error.filename and error.strerror
        log.error("error: %s", f"{error.filename}: {error.strerror}" if named else error)
    sys.exit(1)
