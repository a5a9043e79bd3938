"""These tests pack several passes over a corpus, and follow them through the later commands."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest
from support import STRATEGIES, byte_ids, load, packer, topical

import defrag
from defrag import DefragError
from defrag.experiments.sampling import read_sample
from defrag.folder import recurrence
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import load_tokenizer

RECORDS = topical(600, topics=20, words=(15, 40))
TOKENS = byte_ids(record["text"] for record in RECORDS)


def read_passes(folder):
    """Return, for each pass, the tokens of each of its documents."""
    chunks, spans = load(folder)
    passes = {}
    for span in sorted(spans, key=lambda span: span["start"]):
        tokens = passes.setdefault(span["repeat"], {}).setdefault(span["doc"], [])
        assert span["start"] == len(tokens)
        tokens += chunks[span["chunk"], span["offset"] :][: span["length"]].tolist()
    return passes


def list_chunk_passes(folder):
    """Return the pass of each chunk's first span, in the stored order."""
    return [span["repeat"] for span in load(folder)[1] if span["offset"] == 0]


def list_pairs(folder, repeat):
    """Return the pairs of documents that share a group in one pass."""
    spans = [span for span in load(folder)[1] if span["repeat"] == repeat]
    pairs = set()
    for _, group in itertools.groupby(spans, lambda span: (span["chunk"], span["group"])):
        pairs.update(itertools.combinations(sorted({span["doc"] for span in group}), 2))
    return pairs


def share_recurring(earlier, later):
    return len(earlier & later) / len(later)


@pytest.fixture(scope="module")
def three_epochs(tmp_path_factory):
    output = tmp_path_factory.mktemp("epochs") / "packed"
    defrag.pack(RECORDS, output, tokenizer="bytes", chunk_size=2048, epochs=3)
    return output


@pytest.mark.parametrize("strategy", STRATEGIES)
def test_each_epoch_has_every_document_once_and_follows_the_last(pack, strategy):
    folder = pack(RECORDS[:200], 1024, epochs=3, strategy=strategy, buffer_size=70)
    assert read_passes(folder) == {epoch: dict(enumerate(TOKENS[:200])) for epoch in range(3)}
    passes = list_chunk_passes(folder)
    assert passes == sorted(passes)
    manifest = json.loads((folder.path / "manifest.json").read_text())
    assert manifest["section_chunks"] == np.bincount(passes).tolist()
    assert defrag.verify(folder, RECORDS[:200])["tokens"] == 3 * sum(map(len, TOKENS[:200]))


def test_later_epochs_have_other_neighbours_than_another_seed_gives(three_epochs, pack):
    first, second, third = (list_pairs(three_epochs, epoch) for epoch in range(3))
    assert first == list_pairs(pack(RECORDS, 2048), 0)
    by_seed = share_recurring(first, list_pairs(pack(RECORDS, 2048, seed=1), 0))
    for earlier, later in ((first, second), (first, third), (second, third)):
        assert share_recurring(earlier, later) < min(0.45, 0.75 * by_seed)
        assert np.mean([RECORDS[a]["topic"] == RECORDS[b]["topic"] for a, b in later]) > 0.9


@pytest.mark.parametrize(
    "options", [{}, {"strategy": "path"}, {"routing": "random", "buffer_size": 150}]
)
def test_the_passes_of_a_mix_have_other_neighbours(pack, options):
    folder = pack(RECORDS, 2048, budget=2 * sum(map(len, TOKENS)), max_repeats=2, **options)
    assert share_recurring(list_pairs(folder, 0), list_pairs(folder, 1)) < 0.5
    assert list_chunk_passes(folder) != sorted(list_chunk_passes(folder))


def test_the_report_gives_the_share_of_pairs_that_recur(three_epochs, pack, monkeypatch):
    first, second, third = (list_pairs(three_epochs, epoch) for epoch in range(3))
    recurrences = len(first & second) + len(first & third) + len(second & third)
    met_before = len(first & second) + len((first | second) & third)
    expected = {
        "between_two_passes": recurrences / (len(second) + 2 * len(third)),
        "in_any_earlier_pass": met_before / (len(second) + len(third)),
    }
    report = defrag.PackedFolder(three_epochs).report()
    assert report["recurring_pairs"] == pytest.approx(expected)

    monkeypatch.setattr(recurrence, "_MAX_PAIRS", 8000)
    sampled = pack(RECORDS, 2048, epochs=3, workers=1).report()["recurring_pairs"]
    assert sampled != report["recurring_pairs"] and sampled == pytest.approx(expected, abs=0.05)


def test_sets_stay_together_and_the_validation_folder_has_one_pass(pack):
    records = [record | {"repo": number // 3} for number, record in enumerate(RECORDS)]
    folder = pack(records, 2048, epochs=3, keep_together="repo", validation="10%")
    groups = {}
    for span in load(folder)[1]:
        groups.setdefault((span["repeat"], span["doc"] // 3), set()).add(
            (span["chunk"], span["group"])
        )
    assert {len(places) for places in groups.values()} == {1}
    assert set(read_passes(folder)) == {0, 1, 2}
    assert set(read_passes(f"{folder.path}-valid")) == {0}


def test_each_epoch_has_the_whole_mix_and_the_dry_run_counts_them(pack):
    options = {"budget": int(1.5 * sum(map(len, TOKENS))), "max_repeats": 2}
    one_epoch = Counter(span["doc"] for span in load(pack(RECORDS, 2048, **options))[1])
    folder = pack(RECORDS, 2048, epochs=2, **options)
    for copy in (folder, pack(folder, 1024)):
        spans = load(copy)[1]
        for epoch in (0, 1):
            assert (
                Counter(span["doc"] for span in spans if span["repeat"] % 2 == epoch) == one_epoch
            )
        epochs = [repeat % 2 for repeat in list_chunk_passes(copy)]
        assert epochs == sorted(epochs)
    estimate = defrag.estimate(RECORDS, tokenizer="bytes", chunk_size=2048, epochs=2, **options)
    assert estimate["tokens"] == folder.report()["ledger"]["tokens_placed"]
    with pytest.raises(DefragError, match="Lower --epochs or --max-repeats"):
        pack(RECORDS, epochs=200, **options)


@pytest.mark.parametrize("drop_last", [False, True])
def test_exact_epochs_pad_at_most_one_chunk(pack, drop_last):
    folder = pack(RECORDS[:200], 1024, epochs=4, exact=True, drop_last=drop_last)
    loads = Counter()
    for span in load(folder)[1]:
        loads[span["chunk"]] += span["length"]
    assert sum(load < 1024 for load in loads.values()) == (0 if drop_last else 1)
    assert defrag.verify(folder)["tokens"] == loads.total()


def test_a_repack_keeps_the_number_of_epochs_unless_it_is_given(three_epochs, pack):
    assert np.array_equal(load(pack(three_epochs, 2048))[0], load(three_epochs)[0])
    for epochs in (1, 2):
        passes = read_passes(pack(three_epochs, 1024, epochs=epochs))
        assert passes == {epoch: dict(enumerate(TOKENS)) for epoch in range(epochs)}
    smaller = pack(three_epochs, 1024, budget=20_000).report()["ledger"]
    assert smaller["tokens_placed"] == pytest.approx(3 * 20_000, rel=0.02)
    with pytest.raises(DefragError, match="Say with --epochs"):
        pack([three_epochs, pack(topical(20, seed=1)).path])


def test_shuffling_blending_and_removing_keep_the_epochs_in_order(three_epochs, pack, tmp_path):
    shuffled = defrag.shuffle(three_epochs, tmp_path / "shuffled", seed=4)
    defrag.remove(shuffled, tmp_path / "less", docs=[7])
    assert list_chunk_passes(tmp_path / "less") == list_chunk_passes(three_epochs)
    assert [7 in documents for documents in read_passes(tmp_path / "less").values()] == [False] * 3

    other = pack(topical(100, seed=1), 2048, epochs=2)
    defrag.shuffle([three_epochs, other], tmp_path / "blend")
    defrag.shuffle(tmp_path / "blend", tmp_path / "again", seed=9)
    for source in (0, 1):
        passes = [s["repeat"] for s in load(tmp_path / "again")[1] if s["source"] == source]
        assert passes == sorted(passes)


def test_planning_in_memory_gives_the_same_epochs_as_pack(pack):
    in_memory = packer(1024, epochs=2, buffer_size=200)
    settings = in_memory.settings
    reading = BlockTokenizer(load_tokenizer("bytes", settings.options), settings, [])
    plan = in_memory.plan_all(read_sample(RECORDS, reading, len(RECORDS)).buffer, 1)
    spans = load(pack(RECORDS, 1024, epochs=2, buffer_size=200))[1]
    expected = [(span["chunk"], span["doc"], span["repeat"]) for span in spans]
    assert plan[["chunk", "doc", "repeat"]].tolist() == expected


def test_a_repack_restores_the_uses_that_drop_last_has_cut_short(pack):
    options = {"epochs": 2, "budget": 3 * sum(map(len, TOKENS[:60])), "max_repeats": 3}
    folder = pack(RECORDS[:60], 4096, exact=True, drop_last=True, **options)
    before = count_uses(folder)
    assert any(4 < uses < 5.5 for uses in before.values())
    after = count_uses(pack(folder, 2048))
    assert all(after[doc] == 6 for doc, uses in before.items() if uses > 4)


def count_uses(folder):
    """Return how many times the folder holds each document. A part counts as a fraction."""
    tokens = Counter()
    for span in load(folder)[1]:
        tokens[span["doc"]] += span["length"]
    return {doc: count / len(TOKENS[doc]) for doc, count in tokens.items()}


def test_a_budget_of_an_export_takes_whole_epochs_first(three_epochs, tmp_path):
    chunks = load(three_epochs)[0]
    passes = np.array(list_chunk_passes(three_epochs))
    first_epoch = chunks[passes == 0]
    defrag.export(
        three_epochs, tmp_path / "x", format="bin", budget=f"{len(first_epoch) + 5}chunks"
    )
    written = np.fromfile(tmp_path / "x.bin", np.uint16).reshape(-1, 2048)
    assert np.array_equal(written[:-5], first_epoch)
    assert set(map(bytes, written[-5:])) < set(map(bytes, chunks[passes == 1]))


@pytest.mark.full
def test_balancing_mixes_two_epochs_only_in_the_step_at_their_border(three_epochs):
    from defrag.training import PackedStream

    passes = np.array(list_chunk_passes(three_epochs))
    stream = PackedStream(three_epochs, batch_size=5, seed=5, balance=True)
    served = [sample["chunk"] for sample in stream][: len(passes)]
    assert sorted(served) == list(range(len(passes)))
    for first in range(0, len(passes), 5):
        step = slice(first, first + 5)
        assert sorted(passes[served[step]]) == passes[step].tolist()


def test_an_export_keeps_the_order_and_says_what_a_trainer_may_do_to_it(three_epochs, tmp_path):
    result = defrag.export(three_epochs, tmp_path / "flat", format="bin")
    assert any("mixes the epochs" in note for note in result["notes"])
    assert np.array_equal(
        np.fromfile(tmp_path / "flat.bin", np.uint16), load(three_epochs)[0].ravel()
    )


@pytest.mark.full
@pytest.mark.parametrize("chunk_size", [2048, 512])
def test_the_datasets_serve_the_epochs_in_order_under_any_seed(three_epochs, chunk_size, caplog):
    from defrag.training import PackedDataset, PackedStream

    passes = list_chunk_passes(three_epochs)
    dataset = PackedDataset(three_epochs, seed=3, chunk_size=chunk_size)
    stream = PackedStream(three_epochs, batch_size=1, chunk_size=chunk_size)
    stream.set_epoch(2)
    for samples in ([dataset[index] for index in range(len(dataset))], list(stream)):
        chunks = [sample["chunk"] for sample in samples]
        assert chunks != sorted(chunks)
        assert [passes[chunk] for chunk in chunks] == np.repeat(passes, 2048 // chunk_size).tolist()
        served = np.concatenate([sample["input_ids"] for sample in samples])
        assert np.array_equal(np.sort(served), np.sort(load(three_epochs)[0].ravel()))

    assert "are mixed" not in caplog.text
    shuffled_by_sampler = PackedDataset(three_epochs)
    for index in np.random.default_rng(0).permutation(len(passes)):
        shuffled_by_sampler[index]
    assert "the epochs of --epochs are mixed" in caplog.text


@pytest.mark.full
def test_the_epochs_of_a_stream_have_other_neighbours(pack):
    from defrag.training import OnTheFlyStream

    stream = OnTheFlyStream(RECORDS, tokenizer="bytes", chunk_size=2048, batch_size=1)
    number_of = {tuple(tokens): number for number, tokens in enumerate(TOKENS)}
    pairs = []
    for epoch in range(3):
        stream.set_epoch(epoch)
        pairs.append(set())
        for sample in stream:
            texts = np.split(np.asarray(sample["input_ids"]), np.cumsum(sample["fragment_lens"]))
            docs = [number_of[tuple(text.tolist())] for text in texts[:-1]]
            members = sorted(zip(docs, sample["fragment_groups"], strict=True))
            for (a, group), (b, other_group) in itertools.combinations(members, 2):
                if group == other_group:
                    pairs[-1].add((a, b))
    for earlier, later in itertools.combinations(pairs, 2):
        assert share_recurring(earlier, later) < 0.45
    with pytest.raises(DefragError, match="--epochs has no effect in a stream"):
        OnTheFlyStream(RECORDS, tokenizer="bytes", chunk_size=2048, batch_size=1, epochs=2)
