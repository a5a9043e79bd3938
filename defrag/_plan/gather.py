"""Copy spans of tokens between flat arrays."""

from retrievers._jit import kernel

from .._arrays import Array


def copy_spans(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    """target[places[i]:][:lengths[i]] = source[origins[i]:][:lengths[i]], for each i."""
    for starts, size in ((origins, len(source)), (places, len(target))):
        if len(starts) and (starts.min() < 0 or (starts + lengths).max() > size):
            raise IndexError("a span lies outside its array")
    frozen = source.view()
    frozen.flags.writeable = False  # as mapped files are, so that one compiled kernel serves both
    _copy(frozen, origins.astype("i8"), target, places.astype("i8"), lengths.astype("i8"))


@kernel
def _copy(source: Array, origins: Array, target: Array, places: Array, lengths: Array) -> None:
    for span in range(len(lengths)):
        read, written = source[origins[span] :], target[places[span] :]
        for i in range(lengths[span]):
            written[i] = read[i]
