"""--budget, --mix and --share: set how many times each document is used.

A share is a part of the tokens, such as `books=0.3`. Every document has a sampling key, and the
members of a keep-together set have the same one, so that they are drawn together as one unit. A
share takes its units in the order of their keys until it has its tokens, and starts again if
--max-repeats allows. So a larger budget keeps all the documents of a smaller one.

Held-out documents do not count towards a budget, but they are drawn up to the same key. That gives
the validation folder the same mix as the training folder.

A key normally follows from the document's number. A run that adds to a packed folder must draw the
same documents when it is repeated, although they then have other numbers, so it samples by content.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import CONSTRAINT, CONTENT_HASH, ID, READ, SOURCE, Field
from defrag.documents.exclusions import hash_texts_with_ids
from defrag.documents.table import DocumentRows, DocumentTable, Split, Status
from defrag.folder.manifest import InputEntry, SkippedFile
from defrag.folder.report import MixValueReport
from defrag.inheritance import RunSettings
from defrag.select.input_names import InputMatcher, NamedInputs
from defrag.select.queries import (
    Database,
    QueryResources,
    ValuesByDocument,
    as_records,
    export_columns,
)
from defrag.select.shares import ANY_VALUE, NO_SHARE, Share, list_coverage, parse_share
from defrag.support.arrays import Array, hash_integers, numbers_to_arrow
from defrag.support.errors import DefragError
from defrag.support.files import save_array
from defrag.support.workers import Workers
from retrievers import values

#: As the field of --mix, this stands for the input that a document came from.
BY_INPUT = "input"
#: Shares such as three times 0.33 may miss 1 by this much.
_ROUNDING_ALLOWED = 0.0101
#: A named source's part of the tokens should miss its share by no more than this.
SHARE_TOLERANCE = 0.005


@dataclass(frozen=True)
class Mix:
    """The shares that the user asked for. A --budget alone is one share that covers everything."""

    shares: list[Share]
    budget: int | None
    #: The field whose values the shares name, or BY_INPUT.
    field: str | None
    max_repeats: float
    #: The label of each value that a share names, by the value's canonical key. If the field is
    #: BY_INPUT, the key is instead the tuple of all values that name a file.
    label_by_key: Mapping[Hashable, int]
    #: The numbers of the shares that name each label.
    shares_by_label: Mapping[int, Sequence[int]]
    #: Finds the values that name a file. `with_sources` sets it if the field is BY_INPUT.
    matcher: InputMatcher | None = None
    #: If the table holds only a sample, a document counts for so many documents of the whole input.
    #: There is one weight for each of the table's inputs.
    sample_weights: Array | None = None
    #: Whether these are the shares of named sources. Their proportions then matter more than the
    #: size of the mix, and each keeps some of its held-out documents.
    is_of_sources: bool = False

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Mix | None":
        """Parse and check the options. Return None if they ask for neither a budget nor shares."""
        shares = [parse_share(text) for text in options["share"]]
        field = options["mix"]
        if field and not shares:
            raise DefragError(
                "--mix needs a --share for each value of its field, such as --share books=0.3."
            )
        if not field and any(share.value != ANY_VALUE for share in shares):
            raise DefragError(
                "--share needs --mix, which names the field that holds its values. Pass --mix "
                "FIELD, or --mix input to give shares to input files."
            )
        if not shares and not options["budget"]:
            if options["max_repeats"]:
                raise DefragError(
                    "--max-repeats needs --budget or --share. Pass one of them, or leave "
                    "--max-repeats out."
                )
            return None
        distinct = {(values.canonicalize(s.value), s.least_tokens, s.most_tokens) for s in shares}
        if len(distinct) < len(shares):
            raise DefragError("--share gives one value twice. Give each value only one share.")
        if not shares:
            shares = [parse_share(f"{ANY_VALUE}=1")]
        total = sum(share.fraction for share in shares)
        if abs(total - 1) > _ROUNDING_ALLOWED:
            raise DefragError(
                f"The shares add up to {total:g}, not 1. Correct them, or add --share '*=SHARE' "
                "for all the remaining documents."
            )
        shares = [share._replace(fraction=share.fraction / total) for share in shares]

        label_by_key: dict[Hashable, int] = {}
        shares_by_label: dict[int, list[int]] = {}
        for number, share in enumerate(shares):
            key = values.canonicalize(share.value)
            if share.value != ANY_VALUE and key is not None:
                label = label_by_key.setdefault(key, number)
                shares_by_label.setdefault(label, []).append(number)
        max_repeats = options["max_repeats"] or 1
        return cls(shares, options["budget"], field, max_repeats, label_by_key, shares_by_label)

    @property
    def stored_fields(self) -> list[Field]:
        """The record fields that the document table must store for this mix."""
        if self.field and self.field != BY_INPUT:
            return [Field(READ, self.field)]
        return []

    def with_sources(
        self,
        paths: Sequence[str],
        entries_by_source: Sequence[Sequence[InputEntry]],
        skipped_files: Sequence[SkippedFile],
        run: RunSettings,
    ) -> "Mix":
        """Return a copy that can label these sources, which the user named by these `paths`.

        Under --mix input, it is an error if a share names none of them, or is ambiguous.
        """
        if self.field != BY_INPUT:
            return self
        file_names = list(run.blend_sources)
        for entries in entries_by_source:
            # A packed folder's entry is followed by those of its own inputs, which no share names.
            if "packed" in entries[0]:
                entries = entries[:1]
            file_names += [entry["name"] for entry in entries]
        limit = run.settings.options["limit"] if "until" in entries_by_source[-1][0] else None

        shares_by_value: dict[str, list[int]] = {}
        for number, share in enumerate(self.shares):
            if share.value != ANY_VALUE:
                shares_by_value.setdefault(share.value, []).append(number)
        matcher = InputMatcher(NamedInputs.from_names(paths), shares_by_value)
        matches = filter(None, matcher.match_all(file_names, skipped_files, limit))
        label_by_key: dict[Hashable, int] = {}
        shares_by_label = {}
        for label, match in enumerate(matches):
            label_by_key[match] = label
            shares_by_label[label] = [n for value in match for n in shares_by_value[value]]
        return replace(
            self, matcher=matcher, label_by_key=label_by_key, shares_by_label=shares_by_label
        )

    def label(self, field_values: Sequence[Any]) -> Array:
        """Return the label of each value or input name, or NO_SHARE if no share names it."""
        keys: Iterator[Hashable]
        if self.matcher:
            matches = {name: self.matcher.match(name) for name in set(field_values)}
            keys = (matches[name] for name in field_values)
        else:
            keys = map(values.canonicalize, field_values)
        return np.array([self.label_by_key.get(key, NO_SHARE) for key in keys], np.int32)

    def coverage(self) -> Array:
        """Return the table that gives the share of every label at every length."""
        return list_coverage(self.shares, self.shares_by_label)

    def tokens_wanted(self, available: Array) -> Array:
        """Return how many tokens each share should draw, given how many each has `available`.

        Without a budget, the mix is as large as its scarcest share allows, unless that has nothing.
        """
        fractions = np.array([share.fraction for share in self.shares])
        sizes_allowed = self.tokens_allowed(available) / fractions
        size = self.budget or min(sizes_allowed[available > 0], default=0)
        # No corpus comes near this bound, which keeps an absurd budget within 64 bits.
        return np.asarray(np.floor(fractions * float(min(size, 2**62))), np.int64)

    def tokens_to_draw(self, available: Array) -> Array:
        """Return the tokens that each share wants, or the most that it may draw if that is less."""
        return np.asarray(np.minimum(self.tokens_wanted(available), self.tokens_allowed(available)))

    def tokens_allowed(self, available: Array) -> Array:
        """Return the most tokens that each share can draw within --max-repeats."""
        return np.asarray(np.floor(available * self.max_repeats), np.int64)


@dataclass(frozen=True)
class Sampling:
    """How documents get their sampling keys, and whose tokens count towards the budget."""

    seed: int
    #: Documents that share a value of this field form a set, which is drawn as one unit.
    set_field: str | None
    budgeted_split: Split
    #: Derive a key from the document's content hash and id, and not from its number. A draw from
    #: the documents of an earlier draw, with any that it passed over, then gives the same ones.
    by_content: bool = False

    @classmethod
    def of_run(cls, run: RunSettings) -> "Sampling":
        """Return the sampling of a run, which is by content if it has a packed input."""
        seed = run.settings.options["seed"]
        return cls(seed, run.set_field, run.main_split, by_content=bool(run.packed_inputs))


class MixColumns(NamedTuple):
    """The files that hold what the mix's queries need to know about the table."""

    #: These have the columns of `_columns_for_the_mix`.
    documents: Sequence[Path]
    #: These have the columns of `_label_new_records`, if the run needs them.
    new_records: Sequence[Path] = ()
    #: Whether the sampling keys follow from the documents' content.
    by_content: bool = False


class MixResult(NamedTuple):
    table: DocumentTable
    #: What each share asked for and got, for the report.
    drawn: list[MixValueReport]


def draw_mix(
    table: DocumentTable,
    mix: Mix,
    sampling: Sampling,
    folder: Path,
    resources: QueryResources,
    workers: Workers,
) -> MixResult:
    """Set the column `uses`, and drop the documents that are not drawn or that no share covers.

    A share that has too few tokens draws all that it may. `shortfalls.py` then stops the run.
    """
    resources = resources.within("mix")
    columns = export_mix_columns(table, mix, sampling, [Status.SELECTED], resources, workers)
    uses, drawn = workers.run("drawing", draw_documents, [(mix, columns, resources)])[0]
    set_uses = partial(_set_uses, uses, sampling.budgeted_split)
    return MixResult(table.update("mixing", set_uses, folder, workers), drawn)


def export_mix_columns(
    table: DocumentTable,
    mix: Mix,
    sampling: Sampling,
    statuses: Sequence[Status],
    resources: QueryResources,
    workers: Workers,
) -> MixColumns:
    """Save the columns of the documents that have one of these statuses, for `open_units`."""
    columns_of = partial(_columns_for_the_mix, table, mix, sampling, statuses)
    scratch = resources.scratch / "documents"
    documents = export_columns(table, "sampling", columns_of, scratch, workers)
    new_records: list[Path] = []
    if sampling.by_content and mix.field == BY_INPUT:
        columns_of = partial(_label_new_records, table, mix, sampling)
        scratch = resources.scratch / "new-records"
        new_records = export_columns(table, "labelling", columns_of, scratch, workers)
    return MixColumns(documents, new_records, sampling.by_content)


def _columns_for_the_mix(
    table: DocumentTable,
    mix: Mix,
    sampling: Sampling,
    statuses: Sequence[Status],
    rows: DocumentRows,
) -> Array:
    """Return what the mix's queries need to know about a block's documents of these statuses."""
    wanted = np.flatnonzero(np.isin(rows.status, statuses))
    keys, is_in_set = _compute_keys(sampling, rows, wanted)
    lengths = rows.length[wanted]
    budgeted_tokens = np.where(
        rows.split[wanted] == sampling.budgeted_split, rows.placed_length[wanted], 0
    )
    if mix.sample_weights is not None:
        weights = mix.sample_weights[rows.input[wanted]]
        budgeted_tokens = np.rint(budgeted_tokens * weights).astype(np.int64)
    return as_records(
        doc=rows.doc[wanted],
        key=keys,
        is_in_set=is_in_set.astype(np.uint8),
        is_repacked=np.full(len(wanted), rows.block.summary["is_repacked"], np.uint8),
        is_duplicate=(rows.status[wanted] == Status.DUPLICATE).astype(np.uint8),
        duplicate_of=rows.duplicate_of[wanted],
        label=mix.label(read_mixed_values(table, mix, rows, wanted)),
        length=lengths,
        budgeted_tokens=budgeted_tokens,
    )


def _label_new_records(
    table: DocumentTable, mix: Mix, sampling: Sampling, rows: DocumentRows
) -> Array:
    """Return the keys and labels of the records that a share covers and that are not yet packed.

    Dropped records count too, since a record is dropped if a packed folder has it already.
    """
    is_new = (rows.length > 0) & (not rows.block.summary["is_repacked"])
    new_rows = np.flatnonzero(is_new)
    keys, _ = _compute_keys(sampling, rows, new_rows)
    labels = mix.label(read_mixed_values(table, mix, rows, new_rows))
    records = as_records(doc=rows.doc[new_rows], key=keys, label=labels)
    if any(share.value == ANY_VALUE for share in mix.shares):
        return records
    return np.asarray(records[labels != NO_SHARE])


def _compute_keys(sampling: Sampling, rows: DocumentRows, wanted: Array) -> tuple[Array, Array]:
    """Return the sampling keys of these rows, and which of the rows are in a keep-together set."""
    if sampling.by_content:
        content_hashes = rows.block.table[CONTENT_HASH].take(numbers_to_arrow(wanted))
        identities = hash_texts_with_ids(content_hashes, rows.block.values(ID, wanted))
    else:
        identities = rows.doc[wanted].astype(np.uint64)
    is_in_set = np.zeros(len(wanted), bool)
    if sampling.set_field:
        set_values = rows.block.values(Field(CONSTRAINT, sampling.set_field), wanted)
        set_hashes = values.hash_keys([values.canonicalize(value) for value in set_values])
        is_in_set = set_hashes != 0
        identities = np.where(is_in_set, set_hashes, identities)
    salt = hash_integers(np.array([sampling.seed % 2**64], np.uint64))
    return hash_integers(identities ^ salt), is_in_set


def read_mixed_values(
    table: DocumentTable, mix: Mix, rows: DocumentRows, wanted: Array
) -> list[Any]:
    """Return these rows' values in the field of --mix, or the names of their inputs."""
    if not mix.field:
        return [None] * len(wanted)
    if mix.field != BY_INPUT:
        return rows.block.values(mix.stored_fields[0], wanted)
    input_numbers = rows.input[wanted]
    if rows.block.summary["is_repacked"]:
        # A packed folder counts as one input, whichever files it was made from.
        input_numbers[:] = rows.store.index["input"][rows.position]
    inputs = table.load_inputs()
    names = [inputs[number]["name"] for number in input_numbers]
    if SOURCE.column not in rows.block.table.column_names:
        return names
    blend_sources = rows.block.values(SOURCE, wanted)
    return [source or name for source, name in zip(blend_sources, names, strict=True)]


@contextmanager
def open_units(mix: Mix, columns: MixColumns, resources: QueryResources) -> Iterator[Database]:
    """Open a database with the tables `documents`, `coverage` and `units`.

    The last has a row for each key. A set has the label of its first document, and the length of
    all its documents together. Its dropped duplicates count for neither.
    """
    coverage_file = resources.scratch / "coverage.npy"
    with resources.open_database() as database:
        save_array(coverage_file, mix.coverage())
        database.load("coverage", [coverage_file])
        database.load("documents", columns.documents)
        if columns.new_records:
            _take_labels_of_new_records(database, columns.new_records)
        if columns.by_content:
            _give_copies_their_own_keys(database)
        database.execute("""
            CREATE TABLE units AS
            SELECT key, label, length, share, budgeted_tokens
            FROM (
                SELECT
                    key,
                    arg_min(label, doc) AS label,
                    sum(length)::BIGINT AS length,
                    sum(budgeted_tokens)::BIGINT AS budgeted_tokens
                FROM documents
                WHERE is_duplicate = 0
                GROUP BY key
            )
            JOIN coverage USING (label)
            WHERE least_tokens <= length AND length < most_tokens
        """)
        yield database


def _take_labels_of_new_records(database: Database, new_records: Sequence[Path]) -> None:
    """Count a packed folder's document for another input, if that input has its record too.

    The document then has the same share in the run that adds it and in a repeat of that run.
    """
    database.load("new_records", new_records)
    database.execute("""
        CREATE TABLE new_labels AS
        SELECT key, arg_min(label, doc) AS label FROM new_records GROUP BY key
    """)
    database.execute("""
        UPDATE documents SET label = new_labels.label FROM new_labels
        WHERE documents.is_repacked = 1 AND documents.key = new_labels.key
    """)


def _give_copies_their_own_keys(database: Database) -> None:
    """Replace the keys by ranks, so that the copies of a record are drawn one by one.

    As one unit, a text with many copies could exceed the budget by far.
    """
    database.execute("""
        CREATE OR REPLACE TABLE documents AS
        SELECT * REPLACE (
            dense_rank() OVER (ORDER BY key, CASE WHEN is_in_set = 1 THEN -1 ELSE doc END) AS key
        )
        FROM documents
    """)


def draw_documents(
    mix: Mix, columns: MixColumns, resources: QueryResources
) -> tuple[ValuesByDocument, list[MixValueReport]]:
    """Run the mix's queries, and return every selected document's `uses` and each share's tokens."""
    with open_units(mix, columns, resources) as database:
        query = "SELECT share, sum(budgeted_tokens) FROM units GROUP BY share"
        tokens_by_share = dict(database.fetch(query))
        available = np.array([tokens_by_share.get(n, 0) for n in range(len(mix.shares))], np.int64)
        wanted = mix.tokens_to_draw(available)
        # One document of a sample may stand for more tokens than a share wants, and is then drawn.
        rounds_up = columns.by_content or mix.sample_weights is not None
        if mix.is_of_sources and not rounds_up:
            wanted = _fit_to_largest_units(database, mix, available, wanted)
        drawn_tokens = _draw_units(database, available, wanted, rounds_up=rounds_up)
        if mix.is_of_sources:
            _draw_first_held_out_units(database)
        uses = ValuesByDocument.save(_stream_uses(database), resources.scratch / "uses")
    drawn = [
        MixValueReport(
            value=share.name,
            asked=share.fraction,
            tokens=drawn_tokens.get(number, 0),
            available=int(available[number]),
        )
        for number, share in enumerate(mix.shares)
    ]
    return uses, drawn


def _fit_to_largest_units(database: Database, mix: Mix, available: Array, wanted: Array) -> Array:
    """Return the tokens that each share should draw, if whole units would upset the proportions.

    A repository may be a large part of its share. The share that has the largest unit then stops
    at the nearest end of a unit that the other shares can match, and those are scaled to it.
    """
    largest_units = database.fetch(f"""
        SELECT share, max(budgeted_tokens) AS tokens FROM units WHERE share <> {NO_SHARE}
        GROUP BY share ORDER BY tokens DESC, share
    """)
    if not available.all() or largest_units[0][1] <= SHARE_TOLERANCE * wanted.sum():
        return wanted
    share = largest_units[0][0]
    remaining_tokens = wanted[share] % available[share]
    (ends,) = database.fetch(f"""
        SELECT
            coalesce(max(running_tokens) FILTER (running_tokens <= {remaining_tokens}), 0),
            min(running_tokens) FILTER (running_tokens > {remaining_tokens})
        FROM (
            SELECT sum(budgeted_tokens) OVER (ORDER BY key ROWS UNBOUNDED PRECEDING) AS running_tokens
            FROM units WHERE share = {share}
        )
    """)
    fractions = np.array([one.fraction for one in mix.shares])
    largest_size = min(mix.tokens_allowed(available) / fractions)
    stops = [int(wanted[share] - remaining_tokens + end) for end in ends]
    possible = [stop for stop in stops if 0 < stop / fractions[share] <= largest_size]
    if not possible:
        return wanted
    stop = min(possible, key=lambda stop: abs(stop - wanted[share]))
    fitted = np.asarray(np.floor(fractions * stop / fractions[share]), np.int64)
    fitted[share] = stop
    return fitted


def _draw_first_held_out_units(database: Database) -> None:
    """After `_draw_units`, make sure that each share which has held-out units draws one of them."""
    database.execute("""
        UPDATE uses_by_key SET uses = 1
        WHERE key IN (SELECT min(key) FROM uses_by_key WHERE budgeted_tokens = 0 GROUP BY share)
    """)


def describe_missed_shares(mix: Mix, drawn: Sequence[MixValueReport]) -> list[str]:
    """Return a note wherever whole documents and sets keep a mix from its shares or its budget."""
    total = sum(share["tokens"] for share in drawn)
    cause = "Documents and keep-together sets are drawn whole"
    notes = [
        f"{cause}, so the source {share['value']!r} has {share['tokens'] / total:.1%} of the "
        f"tokens, not {share['asked']:.1%}. More data, or smaller sets, would come closer."
        for share in drawn
        if abs(share["tokens"] - share["asked"] * total) > SHARE_TOLERANCE * total
    ]
    if mix.budget and abs(total - mix.budget) > SHARE_TOLERANCE * mix.budget:
        notes.append(f"{cause}, so the mix has {total:,} tokens for a budget of {mix.budget:,}.")
    return notes


def _draw_units(
    database: Database, available: Array, wanted: Array, *, rounds_up: bool
) -> dict[int, int]:
    """Create the table `uses_by_key`, and return how many tokens each share has drawn.

    A share makes whole passes over its units while it needs that many tokens. In a last, partial
    pass it takes each unit whose middle still lies within the tokens that remain.

    If it `rounds_up`, it takes each unit whose start does. The units that were drawn then have all
    the tokens that are wanted, so a second draw neither lacks any nor adds a unit.
    """
    unit_position = "running_tokens - budgeted_tokens"
    if not rounds_up:
        unit_position = "running_tokens - budgeted_tokens / 2"
    whole_passes, remaining_tokens = np.divmod(wanted, available.clip(min=1))
    quotas = ", ".join(
        f"({number}, {whole_passes[number]}, {remaining_tokens[number]})"
        for number in range(len(wanted))
    )
    database.execute(f"""
        CREATE TABLE uses_by_key AS
        SELECT
            key, share, budgeted_tokens,
            whole_passes + ({unit_position} < remaining_tokens)::INT AS uses
        FROM (
            SELECT *, sum(budgeted_tokens) OVER (
                PARTITION BY share ORDER BY key ROWS UNBOUNDED PRECEDING
            ) AS running_tokens
            FROM units
            WHERE share <> {NO_SHARE}
        )
        JOIN (VALUES {quotas}) AS quotas (share, whole_passes, remaining_tokens) USING (share)
    """)
    return dict(
        database.fetch("SELECT share, sum(budgeted_tokens * uses) FROM uses_by_key GROUP BY share")
    )


def _stream_uses(database: Database) -> Iterator[Array]:
    """After `_draw_units`, yield each document with its `uses` or NO_SHARE, in order."""
    database.execute(f"""
        CREATE TABLE uses_by_document AS
        SELECT doc, coalesce(uses, {NO_SHARE})::SMALLINT AS uses
        FROM documents LEFT JOIN uses_by_key USING (key)
    """)
    return database.stream("SELECT doc, uses FROM uses_by_document ORDER BY doc")


def _set_uses(
    uses_by_document: ValuesByDocument, budgeted_split: Split, rows: DocumentRows
) -> None:
    sampled, uses = uses_by_document.look_up(rows, "uses")
    # Only the budgeted split has repeats. A held-out document is never needed twice.
    is_budgeted = rows.split[sampled] == budgeted_split
    rows.uses[sampled] = np.where(is_budgeted, uses.clip(min=0), 1)
    rows.drop(sampled[uses == NO_SHARE], Status.NOT_IN_THE_MIX)
    rows.drop(sampled[uses == 0], Status.NOT_DRAWN)
