"""The training trial, at a size that takes seconds."""

import json
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import cli, topical, write

import defrag
from defrag.documents.buffer import TIE, Field
from defrag.experiments.sampling import read_sample
from defrag.experiments.trial import model, running
from defrag.experiments.trial.arms import arms_of
from defrag.experiments.trial.model import score, steps_of
from defrag.experiments.trial.sizing import SHAPES, Size
from defrag.experiments.trial.verdict import Scores, interval, judged
from defrag.options import Settings
from defrag.plan.planner import Packer
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import load_tokenizer

SETTINGS = Settings.of(128, {})
LICENCE = " ".join(f"clause{number}" for number in range(20))


def bench_of(records, relatives, folder, monkeypatch):
    monkeypatch.setattr(running, "choose_size", lambda *_: Size(SHAPES[0], 4, 10**6, 1.0))
    fields = [Field(TIE, relatives)] if relatives else []
    reading = Tokenizing(load_tokenizer("bytes", SETTINGS.options), SETTINGS, fields)
    budget = running.Budget(1, 2, 0, "cpu", 1, False)
    return running.prepare(
        read_sample(records, reading, 9999)[0], 3.5, SETTINGS, relatives, 1, budget, folder
    )


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_model_keeps_spans_apart_on_either_path(monkeypatch):
    net, ids = model.Model(SHAPES[0]), torch.randint(400, (2, 12), generator=torch.manual_seed(0))
    places = torch.tensor([[*range(5), *range(7)], [*range(12)]])

    def losses(ids, places):
        return net(ids, places, ids.masked_fill(places == 0, -100)).flatten()

    alone = [losses(x[None], torch.arange(len(x))[None]) for x in (ids[0, :5], ids[0, 5:], ids[1])]
    assert torch.allclose(losses(ids, places), torch.cat(alone), atol=1e-5)
    assert not torch.allclose(losses(ids[:1], places[1:])[6:], alone[1][1:], atol=1e-3)
    monkeypatch.setattr(model, "_compiled", lambda function: function)
    with torch.no_grad():
        mask = model._block_mask(places)
        by_flex = net._by_flex(ids, places, ids.masked_fill(places == 0, -100), mask)
    assert torch.allclose(by_flex.flatten(), torch.cat(alone), atol=1e-5)


@pytest.mark.parametrize("relatives", [None, "topic", "links"])
def test_no_text_or_context_has_a_copy_in_training(tmp_path, monkeypatch, relatives):
    records = topical(200, words=(60, 90))
    records = [r | {"text": f"{LICENCE} {r['text']}"} for r in records]
    records = [r | {"links": [f"d{i ^ 1}"]} for i, r in enumerate(records)]
    copies = [r | {"id": f"c{i}", "text": r["text"] + " more"} for i, r in enumerate(records)]
    bench = bench_of(records + copies, relatives, tmp_path, monkeypatch)
    pieces, trained = bench.corpus.pieces, {doc % 200 for doc in bench.corpus.docs}

    def originals(tokens):
        texts = (
            b"".join(pieces[t] for t in part).decode()
            for part in np.split(tokens, np.flatnonzero(tokens == len(pieces) - 1))
        )
        return [
            i
            for text in texts
            if len(text) > 40
            for i, r in enumerate(records)
            if text[:40] in r["text"]
        ]

    assert len(trained) == 200 - 24 and len(bench.corpus) == 2 * len(trained)
    for probe in bench.probes:
        (own,), before = originals(probe.scored), originals(probe.before)
        assert trained.isdisjoint([own, *before]) and len(probe.before) + len(probe.scored) <= 128
        if probe.context in ("relative", "far relative"):
            is_linked = before[0] == own ^ 1
            assert (
                is_linked
                if relatives == "links"
                else records[before[0]]["topic"] == records[own]["topic"]
            )
        if probe.context in ("far relative", "own end"):
            assert len(probe.before) + len(probe.scored) == 128
        assert (own in before) == (probe.context == "own end")


def test_arms_get_the_same_tokens_and_each_probe_is_scored_alone(tmp_path, monkeypatch):
    bench = bench_of(topical(150), None, tmp_path, monkeypatch)
    wanted = np.sort(bench.corpus.whole().tokens)
    for arm in arms_of(SETTINGS, ["group"]):
        plan = Packer(arm.settings).plan_all(bench.corpus, 1)
        steps = list(steps_of(plan, bench.corpus, 4, 128))
        real = [s["input_ids"][: sum(s["fragment_lens"])] for step in steps for s in step]
        assert np.array_equal(np.sort(np.concatenate(real)), wanted)
        assert (next(arm.batches(iter(steps), len(steps)))["position_ids"].max() < 32) == arm.window
    net, probe = model.Model(SHAPES[0]), next(p for p in bench.probes if p.context == "relative")
    one_pair = [own for own in bench.probes if own is probe or own.context != "relative"]
    ids = torch.tensor([[*probe.before.tolist(), *probe.scored.tolist()]])
    places = torch.arange(ids.shape[1])[None]
    loss = net(ids, places, ids.masked_fill(places <= len(probe.before), -100)).sum().item()
    found = score(net, one_pair, 4, 128, "cpu")[1, 0]
    assert found == pytest.approx([loss, len(probe.scored) - 1], rel=0.01)


def test_intervals_cover_the_truth_whether_seeds_or_texts_vary():
    rng = np.random.default_rng(0)
    for by_seed, by_pair in ((1, 0.1), (0.01, 5)):
        draws = rng.normal(0, by_seed, (400, 3, 1)) + rng.normal(0, by_pair, (400, 1, 50))
        found = [interval(losses / 50, np.full(50, 1 / 50)) for losses in draws]
        assert 0.92 < np.mean([own["low"] < 0 < own["high"] for own in found]) < 0.98


@pytest.mark.parametrize(
    ("lead", "worth", "doubt"),
    [(0.1, 0.2, None), (0.001, 0.2, "interval"), (0.1, 0, "not learned")],
)
def test_a_verdict_needs_a_clear_lead_and_a_model_that_uses_context(lead, worth, doubt):
    rng, arms = np.random.default_rng(0), arms_of(SETTINGS, ["chunk"])

    def run(arm):
        losses = 3 + rng.normal(0, 0.05, (7, 40)) - (0 if arm.is_control else lead)
        losses[1] -= worth
        return np.stack([losses * 9, np.full((7, 40), 9)], -1)

    winner, too_small, lines = judged(
        Scores({a.name: [run(a) for _ in range(3)] for a in arms}), arms, ""
    )
    assert too_small == bool(doubt)
    assert doubt in lines[-1] if doubt else winner.name == "related, chunk, window"


def test_a_source_tree_gets_a_verdict_and_is_not_trained_on_twice(tmp_path):
    for record in topical(200):
        write(tmp_path / f"tree/{record['topic']}/{record['id']}.py", record["text"])
    flags = "--chunk-size 64 --minutes 0.5 --seeds 2 --attention chunk --keep-together folder"
    command = ["trial", tmp_path / "tree", *flags.split(), "--workers", 1, "-o", tmp_path / "t"]
    first = cli(*command)
    assert "5 arms with 2 seeds on the CPU" in first.stderr and "too small to tell" in first.stdout
    assert "--chunk-size 64 --strategy" in first.stdout and "Collator(attention=" in first.stdout
    runs = {path: path.stat().st_mtime_ns for path in (tmp_path / "t").glob("*.npy")}
    again = json.loads(cli(*command, "--json").stdout)
    assert again["seeds"] == 2 and len(list((tmp_path / "t").glob("*.npy"))) == 10
    assert all(path.stat().st_mtime_ns == written for path, written in runs.items())
    assert len(ElementTree.parse(again["plot"]).findall(".//{*}circle")) == 30


def test_examples_get_no_packing_that_cuts_them_and_ids_need_their_tokenizer(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "choose_size", lambda *_: Size(SHAPES[0], 8, 600, 1.0))
    how = {"chunk_size": 64, "output": tmp_path, "seeds": 2, "attention": "group", "workers": 1}
    examples = [{"prompt": r["text"], "completion": r["id"]} for r in topical(100)]
    result = defrag.trial(examples, **how)
    assert "random" not in result["winner"] and "cover prompts too" in " ".join(result["verdict"])
    with pytest.raises(defrag.DefragError, match="need their --tokenizer"):
        defrag.trial([{"input_ids": [5000, 1]}] * 9, **how)
