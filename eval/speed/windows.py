"""Measure the CPU time of collating a packed folder's batches with an attention window.

Both ways to apply a window are timed. Each time is printed as a multiple of the time without one.
"""

import argparse
import time
from collections.abc import Callable
from typing import Any

from defrag.training import Collator, GrowingWindow, PackedDataset
from eval.common import print_table

BATCH_COUNT = 20
ROUNDS = 9

Batch = list[Any]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", help="A packed folder.")
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()
    dataset = PackedDataset(args.folder)
    batches = [
        [dataset[first + row] for row in range(args.batch_size)] for first in range(BATCH_COUNT)
    ]
    chunk_size = len(batches[0][0]["input_ids"])

    rows = []
    # Dense masks are so slow that one batch is enough.
    batches_by_form = {"position_ids": batches, "padding_free": batches, "mask": batches[:1]}
    for form, timed_batches in batches_by_form.items():
        for window in (32, chunk_size // 2):
            ratios = measure_window(form, window, chunk_size, timed_batches)
            rows.append([form, window, *(f"{ratio:.2f}" for ratio in ratios)])
    print_table(["form", "window", "Collator(window=)", "Collator, then apply"], rows)


def measure_window(form: Any, window: int, chunk_size: int, batches: list[Batch]) -> list[float]:
    """Return the relative times of `Collator(window=...)`, and of `GrowingWindow.apply` after collating."""
    plain_collator = Collator(form=form)
    windowed_collator = Collator(form=form, window=window)
    schedule = GrowingWindow(window, end=chunk_size, steps=1)

    def collate_then_apply(samples: Batch) -> object:
        return schedule.apply(plain_collator(samples), 0)

    plain_times = []
    windowed_times = []
    applied_times = []
    for _ in range(ROUNDS):
        plain_times.append(time_collating(plain_collator, batches))
        windowed_times.append(time_collating(windowed_collator, batches))
        applied_times.append(time_collating(collate_then_apply, batches))
    return [min(windowed_times) / min(plain_times), min(applied_times) / min(plain_times)]


def time_collating(collate: Callable[[Batch], object], batches: list[Batch]) -> float:
    started = time.process_time()
    for samples in batches:
        collate(samples)
    return time.process_time() - started


if __name__ == "__main__":
    main()
