"""--min-tokens and --max-tokens judge a fine-tuning example before --too-long acts on it."""

import pytest
from support import jsonl, write

import defrag

LENGTHS = [40, 100, 300, 500]


@pytest.mark.parametrize(
    ("options", "reasons", "truncated"),
    [
        ({"max_tokens": 256}, {"over --max-tokens": [300, 500]}, 0),
        ({"max_tokens": 256, "too_long": "skip"}, {"over --max-tokens": [300, 500]}, 0),
        ({"max_tokens": 400, "too_long": "truncate"}, {"over --max-tokens": [500]}, 44),
        ({"min_tokens": 400, "too_long": "truncate"}, {"too short": [40, 100, 300]}, 244),
    ],
)
def test_an_example_is_judged_by_its_whole_length(pack, tmp_path, options, reasons, truncated):
    records = [
        {"id": f"{letter}{length}", "prompt": "Say", "completion": letter * (length - 4)}
        for letter in "abcdefghij"
        for length in LENGTHS
    ]
    path = write(tmp_path / "examples.jsonl", jsonl(records))
    folder = pack(path, strategy="best-fit", validation="40%", **options)

    expected = {reason: 10 * sum(lengths) for reason, lengths in reasons.items()}
    if truncated:
        expected["truncated"] = 10 * truncated
    assert folder.report()["ledger"]["tokens_left_out"] == expected
    assert defrag.verify(folder, path) and defrag.verify(f"{folder.path}-valid", path)
