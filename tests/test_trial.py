"""The training trial, at a size that takes seconds."""

import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import jsonl, topical, write

from defrag.training import PackedDataset

EVAL = Path(__file__).parents[1] / "eval"
sys.path.append(str(EVAL))

from trial import data, model, tables  # noqa: E402
from trial.arms import Arm  # noqa: E402
from trial.presets import PRESETS  # noqa: E402

TINY = PRESETS["small"]._replace(vocabulary=400, chunk_size=128, width=16)


@pytest.mark.parametrize("attend", [model.by_span, model.by_mask])
def test_the_model_keeps_spans_apart(monkeypatch, attend):
    monkeypatch.setattr(model, "by_span", attend)
    net, ids = model.Model(TINY), torch.randint(400, (2, 12), generator=torch.manual_seed(0))
    places = torch.tensor([[*range(5), *range(7)], [*range(12)]])

    def losses(ids, places):
        return net(ids, places, ids.masked_fill(places == 0, -100))

    alone = [losses(x[None], torch.arange(len(x))[None]) for x in (ids[0, :5], ids[0, 5:], ids[1])]
    assert torch.allclose(losses(ids, places), torch.cat(alone), atol=1e-5)
    assert not torch.allclose(losses(ids[:1], places[1:])[5:], alone[1], atol=1e-3)


@pytest.mark.parametrize("linked", [True, False])
def test_held_out_documents_are_not_trained_on_and_follow_their_relatives(tmp_path, linked):
    rows = topical(300, words=(5, 9))
    for i, row in enumerate(rows):
        row["links"] = [f"d{(i + 1) % 300}", "elsewhere"] * linked
    found = data.prepare(write(tmp_path / "a.jsonl", jsonl(rows)), TINY, "links", tmp_path)
    trained = {(*row["input_ids"][:31], 0): int(row["id"][1:]) for row in found.training}
    assert found.by_links == linked and len(found.held_out) == 18 == 300 - len(trained)
    assert not trained.keys() & {(*ids, 0) for ids in found.held_out}
    relatives = [trained[tuple(ids)] for ids in found.contexts["relative"]]
    assert not linked or {(i - 1) % 300 for i in relatives} == {*range(300)} - {*trained.values()}


def test_recipes_change_what_is_seen_and_no_token(pack, records):
    def batch(name, progress=0.0):
        arm = Arm(name)
        samples = list(PackedDataset(pack(records, 2048, **arm.options)))
        found = arm.collate(samples, progress, np.random.default_rng(0))
        return found, max(np.bincount(sample["fragment_groups"]).max() for sample in samples)

    (plain, largest), (turned, _) = batch("related:group"), batch("related:group,reverse=1")
    assert largest > 2 == batch("related:group,most=2")[1]
    assert torch.equal(plain["position_ids"], turned["position_ids"])
    assert torch.equal(plain["input_ids"].sort()[0], turned["input_ids"].sort()[0])
    assert not torch.equal(plain["input_ids"], turned["input_ids"])
    names = ("related:chunk", "related:document+chunk", "related:document")
    chunk, mixed, document = (batch(name)[0]["position_ids"].sum() for name in names)
    assert chunk > mixed > document == batch("related:chunk>document", 0.6)[0]["position_ids"].sum()


def test_intervals_cover_the_truth_whether_seeds_or_documents_vary():
    rng = np.random.default_rng(0)
    for by_seed, by_document in ((1, 0.1), (0.01, 5)):
        draws = rng.normal(0, by_seed, (400, 3, 1)) + rng.normal(0, by_document, (400, 1, 50))
        found = np.array([tables.interval(sums, np.ones(50)) for sums in draws])
        assert 0.92 < np.mean(abs(found[:, 0]) < found[:, 1]) < 0.98


def test_the_large_preset_runs_at_a_reduced_size_and_only_once(corpus, tmp_path):
    sizes = "--documents 100 --opening 200 --vocabulary 300 --chunk-size 256 --layers 1 --width 24"
    command = [sys.executable, EVAL / "train_trial.py", corpus, "--preset", "large", *sizes.split()]
    first, second = (
        subprocess.run(
            [*command, "--arms", *arms], cwd=tmp_path, capture_output=True, text=True, check=True
        )
        for arms in ([], ["related:group,retriever=rank-bm25"])
    )
    assert (first.stderr.count("trained in"), second.stderr.count("trained in")) == (6, 3)
    assert "nearest BM25 neighbour" in first.stdout and "rank-bm25" in second.stdout
    assert set(first.stdout.splitlines()) < set(second.stdout.splitlines())
