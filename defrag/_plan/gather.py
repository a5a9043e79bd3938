"""Copy spans of tokens between flat arrays."""

import numpy as np

from retrievers._jit import kernel

from .._arrays import Array, read_only


def copy_spans(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    """target[places[i]:][:lengths[i]] = source[origins[i]:][:lengths[i]], for each i."""
    for starts, size in ((origins, len(source)), (places, len(target))):
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > size):
            raise IndexError("a span lies outside its array")
    origins, places, lengths = (values.astype(np.int64) for values in (origins, places, lengths))
    _copy(read_only(source), origins, target, places, lengths)


@kernel
def _copy(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    for span in range(len(lengths)):
        read, written = source[origins[span] :], target[places[span] :]
        for i in range(lengths[span]):
            written[i] = read[i]
