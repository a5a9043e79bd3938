"""Which tokenizers, added tokens and characters gigatoken can be trusted with.

It loads much that it then gets wrong, so only the kinds that `eval/differential.py` tries are let through.

gigatoken, which is some fifty times as fast as `tokenizers` before its version 1.0.

It works on its caller's thread and without the GIL. Texts that are in doubt go to `tokenizers`.
"""

import mmap
import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any
from unicodedata import category

import numpy as np
import orjson

from defrag.support.arrays import Array, offsets_of
from defrag.support.errors import log
from defrag.tokenize.backends import BYTE_CHARACTERS, PROBES, Encode, Texts

#: Parts the texts of a batch. Unicode will never assign it, so a text that has it is in doubt.
SEPARATOR = "\uffff"

_FLAGS = ("single_word", "lstrip", "rstrip")
_DIGITS = {"type": "Digits", "individual_digits": True}
_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_FIRST_SPACE = {"type": "Prepend", "prepend": "▁"}
# Added tokens with few first bytes are sought from each such byte, which for a space takes five times as long.
_DECOYS = "\u0378\u05ff\u2fe0\U0010ffff"
_RECLASSED = "\u0295"  # a lowercase letter until Unicode 17


class Doubtful(Exception):
    """The whole tokenizer is left to `tokenizers`."""


@dataclass(frozen=True)
class Adapted:
    """A tokenizer as gigatoken is given it."""

    definition: bytes
    #: The id of the SEPARATOR. Each higher one stands in for something that is in doubt.
    separator: int
    #: Whether it sets each numeral apart. That rule is not in the definition.
    parts_numerals: bool
    composes: bool
    sees_case: bool

    @classmethod
    def of(cls, definition: str, as_text: bool) -> "Adapted":
        spec = orjson.loads(definition)
        model, added = spec["model"], spec.get("added_tokens") or []
        has_affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
        if "merges" not in model or has_affix:
            raise Doubtful("its model")
        merges = [merge if type(merge) is str else tuple(merge) for merge in model["merges"]]
        if len(set(merges)) < len(merges):  # one library takes the first rank, the other the last
            raise Doubtful("a merge that is there twice")
        vocabulary, normalizers = model["vocab"], _steps(spec.get("normalizer"), "normalizers")
        steps = _steps(spec.get("pre_tokenizer"), "pretokenizers")
        separator = 1 + max([*vocabulary.values(), *(token["id"] for token in added)])
        parts_numerals = steps[:1] == [_DIGITS]
        if model.get("byte_fallback"):
            only_first = _check_sentencepiece(model, normalizers, steps)
            if only_first:  # in a batch no text is the first
                steps[0]["prepend_scheme"] = "always"
        else:
            only_first, steps = False, steps[parts_numerals:]
            _check_byte_level(normalizers, steps)
            if parts_numerals:
                _check_numerals(vocabulary, added, normalizers, steps)
            lacking = [byte for byte in BYTE_CHARACTERS if byte not in vocabulary]
            vocabulary |= {byte: separator + 1 + i for i, byte in enumerate(lacking)}
        sequence = {"type": "Sequence", "pretokenizers": steps}
        spec["pre_tokenizer"] = sequence if len(steps) > 1 else next(iter(steps), None)
        ids = _added_ids(added, as_text, normalizers, only_first, separator + 257)
        if any(token[0] == " " for token in ids):
            ids |= {one: separator + 257 + len(ids) + i for i, one in enumerate(_DECOYS)}
        plain = dict.fromkeys((*_FLAGS, "normalized", "special"), False)
        ids[SEPARATOR], model["dropout"] = separator, None
        spec["added_tokens"] = [{"id": n, "content": token, **plain} for token, n in ids.items()]
        composes, sees_case = normalizers == [{"type": "NFC"}], "p{Ll}" in str(steps)
        return cls(orjson.dumps(spec), separator, parts_numerals, composes, sees_case)

    def doubts(self, characters: str) -> set[str]:
        """Those that the libraries may see in different ways, since each has its own version of Unicode."""
        from tokenizers import Regex, normalizers

        known = normalizers.Replace(Regex(r"\P{Cn}"), "")
        found, composed = set(known.normalize_str(characters)), normalizers.NFC().normalize_str
        for one in characters:
            kind = unicodedata.category(one)
            # Scripts that came late still get new compositions.
            is_young = (
                self.composes and 0x10000 <= ord(one) < 0x20000 and kind in ("Lo", "Mn", "Mc")
            )
            if kind == "Cn" or is_young or (self.sees_case and one in _RECLASSED):
                found.add(one)
            elif self.composes and (unicodedata.combining(one) or unicodedata.decomposition(one)):
                # One that becomes ASCII may complete an added token.
                probe = f"\u0345{one}\u0334"
                if (
                    composed(probe) != unicodedata.normalize("NFC", probe)
                    or composed(one).isascii()
                ):
                    found.add(one)
        return found


def _steps(stage: Any, key: str) -> list[Any]:
    return [] if stage is None else list(stage.get(key, [stage]))


def _check_byte_level(normalizers: list[Any], steps: list[Any]) -> None:
    """gigatoken refuses a pattern that it does not know, but looks at nothing else."""
    if normalizers not in ([], [{"type": "NFC"}]):
        raise Doubtful("its normalizer")
    *splits, last = steps or [{}]
    ways = [("Isolated", False), ("Removed", True)][: 2 if len(splits) == 1 else 1]
    are_usual = all(
        (step.get("behavior"), step.get("invert")) in ways and "Regex" in step.get("pattern", ())
        for step in splits
    )
    found = last.get("type"), last.get("add_prefix_space"), last.get("use_regex", True)
    if not are_usual or found != ("ByteLevel", False, not splits):
        raise Doubtful("its pre-tokenizer")


def _check_numerals(
    vocabulary: dict[str, int], added: list[Any], normalizers: list[Any], steps: list[Any]
) -> None:
    """A digit that no token joins to anything is apart without the rule."""
    spelled = {token["content"] for token in added}
    joined = re.search("[0-9][^\n]|[^\n][0-9]", "\n".join(vocabulary.keys() - spelled))
    odd = [token for token in spelled if not re.fullmatch("[!-~]+", token)]
    if joined or normalizers or len(steps) > 1 or any(map(str.isnumeric, "".join(odd))):
        raise Doubtful("its rule for digits")


def _check_sentencepiece(model: Any, normalizers: list[Any], steps: list[Any]) -> bool:
    """Whether a space is put before a text's start only, and not after each added token too."""
    if model.get("ignore_merges") or any(f"<0x{b:02X}>" not in model["vocab"] for b in range(256)):
        raise Doubtful("its model")
    if normalizers in ([_SPACES], [_FIRST_SPACE, _SPACES]):
        if [step.get("pattern") for step in steps] in ([], [{"String": " "}]) and not any(
            step["invert"] for step in steps
        ):
            steps.clear()  # no space is left to split at
            return False
    elif not normalizers and [step.get("replacement") for step in steps] == ["▁"]:
        return bool(steps[0].get("prepend_scheme") == "first")
    raise Doubtful("its normalizer or pre-tokenizer")


def _added_ids(
    added: list[Any], as_text: bool, normalizers: list[Any], doubt_all: bool, stand_in: int
) -> dict[str, int]:
    """gigatoken is left to find plain tokens in the raw text. All others get a stand-in.

    `tokenizers` looks for normalized tokens in a second pass, and passes over a special one that is
    to stay text. So tokens of two sorts that can overlap are not found as one search would find them.
    """
    sorts: dict[tuple[bool, bool, bool], list[Any]] = {}
    for token in added:
        content, is_changed = token["content"], bool(token["normalized"] and normalizers)
        is_spaces, is_text = not content.strip(" "), as_text and token["special"]
        is_word = re.fullmatch("[!-~]+", content) or (is_spaces and _SPACES not in normalizers)
        if not content or SEPARATOR in content or (is_changed and not is_word):
            raise Doubtful(f"its added token {content!r}")
        is_plain = not (any(map(token.get, _FLAGS)) or (is_changed and not is_spaces))
        sorts.setdefault((is_text, is_plain, token["normalized"]), []).append(token)
    doubt_all = doubt_all or _overlap(
        [{token["content"] for token in own} for own in sorts.values()]
    )
    ids: dict[str, int] = {}
    for (is_text, is_plain, _), own in sorts.items():
        for token in () if is_text else own:
            is_sure = is_plain and not doubt_all
            ids[token["content"]] = token["id"] if is_sure else stand_in + len(ids)
    return ids


def _overlap(sorts: list[set[str]]) -> bool:
    for own in sorts:
        others = set[str]().union(*(other for other in sorts if other is not own))
        starts = {token[:stop] for token in others for stop in range(1, len(token) + 1)}
        ends = {token[start:] for token in own for start in range(len(token))}
        whole = SEPARATOR.join(own)
        if starts & ends or any(token in whole for token in others):
            return True
    return False


_UNSEEN, _SURE, _NUMERAL, _IN_DOUBT = range(4)
# gigatoken remembers every word, and forgets only by being loaded anew, which is slow. So a copy is
# given this much text in any case. It is then kept until the process has grown by this much for each
# copy, and has more for each than the least --memory allows for a worker's libraries and tokenizer.
_LEAST_TEXT, _MOST_GROWTH, _WORKER_BYTES = 12 << 20, 64 << 20, 350 << 20


@dataclass
class _Copy:
    """Serves one thread at a time."""

    loaded: Any = None
    text_bytes: int = 0
    memory_at_first: int = 0


class FastBackend:
    def __init__(self, adapted: Adapted, reference: Encode) -> None:
        self._adapted, self._reference = adapted, reference
        self._kinds = np.full(0x110000, _UNSEEN, np.uint8)  # by code point
        self._idle, self._copies = list[_Copy](), 0

    def agrees(self, texts: list[str]) -> bool:
        return all(map(np.array_equal, self.encode(Texts.of(texts)), self._reference(texts)))

    def encode(self, texts: Texts) -> tuple[Array, Array]:
        places, sizes, points = texts.wide_characters()
        kinds, separator = self._kinds_of(points), self._adapted.separator
        in_doubt, edges, data = places[kinds == _IN_DOUBT], texts.offsets, texts.data
        if len(in_doubt):
            data = data.copy()
            data[in_doubt[points[kinds == _IN_DOUBT] == ord(SEPARATOR)] + 2] -= 1
        if self._adapted.parts_numerals:
            numerals = places[kinds == _NUMERAL]
            cuts = numerals, numerals + sizes[kinds == _NUMERAL], _digits_after_spaces(data)
            edges = np.sort(np.concatenate([edges, *cuts]))
        view = data.data
        parts = (view[start:stop] for start, stop in pairwise([0, *edges.tolist(), len(data)]))
        ids = self._ids(SEPARATOR.encode().join(parts))
        marks = np.flatnonzero(ids >= separator)
        is_edge = ids[marks] == separator
        offsets = (marks - np.arange(len(marks)))[is_edge][edges.searchsorted(texts.offsets)]
        stand_ins = edges[np.cumsum(is_edge)[~is_edge] - 1]
        rows = np.unique(texts.rows_at(np.r_[in_doubt, stand_ins]))
        ids = ids[ids < separator]
        return self._corrected(ids, offsets, texts, rows) if len(rows) else (ids, offsets)

    def _corrected(
        self, ids: Array, offsets: Array, texts: Texts, rows: Array
    ) -> tuple[Array, Array]:
        right, ends = self._reference(list(map(texts.text, rows)))
        parts = np.split(ids, np.c_[offsets[rows], offsets[rows + 1]].ravel())
        parts[1::2], lengths = np.split(right, ends[1:-1]), np.diff(offsets)
        lengths[rows] = np.diff(ends)
        return np.concatenate(parts), offsets_of(lengths)

    def _kinds_of(self, points: Array) -> Array:
        if unseen := sorted(set(points[self._kinds[points] == _UNSEEN].tolist())):
            characters = "".join(map(chr, unseen))
            doubts = self._adapted.doubts(characters)
            self._kinds[unseen] = [
                _IN_DOUBT if one in doubts else _NUMERAL if category(one)[0] == "N" else _SURE
                for one in characters
            ]
        kinds: Array = self._kinds[points]
        return kinds

    def _ids(self, text: bytes) -> Array:
        from gigatoken import gigatoken_rs as library

        try:
            copy = self._idle.pop()
        except IndexError:
            copy, self._copies = _Copy(), self._copies + 1
        if copy.loaded is None:
            copy.loaded, copy.text_bytes = library.load_hf_json(self._adapted.definition), 0
        # Its other calls hold the GIL, or import awkward, which takes a third of a second.
        source, no_padding = library.BytesSource(text), library.PadTruncate(0)
        ids: Array = copy.loaded.encode_batch_padded(source, no_padding, parallel=False)[0][0]
        copy.text_bytes += len(text)
        if copy.text_bytes > _LEAST_TEXT:
            memory = _private_memory()
            copy.memory_at_first = first = copy.memory_at_first or memory
            most = max(first + self._copies * _MOST_GROWTH, self._copies * _WORKER_BYTES)
            if not 0 < memory <= most:
                copy.loaded = None
        self._idle.append(copy)
        return ids


def fast_backend(
    definition: str, reference: Encode, added: list[str], as_text: bool
) -> FastBackend | None:
    """None unless it takes this tokenizer, and gives the reference's ids on some odd strings."""
    try:
        backend = FastBackend(Adapted.of(definition, as_text), reference)
        probes = [*PROBES, *added, *(f"a {token} b{token}" for token in added[:8])]
        if not backend.agrees(probes):
            raise Doubtful("its ids")
    except (ImportError, RuntimeError, Doubtful) as error:  # it refuses a tokenizer with the second
        log.debug("not using gigatoken: %s", error)
        return None
    return backend


def _digits_after_spaces(data: Array) -> Array:
    """A run of white space is split before a word, but not at a text's end, as the rule for digits makes it."""
    may_be_space = data.view(np.int8) <= ord(" ")
    is_digit = data[2:] - np.uint8(ord("0")) < 10
    return 2 + np.flatnonzero(is_digit & may_be_space[1:-1] & may_be_space[:-2])


def _private_memory() -> int:
    """In bytes; 0 where the system does not tell."""
    if not (status := Path("/proc/self/statm")).exists():
        return 0
    _, resident, shared, *_ = map(int, status.read_text().split())
    return (resident - shared) * mmap.PAGESIZE
