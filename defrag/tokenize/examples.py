"""This module tokenizes fine-tuning examples, and marks their targets: the tokens to train on.

An example is a conversation, a prompt with a completion, or token ids with labels. blocks.py calls
the function for its layout, and then `fit_to_chunk`, since an example is never split.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from defrag.read.records import BadRecord, RecordBlock
from defrag.support.arrays import IGNORED_LABEL, Array, concatenate_ranges, lengths_to_offsets
from defrag.support.errors import DefragError
from defrag.tokenize import signs
from defrag.tokenize.backends import DIGEST, Backend, replace_lone_surrogates
from defrag.tokenize.chat import ChatTemplate, RenderedConversation, TextRange
from defrag.tokenize.content_hash import hash_completion, hash_conversation
from defrag.tokenize.documents import (
    ControlTokenPolicy,
    TokenizedRecords,
    describe_wrong_type,
    drop_padding,
    read_integer_lists,
    read_token_ids,
    tokenize_by_control_tokens,
)
from defrag.tokenize.messages import (
    BadConversation,
    Conversation,
    parse_conversation,
    standardize_roles,
)
from defrag.tokenize.tokenizer import Tokenizer

#: The ledger's reasons for setting an example aside.
TOO_LONG = "too long"
NO_TARGETS = "no target tokens"

# Encoding more prefixes of texts in one call is faster, and holds more of them in memory.
_PREFIXES_AT_ONCE = 512
# The fields beside its messages that belong to a conversation.
_COMPANION_FIELDS = ("tools", "system", "chat_template_kwargs", "input", "output", "history")


class _ExampleText(NamedTuple):
    """The text of one example, and the ranges of its characters that are trained on."""

    text: str
    trained_ranges: list[TextRange]


class _RangeEdge(NamedTuple):
    """The start or the end of a trained range, as a character position in the text of one row."""

    row: int
    position: int
    is_end: bool


def read_labelled_ids(
    rows: RecordBlock, fields: tuple[str, ...], tokenizer: Tokenizer
) -> TokenizedRecords:
    """Return examples that come as token ids, in the first of `fields`, with labels or masks.

    A token is a target if the labels and all the masks, in the other `fields`, say that it is.
    """
    ids_field, *label_fields = fields
    records = read_token_ids(rows, ids_field, tokenizer)
    token_counts = records.lengths
    lists_by_field = {}
    for name in label_fields:
        lists = read_integer_lists(rows, name, allow_booleans=name != "labels")
        lists = drop_padding(lists, rows)
        label_counts = lists.lengths
        for row in np.flatnonzero(token_counts != label_counts).tolist():
            cause = f"The record has {token_counts[row]} token ids, but {label_counts[row]} labels."
            records.bad.setdefault(row, lists.bad.get(row, BadRecord(cause)))
        lists_by_field[name] = lists

    # Without the bad records, the ids and every list of labels line up token by token.
    records = records.drop_bad_tokens()
    values_by_field = {
        name: replace(lists, bad=records.bad).drop_bad_tokens().tokens
        for name, lists in lists_by_field.items()
    }
    targets = np.ones(len(records.tokens), bool)
    for name, values in values_by_field.items():
        untrained_value = IGNORED_LABEL if name == "labels" else 0
        targets &= values != untrained_value
    records.targets = targets

    if "labels" in values_by_field:
        for row in records.find_rows(targets & (values_by_field["labels"] != records.tokens)):
            cause = (
                "Each label must be the token id at the same position, or -100, because labels "
                "are not shifted in the input."
            )
            records.bad[row] = BadRecord(cause)
    return records


def tokenize_conversations(
    rows: RecordBlock, fields: tuple[str, ...], policy: ControlTokenPolicy
) -> TokenizedRecords:
    """Render each conversation with the chat template, tokenize it, and mark its answers.

    `fields` name the list of messages; or a prompt and a completion; or Alpaca's instruction.
    """
    tokenizer = policy.tokenizer
    template, tool_template = _compile_chat_templates(tokenizer)
    special_pattern = tokenizer.vocabulary.special_pattern
    # A role that the template spells in quotes, such as Gemma's 'model', keeps that name.
    kept_roles = set(re.findall(r"""['"](\w+)['"]""", template.source))

    row_count = len(rows.lines)
    texts = [_ExampleText("", [])] * row_count
    # This gathers all but the tokens, which are made of all texts at once at the end.
    records = TokenizedRecords.empty(row_count)
    records.hashes = np.zeros(row_count, DIGEST)

    for row, record in enumerate(read_conversation_records(rows, fields)):
        try:
            conversation = parse_conversation(record, fields, kept_roles)
            if not conversation.messages:
                continue
            control_tokens = _find_control_tokens(conversation, special_pattern)
            for token in control_tokens:
                if not policy.allows(token):
                    raise BadConversation(
                        f"A message spells out the control token {token}. If it is meant as that "
                        "token, pass --allow-control-tokens."
                    )
            chosen_template = template if conversation.tools is None else tool_template
            rendered = RenderedConversation(chosen_template, conversation, special_pattern)
            text = replace_lone_surrogates(rendered.text)
            texts[row] = _ExampleText(text, rendered.find_trained_ranges())
        except BadConversation as error:
            records.bad[row] = BadRecord(str(error))
            continue

        records.hashes[row] = hash_conversation(standardize_roles(conversation, record, fields))
        records.add_signs(row, [signs.CONVERSATION])
        if conversation.tools is not None:
            records.add_signs(row, [signs.LISTS_TOOLS])
        if control_tokens:
            records.control_token_records += 1
        if rendered.faults:
            records.misleading[row] = rendered.faults[0]
        for notice in rendered.notices:
            records.notices.setdefault(notice, []).append(row)

    encoded = _tokenize_with_targets(texts, tokenizer.chat_backend())
    return replace(records, tokens=encoded.tokens, offsets=encoded.offsets, targets=encoded.targets)


def hash_conversations(rows: RecordBlock, fields: tuple[str, ...]) -> Array:
    """Return the hashes that `tokenize_conversations` would give, without a chat template."""
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, record in enumerate(read_conversation_records(rows, fields)):
        try:
            messages = parse_conversation(record, fields, kept_roles=()).messages
        except BadConversation:  # A record that cannot be read has no hash.
            continue
        if messages:
            hashes[row] = hash_conversation(messages)
    return hashes


def read_conversation_records(
    rows: RecordBlock, fields: tuple[str, ...]
) -> Iterator[dict[str, Any]]:
    """Yield each record with only the fields that belong to its conversation."""
    names = [*fields, *rows.find_present_fields(_COMPANION_FIELDS)]
    columns = [rows.nested_values(name) for name in names]
    for values in zip(*columns, strict=True):
        yield dict(zip(names, values, strict=True))


def hash_completions(rows: RecordBlock, fields: tuple[str, ...]) -> Array:
    """Return the hashes that `tokenize_completions` would give."""
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, pair in enumerate(read_completions(rows, fields)):
        if not isinstance(pair, BadRecord) and any(pair):
            hashes[row] = hash_completion(*pair)
    return hashes


def read_completions(
    rows: RecordBlock, fields: tuple[str, ...]
) -> Iterator[tuple[str, str] | BadRecord]:
    """Yield each record's prompt and completion, or what is wrong with them. A null is empty."""
    for values in zip(*(rows.column(name) for name in fields), strict=True):
        for name, value in zip(fields, values, strict=True):
            if value is not None and not isinstance(value, str):
                yield describe_wrong_type(value, f"The field {name!r} must be text")
                break
        else:
            prompt, completion = (replace_lone_surrogates(value or "") for value in values)
            yield prompt, completion


def tokenize_completions(
    rows: RecordBlock, fields: tuple[str, ...], policy: ControlTokenPolicy
) -> TokenizedRecords:
    """Tokenize each prompt with its completion as one text, and mark the completion's tokens.

    `fields` name the prompt and the completion, which are plain texts. No chat template is used.
    """
    tokenizer = policy.tokenizer
    texts = []
    has_control_tokens = []
    bad = {}
    hashes = np.zeros(len(rows.lines), DIGEST)
    for row, pair in enumerate(read_completions(rows, fields)):
        if isinstance(pair, BadRecord):
            bad[row] = pair
            pair = ("", "")
        prompt, completion = pair
        if prompt or completion:
            hashes[row] = hash_completion(prompt, completion)

        is_meant = any(policy.has_control_tokens(text) for text in (prompt + completion, prompt))
        has_control_tokens.append(is_meant)
        if is_meant:
            completion = policy.trim_ending(completion)
        text = prompt + completion
        texts.append(_ExampleText(text, [(len(prompt), len(text))]))

    def tokenize(chosen_rows: list[int], with_control_tokens: bool) -> TokenizedRecords:
        encoder, special_as_text = policy.choose_encoder(with_control_tokens=with_control_tokens)
        backend = encoder.example_backend(special_as_text=special_as_text)
        return _tokenize_with_targets([texts[row] for row in chosen_rows], backend)

    records = tokenize_by_control_tokens(has_control_tokens, tokenize, tokenizer.dtype)
    records.bad = bad
    records.hashes = hashes
    for row, example in enumerate(texts):
        records.add_signs(row, policy.find_signs(example.text, is_prompt=True))
        if has_control_tokens[row] and policy.spells_control_token(example.text):
            records.control_token_records += 1
    return records


def fit_to_chunk(
    records: TokenizedRecords, chunk_size: int, *, truncate: bool, is_exempt: Array
) -> TokenizedRecords:
    """Truncate the examples that are longer than a chunk, or else mark them as bad.

    An example that has no target left would teach nothing, and is marked as bad too. `is_exempt`
    marks examples that are longer than a chunk and are left as they are, since they are not packed.
    Plain text among the records is left as it is too, since the planner can cut it.
    """
    assert records.targets is not None
    original_lengths = records.lengths
    is_exempt = is_exempt | ~records.is_example
    if truncate:
        fits = concatenate_ranges(np.zeros_like(original_lengths), original_lengths) < chunk_size
        records = records.keep_tokens(fits | np.repeat(is_exempt, original_lengths))
        records.truncated_tokens = original_lengths - records.lengths

    target_counts = np.diff(lengths_to_offsets(records.targets)[records.offsets])
    is_unusable = (records.lengths > chunk_size) | (target_counts == 0)
    for row in np.flatnonzero(is_unusable & ~is_exempt).tolist():
        length = int(original_lengths[row])
        if length > chunk_size and not truncate:
            reason = TOO_LONG
            cause = (
                f"The example has {length} tokens, more than a chunk of {chunk_size} can hold. "
                "Raise --chunk-size, or pass --too-long skip or --too-long truncate."
            )
        else:
            reason = NO_TARGETS
            when = " once it is truncated" if length > chunk_size else ""
            cause = f"The example has no target tokens (tokens to train on){when}."
        records.bad.setdefault(row, BadRecord(cause, reason=reason, tokens=length))
    return records


def _compile_chat_templates(tokenizer: Tokenizer) -> tuple[ChatTemplate, ChatTemplate]:
    """Return the template for ordinary conversations, and the one for those that list tools."""
    chat = tokenizer.chat
    if chat is None:
        tokenizer.check_chat_files_are_known(has_tools=False)
        raise DefragError(
            f"The input has conversations, but the tokenizer {tokenizer.name!r} has no chat "
            "template. Give one with --chat-template."
        )
    template = ChatTemplate(chat["template"], chat)
    if "tool_template" in chat:
        return template, ChatTemplate(chat["tool_template"], chat)
    return template, template


def _find_control_tokens(conversation: Conversation, special_pattern: re.Pattern[str]) -> list[str]:
    """Return the special tokens that the messages and tools spell."""
    content = json.dumps(
        [conversation.messages, conversation.tools], ensure_ascii=False, default=str
    )
    return special_pattern.findall(content)


def _tokenize_with_targets(examples: list[_ExampleText], backend: Backend) -> TokenizedRecords:
    """Tokenize each text whole, and mark the tokens within its trained ranges as targets."""
    tokens, offsets = backend([example.text for example in examples])
    edges = []
    for row, example in enumerate(examples):
        for start, end in example.trained_ranges:
            edges.append(_RangeEdge(row, start, is_end=False))
            edges.append(_RangeEdge(row, end, is_end=True))

    # Most texts end with a trained turn, or one line break later. Such an edge is found from the
    # text's last tokens, which is far cheaper than encoding all that comes before it.
    ids_by_ending = {ending: backend([ending]).ids.tolist() for ending in ("", "\n")}
    token_positions = np.zeros(len(edges), np.int64)
    unresolved = []
    for index, edge in enumerate(edges):
        next_characters = examples[edge.row].text[edge.position : edge.position + 2]
        ending_ids = ids_by_ending.get(next_characters)
        stop = offsets[edge.row + 1]
        if ending_ids is not None and tokens[stop - len(ending_ids) : stop].tolist() == ending_ids:
            token_positions[index] = stop - len(ending_ids)
        else:
            unresolved.append(index)

    for first in range(0, len(unresolved), _PREFIXES_AT_ONCE):
        indices = unresolved[first : first + _PREFIXES_AT_ONCE]
        batch = [edges[index] for index in indices]
        prefixes = backend([examples[edge.row].text[: edge.position] for edge in batch])
        for number, edge in enumerate(batch):
            prefix_ids = prefixes.ids[prefixes.offsets[number] : prefixes.offsets[number + 1]]
            start = offsets[edge.row]
            text_ids = tokens[start : offsets[edge.row + 1]]
            tokens_before = _count_tokens_before_edge(prefix_ids, text_ids, is_end=edge.is_end)
            token_positions[indices[number]] = start + tokens_before

    targets = np.zeros(len(tokens), bool)
    for start, end in token_positions.reshape(-1, 2).tolist():
        targets[start:end] = True
    return TokenizedRecords(tokens, offsets, targets=targets)


def _count_tokens_before_edge(prefix_ids: Array, text_ids: Array, *, is_end: bool) -> int:
    """Return how many of a text's tokens lie before an edge, given the ids of the text up to it.

    The edge is where the two lists of ids part. A token that the edge cuts in two is trained on, so
    it lies after the start of a trained range, and before the end of one.
    """
    size = min(len(prefix_ids), len(text_ids))
    differences = np.flatnonzero(prefix_ids[:size] != text_ids[:size])
    shared = int(differences[0]) if len(differences) > 0 else size
    cuts_a_token = shared < len(prefix_ids)
    if is_end and cuts_a_token:
        return min(shared + 1, len(text_ids))
    return shared
