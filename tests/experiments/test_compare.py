"""`compare` reports figures that agree with slow, direct computations, and a verdict to match."""

import json
import math
import shlex
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
import torch
from support import TEXTS, byte_ids, cli, jsonl, load, members, tiny_model, write

import defrag
from defrag.experiments.measures import fit_zipf_coefficient
from defrag.experiments.verdict import choose_winner
from retrievers import BM25Retriever
from retrievers.dense import SentenceEncoder

DISTILGPT2 = "distilbert/distilgpt2"


def compare(inputs, chunk_size=2048, tokenizer="bytes", **options):
    return defrag.compare(inputs, tokenizer=tokenizer, chunk_size=chunk_size, **options)


def in_chunks(packing, figure):
    """Return the mean of one of a packing's figures under chunk attention."""
    return packing["attention"]["chunk"][figure]["mean"]


def cache_bits(chunks):
    """Return the cache model's bits a token on these lists of tokens, computed with plain counters."""
    background = Counter(token for chunk in chunks for token in chunk)
    size, bits = background.total(), 0
    for chunk in chunks:
        tokens, contexts, pairs = Counter(), Counter(), Counter()
        for position, pair in enumerate(zip([None, *chunk], chunk, strict=False)):
            unigram = (tokens[pair[1]] + 2000 * background[pair[1]] / size) / (position + 2000)
            bits -= math.log2((pairs[pair] + 4 * unigram) / (contexts[pair[0]] + 4))
            tokens[pair[1]] += 1
            contexts[pair[0]] += 1
            pairs[pair] += 1
    return bits / size


def test_figures_are_those_of_the_folder_that_pack_writes(records, packed):
    rows = [
        {**record, "links": [f"d{(i * 7 + 1) % 600}", "elsewhere"]}
        for i, record in enumerate(records)
    ]
    fields = {"topic_field": "topic", "link_field": "links", "with_links": True}
    result = compare(rows, strategies=["related", "path"], **fields)
    assert [row["name"] for row in result["packings"]] == [
        "random",
        "best-fit",
        "related (bm25)",
        "path (bm25)",
        "related (bm25) with links",
        "path (bm25) with links",
    ]
    random, _, related, *_ = result["packings"]

    (chunks, spans), together = load(packed.path), members(packed.path)
    loads = np.bincount([s["chunk"] for s in spans], [s["length"] for s in spans]).astype(int)
    ours = [chunk[:n].tolist() for chunk, n in zip(chunks, loads, strict=True)]
    documents = byte_ids(record["text"] for record in records)
    stream = [
        token for doc in np.random.RandomState(0).permutation(600) for token in documents[doc]
    ]
    baseline = cache_bits([stream[i : i + 2048] for i in range(0, len(stream), 2048)])
    assert (
        in_chunks(related, "cache_gain") == pytest.approx(baseline - cache_bits(ours))
        and in_chunks(random, "cache_gain") == 0
    )
    mated = [
        sum(records[o]["topic"] == records[d]["topic"] for o in docs) > 1
        for docs in together
        for d in docs
    ]
    assert in_chunks(related, "topic_mates") == pytest.approx(np.mean(mated))
    assert in_chunks(related, "link_mates") == pytest.approx(
        np.mean([(d * 7 + 1) % 600 in docs for docs in together for d in docs])
    )
    assert related["diversity_within"] == pytest.approx(
        np.mean([len(set(pairwise(c))) / (len(c) - 1) for c in ours])
    )
    assert related["fill"] == packed.report()["packed"]["fill"]
    assert result["verdict"][0].startswith("The best configuration is ") and not result["sampled"]


def test_near_duplicate_rate_counts_the_later_copies():
    rows = compare(["one and the same text"] * 10, 110, strategies=[])["packings"]
    assert [row["near_duplicate_rate"] for row in rows] == [0.8, 0.8]


def test_the_zipf_coefficient_of_inverse_square_counts_is_2():
    assert fit_zipf_coefficient(np.repeat(np.arange(4), [144, 36, 16, 9])) == pytest.approx(2)


def test_a_sample_is_bounded_uniform_and_mentioned_in_the_verdict(tmp_path):
    for i in range(20):
        (tmp_path / f"{i:02d}.jsonl").write_text((json.dumps({"text": "x" * (i + 1)}) + "\n") * 100)
    result = json.loads(
        cli(
            "compare",
            tmp_path,
            "--tokenizer",
            "bytes",
            "--chunk-size",
            64,
            "--sample",
            300,
            "--json",
        ).stdout
    )
    assert (result["documents"], result["records"]) == (300, 2000)
    assert result["tokens"] / 300 == pytest.approx(11.5, abs=1)
    assert any("understates" in line for line in result["verdict"])


def test_the_command_prints_one_table_and_more_with_details(tmp_path, records):
    corpus = write(tmp_path / "a.jsonl", jsonl(records[:100]))
    arguments = "compare", corpus, "--tokenizer", "bytes", "--chunk-size", 2048
    brief, detailed = cli(*arguments).stdout, cli(*arguments, "--details").stdout
    assert brief.count("\nconfiguration ") == 1 < detailed.count("\nconfiguration ")
    main_table, hint, _ = brief.partition("\n  Pass --details to see")
    assert hint and hint not in detailed and detailed.startswith(main_table)
    for printed in (brief, detailed):
        assert "\nVerdict:\n" in printed
        assert printed.splitlines()[-1].startswith(f"Pack with: defrag pack {corpus} -o packed --")


def test_the_verdict_says_when_nothing_helps():
    noise = np.random.default_rng(0).integers(97, 123, (300, 128)).tolist()
    assert "No configuration beats the baselines" in compare(noise, 516)["verdict"][0]


def test_context_gain_is_the_models_loss_and_separates_copied_tokens():
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = (
        TEXTS[:2]
        + TEXTS[4:5]
        + [
            "Quokkas nibble saltbush on Rottnest before the ferry docks.",
            "Ptolemy's epicycles baffled the astronomers of Samarkand.",
            "Kombucha ferments in jars under a rubbery pellicle.",
        ]
    )
    texts += ["Notes on it follow. " + text[: len(text) * 2 // 3] for text in texts]
    result = compare(
        texts, 40, DISTILGPT2, model=DISTILGPT2, model_documents=12, attention=["group", "document"]
    )
    rows = {(row["name"], row["attention"]): row for row in result["context_gain"]["rows"]}
    group, alone = rows["related (bm25)", "group"], rows["each document alone", "document"]
    assert (
        0 < group["over_alone"]["low"] < group["over_alone"]["mean"] < group["over_alone"]["high"]
    )
    assert group["over_alone"]["mean"] == pytest.approx(alone["loss"] - group["loss"])
    parts = [group[key]["mean"] for key in ("over_alone_copied", "over_alone_not_copied")]
    assert sum(parts) == pytest.approx(group["over_alone"]["mean"]) and parts[0] > parts[1]
    assert rows["related (bm25)", "document"]["over_alone"] == {"mean": 0, "low": 0, "high": 0}
    assert "best configuration is related (bm25). Its context gain is" in result["verdict"][0]
    # Among so few documents random packing meets copies too, so set that interval both ways.
    for low in (0.01, -0.01):
        group["over_random"]["low"] = low
        assert any("ahead of random" in line for line in choose_winner(result)[1]) == (low < 0)
    group["over_alone"]["low"] = -0.01
    assert (
        choose_winner(result)[0] == "best-fit" and "no context gain" in choose_winner(result)[1][0]
    )

    model = AutoModelForCausalLM.from_pretrained(DISTILGPT2)
    tokenizer = AutoTokenizer.from_pretrained(DISTILGPT2)
    whole = compare(texts[:3], 512, DISTILGPT2, model=model, attention=["document"])
    ids = [torch.tensor([[*tokenizer.encode(text), 50256]]) for text in texts[:3]]
    expected = np.average(
        [model(x, labels=x).loss.item() for x in ids], weights=[x.numel() - 1 for x in ids]
    )
    assert whole["context_gain"]["rows"][1]["loss"] == pytest.approx(expected, rel=1e-4)
    assert "group" in {row["attention"] for row in whole["context_gain"]["rows"]}


@pytest.mark.parametrize(
    ("chunk_size", "tokenizer", "message"),
    [(2048, DISTILGPT2, "at most 1024"), (64, "bytes", "another vocabulary")],
)
def test_a_model_that_does_not_fit_is_refused(chunk_size, tokenizer, message):
    with pytest.raises(defrag.DefragError, match=message):
        compare(["a", "b"], chunk_size, tokenizer, model=DISTILGPT2)


@pytest.mark.parametrize("mask", [False, True])
def test_the_isolation_check_refuses_only_a_model_that_attends_across_boundaries(mask):
    defrag.check_isolation(tiny_model("llama"), mask=mask)
    defrag.check_isolation(tiny_model("gpt2", attn_implementation="eager"), mask=mask)
    with pytest.raises(defrag.DefragError, match="BloomForCausalLM does not"):
        defrag.check_isolation(tiny_model("bloom"), mask=mask)


def test_the_random_baseline_obeys_the_within_option(pack, records):
    random, *_, related = compare(records, within="topic", topic_field="topic")["packings"]
    assert random["chunks"] == len(pack(records, 2048, strategy="random", within="topic"))
    assert in_chunks(random, "topic_mates") == 1 and random["padding"] > 2048
    assert related["fill"] == pack(records, 2048, within="topic").report()["packed"]["fill"]


def test_each_attention_mode_has_its_own_figures(records, packed):
    result = compare(records, topic_field="topic")
    seen, documents = result["packings"][-1]["attention"], byte_ids(r["text"] for r in records)
    groups = members(packed.path, "chunk", "group")
    bits = cache_bits([[token for doc in docs for token in documents[doc]] for docs in groups])
    gain = seen["group"]["cache_gain_over_alone"]
    assert gain["low"] < gain["mean"] == pytest.approx(cache_bits(documents) - bits)
    mated = [
        sum(records[o]["topic"] == records[d]["topic"] for o in g) > 1 for g in groups for d in g
    ]
    assert seen["group"]["topic_mates"]["mean"] == pytest.approx(np.mean(mated))
    assert seen["group"]["related_context"] == packed.report()["packed"]["related_context"]
    assert seen["document"]["cache_gain_over_alone"]["high"] == pytest.approx(0, abs=1e-9)
    assert result["packings"][0]["attention"]["chunk"]["related_context"] == 0
    for context in packed.report()["context"]:
        assert context.items() <= seen[context["attention"]].items()


def test_the_verdict_ends_with_flags_that_make_pack_write_the_winner(corpus, tmp_path):
    hidden = compare(corpus, threshold=0.99)
    matched = hidden["packings"][-1]["matched"]["threshold"]
    assert (
        hidden["winner"] == "related (bm25)"
        and f"--threshold {matched:.2f}"[:-1] in hidden["verdict"][-1]
    )
    options = {
        "strategies": ["chain", "related"],
        "exclude": ["it's $(odd)"],
        "bos": True,
        "fill": 0.9,
    }
    result = compare(corpus, topic_field="topic", **options)
    assert (
        f"best configuration is {result['winner']}. Its same-topic rate is" in result["verdict"][0]
    )
    flags = shlex.split(result["verdict"][-1].removeprefix("Pack with: "))
    report = json.loads(cli("pack", corpus, "-o", tmp_path / "out", "--json", *flags).stdout)
    (row,) = (row for row in result["packings"] if row["name"] == result["winner"])
    assert "it's $(odd)" in flags and report["packed"]["fill"] == row["fill"]
    assert report["packed"]["related_context"] == row["attention"]["group"]["related_context"]


@pytest.mark.parametrize("sizes", [[30, 400, 4000], [30, 100]])
def test_a_sweep_never_advises_smaller_buffers_than_the_default(records, sizes):
    result = compare(records, sample=200, sweep={"buffer_size": sizes})
    assert result["winner"].startswith("related") and "--buffer-size" not in result["verdict"][-1]
    assert any("leave out --buffer-size" in line for line in result["verdict"])


def test_each_timed_configuration_computes_its_own_embeddings(monkeypatch):
    embedded, real = Counter(), SentenceEncoder._encode
    monkeypatch.setattr(
        SentenceEncoder,
        "_encode",
        lambda self, texts, n: embedded.update(texts) or real(self, texts, n),
    )
    texts = [f"The number is {i}." for i in range(140)]  # the warm-up does not reach the last
    compare(texts, retrievers=["dense", "hybrid"])
    assert embedded[texts[-1]] == 2


def test_a_fixed_and_a_calibrated_threshold_are_separate_configurations(records):
    rows = compare(records, retrievers=[BM25Retriever(), BM25Retriever(threshold=0.3)])["packings"]
    assert ["threshold" in row["name"] for row in rows[2:]] == [False, True]


def test_for_fine_tuning_data_the_verdict_is_best_fit(records):
    result = compare([{"prompt": r["id"], "completion": r["text"]} for r in records])
    assert result["winner"] == "best-fit" and "sees only itself" in result["verdict"][0]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"keep_field": "topic"}, "compare has no option 'keep_field'"),
        ({"pad_id": 0}, "compare has no option 'pad_id'"),
        ({"strategies": ["pad"], "threshold": 0.5}, "--threshold has no effect on any"),
        ({"strategies": ["path"], "fill": 0.9}, "--fill has no effect on any"),
        ({"embedding_tokens": 32}, "--embedding-tokens has no effect without"),
        ({"retrievers": "a=bm25,treshold=0.2"}, "did you mean 'threshold'"),
        ({"retrievers": "a=bm25,threshold=high"}, "--threshold must be of type float"),
        ({"retrievers": "a=bm25,embedding-tokens=9"}, "--embedding-tokens has no effect"),
        ({"retrievers": "a=bm25,text-field=body"}, "the same for all configurations"),
        ({"retrievers": ["a=bm25", "a=rank-bm25"]}, "Two configurations are named 'a'"),
        ({"sweep": {"bufer-size": [1]}}, "did you mean 'buffer_size'"),
        ({"sweep": {"fill": []}}, "no values"),
        ({"sweep": {"chunk_size": [64]}}, "swept, so it cannot be given too"),
        ({"sweep": {"seed": [1, 2]}}, "--seeds"),
        ({"with_links": True}, "needs a --link-field"),
        ({"plot": "plot.png"}, "name it plot.svg"),
    ],
)
def test_an_option_that_no_configuration_can_use_is_refused(records, options, message):
    with pytest.raises(defrag.DefragError, match=message):
        compare(records, **options)


def test_a_link_from_a_document_to_itself_is_not_a_match():
    links = {"a": ["a"], "b": ["a"], "c": ["nowhere"], "d": ["d", "c"]}
    rows = [{"id": name, "text": name, "links": own} for name, own in links.items()]
    best_fit = compare(rows, strategies=[], link_field="links")["packings"][1]
    assert in_chunks(best_fit, "link_mates") == pytest.approx(2 / 3)
    assert best_fit["attention"]["document"]["link_mates"]["mean"] == 0


def test_the_cache_gain_of_a_sample_covers_that_of_all_documents(records, monkeypatch):
    exact = compare(records)["packings"][-1]
    monkeypatch.setattr("defrag.experiments.measures._SCORED_TOKENS", 1)
    sampled = compare(records)["packings"][-1]
    assert compare(records, score_all=True)["packings"][-1]["attention"] == exact["attention"]
    for mode in ("chunk", "group"):
        estimate = sampled["attention"][mode]["cache_gain"]
        whole = exact["attention"][mode]["cache_gain"]["mean"]
        assert estimate["low"] < whole < estimate["high"] and estimate["mean"] != whole
        assert sampled["attention"][mode]["forecast"] == exact["attention"][mode]["forecast"]
