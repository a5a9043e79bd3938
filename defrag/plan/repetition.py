"""Finds the two kinds of repeated text that would mislead retrieval: near-duplicates and boilerplate.

Near-duplicates are fragments whose token 5-grams (shingles) have a Jaccard similarity of at least
0.8. MinHash sketches and locality-sensitive hashing (LSH) propose pairs, and the exact similarity
decides. A duplicate cluster is a set of fragments that such pairs connect. The planner keeps a
cluster's members out of each other's chunks. This test is cheap, because it decodes nothing.
Deduplication compares text instead (`defrag.select.similarity`), with the same kind of sketch.

Boilerplate is a passage that many documents repeat word for word, such as a footer or a licence. It
is hidden from the retriever, but stays in the chunks. To find it, a sample of the windows of a few
dozen bytes is counted, once for each document that has them. The windows' hashes choose the sample,
so every document chooses the same ones. A run of common windows is then widened to the passage's
own ends.
"""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Annotated, NamedTuple, TypedDict

import numpy as np

from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    index_within_runs,
    lengths_to_offsets,
    mark_run_starts,
)
from retrievers import Fragments
from retrievers.kernels import (
    find_root,
    inline,
    join_parts,
    kernel,
    kernel_helper,
    map_over_row_ranges,
    no_alloc_helper,
    prefetch,
    read_only,
    signed,
    unsigned,
)
from retrievers.protocol import splice_fragments

# Near-duplicates.
SHINGLE_TOKENS = 5
MIN_JACCARD = 0.8
SKETCH_BINS = 64  # of one byte each; more would save exact comparisons, and cost memory
SKETCH_BANDS = SKETCH_BINS // 4  # for LSH; the four bins of a band are read as one uint32
# The sketches of a pair at 0.8 agree in 51 bins on average, with a standard deviation of 3. A pair
# is compared exactly from _LIKELY_AGREEMENT bins on in the search for clusters, and from
# _POSSIBLE_AGREEMENT bins on within a group, where none may be missed.
_LIKELY_AGREEMENT = 42
_POSSIBLE_AGREEMENT = 28
_BUCKET_DEPTH = 4  # the latest fragments of each LSH bucket that a fragment is compared with
_MAX_MISSES = 3  # exact comparisons that a fragment may fail before its search ends
# No near-duplicate should cross from the training split to the validation split, so the search of
# `find_candidate_pairs` is wider: the bins in which a pair must agree, the rows of a bucket that a
# row is compared with, and the pairs that it may propose.
_CANDIDATE_AGREEMENT = 39
_CANDIDATE_BUCKET_DEPTH = 64
_CANDIDATES_PER_ROW = 4

# Boilerplate has at least so many bytes without white space, and occurs in so many documents. Less
# of either would take names and quotations too, which do relate texts.
MIN_PASSAGE_BYTES = 48
MIN_PASSAGE_DOCUMENTS = 8
_WINDOW_BYTES = 36  # shorter than a passage, so that each passage has several windows
_SAMPLE_ONE_IN = 4  # windows; a thinner sample would be faster, and miss more short passages
_UNKNOWN_TOKEN_BYTES = 4  # assumed for a token whose text is unknown
_MAX_TOKEN_BYTES = 16  # a longer token counts as this long
_COUNTED_FLAG = 128  # the bit of a window's counter that says the current document has been counted
_MAX_COUNT = _COUNTED_FLAG - 1
_PREFETCH_DISTANCE = 32  # windows whose counters are fetched from memory early
_PASSAGES_TALLIED = 16  # for each buffer
_PASSAGES_REPORTED = 5
_QUOTED_CHARACTERS = 240  # of each passage
# Keys of a tally.
_BOILERPLATE_TOKENS = "boilerplate"
_PASSAGE_PREFIX = "passage "


# Near-duplicates.


class _SketchedFragments(NamedTuple):
    """Fragments as the kernels take them. Fragment i is `tokens[offsets[i]:offsets[i + 1]]`."""

    tokens: Array
    offsets: Array
    sketches: Array


class NearDuplicateFinder:
    """Computes the fragments' MinHash sketches, and finds near-duplicates among them on request."""

    def __init__(self, fragments: Fragments) -> None:
        def sketch_rows(first: int, stop: int) -> Array:
            return _compute_sketches(fragments.tokens, fragments.offsets[first : stop + 1])

        #: The sketches, as uint8 of shape [fragments, SKETCH_BINS].
        self.sketches = np.concatenate(
            map_over_row_ranges(sketch_rows, fragments.offsets, fragments.threads)
        )
        self._fragments = _SketchedFragments(fragments.tokens, fragments.offsets, self.sketches)

    def find_clusters(self) -> Array:
        """Return each fragment's duplicate cluster, or -1 if it has no near-duplicate.

        A cluster's number is the row of one of its members.
        """
        band_keys = self.sketches.view(np.uint32)
        previous_in_bucket = _chain_buckets(self._fragments.offsets, band_keys)
        roots = _join_near_duplicates(self._fragments, band_keys, previous_in_bucket)
        cluster_sizes = np.bincount(roots)
        return np.where(cluster_sizes[roots] > 1, roots, -1).astype(np.int32)

    def mark_repeats(self, starts: Array) -> Array:
        """Return a mask of the fragments that have a near-duplicate earlier in their run.

        Run i is the fragments `starts[i]:starts[i + 1]`. Every pair in a run is compared.
        """
        return _mark_repeats(self._fragments, starts)

    def split_groups(
        self, rows: Array, bundle_offsets: Array, starts_group: Array, clusters: Array
    ) -> None:
        """Set `starts_group` at each bundle that has a near-duplicate earlier in its group.

        Span i of a plan is fragment `rows[i]`, and bundle j is the spans
        `bundle_offsets[j]:bundle_offsets[j + 1]`, which stay together. `clusters` is the result of
        `find_clusters`. Every pair in a group is compared, even those that the clusters miss.
        """
        _split_at_duplicates(self._fragments, clusters, rows, bundle_offsets, starts_group)


def find_candidate_pairs(sketches: Array, band: int) -> Array:
    """Return the pairs of sketches that are equal in this LSH band and agree in most other bins.

    The result has shape [pairs, 3]: the earlier row, the later row, and how many bins differ.
    """
    band_keys = sketches.view(np.uint32)
    # Another band sorts the rows of a crowded bucket, so that those most alike stand close.
    sort_keys = (band_keys[:, band].astype(np.uint64) << 32) | band_keys[:, band - 1]
    order = np.argsort(sort_keys, kind="stable")
    del sort_keys

    earlier_in_bucket = index_within_runs(band_keys[order, band])
    places = np.flatnonzero(earlier_in_bucket)
    depths = earlier_in_bucket[places].clip(max=_CANDIDATE_BUCKET_DEPTH)
    matches = _find_best_matches(read_only(sketches), order, places, depths)

    is_match = matches[:, :, 0] >= 0
    rows = order[places].repeat(is_match.sum(axis=1))
    other_rows, agreements = matches[is_match].T
    columns = [np.minimum(rows, other_rows), np.maximum(rows, other_rows), SKETCH_BINS - agreements]
    return np.stack(columns, 1)


@inline
def _hash_shingle(tokens: Array, start: int) -> np.uint64:
    """Return a 64-bit hash of the five tokens from `start` on."""
    low = np.uint64(tokens[start])
    low |= np.uint64(tokens[start + 1]) << np.uint64(21)
    low |= np.uint64(tokens[start + 2]) << np.uint64(42)
    high = np.uint64(tokens[start + 3]) | (np.uint64(tokens[start + 4]) << np.uint64(32))
    mixed = low * np.uint64(0x9E3779B97F4A7C15)
    return (mixed ^ (mixed >> np.uint64(29)) ^ high) * np.uint64(0xBF58476D1CE4E5B9)


@no_alloc_helper
def add_to_bins(min_hashes: Array, hashed: np.uint64) -> None:
    """Enter a shingle for one-permutation MinHash, in which each bin keeps its least hash.

    The top six bits of the hash pick the bin. An empty bin has all its bits set.
    """
    hash_bin = hashed >> np.uint64(58)
    min_hashes[hash_bin] = min(min_hashes[hash_bin], hashed)


@inline
def write_sketch(min_hashes: Array, sketch: Array) -> None:
    """Reduce bins, of which one at least is filled, to a sketch. An empty bin borrows from another."""
    for column in range(SKETCH_BINS):
        # The bins to borrow from come in a pseudo-random order that all sketches share.
        donor = column
        random_state = column + 1
        while min_hashes[donor] == ~np.uint64(0):
            random_state = (random_state * 0x2C9277B5 + 0xAC564B05) & 0xFFFFFFFF
            donor = random_state >> 26
        # Each bin keeps one byte, which it mixes in its own way.
        sketch[column] = (min_hashes[donor] * np.uint64(2 * column + 1)) >> np.uint64(32)


@kernel
def _compute_sketches(tokens: Array, offsets: Array) -> Array:
    """Return each fragment's MinHash sketch, which is zeros if it is shorter than a shingle."""
    sketches = np.zeros((len(offsets) - 1, SKETCH_BINS), np.uint8)
    min_hashes = np.empty(SKETCH_BINS, np.uint64)
    for row in range(len(sketches)):
        fragment = tokens[offsets[row] : offsets[row + 1]]
        if len(fragment) < SHINGLE_TOKENS:
            continue
        min_hashes[:] = ~np.uint64(0)
        for start in range(len(fragment) - SHINGLE_TOKENS + 1):
            add_to_bins(min_hashes, _hash_shingle(fragment, start))
        write_sketch(min_hashes, sketches[row])
    return sketches


@inline
def _count_equal_bins(sketches: Array, row: int, other: int) -> int:
    equal_bins = 0
    for column in range(SKETCH_BINS):
        equal_bins += int(sketches[row, column] == sketches[other, column])
    return equal_bins


@kernel
def _find_best_matches(sketches: Array, order: Array, places: Array, depths: Array) -> Array:
    """For each row `order[places[i]]`, find the most alike of the `depths[i]` rows just before it.

    The result has shape [places, _CANDIDATES_PER_ROW, 2]. It holds a matching row and its number of
    equal bins, or -1 where there are fewer matches.
    """
    matches = np.full((len(places), _CANDIDATES_PER_ROW, 2), -1)
    for number, place in enumerate(places):
        for other in order[place - depths[number] : place]:
            agreement = _count_equal_bins(sketches, order[place], other)
            worst_match = matches[number, np.argmin(matches[number, :, 1])]
            if agreement >= _CANDIDATE_AGREEMENT and agreement > worst_match[1]:
                worst_match[0] = other
                worst_match[1] = agreement
    return matches


@inline
def make_set(shingles: int) -> tuple[Array, Array, int]:
    """Return an empty hash table for so many shingles of two texts: its keys, owners and bits.

    Owner 1 is the first text, 2 is the second, 3 is both, and 0 marks a free slot.
    """
    table_bits = 4
    while (1 << table_bits) < 2 * shingles:
        table_bits += 1
    return np.empty(1 << table_bits, np.uint64), np.zeros(1 << table_bits, np.uint8), table_bits


@no_alloc_helper
def add_to_set(keys: Array, owners: Array, table_bits: int, hashed: np.uint64, owner: int) -> int:
    """Enter a shingle in a table of `make_set`, by linear probing, and return its earlier owners."""
    slot = signed(hashed >> np.uint64(64 - table_bits))
    while owners[slot] != 0 and keys[slot] != hashed:
        slot = (slot + 1) & (len(keys) - 1)
    earlier_owners = signed(owners[slot])
    keys[slot] = hashed
    owners[slot] |= owner
    return earlier_owners


@kernel_helper
def _has_high_jaccard(tokens: Array, offsets: Array, first_row: int, second_row: int) -> bool:
    """Return whether two fragments' shingles have an exact Jaccard similarity of 0.8 or more."""
    first_length = offsets[first_row + 1] - offsets[first_row]
    second_length = offsets[second_row + 1] - offsets[second_row]
    keys, owners, table_bits = make_set(first_length + second_length)
    union = 0
    intersection = 0
    for owner, row in ((1, first_row), (2, second_row)):
        for start in range(offsets[row], offsets[row + 1] - SHINGLE_TOKENS + 1):
            hashed = _hash_shingle(tokens, start)
            earlier_owners = add_to_set(keys, owners, table_bits, hashed, owner)
            union += earlier_owners == 0
            intersection += earlier_owners == 1 and owner == 2
    return intersection > 0 and intersection >= MIN_JACCARD * union


@inline
def _is_near_duplicate(
    tokens: Array, offsets: Array, sketches: Array, row: int, other: int
) -> bool:
    """Compare two fragments: first by their sketches, which rule out most pairs, then exactly."""
    if offsets[row + 1] - offsets[row] < SHINGLE_TOKENS:
        return False
    if _count_equal_bins(sketches, row, other) < _POSSIBLE_AGREEMENT:
        return False
    return _has_high_jaccard(tokens, offsets, row, other)


@kernel
def _chain_buckets(offsets: Array, band_keys: Array) -> Array:
    """Return, for each row and LSH band, the previous row in the same bucket, or -1.

    Buckets are slots of a hash table, so rows with different keys may share one. Fragments that are
    shorter than a shingle are in no bucket.
    """
    rows, bands = band_keys.shape
    previous_in_bucket = np.empty((rows, bands), np.int32)
    last_in_bucket = np.empty(4 * rows + 1, np.int32)
    for band in range(bands):
        last_in_bucket[:] = -1
        for row in range(rows):
            if offsets[row + 1] - offsets[row] < SHINGLE_TOKENS:
                previous_in_bucket[row, band] = -1
                continue
            hashed = (signed(band_keys[row, band]) * 0x2C1B3C6D) & 0xFFFFFFFF
            bucket = (hashed * len(last_in_bucket)) >> 32
            previous_in_bucket[row, band] = last_in_bucket[bucket]
            last_in_bucket[bucket] = row
    return previous_in_bucket


@kernel
def _join_near_duplicates(
    fragments: _SketchedFragments, band_keys: Array, previous_in_bucket: Array
) -> Array:
    """Join each fragment with the near-duplicates in its LSH buckets, and return each one's root.

    `band_keys` holds the sketches as [rows, bands]. The clusters are kept in a union-find forest.
    """
    tokens, offsets, sketches = fragments
    rows, bands = band_keys.shape
    parent = np.arange(rows)
    last_compared_with = np.full(rows, -1)
    for row in range(rows):
        misses = 0
        for band in range(bands):
            other = row
            for _ in range(_BUCKET_DEPTH):
                other = signed(previous_in_bucket[other, band])
                if other < 0 or misses == _MAX_MISSES:
                    break
                if last_compared_with[other] == row:
                    continue
                if band_keys[other, band] != band_keys[row, band]:
                    continue
                last_compared_with[other] = row
                other_root = find_root(parent, other)
                root = find_root(parent, row)
                if (
                    root == other_root
                    or _count_equal_bins(sketches, row, other) < _LIKELY_AGREEMENT
                ):
                    continue
                if _has_high_jaccard(tokens, offsets, row, other):
                    parent[root] = other_root
                else:
                    misses += 1
    for row in range(rows):
        parent[row] = find_root(parent, row)
    return parent


@kernel
def _split_at_duplicates(
    fragments: _SketchedFragments,
    clusters: Array,
    rows: Array,
    bundle_offsets: Array,
    starts_group: Array,
) -> None:
    """Do the work of `NearDuplicateFinder.split_groups`, which explains the arguments."""
    tokens, offsets, sketches = fragments
    group_start = 0
    for bundle in range(len(bundle_offsets) - 1):
        first = bundle_offsets[bundle]
        for row in rows[first : bundle_offsets[bundle + 1]]:
            if starts_group[first]:
                break
            for other in rows[group_start:first]:
                in_same_cluster = clusters[row] >= 0 and clusters[row] == clusters[other]
                if in_same_cluster or _is_near_duplicate(tokens, offsets, sketches, row, other):
                    starts_group[first] = True
                    break
        if starts_group[first]:
            group_start = first


@kernel
def _mark_repeats(fragments: _SketchedFragments, starts: Array) -> Array:
    """Mark each fragment with a near-duplicate earlier in its run, `starts[i]:starts[i + 1]`."""
    tokens, offsets, sketches = fragments
    is_repeat = np.zeros(len(sketches), np.bool_)
    for run in range(len(starts) - 1):
        for row in range(starts[run], starts[run + 1]):
            for other in range(starts[run], row):
                if _is_near_duplicate(tokens, offsets, sketches, row, other):
                    is_repeat[row] = True
                    break
    return is_repeat


# Boilerplate.


class Passage(TypedDict):
    """One passage of boilerplate in the report."""

    text: Annotated[str, "The passage's opening text. It is empty if the tokens' text is unknown."]
    share: Annotated[float, "The share of all tokens that lie in this passage."]
    times: Annotated[int, "The number of times that the passage occurs."]


class BoilerplateReport(TypedDict):
    """The passages that many documents repeat word for word, which retrieval has ignored."""

    share: Annotated[float, "The share of all tokens that are boilerplate."]
    commonest: Annotated[list[Passage], "These passages account for the most tokens."]


class Boilerplate(NamedTuple):
    """Where boilerplate occurs in some fragments. Occurrence i is `tokens[starts[i]:stops[i]]`."""

    #: Both ascend, and no two occurrences overlap.
    starts: Array
    stops: Array
    #: A hash that the occurrences of one passage share, even if their ends differ.
    passages: Array

    def remove_from(self, fragments: Fragments, rows: Array) -> Fragments:
        """Return these rows of the fragments without their boilerplate. `rows` must ascend."""
        if len(self.starts) == 0 and len(rows) == len(fragments):
            return fragments
        # A fragment with n occurrences has n + 1 stretches of other text, of which some are empty.
        starts = np.sort(np.concatenate([fragments.offsets[:-1], self.stops]), kind="stable")
        stops = np.sort(np.concatenate([self.starts, fragments.offsets[1:]]), kind="stable")
        stretch_counts = 1 + np.diff(self.starts.searchsorted(fragments.offsets))
        kept = concatenate_ranges(lengths_to_offsets(stretch_counts)[rows], stretch_counts[rows])
        return splice_fragments(
            fragments, rows, starts[kept], (stops - starts)[kept], stretch_counts[rows]
        )

    def tally(self, fragments: Fragments) -> dict[str, int]:
        """Count all tokens of boilerplate, and the tokens and occurrences of the largest passages.

        A passage's key holds its hash and its text, quoted from an occurrence of median length.
        """
        lengths = self.stops - self.starts
        passage_of = np.unique(self.passages, return_inverse=True)[1]
        tokens_by_passage = np.bincount(passage_of, lengths)
        counts = {_BOILERPLATE_TOKENS: int(lengths.sum())}
        for passage in np.argsort(-tokens_by_passage, kind="stable")[:_PASSAGES_TALLIED]:
            occurrences = np.flatnonzero(passage_of == passage)
            by_length = occurrences[np.argsort(lengths[occurrences], kind="stable")]
            median = by_length[len(by_length) // 2]
            text = _quote(fragments, self.starts[median], self.stops[median])
            name = str(self.passages[median])
            counts[f"{_PASSAGE_PREFIX}{name} {text}"] = int(tokens_by_passage[passage])
            counts[f"times {name}"] = len(occurrences)
        return counts


class _CommonWindows(NamedTuple):
    """The occurrences of the sampled windows that many documents have, in the order of the tokens."""

    hashes: Array
    #: The window's fragment, and the place of its last token among all tokens.
    rows: Array
    ends: Array
    #: The number of documents that have the window.
    counts: Array
    #: Whether the window begins a run of consecutive sampled windows that are all common.
    starts_run: Array


def find_boilerplate(fragments: Fragments, duplicate_clusters: Array) -> Boilerplate:
    """Find the passages that many fragments repeat. A duplicate cluster counts as one document."""
    tokens = fragments.tokens
    token_bytes = _measure_tokens(tuple(fragments.pieces or ()))
    is_counted = (duplicate_clusters < 0) | (duplicate_clusters == np.arange(len(fragments)))
    windows = _find_common_windows(fragments, token_bytes, is_counted)

    # Each run of common windows is one occurrence. Widen it from its first and its last window.
    firsts = np.flatnonzero(windows.starts_run)
    lasts = np.flatnonzero(np.roll(windows.starts_run, -1))
    starts = _widen(fragments, windows, firsts, is_counted, direction=-1)
    stops = _widen(fragments, windows, lasts, is_counted, direction=1) + 1
    # Widened occurrences may overlap, and then the earlier one keeps the shared tokens.
    stops = np.maximum.accumulate(stops)
    starts[1:] = np.maximum(starts[1:], stops[:-1])

    lengths = stops - starts
    bytes_before = lengths_to_offsets(
        token_bytes.take(tokens[concatenate_ranges(starts, lengths)], mode="clip")
    )
    is_long = np.diff(bytes_before[lengths_to_offsets(lengths)]) >= MIN_PASSAGE_BYTES

    # A passage is known by the least hash among its commonest windows.
    highest_counts = np.maximum.reduceat(windows.counts, firsts).repeat(lasts - firsts + 1)
    is_typical = windows.counts >= highest_counts / 2
    passages = np.minimum.reduceat(np.where(is_typical, windows.hashes, ~np.uint32(0)), firsts)
    return Boilerplate(starts[is_long], stops[is_long], passages[is_long])


def remove_boilerplate(fragments: Fragments) -> Fragments:
    """Return the fragments without the passages that many of them repeat."""
    boilerplate = find_boilerplate(fragments, NearDuplicateFinder(fragments).find_clusters())
    return boilerplate.remove_from(fragments, np.arange(len(fragments)))


def report_boilerplate(counts: Mapping[str, int]) -> BoilerplateReport | None:
    """Return the report's section on boilerplate, or None if boilerplate was not looked for.

    `counts` is the sum of every buffer's `Boilerplate.tally` and of the plan's tally.
    """
    if _BOILERPLATE_TOKENS not in counts:
        return None
    tokens_by_name: Counter[str] = Counter()
    texts = {}
    passage_keys = [key for key in counts if key.startswith(_PASSAGE_PREFIX)]
    # Buffers may quote one passage differently. The quotation with the most tokens comes last.
    for key in sorted(passage_keys, key=lambda key: counts[key]):
        name, text = key.removeprefix(_PASSAGE_PREFIX).split(" ", 1)
        tokens_by_name[name] += counts[key]
        texts[name] = text

    commonest = [
        Passage(text=texts[name], share=tokens / counts["tokens"], times=counts[f"times {name}"])
        for name, tokens in tokens_by_name.most_common(_PASSAGES_REPORTED)
    ]
    return {"share": counts[_BOILERPLATE_TOKENS] / counts["tokens"], "commonest": commonest}


def _quote(fragments: Fragments, start: int, stop: int) -> str:
    """Return the opening of `fragments.tokens[start:stop]` on one line, or "" if it has no text."""
    if not fragments.pieces:
        return ""
    passage = replace(fragments, offsets=np.array([start, stop]))
    words = passage.text(0, 4 * _QUOTED_CHARACTERS).split()
    return " ".join(words)[:_QUOTED_CHARACTERS]


@functools.lru_cache(maxsize=4)
def _measure_tokens(pieces: Sequence[bytes]) -> Array:
    """Return each token's bytes without white space. An extra last entry serves unknown ids."""
    sizes = [len(piece.strip()) for piece in pieces]
    sizes.append(_UNKNOWN_TOKEN_BYTES)
    return np.minimum(sizes, _MAX_TOKEN_BYTES).astype(np.uint8)


def _find_common_windows(
    fragments: Fragments, token_bytes: Array, is_counted: Array
) -> _CommonWindows:
    """Sample the fragments' windows, and keep those that many `is_counted` fragments have."""

    def sample_rows(first: int, stop: int) -> tuple[Array, Array, Array]:
        offsets = fragments.offsets[first : stop + 1]
        # These are allocated here because numpy asks for huge pages, and numba does not. Only the
        # pages that are written to take any memory.
        hashes, ends = np.empty((2, offsets[-1] - offsets[0] + 1), np.uint32)
        windows_by_row = _sample_windows(fragments.tokens, offsets, token_bytes, hashes, ends)
        count = windows_by_row.sum()
        return hashes[:count], ends[:count], windows_by_row

    parts = map_over_row_ranges(sample_rows, fragments.offsets, fragments.threads)
    hashes, ends_in_row, windows_by_row = map(join_parts, zip(*parts, strict=True))
    del parts

    window_offsets = lengths_to_offsets(windows_by_row)
    counters = np.zeros(max(len(hashes), 1 << 16), np.uint8)
    counts = _count_documents(hashes, window_offsets, is_counted, counters)

    common = np.flatnonzero(counts >= MIN_PASSAGE_DOCUMENTS)
    rows = window_offsets.searchsorted(common, "right") - 1
    skipped_before = common - np.arange(len(common))  # constant along consecutive windows
    return _CommonWindows(
        hashes=hashes[common],
        rows=rows,
        ends=fragments.offsets[rows] + ends_in_row[common],
        counts=counts[common],
        starts_run=mark_run_starts(rows, skipped_before),
    )


def _widen(
    fragments: Fragments,
    windows: _CommonWindows,
    chosen: Array,
    is_counted: Array,
    *,
    direction: int,
) -> Array:
    """Return the place of the first (`direction` -1) or last (1) token of each window's passage.

    Each of the `chosen` windows walks from its last token, within its fragment, for as long as many
    `is_counted` fragments with the same window meet the same tokens.
    """
    rows = windows.rows[chosen]
    places = windows.ends[chosen]
    votes = is_counted[rows]
    limits = fragments.offsets[rows] if direction < 0 else fragments.offsets[rows + 1] - 1

    walking = np.arange(len(places))
    # Walkers have the same history if they began at the same window and have met the same tokens.
    histories = windows.hashes[chosen].astype(np.int64)
    for _ in range(2 * _WINDOW_BYTES):
        can_move = places[walking] != limits[walking]
        walking = walking[can_move]
        next_tokens = fragments.tokens[places[walking] + direction]
        histories = np.unique((histories[can_move] << 31) | next_tokens, return_inverse=True)[1]

        is_common = np.bincount(histories, votes[walking])[histories] >= MIN_PASSAGE_DOCUMENTS
        if not is_common.any():
            break
        walking = walking[is_common]
        histories = histories[is_common]
        places[walking] += direction
    return places


@kernel
def _sample_windows(
    tokens: Array, offsets: Array, token_bytes: Array, hashes: Array, ends: Array
) -> Array:
    """Hash the window that ends at each token, and keep those whose hash is in the sample.

    Write the kept windows' `hashes`, and to `ends` the places of their last tokens within their
    fragments. Return how many windows each fragment has.
    """
    windows_by_row = np.zeros(len(offsets) - 1, np.int64)
    kept = 0
    for row in range(len(windows_by_row)):
        kept_before = kept
        rolling_hash = np.uint64(0)
        for place, token in enumerate(tokens[offsets[row] : offsets[row + 1]]):
            size = np.uint64(token_bytes[min(unsigned(token), unsigned(len(token_bytes) - 1))])
            mixed = (np.uint64(token) + np.uint64(1)) * np.uint64(0x9E3779B97F4A7C15) * size
            # Each byte shifts the hash by one bit, so its low bits depend only on the last bytes.
            rolling_hash = (rolling_hash << size) + (mixed ^ (mixed >> np.uint64(32)))
            window = rolling_hash & np.uint64((1 << _WINDOW_BYTES) - 1)
            hashed = (window * np.uint64(0xBF58476D1CE4E5B9)) >> np.uint64(32)

            # Every window is written, and the next overwrites it unless it is counted. That is
            # faster than a branch. A token of white space ends no window.
            hashes[unsigned(kept)] = hashed
            ends[unsigned(kept)] = place
            is_sampled = (hashed % np.uint64(_SAMPLE_ONE_IN) == 0) & (size > 0)
            kept += int(is_sampled)
        windows_by_row[row] = kept - kept_before
    return windows_by_row


@kernel
def _count_documents(hashes: Array, offsets: Array, is_counted: Array, counters: Array) -> Array:
    """Return, for each window, how many `is_counted` fragments have it, up to _MAX_COUNT.

    Fragment i has the windows `hashes[offsets[i]:offsets[i + 1]]`. `counters` is a zeroed hash
    table in which windows may collide, so a count can be too high.
    """
    for row in range(len(is_counted)):
        if not is_counted[row]:
            continue
        row_hashes = hashes[offsets[row] : offsets[row + 1]]
        for place, hashed in enumerate(row_hashes):
            upcoming = min(offsets[row] + place + _PREFETCH_DISTANCE, len(hashes) - 1)
            prefetch(counters, _find_counter(hashes[upcoming], counters))
            slot = _find_counter(hashed, counters)
            # A flagged counter is above _MAX_COUNT, so a fragment adds to it only once.
            count = counters[slot]
            counters[slot] = (count + int(count < _MAX_COUNT)) | _COUNTED_FLAG
        for hashed in row_hashes:
            counters[_find_counter(hashed, counters)] &= _MAX_COUNT  # clears the flag

    counts = np.empty(len(hashes), np.uint8)
    for window, hashed in enumerate(hashes):
        counts[window] = counters[_find_counter(hashed, counters)]
    return counts


@inline
def _find_counter(hashed: np.uint32, counters: Array) -> np.uint64:
    """Scale a 32-bit hash to an index into `counters`."""
    return (np.uint64(hashed) * np.uint64(len(counters))) >> np.uint64(32)
