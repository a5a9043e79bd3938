"""These tests run the training trial and its parts at a size that takes seconds."""

import json
import pydoc
import subprocess
import sys
import time
from collections import Counter
from dataclasses import replace
from xml.etree import ElementTree

import numpy as np
import pytest
import torch
from support import GPT2, cli, tiny_model, topical, write

import defrag
from defrag.documents.buffer import CONSTRAINT, Field
from defrag.experiments.sampling import read_sample
from defrag.experiments.trial import api, runs, sizing, trainees, training, transformer
from defrag.experiments.trial.arms import list_arms
from defrag.experiments.trial.held_out import CONTEXTS
from defrag.experiments.trial.scoring import score_probes
from defrag.experiments.trial.sizing import RunSize
from defrag.experiments.trial.transformer import MODEL_SHAPES, TrialTransformer
from defrag.experiments.trial.verdict import (
    HeldOutScores,
    RunScale,
    estimate_over_seeds_and_pairs,
    judge_arms,
)
from defrag.options import ChoiceOptions, TrialOptions
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import load_tokenizer
from defrag.training import Collator

SETTINGS = Settings.from_options(128, {})
LICENCE = " ".join(f"clause{number}" for number in range(20))


def make_bench(records, relatives, folder, monkeypatch):
    """Prepare a trial of the smallest model, with enough time to train on all these records."""
    size = RunSize(MODEL_SHAPES[0], 4, 4, 10**6, 1.0)
    monkeypatch.setattr(runs, "choose_run_size", lambda *_: size)
    fields = [Field(CONSTRAINT, relatives)] if relatives else []
    reading = BlockTokenizer(load_tokenizer("bytes", SETTINGS.options), SETTINGS, fields)
    request = runs.TrialRequest(
        minutes=1,
        seeds=2,
        tokens=None,
        step_tokens=None,
        learning_rate=None,
        relatives=relatives,
        device="cpu",
        threads=1,
        progress=False,
        folder=folder,
        clock=sizing.Clock(1),
    )
    pool, _ = read_sample(records, reading, 9999)
    return runs.prepare_bench(pool, 3.5, SETTINGS, None, 1, request)


def make_batch(ids, positions):
    return {
        "input_ids": ids,
        "position_ids": positions,
        "labels": ids.masked_fill(positions == 0, -100),
    }


@pytest.fixture(scope="module")
def pretrained_folder(tmp_path_factory):
    """Return the folder of a tiny model that has GPT-2's tokenizer."""
    from transformers import AutoTokenizer

    folder = tmp_path_factory.mktemp("model")
    tiny_model("gpt2", vocab_size=50_257).save_pretrained(folder)
    AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


def test_the_model_respects_attention_boundaries():
    model = TrialTransformer(MODEL_SHAPES[0])
    ids = torch.randint(400, (2, 12), generator=torch.manual_seed(0))
    positions = torch.tensor([[*range(5), *range(7)], [*range(12)]])
    alone = [
        model(make_batch(span[None], torch.arange(len(span))[None]))[0]
        for span in (ids[0, :5], ids[0, 5:], ids[1])
    ]
    assert torch.allclose(model(make_batch(ids, positions)).flatten(), torch.cat(alone), atol=1e-5)
    leaking = model(make_batch(ids[:1], positions[1:]))[0]
    assert not torch.allclose(leaking[6:], alone[1][1:], atol=1e-3)


@pytest.mark.filterwarnings("ignore:flex_attention called without")
@torch.no_grad()  # On a CPU, FlexAttention computes no gradients.
def test_the_check_at_the_start_passes_flex_attention_and_notices_a_wrong_mask(monkeypatch):
    monkeypatch.setattr(transformer, "_compile", lambda function: function)
    with_sdpa = trainees.FromScratch(MODEL_SHAPES[0])
    with_flex = trainees.FromScratch(MODEL_SHAPES[0], flex_rows=3)
    assert trainees.compare_losses(with_flex, with_sdpa, 2, 64, "cpu") < trainees._LOSS_TOLERANCE

    build_mask = transformer._build_block_mask
    whole_rows = torch.arange(64).repeat(3, 1)
    monkeypatch.setattr(transformer, "_build_block_mask", lambda _: build_mask(whole_rows))
    assert trainees.compare_losses(with_flex, with_sdpa, 2, 64, "cpu") > trainees._LOSS_TOLERANCE


def test_a_gpu_without_triton_gets_sdpa(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "triton", None)
    assert trainees.choose_attention(MODEL_SHAPES[0], 4, 128, "cuda").flex_rows is None
    assert "Triton is not installed" in caplog.text


def test_time_on_a_paused_clock_does_not_count():
    clock = sizing.Clock(1)
    started = time.monotonic()
    with clock.paused():
        time.sleep(0.2)
    assert clock.seconds_left > 60.1 - (time.monotonic() - started)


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
        if probe.context == "retrieved":
            continue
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


def test_the_retrieved_context_has_training_documents_that_the_unscored_opening_found(
    tmp_path, monkeypatch
):
    records = topical(300, topics=30, words=(20, 30))
    for record in records:
        record["text"] = (
            f"subject{chr(97 + record['topic'] % 26)}{record['topic']}x {record['text']}"
        )
    bench = make_bench(records, None, tmp_path, monkeypatch)
    documents = bench.corpus.to_fragments()
    topic_by_opening = {
        tuple(documents.token_ids(row)[:10]): records[doc]["topic"]
        for row, doc in enumerate(bench.corpus.docs)
    }
    alone = [probe for probe in bench.probes if probe.context == "alone"]
    retrieved = [probe for probe in bench.probes if probe.context == "retrieved"]
    share_a_topic = []
    for text, probe in zip(alone, retrieved, strict=True):
        eos_positions = np.flatnonzero(probe.before == len(bench.corpus.pieces) - 1)
        second_best, best, query = np.split(probe.before, eos_positions + 1)
        assert [*query, *probe.scored] == text.scored.tolist() and 0 < len(query) <= 12
        assert tuple(second_best[:10]) in topic_by_opening
        opening = b"".join(bench.corpus.pieces[token] for token in query).decode()
        share_a_topic.append(f"{topic_by_opening[tuple(best[:10])]}x " in opening)
    assert np.mean(share_a_topic) > 0.7


def count_step_tokens(spans):
    """Return how often a step holds each token, which is named by its document and its position."""
    ranges = spans[["doc", "start", "length"]].tolist()
    return Counter((doc, start + i) for doc, start, length in ranges for i in range(length))


def test_all_arms_train_on_the_same_tokens_and_the_matched_control_on_the_same_steps(
    tmp_path, monkeypatch
):
    corpus = make_bench(topical(150, words=(10, 30)), None, tmp_path, monkeypatch).corpus
    arms = list_arms(SETTINGS.with_options(epochs=2), ["group"], has_window=True)
    wanted = np.sort(np.tile(corpus.to_fragments().tokens, 2))
    steps = {}
    for arm in arms.all:
        steps[arm.name] = arm.divide_into_steps(Packer(arm.settings).plan_all(corpus, 1), 4, seed=0)
        batches = [
            b for spans in steps[arm.name] for b in training.iter_batches(spans, corpus, 3, 128)
        ]
        real = [s["input_ids"][: sum(s["fragment_lens"])] for batch in batches for s in batch]
        assert np.array_equal(np.sort(np.concatenate(real)), wanted)

    ours = steps[arms.yours[0].name]
    matched = steps[arms.matched.name]
    assert list(map(count_step_tokens, ours)) == list(map(count_step_tokens, matched))
    assert all(len(np.unique(spans["chunk"])) <= 4 for spans in matched)
    assert not np.array_equal(ours[0]["doc"], matched[0]["doc"][: len(ours[0])])


def test_accumulating_gradients_gives_the_model_of_whole_steps(tmp_path, monkeypatch):
    bench = make_bench(topical(150), None, tmp_path, monkeypatch)
    monkeypatch.setattr(training, "autocast", lambda _: torch.autocast("cpu", enabled=False))
    (arm,) = list_arms(SETTINGS, ["group"], has_window=True).yours
    steps = arm.divide_into_steps(Packer(SETTINGS).plan_all(bench.corpus, 1), 4, seed=0)[:3]

    def train(arm, chunks_per_batch):
        model = bench.trainee.build_model(0)
        setup = replace(bench.setup, chunks_per_batch=chunks_per_batch)
        training.train(model, arm, steps, bench.corpus, setup)
        return model.embedding.weight

    whole = train(arm, 4)
    assert (train(arm, 3) - whole).abs().mean() < 1e-6
    assert (train(replace(arm, has_window=False), 4) - whole).abs().mean() > 1e-5


def test_probes_are_scored_in_isolation(tmp_path, monkeypatch):
    bench = make_bench(topical(150), None, tmp_path, monkeypatch)
    model = TrialTransformer(MODEL_SHAPES[0])
    probe = next(probe for probe in bench.probes if probe.context == "relative")
    probes = [other for other in bench.probes if other is probe or other.context != "relative"]
    ids = torch.tensor([[*probe.before.tolist(), *probe.scored.tolist()]])
    losses = model(make_batch(ids, torch.arange(ids.shape[1])[None]))
    expected = [losses[0, len(probe.before) + 1 :].sum().item(), len(probe.scored) - 1]
    assert score_probes(model, probes, 4, 128, "cpu")[1, 0] == pytest.approx(expected, rel=0.01)


def test_a_pretrained_models_token_losses_are_those_of_transformers(pretrained_folder):
    tokenizer = load_tokenizer(str(pretrained_folder), SETTINGS.options)
    model = trainees.Pretrained(str(pretrained_folder), tokenizer, 128).build_model(0)
    ids = np.arange(1000, 1020)
    sample = training.make_sample(ids, [8, 12], [0, 1], 32)
    losses = model(Collator()([sample]))[0]
    for start, end in ((0, 8), (8, 20)):
        span = torch.from_numpy(ids[None, start:end])
        expected = model.model(span, labels=span).loss
        assert losses[start] == 0 and torch.isclose(losses[start + 1 : end].mean(), expected)
    assert not losses[20:].any()


def test_a_pretrained_model_is_continued_for_several_epochs(pretrained_folder, tmp_path):
    records = topical(100, words=(8, 16))
    how = {"model": pretrained_folder, "output": tmp_path, "seeds": 2, "workers": 1}
    result = defrag.trial(
        records, chunk_size=64, tokens=700, step_tokens=128, epochs=2, attention="group", **how
    )
    names = ["random, chunk", "best-fit, document", "matched random, chunk", "related, group"]
    assert [arm["name"] for arm in result["arms"]] == names
    assert "the pretrained" in result["setup"] and "steps of 2 x 64" in result["setup"]
    random, _, matched, ours = (arm["losses"]["mean"] for arm in result["arms"])
    assert result["step_cost"]["mean"]["mean"] == pytest.approx(matched - random)
    assert result["arms"][3]["context_gain"]["mean"]["mean"] == pytest.approx(matched - ours)
    assert result["winner"] is None and result["too_small"]

    with pytest.raises(defrag.DefragError, match="reads at most 1,024 tokens"):
        defrag.trial(records, chunk_size=2048, **how)
    with pytest.raises(defrag.DefragError, match="leave out --tokenizer"):
        defrag.trial(records, chunk_size=64, tokenizer="bytes", **how)


def test_confidence_intervals_cover_the_true_mean_whether_seeds_or_texts_vary():
    rng = np.random.default_rng(0)
    for by_seed, by_pair in ((1, 0.1), (0.01, 5)):
        draws = rng.normal(0, by_seed, (400, 3, 1)) + rng.normal(0, by_pair, (400, 1, 50))
        found = [
            estimate_over_seeds_and_pairs(losses / 50, np.full(50, 1 / 50)) for losses in draws
        ]
        assert 0.92 < np.mean([own["low"] < 0 < own["high"] for own in found]) < 0.98


@pytest.mark.parametrize(
    ("lead", "related_gain", "tokens", "problem"),
    [
        (0.1, 0.2, 10**6, None),
        (0.001, 0.2, 10**6, "within its interval"),
        (0.1, 0, 10**6, "not learned"),
        (0.1, 0.2, 7519, "saw 7,519 tokens"),
        (0.1, 0.2, 20_000, "took 4 full steps"),
    ],
)
def test_a_winner_needs_a_clear_lead_and_enough_training(lead, related_gain, tokens, problem):
    rng = np.random.default_rng(0)
    arms = list_arms(SETTINGS, ["chunk"], has_window=True)
    shape = (len(CONTEXTS) + 1, 40)
    # A seed moves all arms alike, and by far more than the lead, which only pairing can then show.
    seed_effects = (-1, 0, 1)

    def run(arm, seed_effect):
        losses = 3 + seed_effect + rng.normal(0, 0.05, shape) - (lead if arm in arms.yours else 0)
        losses[1] -= related_gain
        return np.stack([losses * 9, np.full(shape, 9)], -1)

    scores = HeldOutScores({arm.name: [run(arm, e) for e in seed_effects] for arm in arms.all})
    scale = RunScale(tokens, 10_000, chunks_per_step=32, chunk_size=128, used_all_data=False)
    winner, lines = judge_arms(scores, arms, [arms.random, arms.document, *arms.yours], scale)
    if problem:
        assert winner is None and problem in lines[-1]
    else:
        assert winner.name == "related, chunk, window"
        assert "related context gains +0.10" in lines[0] or "gains +0.09" in lines[0]


def test_the_command_gives_a_verdict_on_a_source_tree_and_reuses_finished_runs(tmp_path):
    for record in topical(200):
        write(tmp_path / f"tree/{record['topic']}/{record['id']}.py", record["text"])
    flags = "--chunk-size 64 --minutes 0.2 --seeds 2 --attention chunk --keep-together folder"
    command = ["trial", tmp_path / "tree", *flags.split(), "--workers", 1, "-o", tmp_path / "t"]
    first = cli(*command)
    assert "6 arms with 2 seeds on the CPU" in first.stderr and "too small to tell" in first.stdout
    assert "cost of correlated steps" in first.stdout and "Pack with" not in first.stdout
    finished = {path: path.stat().st_mtime_ns for path in (tmp_path / "t").glob("*.npy")}
    again = json.loads(cli(*command, "--json").stdout)
    assert again["seeds"] == 2 and len(list((tmp_path / "t").glob("*.npy"))) == 12
    assert all(path.stat().st_mtime_ns == written for path, written in finished.items())
    assert len(ElementTree.parse(again["plot"]).findall(".//{*}circle")) == 48


def test_a_packing_that_cuts_examples_never_wins_and_token_ids_need_their_tokenizer(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(
        runs, "choose_run_size", lambda *_: RunSize(MODEL_SHAPES[0], 8, 8, 600, 1.0)
    )
    # The first of the arms that may be recommended wins, however small the trial is.
    monkeypatch.setattr(api, "judge_arms", lambda _, __, candidates, ___: (candidates[0], []))
    how = {"chunk_size": 64, "output": tmp_path, "seeds": 2, "attention": "group", "workers": 1}
    examples = [{"prompt": r["text"], "completion": r["id"]} for r in topical(100)]
    result = defrag.trial(examples, **how)
    assert "random" not in result["winner"] and "cover prompts too" in " ".join(result["verdict"])
    assert "--chunk-size 64 --strategy best-fit" in result["verdict"][-2]
    assert result["verdict"][-1] == 'Train with: Collator(attention="document")'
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
