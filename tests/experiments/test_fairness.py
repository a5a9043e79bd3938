"""`compare` ranks retrievers fairly, whatever their thresholds, their groups' sizes and the seed."""

import csv
import json
import statistics
from dataclasses import dataclass

import numpy as np
import pytest
from support import cli, jsonl, topical, write

import defrag
from defrag.documents.buffer import Buffer
from defrag.experiments.forecast import Forecast
from defrag.plan.spans import make_spans
from retrievers import BM25Retriever, Fragments

FIELDS = {"tokenizer": "bytes", "chunk_size": 4096, "topic_field": "topic"}


@dataclass
class Noise:
    """A retriever whose scores are random."""

    threshold: float | None = None

    def index(self, fragments):
        def search(queries, k, allowed):
            scores = np.random.default_rng(0).random((len(fragments), len(fragments)))[queries]
            ids = np.argsort(-scores, axis=1)[:, :k]
            return ids, np.take_along_axis(scores, ids, 1)

        return search


@pytest.fixture(scope="module")
def rows(records):
    """Return the figures of good, weak and random retrievers from one comparison, by name."""
    weak = {"retriever": BM25Retriever(), "buffer_size": 16, "routing": "random"}
    retrievers = {"bm25": "bm25", "weak": weak, "noise": Noise(0.0), "strict noise": Noise(0.995)}
    retrievers |= {"lenient": "bm25,threshold=0.01", "strict": BM25Retriever(threshold=0.6)}
    result = defrag.compare(records, retrievers=retrievers, **FIELDS)
    return {row["name"].removeprefix("related (").strip(")"): row for row in result["packings"]}


@pytest.mark.parametrize("name", ["noise", "strict noise"])
def test_a_random_retriever_scores_no_better_than_shuffled_groups_on_any_figure(rows, name):
    row = rows[name]
    assert row["attention"]["chunk"]["topic_mates"]["mean"] > 0.5
    for found in (row["matched"], *row["attention"].values()):
        for figure in filter(None, found["net"].values()):
            assert abs(figure["mean"]) <= 1.5 * (figure["high"] - figure["mean"]) + 1e-3
    assert row["precision_at_10"]["mean"] == pytest.approx(1 / 12, abs=0.02)
    assert rows["random"]["precision_at_10"]["mean"] == pytest.approx(1 / 12, abs=0.02)


def test_a_retrievers_threshold_does_not_change_its_rank(rows):
    same = [rows[name] for name in ("bm25", "lenient", "strict")]
    assert len({row["attention"]["group"]["related_context"] for row in same}) == 3
    assert [(row["matched"], row["rank"]) for row in same] == [(same[0]["matched"], 1)] * 3
    assert rows["weak"]["rank"] == 4 and rows["noise"]["rank"] == rows["strict noise"]["rank"] == 5
    assert same[0]["matched"]["topic_mates"]["mean"] == pytest.approx(0.75, abs=0.04)


def test_precision_and_recall_are_those_of_the_retrievers_own_search(records):
    search = BM25Retriever().index(Fragments.from_texts(record["text"] for record in records))
    nearest = search(np.arange(600), 10, None)[0]
    linked = [
        r | {"links": [f"d{nearest[i, 0]}", f"d{(i + 1) % 600}"]} for i, r in enumerate(records)
    ]
    row = defrag.compare(linked, link_field="links", **FIELDS)["packings"][-1]
    topics = np.array([record["topic"] for record in records])
    recalls = [
        len({own[0], (i + 1) % 600} & {*own}) / len({own[0], (i + 1) % 600})
        for i, own in enumerate(nearest)
    ]
    assert row["precision_at_10"]["mean"] == pytest.approx(
        (topics[nearest] == topics[:, None]).mean()
    )
    assert row["recall_at_10"]["mean"] == pytest.approx(np.mean(recalls))


def test_seeds_share_a_sample_and_widen_the_interval(records):
    each = [defrag.compare(records, sample=200, seed=seed, **FIELDS) for seed in (4, 5, 6)]
    together = defrag.compare(records, sample=200, seed=4, seeds=3, **FIELDS)
    assert len({result["tokens"] for result in each}) == 1 and together["seeds"] == [4, 5, 6]
    *own, found = (r["packings"][-1]["matched"]["net"]["topic_mates"] for r in (*each, together))
    means = [figure["mean"] for figure in own]
    assert [found["mean"], found["spread"]] == pytest.approx(
        [np.mean(means), statistics.stdev(means)]
    )
    assert found["high"] > np.mean([figure["high"] for figure in own])


def test_a_sweep_over_buffer_sizes_fills_buffers_at_random_unless_routing_is_given(records):
    sweep = {"buffer_size": [100]}
    alone, routed = (
        defrag.compare(records, sweep=sweep, **FIELDS, **o) for o in ({}, {"routing": "similar"})
    )
    precisions = [result["packings"][-1]["precision_at_10"] for result in (alone, routed)]
    assert precisions[0]["high"] < precisions[1]["low"] and "--routing" not in alone["verdict"][-1]
    assert "filled at random" in str(alone["verdict"]) and "part of the work" in str(
        routed["verdict"]
    )


def test_one_command_gives_a_narrow_table_a_csv_file_and_a_plot(tmp_path):
    corpus = write(tmp_path / "a.jsonl", jsonl(r | {"links": ["d0"]} for r in topical(150)))
    name, table, plot = "=1+1" + "x" * 80, tmp_path / "a.csv", tmp_path / "a.svg"
    flags = f"--tokenizer bytes --topic-field topic --link-field links --seeds 2 --csv {table} --plot {plot}"
    flags += (
        f" --sweep chunk-size=1024,4096 --retriever bm25,@{name[1:]}=bm25,threshold=0.5,effort=2"
    )
    *lines, last = cli("compare", corpus, *flags.split(), "--details").stdout.splitlines()
    assert max(map(len, lines)) <= 100 and last.startswith("Pack with: ")
    assert sum(line.startswith("bm25 ") and "±" in line for line in lines) == 4
    result = json.loads(cli("compare", corpus, *flags.split(), "--overwrite", "--json").stdout)
    saved = list(csv.DictReader(table.open()))
    assert [row["chunk_size"] for row in saved] == ["1024"] * 4 + ["4096"] * 4
    for row, packing in zip(saved, result["packings"], strict=True):
        assert (
            float(row["matched_net_topic_mates"])
            == packing["matched"]["net"]["topic_mates"]["mean"]
        )
        assert (row["seeds"], row["version"]) == ("[0, 1]", defrag.__version__)
    assert (
        "--threshold 0.5 --effort 2" in saved[-1]["settings"] and str(corpus) in saved[0]["inputs"]
    )
    assert plot.read_text().count("<polyline") == 2 * 4


@pytest.mark.full
def test_two_files_of_embeddings_can_be_compared(tmp_path, records):
    rng, topics = np.random.default_rng(0), [record["topic"] for record in records]
    np.save(tmp_path / "good.npy", np.eye(12)[topics] + rng.normal(0, 0.2, (600, 12)))
    np.save(tmp_path / "bad.npy", rng.normal(size=(600, 12)))
    named = [f"{name}=dense,embeddings={tmp_path / name}.npy" for name in ("bad", "good")]
    result = defrag.compare(records, retrievers=named, **FIELDS)
    assert result["winner"] == "related (good)" and "good.npy" in result["verdict"][-1]


def test_the_forecast_finds_a_related_document_among_unrelated_ones_and_says_how_far_back():
    tokens = np.random.default_rng(0).integers(5000, size=(400, 200)).astype(np.uint16)
    phrases = np.arange(200) % 16 < 4
    tokens[160, phrases] = tokens[0, phrases]
    rows = np.arange(400)
    buffer = Buffer([tokens.ravel()], 0 * rows, 200 * rows, 0 * rows + 200, rows, None)
    forecast = Forecast(buffer, np.array([160]))

    def after(docs):
        plan = make_spans(doc=np.array([*docs, 160], int), length=200)
        return forecast.predict(plan, np.arange(len(plan)) == 0)

    alone, near, far, unrelated = map(after, ([], [0], range(160), range(1, 160)))
    assert -1 <= (alone.bits - unrelated.bits).item() < 1
    assert (alone.bits - far.bits).item() > 0.5 * (alone.bits - near.bits).item() > 20
    assert (near.saved_by_distance.argmax(), far.saved_by_distance.argmax()) == (8, 15)
