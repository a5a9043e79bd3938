"""A tokenizer as defrag uses it: texts in, one flat array of ids out."""

import itertools
import re
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar, cast

import numpy as np
import xxhash

from .._folder.manifest import Chat, TokenizerIdentity
from .._options.settings import Settings
from .._read.source import Reading
from .._support.arrays import Array
from .._support.errors import DefragError
from . import backends
from .backends import Encode
from .vocabulary import Vocabulary

T = TypeVar("T")

_CHECK_EVERY = 2048  # texts; the first of each batch is always checked
_CHECK_CHARACTERS = 4000
_PIECE_CHARACTERS = 1 << 19
_SEAM_CONTEXT = 2048


class BackendMismatch(Exception):
    """The fast back end gave other ids than `tokenizers`, so none of its work can be trusted."""


@dataclass(eq=False, repr=False)
class Tokenizer:
    name: str
    #: The tokenizer.json; None for the built-in `bytes`.
    definition: str | None
    eos_id: int = 0
    bos_id: int | None = None
    #: The chat template and its variables, if there is one.
    chat: Chat | None = None
    #: False once the fast back end has been caught in a mistake, or is itself to be checked.
    trusts_fast: bool = True
    #: What the user has been warned of.
    said: set[str] = field(default_factory=set, init=False)
    _built: dict[str, Any] = field(default_factory=dict, init=False)
    _locks: dict[str, threading.Lock] = field(default_factory=dict, init=False)

    def __reduce__(self) -> tuple[Any, ...]:
        return Tokenizer, (self.name, self.definition, self.eos_id, self.bos_id, self.chat)

    def _once(self, key: str, build: Callable[..., T], *arguments: Any) -> T:
        """Back ends take a while to build, and several threads ask for them at the same time."""
        with self._locks.setdefault(key, threading.Lock()):
            if key not in self._built:
                self._built[key] = build(*arguments)
        return cast(T, self._built[key])

    @property
    def vocabulary(self) -> Vocabulary:
        if self.definition is None:
            return self._once("vocabulary", Vocabulary.of_bytes)
        try:
            return self._once("vocabulary", Vocabulary.parse, self.definition)
        except (ValueError, KeyError, TypeError) as error:
            problem = f"is not a tokenizer.json ({error})"
            raise DefragError(f"tokenizer {self.name!r} {problem}") from error

    @property
    def vocab_size(self) -> int:
        return self.vocabulary.size

    @property
    def dtype(self) -> np.dtype[Any]:
        return np.dtype(np.uint16 if self.vocab_size <= 1 << 16 else np.uint32)

    def identity(self) -> TokenizerIdentity:
        return {
            "name": self.name,
            "xxh3_128": self.definition and xxhash.xxh3_128_hexdigest(self.definition.encode()),
            "vocabulary": self.vocabulary.digest,
            "vocab_size": self.vocab_size,
            "eos_id": self.eos_id,
            "bos_id": self.bos_id,
            "chat": self.chat,
        }

    def reading(self, settings: Settings, output: Path | None = None) -> Reading:
        return Reading(settings, self.eos_id, self.dtype.name, output)

    def spelled(self, ids: Iterable[int]) -> str:
        """With the special tokens."""
        special = {number: token.encode() for token, number in self.vocabulary.special.items()}
        pieces = (special.get(number) or self.vocabulary.pieces[number] for number in ids)
        return b"".join(pieces).decode(errors="replace")

    def encode(self, texts: list[str], as_text: bool = True) -> tuple[Array, Array]:
        """Ids and their offsets, with nothing added. `as_text` keeps a spelled special token text."""
        encode = reference = self.reference(as_text)
        if self.trusts_fast and (candidate := self._fast(as_text)):
            encode = candidate
            sample = [whole_characters(t[:_CHECK_CHARACTERS]) for t in texts[::_CHECK_EVERY]]
            if not backends.agree(encode, reference, sample):
                raise BackendMismatch
        try:
            return _in_pieces(encode, texts)
        except (TypeError, UnicodeError):  # how the libraries refuse half an emoji
            return _in_pieces(encode, [whole_characters(text) for text in texts])

    def reference(self, as_text: bool = True) -> Encode:
        if self.definition is None:
            return backends.encode_bytes
        try:
            key = f"reference {as_text}"
            return self._once(key, backends.reference_backend, self.definition, as_text)
        except Exception as error:  # `tokenizers` raises the bare class
            raise DefragError(f"tokenizer {self.name!r} cannot be loaded ({error})") from error

    def for_conversations(self) -> Encode:
        """Special tokens count as such, and the ids are those of apply_chat_template.

        transformers rebuilds some tokenizers its own way, so it is asked where it is installed.
        """
        rebuilt = None
        if self.chat and "transformers" in self.chat:
            place = self.chat["transformers"]["load"]
            rebuilt = self._once("chat", backends.transformers_backend, place)
        return rebuilt or self.reference(as_text=False)

    def _fast(self, as_text: bool) -> Encode | None:
        if self.definition is None or backends.reference_is_fast() or backends.threads_lost():
            return None
        given = self.definition, self.reference(as_text), list(self.vocabulary.special), as_text
        return self._once(f"fast {as_text}", backends.fast_backend, *given)


def whole_characters(text: str) -> str:
    """Half of a surrogate pair has no UTF-8 form, and becomes U+FFFD."""
    return text.encode("utf-16", errors="surrogatepass").decode("utf-16", errors="replace")


def _in_pieces(encode: Encode, texts: list[str]) -> tuple[Array, Array]:
    """The libraries need some hundred bytes a token while they work, so books go in pieces."""
    if encode is backends.encode_bytes or max(map(len, texts), default=0) <= 2 * _PIECE_CHARACTERS:
        return encode(texts)
    return backends.flatten([np.concatenate(list(_pieces(encode, text))) for text in texts])


def _pieces(encode: Encode, text: str) -> Iterator[Array]:
    """A piece ends at a seam: a place from which on a text has the same ids alone as in its context."""
    start, size = 0, _PIECE_CHARACTERS
    while len(text) - start > 2 * size:
        mark, stop = start + size, start + size + 2 * _SEAM_CONTEXT
        ids = encode([text[start:stop]])[0]
        found = re.finditer(r"(?<=\S)\s", text[mark : mark + _SEAM_CONTEXT])
        spaces = (mark + match.start() for match in found)
        for seam in itertools.chain(spaces, range(mark, mark + _SEAM_CONTEXT // 4)):
            tail = encode([text[seam:stop]])[0]
            if len(tail) and np.array_equal(tail, ids[-len(tail) :]):
                yield ids[: -len(tail)]
                start, size = seam, _PIECE_CHARACTERS
                break
        else:
            size *= 2
    yield encode([text[start:]])[0]
