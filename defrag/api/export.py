"""`export` writes a packed folder, and its validation folder, in another trainer's format.

It chooses the chunks of each output, checks that nothing is in the way, has the format's writer
stage the files, and publishes them all together. The formats are in `defrag.exports`.
"""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, NamedTuple, TypedDict, Unpack

import numpy as np

from defrag.batches.masking import Masking
from defrag.exports.formats import EXPORT_FORMATS, ExportFormat, Feature, SplitName
from defrag.exports.longalign import STOCK_ROW_LENGTH
from defrag.exports.part import (
    NO_VALUE,
    ExportBudget,
    ExportPart,
    log_as_warning,
    sample_budget,
    survey_chunks,
)
from defrag.exports.rows import choose_column_types
from defrag.exports.separators import GroupSeparator
from defrag.exports.staging import open_staging
from defrag.folder.lineage import find_own_validation_folder
from defrag.folder.manifest import list_section_chunks, list_source_names, locate_validation_folder
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import get_folder_attention
from defrag.options import ATTENTION, Attention, ExportFormatName, StrPath
from defrag.packed_folder import FolderLike, open_complete_folder
from defrag.settings import document_options_and_result
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_value
from defrag.support.files import parse_location
from defrag.support.stores import Location, Url
from defrag.support.workers import WorkerOptions, Workers, start_workers
from defrag.tokenize.tokenizer import find_token_id, load_stored_tokenizer

#: A source's name is cut to this many characters in a file name.
_MAX_SOURCE_NAME_LENGTH = 60
_NOTE_ON_EPOCHS = (
    "The folder has several epochs, so one pass over these files repeats documents. The chunks "
    "are written in order, except by a format that sorts. A trainer that shuffles its samples, as "
    "Megatron and Trainer do, mixes the epochs."
)


class ExportedAmount(TypedDict):
    """An amount of packed data."""

    chunks: Annotated[int, "This is the number of chunks."]
    tokens: Annotated[int, "This is the number of tokens in those chunks, without padding."]


class ExportedOutput(ExportedAmount):
    """One output of `export`, which may consist of several files."""

    path: Annotated[str, "The output's files are named after this prefix, or lie in this folder."]
    split: Annotated[str, "The output holds the 'train' split or the 'validation' split."]
    source: Annotated[
        str | None,
        "With per_source, this is the source that the output holds. Otherwise it is None.",
    ]


class Exported(TypedDict):
    """The result of `export`."""

    format: Annotated[str, "The files have this format."]
    outputs: Annotated[list[ExportedOutput], "These outputs were written."]
    left_out: Annotated[ExportedAmount, "This much was not written, because of the budget."]
    notes: Annotated[list[str], "These notes say how to train on the files."]


@document_options_and_result
def export(
    folder: FolderLike,
    output: StrPath,
    *,
    format: ExportFormatName,
    attention: Attention | None = None,
    separator: str | int | None = None,
    budget: str | None = None,
    per_source: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    mask_token: str | int | None = None,
    mask_p: float = Masking.mask_p,
    random_p: float = Masking.random_p,
    keep_p: float = Masking.keep_p,
    longalign_length: int = STOCK_ROW_LENGTH,
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[WorkerOptions],
) -> Exported:
    """Write a packed folder in another trainer's file format, and return notes on how to train on it.

    If the folder was packed with `validation`, its validation folder is exported too, to `output`
    with "-valid" added. For "minillm", it is written to the files `valid_0` in the same folder.

    Args:
        folder: The packed folder, as a path, a URL or a `PackedFolder`.
        output: The path or URL to write. Depending on the format, it is a folder or the prefix of the
            files' names.
        format: The file format, such as "megatron" or "parquet".
        attention: What a token may attend to: its own "document", its "group" of related documents,
            or the whole "chunk". The default is "group", or "document" for fine-tuning data. The
            trainers that read "megatron", "nanotron" and "bin" can only stop attention at an EOS
            token. For those formats, an explicit "group" replaces each EOS inside a group by the
            `separator`, and the notes say how many were replaced.
        separator: The token that replaces those EOS tokens, or its id. The default is the
            tokenizer's token for a blank line.
        budget: Write only this much, such as "2Btokens" or "500chunks", chosen at random. A
            validation folder that is exported along with it is written in full.
        per_source: Write one output for each source of a blend or, if the folder was packed with
            `within`, for each value of that field.
        batch_size: The number of rows in a batch, for the formats "sorted" (by default 8) and
            "pt-batches" (by default 1024).
        seed: The seed of the budget's sample, of the sorting and of the masking.
        mask_token: For the format "masked", the mask token or its id.
        mask_p: For "masked", the probability that a token is replaced by the mask token.
        random_p: For "masked", the probability that a token is replaced by a random one.
        keep_p: For "masked", the probability that a token is left as it is, but predicted.
        longalign_length: For the format "longalign", the value of `max_length_tmp` in your copy of
            LongAlign's loader, which must equal the chunk size.
        overwrite: Replace an existing output.
        work: If the output is a URL, the local folder in which to build it, as for `pack`.
    """
    packed = open_complete_folder(folder)
    location = parse_location(output)
    has_targets = packed.layout["has_targets"]
    export_format = _choose_format(
        format, attention, batch_size, has_targets=has_targets, has_mask=mask_token is not None
    )
    seed = check_value("seed", seed, kind=int, low=0)
    longalign_length = check_value("longalign_length", longalign_length, kind=int, low=1)
    if longalign_length != STOCK_ROW_LENGTH and format != "longalign":
        raise DefragError("--longalign-length is for the longalign format only. Leave it out.")
    masking = _build_masking(packed, mask_token, mask_p, random_p, keep_p, seed)
    parsed_budget = ExportBudget.parse(budget) if budget else None

    folders, notes = _open_splits(packed)
    separators = _choose_separators(folders, export_format, attention, separator)
    stem = _choose_stem(location, export_format)
    _check_outside_folders(output, stem, export_format, folders)

    with (
        start_workers(**options) as threads,
        open_staging(stem, work) as staging,
        threads.sized_for(lambda: sum(packed.estimate_shard_bytes())) as workers,
    ):
        planned_outputs, left_out = _plan_outputs(
            folders, stem, export_format, parsed_budget, seed, workers, per_source=per_source
        )
        unfinished_uploads = staging.list_unfinished_uploads()
        _check_destinations(planned_outputs, export_format, unfinished_uploads, overwrite=overwrite)

        field_types = choose_column_types(list(folders.values())) if format == "parquet" else {}
        outputs = []
        stems: dict[SplitName, list[Location]] = {split: [] for split in folders}
        for planned in planned_outputs:
            if len(planned.chunk_numbers) == 0:
                continue
            part = ExportPart(
                folder=folders[planned.split],
                field_types=field_types,
                chunk_numbers=planned.chunk_numbers,
                padded_chunks=planned.padded_chunks,
                stem=staging.locate_staged(planned.stem, planned.split),
                attention=attention or get_folder_attention(packed.layout),
                separator=separators.get(planned.split),
                batch_size=batch_size or export_format.default_batch_size,
                seed=seed,
                masking=masking,
                longalign_length=longalign_length,
                workers=workers,
            )
            notes += export_format.write(part)
            stems[planned.split].append(planned.stem)
            outputs.append(_describe_output(planned, location))
        staging.publish(export_format, stems, workers)

    if "section_chunks" in packed.layout:
        notes.append(_NOTE_ON_EPOCHS)
    distinct_notes = list(dict.fromkeys(notes))
    return Exported(format=format, outputs=outputs, left_out=left_out, notes=distinct_notes)


# Checking the arguments


def _choose_format(
    name: ExportFormatName,
    attention: str | None,
    batch_size: int | None,
    *,
    has_targets: bool,
    has_mask: bool,
) -> ExportFormat:
    """Return the format of this name, or raise DefragError if it cannot carry what is asked of it."""
    check_value("format", name, kind=str, choices=EXPORT_FORMATS)
    export_format = EXPORT_FORMATS[name]
    if has_targets and "labels" not in export_format.carries:
        raise DefragError(
            f"The format {name} cannot carry labels, so the prompts of the fine-tuning examples "
            f"would be trained on. Use one of these formats: {_name_formats_with('labels')}."
        )
    if attention:
        check_value("attention", attention, kind=str, choices=ATTENTION)
        has_boundaries = "attention" in export_format.carries
        if not has_boundaries and not _needs_separators(export_format, attention):
            problem = (
                f"The format {name} cannot carry attention spans. These formats can: "
                f"{_name_formats_with('attention')}."
            )
            if "separators" in export_format.carries:
                problem += (
                    f" Leave --attention out, and get {attention} attention from the trainer's own "
                    "settings."
                )
            raise DefragError(problem)
    if batch_size is not None:
        check_value("batch_size", batch_size, kind=int, low=1)
        if not export_format.default_batch_size:
            batched = [key for key, other in EXPORT_FORMATS.items() if other.default_batch_size]
            raise DefragError(
                f"--batch-size is for the {' and '.join(batched)} formats only. Leave it out."
            )
    needs_mask = "masking" in export_format.carries
    if has_mask != needs_mask:
        raise DefragError(
            f"--format {_name_formats_with('masking')} and --mask-token go together. Pass both, or "
            "neither."
        )
    return export_format


def _name_formats_with(feature: Feature) -> str:
    """Return the names of the formats that carry this feature, for a message."""
    return ", ".join(name for name, entry in EXPORT_FORMATS.items() if feature in entry.carries)


def _needs_separators(export_format: ExportFormat, attention: str | None) -> bool:
    """Return whether EOS tokens are replaced, which only an explicit --attention group allows."""
    return attention == "group" and "separators" in export_format.carries


def _choose_separators(
    folders: dict[SplitName, StoredFolder],
    export_format: ExportFormat,
    attention: str | None,
    token: str | int | None,
) -> dict[SplitName, GroupSeparator]:
    """Return each split's separator, or nothing if the export replaces no tokens."""
    if _needs_separators(export_format, attention):
        return {split: GroupSeparator.choose(folder, token) for split, folder in folders.items()}
    if token is not None:
        formats = _name_formats_with("separators")
        raise DefragError(
            f"--separator needs --attention group, and one of these formats: {formats}."
        )
    return {}


def _build_masking(
    folder: StoredFolder,
    mask_token: str | int | None,
    mask_p: float,
    random_p: float,
    keep_p: float,
    seed: int,
) -> Masking | None:
    """Return how to mask the folder's tokens, or None if there is no mask token."""
    if mask_token is None:
        if (mask_p, random_p, keep_p) != (Masking.mask_p, Masking.random_p, Masking.keep_p):
            raise DefragError(
                "--mask-p, --random-p and --keep-p are for --format masked only. Leave them out."
            )
        return None
    tokenizer = load_stored_tokenizer(folder.location, folder.layout["tokenizer"])
    return Masking(
        mask_id=find_token_id(tokenizer, mask_token),
        vocab_size=tokenizer.vocab_size,
        special_ids=[*tokenizer.vocabulary.special.values(), tokenizer.eos_id],
        mask_p=mask_p,
        random_p=random_p,
        keep_p=keep_p,
        seed=seed,
    )


def _choose_stem(output: Location, export_format: ExportFormat) -> Location:
    """Return the absolute path or URL that the files are named after, without a file's suffix."""
    stem = output if isinstance(output, Url) else Path(os.path.abspath(output))
    for suffix in export_format.suffixes:
        if stem.name.endswith(suffix) and stem.name != suffix:
            return stem.with_name(stem.name.removesuffix(suffix))
    return stem


def _check_outside_folders(
    output: StrPath,
    stem: Location,
    export_format: ExportFormat,
    folders: dict[SplitName, StoredFolder],
) -> None:
    """Raise DefragError if the export would be written into a packed folder that it reads."""
    stems = [stem]
    if len(folders) > 1:
        stems.append(export_format.locate_split(stem, "validation"))
    for folder in folders.values():
        if any(_is_within(str(split_stem), str(folder.location)) for split_stem in stems):
            raise DefragError(
                f"The output {output} is inside the packed folder. Choose a path outside it."
            )


def _is_within(path: str, folder: str) -> bool:
    """Return whether a path or URL is `folder` itself or lies below it."""
    return f"{path}/".startswith(f"{folder}/")


# Planning the outputs


def _open_splits(folder: StoredFolder) -> tuple[dict[SplitName, StoredFolder], list[str]]:
    """Return the folders to export by their splits, and a note if a validation folder is lacking.

    The folder that the user named comes first.
    """
    if folder.is_validation:
        return {"validation": folder}, []

    validation = find_own_validation_folder(folder)
    if validation is None:
        if not _has_held_out_documents(folder):
            return {"train": folder}, []
        problem = f"its validation folder is not at {locate_validation_folder(folder.path)}"
    elif not _have_same_shape(folder, validation):
        problem = f"{validation.path} has another tokenizer or chunk size"
    else:
        validation.check_complete()
        return {"train": folder, "validation": validation}, []
    note = (
        f"Only training data is exported: documents were held out of {folder.path} for validation, "
        f"but {problem}."
    )
    return {"train": folder}, [log_as_warning(note)]


def _has_held_out_documents(training: StoredFolder) -> bool:
    """Return whether documents were held out from this folder or, in a blend, from any source."""
    if training.is_blend:
        return any("split" in run for run in training.runs)
    return bool(training.manifest["report"].get("validation"))


def _have_same_shape(training: StoredFolder, validation: StoredFolder) -> bool:
    """Return whether both have one vocabulary and chunk size, which repacking one alone can undo."""
    vocabularies = {folder.layout["tokenizer"]["vocabulary"] for folder in (training, validation)}
    return len(vocabularies) == 1 and training.chunk_size == validation.chunk_size


class _PlannedOutput(NamedTuple):
    """The place of one split of one source, and the chunks that go there, which may be none."""

    split: SplitName
    #: This is None without --per-source.
    source: str | None
    stem: Location
    chunk_numbers: Array
    #: The tokens in those chunks, without padding, and how many of the chunks have padding.
    tokens: int = 0
    padded_chunks: int = 0


def _plan_outputs(
    folders: dict[SplitName, StoredFolder],
    stem: Location,
    export_format: ExportFormat,
    budget: ExportBudget | None,
    seed: int,
    workers: Workers,
    *,
    per_source: bool,
) -> tuple[list[_PlannedOutput], ExportedAmount]:
    """Choose the chunks of every output. Return the outputs, and what the budget leaves out.

    The budget applies to the first folder. Every source has an entry for both splits, even if it
    gets no chunks, so that both places are checked. A validation folder that is exported by itself
    takes `stem` as it is, and has no entry for training.
    """
    main_split, main_folder = next(iter(folders.items()))
    # A validation blend has the same sources in the same order, but their names end in "-valid".
    blend_names = list_source_names(main_folder.manifest)
    surveys = {}
    is_chosen = {}
    for split, folder in folders.items():
        has_budget = budget is not None and split == main_split
        surveys[split] = survey_chunks(
            folder, blend_names, workers, with_sources=per_source, with_components=has_budget
        )
        is_chosen[split] = np.ones(len(folder), bool)
    if budget is not None:
        sections = list_section_chunks(main_folder.layout)
        is_chosen[main_split] = sample_budget(surveys[main_split], budget, seed, sections)

    def plan_output(split: SplitName, source: str | None, split_stem: Location) -> _PlannedOutput:
        if split not in folders:
            return _PlannedOutput(split, source, split_stem, np.zeros(0, np.int64))
        numbers = np.flatnonzero(is_chosen[split] & surveys[split].mark_source(source))
        token_counts = surveys[split].token_counts[numbers]
        padded = int(np.count_nonzero(token_counts < main_folder.chunk_size))
        return _PlannedOutput(split, source, split_stem, numbers, int(token_counts.sum()), padded)

    source_names = {name for survey in surveys.values() for name in survey.source_numbers}
    outputs = []
    for source, source_stem in _name_source_stems(stem, source_names).items():
        outputs.append(plan_output(main_split, source, source_stem))
        if main_split == "train":
            validation_stem = export_format.locate_split(source_stem, "validation")
            outputs.append(plan_output("validation", source, validation_stem))

    left_out_counts = surveys[main_split].token_counts[~is_chosen[main_split]]
    return outputs, ExportedAmount(chunks=len(left_out_counts), tokens=int(left_out_counts.sum()))


def _name_source_stems(stem: Location, source_names: Iterable[str]) -> dict[str | None, Location]:
    """Return a stem such as PATH-name for each source. Without sources, None gets `stem` itself.

    The stems have only harmless characters, and differ even where a file system ignores case.
    """
    stems: dict[str | None, Location] = {}
    used_suffixes = set()
    for name in sorted(source_names):
        shown_name = "None" if name == NO_VALUE else name
        suffix = "-" + re.sub(r"\W+", "_", shown_name)[:_MAX_SOURCE_NAME_LENGTH]
        while suffix.lower() in used_suffixes:
            suffix += "_"
        used_suffixes.add(suffix.lower())
        stems[name] = stem.with_name(stem.name + suffix)
    if not stems:
        return {None: stem}
    return stems


def _check_destinations(
    planned_outputs: list[_PlannedOutput],
    export_format: ExportFormat,
    unfinished_uploads: list[str],
    *,
    overwrite: bool,
) -> None:
    """Raise DefragError if an output's place is taken, or an old split would stay beside a new one.

    `unfinished_uploads` are URLs that an interrupted export left, which need no `overwrite`.
    """
    for planned in planned_outputs:
        if len(planned.chunk_numbers) == 0:
            _check_no_old_split(planned, export_format)
            continue
        if export_format.check_stem:
            export_format.check_stem(planned.stem)
        if overwrite:
            continue
        for existing in export_format.find_existing(planned.stem):
            if not any(_is_within(url, str(existing)) for url in unfinished_uploads):
                raise DefragError(
                    f"{existing} exists already. Choose another path, or pass --overwrite."
                )


def _check_no_old_split(empty_output: _PlannedOutput, export_format: ExportFormat) -> None:
    """Raise DefragError if there are files at the place of a split that this export does not have.

    They could share documents with the new files. They are not deleted, even with --overwrite, since
    nothing would replace them and they may be data that the user has put there.
    """
    old_files = export_format.find_existing_split(empty_output.stem, empty_output.split)
    if old_files:
        raise DefragError(
            f"{old_files[0]} may be from an earlier split into training and validation data, and "
            "so may share documents with this export, which has no file to replace it. Remove it, "
            "or choose another path."
        )


def _describe_output(planned: _PlannedOutput, named_output: Location) -> ExportedOutput:
    """Return the result's entry for an output. Its path is relative if the user's was."""
    if isinstance(named_output, Url):
        parent = str(named_output.parent)
    else:
        parent = os.path.dirname(os.path.normpath(named_output))
    return ExportedOutput(
        path=os.path.join(parent, planned.stem.name),
        split=planned.split,
        source=planned.source or None,
        chunks=len(planned.chunk_numbers),
        tokens=planned.tokens,
    )
