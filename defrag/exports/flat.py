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
    "document": ("Keep return_positions on, which gives document attention."),
    "chunk": ("Set return_positions to false, so that attention spans the whole chunk."),
    "group": (
        "These files cannot give group attention: return_positions gives document attention, and "
        "without it attention spans the whole chunk. For group attention, export with --attention "
        "group."
    ),
}


def write_megatron(part: ExportPart) -> list[str]:
    """Write PATH.bin and PATH.idx, for Megatron's GPTDataset."""
    replacements = _write_indexed_dataset(part, name="", wide_dtype="<i4")

    pad_id = part.folder.layout["pad_id"]
    if pad_id == part.folder.layout["tokenizer"]["eos_id"]:
        padding_note = (
            "The chunks are padded with EOS tokens, so --eod-mask-loss is needed to keep the padding "
            "out of the loss."
        )
    else:
        padding_note = (
            f"Make {pad_id} the tokenizer's pad id. Also set --eod-mask-loss, or Megatron may "
            "reuse one loss mask for all samples. A chunk's last padding token is still trained "
            "to predict the next chunk's first token, which you can avoid by padding with EOS."
        )

    if part.separator is None:
        reset_flags = "leave --reset-position-ids and --reset-attention-mask off"
        attention_note = (
            "Attention spans the whole chunk. To keep it within groups of related documents, "
            "export with --attention group, or train with MegatronPackedDataset."
        )
    else:
        reset_flags = "pass --reset-position-ids --reset-attention-mask --eod-mask-loss"
        attention_note = (
            f"Attention stays within each group if Megatron's end-of-document (EOD) id is "
            f"{part.separator.eos_id}, and if the model applies the dataset's attention mask. A "
            "kernel that supports only causal attention ignores that mask."
        )
    return [
        *_describe_replacements(part, replacements),
        f"In Megatron, set --seq-length {part.chunk_size}, and {reset_flags}.",
        padding_note,
        attention_note,
        "Megatron's GPTDataset reads one token past each chunk, so a single epoch leaves out one "
        "chunk.",
    ]


def check_no_megatron_cache(stem: Location) -> None:
    """Raise DefragError if Megatron has left its index of samples at this stem."""
    cache = stem / "cache"
    if cache.exists():
        raise DefragError(
            f"{cache} is Megatron's index of an earlier export, and would make Megatron serve that "
            "export's samples. Delete it first."
        )


def write_minillm(part: ExportPart) -> list[str]:
    """Write MiniLLM's variant of Megatron's files, which are named for their split."""
    part.check_no_padding()
    name = "valid_0" if part.folder.is_validation else "train_0"
    _write_indexed_dataset(part, name, wide_dtype="<u4")
    return [f"In MiniLLM, set --max-length {part.chunk_size}. Attention spans the whole chunk."]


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
        f"nanotron's run_train.py restarts positions after each EOS token (id {eos_id}). {advice}"
    )
    if part.attention == "group" and part.separator is None:
        log_as_warning(attention_note)
    notes = [attention_note]

    looks_like_hub_name = re.fullmatch(r"[\w.-]+/[\w.-]+", tokenizer_name)
    if not looks_like_hub_name and not Path(tokenizer_name, "tokenizer.json").is_file():
        warning = (
            f"The tokenizer's name, {tokenizer_name!r}, is what nanotron will try to load. If that "
            "fails, put a name or a folder that transformers can load on the first line of "
            "00000.ds.metadata."
        )
        notes.append(log_as_warning(warning))
    return [
        *notes,
        f"Set sequence_length {part.chunk_size - 1}, because nanotron reads one token more than "
        f"that for each sample. Each token takes {token_bytes} bytes.",
        "nanotron does not read the exported .index file. Only the datatrove library's reader does, "
        f"if you give it no EOS id, and it then finds the boundaries for {part.attention} attention there.",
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
            "Attention stays within each group if the trainer stops it after each EOS token (id "
            f"{part.separator.eos_id}). In OLMo-core, set generate_doc_lengths=True for that."
        )
    return [
        *_describe_replacements(part, replacements),
        f"The tokens are stored as {dtype_name}. Read them in consecutive slices of "
        f"{part.chunk_size}, as OLMo-core does. Reading at random offsets, as nanoGPT does, would "
        "cut across chunks.",
        "The .mask.bin file has one byte for each token, which is 1 if the token is trained on. "
        f"{attention_note}",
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
        f"In the output {part.stem.name!r}, {sum(total):,} EOS tokens (id {separator.eos_id}) inside "
        f"groups were replaced by {separator.text!r} (id {separator.token_id})."
    ]
    if total.inside_documents:
        warning = (
            f"In {part.stem.name}, {total.inside_documents:,} of the replaced EOS tokens stood in "
            "the middle of a document. If they end the turns of conversations, the model will not "
            "learn to stop there. To keep them, use --format parquet or megatron-bridge."
        )
        notes.append(log_as_warning(warning))
    return notes
