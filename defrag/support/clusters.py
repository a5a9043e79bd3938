"""Connect to the Dask or Ray cluster of --scheduler, and offer it as a standard `Executor`.

Both engines run a task again if its worker dies. That is safe, because every task writes its files
atomically and gives the same result each time.
"""

import logging
import os
import pickle
import socket
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import AbstractContextManager, contextmanager
from functools import partial
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlsplit

from defrag.support.errors import DefragError, first_line, import_extra, log

T = TypeVar("T")

RESUME_ADVICE = "To resume, run the command again."
#: The environment variable from which `tokenizers` takes the size of its thread pool.
TOKENIZER_THREADS = "RAYON_NUM_THREADS"

_RAY_ADDRESSES = (
    "On a node of the cluster, pass auto or HEAD:6379. Elsewhere, pass ray://HEAD:10001."
)
_CHECK_ADDRESS = "Check the address in --scheduler, and that the cluster is running."
_CONNECT_SECONDS = 30
#: A gRPC server, such as Ray's head, opens with an HTTP/2 frame whose fourth byte is this type.
_HTTP2_SETTINGS = b"\x04"


class Cluster(NamedTuple):
    """A cluster that is connected."""

    executor: futures.Executor
    #: Returns how many tasks its workers can run at once at this moment.
    count_slots: Callable[[], int]


@contextmanager
def connect(address: str) -> Iterator[Cluster]:
    """Yield the cluster at this address, once it has a worker."""
    connection: AbstractContextManager[Cluster]
    connection = _connect_to_ray(address) if _is_ray(address) else _connect_to_dask(address)
    with connection as cluster:
        if cluster.count_slots() == 0:
            log.warning("The cluster at %s has no worker yet. Waiting for one to join.", address)
            # A cluster that scales itself starts a worker only when a task is waiting.
            cluster.executor.submit(os.getpid).result()
        yield cluster


def _is_ray(address: str) -> bool:
    """Return whether an address is Ray's. Both engines take HOST:PORT, so that server is asked."""
    if address == "auto" or "://" in address:
        return address == "auto" or address.startswith("ray://")
    try:
        location = urlsplit(f"//{address}")
        if location.port is None:
            return False  # Only Dask has a default port.
        server = (location.hostname, location.port)
        with socket.create_connection(server, _CONNECT_SECONDS) as connection:
            return connection.recv(4, socket.MSG_WAITALL)[3:] == _HTTP2_SETTINGS
    except ConnectionRefusedError:
        return False  # A Dask scheduler may be about to start, and its client waits for that.
    except (OSError, ValueError) as error:
        raise DefragError(
            f"No Dask or Ray cluster answers at {address} ({error}). {_CHECK_ADDRESS}"
        ) from error


def _describe_lost_task(error: Exception) -> ConnectionError:
    # This is not a DefragError, because the work so far is good and must be kept.
    return ConnectionError(f"The cluster lost a task ({first_line(error)}). {RESUME_ADVICE}")


@contextmanager
def _connect_to_dask(address: str) -> Iterator[Cluster]:
    distributed = import_extra("distributed", "dask")
    try:
        client = distributed.Client(address, set_as_default=False)
    except (OSError, ValueError) as error:
        raise DefragError(
            f"Cannot connect, because no Dask scheduler answers at {address} ({error}). "
            f"{_CHECK_ADDRESS}"
        ) from error
    with client:
        try:
            yield Cluster(client.get_executor(pure=False), lambda: sum(client.nthreads().values()))
        except (distributed.KilledWorker, futures.CancelledError) as error:
            raise _describe_lost_task(error) from error


@contextmanager
def _connect_to_ray(address: str) -> Iterator[Cluster]:
    """Join a Ray cluster, or use the one that the calling program has joined. Never start one."""
    ray = import_extra("ray", "ray")
    was_connected = ray.is_initialized()
    if not was_connected:
        try:
            # The workers' output would mix with the command's own results.
            ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
        except (OSError, ValueError, RuntimeError, ImportError) as error:
            problem = f"Cannot join Ray at {address}: {first_line(error).rstrip('.')}."
            raise DefragError(f"{problem} {_RAY_ADDRESSES}") from error
    elif address not in ("auto", ray.get_runtime_context().gcs_address):
        raise DefragError(
            f"This program has joined a Ray cluster already, so it cannot join {address}. "
            "Pass scheduler='auto' to use that cluster, or call ray.shutdown() first."
        )
    try:
        yield Cluster(_RayExecutor(ray), lambda: int(ray.cluster_resources().get("CPU", 0)))
    except ray.exceptions.RayError as error:
        raise _describe_lost_task(error) from error
    finally:
        if not was_connected:
            ray.shutdown()


class _RayExecutor(futures.Executor):
    """An executor that runs each call as a Ray task with one CPU.

    Calls and results travel as pickles, because Ray would hand their arrays over read-only.
    """

    def __init__(self, ray: Any) -> None:
        self._ray = ray
        self._run_remotely = ray.remote(num_cpus=1)(_run_pickled)

    def submit(self, task: Callable[..., T], /, *args: Any, **kwargs: Any) -> futures.Future[T]:
        call = self._ray.cloudpickle.dumps(partial(task, *args, **kwargs))
        reference = self._run_remotely.remote(call)
        future: futures.Future[T] = futures.Future()
        future.add_done_callback(partial(self._pass_on_cancellation, reference))
        reference.future().add_done_callback(partial(self._pass_on_outcome, future))
        return future

    def _pass_on_cancellation(self, reference: Any, future: futures.Future[T]) -> None:
        if future.cancelled():
            self._ray.cancel(reference)

    def _pass_on_outcome(self, future: futures.Future[T], finished: futures.Future[bytes]) -> None:
        if not future.set_running_or_notify_cancel():
            return
        try:
            future.set_result(pickle.loads(finished.result()))
        except self._ray.exceptions.RayTaskError as error:
            # The task's own error is raised, and Ray's, with the worker's traceback, is its cause.
            error.cause.__cause__ = error
            future.set_exception(error.cause)
        except Exception as error:
            future.set_exception(error)


def _run_pickled(call: bytes) -> bytes:
    os.environ.setdefault(TOKENIZER_THREADS, "1")
    return pickle.dumps(pickle.loads(call)())
