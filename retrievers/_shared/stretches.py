"""Copy stretches of tokens, and make new fragments of them."""

from dataclasses import replace

import numpy as np

from .._protocol import Array, Fragments
from .kernels import kernel, read_only


def made_of(
    fragments: Fragments, rows: Array, starts: Array, lengths: Array, counts: Array | None = None
) -> Fragments:
    """With the fields of these `rows`, and these stretches of all tokens: one each, or `counts`."""
    places = np.r_[0, np.cumsum(lengths)]
    tokens, chosen = np.empty(places[-1], fragments.tokens.dtype), rows.tolist()
    copy_spans(fragments.tokens, starts, tokens, places[:-1], lengths)
    return replace(
        fragments,
        tokens=tokens,
        offsets=places if counts is None else places[np.r_[0, np.cumsum(counts)]],
        metadata={name: [own[i] for i in chosen] for name, own in fragments.metadata.items()},
        docs=None if fragments.docs is None else fragments.docs[rows],
        ids=None if fragments.ids is None else [fragments.ids[i] for i in chosen],
    )


def taken(fragments: Fragments, rows: Array) -> Fragments:
    return made_of(fragments, rows, fragments.offsets[rows], np.diff(fragments.offsets)[rows])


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
