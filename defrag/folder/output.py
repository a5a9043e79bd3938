"""Look after an output folder while it is being made, and publish it when it is complete.

`pack`, `shuffle` and `remove` build their result in a work folder inside the output. The output is
locked meanwhile, and an interrupted run resumes from the saved work. At the end, `publish_files`
puts the finished files in place. `export` uses that function too.

    DIR/.defrag-work/job.json           what is being made, and from what
    DIR/.defrag-work/<stage>/           a stage's results, named by all that they depend on
    DIR/.defrag-work/<job>/             the last stage's results
    DIR/.defrag-work/<job>/staged/      the files of the new packed folder
    DIR/.defrag-work/<job>/layout.json  its shape and split, once the shuffle is decided
    DIR/.defrag-work/<job>/shard-N.json marks a staged shard as finished
    DIR/.defrag-work/<job>/valid/       the same for DIR-valid, which is published with DIR
    DIR/.defrag-work/failed             the error that stopped the last run, if one did
    DIR/.defrag-work/publishing         exists while the staged files move into DIR

If the output is a URL, all of this lies in a local folder, and remote_output.py sends the result.
"""

import json
import shutil
from collections.abc import Container, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, NotRequired, Protocol, TypedDict

from defrag.folder.manifest import (
    MANIFEST,
    WORK,
    JobDescription,
    Manifest,
    list_data_files,
    list_names,
    locate_validation_folder,
    read_manifest,
)
from defrag.folder.reader import StoredFolder
from defrag.options import StrPath
from defrag.support.errors import DefragError, first_line, format_flag, log
from defrag.support.files import (
    PARTIAL_SUFFIX,
    Checksum,
    WriterLock,
    compute_checksum,
    compute_digest,
    files_match_checksums,
    has_valid_checksum,
    is_same_location,
    load_json,
    open_atomic,
    parse_location,
    save_json,
)
from defrag.support.stores import Location, Url
from defrag.support.workers import Workers

# The names in the table above, and that of the lock file, which lies beside .defrag-work.
JOB = "job.json"
STAGED = "staged"
LAYOUT = "layout.json"
VALID = "valid"
FAILED = "failed"
PUBLISHING = "publishing"
LOCK = ".defrag-lock"
#: In a store, the files that will replace a folder's wait below this name in it.
STAGING_PREFIX = ".defrag-staged"
#: An empty object of this name is written and deleted, to learn whether a store accepts writes.
PROBE = ".defrag-probe"

#: A message about changed inputs or settings names at most this many changes.
_MAX_CHANGES_NAMED = 5


@contextmanager
def open_output(
    name: StrPath, overwrite: bool, workers: Workers, work: StrPath | None = None
) -> Iterator["Output"]:
    """Lock the output folder of this name or URL, and yield it for one run to write.

    Open packed inputs only inside this context. It first finishes what an interrupted run was
    publishing, and an input may be the output itself.

    Args:
        work: If the output is a URL, the local folder below which the work is kept.
    """
    location = parse_location(name)
    if isinstance(location, Url):
        from defrag.folder import remote_output, upload  # which build on this module

        output_class: type[Output] = remote_output.RemoteOutput
        local_folder = upload.choose_work_folder(location, work)
        is_users_folder = False
    else:
        check_no_work_option(work)
        output_class = Output
        local_folder = location
        is_users_folder = local_folder.exists()

    check_is_no_file(local_folder)
    local_folder.mkdir(parents=True, exist_ok=True)
    try:
        with WriterLock(local_folder / LOCK, location) as lock:
            output = output_class(location, local_folder, lock, workers, overwrite=overwrite)
            try:
                output.prepare()
                yield output
            except Exception as error:
                if lock.is_ours():
                    output.mark_failed(error)
                raise
            finally:
                if lock.is_ours() and not output.has_work_to_keep():
                    output.discard_work()
    finally:
        if not is_users_folder and not any(local_folder.iterdir()):
            local_folder.rmdir()


def check_is_no_file(folder: Path) -> None:
    """Raise DefragError if something other than a folder lies where this folder should."""
    if folder.exists() and not folder.is_dir():
        raise DefragError(f"{folder} exists and is not a folder. Choose another path.")


def check_no_work_option(work: StrPath | None) -> None:
    """Raise DefragError if --work was given for a local output, which keeps its work with it."""
    if work is not None:
        raise DefragError("--work has no effect unless the output is a URL. Leave it out.")


def find_job_folder(output: Path) -> Path | None:
    """Return the last stage's work folder of the run that writes `output`, if one has begun."""
    job = load_json(output / WORK / JOB)
    if not job:
        return None
    return output / WORK / compute_digest(job)


def locate_shard_marker(shards_folder: Path, shard: int) -> Path:
    """Return the path of the file that marks a staged shard as finished."""
    return shards_folder / f"shard-{shard}.json"


# Putting finished files in place


@dataclass(frozen=True)
class FileSet:
    """Finished files that readers use together, such as a packed folder, and where they belong.

    All names are relative paths, which are the same below `staged` and below `destination`.
    """

    staged: Location
    destination: Location
    #: The new files. If there are none, the set is only deleted from its destination.
    names: Sequence[str]
    #: The files that readers open first, such as a manifest. Without these, they read nothing.
    entry_names: Sequence[str]
    #: The old files at the destination that no new file replaces.
    stale_names: Sequence[str]

    def was_moved(self, name: str) -> bool:
        """Return whether an interrupted attempt has already moved this new file into place."""
        return name in self.names and not (self.staged / name).exists()


class Transfer(Protocol):
    """A way to change the files at a destination. Both methods must be safe to repeat."""

    def delete(self, file_set: FileSet, names: Sequence[str]) -> None:
        """Delete these files from the set's destination, if they are there."""

    def put(self, file_set: FileSet, names: Sequence[str]) -> None:
        """Bring these staged files to the set's destination, in place of any old ones."""


def publish_files(file_sets: Sequence[FileSet], transfer: Transfer) -> None:
    """Put finished files in place, so that no reader ever sees a mix of old and new ones.

    A set's entry files are absent for as long as its other files change. Those of the first set are
    withdrawn first and arrive last. So if the training data comes first, it never looks finished
    beside validation data of another split.

    After a kill at any point, calling this again finishes the job.
    """
    # A lone file cannot be mixed with anything, so the old one may stay in case an upload fails.
    changed_files = sum(len(file_set.names) + len(file_set.stale_names) for file_set in file_sets)
    if changed_files > 1:
        for file_set in file_sets:
            old_entries = [name for name in file_set.entry_names if not file_set.was_moved(name)]
            transfer.delete(file_set, old_entries)

    for file_set in reversed(file_sets):
        new_entries = [name for name in file_set.names if name in file_set.entry_names]
        other_files = [name for name in file_set.names if name not in file_set.entry_names]
        transfer.delete(file_set, file_set.stale_names)
        transfer.put(file_set, other_files)
        transfer.put(file_set, new_entries)


class DiskTransfer:
    """The `Transfer` to a destination on a disk, which moves the files there."""

    def delete(self, file_set: FileSet, names: Sequence[str]) -> None:
        for name in names:
            (file_set.destination / name).unlink(missing_ok=True)

    def put(self, file_set: FileSet, names: Sequence[str]) -> None:
        assert isinstance(file_set.staged, Path) and isinstance(file_set.destination, Path)
        for name in names:
            source = file_set.staged / name
            target = file_set.destination / name
            if not source.exists():
                continue  # An interrupted attempt has moved it.
            target.parent.mkdir(parents=True, exist_ok=True)
            # From another file system, `move` would write into the old file, which may be a hard
            # link that another packed folder shares.
            target.unlink(missing_ok=True)
            shutil.move(source, target)


# The output folder of a run


class PublishingMarker(TypedDict):
    """The content of the file `publishing`, from which a later run can finish publishing."""

    job: JobDescription
    #: The checksums of the new folder's files, and then of its validation folder's if it has one.
    files: list[dict[str, Checksum]]
    #: Only for a store: for each folder that is still to be replaced, its old manifest's hash.
    replaced: NotRequired[list[str | None]]
    #: Only for a store: whether the manifests know of removed or held-out documents.
    remembers: NotRequired[bool]


class JobDigests(TypedDict):
    """The digests by which a run recognises its job in one that was interrupted."""

    whole: str
    #: A digest of only the settings, and of those inputs that are not packed folders.
    request: str


def digest_job(job: JobDescription) -> JobDigests:
    """Return the digests of a job."""
    unpacked_inputs = [entry for entry in job["inputs"] if "packed" not in entry]
    request = compute_digest([job["settings"], unpacked_inputs])
    return JobDigests(whole=compute_digest(job), request=request)


class StagedFolder(NamedTuple):
    """A packed folder that is being published."""

    staged: Path
    destination: Location
    #: The new files, with the manifest. There are none if the old folder is only to be deleted.
    checksums: dict[str, Checksum]

    @property
    def manifest_hash(self) -> str | None:
        """The hash of the new manifest, or None if there is no new folder."""
        return self.checksums[MANIFEST]["xxh3_128"] if self.checksums else None

    def to_file_set(self) -> FileSet:
        """Look at what the destination holds now, and return the changes that it needs."""
        return FileSet(
            self.staged,
            self.destination,
            names=list(self.checksums),
            entry_names=[MANIFEST],
            stale_names=list_stale_names(self.destination, self.checksums),
        )


def list_stale_names(folder: Location, new_names: Container[str]) -> list[str]:
    """Return the names of a packed folder's data files that none of the new files replaces."""
    return [file.name for file in list_data_files(folder) if file.name not in new_names]


class Output:
    """A locked output folder on a disk. `open_output` makes it.

    A command calls `begin`, writes its files to the folders in `staged`, and calls `publish`.

    Attributes:
        path: Where the result belongs.
        home: The local folder that holds the work. On a disk it is the same as `path`.
        spool: A folder for temporary files that is there even before `begin`.
    """

    def __init__(
        self,
        path: Location,
        local_folder: Path,
        lock: WriterLock,
        workers: Workers,
        *,
        overwrite: bool,
    ) -> None:
        self.path = path
        self.home = local_folder
        self._work_root = local_folder.absolute() / WORK
        self.spool = self._work_root / "spool"
        self._lock = lock
        self._workers = workers
        self._overwrite = overwrite
        #: The folders that this run replaces: the output, and its validation folder once claimed.
        self._destinations = [path]
        #: The job that has begun, until it is being published.
        self._job: JobDescription | None = None
        #: The job of an interrupted run whose publishing this run has finished.
        self._recovered_job: JobDigests | None = None

    def prepare(self) -> None:
        """Finish what an interrupted run was publishing, or else check that we may write here."""
        if (self._work_root / PUBLISHING).exists():
            self._recover()
        if self._recovered_job is None:
            self._check_destinations()
        self.spool.mkdir(parents=True, exist_ok=True)

    def claim_validation(self) -> None:
        """Declare that DIR-valid is replaced along with DIR, or deleted if there is no new one."""
        self._destinations = [self.path, locate_validation_folder(self.path)]
        if self._recovered_job is None:
            self._check_destinations()

    def has_made(self, job: JobDescription, inputs: Sequence[StoredFolder] = ()) -> bool:
        """Return whether the interrupted run that `prepare` finished has done this very job.

        `inputs` are the packed folders among the job's inputs.
        """
        if self._recovered_job is None:
            return False
        is_in_place = any(is_same_location(folder.location, self.path) for folder in inputs)
        if is_in_place:
            # That run has replaced its own input, so the packed inputs cannot be compared.
            return self._recovered_job["request"] == digest_job(job)["request"]
        return self._recovered_job["whole"] == compute_digest(job)

    def begin(self, job: JobDescription) -> list[Path]:
        """Start or resume a job, and return a work folder for each of its stages.

        Saved work that this job cannot use is deleted.
        """
        if self._recovered_job is not None and not self.has_made(job):
            self._check_destinations()
        unfinished_job = load_json(self._work_root / JOB)
        if unfinished_job:
            log.warning("%s", self._check_may_follow(unfinished_job, job))

        stage_names = [*job["stages"], compute_digest(job)]
        for entry in self._work_root.iterdir():
            if entry.name not in (JOB, self.spool.name, *stage_names):
                _delete_tree(entry)
        save_json(self._work_root / JOB, job)
        self._job = job

        stage_folders = [self._work_root / name for name in stage_names]
        for folder in (*stage_folders, *self.staged):
            folder.mkdir(parents=True, exist_ok=True)
        return stage_folders

    @property
    def staged(self) -> list[Path]:
        """The folders in which to build the output and, if it was claimed, its validation folder."""
        assert self._job is not None
        return self._locate_staged(self._job)[: len(self._destinations)]

    def publish(self, *manifests: Manifest) -> None:
        """Put the staged files in place, given the output's manifest and perhaps DIR-valid's."""
        self._lock.check_not_lost()
        job = self._job
        assert job is not None
        self._job = None

        checksums = []
        for staged, manifest in zip(self._locate_staged(job), manifests, strict=False):
            with open_atomic(staged / MANIFEST) as file:
                file.write(json.dumps(manifest, indent=1).encode() + b"\n")
            checksums.append(manifest["files"] | {MANIFEST: compute_checksum(staged / MANIFEST)})
        marker = PublishingMarker(job=job, files=checksums)
        self._extend_marker(marker, manifests)
        save_json(self._work_root / PUBLISHING, marker)
        self._finish_publishing(marker)
        self.discard_work()

    def mark_failed(self, error: Exception) -> None:
        """Record why the job failed, for a reader that follows the folder and for the next run.

        After an error, the next run may well have other input or options, and needs no --overwrite.
        """
        if self._job is not None:
            with suppress(OSError):  # the disk may be what failed, and that error is on its way
                save_json(self._work_root / FAILED, first_line(error))

    def has_work_to_keep(self) -> bool:
        """Return whether a later run could use the work, or a follower must learn of a failure."""
        return (self._work_root / PUBLISHING).exists() or any(self._work_root.glob("tokens-*/*"))

    def discard_work(self) -> None:
        """Delete all saved work, in an order that makes a kill in between harmless.

        job.json goes first, so that nothing is resumed from what is left. The marker `publishing`
        goes last, so that the next run still learns that the job is done.
        """
        _delete_tree(self._work_root / JOB)
        for entry in list(self._work_root.glob("*")):
            if entry.name != PUBLISHING:
                _delete_tree(entry)
        _delete_tree(self._work_root / PUBLISHING)
        _delete_tree(self._work_root)

    def _check_destinations(self) -> None:
        """Raise DefragError unless this run may replace what its destinations hold."""
        for destination in self._destinations:
            self._check_may_replace(destination)

    def _check_may_replace(self, folder: Location) -> None:
        """Raise DefragError if the folder needs --overwrite, or has files that are not ours."""
        names = set(list_names(folder)) - {WORK, LOCK, STAGING_PREFIX, PROBE}
        if names and not self._overwrite:
            problem = "already holds packed data" if MANIFEST in names else "is not empty"
            raise DefragError(f"{folder} {problem}. Choose another folder, or pass --overwrite.")
        # Publishing deletes every file that is named like ours, so each must really be ours.
        listed_files = read_manifest(folder)["files"] if MANIFEST in names else {}
        for file in list_data_files(folder):
            if file.name not in listed_files:
                raise DefragError(
                    f"{file} is in the way: it is named like a file of a packed folder, but no "
                    "manifest lists it. Move it, or choose another folder."
                )

    def _check_may_follow(self, unfinished_job: JobDescription, job: JobDescription) -> str:
        """Return what becomes of an earlier run's unfinished work, or refuse to throw it away."""
        if compute_digest(unfinished_job) == compute_digest(job):
            return f"This run is resuming the unfinished work in {self.path}."
        changes = "; ".join(_list_changes(unfinished_job, job)[:_MAX_CHANGES_NAMED])
        has_failed = (self._work_root / FAILED).exists()
        if not (_have_same_tokens(unfinished_job, job) or self._overwrite or has_failed):
            raise DefragError(
                f"{self.path} holds unfinished work from other input or settings ({changes}). "
                "Restore them to resume that work, or pass --overwrite to go on with the new ones."
            )
        shared_stages = set(unfinished_job["stages"]) & set(job["stages"])
        if shared_stages:
            return (
                f"This run is resuming the unfinished work in {self.path}, and reusing the stages "
                f"that are still valid after these changes: {changes}."
            )
        return (
            f"This run is starting again, because the unfinished work in {self.path} cannot be "
            f"used after these changes: {changes}."
        )

    def _locate_staged(self, job: JobDescription) -> list[Path]:
        """Return where a job builds the output, and where it would build the validation folder."""
        last_stage = self._work_root / compute_digest(job)
        return [last_stage / STAGED, last_stage / VALID / STAGED]

    def _list_staged_folders(self, marker: PublishingMarker) -> list[StagedFolder]:
        """Return the output and its validation folder, which has no files if there is no new one."""
        staged, staged_validation = self._locate_staged(marker["job"])
        validation_checksums = marker["files"][1] if len(marker["files"]) > 1 else {}
        validation_path = locate_validation_folder(self.path)
        return [
            StagedFolder(staged, self.path, marker["files"][0]),
            StagedFolder(staged_validation, validation_path, validation_checksums),
        ]

    def _recover(self) -> None:
        """Finish what an interrupted run was publishing, or give it up if a file is damaged."""
        marker = load_json(self._work_root / PUBLISHING)
        if marker and self._are_files_intact(marker):
            self._recovered_job = digest_job(marker["job"])
            self._finish_publishing(marker)
            self.discard_work()
            return
        log.warning(
            "The files that an interrupted run was moving into %s are damaged, so this run makes "
            "them again.",
            self.path,
        )
        self._abandon_publishing()
        (self._work_root / PUBLISHING).unlink()

    # `RemoteOutput` overrides the four methods below for a store.

    def _extend_marker(self, marker: PublishingMarker, manifests: Sequence[Manifest]) -> None:
        """Add what else `_finish_publishing` needs to know. On a disk that is nothing."""

    def _finish_publishing(self, marker: PublishingMarker) -> None:
        """Move the staged files into place. This is safe to repeat from any point."""
        output, validation = self._list_staged_folders(marker)
        # `begin` makes the validation folder's staged folder only if that was claimed.
        replaces_validation = validation.staged.exists()
        is_published = not (output.staged / MANIFEST).exists()
        if not is_published:
            file_sets = [output.to_file_set()]
            if replaces_validation:
                file_sets.append(validation.to_file_set())
            publish_files(file_sets, DiskTransfer())
        if replaces_validation and not validation.checksums:
            assert isinstance(validation.destination, Path)
            with suppress(OSError):  # it does not exist, or holds other files of the user's
                validation.destination.rmdir()

    def _are_files_intact(self, marker: PublishingMarker) -> bool:
        """Return whether every new file has its checksum, whether it has moved yet or not."""
        for staged, destination, checksums in self._list_staged_folders(marker):
            assert isinstance(destination, Path)
            for name, checksum in checksums.items():
                folder = staged if (staged / name).exists() else destination
                if not files_match_checksums(folder, {name: checksum}):
                    return False
        return True

    def _abandon_publishing(self) -> None:
        """Delete the mix of old and new files, so that this run can make the output again."""
        self._overwrite = True
        folders = [self.path]
        if any(self._work_root.glob(f"*/{VALID}/{STAGED}")):
            folders.append(locate_validation_folder(self.path))
        for folder in folders:
            for file in [*folder.glob(MANIFEST), *list_data_files(folder)]:
                file.unlink()


def _have_same_tokens(old: JobDescription, new: JobDescription) -> bool:
    """Return whether two jobs tokenize the same inputs in the same way, in their first stage."""
    has_same_first_stage = bool(old["stages"]) and old["stages"][:1] == new["stages"][:1]
    return has_same_first_stage and old["inputs"] == new["inputs"]


def _list_changes(old: JobDescription, new: JobDescription) -> list[str]:
    """Return a phrase for each difference between two jobs, which are known to differ."""
    old_inputs = {entry["name"]: entry for entry in old["inputs"]}
    new_inputs = {entry["name"]: entry for entry in new["inputs"]}
    changes = []
    for name in old_inputs | new_inputs:
        if name not in new_inputs:
            changes.append(f"input {name} is gone")
        elif name not in old_inputs:
            changes.append(f"input {name} is new")
        elif old_inputs[name] != new_inputs[name]:
            changes.append(f"input {name} changed")

    for name, value in new["settings"].items():
        old_value = old["settings"].get(name)
        # Digests are compared because the old values went through JSON, where tuples become lists.
        if compute_digest(old_value) == compute_digest(value):
            continue
        if name == "sources":
            changes.append("a [[source]] table changed")
        else:
            changes.append(
                f"{format_flag(name)} was {_format_setting(old_value)} and is now "
                f"{_format_setting(value)}"
            )
    for key, description in (("defrag_version", "version of defrag"), ("tokenizer", "tokenizer")):
        if old.get(key) != new.get(key):
            changes.append(f"the {description} changed")

    if changes:
        return changes
    if list(old_inputs) != list(new_inputs):
        return ["the order of the inputs changed"]
    if old.get("inherited") != new["inherited"]:
        return ["the texts that a packed folder keeps out of training changed"]
    return ["the retriever changed, or has no fingerprint to recognise it by"]


def _format_setting(value: object) -> str:
    """Return an option's value for a message, without the ".0" of a whole number."""
    if value is None:
        return "not set"
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value)


def _delete_tree(path: Path, retries: int = 2) -> None:
    """Delete a file, or a folder with all that it holds, if it exists."""
    try:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)
    except OSError:
        if retries == 0:
            raise
        # A task of a failed run may still be writing, so a folder can refill while it is deleted.
        _delete_tree(path, retries - 1)


# The work folders of `pack`, and damage to them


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
        log.warning(
            "The work file %s is damaged, so this run makes it again, with everything that "
            "depends on it.",
            damaged,
        )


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
    verdicts = workers.run("checking", files_match_checksums, tasks, unit="file")
    for (folder, checksums), is_intact in zip(tasks, verdicts, strict=True):
        if damaged is None and not is_intact:
            damaged = folder / next(iter(checksums))
    if damaged is not None:
        raise DefragError(
            f"{damaged} was damaged during the run. Run the same command to make it again."
        )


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
    return path.parent.name != STAGED and not path.name.endswith(PARTIAL_SUFFIX)


def _find_damaged(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not has_valid_checksum(path)]
