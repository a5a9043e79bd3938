"""This module implements --repo-format and --fim: it tokenizes files, and gives each its frame.

A file's own tokens are those of any plain text. All that the two options add or move is described by
its frame (see `defrag.documents.frames`), so no later stage has to know the options.
"""

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from defrag.documents.buffer import FRAME
from defrag.documents.frames import Frame, FrameSizes, Rearrangement
from defrag.documents.table import ESTIMATED_ADDED, Block
from defrag.options import LayoutOptions, PackOptions
from defrag.read.records import BadRecord, RecordBlock
from defrag.support.arrays import (
    Array,
    count_string_bytes,
    lengths_to_offsets,
    numbers_to_arrow,
    strings_to_arrow,
)
from defrag.support.errors import DefragError, format_flag
from defrag.tokenize.backends import encode_utf8
from defrag.tokenize.documents import ControlTokenPolicy, TokenizedRecords, to_text, tokenize_texts
from defrag.tokenize.template import (
    LOOKS_LIKE_A_TOKEN,
    fill_in,
    format_value,
    parse_template,
    unescape,
)
from defrag.tokenize.tokenizer import Tokenizer, find_token_id


class RepoFormat(NamedTuple):
    """The templates of a repository format."""

    header: str = ""
    separator: str = ""
    #: The text that follows each file.
    trailer: str = ""
    #: Whether the separator's text after its last marker is a part of a rearranged file's prefix.
    has_path_in_prefix: bool = False


REPO_FORMATS = {
    "starcoder2": RepoFormat("<repo_name>{repo}", "<file_sep>{path}\n", has_path_in_prefix=True),
    "qwen": RepoFormat("<|repo_name|>{repo}\n", "<|file_sep|>{path}\n", trailer="\n"),
}

#: The usual spellings of the markers PRE, SUF and MID. The first that a tokenizer has is used.
_FIM_SPELLINGS = [
    ("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
    ("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
    tuple(f"<\uff5cfim\u2581{word}\uff5c>" for word in ("begin", "hole", "end")),
    ("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>"),
    ("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),
]
_LOOKS_LIKE_A_MARKER = re.compile(r"<.*[|_\[\uff5c].*>")
#: In a template, this name stands for the field of --keep-together.
_REPO = "repo"
_CONFLICTING_OPTIONS = ("text_template", "allow_control_tokens", "control_token")


class CodeLayout:
    """Tokenizes plain texts under --repo-format, --fim or both."""

    def __init__(self, tokenizer: Tokenizer, options: PackOptions) -> None:
        self._tokenizer = tokenizer
        self._options = options
        self._repo_format = _choose_repo_format(options)
        #: The option by which messages name this layout.
        given = (name for name in LayoutOptions.__annotations__ if options.get(name))
        self.option = next(given, "repo_format")
        self.flag = format_flag(self.option)
        self._check_options()
        self._fim_markers = _find_fim_markers(tokenizer, options) if options["fim"] else []

        templates = self._repo_format or RepoFormat()
        self._header = _Template(templates.header, "--repo-header", tokenizer)
        self._separator = _Template(templates.separator, "--repo-separator", tokenizer)
        self._trailer = templates.trailer
        self._has_path_in_prefix = templates.has_path_in_prefix

        # Some tokenizers do not call their markers special, and would find them in any text.
        marker_ids = {*self._fim_markers, *self._header.markers, *self._separator.markers}
        vocabulary = tokenizer.vocabulary
        self._hidden_tokens = [
            token
            for token in vocabulary.added
            if token not in vocabulary.special
            and (vocabulary.ids[token] in marker_ids or _LOOKS_LIKE_A_MARKER.fullmatch(token))
        ]

    def tokenize(self, rows: RecordBlock, field_name: str, max_bytes: int) -> TokenizedRecords:
        """Return the text in one field of each record as a finished document, with its frame."""
        policy = ControlTokenPolicy(self._get_encoder(), allowed=False)
        bodies = tokenize_texts(rows, field_name, policy, max_bytes)
        bos = [] if self._tokenizer.bos_id is None else [self._tokenizer.bos_id]
        bare_frame = Frame(bos, self._tokenizer.eos_id)

        frames = {}
        if self._repo_format is not None:
            frames = self._frame_files(rows, bodies, bare_frame)
        bodies = bodies.drop_bad_tokens()
        if self._fim_markers:
            for row, fim in self._rearrange_files(rows, field_name, bodies).items():
                frames[row] = replace(frames.get(row, bare_frame), fim=fim)

        bodies.tokens = bodies.tokens.astype(self._tokenizer.dtype, copy=False)
        records = policy.add_bos_and_eos(bodies, from_ids=False)
        records.frames = {row: frame.to_json() for row, frame in frames.items()}
        return records

    def _check_options(self) -> None:
        """Raise an error for an option or a tokenizer with which the layout would be wrong."""
        options: Mapping[str, object] = self._options
        if self._repo_format is not None and not options["keep_together"]:
            raise DefragError(
                f"{self.flag} needs --keep-together FIELD, which says what repository a file "
                "belongs to. For a folder of repositories, pass --keep-together root."
            )
        for name in _CONFLICTING_OPTIONS:
            if options[name]:
                raise DefragError(
                    f"{self.flag} takes each file's text as it is, so it cannot be used with "
                    f"{format_flag(name)}. Leave that option out, and use --repo-separator to put "
                    "fields and special tokens before each file."
                )
        probe_ids, _ = self._tokenizer.reference_backend()(["a"])
        if self._tokenizer.decode(probe_ids) != "a":
            raise DefragError(
                f"{self.flag} tokenizes the pieces of a file separately, and the tokenizer "
                f"{self._tokenizer.name} adds a space to each, which would change the code. Use a "
                "tokenizer that adds no leading space."
            )

    def _get_encoder(self) -> Tokenizer:
        """Return the tokenizer for which every marker that a text spells is ordinary text."""
        if not self._hidden_tokens:
            return self._tokenizer
        return self._tokenizer.with_special_flag(self._hidden_tokens, is_special=True)

    def _encode(self, texts: list[str]) -> list[Array]:
        """Return the ids of each text."""
        ids, offsets = self._get_encoder().encode(texts)
        return np.split(ids, offsets[1:-1])[: len(texts)]

    def _frame_files(
        self, rows: RecordBlock, bodies: TokenizedRecords, bare_frame: Frame
    ) -> dict[int, Frame]:
        """Return the frame of each file by its row. A file that lacks a field is entered as bad."""
        repo_field = self._options["keep_together"] or ""
        names = dict.fromkeys([_REPO, *self._header.fields, *self._separator.fields])
        field_names = {name: repo_field if name == _REPO else name for name in names}
        columns = {name: rows.field_values(field) for name, field in field_names.items()}

        filled_in = {}
        for row in np.flatnonzero(bodies.lengths).tolist():
            values = {}
            for name, field_name in field_names.items():
                value = format_value(columns[name][row], field_name) or BadRecord(
                    f"The record has no value in the field {field_name!r}, which the repository "
                    "format needs. The fields are named by --keep-together, --repo-header and "
                    "--repo-separator."
                )
                if isinstance(value, BadRecord):
                    bodies.bad.setdefault(row, value)
                else:
                    values[name] = value
            if row in bodies.bad:
                continue
            if repo_field == "root" and "path" in values:  # A folder's paths begin with their root.
                values["path"] = values["path"].removeprefix(f"{values[_REPO]}/")
            filled_in[row] = (self._header.fill_in(values), self._separator.fill_in(values))

        texts = [text for header, separator in filled_in.values() for text in header + separator]
        texts = list(dict.fromkeys([self._trailer, *texts]))
        ids_of = {text: ids.tolist() for text, ids in zip(texts, self._encode(texts), strict=True)}
        frames = {}
        for row, (header, separator) in filled_in.items():
            separator_ids = self._separator.join([ids_of[text] for text in separator])
            label = ids_of[separator[-1]] if self._has_path_in_prefix else []
            frames[row] = replace(
                bare_frame,
                header=self._header.join([ids_of[text] for text in header]),
                separator=separator_ids[: len(separator_ids) - len(label)],
                label=label,
                trailer=ids_of[self._trailer],
            )
        return frames

    def _rearrange_files(
        self, rows: RecordBlock, field_name: str, bodies: TokenizedRecords
    ) -> dict[int, Rearrangement]:
        """Choose files and their two cuts from the seed and the content, and say how each changes."""
        assert bodies.hashes is not None
        values = rows.column(field_name)
        seed = encode_utf8(f"fim {self._options['seed']}")
        chosen_rows = []
        texts = []
        for row in np.flatnonzero(bodies.lengths).tolist():
            key = seed + bodies.hashes[row].tobytes()
            choice, *draws = (xxhash.xxh3_64_intdigest(key, seed=number) for number in range(3))
            if choice >= (self._options["fim"] or 0) * 2**64:
                continue
            text = to_text(values[row], field_name)
            assert isinstance(text, str)
            first, second = sorted(draw % (len(text) + 1) for draw in draws)
            chosen_rows.append(row)
            texts += [text[:first], text[first:second], text[second:]]

        pieces = self._encode(texts)
        spellings = self._tokenizer.vocabulary.pieces_with_special_tokens
        byte_counts = count_string_bytes(pa.chunked_array([spellings])).clip(min=1)
        rearrangements = {}
        for number, row in enumerate(chosen_rows):
            prefix, middle, suffix = pieces[3 * number : 3 * number + 3]
            body = bodies.tokens[bodies.offsets[row] : bodies.offsets[row + 1]]
            apart = np.concatenate([prefix, middle, suffix])
            body_keys = _key_by_first_byte(body, byte_counts)
            apart_keys = _key_by_first_byte(apart, byte_counts)
            rearrangements[row] = Rearrangement(
                order=self._options["fim_order"] or "psm",
                markers=self._fim_markers,
                removed=_list_unshared_tokens(body, body_keys, apart_keys),
                inserted=_list_unshared_tokens(apart, apart_keys, body_keys),
                cuts=[len(prefix), len(prefix) + len(middle)],
            )
        return rearrangements


def attach_frames(
    block: Block, frames: Mapping[int, str], rows: RecordBlock, chunk_size: int
) -> Block:
    """Return the block with its records' frames, which are given as JSON by row, and their sizes."""
    lengths = np.diff(block.offsets)
    column = strings_to_arrow([frames.get(row) if n else None for row, n in enumerate(lengths)])
    sizes = FrameSizes.measure(FRAME.decode(column), lengths, chunk_size)
    if sizes.steps.min() < 1:
        row = int(sizes.steps.argmin())
        raise DefragError(
            f"{rows.describe_location(row)}: The repository's header, the separator and the EOS "
            f"take {chunk_size - sizes.steps[row]:,} tokens, which leaves no room for the file in "
            f"a chunk of {chunk_size:,}. Raise --chunk-size."
        )
    added = numbers_to_arrow(sizes.estimate_added(lengths, chunk_size))
    table = block.table.append_column(FRAME.column, column).append_column(ESTIMATED_ADDED, added)
    return Block(table, block.summary | {"framed_for": chunk_size})


class _Template:
    """A header or a separator: texts with fields, and one marker token between each two of them."""

    def __init__(self, source: str, flag: str, tokenizer: Tokenizer) -> None:
        vocabulary = tokenizer.vocabulary
        spellings = {*vocabulary.special, *(t for t in vocabulary.added if t.startswith("<"))}
        longest_first = sorted(spellings, key=len, reverse=True)
        pattern = "|".join([*map(re.escape, longest_first), LOOKS_LIKE_A_TOKEN.pattern])
        parts = re.split(f"({pattern})", unescape(source))
        self._texts = [parse_template(text, flag) for text in parts[::2]]
        self.fields = [name for pieces in self._texts for _, name in pieces if name]
        self.markers = []
        for token in parts[1::2]:
            if token not in spellings:
                raise DefragError(
                    f"The repository format needs the token {token}, which the tokenizer "
                    f"{tokenizer.name} does not have. Add it to the tokenizer, or give another "
                    f"template with {flag}."
                )
            self.markers.append(find_token_id(tokenizer, token))
        if tokenizer.eos_id in self.markers:
            raise DefragError(
                f"{flag} spells the EOS token, which belongs only after a repository's last file "
                "in a chunk. Remove it from the template, since defrag adds it there."
            )

    def fill_in(self, values: Mapping[str, str]) -> list[str]:
        """Return the texts around the markers, with each field replaced by its value."""
        return [fill_in(pieces, values) for pieces in self._texts]

    def join(self, encoded_texts: Sequence[list[int]]) -> list[int]:
        """Return the ids of the whole template, given those of the texts that `fill_in` returned."""
        ids = list(encoded_texts[0])
        for marker, text_ids in zip(self.markers, encoded_texts[1:], strict=True):
            ids += [marker, *text_ids]
        return ids


def _choose_repo_format(options: PackOptions) -> RepoFormat | None:
    """Return the named format with the user's own templates in it, or None if there is neither."""
    header = options["repo_header"]
    separator = options["repo_separator"]
    if options["repo_format"] is None and header is None and separator is None:
        return None
    repo_format = REPO_FORMATS.get(options["repo_format"] or "", RepoFormat())
    if header is not None:
        repo_format = repo_format._replace(header=header)
    if separator is not None:
        repo_format = repo_format._replace(separator=separator)
    if not repo_format.separator:
        raise DefragError(
            "Nothing would separate the files of a repository. Give a --repo-separator, or choose "
            "a --repo-format."
        )
    return repo_format


def _find_fim_markers(tokenizer: Tokenizer, options: PackOptions) -> list[int]:
    """Return the ids of PRE, SUF and MID: those that the user named, or else the tokenizer's own."""
    advice = (
        "Name the markers of the prefix, the suffix and the middle with --fim-tokens PRE,SUF,MID."
    )
    if not options["fim_tokens"]:
        for spellings in _FIM_SPELLINGS:
            if all(token in tokenizer.vocabulary.ids for token in spellings):
                return [find_token_id(tokenizer, token) for token in spellings]
        raise DefragError(
            f"--fim needs three marker tokens, and the tokenizer {tokenizer.name} has none of the "
            "usual ones, such as <fim_prefix>. Add them to the tokenizer, or name its own markers "
            "of the prefix, the suffix and the middle with --fim-tokens PRE,SUF,MID."
        )
    try:
        markers = [find_token_id(tokenizer, t.strip()) for t in options["fim_tokens"].split(",")]
    except DefragError as error:
        raise DefragError(f"--fim-tokens: {error} {advice}") from error
    if len(markers) != 3 or len(set(markers) - {tokenizer.eos_id}) != 3:
        raise DefragError(f"--fim-tokens needs three different tokens other than the EOS. {advice}")
    return markers


def _key_by_first_byte(tokens: Array, byte_counts: Array) -> Array:
    """Return an ascending key for each token, which is made of its first byte's position and its id."""
    return np.asarray(lengths_to_offsets(byte_counts.take(tokens))[:-1] * len(byte_counts) + tokens)


def _list_unshared_tokens(tokens: Array, keys: Array, other_keys: Array) -> list[list[int]]:
    """Return `[position, id]` for each token that another tokenization lacks at the same byte."""
    nearest_keys = np.append(other_keys, -1)[other_keys.searchsorted(keys)]
    positions = np.flatnonzero(nearest_keys != keys)
    return [[position, int(tokens[position])] for position in positions.tolist()]
