"""An export's files are written in a folder of their own, and go to their place when all are whole."""

import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from defrag.exports.part import ExportFormat
from defrag.folder.upload import Notice, send, work_folder
from defrag.options import StrPath
from defrag.support.files import Lock, digest_of, load_value, naming, save_value
from defrag.support.stores import Place, Url, sizes_below
from defrag.support.workers import Workers


@dataclass(frozen=True)
class Staging:
    stem: Place
    folder: Path
    #: The export's. Scratch files may lie beside this folder.
    files: Path
    lock: Lock

    def left_by_us(self) -> list[str]:
        """The URLs that an unfinished upload from this folder was writing."""
        if not isinstance(url := self._notice_place, Url) or not (found := Notice(url, "").read()):
            return []
        owner, urls = load_value(self._receipts / "begun") or (None, [])
        return list(urls) if owner == found["owner"] else []

    @property
    def _notice_place(self) -> Place:
        return self.stem.with_name(f"{self.stem.name}.unfinished")

    @property
    def _receipts(self) -> Path:
        return self.folder / "receipts"

    def move_in(self, form: ExportFormat, stems: list[Place], workers: Workers) -> None:
        """The files that a trainer opens first go first and come last, so it never reads a part."""
        self.lock.refuse_lost()
        targets = {name: self.stem.parent / name for name in sorted(sizes_below(self.files))}
        last = [name for name in targets if re.search(f"(?:{form.opened_first})$", name)]
        old = {own for stem in stems for own in form.numbered_files(stem)} - {*targets.values()}
        url, notice = self._notice_place, None
        if isinstance(url, Url):
            owner, _ = load_value(self._receipts / "begun") or (uuid.uuid4().hex, [])
            urls = [*self.left_by_us(), *map(str, targets.values())]
            self._receipts.mkdir(exist_ok=True)
            save_value(self._receipts / "begun", [owner, urls])
            (notice := Notice(url, owner)).post(advice="The same export command finishes this.")
        for place in (*(targets[name] for name in last if len(targets) > 1), *old):
            place.unlink(missing_ok=True)
        for names in (targets.keys() - last, last):
            moves: Any = [(self.files / name, targets[name]) for name in sorted(names)]
            if notice:
                send(moves, self._receipts, notice, workers)
                continue
            for file, place in moves:
                place.parent.mkdir(parents=True, exist_ok=True)
                file.replace(place)
        if notice:
            notice.url.unlink()
            shutil.rmtree(self._receipts)


@contextmanager
def staging(stem: Place, work: StrPath | None) -> Iterator[Staging]:
    """Its name is always the same, so a killed export's is cleared."""
    folder = work_folder(stem, work, is_prefix=True).absolute()
    if isinstance(stem, Path):
        folder = stem.with_name(f".defrag-export-{digest_of(stem.name)}")
    folder.mkdir(parents=True, exist_ok=True)
    try:
        with (
            Lock(folder / "lock", stem) as lock,
            naming(stem if isinstance(stem, Path) else folder),
        ):
            for stale in folder.glob("scratch-*"):
                shutil.rmtree(stale)
            scratch = (
                folder / f"scratch-{uuid.uuid4().hex}"
            )  # a run that only stood still writes on
            (files := scratch / "files").mkdir(parents=True)
            try:
                yield Staging(stem, folder, files, lock)
            finally:
                if lock.is_ours():
                    shutil.rmtree(scratch)
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
