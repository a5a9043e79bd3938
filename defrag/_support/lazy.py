"""A cached property for objects that each belong to one thread.

Before Python 3.12, functools' has one lock for all objects of a class, so two threads that plan
different buffers would take turns.
"""

from collections.abc import Callable
from typing import Any, Generic, TypeVar

T = TypeVar("T")


class lazy(Generic[T]):
    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute = compute

    def __get__(self, instance: Any, owner: type | None = None) -> T:
        value = vars(instance)[self._compute.__name__] = self._compute(instance)
        return value
