"""`tokenizers`, which defines the right ids, behind one function."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import numpy as np
import orjson

from .._support.arrays import Array, offsets_of
from .._support.errors import log
from .._support.workers import TOKENIZER_THREADS

# encode(texts) -> (ids, offsets). A back end made with as_text keeps a spelled-out special token
# as text.
Encode = Callable[[list[str]], tuple[Array, Array]]

PROBES = [
    "", " ", "Hello world.", "  two  spaces\n\n\tand a tab \r\n", "don't we'll I'VE 1234567 3.14",
    "naïve Café e\u0301 ﬁ Ǆ İ ß", "京都の寺 한국어 ไทย العربية हिन्दी", "🌊👩‍👩‍👧\u200b\u00a0\u2028",
    "\x00\x04\x7f\ufffd", "a" * 300, "a  1\n\n20 ½x² ٣①",
    "def f(x):\n    return x_1 + 0xFF  # <b>?!</b>\n",
]  # fmt: skip


def flatten(parts: list[Any]) -> tuple[Array, Array]:
    ids = np.concatenate([np.zeros(0, np.uint32), *(np.asarray(p, np.uint32) for p in parts)])
    return ids, offsets_of([len(part) for part in parts])


def encode_bytes(texts: list[str]) -> tuple[Array, Array]:
    encoded = [text.encode() for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(e) for e in encoded])


def reference_is_fast() -> bool:
    """As it is from version 1.0 on. transformers still asks for an older one."""
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def reference_backend(definition: str, as_text: bool) -> Encode:
    import tokenizers

    built: Any = tokenizers.Tokenizer.from_str(_without_surprises(definition, as_text))
    if reference_is_fast():
        if (
            threads := os.environ.get(TOKENIZER_THREADS, "")
        ).isdecimal():  # it does not look itself
            cast(Any, tokenizers).set_max_threads(int(threads) or None)
        specials = {"add_special_tokens": False, "encode_special_tokens": as_text}
        encode = partial(built.compile().encode_batch, **specials)
        return lambda texts: flatten([np.from_dlpack(one.ids_dlpack) for one in encode(texts)])
    built.encode_special_tokens = as_text
    encode = partial(built.encode_batch_fast, add_special_tokens=False)
    return lambda texts: flatten([one.ids for one in encode(texts)])


def transformers_backend(place: str) -> Encode | None:
    from transformers import AutoTokenizer

    try:
        backend = AutoTokenizer.from_pretrained(place, trust_remote_code=False).backend_tokenizer
    except (OSError, ValueError, AttributeError) as error:
        outcome = "using its tokenizer.json as it is"
        log.warning("transformers cannot load %s (%s); %s", place, type(error).__name__, outcome)
        return None
    return reference_backend(backend.to_str(), as_text=False)


def agree(one: Encode, other: Encode, texts: list[str]) -> bool:
    return all(map(np.array_equal, one(texts), other(texts)))


def _without_surprises(definition: str, as_text: bool) -> str:
    """Switch off what a tokenizer.json may carry that would lose or change tokens."""
    spec = orjson.loads(definition)
    model = spec["model"]
    unigram = as_text and isinstance(model["vocab"], list)
    if not (spec.get("truncation") or spec.get("padding") or model.get("dropout") or unigram):
        return definition
    spec["truncation"] = spec["padding"] = None
    if model.get("dropout"):
        model["dropout"] = None
    if unigram:  # such a model holds its special tokens as pieces, and would find them in text
        for token in spec["added_tokens"]:
            if token["special"] and token["id"] < len(model["vocab"]):
                token["content"] = model["vocab"][token["id"]][0] = f"\0special {token['id']}\0"
    return orjson.dumps(spec).decode()
