"""`pack`: from inputs to a packed folder."""

from concurrent.futures import Executor
from functools import partial
from typing import Unpack

from defrag.folder.lineage import (
    paired,
    refuse_forgetting,
    refuse_lone_sides,
    removals_of,
    replaced_at,
    unread_validation,
)
from defrag.folder.manifest import recipe_of_run
from defrag.folder.output import output_folder
from defrag.options import PackOptions, Settings, StrPath, described
from defrag.packed_folder import PackedFolder
from defrag.plan.planner import Packer
from defrag.read.inputs import (
    Inputs,
    announce,
    as_paths,
    entries_of,
    find_sources,
    packed_inputs,
    refuse_unused,
)
from defrag.read.sources import bundled, decoded_size
from defrag.run.inheriting import inherit, refuse_missing
from defrag.run.job import Job, Setup, recipe_of
from defrag.run.stages import run_stages
from defrag.run.warming import compiling_beside
from defrag.select.decontamination import Evaluation
from defrag.support.errors import DefragError
from defrag.support.stores import is_same, public_name
from defrag.support.workers import start_workers
from defrag.tokenize.load import TokenizerSource, load_tokenizer


@described
def pack(
    inputs: Inputs,
    output: StrPath,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    overwrite: bool = False,
    work: StrPath | None = None,
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
    **options: Unpack[PackOptions],
) -> PackedFolder:
    """Pack documents into chunks of `chunk_size` tokens in the folder `output`, and open it.

    Args:
        inputs: A file, glob, folder or packed folder, a list of `Path`s, or any iterable of texts,
            records or ids.
        tokenizer: A Hugging Face name, a path, a tokenizer object, or "bytes". With a packed
            folder among the inputs, it is that folder's.
        overwrite: Replace an existing output, once the new one is finished.
        work: If the output is a URL, a folder on a disk for the work. By default in the cache.
        workers: Cores to use, or tasks that the executor runs at once. By default all cores.
        executor, scheduler: Run the tasks on this executor, or on the Dask cluster at this address.
        progress: Show progress on a terminal.
    """
    asked = Settings.of(chunk_size, options)
    with (
        start_workers(workers, executor, scheduler, progress) as threads,
        output_folder(output, overwrite, threads, work) as folder,
    ):
        named, replaced = packed_inputs(inputs), replaced_at(folder.path)
        pairs = paired(named)
        packed = [own for pair in pairs for own in pair]
        given = len(as_paths(inputs) or [inputs])
        if given > 1 and asked.options["validation"] != "none":
            refuse_lone_sides(pairs)
        heritage = inherit(asked, packed, len(named) < given)
        settings = heritage.settings
        refuse_forgetting(replaced, packed, removed := removals_of([*packed, *replaced]))
        unread = unread_validation(replaced, packed, settings)
        if replaced[1:] or (heritage.sides and not heritage.is_validation):
            folder.claim_validation()
        packer = Packer(settings, by_source=bool(heritage.sources))
        loaded = load_tokenizer(tokenizer, settings.options, packed)
        setup = Setup(packer, loaded, heritage)
        if (pad_id := setup.pad_id) >= 1 << 8 * loaded.dtype.itemsize:
            raise DefragError(f"--pad-id {pad_id} does not fit the tokens' type, {loaded.dtype}")
        refuse_missing(packed, setup.tokenizing.fields, heritage)
        packer.prepare()
        evaluation = Evaluation.read(
            settings.options["decontaminate"], settings.options["question_field"]
        )
        reading = loaded.reading(settings, folder.home)
        sources = find_sources(inputs, reading, folder.spool, True, workers=threads)
        refuse_unused(settings, inputs, sources)
        announce(sources, settings.options["text_field"], bool(settings.options["text_template"]))
        sources = bundled(sources)
        # A folder that holds only a choice of a file's records cannot stand for that file.
        entries = entries_of(sources, None if settings.chooses else reading.digest)
        recipe = recipe_of(setup, entries, removed, evaluation.digest if evaluation else "")
        if not folder.has_made(recipe, named):
            job = Job(setup, folder.begin(recipe))
            with (
                compiling_beside(packer, loaded.dtype.name, threads.count if threads.local else 1),
                threads.sized(partial(decoded_size, sources)) as pool,
            ):
                manifests = run_stages(job, sources, pool, unread, evaluation)
            is_in_place = any(is_same(own.path, old.path) for own in named for old in replaced)
            if (paths := as_paths(inputs)) and not (is_in_place or removed):
                names = [public_name(name) if "://" in name else name for name in paths]
                manifests[0]["recipe"] = recipe_of_run(names, tokenizer, asked)
            folder.publish(*manifests)
    return PackedFolder(output)
