"""Which tokenizers, added tokens and characters gigatoken can be trusted with.

It loads much that it then gets wrong, so only the kinds that `eval/differential.py` tries are let through.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import Any

import orjson

from .vocabulary import BYTE_CHARACTERS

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
