"""What each token id stands for, read from a tokenizer.json. Retrievers get their text from this."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import orjson
import xxhash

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
