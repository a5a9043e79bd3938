"""`warm`: compile the kernels of the common jobs ahead of time, by running each on a small corpus."""

import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from tokenizers import Tokenizer, models, pre_tokenizers

from defrag.api.pack import pack
from defrag.options import PackOptions
from defrag.packed_folder import verify
from defrag.run.warming import child
from retrievers.kernel_cache import FOLDER, NOT_KEPT, PACKAGE, PORTABLE


def warm() -> Path:
    """Compile what `pack` commonly needs, for any processor of this architecture.

    Returns the folder of the kernels: in NUMBA_CACHE_DIR if that is set, or else in the package.
    """
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or PACKAGE).absolute()
    (folder := root / FOLDER).mkdir(parents=True, exist_ok=True)
    # numba chooses its processor once in a process.
    flags = {"NUMBA_CACHE_DIR": str(root), "NUMBA_CPU_NAME": PORTABLE, "NUMBA_CPU_FEATURES": ""}
    flags["DEFRAG_CACHE"] = os.devnull  # no other folder may stand in for this one
    with (
        tempfile.TemporaryDirectory() as scratch,
        child(_run_jobs, scratch, env=os.environ | flags, stderr=subprocess.PIPE) as process,
    ):
        assert process.stderr
        said = process.stderr.read().decode(errors="replace")
        if process.wait() or NOT_KEPT in said:
            raise ChildProcessError(f"the kernels could not be compiled into {folder}:\n{said}")
    return folder


def _run_jobs(scratch: str) -> None:
    rng = np.random.default_rng(0)
    # Topics, a footer and copies, since each has kernels that run only where it is found.
    rows = [[*rng.integers(40, size=20 + n % 200) + n % 30 * 40, *range(60)] for n in range(600)]
    texts = [" ".join(f"w{word}" for word in row) for row in rows + rows[:20]]
    # The strategies best-fit, random and pad need only some of the first job's kernels.
    jobs: list[tuple[list[Any], PackOptions]] = [
        (texts, {}),
        (texts, {"buffer_size": 150, "dedupe": "near", "validation": "10%"}),
        ([{"prompt": text, "completion": text} for text in texts], {}),
    ]
    for words in (3_000, 70_000):  # kernels are compiled for each width of token
        tokenizer = Tokenizer(models.WordLevel({f"w{word}": word for word in range(words)}, "w0"))
        tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
        for number, (records, options) in enumerate(jobs):
            output, options["eos"] = Path(scratch, f"{words}-{number}"), "w2000"
            pack(records, output, tokenizer=tokenizer, chunk_size=1024, **options)
            verify(output, records)
