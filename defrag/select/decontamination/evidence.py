"""Measure what a stretch of a document has of an evaluation item. `verdict.py` judges the result.

All lengths and weights here count folded letters.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from typing import NamedTuple

from defrag.select.decontamination.letters import SYMBOLS
from defrag.select.decontamination.sentences import Role
from defrag.select.decontamination.typos import Span, find_exactly, find_with_typo

#: Text of this weight identifies an item.
ENOUGH_WEIGHT = 40
#: An item of which nothing is lacking is identified by this many letters, however common they are.
ENOUGH_LETTERS_IF_COMPLETE = 20
#: This share of the weight is "most" of a text.
MOST = 0.7
#: A question was made from a template if its weight is less than this share of its letters.
_TEMPLATE_RARITY = 0.5
#: That is likelier if most items of its pool have the same instruction.
_TEMPLATE_RARITY_UNDER_INSTRUCTION = 0.8
#: An answer follows its question within so many letters, and a short one within fewer, since it
#: would often occur by chance.
_ANSWER_DISTANCE = 120
_ANSWER_DISTANCE_PER_LETTER = 12
#: So many letters may lie between two sentences that are in order: a label, or what fills a blank.
_GAP = 12
_GAP_AT_BLANK = 80
#: An edited sentence has at least this share of its pieces, and so many letters at each end.
_LEAST_OF_EDITED = 0.5
_END = 5
#: A sentence that is not found counts for the share of its pieces that are, which have this length.
_PIECE = 9


class IndexedSentence(NamedTuple):
    """A sentence's letters, followed by its row in the index."""

    letters: bytes
    length: int
    weight: float
    role: int
    part: int
    is_optional: bool
    is_asking: bool
    has_question_mark: bool
    follows_blank: bool


class IndexedItem:
    """An item's sentences by their role. A choice, an answer or a passage is a list of sentences."""

    def __init__(self, sentences: Sequence[IndexedSentence], sharers: int) -> None:
        #: The number of different items that have this very question.
        self.sharers = sharers
        self.length = add_lengths(sentences)
        self.question = [sentence for sentence in sentences if sentence.role == Role.QUESTION]
        self.required = [sentence for sentence in self.question if not sentence.is_optional]
        self.choices = _group_parts(sentences, Role.CHOICE)
        self.answers = _group_parts(sentences, Role.ANSWER)
        self.passages = _group_parts(sentences, Role.PASSAGE)
        self.question_weight = add_weights(self.question)
        self.required_length = add_lengths(self.required)
        has_symbols = any(_has_symbols(sentence.letters) for sentence in self.required)
        is_short = self.required_length < ENOUGH_LETTERS_IF_COMPLETE
        self.is_short_formula = has_symbols and is_short
        shares_instruction = any(
            one.is_optional and one.length > ENOUGH_WEIGHT for one in self.question
        )
        rarity = _TEMPLATE_RARITY_UNDER_INSTRUCTION if shares_instruction else _TEMPLATE_RARITY
        is_common = self.question_weight <= rarity * self.required_length
        self.is_templated = is_common or self.is_short_formula
        #: Whether its passage has the whole question, as a premise may have its hypothesis.
        question = b"".join(sentence.letters for sentence in self.required)
        passages = (b"".join(sentence.letters for sentence in passage) for passage in self.passages)
        self.is_quotation = bool(question) and any(question in passage for passage in passages)
        #: Whether the question is still the same one if its first word is another.
        self.may_start_otherwise = not has_symbols and (
            self.required_length >= ENOUGH_WEIGHT
            or bool(self.choices)
            or any(sentence.has_question_mark for sentence in self.required)
        )


def _group_parts(sentences: Sequence[IndexedSentence], role: Role) -> list[list[IndexedSentence]]:
    parts = defaultdict(list)
    for sentence in sentences:
        if sentence.role == role and sentence.length > 0:
            parts[sentence.part].append(sentence)
    return list(parts.values())


def add_lengths(sentences: Sequence[IndexedSentence]) -> int:
    return sum(sentence.length for sentence in sentences)


def add_weights(sentences: Sequence[IndexedSentence]) -> float:
    return sum(sentence.weight for sentence in sentences)


class Evidence:
    """What a document has of an item. Each part is searched for only when it is asked for.

    `text` is the document's letters around a seed. `has_question_mark` says whether the document
    has one just before the letter at a position.
    """

    def __init__(
        self, item: IndexedItem, text: bytes, has_question_mark: Callable[[int], bool]
    ) -> None:
        self._item = item
        self._text = text
        self._has_question_mark = has_question_mark

    def has_asking_sentence(self, sentence: IndexedSentence) -> bool:
        """Return whether a sentence is there, and still asks even if its words were edited.

        An edited question must end in its question mark, since one word may be all that sets it
        apart from its source. Any other edited sentence must have both of its ends.
        """
        letters = sentence.letters
        if letters in self._text:
            return True
        spans = list(self._find_all(sentence))
        if not spans and self._measure(sentence) >= _LEAST_OF_EDITED:
            starts = [start for start, _ in find_exactly(letters[:_END], self._text)]
            stops = [stop for _, stop in find_exactly(letters[-_END:], self._text)]
            spans = [
                Span(start, stop)
                for start in starts
                for stop in stops
                if abs(stop - start - sentence.length) <= 2 * _GAP
            ]
        if sentence.has_question_mark:
            return any(self._has_question_mark(stop) for _, stop in spans)
        return bool(spans)

    def has_twice(self, sentence: IndexedSentence) -> bool:
        """Return whether the document has two exact copies of a sentence."""
        return self._text.count(sentence.letters) > 1

    def is_asked_and_answered(self, sentence: IndexedSentence) -> bool:
        """Return whether a reworded sentence still ends in its question mark, before an answer."""
        ends = self.ends_of_whole_question
        if not ends and self._measure(sentence) >= MOST:
            ends = [span.stop for span in find_exactly(sentence.letters[-_PIECE:], self._text)]
        is_last = sentence is self._item.required[-1] if self._item.required else True
        ends = [end for end in ends if self._has_question_mark(end) or not is_last]
        return self._measure_answer_after(ends) > 0

    @cached_property
    def span(self) -> Span:
        """The letters from the first to the last sentence of the question, or piece of one."""
        question = self._item.required or self._item.question
        spans = [span for span in map(self._find, question) if span and span.stop > span.start]
        if not spans:
            pieces = [
                piece for sentence in question for piece in _cut_into_pieces(sentence.letters)
            ]
            spans = [span for piece in pieces for span in find_exactly(piece, self._text)]
        return Span(
            min((span.start for span in spans), default=0),
            max((span.stop for span in spans), default=len(self._text)),
        )

    @cached_property
    def question_weight(self) -> float:
        """The weight of what the document has of the question, in any order."""
        return self.weigh(self._item.question)

    @cached_property
    def found_question_length(self) -> float:
        """The same in letters, with the labels and shared instructions that are there."""
        return sum(sentence.length * self._measure(sentence) for sentence in self._item.question)

    @cached_property
    def ends_of_whole_question(self) -> list[int]:
        """Where the document's copies of the whole question end.

        A copy may have one typo, or else another first word.
        """
        question = self._item.question
        if not self._item.required:  # All items have this question, so it is all there is to find.
            question = [one._replace(is_optional=one.length == 0) for one in question]
        if self._item.is_short_formula:
            ends = _find_in_order(self._item.required, self._text, most_typos=0)
            return [end for end in ends if not self._is_inside_longer_formula(end)]
        ends = _find_in_order(question, self._text, most_typos=1)
        if not ends and self._item.may_start_otherwise:
            ends = _find_in_order(_without_first_word(question), self._text, most_typos=0)
        return ends

    def _is_inside_longer_formula(self, end: int) -> bool:
        """Return whether symbols precede the question that ends here, or follow it and are no answer."""
        start = end - self._item.required_length
        following = self._text[end:]
        is_answered = any(following.startswith(answer[0].letters) for answer in self._item.answers)
        goes_on = _has_symbols(following[:1]) and bool(self._item.answers) and not is_answered
        return goes_on or _has_symbols(self._text[max(start - 1, 0) : start])

    @cached_property
    def found_choices(self) -> list[list[IndexedSentence]]:
        """The choices that the document has. A short one must be exact, as some differ by a letter."""
        found = []
        for choice in self._item.choices:
            length = add_lengths(choice)
            if length >= 2 * ENOUGH_WEIGHT and not self._item.is_templated:
                is_found = self.weigh(choice) >= MOST * add_weights(choice) > 0
            else:
                is_found = all(sentence.letters in self._text for sentence in choice)
            if is_found:
                found.append(choice)
        return found

    @cached_property
    def has_nearly_all_choices(self) -> bool:
        """Whether at most one choice is lacking, and at least one is there."""
        return len(self.found_choices) >= max(len(self._item.choices) - 1, 1)

    @cached_property
    def has_distinctive_choices(self) -> bool:
        """Whether several choices are there, and are enough to identify the item by themselves."""
        has_several = len(self.found_choices) >= max(len(self._item.choices) - 1, 2)
        return has_several and self.choice_weight >= ENOUGH_WEIGHT

    @cached_property
    def choice_weight(self) -> float:
        return sum(map(add_weights, self.found_choices))

    @cached_property
    def answer_weight(self) -> float:
        return max(map(self._weigh_if_mostly_found, self._item.answers), default=0)

    @cached_property
    def passage_weight(self) -> float:
        return max(map(self._weigh_if_mostly_found, self._item.passages), default=0)

    @property
    def has_passage(self) -> bool:
        return self.passage_weight > 0

    @cached_property
    def following_answer_length(self) -> int:
        """The length of an answer or a choice that follows the whole question, or 0."""
        return self._measure_answer_after(self.ends_of_whole_question)

    def _measure_answer_after(self, question_ends: Sequence[int]) -> int:
        """Return the length of the longest answer that starts soon after one of these positions."""
        longest = 0
        for answer in [*self._item.answers, *self._item.choices]:
            letters = b"".join(sentence.letters for sentence in answer)[:ENOUGH_WEIGHT]
            if len(letters) == 1 and letters.isalpha():  # This is a label, and occurs anywhere.
                continue
            distance = min(_ANSWER_DISTANCE_PER_LETTER * len(letters), _ANSWER_DISTANCE)
            for end in question_ends:
                if any(find_with_typo(letters, self._text[end : end + distance + len(letters)])):
                    longest = max(longest, len(letters))
        return longest

    def _weigh_if_mostly_found(self, sentences: Sequence[IndexedSentence]) -> float:
        weight = self.weigh(sentences)
        return weight if weight >= MOST * add_weights(sentences) else 0

    def weigh(self, sentences: Sequence[IndexedSentence]) -> float:
        """Return the weight of what the document has of these sentences."""
        return sum(one.weight * self._measure(one) for one in sentences if one.weight > 0)

    def _measure(self, sentence: IndexedSentence) -> float:
        """Return the share of a sentence that the document has."""
        if self._find(sentence):
            return 1
        pieces = _cut_into_pieces(sentence.letters)
        return sum(piece in self._text for piece in pieces) / max(len(pieces), 1)

    def _find(self, sentence: IndexedSentence) -> Span | None:
        return next(self._find_all(sentence), None)

    def _find_all(self, sentence: IndexedSentence) -> Iterator[Span]:
        return find_with_typo(sentence.letters, self._text)


def _cut_into_pieces(letters: bytes) -> list[bytes]:
    """Return pieces that overlap by two thirds, so that an edit spoils little more than itself."""
    return [letters[start : start + _PIECE] for start in range(0, len(letters) - _PIECE + 1, 3)]


def _has_symbols(letters: bytes) -> bool:
    return any(symbol in letters for symbol in SYMBOLS.encode())


def _is_gap(text: bytes, start: int, stop: int, is_blank: bool) -> bool:
    """Return whether two sentences may have these letters between them. A typo may blur their ends."""
    if is_blank:
        return -2 <= stop - start <= _GAP_AT_BLANK
    return -2 <= stop - start <= _GAP and not _has_symbols(text[start:stop])


def _without_first_word(question: Sequence[IndexedSentence]) -> list[IndexedSentence]:
    """Return a question without the first few letters that follow any opening labels."""
    sentences = list(question)
    for place, sentence in enumerate(sentences):
        is_label = sentence.is_optional and sentence.length <= _GAP
        if not is_label:
            cut = min(_GAP, sentence.length // 3)
            sentences[place] = sentence._replace(letters=sentence.letters[cut:])
            break
    return sentences


def _find_in_order(sentences: Sequence[IndexedSentence], text: bytes, most_typos: int) -> list[int]:
    """Return the ends of the text's copies of these sentences, in order and with few typos."""
    # For each place at which a copy of the sentences so far may end, its fewest typos.
    typos_by_end: dict[int, int] | None = None
    for sentence in sentences:
        if sentence.length == 0 or (sentence.is_optional and typos_by_end is None):
            continue
        reached = dict(typos_by_end or {}) if sentence.is_optional else {}
        for start, stop in find_with_typo(sentence.letters, text):
            earlier = [0]
            if typos_by_end is not None:
                earlier = [
                    n
                    for end, n in typos_by_end.items()
                    if _is_gap(text, end, start, sentence.follows_blank)
                ]
            if earlier:
                typos = min(earlier) + (text[start:stop] != sentence.letters)
                reached[stop] = min(typos, reached.get(stop, typos))
        typos_by_end = {end: typos for end, typos in reached.items() if typos <= most_typos}
        if not typos_by_end:
            return []
    return list(typos_by_end or ())
