"""`shuffle`: put a packed folder's chunks in a new order and new shards, or blend several folders.

Chunks keep their content. They move by an external shuffle: tasks read the old shards and scatter
their spans, with the tokens, to one partition on disk for each new shard. Each partition is then
sorted and written as a shard.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Unpack, cast

import numpy as np
import pyarrow as pa

from defrag.batches.order import Blend
from defrag.documents.buffer import CONTENT_HASH, count_field_bytes, merge_field_types
from defrag.documents.exclusions import Exclusions
from defrag.documents.table import ledger_of_blend
from defrag.folder.lineage import (
    check_no_validation_left_over,
    collect_removals,
    describe_copy_job,
    folders_replaced_at,
    list_shared_evaluation_sets,
)
from defrag.folder.manifest import (
    EXCLUDED,
    LEFT_OUT,
    SET_ASIDE,
    TOKENIZER,
    BlendSource,
    FolderLayout,
    Manifest,
    PackRun,
    choose_format_version,
    count_shards,
    list_section_chunks,
    list_skipped_files,
)
from defrag.folder.output import STAGED, open_output
from defrag.folder.pieces import with_tokens
from defrag.folder.reader import StoredFolder, check_blendable
from defrag.folder.report import StoredReport, add_context_to_report, compute_figures
from defrag.folder.shards import (
    ADDED,
    FRAME_COLUMN,
    OPENING,
    Chunks,
    build_span_table,
    chunks_per_shard,
    get_content_hashes,
    get_count_column,
    min_chunks_per_shard,
    write_shard,
)
from defrag.folder.write import assemble_shard
from defrag.options import Exhausted, StrPath
from defrag.packed_folder import FolderLike, PackedFolder, open_complete_folder
from defrag.plan.spans import SPAN_DTYPE, Tally, sum_tallies
from defrag.recognition import check_can_be_combined, check_may_replace
from defrag.settings import document_options_and_result
from defrag.support.arrays import (
    Array,
    arrow_to_numpy,
    concatenate_ranges,
    get_text_column,
    numbers_to_arrow,
)
from defrag.support.errors import DefragError, check_value
from defrag.support.external_shuffle import (
    ExternalShuffle,
    Partition,
    ScatterFile,
    open_external_shuffle,
    split_for_scatter,
)
from defrag.support.files import Checksum, compute_digest
from defrag.support.workers import WorkerOptions, Workers, start_workers

# The columns of a spans file that come from the plan. The others describe the span's record.
_PLAN_COLUMNS = SPAN_DTYPE.names or ()


@document_options_and_result
def shuffle(
    folders: FolderLike | Sequence[FolderLike],
    output: StrPath,
    *,
    weights: Sequence[float] | None = None,
    exhausted: Exhausted | None = None,
    seed: int = 0,
    shard_chunks: int | None = None,
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[WorkerOptions],
) -> PackedFolder:
    """Shuffle a packed folder's chunks into new shards, or blend several folders into one.

    The chunks keep their content. The function returns the new folder.

    Args:
        folders: One packed folder, or a list of them to blend.
        output: The folder to write, or its URL in an object store.
        weights: Each folder's share of the chunks. By default every chunk is used once.
        exhausted: What happens when a weighted folder runs out of chunks. "stop" ends the blend,
            "repeat" starts that folder again, and "reweigh" goes on with the other folders. By
            default, weights that would leave chunks out are an error.
        seed: The seed of the shuffle.
        shard_chunks: The number of chunks in each shard, which is one set of the folder's files.
        overwrite: Replace an existing output.
        work: If the output is a URL, the local folder in which to build it, as for `pack`.
    """
    folder_list: Any = folders if isinstance(folders, list | tuple) else [folders]
    if exhausted not in (None, "stop") and weights is None:
        raise DefragError(
            "--exhausted has no effect without --weights. Add weights, or leave it out."
        )
    with (
        start_workers(**options) as threads,
        open_output(output, overwrite, threads, work) as destination,
    ):
        inputs = [open_complete_folder(folder) for folder in folder_list]
        _check_inputs(inputs)
        replaced = folders_replaced_at(destination.path)
        # `shuffle` writes one folder, so a validation folder beside the output would stay.
        check_no_validation_left_over(replaced[1:], inputs)

        blend = Blend(
            [list_section_chunks(folder.layout) for folder in inputs], weights, exhausted, seed
        )
        shard_size = _choose_shard_size(inputs, len(blend), requested=shard_chunks)
        if exhausted is None:
            exhausted = "stop" if weights is None else "reweigh"
        settings = {
            "seed": seed,
            "weights": blend.weights.tolist(),
            "shard_chunks": shard_size,
            "exhausted": exhausted,
        }

        job = describe_copy_job(inputs, settings)
        if not destination.has_made(job, inputs):
            manifest: Manifest = inputs[0].manifest | {
                # `remove` keeps a folder's job, and so must a shuffle of its result.
                "job": compute_digest(job | {"inherited": ""}),
                "shuffled": settings,
                "recipe": None,
                "chunks": len(blend),
                "chunks_per_shard": shard_size,
                "evaluation_sets": list_shared_evaluation_sets(inputs),
            }
            if any("section_chunks" in folder.layout for folder in inputs):
                manifest["section_chunks"] = blend.list_sections()
            _enter_kinds_of_document(manifest, inputs)
            removals = collect_removals([*inputs, *replaced])
            if removals:
                manifest["removed"] = removals
            (work_folder,) = destination.begin(job)
            approximate_bytes = 2 * len(blend) * inputs[0].chunk_size
            with threads.sized_for(lambda: approximate_bytes) as workers:
                input_exclusions = check_can_be_combined(inputs, destination.spool, workers)
                replaced_exclusions = check_may_replace(
                    replaced[:1], inputs, destination.spool, workers
                )
                manifest = _write_folder(inputs, blend, manifest, work_folder, workers)
            exclusions = Exclusions.union([input_exclusions, replaced_exclusions])
            if len(exclusions) > 0:
                manifest["files"][EXCLUDED] = exclusions.write(work_folder / STAGED / EXCLUDED)
            destination.publish(manifest)
    return PackedFolder(output)


def _check_inputs(inputs: list[StoredFolder]) -> None:
    """Raise DefragError unless these folders can be shuffled into one."""
    check_blendable(inputs, same_size=True)
    if len(inputs) > 1 and any(folder.is_blend for folder in inputs):
        raise DefragError(
            "One of the folders is a blend, which cannot be blended again. Name all of the "
            "original folders in one command instead."
        )
    if len({folder.layout["job"] for folder in inputs}) < len(inputs):
        raise DefragError(
            "One packed folder is named twice, perhaps as a copy. Name it once, and give it a "
            "larger weight instead."
        )


def _enter_kinds_of_document(manifest: Manifest, inputs: list[StoredFolder]) -> None:
    """Make a copy of the first input's manifest say if the inputs have frames, or both kinds of document."""
    if any(folder.layout.get("has_frames") for folder in inputs):
        manifest["has_frames"] = True
        manifest["format_version"] = choose_format_version(manifest)
    with_examples = [folder.layout for folder in inputs if folder.layout["has_targets"]]
    has_text_folder = len(with_examples) < len(inputs)
    if not with_examples:
        return
    if has_text_folder or any(layout.get("has_text_beside_examples") for layout in with_examples):
        manifest["has_targets"] = True
        manifest["has_text_beside_examples"] = True
        # Conversations that are added later must get the template of those that are there.
        chat = with_examples[0]["tokenizer"]["chat"]
        manifest["tokenizer"] = manifest["tokenizer"] | {"chat": chat}


def _choose_shard_size(inputs: list[StoredFolder], chunk_count: int, requested: int | None) -> int:
    """Return the number of chunks in each new shard: as `requested`, or what suits all inputs."""
    shard_size = requested
    if shard_size is None:
        shard_size = min(_estimate_shard_size(folder, chunk_count) for folder in inputs)
    smallest = min_chunks_per_shard(chunk_count)
    return int(check_value("shard_chunks", shard_size, kind=int, low=smallest))


def _estimate_shard_size(folder: StoredFolder, chunk_count: int) -> int:
    """Return the shard size that `pack` would choose for `chunk_count` chunks like the folder's."""
    span_count = folder.manifest["report"]["packed"]["fragments_per_chunk"]["mean"] * chunk_count
    first_shard = folder.shard(0)
    field_bytes = count_field_bytes(first_shard.table).sum() * chunk_count // len(first_shard)
    return chunks_per_shard(chunk_count, int(span_count), int(field_bytes), folder.chunk_size)


def _write_folder(
    inputs: list[StoredFolder],
    blend: Blend,
    manifest: Manifest,
    work_folder: Path,
    workers: Workers,
) -> Manifest:
    """Write the new folder's files to the staging folder, and return its complete manifest.

    `manifest` is that of the first input, with the new layout.
    """
    staging_folder = work_folder / STAGED
    checksums = _link_unchanged_files(inputs, staging_folder)
    # Tasks get only the layout, because a whole manifest is large.
    layout = cast(FolderLayout, {key: manifest.get(key) for key in FolderLayout.__annotations__})
    shard_count = count_shards(layout)

    shard_tallies = []
    with open_external_shuffle(
        work_folder / "partitions", shard_count, workers, in_sections=True
    ) as partitions:
        scatter_tasks = _plan_scatter_tasks(inputs, blend, layout, partitions, workers.count)
        scattered = workers.run("scattering", _FolderScatterer.scatter, scatter_tasks)
        partition_files = [result.partition_files for result in scattered]

        any_scatterer = scatter_tasks[0][0]
        write_tasks = [
            (layout, staging_folder, shard_number, any_scatterer)
            for shard_number in range(shard_count)
        ]
        for shard_checksums, shard_tally in partitions.map_partitions(
            workers, "writing", _write_partition, partition_files, write_tasks, "shard"
        ):
            checksums |= shard_checksums
            shard_tallies.append(shard_tally)

    manifest = manifest | {"files": checksums}
    if len(inputs) > 1:
        unique_tokens = sum(result.unique_tokens for result in scattered)
        manifest = _describe_blend(
            manifest, inputs, blend, sum_tallies(shard_tallies), unique_tokens
        )
        manifest["report"] = add_context_to_report(manifest, staging_folder.joinpath, workers)
    return manifest


def _link_unchanged_files(inputs: list[StoredFolder], staging_folder: Path) -> dict[str, Checksum]:
    """Link the files that do not depend on the chunks' order, and return their checksums.

    A blend gets only the tokenizer, because the lists of dropped records belong to one folder.
    """
    first = inputs[0]
    names = [TOKENIZER] if len(inputs) > 1 else [TOKENIZER, SET_ASIDE, LEFT_OUT]
    checksums = {}
    for name in names:
        if name in first.manifest["files"]:
            first.get_checked_path(name)
            first.link_file(name, staging_folder)
            checksums[name] = first.manifest["files"][name]
    return checksums


class _ScatterResult(NamedTuple):
    """What one scatter task did."""

    partition_files: list[ScatterFile]
    #: The tokens that it took from its folder, without counting repeats.
    unique_tokens: int


@dataclass(frozen=True)
class _FolderScatterer:
    """Sends the spans of one input folder, with their tokens, to their new shards' partitions.

    A blend may go through a small folder several times. Each time is called a pass.
    """

    folder: StoredFolder
    #: The folder's position among the inputs.
    source: int
    blend: Blend
    #: The number of chunks in a new shard.
    shard_size: int
    partitions: ExternalShuffle
    #: Whether several folders are blended. The next two attributes matter only then.
    is_blending: bool
    #: The blend's manifest lists the inputs of all its folders, and this folder's begin here.
    first_input: int
    #: The columns of the kept fields and grouping constraints of all the folders.
    field_columns: list[str]
    #: Whether any of the folders has content hashes, so that the output has them.
    with_hashes: bool
    #: Whether any of the folders has targets, so that the output has them.
    has_targets: bool
    #: Whether any of the folders has frames, so that the output has their columns.
    has_frames: bool

    def scatter(self, shard_numbers: range, passes: range) -> _ScatterResult:
        """Write what these passes take from these old shards to the partitions."""
        table, unique_tokens = self.collect_spans(shard_numbers, passes)
        new_shards = arrow_to_numpy(table["chunk"]) // self.shard_size
        task_name = f"{self.source}-{shard_numbers.start}-{passes.start}"
        return _ScatterResult(self.partitions.scatter(task_name, table, new_shards), unique_tokens)

    def collect_spans(self, shard_numbers: range, passes: range) -> tuple[pa.Table, int]:
        """Return the spans that these passes take from these old shards, and a count of tokens.

        The spans carry their tokens, have their new chunk numbers, and are sorted by those. The
        count leaves out repeats, so it is 0 unless `passes` begins with the first pass.
        """
        tables = []
        old_chunks = []
        unique_tokens = 0
        for shard_number in shard_numbers:
            shard = self.folder.shard(shard_number, with_hashes=True)
            # A chunk's row occurs once for each pass that takes it.
            chunk_rows, new_chunks = self.blend.find_positions(self.source, shard.numbers, passes)
            if passes.start == 0:
                unique_tokens += int(shard.token_counts[np.unique(chunk_rows)].sum())
            span_counts = np.diff(shard.starts)[chunk_rows]
            span_rows = concatenate_ranges(shard.starts[chunk_rows], span_counts)
            tables.append(self._renumber(shard, span_rows, np.repeat(new_chunks, span_counts)))
            old_chunks.append(np.repeat(shard.numbers[chunk_rows], span_counts))

        table = pa.concat_tables(tables)
        order = np.argsort(arrow_to_numpy(table["chunk"]), kind="stable")
        table = table.take(numbers_to_arrow(order))
        chunks = np.concatenate(old_chunks)[order]
        return with_tokens(table, self.folder, chunks, has_targets=self.has_targets), unique_tokens

    def _renumber(self, shard: Chunks, span_rows: Array, new_chunks: Array) -> pa.Table:
        """Return some rows of a shard's spans with new chunk numbers, in the output's columns."""
        plan = shard.plan()[span_rows]
        plan["chunk"] = new_chunks
        table = shard.table.take(numbers_to_arrow(span_rows))

        if self.is_blending:
            # All folders must give the same columns, so a field that this one lacks is null.
            columns = {
                "id": table["id"],
                "input": numbers_to_arrow(shard.column("input")[span_rows] + self.first_input),
                "line": table["line"],
                **{name: get_text_column(table, name) for name in self.field_columns},
                "source": numbers_to_arrow(np.full(len(table), self.source)),
            }
            if self.has_frames:
                columns[FRAME_COLUMN] = get_text_column(table, FRAME_COLUMN)
                for name in (ADDED, OPENING):
                    columns[name] = numbers_to_arrow(get_count_column(table, name))
        else:
            columns = {
                name: table[name] for name in table.column_names if name not in _PLAN_COLUMNS
            }
        if self.with_hashes:
            columns[CONTENT_HASH] = get_content_hashes(table)
        return build_span_table(plan, **columns)


def _plan_scatter_tasks(
    inputs: list[StoredFolder],
    blend: Blend,
    layout: FolderLayout,
    partitions: ExternalShuffle,
    worker_count: int,
) -> list[tuple[_FolderScatterer, range, range]]:
    """Divide the scattering into tasks that fit in memory: (scatterer, old shards, passes)."""
    field_columns = list(dict.fromkeys(f.column for folder in inputs for f in folder.fields))
    with_hashes = any(folder.has_hashes for folder in inputs)
    tasks = []
    first_input = 0
    for source, folder in enumerate(inputs):
        scatterer = _FolderScatterer(
            folder=folder,
            source=source,
            blend=blend,
            shard_size=layout["chunks_per_shard"],
            partitions=partitions,
            is_blending=len(inputs) > 1,
            first_input=first_input,
            field_columns=field_columns,
            with_hashes=with_hashes,
            has_targets=layout["has_targets"],
            has_frames=layout.get("has_frames", False),
        )
        first_input += len(folder.manifest["inputs"])

        # A small folder may be repeated many times, and one task then takes several passes.
        shard_bytes = folder.estimate_shard_bytes()
        pass_count = max(math.ceil(blend.counts[source] / len(folder)), 1)
        for passes in split_for_scatter([sum(shard_bytes)] * pass_count):
            for shard_numbers in split_for_scatter(
                np.array(shard_bytes) * len(passes), worker_count
            ):
                tasks.append((scatterer, shard_numbers, passes))
    return tasks


def _write_partition(
    layout: FolderLayout,
    staging_folder: Path,
    shard_number: int,
    any_scatterer: _FolderScatterer,
    partition: Partition,
) -> tuple[dict[str, Checksum], Tally]:
    """Write one partition as a shard, and return the checksums of its files and its tally."""
    table = partition.table()
    if table is None:
        # `remove` emptied all of this shard's chunks. Taking no passes gives an empty table that
        # has the right columns.
        table, _ = any_scatterer.collect_spans(shard_numbers=range(1), passes=range(0))
    chunks = assemble_shard(table, layout, shard_number)
    checksums = write_shard(staging_folder, shard_number, chunks)
    return checksums, chunks.tally(layout["chunk_size"])


def _describe_blend(
    manifest: Manifest, inputs: list[StoredFolder], blend: Blend, counts: Tally, unique_tokens: int
) -> Manifest:
    """Return the manifest of a blend, given one that still describes only its first input.

    `counts` is the tally of the new shards, and `unique_tokens` counts their tokens without repeats.
    """
    input_manifests = [folder.manifest for folder in inputs]
    shares = blend.shares([str(folder.path) for folder in inputs])
    sources = []
    for share, input_manifest in zip(shares, input_manifests, strict=True):
        run_keys = [key for key in PackRun.__annotations__ if key in input_manifest]
        run = {key: input_manifest.get(key) for key in run_keys}
        sources.append(cast(BlendSource, {**share, **run}))

    was_retrieved = any(m["report"]["retriever"] for m in input_manifests)
    figures = compute_figures(counts, manifest["chunk_size"], was_retrieved=was_retrieved)
    figures |= {"needless_cuts": None, "near_duplicates": None, "near_duplicates_kept_apart": None}
    note = (
        "Source {} is {folder}. Its requested share was {asked:.1%}, and it got {actual:.1%} of the "
        "chunks, in {passes:.2f} passes over the folder."
    )
    report = StoredReport(
        strategy="blend",
        retriever=None,
        chunk_size=manifest["chunk_size"],
        packed=figures,
        random=None,
        notes=[note.format(source, **share) for source, share in enumerate(shares)],
    )

    ledgers = [m["ledger"] for m in input_manifests]
    input_entries = [entry for m in input_manifests for entry in m["inputs"]]
    blend_manifest = manifest | {
        "inputs": input_entries,
        "skipped_files": list_skipped_files(input_manifests, [], input_entries),
        "settings": {},
        "sources": sources,
        "fields": merge_field_types(m.get("fields", {}) for m in input_manifests),
        "report": report,
        "ledger": ledger_of_blend(ledgers, unique_tokens, counts["tokens"]),
        "removed": manifest.get("removed", {}),
    }
    # In a blend, each entry of "sources" has its own split and grouping constraints.
    blend_manifest.pop("split", None)
    blend_manifest.pop("ties", None)
    return blend_manifest
