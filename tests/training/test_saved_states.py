"""A saved state resumes with exactly the next samples, or else repeats some but loses none."""

import json
import os
import re
import shutil
from collections import Counter

import numpy as np
import pytest
from support import FIXTURES, GPT2, jsonl, topical, write
from torch.utils.data import DataLoader

import defrag
from defrag import DefragError
from defrag.read import json_files as lines
from defrag.tokenize.tokenizer import Tokenizer
from defrag.training import OnTheFlyStream, PackedStream
from defrag.training import positions as _positions

SAVED = FIXTURES / "on-the-fly-states.json"  # by release 0.2
RELEASED = FIXTURES / "stream-states"  # see write.py there
BATCH = 2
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


@pytest.mark.parametrize("case", CASES)
def test_a_state_of_release_0_2_resumes_from_the_start_of_its_buffer(caplog, case):
    saved, stream = json.loads(SAVED.read_text())[case], opened(case)
    stream.load_state_dict(saved["state"])
    (fresh := opened(case)).set_epoch(saved["state"]["epoch"])
    rest, whole = fragments(stream), fragments(fresh)
    assert rest == whole[-len(rest) :] and (rest == whole) == ("several" not in case)
    assert "its buffer starts again" in caplog.text and may_come_twice(caplog)


def fragments(samples):
    cut = (s["input_ids"][: sum(s["fragment_lens"])].split(s["fragment_lens"]) for s in samples)
    return [tuple(own.tolist()) for pieces in cut for own in pieces]


def tokens(samples):
    return Counter(token for own in fragments(samples) for token in own)


def may_come_twice(caplog):
    return sum(map(int, re.findall(r"(\d+) documents may be served twice", caplog.text)))


def after(stream, count):
    """Return the first `count` samples, the state after them as read back from JSON, and the rest."""
    samples = iter(stream)
    taken = [next(samples) for _ in range(count)]
    return taken, json.loads(json.dumps(stream.state_dict())), samples


@pytest.mark.parametrize("is_moved", [False, True])
@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_the_states_of_each_earlier_release_resume_and_lose_nothing(
    tmp_path, caplog, release, is_moved
):
    shutil.copytree(RELEASED, tmp_path / "copy")
    for path in (tmp_path / "copy").rglob("*"):
        os.utime(path, (1, 1) if is_moved else (0, 0))
    for name, saved in json.loads((RELEASED / f"{release}.json").read_text()).items():
        caplog.clear()
        stream = OnTheFlyStream(tmp_path / "copy" / saved["input"], **saved["options"])
        stream.load_state_dict(saved["state"])
        assert stream.state_dict() == saved["state"]
        rest = [int(bytes(own[:3])) for own in fragments(stream)]
        assert sorted({*saved["served"], *rest}) == list(range(120)), name
        twice = len(saved["served"]) + len(rest) - 120
        assert twice <= may_come_twice(caplog), name
        same_plan = ("best-fit", "within", "parquet") if release == "0.2" else ("best-fit",)
        if not is_moved and name in same_plan:
            assert rest == saved["rest"] and not caplog.text, name
        elif not is_moved and (release == "0.2" or name in ("related", "within", "compressed")):
            assert 0 < twice < 50 and "its buffer starts again" in caplog.text, name
        else:
            assert len(rest) == 120 and "its epoch starts again" in caplog.text, name


def make_distinct_documents(count, longest):
    """Return documents in which no token id comes twice."""
    ends = np.random.default_rng(0).integers(1, longest, count).cumsum()
    return [own.tolist() for own in np.split(np.arange(ends[-1]), ends[:-1])]


@pytest.mark.parametrize(
    "strategies", [("related", "random", "best-fit"), ("random", "related", "pad")]
)
@pytest.mark.parametrize("count", [1, 50, 150])
def test_resuming_with_another_strategy_serves_each_token_once(caplog, strategies, count):
    documents, seen, state = make_distinct_documents(200, 200), [], None
    for strategy in strategies:
        options = {"chunk_size": 64, "batch_size": 1, "buffer_size": 80, "strategy": strategy}
        stream = OnTheFlyStream(documents, tokenizer=GPT2, **options)
        if state:
            stream.load_state_dict(state)
        taken, state, rest = after(stream, count if not seen else 20)
        seen += taken
    wanted = Counter(token for own in documents for token in [*own, 50256])
    assert tokens([*seen, *rest]) == wanted and not caplog.text


def test_the_state_of_a_full_buffer_has_a_few_kilobytes():
    texts = ["x" * n for n in np.random.default_rng(0).integers(1, 100, 16_384)]
    options = {"tokenizer": "bytes", "chunk_size": 64, "batch_size": 1, "strategy": "best-fit"}
    _, state, _ = after(OnTheFlyStream(texts, **options), 6000)
    assert 2000 < len(json.dumps(state)) < 5000


def numbered(path=None, word="text"):
    records = [{"text": f"{i:03d} {word if i == 70 else 'text'}"} for i in range(120)]
    options = {"tokenizer": "bytes", "chunk_size": 32, "batch_size": 1, "buffer_size": 50}
    given = path(records) if callable(path) else write(path, jsonl(records))
    return OnTheFlyStream(given, **options)


@pytest.mark.parametrize("kind", ["file", "list", "iterator"])
def test_a_state_resumes_on_a_copy_of_its_corpus_but_not_on_a_changed_one(tmp_path, kind):
    a, b, c = ({"list": list, "iterator": iter}.get(kind, tmp_path / f"{n}.jsonl") for n in "abc")
    _, state, rest = after(numbered(a), 25)
    (copy := numbered(b)).load_state_dict(state)
    assert fragments(copy) == fragments(rest) != []
    with pytest.raises(DefragError, match=r"saved with (other data|another digest of the data)"):
        (changed := numbered(c, "word")).load_state_dict(state)
        list(changed)


@pytest.mark.parametrize("change", ["unread bytes", "tokens", "blocks"])
def test_a_state_whose_buffer_has_changed_restarts_with_a_warning_and_loses_nothing(
    tmp_path, monkeypatch, caplog, change
):
    monkeypatch.setattr(_positions, "_PROBE_BYTES", 8)
    taken, state, _ = after(numbered(tmp_path / "a.jsonl"), 25)
    if change == "tokens":
        encode = Tokenizer.encode

        def in_capitals(self, texts, *arguments, **options):
            capitals = [text.upper() for text in texts.to_strings()]
            return encode(self, capitals, *arguments, **options)

        monkeypatch.setattr(Tokenizer, "encode", in_capitals)
    elif change == "blocks":
        monkeypatch.setattr(lines, "BLOCK_BYTES", 500)
    stream = numbered(tmp_path / "b.jsonl", "word" if change == "unread bytes" else "text")
    stream.load_state_dict(state)
    found = [int(bytes(own[:3])) for own in fragments([*taken, *stream])]
    assert set(found) == set(range(120))
    assert 0 < len(found) - 120 <= may_come_twice(caplog)
    assert f"its {'epoch' if change == 'blocks' else 'buffer'} starts again" in caplog.text


def test_a_state_saved_after_set_epoch_resumes_in_that_epoch(packed):
    stream, resumed = (PackedStream(packed, batch_size=1) for _ in range(2))
    list(stream)
    stream.set_epoch(3)
    resumed.load_state_dict(stream.state_dict())
    assert [[sample["epoch"] for sample in resumed] for _ in range(2)] == [[3] * len(packed)] * 2


def test_removing_a_document_stops_an_on_the_fly_pass_but_its_state_still_resumes(pack, records):
    folder, how = pack(records[:50], 700), {"chunk_size": 700, "batch_size": 1, "strategy": "pad"}
    samples = iter(stream := OnTheFlyStream(folder.path, **how))
    next(samples)
    state = stream.state_dict()
    defrag.remove(folder.path, folder.path, ids="d7", overwrite=True)
    with pytest.raises(defrag.DefragError, match="was replaced"):
        next(samples)
    (resumed := OnTheFlyStream(folder.path, **how)).load_state_dict(state)
    assert len(list(resumed)) == 49


class Unseeded:
    def __iter__(self):
        return (f"{os.getpid()} {number}" for number in range(600))


def test_an_input_that_gives_workers_different_items_is_refused():
    stream = OnTheFlyStream(Unseeded(), tokenizer="bytes", chunk_size=64, batch_size=1)
    with pytest.raises(defrag.DefragError, match="gives each worker other items"):
        list(DataLoader(stream, collate_fn=len, num_workers=2))
