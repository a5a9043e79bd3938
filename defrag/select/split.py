"""--validation: set each document's split, so that no text is both held out and trained on.

Every document has a sampling key, a hash that follows from that document alone. It is held out if
the key falls into the lowest share of the range, so it stays in its split as the corpus grows.

Duplicates and keep-together sets connect documents into clusters, which must not be divided. A
cluster takes the key of one member, so that it is as likely to be held out as a single document.
Documents from a packed folder that was split before keep the split that they have, except that a
held-out text takes its duplicates with it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from defrag.documents.buffer import CONSTRAINT, CONTENT_HASH, ID, WAS_HELD_OUT, Buffer, Field
from defrag.documents.exclusions import Exclusion, hashes_to_numpy
from defrag.documents.table import DocumentRows, DocumentTable, Split
from defrag.folder.lineage import ValidationRule
from defrag.select.duplicates import (
    NO_PAIRS,
    connected_components,
    find_duplicate_pairs,
    pair_equal_keys,
)
from defrag.select.queries import QueryResources, ValuesByDocument, as_records, export_columns
from defrag.settings import NamedSource
from defrag.support.arrays import (
    Array,
    group_rows_by_value,
    hash_integers,
    lengths_to_offsets,
    mark_run_starts,
)
from defrag.support.errors import DefragError
from defrag.support.workers import Workers
from retrievers import values
from retrievers.kernels import kernel, read_only

ADVICE_IF_TOO_ALIKE = "choose --validation-copies exact"
#: A cluster of up to this many documents may always be held out, even in a tiny corpus.
_SMALL_CLUSTER = 16
#: A document's sampling key, the share that is held out of its source, and the split that it must
#: keep, or _UNDECIDED.
_KEYS = [("key", np.uint64), ("share", np.float64), ("fixed_split", np.int8)]
_UNDECIDED = -1


def assign_splits(
    table: DocumentTable,
    rule: ValidationRule,
    set_field: str | None,
    folder: Path,
    resources: QueryResources,
    workers: Workers,
    sources: Sequence[NamedSource] = (),
) -> DocumentTable:
    """Set the column `split`. Documents that share a value of `set_field` stay in one split."""
    if rule.holds_out_everything:
        return table.update("splitting", _hold_out_everything, folder, workers)

    duplicate_pairs, set_pairs = pair_inseparable_documents(
        table, rule, set_field, resources, workers
    )

    rules = {"": rule} | {source.name: _adapt_rule(rule, source) for source in sources}

    # Most documents are in no cluster. The few others are decided here, all together.
    clustered_docs = np.unique(np.vstack([duplicate_pairs, set_pairs]))
    is_held_out = np.zeros(0, bool)
    if len(clustered_docs) > 0:
        parts = [part for part in np.array_split(clustered_docs, workers.count) if len(part) > 0]
        tasks = [(table, rules, part) for part in parts]
        keys = np.concatenate(workers.run("drawing", _sampling_keys_of, tasks))
        is_held_out = _hold_out_clusters(
            keys,
            clustered_docs.searchsorted(duplicate_pairs),
            clustered_docs.searchsorted(set_pairs),
            rule,
            table.record_count,
        )
    decided = ValuesByDocument.save(
        [as_records(doc=clustered_docs, is_held_out=is_held_out)], resources.scratch / "clustered"
    )
    set_split = partial(_set_split, table, rules, decided)
    return table.update("splitting", set_split, folder, workers, prefetch=True)


def _adapt_rule(rule: ValidationRule, source: NamedSource) -> ValidationRule:
    """Return the rule for one named source, whose keys are those that it would have by itself."""
    options = source.settings.options
    field = options["validation_by"]
    if field is None:
        field = options["keep_together"]
    share = rule.share if source.validation_share is None else source.validation_share
    return replace(rule, share=share, field=field or None)


def pair_inseparable_documents(
    table: DocumentTable,
    rule: ValidationRule,
    set_field: str | None,
    resources: QueryResources,
    workers: Workers,
) -> tuple[Array, Array]:
    """Return the pairs that connect duplicates, and those that connect the members of sets."""
    duplicate_pairs = find_duplicate_pairs(table, rule.near, resources, workers)
    # A template can give two records of the same text quite different tokens.
    hash_files = export_columns(
        table, "hashing", _list_hashes, resources.scratch / "texts", workers
    )
    (same_text_pairs,) = workers.run("comparing", pair_equal_keys, [(hash_files, resources)])
    duplicate_pairs = np.vstack([duplicate_pairs, same_text_pairs])
    set_fields = [name for name in dict.fromkeys([rule.field, set_field]) if name]
    return duplicate_pairs, _pair_members_of_sets(table, set_fields, resources, workers)


def _list_hashes(rows: DocumentRows) -> Array:
    """Return each selected document with the first half of its content hash."""
    selected = rows.selected()
    hashes = hashes_to_numpy(rows.block.table[CONTENT_HASH])[selected]
    return as_records(doc=rows.doc[selected], key=hashes.view(np.uint64)[::2])


def _hold_out_everything(rows: DocumentRows) -> None:
    rows.split[:] = Split.VALIDATION


def _set_split(
    table: DocumentTable,
    rules: Mapping[str, ValidationRule],
    decided: ValuesByDocument,
    rows: DocumentRows,
) -> None:
    """Give each document the split of its own key, or the one that was decided for its cluster."""
    selected = rows.selected()
    if len(selected) == 0:
        return
    keys = _sampling_keys(table, rules, rows, selected)
    rows.split[selected] = np.where(_is_held_out(keys), Split.VALIDATION, Split.TRAINING)
    clustered, is_held_out = decided.look_up(rows, "is_held_out")
    rows.split[clustered] = np.where(is_held_out, Split.VALIDATION, Split.TRAINING)


def _pair_members_of_sets(
    table: DocumentTable, field_names: list[str], resources: QueryResources, workers: Workers
) -> Array:
    """Return enough pairs to connect all documents that share a value in one of these fields."""
    pairs = [NO_PAIRS]
    for number, name in enumerate(field_names):
        hash_values = partial(_hash_field, Field(CONSTRAINT, name))
        folder = resources.scratch / f"sets-{number}"
        key_files = export_columns(table, "hashing", hash_values, folder, workers)
        pairs += workers.run("finding sets", pair_equal_keys, [(key_files, resources)])
    return np.vstack(pairs)


def _hash_field(field: Field, rows: DocumentRows) -> Array:
    """Return each selected document with the hash of its value in a field, or 0 if it has none."""
    selected = rows.selected()
    keys = [values.canonicalize(value) for value in rows.block.values(field, selected)]
    return as_records(doc=rows.doc[selected], key=values.hash_keys(keys))


def _sampling_keys_of(
    table: DocumentTable, rules: Mapping[str, ValidationRule], docs: Array
) -> Array:
    """Return `_sampling_keys` for ascending document numbers from any blocks."""
    located = list(table.open_store(prefetch=False).locate(docs))
    blocks = table.read(position for position, _, _ in located)
    keys = [
        _sampling_keys(table, rules, rows, wanted)
        for rows, (_, _, wanted) in zip(blocks, located, strict=True)
    ]
    return np.concatenate(keys)


def _sampling_keys(
    table: DocumentTable, rules: Mapping[str, ValidationRule], rows: DocumentRows, wanted: Array
) -> Array:
    """Return the sampling keys of some rows of a block, with the splits that they must keep.

    A key is the hash of the document's value in the rule's field, or else of its id, or else of its
    text. That must never change, or a new release would train on what an old one held out.
    `rules` has the rule of each named source, and under "" that of a run without such sources.
    """
    rule = rules[table.get_source_name(rows)]
    ids = rows.block.values(ID, wanted)
    field_values = [None] * len(wanted)
    if rule.field:
        field_values = rows.block.values(Field(CONSTRAINT, rule.field), wanted)
    inputs = table.load_inputs()
    names = []
    for document_id, value, input_number in zip(ids, field_values, rows.input[wanted], strict=True):
        is_text_file = "id_prefix" in inputs[input_number]
        if not is_text_file:
            names.append(values.canonicalize(value) or values.canonicalize_id(document_id))
        elif rule.field in ("path", "folder"):
            # A text file's id, path and folder depend on how the user spelled the path.
            names.append(None)
        else:
            names.append(values.canonicalize(value))

    keys = np.zeros(len(wanted), _KEYS)
    keys["key"] = values.hash_keys(names)
    keys["share"] = rule.share
    nameless = np.flatnonzero([not name for name in names])
    if len(nameless) > 0:
        keys["key"][nameless] = hash_letters(rows.documents(wanted[nameless]), table.eos_id)

    keys["fixed_split"] = _UNDECIDED
    if rule.inputs_were_split:
        # This is NaN for a document that was never in a split folder.
        was_held_out = np.array(rows.block.values(WAS_HELD_OUT, wanted), float)
        keys["fixed_split"][was_held_out == 1] = Split.VALIDATION
        if rule.keeps_training:
            keys["fixed_split"][was_held_out == 0] = Split.TRAINING
    keys["fixed_split"][rows.is_excluded_as(Exclusion.HELD_OUT)[wanted]] = Split.VALIDATION
    return keys


def hash_letters(documents: Buffer, eos_id: int) -> Array:
    """Return a 64-bit hash of each document's decoded bytes, without white space and the EOS.

    All lossless tokenizers agree on it. It decides the split of a document that has no id, so it
    must never change.
    """
    assert documents.pieces is not None
    piece_bytes = np.frombuffer(b"".join(documents.pieces), np.uint8)
    piece_offsets = lengths_to_offsets([len(piece) for piece in documents.pieces])
    hashes = np.zeros(len(documents), np.uint64)
    for array, rows in group_rows_by_value(documents.array_numbers):
        tokens = documents.arrays[array]
        starts = documents.starts[rows]
        lengths = documents.lengths[rows]
        ends_in_eos = tokens[starts + lengths - 1] == eos_id
        lengths = np.where(ends_in_eos, lengths - 1, lengths)
        hashes[rows] = _fnv1a(read_only(tokens), starts, lengths, piece_bytes, piece_offsets)
    return hash_integers(hashes)


@kernel
def _fnv1a(
    tokens: Array, starts: Array, lengths: Array, piece_bytes: Array, piece_offsets: Array
) -> Array:
    """Return the FNV-1a hash of each stretch of tokens' bytes, skipping spaces and control bytes."""
    hashes = np.empty(len(starts), np.uint64)
    for row in range(len(starts)):
        state = np.uint64(0xCBF29CE484222325)
        for token in tokens[starts[row] : starts[row] + lengths[row]]:
            for place in range(piece_offsets[token], piece_offsets[token + 1]):
                if piece_bytes[place] > 32:
                    state = (state ^ np.uint64(piece_bytes[place])) * np.uint64(0x100000001B3)
        hashes[row] = state
    return hashes


def _is_held_out(keys: Array) -> Array:
    """Return which documents are held out: by their fixed split, or else by their sampling key."""
    is_drawn = keys["key"] / 2.0**64 < keys["share"]
    is_undecided = keys["fixed_split"] == _UNDECIDED
    is_fixed_as_held_out = keys["fixed_split"] == Split.VALIDATION
    return np.asarray((is_undecided & is_drawn) | is_fixed_as_held_out)


def _hold_out_clusters(
    keys: Array, duplicate_pairs: Array, set_pairs: Array, rule: ValidationRule, record_count: int
) -> Array:
    """Return which of the documents in clusters are held out. The pairs are rows of `keys`.

    A document with a fixed split keeps it, unless it is trained on and duplicates a held-out one. It
    then counts as new. New documents follow their duplicates that have a fixed split, or else their
    sets. A cluster that is all new is drawn by one member's key.
    """
    keys = keys.copy()
    everyone = np.arange(len(keys))
    duplicates_of = connected_components(duplicate_pairs, everyone)
    is_fixed_as_held_out = keys["fixed_split"] == Split.VALIDATION
    has_held_out_duplicate = np.isin(duplicates_of, duplicates_of[is_fixed_as_held_out])
    keys["fixed_split"][has_held_out_duplicate & ~is_fixed_as_held_out] = _UNDECIDED

    set_of = connected_components(set_pairs, everyone)
    most_held_out = max(rule.share * record_count, _SMALL_CLUSTER)
    for pairs in (duplicate_pairs, np.vstack([duplicate_pairs, set_pairs])):
        cluster_of = _spread_fixed_splits(keys["fixed_split"], pairs)
        # Licence files or a template can connect most of a corpus, which must not all be held out.
        # A single set may be large, since the user asked for it.
        spans_several_sets = np.isin(cluster_of, cluster_of[set_of != set_of[cluster_of]])
        is_too_large = spans_several_sets & (np.bincount(cluster_of)[cluster_of] > most_held_out)
        forced_out = (keys["fixed_split"][is_too_large] == Split.VALIDATION).sum()
        if forced_out > 0:
            advice = "Leave those duplicates out of the input, or raise --validation."
            if rule.near:
                advice = f"To allow near-duplicates in different splits, {ADVICE_IF_TOO_ALIKE}."
            raise DefragError(
                f"Too many documents would have to be held out, because {forced_out:,} documents "
                f"are connected by duplicates to one that is held out. {advice}"
            )

    # The leader is chosen by a second hash of the keys. Choosing the lowest key itself would make
    # large clusters more likely to be held out.
    by_cluster = np.lexsort((hash_integers(keys["key"]), cluster_of))
    leaders = by_cluster[mark_run_starts(cluster_of[by_cluster])]
    leader_of = leaders[np.searchsorted(cluster_of[leaders], cluster_of)]
    keys["key"] = keys["key"][leader_of]
    keys["share"] = keys["share"][leader_of]
    return np.asarray(_is_held_out(keys) & ~is_too_large)


def _spread_fixed_splits(fixed_split: Array, pairs: Array) -> Array:
    """Let undecided documents take over, in place, the split of a decided one that they pair with.

    Undecided documents that pair with each other form a cluster, and all take the same split. If
    they touch both splits, validation wins. Returns each document's cluster.
    """
    is_new = fixed_split == _UNDECIDED
    cluster_of = connected_components(pairs[is_new[pairs].all(axis=1)], np.arange(len(is_new)))
    split_of_cluster = fixed_split.copy()
    for follower, leader in (pairs.T, pairs.T[::-1]):
        follows = is_new[follower] & ~is_new[leader]
        np.maximum.at(split_of_cluster, cluster_of[follower[follows]], fixed_split[leader[follows]])
    fixed_split[:] = split_of_cluster[cluster_of]
    return cluster_of
