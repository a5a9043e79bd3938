"""Build the index of evaluation items: their letters, the weight of each sentence, and their seeds.

A sentence's weight is its number of letters, divided by the number of items that share them. So a
stock phrase, or a passage that several questions are about, counts for little. Rarity is measured
within a pool of items, which is usually one file, so that one set never hides another's items.

A seed is a window of an item's letters. Documents are scanned for the seeds alone. An item has only
a few, its rarest, so the index stays small and a stock phrase in a document costs no time.
"""

import itertools
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import xxhash

from defrag.select.decontamination.letters import WINDOW, fold, hash_windows
from defrag.select.decontamination.sentences import Role, Sentence
from defrag.support.arrays import (
    Array,
    concatenate_ranges,
    group_rows_by_value,
    index_within_runs,
    lengths_to_offsets,
    mark_run_starts,
)
from defrag.support.files import load_array, save_array
from retrievers import Fragments
from retrievers.kernels import kernel, signed

#: Two items that agree in these are one item, whatever their answers.
_IDENTIFYING_ROLES = {Role.QUESTION, Role.CHOICE, Role.PASSAGE}
#: Text that this many items share is a stock phrase.
_STOCK_COUNT = 8
#: The most seeds that an item takes from its sentences of each role.
_MOST_SEEDS = {Role.QUESTION: 8, Role.CHOICE: 3, Role.ANSWER: 2, Role.PASSAGE: 2}
#: Innocent documents often have answers, passages and short sentences, such as a name. So those, and
#: stock phrases, give seeds only until an item has this many.
_FEWEST_SEEDS = 3
_SHORT_SENTENCE = 40
#: Within a long sentence, the candidates for seeds lie so many letters apart.
_SEED_SPACING = 25
#: About so many windows are hashed or sorted at a time, which bounds the memory for that.
_WINDOWS_PER_BATCH = 1 << 20
_WINDOWS_PER_SORT = 1 << 22

SENTENCE = np.dtype(
    [
        ("length", "u4"),
        ("weight", "f4"),
        ("role", "u1"),
        ("part", "u4"),
        # Whether a copy of the item may lack it: it is a label, or part of its pool's template.
        ("is_optional", "?"),
        ("is_asking", "?"),
        ("has_question_mark", "?"),
        ("follows_blank", "?"),
    ]
)
ITEM = np.dtype(
    [
        ("file", "u4"),
        ("line", "u4"),
        ("sentences", "u4"),
        # The number of different items in its pool that have this very question.
        ("sharers", "u4"),
    ]
)
#: `position` counts from the start of the seed's sentence, and is negative if it starts earlier.
_SEED = np.dtype([("hash", "u8"), ("item", "u4"), ("sentence", "u4"), ("position", "i4")])


class SplitItem(NamedTuple):
    """An item's sentences, with the number of its file and its line there."""

    sentences: list[Sentence]
    file: int
    line: int


class FoldedItems(NamedTuple):
    """Items whose sentences have been folded, but not yet weighed."""

    letters: Array
    sentences: Array
    items: Array
    #: A hash of each sentence's letters.
    sentence_hashes: Array
    #: [items, 2]: a hash of each item's question, and one of all but its answers.
    item_hashes: Array


class WeighedItems(NamedTuple):
    """Items with the weights of their sentences, and with their seeds."""

    letters: Array
    sentences: Array
    items: Array
    seeds: Array


class ItemIndex(NamedTuple):
    """The items that are searched for. It is all arrays, so that tasks can map it from files."""

    #: The letters of all sentences end to end, and the sentences of all items likewise.
    letters: Array
    sentences: Array
    items: Array
    #: Where each sentence starts in `letters`, and where each item starts in `sentences`.
    letter_offsets: Array
    sentence_offsets: Array
    #: The seeds in ascending order of their hashes, and those hashes by themselves.
    seeds: Array
    seed_hashes: Array
    #: This rules out most windows of a document cheaply.
    bloom_filter: Array

    @classmethod
    def join(cls, pools: Sequence[WeighedItems]) -> "ItemIndex":
        """Return the index of these pools, of which there is at least one."""
        letters, sentences, items, seeds = map(np.concatenate, zip(*pools, strict=True))
        seed_counts = [len(pool.seeds) for pool in pools]
        for column, lengths in (
            ("item", [len(pool.items) for pool in pools]),
            ("sentence", [len(pool.sentences) for pool in pools]),
        ):
            seeds[column] += lengths_to_offsets(lengths)[:-1].repeat(seed_counts).astype(np.uint32)
        seeds = seeds[np.argsort(seeds["hash"], kind="stable")]
        hashes = np.ascontiguousarray(seeds["hash"])
        letter_offsets = lengths_to_offsets(sentences["length"])
        sentence_offsets = lengths_to_offsets(items["sentences"])
        bloom_filter = _build_bloom_filter(hashes)
        return cls(
            letters, sentences, items, letter_offsets, sentence_offsets, seeds, hashes, bloom_filter
        )

    def save(self, folder: Path) -> None:
        """Write each array to a file in this folder."""
        folder.mkdir(parents=True, exist_ok=True)
        for name, array in zip(self._fields, self, strict=True):
            save_array(folder / f"{name}.npy", array)

    @classmethod
    def load(cls, folder: Path) -> "ItemIndex":
        """Map the arrays that `save` wrote."""
        return cls(*(load_array(folder / f"{name}.npy") for name in cls._fields))


def fold_items(items: Sequence[SplitItem], with_symbols: bool) -> FoldedItems:
    """Fold the sentences of a batch of items to letters."""
    all_sentences = [sentence for item in items for sentence in item.sentences]
    text = fold(Fragments.from_texts(sentence.text for sentence in all_sentences), with_symbols)
    letters = text.letters.tobytes()
    letters_by_sentence = [letters[a:b] for a, b in itertools.pairwise(text.offsets.tolist())]
    sentences = [
        (len(folded), 0, *sentence[1:])  # The columns after the weight are those of a Sentence.
        for sentence, folded in zip(all_sentences, letters_by_sentence, strict=True)
    ]

    item_hashes = [
        (
            _hash_text(item.sentences, {Role.QUESTION}),
            _hash_text(item.sentences, _IDENTIFYING_ROLES),
        )
        for item in items
    ]
    return FoldedItems(
        letters=text.letters.copy(),
        sentences=np.array(sentences, SENTENCE),
        items=np.array([(item.file, item.line, len(item.sentences), 1) for item in items], ITEM),
        sentence_hashes=np.array(list(map(xxhash.xxh3_64_intdigest, letters_by_sentence)), "u8"),
        item_hashes=np.array(item_hashes, np.uint64).reshape(-1, 2),
    )


def _hash_text(sentences: Sequence[Sentence], roles: set[Role]) -> int:
    text = "".join(sentence.text for sentence in sentences if sentence.role in roles)
    return xxhash.xxh3_64_intdigest("".join(text.casefold().split()).encode(errors="replace"))


def weigh_pool(batches: Iterable[FoldedItems]) -> WeighedItems:
    """Weigh the sentences of a pool of items by their rarity in it, and choose each item's seeds."""
    pool = FoldedItems(*map(np.concatenate, zip(*batches, strict=True)))
    sentences = pool.sentences
    letter_offsets = lengths_to_offsets(sentences["length"])
    item_of_sentence = np.arange(len(pool.items), dtype=np.int32).repeat(pool.items["sentences"])

    # An item that is listed several times, perhaps with other answers, makes nothing less rare.
    question_hashes, whole_hashes = pool.item_hashes.T
    _, first_listings, distinct_item = np.unique(whole_hashes, True, True)
    original_of_item = first_listings[distinct_item].astype(np.int32)
    original_of_sentence = original_of_item[item_of_sentence]
    pool.items["sharers"] = _count_owners(question_hashes, original_of_item)
    sentence_counts = _count_owners(pool.sentence_hashes, original_of_sentence)
    is_template = _find_template(pool, original_of_sentence, len(first_listings))
    sentences["is_optional"] |= is_template | (sentences["length"] == 0)

    is_counted = original_of_sentence == item_of_sentence
    window_counts = _count_windows(pool.letters, letter_offsets, item_of_sentence, is_counted)
    rarity = _average_rarity(window_counts, letter_offsets)
    sentences["weight"] = sentences["length"] * np.minimum(rarity, 1 / sentence_counts)
    sentences["weight"][sentences["is_optional"]] = 0

    first_letters = letter_offsets[lengths_to_offsets(pool.items["sentences"])[item_of_sentence]]
    seeds = [np.zeros(0, _SEED)]
    for _, rows in group_rows_by_value(first_letters // _WINDOWS_PER_BATCH):
        seeds.append(_choose_seeds(pool, rows, item_of_sentence, letter_offsets, window_counts))
    return WeighedItems(pool.letters, sentences, pool.items, np.concatenate(seeds))


def _find_template(pool: FoldedItems, owners: Array, item_count: int) -> Array:
    """Return which sentences most items have in the same place, counted from either end."""
    parts = np.cumsum(
        mark_run_starts(
            np.arange(len(pool.items)).repeat(pool.items["sentences"]), pool.sentences["role"]
        )
    )
    is_template = np.zeros(len(parts), bool)
    for places in (index_within_runs(parts), index_within_runs(parts[::-1])[::-1]):
        counts = _count_owners(pool.sentence_hashes + places.astype(np.uint64), owners)
        is_template |= counts > max(item_count / 2, 2)
    return is_template


def _count_owners(hashes: Array, owners: Array) -> Array:
    """Return, for each row, the number of different owners among the rows that have its hash."""
    order = np.lexsort((owners, hashes))
    hash_numbers = np.cumsum(mark_run_starts(hashes[order])) - 1
    owner_counts = np.bincount(hash_numbers, mark_run_starts(hashes[order], owners[order]))
    counts = np.empty(len(hashes), np.int64)
    counts[order] = owner_counts[hash_numbers]
    return counts


def _count_windows(
    letters: Array, letter_offsets: Array, item_of_sentence: Array, is_counted: Array
) -> Array:
    """Return the number of items, up to 255, that have the window which starts at each letter.

    Sorting brings equal windows together. A large pool is sorted in several parts, by hash.
    """
    counts = np.ones(len(letters), np.uint8)
    part_count = 1 + len(letters) // _WINDOWS_PER_SORT
    for part in range(part_count):
        keys = [np.zeros(0, np.uint64)]
        for start in range(0, len(letters), _WINDOWS_PER_BATCH):
            hashes = hash_windows(letters[start : start + _WINDOWS_PER_BATCH + WINDOW - 1])
            keys.append(_make_sort_keys(hashes, start, part, part_count))
        sorted_keys = np.concatenate(keys)
        sorted_keys.sort()
        _count_runs(sorted_keys, letter_offsets, item_of_sentence, is_counted, counts)
    return counts


@kernel
def _make_sort_keys(hashes: Array, first_position: int, part: int, part_count: int) -> Array:
    """Return a key for each window of one part: half of its hash, and then its position."""
    half = np.uint64(32)
    keys = np.empty(len(hashes), np.uint64)
    count = 0
    for i, value in enumerate(hashes):
        keys[count] = (value >> half << half) | np.uint64(first_position + i)
        count += ((value << half >> half) * np.uint64(part_count)) >> half == np.uint64(part)
    return keys[:count].copy()


@kernel
def _count_runs(
    keys: Array, letter_offsets: Array, item_of_sentence: Array, is_counted: Array, counts: Array
) -> None:
    """Set the count of each window in a run of equal ones to the number of items that have it.

    A repeat within one sentence counts too, since a row of zeros says as little as a stock phrase.
    """
    half = np.uint64(32)
    start = 0
    for stop in range(1, len(keys) + 1):
        if stop < len(keys) and keys[stop] >> half == keys[start] >> half:
            continue
        if stop - start > 1:
            count = 0
            previous = -1
            for key in keys[start:stop]:
                position = np.int64(key << half >> half)
                sentence = signed(np.searchsorted(letter_offsets, position, side="right")) - 1
                is_new_item = (
                    previous < 0 or item_of_sentence[sentence] != item_of_sentence[previous]
                )
                count += is_counted[sentence] and (is_new_item or sentence == previous)
                previous = sentence
            for key in keys[start:stop]:
                counts[key << half >> half] = min(max(count, 1), 255)
        start = stop


@kernel
def _average_rarity(window_counts: Array, letter_offsets: Array) -> Array:
    """Return the mean of 1 / count over the windows inside each sentence, or 1 if it has none."""
    rarity = np.ones(len(letter_offsets) - 1)
    for sentence in range(len(rarity)):
        start = letter_offsets[sentence]
        stop = letter_offsets[sentence + 1] - WINDOW + 1
        if stop > start:
            total = 0.0
            for position in range(start, stop):
                total += 1 / window_counts[position]
            rarity[sentence] = total / (stop - start)
    return rarity


def _choose_seeds(
    pool: FoldedItems,
    rows: Array,
    item_of_sentence: Array,
    letter_offsets: Array,
    window_counts: Array,
) -> Array:
    """Return the seeds of some consecutive items, whose sentences are these rows."""
    sentence_rows, starts = _list_candidate_seeds(
        pool.sentences, rows, item_of_sentence, letter_offsets
    )
    first_letter = letter_offsets[rows[0]]
    hashes = hash_windows(pool.letters[first_letter : letter_offsets[rows[-1] + 1]])
    seeds = np.zeros(len(starts), _SEED)
    seeds["hash"] = hashes[starts - first_letter]
    seeds["item"] = item_of_sentence[sentence_rows]
    seeds["sentence"] = sentence_rows
    seeds["position"] = starts - letter_offsets[sentence_rows]
    counts = window_counts[starts]
    roles = pool.sentences["role"][sentence_rows]

    is_short = pool.sentences["length"][sentence_rows] < _SHORT_SENTENCE
    # A copy may have something between two sentences, which would break a seed that spans both.
    is_fragile = pool.sentences["length"][sentence_rows] < WINDOW
    is_stock = counts >= _STOCK_COUNT
    is_fallback = is_stock | is_short | (roles > Role.CHOICE)

    # Take the best of each role. Sorting equally good ones by their hashes spreads them out.
    order = np.lexsort(
        (seeds["hash"], counts, is_fragile, is_stock, is_fallback, roles, seeds["item"])
    )
    role_numbers = np.cumsum(mark_run_starts(seeds["item"][order], roles[order]))
    most_seeds = np.array(list(_MOST_SEEDS.values()))
    best = order[index_within_runs(role_numbers) < most_seeds[roles[order]]]

    merits = (counts, is_fragile, roles, is_stock, is_fallback, seeds["item"])
    best = best[np.lexsort([column[best] for column in merits])]
    is_needed = index_within_runs(seeds["item"][best]) < _FEWEST_SEEDS
    return np.asarray(seeds[best[is_needed | ~is_fallback[best]]])


def _list_candidate_seeds(
    sentences: Array, rows: Array, item_of_sentence: Array, letter_offsets: Array
) -> tuple[Array, Array]:
    """Return the sentence and the first letter of each window that may become a seed.

    A sentence has one at each end, so that one survives any typo. A question's sentence that is
    shorter than a window has the window that ends with it, or else the question's first.
    """
    is_question = sentences["role"][rows] == Role.QUESTION
    item_numbers = np.cumsum(mark_run_starts(item_of_sentence[rows])) - 1
    question_starts = letter_offsets[rows[mark_run_starts(item_numbers)]][item_numbers]
    lengths = sentences["length"][rows].astype(np.int64)
    question_lengths = np.bincount(item_numbers, lengths * is_question)[item_numbers]

    has_window = np.where(is_question, question_lengths, lengths) >= WINDOW
    has_window &= ~sentences["is_optional"][rows]
    counts = np.where(has_window, 1 + -(-(lengths - WINDOW).clip(min=0) // _SEED_SPACING), 0)
    steps = concatenate_ranges(np.zeros_like(counts), counts)
    sentence_rows = rows.repeat(counts)
    last_starts = letter_offsets[sentence_rows + 1] - WINDOW
    starts = np.minimum(letter_offsets[sentence_rows] + steps * _SEED_SPACING, last_starts)
    return sentence_rows, np.maximum(starts, question_starts.repeat(counts))


def _build_bloom_filter(hashes: Array) -> Array:
    """Return a blocked Bloom filter of the hashes, in which each sets two bits of one 64-bit word.

    A hash's high half chooses the word, and two 6-bit fields of its low half choose the bits.
    """
    words = np.zeros(len(hashes) // 2 + 1024, np.uint64)
    word_of_hash = ((hashes >> 32) * np.uint64(len(words))) >> 32
    first_bit = np.uint64(1) << ((hashes >> 26) & 63)
    second_bit = np.uint64(1) << ((hashes >> 20) & 63)
    np.bitwise_or.at(words, word_of_hash, first_bit | second_bit)
    return words


@kernel
def query_bloom_filter(hashes: Array, words: Array) -> Array:
    """Return a mask of the hashes that may be in the filter that `_build_bloom_filter` made."""
    may_be_present = np.empty(len(hashes), np.bool_)
    half = np.uint64(32)
    six_bits = np.uint64(63)
    for i, value in enumerate(hashes):
        word = words[((value >> half) * np.uint64(len(words))) >> half]
        first_bit = word >> ((value >> np.uint64(26)) & six_bits)
        second_bit = word >> ((value >> np.uint64(20)) & six_bits)
        may_be_present[i] = first_bit & second_bit & np.uint64(1)
    return may_be_present
