"""Say why a share or a split did not get the documents that it needs.

The table keeps a row for every record, also for the dropped ones, so the cause can be counted and
need not be guessed. That takes further passes over the table, which only a failing run makes.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from defrag.documents.buffer import ID
from defrag.documents.table import DocumentRows, DocumentTable, Split, Status
from defrag.folder.lineage import ValidationRule
from defrag.folder.report import MixValueReport
from defrag.inheritance import RunSettings
from defrag.select.duplicates import connected_components, pair_equal_keys
from defrag.select.mix import (
    Mix,
    MixColumns,
    Sampling,
    export_mix_columns,
    open_units,
    read_mixed_values,
)
from defrag.select.queries import QueryResources, as_records, export_columns
from defrag.select.shares import ANY_VALUE, NO_SHARE
from defrag.select.split import ADVICE_IF_TOO_ALIKE, pair_inseparable_documents
from defrag.settings import OPTIONS
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.workers import Workers
from retrievers import values

#: An error about an empty share names this many of the values that do occur.
_EXAMPLES_SHOWN = 8
#: They are taken from about this many blocks, and as many rows of each.
_EXAMPLE_SAMPLE_SIZE = 64
#: The documents with these statuses were still there when the mix was drawn.
_REACHED_THE_MIX = (Status.SELECTED, Status.NOT_IN_THE_MIX, Status.NOT_DRAWN)
#: How a message names the records that have a status. Any other is called by its reason.
_WORDS_FOR_STATUS = {
    Status.NO_TOKENS: "empty or set aside",
    Status.REMOVED: "removed earlier",
    Status.NO_VALUE_TO_FILTER_BY: "dropped by --where, for lack of a value to filter by",
    Status.ALREADY_THERE: "already in a packed input",
    Status.TOO_SHORT: "dropped by --min-tokens",
    Status.TOO_LONG: "dropped by --max-tokens",
    Status.CONTAMINATED: "dropped by --decontaminate",
    Status.DUPLICATE: "dropped by --dedupe as duplicates",
    Status.NOT_IN_THE_MIX: "covered by no --share",
    Status.NOT_DRAWN: "not drawn for --budget or --share",
}


class Shortfall(DefragError):
    """The records that were read lack something which further records could supply."""


class _Grouping(NamedTuple):
    """Something that makes documents share a split, in the words of an error message."""

    #: The number of groups that it leaves.
    groups: int
    description: str
    remedy: str


@dataclass(frozen=True)
class Shortfalls:
    """Explains what the table of a run lacks after selection."""

    table: DocumentTable
    run: RunSettings
    resources: QueryResources
    workers: Workers

    def check_shares(self, mix: Mix, drawn: Sequence[MixValueReport]) -> None:
        """Raise if a share has no tokens, or fewer than it needs."""
        available = np.array([share["available"] for share in drawn])
        wanted = mix.tokens_wanted(available)
        lacking = np.flatnonzero((available == 0) | (wanted > mix.tokens_allowed(available)))
        if len(lacking) == 0:
            return
        # An empty share comes first, since no other budget helps it.
        number = int(min(lacking, key=lambda number: available[number] > 0))
        name = f"--share {mix.shares[number].name}"
        if not self.run.settings.options["share"]:
            name = "The input"
        elif mix.is_of_sources:
            name = f"The source {mix.shares[number].name!r}"
        if available[number] == 0:
            raise Shortfall(f"{name} has no tokens. {self._explain_empty_share(mix, number)}")

        advice = "lower --budget"
        repeats_needed = math.ceil(wanted[number] / available[number])
        if repeats_needed <= OPTIONS["max_repeats"].maximum:
            if self.run.settings.options["max_repeats"]:
                advice += f", or raise --max-repeats to {repeats_needed}"
            else:
                advice += f", or pass --max-repeats {repeats_needed}"
        raise Shortfall(
            f"{name} has {available[number]:,} tokens, but {wanted[number]:,} are needed. To make "
            f"the mix fit, {advice}."
        )

    def _explain_empty_share(self, mix: Mix, number: int) -> str:
        """Say what became of every record that has the share's value."""
        labels = [label for label, numbers in mix.shares_by_label.items() if number in numbers]
        if mix.shares[number].value == ANY_VALUE:
            labels = [NO_SHARE, *mix.shares_by_label]
        count_block = partial(_count_statuses_with_labels, self.table, mix, labels)
        statuses = sum(self.table.map_blocks("counting", count_block, self.workers), Counter[int]())
        if not statuses:
            return self._explain_absent_value(mix)

        causes = self._name_statuses(
            Counter({status: n for status, n in statuses.items() if status not in _REACHED_THE_MIX})
        )
        resources = self.resources.within("mix")
        sampling = Sampling.of_run(self.run)
        columns = export_mix_columns(
            self.table, mix, sampling, _REACHED_THE_MIX, resources, self.workers
        )
        task = (mix, number, labels, columns, resources)
        causes += self.workers.run("counting", count_causes_in_mix, [task])[0]
        return (
            "The records that it covers are "
            f"{_list_counts(causes or self._name_statuses(statuses))}. Change the options that "
            "take them away, or give its share to the others."
        )

    def _explain_absent_value(self, mix: Mix) -> str:
        if mix.matcher:
            return "The files that it names have no records. Give its share to the others."
        examples: set[str] = set()
        block_count = self.table.block_count
        for rows in self.table.read(range(0, block_count, block_count // _EXAMPLE_SAMPLE_SIZE + 1)):
            row_count = len(rows.doc)
            sample = np.arange(0, row_count, row_count // _EXAMPLE_SAMPLE_SIZE + 1)
            mixed_values = read_mixed_values(self.table, mix, rows, sample)
            examples.update(f"{value!s:.60}" for value in mixed_values if value is not None)
        explanation = f"No record has a value in the field {mix.field!r}"
        if examples:
            shown = ", ".join(sorted(examples)[:_EXAMPLES_SHOWN])
            explanation = (
                f"The field {mix.field} has values such as {shown}, but no record has this one"
            )
        limit = self.run.settings.options["limit"]
        if limit is not None and limit <= self.table.record_count:
            explanation += f" among the first {limit:,}, at which --limit ends the reading"
        return f"{explanation}."

    def explain_empty_split(self, split: Split) -> str:
        """Say why no document is packed in this split although the other has some, and what to do."""
        rule = self.run.validation
        assert rule is not None
        count_block = partial(_count_drops_in_split, split)
        statuses = sum(self.table.map_blocks("counting", count_block, self.workers), Counter[int]())
        change_share = "Raise --validation" if split is Split.VALIDATION else "Lower --validation"
        if statuses:
            return (
                f"The documents that fell into the {split.name.lower()} split are "
                f"{_list_counts(self._name_statuses(statuses))}. {change_share}, or keep more of them."
            )
        if rule.inputs_were_split:
            return (
                "The documents that a packed input held out stay held out, and so do their "
                "duplicates. Add other data, or repack that input with `--validation none` first."
            )
        return self._explain_few_draws(rule, change_share)

    def _explain_few_draws(self, rule: ValidationRule, change_share: str) -> str:
        """Say what joins the documents into too few groups. A group is drawn as a whole."""
        table = replace(self.table, decisions=None)  # The split came before most rules.
        documents = sum(table.map_blocks("counting", _count_selected, self.workers))
        causes = list(self._find_groupings(table, rule, documents))
        probability = f"a probability of {rule.share * 100:g}%"
        if not causes:
            return (
                f"Each document is held out with {probability}, and there are too few documents. "
                f"{change_share}, or add data."
            )
        remedies = [cause.remedy for cause in causes]
        if causes[-1].groups > 1:
            remedies.insert(0, change_share)
        advice = ", or ".join(remedies)
        return (
            f"Among the {documents:,} documents that were split, "
            f"{', and '.join(cause.description for cause in causes)}. Such documents are held out "
            f"together or not at all, with at most {probability}. {advice[0].upper()}{advice[1:]}."
        )

    def _find_groupings(
        self, table: DocumentTable, rule: ValidationRule, documents: int
    ) -> Iterator[_Grouping]:
        """Yield the sets, the ids and the duplicates, if they leave far fewer groups to draw from."""
        resources = self.resources.within("shortfall")
        workers = self.workers
        set_field = self.run.set_field
        duplicate_pairs, pairs = pair_inseparable_documents(
            table, rule, set_field, resources, workers
        )
        groups = _count_groups(pairs, documents)
        if groups < documents:
            names = " and ".join(map(repr, dict.fromkeys(filter(None, [rule.field, set_field]))))
            yield _Grouping(
                groups,
                f"the field {names} makes only {_quantify(groups, 'set')}",
                "form the sets by a field that has more values",
            )

        if not rule.field:
            id_files = export_columns(
                table, "hashing", _hash_ids, resources.scratch / "ids", workers
            )
            (id_pairs,) = workers.run("comparing", pair_equal_keys, [(id_files, resources)])
            ids = _count_groups(id_pairs, documents)
            if _is_far_fewer(ids, groups):
                pairs = np.vstack([pairs, id_pairs])
                groups = _count_groups(pairs, documents)
                yield _Grouping(
                    groups,
                    f"equal ids make only {_quantify(ids, 'group')}",
                    "name a field in which they differ as the --id-field",
                )

        clusters = _count_groups(np.vstack([pairs, duplicate_pairs]), documents)
        if not _is_far_fewer(clusters, groups):
            return
        exact_pairs = duplicate_pairs
        if rule.near:
            exact_rule = replace(rule, near=False)
            exact_pairs, _ = pair_inseparable_documents(
                table, exact_rule, set_field, resources, workers
            )
        joined = f"join everything into {_quantify(clusters, 'cluster')}"
        if _is_far_fewer(clusters, _count_groups(np.vstack([pairs, exact_pairs]), documents)):
            remedy = f"{ADVICE_IF_TOO_ALIKE} to allow near-duplicates in different splits"
            yield _Grouping(clusters, f"near-duplicates {joined}", remedy)
        else:
            yield _Grouping(
                clusters, f"exact duplicates {joined}", "add texts that are not duplicates"
            )

    def _name_statuses(self, statuses: Counter[int]) -> Counter[str]:
        """Return the same counts of records, by the words that say what became of them."""
        options = self.run.settings.options
        filters = [f"--{name}" for name in ("where", "split") if options.get(name)]
        filters = filters or ["a source's where or split"]
        words = _WORDS_FOR_STATUS | {Status.FILTERED_OUT: f"dropped by {' or '.join(filters)}"}
        return Counter(
            {words.get(Status(status), Status(status).reason): n for status, n in statuses.items()}
        )


def count_causes_in_mix(
    mix: Mix, number: int, labels: list[int], columns: MixColumns, resources: QueryResources
) -> Counter[str]:
    """Count the documents with these labels that reached the mix, by why this share has none."""
    share = mix.shares[number]
    listed_labels = ", ".join(map(str, labels))
    with open_units(mix, columns, resources) as database:
        groups = database.fetch(f"""
            SELECT
                share,
                units.label IN ({listed_labels}),
                units.length >= {share.least_tokens} AND units.length < {share.most_tokens},
                count(*), min(units.length), max(units.length)
            FROM documents JOIN units USING (key)
            WHERE documents.label IN ({listed_labels})
            GROUP BY ALL ORDER BY ALL
        """)
    causes = Counter[str]()
    outside_count = 0
    outside_lengths = []
    for winner, has_label, has_length, count, shortest, longest in groups:
        if not has_label:
            causes["in sets of --keep-together whose first document has another value"] += count
        elif not has_length:
            outside_count += count
            outside_lengths += [shortest, longest]
        elif winner == number:
            causes["held out by --validation, and so not counted towards any share"] += count
        else:
            causes[f"claimed by --share {mix.shares[winner].name}"] += count
    if outside_lengths:
        lengths = f"{min(outside_lengths):,} to {max(outside_lengths):,} tokens"
        causes[f"outside its range of lengths, with {lengths}"] = outside_count
    return causes


def _count_statuses_with_labels(
    table: DocumentTable, mix: Mix, labels: list[int], rows: DocumentRows
) -> Counter[int]:
    all_rows = np.arange(len(rows.doc))
    has_label = np.isin(mix.label(read_mixed_values(table, mix, rows, all_rows)), labels)
    return Counter(rows.status[has_label].tolist())


def _count_drops_in_split(split: Split, rows: DocumentRows) -> Counter[int]:
    """Count, by status, a block's documents that were given this split and were dropped later."""
    was_given_a_split = (rows.length > 0) & (rows.status != Status.ALREADY_THERE)
    return Counter(rows.status[was_given_a_split & (rows.split == split)].tolist())


def _count_selected(rows: DocumentRows) -> int:
    return len(rows.selected())


def _hash_ids(rows: DocumentRows) -> Array:
    selected = rows.selected()
    ids = [values.canonicalize_id(name) for name in rows.block.values(ID, selected)]
    return as_records(doc=rows.doc[selected], key=values.hash_keys(ids))


def _count_groups(pairs: Array, documents: int) -> int:
    """Return how many groups the pairs make of so many documents. A lone document is a group."""
    paired = np.unique(pairs)
    return documents - len(paired) + len(np.unique(connected_components(pairs, paired)))


def _is_far_fewer(count: int, other: int) -> bool:
    """Return whether a count is so much lower than another that the difference is worth naming."""
    return 3 * count <= 2 * other


def _list_counts(counts: Counter[str]) -> str:
    return " or ".join(f"{words} ({count:,})" for words, count in counts.most_common())


def _quantify(count: int, noun: str) -> str:
    return f"one {noun}" if count == 1 else f"{count:,} {noun}s"
