"""Masked-LM corruption, for the collator and the export alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypedDict, Unpack

import numpy as np
import xxhash

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, checked


class MaskingOptions(TypedDict, total=False):
    mask_p: float
    random_p: float
    keep_p: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Masking:
    """Each ordinary token is masked, replaced at random, or kept but predicted, with these chances."""

    mask_id: int
    vocab_size: int
    #: Never chosen, and never put in another token's place.
    special_ids: Sequence[int]
    mask_p: float = 0.12
    random_p: float = 0.015
    keep_p: float = 0.015
    seed: int = 0

    @classmethod
    def for_tokenizer(cls, tokenizer: Any, **options: Unpack[MaskingOptions]) -> "Masking":
        """From a transformers tokenizer."""
        if tokenizer.mask_token_id is None:
            raise DefragError("the tokenizer has no mask token")
        added = [i for i, token in tokenizer.added_tokens_decoder.items() if token.special]
        mask_id, special = tokenizer.mask_token_id, [*tokenizer.all_special_ids, *added]
        return cls(mask_id=mask_id, vocab_size=len(tokenizer), special_ids=special, **options)

    def __post_init__(self) -> None:
        checked("seed", self.seed, kind=int, low=0)
        checked("mask_token", self.mask_id, kind=int, low=0)
        names = ("mask_p", "random_p", "keep_p")
        total = sum(checked(name, getattr(self, name), kind=float, low=0) for name in names)
        if not 0 < total <= 1:
            bounds = "more than 0 and at most 1"
            raise DefragError(f"the three probabilities must add up to {bounds}, not {total:g}")

    @cached_property
    def _ordinary(self) -> Array:
        return np.setdiff1d(np.arange(self.vocab_size), [*self.special_ids, self.mask_id])

    def _apply(self, tokens: Array, epoch: int) -> tuple[Array, Array]:
        """The corrupted tokens, and which were chosen. Seeded by the content, not by who asks."""
        tokens = tokens.astype(np.int64)
        rng = np.random.default_rng([self.seed, epoch, xxhash.xxh3_64_intdigest(tokens.tobytes())])
        special = np.isin(tokens, [*self.special_ids, self.mask_id])
        draws = np.where(special, 1, rng.random(len(tokens)))
        replaced = draws < self.mask_p + self.random_p
        tokens[replaced] = rng.choice(self._ordinary, replaced.sum())
        tokens[draws < self.mask_p] = self.mask_id
        return tokens, draws < self.mask_p + self.random_p + self.keep_p
