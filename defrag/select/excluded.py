"""Keep the texts that earlier runs removed, found contaminated or held out away from training.

What a run's packed inputs exclude is applied: such a document is dropped, or joins the validation
split. What the folder that it replaces has removed is dropped too. That folder's other exclusions
came from options that this run may not have, so a run that would train on them is stopped instead.
"""

from functools import partial
from pathlib import Path

import numpy as np

from defrag.documents.buffer import CONTENT_HASH
from defrag.documents.exclusions import Exclusion, Exclusions, hashes_to_numpy
from defrag.documents.removals import Removals
from defrag.documents.table import DocumentRows, DocumentTable, Split, Status
from defrag.folder.lineage import is_screened_against
from defrag.folder.manifest import EvaluationSet
from defrag.inheritance import RunSettings
from defrag.recognition import HashedDocuments, hash_tokens_of_records
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.workers import Workers
from defrag.tokenize.content_hash import TokenHasher

#: The status of a document that is dropped for each reason. The first reason that applies counts.
_STATUS_BY_REASON = {
    Exclusion.REMOVED: Status.REMOVED,
    Exclusion.CONTAMINATED: Status.CONTAMINATED_EARLIER,
    Exclusion.HELD_OUT: Status.HELD_OUT_EARLIER,
}
_ADVICE_BY_REASON = {
    Exclusion.CONTAMINATED: (
        "Either pass the same --decontaminate as before, or pass `--decontaminate none` to train on "
        "them. If this run has the same evaluation sets but does not match these texts, pass "
        "`--decontaminate none` in addition to those sets."
    ),
    Exclusion.HELD_OUT: (
        "Either name that folder as an input to keep its split, or pass `--validation none` to train "
        "on them."
    ),
}


def hash_rows(table: DocumentTable, hasher: TokenHasher, rows: DocumentRows) -> HashedDocuments:
    """Return all that the records of one block of the table can be recognised by."""
    inputs = table.load_inputs()
    tokens = rows.block.flat("tokens")
    return HashedDocuments(
        docs=rows.doc,
        ids=rows.block.table["id"].to_pylist(),
        fingerprints=[inputs[number]["fingerprint"] for number in rows.input.tolist()],
        tokens=tokens,
        offsets=rows.block.offsets,
        content_hashes=hashes_to_numpy(rows.block.table[CONTENT_HASH]),
        token_hashes=hash_tokens_of_records(hasher, tokens, rows.block.offsets),
    )


def mark_excluded(
    table: DocumentTable, run: RunSettings, hasher: TokenHasher, folder: Path, workers: Workers
) -> DocumentTable:
    """Set the column `exclusion`, which the validation split and `drop_excluded` then act on."""
    exclusions = Exclusions.union([run.exclusions] if run.exclusions else [])
    shared = exclusions.share_through(folder / "exclusions")
    mark = partial(_mark_excluded, table, hasher, shared, run.removed)
    return table.update("recognising", mark, folder, workers, prefetch=True)


def _mark_excluded(
    table: DocumentTable,
    hasher: TokenHasher,
    exclusions: Exclusions,
    removals: Removals,
    rows: DocumentRows,
) -> None:
    rows.exclusion[:] = hash_rows(table, hasher, rows).find_exclusions(exclusions, removals)


def drop_excluded(table: DocumentTable, folder: Path, workers: Workers) -> DocumentTable:
    """Drop the marked documents, except held-out ones that are in the validation split again."""
    return table.update("excluding", _drop_excluded, folder, workers)


def _drop_excluded(rows: DocumentRows) -> None:
    for reason, status in _STATUS_BY_REASON.items():
        is_dropped = rows.is_excluded_as(reason) & (rows.status == Status.SELECTED)
        if reason is Exclusion.HELD_OUT:
            is_dropped &= rows.split == Split.TRAINING
        rows.drop(is_dropped, status)


def check_not_trained_on(
    table: DocumentTable,
    exclusions: Exclusions,
    hasher: TokenHasher,
    folder: Path,
    workers: Workers,
) -> None:
    """Stop if the run would train on one of these texts, which the folder that it replaces excludes."""
    shared = exclusions.share_through(folder / "replaced-exclusions")
    find_reasons = partial(_find_reasons_in_training, table, hasher, shared)
    reasons = np.concatenate(table.map_blocks("comparing", find_reasons, workers, prefetch=True))
    for reason, advice in _ADVICE_BY_REASON.items():
        count = np.count_nonzero(reasons & np.uint8(reason))
        if count > 0:
            raise DefragError(
                "This run would train on texts that the existing output folder lists as "
                f"{reason.words} ({count:,} of them). {advice}"
            )


def _find_reasons_in_training(
    table: DocumentTable, hasher: TokenHasher, exclusions: Exclusions, rows: DocumentRows
) -> Array:
    """Return the reasons of each excluded document of a block that would be trained on."""
    reasons = hash_rows(table, hasher, rows).find_exclusions(exclusions, removals={})
    return np.asarray(reasons[rows.in_pass(Split.TRAINING, repeat=0) & (reasons > 0)])


def list_new_exclusions(table: DocumentTable, hasher: TokenHasher, workers: Workers) -> Exclusions:
    """Return the texts that this run has held out or found contaminated."""
    return Exclusions.union(table.map_blocks("listing", partial(_list_exclusions, hasher), workers))


def _list_exclusions(hasher: TokenHasher, rows: DocumentRows) -> Exclusions:
    # A held-out document that --dedupe dropped is a copy of one that the validation folder has.
    is_in_validation = np.isin(rows.status, [Status.SELECTED, Status.DUPLICATE])
    rows_by_reason = {
        Exclusion.HELD_OUT: np.flatnonzero((rows.split == Split.VALIDATION) & is_in_validation),
        Exclusion.CONTAMINATED: np.flatnonzero(rows.status == Status.CONTAMINATED),
    }
    content_hashes = hashes_to_numpy(rows.block.table[CONTENT_HASH])
    parts = []
    for reason, excluded in rows_by_reason.items():
        token_hashes = hasher.hash_documents(
            rows.block.flat("tokens"), rows.block.offsets, excluded
        )
        hashes = np.concatenate([content_hashes[excluded], token_hashes.view(content_hashes.dtype)])
        parts.append(Exclusions.of(hashes, reason))
    return Exclusions.union(parts)


# Evaluation sets


def check_all_inputs_are_screened(run: RunSettings, screened_now: list[EvaluationSet]) -> None:
    """Stop if one input was screened against an evaluation set, and another would not be.

    `screened_now` are the sets of this run's --decontaminate.
    """
    screened_by_input = [folder.evaluation_sets for folder in run.packed_inputs]
    if run.has_other_inputs:
        screened_by_input.append([])
    for wanted in run.evaluation_sets:
        for screened_before in screened_by_input:
            if not is_screened_against(wanted, [*screened_before, *screened_now]):
                fields = wanted.get("question_fields", ())
                flags = "".join(f" with --question-field {name}" for name in fields)
                raise DefragError(
                    f"A packed input was decontaminated against {wanted['file']}{flags}, and "
                    "another input was not. Pass that file, unchanged, to --decontaminate "
                    f"again{flags}. To continue without it, pass `--decontaminate none`, together "
                    "with any evaluation sets that you do want."
                )
