"""A document goes to the most specific share, no copy is lost to the mix, and errors name causes."""

import itertools
import random
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from support import jsonl, load, topical, write

import defrag
from defrag.select.input_names import InputMatcher, NamedInputs, split_value

OPTIONS = {"tokenizer": "bytes", "chunk_size": 256, "workers": 1}
RECORDS = [
    record | {"lang": "ab"[number % 2], "repo": number // 10}
    for number, record in enumerate(topical(60, words=(8, 12)))
]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_most_specific_share_gets_a_document_in_any_order():
    for name in ("wiki", "web"):
        texts = [{"text": name[1] * (length - 1)} for length in (10, 100, 1000)]
        write(Path(f"data/{name}/0.jsonl"), jsonl(texts))
    expected = {"data": 120, "data/wiki@50": 100, "data/wiki@500": 1000, "*@500": 1000}
    for names in list(itertools.permutations(expected))[::11]:
        shares = dict.fromkeys(names, 0.25)
        assert defrag.estimate("data", mix="input", share=shares, **OPTIONS)["shares"] == expected


def test_the_index_of_values_finds_what_trying_each_value_finds():
    rng = random.Random(0)
    parts = ["a", "ab", "b1", "[a]", "a.jsonl"]
    patterns = [*parts, "*", "a*", "*1", "?b", "[ab]*", "*.jsonl"]
    values = sorted({"/".join(rng.choices(patterns, k=rng.randint(1, 3))) for _ in range(150)})
    inputs = NamedInputs.from_names(["a", "ab/b1", "b1/*"])
    matcher = InputMatcher(inputs, values)
    for _ in range(100):
        name = "/".join(rng.choices(parts, k=rng.randint(1, 4)))
        path = inputs.locate(name)
        assert matcher.match(name) == tuple(v for v in values if path.is_named_by(split_value(v)))


def packed_ids(inputs, output="out", **options):
    """Pack with deduplication, and check that a share covers the kept copy of every duplicate."""
    defrag.pack(inputs, output, dedupe="exact", **OPTIONS, **options)
    left_out = pq.read_table(f"{output}/left-out.parquet").to_pylist()
    uncovered = {row["doc"] for row in left_out if row["reason"] == "not in the mix"}
    assert not uncovered & {row["matched_doc"] for row in left_out}
    return sorted({span["id"] for span in load(output)[1]})


def test_a_copy_that_no_share_covers_displaces_nothing():
    records = [{"id": name, "text": "same", "lang": name[0]} for name in ("a1", "b1", "b2")]
    assert packed_ids(records, mix="lang", share="b=1") == ["b1"]


def test_a_set_that_deduplication_makes_too_short_displaces_nothing():
    # Each file has 10 tokens. B loses a file to A and is then too short, so C keeps its copy of `z`.
    repositories = {"A": "wxy", "B": "yzv", "C": "zut", "D": "ts"}
    records = [
        {"id": repo + letter, "text": letter * 9, "repo": repo}
        for repo, letters in repositories.items()
        for letter in letters
    ]
    ids = packed_ids(records, keep_together="repo", share="*@30=1")
    assert ids == ["Aw", "Ax", "Ay", "Ct", "Cu", "Cz"]


def test_an_earlier_duplicate_returns_if_no_share_covers_its_packed_copy():
    for name, texts in {"a1": "xy", "a2": "uv", "b": "xz"}.items():
        write(Path(f"{name}.jsonl"), jsonl({"id": name + text, "text": text} for text in texts))
    options = {"mix": "input", "share": {"a*": 0.5, "b": 0.5}, "budget": 8, "max_repeats": 2}
    first = packed_ids([Path("a1.jsonl"), Path("b.jsonl")], "first", **options)
    assert first == ["a1x", "a1y", "bz"]
    inputs = [Path("first"), Path("a2.jsonl"), Path("b.jsonl")]
    assert packed_ids(inputs, **options) == ["a2u", "a2v", "bx", "bz"]


BY_LANGUAGE = {"mix": "lang", "share": {"a": 0.5, "b": 0.5}}


@pytest.mark.parametrize(
    ("records", "options", "message"),
    [
        (RECORDS, BY_LANGUAGE | {"where": "lang = 'a'"}, r"b has no tokens.*by --where \(30\)"),
        (RECORDS, BY_LANGUAGE | {"limit": 1}, "b has no tokens.*--limit ends the reading"),
        (RECORDS, BY_LANGUAGE | {"keep_together": "repo"}, "first document has another value"),
        (RECORDS, {"mix": "lang", "share": "a@1k=1"}, "outside its range of lengths, with"),
        (
            RECORDS,
            {"mix": "lang", "share": {"a": 0.5, "*@1": 0.5}},
            r"a has no tokens.*claimed by --share \*@1 \(30\)",
        ),
        (RECORDS, {"budget": "20k", "max_repeats": 2}, r"or raise --max-repeats to 6\.$"),
        (RECORDS, {"budget": "1B"}, r"are needed\. To make the mix fit, lower --budget\.$"),
        (RECORDS, {"validation": "0.1%", "keep_together": "repo"}, "'repo'.* only 6 sets"),
        (RECORDS[:3], {"validation": "0.1%"}, "there are too few documents. Raise --validation"),
        (
            RECORDS,
            {"validation": "5%", "budget": 60},
            r"validation split are not drawn for --budget",
        ),
        (
            [r | {"id": 1} for r in RECORDS],
            {"validation": "1%"},
            "equal ids make only one group.*--id-field",
        ),
        (
            [record | {"text": "same"} for record in RECORDS],
            {"validation": "20%"},
            "exact duplicates join everything into one cluster(?!.*--validation)",
        ),
    ],
)
def test_an_error_names_what_emptied_a_share_or_a_split(records, options, message):
    with pytest.raises(defrag.DefragError, match=message):
        defrag.pack(records, "out", **OPTIONS, **options)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"limit": 5}, "--limit ends the reading"), ({"exclude": "b.*"}, r"b\.jsonl is skipped")],
)
def test_an_error_says_why_the_input_of_a_share_is_not_read(options, message):
    for name in "ab":
        write(Path(f"data/{name}.jsonl"), jsonl(RECORDS))
    with pytest.raises(defrag.DefragError, match=message):
        defrag.pack("data", "out", mix="input", share={"a": 0.5, "b": 0.5}, **OPTIONS, **options)


@pytest.mark.parametrize(
    "text", ["share = " + "[" * 3000 + "]" * 3000, "share" + ".a" * 1500 + " = 1", "inputs = [[1]]"]
)
def test_a_nested_recipe_is_refused(text):
    with pytest.raises(defrag.DefragError, match=r"recipe\.toml: "):
        defrag.read_recipe(write(Path("recipe.toml"), text))
