"""Scan documents for the seeds of evaluation items, and judge the text around each seed."""

import functools
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from defrag.select.decontamination.evidence import Evidence, IndexedItem, IndexedSentence
from defrag.select.decontamination.index import ItemIndex, query_bloom_filter
from defrag.select.decontamination.letters import WINDOW, FoldedText, fold, hash_windows
from defrag.select.decontamination.sentences import QUESTION_MARKS
from defrag.select.decontamination.verdict import holds_item
from defrag.support.arrays import Array, concatenate_ranges
from retrievers import Fragments
from retrievers.kernels import kernel

#: A seed is worth judging if the document agrees with the item for so many letters around it, or
#: for half of the seed's sentence. Common phrases are shorter.
_CONVINCING_RUN = 30
#: An item's parts are looked for within its own length of a seed, and so many letters more.
_EXTRA_REACH = 200
#: The report quotes so many characters of a match.
_QUOTED_CHARACTERS = 400
#: So many windows are hashed at a time, which keeps their hashes in the processor's cache.
_WINDOWS_PER_SLICE = 1 << 16


class Match(NamedTuple):
    """An item that was found in a document."""

    #: The document's position among those that were searched.
    row: int
    #: The number of the item's evaluation file, and its line there.
    file: int
    line: int
    #: The document's own text where it matched.
    words: str


def search(index: ItemIndex, documents: Fragments, with_symbols: bool) -> Iterator[Match]:
    """Yield the items that the documents hold: at most one for each document and evaluation file."""
    text = fold(documents, with_symbols)
    load_item = functools.lru_cache(maxsize=1024)(functools.partial(_load_item, index))
    reported: set[tuple[int, int]] = set()
    judged_up_to = (-1, -1, 0)
    for row, number, position in _find_seeds(index, text).tolist():
        file, line, _, _ = index.items[number].tolist()
        if (row, file) in reported or (row, number, position) < judged_up_to:
            continue
        item = load_item(number)
        reach = item.length + _EXTRA_REACH
        # The text is long enough to serve the item's further seeds within reach too.
        start = max(position - reach, int(text.offsets[row]))
        stop = min(position + 2 * reach, int(text.offsets[row + 1]))
        judged_up_to = (row, number, position + reach)
        has_question_mark = functools.partial(_has_question_mark, text, start)
        evidence = Evidence(item, text.letters[start:stop].tobytes(), has_question_mark)
        if holds_item(item, evidence):
            span = evidence.span
            reported.add((row, file))
            yield Match(row, file, line, _quote(text, start + span.start, start + span.stop))


def _load_item(index: ItemIndex, number: int) -> IndexedItem:
    first, stop = index.sentence_offsets[number : number + 2]
    letters = index.letters[index.letter_offsets[first] : index.letter_offsets[stop]].tobytes()
    sentences = []
    start = 0
    for length, *columns in index.sentences[first:stop].tolist():
        sentences.append(IndexedSentence(letters[start : start + length], length, *columns))
        start += length
    return IndexedItem(sentences, int(index.items[number]["sharers"]))


def _has_question_mark(text: FoldedText, first_letter: int, position: int) -> bool:
    """Return whether a question mark lies before a letter, which counts from `first_letter`."""
    between = text.original_text(first_letter + position - 1, first_letter + position)
    return any(mark in between for mark in QUESTION_MARKS)


def _quote(text: FoldedText, start: int, stop: int) -> str:
    """Return, on one line, the text from which these letters were folded."""
    stop = min(stop, start + 3 * _QUOTED_CHARACTERS)
    last_character = text.original_text(stop - 1, stop)[:1]
    words = (text.original_text(start, stop - 1) + last_character).split()
    return " ".join(words)[:_QUOTED_CHARACTERS]


def _find_seeds(index: ItemIndex, text: FoldedText) -> Array:
    """Return sorted rows of a document, an item, and a letter at which that has a seed of the item."""
    hits = [np.zeros((0, 3), np.int64)]
    for start in range(0, len(text.letters), _WINDOWS_PER_SLICE):
        hashes = hash_windows(text.letters[start : start + _WINDOWS_PER_SLICE + WINDOW - 1])
        passing = np.flatnonzero(query_bloom_filter(hashes, index.bloom_filter))
        first_equal = index.seed_hashes.searchsorted(hashes[passing])
        equal_counts = index.seed_hashes.searchsorted(hashes[passing], "right") - first_equal
        seeds = index.seeds[concatenate_ranges(first_equal, equal_counts)]
        positions = (start + passing).repeat(equal_counts)

        seed_starts = index.letter_offsets[seeds["sentence"]] + seeds["position"]
        runs = _measure_runs(index.letters, seed_starts, text.letters, positions)
        half_sentences = index.sentences[seeds["sentence"]]["length"].astype(np.int64) // 2 - 3
        is_convincing = runs >= np.minimum(half_sentences, _CONVINCING_RUN)
        rows = text.offsets.searchsorted(positions, "right") - 1
        hits.append(np.column_stack([rows, seeds["item"], positions])[is_convincing])
    all_hits = np.vstack(hits)
    return np.asarray(all_hits[np.lexsort(all_hits.T[::-1])])


@kernel
def _measure_runs(first: Array, first_places: Array, second: Array, second_places: Array) -> Array:
    """Return for how many letters two texts agree around each pair of places, up to a limit."""
    runs = np.empty(len(first_places), np.int64)
    for row in range(len(runs)):
        i = first_places[row]
        j = second_places[row]
        ahead = 0
        most_ahead = min(len(first) - i, len(second) - j, _CONVINCING_RUN)
        while ahead < most_ahead and first[i + ahead] == second[j + ahead]:
            ahead += 1
        behind = 0
        while (
            behind < min(i, j, _CONVINCING_RUN) and first[i - behind - 1] == second[j - behind - 1]
        ):
            behind += 1
        runs[row] = ahead + behind
    return runs
