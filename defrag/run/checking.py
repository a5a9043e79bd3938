"""Check the work on disk: what an earlier run left, and all of it again before it is published."""

from collections.abc import Mapping
from pathlib import Path

from defrag.folder.manifest import Manifest
from defrag.folder.output import STAGED
from defrag.run.job import Destination, Job
from defrag.support.errors import DefragError
from defrag.support.files import PARTIAL, are_whole, is_sound
from defrag.support.workers import Workers


def remove_damaged(job: Job, workers: Workers) -> Path | None:
    """Each damaged file, and all of the later stages, which may have read it. Gives the first."""
    stages = [[path for path in folder.rglob("*.*") if _is_sealed(path)] for folder in job.folders]
    paths = [path for stage in stages for path in stage]
    tasks = [(paths[first :: workers.count],) for first in range(min(workers.count, len(paths)))]
    damaged = {path for found in workers.run("checking", _damaged, tasks) for path in found}
    for number, stage in enumerate(stages):
        if own := sorted(damaged.intersection(stage)):
            for path in (*(path for later in stages[:number:-1] for path in later), *own):
                path.unlink()
            return own[0]
    return None


def refuse_damaged(job: Job, made: Mapping[Destination, Manifest], workers: Workers) -> None:
    path, tasks = remove_damaged(job, workers), []
    for place, manifest in made.items():
        tasks += [(place.staged, {name: entry}) for name, entry in manifest["files"].items()]
    whole = zip(tasks, workers.run("checking", are_whole, tasks, unit="file"), strict=True)
    staged = (folder / min(files) for (folder, files), is_whole in whole if not is_whole)
    if path := path or next(staged, None):
        raise DefragError(f"{path} was damaged during the run; the same command makes it again")


def _is_sealed(path: Path) -> bool:
    return path.parent.name != STAGED and not path.name.endswith(PARTIAL)


def _damaged(paths: list[Path]) -> list[Path]:
    return [path for path in paths if not is_sound(path)]
