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
from defrag.report.text import format_report, format_summary
from defrag.support.errors import DefragError, escape_unprintable, log, redact_url

Result = TypeVar("Result")

#: Shells report this status for a program that Ctrl-C has stopped.
_INTERRUPTED_STATUS = 130
#: These flags take every value up to the next flag. Otherwise, of the files that a shell's glob puts
#: after --decontaminate, all but the first would be taken for inputs and trained on.
_FLAGS_WITH_MANY_VALUES = ("--decontaminate", "--share")
#: `defrag --help` lists the commands in this order, which is the order in which a user needs them.
_COMMAND_ORDER = (
    "compare",
    "pack",
    "verify",
    "show",
    "report",
    "export",
    "shuffle",
    "trace",
    "remove",
    "trial",
    "warm",
)


class _StrictGroup(click.Group):
    """A group whose commands never ignore a flag's value, and never mistake one for an input."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return sorted(self.commands, key=_COMMAND_ORDER.index)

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
            message = f"{flag.opts[-1]} takes one value, but is given {count} times. Give it once."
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
    """Pack language-model training data into chunks that are related, whole and full.

    A chunk is one training sequence of a fixed length. defrag fills each chunk with documents on the
    same topic, cuts only the documents that are longer than a chunk, and leaves little padding.

    To start, measure what that would gain on your corpus, pack it, and check the result:

    \b
        defrag compare corpus.jsonl --tokenizer gpt2 --chunk-size 2048
        defrag pack corpus.jsonl -o packed --tokenizer gpt2 --chunk-size 2048
        defrag verify packed corpus.jsonl

    Run `defrag COMMAND --help` for a command's options.
    """


def _print_result(result: Result, as_json: bool, format_text: Callable[[Result], str]) -> None:
    """Print a command's result as JSON, or as the text that `format_text` makes of it."""
    if as_json:
        click.echo(json.dumps(result, indent=2))
    else:
        click.echo(format_text(result))


def _mention_written_files(*paths: str | None) -> None:
    """Say which of a command's optional files were written. Standard output keeps only the result."""
    for path in filter(None, paths):
        log.info("Wrote %s.", redact_url(path))


def _print_summary(packed: "defrag.PackedFolder", as_json: bool) -> None:
    """Print a short summary of a folder that was just written, or its whole report as JSON."""
    # A path that is a string is a URL, which may hold a password.
    output = redact_url(packed.path) if isinstance(packed.path, str) else str(packed.path)
    _print_result(packed.report(), as_json, lambda report: format_summary(report, output))


def _as_paths(inputs: Iterable[str]) -> list[PathString]:
    """Mark the inputs as paths, since the API takes a list of plain strings for a list of texts."""
    return [PathString(name) for name in inputs]


def _is_on_command_line(name: str) -> bool:
    """Return whether the user gave this parameter of the running command, even as its default."""
    return click.get_current_context().get_parameter_source(name) is ParameterSource.COMMANDLINE


# Packing


# click does not require the inputs, the output or the chunk size, because a recipe may give them.
@commands.command(
    cls=flags.SectionedCommand,
    sections={
        "Everyday options": [
            "output",
            "tokenizer",
            "chunk_size",
            "text_field",
            "dedupe",
            "validation",
            "dry_run",
            "overwrite",
        ],
        "Choosing the method": ["strategy", "retriever", "seed"],
        "Using a recipe": ["config"],
    },
)
@flags.shared_flag(
    "--output",
    "-o",
    metavar="DIR",
    usage="It becomes a packed folder, and may be a URL such as s3://bucket/packed. It is "
    "required.",
)
@click.argument("inputs", nargs=-1, metavar="INPUT...")
@flags.tokenizer_flag
@flags.shared_flag("--chunk-size", type=int, metavar="N", usage="It is required.")
@flags.option_flags(PackOptions)
@flags.shared_flag(
    "--config",
    metavar="FILE",
    usage="The recipe may supply the required arguments, and flags on the command line override "
    "it.",
)
@click.option(
    "--dry-run",
    is_flag=True,
    help="Write nothing, and only estimate the tokens, disk space and time from a sample. This "
    "needs no --output.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def pack(config: str | None, dry_run: bool, as_json: bool, **arguments: Any) -> None:
    """Pack documents into chunks, and write them to a folder.

    A chunk is one training sequence of a fixed length. By default, related documents share a chunk,
    and only a document that is longer than a chunk is cut. Each INPUT is a file (such as JSON lines,
    Parquet or text), a glob, a folder, or a folder that defrag packed earlier.

    Example:

    \b
        defrag pack corpus.jsonl -o packed --tokenizer gpt2 --chunk-size 2048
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

        _print_summary(pack_inputs(**arguments), as_json)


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
    """Compile defrag's inner loops ahead of the first run.

    defrag otherwise compiles them with numba when they are first needed, which delays that run. Use
    this command when you build a container image. It prints the folder that holds the compiled code.
    """
    click.echo(defrag.warm())


# Looking into a packed folder


@commands.command()
@click.argument("folder", metavar="DIR")
@flags.shared_flag(
    "--html",
    metavar="FILE",
    usage="The page has plots and sample chunks, so it quotes text from your corpus.",
)
@click.option(
    "--recipe",
    is_flag=True,
    help="Instead of the report, print a TOML recipe from which `defrag pack --config` makes this "
    "folder again.",
)
@click.option(
    "--card",
    is_flag=True,
    help="Instead of the report, print a dataset card in Markdown for the Hugging Face Hub.",
)
@flags.overwrite_flag
@flags.json_flag
def report(
    folder: str, html: str | None, recipe: bool, card: bool, overwrite: bool, as_json: bool
) -> None:
    """Print the full report on a packed folder.

    DIR is a folder that `defrag pack` wrote. The report sets its figures beside those of random
    packing, which shuffles, concatenates and cuts the same documents.

    Example:

    \b
        defrag report packed --html report.html
    """
    if sum([recipe, card, as_json]) > 1:
        raise click.UsageError(
            "Only one output can be printed, so give one of --recipe, --card and --json."
        )
    packed = defrag.PackedFolder(folder)
    if html:
        packed.write_page(html, overwrite=overwrite)
    if recipe:
        click.echo(packed.recipe(), nl=False)
    elif card:
        click.echo(packed.card(), nl=False)
    else:
        _print_result(packed.report(), as_json, format_report)
    _mention_written_files(html)


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("chunk", type=int, required=False)
@click.option(
    "--largest",
    type=int,
    metavar="N",
    help="Show the N chunks that have the largest groups of related documents.",
)
@click.option(
    "--weakest",
    type=int,
    metavar="N",
    help="Show the N chunks whose grouped documents are least related to each other.",
)
@click.option("--random", type=int, metavar="N", help="Show N chunks that are drawn at random.")
@flags.shared_flag(
    "--seed", default=0, metavar="N", usage="Here it decides which chunks --random draws."
)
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
    """Show the documents in a chunk, and why they are together.

    DIR is a packed folder, and CHUNK is a chunk's number, counted from 0. By default, the chunk with
    the largest group of related documents is shown.

    Examples:

    \b
        defrag show packed 12
        defrag show packed --random 3
    """
    packed = defrag.PackedFolder(folder)
    if sum(value is not None for value in (chunk, largest, weakest, random)) > 1:
        raise click.UsageError(
            "The chunks can be chosen in only one way, so give one of CHUNK, --largest, --weakest "
            "and --random."
        )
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
        _print_result(spans, as_json, lambda _: tables.format_chunks(spans, packed.chunk_size))
    else:
        click.echo("This chunk holds only padding, because its documents have been removed.")


@commands.command()
@click.argument("folder", metavar="DIR")
@flags.shared_flag(
    "--id",
    "ids",
    multiple=True,
    metavar="ID",
)
@flags.shared_flag(
    "--doc",
    "docs",
    multiple=True,
    type=int,
    metavar="N",
)
@click.option(
    "--chunk",
    "chunks",
    multiple=True,
    type=int,
    metavar="N",
    help="Select the chunk that has this number, counted from 0.",
)
@flags.json_flag
def trace(
    folder: str, ids: tuple[str, ...], docs: tuple[int, ...], chunks: tuple[int, ...], as_json: bool
) -> None:
    """Find a document's chunks, or a chunk's source records.

    DIR is a packed folder. Give one of --id, --doc and --chunk, and repeat that flag to trace several.
    For a document that was dropped, the reason is shown.

    Example:

    \b
        defrag trace packed --chunk 12
    """
    packed = defrag.PackedFolder(folder)
    spans = packed.trace(id=ids or None, doc=docs or None, chunk=chunks or None)
    dropped = packed.left_out(id=ids, doc=docs)
    _print_result([*spans, *dropped], as_json, lambda _: tables.format_trace(spans, dropped))


@commands.command()
@click.argument("folder", metavar="DIR")
@click.argument("inputs", nargs=-1, metavar="[INPUT...]")
@flags.shared_flag(
    "--config", metavar="FILE", usage="Here only its inputs are used, in place of INPUT."
)
@click.option(
    "--independent",
    is_flag=True,
    help="Tokenize all inputs again with the Hugging Face 'tokenizers' library. By default, it "
    "checks only a sample. This fully audits the faster tokenizer that `defrag pack` uses, and can "
    "take ten times as long.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.shared_flag(
    "--work",
    metavar="DIR",
    usage="The default is a temporary folder or, on a cluster, a folder beside the packed one.",
)
@flags.json_flag
def verify(
    folder: str, inputs: tuple[str, ...], config: str | None, as_json: bool, **arguments: Any
) -> None:
    """Check that a packed folder is complete and undamaged.

    DIR is a packed folder. Its files are checked against their checksums, and its token counts must
    add up. If you also name each INPUT that it was packed from, every token is checked against them.

    Example:

    \b
        defrag verify packed corpus.jsonl
    """
    if config:
        recipe = defrag.read_recipe(config)
        tables_of_inputs = [recipe, *recipe.get("sources", ())]
        named = tuple(path for table in tables_of_inputs for path in table.get("inputs", ()))
        if inputs or not named:
            raise click.UsageError(
                "The inputs must come from one place. Either name them on the command line, or pass "
                "--config with a recipe that names them."
            )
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
    metavar="NAME",
    help="Write the output in this format, which is the one that your trainer reads. "
    + flags.list_choices(get_args(ExportFormatName)),
)
@flags.shared_flag(
    "--output",
    "-o",
    required=True,
    metavar="PATH",
    usage="Depending on the format, it is a folder or a prefix for file names.",
)
@flags.shared_flag(
    "--attention",
    type=click.Choice(ATTENTION),
    usage="The default is 'group', or 'document' for fine-tuning data. The trainers that read "
    "'megatron', 'nanotron' and 'bin' stop attention at each end-of-sequence token (EOS). "
    "To keep groups for them, pass 'group' explicitly, which replaces each EOS inside a "
    "group by the --separator token.",
)
@click.option(
    "--separator",
    metavar="TOKEN",
    help="With --attention group, replace each EOS inside a group by this token, given as its text "
    "or its id. The default is the tokenizer's token for a blank line.",
)
@flags.shared_flag(
    "--budget",
    metavar="SIZE",
    usage="Give a number of tokens, such as 2B for two billion, or a number of chunks, such as "
    "500chunks.",
)
@click.option(
    "--per-source",
    is_flag=True,
    help="Write a separate output for each folder that `defrag shuffle` blended, or for each "
    "value of the field that `defrag pack --within` named.",
)
@click.option(
    "--batch-size",
    type=int,
    metavar="N",
    help="In the formats 'sorted' and 'pt-batches', put N rows in a batch. The default is 8 for "
    "'sorted', and 1024 for 'pt-batches'.",
)
@flags.shared_flag(
    "--seed",
    type=int,
    metavar="N",
    usage="Here it decides the sample of --budget, the sorting and the masking, and the default "
    "is 0. It does not choose validation data, which only `defrag pack --validation` does.",
)
@click.option(
    "--mask-token",
    metavar="TOKEN",
    help="In the format 'masked', which is for masked language models, use this mask token, given "
    "as its text or its id.",
)
@click.option(
    "--mask-p",
    type=float,
    metavar="P",
    help="In the format 'masked', mask a token with this probability. The default is 0.12.",
)
@click.option(
    "--random-p",
    type=float,
    metavar="P",
    help="In the format 'masked', replace a token by a random one with this probability. The "
    "default is 0.015.",
)
@click.option(
    "--keep-p",
    type=float,
    metavar="P",
    help="In the format 'masked', leave a token unchanged but still train on it with this "
    "probability. The default is 0.015.",
)
@click.option(
    "--longalign-length",
    type=int,
    metavar="N",
    help="For the format 'longalign', confirm that you have set max_length_tmp to N in "
    "LongAlign's loader. The chunks must have that length. The default is 32768.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def export(folder: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Convert a packed folder to the format that a trainer reads.

    DIR is a packed folder. If it was packed with --validation, its validation folder is exported too.

    This example writes data/corpus.bin and data/corpus.idx for Megatron:

    \b
        defrag export packed --format megatron -o data/corpus --attention group
    """
    # A flag that was not given is left out, so that the API's own default applies.
    given_arguments = {name: value for name, value in arguments.items() if value is not None}
    result = defrag.export(folder, output, **given_arguments)
    _print_result(result, as_json, tables.format_export)


@commands.command()
@click.argument("folders", nargs=-1, required=True, metavar="DIR...")
@flags.shared_flag(
    "--output", "-o", required=True, metavar="DIR", usage="It becomes a new packed folder."
)
@click.option(
    "--weights",
    metavar="A,B",
    help="Blend the folders' chunks in these proportions, such as 3,1, with one number for each "
    "folder. By default, every chunk is used once.",
)
@click.option(
    "--exhausted",
    type=click.Choice(get_args(Exhausted)),
    help="With --weights, say what to do when a folder runs out of chunks: 'stop' there, 'repeat' "
    "that folder, or 'reweigh' the others and go on without it.",
)
@flags.shared_flag(
    "--seed", default=0, metavar="N", usage="Here it decides the new order of the chunks."
)
@click.option(
    "--shard-chunks",
    type=int,
    metavar="N",
    help="Put N chunks in each shard. Shards are the files in which a packed folder stores its "
    "chunks.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def shuffle(folders: tuple[str, ...], weights: str | None, as_json: bool, **arguments: Any) -> None:
    """Shuffle a packed folder again, or blend several into one.

    Each DIR is a packed folder. The chunks keep their contents, and are written in a new order.

    Examples:

    \b
        defrag shuffle packed -o reshuffled --seed 1
        defrag shuffle web books -o blend --weights 3,1 --exhausted repeat
    """
    if weights is not None:
        arguments["weights"] = _parse_weights(weights)
    _print_summary(defrag.shuffle(folders, **arguments), as_json)


def _parse_weights(weights: str) -> list[float]:
    """Turn "3,1" into [3.0, 1.0]. The API checks how many there are, and their range."""
    try:
        return [float(weight) for weight in weights.split(",")]
    except ValueError as error:
        raise click.UsageError(
            f"--weights must be numbers with commas between them, such as 3,1, not {weights!r}."
        ) from error


@commands.command()
@click.argument("folder", metavar="DIR")
@flags.shared_flag(
    "--output",
    "-o",
    required=True,
    metavar="DIR",
    usage="It becomes a new packed folder. With --overwrite, it may be DIR itself.",
)
@click.option(
    "--ids",
    "id_files",
    multiple=True,
    metavar="FILE",
    help="Select the documents whose ids this file lists, one on each line. Pass '-' to read them "
    "from standard input.",
)
@flags.shared_flag(
    "--id",
    "ids",
    multiple=True,
    metavar="ID",
)
@flags.shared_flag(
    "--doc",
    "docs",
    multiple=True,
    type=int,
    metavar="N",
)
@flags.shared_flag(
    "--decontaminate",
    multiple=True,
    metavar="FILE...",
)
@flags.shared_flag(
    "--question-field",
    multiple=True,
    metavar="FIELD",
    usage="Common names such as 'question' and 'prompt' are found without it.",
)
@click.option(
    "--keep-copies",
    is_flag=True,
    help="Keep the documents that have the same text as a removed one, but another id. By "
    "default, they are removed too.",
)
@flags.workers_flag
@flags.scheduler_flag
@flags.work_flag
@flags.overwrite_flag
@flags.json_flag
def remove(folder: str, output: str, as_json: bool, **arguments: Any) -> None:
    """Remove documents and their exact copies from a packed folder.

    DIR is a packed folder. Select the documents to remove with --id, --ids, --doc or --decontaminate,
    which you can repeat and combine. Every chunk keeps its number, so a training run can resume on
    the result.

    Example:

    \b
        defrag remove packed -o cleaned --ids takedowns.txt
    """
    result = defrag.remove(folder, output, **arguments)
    _print_result(result, as_json, tables.format_removal)


# Experiments


@commands.command(
    cls=flags.SectionedCommand,
    sections={
        "Everyday options": [
            "tokenizer",
            "chunk_size",
            "text_field",
            "retrievers",
            "strategies",
            "topic_field",
            "link_field",
            "details",
        ],
        "Designing the comparison": ["sample", "seeds", "seed", "sweep", "with_links", "score_all"],
        "Measuring with a pretrained model": ["model", "model_documents", "attention"],
        "Saving the result": ["html", "csv", "plot", "overwrite"],
    },
)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@flags.tokenizer_flag
@flags.shared_flag(
    "--chunk-size", type=int, metavar="N", usage="It is required, unless --sweep varies it."
)
@flags.option_flags(CompareOptions)
@flags.shared_flag(
    "--strategy",
    "strategies",
    multiple=True,
    default=["related"],
    callback=flags.split_at_commas,
    metavar="A,B",
    usage="Here you can list several, such as related,path,chain. The baselines 'random' and "
    "'best-fit' always run too.",
)
@flags.shared_flag(
    "--retriever",
    "retrievers",
    multiple=True,
    default=["bm25"],
    metavar="A,B",
    usage="Here you can list several, such as bm25,dense,hybrid, and each runs with every "
    "strategy that uses a retriever. To give one a name and options of its own, write "
    "NAME=RETRIEVER,OPTION=VALUE, as in lsa=dense,embeddings=lsa.npy.",
)
@flags.shared_flag("--seeds", default=1, metavar="N", usage="All runs use the same sample.")
@click.option(
    "--sweep",
    metavar="OPTION=A,B",
    help="Run all configurations once for each value of one option, as in chunk-size=1024,8192.",
)
@flags.shared_flag("--sample", default="100k", metavar="N", usage="They are held in memory.")
@click.option(
    "--score-all",
    is_flag=True,
    help="Measure the cache gain on the whole sample, instead of estimating it from two million "
    "tokens. The cache gain is a diagnostic: the bits per token that a simple model saves by "
    "remembering the tokens in its context.",
)
@click.option(
    "--topic-field",
    metavar="FIELD",
    help="Read each document's topics from this field, and measure how often a document is packed "
    "with another on the same topic.",
)
@flags.shared_flag(
    "--link-field",
    metavar="FIELD",
    usage="Here the links only measure how often a document is packed with one that it links to. "
    "Add --with-links to pack by them too.",
)
@click.option(
    "--with-links",
    is_flag=True,
    help="Run each configuration a second time, and let that run use the links of --link-field "
    "for packing.",
)
@flags.shared_flag(
    "--model",
    metavar="NAME",
    usage="Here it measures how much each packing lowers the model's loss. This needs the 'torch' "
    "extra, and the model's own --tokenizer.",
)
@click.option(
    "--model-documents",
    default=100,
    metavar="N",
    help="With --model, measure the loss on N documents.",
)
@flags.shared_flag(
    "--attention",
    multiple=True,
    default=["chunk,group,document"],
    callback=flags.split_at_commas,
    metavar="A,B",
    usage="Here you can list several, and --model reads each packing once with each.",
)
@flags.shared_flag(
    "--html",
    metavar="FILE",
    usage="The page has sample chunks, so it quotes text from your corpus.",
)
@click.option(
    "--csv",
    metavar="FILE",
    help="Also write the figures to this CSV file, with their confidence intervals and the "
    "settings.",
)
@click.option(
    "--plot",
    metavar="FILE",
    help="Also plot the measure that decides the winner, and write the plot to this SVG file.",
)
@click.option("--details", is_flag=True, help="Also print the diagnostics behind the main table.")
@flags.workers_flag
@flags.overwrite_flag
@flags.json_flag
def compare(
    inputs: tuple[str, ...], sweep: str | None, details: bool, as_json: bool, **arguments: Any
) -> None:
    """Measure what related packing would gain on your corpus.

    It packs a sample in several configurations, each a strategy with a retriever, and prints their
    figures and the flags that give `defrag pack` the best one. It writes no packed folder. Each INPUT
    is a file, a glob, a folder or a packed folder.

    Example:

    \b
        defrag compare corpus.jsonl --tokenizer gpt2 --chunk-size 2048
    """
    # This is imported here so that the other commands load nothing of the experiments.
    from defrag.experiments.text import format_comparison

    if sweep is not None:
        arguments["sweep"] = _parse_sweep(sweep)
    # A sweep of the buffer's size chooses the routing itself, unless the user has chosen it.
    if not _is_on_command_line("routing"):
        del arguments["routing"]
    result = defrag.compare(_as_paths(inputs), **arguments)
    _print_result(result, as_json, lambda _: format_comparison(result, details=details))
    _mention_written_files(arguments["html"], arguments["csv"], arguments["plot"])


def _parse_sweep(sweep: str) -> dict[str, list[str]]:
    """Turn "fill=0.9,0.99" into {"fill": ["0.9", "0.99"]}. The API checks the name and the values."""
    option_name, _, listed_values = sweep.partition("=")
    values = [value.strip() for value in listed_values.split(",") if value.strip()]
    return {option_name.strip(): values}


@commands.command(
    cls=flags.SectionedCommand,
    sections={
        "Everyday options": ["chunk_size", "minutes", "output", "text_field", "tokenizer", "model"],
        "Choosing the method": ["strategy", "retriever", "attention"],
        "Training and scoring": [
            "tokens",
            "step_tokens",
            "learning_rate",
            "device",
            "sample",
            "seeds",
            "seed",
            "relatives",
        ],
        "Options for the pack command that the trial recommends": [
            "validation",
            "validation_by",
            "validation_copies",
            "pad_id",
            "keep_field",
        ],
    },
)
@click.argument("inputs", nargs=-1, required=True, metavar="INPUT...")
@flags.shared_flag(
    "--tokenizer",
    metavar="NAME",
    usage="Here it is needed only to read token ids and conversations. For plain text, the trial "
    "trains a small BPE tokenizer of its own.",
)
@flags.shared_flag(
    "--model",
    metavar="NAME",
    usage="Here the trial continues its training, with the model's own tokenizer. By default, "
    "small models are trained from scratch.",
)
@flags.shared_flag(
    "--chunk-size",
    required=True,
    type=int,
    metavar="N",
    usage="Here the tokens are those of the models that are trained.",
)
@flags.option_flags(TrialOptions)
@flags.shared_flag(
    "--output",
    "-o",
    default="defrag-trial",
    metavar="DIR",
    usage="It becomes a folder with the plot and the finished runs, from which the same command "
    "resumes.",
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
    help="Train each model on N tokens in all, such as 5M, however long that takes. The tokens of "
    "every epoch count.",
)
@click.option(
    "--step-tokens",
    metavar="N",
    help="Take an optimizer step after every N tokens, such as 500k, and accumulate gradients if "
    "they do not fit in one batch. By default, N is chosen to suit the length of the run.",
)
@click.option(
    "--learning-rate",
    type=float,
    metavar="RATE",
    help="Let the learning rate peak at this value. The default is 1e-4 for a pretrained --model, "
    "and otherwise follows from the model's width.",
)
@flags.shared_flag(
    "--attention",
    multiple=True,
    default=["group,chunk"],
    callback=flags.split_at_commas,
    metavar="A,B",
    usage="Here you can list several, and a model is trained on your packing with each.",
)
@flags.shared_flag(
    "--seeds",
    default=3,
    metavar="N",
    usage="A seed changes both the model and the packing, and at least two are needed.",
)
@click.option(
    "--relatives",
    metavar="FIELD",
    help="Use this field to find the related document that a model reads before each held-out "
    "text is scored. The field lists the ids of related documents, or holds a value that "
    "they share. By default, BM25 finds them.",
)
@flags.shared_flag(
    "--sample", default="100k", metavar="N", usage="The models' data is chosen from those."
)
@click.option(
    "--device",
    metavar="NAME",
    help="Train on this device, such as cpu or cuda:1. The default is a GPU, if there is one.",
)
@flags.workers_flag
@flags.json_flag
def trial(inputs: tuple[str, ...], as_json: bool, **arguments: Any) -> None:
    """Train small models to test whether your packing helps.

    It trains the same model on the packing that your options describe and on baseline packings, and
    compares their losses on held-out text. It needs the 'torch' extra. Each INPUT is a file, a glob, a
    folder or a packed folder. To filter, deduplicate or mix the data, run `defrag pack` first, and
    name its folder as the input.

    Example:

    \b
        defrag trial corpus.jsonl --chunk-size 1024 --minutes 60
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
        log.error("The run was interrupted. If it was a `pack`, the same command will resume it.")
        return _INTERRUPTED_STATUS
    except DefragError as error:
        log.error("error: %s", error)
        return 1
    except OSError as error:
        if error.filename and error.strerror:
            log.error("error: %s: %s.", error.filename, error.strerror)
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
