"""Where an export's files go, and how they move in once all are whole."""

import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

import filelock

from .._support.errors import DefragError
from .._support.files import digest_of, naming
from .part import ExportFormat


@contextmanager
def staging(stem: Path) -> Iterator[Path]:
    """A folder beside the output. Its name is always the same, so a killed export's is cleared."""
    folder = stem.with_name(f".defrag-export-{digest_of(stem.name)}")
    folder.mkdir(exist_ok=True)
    lock = filelock.FileLock(folder / "lock")
    try:
        lock.acquire(timeout=0)
    except filelock.Timeout as error:
        raise DefragError(f"another export is writing to {stem}") from error
    try:
        if (files := folder / "files").exists():
            shutil.rmtree(files)
        files.mkdir()
        with naming(stem):
            yield files
    finally:
        lock.release()
        shutil.rmtree(folder)


def source_labels(names: Iterable[str]) -> dict[str, str]:
    """A different, harmless end of a file name for each source. Without sources, one empty end."""
    labels: dict[str, str] = {}
    for name in sorted(names):
        label = "-" + re.sub(r"\W+", "_", name)[:60]
        while label.lower() in map(str.lower, labels.values()):
            label += "_"
        labels[name] = label
    return labels or {"": ""}


def validation_stem(stem: Path, form: ExportFormat) -> Path:
    return stem if form.validation_files else Path(f"{stem}-valid")


def refuse_in_the_way(stem: Path, form: ExportFormat, overwrite: bool) -> None:
    if form.check:
        form.check(stem)
    if (taken := _taken(stem, form)) and not overwrite:
        raise DefragError(f"{taken[0]} exists; choose another path, or pass --overwrite")


def refuse_old_validation(stem: Path, form: ExportFormat) -> None:
    inside = form.validation_files
    old = list(stem.glob(inside)) if inside else _taken(validation_stem(stem, form), form)
    if old and _taken(stem, form):
        problem = "is from an earlier split, and would overlap the new training data"
        raise DefragError(f"{old[0]} {problem}: remove it")


def _taken(stem: Path, form: ExportFormat) -> list[Path]:
    if form.suffixes:
        return [path for suffix in form.suffixes if (path := Path(f"{stem}{suffix}")).exists()]
    return [stem] if stem.is_file() or any(stem.glob("*")) else []


def move_in(staging: Path, stems: list[Path], form: ExportFormat) -> None:
    if form.numbered:
        for stem in stems:
            for old in list(stem.rglob("*")):
                if re.fullmatch(form.numbered, old.relative_to(stem).as_posix()):
                    old.unlink()
    for file in sorted(path for path in staging.rglob("*") if path.is_file()):
        target = stems[0].parent / file.relative_to(staging)
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
