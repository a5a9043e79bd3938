"""An output folder while it is being made: locked, resumable, and swapped in only when whole.

DIR/.defrag-work/job.json           what is being made, from what
DIR/.defrag-work/<stage>/           a stage's results, named by all that they depend on
DIR/.defrag-work/<job>/             the last stage's
DIR/.defrag-work/<job>/staged/      the new packed folder
DIR/.defrag-work/<job>/layout.json  its shape and side, once the shuffle is decided
DIR/.defrag-work/<job>/shard-N.json marks a staged shard as finished
DIR/.defrag-work/<job>/valid/       the same for DIR-valid, which is published with DIR
DIR/.defrag-work/failed             why the last run stopped, if by an error
DIR/.defrag-work/publishing         present while the staged files move into DIR

For a URL, all that lies in a local folder, from which the staged files are sent.
"""

import json
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from defrag.folder.manifest import (
    MANIFEST,
    WORK,
    Manifest,
    Recipe,
    names_in,
    our_files,
    read_manifest,
    validation_folder,
)
from defrag.folder.reader import StoredFolder
from defrag.folder.upload import Delivery, manifest_mark, work_folder
from defrag.options import StrPath
from defrag.support.errors import DefragError, first_line, flag_of, log
from defrag.support.files import (
    PARTIAL,
    Checksum,
    Lock,
    are_whole,
    atomic,
    describe_file,
    digest_of,
    is_sound,
    load_value,
    save_value,
)
from defrag.support.stores import Place, Url, is_same, place_of
from defrag.support.workers import Workers

LOCK = ".defrag-lock"
JOB = "job.json"
STAGED = "staged"
LAYOUT = "layout.json"
_PUBLISHING = "publishing"
VALID = "valid"
FAILED = "failed"
_RECEIPTS = "receipts"
_OLD_MANIFEST = "old-manifest.json"


@contextmanager
def output_folder(
    name: StrPath, overwrite: bool, workers: Workers, work: StrPath | None = None
) -> Iterator["Output"]:
    """Open packed inputs only within this: it finishes an interrupted run's move into its place."""
    home = work_folder(path := place_of(name), work)
    if home.exists() and not home.is_dir():
        raise DefragError(f"{home} exists and is not a folder")
    created = not home.exists() or home != path
    home.mkdir(parents=True, exist_ok=True)
    try:
        with Lock(home / LOCK, path) as lock:
            kind = SentOutput if isinstance(path, Url) else Output
            output = kind(path, home, overwrite, lock, workers)
            try:
                output.prepare()
                yield output
            except Exception as error:
                if lock.is_ours():
                    output.mark_failed(error)
                raise
            finally:
                if lock.is_ours() and not output.has_work():
                    output.discard_work()
    finally:
        if created and not any(home.iterdir()):
            home.rmdir()


def job_folder(path: Path) -> Path | None:
    """Where the run that writes `path` keeps its work, if one has begun."""
    job = load_value(path / WORK / JOB)
    return job and path / WORK / digest_of(job)


def shard_marker(work: Path, shard: int) -> Path:
    return work / f"shard-{shard}.json"


class Output:
    def __init__(self, path: Any, home: Path, overwrite: bool, lock: Lock, pool: Workers) -> None:
        self.path, self._overwrite, self._lock, self._workers = path, overwrite, lock, pool
        self._places: list[Place] = [path]
        self.home, self._root = home, home.absolute() / WORK
        self.spool = self._root / "spool"
        #: The job that has begun, and until it is published, the folder of its last stage.
        self._job: Recipe | None = None
        self._work: Any = None
        #: The job of an interrupted run that had only its files left to move in.
        self._recovered: Any = None
        #: In a store, which has no locks: what each of the places held when this run began.
        self._replaced: list[str | None] = []

    def prepare(self) -> None:
        if (self._root / _PUBLISHING).exists():
            self._recover()
        if self._recovered is None:
            self._refuse_existing()
        self.spool.mkdir(parents=True, exist_ok=True)

    def claim_validation(self) -> None:
        """DIR-valid is replaced along with DIR, or deleted if there is no new one."""
        self._places = [self.path, validation_folder(self.path)]
        if self._recovered is None:
            self._refuse_existing()

    def _moves(self, work: Path) -> list[tuple[Path, Any]]:
        """For the folder and for its validation folder: where it is built, and where it goes."""
        return [(work / STAGED, self.path), (work / VALID / STAGED, validation_folder(self.path))]

    def _recover(self) -> None:
        """Finish moving the files in. If one is damaged, take them all back instead."""
        marker = load_value(self._root / _PUBLISHING)
        if marker and self._is_whole(marker):
            self._recovered = marker["job"]
            self._move_in(marker)
            return
        log.warning("the files on their way into %s are damaged; making them again", self.path)
        self._take_back()
        (self._root / _PUBLISHING).unlink()

    def _take_back(self) -> None:
        self._overwrite, is_split = True, any(self._root.glob(f"*/{VALID}/{STAGED}"))
        for place in [self.path, validation_folder(self.path)] if is_split else [self.path]:
            for entry in [*place.glob(MANIFEST), *our_files(place)]:
                entry.unlink()

    def _is_whole(self, marker: Any) -> bool:
        """Each file, whether it has moved yet or not."""
        moves = self._moves(self._root / digest_of(marker["job"]))
        return all(
            are_whole(staged if (staged / name).exists() else place, {name: files[name]})
            for (staged, place), files in zip(moves, marker["files"], strict=False)
            for name in files
        )

    def has_work(self) -> bool:
        """Whether a later run could use any of it, or a follower must learn that it failed."""
        return (self._root / _PUBLISHING).exists() or any(self._root.glob("tokens-*/*"))

    def mark_failed(self, error: Exception) -> None:
        """Tells a follower; and the next run, that its input or options may well differ."""
        if self._work:
            with suppress(OSError):  # the disk may be what failed, and that error is on its way
                save_value(self._root / FAILED, first_line(error))

    def has_made(self, job: Recipe, inputs: Sequence[StoredFolder] = ()) -> bool:
        """Whether an interrupted run turned out to have done this job, from these packed `inputs`."""
        if self._recovered is None:
            return False
        if not any(is_same(own.location, self.path) for own in inputs):
            return digest_of(self._recovered) == digest_of(job)
        return _asked(self._recovered) == _asked(job)  # a run in place has changed its own input

    def begin(self, job: Recipe) -> list[Path]:
        """The folder for the work of each of this job's stages."""
        name = digest_of(job)
        if self._recovered is not None and not self.has_made(job):
            self._refuse_existing()
        if old := load_value(self._root / JOB):
            changed = "; ".join(_differences(old, job)[:5])
            if digest_of(old) == name:
                log.warning("resuming the unfinished work in %s", self.path)
            elif not (_same_tokens(old, job) or self._overwrite or (self._root / FAILED).exists()):
                raise DefragError(
                    f"{self.path} holds unfinished work from other input or settings ({changed}); "
                    "restore them to resume, or go on with --overwrite"
                )
            elif {*old["stages"]} & {*job["stages"]}:
                kept = f"keeping what tokens still hold, though {changed}"
                log.warning("resuming the unfinished work in %s; %s", self.path, kept)
            else:
                log.warning("starting again: %s", changed)
        for stale in self._root.iterdir():
            if stale.name not in (JOB, self.spool.name, name, *job["stages"]):
                _remove(stale)
        save_value(self._root / JOB, job)
        folders = [self._root / stage for stage in (*job["stages"], name)]
        self._job, self._work = job, folders[-1]
        for folder in (*folders, *self.staged):
            folder.mkdir(parents=True, exist_ok=True)
        return folders

    @property
    def staged(self) -> list[Path]:
        """Where the new folder is built, and its validation folder if that was claimed."""
        return [staged for staged, _ in self._moves(self._work)[: len(self._places)]]

    def publish(self, *manifests: Manifest) -> None:
        """The folder's own, and perhaps that of its validation folder."""
        files, folders = [], self.staged
        self._lock.refuse_lost()
        self._work = None
        for staged, manifest in zip(folders, manifests, strict=False):
            with atomic(staged / MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode() + b"\n")
            files.append(manifest["files"] | {MANIFEST: describe_file(staged / MANIFEST)})
        marker: Any = {"job": self._job, "files": files, "replaced": self._replaced}
        marker["remembers"] = len(self._places) > 1 or any(own.get("removed") for own in manifests)
        save_value(self._root / _PUBLISHING, marker)
        self._move_in(marker)

    def discard_work(self) -> None:
        entries = self._root.glob("*")
        for entry in sorted(entries, key=lambda e: (e.name == _PUBLISHING, e.name != JOB)):
            _remove(entry)
        _remove(self._root)

    def _move_in(self, marker: Any) -> None:
        """Safe to repeat from any point. DIR has no manifest while old and new files mix."""
        (staged, _), (valid, beside) = self._moves(self._root / digest_of(marker["job"]))
        if (staged / MANIFEST).exists():
            _vacate(self.path, staged)
            if (valid / MANIFEST).exists():
                beside.mkdir(exist_ok=True)
                _vacate(beside, valid)
                _fill(beside, valid)
            elif len(marker["files"]) == 1 and valid.exists() and beside.exists():
                _vacate(beside, valid)
                if not any(beside.iterdir()):
                    beside.rmdir()
            _fill(self.path, staged)
        self.discard_work()

    def _refuse_existing(self) -> None:
        for path in self._places:
            if isinstance(path, Url) and Delivery.is_unfinished(path):
                continue  # `begin` asks whose it is
            names = sorted(name for name in names_in(path) if name not in (WORK, LOCK))
            if names and not self._overwrite:
                holds = "already holds a packing" if MANIFEST in names else "is not empty"
                raise DefragError(f"{path} {holds}; choose another folder, or pass --overwrite")
            ours = read_manifest(path)["files"] if MANIFEST in names else ()
            for file in our_files(path):
                if file.name not in ours:
                    raise DefragError(f"{file} is in the way: no manifest lists it")


class SentOutput(Output):
    """In a store. The staged files stay until all have arrived."""

    def _refuse_existing(self) -> None:
        self._replaced = list(map(manifest_mark, self._places))
        super()._refuse_existing()

    def begin(self, job: Recipe) -> list[Path]:
        for place in self._places:
            Delivery(place, digest_of(job)).refuse_other(self._overwrite)
        if not self._replaced:  # an interrupted upload was finished first
            self._replaced = list(map(manifest_mark, self._places))
        log.info("working in %s", self.home)
        return super().begin(job)

    def _deliveries(self, marker: Any) -> list[tuple[Delivery, Path, dict[str, Checksum], Any]]:
        """Those that are still owed, with the staged folder, its files, and the old manifest's mark."""
        job = digest_of(marker["job"])
        parts: Any = self._moves(self._root / job), [*marker["files"], {}], marker["replaced"]
        own = zip(*parts, strict=False)
        return [(Delivery(place, job), staged, files, old) for (staged, place), files, old in own]

    def _is_whole(self, marker: Any) -> bool:
        return all(are_whole(staged, files) for _, staged, files, _ in self._deliveries(marker))

    def _take_back(self) -> None:
        """What was sent has no manifest, and is marked as unfinished."""

    def _move_in(self, marker: Any) -> None:
        owed = self._deliveries(marker)
        for delivery, _, files, old in owed:
            own = files[MANIFEST]["xxh3_128"] if files else None
            if manifest_mark(delivery.place) not in (None, old, own):
                (self._root / _PUBLISHING).unlink()
                raise DefragError(f"another run has written {delivery.place} since this one began")
        for delivery, *_ in owed:
            delivery.vacate(marker["remembers"])
        for delivery, staged, files, _ in reversed(owed):
            delivery.fill(staged, list(files), self._root / _RECEIPTS, self._workers)
        save_value(self._root / _PUBLISHING, marker | {"replaced": []})  # none is owed now
        self.discard_work()


def _asked(job: Recipe) -> str:
    return digest_of([job["settings"], [own for own in job["inputs"] if "packed" not in own]])


def _same_tokens(old: Recipe, new: Recipe) -> bool:
    same_stage = bool(old["stages"]) and old["stages"][:1] == new["stages"][:1]
    return same_stage and old["inputs"] == new["inputs"]


def _vacate(path: Path, staged: Path) -> None:
    if (path / MANIFEST).exists():
        shutil.move(path / MANIFEST, staged / _OLD_MANIFEST)
    if (staged / _OLD_MANIFEST).exists():
        # The old manifest listed all of them, or we had not begun.
        for file in our_files(path):
            file.unlink()
        (staged / _OLD_MANIFEST).unlink()


def _fill(path: Path, staged: Path) -> None:
    for name in [*read_manifest(staged)["files"], MANIFEST]:
        if (staged / name).exists():
            shutil.move(staged / name, path / name)


def _remove(path: Path, retries: int = 2) -> None:
    try:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
    except OSError:
        if not retries:
            raise
        # A task of a failed run may still be writing, so a folder can refill while it is removed.
        _remove(path, retries - 1)


def _differences(old: Recipe, new: Recipe) -> list[str]:
    before, after = ({i["name"]: i for i in job["inputs"]} for job in (old, new))
    found = []
    for name in before | after:
        if before.get(name) != after.get(name):
            change = "is gone" if name not in after else "changed" if name in before else "is new"
            found.append(f"input {name} {change}")
    for name, value in new["settings"].items():
        if digest_of(was := old["settings"].get(name)) != digest_of(value):
            found.append(f"{flag_of(name)} was {was}, is {value}")
    makers = "defrag_version", "tokenizer"
    found += [f"the {key} changed" for key in makers if old.get(key) != new.get(key)]
    reordered = list(before) != list(after)
    other = "the retriever changed, or has no fingerprint"
    return found or ["the order of the inputs changed" if reordered else other]


@dataclass(frozen=True)
class WorkFolders:
    """Where the stages of `pack` keep their results while they make one packed folder."""

    tokens: Path
    buffers: Path
    plans: Path
    shards: Path
    #: Temporary files, which no later run uses.
    scratch: Path
    #: The manifest's entry `job`, which tells this packing from any other.
    name: str

    @classmethod
    def of_stages(cls, folders: Sequence[Path]) -> "WorkFolders":
        """Name the folders that `Output.begin` returns."""
        tokens, buffers, plans, shards = folders
        return cls(tokens, buffers, plans, shards, shards.with_name("scratch"), shards.name)

    @property
    def staged(self) -> Path:
        """The folder in which the packed folder's own files wait to be published."""
        return self.shards / STAGED

    def for_validation_folder(self) -> "WorkFolders":
        """Create and return the work folders of the validation folder, which shares the tokens."""
        buffers, plans, shards = (f / VALID for f in (self.buffers, self.plans, self.shards))
        for folder in (buffers, plans, shards):
            folder.mkdir(exist_ok=True)
        return WorkFolders(
            self.tokens, buffers, plans, shards, self.scratch, f"{self.name}-{VALID}"
        )


def remove_damaged_work(work: WorkFolders, workers: Workers) -> None:
    """Delete the damaged files that an earlier run left, so that this run makes them again."""
    damaged = _remove_damaged(work, workers)
    if damaged is not None:
        log.warning("%s is damaged; making it again, with all that follows from it", damaged)


def check_work_is_intact(
    work: WorkFolders, staged_files: Mapping[Path, Mapping[str, Checksum]], workers: Workers
) -> None:
    """Stop if a work file, or a file that waits in one of the staged folders, has been damaged."""
    damaged = _remove_damaged(work, workers)
    tasks = [
        (folder, {name: checksum})
        for folder, checksums in staged_files.items()
        for name, checksum in checksums.items()
    ]
    verdicts = workers.run("checking", are_whole, tasks, unit="file")
    for (folder, checksums), is_intact in zip(tasks, verdicts, strict=True):
        if damaged is None and not is_intact:
            damaged = folder / next(iter(checksums))
    if damaged is not None:
        raise DefragError(f"{damaged} was damaged during the run; the same command makes it again")


def _remove_damaged(work: WorkFolders, workers: Workers) -> Path | None:
    """Delete the damaged files of the earliest stage that has any, and return the first of them.

    All files of the later stages are deleted too, since they may have been made from damaged ones.
    """
    by_stage = [
        [path for path in folder.rglob("*.*") if _ends_in_checksum(path)]
        for folder in (work.tokens, work.buffers, work.plans, work.shards)
    ]
    paths = [path for of_stage in by_stage for path in of_stage]
    tasks = [(paths[first :: workers.count],) for first in range(min(workers.count, len(paths)))]
    damaged = {path for part in workers.run("checking", _find_damaged, tasks) for path in part}
    for stage, of_stage in enumerate(by_stage):
        damaged_here = sorted(damaged.intersection(of_stage))
        if damaged_here:
            # The last stage goes first, so that a kill in between leaves the damage to be found.
            for of_later_stage in reversed(by_stage[stage + 1 :]):
                for path in of_later_stage:
                    path.unlink()
            for path in damaged_here:
                path.unlink()
            return damaged_here[0]
    return None


def _ends_in_checksum(path: Path) -> bool:
    """Return whether this is a finished work file. Staged files have their checksums elsewhere."""
    return path.parent.name != STAGED and not path.name.endswith(PARTIAL)


def _find_damaged(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not is_sound(path)]
