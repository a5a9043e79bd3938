"""This module corrupts tokens for masked language models, for the collator and the exports alike."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, TypedDict, Unpack

import numpy as np
import xxhash

from defrag.support.arrays import Array
from defrag.support.errors import DefragError, check_value

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class MaskingOptions(TypedDict, total=False):
    """The arguments of `Masking` that do not come from the tokenizer."""

    mask_p: float
    random_p: float
    keep_p: float
    seed: int


@dataclass(frozen=True, kw_only=True)
class Masking:
    """The settings of BERT-style masking: which tokens are predicted, and what the model reads there.

    Args:
        mask_id: The id of the mask token.
        vocab_size: The number of token ids, from which random replacements are drawn.
        special_ids: These ids are never predicted, and never put in another token's place.
        mask_p: The probability that an ordinary token is replaced by the mask token and predicted.
        random_p: The probability that it is replaced by a random token and predicted.
        keep_p: The probability that it is left as it is, but predicted all the same.
        seed: The masks follow from this seed, the epoch and the chunk's tokens.
    """

    mask_id: int
    vocab_size: int
    special_ids: Sequence[int]
    mask_p: float = 0.12
    random_p: float = 0.015
    keep_p: float = 0.015
    seed: int = 0

    @classmethod
    def for_tokenizer(
        cls, tokenizer: "PreTrainedTokenizerBase", **options: Unpack[MaskingOptions]
    ) -> "Masking":
        """Make the settings that suit a tokenizer.

        Args:
            tokenizer: A transformers tokenizer, which gives `mask_id`, `vocab_size` and `special_ids`.
            options: Any of `mask_p`, `random_p`, `keep_p` and `seed`, as `Masking` describes them.
        """
        if tokenizer.mask_token_id is None:
            raise DefragError(
                "The tokenizer has no mask token. Add one, or make a Masking with the `mask_id` "
                "of your choice."
            )
        special_ids = list(tokenizer.all_special_ids)
        for token_id, token in tokenizer.added_tokens_decoder.items():
            if token.special:
                special_ids.append(token_id)
        return cls(
            mask_id=tokenizer.mask_token_id,
            vocab_size=len(tokenizer),
            special_ids=special_ids,
            **options,
        )

    def __post_init__(self) -> None:
        check_value("seed", self.seed, kind=int, low=0)
        check_value("mask_token", self.mask_id, kind=int, low=0)
        mask_p = check_value("mask_p", self.mask_p, kind=float, low=0)
        random_p = check_value("random_p", self.random_p, kind=float, low=0)
        keep_p = check_value("keep_p", self.keep_p, kind=float, low=0)
        total = sum([mask_p, random_p, keep_p])
        if not 0 < total <= 1:
            raise DefragError(
                "The probabilities mask_p, random_p and keep_p must add up to more than 0 and at "
                f"most 1, not {total:g}."
            )

    @cached_property
    def _ordinary_ids(self) -> Array:
        """The ids that may replace a token at random."""
        return np.setdiff1d(np.arange(self.vocab_size), [*self.special_ids, self.mask_id])


def mask_tokens(masking: Masking, tokens: Array, epoch: int) -> tuple[Array, Array]:
    """Return a corrupted copy of `tokens`, and a boolean array of those that are to be predicted.

    The random draws are seeded by the tokens themselves, so every rank and worker gets the same masks.
    """
    tokens = tokens.astype(np.int64)
    content_hash = xxhash.xxh3_64_intdigest(tokens.tobytes())
    rng = np.random.default_rng([masking.seed, epoch, content_hash])

    # One draw decides each token. From 0 upwards, it is masked, replaced, kept, or not predicted.
    draws = rng.random(len(tokens))
    is_special = np.isin(tokens, [*masking.special_ids, masking.mask_id])
    draws[is_special] = 1
    is_masked = draws < masking.mask_p
    is_corrupted = draws < masking.mask_p + masking.random_p
    is_predicted = draws < masking.mask_p + masking.random_p + masking.keep_p

    tokens[is_corrupted] = rng.choice(masking._ordinary_ids, is_corrupted.sum())
    tokens[is_masked] = masking.mask_id
    return tokens, is_predicted
