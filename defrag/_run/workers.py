"""Who runs the tasks: this process's threads, local processes, or the caller's executor."""

import os
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent import futures
from concurrent.futures import Executor, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

from tqdm import tqdm

from .._support.errors import DefragError, checked, log, require

T = TypeVar("T")

# Threads start at once, and kernels and tokenizers release the GIL. Parsing records does not, so it
# limits how many threads can be kept busy; with two, processes are no faster.
_MOST_THREADS = 4
_BYTES_WORTH_PROCESSES = 256 << 20
_RESUME = "run the command again to resume"


def worker_count(workers: int | None) -> int:
    if workers is not None:
        return int(checked("workers", workers, kind=int, low=1, high=1 << 16))
    import loky  # knows of affinity masks and container limits

    return int(loky.cpu_count())


@dataclass(frozen=True)
class Workers:
    executor: Executor
    count: int
    #: Whether they share one machine, so that a lone task may use the cores of the idle ones.
    local: bool
    show_progress: bool

    @property
    def one_process(self) -> bool:
        return self.local and isinstance(self.executor, ThreadPoolExecutor)

    def threads_each(self, tasks: int) -> int:
        return max(1, self.count // max(tasks, 1)) if self.local else 1

    def over_blocks(
        self, stage: str, task: Callable[[Any, list[int]], list[T]], given: Any, blocks: int
    ) -> list[T]:
        """task(given, positions) for runs of the blocks; their results end to end."""
        step = -(-blocks // (4 * self.count))
        runs = [
            (given, list(range(blocks)[first : first + step])) for first in range(0, blocks, step)
        ]
        return [result for run in self.run(stage, task, runs) for result in run]

    def run(
        self,
        stage: str,
        task: Callable[..., T],
        arguments: Sequence[tuple[Any, ...]],
        unit: str = "task",
        meter: tuple[int, Callable[[], int]] | None = None,
        meanwhile: Callable[[], None] | None = None,
    ) -> list[T]:
        """task(*a) for each a, in order. Progress is in tasks, or by a `meter`: a total and a count."""
        started = time.perf_counter()
        results: dict[int, T] = {}
        running: dict[futures.Future[T], int] = {}
        waiting = list(enumerate(arguments))[::-1]
        scaled = meter is not None
        hidden = None if self.show_progress else True  # None: shown on a terminal only
        size, done = meter or (len(arguments), lambda: len(results))
        bar = tqdm(None, stage, size, unit=unit, unit_scale=scaled, disable=hidden, leave=False)
        try:
            while waiting or running:
                while waiting and len(running) < 4 * self.count:
                    number, given = waiting.pop()
                    running[self.executor.submit(task, *given)] = number
                for future in futures.wait(running, 0.5, futures.FIRST_COMPLETED).done:
                    results[running.pop(future)] = future.result()
                if meanwhile:  # not at once: the tasks need the GIL most as they start
                    meanwhile()
                    meanwhile = None
                if not bar.disable:
                    bar.update(done() - bar.n)
        finally:
            for future in running:
                future.cancel()
            bar.close()
        log.debug("%s took %.3f s", stage, time.perf_counter() - started)
        return [results[number] for number in range(len(arguments))]


@contextmanager
def cluster(
    scheduler: str | None, executor: Executor | None, workers: int | None
) -> Iterator[tuple[Executor | None, int]]:
    """The executor, if the work is not local, and how many tasks it runs at once."""
    count = worker_count(workers)
    if scheduler is None:
        yield executor, count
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
            yield client.get_executor(pure=False), count
        except (distributed.KilledWorker, futures.CancelledError) as error:
            # Not a DefragError: the work so far is good, and must be kept.
            raise ConnectionError(f"the cluster lost a task ({error}); {_RESUME}") from error


@contextmanager
def start_workers(
    count: int, executor: Executor | None, input_bytes: int, stop: threading.Event, progress: bool
) -> Iterator[Workers]:
    if executor is not None:
        yield Workers(executor, count, False, progress)
    elif count <= _MOST_THREADS or input_bytes < _BYTES_WORTH_PROCESSES:
        with _tokenizer_threads(count), ThreadPoolExecutor(count) as threads:
            try:
                yield Workers(threads, count, True, progress)
            finally:
                stop.set()
    else:
        import loky  # starts clean interpreters, and needs no __main__ guard in the caller

        single = _thread_limits(1) | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"}
        processes = loky.ProcessPoolExecutor(count, timeout=60, env=single)
        try:
            yield Workers(processes, count, True, progress)
        except futures.BrokenExecutor as error:
            problem = "a worker was killed, perhaps for memory"
            raise ChildProcessError(f"{problem}; {_RESUME}") from error
        finally:
            processes.shutdown(kill_workers=True)


def _thread_limits(count: int) -> dict[str, str]:
    """fastokens works on its caller's thread; `tokenizers` has one pool for all callers."""
    return {"FASTOKENS_BPE_THREADS": "1", "RAYON_NUM_THREADS": str(count)}


@contextmanager
def _tokenizer_threads(count: int) -> Iterator[None]:
    """The tokenizer libraries size their thread pools from the environment, at first use."""
    unset = {name: value for name, value in _thread_limits(count).items() if name not in os.environ}
    os.environ.update(unset)
    try:
        yield
    finally:
        for name in unset:
            os.environ.pop(name, None)
