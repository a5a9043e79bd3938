"""A whole trial: size it, prepare its corpus, and run the arms a seed at a time."""

import sys
import time
from dataclasses import dataclass
from pathlib import Path

import torch

from defrag.documents.buffer import Buffer
from defrag.experiments.trial.api import Trial
from defrag.experiments.trial.arms import Arm, Bench, arms_of
from defrag.experiments.trial.data import Pairs, first, in_related_order, openings, retokenized
from defrag.experiments.trial.model import Shape
from defrag.experiments.trial.sizing import SCORING_SHARE, Size, choose_size
from defrag.experiments.trial.verdict import Scores, judged, recipe, write_plot
from defrag.options import Attention, Settings
from defrag.plan.planner import Packer
from defrag.support.arrays import Array
from defrag.support.errors import log
from defrag.support.files import digest_of, load_value, save_value
from defrag.tokenize.tokenizer import Tokenizer

_BYTES_A_TOKEN = 3.5
_MORE_TIME = "Give it more --minutes, or a GPU."
_MORE_DATA = "It used all the data that it drew: give it more, or more --seeds."
_LONGEST = 32  # chunks of a document
_SPARE = 1.3  # since the length in the trial's tokens is a guess


@dataclass(frozen=True)
class Budget:
    minutes: float
    seeds: int
    deadline: float
    device: str
    threads: int
    progress: bool


def run_trial(
    pool: Buffer,
    tokenizer: Tokenizer,
    settings: Settings,
    attention: list[Attention],
    relatives: str | None,
    budget: Budget,
    folder: Path,
) -> Trial:
    arms, is_bytes = arms_of(settings, attention), tokenizer.definition is None
    bench = prepare(
        pool, _BYTES_A_TOKEN if is_bytes else 1, settings, relatives, len(arms), budget, folder
    )
    setup = described_setup(bench, len(arms), budget.seeds, settings.chunk_size)
    if budget.progress:
        print(setup, file=sys.stderr)
    scores = Scores(_run_all(bench, arms, budget))
    remedy = _MORE_TIME if bench.corpus.lengths.sum() >= bench.size.tokens else _MORE_DATA
    is_plain = pool.targets is None
    usable = [arm for arm in arms if is_plain or not Packer(arm.settings).cuts]
    winner, too_small, lines = judged(scores, usable, remedy)
    if not is_plain:
        lines.append("The examples were taken as plain text, so these losses cover prompts too.")
    results = [scores.result(arm.name) for arm in arms]
    write_plot(plot := folder / "trial.svg", results)
    lines += recipe(winner, "YOURS" if is_bytes else tokenizer.name, too_small)
    return {
        "verdict": lines, "winner": winner.name, "too_small": too_small, "setup": setup,
        "seeds": scores.seeds, "arms": results, "plot": str(plot),
    }  # fmt: skip


def prepare(
    pool: Buffer,
    scale: float,
    settings: Settings,
    relatives: str | None,
    arms: int,
    budget: Budget,
    folder: Path,
) -> Bench:
    """A token of the trial's is about `scale` of the `pool`'s."""
    pool = openings(pool, _LONGEST * (width := settings.chunk_size) * scale)
    pairs, available = (
        Pairs(pool, relatives, scale, budget.threads),
        int(pool.lengths.sum() / scale),
    )
    order = in_related_order(pool, settings, scale, budget.threads)
    # Stored, since speeds vary: a trial that is run again must choose the same, to find its runs.
    given = [width, len(pool), available, budget.minutes, arms * budget.seeds, budget.device]
    if stored := load_value(path := folder / f"size-{digest_of(given)}.json"):
        size = Size(Shape(*stored[0]), *stored[1:])
    else:
        size = choose_size(budget.device, width, available, arms * budget.seeds, budget.deadline)
        save_value(path, size)
    pairs.keep(int(SCORING_SHARE * size.tokens) // width)
    longest = max(4 * width, size.tokens / 50)  # so that no book fills a short trial
    rest = openings(pool.take(pairs.without_copies(order)), longest * scale)
    part, held = first(rest, _SPARE * size.tokens * scale), pool.take(pairs.rows.ravel())
    corpus, texts = retokenized(part, held, size.shape.vocabulary)
    probes = pairs.probes(texts, corpus := first(corpus, size.tokens), width)
    return Bench(corpus, probes, size, budget.device, folder, budget.threads)


def described_setup(bench: Bench, arms: int, seeds: int, width: int) -> str:
    size, tokens = bench.size, int(bench.corpus.lengths.sum())
    device = "the CPU" if bench.device == "cpu" else torch.cuda.get_device_name(bench.device)
    minutes = arms * seeds * (1 + SCORING_SHARE) * tokens / size.tokens_a_second / 60
    return (
        f"{arms} arms with {seeds} seeds on {device}, about {minutes:.1f} minutes. Each trains "
        f"{size.shape.parameters / 1e6:.2g} M parameters on {tokens:,} tokens of {len(bench.corpus):,} "
        f"documents, {size.chunks_a_step} x {width:,} a step, and scores {2 * bench.probes[-1].pair + 2} texts."
    )


def _run_all(bench: Bench, arms: list[Arm], budget: Budget) -> dict[str, list[Array]]:
    """Two seeds always finish, since an interval needs them."""
    runs, longest = {arm.name: list[Array]() for arm in arms}, 0.0
    for seed in range(budget.seeds):
        if (started := time.monotonic()) + longest > budget.deadline and seed > 1 and bench.trained:
            log.warning("no time is left for seed %d; the same command goes on from here", seed + 1)
            break
        for arm in arms:
            runs[arm.name].append(bench.run(arm, seed, budget.progress))
        longest = time.monotonic() - started
    return runs
