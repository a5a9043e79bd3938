"""Turn a number of tokens for --validation into a share, and say which sources it does not reach."""

from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import partial

from defrag.documents.table import DocumentRows, DocumentTable, Split, Status
from defrag.folder.output import WorkFolders
from defrag.inheritance import RunSettings
from defrag.select.shortfalls import Shortfall
from defrag.select.stage import Selection
from defrag.support.arrays import Array
from defrag.support.workers import Workers

#: A validation folder that misses its number of tokens by more than this share of them gets a note.
_SIZE_TOLERANCE = 0.25


def settle_validation_share(
    run: RunSettings,
    select: Callable[[RunSettings, WorkFolders], Selection],
    work: WorkFolders,
    workers: Workers,
    sample_weights: Array | None = None,
) -> RunSettings:
    """Return the run with the share that is expected to hold out the tokens that its rule asks for.

    The split comes before the rules that drop documents. So `select` first runs without a split, to
    show how many tokens those leave. `sample_weights` is as for `Mix`.
    """
    rule = run.validation
    assert rule is not None and rule.tokens is not None
    folder = work.scratch / "unsplit"
    folder.mkdir(parents=True, exist_ok=True)
    unsplit = replace(run, validation=None, replaced_exclusions=None)
    table = select(unsplit, replace(work, buffers=folder)).table
    own_shares = {source.name: source.validation_share for source in run.settings.sources}
    count_tokens = partial(_count_tokens, table, sample_weights)
    wanted: float = rule.tokens
    tokens = 0.0
    for name, block_tokens in table.map_blocks("counting", count_tokens, workers):
        own_share = own_shares.get(name)
        if own_share is None:
            tokens += block_tokens
        else:
            wanted -= own_share * block_tokens
    if wanted <= 0 or tokens == 0:
        raise Shortfall(
            f"--validation asks for {rule.tokens:,} tokens, but the sources that have their own "
            f"validation shares hold out about {rule.tokens - wanted:,.0f}. Give --validation as a "
            "share, such as 1%, or change those sources' shares."
        )
    if run.settings.options["budget"]:  # Held-out tokens come on top of a budget.
        tokens += wanted
    if wanted >= tokens:
        raise Shortfall(
            f"--validation asks for {rule.tokens:,} tokens, but only {tokens:,.0f} are left to be "
            "packed. Lower --validation."
        )
    return replace(run, validation=replace(rule, share=wanted / tokens))


def _count_tokens(
    table: DocumentTable, sample_weights: Array | None, rows: DocumentRows
) -> tuple[str, float]:
    """Return the name of a block's source, and the block's tokens that are packed."""
    lengths = rows.placed_length * (rows.uses > 0)
    tokens = lengths.sum() if sample_weights is None else lengths @ sample_weights[rows.input]
    return table.get_source_name(rows), float(tokens)


def explain_missed_size(run: RunSettings, held_out_tokens: int) -> list[str]:
    """Return a note if the validation folder has far more or fewer tokens than were asked for."""
    asked = run.validation.tokens if run.validation else None
    if not asked or abs(held_out_tokens - asked) <= _SIZE_TOLERANCE * asked:
        return []
    return [
        f"--validation asked for {asked:,} tokens, and {held_out_tokens:,} are held out. Documents "
        "and keep-together sets are drawn whole and at random, so a few large ones can decide the "
        "size."
    ]


def explain_absent_sources(table: DocumentTable, run: RunSettings, workers: Workers) -> list[str]:
    """Return a note for each named source that has no document in one of the run's splits."""
    counts = Counter[tuple[str, Split, Status]]()
    for of_block in table.map_blocks("counting", partial(_count_documents, table), workers):
        counts.update(of_block)
    notes = []
    for source in run.settings.sources:
        statuses = {
            split: {status: counts[source.name, split, status] for status in Status}
            for split in Split
        }
        documents = sum(sum(of_split.values()) for of_split in statuses.values())
        for split in (
            list(Split) if run.validation and source.validation_share != 0 else [Split.TRAINING]
        ):
            if statuses[split][Status.SELECTED]:
                continue
            drops = [f"{n:,} {status.reason}" for status, n in statuses[split].items() if n]
            if drops:
                cause = f"its documents in that split were all dropped ({', '.join(drops)})"
            elif not documents:
                cause = "it has no documents"
            else:
                field = source.settings.options["validation_by"]
                field = field or source.settings.options["keep_together"]
                whole = f", in whole sets by {field!r}," if field else ""
                cause = f"documents are held out at random{whole} and "
                if split is Split.TRAINING:
                    cause += f"all of its {documents:,} documents were drawn"
                else:
                    cause += f"none of its {documents:,} documents was drawn"
            note = (
                f"The source {source.name!r} is not in the {split.name.lower()} folder, because "
                f"{cause}."
            )
            if split is Split.VALIDATION:
                note += (
                    ' Give it a larger share in its [[source]] table, such as validation = "20%".'
                )
            notes.append(note)
    return notes


def _count_documents(
    table: DocumentTable, rows: DocumentRows
) -> Counter[tuple[str, Split, Status]]:
    """Count a block's documents by their source, split and status."""
    name = table.get_source_name(rows)
    has_tokens = rows.length > 0
    pairs = Counter(
        zip(rows.split[has_tokens].tolist(), rows.status[has_tokens].tolist(), strict=True)
    )
    return Counter(
        {(name, Split(split), Status(status)): n for (split, status), n in pairs.items()}
    )
