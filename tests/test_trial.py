"""These tests run the training trial and its parts at a size that takes seconds."""

import json
import pydoc
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import cli, topical, write

import defrag
from defrag.documents.buffer import CONSTRAINT, Field
from defrag.experiments.sampling import read_sample
from defrag.experiments.trial import model, runs
from defrag.experiments.trial.model import MODEL_SHAPES, RunSize
from defrag.experiments.trial.runs import iter_steps, list_arms, score_probes
from defrag.experiments.trial.verdict import (
    HeldOutScores,
    estimate_over_seeds_and_pairs,
    judge_arms,
)
from defrag.options import ChoiceOptions, TrialOptions
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import load_tokenizer

SETTINGS = Settings.from_options(128, {})
LICENCE = " ".join(f"clause{number}" for number in range(20))


def make_bench(records, relatives, folder, monkeypatch):
    """Prepare a trial of the smallest model, with enough time to train on all these records."""
    monkeypatch.setattr(runs, "choose_run_size", lambda *_: RunSize(MODEL_SHAPES[0], 4, 10**6, 1.0))
    fields = [Field(CONSTRAINT, relatives)] if relatives else []
    reading = BlockTokenizer(load_tokenizer("bytes", SETTINGS.options), SETTINGS, fields)
    budget = runs.TrialBudget(
        minutes=1, seeds=2, deadline=0, device="cpu", threads=1, progress=False
    )
    pool, _ = read_sample(records, reading, 9999)
    return runs.prepare_bench(pool, 3.5, SETTINGS, relatives, 1, budget, folder)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_the_model_respects_attention_boundaries_on_the_cpu_and_with_flex_attention(monkeypatch):
    net, ids = (
        model.TrialTransformer(MODEL_SHAPES[0]),
        torch.randint(400, (2, 12), generator=torch.manual_seed(0)),
    )
    places = torch.tensor([[*range(5), *range(7)], [*range(12)]])

    def losses(ids, places):
        return net(ids, places, ids.masked_fill(places == 0, -100)).flatten()

    alone = [losses(x[None], torch.arange(len(x))[None]) for x in (ids[0, :5], ids[0, 5:], ids[1])]
    assert torch.allclose(losses(ids, places), torch.cat(alone), atol=1e-5)
    assert not torch.allclose(losses(ids[:1], places[1:])[6:], alone[1][1:], atol=1e-3)
    monkeypatch.setattr(model, "_compile", lambda function: function)
    with torch.no_grad():
        mask = model._build_block_mask(places)
        by_flex = net._compute_losses_with_flex(
            ids, places, ids.masked_fill(places == 0, -100), mask
        )
    assert torch.allclose(by_flex.flatten(), torch.cat(alone), atol=1e-5)


@pytest.mark.parametrize("relatives", [None, "topic", "links"])
def test_no_held_out_text_or_its_context_has_a_duplicate_in_the_training_corpus(
    tmp_path, monkeypatch, relatives
):
    records = topical(200, words=(60, 90))
    records = [r | {"text": f"{LICENCE} {r['text']}"} for r in records]
    records = [r | {"links": [f"d{i ^ 1}"]} for i, r in enumerate(records)]
    copies = [r | {"id": f"c{i}", "text": r["text"] + " more"} for i, r in enumerate(records)]
    bench = make_bench(records + copies, relatives, tmp_path, monkeypatch)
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


def test_all_arms_train_on_the_same_tokens_and_probes_are_scored_in_isolation(
    tmp_path, monkeypatch
):
    bench = make_bench(topical(150), None, tmp_path, monkeypatch)
    wanted = np.sort(bench.corpus.to_fragments().tokens)
    for arm in list_arms(SETTINGS, ["group"]):
        plan = Packer(arm.settings).plan_all(bench.corpus, 1)
        steps = list(iter_steps(plan, bench.corpus, 4, 128))
        real = [s["input_ids"][: sum(s["fragment_lens"])] for step in steps for s in step]
        assert np.array_equal(np.sort(np.concatenate(real)), wanted)
        assert (
            next(arm.collate(iter(steps), len(steps)))["position_ids"].max() < 32
        ) == arm.has_window
    net, probe = (
        model.TrialTransformer(MODEL_SHAPES[0]),
        next(p for p in bench.probes if p.context == "relative"),
    )
    one_pair = [own for own in bench.probes if own is probe or own.context != "relative"]
    ids = torch.tensor([[*probe.before.tolist(), *probe.scored.tolist()]])
    places = torch.arange(ids.shape[1])[None]
    loss = net(ids, places, ids.masked_fill(places <= len(probe.before), -100)).sum().item()
    found = score_probes(net, one_pair, 4, 128, "cpu")[1, 0]
    assert found == pytest.approx([loss, len(probe.scored) - 1], rel=0.01)


def test_confidence_intervals_cover_the_true_mean_whether_seeds_or_texts_vary():
    rng = np.random.default_rng(0)
    for by_seed, by_pair in ((1, 0.1), (0.01, 5)):
        draws = rng.normal(0, by_seed, (400, 3, 1)) + rng.normal(0, by_pair, (400, 1, 50))
        found = [
            estimate_over_seeds_and_pairs(losses / 50, np.full(50, 1 / 50)) for losses in draws
        ]
        assert 0.92 < np.mean([own["low"] < 0 < own["high"] for own in found]) < 0.98


@pytest.mark.parametrize(
    ("lead", "related_gain", "problem"),
    [(0.1, 0.2, None), (0.001, 0.2, "interval"), (0.1, 0, "not learned")],
)
def test_a_verdict_needs_a_clear_lead_and_a_model_that_uses_context(lead, related_gain, problem):
    rng, arms = np.random.default_rng(0), list_arms(SETTINGS, ["chunk"])

    def run(arm):
        losses = 3 + rng.normal(0, 0.05, (7, 40)) - (0 if arm.is_control else lead)
        losses[1] -= related_gain
        return np.stack([losses * 9, np.full((7, 40), 9)], -1)

    winner, too_small, lines = judge_arms(
        HeldOutScores({a.name: [run(a) for _ in range(3)] for a in arms}), arms, ""
    )
    assert too_small == bool(problem)
    assert problem in lines[-1] if problem else winner.name == "related, chunk, window"


def test_the_command_gives_a_verdict_on_a_source_tree_and_reuses_finished_runs(tmp_path):
    for record in topical(200):
        write(tmp_path / f"tree/{record['topic']}/{record['id']}.py", record["text"])
    flags = "--chunk-size 64 --minutes 0.5 --seeds 2 --attention chunk --keep-together folder"
    command = ["trial", tmp_path / "tree", *flags.split(), "--workers", 1, "-o", tmp_path / "t"]
    first = cli(*command)
    assert "5 arms with 2 seeds on the CPU" in first.stderr and "too small to tell" in first.stdout
    assert "--chunk-size 64 --strategy" in first.stdout and "Collator(attention=" in first.stdout
    finished = {path: path.stat().st_mtime_ns for path in (tmp_path / "t").glob("*.npy")}
    again = json.loads(cli(*command, "--json").stdout)
    assert again["seeds"] == 2 and len(list((tmp_path / "t").glob("*.npy"))) == 10
    assert all(path.stat().st_mtime_ns == written for path, written in finished.items())
    assert len(ElementTree.parse(again["plot"]).findall(".//{*}circle")) == 30


def test_a_packing_that_cuts_examples_never_wins_and_token_ids_need_their_tokenizer(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(runs, "choose_run_size", lambda *_: RunSize(MODEL_SHAPES[0], 8, 600, 1.0))
    how = {"chunk_size": 64, "output": tmp_path, "seeds": 2, "attention": "group", "workers": 1}
    examples = [{"prompt": r["text"], "completion": r["id"]} for r in topical(100)]
    result = defrag.trial(examples, **how)
    assert "random" not in result["winner"] and "cover prompts too" in " ".join(result["verdict"])
    with pytest.raises(defrag.DefragError, match="need their --tokenizer"):
        defrag.trial([{"input_ids": [5000, 1]}] * 9, **how)


def test_help_lists_only_the_options_that_a_trial_accepts():
    shown = pydoc.render_doc(defrag.trial, renderer=pydoc.plaintext)
    assert all(f" {name} (" in shown for name in TrialOptions.__annotations__)
    assert not any(f" {name} (" in shown for name in ChoiceOptions.__annotations__)
    with pytest.raises(defrag.DefragError, match="--dedupe needs `pack`"):
        defrag.trial(["text"], chunk_size=64, dedupe="exact")


def test_the_result_types_can_be_imported_without_importing_torch():
    code = (
        "import sys; from defrag.experiments.trial.api import ArmResult, Trial; "
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


def test_a_tokenizers_release_without_trainers_stops_the_trial_with_advice(monkeypatch, tmp_path):
    monkeypatch.setitem(sys.modules, "tokenizers.trainers", None)
    with pytest.raises(defrag.DefragError, match="pip install 'tokenizers<1'"):
        defrag.trial(["a text"], chunk_size=128, output=tmp_path)
