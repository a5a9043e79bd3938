"""Who runs the tasks: this process's threads, local processes, or the caller's executor."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Annotated, Any, TypedDict, TypeVar

from tqdm import tqdm

from defrag.support.errors import DefragError, checked, log, require

T = TypeVar("T")
_Arguments = Sequence[tuple[Any, ...]]

# Threads start at once, and kernels and tokenizers release the GIL. Parsing records does not, so it
# limits how many threads can be kept busy; with two, processes are no faster.
_MOST_THREADS = 4
_BYTES_WORTH_PROCESSES = 256 << 20
_PROCESS_BYTES = 512 << 20  # the least that a worker can do with
_LONGEST_RUN = 256  # blocks or shards in a task, so that its memory does not grow with the corpus
TOKENIZER_THREADS = "RAYON_NUM_THREADS"
_RESUME = "run the command again to resume"


def worker_count(workers: int | None) -> int:
    if workers is not None:
        return int(checked("workers", workers, kind=int, low=1, high=1 << 16))
    import loky  # knows of affinity masks and container limits

    cores = int(loky.cpu_count())
    return min(cores, max(usable_memory() // _PROCESS_BYTES, _MOST_THREADS))


def usable_memory(root: Path = Path("/")) -> int:
    """The machine's bytes, or fewer if a control group limits them, as containers and Slurm do."""
    import psutil

    limits, groups = [int(psutil.virtual_memory().total)], root / "proc/self/cgroup"
    for line in groups.read_text().splitlines() if groups.exists() else ():
        _, controllers, own = line.split(":", 2)
        top, name = ("memory", "memory.limit_in_bytes") if controllers else ("", "memory.max")
        for group in (Path(own), *Path(own).parents) if controllers in ("", "memory") else ():
            file = root / "sys/fs/cgroup" / top / group.relative_to("/") / name
            if os.access(file, os.R_OK) and (text := file.read_text().strip()).isdigit():
                limits.append(int(text))
    return min(limits)


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int
    #: Whether they share one machine, so that a lone task may use the cores of the idle ones.
    local: bool
    show_progress: bool
    #: Set to end the tasks on this process's threads early.
    stop: threading.Event = field(default_factory=threading.Event)
    #: Tasks that are handed out at a time. By default, enough to keep all workers busy.
    at_once: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Within a task, there are no others to hand work to."""
        return Workers, (_AtOnce(), 1, True, False)

    @property
    def one_process(self) -> bool:
        return self.local and isinstance(self.executor, ThreadPoolExecutor)

    def threads_each(self, tasks: int) -> int:
        return max(1, self.count // max(tasks, 1)) if self.local else 1

    def within_memory(self, bytes_each: int, tasks: int) -> "Workers":
        """For tasks that take so much. A cluster's memory is its owner's to share out."""
        if not self.local or (fitting := usable_memory() // bytes_each) >= min(self.count, tasks):
            return self
        sizes = bytes_each / 2**30, usable_memory() / 2**30
        advice = "a lower --memory allows more" if fitting else "if it is killed, lower --memory"
        log.warning("tasks of %.1f GB in %.1f GB: %d at a time; %s", *sizes, fitting or 1, advice)
        return replace(self, at_once=fitting or 1)

    @contextmanager
    def sized(self, work_bytes: Callable[[], int]) -> Iterator["Workers"]:
        """These, or local processes where the work, in decoded bytes, is worth starting them."""
        is_many = self.one_process and self.count > _MOST_THREADS
        if not is_many or work_bytes() < _BYTES_WORTH_PROCESSES:
            yield self
            return
        import loky  # starts clean interpreters, and needs no __main__ guard in the caller

        single = dict.fromkeys((TOKENIZER_THREADS, "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
        start = {"env": single, "initializer": _end_with, "initargs": (os.getpid(),)}
        processes = loky.ProcessPoolExecutor(self.count, timeout=60, **start)
        try:
            yield replace(self, executor=processes)
        except futures.BrokenExecutor as error:
            problem = "a worker was killed, perhaps for memory"
            raise ChildProcessError(f"{problem}; {_RESUME}") from error
        finally:
            processes.shutdown(kill_workers=True)

    def over_blocks(
        self, stage: str, task: Callable[[Any, list[int]], list[T]], given: Any, blocks: int
    ) -> list[T]:
        """task(given, positions) for runs of the blocks, or of shards; their results end to end."""
        runs = [(given, list(run)) for run in self.runs_of(blocks)]
        return [result for run in self.results(stage, task, runs) for result in run]

    def runs_of(self, count: int, longest: int = _LONGEST_RUN) -> list[range]:
        """Enough to share so many things out evenly."""
        step = max(min(-(-count // (8 * self.count)), longest), 1)
        return [range(count)[first : first + step] for first in range(0, count, step)]

    def run(
        self, stage: str, task: Callable[..., T], arguments: _Arguments, *how: Any, **named: Any
    ) -> list[T]:
        return list(self.results(stage, task, arguments, *how, **named))

    def results(
        self,
        stage: str,
        task: Callable[..., T],
        arguments: _Arguments,
        unit: str = "task",
        meter: tuple[int, Callable[[], int]] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Iterator[T]:
        """task(*a) for each a, in order. Progress is in tasks, or by a `meter`: a total and a count."""
        started = time.perf_counter()
        running: dict[futures.Future[T], int] = {}
        ready: dict[int, T] = {}
        waiting, given_out = list(enumerate(arguments))[::-1], 0
        hidden = None if self.show_progress else True  # None: shown on a terminal only
        size, done = meter or (len(arguments), lambda: given_out + len(ready))
        bar = tqdm(
            None, stage, size, unit=unit, unit_scale=bool(meter), disable=hidden, leave=False
        )
        try:
            while waiting or running:
                while waiting and len(running) < (self.at_once or 4 * self.count):
                    number, given = waiting.pop()
                    running[self.executor.submit(task, *given)] = number
                for future in futures.wait(running, 0.5, futures.FIRST_COMPLETED).done:
                    ready[running.pop(future)] = future.result()
                while given_out in ready:
                    yield ready.pop(given_out)
                    given_out += 1
                if meanwhile:  # not at once: the tasks need the GIL most as they start
                    meanwhile()
                    meanwhile = None
                if not bar.disable:
                    bar.update(done() - bar.n)
        finally:
            for future in running:
                future.cancel()
            if running and self.one_process:  # none may write on once the output's lock is gone
                self.stop.set()
                futures.wait(running)
                self.stop.clear()
            bar.close()
        log.debug("%s took %.3f s", stage, time.perf_counter() - started)


class _AtOnce(Executor):
    def submit(self, task: Callable[..., T], /, *given: Any, **named: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        future.set_result(task(*given, **named))
        return future


#: For a caller that has no workers.
ALONE = Workers(_AtOnce(), 1, True, False, at_once=1)


class Running(TypedDict, total=False):
    """Who does a command's work. The result is the same for all."""

    workers: Annotated[int | None, "Cores to use, or tasks that the executor runs at once."]
    executor: Annotated[Executor | None, "Run the tasks on this."]
    scheduler: Annotated[str | None, "Run the tasks on the Dask cluster at this address."]
    progress: Annotated[bool, "Show progress on a terminal, which is the default."]


@contextmanager
def start_workers(
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Iterator[Workers]:
    """From the arguments that every command has."""
    count = worker_count(workers)
    if scheduler is None and executor is None:
        with _tokenizer_threads(count), ThreadPoolExecutor(count) as threads:
            yield Workers(threads, count, True, progress)
        return
    if scheduler is None and executor is not None:
        yield Workers(executor, count, False, progress)
        return
    if executor is not None:
        raise DefragError("give a scheduler or an executor, not both")
    distributed = require("distributed", "dask")
    try:
        client = distributed.Client(scheduler, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DefragError(f"no Dask scheduler answers at {scheduler} ({error})") from error
    with client:
        if not client.nthreads():
            log.warning("waiting for a worker to join %s", scheduler)
            client.wait_for_workers(1)
        try:
            count = workers or max(sum(client.nthreads().values()), 1)
            yield Workers(client.get_executor(pure=False), count, False, progress)
        except (distributed.KilledWorker, futures.CancelledError) as error:
            # Not a DefragError: the work so far is good, and must be kept.
            raise ConnectionError(f"the cluster lost a task ({error}); {_RESUME}") from error


def _end_with(parent: int) -> None:
    """A worker whose driver was killed would write on, beside the run that resumes."""
    import psutil

    def watch() -> None:
        while psutil.Process().ppid() == first and psutil.pid_exists(parent):
            time.sleep(0.2)
        os._exit(1)

    first = psutil.Process().ppid()
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _tokenizer_threads(count: int) -> Iterator[None]:
    """`tokenizers` has one pool of threads for all callers, sized from the environment at first use."""
    is_unset = TOKENIZER_THREADS not in os.environ
    os.environ.setdefault(TOKENIZER_THREADS, str(count))
    try:
        yield
    finally:
        if is_unset:
            os.environ.pop(TOKENIZER_THREADS, None)
