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

import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from defrag.documents.buffer import CONSTRAINT, CONTENT_HASH, ID, READ, SOURCE, Field
from defrag.documents.exclusions import hash_texts_with_ids
from defrag.documents.table import DocumentRows, DocumentTable, Split, Status
from defrag.folder.report import MixValueReport
from defrag.select.input_names import NamedInputs, split_value
from defrag.select.queries import (
    Database,
    QueryResources,
    ValuesByDocument,
    as_records,
    export_columns,
)
from defrag.support.arrays import Array, hash_integers, numbers_to_arrow
from defrag.support.errors import DefragError, parse_count
from defrag.support.workers import Workers
from retrievers import values

#: As the field of --mix, this stands for the input that a document came from.
BY_INPUT = "input"
_ANY_VALUE = "*"
#: This stands in for a share's number, or for a count of uses, where no share covers a document.
NO_SHARE = -1
#: Matches VALUE[@LEAST[-MOST]]=SHARE[%], as in `books=0.3` or `books@8k-32k=10%`.
_SHARE_PATTERN = re.compile(
    r"(?P<value>.*?)"
    r"(?:@(?P<least>\d[\d.]*[kKmM]?)(?:-(?P<most>\d[\d.]*[kKmM]?))?)?"
    r" *= *(?P<number>\d*\.?\d+(?:e-\d+)?)(?P<percent>%?)"
)
#: Shares such as three times 0.33 may miss 1 by this much.
_ROUNDING_ALLOWED = 0.0101
#: An error about an empty share names this many of the values that do occur.
_EXAMPLES_SHOWN = 8


class Share(NamedTuple):
    """One value of --share."""

    #: What the user wrote before the equals sign, such as `books@8k`.
    name: str
    value: str
    #: The share covers documents of at least `least_tokens` and fewer than `most_tokens`.
    least_tokens: int
    most_tokens: float
    fraction: float


@dataclass(frozen=True)
class Mix:
    """The shares that the user asked for. A --budget alone is one share that covers everything."""

    shares: list[Share]
    budget: int | None
    #: The field whose values the shares name, or BY_INPUT.
    field: str | None
    max_repeats: float
    #: What the shares' values are compared with if the field is BY_INPUT. Until `with_inputs` says
    #: otherwise, every entry of the working folder counts as an input.
    inputs: NamedInputs
    blend_sources: Sequence[str] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> "Mix | None":
        """Parse and check the options. Return None if they ask for neither a budget nor shares."""
        shares = [_parse_share(text) for text in options["share"]]
        field = options["mix"]
        if field and not shares:
            raise DefragError("--mix needs a --share for each value, such as books=0.3")
        if not field and any(share.value != _ANY_VALUE for share in shares):
            raise DefragError("--share needs --mix, to name the field of its values")
        if not shares and not options["budget"]:
            if options["max_repeats"]:
                raise DefragError("--max-repeats needs --budget or --share")
            return None
        distinct = {(values.canonicalize(s.value), s.least_tokens, s.most_tokens) for s in shares}
        if len(distinct) < len(shares):
            raise DefragError("--share gives one value twice")
        if not shares:
            shares = [Share(_ANY_VALUE, _ANY_VALUE, 0, np.inf, 1.0)]
        total = sum(share.fraction for share in shares)
        if abs(total - 1) > _ROUNDING_ALLOWED:
            raise DefragError(f"the shares add up to {total:g}, not 1; *=SHARE stands for the rest")
        shares = [share._replace(fraction=share.fraction / total) for share in shares]
        max_repeats = options["max_repeats"] or 1
        return cls(shares, options["budget"], field, max_repeats, NamedInputs.from_names(["*"]))

    @property
    def stored_fields(self) -> list[Field]:
        """The record fields that the document table must store for this mix."""
        if self.field and self.field != BY_INPUT:
            return [Field(READ, self.field)]
        return []

    def with_inputs(self, names: Sequence[str], blend_sources: Sequence[str]) -> "Mix":
        """Return a copy that knows the paths, globs and URLs which the user named as inputs."""
        if self.field != BY_INPUT:
            return self
        return replace(self, inputs=NamedInputs.from_names(names), blend_sources=blend_sources)

    def label(self, field_values: Sequence[Any]) -> Array:
        """Return, for each value or input name, the first share that names it, or NO_SHARE."""
        if self.field == BY_INPUT:
            label_by_name = {name: self._label_input(name) for name in set(field_values)}
            return np.array([label_by_name[name] for name in field_values], np.int32)
        label_by_key: dict[str | None, int] = {}
        for number, share in self.named_shares():
            label_by_key.setdefault(values.canonicalize(share.value), number)
        label_by_key[None] = NO_SHARE
        keys = map(values.canonicalize, field_values)
        return np.array([label_by_key.get(key, NO_SHARE) for key in keys], np.int32)

    def _label_input(self, name: str) -> int:
        path = self.inputs.locate(name)
        for number, share in self.named_shares():
            if path.is_named_by(split_value(share.value)):
                return number
        return NO_SHARE

    def named_shares(self) -> list[tuple[int, Share]]:
        """Return the shares that name a value, and so not `*`, each with its number."""
        return [(n, share) for n, share in enumerate(self.shares) if share.value != _ANY_VALUE]

    def share_in_sql(self) -> str:
        """Return an SQL expression that gives a unit's share from its `label` and its `length`.

        Where several shares cover a unit, one with a range of lengths comes before one without, a
        value comes before `*`, and then the first that was given.
        """

        def precedence(number: int) -> tuple[bool, bool, int]:
            share = self.shares[number]
            has_no_range = share.name == share.value
            return has_no_range, share.value == _ANY_VALUE, number

        cases = []
        for number in sorted(range(len(self.shares)), key=precedence):
            share = self.shares[number]
            conditions = [f"length >= {share.least_tokens}"]
            if np.isfinite(share.most_tokens):
                conditions.append(f"length < {share.most_tokens}")
            if share.value != _ANY_VALUE:
                labels = [
                    str(n) for n, other in enumerate(self.shares) if other.value == share.value
                ]
                conditions.append(f"label IN ({', '.join(labels)})")
            cases.append(f"WHEN {' AND '.join(conditions)} THEN {number}")
        return f"CASE {' '.join(cases)} ELSE {NO_SHARE} END"

    def tokens_wanted(self, available: Array, example_values: Sequence[str] = ()) -> Array:
        """Return how many tokens each share should draw, given how many each has `available`.

        Without a budget, the mix is as large as its scarcest share allows. A share that cannot be
        filled is an error, which quotes the `example_values` if the share has no tokens at all.
        """
        fractions = np.array([share.fraction for share in self.shares])
        most = np.floor(available * self.max_repeats)
        wanted = np.floor(fractions * (self.budget or (most / fractions).min()))
        for number, share in enumerate(self.shares):
            name = "the input" if len(self.shares) == 1 else f"--share {share.name}"
            if available[number] == 0:
                problem = f"{name} has no tokens"
                if example_values:
                    problem += f"; {self.field} has values such as {', '.join(example_values)}"
                raise DefragError(problem)
            if wanted[number] > most[number]:
                repeats_needed = np.ceil(wanted[number] / available[number])
                raise DefragError(
                    f"{name} has {available[number]:,} tokens, and {wanted[number]:,.0f} are "
                    f"needed: lower --budget, or pass --max-repeats {repeats_needed:.0f}"
                )
        return np.asarray(wanted, np.int64)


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
    """Set the column `uses`, and drop the documents that are not drawn or that no share covers."""
    if mix.field == BY_INPUT:
        _check_shares_name_inputs(table, mix)
    resources = resources.within("mix")
    files = _export_documents(table, mix, sampling, resources, workers)
    new_records: list[Path] = []
    if sampling.by_content and mix.field == BY_INPUT:
        columns_of = partial(_label_new_records, table, mix, sampling)
        scratch = resources.scratch / "new-records"
        new_records = export_columns(table, "labelling", columns_of, scratch, workers)
    example_values = partial(_example_values, table, mix)
    task = (mix, files, example_values, resources, sampling.by_content, new_records)
    uses, drawn = workers.run("drawing", draw_documents, [task])[0]
    set_uses = partial(_set_uses, uses, sampling.budgeted_split)
    return MixResult(table.update("mixing", set_uses, folder, workers), drawn)


def _check_shares_name_inputs(table: DocumentTable, mix: Mix) -> None:
    """Raise an error if a share names none of the table's inputs, or is ambiguous."""
    entries = table.load_inputs()
    # A packed folder's entry is followed by those of its own inputs, which no share can name.
    first_entries = np.unique(table.open_store(prefetch=False).index["input"]).tolist()
    names = list(mix.blend_sources)
    for first, stop in pairwise([*first_entries, len(entries)]):
        if "packed" in entries[first]:
            stop = first + 1
        names += [entry["name"] for entry in entries[first:stop]]
    mix.inputs.check_values([share.value for _, share in mix.named_shares()], names)


def count_tokens_by_share(
    table: DocumentTable, mix: Mix, sampling: Sampling, resources: QueryResources, workers: Workers
) -> dict[int, int]:
    """Return the tokens that each share could draw from, by its number or NO_SHARE, and draw none."""
    files = _export_documents(table, mix, sampling, resources, workers)
    with _open_units(mix, files, resources, sampling.by_content) as database:
        return _count_tokens_by_share(database)


def _export_documents(
    table: DocumentTable, mix: Mix, sampling: Sampling, resources: QueryResources, workers: Workers
) -> list[Path]:
    columns_of = partial(_columns_for_the_mix, table, mix, sampling)
    return export_columns(table, "sampling", columns_of, resources.scratch / "documents", workers)


def _columns_for_the_mix(
    table: DocumentTable, mix: Mix, sampling: Sampling, rows: DocumentRows
) -> Array:
    """Return what the mix's queries need to know about a block's selected documents."""
    selected = rows.selected()
    keys, is_in_set = _compute_keys(sampling, rows, selected)
    lengths = rows.length[selected]
    return as_records(
        doc=rows.doc[selected],
        key=keys,
        is_in_set=is_in_set.astype(np.uint8),
        is_repacked=np.full(len(selected), rows.block.summary["is_repacked"], np.uint8),
        label=mix.label(_mixed_values(table, mix, rows, selected)),
        length=lengths,
        budgeted_tokens=np.where(rows.split[selected] == sampling.budgeted_split, lengths, 0),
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
    labels = mix.label(_mixed_values(table, mix, rows, new_rows))
    records = as_records(doc=rows.doc[new_rows], key=keys, label=labels)
    if any(share.value == _ANY_VALUE for share in mix.shares):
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


def _mixed_values(table: DocumentTable, mix: Mix, rows: DocumentRows, wanted: Array) -> list[Any]:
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
def _open_units(
    mix: Mix,
    files: list[Path],
    resources: QueryResources,
    by_content: bool,
    new_records: Sequence[Path] = (),
) -> Iterator[Database]:
    """Open a database with the tables `documents` and `units`, which has a row for each key.

    A set has the label of its first document, and the length of all its documents together.
    """
    with resources.open_database() as database:
        database.load("documents", files)
        if new_records:
            _take_labels_of_new_records(database, new_records)
        if by_content:
            _give_copies_their_own_keys(database)
        database.execute(f"""
            CREATE TABLE units AS
            SELECT key, {mix.share_in_sql()} AS share, budgeted_tokens
            FROM (
                SELECT
                    key,
                    arg_min(label, doc) AS label,
                    sum(length) AS length,
                    sum(budgeted_tokens)::BIGINT AS budgeted_tokens
                FROM documents
                GROUP BY key
            )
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


def _count_tokens_by_share(database: Database) -> dict[int, int]:
    return dict(database.fetch("SELECT share, sum(budgeted_tokens) FROM units GROUP BY share"))


def draw_documents(
    mix: Mix,
    files: list[Path],
    example_values: Callable[[], list[str]],
    resources: QueryResources,
    by_content: bool = False,
    new_records: Sequence[Path] = (),
) -> tuple[ValuesByDocument, list[MixValueReport]]:
    """Run the mix's queries, and return every selected document's `uses` and each share's tokens.

    The `files` hold `_columns_for_the_mix`, and the `new_records` hold `_label_new_records`.
    `example_values` is only called for an error message.
    """
    with _open_units(mix, files, resources, by_content, new_records) as database:
        tokens_by_share = _count_tokens_by_share(database)
        available = np.array([tokens_by_share.get(n, 0) for n in range(len(mix.shares))], np.int64)
        examples = example_values() if (available == 0).any() else []
        wanted = mix.tokens_wanted(available, examples)
        drawn_tokens = _draw_units(database, available, wanted, rounds_up=by_content)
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
    whole_passes, remaining_tokens = np.divmod(wanted, available)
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


def _example_values(table: DocumentTable, mix: Mix) -> list[str]:
    """Return a few of the values that do occur in the mix's field, from all over the table."""
    sample_size = 64
    examples: set[str] = set()
    for rows in table.read(range(0, table.block_count, table.block_count // sample_size + 1)):
        selected = rows.selected()
        sample = selected[:: len(selected) // sample_size + 1]
        for value in _mixed_values(table, mix, rows, sample):
            if value is not None:
                examples.add(f"{value!s:.60}")
    return sorted(examples)[:_EXAMPLES_SHOWN]


def _set_uses(
    uses_by_document: ValuesByDocument, budgeted_split: Split, rows: DocumentRows
) -> None:
    sampled, uses = uses_by_document.look_up(rows, "uses")
    # Only the budgeted split has repeats. A held-out document is never needed twice.
    is_budgeted = rows.split[sampled] == budgeted_split
    rows.uses[sampled] = np.where(is_budgeted, uses.clip(min=0), 1)
    rows.drop(sampled[uses == NO_SHARE], Status.NOT_IN_THE_MIX)
    rows.drop(sampled[uses == 0], Status.NOT_DRAWN)


def _parse_share(text: str) -> Share:
    """Parse one value of --share, such as `books=0.3`, `books@8k=10%` or `*=0.5`."""
    match = _SHARE_PATTERN.fullmatch(text.strip())
    if not match or not match["value"] or float(match["number"]) == 0:
        raise DefragError(
            f"--share must be a value and a share above 0, as books=0.3, not {text!r}"
        )
    fraction = float(match["number"])
    if match["percent"]:
        fraction /= 100
    return Share(
        name=text.rpartition("=")[0].strip(),
        value=match["value"],
        least_tokens=parse_count("share", match["least"]) if match["least"] else 0,
        most_tokens=parse_count("share", match["most"]) if match["most"] else np.inf,
        fraction=fraction,
    )
