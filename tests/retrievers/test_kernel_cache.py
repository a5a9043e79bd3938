"""Whatever happens to the compiled kernels on disk, a later run gives the right results."""

import os
import resource
import subprocess
import sys
from types import ModuleType

import pytest
from numba.core import config
from support import write

from retrievers import kernels
from retrievers.kernels import needs_compiling

HELPERS = """
from typing import NamedTuple
import numpy as np
from retrievers.kernels import inline

SCALE, OFFSET, TABLE = 2, 0, np.array([0, 1])
Pair = NamedTuple("Pair", [("a", int), ("b", int)])

@inline
def scaled(value):
    return value * SCALE + TABLE[0]
"""
KERNEL = """
from retrievers import toy_helpers
from retrievers.kernels import kernel
from retrievers.toy_helpers import scaled

@kernel
def toy(pair):
    return scaled(pair.a) + toy_helpers.OFFSET
"""


@pytest.fixture
def named(tmp_path, monkeypatch):
    """Point all cache folders at empty ones, and return the one in NUMBA_CACHE_DIR."""
    monkeypatch.setattr(config, "CACHE_DIR", str(tmp_path / "named"))
    monkeypatch.setattr(kernels, "PACKAGE_FOLDER", tmp_path / "package")
    monkeypatch.setenv("DEFRAG_CACHE", str(tmp_path / "home"))
    kernels._warn_once.cache_clear()
    return tmp_path / "named" / kernels.KERNEL_FOLDER_NAME


@pytest.fixture
def imported(named, monkeypatch):
    def run(helpers=HELPERS):
        for name, source in (("toy_helpers", helpers), ("toy", KERNEL)):
            module = ModuleType(f"retrievers.{name}")
            monkeypatch.setitem(sys.modules, module.__name__, module)
            exec(source, vars(module))
        return module.toy, module.toy_helpers.Pair

    return run


@pytest.fixture
def run(imported):
    """Return a function that imports a kernel anew, calls it, and says whether it had to compile."""

    def call(helpers=HELPERS, a=3):
        toy, pair = imported(helpers)
        return toy(pair(a=a, b=5)), bool(toy.stats.cache_misses)

    return call


def test_a_kernel_is_compiled_once_for_each_signature(run, imported):
    assert needs_compiling(imported()[0])
    assert [run(), run(a=0.25)] == [(6, True), (0.5, True)]
    assert [run(), run(a=0.25), run("# moved\n" + HELPERS)] == [
        (6, False),
        (0.5, False),
        (6, False),
    ]
    assert not needs_compiling(imported()[0])


def test_a_change_in_another_file_is_noticed(run):
    assert run() == (6, True)
    changes = {
        ("value * SCALE", "value + SCALE"): 5,
        ("= 2, 0", "= 4, 0"): 12,
        ("= 2, 0", "= 2, 1"): 7,
        ("[0, 1]", "[9, 1]"): 15,
        ('("a", int), ("b", int)', '("b", int), ("a", int)'): 6,
    }
    for change, result in changes.items():
        assert run(HELPERS.replace(*change)) == (result, True)


def test_renaming_the_class_of_an_argument_compiles_the_kernel_again(run):
    assert run() == (6, True)
    renamed = HELPERS.replace('Pair = NamedTuple("Pair"', 'Pair = Couple = NamedTuple("Couple"')
    assert [run(renamed), run()] == [(6, True), (6, False)]


def test_a_damaged_or_misplaced_file_is_compiled_again(run, named):
    run(a=0.25)
    (other,) = named.iterdir()
    run()
    (file,) = set(named.iterdir()) - {other}
    good = file.read_bytes()
    flipped = good[:999] + bytes([good[999] ^ 1]) + good[1000:]
    for bad in (b"", good[:-100], flipped, other.read_bytes()):
        file.write_bytes(bad)
        assert [run(), run()] == [(6, True), (6, False)]


def test_warmed_kernels_load_where_nothing_can_be_written(run, named, tmp_path, caplog):
    run()
    (tmp_path / "named").rename(tmp_path / "package")
    assert run() == (6, False) and len(list(named.iterdir())) == 1
    (tmp_path / "named").rename(tmp_path / "gone")
    for name in ("named", "home"):  # a file in a folder's place stops even root
        write(tmp_path / name, "")
    assert run() == (6, False) and kernels.NOT_SAVED_WARNING not in caplog.text
    (tmp_path / "home").unlink()
    assert [run(a=0.25), run(a=0.25)] == [(0.5, True), (0.5, False)]


def test_code_for_another_processor_is_not_loaded(run, monkeypatch):
    (triple, *_), _ = kernels._list_cpu_targets()
    with monkeypatch.context() as patch:
        patch.setattr(kernels, "_list_cpu_targets", lambda: [(triple, "other", "+more")])
        run()
    assert run() == (6, True)


def test_a_full_disk_only_warns_and_leaves_no_partial_file(run, named, caplog):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    kernels.log.addHandler(caplog.handler)  # the command line's logger does not propagate
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, before[1]))
    try:
        found = run()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
        kernels.log.removeHandler(caplog.handler)
    assert found == (6, True) and not list(named.iterdir())
    assert kernels.NOT_SAVED_WARNING in caplog.text


def test_a_full_cache_folder_loses_its_oldest_files(run, named):
    for number in range(1100):
        os.utime(write(named / f"{number}.nbi", ""), (number, number))
    assert [run(), run()] == [(6, True), (6, False)]
    assert len(list(named.iterdir())) == 1000
    assert (named / "101.nbi").exists() and not (named / "100.nbi").exists()


def test_a_compiling_child_ends_with_its_killed_parent(tmp_path):
    write(tmp_path / "waits.py", "import time\ndef wait(): print(1, flush=True); time.sleep(90)")
    script = (
        "from defrag.api.warm import _run_in_child; import waits\n"
        "with _run_in_child(waits.wait): input()"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], cwd=tmp_path, **pipes) as parent:
        assert parent.stdout.readline() == b"1\n"
        parent.kill()
        # The child shares this pipe, which ends when both are gone.
        assert parent.communicate(timeout=60)[0] == b""
