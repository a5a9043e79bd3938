"""This module finds the documents that contain a question of an evaluation set (`--decontaminate`).

`Evaluation.read` loads the sets, from files in any input format, and indexes their questions. The
select step then calls `Questions.matches` on each block of documents, and drops those that match.

Questions and documents are both folded to a stream of letters, without case, white space or
punctuation. A window is `_WINDOW_LETTERS` consecutive letters. A document contains a question if it
has most of the question's windows, at about the right distances from each other, and both of its
ends. The more questions share a window, the less it counts.
"""

import functools
import tempfile
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import xxhash

from defrag.folder.manifest import EvaluationSet
from defrag.folder.report import Contamination, ContaminationMatch
from defrag.read.files import InputFile
from defrag.read.inputs import find_sources
from defrag.read.records import BadRecord, RecordBlock, check_no_absent_fields, find_absent_fields
from defrag.read.sources import ReadContext, Source
from defrag.read.splits import ALL_SPLITS
from defrag.read.text_files import TextFiles
from defrag.settings import Settings
from defrag.support.arrays import Array, concatenate_ranges, lengths_to_offsets, mark_run_starts
from defrag.support.errors import DefragError, log, redact_url
from defrag.support.files import compute_digest
from retrievers import Fragments
from retrievers.kernels import kernel, signed
from retrievers.terms import MARK, SEPARATOR, UNSPACED, get_character_table

#: About four words. A shorter window tolerates more edits, but occurs more often by accident.
#: A character of a script without spaces counts as three letters.
_WINDOW_LETTERS = 20
#: A shorter question is too common a phrase to count, unless its answer follows soon after it.
_MIN_LETTERS_WITHOUT_ANSWER = 40
#: The answer must lie within so many letters after such a question.
_ANSWER_SEARCH_LETTERS = 120
#: A window that occurs so often among the questions is their template, and counts for nothing.
_TEMPLATE_OCCURRENCES = 8
#: A match needs this share of a question's weight. Less would also drop texts that it only quotes.
_MIN_MATCHED_WEIGHT = 0.7
#: A match may lack so many letters at each end, or shift by so many where the text was edited.
_TOLERANCE_LETTERS = 16
#: The report quotes so many characters of a match, and lists so many matches for each file.
_QUOTED_CHARACTERS = 400
_REPORTED_MATCHES = 100
#: So many windows are hashed at a time, which keeps their hashes in the processor's cache.
_WINDOWS_PER_SLICE = 1 << 16
#: The columns of `get_character_table()` with a character's kind, and with its folded form.
_KIND = 0
_FOLDED = 2

#: A record's question is in the first of these fields that it has.
_QUESTION_FIELDS = (
    "question",
    "question.stem",
    "question.text",
    "question_stem",
    "problem",
    "problem_statement",
    "query",
    "prompt",
    "instruction",
    "goal",
    "ctx",
    "sentence",
    "input",
    "inputs",
    "messages",
    "conversations",
    "turns",
    "text",
)
#: Every value in any of these fields counts as an answer.
_ANSWER_FIELDS = (
    "answer",
    "answers",
    "answers.text",
    "answer.value",
    "solution",
    "target",
    "output",
    "choices",
    "choices.text",
    "options",
)


class EvaluationItem(NamedTuple):
    """One question of an evaluation set."""

    question: str
    answers: list[str]
    #: The number of its file among all evaluation files, and its line there.
    file: int
    line: int


class QuestionMatch(NamedTuple):
    """A question that was found in a fragment."""

    #: The fragment's position among those that were searched.
    row: int
    #: The number of the question's evaluation file, and its line there.
    file: int
    line: int
    #: The fragment's own text where it matched.
    words: str


class _FoldedText(NamedTuple):
    """Texts as one stream of folded letters."""

    letters: Array
    #: Text i has the letters from `offsets[i]` up to `offsets[i + 1]`.
    offsets: Array
    #: The same for each token of the texts, end to end.
    token_offsets: Array


class _QuestionWindows(NamedTuple):
    """Windows of questions, as parallel arrays that are sorted by hash."""

    hashes: Array
    #: The item whose question has the window, and the letter at which it starts there.
    items: Array
    positions: Array


class _WindowHits(NamedTuple):
    """Occurrences of indexed windows in folded text, as parallel arrays."""

    #: The window's row in the index.
    windows: Array
    #: The letter at which it starts in the folded text, and the fragment that has that letter.
    positions: Array
    rows: Array


class Questions(NamedTuple):
    """An index of the questions' windows. It is all arrays, so that tasks can map it from files."""

    #: This rules out most windows of a document cheaply.
    bloom_filter: Array
    #: For each window that counts, in ascending order of hash: its hash, its item, its position in
    #: that item's question, and its weight. The weights of an item add up to 1.
    window_hashes: Array
    window_items: Array
    window_positions: Array
    window_weights: Array
    #: [items, 2]: the number of each item's file, and its line there.
    item_origins: Array
    #: [items, 2]: the positions of each item's first and last window that counts.
    item_ends: Array
    #: [answers, 3]: for each answer to a short question, its item, its length in letters and its hash.
    answers: Array

    def matches(self, fragments: Fragments) -> Iterator[QuestionMatch]:
        """Yield the questions that the fragments contain: at most one for each fragment and file."""
        text = _fold_to_letters(fragments)
        hits = self._find_window_hits(text)
        reported: set[tuple[int, int]] = set()
        for alignment in self._group_aligned_hits(hits):
            row = int(hits.rows[alignment[0]])
            windows = np.unique(hits.windows[alignment])
            item = self.window_items[windows[0]]
            file, line = self.item_origins[item].tolist()
            if (row, file) in reported or not self._covers_question(item, windows):
                continue
            start = hits.positions[alignment].min()
            stop = hits.positions[alignment].max() + _WINDOW_LETTERS
            fragment_end = text.offsets[row + 1]
            if stop > fragment_end:  # its last window runs on into the next fragment
                continue
            following = text.letters[stop : min(stop + _ANSWER_SEARCH_LETTERS, fragment_end)]
            if self._has_answer_if_needed(item, following):
                reported.add((row, file))
                yield QuestionMatch(row, file, line, _quote_letters(fragments, text, start, stop))

    def _find_window_hits(self, text: _FoldedText) -> _WindowHits:
        """Return a hit for each pair of a window in the text and an indexed window with its hash."""
        positions, hashes = _find_candidate_windows(text.letters, np.asarray(self.bloom_filter))
        first_equal = self.window_hashes.searchsorted(hashes)
        equal_counts = self.window_hashes.searchsorted(hashes, "right") - first_equal
        positions = positions.repeat(equal_counts)
        return _WindowHits(
            windows=concatenate_ranges(first_equal, equal_counts),
            positions=positions,
            rows=text.offsets.searchsorted(positions, "right") - 1,
        )

    def _group_aligned_hits(self, hits: _WindowHits) -> Iterator[Array]:
        """Yield the indices of each set of hits that may be one occurrence of a question.

        Its hits have the same fragment and item, and imply about the same start of the question.
        Sets whose weights add up to too little for a match are left out.
        """
        items = self.window_items[hits.windows]
        question_starts = hits.positions - self.window_positions[hits.windows]
        order = np.lexsort((question_starts, items, hits.rows))
        is_new_pair = mark_run_starts(hits.rows[order], items[order])
        is_shifted = np.diff(question_starts[order], prepend=0) > _TOLERANCE_LETTERS
        starts = np.flatnonzero(is_new_pair | is_shifted)
        stops = np.append(starts, len(order))[1:]
        weights = np.add.reduceat(self.window_weights[hits.windows[order]], starts)
        is_heavy_enough = weights >= _MIN_MATCHED_WEIGHT
        for start, stop in zip(starts[is_heavy_enough], stops[is_heavy_enough], strict=True):
            yield order[start:stop]

    def _covers_question(self, item: int, windows: Array) -> bool:
        """Return whether these distinct windows have most of an item's weight, and reach both ends."""
        positions = self.window_positions[windows]
        missing_at_ends = abs(self.item_ends[item] - [positions.min(), positions.max()])
        if missing_at_ends.max() > _TOLERANCE_LETTERS:
            return False
        return bool(self.window_weights[windows].sum() >= _MIN_MATCHED_WEIGHT)

    def _has_answer_if_needed(self, item: int, following: Array) -> bool:
        """Return whether the item needs no answer, or one of its answers is among these letters."""
        answers = self.answers[self.answers[:, 0] == item]
        if len(answers) == 0:  # only short questions have their answers indexed
            return True
        return any(
            answer_hash in _hash_windows(following, length).view(np.int64)
            for _, length, answer_hash in answers
        )


@dataclass(frozen=True)
class Evaluation:
    """The evaluation sets of a run, ready to be searched for."""

    questions: Questions
    #: What the report says of each evaluation file, as yet without any matches.
    files: list[Contamination]
    #: What the manifest remembers of each evaluation file.
    sets: list[EvaluationSet]
    #: This changes whenever the items do.
    digest: str

    @classmethod
    def read(cls, paths: Sequence[Any], question_fields: Sequence[str]) -> "Evaluation | None":
        """Read and index the evaluation sets at these paths. Return None if there are no paths.

        The `question_fields` are tried for each record's question before the usual fields.
        """
        if not paths:
            if question_fields:
                raise DefragError("--question-field needs --decontaminate")
            return None
        reader = _ItemReader(question_fields)
        for path in dict.fromkeys(paths):
            reader.read_path(path)
        check_no_absent_fields(reader.unseen_fields)

        questions, is_unusable = _index_questions(reader.items)
        file_of_item = questions.item_origins[:, 0]
        files = [
            _summarize_file(name, is_unusable[file_of_item == number])
            for name, number in reader.file_numbers.items()
        ]
        return cls(questions, files, reader.sets, compute_digest(reader.items))

    def with_matches(
        self, matches: Iterable[tuple[int, ContaminationMatch]]
    ) -> list[Contamination]:
        """Return the report of each file, given all matches, each with the number of its file."""
        reports = [report | {"matches": []} for report in self.files]
        for file_number, match in matches:
            report = reports[file_number]
            report["documents"] += 1
            if report["documents"] <= _REPORTED_MATCHES:
                report["matches"].append(match)
        return reports


def _summarize_file(name: str, is_unusable: Array) -> Contamination:
    """Return the report of an evaluation file, given which of its items cannot be searched for.

    A few such items give a warning, and a file that has no others is an error.
    """
    if is_unusable.all():
        problem = f"no item of {name} is long and distinct enough to be looked for"
        raise DefragError(f"{problem}; does another --question-field hold the questions?")
    unusable = int(is_unusable.sum())
    if unusable:
        log.warning("%s: %d items are too short or too alike to look for", name, unusable)
    return Contamination(
        file=name, items=len(is_unusable), unusable=unusable, documents=0, matches=[]
    )


# Reading the items


class _ItemReader:
    """A reader that collects the items of evaluation files, and numbers those files."""

    def __init__(self, question_fields: Sequence[str]) -> None:
        self._question_fields = question_fields
        self.items: list[EvaluationItem] = []
        self.file_numbers: dict[str, int] = {}
        self.sets: list[EvaluationSet] = []
        #: The question fields that the user named, and in which no record has had a value yet.
        self.unseen_fields = set(question_fields)

    def read_path(self, path: Any) -> None:
        """Add the items of a file, folder, glob or URL, from all of its splits."""
        # Only text is read, so the chunk size, the EOS and the type of tokens are placeholders.
        reading = ReadContext(Settings.from_options(2, {"split": ALL_SPLITS}), 0, "uint16", None)
        count_before = len(self.items)
        with tempfile.TemporaryDirectory() as scratch:
            for source in find_sources(path, reading, Path(scratch)):
                self._read_source(source)
                self.sets += [_describe_set(file, self._question_fields) for file in source.files]
        if len(self.items) == count_before:
            raise DefragError(f"--decontaminate {redact_url(path)}: it has no items")

    def _read_source(self, source: Source) -> None:
        for read_block in source.blocks():
            if isinstance(source, TextFiles):
                self._add_lines(read_block())
            else:
                self._add_records(read_block())

    def _add_lines(self, block: RecordBlock) -> None:
        """Add an item for each line that is not blank, from a block whose records are text files."""
        for row, value in enumerate(block.field_values("text")):
            text = _pick_question(block, row, [value])
            for number, line in enumerate(text.splitlines(), 1):
                if line.strip():
                    self._add_item(line, [], block.file_of(row), number)

    def _add_records(self, block: RecordBlock) -> None:
        """Add an item for each record of a block."""
        self.unseen_fields.intersection_update(
            find_absent_fields(list(self.unseen_fields), [block])
        )
        fields = (*self._question_fields, *_QUESTION_FIELDS)
        columns = {field: block.field_values(field) for field in fields}
        columns["instruction"] = _replace_shared_instructions(
            columns["instruction"], columns["input"]
        )
        answer_columns = [block.field_values(field) for field in _ANSWER_FIELDS]
        lines_before = block.lines_before()
        for row, line in enumerate(block.lines):
            question = _pick_question(block, row, [column[row] for column in columns.values()])
            answers = [text for column in answer_columns for text in _extract_texts(column[row])]
            self._add_item(question, answers, block.file_of(row), lines_before + line)

    def _add_item(self, question: str, answers: list[str], file: str, line: int) -> None:
        file_number = self.file_numbers.setdefault(file, len(self.file_numbers))
        self.items.append(EvaluationItem(question, answers, file_number, line))


def _describe_set(file: InputFile, question_fields: Sequence[str]) -> EvaluationSet:
    """Describe an evaluation file by its bytes, which do not depend on how its items are parsed."""
    with file.open_raw() as raw:
        digest = xxhash.xxh3_128_hexdigest(raw.read())
    return EvaluationSet(file=file.name, digest=digest, question_fields=list(question_fields))


def _replace_shared_instructions(instructions: list[Any], inputs: list[Any]) -> list[Any]:
    """Return each record's instruction, or its input if other records have the same instruction.

    A shared instruction only states the task, and the input is then the question.
    """
    counts = Counter(map(str, instructions))
    questions = []
    for instruction, task_input in zip(instructions, inputs, strict=True):
        is_shared = bool(instruction) and counts[str(instruction)] > 1
        questions.append(task_input if is_shared and task_input else instruction)
    return questions


def _pick_question(block: RecordBlock, row: int, candidates: Sequence[Any]) -> str:
    """Return the first text among a record's candidate values, or raise an error if it has none.

    Of a conversation, that is the first turn that is not the system's.
    """
    for value in candidates:
        is_conversation = isinstance(value, list) and value and isinstance(value[0], Mapping)
        if is_conversation:
            turns = [turn for turn in value if turn.get("role", turn.get("from")) != "system"]
            value = [turn.get("content", turn.get("value")) for turn in turns]
        texts = _extract_texts(value)
        if texts:
            return texts[0]
    record = block.record_at(row)
    if isinstance(record, BadRecord):
        raise DefragError(f"{block.describe_location(row)}: {record.cause}")
    names = ", ".join(block.take([row]).field_names())
    problem = f"which of {names} is the question? Pass --question-field"
    raise DefragError(f"{block.describe_location(row)}: {problem}")


def _extract_texts(value: Any) -> list[str]:
    """Return, as text, the strings and numbers in a value or a list, other than blank ones."""
    items = value if isinstance(value, list) else [value]
    return [str(item) for item in items if type(item) in (str, int, float) and str(item).strip()]


# Building the index


def _index_questions(items: Sequence[EvaluationItem]) -> tuple[Questions, Array]:
    """Return the index, and a mask of the items that are too short or too common to search for."""
    text = _fold_to_letters(Fragments.from_texts(item.question for item in items))
    item_numbers = np.arange(len(items))
    original_of = _find_first_equal_texts(text)
    is_short = np.diff(text.offsets) < _MIN_LETTERS_WITHOUT_ANSWER
    short_answers = [
        (original_of[number], answer)
        for number in np.flatnonzero(is_short).tolist()
        for answer in items[number].answers
    ]
    answers = _index_answers(short_answers)

    # Equal questions are indexed once, and a short one only if it has an answer.
    has_answer = np.isin(item_numbers, answers[:, 0])
    is_indexed = (original_of == item_numbers) & (~is_short | has_answer)
    windows, weights = _weigh_windows(_list_windows(text, is_indexed))
    total_weights = np.bincount(windows.items, weights, minlength=len(items))

    item_ends = np.tile([text.offsets[-1], -1], (len(items), 1))
    np.minimum.at(item_ends[:, 0], windows.items, windows.positions)
    np.maximum.at(item_ends[:, 1], windows.items, windows.positions)
    questions = Questions(
        bloom_filter=_build_bloom_filter(windows.hashes),
        window_hashes=windows.hashes,
        window_items=windows.items.astype(np.int32),
        window_positions=windows.positions.astype(np.int32),
        window_weights=(weights / total_weights[windows.items]).astype(np.float32),
        item_origins=np.array([(item.file, item.line) for item in items]),
        item_ends=item_ends,
        answers=answers,
    )
    return questions, total_weights[original_of] == 0


def _find_first_equal_texts(text: _FoldedText) -> Array:
    """Return, for each text, the number of the first text that has the same letters."""
    first_by_letters: dict[bytes, int] = {}
    firsts = []
    for number, (start, stop) in enumerate(pairwise(text.offsets)):
        firsts.append(first_by_letters.setdefault(text.letters[start:stop].tobytes(), number))
    return np.array(firsts)


def _index_answers(answers: list[tuple[int, str]]) -> Array:
    """Return a row of item, length and hash for each pair of item and answer.

    Only the start of a long answer is hashed.
    """
    text = _fold_to_letters(Fragments.from_texts(answer for _, answer in answers))
    lengths = np.diff(text.offsets).clip(max=_MIN_LETTERS_WITHOUT_ANSWER)
    rows = []
    for (item, _), start, length in zip(answers, text.offsets[:-1], lengths, strict=True):
        if length > 1:  # a single letter would be found anywhere
            hashes = _hash_windows(text.letters[start : start + length], length)
            rows.append((item, length, hashes.view(np.int64)[0]))
    return np.array(rows, np.int64).reshape(-1, 3)


def _list_windows(questions: _FoldedText, is_indexed: Array) -> _QuestionWindows:
    """Return every window of the questions that are to be indexed."""
    counts = (np.diff(questions.offsets) - _WINDOW_LETTERS + 1).clip(min=0)
    counts[~is_indexed] = 0
    items = np.arange(len(counts)).repeat(counts)
    positions = concatenate_ranges(np.zeros_like(counts), counts)
    hashes = _hash_windows(questions.letters, _WINDOW_LETTERS)[questions.offsets[items] + positions]
    order = np.argsort(hashes, kind="stable")
    return _QuestionWindows(hashes[order], items[order], positions[order])


def _weigh_windows(windows: _QuestionWindows) -> tuple[_QuestionWindows, Array]:
    """Return the windows that count, and their weights: 1 over the number of questions with each."""
    hash_number = np.cumsum(mark_run_starts(windows.hashes)) - 1
    is_first_in_question = mark_run_starts(windows.hashes, windows.items)
    questions_per_hash = np.bincount(hash_number, weights=is_first_in_question)
    # Repeats within one question, as in a row of numbers, say as little as those between questions.
    occurrences_per_hash = np.bincount(hash_number)
    is_kept = occurrences_per_hash[hash_number] < _TEMPLATE_OCCURRENCES
    kept = _QuestionWindows(*(column[is_kept] for column in windows))
    return kept, 1 / questions_per_hash[hash_number[is_kept]]


# Folding text to letters


def _fold_to_letters(fragments: Fragments) -> _FoldedText:
    """Return the fragments' text as letters, without case, white space or punctuation."""
    vocabulary_bytes, vocabulary_offsets = _flatten_vocabulary(tuple(fragments.pieces or ()))
    byte_count = int(np.diff(vocabulary_offsets)[fragments.tokens].sum())
    letters = np.empty(byte_count + 3, np.uint32)  # no character has more letters than bytes
    token_offsets = np.empty(len(fragments.tokens) + 1, np.int64)
    _fold_tokens(
        fragments.tokens,
        vocabulary_bytes,
        vocabulary_offsets,
        get_character_table(),
        letters,
        token_offsets,
    )
    letter_count = token_offsets[-1]
    return _FoldedText(letters[:letter_count], token_offsets[fragments.offsets], token_offsets)


@functools.lru_cache(maxsize=4)
def _flatten_vocabulary(token_bytes: Sequence[bytes]) -> tuple[Array, Array]:
    """Return the bytes of all tokens end to end, and the offset of each token id among them."""
    data = np.frombuffer(b"".join(token_bytes), np.uint8).copy()
    return data, lengths_to_offsets([len(piece) for piece in token_bytes])


@kernel
def _fold_tokens(
    tokens: Array,
    vocabulary_bytes: Array,
    vocabulary_offsets: Array,
    table: Array,
    letters: Array,
    token_offsets: Array,
) -> None:
    """Decode the tokens' bytes as UTF-8, and write each character's folded form to `letters`.

    `table` has the kind and the folded form of each code point below 0x10000. `token_offsets`
    receives the number of letters before each token, and then the total. A character may span tokens.
    """
    count = 0
    code_point = 0
    missing_bytes = 0  # of the character that is being decoded
    for i, token in enumerate(tokens):
        token_offsets[i] = count
        for position in range(vocabulary_offsets[token], vocabulary_offsets[token + 1]):
            byte = signed(vocabulary_bytes[position])
            if byte < 0x80:  # ASCII
                missing_bytes = 0
                # A separator is written too, and then overwritten. That spares the CPU a branch.
                letters[count] = table[byte, _FOLDED]
                if table[byte, _KIND] != SEPARATOR:
                    count += 1
            elif byte >= 0xC0:  # the first byte of a longer character
                if byte >= 0xF0:
                    missing_bytes = 3
                elif byte >= 0xE0:
                    missing_bytes = 2
                else:
                    missing_bytes = 1
                code_point = byte & (0x3F >> missing_bytes)
            elif missing_bytes > 0:  # one of its further bytes
                code_point = (code_point << 6) | (byte & 0x3F)
                missing_bytes -= 1
                if missing_bytes > 0 or code_point > 0xFFFF:
                    continue
                kind = signed(table[code_point, _KIND])
                if kind == MARK and count > 0:  # an accent merges with the letter before it
                    letters[count - 1] += table[code_point, _FOLDED]
                elif kind != SEPARATOR:
                    if kind == UNSPACED and code_point >= 0x800:
                        # Two fillers make it count as three letters.
                        letters[count] = 1
                        letters[count + 1] = 1
                        count += 2
                    letters[count] = table[code_point, _FOLDED]
                    count += 1
    token_offsets[-1] = count


def _quote_letters(fragments: Fragments, text: _FoldedText, start: int, stop: int) -> str:
    """Return, on one line, the original text of the tokens that gave `text.letters[start:stop]`."""
    first_token = text.token_offsets.searchsorted(start, "right") - 1
    stop_token = text.token_offsets.searchsorted(stop)
    passage = Fragments(fragments.tokens, np.array([first_token, stop_token]), fragments.pieces)
    words = passage.text(0, 4 * _QUOTED_CHARACTERS).split()  # a character has up to 4 bytes
    return " ".join(words)[:_QUOTED_CHARACTERS]


# Hashing and filtering windows


@kernel
def _hash_windows(letters: Array, size: int) -> Array:
    """Return a 64-bit rolling (Rabin-Karp) hash of each window of `size` letters, in order."""
    base = np.uint64(0x9E3779B97F4A7C15)
    base_to_the_size = np.uint64(1)
    for _ in range(size):
        base_to_the_size *= base
    hashes = np.empty(max(len(letters) - size + 1, 0), np.uint64)
    state = np.uint64(0)
    for i in range(len(letters)):
        state = state * base + letters[i]
        if i >= size:  # take out the letter that has left the window
            state -= base_to_the_size * letters[i - size]
        if i >= size - 1:
            hashes[i - size + 1] = state * base  # this spreads the last letter into the high bits
    return hashes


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
def _query_bloom_filter(hashes: Array, words: Array) -> Array:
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


def _find_candidate_windows(letters: Array, bloom_filter: Array) -> tuple[Array, Array]:
    """Return the positions and the hashes of the windows that pass the Bloom filter."""
    positions = [np.zeros(0, np.int64)]
    hashes = [np.zeros(0, np.uint64)]
    for start in range(0, len(letters), _WINDOWS_PER_SLICE):
        stop = start + _WINDOWS_PER_SLICE + _WINDOW_LETTERS - 1
        slice_hashes = _hash_windows(letters[start:stop], _WINDOW_LETTERS)
        passing = np.flatnonzero(_query_bloom_filter(slice_hashes, bloom_filter))
        positions.append(start + passing)
        hashes.append(slice_hashes[passing])
    return np.concatenate(positions), np.concatenate(hashes)
