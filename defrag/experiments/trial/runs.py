"""Prepare what the runs of a trial share, and train and score a model for each arm and seed.

A run trains one model on one arm with one seed, and scores it on the probes. All runs train on the
same tokens, and those of one seed start from the same weights. A run's scores are saved as soon as
it ends, so that a trial can be resumed.
"""

import time
from dataclasses import astuple, dataclass, field
from pathlib import Path

import torch
import xxhash

from defrag._version import __version__
from defrag.documents.buffer import Buffer
from defrag.experiments.trial.arms import Arm
from defrag.experiments.trial.corpus import (
    order_by_related_chunks,
    take_first_documents,
    truncate_documents,
)
from defrag.experiments.trial.held_out import HeldOutPairs, Probe
from defrag.experiments.trial.scoring import count_pairs, score_probes
from defrag.experiments.trial.sizing import (
    SCORING_SHARE,
    Clock,
    RunSize,
    SizeRequest,
    choose_run_size,
    count_scored_chunks,
)
from defrag.experiments.trial.trainees import Pretrained, Trainee, choose_attention
from defrag.experiments.trial.training import TrainingSetup, train
from defrag.experiments.trial.transformer import ModelShape
from defrag.plan.planner import Packer
from defrag.settings import Settings
from defrag.support.arrays import Array
from defrag.support.errors import log
from defrag.support.files import (
    compute_digest,
    has_valid_checksum,
    load_array,
    load_json,
    save_array,
    save_json,
)

#: Documents are cut to this many chunks.
_MAX_CHUNKS_PER_DOCUMENT = 32
#: So many times the needed text is tokenized again, since its length in the trial's tokens is a guess.
_TEXT_MARGIN = 1.3


@dataclass(frozen=True)
class TrialRequest:
    """What the user asked of a trial, beside the packing. The fields are arguments of `trial`."""

    minutes: float
    seeds: int
    tokens: int | None
    step_tokens: int | None
    learning_rate: float | None
    relatives: str | None
    device: str
    threads: int
    progress: bool
    folder: Path
    clock: Clock


@dataclass
class Bench:
    """What all runs of a trial share: the data, the model and the way in which it is trained."""

    #: The training documents, in the model's tokens.
    corpus: Buffer
    probes: list[Probe]
    trainee: Trainee
    size: RunSize
    setup: TrainingSetup
    #: The tokens that a run trains on, over all its epochs.
    trained_tokens: int
    request: TrialRequest
    #: The number of runs that had to be trained, because the folder did not have their scores.
    trained_runs: int = 0
    #: The plans by their settings. Arms that differ only in attention share a plan.
    _plans: dict[str, Array] = field(default_factory=dict)

    def run_arm(self, arm: Arm, seed_number: int) -> Array:
        """Return the scores of one run, as `score_probes` gives them. Train it unless it is saved.

        `seed_number` counts the arm's runs from 0, and is added to the seed of its settings.
        """
        setup = self.setup
        seed = arm.settings.options["seed"] + seed_number
        plan = self._plan_corpus(arm.settings.with_options(seed=seed))
        steps = arm.divide_into_steps(plan, setup.chunks_per_step, seed)
        path = self.request.folder / f"{self._identify_run(arm, seed, steps)}.npy"
        if not has_valid_checksum(path):
            label = f"seed {seed_number + 1}: {arm.name}" if self.request.progress else None
            model = self.trainee.build_model(seed).to(setup.device)
            train(model, arm, steps, self.corpus, setup, label)
            self.trained_runs += 1
            scores = score_probes(
                model, self.probes, setup.chunks_per_batch, arm.settings.chunk_size, setup.device
            )
            save_array(path, scores)
        return load_array(path).copy()

    def _plan_corpus(self, settings: Settings) -> Array:
        key = repr(settings)
        if key not in self._plans:
            self._plans[key] = Packer(settings).plan_all(self.corpus, self.request.threads)
        return self._plans[key]

    def _identify_run(self, arm: Arm, seed: int, steps: list[Array]) -> str:
        """Return a digest that two runs share if they train and score the same tokens the same way."""
        data_hash = xxhash.xxh3_128(self.corpus.arrays[0].tobytes())
        for spans in steps:
            data_hash.update(spans.tobytes())
        for probe in self.probes:
            data_hash.update(probe.before.tobytes())
            data_hash.update(probe.scored.tobytes())
        model = [self.trainee.description, self.trainee.shape, seed]
        training = [arm.name, self.setup.chunks_per_step, self.setup.learning_rate]
        return compute_digest([__version__, *model, *training, data_hash.hexdigest()])


def prepare_bench(
    pool: Buffer,
    token_ratio: float,
    settings: Settings,
    pretrained: Pretrained | None,
    arm_count: int,
    request: TrialRequest,
) -> Bench:
    """Choose the size of the runs, and divide the pool into a training corpus and held-out probes.

    Args:
        pool: The sample of the user's corpus.
        token_ratio: The estimated number of the pool's tokens for each of the model's tokens.
        settings: The settings of the user's packing.
        pretrained: The model to continue, or None to train from scratch.
        arm_count: The number of arms that must share the time.
        request: What else the user asked for.
    """
    chunk_size = settings.chunk_size
    epochs = settings.epochs
    pool = truncate_documents(pool, _MAX_CHUNKS_PER_DOCUMENT * chunk_size * token_ratio)
    pairs = HeldOutPairs(pool, request.relatives, token_ratio, request.threads)
    order = order_by_related_chunks(pool, settings, token_ratio, request.threads)

    size_request = SizeRequest(
        chunk_size=chunk_size,
        device=request.device,
        run_count=arm_count * request.seeds,
        available_tokens=epochs * int(pool.lengths.sum() / token_ratio),
        tokens=request.tokens,
        step_tokens=request.step_tokens,
    )
    size = _load_or_choose_size(size_request, pretrained, request)
    with request.clock.paused():
        trainee = pretrained or choose_attention(
            size.shape, size.chunks_per_batch, chunk_size, request.device
        )

    pairs.limit_to_chunks(count_scored_chunks(size, chunk_size))
    held_out = pool.take(pairs.rows.ravel())
    training = pool.take(pairs.exclude_from(order))
    tokens_per_epoch = size.tokens / epochs
    # Long documents are cut again, so that a single book cannot fill a short trial.
    max_document_tokens = max(4 * chunk_size, tokens_per_epoch / 50)
    training = truncate_documents(training, max_document_tokens * token_ratio)
    training = take_first_documents(training, _TEXT_MARGIN * tokens_per_epoch * token_ratio)

    training, held_out = trainee.tokenize(training, held_out)
    training = take_first_documents(training, tokens_per_epoch)
    setup = TrainingSetup(
        chunks_per_step=size.chunks_per_step,
        chunks_per_batch=size.chunks_per_batch,
        learning_rate=request.learning_rate or trainee.default_learning_rate,
        device=request.device,
    )
    return Bench(
        corpus=training,
        probes=pairs.build_probes(held_out, training, chunk_size),
        trainee=trainee,
        size=size,
        setup=setup,
        trained_tokens=epochs * int(training.lengths.sum()),
        request=request,
    )


def _load_or_choose_size(
    size_request: SizeRequest, pretrained: Pretrained | None, request: TrialRequest
) -> RunSize:
    """Return the size that the same trial saved in the folder, or else choose one and save it.

    Measured speeds vary, and a trial that is resumed finds its runs only if it has the same size.
    """
    model = pretrained.description if pretrained else None
    key = compute_digest([*astuple(size_request), model, request.minutes])
    path = request.folder / f"size-{key}.json"
    saved = load_json(path)
    if saved:
        shape, *others = saved
        return RunSize(ModelShape(*shape), *others)
    size = choose_run_size(size_request, pretrained, request.clock)
    save_json(path, size)
    return size


def describe_setup(bench: Bench, arm_count: int, chunk_size: int) -> str:
    """Return a few sentences for the user on what will be trained, and how long that should take."""
    size = bench.size
    seeds = bench.request.seeds
    device = "the CPU"
    if bench.setup.device != "cpu":
        device = torch.cuda.get_device_name(bench.setup.device)
    seconds_per_run = (1 + SCORING_SHARE) * bench.trained_tokens / size.tokens_per_second
    minutes = arm_count * seeds * seconds_per_run / 60
    return (
        f"The trial runs {arm_count} arms with {seeds} seeds on {device}, which takes about "
        f"{minutes:.1f} minutes. An arm is one packing with one attention mask. "
        f"Each run trains {bench.trainee.description} on "
        f"{bench.trained_tokens:,} tokens from {len(bench.corpus):,} documents, in steps of "
        f"{size.chunks_per_step} x {chunk_size:,} tokens. It then scores "
        f"{2 * count_pairs(bench.probes)} held-out texts."
    )


def run_all_arms(bench: Bench, arms: list[Arm]) -> dict[str, list[Array]]:
    """Run all arms with one seed after another, and return each arm's scores for each seed, by name.

    A seed that would end after the trial's minutes is not started. There are three exceptions: the
    first two seeds always run, since a confidence interval needs them; a resumed trial goes on until
    it has trained something; and the minutes do not count if the user has fixed the tokens.
    """
    request = bench.request
    scores: dict[str, list[Array]] = {arm.name: [] for arm in arms}
    last_seed_seconds = 0.0
    for seed_number in range(request.seeds):
        would_overrun = last_seed_seconds > request.clock.seconds_left and not request.tokens
        if would_overrun and seed_number >= 2 and bench.trained_runs > 0:
            message = "No time is left for seed %d. Run the same command again to go on from here."
            log.warning(message, seed_number + 1)
            break
        started = time.monotonic()
        for arm in arms:
            scores[arm.name].append(bench.run_arm(arm, seed_number))
        last_seed_seconds = time.monotonic() - started
    return scores
