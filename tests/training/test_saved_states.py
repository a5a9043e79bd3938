"""States that the last release saved go on with the samples that it served after them.

To write the fixture, run this file with that release and `tests` on PYTHONPATH.
"""

import hashlib
import json

import pytest
from support import FIXTURES, topical

from defrag.training import OnTheFlyStream

SAVED = FIXTURES / "on-the-fly-states.json"
BATCH, EPOCH, TAKEN = 2, 1, 60
CASES = {
    "default": {},
    "keep_together": {"keep_together": "set"},
    "link_field": {"link_field": "links"},
}
CASES |= {f"{name}, several buffers": own | {"buffer_size": 100} for name, own in CASES.items()}


def opened(case):
    records = [
        record | {"set": i // 3, "links": [f"d{i + 5}", f"d{i * 7 % 400}"]}
        for i, record in enumerate(topical(400, words=(5, 30)))
    ]
    options = {"tokenizer": "bytes", "chunk_size": 512, "batch_size": BATCH, **CASES[case]}
    return OnTheFlyStream(records, **options)


def summary(samples):
    rows = [[s["input_ids"].tolist(), s["fragment_lens"], s["fragment_groups"]] for s in samples]
    return {"samples": len(rows), "sha256": hashlib.sha256(json.dumps(rows).encode()).hexdigest()}


def interrupted(case):
    stream = opened(case)
    stream.set_epoch(EPOCH)
    samples = iter(stream)
    for _ in range(TAKEN):
        next(samples)
    return json.loads(json.dumps({"state": stream.state_dict(), "rest": summary(samples)}))


@pytest.mark.parametrize("case", CASES)
def test_a_released_state_goes_on_with_the_same_samples(case):
    saved, stream = json.loads(SAVED.read_text())[case], opened(case)
    *_, chunks_of_buffer = saved["state"]["position"]
    assert chunks_of_buffer > 0 and saved["rest"]["samples"] > 10
    stream.load_state_dict(saved["state"])
    assert summary(stream) == saved["rest"]
    assert interrupted(case) == saved


if __name__ == "__main__":
    SAVED.write_text(json.dumps({case: interrupted(case) for case in CASES}, indent=1) + "\n")
