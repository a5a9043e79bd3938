"""Formats that hold the chunks end to end: Megatron's, MiniLLM's, nanotron's, and a plain one."""

import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from defrag.exports.part import ExportFormat, Part
from defrag.read.token_files import MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC
from defrag.support.arrays import Array
from defrag.support.errors import DefragError
from defrag.support.stores import Place

_BUILDERS_UINT16_LIMIT = 65_500  # Megatron's own


def _flat(
    part: Part, name: str, dtype: Any, more: Callable[..., Any] | None = None
) -> Iterator[Any]:
    """Gives what more(piece) then does for each piece."""
    part.open(name).close()
    return part.each(_put, name, dtype, more)


def _put(piece: Part, name: str, dtype: Any, more: Callable[..., Any] | None) -> Any:
    with piece.open(name, piece.first * piece.size * np.dtype(dtype).itemsize) as file:
        for batch in piece.batches():
            file.write(batch.tokens.astype(dtype, copy=False).data)
    return more and more(piece)


def _span_ends(piece: Part) -> Array:
    lengths = np.concatenate([layout.stops.lengths for layout in piece.layouts(piece.attention)])
    return np.asarray(piece.first * piece.size + lengths.cumsum(), "<u8")


def _put_mask(piece: Part) -> None:
    with piece.open(".mask.bin", piece.first * piece.size) as file:
        for layout in piece.layouts("document" if piece.folder.layout["has_targets"] else "chunk"):
            file.write(layout.labelled.data)


def _indexed(part: Part, name: str, wide: str) -> None:
    """Megatron's layout, with each chunk as an entry and as a document."""
    dtype, count = "<u2" if part.largest_id < _BUILDERS_UINT16_LIMIT else wide, len(part)
    list(_flat(part, f"{name}.bin", dtype))
    code = {kind: number for number, kind in MEGATRON_DTYPES.items()}[dtype]
    with part.open(f"{name}.idx") as file:
        file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, count, count + 1))
        file.write(np.full(count, part.size, "<i4").data)
        file.write((np.arange(count, dtype="<i8") * part.size * np.dtype(dtype).itemsize).data)
        file.write(np.arange(count + 1, dtype="<i8").data)


def megatron(part: Part) -> list[str]:
    _indexed(part, "", "<i4")
    padding = "Set --eod-mask-loss: padding is EOS, and that keeps it out of the loss."
    if part.pad_id != part.folder.layout["tokenizer"]["eos_id"]:
        padding = (
            f"Make {part.pad_id} the tokenizer's pad id, and set --eod-mask-loss, or one loss mask may "
            "be reused for all samples. A chunk's last padding token still learns to predict the "
            "next chunk; padding with EOS avoids that."
        )
    return [
        f"Set --seq-length {part.size}, and leave --reset-position-ids and --reset-attention-mask off.",
        padding,
        "Attention spans the whole chunk: this format cannot carry groups. MegatronPackedDataset can.",
        "GPTDataset reads one token past each chunk, so a single epoch leaves out one chunk.",
    ]


def minillm(part: Part) -> list[str]:
    part.refuse_padding()
    _indexed(part, "valid_0" if part.is_validation else "train_0", "<u4")
    return [f"Set --max-length {part.size}. Attention spans the whole chunk."]


def nanotron(part: Part) -> list[str]:
    part.refuse_padding()
    dtype = np.dtype(part.folder.manifest["dtype"]).newbyteorder("<")
    with part.open("00000.ds.index") as file:
        file.writelines(ends.data for ends in _flat(part, "00000.ds", dtype, _span_ends))
    written, eos = len(part) * part.size, part.folder.layout["tokenizer"]["eos_id"]
    name = re.sub(r"[\n|]", "_", part.folder.manifest["tokenizer"]["name"])
    with part.open("00000.ds.metadata") as file:
        file.write(f"{name}|{dtype.itemsize}\n{written}\n{written / 1e6:.3g} MT".encode())
    advice = {
        "document": "Keep return_positions on.",
        "chunk": "Set return_positions to false.",
        "group": "It cannot give group attention: return_positions gives document attention, and without "
        "it the whole chunk attends.",
    }
    ignored = f"nanotron's run_train.py ignores the index file, and restarts positions after each id {eos}."
    served = f"{ignored} {advice[part.attention]}"
    notes = [part.warning(served) if part.attention == "group" else served]
    if not (re.fullmatch(r"[\w.-]+/[\w.-]+", name) or Path(name, "tokenizer.json").is_file()):
        fix = "put a name or folder that transformers loads on the first line of 00000.ds.metadata"
        loaded = f"nanotron loads the tokenizer by its name, {name!r}: if that fails, {fix}."
        notes.append(part.warning(loaded))
    return [
        *notes,
        f"Set sequence_length {part.size - 1}: the reader takes windows of one token more. "
        f"Tokens have {dtype.itemsize} bytes.",
        f"datatrove's reader, if it is given no EOS id, has {part.attention} attention from the index file.",
    ]


def flat_bin(part: Part) -> list[str]:
    dtype = part.folder.layout["dtype"]
    part.open(".mask.bin").close()
    list(_flat(part, ".bin", np.dtype(dtype).newbyteorder("<"), _put_mask))
    return [
        f"Tokens are {dtype}. Read them in slices of {part.size}, as OLMo-core does; "
        "nanoGPT's random offsets cut across chunks.",
        "The .mask.bin file has one byte a token, 1 where it is trained on. Attention spans the whole chunk.",
    ]


def _refuse_megatrons_cache(stem: Place) -> None:
    if (cache := stem / "cache").exists():
        problem = "is Megatron's index of an earlier export, and would serve its samples"
        raise DefragError(f"{cache} {problem}: remove it")


MEGATRON = ExportFormat(
    "megatron", megatron, (".bin", ".idx"), check=_refuse_megatrons_cache, opened_first=r"\.idx"
)
MINILLM = ExportFormat("minillm", minillm, validation_files="valid_0.*", opened_first=r"\.idx")
NANOTRON = ExportFormat("nanotron", nanotron, carries={"attention"}, opened_first=r"\.ds")
BIN = ExportFormat(
    "bin", flat_bin, (".bin", ".mask.bin"), carries={"labels"}, opened_first=r"(?<!\.mask)\.bin"
)
