"""One function a format. Each streams a part's chunks into files, and says how to train on them."""

import itertools
import json
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
import pyarrow.parquet as pq

from .._arrays import Array, offsets_of
from .._errors import DefragError, require
from .._folder import attention as spans
from .._folder.attention import IGNORED
from .._folder.length_order import sorted_batches
from .._folder.masking import Masking
from .._folder.reader import PackedFolder
from .._read.token_files import ID_COLUMNS, MEGATRON_DTYPES, MEGATRON_HEADER, MEGATRON_MAGIC
from .batches import Batch, batches_of
from .hugging_face import rows_table

_BUILDERS_UINT16_LIMIT = 65_500  # Megatron's own
_PT_FILES_PER_FOLDER = 1024
_PT_MOST_EOS = 65
_MASKED_BATCHES_PER_FILE = 64


@dataclass(frozen=True)
class Part:
    """The chunks of one output, and where its files go."""

    folder: PackedFolder
    chosen: Array
    #: The path that the format names its files after.
    stem: Path
    is_validation: bool
    attention: str
    batch_size: int | None
    seed: int
    masking: Masking | None

    def __len__(self) -> int:
        return int(self.chosen.sum())

    @property
    def size(self) -> int:
        return self.folder.chunk_size

    @property
    def largest_id(self) -> int:
        return int(max(self.folder._manifest["tokenizer"]["vocab_size"] - 1, self.folder.pad_id))

    @property
    def eos_id(self) -> int:
        return int(self.folder._manifest["tokenizer"]["eos_id"])

    def batches(self) -> Iterator[Batch]:
        step = self.folder._manifest["chunks_per_shard"]
        for number in np.unique(np.flatnonzero(self.chosen) // step).tolist():
            yield from batches_of(
                self.folder._load_checked(number),
                np.flatnonzero(self.chosen[number * step :][:step]),
            )

    def open(self, name: str) -> BinaryIO:
        """A name that starts with a dot extends the stem; any other is a file below it."""
        path = Path(f"{self.stem}{name}") if name.startswith(".") else self.stem / name
        path.parent.mkdir(parents=True, exist_ok=True)
        return path.open("wb")

    def padding_note(self) -> str:
        if self.folder.report()["packed"]["padding"] <= 0:
            return "There is no padding."
        return (
            f"Padding (id {self.folder.pad_id}) is trained on unless the trainer masks it; pack "
            "with --exact --drop-last to have none."
        )


def _flat(part: Part, name: str, dtype: Any) -> None:
    with part.open(name) as file:
        for batch in part.batches():
            file.write(batch.chunks.astype(dtype).data)


def _indexed(part: Part, name: str, wide: str) -> None:
    """Megatron's layout, with each chunk as an entry and as a document."""
    dtype, count = "<u2" if part.largest_id < _BUILDERS_UINT16_LIMIT else wide, len(part)
    _flat(part, f"{name}.bin", dtype)
    code = {kind: number for number, kind in MEGATRON_DTYPES.items()}[dtype]
    with part.open(f"{name}.idx") as file:
        file.write(MEGATRON_HEADER.pack(MEGATRON_MAGIC, 1, code, count, count + 1))
        file.write(np.full(count, part.size, "<i4").data)
        file.write((np.arange(count, dtype="<i8") * part.size * np.dtype(dtype).itemsize).data)
        file.write(np.arange(count + 1, dtype="<i8").data)


def megatron(part: Part) -> list[str]:
    _indexed(part, "", "<i4")
    pad_id = part.folder.pad_id
    return [
        f"Set --seq-length {part.size}, and leave --reset-position-ids and --reset-attention-mask off.",
        "Set --eod-mask-loss: padding is EOS, and that keeps it out of the loss."
        if pad_id == part.eos_id
        else (
            f"Make {pad_id} the tokenizer's pad id, and set --eod-mask-loss, or one loss mask may "
            "be reused for all samples. A chunk's last padding token still learns to predict the "
            "next chunk; padding with EOS avoids that."
        ),
        "Attention spans the whole chunk: this format cannot carry groups. MegatronPackedDataset can.",
        "GPTDataset reads one token past each chunk, so a single epoch leaves out one chunk.",
    ]


def minillm(part: Part) -> list[str]:
    _indexed(part, "valid_0" if part.is_validation else "train_0", "<u4")
    return [f"Set --max-length {part.size}. Attention spans the whole chunk.", part.padding_note()]


def flat_bin(part: Part) -> list[str]:
    dtype = part.folder._manifest["dtype"]
    _flat(part, ".bin", np.dtype(dtype).newbyteorder("<"))
    with part.open(".mask.bin") as file:
        for batch in part.batches():
            file.write(
                (
                    batch.padded(
                        batch.labels(
                            batch.attention("chunk" if batch.targets is None else "document")[0]
                        ),
                        IGNORED,
                    )
                    != IGNORED
                ).data
            )
    return [
        (
            f"Tokens are {dtype}. Read them in slices of {part.size}, as OLMo-core does; "
            "nanoGPT's random offsets cut across chunks."
        ),
        "The .mask.bin file has one byte a token, 1 where it is trained on. Attention spans the whole chunk.",
    ]


def nanotron(part: Part) -> list[str]:
    dtype = np.dtype(part.folder._manifest["dtype"]).newbyteorder("<")
    _flat(part, "00000.ds", dtype)
    with part.open("00000.ds.index") as file:
        written = 0
        for batch in part.batches():
            lengths, by_chunk = batch.attention(part.attention)
            # Padding is a document of its own.
            lengths = np.insert(lengths, by_chunk[1:], part.size - batch.loads)
            file.write((written + np.cumsum(lengths[lengths > 0])).astype("<u8").data)
            written += batch.chunks.size
    name = re.sub(r"[\n|]", "_", part.folder._manifest["tokenizer"]["name"])
    with part.open("00000.ds.metadata") as file:
        file.write(f"{name}|{dtype.itemsize}\n{written}\n{written / 1e6:.3g} MT".encode())
    return [
        (
            f"Set sequence_length {part.size - 1}: the reader takes windows of one token more. "
            f"Tokens have {dtype.itemsize} bytes."
        ),
        f"Positions from the index file give {part.attention} attention; do not take them from EOS tokens.",
        part.padding_note(),
    ]


def parquet(part: Part) -> list[str]:
    with ExitStack() as stack:
        file, writer = stack.enter_context(part.open(".parquet")), None
        for batch in part.batches():
            table = rows_table(batch, part.attention)
            writer = writer or stack.enter_context(
                pq.ParquetWriter(file, table.schema, compression="zstd")
            )
            writer.write_table(table)
    return [
        f"Rows have no padding, and seq_lengths gives {part.attention} attention.",
        "With TRL set packing=False and max_length=None; with Trainer use defrag.training.Collator.",
    ]


def _npy(stack: ExitStack, part: Part, name: str, dtype: str, shape: tuple[int, int]) -> BinaryIO:
    file = stack.enter_context(part.open(name))
    np.lib.format.write_array_header_1_0(
        file, {"descr": dtype, "fortran_order": False, "shape": shape}
    )
    return file


def longalign(part: Part) -> list[str]:
    with ExitStack() as stack:
        inputs, labels, weights = (
            _npy(stack, part, f"{name}_pack.npy", dtype, (len(part), part.size))
            for name, dtype in (("inputs", "<i8"), ("labels", "<i8"), ("weights", "<f4"))
        )
        masks, separator = stack.enter_context(part.open("attention_masks_pack.json")), "["
        for batch in part.batches():
            lengths, by_chunk = batch.attention(part.attention)
            found = batch.labels(lengths)
            inputs.write(np.where(batch.real, batch.chunks, 0).astype("<i8").data)
            labels.write(batch.padded(found, IGNORED).data)
            weights.write(
                batch.padded(spans.loss_weights(found != IGNORED, batch.column("length")), 0).data
            )
            for row in np.split(lengths, by_chunk[1:-1]):
                # The last entry closes the padding, also where there is none: the trainer counts on it.
                masks.write(
                    (separator + json.dumps([*offsets_of(row).tolist(), part.size])).encode()
                )
                separator = ",\n"
        masks.write(b"]\n")
    return [
        (
            f"Train with --batch_method pack and a batch of one row of {part.size} tokens; the "
            "weights count each example alike."
        )
    ]


def length_sorted(part: Part) -> list[str]:
    lengths = np.concatenate([batch.column("length") for batch in part.batches()])
    size = part.batch_size or 8
    row_of = np.argsort(
        np.concatenate(sorted_batches(lengths, size, np.random.default_rng(part.seed)))
    )
    width, done = int(lengths.max()), 0
    with ExitStack() as stack:
        files = [
            _npy(stack, part, f"{name}_sort.npy", "<i8", (len(lengths), width))
            for name in ("inputs", "labels")
        ]
        start = files[0].tell()
        for batch in part.batches():
            own = batch.column("length")
            for file, values, fill in zip(
                files, (batch.chunks[batch.real], batch.labels(own)), (0, IGNORED), strict=True
            ):
                for row, example in zip(
                    row_of[done:], np.split(values, np.cumsum(own)[:-1]), strict=False
                ):
                    file.seek(start + int(row) * width * 8)
                    file.write(
                        np.pad(
                            example.astype("<i8"), (0, width - len(example)), constant_values=fill
                        ).data
                    )
            done += len(own)
    return [
        (
            f"Each row is one example. Read the rows in order, {size} to a global batch; the last "
            "batch may be short."
        )
    ]


def pt_batches(part: Part) -> list[str]:
    torch, size, crowded = require("torch", "torch"), part.batch_size or 1024, 0

    def examples() -> Iterator[dict[str, Any]]:
        nonlocal crowded
        for batch in part.batches():
            lengths, by_chunk = batch.attention(part.attention)
            crowded += int(((batch.chunks == 2).sum(axis=1) > _PT_MOST_EOS).sum())
            rows = zip(
                batch.chunks,
                batch.padded(batch.labels(lengths), IGNORED),
                np.split(lengths, by_chunk[1:-1]),
                strict=True,
            )
            for row in rows:
                yield dict(
                    zip(
                        ("input_ids", "labels", "fragment_lens"),
                        (values.tolist() for values in row),
                        strict=True,
                    )
                )

    stream = examples()
    for number in range(-(-len(part) // size)):
        with part.open(f"1/{number // _PT_FILES_PER_FOLDER:05d}/{number:08d}.pt") as file:
            torch.save(list(itertools.islice(stream, size)), file)
    return [
        (
            f"Give AsyncDataset chunk_size={part.size}. It drops the labels and fragment_lens "
            "stored here, and finds boundaries by token id 2."
        ),
        part.padding_note(),
        *[f"It will skip {crowded:,} chunks, which have more than {_PT_MOST_EOS} tokens of id 2."]
        * bool(crowded),
    ]


def masked(part: Part) -> list[str]:
    assert part.masking is not None
    if max(part.largest_id, part.masking.mask_id) > 0xFFFF:
        raise DefragError("the masked format holds uint16 ids, which this vocabulary does not fit")
    own_ids = part.folder._manifest["settings"].get("format") == "id-rows"
    batches = part.batches()
    for number, first in enumerate(batches):
        with part.open(f"{number}.npy") as file:
            for batch in itertools.chain(
                [first], itertools.islice(batches, _MASKED_BATCHES_PER_FILE - 1)
            ):
                firsts = batch.starts[:-1]
                ids = batch.column("chunk")[firsts, None] >> np.array([32, 16, 0]) & 0xFFFF
                if own_ids:
                    ids = np.array(
                        [batch.table["id"][int(row)].as_py().split("-") for row in firsts], np.int64
                    )
                inputs, chosen = batch.chunks.copy(), np.zeros(batch.chunks.shape, bool)
                for row, load in enumerate(batch.loads):
                    inputs[row, :load], chosen[row, :load] = part.masking._apply(
                        batch.chunks[row, :load], 0
                    )
                file.write(np.hstack([ids, inputs, batch.chunks, chosen]).astype("<u2").data)
    return [
        (
            f"The files have no header. A uint16 row is {ID_COLUMNS} ids, then input, target and "
            f"mask of {part.size} each."
        )
    ]


WRITERS: dict[str, Callable[[Part], list[str]]] = {
    "megatron": megatron, "minillm": minillm, "parquet": parquet, "nanotron": nanotron, "bin": flat_bin,
    "longalign": longalign, "sorted": length_sorted, "pt-batches": pt_batches, "masked": masked,
}  # fmt: skip
