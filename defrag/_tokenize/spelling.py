"""Whether the special tokens that a text spells are meant as such, or are only mentioned."""

import itertools
import re
from dataclasses import dataclass

import numpy as np

from .texts import Texts
from .tokenizer import Tokenizer

_END_CHARACTERS = 64  # only the ends are searched at first, so ordinary texts cost next to nothing
_SEARCHED_AT_ONCE = 4 << 20  # bytes
_BEFORE_A_WORD, _AFTER_A_WORD = " '\"`(", " '\"`).,:;?!"
_STANDS_FOR_A_WORD = re.compile("unk|mask", re.IGNORECASE)  # as all over WikiText


@dataclass(frozen=True)
class Spelling:
    tokenizer: Tokenizer
    #: --allow-control-tokens. None leaves it to each text.
    allowed: bool | None

    def means_tokens(self, text: str) -> bool:
        """A template puts a control token at an end of its text, and not as a word of a sentence."""
        tokenizer, special = self.tokenizer, self.tokenizer.vocabulary.special_pattern
        if self.allowed is not None or tokenizer.definition is None:  # `bytes` cannot spell them
            return bool(self.allowed)
        if not special.search(text[:_END_CHARACTERS] + text[-_END_CHARACTERS:]):
            return False
        spelled = special.finditer(text := text.strip())
        if not (found := [token for token in spelled if not _STANDS_FOR_A_WORD.search(token[0])]):
            return False
        first, last = (tokenizer.vocabulary.special[found[end][0]] for end in (0, -1))
        opens = not (first == tokenizer.eos_id or _is_word(found[0]))
        if first == tokenizer.bos_id:  # unless it is HTML, as in "<s>was</s> now"
            opens = last != tokenizer.eos_id or found[-1].end() == len(text)
        closes = found[-1].end() == len(text) and not any(map(_is_word, found))
        return (opens and found[0].start() == 0) or closes

    def some_mean_tokens(self, texts: Texts) -> bool:
        """Only a text that has a special token's first byte near an end is made a string."""
        if self.allowed is not None or self.tokenizer.definition is None:
            return bool(self.allowed)
        firsts, near = (
            {token.encode()[0] for token in self.tokenizer.vocabulary.special if token},
            4 * _END_CHARACTERS,
        )
        for some, first in itertools.product(texts.batches(_SEARCHED_AT_ONCE), firsts):
            rows = some.rows_at(places := np.flatnonzero(some.data == first))
            is_near = (
                np.minimum(places - some.offsets[rows], some.offsets[rows + 1] - places) <= near
            )
            if any(self.means_tokens(some.text(row)) for row in set(rows[is_near].tolist())):
                return True
        return False

    def trimmed(self, text: str) -> str:
        """A template's line break after its last EOS would bring a second EOS."""
        ends_in_eos = text.rstrip().endswith(self.tokenizer.spelled([self.tokenizer.eos_id]))
        return text.rstrip() if ends_in_eos and self.allowed is None else text


def _is_word(token: re.Match[str]) -> bool:
    text, (start, end) = token.string, token.span()
    return text[start - 1 : start] in _BEFORE_A_WORD and text[end : end + 1] in _AFTER_A_WORD
