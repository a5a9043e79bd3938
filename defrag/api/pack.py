"""`pack` checks its arguments, settles what the run inherits, and starts the pipeline."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Literal, Unpack

import numpy as np

from defrag.api.warm import compile_planner_in_background
from defrag.folder.lineage import folders_replaced_at
from defrag.folder.manifest import build_recipe, is_packed
from defrag.folder.output import Output, open_output
from defrag.inheritance import RunSettings, check_packed_inputs_have, inherit_for_output
from defrag.options import AdvancedPackOptions, StrategyName, StrPath
from defrag.packed_folder import PackedFolder
from defrag.pipeline import Components, build_components, run_pipeline
from defrag.plan.annealing import run_sweeps
from defrag.plan.planner import Packer
from defrag.read.inputs import Inputs, as_paths, open_packed_inputs
from defrag.settings import Settings, document_options_and_result
from defrag.support.errors import DefragError
from defrag.support.files import is_same_location
from defrag.support.workers import Workers, start_workers
from defrag.tokenize.tokenizer import TokenizerSource, load_tokenizer
from retrievers.kernels import needs_compiling

if TYPE_CHECKING:
    from retrievers import Retriever

_VALIDATION_OPTIONS = ("validation", "validation_by", "validation_copies")


@document_options_and_result
def pack(
    inputs: Inputs | None = None,
    output: StrPath | None = None,
    *,
    sources: Sequence[Mapping[str, Any]] | None = None,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    text_field: str | None = None,
    strategy: StrategyName = "related",
    retriever: "str | Retriever" = "bm25",
    dedupe: Literal["exact", "near"] | None = None,
    validation: str | float | None = None,
    seed: int = 0,
    memory: str | int = "2GB",
    overwrite: bool = False,
    work: StrPath | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Unpack[AdvancedPackOptions],
) -> PackedFolder:
    """Pack documents into chunks of `chunk_size` tokens, write them to a folder, and return it.

    Args:
        inputs: What to pack. This is a file, a glob, a folder or a packed folder; a list of `Path`s
            and of URLs in object stores; or any iterable of texts, records or lists of token ids.
        output: The folder to write, or its URL in an object store.
        sources: Use this in place of `inputs` to mix several sources. Each is a dictionary with a
            "name", its "inputs" as paths, globs or URLs, an optional "share" of the tokens, and any
            options for reading, tokenizing, filtering and grouping that apply to it alone. The
            options that you pass to `pack` itself are the defaults for every source.
        tokenizer: A Hugging Face name, a path, a tokenizer object, or "bytes". If an input is a
            packed folder, the default is that folder's tokenizer.
        chunk_size: The number of tokens in every chunk, which is the length of a training sequence.
        text_field: The field that holds each record's text or token ids. Name a nested field with
            dots, as in "data.text". By default the usual names, such as "text", are tried.
        strategy: How the chunks are filled. "related" puts related documents together and cuts only
            those longer than a chunk. "best-fit", "random", "pad", "chain" and "path" are baselines.
        retriever: What finds the related documents: "bm25", "dense", "hybrid", "rank-bm25", the
            name of a plug-in, "module:Class", or a retriever object.
        dedupe: Drop "exact" duplicates of an earlier document, or "near" duplicates too.
        validation: Hold out this share of the documents, such as "1%", in a folder named like the
            output with "-valid" added. With "none", the documents that a packed input held out
            become training data too.
        seed: The seed of every random choice.
        memory: The memory that each worker may use, such as "2GB". It sets the size of a buffer,
            which is the set of documents that are searched and packed together.
        overwrite: Replace an existing output, once the new one is finished.
        work: If the output is a URL, the local folder in which to build it before it is uploaded.
            The default is a folder in defrag's cache.
        workers: The number of cores to use, or of tasks that the executor runs at once. The default
            is all cores.
        executor: Run the tasks on this `concurrent.futures` executor.
        scheduler: Run the tasks on the Dask or Ray cluster at this address, such as
            "tcp://HOST:8786" for Dask, or "ray://HEAD:10001" or "auto" for Ray.
        progress: Show progress bars if standard error is a terminal.
    """
    everyday_options = {
        "text_field": text_field,
        "strategy": strategy,
        "retriever": retriever,
        "dedupe": dedupe,
        "validation": validation,
        "seed": seed,
        "memory": memory,
    }
    settings = Settings.from_options(chunk_size, {**everyday_options, **options})
    inputs, settings = settle_inputs(inputs, sources, settings)
    if output is None:
        raise TypeError("pack() needs the argument 'output', which is the folder to write.")
    with (
        start_workers(workers, executor, scheduler, progress) as pool,
        open_output(output, overwrite, pool, work) as folder,
        ExitStack() as helpers,
    ):
        run = settle_run(inputs, tokenizer, settings, folder, pool)
        parts = load_components(run, tokenizer)
        has_spare_core = pool.local and pool.count > 1
        if has_spare_core and strategy == "related" and needs_compiling(run_sweeps):
            helpers.enter_context(compile_planner_in_background(parts.tokenizer.dtype.name))
        run_pipeline(inputs, run, parts, folder, pool)
    return PackedFolder(output)


def settle_inputs(
    inputs: Inputs | None, sources: Sequence[Mapping[str, Any]] | None, settings: Settings
) -> tuple[Inputs, Settings]:
    """Return all inputs of a run, and its settings together with its named sources, if it has any."""
    if sources is None:
        if inputs is None:
            raise DefragError("There is nothing to pack. Pass either inputs or sources.")
        return inputs, settings
    if inputs is not None:
        raise DefragError(
            "There are both inputs and sources. Move those inputs into a source of their own."
        )
    from defrag.read.named_sources import add_sources

    settings = add_sources(settings, sources)
    return [path for source in settings.sources for path in source.inputs], settings


def settle_run(
    inputs: Inputs,
    tokenizer: TokenizerSource | None,
    settings: Settings,
    output: Output,
    workers: Workers,
) -> RunSettings:
    """Combine the user's settings with what the packed inputs and the replaced folder hand on."""
    named = open_packed_inputs(inputs)
    paths = as_paths(inputs)
    replaced = folders_replaced_at(output.path) if is_packed(output.path) else []
    run = RunSettings(settings, set_field=settings.options["keep_together"] or None)
    asks_for_validation = any(
        settings.options.get(name) is not None for name in _VALIDATION_OPTIONS
    )
    if named or replaced or asks_for_validation or settings.options["decontaminate"]:
        input_count = len(paths or [inputs])
        run = inherit_for_output(settings, named, input_count, replaced, output.spool, workers)

    makes_validation_folder = run.validation and not run.validation.holds_out_everything
    if makes_validation_folder or len(replaced) > 1:
        output.claim_validation()

    # A recipe must give the same folder again, which it cannot if the inputs will be gone.
    is_in_place = any(is_same_location(new.path, old.path) for new in named for old in replaced)
    if paths and not is_in_place and not run.removed:
        run = replace(run, recipe=build_recipe(paths, tokenizer, settings, output.path))
    return run


def load_components(run: RunSettings, tokenizer: TokenizerSource | None) -> Components:
    """Load the tokenizer and the retriever, so that a mistake shows before any input is read."""
    packer = Packer(run.settings, by_source=bool(run.blend_sources))
    loaded = load_tokenizer(tokenizer, run.settings.options, run.packed_inputs)
    parts = build_components(run, packer, loaded)
    pad_id = parts.chunk_format.pad_id
    if pad_id > np.iinfo(loaded.dtype).max:
        raise DefragError(
            f"--pad-id {pad_id} does not fit the type in which the tokens are stored, "
            f"{loaded.dtype}. Choose an id of at most {np.iinfo(loaded.dtype).max}."
        )
    if run.packed_inputs:
        check_packed_inputs_have(parts.block_tokenizer.fields, run)
    packer.prepare()
    return parts
