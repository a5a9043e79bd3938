"""RowLayout matches a slow layout that is worked out one token at a time."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from defrag.batches.layout import RowLayout

# A batch is a list of rows, a row is a list of spans, and a span is a list of its examples' lengths.
ROWS = st.lists(
    st.lists(st.lists(st.integers(1, 4), min_size=1, max_size=3), max_size=3),
    min_size=1,
    max_size=3,
).filter(any)


@given(ROWS, st.integers(1, 4), st.integers(0, 9))
def test_tokens_keep_their_positions_labels_and_weights(rows, align, seed):
    tokens = np.arange(1, 1 + len(rows) * 36).reshape(-1, 36)
    targets = np.random.default_rng(seed).random(tokens.shape) < 0.7
    expected = []
    for number, row in enumerate(rows):
        own = zip(tokens[number], targets[number], strict=True)
        for span in row:
            position = 0
            for length in span:
                found = [(position + i, *next(own)) for i in range(length)]
                labelled = [token for at, token, target in found if target and at]
                expected += [
                    (t, at, t, 1 / len(labelled)) if t in labelled else (t, at, -100, 0)
                    for at, t, _ in found
                ]
                position += length
    examples = [[length for span in row for length in span] for row in rows]
    padded = RowLayout.from_rows(tokens, targets, examples, [list(map(sum, row)) for row in rows])
    for layout in (padded, padded.to_padding_free(align)):
        columns = (
            layout.inputs,
            layout.boundaries.positions(),
            layout.labels(),
            layout.loss_weights(),
        )
        np.testing.assert_allclose(np.stack(columns, -1)[layout.is_text], expected, rtol=1e-6)
        assert not layout.is_labelled[~layout.is_text].any()
    assert not (layout.boundaries.lengths % align).any()
