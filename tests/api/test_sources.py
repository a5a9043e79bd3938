"""Named sources have their own options, and are selected, split and reported as one corpus."""

from collections import Counter
from pathlib import Path

import pytest
from support import data_files, jsonl, topical, write

import defrag
from defrag import DefragError

RECIPE = """
tokenizer = "bytes"
chunk_size = 1024
dedupe = "exact"
validation = "5%"
too_long = "skip"
keep_field = ["id"]
workers = 1

[[source]]
name = "code"
inputs = "repos"
share = 0.6
include = ["*.py"]
keep-together = "root"

[[source]]
name = "wiki"
inputs = ["wiki.jsonl"]
share = "30%"
where = "score > 0"
min_tokens = 200

[[source]]
name = "chat"
inputs = ["chat.jsonl"]
share = 0.1
"""
TEXTS = [record["text"] for record in topical(700)]


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """Return a folder with three sources and their recipe. The code has more than its share needs."""
    folder = tmp_path_factory.mktemp("project")
    for number, text in enumerate(TEXTS[:480]):
        repository = folder / "repos" / f"repo{number % 8}"
        repository.mkdir(parents=True, exist_ok=True)
        (repository / f"{number}.py").write_text(text)
        (repository / "notes.txt").write_text("This file is not included.")
    wiki = [{"id": f"w{n}", "text": text, "score": n % 4} for n, text in enumerate(TEXTS[470:])]
    chat = [
        {"id": f"c{n}", "prompt": f"What is {n}?", "completion": f"It is {n}."} for n in range(900)
    ]
    chat.append({"id": "long", "prompt": "Well?", "completion": "long " * 400})
    write(folder / "wiki.jsonl", jsonl(wiki))
    write(folder / "chat.jsonl", jsonl(chat))
    (folder / "stage.toml").write_text(RECIPE)
    return folder


@pytest.fixture(scope="module")
def stage(project):
    return defrag.pack(**defrag.read_recipe(project / "stage.toml"), output=project / "stage")


def count_sources(folder):
    return {source["name"]: source["tokens"] for source in folder.report()["sources"]}


def list_spans(folder):
    return folder.trace(chunk=range(len(folder)))


def two_sources(tmp_path, first=None, second=None):
    """Return two sources of 40 records, in which the same four repositories occur."""
    sources = []
    for name, options, texts in (("a", first, TEXTS[:40]), ("b", second, TEXTS[40:80])):
        records = [
            {"id": f"{name}{n}", "text": text[:60], f"{name}_repo": n % 4}
            for n, text in enumerate(texts)
        ]
        path = write(tmp_path / f"{name}.jsonl", jsonl(records))
        sources.append({"name": name, "inputs": [path], **(options or {})})
    return sources


def test_each_source_follows_its_own_options_and_has_its_share(stage):
    report = stage.report()
    tokens = count_sources(stage)
    total = report["ledger"]["tokens_placed"]
    assert sum(tokens.values()) == total
    assert [count / total for count in tokens.values()] == pytest.approx([0.6, 0.3, 0.1], abs=0.005)
    trained = [source["trained_tokens"] for source in report["sources"]]
    assert trained[:2] == [tokens["code"], tokens["wiki"]]
    assert trained[2] == report["trained_tokens"]["examples"] < tokens["chat"]

    spans = list_spans(stage)
    wiki = [span for span in spans if span["file"].endswith("wiki.jsonl")]
    assert all(int(span["id"][1:]) % 4 and span["length"] >= 200 for span in wiki)
    files = Counter(Path(span["file"]).parent.name for span in spans if "repos" in span["file"])
    assert set(files.values()) == {60} and len(files) < 8
    (copy,) = stage.left_out(id=[next(f"w{n}" for n in (1, 2, 3, 5) if len(TEXTS[470 + n]) > 200)])
    assert copy["reason"] == "duplicate"
    assert "| where (wiki) | score \\> 0 |" in stage.card() and "| code |" in stage.card()


def test_every_source_is_held_out_or_a_note_says_why_not(stage, project, pack, tmp_path):
    assert all(count_sources(defrag.PackedFolder(project / "stage-valid")).values())

    sources = two_sources(tmp_path, {"keep_together": "a_repo", "validation": "0.1%"})
    notes = pack(None, sources=sources, chunk_size=1024, validation="20%").report()["notes"]
    assert any("'a' is not in the validation" in note and "sets" in note for note in notes)


def test_the_recipe_gives_the_same_bytes_and_the_dry_run_the_same_counts(stage, project, tmp_path):
    recipe = defrag.read_recipe(write(tmp_path / "again.toml", stage.recipe()))
    defrag.pack(**recipe, output=tmp_path / "again")
    assert data_files(tmp_path / "again") == data_files(project / "stage")
    estimate = defrag.estimate(**recipe)
    assert [entry["input"] for entry in estimate["inputs"]] == ["code", "wiki", "chat"]
    assert estimate["tokens"] == stage.report()["ledger"]["tokens_placed"]


def test_verify_reads_each_input_under_its_own_options(stage, project):
    inputs = [project / name for name in ("repos", "wiki.jsonl", "chat.jsonl")]
    assert defrag.verify(stage, inputs, workers=1)["against_inputs"]
    assert defrag.verify(project / "stage-valid", inputs, workers=1)["against_inputs"]
    with pytest.raises(DefragError, match="1 for code, 1 for wiki, 1 for chat"):
        defrag.verify(stage, inputs[:2], workers=1)


def test_a_repack_and_a_removal_keep_the_counts_true(stage, project, pack, tmp_path):
    repacked = pack(project / "stage", chunk_size=32768)
    assert repacked.report()["sources"] == stage.report()["sources"]
    assert repacked.report()["sets"]["whole"] > 0

    span = next(span for span in list_spans(stage) if span["file"].endswith("wiki.jsonl"))
    defrag.remove(project / "stage", tmp_path / "stage", ids=[span["id"]])
    expected = count_sources(stage)
    expected["wiki"] -= span["length"]
    assert count_sources(defrag.PackedFolder(tmp_path / "stage")) == expected


def test_equal_values_in_two_sources_are_different_sets(pack, tmp_path):
    sources = two_sources(tmp_path, {"keep_together": "a_repo"}, {"keep_together": "b_repo"})
    packed = pack(None, sources=sources, chunk_size=1024)
    assert packed.report()["sets"] == {"whole": 8, "parted": 0}


def test_a_source_holds_out_the_documents_that_it_would_by_itself(tmp_path):
    sources = two_sources(tmp_path, {"keep_together": "a_repo"})
    options = {"tokenizer": "bytes", "chunk_size": 1024, "validation": 0.5}
    defrag.pack(output=tmp_path / "both", sources=sources, **options)
    defrag.pack(sources[0]["inputs"], tmp_path / "a", keep_together="a_repo", **options)
    both, alone = (
        {span["id"] for span in list_spans(defrag.PackedFolder(tmp_path / f"{name}-valid"))}
        for name in ("both", "a")
    )
    assert {name for name in both if name[0] == "a"} == alone


def test_a_default_needs_an_effect_on_only_one_source(pack, tmp_path):
    defaults = {"keep_together": "a_repo", "where": "b_repo IS NULL OR b_repo > 0"}
    report = pack(None, sources=two_sources(tmp_path), chunk_size=1024, **defaults).report()
    assert report["sets"]["whole"] == 4
    assert report["ledger"]["records_left_out"] == {"filtered out": 10}


def test_a_source_without_splits_counts_as_training_data(pack, tmp_path):
    records = [{"text": "kept", "split": "train"}, {"text": "left out", "split": "test"}]
    inputs = [write(tmp_path / "c.jsonl", jsonl(records)), write(tmp_path / "d.txt", "plain")]
    sources = [{"name": path.stem, "inputs": path} for path in inputs]
    packed = pack(None, sources=sources, split="train")
    assert count_sources(packed) == {"c": len("kept") + 1, "d": len("plain") + 1}
    assert defrag.verify(packed, inputs, workers=1)["against_inputs"]


@pytest.mark.parametrize(
    ("first", "second", "options", "message"),
    [
        ({"min_token": 3}, {}, {}, "source 'a': There is no option 'min_token'; did you mean"),
        ({"dedupe": "near"}, {}, {}, "dedupe applies to the whole run"),
        ({"name": "b"}, {}, {}, "Two sources are named 'b'"),
        ({"name": None}, {}, {}, "Source number 1 needs a name"),
        ({"inputs": []}, {}, {}, "inputs must be a list of paths"),
        ({"share": 0.5}, {"share": 0.3}, {}, "add up to 0.8, not 1"),
        ({"share": 1}, {}, {}, "leave nothing for 'b'"),
        ({"share": 60}, {}, {}, "share must be a fraction"),
        ({"share": 0.5}, {}, {"mix": "input"}, "--mix and --share cannot"),
        ({"validation": "5%"}, {}, {}, "needs --validation"),
        ({"limit": 1}, {"limit": 2}, {"limit": 3}, "every source overrides it"),
        ({}, {}, {"include": "*.py"}, "--include has no effect"),
        ({}, {}, {"split": "train"}, "--split has no effect"),
        ({}, {}, {"where": "a_repo > 0"}, "^--where cannot judge .*b.jsonl"),
        ({}, {}, {"too_long": "skip"}, "--too-long has no effect"),
        ({}, {}, {"keep_together": "absent"}, "absent"),
        ({}, {"keep_together": "a_repo"}, {}, "source 'b': .*a_repo"),
    ],
)
def test_mistakes_are_refused(pack, tmp_path, first, second, options, message):
    with pytest.raises(DefragError, match=message):
        pack(None, sources=two_sources(tmp_path, first, second), chunk_size=1024, **options)


def test_an_input_belongs_to_exactly_one_source(pack, tmp_path):
    first, second = two_sources(tmp_path)
    with pytest.raises(DefragError, match="both inputs and sources"):
        pack(second["inputs"], sources=[first], chunk_size=1024)
    with pytest.raises(DefragError, match="'a' and 'b' both read"):
        pack(None, sources=[first, second | {"inputs": first["inputs"]}], chunk_size=1024)


def test_a_run_that_stopped_reuses_no_block_whose_options_changed(tmp_path):
    options = {"tokenizer": "bytes", "chunk_size": 1024}
    sources = two_sources(tmp_path, {"keep_together": "id"})
    with pytest.raises(DefragError, match="lower --budget"):
        defrag.pack(output=tmp_path / "resumed", sources=sources, budget="1M", **options)
    sources = two_sources(tmp_path, {"keep_together": "a_repo"}, {"text_template": "{id}: {text}"})
    for name in ("resumed", "fresh"):
        defrag.pack(output=tmp_path / name, sources=sources, overwrite=True, **options)
    assert data_files(tmp_path / "resumed") == data_files(tmp_path / "fresh")


def test_validation_takes_a_number_of_tokens(pack, corpus):
    packed = pack(corpus, chunk_size=1024, validation="30k", budget="60k")
    held_out = packed.report()["validation"]
    assert held_out["tokens"] == pytest.approx(30_000, rel=0.25)
    repacked = pack(packed.path, chunk_size=2048)
    assert repacked.report()["validation"] == held_out


@pytest.mark.parametrize("value", [1, "5", 1.5, "100%", "9B"])
def test_validation_refuses_what_is_neither_a_share_nor_a_possible_count(pack, corpus, value):
    with pytest.raises(DefragError, match=r"--validation (must be|asks for)"):
        pack(corpus, chunk_size=1024, validation=value)


def test_a_source_can_switch_a_default_off_and_have_its_own_part_in_the_split(tmp_path):
    def pack(name, of_run, **of_first):
        first = write(tmp_path / "a.jsonl", jsonl({"text": text} for text in TEXTS[:350]))
        second = write(tmp_path / "b.jsonl", jsonl({"text": text} for text in TEXTS[350:]))
        sources = [{"name": "a", "inputs": [first], **of_first}, {"name": "b", "inputs": [second]}]
        options = {"tokenizer": "bytes", "chunk_size": 1024, "strategy": "best-fit", "workers": 1}
        return defrag.pack(
            sources=sources, output=tmp_path / name, validation=of_run, limit=300, **options
        )

    def list_held_out(name):
        return {doc for chunk in defrag.PackedFolder(tmp_path / name) for doc in chunk.spans["doc"]}

    folder = pack("kept", "20%", validation="none", limit=False)
    recipe = defrag.read_recipe(write(tmp_path / "again.toml", folder.recipe()))
    assert data_files(defrag.pack(**recipe, output=tmp_path / "again").path) == data_files(
        folder.path
    )
    report = folder.report()
    assert report["ledger"]["records"] + report["validation"]["documents"] == 650
    assert min(list_held_out("kept-valid")) >= 350
    assert pack("unsplit", "none", validation="20%").report()["validation"] is None

    wanted = sum(map(len, TEXTS)) // 4
    held_out = pack("sized", str(wanted), validation="5%").report()["validation"]["tokens"]
    assert held_out == pytest.approx(wanted, rel=0.15)
