"""`pack`: from inputs to a packed folder."""

from concurrent.futures import Executor
from pathlib import Path
from typing import Unpack

from .._documents.kept import refuse_taken
from .._documents.sides import Sides
from .._folder.manifest import validation_folder
from .._folder.output import output_folder
from .._folder.reader import StoredFolder
from .._options.described import described
from .._options.options import PackOptions, StrPath
from .._options.settings import Settings
from .._plan.packer import Packer
from .._read.bundles import bundled
from .._read.inputs import (
    Inputs,
    as_paths,
    find_sources,
    kept_fields,
    packed_inputs,
    warn_of_shared_names,
)
from .._read.packed import is_packed
from .._run.job import Folders, Job, recipe_of
from .._run.stages import run_stages
from .._run.warming import compiling_beside
from .._run.workers import cluster, start_workers
from .._support.errors import DefragError, flag_of, log
from .._tokenize.load import TokenizerSource, load_tokenizer
from .folder import PackedFolder


@described
def pack(
    inputs: Inputs,
    output: StrPath,
    *,
    tokenizer: TokenizerSource | None = None,
    chunk_size: int,
    overwrite: bool = False,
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
        workers: Cores to use, or tasks that the executor runs at once. By default all cores.
        executor, scheduler: Run the tasks on this executor, or on the Dask cluster at this address.
        progress: Show progress on a terminal.
    """
    settings = Settings.of(chunk_size, options)
    packer, sides = Packer.of(settings), Sides.of(settings)
    refuse_taken(settings.write["keep_field"])
    with (
        cluster(scheduler, executor, workers) as (executor, count),
        output_folder(Path(output), overwrite, bool(sides)) as folder,
    ):
        loaded = load_tokenizer(tokenizer, settings.tokenize, packed := packed_inputs(inputs))
        _check_packed(packed, len(as_paths(inputs) or ()), settings, packer, Path(output))
        if (pad_id := settings.pad_id(loaded.eos_id)) >= 1 << 8 * loaded.dtype.itemsize:
            raise DefragError(f"--pad-id {pad_id} does not fit the tokens' type, {loaded.dtype}")
        packer.prepare()
        reading = loaded.reading(settings.read, settings.chunk_size)
        sources = find_sources(inputs, reading, folder.spool, folder.path)
        warn_of_shared_names(sources, packer.fields)
        sources = bundled(sources)
        if work := folder.begin(recipe := recipe_of(settings, packer, loaded, sources)):
            tokens, buffers, plans = map(work.with_name, recipe["stages"])
            job = Job(
                Folders(tokens, buffers, plans, work), settings, loaded, packer, kept_fields(packed)
            )
            size = sum(source.size for source in sources)
            with (
                compiling_beside(packer, loaded.dtype.name, 1 if executor else count),
                start_workers(count, executor, size, job.stop, progress) as pool,
            ):
                manifests = run_stages(job, recipe, sources, pool)
            folder.publish(*manifests)
    if not sides and not packed and is_packed(str(beside := validation_folder(Path(output)))):
        log.warning("%s is from an earlier run, and may overlap the new training data", beside)
    return PackedFolder(output)


def _check_packed(
    folders: list[StoredFolder], inputs: int, settings: Settings, packer: Packer, output: Path
) -> None:
    """What would go wrong in silence with packed folders among the inputs."""
    for name in ("id_field", "text_field", "text_template") if inputs == len(folders) > 0 else ():
        if settings.tokenize.get(name):
            raise DefragError(f"{flag_of(name)} has no effect on a packed folder's documents")
    sides, named = Sides.of(settings), {folder.location.resolve() for folder in folders}
    for folder in folders:
        known = {name.lower() for name in ("id", *folder.manifest.get("fields", ()))}
        for name in dict.fromkeys(filter(None, [*packer.fields, sides.field if sides else None])):
            if not {name.lower(), name.lower().partition(".")[0]} & known:
                problem = f"{folder.path} has no field {name!r}, only those of --keep-field"
                if inputs == 1 or (sides and sides.field == name):
                    raise DefragError(problem)
                log.warning("%s", problem)
        beside = validation_folder(folder.location).resolve()
        if sides and "split" in folder.manifest and beside.exists() and beside not in named:
            problem = f"the documents that {folder.path} held out are in {beside}: name that as an input too"
            if beside == validation_folder(output).resolve():
                raise DefragError(problem)
            log.warning("%s", problem)
