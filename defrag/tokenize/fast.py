"""The fast back end encodes texts with gigatoken, and leaves all that is uncertain to `tokenizers`.

gigatoken is some fifty times as fast as `tokenizers` before its version 1.0. It works on its
caller's thread, and without the GIL. But it loads many tokenizers that it then gets wrong, so there
are two levels of fallback to the reference back end, `tokenizers`:

- A whole tokenizer is unsupported unless it is of a kind that `eval/differential.py` tests.
- A single text falls back if it has a character or an added token that the two libraries may treat
  differently. Such added tokens get placeholder ids, so that they show in gigatoken's output.

A batch of texts is encoded as one string, with SEPARATOR between the texts.
"""

import re
import unicodedata
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import orjson

from defrag.support.arrays import Array, lengths_to_offsets
from defrag.support.errors import log
from defrag.tokenize.backends import BYTE_CHARACTERS, PROBE_TEXTS, Backend, EncodedTexts, Texts

#: An object of a tokenizer.json, such as its model, an added token or one step of its normalizer.
Spec = dict[str, Any]

#: Separates the texts of a batch. Unicode will never assign it, so a text that has it falls back.
SEPARATOR = "\uffff"

# How a character beyond ASCII is treated. Each is classified when it is first seen.
_UNSEEN = 0
_ORDINARY = 1
_NUMERAL = 2
_NEEDS_FALLBACK = 3

# gigatoken caches every word, and forgets them only by being loaded anew, which is slow. So an
# instance is given at least this much text.
_MIN_BYTES_PER_LOAD = 12 << 20
# Measuring the process's memory takes time, so it is done only so often in that much text.
_CHECKS_PER_MIN_BYTES = 4
# The instance is then kept until the process has grown by this much for each instance,
_MAX_GROWTH_PER_INSTANCE = 64 << 20
# and holds more for each than the least --memory allows for a worker's libraries and tokenizer.
_MEMORY_PER_WORKER = 350 << 20

# The flags of an added token that change where it matches.
_MATCHING_FLAGS = ("single_word", "lstrip", "rstrip")
_SPLIT_DIGITS = {"type": "Digits", "individual_digits": True}
_REPLACE_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
_PREPEND_SPACE = {"type": "Prepend", "prepend": "▁"}
_PRINTABLE_ASCII_WORD = re.compile("[!-~]+")
# If the added tokens have few distinct first bytes, gigatoken searches from each such byte, which
# takes five times as long if one is a space. These unassigned characters add further first bytes.
_FILLER_TOKENS = "\u0378\u05ff\u2fe0\U0010ffff"
# This was a lowercase letter until Unicode 17.
_CHARACTERS_WITH_CHANGED_CASE = "\u0295"


class UnsupportedTokenizer(Exception):
    """The whole tokenizer is left to `tokenizers`. The message names the part that is at fault."""


@dataclass(frozen=True)
class AdaptedTokenizer:
    """A tokenizer in the form in which gigatoken is given it."""

    #: The rewritten tokenizer.json.
    definition: bytes
    #: The id of SEPARATOR. Every higher id is a placeholder, which makes its text fall back.
    separator_id: int
    #: Whether each numeral is a pre-token of its own. We apply that rule; `definition` lacks it.
    splits_numerals: bool
    #: Whether texts are normalized to Unicode's composed form, NFC.
    uses_nfc: bool
    #: Whether the pre-tokenizer's pattern tells lowercase letters from others.
    is_case_sensitive: bool


@dataclass
class _Instance:
    """One loaded copy of the tokenizer in gigatoken. It serves one thread at a time."""

    #: None until it is needed, and after its cache of words has been dropped.
    tokenizer: Any = None
    bytes_since_load: int = 0
    bytes_since_check: int = 0
    #: The process's private memory when the instance had first encoded _MIN_BYTES_PER_LOAD.
    baseline_memory: int = 0


def load_fast_backend(
    definition: str, reference: Backend, added_tokens: list[str], *, special_as_text: bool
) -> "FastBackend | None":
    """Return the fast back end for a tokenizer.json, or None if it cannot be trusted with it.

    It must be of a supported kind, and give the reference's ids on some odd texts.
    """
    tokens_in_context = [f"a {token} b{token}" for token in added_tokens[:8]]
    try:
        adapted = _adapt_tokenizer(definition, special_as_text=special_as_text)
        backend = FastBackend(adapted, reference)
        if not backend.agrees_with_reference([*PROBE_TEXTS, *added_tokens, *tokens_in_context]):
            raise UnsupportedTokenizer("It gives different ids on the test texts.")
    except (ImportError, RuntimeError, UnsupportedTokenizer) as error:
        # gigatoken raises RuntimeError for a tokenizer that it refuses.
        log.debug("The fast tokenizer gigatoken is not used, for this reason: %s", error)
        return None
    return backend


class FastBackend:
    """Encodes texts with gigatoken, and single texts again with the reference where needed."""

    def __init__(self, adapted: AdaptedTokenizer, reference: Backend) -> None:
        self._adapted = adapted
        self._reference = reference
        self._class_by_code_point = np.full(0x110000, _UNSEEN, np.uint8)
        self._idle_instances: list[_Instance] = []
        self._instance_count = 0

    def agrees_with_reference(self, texts: list[str]) -> bool:
        return self.encode(Texts.from_strings(texts)).equals(self._reference(texts))

    def encode(self, texts: Texts) -> EncodedTexts:
        """Return the ids that the reference back end would give these texts."""
        characters = texts.find_non_ascii()
        classes = self._classify_characters(characters.code_points)

        needs_fallback = classes == _NEEDS_FALLBACK
        fallback_positions = characters.positions[needs_fallback]
        data = texts.data
        if len(fallback_positions):
            # A SEPARATOR within a text would split it, so its last byte is changed in a copy.
            is_separator = characters.code_points[needs_fallback] == ord(SEPARATOR)
            data = data.copy()
            data[fallback_positions[is_separator] + 2] -= 1

        cuts = texts.offsets
        if self._adapted.splits_numerals:
            is_numeral = classes == _NUMERAL
            numeral_starts = characters.positions[is_numeral]
            numeral_ends = numeral_starts + characters.byte_counts[is_numeral]
            digit_starts = _find_digits_after_spaces(data)
            cuts = np.sort(np.concatenate([cuts, numeral_starts, numeral_ends, digit_starts]))

        ids, offset_at_cut, cuts_with_placeholders = self._encode_between_cuts(data, cuts)
        encoded = EncodedTexts(ids, offset_at_cut[cuts.searchsorted(texts.offsets)])

        fallback_positions = np.concatenate([fallback_positions, cuts_with_placeholders])
        fallback_rows = np.unique(texts.find_rows(fallback_positions))
        if len(fallback_rows) == 0:
            return encoded
        return self._redo_with_reference(encoded, texts, fallback_rows)

    def _encode_between_cuts(self, data: Array, cuts: Array) -> "_EncodedParts":
        """Encode the parts of `data` between the ascending byte positions `cuts`, in one call."""
        view = data.data
        parts = (view[start:stop] for start, stop in pairwise([0, *cuts.tolist(), len(data)]))
        ids = self._run_gigatoken(SEPARATOR.encode().join(parts))

        # A marker is the separator that stands at each cut, or a placeholder.
        separator_id = self._adapted.separator_id
        marker_positions = np.flatnonzero(ids >= separator_id)
        is_cut = ids[marker_positions] == separator_id
        positions_without_markers = marker_positions - np.arange(len(marker_positions))
        latest_cut = np.cumsum(is_cut) - 1
        return _EncodedParts(
            ids=ids[ids < separator_id],
            offset_at_cut=positions_without_markers[is_cut],
            cuts_with_placeholders=cuts[latest_cut[~is_cut]],
        )

    def _redo_with_reference(
        self, encoded: EncodedTexts, texts: Texts, rows: Array
    ) -> EncodedTexts:
        """Replace the ids of the texts in `rows`, which ascend, by the reference back end's."""
        correct = self._reference([texts.to_string(row) for row in rows])
        # Splitting at each row's start and end makes every second part one of those rows.
        bounds = np.column_stack([encoded.offsets[rows], encoded.offsets[rows + 1]]).ravel()
        parts = np.split(encoded.ids, bounds)
        parts[1::2] = np.split(correct.ids, correct.offsets[1:-1])
        lengths = np.diff(encoded.offsets)
        lengths[rows] = np.diff(correct.offsets)
        return EncodedTexts(np.concatenate(parts), lengths_to_offsets(lengths))

    def _classify_characters(self, code_points: Array) -> Array:
        """Return _ORDINARY, _NUMERAL or _NEEDS_FALLBACK for each code point, from a lazy table."""
        is_unseen = self._class_by_code_point[code_points] == _UNSEEN
        unseen = "".join(map(chr, sorted(set(code_points[is_unseen].tolist()))))
        if unseen:
            unreliable = _find_unreliable_characters(unseen, self._adapted)
            for character in unseen:
                if character in unreliable:
                    character_class = _NEEDS_FALLBACK
                elif unicodedata.category(character).startswith("N"):
                    character_class = _NUMERAL
                else:
                    character_class = _ORDINARY
                self._class_by_code_point[ord(character)] = character_class
        classes: Array = self._class_by_code_point[code_points]
        return classes

    def _run_gigatoken(self, text: bytes) -> Array:
        """Return gigatoken's ids for one UTF-8 text, from an instance that no other thread uses."""
        from gigatoken import gigatoken_rs

        try:
            instance = self._idle_instances.pop()
        except IndexError:
            instance = _Instance()
            self._instance_count += 1
        if instance.tokenizer is None:
            instance.tokenizer = gigatoken_rs.load_hf_json(self._adapted.definition)
            instance.bytes_since_load = 0

        # Its other calls hold the GIL, or import awkward, which takes a third of a second.
        source = gigatoken_rs.BytesSource(text)
        no_padding = gigatoken_rs.PadTruncate(0)
        batch = instance.tokenizer.encode_batch_padded(source, no_padding, parallel=False)[0]
        ids: Array = batch[0]

        instance.bytes_since_load += len(text)
        instance.bytes_since_check += len(text)
        is_due = instance.bytes_since_check > _MIN_BYTES_PER_LOAD // _CHECKS_PER_MIN_BYTES
        if is_due and instance.bytes_since_load > _MIN_BYTES_PER_LOAD:
            instance.bytes_since_check = 0
            self._unload_if_memory_grew(instance)
        self._idle_instances.append(instance)
        return ids

    def _unload_if_memory_grew(self, instance: _Instance) -> None:
        """Drop an instance's cache of words if the process is too large."""
        memory = _measure_private_memory()
        if not instance.baseline_memory:
            instance.baseline_memory = memory
        limit = max(
            instance.baseline_memory + self._instance_count * _MAX_GROWTH_PER_INSTANCE,
            self._instance_count * _MEMORY_PER_WORKER,
        )
        if memory > limit:
            instance.tokenizer = None


class _EncodedParts(NamedTuple):
    """The ids of a buffer that was encoded in parts, which were cut at given byte positions."""

    #: The ids of all parts, without separators and placeholders.
    ids: Array
    #: For each cut, the number of ids before it.
    offset_at_cut: Array
    #: For each placeholder that was found, the byte position of the last cut before it.
    cuts_with_placeholders: Array


def _find_digits_after_spaces(data: Array) -> Array:
    """Return the positions of the ASCII digits that may follow two white space characters.

    The rule for numerals ends a text before each digit. That matters after a run of white space,
    which byte-level BPE splits before a word, but not at the end of a text.
    """
    # As signed numbers, the bytes beyond ASCII are negative. They may belong to a wide space.
    may_be_space = data.view(np.int8) <= ord(" ")
    is_digit = data[2:] - np.uint8(ord("0")) < 10  # Smaller bytes wrap around to large numbers.
    return 2 + np.flatnonzero(is_digit & may_be_space[1:-1] & may_be_space[:-2])


def _find_unreliable_characters(characters: str, adapted: AdaptedTokenizer) -> set[str]:
    """Return the characters that the libraries may treat differently.

    Each library has its own version of Unicode. Where Python and `tokenizers` disagree about a
    character, or one of them does not know it, gigatoken may differ too.
    """
    from tokenizers import Regex, normalizers

    drop_assigned = normalizers.Replace(Regex(r"\P{Cn}"), "").normalize_str
    compose = normalizers.NFC().normalize_str

    def may_compose_differently(character: str) -> bool:
        # Scripts that came late to Unicode still get new compositions.
        is_letter_or_mark = unicodedata.category(character) in ("Lo", "Mn", "Mc")
        if 0x10000 <= ord(character) < 0x20000 and is_letter_or_mark:
            return True
        if not unicodedata.combining(character) and not unicodedata.decomposition(character):
            return False
        between_marks = f"\u0345{character}\u0334"
        if compose(between_marks) != unicodedata.normalize("NFC", between_marks):
            return True
        return bool(compose(character).isascii())  # It may then complete an added token.

    unreliable = set(drop_assigned(characters))
    for character in characters:
        is_unassigned = unicodedata.category(character) == "Cn"
        case_differs = adapted.is_case_sensitive and character in _CHARACTERS_WITH_CHANGED_CASE
        composition_differs = adapted.uses_nfc and may_compose_differently(character)
        if is_unassigned or case_differs or composition_differs:
            unreliable.add(character)
    return unreliable


def _measure_private_memory() -> int:
    """Return the bytes that this process holds. Linux also says which are mapped files, to omit."""
    import psutil  # A small input never gets here.

    memory = psutil.Process().memory_info()
    return int(memory.rss - getattr(memory, "shared", 0))


def _adapt_tokenizer(definition: str, *, special_as_text: bool) -> AdaptedTokenizer:
    """Rewrite a tokenizer.json for gigatoken, or raise UnsupportedTokenizer.

    New ids follow the tokenizer's: first that of SEPARATOR, then 256 placeholders for bytes that
    the vocabulary lacks, and then the placeholders for added tokens.
    """
    spec = orjson.loads(definition)
    model = spec["model"]
    _check_is_plain_bpe(model)
    model_ids = model["vocab"]
    added_tokens = spec.get("added_tokens") or []
    normalizers = _list_steps(spec.get("normalizer"), "normalizers")
    pre_tokenizers = _list_steps(spec.get("pre_tokenizer"), "pretokenizers")
    separator_id = 1 + max([*model_ids.values(), *(token["id"] for token in added_tokens)])

    splits_numerals = pre_tokenizers[:1] == [_SPLIT_DIGITS]
    prepends_space_once = False
    if model.get("byte_fallback"):
        pre_tokenizers = _check_sentencepiece(model, normalizers, pre_tokenizers)
        if pre_tokenizers and pre_tokenizers[0].get("prepend_scheme") == "first":
            # In a batch every text follows a separator, so a space must follow each added token.
            # That is wrong after the tokenizer's own added tokens, so those all fall back.
            pre_tokenizers[0]["prepend_scheme"] = "always"
            prepends_space_once = True
    else:
        if splits_numerals:
            pre_tokenizers = pre_tokenizers[1:]
        _check_byte_level(normalizers, pre_tokenizers)
        if splits_numerals:
            _check_numerals(model_ids, added_tokens, normalizers, pre_tokenizers)
        missing_bytes = [byte for byte in BYTE_CHARACTERS if byte not in model_ids]
        for placeholder_id, byte in enumerate(missing_bytes, start=separator_id + 1):
            model_ids[byte] = placeholder_id

    added_ids = _choose_added_ids(
        added_tokens,
        normalizers,
        first_placeholder_id=separator_id + 1 + len(BYTE_CHARACTERS),
        special_as_text=special_as_text,
        all_fall_back=prepends_space_once,
    )
    added_ids[SEPARATOR] = separator_id
    no_flags = dict.fromkeys((*_MATCHING_FLAGS, "normalized", "special"), False)
    spec["added_tokens"] = [
        {"id": token_id, "content": token, **no_flags} for token, token_id in added_ids.items()
    ]
    spec["pre_tokenizer"] = _join_pre_tokenizers(pre_tokenizers)
    model["dropout"] = None
    return AdaptedTokenizer(
        definition=orjson.dumps(spec),
        separator_id=separator_id,
        splits_numerals=splits_numerals,
        uses_nfc=normalizers == [{"type": "NFC"}],
        is_case_sensitive="p{Ll}" in str(pre_tokenizers),
    )


def _list_steps(stage: Spec | None, sequence_key: str) -> list[Spec]:
    """Return the steps of a normalizer or pre-tokenizer: none, itself, or those of its sequence."""
    if stage is None:
        return []
    return list(stage.get(sequence_key, [stage]))


def _join_pre_tokenizers(steps: list[Spec]) -> Spec | None:
    """Return the "pre_tokenizer" of a tokenizer.json that runs these steps."""
    if not steps:
        return None
    if len(steps) == 1:
        return steps[0]
    return {"type": "Sequence", "pretokenizers": steps}


def _check_is_plain_bpe(model: Spec) -> None:
    """Require a BPE model that marks no word boundaries and lists each merge once."""
    has_affix = model.get("continuing_subword_prefix") or model.get("end_of_word_suffix")
    if "merges" not in model or has_affix:
        raise UnsupportedTokenizer("It does not support this tokenizer's model.")
    # A merge is written as "a b" or as ["a", "b"].
    distinct_merges = {merge if type(merge) is str else tuple(merge) for merge in model["merges"]}
    if len(distinct_merges) < len(model["merges"]):
        # One library would give it its first rank, and the other its last.
        raise UnsupportedTokenizer("The tokenizer lists a merge twice.")


def _check_byte_level(normalizers: list[Spec], pre_tokenizers: list[Spec]) -> None:
    """Require the usual setup of byte-level BPE: optional NFC, splits by pattern, then ByteLevel.

    gigatoken refuses a pattern that it does not know, but checks nothing else.
    """
    if normalizers not in ([], [{"type": "NFC"}]):
        raise UnsupportedTokenizer("It does not support this tokenizer's normalizer.")
    if not pre_tokenizers:
        raise UnsupportedTokenizer("It does not support this pre-tokenizer.")
    *splits, last_step = pre_tokenizers

    # Each is a split's ("behavior", "invert"). Removing what does not match is the same as
    # isolating the matches, if the one pattern matches everything.
    supported_modes = [("Isolated", False)]
    if len(splits) == 1:
        supported_modes.append(("Removed", True))
    for split in splits:
        mode = (split.get("behavior"), split.get("invert"))
        if mode not in supported_modes or "Regex" not in split.get("pattern", ()):
            raise UnsupportedTokenizer("It does not support this pre-tokenizer.")

    is_byte_level = last_step.get("type") == "ByteLevel"
    adds_no_space = last_step.get("add_prefix_space") is False
    # ByteLevel's built-in pattern must be on if, and only if, no split comes before it.
    has_one_source_of_patterns = last_step.get("use_regex", True) == (not splits)
    if not (is_byte_level and adds_no_space and has_one_source_of_patterns):
        raise UnsupportedTokenizer("It does not support this pre-tokenizer.")


def _check_numerals(
    model_ids: dict[str, int],
    added_tokens: list[Spec],
    normalizers: list[Spec],
    pre_tokenizers: list[Spec],
) -> None:
    """Require that ASCII digits come out as single tokens even without the rule that splits them.

    That holds if no token joins a digit to anything. Other numerals are cut out by `encode`, which
    must not cut an added token in two.
    """
    added = {token["content"] for token in added_tokens}
    token_lines = "\n".join(model_ids.keys() - added)
    joins_a_digit = re.search("[0-9][^\n]|[^\n][0-9]", token_lines)
    unusual_added = "".join(token for token in added if not _PRINTABLE_ASCII_WORD.fullmatch(token))
    may_cut_added_token = any(character.isnumeric() for character in unusual_added)
    if joins_a_digit or may_cut_added_token or normalizers or len(pre_tokenizers) > 1:
        raise UnsupportedTokenizer("It does not support this tokenizer's rule for digits.")


def _check_sentencepiece(
    model: Spec, normalizers: list[Spec], pre_tokenizers: list[Spec]
) -> list[Spec]:
    """Require a usual setup of SentencePiece BPE, and return the pre-tokenizers that have an effect.

    Spaces must become "▁" either in the normalizer, or in a single Metaspace pre-tokenizer.
    """
    has_all_bytes = all(f"<0x{byte:02X}>" in model["vocab"] for byte in range(256))
    if model.get("ignore_merges") or not has_all_bytes:
        raise UnsupportedTokenizer("It does not support this tokenizer's model.")

    if normalizers in ([_REPLACE_SPACES], [_PREPEND_SPACE, _REPLACE_SPACES]):
        if not pre_tokenizers:
            return []
        patterns = [step.get("pattern") for step in pre_tokenizers]
        if patterns == [{"String": " "}] and not pre_tokenizers[0]["invert"]:
            return []  # The normalizer leaves no space to split at.
    elif not normalizers and [step.get("replacement") for step in pre_tokenizers] == ["▁"]:
        return pre_tokenizers
    raise UnsupportedTokenizer("It does not support this normalizer or pre-tokenizer.")


class _AddedTokenKind(NamedTuple):
    """How `tokenizers` looks for an added token in a text."""

    #: The token is special, and is to be encoded as ordinary text.
    stays_text: bool
    #: The token matches exactly where the raw text spells it.
    matches_literally: bool
    #: The token is looked for in a second pass, over the normalized text.
    is_normalized: bool


def _choose_added_ids(
    added_tokens: list[Spec],
    normalizers: list[Spec],
    *,
    first_placeholder_id: int,
    special_as_text: bool,
    all_fall_back: bool,
) -> dict[str, int]:
    """Return the added tokens that gigatoken is to look for, each with its real or placeholder id.

    gigatoken makes one literal search of the raw text, so only tokens that match literally keep
    their ids. `tokenizers` treats each kind of token apart. If tokens of two kinds can overlap, one
    search would find other matches than it does, so then every token gets a placeholder.
    """
    tokens_by_kind: dict[_AddedTokenKind, list[Spec]] = {}
    for token in added_tokens:
        kind = _classify_added_token(token, normalizers, special_as_text=special_as_text)
        tokens_by_kind.setdefault(kind, []).append(token)
    spellings = [{token["content"] for token in tokens} for tokens in tokens_by_kind.values()]
    all_fall_back = all_fall_back or _can_overlap(spellings)

    ids: dict[str, int] = {}
    for kind, tokens in tokens_by_kind.items():
        if kind.stays_text:
            continue
        for token in tokens:
            if kind.matches_literally and not all_fall_back:
                ids[token["content"]] = token["id"]
            else:
                ids[token["content"]] = first_placeholder_id + len(ids)

    if any(token.startswith(" ") for token in ids):
        for token_id, filler in enumerate(_FILLER_TOKENS, start=first_placeholder_id + len(ids)):
            ids[filler] = token_id
    return ids


def _classify_added_token(
    token: Spec, normalizers: list[Spec], *, special_as_text: bool
) -> _AddedTokenKind:
    """Return an added token's kind. Raise if even a placeholder could not reveal where it matches."""
    content = token["content"]
    if not content or SEPARATOR in content:
        raise UnsupportedTokenizer(f"It does not support the added token {content!r}.")

    matches_literally = not any(token.get(flag) for flag in _MATCHING_FLAGS)
    if token["normalized"] and normalizers:
        is_only_spaces = not content.strip(" ")
        if is_only_spaces:
            survives_normalizing = _REPLACE_SPACES not in normalizers
        else:
            survives_normalizing = bool(_PRINTABLE_ASCII_WORD.fullmatch(content))
            matches_literally = False
        if not survives_normalizing:
            raise UnsupportedTokenizer(f"It does not support the added token {content!r}.")
    stays_text = special_as_text and token["special"]
    return _AddedTokenKind(stays_text, matches_literally, token["normalized"])


def _can_overlap(token_sets: list[set[str]]) -> bool:
    """Return whether a token of one set can share characters of a text with a token of another."""
    for tokens in token_sets:
        other_tokens = set[str]().union(*(other for other in token_sets if other is not tokens))
        prefixes = {token[:stop] for token in other_tokens for stop in range(1, len(token) + 1)}
        suffixes = {token[start:] for token in tokens for start in range(len(token))}
        all_spellings = SEPARATOR.join(tokens)
        if prefixes & suffixes or any(token in all_spellings for token in other_tokens):
            return True
    return False
