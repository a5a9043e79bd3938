"""Compile the numba kernels before they are needed.

`warm` does so ahead of time, for a container image, by packing a small corpus in the common ways.
`compile_planner_in_background` shortens a first `pack` that finds no compiled kernels. Both work in
a child process, which leaves its kernels in the disk cache of `retrievers/kernels.py`.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from defrag.documents.buffer import Buffer
from defrag.options import PackOptions
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.support.arrays import Array
from retrievers import Fragments, Search
from retrievers.kernels import (
    KERNEL_FOLDER_NAME,
    NOT_SAVED_WARNING,
    PACKAGE_FOLDER,
    PORTABLE_CPU,
)

# Kernels are compiled for each token dtype. These sizes give 16-bit and 32-bit tokens.
_VOCABULARY_SIZES = (3_000, 70_000)


def warm() -> Path:
    """Compile the numba kernels that `pack` commonly needs, so that later runs start sooner.

    Use it when you build a container image. The kernels run on any processor of this architecture.
    The function returns the folder that holds them, which later runs only need to read. It is in
    NUMBA_CACHE_DIR if that is set, and otherwise in the installed package.
    """
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or PACKAGE_FOLDER).absolute()
    folder = root / KERNEL_FOLDER_NAME
    folder.mkdir(parents=True, exist_ok=True)
    # A new process is needed because numba chooses its target processor only once in each.
    environment = os.environ | {
        "NUMBA_CACHE_DIR": str(root),
        "NUMBA_CPU_NAME": PORTABLE_CPU,
        "NUMBA_CPU_FEATURES": "",
        "DEFRAG_CACHE": os.devnull,  # Kernels must not be saved in the user's cache instead.
    }
    with (
        tempfile.TemporaryDirectory() as scratch,
        _run_in_child(_pack_samples, scratch, env=environment, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr
        messages = process.stderr.read().decode(errors="replace")
        if process.wait() != 0 or NOT_SAVED_WARNING in messages:
            raise ChildProcessError(
                f"The numba kernels could not be compiled into {folder}. The compiling process "
                f"said:\n{messages}"
            )
    return folder


@contextmanager
def compile_planner_in_background(dtype: str) -> Iterator[None]:
    """Compile the planner's kernels in a second process while the block runs.

    numba compiles one kernel at a time in a process, but processes share the cache on disk. Nothing
    waits for the child: if it has not reached a kernel, or fails on it, this process compiles it as
    usual. `dtype` is the name of the tokens' dtype.
    """
    with _run_in_child(_plan_sample, dtype, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL):
        yield


@contextmanager
def _run_in_child(
    function: Callable[..., None], *arguments: str, **popen_options: Any
) -> Iterator[subprocess.Popen[bytes]]:
    """Start `function(*arguments)` in a new interpreter that ends with this block or this process.

    The child watches this process by its id. It must not wait on its standard input instead, since
    on Windows a thread that does so can block the import of numpy.
    """
    script = f"""
import gc, sys

gc.disable()
sys.path[:] = {list(map(str, sys.path))!r}
from defrag.support.workers import exit_with_driver
exit_with_driver({os.getpid()})
from {function.__module__} import {function.__name__} as function
function(*{arguments!r})
"""
    command = [sys.executable, "-Pc", script]
    with subprocess.Popen(command, stdin=subprocess.DEVNULL, **popen_options) as process:
        try:
            yield process
        finally:
            process.kill()


def _pack_samples(scratch: str) -> None:
    """Pack and verify a small corpus below `scratch` in the common ways, to compile their kernels."""
    # These are imported here because `pack` imports this module, and only this child needs them.
    from tokenizers import Tokenizer, models, pre_tokenizers

    from defrag.api.pack import pack
    from defrag.packed_folder import verify

    texts = _make_sample_texts()
    # The strategies best-fit, random and pad need only some of the first job's kernels.
    jobs: list[tuple[list[Any], PackOptions]] = [
        (texts, {}),
        (texts, {"buffer_size": 150, "dedupe": "near", "validation": "10%"}),
        ([{"prompt": text, "completion": text} for text in texts], {}),
    ]
    for vocabulary_size in _VOCABULARY_SIZES:
        vocabulary = {f"w{token}": token for token in range(vocabulary_size)}
        tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        for number, (records, options) in enumerate(jobs):
            output = Path(scratch, f"{vocabulary_size}-{number}")
            options["eos"] = "w2000"
            pack(records, output, tokenizer=tokenizer, chunk_size=1024, **options)
            verify(output, records)


def _make_sample_texts() -> list[str]:
    """Return texts with topics, a shared footer and duplicates, since each has kernels of its own."""
    rng = np.random.default_rng(0)
    topic_count = 30
    words_per_topic = 40
    footer = range(60)
    texts = []
    for number in range(600):
        topic = number % topic_count
        body = rng.integers(words_per_topic, size=20 + number % 200) + topic * words_per_topic
        texts.append(" ".join(f"w{word}" for word in [*body, *footer]))
    return texts + texts[:20]


def _plan_sample(dtype: str) -> None:
    """Plan a tiny buffer of tokens of this dtype, to compile the planner's kernels."""
    document_count = 16
    length = 8
    docs = np.arange(document_count)
    buffer = Buffer(
        [np.arange(document_count * length, dtype=dtype)],
        np.zeros_like(docs),  # All documents lie in that one array.
        starts=docs * length,
        lengths=np.full_like(docs, length),
        docs=docs,
        pieces=None,
    )
    packer = Packer(Settings.from_options(4 * length, {"retriever": _NextFragmentRetriever()}))
    packer.plan_buffer(buffer, docs, np.random.default_rng(0))


class _NextFragmentRetriever:
    """A retriever that relates each fragment to the next one, and has no kernels.

    The child has no need to compile BM25's kernels, because the main process starts with those.
    """

    threshold = 0.5

    def index(self, fragments: Fragments) -> Search:
        def search(queries: Array, k: int, allowed: Array | None) -> tuple[Array, Array]:
            next_ids = (queries[:, None] + 1) % len(fragments)
            return next_ids, np.ones((len(queries), 1))

        return search
