"""Compare defrag's ids with those of `tokenizers` on odd texts, for tokenizers and odd variants of them.

python -m eval.differential openai-community/gpt2 path/to/tokenizer.json --corpus c.jsonl --variants 20
"""

import argparse
import itertools
import json
import random
import sys
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from defrag.tokenize.backends import Texts
from defrag.tokenize.load import _reader
from defrag.tokenize.tokenizer import Tokenizer
from eval.common import read_texts

SPACES = [
    *" \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2000\u2028\u200b\u3000\ufeff▁",
    "  ",
    "\r\n",
]
BITS = [
    *"aZsSſKKéİǅʰʕ中あーกा한09½²٣Ⅷ五𝟘.,!/<>|_-=\"'’`;\x00\x04\x7f🌊\u0301\u0323\u0338\u1161\u11a8\uffff",
    *("'s", "'S", "'ſ", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "the", "The", "THE"),
    *("123", "20245", "foo", "bar", "foobar", "\U0001d2c1", "\U00011935\U00011930", "</"),
]  # fmt: skip
ADDED = [
    "foo",
    "bar",
    "foobar",
    "oba",
    "the",
    " the",
    "  ",
    "\n\n",
    "é",
    "K",
    "<a>",
    "a1",
    "中",
    "><",
]
PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501


def code_points() -> list[int]:
    """All that are assigned, and some of the rest."""
    kinds = (unicodedata.category(chr(point)) for point in range(0x110000))
    return [p for p, kind in enumerate(kinds) if kind not in ("Cn", "Co") or p % 97 == 0]


def in_contexts(points: Iterable[int]) -> list[str]:
    """Beside letters of either case, digits, white space, a contraction, punctuation and marks."""
    characters = (chr(point) for point in points if not 0xD800 <= point < 0xE000)
    context = "{0}'s  {0}.\n12{0}34 a{0}The A{0}n {0}{0}!{0}\n\na\u0345{0}\u0323 {1}"
    return [context.format(one, unicodedata.normalize("NFD", one)) for one in characters]


def mixtures(added: list[str], rng: random.Random, count: int) -> Iterator[str]:
    """Some are long enough for the vector instructions, and some have parts of added tokens."""
    for _ in range(count):
        tokens = rng.choices(added or [""], k=3)
        halves = tokens[0][: len(tokens[0]) // 2], tokens[0][len(tokens[0]) // 2 :]
        bits = [
            *rng.sample(BITS, 6),
            *rng.sample(SPACES, 2),
            " ",
            "\n",
            *tokens[: rng.randrange(4)],
        ]
        yield "".join(rng.choices([*bits, *halves], k=rng.choice([0, 1, 2, 4, 8, 20, 100])))


def runs(lengths: Iterable[int]) -> list[str]:
    return [f"x{bit * length}y" for bit in (*BITS, *SPACES) for length in lengths]


def variant(definition: str, rng: random.Random) -> str:
    """With more added tokens, and perhaps another normalizer, pre-tokenizer or model."""
    spec = json.loads(definition)
    model, added = spec["model"], spec["added_tokens"]
    ids = model["vocab"] | {token["content"]: token["id"] for token in added}
    for content in sorted(set(rng.sample(ADDED, rng.randrange(4))) - {t["content"] for t in added}):
        flags = {name: rng.random() < 0.15 for name in ("single_word", "lstrip", "rstrip")}
        flags |= {name: rng.random() < 0.4 for name in ("normalized", "special")}
        added.append({"id": ids.setdefault(content, len(ids)), "content": content, **flags})

    def sometimes(usual: Any, *others: Any) -> Any:
        return rng.choice(others) if rng.random() < 0.25 else usual

    if model.get("byte_fallback"):
        if rng.random() < 0.6:
            scheme, split = rng.choice(["first", "always", "never"]), rng.random() < 0.5
            step = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme}
            spec |= {"normalizer": None, "pre_tokenizer": step | {"split": split}}
    elif rng.random() < 0.5:
        behavior = sometimes("Isolated", "Removed", "Contiguous", "MergedWithNext")
        split = {"type": "Split", "pattern": {"Regex": PATTERN}, "behavior": behavior}
        digits = {"type": "Digits", "individual_digits": sometimes(True, False)}
        steps = rng.choice([[], [digits], [split | {"invert": sometimes(False, True)}]])
        last = {
            "type": "ByteLevel",
            "add_prefix_space": sometimes(False, True),
            "trim_offsets": True,
        }
        last["use_regex"] = sometimes(steps in ([], [digits]), True, False)
        spec["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [*steps, last]}
    kinds = "NFC", "NFC", "NFC", "NFKC", "Lowercase"
    spec["normalizer"] = sometimes(spec["normalizer"], *({"type": kind} for kind in kinds))
    model["ignore_merges"] = sometimes(model.get("ignore_merges", False), True, False)
    merges = model["merges"]
    shuffled = rng.sample(merges[:500], 500) + merges[500:]
    model["merges"] = sometimes(merges, shuffled, merges[::2], merges + merges[:50])
    return json.dumps(spec)


def mismatches(tokenizer: Tokenizer, texts: list[str], as_text: bool) -> list[str] | None:
    """None if `tokenizers` does all the work. No sampled check comes between."""
    if (fast := tokenizer._fast(as_text)) is None:
        return None
    found = []
    for batch in Texts.of(texts).batches(1 << 18):
        own = batch.strings()
        sides = fast.encode(batch), tokenizer.reference(as_text)(own)
        if not all(map(np.array_equal, *sides)):
            rows = (np.split(ids, offsets[1:-1]) for ids, offsets in sides)
            found += [t for t, *pair in zip(own, *rows, strict=True) if not np.array_equal(*pair)]
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--corpus", action="append", default=[], help="real texts")
    parser.add_argument("--every", type=int, default=1, help="try every nth code point and token")
    parser.add_argument("--mixtures", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    real, failed = [text for corpus in args.corpus for text in read_texts(corpus)], False
    for name, number in itertools.product(args.tokenizers, range(args.variants + 1)):
        rng, definition = random.Random(f"{args.seed} {number}"), _reader(name)("tokenizer.json")
        assert definition
        tokenizer = Tokenizer(name, variant(definition, rng) if number else definition)
        added, count = list(tokenizer.vocabulary.added), args.mixtures // (10 if number else 1)
        kinds = {"mixtures": list(mixtures(added[-30:] + added[:30], rng, count))}
        if not number:
            pieces = tokenizer.vocabulary.pieces[:: args.every]
            kinds["code points"] = in_contexts(code_points()[:: args.every])
            kinds["tokens"] = [piece.decode(errors="ignore") for piece in pieces]
            kinds |= {"runs": runs([2, 3, 15, 16, 17, 63, 64, 65, 257, 5000]), "real": real}
        for as_text, kind in [*((True, kind) for kind in kinds), (False, "mixtures")]:
            found = mismatches(tokenizer, kinds[kind], as_text)
            outcome = "not fast" if found is None else f"{len(found)} of {len(kinds[kind])} differ"
            shortest = [ascii(text)[:80] for text in sorted(found or [], key=len)[:4]]
            print(name, number, kind, f"{as_text=}:", outcome, *shortest, flush=True)
            failed = failed or bool(found)
    sys.exit(failed)


if __name__ == "__main__":
    main()
