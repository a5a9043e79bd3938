"""The built wheel works outside the checkout, with the base dependencies at their newest and oldest."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from installs import ROOT, pin_lowest_bounds
from support import GPT2, SMOL, TEXTS, jsonl, load, topic_purity, unpack, write

import defrag

PIP = sys.executable, "-m", "pip", "--quiet", "--python"
# More optimizing would only cost time. With less, kernels cannot be cached.
QUICK_COMPILE = {"NUMBA_OPT": "1"}


@pytest.fixture(scope="module")
def oldest(tmp_path_factory):
    """Return the Python of an environment at the lowest bounds, and the wheel that was built there."""
    folder = tmp_path_factory.mktemp("oldest")
    python = install(folder / "env", *pin_lowest_bounds(), "hatchling==1.21.0", "build")
    # The build is not isolated, so that it uses the oldest hatchling.
    run(python, "-m", "build", "-nw", "-o", folder, ROOT, cwd=folder)
    wheel = next(folder.glob("*.whl"))
    run(*PIP, python, "install", "--no-deps", wheel)
    return python, wheel


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def install(folder, *requirements):
    venv.create(folder)
    python = folder / "bin/python"
    run(*PIP, python, "install", "--no-compile", *requirements)
    return python


def test_the_oldest_dependencies_pack_the_same_as_the_newest(oldest, tmp_path, pack, records):
    python, _ = oldest
    # The old hub client has to download for itself.
    environment = {**os.environ, "HF_HOME": str(tmp_path / "hub"), **QUICK_COMPILE}
    for name in ("PYTHONDONTWRITEBYTECODE", "NUMBA_CACHE_DIR"):
        environment.pop(name, None)

    def old(*arguments):
        return run(python.with_name("defrag"), *arguments, cwd=tmp_path, env=environment)

    def packs_alike(name, source, tokenizer, *flags):
        old("pack", source, "-o", name, "--tokenizer", tokenizer, "--chunk-size", 1024, *flags)
        here = pack(source, 1024, tokenizer, strategy="best-fit")
        assert unpack(tmp_path / name) == unpack(here.path)
        assert defrag.PackedFolder(tmp_path / name).report()["ledger"] == here.report()["ledger"]

    old("warm")
    rows = [{**row, "meta": {"tags": [row["topic"]]}} for row in records]
    corpus = write(tmp_path / "a.jsonl.zst", pa.compress(jsonl(rows).encode(), "zstd", True))
    packs_alike("jsonl", corpus, GPT2, "--keep-field", "topic", "--keep-field", "meta")
    assert topic_purity(tmp_path / "jsonl", rows) > 0.8
    old("verify", "jsonl", corpus)
    # `warm` had compiled all those kernels, so none was added to __pycache__.
    assert {path.parent.parent.name for path in python.parents[1].rglob("*.nbi")} == {"retrievers"}

    for number, text in enumerate(TEXTS):
        write(tmp_path / f"texts/{number}.txt", text + " <|endoftext|>")
    packs_alike("text", tmp_path / "texts", GPT2, "--retriever", "rank-bm25")
    pq.write_table(pa.Table.from_pylist(rows), tmp_path / "a.parquet")
    packs_alike("parquet", tmp_path / "a.parquet", "bytes", "--strategy", "best-fit")
    turns = [[{"role": role, "content": text} for role in ("user", "assistant")] for text in TEXTS]
    packs_alike("chat", write(tmp_path / "chat.jsonl", jsonl({"messages": t} for t in turns)), SMOL)

    old("pack", "jsonl", "-o", "again", "--chunk-size", 1024, "--keep-field", "meta", "--seed", 1)
    assert sorted(unpack(tmp_path / "again").values()) == sorted(
        unpack(tmp_path / "jsonl").values()
    )
    kept = {span["id"]: json.loads(span["field:meta"]) for span in load(tmp_path / "again")[1]}
    assert kept == {row["id"]: row["meta"] for row in rows}

    for name in ("megatron", "parquet"):
        old("export", "again", "--format", name, "-o", f"old/{name}")
        defrag.export(tmp_path / "again", tmp_path / f"new/{name}", format=name)
    for name in ("megatron.bin", "megatron.idx"):
        assert (tmp_path / "old" / name).read_bytes() == (tmp_path / "new" / name).read_bytes()
    theirs, ours = (sorted((tmp_path / name).rglob("*.parquet")) for name in ("old", "new"))
    assert pq.read_table(theirs).to_pylist() == pq.read_table(ours).to_pylist() != []


def test_a_read_only_install_compiles_its_kernels_only_once(oldest, tmp_path, pack):
    python = install(tmp_path / "env", oldest[1])
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not (site / "torch").exists()
    # A file in the cache folder's place stops even root from writing there.
    for package in [*site.glob("defrag/**/__init__.py"), site / "retrievers/__init__.py"]:
        write(package.with_name("__pycache__"), "")

    corpus = write(tmp_path / "a.jsonl", jsonl({"text": text + " <|endoftext|>"} for text in TEXTS))
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": hub}
    environment |= QUICK_COMPILE
    for name in ("DEFRAG_CACHE", "NUMBA_CACHE_DIR"):
        environment.pop(name, None)
    flags = ["--tokenizer", GPT2, "--chunk-size", "64", "--strategy", "best-fit", "--json"]
    first, second = (
        subprocess.run(
            [python.with_name("defrag"), "pack", corpus, "-o", name, *flags],
            cwd=tmp_path, env=environment, capture_output=True, text=True,
        )
        for name in ("first", "second")
    )  # fmt: skip
    assert "compiling kernels" in first.stderr and len(second.stderr.splitlines()) == 1
    here = pack(corpus, 64, GPT2, strategy="best-fit")
    assert json.loads(second.stdout) == here.report()
    assert (load(tmp_path / "second")[0] == load(here.path)[0]).all()
