"""Fine-tuning examples: tokens, and which of them are trained on. An example is never split."""

import json
import re
from dataclasses import replace
from itertools import pairwise

import numpy as np

from defrag.read.records import BadRecord, Rows
from defrag.support.arrays import IGNORED, Array, offsets_of, ranges
from defrag.support.errors import DefragError
from defrag.tokenize.backends import DIGEST, Encode, whole_characters
from defrag.tokenize.chat import ChatTemplate, Turns
from defrag.tokenize.content_hash import hash_completion, hash_conversation
from defrag.tokenize.documents import Documents, Spelling, id_lists, wrong_type
from defrag.tokenize.messages import BadConversation, conversation, standard_messages
from defrag.tokenize.tokenizer import Tokenizer

TOO_LONG = "too long"
NO_TARGETS = "no target tokens"

_PREFIXES_AT_ONCE = 512
_BESIDE_MESSAGES = ("tools", "system", "chat_template_kwargs", "input", "output", "history")
_IN_DOUBT = "it spells a special token: choose --allow-control-tokens or --no-allow-control-tokens"

# A text, and the stretches of it that are trained on.
Marked = tuple[str, list[tuple[int, int]]]


def from_labels(rows: Rows, fields: tuple[str, ...], tokenizer: Tokenizer) -> Documents:
    """A token is trained on if the labels and all the masks among the `fields` agree on that."""
    inputs = id_lists(rows, fields[0]).without_padding(rows).with_ids_checked(tokenizer)
    marks = {n: id_lists(rows, n, n != "labels").without_padding(rows) for n in fields[1:]}
    for labels in marks.values():
        sizes, counts = inputs.lengths, labels.lengths
        for row in np.flatnonzero(sizes != counts).tolist():
            cause = f"{sizes[row]} token ids, but {counts[row]} labels"
            inputs.bad.setdefault(row, labels.bad.get(row, BadRecord(cause)))
    inputs = inputs.without_bad()
    values = {n: replace(own, bad=inputs.bad).without_bad().tokens for n, own in marks.items()}
    trained = [own != (IGNORED if name == "labels" else 0) for name, own in values.items()]
    inputs.targets = np.logical_and.reduce(trained)
    if "labels" in values:
        for row in inputs.rows_at(inputs.targets & (values["labels"] != inputs.tokens)):
            cause = "each label must be its own token id or -100; labels are not shifted"
            inputs.bad[row] = BadRecord(cause)
    return inputs


def from_conversations(
    rows: Rows, fields: tuple[str, ...], tokenizer: Tokenizer, allow_control_tokens: bool
) -> Documents:
    """Its fields are the messages; or a prompt and a completion; or Alpaca's instruction."""
    if (chat := tokenizer.chat) is None:
        advice = "give one with --chat-template"
        raise DefragError(f"tokenizer {tokenizer.name!r} has no chat template; {advice}")
    usual, special = ChatTemplate(chat["template"], chat), tokenizer.vocabulary.special_pattern
    with_tools = ChatTemplate(chat["tool_template"], chat) if "tool_template" in chat else usual
    own_roles = re.compile("|".join(re.findall(r"""['"](\w+)['"]""", usual.source)) or "(?!)")
    names = [*fields, *rows.present(_BESIDE_MESSAGES)]
    marked: list[Marked] = [("", [])] * len(rows.lines)
    bad, unfit, notices, spelled = {}, {}, dict[str, list[int]](), 0
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, values in enumerate(zip(*(rows.nested_values(name) for name in names), strict=True)):
        record = dict(zip(names, values, strict=True))
        try:
            given = conversation({name: record[name] for name in fields}, record, own_roles)
            if not given.messages:
                continue
            content = json.dumps([given.messages, given.tools], ensure_ascii=False, default=str)
            if (found := special.search(content)) and not allow_control_tokens:
                problem = f"a message spells the control token {found[0]}"
                raise BadConversation(f"{problem}; see --allow-control-tokens")
            turns = Turns(usual if given.tools is None else with_tools, given, special)
            marked[row] = whole_characters(turns.text), turns.stretches()
        except BadConversation as error:
            bad[row] = BadRecord(str(error))
            continue
        parts = {name: record[name] for name in fields}
        hashes[row] = hash_conversation(standard_messages(given, parts, record))
        spelled += bool(found)
        if turns.faults:
            unfit[row] = turns.faults[0]
        for notice in turns.notices:
            notices.setdefault(notice, []).append(row)
    documents = _marked_documents(marked, tokenizer.for_conversations())
    documents.bad, documents.control_tokens, documents.notices = bad, spelled, notices
    documents.unfit, documents.hashes = unfit, hashes
    return documents


def from_completions(rows: Rows, fields: tuple[str, ...], spelling: Spelling) -> Documents:
    marked: list[Marked] = []
    bad, meant, tokenizer = {}, [], spelling.tokenizer
    special = tokenizer.vocabulary.special_pattern
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, parts in enumerate(zip(*(rows.column(name) for name in fields), strict=True)):
        for part, name in zip(parts, fields, strict=True):
            if part is not None and not isinstance(part, str):
                bad[row] = wrong_type(part, f"field {name!r} must be text")
        prompt, completion = ("" if row in bad else whole_characters(part or "") for part in parts)
        if prompt or completion:
            hashes[row] = hash_completion(prompt, completion)
        meant.append(spelling.means_tokens(prompt + completion) or spelling.means_tokens(prompt))
        text = prompt + (spelling.trimmed(completion) if meant[-1] else completion)
        marked.append((text, [(len(prompt), len(text))]))

    def encode(some: list[int], meant: bool) -> Documents:
        return _marked_documents([marked[row] for row in some], tokenizer.reference(not meant))

    documents = Documents.by_flag(meant, encode, tokenizer.dtype)
    documents.hashes = hashes
    spelled = [row for row, (text, _) in enumerate(marked) if special.search(text)]
    documents.bad, documents.control_tokens = bad, sum(meant[row] for row in spelled)
    if spelling.allowed is None and tokenizer.definition:
        documents.unfit = {row: _IN_DOUBT for row in spelled if not meant[row]}
    return documents


def _marked_documents(marked: list[Marked], encode: Encode) -> Documents:
    """Texts are tokenized whole. A stretch's edge is where a prefix's ids part from the text's."""
    tokens, offsets = encode([text for text, _ in marked])
    edges = [(row, edge) for row, (_, pairs) in enumerate(marked) for p in pairs for edge in p]
    rests = [marked[row][0][edge : edge + 2] for row, edge in edges]
    # Most texts end in a trained turn, or one line break later. That needs no prefix.
    endings = {rest: encode([rest])[0].tolist() for rest in ("", "\n")}
    places, sought = np.zeros(len(edges), np.int64), []
    for number, ((row, _), rest) in enumerate(zip(edges, rests, strict=True)):
        places[number] = offsets[row + 1] - len(endings.get(rest, ()))
        if tokens[places[number] : offsets[row + 1]].tolist() != endings.get(rest):
            sought.append(number)
    for first in range(0, len(sought), _PREFIXES_AT_ONCE):
        some = sought[first : first + _PREFIXES_AT_ONCE]
        ids, ends = encode([marked[row][0][:edge] for row, edge in map(edges.__getitem__, some)])
        for number, (a, b) in zip(some, pairwise(ends), strict=True):
            start, stop = offsets[edges[number][0] :][:2]
            common = _common(ids[a:b], tokens[start:stop])
            is_end = number % 2 == 1
            common += int(is_end and common < b - a)  # a token that an edge cuts is trained on
            places[number] = min(start + common, stop)
    targets = np.zeros(len(tokens), bool)
    for start, end in places.reshape(-1, 2).tolist():
        targets[start:end] = True
    return Documents(tokens, offsets, targets=targets)


def _common(prefix: Array, whole: Array) -> int:
    size = min(len(prefix), len(whole))
    return int(np.argmax(np.append(prefix[:size] != whole[:size], True)))


def fitted(documents: Documents, size: int, truncate: bool) -> Documents:
    """Apply --too-long, and find the examples that would teach nothing."""
    assert documents.targets is not None
    lengths = documents.lengths
    # No token comes before an example's first, so nothing can predict it.
    documents.targets[documents.offsets[:-1][lengths > 0]] = False
    if truncate:
        documents = documents.only(ranges(np.zeros_like(lengths), lengths) < size)
        documents.truncated = lengths - documents.lengths
    trained = np.diff(offsets_of(documents.targets)[documents.offsets])
    unusable = (documents.lengths > size) | ((trained == 0) & (lengths > 0))
    for row in np.flatnonzero(unusable).tolist():
        if (tokens := int(lengths[row])) > size and not truncate:
            cause = f"the example has {tokens} tokens, more than a chunk; see --too-long"
            problem = BadRecord(cause, reason=TOO_LONG, tokens=tokens)
        else:
            when = " once it is truncated" if tokens > size else ""
            cause = f"the example has no target tokens{when}"
            problem = BadRecord(cause, reason=NO_TARGETS, tokens=tokens)
        documents.bad.setdefault(row, problem)
    return documents
