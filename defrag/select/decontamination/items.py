"""Find the evaluation items in a record, at any depth, and sort their texts by role.

A record is flattened to its leaves, which are the texts and numbers in it. Each leaf in a question
field gives one item. The item owns the largest part of the record that has no other question, and
it also gets the passages that lie above that part. So one rule reads a row of a table, a list of
examples in one JSON object, and SQuAD's questions below their paragraphs.
"""

import ast
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

#: A record's questions are in the first of these fields that it has, at any depth.
QUESTION_FIELDS = (
    "question",
    "question.stem",
    "question.text",
    "question_stem",
    "question_text",
    "questions",
    "questions.input_text",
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
    "hypothesis",
    "claim",
    "premise",
)
#: This field holds the question only if no other does, since it may be a passage or an answer too.
LAST_RESORT_FIELD = "text"

# The roles of other fields follow from a word in their path.
_CHOICE_NAME = re.compile(
    r"choice|option|ending|candidate|distractor|target_scores|_targets|correct.answer$"
    r"|(\b(sol|op)|answer)[ _]?[a-e1-5]$|\b[a-e]$"
)
_ANSWER_NAME = re.compile(r"answer|solution|target|output|continuation|completion|response")
_PASSAGE_NAME = re.compile(r"context|passage|article|story|paragraph|document|premise|support")
#: These say where an item is from, or hold a choice's letter or an answer's position.
_BOOKKEEPING_NAME = re.compile(
    r"(^|[._ ])(labels?|ids?|idx|index|key|answerkey|start|end|type|title|category|subject|topic)$"
)
#: In these fields of BIG-bench and TruthfulQA, the choices are the keys of an object.
_CHOICES_AS_KEYS = ("target_scores", "mc1_targets", "mc2_targets")
#: A list of texts as Python or JSON writes it.
_LIST_AS_TEXT = re.compile(r"""\[['"].{0,5000}['"]\]""")
#: A field with an unknown name counts as an answer, or as a passage if it is longer than this.
_LONGEST_UNNAMED_ANSWER = 200

#: The keys and list indices that lead from a record to a value in it.
_Path = tuple[str | int, ...]


class Leaf(NamedTuple):
    """A text or a number in a record."""

    path: _Path
    #: The keys of the path in lower case, joined by dots, as in "question.choices.text".
    name: str
    text: str


@dataclass
class Item:
    """One question of an evaluation set, with the texts that belong to it."""

    question: str
    choices: list[str] = field(default_factory=list)
    #: Any one of these may follow the question.
    answers: list[str] = field(default_factory=list)
    #: The item quotes these, so they support a match but never make one.
    passages: list[str] = field(default_factory=list)


def list_leaves(record: Any) -> list[Leaf]:
    """Return the texts and numbers of a record, in order. Blank texts are among them."""
    leaves = []
    pending: list[tuple[_Path, str, Any]] = [((), "", record)]
    while pending:
        path, name, value = pending.pop()
        if isinstance(value, str) and _LIST_AS_TEXT.fullmatch(value):
            value = _parse_list(value)
        if type(value) in (str, int, float):
            leaves.append(Leaf(path, name, str(value)))
        else:
            pending += reversed(list(_list_children(path, name, value)))
    return leaves


def _parse_list(text: str) -> Any:
    """Return the texts of a list that was saved in one cell, or else the cell as it is."""
    try:
        return ast.literal_eval(text)
    except (SyntaxError, ValueError):
        return text


def _list_children(path: _Path, name: str, value: Any) -> Iterator[tuple[_Path, str, Any]]:
    """Yield the path, the name and the value of each member of an object or a list."""
    if isinstance(value, Mapping) and name.endswith(_CHOICES_AS_KEYS) and "choices" not in value:
        value = list(value)
    if isinstance(value, Mapping):
        for key, member in value.items():
            member_name = f"{name}.{str(key).strip().lower()}".removeprefix(".")
            yield (*path, str(key)), member_name, member
    elif isinstance(value, list | tuple):
        turns = _list_turns(name, value)
        if turns is not None:  # The first turn is the question, and the others answer it.
            yield (*path, "first"), name, turns[0]
            yield (*path, "later"), f"{name}.answer", turns[1:]
        else:
            for index, member in enumerate(value):
                yield (*path, index), name, member


def _list_turns(name: str, values: Sequence[Any]) -> list[Any] | None:
    """Return the contents of a conversation without its system prompt, or None for another list."""
    if not values:
        return None
    if name.rpartition(".")[2] == "turns" and isinstance(values[0], str):
        return list(values)
    if not all(isinstance(turn, Mapping) and ("role" in turn or "from" in turn) for turn in values):
        return None
    turns = [turn for turn in values if turn.get("role", turn.get("from")) != "system"]
    contents = [turn.get("content", turn.get("value")) for turn in turns]
    return [_join_text_parts(content) for content in contents] or [""]


def _join_text_parts(content: Any) -> Any:
    """Return a turn's content as one text, if it is a list of parts."""
    if not isinstance(content, list):
        return content
    return "\n".join(str(part.get("text") or "") for part in content if isinstance(part, Mapping))


def is_in_field(leaf: Leaf, field_name: str) -> bool:
    """Return whether a leaf lies in a field, which may be named with or without its parents."""
    wanted = field_name.lower()
    return leaf.name == wanted or leaf.name.endswith(f".{wanted}")


def choose_field(leaves: Sequence[Leaf], candidates: Sequence[str]) -> str | None:
    """Return the first of the candidate fields that a record has, preferring one that has text."""
    last_keys = {leaf.name.rpartition(".")[2] for leaf in leaves}
    blank_field = None
    for name in candidates:
        if name.rpartition(".")[2].lower() not in last_keys:  # This only saves time.
            continue
        texts = [leaf.text for leaf in leaves if is_in_field(leaf, name)]
        if any(text.strip() for text in texts):
            return name
        if texts and blank_field is None:
            blank_field = name
    return blank_field


def find_items(leaves: Sequence[Leaf], question_field: str) -> list[Item]:
    """Return an item for each of a record's leaves that lies in the question field."""
    questions = [leaf for leaf in leaves if is_in_field(leaf, question_field)]
    questions_below = Counter(part for leaf in questions for part in _list_ancestors(leaf.path))
    item_by_part: dict[_Path, Item] = {}
    for leaf in questions:
        own_part = next(part for part in _list_ancestors(leaf.path) if questions_below[part] == 1)
        item_by_part[own_part] = Item(leaf.text)

    # In parallel lists, the n-th answer belongs to the n-th question.
    item_by_position = {
        _locate_in_list(part, len(holder)): item
        for part, item in item_by_part.items()
        for holder in _list_ancestors(part)
    }
    shared_passages: dict[_Path, list[str]] = defaultdict(list)
    for leaf in leaves:
        if is_in_field(leaf, question_field) or not leaf.text.strip():
            continue
        ancestors = _list_ancestors(leaf.path)
        owner = next((part for part in ancestors if part in item_by_part), None)
        if owner is not None:
            _add_to_item(item_by_part[owner], _name_below(leaf, owner), leaf.text, question_field)
            continue
        holder = max((part for part in ancestors if part in questions_below), key=len)
        name = _name_below(leaf, holder)
        position = _locate_in_list(leaf.path, len(holder))
        if position and position in item_by_position and is_answer_or_choice(name):
            _add_to_item(item_by_position[position], name, leaf.text, question_field)
        elif _PASSAGE_NAME.search(name) or is_in_field(leaf, LAST_RESORT_FIELD):
            shared_passages[holder].append(leaf.text)

    for part, item in item_by_part.items():
        # Only the nearest ones count. Further up there may be the passages of a whole file.
        holders = [holder for holder in _list_ancestors(part) if holder in shared_passages]
        if holders:
            item.passages += shared_passages[holders[-1]][:1]
        if len(item.choices) == 1:
            item.answers.append(item.choices.pop())
    return list(item_by_part.values())


def _locate_in_list(path: _Path, depth: int) -> _Path:
    """Return the first `depth` steps of a path and its next list index, or () if it has none."""
    indices = [step for step in path[depth:] if isinstance(step, int)]
    return (*path[:depth], indices[0]) if indices else ()


def _list_ancestors(path: _Path) -> list[_Path]:
    """Return the paths from the whole record down to this one, which is the last."""
    return [path[:length] for length in range(len(path) + 1)]


def _name_below(leaf: Leaf, ancestor: _Path) -> str:
    """Return the part of a leaf's name that lies below one of its ancestors."""
    keys = [key for key in leaf.path[len(ancestor) :] if isinstance(key, str)]
    return ".".join(leaf.name.split(".")[-len(keys) :]) if keys else ""


def _add_to_item(item: Item, name: str, text: str, question_field: str) -> None:
    """Give an item one more of its texts, in the role that the name of its field implies."""
    if _BOOKKEEPING_NAME.search(name) or text == item.question:
        return
    if question_field == "instruction" and name == "input":
        item.question += f"\n{text}"
    elif _CHOICE_NAME.search(name):
        item.choices.append(text)
    elif _ANSWER_NAME.search(name):
        item.answers += text.split("; ") if name.endswith("answers") else [text]
    elif _PASSAGE_NAME.search(name) or len(text) > _LONGEST_UNNAMED_ANSWER:
        item.passages.append(text)
    elif is_phrase(text):  # A single word is more likely a category or an id than an answer.
        item.answers.append(text)


def is_answer_or_choice(name: str) -> bool:
    """Return whether a field's name says that it holds answers or choices."""
    return bool(_ANSWER_NAME.search(name) or _CHOICE_NAME.search(name))


def is_phrase(text: str) -> bool:
    """Return whether a text has several words, or several characters of a script without spaces."""
    return len(text.split(maxsplit=1)) > 1 or (len(text) > 3 and not text.isascii())
