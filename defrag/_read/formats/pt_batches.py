"""Numbered .pt files, each a list of dicts whose `input_ids` are a chunk."""

import os
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

from ..._support.errors import require
from ..._support.files import digest_of
from ..rows import LazyRows, Rows
from ..source import FileRun, InputFormat
from ..streams import File


class TorchBatches(FileRun):
    def max_readers(self) -> int:
        return len(self.files)

    def fingerprint(self) -> str:
        return digest_of([(os.path.basename(f.path), f.size, f.version) for f in self.files])

    def blocks(self) -> Iterator[LazyRows]:
        return (partial(self._read, file) for file in self.files)

    def _read(self, file: File) -> Rows:
        torch = require("torch", "torch")
        with file.open_raw() as raw:
            try:
                examples = torch.load(raw, weights_only=True, map_location="cpu")
                records = [_chunk_record(example) for example in examples]
            except Exception as error:  # a damaged pickle can raise anything
                cause = f"{type(error).__name__}: {re.split('[.:]', str(error))[0]}"
                problem = f"not a plain list of examples with input_ids ({cause})"
                raise file.fault(problem) from error
        lines = range(1, len(records) + 1)
        names, size = [file.name] * len(records), file.size
        return Rows(records, names, lines, size, size, len(records), verbatim=True)


def _chunk_record(example: Any) -> dict[str, Any]:
    """defrag's own export lists the fragments, which tells where the padding begins."""
    real = sum(example["fragment_lens"]) if "fragment_lens" in example else None
    return {"input_ids": np.asarray(example["input_ids"])[:real].tolist()}


PT_BATCHES = InputFormat("pt-batches", (".pt",), together=TorchBatches)
