"""This module defines the commands. Each parses its flags, calls the Python API and prints the result.

Results go to standard output. Progress, warnings and errors go to standard error. A function of the API
is imported only when its command runs, so `--help` loads no heavy library.
"""

import atexit
import gc
import json
import logging
import os
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any, TypeVar, get_args

import click
from click.core import ParameterSource

import defrag
from defrag.cli import flags, tables
from defrag.options import (
    ATTENTION,
    CompareOptions,
    Exhausted,
    ExportFormatName,
    PackOptions,
    PathString,
    TrialOptions,
)
from defrag.report.text import format_report
from defrag.support.errors import DefragError, escape_unprintable, log

Result = TypeVar("Result")

#: Shells report this status for a program that Ctrl-C has stopped.
_INTERRUPTED_STATUS = 130
#: These flags take every value up to the next flag. Otherwise, of the files that a shell's glob puts
#: after --decontaminate, all but the first would be taken for inputs and trained on.
_FLAGS_WITH_MANY_VALUES = ("--decontaminate", "--share")


class _StrictGroup(click.Group):
    """A group whose commands never ignore a flag's value, and never mistake one for an input."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        name, command, command_args = super().resolve_command(ctx, args)
        command_args = _repeat_flags_with_many_values(command_args)
        if command is not None:
            command_context = click.Context(command, parent=ctx, info_name=name)
            _reject_repeated_flags(command_context, command_args)
        return name, command, command_args


def _reject_repeated_flags(context: click.Context, args: list[str]) -> None:
    """Raise a usage error if a flag with one value is repeated. click would keep the last."""
    # The parser consumes the list that it is given, so it gets a copy.
    _, _, given_parameters = context.command.make_parser(context).parse_args(list(args))
    for flag, count in Counter(given_parameters).items():
        if not isinstance(flag, click.Option) or flag.multiple or flag.is_flag:
            continue
        if count > 1:
            message = f"{flag.opts[-1]} takes one value, but is given {count} times"
            raise click.UsageError(message, context)


def _repeat_flags_with_many_values(args: list[str]) -> list[str]:
    """Rewrite `--share a b` as `--share a --share b`, which is the form that click can parse."""
    rewritten = []
    current_flag = None
    flag_has_value = False
    for word in args:
        if word.startswith("-"):
            current_flag, _, attached_value = word.partition("=")
            flag_has_value = bool(attached_value)
        else:
            if current_flag in _FLAGS_WITH_MANY_VALUES and flag_has_value:
                rewritten.append(current_flag)
            flag_has_value = True
        rewritten.append(word)
    return rewritten


@click.group(
    cls=_StrictGroup,
    context_settings={
        "help_option_names": ["-h", "--help"],
        "max_content_width": 100,
        "show_default": True,
    },
)
@click.version_option(defrag.__version__)
def commands() -> None:
    """Pack language-model training data into chunks that are related, whole and full."""


def _print_result(result: Result, as_json: bool, format_text: Callable[[Result], str]) -> None:
    """Print a command's result as JSON, or as the text that `format_text` makes of it."""
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        click.echo(format_text(result))


def _as_paths(inputs: Iterable[str]) -> list[PathString]:
    """Mark the inputs as paths, since the API takes a list of plain strings for a list of texts."""
    return [PathString(name) for name in inputs]


def _is_on_command_line(name: str) -> bool:
    """Return whether the user gave this parameter of the running command, even as its default."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


# Packing


# click does not require the inputs, the output or the chunk size, because a recipe may give them.
@commands.command(cls=flags.SectionedCommand)
@click.option("-o", "--output", metavar="DIR", help="Write the packed folder here.")
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@flags.tokenizer_flag
@click.option("--chunk-size", type=int, metavar="N", help="Make every chunk N tokens long.")
@flags.option_flags(PackOptions)
@click.option(
    "--config",
    metavar="FILE",
    help="Read the inputs and options from this TOML recipe. Flags override the recipe.",
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Estimate the tokens, disk space and time from a sample, and write nothing.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def pack(config: str | None, dry_run: bool, as_json: bool, **arguments: Any) -> None:
    """Pack documents into chunks of a fixed length.

    Each INPUT is a file, a glob, a folder or a packed folder.
    """
    arguments["inputs"] = _as_paths(arguments["inputs"])
    if config:
        arguments = _merge_with_recipe(arguments, defrag.read_recipe(config))
    arguments["inputs"] = arguments["inputs"] or None
    required = ["chunk_size"] if "sources" in arguments else ["inputs", "chunk_size"]

    if dry_run:
        _require_arguments(arguments, required)
        del arguments["scheduler"]  # A sample is small enough for this machine.
        _print_result(defrag.estimate(**arguments), as_json, tables.format_dry_run)
    else:
        _require_arguments(arguments, [*required, "output"])
        from defrag.api.pack import pack as pack_inputs

        packed = pack_inputs(**arguments)
        _print_result(packed.report(), as_json, format_report)


def _merge_with_recipe(arguments: dict[str, Any], recipe: dict[str, Any]) -> dict[str, Any]:
    """Return the arguments of `pack`. The command line overrides the recipe, and that the defaults."""
    merged = {**arguments, **recipe}
    for name, value in arguments.items():
        # click may count the inputs as given even when there are none.
        if _is_on_command_line(name) and value != []:
            merged[name] = value
    return merged


def _require_arguments(arguments: dict[str, Any], names: list[str]) -> None:
    """Raise click's usual error for a missing parameter, if one of these arguments has no value."""
    context = click.get_current_context()
    for parameter in context.command.params:
        if parameter.name in names and arguments[parameter.name] in (None, []):
            raise click.MissingParameter(ctx=context, param=parameter)


@commands.command()
def warm() -> None:
    """Compile the common kernels in advance, as for a container image."""
    click.echo(defrag.warm())


# Looking into a packed folder


@commands.command()
@click.argument("folder", metavar="DIR")
@click.option("--html", metavar="FILE", help="Also write a web page with plots and sample chunks.")
@click.option("--recipe", is_flag=True, help="Print the TOML recipe that makes this folder again.")
@click.option("--card", is_flag=True, help="Print a data card in Markdown.")
@flags.overwrite_flag
@flags.json_flag
def report(
    folder: str, html: str | None, recipe: bool, card: bool, overwrite: bool, as_json: bool
) -> None:
    """Print a packed folder's figures beside those of random packing."""
    if sum([recipe, card, as_json]) > 1:
        raise click.UsageError("give one of --recipe, --card and --json")
    packed = defrag.PackedFolder(folder)
    if html:
        packed.write_page(html, overwrite=overwrite)
    if recipe:
        click.echo(packed.recipe(), nl=False)
    elif card:
        click.echo(packed.card(), nl=False)
    else:
        _print_result(packed.report(), as_json, format_report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("chunk", type=int, required=False)
@click.option("--largest", type=int, metavar="N", help="Show the N chunks with the largest groups.")
@click.option(
    "--weakest", type=int, metavar="N", help="Show the N chunks whose groups are least related."
)
@click.option("--random", type=int, metavar="N", help="Show N chunks that are drawn at random.")
@click.option("--seed", default=0, metavar="N", help="Use this seed for the draw of --random.")
@flags.json_flag
def show(
    folder: str,
    chunk: int | None,
    largest: int | None,
    weakest: int | None,
    random: int | None,
    seed: int,
    as_json: bool,
) -> None:
    """Show a chunk's documents, and why they are together.

    CHUNK is the chunk's number. By default, the chunk with the largest group is shown.
    """
    packed = defrag.PackedFolder(folder)
    if sum(value is not None for value in (chunk, largest, weakest, random)) > 1:
        raise click.UsageError("give one of CHUNK, --largest, --weakest and --random")
    if chunk is not None:
        chunk_numbers = [chunk]
    elif largest is not None:
        chunk_numbers = packed.find("largest", largest)
    elif weakest is not None:
        chunk_numbers = packed.find("weakest", weakest)
    elif random is not None:
        chunk_numbers = packed.find("random", random, seed)
    else:
        chunk_numbers = packed.find("largest", 1)

    spans = [span for number in chunk_numbers for span in packed.explain(number)]
    if spans or as_json:
        _print_result(spans, as_json, lambda _: tables.format_chunks(spans, packed.report()))
    else:
        click.echo("only padding: the documents that were here have been removed")


@commands.command()
@click.argument("folder", metavar="DIR")
@click.option("--id", "ids", multiple=True, metavar="ID", help="Trace the document with this id.")
@click.option(
    "--doc",
    "docs",
    multiple=True,
    type=int,
    metavar="N",
    help="Trace the document at this position in the input, counted from 0.",
)
@click.option(
    "--chunk",
    "chunks",
    multiple=True,
    type=int,
    metavar="N",
    help="Trace the chunk with this number.",
)
@flags.json_flag
def trace(
    folder: str, ids: tuple[str, ...], docs: tuple[int, ...], chunks: tuple[int, ...], as_json: bool
) -> None:
    """Trace a document to its chunks, or a chunk to its source lines.

    Give one of --id, --doc and --chunk. Repeat that flag to trace several.
    """
    packed = defrag.PackedFolder(folder)
    spans = packed.trace(id=ids or None, doc=docs or None, chunk=chunks or None)
    dropped = packed.left_out(id=ids, doc=docs)
    _print_result([*spans, *dropped], as_json, lambda _: tables.format_trace(spans, dropped))


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@click.option("--config", metavar="FILE", help="Take the inputs from this TOML recipe.")
@click.option(
    "--independent",
    is_flag=True,
    help="Tokenize all inputs with the 'tokenizers' library, and not only a sample. This also audits "
    "the fast tokenizer that pack uses, and can take ten times as long.",
)
@flags.workers_flag
@flags.scheduler_flag
@click.option(
    "--work",
    metavar="DIR",
    help="Keep scratch files in this folder. The default is a temporary folder or, on a cluster, one "
    "beside the packed folder.",
)
@flags.json_flag
def verify(
    folder: str, inputs: tuple[str, ...], config: str | None, as_json: bool, **arguments: Any
) -> None:
    """Check a packed folder's files, spans and ledger.

    If you name the inputs that it was packed from, every token is checked against them too.
    """
    if config:
        recipe = defrag.read_recipe(config)
        tables_of_inputs = [recipe, *recipe.get("sources", ())]
        named = tuple(path for table in tables_of_inputs for path in table.get("inputs", ()))
        if inputs or not named:
            raise click.UsageError("give either the inputs, or a recipe that names them")
        inputs = named
    result = defrag.verify(folder, _as_paths(inputs) or None, **arguments)
    _print_result(result, as_json, tables.format_verification)


# Making something new from a packed folder


@commands.command()
@click.argument("folder", metavar="DIR")
@click.option(
    "--format",
    required=True,
    type=click.Choice(get_args(ExportFormatName)),
    help="Write the format that this trainer or library reads.",
)
@click.option(
    "-o",
    "--output",
    required=True,
    metavar="PATH",
    help="Write to this folder or file prefix, whichever the format uses.",
)
@click.option(
    "--attention",
    type=click.Choice(ATTENTION),
    help="Let a token attend within its chunk, its group of related documents, or its document. The "
    "default is 'group', or 'document' for fine-tuning data. The trainers of 'megatron', 'nanotron' "
    "and 'bin' cut attention at each EOS, so they get groups only from an explicit 'group', which "
    "replaces each EOS inside a group by the separator.",
)
@click.option(
    "--separator",
    metavar="TOKEN",
    help="With --attention group, replace each EOS inside a group by this token, given as its text "
    "or its id. The default is the tokenizer's token for a blank line.",
)
@click.option(
    "--budget",
    metavar="SIZE",
    help="Write only this much training data, such as 2Btokens or 500chunks, chosen at random.",
)
@click.option(
    "--per-source",
    is_flag=True,
    help="Write one output for each source of a blend, or for each value of pack's --within field.",
)
@click.option(
    "--batch-size",
    type=int,
    metavar="N",
    help="Put N rows in a batch. The default is 8 for the format 'sorted', and 1024 for 'pt-batches'.",
)
@click.option(
    "--seed",
    type=int,
    metavar="N",
    help="Use this seed for the sample of --budget, the sorting and the masking. The default is 0. It "
    "does not choose validation data: only `pack --validation` splits.",
)
@click.option(
    "--mask-token",
    metavar="TOKEN",
    help="In the format 'masked', mask with this token, given as its text or its id.",
)
@click.option(
    "--mask-p",
    type=float,
    metavar="P",
    help="Mask a token with this probability. The default is 0.12.",
)
@click.option(
    "--random-p",
    type=float,
    metavar="P",
    help="Replace a token by a random one with this probability. The default is 0.015.",
)
@click.option(
    "--keep-p",
    type=float,
    metavar="P",
    help="Keep a token, but have it predicted, with this probability. The default is 0.015.",
)
@click.option(
    "--longalign-length",
    type=int,
    metavar="N",
    help="Say that you have set max_length_tmp to N in LongAlign's loader. The format 'longalign' "
    "needs chunks of that length. The default is 32768.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def export(folder: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Write a packed folder in a trainer's format.

    If the folder was packed with --validation, its validation folder is exported too.
    """
    # A flag that was not given is left out, so that the API's own default applies.
    given_arguments = {name: value for name, value in arguments.items() if value is not None}
    result = defrag.export(folder, output, **given_arguments)
    _print_result(result, as_json, tables.format_export)


@commands.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@click.option("-o", "--output", required=True, metavar="DIR", help="Write the new folder here.")
@click.option(
    "--weights",
    metavar="A,B",
    help="Give the folders these shares of the chunks. By default, every chunk is used once.",
)
@click.option(
    "--exhausted",
    type=click.Choice(get_args(Exhausted)),
    help="Say what to do when a folder runs out of chunks under --weights: 'stop' there, 'repeat' the "
    "folder, or 'reweigh' the others and go on without it.",
)
@click.option("--seed", default=0, metavar="N", help="Use this seed for the shuffle.")
@click.option("--shard-chunks", type=int, metavar="N", help="Put N chunks in each shard.")
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def shuffle(folders: tuple[str, ...], weights: str | None, as_json: bool, **arguments: Any) -> None:
    """Shuffle and re-shard a packed folder, or blend several."""
    if weights is not None:
        arguments["weights"] = [click.FLOAT(weight) for weight in weights.split(",")]
    packed = defrag.shuffle(folders, **arguments)
    _print_result(packed.report(), as_json, format_report)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.option("-o", "--output", required=True, metavar="DIR", help="Write the new folder here.")
@click.option(
    "--ids",
    "id_files",
    multiple=True,
    metavar="FILE",
    help="Remove the documents whose ids this file lists, one on each line.",
)
@click.option("--id", "ids", multiple=True, metavar="ID", help="Remove the document with this id.")
@click.option(
    "--doc",
    "docs",
    multiple=True,
    type=int,
    metavar="N",
    help="Remove the document at this position in the input, counted from 0.",
)
@click.option(
    "--decontaminate",
    multiple=True,
    metavar="FILE...",
    help="Remove the documents that contain a question from the evaluation sets in these files.",
)
@click.option(
    "--question-field",
    multiple=True,
    metavar="FIELD",
    help="Take the questions for --decontaminate from this field.",
)
@click.option(
    "--keep-copies",
    is_flag=True,
    help="Leave documents that have the same text under another id in the folder.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def remove(folder: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Take documents and their exact copies out of a packed folder.

    Every chunk keeps its number. The flags that name documents may be repeated and combined.
    """
    result = defrag.remove(folder, output, **arguments)
    _print_result(result, as_json, tables.format_removal)


# Experiments


@commands.command(cls=flags.SectionedCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@flags.tokenizer_flag
@click.option(
    "--chunk-size",
    type=int,
    metavar="N",
    help="Make every chunk N tokens long. This is required unless --sweep varies it.",
)
@flags.option_flags(CompareOptions)
@click.option(
    "--strategy",
    "strategies",
    multiple=True,
    default=["related"],
    callback=flags.split_at_commas,
    metavar="A,B",
    help="Run these strategies beside the baselines 'random' and 'best-fit'.",
)
@click.option(
    "--retriever",
    "retrievers",
    multiple=True,
    default=["bm25"],
    metavar="A,B",
    help="Run these retrievers with each strategy that uses one. A retriever may have a name and "
    "options of its own, as in lsa=dense,embeddings=lsa.npy.",
)
@click.option(
    "--seeds", default=1, metavar="N", help="Run each configuration N times, on the same sample."
)
@click.option(
    "--sweep", metavar="OPTION=A,B", help="Run all configurations with each of these values."
)
@click.option("--sample", default="100k", metavar="N", help="Draw at most N records at random.")
@click.option(
    "--score-all",
    is_flag=True,
    help="Measure the cache gain on all drawn records, instead of estimating it from two million "
    "tokens of them.",
)
@click.option(
    "--topic-field", metavar="FIELD", help="Judge the packings by the topics that this field holds."
)
@click.option(
    "--link-field",
    metavar="FIELD",
    help="Judge the packings by this field, which lists the ids that each record links to.",
)
@click.option(
    "--with-links",
    is_flag=True,
    help="Run each configuration a second time, packed by the links in --link-field.",
)
@click.option(
    "--model",
    metavar="NAME",
    help="Measure how much each packing lowers the loss of this pretrained causal language model.",
)
@click.option("--model-documents", default=100, metavar="N", help="Have --model score N documents.")
@click.option(
    "--attention",
    multiple=True,
    default=["chunk,group,document"],
    callback=flags.split_at_commas,
    metavar="A,B",
    help="Have --model read each packing under these attention modes.",
)
@click.option("--html", metavar="FILE", help="Also write the comparison as a web page.")
@click.option(
    "--csv",
    metavar="FILE",
    help="Also write the figures as CSV, with their intervals and settings.",
)
@click.option(
    "--plot", metavar="FILE", help="Also plot the figure that decides the winner, as SVG."
)
@flags.workers_flag
@flags.overwrite_flag
@flags.json_flag
def compare(inputs: tuple[str, ...], sweep: str | None, as_json: bool, **arguments: Any) -> None:
    """Measure what strategies and retrievers would gain on a corpus."""
    # This is imported here so that the other commands load nothing of the experiments.
    from defrag.experiments.text import format_comparison

    if sweep is not None:
        arguments["sweep"] = _parse_sweep(sweep)
    # A sweep of the buffer's size chooses the routing itself, unless the user has chosen it.
    if not _is_on_command_line("routing"):
        del arguments["routing"]
    result = defrag.compare(_as_paths(inputs), **arguments)
    _print_result(result, as_json, format_comparison)


def _parse_sweep(sweep: str) -> dict[str, list[str]]:
    """Turn "fill=0.9,0.99" into {"fill": ["0.9", "0.99"]}. The API checks the name and the values."""
    option_name, _, listed_values = sweep.partition("=")
    values = [value.strip() for value in listed_values.split(",") if value.strip()]
    return {option_name.strip(): values}


@commands.command(cls=flags.SectionedCommand)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@click.option(
    "--tokenizer",
    metavar="NAME",
    help="Read token ids and conversations with this tokenizer: a Hugging Face name or a path. Plain "
    "text needs none, since the models learn a small BPE of their own.",
)
@click.option(
    "--model",
    metavar="NAME",
    help="Continue the training of this Hugging Face model, with its own tokenizer. By default, "
    "small models are trained from scratch.",
)
@click.option(
    "--chunk-size",
    required=True,
    type=int,
    metavar="N",
    help="Make every chunk N tokens long, counted in the models' own tokens.",
)
@flags.option_flags(TrialOptions)
@click.option(
    "-o",
    "--output",
    default="defrag-trial",
    metavar="DIR",
    help="Keep the plot and the finished runs in this folder. The same command resumes from it.",
)
@click.option(
    "--minutes",
    default=10.0,
    metavar="N",
    help="Size the models and their data so that the trial takes about N minutes.",
)
@click.option(
    "--tokens",
    metavar="N",
    help="Train each model on N tokens over all its epochs, such as 5M, however long that takes.",
)
@click.option(
    "--step-tokens",
    metavar="N",
    help="Take an optimizer step after every N tokens, such as 500k, and accumulate gradients if "
    "they do not fit in one batch. By default, the step suits the length of the run.",
)
@click.option(
    "--learning-rate",
    type=float,
    metavar="RATE",
    help="Let the learning rate peak at this value. The default is 1e-4 for a pretrained --model, "
    "and otherwise follows from the model's width.",
)
@click.option(
    "--attention",
    multiple=True,
    default=["group,chunk"],
    callback=flags.split_at_commas,
    metavar="A,B",
    help="Train on your packing once with each of these attention modes.",
)
@click.option(
    "--seeds", default=3, metavar="N", help="Repeat each training with N different seeds."
)
@click.option(
    "--relatives",
    metavar="FIELD",
    help="Find related documents for scoring by this field, which lists their ids or holds a value "
    "that they share. By default, BM25 finds them.",
)
@click.option(
    "--sample", default="100k", metavar="N", help="Choose the data from at most N random records."
)
@click.option(
    "--device",
    metavar="NAME",
    help="Train on this device, such as cpu or cuda:1. The default is a GPU, if there is one.",
)
@flags.workers_flag
@flags.json_flag
def trial(inputs: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Train models on your packing and on fair controls.

    To filter, deduplicate or mix the data, run `pack` first, and name its folder as the input.
    """
    result = defrag.trial(_as_paths(inputs), **arguments)
    _print_result(result, as_json, tables.format_trial)


# The program


def main() -> None:
    """Run the command that the program's arguments name, and exit with its status."""
    _collect_garbage_rarely()
    _set_up_output()
    sys.exit(_run_command())


def _run_command() -> int:
    """Run a command and return its exit status. A failure that the user can mend gets one line."""
    try:
        # A command returns None, and --help and --version return their status.
        return commands.main(prog_name="defrag", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        log.error("interrupted; the same pack command will resume its work")
        return _INTERRUPTED_STATUS
    except DefragError as error:
        log.error("error: %s", error)
        return 1
    except OSError as error:
        if error.filename and error.strerror:
            log.error("error: %s: %s", error.filename, error.strerror)
        else:
            log.error("error: %s", error)
        return 1


def _collect_garbage_rarely() -> None:
    """Have Python look for reference cycles seldom, and not at all at exit.

    Imports and records make a million objects and few cycles. Looking for those would take a tenth of
    a short run.
    """
    gc.set_threshold(200_000)
    atexit.register(gc.freeze)


def _set_up_output() -> None:
    """Send defrag's log to standard error, and let standard output print any text."""
    handler = logging.StreamHandler()
    handler.setFormatter(_OneLineFormatter())
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    log.propagate = False
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")


class _OneLineFormatter(logging.Formatter):
    """A formatter that escapes control characters, since messages may quote the user's data."""

    def format(self, record: logging.LogRecord) -> str:
        return f"defrag: {escape_unprintable(record.getMessage())}"
