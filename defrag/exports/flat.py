"""Write the export formats that hold all chunks end to end in one file of tokens.

They are Megatron's, MiniLLM's, nanotron's, and a plain one with a loss mask. A chunk's place in such
a file follows from its row, so the workers write their pieces into the same file at once. Each
`write_` function returns notes on how to train on its files.

If the part has a separator, it replaces the EOS tokens inside groups as the tokens are written.
"""

import re
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from defrag.exports.part import ExportPart, log_as_warning
from defrag.exports.separators import Replacements
from defrag.read.token_files import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.stores import Location

#: Megatron's own dataset builder uses uint16 for ids below this.
_MEGATRON_UINT16_LIMIT = 65_500
_MEGATRON_INDEX_VERSION = 1
_MEGATRON_DTYPE_CODES = {dtype: code for code, dtype in MEGATRON_DTYPES.items()}

_NANOTRON_TOKENS = "00000.ds"
_NANOTRON_ADVICE_BY_ATTENTION = {
    "document": "Keep return_positions on.",
    "chunk": "Set return_positions to false.",
    "group": "These files cannot give group attention: return_positions gives document attention, "
    "and without it the whole chunk attends. For groups, export with --attention group.",
}


def write_megatron(part: ExportPart) -> list[str]:
    """Write PATH.bin and PATH.idx, for Megatron's GPTDataset."""
    replacements = _write_indexed_dataset(part, name="", wide_dtype="<i4")

    pad_id = part.folder.layout["pad_id"]
    if pad_id == part.folder.layout["tokenizer"]["eos_id"]:
        padding_note = "Set --eod-mask-loss: padding is EOS, and that keeps it out of the loss."
    else:
        padding_note = (
            f"Make {pad_id} the tokenizer's pad id, and set --eod-mask-loss, or one loss mask may "
            "be reused for all samples. A chunk's last padding token still learns to predict the "
            "next chunk; padding with EOS avoids that."
        )

    if part.separator is None:
        reset_flags = "leave --reset-position-ids and --reset-attention-mask off"
        attention_note = (
            "Attention spans the whole chunk. For groups, export with --attention group, or train "
            "with MegatronPackedDataset."
        )
    else:
        reset_flags = "pass --reset-position-ids --reset-attention-mask --eod-mask-loss"
        attention_note = (
            f"Attention spans a group if the tokenizer's EOD is id {part.separator.eos_id}, and "
            "the model applies the dataset's attention mask. A causal-only kernel ignores it."
        )
    return [
        *_describe_replacements(part, replacements),
        f"Set --seq-length {part.chunk_size}, and {reset_flags}.",
        padding_note,
        attention_note,
        "GPTDataset reads one token past each chunk, so a single epoch leaves out one chunk.",
    ]


def check_no_megatron_cache(stem: Location) -> None:
    """Raise DefragError if Megatron has left its index of samples at this stem."""
    cache = stem / "cache"
    if cache.exists():
        problem = "is Megatron's index of an earlier export, and would serve its samples"
        raise DefragError(f"{cache} {problem}: remove it")


def write_minillm(part: ExportPart) -> list[str]:
    """Write MiniLLM's variant of Megatron's files, which are named for their split."""
    part.check_no_padding()
    name = "valid_0" if part.folder.is_validation else "train_0"
    _write_indexed_dataset(part, name, wide_dtype="<u4")
    return [f"Set --max-length {part.chunk_size}. Attention spans the whole chunk."]


def _write_indexed_dataset(part: ExportPart, name: str, wide_dtype: str) -> list[Replacements]:
    """Write NAME.bin and NAME.idx in Megatron's layout, with each chunk as a one-sequence document.

    The tokens have `wide_dtype` if their ids do not fit uint16. Return what each piece replaced.
    """
    dtype = "<u2" if part.largest_id < _MEGATRON_UINT16_LIMIT else wide_dtype
    part.create_file(f"{name}.bin").close()
    replacements = list(part.map_pieces(_write_tokens, f"{name}.bin", np.dtype(dtype)))

    count = len(part)
    chunk_bytes = part.chunk_size * np.dtype(dtype).itemsize
    header = MEGATRON_HEADER.pack(
        MEGATRON_MAGIC, _MEGATRON_INDEX_VERSION, _MEGATRON_DTYPE_CODES[dtype], count, count + 1
    )
    with part.create_file(f"{name}.idx") as file:
        file.write(header)
        file.write(np.full(count, part.chunk_size, "<i4").data)  # each sequence's length
        file.write((np.arange(count, dtype="<i8") * chunk_bytes).data)  # its offset in bytes
        file.write(np.arange(count + 1, dtype="<i8").data)  # each document's first sequence
    return replacements


def write_nanotron(part: ExportPart) -> list[str]:
    """Write datatrove's files of tokens, document ends and metadata, which nanotron trains on."""
    part.check_no_padding(needs_extra_token=True)
    dtype = np.dtype(part.folder.manifest["dtype"]).newbyteorder("<")
    part.create_file(_NANOTRON_TOKENS).close()
    replacements = []
    with part.create_file(f"{_NANOTRON_TOKENS}.index") as index_file:
        for span_ends, replaced in part.map_pieces(_write_nanotron_piece, dtype):
            index_file.write(span_ends.data)
            replacements.append(replaced)

    token_count = len(part) * part.chunk_size
    # Those two characters separate the fields of the metadata.
    tokenizer_name = re.sub(r"[\n|]", "_", part.folder.manifest["tokenizer"]["name"])
    metadata = f"{tokenizer_name}|{dtype.itemsize}\n{token_count}\n{token_count / 1e6:.3g} MT"
    with part.create_file(f"{_NANOTRON_TOKENS}.metadata") as file:
        file.write(metadata.encode())
    return [
        *_describe_replacements(part, replacements),
        *_list_nanotron_notes(part, tokenizer_name, dtype.itemsize),
    ]


def _write_nanotron_piece(
    piece: ExportPart, dtype: np.dtype[np.integer]
) -> tuple[Array, Replacements]:
    """Write a piece's tokens. Return where in the file its spans end, and what was replaced."""
    replaced = _write_tokens(piece, _NANOTRON_TOKENS, dtype)
    layouts = piece.iter_layouts(piece.attention)
    span_lengths = np.concatenate([layout.boundaries.lengths for layout in layouts])
    first_token = piece.first_row * piece.chunk_size
    return np.asarray(first_token + span_lengths.cumsum(), "<u8"), replaced


def _list_nanotron_notes(part: ExportPart, tokenizer_name: str, token_bytes: int) -> list[str]:
    """Return the notes on training with nanotron, and log those that are warnings."""
    eos_id = part.folder.layout["tokenizer"]["eos_id"]
    advice = _NANOTRON_ADVICE_BY_ATTENTION[part.attention]
    if part.separator is not None:
        advice = "Keep return_positions on, which gives group attention."
    attention_note = (
        "nanotron's run_train.py ignores the index file, and restarts positions after each id "
        f"{eos_id}. {advice}"
    )
    if part.attention == "group" and part.separator is None:
        log_as_warning(attention_note)
    notes = [attention_note]

    looks_like_hub_name = re.fullmatch(r"[\w.-]+/[\w.-]+", tokenizer_name)
    if not looks_like_hub_name and not Path(tokenizer_name, "tokenizer.json").is_file():
        fix = "put a name or folder that transformers loads on the first line of 00000.ds.metadata"
        problem = f"nanotron loads the tokenizer by its name, {tokenizer_name!r}"
        notes.append(log_as_warning(f"{problem}: if that fails, {fix}."))
    return [
        *notes,
        f"Set sequence_length {part.chunk_size - 1}: the reader takes windows of one token more. "
        f"Tokens have {token_bytes} bytes.",
        f"datatrove's reader, if it is given no EOS id, has {part.attention} attention from the "
        "index file.",
    ]


def write_bin(part: ExportPart) -> list[str]:
    """Write PATH.bin with the bare tokens, and PATH.mask.bin with the loss mask."""
    dtype_name = part.folder.layout["dtype"]
    part.create_file(".bin").close()
    part.create_file(".mask.bin").close()
    replacements = list(part.map_pieces(_write_bin_piece, np.dtype(dtype_name).newbyteorder("<")))
    attention_note = "Attention spans the whole chunk."
    if part.separator is not None:
        attention_note = (
            f"Attention spans a group if the trainer cuts it after each id {part.separator.eos_id}: "
            "in OLMo-core, set generate_doc_lengths=True."
        )
    return [
        *_describe_replacements(part, replacements),
        f"Tokens are {dtype_name}. Read them in slices of {part.chunk_size}, as OLMo-core does; "
        "nanoGPT's random offsets cut across chunks.",
        f"The .mask.bin file has one byte a token, 1 where it is trained on. {attention_note}",
    ]


def _write_bin_piece(piece: ExportPart, dtype: np.dtype[np.integer]) -> Replacements:
    """Write a piece's tokens, and a byte for each that says whether it is trained on."""
    replaced = _write_tokens(piece, ".bin", dtype)
    attention = "chunk" if piece.separator is None else "group"
    with piece.open_file_at(".mask.bin", piece.first_row * piece.chunk_size) as file:
        for layout in piece.iter_layouts(attention):
            file.write(layout.is_labelled.data)
    return replaced


def _write_tokens(piece: ExportPart, name: str, dtype: np.dtype[np.integer]) -> Replacements:
    """Write a piece's chunks to their place in the output's file, and return what was replaced."""
    byte_offset = piece.first_row * piece.chunk_size * dtype.itemsize
    replacements = []
    with piece.open_file_at(name, byte_offset) as file:
        for batch in piece.iter_batches():
            tokens = batch.tokens
            if piece.separator is not None:
                tokens, replaced = piece.separator.replace_inner_eos(batch)
                replacements.append(replaced)
            file.write(tokens.astype(dtype, copy=False).data)
    return Replacements.add_up(replacements)


def _describe_replacements(part: ExportPart, replacements: Sequence[Replacements]) -> list[str]:
    """Return notes on the tokens that the part's pieces replaced, and log any that is a warning."""
    separator = part.separator
    if separator is None:
        return []
    total = Replacements.add_up(replacements)
    notes = [
        f"In {part.stem.name}, {sum(total):,} EOS tokens (id {separator.eos_id}) inside groups were "
        f"replaced by {separator.text!r} (id {separator.token_id})."
    ]
    if total.inside_documents:
        warning = (
            f"In {part.stem.name}, {total.inside_documents:,} of the replaced EOS tokens stood in "
            "the middle of a document. If they end the turns of conversations, the model will not "
            "learn to stop there: use --format parquet or megatron-bridge, which keep them."
        )
        notes.append(log_as_warning(warning))
    return notes
