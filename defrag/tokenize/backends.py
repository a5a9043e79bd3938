"""This module holds the parts that a `Tokenizer` is built from.

- `Texts` keeps many texts in one UTF-8 buffer. Work on it needs no Python strings, and so no GIL.
- `Vocabulary` says what each token id stands for. Retrievers get their text from it.
- A back end is a function from texts to token ids. The reference back end is the `tokenizers`
  library, whose ids are right by definition. The fast back end in fast.py is checked against it.
"""

import itertools
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, cast

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from defrag.support.arrays import Array, lengths_to_offsets, strings_to_arrow
from defrag.support.clusters import TOKENIZER_THREADS
from defrag.support.errors import log

#: The numpy type of a content hash, and the value that stands for a record without one.
DIGEST = np.dtype("V16")
NO_DIGEST = bytes(16)

#: The special tokens of the built-in tokenizer `bytes`, whose ids 0 to 255 are the bytes themselves.
BYTES_SPECIAL_TOKENS = {"<eos>": 256, "<bos>": 257, "<pad>": 258, "<mask>": 259}

# Byte-level BPE spells a printable byte as the character with the same number, and the other bytes
# as the characters from U+0100 on.
_PRINTABLE_BYTES = {*range(33, 127), *range(161, 173), *range(174, 256)}
_UNPRINTABLE_BYTES = sorted(set(range(256)) - _PRINTABLE_BYTES)
_CODE_POINT_TO_BYTE = dict(enumerate(_UNPRINTABLE_BYTES, start=0x100))
#: The 256 characters with which byte-level BPE spells bytes.
BYTE_CHARACTERS = [chr(point) for point in sorted({*_PRINTABLE_BYTES, *_CODE_POINT_TO_BYTE})]

#: Odd texts, on which two tokenizers or back ends that differ are likely to give different ids.
PROBE_TEXTS = [
    "", " ", "Hello world.", "  two  spaces\n\n\tand a tab \r\n", "don't we'll I'VE 1234567 3.14",
    "naïve Café e\u0301 ﬁ Ǆ İ ß", "京都の寺 한국어 ไทย العربية हिन्दी", "🌊👩‍👩‍👧\u200b\u00a0\u2028",
    "\x00\x04\x7f\ufffd", "a" * 300, "a  1\n\n20 ½x² ٣①",
    "def f(x):\n    return x_1 + 0xFF  # <b>?!</b>\n",
]  # fmt: skip

# A long text is cut within this many bytes of the intended place, and at least as many bytes after
# the cut are compared. More context makes a cut safer, and each attempt slower.
_CUT_CONTEXT_BYTES = 4096
# A text without white space is tried at this many character boundaries before its piece grows.
_CUTS_TRIED_WITHIN_WORDS = 512


class EncodedTexts(NamedTuple):
    """The token ids of several texts. Text i has `ids[offsets[i]:offsets[i + 1]]`."""

    ids: Array
    offsets: Array

    def equals(self, other: "EncodedTexts") -> bool:
        return np.array_equal(self.ids, other.ids) and np.array_equal(self.offsets, other.offsets)


#: A back end encodes texts, and adds no BOS or EOS to them.
Backend = Callable[[list[str]], EncodedTexts]


class NonAsciiCharacters(NamedTuple):
    """The characters beyond ASCII in a UTF-8 buffer. Each array has one entry for each of them."""

    #: The position of the character's first byte.
    positions: Array
    byte_counts: Array
    code_points: Array


@dataclass(frozen=True)
class Texts:
    """Several texts in one buffer of UTF-8 bytes. Text i is `data[offsets[i]:offsets[i + 1]]`."""

    data: Array
    offsets: Array

    @classmethod
    def from_strings(cls, strings: list[str]) -> "Texts":
        encoded = [encode_utf8(string) for string in strings]
        data = np.frombuffer(b"".join(encoded), np.uint8)
        return cls(data, lengths_to_offsets([len(text) for text in encoded]))

    @classmethod
    def from_arrow(cls, column: pa.Array | None) -> "Texts | None":
        """Return a view of an Arrow column, or None unless every row is a valid UTF-8 string."""
        if not isinstance(column, pa.StringArray | pa.LargeStringArray):
            return None
        if column.null_count or len(column) == 0:
            return None
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:  # The caller then reads the values, which reports what is wrong.
            return None
        _, offsets_buffer, data_buffer = column.buffers()
        offset_type = np.int32 if column.type == pa.string() else np.int64
        offsets = np.frombuffer(offsets_buffer, offset_type)
        data = np.frombuffer(data_buffer or b"", np.uint8)
        # The column may be a slice, whose buffers are those of the whole array.
        return cls(data, offsets).slice(column.offset, column.offset + len(column))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    @property
    def lengths(self) -> Array:
        return np.diff(self.offsets)

    def slice(self, first_row: int, stop_row: int) -> "Texts":
        """Return a view of the texts from `first_row` up to, but not including, `stop_row`."""
        offsets = self.offsets[first_row : stop_row + 1].astype(np.int64)
        return Texts(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def split_into_batches(self, batch_bytes: int) -> Iterator["Texts"]:
        """Yield consecutive views of about `batch_bytes` bytes each.

        A text longer than that is a batch by itself. Other batches have under twice that size.
        """
        long_rows = np.flatnonzero(np.diff(self.offsets) > batch_bytes)
        even_cuts = self.offsets.searchsorted(np.arange(batch_bytes, len(self.data), batch_bytes))
        cuts = sorted({0, *even_cuts, *long_rows, *(long_rows + 1), len(self)})
        for first_row, stop_row in pairwise(cuts):
            yield self.slice(first_row, stop_row)

    def to_string(self, row: int, max_bytes: int | None = None) -> str:
        """Return one text, or the whole characters among its first `max_bytes` bytes."""
        text = self.data[self.offsets[row] : self.offsets[row + 1]]
        if max_bytes is None:
            return str(text.data, "utf-8")
        return str(text[:max_bytes].data, "utf-8", "ignore")

    def to_strings(self) -> list[str]:
        return [self.to_string(row) for row in range(len(self))]

    def compute_hashes(self) -> Array:
        """Return each text's content hash (see content_hash.py), or NO_DIGEST if it is empty."""
        view = self.data.data  # Slices of a memoryview copy nothing.
        digests = [
            xxhash.xxh3_128_digest(view[start:stop]) if start < stop else NO_DIGEST
            for start, stop in pairwise(self.offsets.tolist())
        ]
        return np.frombuffer(b"".join(digests), DIGEST)

    def find_rows(self, byte_positions: Array) -> Array:
        """Return the row of the text that holds each of these positions in `data`."""
        return self.offsets.searchsorted(byte_positions, "right") - 1

    def find_non_ascii(self) -> NonAsciiCharacters:
        """Find and decode all characters that take more than one byte."""
        # The first byte of such a character is at least 0xC0. From 0xE0 on it announces a third
        # byte, and from 0xF0 on a fourth.
        positions = np.flatnonzero(self.data >= 0xC0)
        first_bytes = self.data[positions]
        third_bytes = (first_bytes >= 0xE0).astype(np.uint8)
        fourth_bytes = (first_bytes >= 0xF0).astype(np.uint8)
        byte_counts = 2 + third_bytes + fourth_bytes

        # Decode every character as if it had four bytes, and then shift out the surplus bits.
        payload_masks = np.uint8(0x7F) >> byte_counts
        code_points = (first_bytes & payload_masks).astype(np.int32)
        for distance in (1, 2, 3):
            next_bytes = self.data.take(positions + distance, mode="clip")
            code_points = (code_points << 6) | (next_bytes & 0x3F)
        surplus_bits = 6 * (4 - byte_counts)
        return NonAsciiCharacters(positions, byte_counts, code_points >> surplus_bits)


def encode_utf8(text: str) -> bytes:
    """Return the text in UTF-8, with U+FFFD in place of any half of a surrogate pair."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return replace_lone_surrogates(text).encode()


def replace_lone_surrogates(text: str) -> str:
    """Replace each half of a surrogate pair that stands alone by U+FFFD: it has no UTF-8 form."""
    return text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")


@dataclass
class Vocabulary:
    """The tokens of a tokenizer, as its tokenizer.json describes them."""

    #: The id of every token, by the token's spelling in the tokenizer.json.
    ids: dict[str, int]
    #: The ids of the special tokens, such as the EOS.
    special: dict[str, int]
    #: The tokens that were added to the model's, including the special ones. They are spelled as
    #: plain text, however the model spells its other tokens.
    added: dict[str, int]
    #: Whether the model spells bytes with BYTE_CHARACTERS.
    byte_level: bool = True
    #: The mark before a token that continues a word, such as WordPiece's "##".
    continuing_prefix: str = ""
    #: The mark after a token that ends a word, such as "</w>".
    word_suffix: str = ""
    #: The ids that the tokenizer's post-processor puts before a text, and after it.
    opening_ids: tuple[int, ...] = ()
    closing_ids: tuple[int, ...] = ()

    @classmethod
    def for_bytes(cls) -> "Vocabulary":
        """Return the vocabulary of the built-in tokenizer `bytes`."""
        byte_ids = {chr(byte): byte for byte in range(256)}
        return cls(byte_ids | BYTES_SPECIAL_TOKENS, special=BYTES_SPECIAL_TOKENS, added={})

    @classmethod
    def parse(cls, definition: str) -> "Vocabulary":
        """Read the vocabulary from the text of a tokenizer.json."""
        spec: dict[str, Any] = orjson.loads(definition)
        model = spec["model"]
        model_ids = model["vocab"]
        if isinstance(model_ids, list):  # A Unigram model lists [token, score] in the order of ids.
            model_ids = {token: token_id for token_id, (token, _) in enumerate(model_ids)}
        added_tokens = spec.get("added_tokens") or []
        added = {token["content"]: token["id"] for token in added_tokens}
        special = {token["content"]: token["id"] for token in added_tokens if token.get("special")}
        outer_stages = orjson.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
        opening_ids, closing_ids = _find_surrounding_ids(spec.get("post_processor") or {})
        return cls(
            ids=model_ids | added,
            special=special,
            added=added,
            byte_level=b"ByteLevel" in outer_stages,
            continuing_prefix=model.get("continuing_subword_prefix") or "",
            word_suffix=model.get("end_of_word_suffix") or "",
            opening_ids=opening_ids,
            closing_ids=closing_ids,
        )

    @cached_property
    def size(self) -> int:
        return max(self.ids.values()) + 1

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        """A regular expression that matches the spelling of any special token."""
        longest_first = sorted(self.special, key=len, reverse=True)
        matches_nothing = "(?!)"
        return re.compile("|".join(map(re.escape, longest_first)) or matches_nothing)

    @cached_property
    def digest(self) -> str:
        """A hash of the tokens and their ids, which ignores how the tokenizer.json was saved."""
        return xxhash.xxh3_64_hexdigest(orjson.dumps(self.ids, option=orjson.OPT_SORT_KEYS))

    @cached_property
    def pieces(self) -> tuple[bytes, ...]:
        """The UTF-8 bytes that each id stands for. A special token stands for none."""
        pieces = [b""] * self.size
        for token, token_id in self.ids.items():
            pieces[token_id] = self._decode_token(token)
        for token, token_id in self.added.items():
            pieces[token_id] = token.encode()
        for token_id in self.special.values():
            pieces[token_id] = b""
        return tuple(pieces)

    @cached_property
    def pieces_with_special_tokens(self) -> pa.LargeBinaryArray:
        """The `pieces` as an Arrow array, but with each special token spelled out."""
        spellings = list(self.pieces)
        for token, token_id in self.special.items():
            spellings[token_id] = token.encode()
        return strings_to_arrow(spellings, pa.large_binary())

    def _decode_token(self, token: str) -> bytes:
        """Turn the model's spelling of a token into the bytes of text that the token stands for."""
        if self.word_suffix:
            token = token.replace(self.word_suffix, " ")
        if self.byte_level:
            return token.translate(_CODE_POINT_TO_BYTE).encode("latin-1", errors="replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):  # SentencePiece spells a single byte this way.
            return bytes([int(token[1:-1], 16)])
        if self.continuing_prefix:
            if token.startswith(self.continuing_prefix):
                token = token.removeprefix(self.continuing_prefix)
            else:
                token = " " + token
        return token.replace("▁", " ").encode()


def _find_surrounding_ids(
    post_processor: dict[str, Any],
) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Return the ids that a tokenizer.json's post-processor puts before a text, and after it."""
    for step in post_processor.get("processors", [post_processor]):
        if "cls" in step:  # The post-processors of BERT and RoBERTa hold [token, id] pairs.
            return (step["cls"][1],), (step["sep"][1],)
        if "single" in step:  # A template lists special tokens around the text, the "Sequence".
            before: list[int] = []
            after: list[int] = []
            current = before
            for element in step["single"]:
                if "Sequence" in element:
                    current = after
                else:
                    token = element["SpecialToken"]["id"]
                    current.extend(step["special_tokens"][token]["ids"])
            return tuple(before), tuple(after)
    return (), ()


def encode_as_bytes(strings: list[str]) -> EncodedTexts:
    """Encode texts with the built-in tokenizer `bytes`, whose ids are their UTF-8 bytes."""
    texts = Texts.from_strings(strings)
    return EncodedTexts(texts.data, texts.offsets)


def reference_is_fast() -> bool:
    """Return whether `tokenizers` is version 1.0 or later, which needs no faster back end.

    Older versions stay in use, because transformers asks for them.
    """
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def load_reference_backend(definition: str, *, special_as_text: bool) -> Backend:
    """Load the text of a tokenizer.json with the `tokenizers` library.

    With `special_as_text`, a special token that a text spells is encoded as ordinary text.
    """
    import tokenizers

    definition = _disable_lossy_settings(definition, special_as_text=special_as_text)
    tokenizer: Any = tokenizers.Tokenizer.from_str(definition)

    if not reference_is_fast():
        tokenizer.encode_special_tokens = special_as_text

        def encode(texts: list[str]) -> EncodedTexts:
            encodings = tokenizer.encode_batch_fast(texts, add_special_tokens=False)
            return _concatenate_ids([encoding.ids for encoding in encodings])

        return encode

    # From version 1.0 on, the library does not read the environment variable itself.
    threads = os.environ.get(TOKENIZER_THREADS, "")
    if threads.isdecimal():
        cast(Any, tokenizers).set_max_threads(int(threads) or None)
    compiled = tokenizer.compile()

    def encode_compiled(texts: list[str]) -> EncodedTexts:
        encodings = compiled.encode_batch(
            texts, add_special_tokens=False, encode_special_tokens=special_as_text
        )
        return _concatenate_ids([np.from_dlpack(encoding.ids_dlpack) for encoding in encodings])

    return encode_compiled


def rebuild_with_transformers(name_or_path: str) -> str | None:
    """Return a tokenizer.json as transformers rebuilds it, or warn and return None if that fails."""
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(name_or_path, trust_remote_code=False)
        rebuilt = tokenizer.backend_tokenizer
    except (OSError, ValueError, AttributeError) as error:
        log.warning(
            "The library transformers cannot load the tokenizer %s (%s), so its tokenizer.json is "
            "used as it is.",
            name_or_path,
            type(error).__name__,
        )
        return None
    return str(rebuilt.to_str())


def _disable_lossy_settings(definition: str, *, special_as_text: bool) -> str:
    """Return a tokenizer.json without truncation, padding and dropout, which lose or change tokens.

    A Unigram model also holds its special tokens as ordinary pieces, and so finds them in any text.
    With `special_as_text` they are renamed to strings that no text contains.
    """
    spec = orjson.loads(definition)
    model = spec["model"]
    is_unigram = isinstance(model["vocab"], list)
    hides_special_tokens = special_as_text and is_unigram
    is_lossy = spec.get("truncation") or spec.get("padding") or model.get("dropout")
    if not is_lossy and not hides_special_tokens:
        return definition

    spec["truncation"] = None
    spec["padding"] = None
    if model.get("dropout"):
        model["dropout"] = None
    if hides_special_tokens:
        for token in spec["added_tokens"]:
            if token["special"] and token["id"] < len(model["vocab"]):
                token["content"] = f"\0special {token['id']}\0"
                model["vocab"][token["id"]][0] = token["content"]
    return orjson.dumps(spec).decode()


def _concatenate_ids(ids_by_text: list[list[int]] | list[Array]) -> EncodedTexts:
    arrays = [np.asarray(ids, np.uint32) for ids in ids_by_text]
    all_ids = np.concatenate([np.zeros(0, np.uint32), *arrays])
    return EncodedTexts(all_ids, lengths_to_offsets([len(ids) for ids in arrays]))


def encode_in_pieces(
    encode: Callable[[Texts], EncodedTexts], text: Array, piece_bytes: int
) -> Iterator[Array]:
    """Yield the ids of one long UTF-8 text, a piece of about `piece_bytes` bytes at a time.

    Together the pieces have the ids that encoding the whole text at once would give.
    """

    def encode_range(start: int, stop: int) -> Array:
        return encode(Texts(text[start:stop], lengths_to_offsets([stop - start]))).ids

    start = 0
    size = piece_bytes
    while len(text) - start > size + max(size, 2 * _CUT_CONTEXT_BYTES):
        piece = _cut_piece(encode_range, text, start, start + size)
        if piece is None:
            size *= 2
            continue
        ids, start = piece
        size = piece_bytes
        yield ids
    yield encode_range(start, len(text))


def _cut_piece(
    encode_range: Callable[[int, int], Array], text: Array, start: int, min_stop: int
) -> tuple[Array, int] | None:
    """Return the ids from `start` to a safe cut soon after `min_stop`, and the cut's position.

    A cut is safe if the text after it has the same ids alone as it has in its context. The result
    is None if no safe cut is found.
    """
    context = text[min_stop : min_stop + 2 * _CUT_CONTEXT_BYTES]
    is_continuation_byte = (context & 0xC0) == 0x80
    character_starts = (min_stop + np.flatnonzero(~is_continuation_byte)).tolist()
    context_stop = character_starts.pop()
    ids = encode_range(start, context_stop)

    spaces_after_words = re.finditer(rb"(?<=\S)\s", context[:_CUT_CONTEXT_BYTES].tobytes())
    word_ends = (min_stop + space.start() for space in spaces_after_words)
    for cut in itertools.chain(word_ends, character_starts[:_CUTS_TRIED_WITHIN_WORDS]):
        ids_after_cut = encode_range(cut, context_stop)
        count = len(ids_after_cut)
        if count > 0 and np.array_equal(ids_after_cut, ids[-count:]):
            return ids[:-count], cut
    return None
