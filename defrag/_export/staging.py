"""An export's files are written in a folder of their own, and go to their place when all are whole."""

import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from .._folder.sending import send, work_folder
from .._options.options import StrPath
from .._support.files import digest_of, naming
from .._support.locking import Lock
from .._support.stores import Place, Url, sizes_below
from .._support.workers import Workers
from .part import ExportFormat


@dataclass(frozen=True)
class Staging:
    stem: Place
    folder: Path
    #: The export's. Scratch files may lie beside this folder.
    files: Path
    lock: Lock

    def resumes(self) -> bool:
        """Whether what lies in the place was left by an upload from this folder."""
        return any(self.folder.glob("receipts/*")) and self._notice.is_file()

    @property
    def _notice(self) -> Place:
        return self.stem.with_name(f"{self.stem.name}.unfinished")

    def move_in(self, form: ExportFormat, stems: list[Place], workers: Workers) -> None:
        """The files that a trainer opens first go first and come last, so it never reads a part."""
        self.lock.refuse_lost()
        targets = {name: self.stem.parent / name for name in sorted(sizes_below(self.files))}
        last = [name for name in targets if re.search(f"(?:{form.opened_first})$", name)]
        old = {own for stem in stems for own in form.numbered_files(stem)} - {*targets.values()}
        if isinstance(notice := self._notice, Url):
            (self.folder / "receipts").mkdir(exist_ok=True)
            (self.folder / "receipts/begun").touch()
            notice.write_bytes(b"The same export command finishes this.\n")
        for place in (*(targets[name] for name in last if len(targets) > 1), *old):
            place.unlink(missing_ok=True)
        for names in (targets.keys() - last, last):
            moves = [(self.files / name, targets[name]) for name in sorted(names)]
            if urls := [(file, place) for file, place in moves if isinstance(place, Url)]:
                send(urls, self.folder / "receipts", workers)
            for file, place in moves:
                if isinstance(place, Path):
                    place.parent.mkdir(parents=True, exist_ok=True)
                    file.replace(place)
        if isinstance(notice, Url):
            notice.unlink()
            shutil.rmtree(self.folder / "receipts")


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
            if (scratch := folder / "scratch").exists():
                shutil.rmtree(scratch)
            (files := scratch / "files").mkdir(parents=True)
            try:
                yield Staging(stem, folder, files, lock)
            finally:
                if lock.is_ours():
                    shutil.rmtree(scratch)
    finally:
        if not any(folder.iterdir()):
            folder.rmdir()
