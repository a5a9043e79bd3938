"""Compare the fast back end's token ids with those of `tokenizers`, on odd texts.

Each tokenizer is tried as it is, and then in random variants with other added tokens, normalizers,
pre-tokenizers and merges. The exit status is 1 if any text gets different ids.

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
from defrag.tokenize.tokenizer import Tokenizer, open_tokenizer_files
from eval.common import read_texts

SPACES = [
    *" \t\n\r\x0b\x0c\x1c\x1f\x85\xa0\u1680\u180e\u2000\u2028\u200b\u3000\ufeff▁",
    "  ",
    "\r\n",
]
# Characters and words that some pre-tokenizer or normalizer treats in a special way.
SNIPPETS = [
    *"aZsSſKKéİǅʰʕ中あーกा한09½²٣Ⅷ五𝟘.,!/<>|_-=\"'’`;\x00\x04\x7f🌊\u0301\u0323\u0338\u1161\u11a8\uffff",
    *("'s", "'S", "'ſ", "'t", "'re", "'RE", "'ve", "'m", "'ll", "'Ll", "'d", "the", "The", "THE"),
    *("123", "20245", "foo", "bar", "foobar", "\U0001d2c1", "\U00011935\U00011930", "</"),
]  # fmt: skip
# The tokens that a variant may add. Some overlap, and some change under a normalizer.
EXTRA_TOKENS = [
    "foo", "bar", "foobar", "oba", "the", " the", "  ", "\n\n", "é", "K", "<a>", "a1", "中", "><",
]  # fmt: skip
# The pattern by which Qwen's tokenizers split a text.
SPLIT_PATTERN = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"  # noqa: E501
RUN_LENGTHS = [2, 3, 15, 16, 17, 63, 64, 65, 257, 5000]
BATCH_BYTES = 1 << 18


def list_code_points() -> list[int]:
    """Return all assigned code points, and a sample of the unassigned and private ones."""
    return [
        point
        for point in range(0x110000)
        if unicodedata.category(chr(point)) not in ("Cn", "Co") or point % 97 == 0
    ]


def put_in_contexts(code_points: Iterable[int]) -> list[str]:
    """Return a text for each code point, in which the character has many kinds of neighbour.

    These are letters of either case, digits, white space, a contraction, punctuation and marks.
    """
    characters = [chr(point) for point in code_points if not 0xD800 <= point < 0xE000]
    context = "{0}'s  {0}.\n12{0}34 a{0}The A{0}n {0}{0}!{0}\n\na\u0345{0}\u0323 {1}"
    return [context.format(char, unicodedata.normalize("NFD", char)) for char in characters]


def make_mixtures(added_tokens: list[str], rng: random.Random, count: int) -> Iterator[str]:
    """Yield random texts of snippets, white space, added tokens and halves of added tokens.

    Some are long enough for gigatoken to use its vector instructions.
    """
    for _ in range(count):
        tokens = rng.choices(added_tokens or [""], k=3)
        middle = len(tokens[0]) // 2
        ingredients = rng.sample(SNIPPETS, 6)
        ingredients += rng.sample(SPACES, 2)
        ingredients += [" ", "\n"]
        ingredients += tokens[: rng.randrange(4)]
        ingredients += [tokens[0][:middle], tokens[0][middle:]]
        length = rng.choice([0, 1, 2, 4, 8, 20, 100])
        yield "".join(rng.choices(ingredients, k=length))


def make_runs(lengths: Iterable[int]) -> list[str]:
    """Return texts in which one snippet or space is repeated, once for each of the lengths."""
    return [f"x{snippet * length}y" for snippet in (*SNIPPETS, *SPACES) for length in lengths]


def make_variant(definition: str, rng: random.Random) -> str:
    """Return a tokenizer.json with more added tokens, and perhaps other stages and merges."""
    spec = json.loads(definition)
    model = spec["model"]
    _add_random_tokens(spec, rng)

    if model.get("byte_fallback"):
        if rng.random() < 0.6:
            spec["normalizer"] = None
            spec["pre_tokenizer"] = _make_metaspace_pre_tokenizer(rng)
    elif rng.random() < 0.5:
        spec["pre_tokenizer"] = _make_byte_level_pre_tokenizer(rng)

    normalizers = [{"type": name} for name in ("NFC", "NFC", "NFC", "NFKC", "Lowercase")]
    spec["normalizer"] = _vary(rng, spec["normalizer"], normalizers)
    model["ignore_merges"] = _vary(rng, model.get("ignore_merges", False), [True, False])
    merges = model["merges"]
    partly_shuffled = rng.sample(merges[:500], 500) + merges[500:]
    with_repeats = merges + merges[:50]
    model["merges"] = _vary(rng, merges, [partly_shuffled, merges[::2], with_repeats])
    return json.dumps(spec)


def _vary(rng: random.Random, usual: Any, alternatives: list[Any]) -> Any:
    """Return the usual value, or one time in four one of the alternatives."""
    return rng.choice(alternatives) if rng.random() < 0.25 else usual


def _add_random_tokens(spec: dict[str, Any], rng: random.Random) -> None:
    """Add up to three of EXTRA_TOKENS, with random flags, to a parsed tokenizer.json."""
    added_tokens = spec["added_tokens"]
    added_ids = {token["content"]: token["id"] for token in added_tokens}
    ids = spec["model"]["vocab"] | added_ids
    chosen = rng.sample(EXTRA_TOKENS, rng.randrange(4))
    for content in sorted(set(chosen) - added_ids.keys()):
        flags = {name: rng.random() < 0.15 for name in ("single_word", "lstrip", "rstrip")}
        flags |= {name: rng.random() < 0.4 for name in ("normalized", "special")}
        token_id = ids.setdefault(content, len(ids))
        added_tokens.append({"id": token_id, "content": content, **flags})


def _make_metaspace_pre_tokenizer(rng: random.Random) -> dict[str, Any]:
    return {
        "type": "Metaspace",
        "replacement": "▁",
        "prepend_scheme": rng.choice(["first", "always", "never"]),
        "split": rng.random() < 0.5,
    }


def _make_byte_level_pre_tokenizer(rng: random.Random) -> dict[str, Any]:
    """Return a ByteLevel step that stands alone, or follows a split of digits or by a pattern."""
    behavior = _vary(rng, "Isolated", ["Removed", "Contiguous", "MergedWithNext"])
    digits = {"type": "Digits", "individual_digits": _vary(rng, True, [False])}
    split = {
        "type": "Split",
        "pattern": {"Regex": SPLIT_PATTERN},
        "behavior": behavior,
        "invert": _vary(rng, False, [True]),
    }
    first_steps = rng.choice([[], [digits], [split]])
    byte_level = {
        "type": "ByteLevel",
        "add_prefix_space": _vary(rng, False, [True]),
        "trim_offsets": True,
        "use_regex": _vary(rng, split not in first_steps, [True, False]),
    }
    return {"type": "Sequence", "pretokenizers": [*first_steps, byte_level]}


def find_mismatches(
    tokenizer: Tokenizer, texts: list[str], *, special_as_text: bool
) -> list[str] | None:
    """Return the texts on which the two back ends differ, or None if the fast one is not used.

    The fast back end is called directly, so that the tokenizer's own sampled check cannot interfere.
    """
    fast = tokenizer.fast_backend(special_as_text=special_as_text)
    if fast is None:
        return None
    reference = tokenizer.reference_backend(special_as_text=special_as_text)
    mismatches = []
    for batch in Texts.from_strings(texts).split_into_batches(BATCH_BYTES):
        strings = batch.to_strings()
        actual = fast.encode(batch)
        expected = reference(strings)
        if actual.equals(expected):
            continue
        actual_rows = np.split(actual.ids, actual.offsets[1:-1])
        expected_rows = np.split(expected.ids, expected.offsets[1:-1])
        for text, actual_ids, expected_ids in zip(strings, actual_rows, expected_rows, strict=True):
            if not np.array_equal(actual_ids, expected_ids):
                mismatches.append(text)
    return mismatches


def compare_tokenizer(
    name: str, variant_number: int, real_texts: list[str], args: argparse.Namespace
) -> bool:
    """Print the outcome for each kind of text, and return whether the back ends always agreed.

    Variant 0 is the tokenizer itself, which is tried on all kinds. The others get only mixtures.
    """
    rng = random.Random(f"{args.seed} {variant_number}")
    definition = open_tokenizer_files(name).read("tokenizer.json")
    assert definition
    mixture_count = args.mixtures
    if variant_number > 0:
        definition = make_variant(definition, rng)
        mixture_count //= 10
    tokenizer = Tokenizer(name, definition)

    added = list(tokenizer.vocabulary.added)
    texts_by_kind = {"mixtures": list(make_mixtures(added[-30:] + added[:30], rng, mixture_count))}
    if variant_number == 0:
        pieces = tokenizer.vocabulary.pieces[:: args.every]
        texts_by_kind["code points"] = put_in_contexts(list_code_points()[:: args.every])
        texts_by_kind["tokens"] = [piece.decode(errors="ignore") for piece in pieces]
        texts_by_kind["runs"] = make_runs(RUN_LENGTHS)
        texts_by_kind["real"] = real_texts

    all_agree = True
    trials = [(kind, True) for kind in texts_by_kind] + [("mixtures", False)]
    for kind, as_text in trials:
        texts = texts_by_kind[kind]
        mismatches = find_mismatches(tokenizer, texts, special_as_text=as_text)
        outcome = "not fast" if mismatches is None else f"{len(mismatches)} of {len(texts)} differ"
        shortest = [ascii(text)[:80] for text in sorted(mismatches or [], key=len)[:4]]
        print(name, variant_number, kind, f"{as_text=}:", outcome, *shortest, flush=True)
        if mismatches:
            all_agree = False
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tokenizers", nargs="+")
    parser.add_argument("--corpus", action="append", default=[], help="real texts")
    parser.add_argument("--every", type=int, default=1, help="try every nth code point and token")
    parser.add_argument("--mixtures", type=int, default=20_000)
    parser.add_argument("--variants", type=int, default=0)
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    real_texts = [text for corpus in args.corpus for text in read_texts(corpus)]
    agreements = [
        compare_tokenizer(name, variant_number, real_texts, args)
        for name, variant_number in itertools.product(args.tokenizers, range(args.variants + 1))
    ]
    sys.exit(0 if all(agreements) else 1)


if __name__ == "__main__":
    main()
