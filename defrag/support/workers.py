"""This module runs the tasks of every step: on threads, on local processes, or on a cluster.

A command calls `start_workers` once, and hands the `Workers` to its steps. A step makes a list of
argument tuples and calls `Workers.run`. Results come back in the order of the arguments, so they
never depend on who ran the tasks.
"""

import math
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

from defrag.support import clusters
from defrag.support.clusters import RESUME_ADVICE, TOKENIZER_THREADS
from defrag.support.errors import DefragError, check_value, log

T = TypeVar("T")
#: The total amount of work, and a function that returns how much of it is done.
ProgressMeter = tuple[int, Callable[[], int]]

#: Up to so many workers are always threads. Threads start at once, and kernels and tokenizers
#: release the GIL. Parsing records does not, which limits how many threads can be kept busy.
_MAX_THREADS = 4
#: Less work than this, in decoded bytes, does not repay the time that processes take to start.
_BYTES_WORTH_PROCESSES = 256 << 20
#: The least memory that a worker process can do with.
_MIN_PROCESS_BYTES = 512 << 20
#: The most blocks or shards in a task, so that a task's memory does not grow with the corpus.
_MAX_ITEMS_PER_TASK = 256
#: More tasks even out the workers' loads, but each has a fixed cost.
_TASKS_PER_WORKER = 8


class WorkerOptions(TypedDict, total=False):
    """The options that say who does a command's work. They never change its result."""

    workers: Annotated[
        int | None, "Use this many cores, or let the executor run this many tasks at once."
    ]
    executor: Annotated[Executor | None, "Run the tasks on this executor."]
    scheduler: Annotated[str | None, "Run the tasks on the Dask or Ray cluster at this address."]
    progress: Annotated[bool, "Show progress on a terminal, which is the default."]


@dataclass(frozen=True)
class Workers:
    """An executor, with what steps must know to divide their work among its `count` workers."""

    executor: Executor
    count: int
    #: Whether all run on this machine, so that a lone task may use the cores of the idle ones.
    local: bool
    show_progress: bool
    #: Long tasks on this process's threads watch this event, and end early when it is set.
    stop: threading.Event = field(default_factory=threading.Event)
    #: The most tasks that are submitted at a time. None means enough to keep all workers busy.
    max_in_flight: int | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle as a single inline worker, since a task has no others to hand work to."""
        return Workers, (_InlineExecutor(), 1, True, False)

    @property
    def one_process(self) -> bool:
        """Whether the workers are threads of this process, so that tasks can share objects."""
        return self.local and isinstance(self.executor, ThreadPoolExecutor)

    def run(
        self,
        stage: str,
        task: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        unit: str = "task",
        meter: ProgressMeter | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[T]:
        """Call `task` with each tuple of arguments, and return the results in the same order.

        The parameters are those of `results`.
        """
        return list(self.results(stage, task, arguments, unit, meter, meanwhile))

    def results(
        self,
        stage: str,
        task: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        unit: str = "task",
        meter: ProgressMeter | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> Iterator[T]:
        """Call `task` with each tuple of arguments, and yield the results in the same order.

        Args:
            stage, unit: The label and the unit of the progress bar.
            meter: What the progress bar shows, if not the number of finished tasks.
            meanwhile: A function that is called once, on this thread, while the tasks run.
        """
        start_time = time.perf_counter()
        max_in_flight = self.max_in_flight or 4 * self.count
        running: dict[futures.Future[T], int] = {}  # each with its position among the arguments
        finished: dict[int, T] = {}  # the results that wait for an earlier one
        submitted = 0
        yielded = 0

        def count_finished_tasks() -> int:
            return yielded + len(finished)

        total, count_done = meter or (len(arguments), count_finished_tasks)
        bar = self._open_progress_bar(stage, total, unit, abbreviate=meter is not None)
        try:
            while submitted < len(arguments) or running:
                while submitted < len(arguments) and len(running) < max_in_flight:
                    running[self.executor.submit(task, *arguments[submitted])] = submitted
                    submitted += 1
                # The time-out keeps the progress bar moving during long tasks.
                for future in futures.wait(running, 0.5, futures.FIRST_COMPLETED).done:
                    finished[running.pop(future)] = future.result()
                while yielded in finished:
                    yield finished.pop(yielded)
                    yielded += 1
                # This comes after the first wait, because tasks need the GIL most as they start.
                if meanwhile:
                    meanwhile()
                    meanwhile = None
                if not bar.disable:
                    bar.update(count_done() - bar.n)
        finally:
            self._cancel(list(running))
            bar.close()
        log.debug("%s took %.3f s", stage, time.perf_counter() - start_time)

    def map_block_ranges(
        self, stage: str, task: Callable[[Any, list[int]], list[T]], context: Any, blocks: int
    ) -> list[T]:
        """Call `task(context, positions)` for consecutive parts of `range(blocks)`.

        Each call returns a list, and those lists are joined in order. It serves for shards too.
        """
        arguments = [(context, list(positions)) for positions in self.split_range(blocks)]
        joined = []
        for task_results in self.results(stage, task, arguments):
            joined.extend(task_results)
        return joined

    def split_range(self, count: int, longest: int = _MAX_ITEMS_PER_TASK) -> list[range]:
        """Split `range(count)` into enough ranges to share the work evenly, none above `longest`."""
        even_length = math.ceil(count / (_TASKS_PER_WORKER * self.count))
        length = max(min(even_length, longest), 1)
        return [range(start, min(start + length, count)) for start in range(0, count, length)]

    def threads_per_task(self, tasks: int) -> int:
        """Return how many threads each task may use when only so many tasks share the cores."""
        if not self.local:
            return 1
        return max(1, self.count // max(tasks, 1))

    def within_memory(self, bytes_each: int, tasks: int) -> "Workers":
        """Return workers that run no more tasks of this size at once than fit in memory.

        A cluster's workers are returned as they are, since its memory is its owner's to share out.
        """
        if not self.local:
            return self
        memory = usable_memory()
        tasks_that_fit = memory // bytes_each
        if tasks_that_fit >= min(self.count, tasks):
            return self
        max_in_flight = max(tasks_that_fit, 1)
        advice = "Lower --memory to run more of them at once."
        if tasks_that_fit == 0:
            advice = "If the run is killed for lack of memory, lower --memory."
        log.warning(
            "Each task may need %.1f GB, and %.1f GB of memory is usable, so the tasks run %d at "
            "a time. %s",
            bytes_each / 2**30,
            memory / 2**30,
            max_in_flight,
            advice,
        )
        return replace(self, max_in_flight=max_in_flight)

    @contextmanager
    def sized_for(self, work_bytes: Callable[[], int]) -> Iterator["Workers"]:
        """Yield local processes in place of threads if those would be faster, or else these workers.

        `work_bytes` returns the size of the work in decoded bytes. It is called only if needed.
        """
        has_too_many_threads = self.one_process and self.count > _MAX_THREADS
        if not has_too_many_threads or work_bytes() < _BYTES_WORTH_PROCESSES:
            yield self
            return
        import loky  # it starts clean interpreters, and needs no __main__ guard in the caller

        thread_limits = {
            TOKENIZER_THREADS: "1",
            "OMP_NUM_THREADS": "1",
            "OPENBLAS_NUM_THREADS": "1",
        }
        processes = loky.ProcessPoolExecutor(
            self.count,
            timeout=60,
            env=thread_limits,
            initializer=exit_with_driver,
            initargs=(os.getpid(),),
        )
        try:
            yield replace(self, executor=processes)
        except futures.BrokenExecutor as error:
            problem = "A worker was killed, perhaps because the machine ran out of memory."
            raise ChildProcessError(f"{problem} {RESUME_ADVICE}") from error
        finally:
            processes.shutdown(kill_workers=True)

    def _open_progress_bar(self, label: str, total: int, unit: str, *, abbreviate: bool) -> tqdm:
        disable = (
            None if self.show_progress else True
        )  # for tqdm, None means "unless on a terminal"
        return tqdm(
            desc=label, total=total, unit=unit, unit_scale=abbreviate, disable=disable, leave=False
        )

    def _cancel(self, unfinished: list[futures.Future[T]]) -> None:
        """Cancel the tasks that have not started, and stop those that run on our own threads."""
        for future in unfinished:
            future.cancel()
        # No thread may go on writing once the output's lock has been released.
        if unfinished and self.one_process:
            self.stop.set()
            futures.wait(unfinished)
            self.stop.clear()


class _InlineExecutor(Executor):
    """An executor that runs each task on the calling thread, as soon as it is submitted."""

    def submit(self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        future: futures.Future[T] = futures.Future()
        future.set_result(task(*args, **kwargs))
        return future


#: These run every task on the calling thread. They are for a caller that has no workers.
INLINE_WORKERS = Workers(_InlineExecutor(), 1, local=True, show_progress=False, max_in_flight=1)


@contextmanager
def start_workers(
    workers: int | None = None,
    executor: Executor | None = None,
    scheduler: str | None = None,
    progress: bool = True,
) -> Iterator[Workers]:
    """Yield the workers that a command's `WorkerOptions` ask for. By default they are threads."""
    count = choose_worker_count(workers)
    if scheduler is not None and executor is not None:
        raise DefragError("Pass either a scheduler or an executor, not both.")
    if scheduler is not None:
        with clusters.connect(scheduler) as cluster:
            count = workers or max(cluster.count_slots(), 1)
            yield Workers(cluster.executor, count, local=False, show_progress=progress)
    elif executor is not None:
        yield Workers(executor, count, local=False, show_progress=progress)
    else:
        with limit_tokenizer_threads(count), ThreadPoolExecutor(count) as threads:
            yield Workers(threads, count, local=True, show_progress=progress)


def choose_worker_count(workers: int | None) -> int:
    """Return the number that the user asked for, or else one for each core that memory allows."""
    if workers is not None:
        return int(check_value("workers", workers, kind=int, low=1, high=1 << 16))
    import loky  # its count of cores respects affinity masks and container limits

    cores = int(loky.cpu_count())
    processes_that_fit = usable_memory() // _MIN_PROCESS_BYTES
    return min(cores, max(processes_that_fit, _MAX_THREADS))


def usable_memory(root: Path = Path("/")) -> int:
    """Return the machine's memory in bytes, or less if a cgroup limits it, as containers and Slurm do.

    `root` is the folder in which `proc` and `sys` are looked for.
    """
    import psutil

    limits = [int(psutil.virtual_memory().total)]
    for file in _list_cgroup_limit_files(root):
        if os.access(file, os.R_OK):
            text = file.read_text().strip()
            if text.isdigit():  # it is "max" where there is no limit
                limits.append(int(text))
    return min(limits)


def _list_cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the files that may hold a memory limit of this process's cgroups or of their ancestors."""
    memberships = root / "proc/self/cgroup"
    if not memberships.exists():
        return
    for line in memberships.read_text().splitlines():
        _, controllers, cgroup = line.split(":", 2)
        if controllers == "":  # cgroups version 2
            mount = root / "sys/fs/cgroup"
            file_name = "memory.max"
        elif controllers == "memory":  # version 1
            mount = root / "sys/fs/cgroup/memory"
            file_name = "memory.limit_in_bytes"
        else:
            continue
        for folder in (Path(cgroup), *Path(cgroup).parents):
            yield mount / folder.relative_to("/") / file_name


@contextmanager
def limit_tokenizer_threads(count: int) -> Iterator[None]:
    """Ask `tokenizers` to use `count` threads, unless the user's environment says how many.

    It has one thread pool for all callers, which it sizes from the environment at its first use.
    """
    was_unset = TOKENIZER_THREADS not in os.environ
    os.environ.setdefault(TOKENIZER_THREADS, str(count))
    try:
        yield
    finally:
        if was_unset:
            os.environ.pop(TOKENIZER_THREADS, None)


def exit_with_driver(driver_pid: int) -> None:
    """Start a thread that ends this worker process as soon as the process that drives it is gone.

    Otherwise the worker of a killed driver would go on writing, beside the run that resumes.
    """
    import psutil

    original_parent = psutil.Process().ppid()

    def watch() -> None:
        while psutil.Process().ppid() == original_parent and psutil.pid_exists(driver_pid):
            time.sleep(0.2)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
