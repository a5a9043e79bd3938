"""List the arms of a trial, prepare what they share, and train and score a model for each.

An arm is a packing with an attention mode. A run trains one model from scratch on one arm with one
seed, and scores it on the probes (held-out texts, each in a context). Every run makes one pass over
the same tokens. Its scores are saved as soon as it ends, so that a trial can be resumed.
"""

import math
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import torch
import xxhash

from defrag._version import __version__
from defrag.documents.buffer import Buffer
from defrag.experiments.configurations import make_baseline_settings
from defrag.experiments.trial.data import (
    AFTER_EOS,
    CONTEXTS,
    HeldOutPairs,
    Probe,
    order_by_related_chunks,
    retokenize,
    take_first_documents,
    truncate_documents,
)
from defrag.experiments.trial.model import (
    SCORING_SHARE,
    ModelShape,
    RunSize,
    TrialTransformer,
    choose_run_size,
    compute_losses,
    train,
)
from defrag.options import Attention
from defrag.plan.planner import Packer
from defrag.plan.spans import count_chunks, find_chunk_starts
from defrag.settings import Settings
from defrag.support.arrays import Array
from defrag.support.errors import log, with_progress
from defrag.support.files import (
    compute_digest,
    has_valid_checksum,
    load_array,
    load_json,
    save_array,
    save_json,
)
from defrag.training.collator import Collator
from defrag.training.window import GrowingWindow

#: One chunk, as `Collator` takes it.
ChunkSample = dict[str, Any]

#: The strategy and the attention mode of each control.
_CONTROLS: dict[str, Attention] = {"random": "chunk", "best-fit": "document"}
# The attention window grows from this many tokens to the chunk size, over this share of the steps,
# as in SkyLadder.
_WINDOW_START = 32
_WINDOW_GROWTH_SHARE = 0.64
#: Documents are cut to this many chunks.
_MAX_CHUNKS_PER_DOCUMENT = 32
#: So many times the needed text is tokenized again, since its length in the trial's tokens is a guess.
_TEXT_MARGIN = 1.3


@dataclass(frozen=True)
class TrialBudget:
    """The time and the hardware that a trial may use."""

    minutes: float
    seeds: int
    #: The value of `time.monotonic()` at which the minutes are over.
    deadline: float
    device: str
    threads: int
    progress: bool


# The arms


@dataclass(frozen=True)
class Arm:
    """One of the things that a trial compares: a packing, and the attention to train on it with."""

    settings: Settings
    attention: Attention
    #: Whether attention is also limited to a window that grows during training.
    has_window: bool
    is_control: bool = False

    @property
    def name(self) -> str:
        name = f"{self.settings.options['strategy']}, {self.attention}"
        return f"{name}, window" if self.has_window else name

    def collate(
        self, steps: Iterable[list[ChunkSample]], step_count: int
    ) -> Iterator[dict[str, Any]]:
        """Yield a batch for the chunks of each step, with this arm's attention boundaries."""
        chunk_size = self.settings.chunk_size
        growth_steps = max(int(_WINDOW_GROWTH_SHARE * step_count), 1)
        schedule = GrowingWindow(min(_WINDOW_START, chunk_size), end=chunk_size, steps=growth_steps)
        for step, samples in enumerate(steps):
            window = schedule.at(step) if self.has_window else None
            collator = Collator(attention=self.attention, kernel_inputs=False, window=window)
            yield collator(samples)

    def describe_collator(self) -> str:
        """Return the collator, and the window if any, with which a user can train as this arm does."""
        collator = f'Collator(attention="{self.attention}")'
        if not self.has_window:
            return collator
        steps = f"int({_WINDOW_GROWTH_SHARE} * total_steps)"
        return f"{collator} under GrowingWindow(end={self.settings.chunk_size}, steps={steps})"


def list_arms(settings: Settings, attention_modes: Sequence[Attention]) -> list[Arm]:
    """Return the controls, each without and with the growing window, and then the user's arms.

    The user's packing gets one arm, with the window, for each attention mode. An arm that would have
    the name of an earlier one is left out.
    """
    arms = []
    for strategy, attention in _CONTROLS.items():
        control_settings = make_baseline_settings(settings, strategy)
        arms.append(Arm(control_settings, attention, has_window=False, is_control=True))
        arms.append(Arm(control_settings, attention, has_window=True, is_control=True))
    for attention in attention_modes:
        arm = Arm(settings, attention, has_window=True)
        if all(arm.name != earlier.name for earlier in arms):
            arms.append(arm)
    return arms


# Running the arms


@dataclass
class Bench:
    """What all runs of a trial share: the data, the model's size, and the folder for their scores."""

    #: The training documents, in the trial's tokens.
    corpus: Buffer
    probes: list[Probe]
    size: RunSize
    device: str
    folder: Path
    threads: int
    #: The number of runs that had to be trained, because the folder did not have their scores.
    trained_runs: int = 0
    #: The plans by their settings. Arms that differ only in attention share a plan.
    _plans: dict[str, Array] = field(default_factory=dict)

    def run_arm(self, arm: Arm, seed_number: int, progress: bool) -> Array:
        """Return the scores of one run, as `score_probes` gives them. Train it unless it is saved.

        `seed_number` counts the arm's runs from 0, and is added to the seed of its settings.
        """
        seed = arm.settings.options["seed"] + seed_number
        plan = self._plan_corpus(arm.settings.with_options(seed=seed))
        path = self.folder / f"{self._identify_run(arm, seed, plan)}.npy"
        if not has_valid_checksum(path):
            label = f"seed {seed_number + 1}: {arm.name}"
            model = self._train_model(arm, seed, plan, label, progress)
            self.trained_runs += 1
            scores = score_probes(
                model, self.probes, self.size.chunks_per_step, arm.settings.chunk_size, self.device
            )
            save_array(path, scores)
        return load_array(path).copy()

    def _plan_corpus(self, settings: Settings) -> Array:
        key = repr(settings)
        if key not in self._plans:
            self._plans[key] = Packer(settings).plan_all(self.corpus, self.threads)
        return self._plans[key]

    def _identify_run(self, arm: Arm, seed: int, plan: Array) -> str:
        """Return a digest that two runs share if they train and score the same tokens the same way."""
        data_hash = xxhash.xxh3_128(plan.tobytes())
        data_hash.update(self.corpus.arrays[0].tobytes())
        for probe in self.probes:
            data_hash.update(probe.before.tobytes())
            data_hash.update(probe.scored.tobytes())
        training = [__version__, arm.name, seed, self.size.shape, self.size.chunks_per_step]
        return compute_digest([*training, data_hash.hexdigest()])

    def _train_model(
        self, arm: Arm, seed: int, plan: Array, label: str, progress: bool
    ) -> TrialTransformer:
        """Train a new model for one pass over the plan's chunks. `label` names the progress bar."""
        # Forking keeps the seeding from changing the caller's random state.
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            model = TrialTransformer(self.size.shape).to(self.device)
        chunks_per_step = self.size.chunks_per_step
        step_count = math.ceil(count_chunks(plan) / chunks_per_step)
        steps = iter_steps(plan, self.corpus, chunks_per_step, arm.settings.chunk_size)
        progress_bar = with_progress(range(step_count), label, progress, "step")
        batches = zip(progress_bar, arm.collate(steps, step_count), strict=True)
        train(model, (batch for _, batch in batches), step_count, self.device)
        return model


def prepare_bench(
    pool: Buffer,
    token_ratio: float,
    settings: Settings,
    related_field: str | None,
    arm_count: int,
    budget: TrialBudget,
    folder: Path,
) -> Bench:
    """Choose the size of the runs, and divide the pool into a training corpus and held-out probes.

    Args:
        pool: The sample of the user's corpus.
        token_ratio: The estimated number of the pool's tokens for each token of the trial's own BPE.
        settings: The settings of the user's packing.
        related_field: The field that says which documents are related, or None to ask BM25.
        arm_count: The number of arms that must share the time.
        budget: The time and the hardware.
        folder: Where the size and the runs' scores are saved.
    """
    chunk_size = settings.chunk_size
    pool = truncate_documents(pool, _MAX_CHUNKS_PER_DOCUMENT * chunk_size * token_ratio)
    pairs = HeldOutPairs(pool, related_field, token_ratio, budget.threads)
    order = order_by_related_chunks(pool, settings, token_ratio, budget.threads)
    size = _load_or_choose_size(pool, token_ratio, chunk_size, arm_count, budget, folder)

    pairs.limit_to_time(int(SCORING_SHARE * size.tokens) // chunk_size)
    held_out = pool.take(pairs.rows.ravel())
    training = pool.take(pairs.exclude_from(order))
    # Long documents are cut again, so that a single book cannot fill a short trial.
    max_document_tokens = max(4 * chunk_size, size.tokens / 50)
    training = truncate_documents(training, max_document_tokens * token_ratio)
    training = take_first_documents(training, _TEXT_MARGIN * size.tokens * token_ratio)

    training, held_out = retokenize(training, held_out, size.shape.vocabulary)
    training = take_first_documents(training, size.tokens)
    probes = pairs.build_probes(held_out, training, chunk_size)
    return Bench(training, probes, size, budget.device, folder, budget.threads)


def _load_or_choose_size(
    pool: Buffer,
    token_ratio: float,
    chunk_size: int,
    arm_count: int,
    budget: TrialBudget,
    folder: Path,
) -> RunSize:
    """Return the size that the same trial saved in the folder, or else choose one and save it.

    Measured speeds vary, and a trial that is resumed finds its runs only if it has the same size.
    """
    available_tokens = int(pool.lengths.sum() / token_ratio)
    run_count = arm_count * budget.seeds
    key = [chunk_size, len(pool), available_tokens, budget.minutes, run_count, budget.device]
    path = folder / f"size-{compute_digest(key)}.json"
    saved = load_json(path)
    if saved:
        shape, chunks_per_step, tokens, tokens_per_second = saved
        return RunSize(ModelShape(*shape), chunks_per_step, tokens, tokens_per_second)
    size = choose_run_size(budget.device, chunk_size, available_tokens, run_count, budget.deadline)
    save_json(path, size)
    return size


def describe_setup(bench: Bench, arm_count: int, seeds: int, chunk_size: int) -> str:
    """Return two sentences for the user on what will be trained, and how long that should take."""
    size = bench.size
    tokens = int(bench.corpus.lengths.sum())
    device = "the CPU" if bench.device == "cpu" else torch.cuda.get_device_name(bench.device)
    minutes = arm_count * seeds * (1 + SCORING_SHARE) * tokens / size.tokens_per_second / 60
    held_out_texts = 2 * _count_pairs(bench.probes)
    return (
        f"{arm_count} arms with {seeds} seeds on {device}, about {minutes:.1f} minutes. Each trains "
        f"{size.shape.parameters / 1e6:.2g} M parameters on {tokens:,} tokens of "
        f"{len(bench.corpus):,} documents, {size.chunks_per_step} x {chunk_size:,} a step, and "
        f"scores {held_out_texts} texts."
    )


def run_all_arms(bench: Bench, arms: list[Arm], budget: TrialBudget) -> dict[str, list[Array]]:
    """Run all arms with one seed after another, and return each arm's scores for each seed, by name.

    A seed that would end after the deadline is not started. There are two exceptions: the first two
    seeds always run, since a confidence interval needs them, and a resumed trial goes on until it
    has trained something.
    """
    scores: dict[str, list[Array]] = {arm.name: [] for arm in arms}
    last_seed_seconds = 0.0
    for seed_number in range(budget.seeds):
        started = time.monotonic()
        would_overrun = started + last_seed_seconds > budget.deadline
        if would_overrun and seed_number >= 2 and bench.trained_runs > 0:
            message = "no time is left for seed %d; the same command goes on from here"
            log.warning(message, seed_number + 1)
            break
        for arm in arms:
            scores[arm.name].append(bench.run_arm(arm, seed_number, budget.progress))
        last_seed_seconds = time.monotonic() - started
    return scores


# Chunks to train on


def iter_steps(
    plan: Array, corpus: Buffer, chunks_per_step: int, chunk_size: int
) -> Iterator[list[ChunkSample]]:
    """Yield the chunks of each training step, as a packed folder with this plan would give them."""
    span_offsets = find_chunk_starts(plan)
    for first_chunk in range(0, len(span_offsets) - 1, chunks_per_step):
        samples = []
        for start, end in pairwise(span_offsets[first_chunk : first_chunk + chunks_per_step + 1]):
            spans = plan[start:end]
            tokens = corpus.gather(spans["doc"], spans["start"], spans["length"])
            lengths = spans["length"].tolist()
            groups = spans["group"].tolist()
            samples.append(_make_sample(tokens, lengths, groups, chunk_size))
        yield _pad_batch(samples, chunks_per_step, chunk_size)


def _make_sample(
    tokens: Array, lengths: list[int], groups: list[int], chunk_size: int
) -> ChunkSample:
    """Return the tokens padded to a chunk, with the length and the group of each fragment in them."""
    padded = np.pad(tokens, (0, chunk_size - len(tokens)))
    return {"input_ids": padded, "fragment_lens": lengths, "fragment_groups": groups}


def _pad_batch(samples: list[ChunkSample], batch_size: int, chunk_size: int) -> list[ChunkSample]:
    """Add empty chunks up to the batch size, because a compiled model takes only one shape."""
    empty_chunk = _make_sample(np.zeros(0, int), [], [], chunk_size)
    return samples + [empty_chunk] * (batch_size - len(samples))


# Scoring


def score_probes(
    model: TrialTransformer, probes: Sequence[Probe], batch_size: int, chunk_size: int, device: str
) -> Array:
    """Return the summed loss and the number of scored tokens, for each context and held-out pair.

    The result has the shape [contexts, pairs, 2], and its contexts are `CONTEXTS` and then
    `AFTER_EOS`. A text's first token is never scored, since an arm that masks by document never
    learns to predict it.
    """
    contexts = [*CONTEXTS, AFTER_EOS]
    scores = np.zeros((len(contexts), _count_pairs(probes), 2))
    # Each probe is passed as one document, so the probes in a chunk cannot see each other.
    collator = Collator(attention="document")
    chunks = _pack_probes(probes, chunk_size)
    for first_chunk in range(0, len(chunks), batch_size):
        batch_chunks = chunks[first_chunk : first_chunk + batch_size]
        samples = [_make_probe_sample(chunk, chunk_size) for chunk in batch_chunks]
        batch = collator(_pad_batch(samples, batch_size, chunk_size))
        # On a GPU, switching gradients off would compile the model a second time.
        with torch.set_grad_enabled(device != "cpu"):
            losses = compute_losses(model, batch, device).detach().cpu().numpy()
        for row, chunk in enumerate(batch_chunks):
            end = 0
            for probe in chunk:
                end += probe.length
                text_losses = losses[row, end - len(probe.scored) + 1 : end]
                context = contexts.index(probe.context)
                scores[context, probe.pair] += (text_losses.sum(), len(text_losses))
    return scores


def _count_pairs(probes: Sequence[Probe]) -> int:
    """Return the number of held-out pairs, given their probes in the order of the pairs."""
    return probes[-1].pair + 1


def _pack_probes(probes: Sequence[Probe], chunk_size: int) -> list[list[Probe]]:
    """Put the probes into chunks, shortest first, and start a new chunk when one does not fit."""
    chunks: list[list[Probe]] = []
    free_space = 0
    for probe in sorted(probes, key=lambda probe: probe.length):
        if probe.length > free_space:
            chunks.append([])
            free_space = chunk_size
        chunks[-1].append(probe)
        free_space -= probe.length
    return chunks


def _make_probe_sample(probes: list[Probe], chunk_size: int) -> ChunkSample:
    """Return a chunk with one fragment for each probe, in which only the scored tokens are targets."""
    tokens = []
    is_target = []
    for probe in probes:
        tokens += [probe.before, probe.scored]
        is_target.append(np.arange(probe.length) >= len(probe.before))
    lengths = [probe.length for probe in probes]
    sample = _make_sample(np.concatenate(tokens), lengths, [], chunk_size)
    sample["targets"] = np.concatenate(is_target)
    return sample
