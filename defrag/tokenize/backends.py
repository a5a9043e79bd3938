"""Texts as UTF-8 bytes, end to end. Work on those needs no Python strings, and so no GIL.

What each token id stands for, read from a tokenizer.json. Retrievers get their text from this.

`tokenizers`, which defines the right ids, behind one function.
"""

import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import pairwise
from typing import Any, cast

import numpy as np
import orjson
import pyarrow as pa
import xxhash

from defrag.support.arrays import Array, offsets_of, strings_to_arrow
from defrag.support.errors import log
from defrag.support.workers import TOKENIZER_THREADS

DIGEST = np.dtype("V16")
NO_DIGEST = bytes(16)


@dataclass(frozen=True)
class Texts:
    """Text i is data[offsets[i]:offsets[i + 1]]."""

    data: Array
    offsets: Array

    @classmethod
    def of(cls, texts: list[str]) -> "Texts":
        try:
            encoded = [text.encode() for text in texts]
        except UnicodeEncodeError:
            encoded = [whole_characters(text).encode() for text in texts]
        return cls(np.frombuffer(b"".join(encoded), np.uint8), offsets_of(list(map(len, encoded))))

    @classmethod
    def of_column(cls, column: Any) -> "Texts | None":
        """Not copied. None unless it is an Arrow array with a sound string in every row."""
        if not isinstance(column, pa.StringArray | pa.LargeStringArray):
            return None
        if column.null_count or not len(column):
            return None
        try:
            column.validate(full=True)
        except pa.ArrowInvalid:  # whoever reads its values says what is wrong
            return None
        _, edges, data = column.buffers()
        offsets = np.frombuffer(edges, np.int32 if column.type == pa.string() else np.int64)
        whole = cls(np.frombuffer(data or b"", np.uint8), offsets)
        return whole.part(column.offset, column.offset + len(column))

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def part(self, first: int, stop: int) -> "Texts":
        offsets = self.offsets[first : stop + 1].astype(np.int64)
        return Texts(self.data[offsets[0] : offsets[-1]], offsets - offsets[0])

    def batches(self, size: int) -> Iterator["Texts"]:
        """Of under twice this many bytes, but for a longer text, which comes alone."""
        long = np.flatnonzero(np.diff(self.offsets) > size)
        regular = self.offsets.searchsorted(np.arange(size, len(self.data), size))
        for first, stop in pairwise(sorted({0, *regular, *long, *(long + 1), len(self)})):
            yield self.part(first, stop)

    def text(self, row: int, most: int | None = None) -> str:
        """Or as much of it as the first `most` bytes hold."""
        own = self.data[self.offsets[row] : self.offsets[row + 1]][:most]
        return str(own.data, "utf-8", "strict" if most is None else "ignore")

    def strings(self) -> list[str]:
        return list(map(self.text, range(len(self))))

    def digests(self) -> Array:
        """Return each text's content hash, which content_hash.py defines, without copying it."""
        view = self.data.data
        digests = [
            xxhash.xxh3_128_digest(view[start:stop]) if start < stop else NO_DIGEST
            for start, stop in pairwise(self.offsets.tolist())
        ]
        return np.frombuffer(b"".join(digests), DIGEST)

    def rows_at(self, places: Array) -> Array:
        return self.offsets.searchsorted(places, "right") - 1

    def wide_characters(self) -> tuple[Array, Array, Array]:
        """Of those beyond ASCII: their places, their counts of bytes, and their code points."""
        places = np.flatnonzero(self.data >= 0xC0)
        lead = self.data[places]
        sizes = np.uint8(2) + (lead >= 0xE0) + (lead >= 0xF0)
        points = (lead & np.uint8(0x7F) >> sizes).astype(np.int32)
        for byte in (1, 2, 3):  # as if each had four
            points = points << 6 | self.data.take(places + byte, mode="clip") & 63
        return places, sizes, points >> 6 * (4 - sizes)


def encode_utf8(text: str) -> bytes:
    try:
        return text.encode()
    except UnicodeEncodeError:
        return whole_characters(text).encode()


def whole_characters(text: str) -> str:
    """Half of a surrogate pair has no UTF-8 form, and becomes U+FFFD."""
    return text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")


BYTES_SPECIALS = {"<eos>": 256, "<bos>": 257, "<pad>": 258, "<mask>": 259}

# Byte-level BPE spells the bytes that do not print with the characters from U+0100 on.
_PRINTING = {*range(33, 127), *range(161, 173), *range(174, 256)}
_BYTE_OF_CHARACTER = {256 + i: byte for i, byte in enumerate(sorted(set(range(256)) - _PRINTING))}
BYTE_CHARACTERS = [chr(point) for point in sorted({*_PRINTING, *_BYTE_OF_CHARACTER})]


@dataclass
class Vocabulary:
    ids: dict[str, int]
    special: dict[str, int]
    #: Tokens added to the model's own, which are plain text whatever the model's spelling.
    added: dict[str, int]
    byte_level: bool = True
    continuing_prefix: str = ""
    word_suffix: str = ""
    #: The ids that the tokenizer's own template puts before a text, and after it.
    opening: tuple[int, ...] = ()
    closing: tuple[int, ...] = ()

    @classmethod
    def of_bytes(cls) -> "Vocabulary":
        return cls({chr(byte): byte for byte in range(256)} | BYTES_SPECIALS, BYTES_SPECIALS, {})

    @classmethod
    def parse(cls, definition: str) -> "Vocabulary":
        spec: dict[str, Any] = orjson.loads(definition)
        model, extras = spec["model"], spec.get("added_tokens") or []
        ids = model["vocab"]
        if isinstance(ids, list):  # Unigram: [piece, score] by id
            ids = {piece: number for number, (piece, _) in enumerate(ids)}
        added = {token["content"]: token["id"] for token in extras}
        special = {token["content"]: token["id"] for token in extras if token.get("special")}
        byte_level = b"ByteLevel" in orjson.dumps([spec.get("pre_tokenizer"), spec.get("decoder")])
        prefix, suffix = model.get("continuing_subword_prefix"), model.get("end_of_word_suffix")
        ends = _ends(spec.get("post_processor") or {})
        return cls(ids | added, special, added, byte_level, prefix or "", suffix or "", *ends)

    @cached_property
    def size(self) -> int:
        return max(self.ids.values()) + 1

    @cached_property
    def special_pattern(self) -> re.Pattern[str]:
        longest_first = sorted(self.special, key=len, reverse=True)
        return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

    @cached_property
    def digest(self) -> str:
        return xxhash.xxh3_64_hexdigest(orjson.dumps(self.ids, option=orjson.OPT_SORT_KEYS))

    @cached_property
    def pieces(self) -> tuple[bytes, ...]:
        """Each id's UTF-8 bytes; special tokens have none."""
        pieces = [b""] * self.size
        for token, number in self.ids.items():
            pieces[number] = self._spell(token)
        for token, number in self.added.items():
            pieces[number] = token.encode()
        for number in self.special.values():
            pieces[number] = b""
        return tuple(pieces)

    @cached_property
    def spellings(self) -> pa.LargeBinaryArray:
        """Each id's UTF-8 bytes, with special tokens spelled out."""
        spellings = list(self.pieces)
        for token, number in self.special.items():
            spellings[number] = token.encode()
        return strings_to_arrow(spellings, pa.large_binary())

    def _spell(self, token: str) -> bytes:
        if self.word_suffix:
            token = token.replace(self.word_suffix, " ")
        if self.byte_level:
            return token.translate(_BYTE_OF_CHARACTER).encode("latin-1", errors="replace")
        if re.fullmatch(r"<0x[0-9A-F]{2}>", token):
            return bytes([int(token[1:-1], 16)])
        if self.continuing_prefix:
            inside = token.startswith(self.continuing_prefix)
            token = token.removeprefix(self.continuing_prefix) if inside else " " + token
        return token.replace("▁", " ").encode()


def _ends(processor: Any) -> tuple[tuple[int, ...], tuple[int, ...]]:
    for step in processor.get("processors", [processor]):
        if "cls" in step:  # BERT's and RoBERTa's own kinds
            return (step["cls"][1],), (step["sep"][1],)
        if "single" in step:
            before, after = list[int](), list[int]()
            side = before
            for piece in step["single"]:
                if "Sequence" in piece:
                    side = after
                else:
                    side += step["special_tokens"][piece["SpecialToken"]["id"]]["ids"]
            return tuple(before), tuple(after)
    return (), ()


# encode(texts) -> (ids, offsets). A back end made with as_text keeps a spelled-out special token
# as text.
Encode = Callable[[list[str]], tuple[Array, Array]]

PROBES = [
    "", " ", "Hello world.", "  two  spaces\n\n\tand a tab \r\n", "don't we'll I'VE 1234567 3.14",
    "naïve Café e\u0301 ﬁ Ǆ İ ß", "京都の寺 한국어 ไทย العربية हिन्दी", "🌊👩‍👩‍👧\u200b\u00a0\u2028",
    "\x00\x04\x7f\ufffd", "a" * 300, "a  1\n\n20 ½x² ٣①",
    "def f(x):\n    return x_1 + 0xFF  # <b>?!</b>\n",
]  # fmt: skip


def flatten(parts: list[Any]) -> tuple[Array, Array]:
    ids = np.concatenate([np.zeros(0, np.uint32), *(np.asarray(p, np.uint32) for p in parts)])
    return ids, offsets_of([len(part) for part in parts])


def encode_bytes(texts: list[str]) -> tuple[Array, Array]:
    encoded = [text.encode() for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(e) for e in encoded])


def reference_is_fast() -> bool:
    """As it is from version 1.0 on. transformers still asks for an older one."""
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def reference_backend(definition: str, as_text: bool) -> Encode:
    import tokenizers

    built: Any = tokenizers.Tokenizer.from_str(_without_surprises(definition, as_text))
    if reference_is_fast():
        if (
            threads := os.environ.get(TOKENIZER_THREADS, "")
        ).isdecimal():  # it does not look itself
            cast(Any, tokenizers).set_max_threads(int(threads) or None)
        specials = {"add_special_tokens": False, "encode_special_tokens": as_text}
        encode = partial(built.compile().encode_batch, **specials)
        return lambda texts: flatten([np.from_dlpack(one.ids_dlpack) for one in encode(texts)])
    built.encode_special_tokens = as_text
    encode = partial(built.encode_batch_fast, add_special_tokens=False)
    return lambda texts: flatten([one.ids for one in encode(texts)])


def transformers_backend(place: str) -> Encode | None:
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(place, trust_remote_code=False).backend_tokenizer
    except (OSError, ValueError, AttributeError) as error:
        outcome = "using its tokenizer.json as it is"
        log.warning("transformers cannot load %s (%s); %s", place, type(error).__name__, outcome)
        return None
    return reference_backend(backend.to_str(), as_text=False)


def agree(one: Encode, other: Encode, texts: list[str]) -> bool:
    return all(map(np.array_equal, one(texts), other(texts)))


def _without_surprises(definition: str, as_text: bool) -> str:
    """Switch off what a tokenizer.json may carry that would lose or change tokens."""
    spec = orjson.loads(definition)
    model = spec["model"]
    unigram = as_text and isinstance(model["vocab"], list)
    if not (spec.get("truncation") or spec.get("padding") or model.get("dropout") or unigram):
        return definition
    spec["truncation"] = spec["padding"] = None
    if model.get("dropout"):
        model["dropout"] = None
    if unigram:  # such a model holds its special tokens as pieces, and would find them in text
        for token in spec["added_tokens"]:
            if token["special"] and token["id"] < len(model["vocab"]):
                token["content"] = model["vocab"][token["id"]][0] = f"\0special {token['id']}\0"
    return orjson.dumps(spec).decode()
