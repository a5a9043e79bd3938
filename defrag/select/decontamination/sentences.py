"""Split an evaluation item into sentences, which are the units that a document has or lacks."""

import functools
import re
from enum import IntEnum
from typing import NamedTuple

from defrag.select.decontamination.items import Item

#: Only so many characters of a passage's end or of an answer's start are kept, and so many texts of
#: each role. That is plenty to support a match.
_LONGEST_SUPPORT = 2000
_MOST_TEXTS_PER_ROLE = 32

#: A document may have any word or phrase in the place of a blank, so a blank ends a sentence.
_BLANK = re.compile(
    "|".join(
        [
            r"(?<![\w}$])(?:\\?_)+(?![\w{])|_{2,}",  # underscores that are no part of a name or a formula
            r"<mask>|<blank>|@placeholder",
            r"(?<![\w\]])\[[a-z]{4,12}\](?!\()",  # a marker such as [MASK] or [step]
            r"（\s*）|(?<=[\u3400-\u9fff，])\(\s*\)",  # the empty brackets of Chinese exams
        ]
    ),
    re.IGNORECASE,
)
_SENTENCE_BREAK = re.compile(r"(?<=[.?!:;])\s+|(?<=[。？！：；])")
#: Copies often lose these, so they are no part of the question.
_FIGURE = re.compile(
    r"\[asy\].*?\[/asy\]|\\begin\{tikzpicture\}.*?\\end\{tikzpicture\}|<(?:img|image)\b[^>]*>"
    r"|!\[[^\]\n]*\]\([^)\n]*\)|\\includegraphics[^}\n]*\}",
    re.DOTALL,
)
#: A copy may give a function another name, so the name counts as a blank.
_FUNCTION_NAME = re.compile(r"\b(?:def|fn|func|function) (\w+)\(")
#: What a choice starts with: "(A)", "B.", "3)" or a dash.
_CHOICE_LABEL = re.compile(r"\s*(?:[(（][A-Za-z][)）]|[A-Za-z][)．、]|[A-Z][.:] |\d\) |- )\s*")
_CHOICES_ON_ONE_LINE = re.compile(r"\(A\) .+ \(B\) .+$")
#: A heading such as "Question:", or the number of an exercise.
_LABEL = re.compile(r"\W*(?:[^\s:：]{1,12}(?: [^\s:：]{1,12})?[:：]|\w{1,3}[.)])\s*", re.ASCII)
#: Greek asks with what is usually typed as a semicolon.
QUESTION_MARKS = "?？؟\u037e;"
_ENDS_IN_QUESTION_MARK = re.compile(r"[?？؟\u037e]\W*$|^\W*[\u0386-\u03ce].*;$")
#: An asking sentence with fewer bytes may be only the end of one, as after "St.".
_SHORTEST_ASKING = 30


class Role(IntEnum):
    """What a sentence is to its item. The sentences of an item are stored in this order."""

    QUESTION = 0
    CHOICE = 1
    ANSWER = 2
    PASSAGE = 3


class Sentence(NamedTuple):
    """A sentence of an item, or a line if that is shorter."""

    text: str
    role: Role
    #: The number of the choice, answer or passage that it is from. For a question, its line's number.
    part: int
    #: Whether it is a heading or a number, which a copy may lack.
    is_label: bool = False
    #: Whether it does the asking, so that an article which the item quotes would not have it.
    is_asking: bool = False
    has_question_mark: bool = False
    follows_blank: bool = False


def split_item(item: Item) -> list[Sentence]:
    """Return the sentences of an item's question, choices, answers and passages, in that order."""
    question = _FIGURE.sub("\n", item.question)
    for name in _FUNCTION_NAME.findall(question):
        question = re.sub(rf"\b{name}(?=\()", "___", question)
    if _CHOICES_ON_ONE_LINE.search(question):
        question = re.sub(r" (?=\([A-J]\) )", "\n", question)
    lines = [line for line in question.splitlines() if line.strip()]
    lines, listed_choices = _separate_choices(lines)
    choices = listed_choices or item.choices  # If the question lists them, a field may have labels.
    texts_by_role = {
        Role.CHOICE: [_without_label(choice)[:_LONGEST_SUPPORT] for choice in choices],
        Role.ANSWER: [answer[:_LONGEST_SUPPORT] for answer in dict.fromkeys(item.answers)],
        Role.PASSAGE: [passage[-_LONGEST_SUPPORT:] for passage in item.passages],
    }
    sentences = _split_question(lines)
    for role, texts in texts_by_role.items():
        for part, text in enumerate(texts[:_MOST_TEXTS_PER_ROLE]):
            sentences += _split_support(text, role, part)
    return sentences


@functools.lru_cache(maxsize=64)  # Consecutive items often share a passage.
def _split_support(text: str, role: Role, part: int) -> list[Sentence]:
    lines = _BLANK.sub("\n", text).splitlines()
    return [Sentence(piece, role, part) for line in lines for piece in _split_line(line)]


def _separate_choices(lines: list[str]) -> tuple[list[str], list[str]]:
    """Return a question's own lines, and the choices that are listed in its last lines, if any."""
    stop = len(lines)
    while stop > 1 and _LABEL.fullmatch(lines[stop - 1]) and lines[stop - 1].rstrip().endswith(":"):
        stop -= 1  # A closing "Answer:" may follow the choices.
    start = stop
    while start > 1 and _CHOICE_LABEL.match(lines[start - 1]) and not lines[start - 1][0].isspace():
        start -= 1
    if stop - start < 2:
        return lines, []
    return lines[:start], lines[start:stop]


def _without_label(choice: str) -> str:
    label = _CHOICE_LABEL.match(choice)
    return choice[label.end() :] if label else choice


def _split_line(line: str) -> list[str]:
    return [piece for piece in _SENTENCE_BREAK.split(line) if piece and not piece.isspace()]


def _split_question(lines: list[str]) -> list[Sentence]:
    """Return a question's sentences, with the labels and the asking ones marked.

    The asking is done by a sentence with a question mark, at or near either end. Without one, it
    must be in the first or the last sentence, unless that is code or a formula. So both are marked.
    """
    sentences = [
        Sentence(
            text,
            Role.QUESTION,
            number,
            bool(_LABEL.fullmatch(text)),
            follows_blank=blanks > 0 and place == 0,
        )
        for number, line in enumerate(lines)
        for blanks, between_blanks in enumerate(_BLANK.split(line))
        for place, text in enumerate(_split_line(between_blanks))
    ]
    places = [place for place, sentence in enumerate(sentences) if not sentence.is_label]
    if not places:
        return sentences
    for place in (*reversed(places[-2:]), places[0]):
        is_prose = not lines[sentences[place].part][0].isspace() or len(lines) == 1
        if is_prose and _ENDS_IN_QUESTION_MARK.search(sentences[place].text):
            sentences[place] = sentences[place]._replace(has_question_mark=True)
            _mark_as_asking(sentences, place, step=-1)
            return sentences
    for place, step in ((places[0], 1), (places[-1], -1)):
        first_character = lines[sentences[place].part][0]
        if len(lines) == 1 or (first_character.isalpha() and not first_character.islower()):
            _mark_as_asking(sentences, place, step)
    return sentences


def _mark_as_asking(sentences: list[Sentence], place: int, step: int) -> None:
    """Mark a sentence, with those of its neighbours in one direction that may be part of it."""
    line = sentences[place].part
    size = 0
    while 0 <= place < len(sentences) and sentences[place].part == line:
        sentence = sentences[place]
        if size >= _SHORTEST_ASKING and not sentence.text.endswith((":", "：")):
            break
        if not sentence.is_label:
            sentences[place] = sentence._replace(is_asking=True)
            size += len(sentence.text.encode(errors="replace"))
        place += step
