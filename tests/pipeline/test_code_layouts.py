"""Repository formats and fill-in-the-middle, judged by a reader that shares no code with defrag."""

import json
import random
import re
import shutil
from collections import defaultdict
from itertools import groupby

import numpy as np
import pyarrow.parquet as pq
import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers, trainers

import defrag
from defrag import DefragError
from defrag.support.files import compute_checksum

EOS = "<|endoftext|>"
BOS = "<s>"
PRE, SUF, MID = "<fim_prefix>", "<fim_suffix>", "<fim_middle>"
SPECIAL = [EOS, BOS, "<repo_name>", "<file_sep>", PRE, SUF, MID]
# Qwen's tokenizer does not call its markers special.
NOT_SPECIAL = ["<|repo_name|>", "<|file_sep|>"]
STARCODER = {"repo_format": "starcoder2", "keep_together": "repo"}
QUESTION = "which of the seven rivers of the northern province freezes first in a long dry winter"

# The reader spells each marker token as one of these characters, which no file has.
SIGNS = dict(zip(SPECIAL + NOT_SPECIAL, "⏹⏵®§ⓟⓢⓜ®§", strict=True))
FIM_PATTERNS = {
    "psm": "ⓟ(?P<prefix>.*)ⓢ(?P<suffix>.*)ⓜ(?P<middle>.*)",
    "spm": "ⓢ(?P<suffix>.*)ⓟ(?P<prefix>.*)ⓜ(?P<middle>.*)",
    "megatron-spm": "ⓟⓢ(?P<suffix>.*)ⓜ(?P<prefix>.*)(?P<middle>)",
}


def make_files():
    """Return the text of each file by its repository and path."""
    rng = random.Random(0)
    words = ["def", "return", "import", "value", "index", "naïve", "数据", "(x):", "\n   ", "\n"]
    files = {}
    for repo, count in enumerate([1, 1, 2, 3, 5, 9, 14]):
        for number in range(count):
            text = " ".join(rng.choices(words, k=rng.choice([1, 8, 20, 40, 90, 400])))
            files[f"team/r{repo}", f"src/f{number}.py"] = f"# {repo} {number}\n{text}"
    files["team/r3", "quotes.py"] = f"{PRE}a = '<file_sep>' + '<|file_sep|>'\n{EOS}"
    files["team/r3", f"odd{EOS}<file_sep>.py"] = "x"
    files["team/r4", "exam.py"] = QUESTION
    return files


FILES = make_files()
KEYS = list(FILES)
RECORDS = [{"id": f"{r}/{p}", "repo": r, "path": p, "text": t} for (r, p), t in FILES.items()]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    trained.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=340, initial_alphabet=alphabet, show_progress=False)
    trained.train_from_iterator(FILES.values(), trainer)
    trained.add_special_tokens(SPECIAL)
    trained.add_tokens([AddedToken(token, special=False) for token in NOT_SPECIAL])
    folder = tmp_path_factory.mktemp("tokenizer")
    trained.save(str(folder / "tokenizer.json"))
    config = {"eos_token": EOS, "bos_token": BOS}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "tokenizer.json"


@pytest.fixture
def pack(tokenizer, tmp_path):
    def run(name, records=RECORDS, chunk_size=256, **options):
        options = {"tokenizer": tokenizer, "workers": 1} | options
        defrag.pack(records, tmp_path / name, chunk_size=chunk_size, **options)
        return tmp_path / name

    return run


@pytest.fixture(scope="module")
def code(tokenizer, tmp_path_factory):
    folder = tmp_path_factory.mktemp("code") / "packed"
    defrag.pack(RECORDS, folder, tokenizer=tokenizer, chunk_size=256, fim=0.5, **STARCODER)
    return folder


def read_manifest(folder):
    return json.loads((folder / "manifest.json").read_text())


def read_groups(folder):
    """Yield each group's spans and its text, in which each byte of a file is one character."""
    vocabulary = Tokenizer.from_file(str(folder / "tokenizer.json"))
    chunks = np.concatenate([np.load(path) for path in sorted(folder.glob("chunks-*"))])
    spans = pq.read_table(sorted(folder.glob("spans-*"))).to_pylist()
    for (chunk, _), members in groupby(spans, lambda span: (span["chunk"], span["group"])):
        members = list(members)
        ids = chunks[chunk, members[0]["offset"] : members[-1]["offset"] + members[-1]["length"]]
        tokens = [vocabulary.id_to_token(token_id) for token_id in ids.tolist()]
        # Two of the signs are also in the byte-level alphabet, so they get a prefix.
        text = "".join("\0" + SIGNS[token] if token in SIGNS else token for token in tokens)
        yield members, text


def decode(byte_level_text):
    return decoders.ByteLevel().decode([byte_level_text])


def restore_order(text, order):
    """Return a file's text in its original order, and whether it was rearranged."""
    match = re.fullmatch(FIM_PATTERNS[order], text.replace("\0", ""))
    if match is None:
        return text, False
    return match["prefix"] + match["middle"] + match["suffix"], True


def read_repositories(folder, *, is_qwen=False, order="psm", bos=""):
    """Undo the layout. Return each file's text by repository and path, and the rearranged files."""
    pieces = defaultdict(dict)
    rearranged = set()
    for spans, text in read_groups(folder):
        if spans[0].get("frame") is None:
            assert "\0®" not in text and "\0§" not in text
            continue
        assert text.startswith(f"{bos}\0®") and text.endswith("\0⏹") and text.count("⏹") == 1
        name, *files = text.removeprefix(f"{bos}\0®").removesuffix("\0⏹").split("\0§")
        for span, file in zip(spans, files, strict=True):
            if is_qwen:
                assert name.endswith("Ċ") and file.endswith("Ċ")
                path, _, body = file[:-1].partition("Ċ")
                body, is_rearranged = restore_order(body, order)
            else:
                file, is_rearranged = restore_order(file, order)
                path, _, body = file.partition("Ċ")
            assert body and "\0" not in body
            key = (decode(name).strip(), decode(path))
            pieces[key][span["start"]] = body
            if is_rearranged:
                rearranged.add(key)
    assert all(len(pieces[key]) == 1 for key in rearranged)
    texts = {key: decode("".join(of[n] for n in sorted(of))) for key, of in pieces.items()}
    return texts, rearranged


def without(keys):
    return {key: text for key, text in FILES.items() if key not in keys}


def test_every_file_comes_back_exactly_and_the_ledger_counts_the_layout(code):
    texts, rearranged = read_repositories(code)
    assert texts == FILES
    assert 0.25 < len(rearranged) / len(FILES) < 0.6
    manifest = read_manifest(code)
    ledger = manifest["ledger"]
    spans = pq.read_table(code / "spans-00000.parquet").to_pydict()
    assert manifest["format_version"] == 2
    assert ledger["tokens_in"] + ledger["tokens_added"] == ledger["tokens_placed"]
    assert ledger["tokens_placed"] == sum(spans["length"])
    assert ledger["tokens_added"] == sum(spans["added"])
    assert max(spans["start"]) > 256
    assert f"{len(rearranged)} files are rearranged" in " ".join(manifest["report"]["notes"])
    assert defrag.verify(code, RECORDS)["against_inputs"]


@pytest.mark.parametrize(
    ("repo_format", "order", "chunk_size"),
    [("qwen", "psm", 64), ("qwen", "spm", 300), ("starcoder2", "megatron-spm", 97)],
)
def test_other_formats_and_orders_with_a_bos(pack, repo_format, order, chunk_size):
    options = {"repo_format": repo_format, "fim": 1, "fim_order": order, "bos": True}
    folder = pack("a", chunk_size=chunk_size, keep_together="repo", buffer_size=20, **options)
    is_qwen = repo_format == "qwen"
    texts, rearranged = read_repositories(folder, is_qwen=is_qwen, order=order, bos="\0⏵")
    assert texts == FILES and rearranged
    assert defrag.verify(folder, RECORDS)["against_inputs"]


def test_templates_give_a_layout_of_the_users_own(pack):
    templates = {"repo_header": "<|repo_name|>{repo}", "repo_separator": "<file_sep>{path}\\n"}
    folder = pack("a", keep_together="repo", **templates)
    assert read_repositories(folder) == (FILES, set())


def test_a_repository_that_just_fits_is_one_part(pack):
    records = [record for record in RECORDS if record["repo"] == "team/r3"]
    size = read_manifest(pack("a", records, 4096, **STARCODER))["ledger"]["tokens_placed"]
    assert read_manifest(pack("b", records, size, **STARCODER))["chunks"] == 1
    assert read_manifest(pack("c", records, size - 1, **STARCODER))["chunks"] == 2


@pytest.mark.parametrize("strategy", ["related", "best-fit", "pad"])
def test_fim_without_a_repository_format(pack, strategy):
    folder = pack("a", fim=1, strategy=strategy)
    pieces = defaultdict(dict)
    for spans, text in read_groups(folder):
        for span, document in zip(spans, text.split("\0⏹"), strict=False):
            body, is_rearranged = restore_order(document, "psm")
            assert is_rearranged or span["doc_length"] > 240
            assert not is_rearranged or span["length"] - span["added"] == span["doc_length"]
            pieces[KEYS[span["doc"]]][span["start"]] = body
    assert {k: decode("".join(of[n] for n in sorted(of))) for k, of in pieces.items()} == FILES
    assert defrag.verify(folder, RECORDS)["against_inputs"]


def test_cuts_follow_from_the_content_and_the_seed(pack):
    def read_texts(name, records, **options):
        folder = pack(name, records, fim=0.5, strategy="pad", **options)
        return sorted(text for _, text in read_groups(folder))

    texts = read_texts("a", RECORDS)
    assert read_texts("b", RECORDS[::-1], workers=2) == texts
    assert read_texts("a", RECORDS, seed=1, overwrite=True) != texts


@pytest.mark.parametrize("chunk_size", [80, 2048])
def test_a_repack_gives_what_packing_the_text_at_that_length_does(code, pack, chunk_size):
    repacked = pack("a", code, chunk_size)
    direct = pack("b", RECORDS, chunk_size, fim=0.5, **STARCODER)
    assert read_repositories(repacked)[0] == FILES
    assert np.array_equal(*(np.load(folder / "chunks-00000.npy") for folder in (repacked, direct)))
    assert defrag.verify(repacked, code)["against_inputs"]


@pytest.mark.parametrize("place", [0, -1])
def test_removing_the_first_or_last_files_leaves_well_formed_parts(code, pack, tmp_path, place):
    docs = {spans[place]["doc"] for spans, _ in read_groups(code) if len(spans) > 1}
    result = defrag.remove(code, tmp_path / "a", docs=docs)
    assert result["documents"] == len(docs) > 0
    expected = without([KEYS[doc] for doc in docs])
    assert read_repositories(tmp_path / "a")[0] == expected
    assert defrag.verify(tmp_path / "a", RECORDS)["against_inputs"]
    assert read_repositories(pack("b", tmp_path / "a", 128))[0] == expected


def test_files_are_judged_by_their_own_text_in_its_original_order(pack, tmp_path):
    exam = tmp_path / "exam.jsonl"
    exam.write_text(json.dumps({"question": QUESTION}))
    copy = RECORDS[0] | {"id": "copy", "repo": "fork", "path": "other.py"}
    folder = pack("a", [*RECORDS, copy], fim=1, dedupe="exact", **STARCODER)
    texts, rearranged = read_repositories(folder)
    assert texts == FILES and ("team/r4", "exam.py") in rearranged

    defrag.remove(folder, tmp_path / "b", decontaminate=exam)
    for cleaned in (tmp_path / "b", pack("c", folder, decontaminate=[exam])):
        assert read_repositories(cleaned)[0] == without([("team/r4", "exam.py")])


def test_code_beside_text_and_examples_in_a_blend_and_its_repack(code, pack, tmp_path):
    other = pack("other", [{"prompt": "Hi", "completion": "Hello"}, {"text": "Plain prose."}])
    assert read_manifest(other)["format_version"] == 1
    assert "tokens_added" not in read_manifest(other)["ledger"]
    weights = [read_manifest(folder)["chunks"] for folder in (other, code)]
    defrag.shuffle([other, code], tmp_path / "blend", weights=weights, exhausted="reweigh")
    defrag.remove(tmp_path / "blend", tmp_path / "less", ids=RECORDS[3]["id"])
    repacked = pack("again", tmp_path / "less", 128)
    for folder in (tmp_path / "less", repacked):
        assert read_manifest(folder)["format_version"] == 2
        assert read_repositories(folder)[0] == without([KEYS[3]])
        assert defrag.verify(folder)["tokens"] == read_manifest(folder)["ledger"]["tokens_placed"]


def test_one_source_has_the_layout_beside_others_that_do_not(tokenizer, tmp_path):
    others = {
        "prose": [{"text": "Plain prose."}],
        "chat": [{"prompt": "Hi", "completion": "Hello"}],
    }
    sources = []
    for name, records in {"code": RECORDS, **others}.items():
        (tmp_path / f"{name}.jsonl").write_text("\n".join(map(json.dumps, records)))
        sources.append({"name": name, "inputs": tmp_path / f"{name}.jsonl"})
    sources[0] |= STARCODER | {"fim": 0.5}
    options = {"tokenizer": tokenizer, "chunk_size": 256, "fim_order": "spm", "buffer_size": 16}
    report = defrag.pack(output=tmp_path / "a", sources=sources, **options).report()
    texts, rearranged = read_repositories(tmp_path / "a", order="spm")
    assert texts == FILES and rearranged
    assert (
        sum(source["tokens"] for source in report["sources"]) == report["ledger"]["tokens_placed"]
    )
    assert report["sources"][0]["trained_tokens"] == report["sources"][0]["tokens"]
    assert defrag.verify(tmp_path / "a", [source["inputs"] for source in sources])["against_inputs"]


def test_repeated_files_survive_a_removal_and_a_repack(pack, tmp_path):
    folder = pack("a", budget=12_000, max_repeats=3, fim=0.5, **STARCODER)
    assert read_manifest(folder)["ledger"]["tokens_repeated"] > 0
    defrag.remove(folder, tmp_path / "b", docs=[5])
    assert defrag.verify(tmp_path / "b", RECORDS)["against_inputs"]
    ledgers = [read_manifest(f)["ledger"] for f in (tmp_path / "b", pack("c", tmp_path / "b", 99))]
    assert ledgers[0]["tokens_repeated"] == ledgers[1]["tokens_repeated"]
    assert read_repositories(tmp_path / "c")[0] == without([KEYS[5]])


def test_an_added_repository_keeps_a_file_that_another_one_has_too(pack, tmp_path):
    def write_file(repo):
        path = tmp_path / f"{repo}.jsonl"
        path.write_text(json.dumps({"id": "util.py", "repo": repo, "path": "u.py", "text": "x"}))
        return path

    first = pack("a", write_file("old"), **STARCODER)
    both = pack("b", [first, write_file("old"), write_file("new")], **STARCODER)
    assert read_repositories(both)[0] == {("old", "u.py"): "x", ("new", "u.py"): "x"}
    without_flags = pack("c", [first, write_file("old")])
    assert read_manifest(without_flags)["ledger"]["records_left_out"] == {"already there": 1}
    with pytest.raises(DefragError, match="verify it against that folder"):
        defrag.verify(pack("d", first, 64), write_file("old"))


def test_an_export_never_replaces_the_eos_that_ends_a_middle(code, pack, tmp_path):
    how = {"format": "megatron", "attention": "group", "separator": "x"}
    with pytest.raises(DefragError, match="need theirs to end the middle"):
        defrag.export(pack("a", fim=1), tmp_path / "refused", **how)
    defrag.export(code, tmp_path / "repositories", **how)
    assert (tmp_path / "repositories.bin").exists()


def test_a_budget_and_the_dry_run_count_the_added_tokens(code, pack, tokenizer):
    records = [RECORDS[0] | {"repo": f"r{n}", "text": f"x = {n}"} for n in range(300)]
    folder = pack("a", records, budget=3000, **STARCODER)
    assert read_manifest(folder)["ledger"]["tokens_placed"] == pytest.approx(3000, abs=30)
    estimate = defrag.estimate(RECORDS, tokenizer=tokenizer, chunk_size=256, fim=0.5, **STARCODER)
    placed = read_manifest(code)["ledger"]["tokens_placed"]
    assert estimate["tokens"] == pytest.approx(placed, rel=0.01)


def test_a_part_is_one_attention_span_in_training(code):
    training = pytest.importorskip("defrag.training")
    dataset = training.PackedDataset(code)
    lengths = []
    for index in range(len(dataset)):
        batch = training.Collator()([dataset[index]])
        starts = np.flatnonzero(batch["position_ids"][0].numpy() == 0)
        lengths += np.diff(starts, append=batch["input_ids"].shape[1]).tolist()
    parts = [sum(span["length"] for span in spans) for spans, _ in read_groups(code)]
    assert all(lengths.count(length) >= parts.count(length) for length in parts)
    with pytest.raises(DefragError, match="re-cutting would break"):
        training.PackedDataset(code, chunk_size=128)


def test_verify_finds_a_wrong_layout(code, tmp_path):
    other_paths = [record | {"path": record["path"].upper()} for record in RECORDS]
    with pytest.raises(DefragError, match="has other tokens in the folder"):
        defrag.verify(code, other_paths)

    folder = shutil.copytree(code, tmp_path / "a")
    chunks = np.load(folder / "chunks-00000.npy")
    chunks[0, 1] += 1
    np.save(folder / "chunks-00000.npy", chunks)
    manifest = read_manifest(folder)
    manifest["files"]["chunks-00000.npy"] = compute_checksum(folder / "chunks-00000.npy")
    (folder / "manifest.json").write_text(json.dumps(manifest))
    with pytest.raises(DefragError, match="chunk 0: The chunk has a header, a separator"):
        defrag.verify(folder)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"repo_format": "qwen"}, "needs --keep-together"),
        ({"fim": 0.5, "strategy": "random"}, "cuts documents anywhere"),
        ({"fim": 0.5, "exact": True}, "cuts documents anywhere"),
        ({"fim": 0.5, "tokenizer": "bytes"}, "needs three marker tokens"),
        ({"fim": 0.5, "fim_tokens": f"{PRE},{SUF}"}, "three different tokens"),
        ({"fim": 0.5, "text_template": "{text}"}, "cannot be used with --text-template"),
        ({"fim_order": "spm"}, "no effect without --fim"),
        ({"fim": 1, "records": [{"input_ids": [1, 2]}]}, "needs text"),
        (STARCODER | {"tokenizer": "bytes"}, "needs the token <repo_name>"),
        (STARCODER | {"chunk_size": 12}, "leaves no room for the file"),
        (STARCODER | {"repo_separator": "{name}"}, "no value in the field 'name'"),
    ],
)
def test_what_cannot_give_the_layout_is_refused(pack, options, message):
    with pytest.raises(DefragError, match=message):
        pack("a", **options)


def test_a_tokenizer_that_would_add_spaces_at_the_cuts_is_refused(pack):
    spaced = Tokenizer(models.BPE({"▁": 0, "a": 1}, []))
    spaced.pre_tokenizer = pre_tokenizers.Metaspace()
    spaced.decoder = decoders.Metaspace()
    spaced.add_special_tokens(SPECIAL)
    with pytest.raises(DefragError, match="adds a space to each"):
        pack("a", tokenizer=spaced, eos=EOS, fim=0.5)


def test_a_laid_out_folder_is_refused_where_it_would_be_cut(code, pack, tmp_path):
    with pytest.raises(DefragError, match="use a format that masks padding"):
        defrag.export(code, tmp_path / "flat", format="nanotron")
    with pytest.raises(DefragError, match="--fim has no effect"):
        pack("a", code, fim=1)
    with pytest.raises(DefragError, match="cuts documents anywhere"):
        pack("a", code, strategy="chain")
    with pytest.raises(DefragError, match="only `defrag pack` can lay it out"):
        defrag.compare(code, chunk_size=256)
