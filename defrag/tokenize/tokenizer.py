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

from defrag.folder.manifest import Chat, TokenizerIdentity
from defrag.options import Settings
from defrag.read.sources import Reading
from defrag.support.arrays import Array, offsets_of
from defrag.support.errors import DefragError
from defrag.tokenize import backends
from defrag.tokenize.backends import Encode, Texts, Vocabulary
from defrag.tokenize.fast import FastBackend, fast_backend

T = TypeVar("T")

_CHECK_EVERY = 2048  # texts; the first of each batch is always checked
_CHECK_BYTES = 4000
# The libraries need up to some hundred bytes a token while they work, so books go in pieces.
_BATCH_BYTES, _PIECE_BYTES = 1 << 20, 1 << 19
_SEAM_CONTEXT = 4096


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

    def encode(self, texts: list[str] | Texts, as_text: bool = True) -> tuple[Array, Array]:
        """Ids and their offsets, with nothing added. `as_text` keeps a spelled special token text."""
        texts = Texts.of(texts) if isinstance(texts, list) else texts
        if self.definition is None:
            return texts.data, texts.offsets
        reference, fast = self.reference(as_text), self._fast(as_text)
        sample = [texts.text(row, _CHECK_BYTES) for row in range(0, len(texts), _CHECK_EVERY)]
        if fast and not fast.agrees(sample):
            raise BackendMismatch

        def encode(some: Texts) -> tuple[Array, Array]:
            ids, offsets = fast.encode(some) if fast else reference(some.strings())
            return ids.astype(self.dtype, copy=False), offsets

        parts, lengths = [np.zeros(0, self.dtype)], [np.zeros(0, np.int64)]
        for batch in texts.batches(_BATCH_BYTES):
            if len(batch) == 1:
                own = list(_pieces(encode, batch.data))
                offsets = offsets_of([sum(map(len, own))])
            else:
                *own, offsets = encode(batch)
            parts += own
            lengths.append(np.diff(offsets))
        return np.concatenate(parts), offsets_of(np.concatenate(lengths))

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

    def _fast(self, as_text: bool) -> FastBackend | None:
        if not self.trusts_fast or backends.reference_is_fast():
            return None
        given = self.definition, self.reference(as_text), list(self.vocabulary.added), as_text
        return self._once(f"fast {as_text}", fast_backend, *given)


def _pieces(encode: Callable[[Texts], tuple[Array, Array]], text: Array) -> Iterator[Array]:
    """A piece ends at a seam: a place from which on a text has the same ids alone as in its context."""

    def ids_of(start: int, stop: int) -> Array:
        return encode(Texts(text[start:stop], offsets_of([stop - start])))[0]

    start, size = 0, _PIECE_BYTES
    while len(text) - start > size + max(size, 2 * _SEAM_CONTEXT):
        mark = start + size
        near = text[mark : mark + 2 * _SEAM_CONTEXT]
        *characters, stop = (mark + np.flatnonzero(near & 0xC0 != 0x80)).tolist()
        ids = ids_of(start, stop)
        found = re.finditer(rb"(?<=\S)\s", near[:_SEAM_CONTEXT].tobytes())
        spaces = (mark + match.start() for match in found)
        for seam in itertools.chain(spaces, characters[: _SEAM_CONTEXT // 8]):
            tail = ids_of(seam, stop)
            if len(tail) and np.array_equal(tail, ids[-len(tail) :]):
                yield ids[: -len(tail)]
                start, size = seam, _PIECE_BYTES
                break
        else:
            size *= 2
    yield ids_of(start, len(text))
