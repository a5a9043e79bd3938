"""The most attention spans that a batch can have is known, and checked, before the first step."""

import itertools

import numpy as np
import pytest
from support import tiny_model, topical
from transformers import Trainer, TrainingArguments

import defrag
from defrag import DefragError
from defrag.training import Collator, GrowingWindow, OnTheFlyStream, PackedDataset, PackedStream

RECORDS = topical(90, topics=9, words=(1, 12))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    place = tmp_path_factory.mktemp("spans")
    return defrag.pack(RECORDS, place, tokenizer="bytes", chunk_size=240, fill=0.8, threshold=0.2)


def spans_in(batch):
    return len(batch["cu_seq_lens_q"].unique()) - 1


@pytest.mark.parametrize(
    "form", [{}, {"form": "padding_free"}, {"form": "padding_free", "align": 8}], ids=str
)
def test_max_spans_fails_at_the_first_batch_exactly_if_some_batch_could_exceed_it(folder, form):
    cases = itertools.product(("group", "document", "chunk"), (None, 5, 36), (None, 80))
    for attention, window, size in cases:
        dataset, options = PackedDataset(folder, chunk_size=size), {"attention": attention, **form}
        count = Collator(**options, window=window, max_spans=999)
        samples = sorted(dataset, key=lambda one: (spans_in(count([one])), len(one["docs"])))
        worst = spans_in(count(samples[-3:]))
        assert worst <= dataset.max_spans(3, window)
        Collator(**options, window=window, max_spans=worst)(samples[:3])
        with pytest.raises(DefragError, match=f"3 chunks can have {worst} attention spans"):
            Collator(**options, window=window, max_spans=worst - 1)(samples[:3])


def test_streams_and_fine_tuning_data_give_a_safe_max_spans(pack):
    options = {"tokenizer": "bytes", "chunk_size": 240, "batch_size": 2}
    examples = pack(
        [{"prompt": "q" * (i % 7), "completion": "a"} for i in range(1, 40)], 64, max_spans=3
    )
    for stream in (
        OnTheFlyStream(RECORDS, max_spans=3, **options),
        PackedStream(examples, batch_size=2),
    ):
        samples = list(stream)
        assert max(len(sample["fragment_lens"]) for sample in samples) == 3
        assert (stream.max_spans(2), stream.max_spans(2, 63) > 8) == (8, True)
        assert Collator(max_spans=8)(samples[:2])["cu_seq_lens_q"].shape == (9,)
        with pytest.raises(DefragError, match="can have 8 attention spans"):
            Collator(max_spans=7)(samples[:2])
    with pytest.raises(DefragError, match="not known"):
        OnTheFlyStream(RECORDS, **options).max_spans(2)


def test_max_spans_is_checked_against_an_attached_window_before_the_first_step(folder, tmp_path):
    dataset, window = PackedDataset(folder), GrowingWindow(16, end=240, steps=2)
    arguments = TrainingArguments(
        tmp_path, max_steps=1, per_device_train_batch_size=2, use_cpu=True
    )

    def train(most):
        trainer = Trainer(tiny_model(), arguments, Collator(max_spans=most), dataset)
        return window.attach(trainer).train().training_loss

    assert np.isfinite(train(dataset.max_spans(2, window)))
    with pytest.raises(DefragError, match="2 chunks can have"):
        train(dataset.max_spans(2))
