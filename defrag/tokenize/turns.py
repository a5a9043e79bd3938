"""This module extracts the turns of fine-tuning examples, by which duplicates are compared.

An example's turns are the texts, the reasoning and the tool calls of its messages. They include no
system prompt, no list of tools and none of the chat template's own words. A prompt with a
completion has two turns. They are stored in the column TURNS, only in a run that needs them.

A packed folder holds tokens and no messages. Its examples are therefore decoded, and cut where the
chat template separates messages. That is a guess, which is accepted only if the messages have the
example's content hash. The turns of any other example are unknown, as are those of token ids.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from defrag.documents.buffer import CONTENT_HASH
from defrag.documents.table import Block
from defrag.read.record_layout import RecordLayout, group_rows_by_layout
from defrag.read.records import BadRecord, RecordBlock
from defrag.support.arrays import Array, strings_to_arrow
from defrag.tokenize.backends import encode_utf8
from defrag.tokenize.chat import ChatTemplate
from defrag.tokenize.content_hash import TokenHasher, hash_conversation, list_message_texts
from defrag.tokenize.examples import read_completions, read_conversation_records
from defrag.tokenize.messages import BadConversation, Message, parse_conversation
from defrag.tokenize.tokenizer import Tokenizer

#: The column of a block that holds each example's turns as bytes, or null if they are unknown.
TURNS = "turns"
#: Each turn starts with one of these bytes, which never occur in UTF-8. An answer is a turn that is
#: trained on, and a prompt is any other.
PROMPT_MARK = 0xFE
ANSWER_MARK = 0xFF

_SYSTEM_ROLES = ("system", "developer")
# This stands for the content of each message in a trial conversation.
_PLACEHOLDER = "QzContentzQ"


def read_turns(block: Block, rows: RecordBlock, text_field: str | None) -> pa.Array:
    """Return the column TURNS for a block of examples that was made from these records."""
    examples = np.flatnonzero(block.is_example).tolist()
    rows = rows.take(examples)
    turns: list[bytes | None] = [None] * len(block.table)
    for layout, layout_rows in group_rows_by_layout(rows, text_field).items():
        if layout.kind in ("conversation", "completion"):
            of_layout = _read_turns_of_layout(rows.take(layout_rows), layout)
            for row, text in zip(layout_rows, of_layout, strict=True):
                turns[examples[row]] = text
    return strings_to_arrow(turns, pa.large_binary())


def _read_turns_of_layout(rows: RecordBlock, layout: RecordLayout) -> Iterator[bytes | None]:
    """Yield the turns of records that are all conversations, or all prompts with completions."""
    if layout.kind == "completion":
        for pair in read_completions(rows, layout.fields):
            assert not isinstance(pair, BadRecord)
            yield _join_turns(_alternate_roles(pair), trained=[1])
        return
    for record in read_conversation_records(rows, layout.fields):
        try:
            conversation = parse_conversation(record, layout.fields, kept_roles=())
        except BadConversation:  # The record can be read only with the roles of its chat template.
            yield None
        else:
            yield _join_turns(conversation.messages, conversation.trained)


def _join_turns(messages: Sequence[Message], trained: Collection[int]) -> bytes:
    """Return the messages without the system's, end to end and each after its mark."""
    joined = bytearray()
    for index, message in enumerate(messages):
        if message["role"].lower() not in _SYSTEM_ROLES:
            joined.append(ANSWER_MARK if index in trained else PROMPT_MARK)
            joined += encode_utf8("".join(list_message_texts(message)))
    return bytes(joined)


def _alternate_roles(contents: Sequence[str]) -> list[Message]:
    """Return messages with these contents, of which the user and the assistant say one in turn."""
    roles = ("user", "assistant")
    return [{"role": roles[index % 2], "content": text} for index, text in enumerate(contents)]


# Recovering the turns of packed examples


class _TemplateWords(NamedTuple):
    """What a chat template writes around the messages of a conversation without tools."""

    #: The role of the system prompt that opens the conversation, or None if it has none.
    system_role: str | None
    opening: str
    after_system_prompt: str
    between_turns: re.Pattern[str]
    closing: str


def recover_turns(block: Block, tokenizer: Tokenizer) -> pa.Array:
    """Return the column TURNS for a block of examples that were read from a packed folder."""
    hasher = TokenHasher.of(tokenizer)
    templates = list(_probe_template(tokenizer))
    all_tokens = block.flat("tokens")
    all_targets = block.flat("targets")
    turns: list[bytes | None] = [None] * len(block.table)
    for row in np.flatnonzero(block.is_example).tolist():
        content_hash = block.table[CONTENT_HASH][row].as_py()
        example = slice(block.offsets[row], block.offsets[row + 1])
        tokens = all_tokens[example]
        targets = all_targets[example]
        trained_runs = np.count_nonzero(targets[1:] > targets[:-1])
        for messages in _guess_messages(tokens, targets, templates, hasher):
            answers = [i for i, message in enumerate(messages) if message["role"] == "assistant"]
            if len(answers) == trained_runs and hash_conversation(messages) == content_hash:
                turns[row] = _join_turns(messages, answers)
                break
    return strings_to_arrow(turns, pa.large_binary())


def _probe_template(tokenizer: Tokenizer) -> Iterator[_TemplateWords]:
    """Yield the chat template's words for a conversation without a system prompt, and with one."""
    if tokenizer.chat is None:
        return
    template = ChatTemplate(tokenizer.chat["template"], tokenizer.chat)
    for system_role in (None, *_SYSTEM_ROLES):
        messages = _alternate_roles([_PLACEHOLDER] * 4)
        if system_role:
            messages.insert(0, {"role": system_role, "content": _PLACEHOLDER})
        words = template.try_render(*messages).split(_PLACEHOLDER)
        if len(words) != len(messages) + 1 or not all(words[1:-1]):
            continue
        opening, *separators, closing = words
        after_system_prompt = separators.pop(0) if system_role else ""
        longest_first = sorted(separators, key=len, reverse=True)
        between_turns = re.compile("|".join(map(re.escape, longest_first)))
        yield _TemplateWords(system_role, opening, after_system_prompt, between_turns, closing)


def _guess_messages(
    tokens: Array, targets: Array, templates: list[_TemplateWords], hasher: TokenHasher
) -> Iterator[list[Message]]:
    """Yield the conversations, and the prompts with completions, that may have given these tokens."""
    text = hasher.decode(tokens).decode(errors="replace")
    for words in templates:
        body = text.removeprefix(words.opening).removesuffix(words.closing)
        if words.system_role is None:
            yield _alternate_roles(words.between_turns.split(body))
            continue
        # Some templates end the system prompt with a mere blank line, so each one is tried.
        for end in re.finditer(re.escape(words.after_system_prompt), body):
            system_prompt = {"role": words.system_role, "content": body[: end.start()]}
            yield [system_prompt, *_alternate_roles(words.between_turns.split(body[end.end() :]))]

    # A completion starts within its first token, which may also hold the end of the prompt.
    start = int(tokens[0] in hasher.bos_ids)
    first_target = int(targets.argmax())
    before = hasher.decode(tokens[start:first_target])
    within = hasher.decode(tokens[first_target : first_target + 1])
    after = hasher.decode(tokens[first_target + 1 : -1])
    if hasher.adds_leading_space:
        before = before.removeprefix(b" ")
    for cut in range(len(within)):
        pair = (before + within[:cut], within[cut:] + after)
        yield _alternate_roles([part.decode(errors="replace") for part in pair])
