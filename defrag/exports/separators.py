"""Give group attention to trainers that cut attention at each EOS token.

Such a trainer reads nothing but tokens, so a group is one attention span only if its one EOS is its
last token. Every other EOS in a group is therefore replaced by a separator token. No token is added
or moved, so the chunks keep their length, and padding stays as it is.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from defrag.documents.frames import Frame
from defrag.folder.reader import StoredFolder
from defrag.folder.shards import FRAME_COLUMN, Chunks, mark_attention_starts
from defrag.support.arrays import Array, get_text_column
from defrag.support.errors import DefragError
from defrag.tokenize.tokenizer import Tokenizer, find_token_id, load_stored_tokenizer

_BLANK_LINE = b"\n\n"
_NEWLINE = b"\n"
_OTHER_FORMATS = "--format parquet or megatron-bridge, which store the groups beside the tokens"


class Replacements(NamedTuple):
    """How many EOS tokens were replaced by the separator."""

    between_documents: int = 0
    #: These are EOS tokens that a document holds before its own end.
    inside_documents: int = 0

    @classmethod
    def add_up(cls, counts: Sequence["Replacements"]) -> "Replacements":
        """Return the total of several counts."""
        return cls(*map(sum, zip(*counts, strict=True)))


@dataclass(frozen=True)
class GroupSeparator:
    """The token that takes the place of each EOS inside a group of one packed folder."""

    token_id: int
    #: The token's text, for messages.
    text: str
    eos_id: int
    #: The folder's path, for messages.
    folder_name: str

    @classmethod
    def choose(cls, folder: StoredFolder, token: str | int | None) -> "GroupSeparator":
        """Return the separator that the user named, or else the tokenizer's blank line.

        This raises DefragError if there is no such token, or if the folder's EOS tokens have a
        purpose that a separator cannot serve.
        """
        _check_eos_may_be_replaced(folder)
        tokenizer = load_stored_tokenizer(folder.location, folder.layout["tokenizer"])
        token_id = _find_separator_id(tokenizer, token)
        if token_id in (tokenizer.eos_id, folder.layout["pad_id"]):
            raise DefragError(
                f"The separator cannot be id {token_id}, which is the EOS or the padding of "
                f"{folder.path}. Name another token with --separator."
            )
        return cls(token_id, tokenizer.decode([token_id]), tokenizer.eos_id, str(folder.path))

    def replace_inner_eos(self, chunks: Chunks) -> tuple[Array, Replacements]:
        """Return a copy of the chunks' tokens in which only the last token of a group is an EOS."""
        tokens = chunks.tokens.copy()
        span_rows = np.repeat(np.arange(len(chunks)), np.diff(chunks.starts))
        last_offsets = chunks.column("offset") + chunks.column("length") - 1
        ends_in_eos = tokens[span_rows, last_offsets] == self.eos_id
        # The span before one that starts something is a last one. The roll marks the very last too.
        ends_group = np.roll(mark_attention_starts(span_rows, chunks.column("group"), "group"), -1)
        ends_chunk = np.roll(mark_attention_starts(span_rows, chunks.column("group"), "chunk"), -1)

        # A chunk's last group needs no EOS, and has none if it stops in mid-document.
        is_left_open = ends_group & ~ends_chunk & ~ends_in_eos
        if is_left_open.any():
            chunk_number = chunks.numbers[span_rows[is_left_open][0]]
            raise DefragError(
                f"In chunk {chunk_number} of {self.folder_name}, a group that does not end in an "
                "EOS is followed by another, so the trainer would join the two. Use "
                f"{_OTHER_FORMATS}."
            )

        is_text = np.arange(tokens.shape[1]) < chunks.token_counts[:, None]
        is_replaced = is_text & (tokens == self.eos_id)
        is_replaced[span_rows[ends_group], last_offsets[ends_group]] = False
        tokens[is_replaced] = self.token_id

        between_documents = int(np.count_nonzero(ends_in_eos & ~ends_group))
        inside_documents = int(np.count_nonzero(is_replaced)) - between_documents
        return tokens, Replacements(between_documents, inside_documents)


def _check_eos_may_be_replaced(folder: StoredFolder) -> None:
    """Raise DefragError if the folder's EOS tokens do more than end documents."""
    problem = f"--attention group would replace EOS tokens in {folder.path}"
    if folder.layout["has_targets"]:
        raise DefragError(
            f"{problem}, but its fine-tuning examples need those tokens to end turns and answers. "
            f"Use {_OTHER_FORMATS}."
        )
    if folder.layout.get("has_frames") and _has_files_that_end_in_their_middle(folder):
        raise DefragError(
            f"{problem}, but the files that --fim rearranged need theirs to end the middle part. "
            f"Pack them with --repo-format, or use {_OTHER_FORMATS}."
        )
    identity = folder.layout["tokenizer"]
    if identity["bos_id"] == identity["eos_id"]:
        raise DefragError(
            f"{problem}, but its documents also begin with that token, as their BOS. Pack the "
            f"original inputs with --no-bos, or use {_OTHER_FORMATS}."
        )


def _has_files_that_end_in_their_middle(folder: StoredFolder) -> bool:
    """Return whether a file is rearranged outside a repository format, which has its own separator."""
    for shard in folder.shards():
        for text in filter(None, get_text_column(shard.table, FRAME_COLUMN).to_pylist()):
            frame = Frame.from_json(text)
            if frame.fim is not None and frame.header is None:
                return True
    return False


def _find_separator_id(tokenizer: Tokenizer, token: str | int | None) -> int:
    """Return the id of a token that is given by its id, its spelling or its text, or the default."""
    pieces = tokenizer.vocabulary.pieces
    if token is None:
        if _BLANK_LINE in pieces:
            return pieces.index(_BLANK_LINE)
        advice = "Name a token or its id with --separator"
        if _NEWLINE in pieces:
            advice += f", such as --separator {pieces.index(_NEWLINE)} for a newline"
        raise DefragError(
            "--attention group needs one token to put between the documents of a group. The "
            f"default is a blank line, but that is not one token of tokenizer {tokenizer.name!r}. "
            f"{advice}."
        )

    # A vocabulary may spell white space in its own way, as GPT-2's spells a newline "Ċ".
    if isinstance(token, str) and token.isspace() and token.encode() in pieces:
        return pieces.index(token.encode())
    try:
        return find_token_id(tokenizer, token)
    except DefragError as error:
        problem = str(error).rstrip(".")
        raise DefragError(
            f"--separator: {problem}. To separate documents, give a single token, or its id."
        ) from error
