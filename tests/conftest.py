"""Configures pytest and Hypothesis, and defines the fixtures that all tests share."""

import itertools
import os
import sys

import pytest
from hypothesis import HealthCheck, settings
from support import jsonl, topical, write

import defrag
from defrag.read import json_files
from defrag.read import packed as packed_module

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")

# --quick skips these files and folders, because they import torch, download, install or train a
# tokenizer. In other files, it skips the tests that are marked `full`.
FULL_FILES = (
    "training", "test_code_layouts.py", "test_compare.py", "test_conversations.py",
    "test_defragment.py", "test_docs.py", "test_export.py", "test_export_groups.py",
    "test_fine_tuning.py", "test_install.py", "test_listings.py", "test_retrievers.py", "test_declared.py",
    "test_stores.py", "test_tokenizers.py", "test_trial.py",
)  # fmt: skip


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="only tests without torch or downloads")


def pytest_configure(config):
    if config.getoption("quick"):
        config.option.markexpr = "not full"
        os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_CACHE=os.devnull)
        sys.modules["torch"] = None  # so that importing it fails, even where it is installed


def pytest_ignore_collect(collection_path, config):
    if config.getoption("quick") and collection_path.name in FULL_FILES:
        return True
    return None  # False would overrule pytest's own reasons to ignore a path


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    """Keep the tests out of the user's own cache folder."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("DEFRAG_CACHE", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def pack(tmp_path):
    """Return a function that packs into a new folder, by default with the bytes tokenizer."""
    numbers = itertools.count()

    def run(inputs, chunk_size=256, tokenizer="bytes", **options):
        output = tmp_path / f"packed-{next(numbers)}"
        return defrag.pack(inputs, output, tokenizer=tokenizer, chunk_size=chunk_size, **options)

    return run


@pytest.fixture(scope="session")
def records():
    """Return 600 synthetic records on a few topics."""
    return topical(600)


@pytest.fixture(scope="session")
def corpus(tmp_path_factory, records):
    """Return the path of a JSON lines file that holds `records`."""
    return write(tmp_path_factory.mktemp("corpus") / "corpus.jsonl", jsonl(records))


@pytest.fixture(scope="session")
def packed(tmp_path_factory, corpus):
    """Return `corpus` as a packed folder. All tests share it, so none may change it."""
    output = tmp_path_factory.mktemp("packed") / "out"
    return defrag.pack(corpus, output, tokenizer="bytes", chunk_size=2048)


@pytest.fixture(scope="session")
def wide_tokenizer(tmp_path_factory):
    """Return the folder of a tokenizer with 70,000 ids, of which 0 is the EOS.

    That is enough for a corpus whose tokens are all different, and too many for uint16.
    """
    from tokenizers import Tokenizer, models, pre_tokenizers

    tokenizer = Tokenizer(models.WordLevel({f"w{i}": i for i in range(70_000)}, unk_token="w1"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    folder = tmp_path_factory.mktemp("wide")
    tokenizer.save(str(folder / "tokenizer.json"))
    write(folder / "tokenizer_config.json", '{"eos_token": "w0"}')
    return folder


@pytest.fixture
def small_parts(monkeypatch):
    """Shrink blocks and partitions, so that a small corpus has several of each.

    Its tokens then also go through the external shuffle, as those of a large corpus do.
    """
    monkeypatch.setattr("defrag.documents.fetch._MAX_BYTES_IN_PLACE", 0)
    monkeypatch.setattr(json_files, "BLOCK_BYTES", 16_384)
    monkeypatch.setattr(packed_module, "BLOCK_BYTES", 65_536)
    monkeypatch.setattr(packed_module, "_SPANS_PER_PARTITION", 400)
