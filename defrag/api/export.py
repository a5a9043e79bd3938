"""`export`: choose the parts, write them beside their place, and move them in when all are whole."""

import os
from functools import partial
from pathlib import Path
from typing import Annotated, TypedDict, Unpack

import numpy as np

from defrag.batches.layout import default_attention
from defrag.batches.masking import Masking
from defrag.exports.flat import BIN, MEGATRON, MINILLM, NANOTRON
from defrag.exports.longalign import LONGALIGN, SORTED
from defrag.exports.part import ExportFormat, Part, source_labels
from defrag.exports.rows import MASKED, PARQUET, PT_BATCHES
from defrag.exports.selection import Selection, Size
from defrag.exports.staging import staging
from defrag.options import ATTENTION, Attention, ExportFormatName, StrPath, described
from defrag.packed_folder import Folder, stored
from defrag.support.arrays import Array
from defrag.support.errors import DefragError, checked
from defrag.support.stores import Url, place_of
from defrag.support.workers import Running, start_workers
from defrag.tokenize.load import stored_tokenizer, token_id

EXPORT_FORMATS = {
    form.name: form
    for form in (MEGATRON, MINILLM, PARQUET, NANOTRON, BIN, LONGALIGN, SORTED, PT_BATCHES, MASKED)
}


class Amount(TypedDict):
    chunks: Annotated[int, "How many."]
    tokens: Annotated[int, "Their real tokens."]


class Written(Amount):
    path: Annotated[str, "The prefix or the folder of its files."]
    split: Annotated[str, "'train' or 'validation'."]
    source: Annotated[str | None, "With per_source, whose chunks they are."]


class Exported(TypedDict):
    format: Annotated[str, "As it was asked for."]
    outputs: Annotated[list[Written], "What was written."]
    left_out: Annotated[Amount, "What was not."]
    notes: Annotated[list[str], "How to train on it."]


@described
def export(
    folder: Folder,
    output: StrPath,
    *,
    format: ExportFormatName,
    attention: Attention | None = None,
    budget: str | None = None,
    validation: str | None = None,
    per_source: bool = False,
    batch_size: int | None = None,
    seed: int = 0,
    mask_token: str | int | None = None,
    mask_p: float = Masking.mask_p,
    random_p: float = Masking.random_p,
    keep_p: float = Masking.keep_p,
    overwrite: bool = False,
    work: StrPath | None = None,
    **options: Unpack[Running],
) -> Exported:
    """Write a packed `folder` in a trainer's `format`, at the prefix or folder `output`.

    Args:
        attention: What a token sees. By default "group", or "document" for fine-tuning data.
        budget, validation: How much to write and to hold out, as "2Btokens" or "500chunks".
        per_source: One output for each source of a blend, or each value of `within`.
        batch_size: For "sorted" (8) and "pt-batches" (1024).
        seed: Of the split, the sorting and the masking.
        mask_token: For "masked": the token, or its id.
        mask_p, random_p, keep_p: A token's chance of being masked, replaced, or kept but predicted.
        overwrite: Replace an existing output.
        work: As for `pack`, if the output is a URL.
    """
    packed, given = stored(folder), place_of(output)
    stem = given if isinstance(given, Url) else Path(os.path.abspath(given))
    has_targets = packed.layout["has_targets"]
    form = _checked_format(format, has_targets, attention, batch_size, mask_token is not None)
    if (suffix := os.path.splitext(stem.name))[1] in form.suffixes:
        stem = stem.with_name(suffix[0])
    if f"{stem}/".startswith(f"{packed.location}/"):
        raise DefragError(f"{output} is inside the packed folder; choose another place")
    seed, masking = checked("seed", seed, kind=int, low=0), None
    if mask_token is not None:
        tokenizer = stored_tokenizer(packed.location, packed.layout["tokenizer"])
        masking = Masking(
            mask_id=token_id(tokenizer, mask_token), vocab_size=tokenizer.vocab_size,
            special_ids=[*tokenizer.vocabulary.special.values(), tokenizer.eos_id],
            mask_p=mask_p, random_p=random_p, keep_p=keep_p, seed=seed,
        )  # fmt: skip
    elif (mask_p, random_p, keep_p) != (Masking.mask_p, Masking.random_p, Masking.keep_p):
        raise DefragError("--mask-p, --random-p and --keep-p are for --format masked")
    most = Size.parse("budget", budget) if budget else None
    held = Size.parse("validation", validation) if validation else None
    attention = attention or default_attention(has_targets)
    with (
        start_workers(**options) as threads,
        staging(stem, work) as staged,
        threads.sized(lambda: sum(packed.shard_bytes())) as workers,
    ):
        kin = np.zeros((0, 2), np.int64)
        chunks = Selection(packed, per_source, kin if held or most else None, workers)
        train, held_out = chunks.split(most, held, seed)
        part = partial(
            Part, packed, attention, batch_size or form.batch_size, seed, masking, workers
        )

        def amount(chosen: Array) -> Amount:
            return {"chunks": int(chosen.sum()), "tokens": int(chunks.loads[chosen].sum())}

        outputs: list[Written] = []
        notes, stems, ours = [], [], staged.left_by_us()
        shown = (
            str(given.parent)
            if isinstance(given, Url)
            else os.path.dirname(os.path.normpath(given))
        )
        for source, label in source_labels(chunks.source_names).items():
            own, base = (
                chunks.source == chunks.source_names.get(source, 0),
                stem.with_name(stem.name + label),
            )
            for split, chosen in (("train", train & own), ("validation", held_out & own)):
                if chosen.any():
                    is_validation = split == "validation"
                    place = form.validation_stem(base) if is_validation else base
                    form.refuse_in_the_way(place, overwrite, ours)
                    stems.append(place)
                    own_chunks = (
                        np.flatnonzero(chosen),
                        int((chunks.loads[chosen] < packed.chunk_size).sum()),
                    )
                    is_held = is_validation or packed.is_validation
                    notes += form.write(part(*own_chunks, staged.files / place.name, is_held))
                    path, size = os.path.join(shown, place.name), amount(chosen)
                    outputs.append({"path": path, "split": split, "source": source or None, **size})
                elif split == "validation":
                    form.refuse_old_validation(base)
        staged.move_in(form, stems, workers)
    unused, notes = amount(~(train | held_out)), list(dict.fromkeys(notes))
    return {"format": format, "outputs": outputs, "left_out": unused, "notes": notes}


def _checked_format(
    name: str, has_targets: bool, attention: str | None, batch_size: int | None, masks: bool
) -> ExportFormat:
    """The writer of that name, if it can carry what is asked of it."""

    def able(what: str) -> str:
        return ", ".join(name for name, other in EXPORT_FORMATS.items() if what in other.carries)

    form = EXPORT_FORMATS[checked("format", name, kind=str, choices=EXPORT_FORMATS)]
    if has_targets and "labels" not in form.carries:
        problem = "cannot carry labels, so prompts would be trained on"
        raise DefragError(f"{name} {problem}: use {able('labels')}")
    checked("attention", attention or "group", kind=str, choices=ATTENTION)
    if attention and "attention" not in form.carries:
        raise DefragError(f"{name} cannot carry attention spans; {able('attention')} can")
    if batch_size is not None:
        checked("batch_size", batch_size, kind=int, low=1)
    if batch_size and not form.batch_size:
        batched = " and ".join(name for name, other in EXPORT_FORMATS.items() if other.batch_size)
        raise DefragError(f"--batch-size is for the {batched} formats")
    if masks != ("masking" in form.carries):
        raise DefragError(f"--format {able('masking')} and --mask-token go together")
    return form
