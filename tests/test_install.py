"""The built wheel works outside the checkout, with the base dependencies at their newest."""

import json
import os
import subprocess
import sys
import venv
from pathlib import Path

from support import GPT2, TEXTS, jsonl, load, write

ROOT = Path(__file__).parent.parent


def test_a_read_only_wheel_install_compiles_once(tmp_path, pack):
    subprocess.run(
        [sys.executable, "-m", "build", "--wheel", "-o", tmp_path, ROOT],
        check=True,
        capture_output=True,
    )
    venv.create(tmp_path / "env")
    python = tmp_path / "env/bin/python"
    install = ["-m", "pip", "--python", python, "install", "--quiet", "--no-compile"]
    subprocess.run(
        [sys.executable, *install, *tmp_path.glob("*.whl")], check=True, capture_output=True
    )
    (site,) = tmp_path.glob("env/lib/*/site-packages")
    assert not (site / "torch").exists()
    # A file in the cache folder's place stops even root from writing there.
    for package in [*site.glob("defrag/**/__init__.py"), site / "retrievers/__init__.py"]:
        write(package.with_name("__pycache__"), "")

    corpus = write(tmp_path / "a.jsonl", jsonl({"text": text + " <|endoftext|>"} for text in TEXTS))
    hub = os.environ.get("HF_HOME", str(Path.home() / ".cache/huggingface"))
    environment = {**os.environ, "XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": hub}
    environment.pop("NUMBA_CACHE_DIR", None)
    flags = ["--tokenizer", GPT2, "--chunk-size", "64", "--strategy", "best-fit", "--json"]
    first, second = (
        subprocess.run(
            [python.with_name("defrag"), "pack", corpus, "-o", name, *flags],
            cwd=tmp_path, env=environment, capture_output=True, text=True,
        )
        for name in ("first", "second")
    )  # fmt: skip
    assert "compiling kernels" in first.stderr and second.stderr == ""
    here = pack(corpus, 64, GPT2, strategy="best-fit")
    assert json.loads(second.stdout) == here.report()
    assert (load(tmp_path / "second")[0] == load(here.path)[0]).all()
