"""The libraries that turn text into ids, each behind one function.

`tokenizers` defines the right ids. From its version 1.0 it is fast itself; beside older versions,
which transformers still asks for, `fastokens` does the work where it agrees with them.
"""

import itertools
import os
import unicodedata
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import orjson

from .._support.arrays import Array, offsets_of, ranges
from .._support.errors import log

# encode(texts) -> (ids, offsets). A back end made with as_text keeps a spelled-out special token
# as text.
Encode = Callable[[list[str]], tuple[Array, Array]]

PROBES = [
    "", " ", "Hello world.", "  two  spaces\n\n\tand a tab \r\n", "don't we'll I'VE 1234567 3.14",
    "naïve Café e\u0301 ﬁ Ǆ İ ß", "京都の寺 한국어 ไทย العربية हिन्दी", "🌊👩‍👩‍👧\u200b\u00a0\u2028",
    "\x00\x04\x7f\ufffd", "a" * 300, "a  1\n\n20 ½x² ٣①",
    "def f(x):\n    return x_1 + 0xFF  # <b>?!</b>\n",
]  # fmt: skip


_threads_started_in: set[int] = set()
# The first id that stands in for a numeral; then the real ids of all such numerals, and their offsets.
_Spellings = tuple[int, Array, Array]


def threads_lost() -> bool:
    """Whether this is a fork of a process that has used fastokens: it would wait for ever."""
    return bool(_threads_started_in - {os.getpid()})


def flatten(parts: list[Any]) -> tuple[Array, Array]:
    ids = np.concatenate([np.zeros(0, np.uint32), *(np.asarray(p, np.uint32) for p in parts)])
    return ids, offsets_of([len(part) for part in parts])


def encode_bytes(texts: list[str]) -> tuple[Array, Array]:
    encoded = [text.encode() for text in texts]
    return np.frombuffer(b"".join(encoded), np.uint8), offsets_of([len(e) for e in encoded])


def reference_is_fast() -> bool:
    import tokenizers

    return hasattr(tokenizers.Tokenizer, "compile")


def reference_backend(definition: str, as_text: bool) -> Encode:
    import tokenizers

    built: Any = tokenizers.Tokenizer.from_str(_without_surprises(definition, as_text))
    if reference_is_fast():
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


def fast_backend(
    definition: str, reference: Encode, specials: list[str], as_text: bool = True
) -> Encode | None:
    """fastokens, if it takes this tokenizer and gives the reference's ids on some odd strings."""
    try:
        import fastokens

        definition, spellings = _without_digit_rule(definition, reference)
        built = fastokens.Tokenizer.from_json_str(definition)
        built.no_truncation()
        built.no_padding()
    except (ImportError, ValueError) as error:
        log.debug("not using fastokens: %s", error)
        return None

    def encode(texts: list[str]) -> tuple[Array, Array]:
        _threads_started_in.add(os.getpid())
        try:
            ids, offsets = built.encode_batch_flat(texts, split_special_tokens=as_text)
        except ValueError as error:  # as for a byte without a token, which SmolLM2 has a few of
            if len(texts) > 1:
                return flatten([encode([text])[0] for text in texts])
            log.debug("leaving a text to tokenizers: %s", error)
            return reference(texts)
        found = np.frombuffer(ids, "<u4"), np.frombuffer(offsets, "<i8")
        return _spelled_out(*found, spellings) if spellings else found

    probes = [*PROBES, *(f"a {token} b{token}" for token in specials[:8])]
    return encode if agree(encode, reference, probes) else None


def _without_digit_rule(definition: str, reference: Encode) -> tuple[str, _Spellings | None]:
    """A rule that sets each numeral apart takes fastokens off its fast path, at a fifteenth of the speed.

    Added tokens part a text in just the same way. A numeral of several ids gets a stand-in.
    """
    if '"Digits"' not in definition:
        return definition, None
    spec = orjson.loads(definition)
    steps = (spec["pre_tokenizer"] or {}).get("pretokenizers") or []
    has_rule = steps[:1] == [{"type": "Digits", "individual_digits": True}]
    later = [(step["type"], step.get("add_prefix_space")) for step in steps[1:]]
    if not has_rule or later != [("ByteLevel", False)] or spec["normalizer"]:
        return definition, None
    added, vocabulary = spec["added_tokens"], spec["model"]["vocab"]
    taken = {token["content"] for token in added}
    first = 1 + max([*vocabulary.values(), *(t["id"] for t in added)])
    letters = "".join(map(chr, itertools.chain(range(128, 0xD800), range(0xE000, 0x20000))))
    numerals = [c for c in filter(str.isnumeric, letters) if unicodedata.category(c)[0] == "N"]
    rare = [numeral for numeral in numerals if numeral not in taken]
    ids = {digit: vocabulary[digit] for digit in "0123456789" if digit not in taken}
    ids |= {numeral: number for number, numeral in enumerate(rare, first)}
    flags = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added += [{"id": number, "content": numeral, **flags} for numeral, number in ids.items()]
    spec["pre_tokenizer"] = steps[1]
    return orjson.dumps(spec).decode(), (first, *reference(rare))


def _spelled_out(ids: Array, offsets: Array, spellings: _Spellings) -> tuple[Array, Array]:
    first, parts, edges = spellings
    if not len(places := np.flatnonzero(ids >= first)):
        return ids, offsets
    starts, counts = edges[ids[places] - first], np.diff(edges)[ids[places] - first]
    spelled, earlier = np.insert(ids, np.repeat(places, counts - 1), 0), offsets_of(counts - 1)
    spelled[ranges(places + earlier[:-1], counts)] = parts[ranges(starts, counts)]
    return spelled, offsets + earlier[np.searchsorted(places, offsets)]


def agree(fast: Encode, reference: Encode, texts: list[str]) -> bool:
    return all(map(np.array_equal, fast(texts), reference(texts)))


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
