"""CPU time to collate a packed folder's batches with a window, against the same without one."""

import argparse
import time
from functools import partial

from defrag.training import Collator, GrowingWindow, PackedDataset

_BATCHES, _ROUNDS = 20, 9


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--batch-size", type=int, default=4)
    args = parser.parse_args()
    dataset, rows = PackedDataset(args.folder), args.batch_size
    batches = [[dataset[first + row] for row in range(rows)] for first in range(_BATCHES)]
    size = len(batches[0][0]["input_ids"])
    print("| form | window | Collator(window=) | Collator, then apply |\n|---|---|---|---|")
    for form in ("position_ids", "padding_free", "mask"):
        for window in (32, size // 2):
            plain, schedule = Collator(form=form), GrowingWindow(window, end=size, steps=1)
            ways = [plain, Collator(form=form, window=window), partial(applied, plain, schedule)]
            some = batches[:1] if form == "mask" else batches
            rounds = [[seconds(way, some) for way in ways] for _ in range(_ROUNDS)]
            base, own, after = map(min, zip(*rounds, strict=True))
            print(f"| {form} | {window} | {own / base:.2f} | {after / base:.2f} |")


def applied(collator: Collator, schedule: GrowingWindow, samples: list) -> dict:
    return schedule.apply(collator(samples), 0)


def seconds(collate, batches: list) -> float:
    started = time.process_time()
    for samples in batches:
        collate(samples)
    return time.process_time() - started


if __name__ == "__main__":
    main()
