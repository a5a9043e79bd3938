"""From samples to a batch in which attention and labels stop at span boundaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch

from .._arrays import Array, offsets_of
from .._errors import DefragError
from .._folder import attention as spans
from .._folder.attention import ATTENTION, IGNORED
from .._settings import checked

_FORMS = ("position_ids", "padding_free", "mask")


class _Row(NamedTuple):
    """A sample's real tokens, and the lengths of its attention spans and of its examples."""

    tokens: Array
    labels: Array
    spans: Array
    examples: Array


@dataclass(frozen=True, kw_only=True)
class Collator:
    """Makes the inputs of a transformers causal model: `model(**batch)` isolates the spans."""

    #: "group", "chunk" or "document". By default "group", or "document" for fine-tuning data.
    attention: str | None = None
    #: "position_ids", "padding_free" (one row, with cu_seq_lens) or "mask" (4D, additive).
    form: str = "position_ids"
    #: Add `fragment_lens` (the attention spans, padded with -1) and `fragment_nums`.
    fragments: bool = False
    #: The type of the 4D mask, which must be the model's.
    dtype: torch.dtype = torch.float32

    def __post_init__(self) -> None:
        checked("attention", self.attention or "group", kind=str, choices=ATTENTION)
        checked("form", self.form, kind=str, choices=_FORMS)

    def __call__(self, samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        rows = [self._row(sample) for sample in samples]
        batch = self._joined(rows) if self.form == "padding_free" else self._padded(rows, samples)
        if self.fragments:
            batch["fragment_lens"] = _stacked([row.spans for row in rows], -1)
            batch["fragment_nums"] = torch.tensor(
                [len(row.spans) for row in rows], dtype=torch.int32
            )
        if "corpus_idx" in samples[0]:
            batch["corpus_idx"] = torch.tensor([sample["corpus_idx"] for sample in samples])
        # With a cache, transformers takes no notice of restarting positions.
        return batch | {"use_cache": False}

    def _row(self, sample: Mapping[str, Any]) -> _Row:
        tokens = np.asarray(sample["input_ids"])
        targets = np.asarray(sample["targets"], bool) if "targets" in sample else None
        if "fragment_groups" in sample:
            examples, groups = (
                np.array(sample[key], np.int64) for key in ("fragment_lens", "fragment_groups")
            )
            attention = self.attention or spans.default_attention(targets is not None)
            lengths = spans.attention_lengths(examples, groups, attention)
        else:
            examples = lengths = self._stored_spans(sample, len(tokens))
        if "labels" in sample:
            targets = np.asarray(sample["labels"]) != IGNORED
        real = slice(int(lengths.sum()))
        return _Row(
            tokens[real],
            spans.labels(tokens[real], lengths, None if targets is None else targets[real]),
            lengths,
            examples,
        )

    def _stored_spans(self, sample: Mapping[str, Any], size: int) -> Array:
        """Rows from `pack_dataset` or an export, whose attention was chosen when they were made."""
        if "seq_lengths" in sample:
            lengths = np.array(sample["seq_lengths"], np.int64)
        elif "position_ids" in sample:
            lengths = np.diff(np.flatnonzero(np.asarray(sample["position_ids"]) == 0), append=size)
        else:
            raise DefragError(
                f"a sample has only {', '.join(sample)}, and so no boundaries; if Trainer stripped "
                "them, set remove_unused_columns=False"
            )
        if self.attention or lengths.sum() != size:
            problem = (
                "its attention is already chosen" if self.attention else "they do not cover it"
            )
            raise DefragError(f"a sample has seq_lengths or position_ids, but {problem}")
        return lengths

    def _padded(self, rows: list[_Row], samples: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
        input_ids = _stacked([np.asarray(sample["input_ids"]) for sample in samples], 0)
        width = input_ids.shape[1]
        # Padding is a span of its own.
        position_ids = _stacked(
            [spans.positions(np.append(r.spans, width - len(r.tokens))) for r in rows], 0
        )
        batch = {
            "input_ids": input_ids,
            "labels": _stacked([r.labels for r in rows], IGNORED, width),
            "position_ids": position_ids,
        }
        if self.form == "mask":
            back = torch.arange(width)[:, None] - torch.arange(width)
            hidden = (back < 0) | (back > position_ids[:, None, :, None])
            # Additive, because eager attention would add a boolean mask, and so leak.
            batch["attention_mask"] = torch.zeros(hidden.shape, dtype=self.dtype).masked_fill_(
                hidden, torch.finfo(self.dtype).min
            )
        return batch

    def _joined(self, rows: list[_Row]) -> dict[str, Any]:
        tokens, labels, lengths, _ = map(np.concatenate, zip(*rows, strict=True))
        if not len(tokens):  # a rank that got only padding must still take its step
            tokens, labels, lengths = np.zeros(2), np.full(2, IGNORED), np.array([2])
        edges, longest = torch.from_numpy(offsets_of(lengths).astype(np.int32)), int(lengths.max())
        return {
            "input_ids": _stacked([tokens], 0),
            "labels": _stacked([labels], 0),
            "position_ids": _stacked([spans.positions(lengths)], 0),
            "cu_seq_lens_q": edges,
            "cu_seq_lens_k": edges,
            "max_length_q": longest,
            "max_length_k": longest,
        }


def _stacked(rows: list[Array], fill: int, width: int | None = None) -> torch.Tensor:
    stack = np.full((len(rows), width or max(map(len, rows))), fill, np.int64)
    for target, row in zip(stack, rows, strict=True):
        target[: len(row)] = row
    return torch.from_numpy(stack)
