"""The content hash identifies a record by what it says, whichever tokenizer, file or id it has.

Tokenizing stores the hash in the column CONTENT_HASH of every block. Packed folders keep it, so
the definition below must never change. The hash is the 16-byte xxh3_128 digest of these bytes:

- Plain text: the record's text in UTF-8. Here and below, half of a surrogate pair counts as U+FFFD.
  `Texts.compute_hashes` computes this case, straight from the reader's buffer.
- A record under --text-template: its usual text, as above, if the template uses that field and the
  text is not empty. The usual text is the string in "text", or else the string in the only other
  usual text field that holds one. Otherwise, if the template names one field, that field's value
  as text. Otherwise a "fields" list, with an item (name in lower case, value as text) for each
  field that the template names, in ascending order.
- A conversation: a "conversation" list with an item (role, content, reasoning) for each message,
  in the normal form of messages.py. A message's tool calls each add two strings to its item: the
  function's name, and its arguments as compact JSON with sorted keys. The ids of calls, the list
  of tools and the marks that say what is trained on do not count.
- A prompt with a completion: a conversation of one user message and one assistant message.
- Token ids, with or without labels: the decoded bytes, without one leading BOS and one trailing
  EOS. Any other special token counts as its spelling. A vocabulary that marks the starts of words
  adds a space before the first one, which is left out. So with any tokenizer that loses nothing,
  this equals the hash of the text.
- A document of a packed folder: the hash that the folder stores, or else that of its token ids.

A list is encoded as the byte 0xFF and the name of its kind, and then for each item the byte 0xFE
and the item's strings in UTF-8, joined by 0xFF. UTF-8 never contains these two bytes, so two
different lists, or a list and a text, never have the same encoding.

The hash is taken before truncation. Every record that has tokens has a hash. In numpy arrays, a
record without one has 16 zero bytes, which become a null in the block.
"""

import json
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from defrag.support.arrays import Array, numbers_to_arrow
from defrag.tokenize.backends import BYTES_SPECIAL_TOKENS, DIGEST, NO_DIGEST, encode_utf8
from defrag.tokenize.documents import TokenizedRecords
from defrag.tokenize.tokenizer import Tokenizer

# More tokens at once mean fewer calls into Arrow, but a larger buffer of decoded bytes.
_TOKENS_DECODED_AT_ONCE = 1 << 17

_BEFORE_ITEM = b"\xfe"
_BETWEEN_STRINGS = b"\xff"


def hash_text(text: str) -> bytes:
    """Return the content hash of one plain text."""
    return xxhash.xxh3_128_digest(encode_utf8(text))


def hash_fields(values: Mapping[str, str]) -> bytes:
    """Return the content hash of the fields that a text template names, given as text by name."""
    items = sorted({(name.lower(), value) for name, value in values.items()})
    if len(items) == 1:
        _, value = items[0]
        return hash_text(value)
    return _hash_list(b"fields", items)


def hash_conversation(messages: Iterable[Mapping[str, Any]]) -> bytes:
    """Return the content hash of messages that are in the normal form of messages.py."""
    items = [[message["role"], *list_message_texts(message)] for message in messages]
    return _hash_list(b"conversation", items)


def list_message_texts(message: Mapping[str, Any]) -> list[str]:
    """Return what a message says: its content, its reasoning, and each call's name and arguments."""
    reasoning = message.get("reasoning_content", "")
    if not isinstance(reasoning, str):
        reasoning = _to_canonical_json(reasoning)
    texts = [message.get("content", ""), reasoning]
    for call in message.get("tool_calls", ()):
        function = call.get("function", call)
        texts += [function["name"], _to_canonical_json(function["arguments"])]
    return texts


def hash_completion(prompt: str, completion: str) -> bytes:
    """Return the content hash of a prompt and its completion."""
    question = {"role": "user", "content": prompt}
    answer = {"role": "assistant", "content": completion}
    return hash_conversation([question, answer])


def add_hashes_of_token_ids(records: TokenizedRecords, tokenizer: Tokenizer) -> None:
    """Give each record that has tokens, but no content hash yet, the hash of its decoded tokens."""
    if records.hashes is None:
        records.hashes = np.zeros(len(records.offsets) - 1, DIGEST)
    rows = np.flatnonzero((records.lengths > 0) & (records.hashes == np.void(NO_DIGEST)))
    if len(rows) > 0:
        hasher = TokenHasher.of(tokenizer)
        records.hashes[rows] = hasher.hash_documents(records.tokens, records.offsets, rows)


class TokenHasher(NamedTuple):
    """What must be known of a tokenizer to hash token ids. It is small enough to send to tasks."""

    #: The bytes that each id stands for.
    spellings: pa.LargeBinaryArray
    eos_id: int
    bos_ids: list[int]
    #: Whether a text's first token decodes to a space that the text does not have.
    adds_leading_space: bool

    @classmethod
    def of(cls, tokenizer: Tokenizer) -> "TokenHasher":
        vocabulary = tokenizer.vocabulary
        return cls(
            spellings=vocabulary.pieces_with_special_tokens,
            eos_id=tokenizer.eos_id,
            bos_ids=_list_possible_bos_ids(tokenizer),
            adds_leading_space=tokenizer.definition is not None and not vocabulary.byte_level,
        )

    def hash_documents(self, tokens: Array, offsets: Array, rows: Array) -> Array:
        """Return the content hashes of the documents in `rows`, which ascend and all have tokens.

        Document i is `tokens[offsets[i]:offsets[i + 1]]`. Tokens are decoded one window at a time,
        so the memory that this takes does not grow with a document's length.
        """
        starts = offsets[rows]
        stops = offsets[rows + 1]
        has_eos = tokens[stops - 1] == self.eos_id
        stops[has_eos] -= 1
        has_bos = np.isin(tokens[starts], self.bos_ids) & (starts < stops)
        starts[has_bos] += 1
        # Where few documents are wanted, a window would mostly decode the others.
        is_sparse = 2 * len(rows) < len(offsets) - 1

        digests = []
        window_start = 0
        window_stop = -1
        for start, stop in zip(starts.tolist(), stops.tolist(), strict=True):
            if is_sparse or stop - start > _TOKENS_DECODED_AT_ONCE:
                digests.append(self._hash_decoded_bytes(tokens[start:stop]))
                continue
            if stop > window_stop:
                window_start = start
                window_stop = start + _TOKENS_DECODED_AT_ONCE
                decoded, byte_offsets = _decode(tokens[window_start:window_stop], self.spellings)
            text = decoded[byte_offsets[start - window_start] : byte_offsets[stop - window_start]]
            digests.append(xxhash.xxh3_128_digest(self._without_added_space(text)))
        return np.frombuffer(b"".join(digests), DIGEST)

    def hash_document(self, tokens: Array) -> bytes:
        """Return the content hash of the one document that has these tokens."""
        offsets = np.array([0, len(tokens)])
        return self.hash_documents(tokens, offsets, np.zeros(1, np.int64)).tobytes()

    def decode(self, tokens: Array) -> bytes:
        """Return the bytes that these tokens stand for, with special tokens spelled out."""
        decoded, _ = _decode(tokens, self.spellings)
        return bytes(decoded)

    def _hash_decoded_bytes(self, tokens: Array) -> bytes:
        """Return the digest of the tokens' decoded bytes, without ever holding all of those."""
        hasher = xxhash.xxh3_128()
        for start in range(0, len(tokens), _TOKENS_DECODED_AT_ONCE):
            decoded, _ = _decode(tokens[start : start + _TOKENS_DECODED_AT_ONCE], self.spellings)
            hasher.update(self._without_added_space(decoded) if start == 0 else decoded)
        return hasher.digest()

    def _without_added_space(self, text: memoryview) -> memoryview:
        if self.adds_leading_space and bytes(text[:1]) == b" ":
            return text[1:]
        return text


def _list_possible_bos_ids(tokenizer: Tokenizer) -> list[int]:
    """Return the ids that count as a BOS at a document's start, whatever --bos says."""
    vocabulary = tokenizer.vocabulary
    ids = []
    if tokenizer.bos_id is not None:
        ids.append(tokenizer.bos_id)
    if len(vocabulary.opening_ids) == 1:
        ids.append(vocabulary.opening_ids[0])
    if tokenizer.definition is None:
        ids.append(BYTES_SPECIAL_TOKENS["<bos>"])
    if tokenizer.eos_id in vocabulary.special.values():  # GPT-2 has one token for both ends.
        ids.append(tokenizer.eos_id)
    return ids


def _decode(tokens: Array, spellings: pa.LargeBinaryArray) -> tuple[memoryview, Array]:
    """Return the tokens' bytes end to end, and the offset of each token in them.

    Arrow's `take` copies the bytes of the chosen strings into one buffer, which is the decoding.
    """
    _, offsets_buffer, data_buffer = spellings.take(numbers_to_arrow(tokens)).buffers()
    byte_offsets = np.frombuffer(offsets_buffer, np.int64, len(tokens) + 1)
    return memoryview(data_buffer)[: byte_offsets[-1]], byte_offsets


def _hash_list(kind: bytes, items: Iterable[Sequence[str]]) -> bytes:
    """Return the digest of a list of items, in the encoding that the module's docstring defines."""
    hasher = xxhash.xxh3_128(_BETWEEN_STRINGS + kind)
    for item in items:
        hasher.update(_BEFORE_ITEM)
        hasher.update(_BETWEEN_STRINGS.join(map(encode_utf8, item)))
    return hasher.digest()


def _to_canonical_json(value: Any) -> str:
    """Return JSON text that does not depend on white space or on the order of keys."""
    # The round trip turns all keys into strings, so that they can be sorted.
    plain = json.loads(json.dumps(value, default=str))
    return json.dumps(plain, ensure_ascii=False, separators=(",", ":"), sort_keys=True)
