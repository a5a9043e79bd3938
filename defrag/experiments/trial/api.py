"""`trial` checks its arguments, samples the corpus, runs every arm and reports what they show.

An arm is one way to pack and attend. The user's packing is compared with three controls: random
packing, best fit, and its own steps packed again at random.
Importing this module does not import torch; calling `trial` does.
"""

import re
import sys
from collections.abc import Sequence
from typing import Annotated, TypedDict, Unpack

from defrag.documents.buffer import CONSTRAINT, Buffer, Field
from defrag.experiments.results import Estimate
from defrag.experiments.sampling import read_sample
from defrag.experiments.trial.arms import list_arms
from defrag.experiments.trial.corpus import check_bpe_can_be_trained
from defrag.experiments.trial.plot import write_plot
from defrag.experiments.trial.verdict import (
    ArmResult,
    HeldOutScores,
    RunScale,
    describe_recipe,
    judge_arms,
)
from defrag.folder.reader import StoredFolder
from defrag.inheritance import inherit_constraints, list_constraints
from defrag.options import ATTENTION, MAX_CHUNK_SIZE, Attention, StrPath, TrialOptions
from defrag.plan.planner import Packer
from defrag.plan.retrieval import check_embeddings
from defrag.read.inputs import Inputs, open_packed_inputs
from defrag.settings import Settings, document_options_and_result
from defrag.support.errors import DefragError, check_value, format_flag, import_extra, parse_count
from defrag.support.files import parse_local_output
from defrag.support.workers import choose_worker_count
from defrag.tokenize.blocks import BlockTokenizer
from defrag.tokenize.tokenizer import Tokenizer, TokenizerSource, load_tokenizer

#: Text that is read without a tokenizer has about this many bytes for each of the models' tokens.
_BYTES_PER_TOKEN = 3.5


class Trial(TypedDict):
    """The result of `trial`."""

    verdict: Annotated[
        list[str], "These sentences say what the losses mean, and which flags and collator to use."
    ]
    winner: Annotated[
        str | None,
        "This is the name of the arm with the lowest mean held-out loss, or None if the trial was "
        "too small to tell.",
    ]
    too_small: Annotated[
        bool, "This is true if the trial was too small to tell your packing from the controls."
    ]
    step_cost: Annotated[
        dict[str, Estimate],
        "This maps each context, and 'mean', to the nats per token that the correlated steps of your "
        "packing cost: the matched control's loss, less that of random packing.",
    ]
    setup: Annotated[str, "This text says which model was trained, on how much data, and where."]
    seeds: Annotated[int, "Every arm has finished this many runs, each with another seed."]
    arms: Annotated[
        list[ArmResult], "These are the results of the controls, and then of your arms."
    ]
    plot: Annotated[str, "This is the path of an SVG file that shows the confidence intervals."]


@document_options_and_result
def trial(
    inputs: Inputs,
    *,
    chunk_size: int,
    tokenizer: TokenizerSource | None = None,
    model: StrPath | None = None,
    minutes: float = 10,
    tokens: int | str | None = None,
    step_tokens: int | str | None = None,
    learning_rate: float | None = None,
    output: StrPath = "defrag-trial",
    attention: Sequence[Attention] = ("group", "chunk"),
    seeds: int = 3,
    relatives: str | None = None,
    sample: int | str = 100_000,
    device: str | None = None,
    workers: int | None = None,
    progress: bool = True,
    **options: Unpack[TrialOptions],
) -> Trial:
    """Train models on your packing and on fair controls, and compare their held-out losses.

    Your packing is the one that `pack` would make with the same `options`. Each combination of a
    packing and an attention mode that is trained on is called an arm.

    Args:
        inputs: A file, a glob, a folder or a packed folder; a list of `Path`s; or any iterable of
            texts, records or lists of token ids.
        chunk_size: The number of tokens in every chunk, at least 32. Without a `model`, it counts
            the tokens of a small BPE that the trial learns for its models.
        tokenizer: A Hugging Face name, a path or a tokenizer object. It is needed only to read
            token ids and conversations, and only if there is no `model`.
        model: The Hugging Face name or the folder of a causal language model. The trial continues
            its training, with its own tokenizer. By default, small models are trained from scratch.
        minutes: The time to aim for, which decides the size of the models and of their data. Two
            seeds always finish, even if they take longer. Downloading and compiling do not count.
        tokens: Train each model on this many tokens, such as "5M", however long that takes. The
            tokens of all epochs count.
        step_tokens: The tokens of one optimizer step, which are rounded to whole chunks. Gradients
            are accumulated if they do not fit in one batch. By default, it suits the run's length.
        learning_rate: The peak of the learning rate. The default is 1e-4 for a pretrained `model`,
            and otherwise follows from the model's width.
        output: A folder for the plot and the finished runs. Runs that it holds are not trained
            again, so the same call resumes a trial.
        attention: Train on your packing once with each of these modes. A token attends within its
            "chunk", its "group" of related documents, or its "document".
        seeds: The number of runs of each arm, at least 2. A seed changes the model and the packing.
        relatives: A field that says which documents are related, by listing their ids or by a value
            that they share. Each held-out text is scored after a related one, which by default is
            its nearest neighbour by BM25.
        sample: Choose the data from at most this many records, which are drawn at random.
        device: "cpu", or a GPU such as "cuda:1". The default is a GPU, if there is one.
        workers: The number of cores for retrieving and planning. The default is all cores.
        progress: Print what will be trained, and show progress bars if standard error is a terminal.
    """
    import_extra("torch", "torch")
    from defrag.experiments.trial import runs, sizing, trainees, training

    minutes = check_value("minutes", minutes, kind=float, low=0.01)
    if learning_rate is not None:
        learning_rate = check_value("learning_rate", learning_rate, kind=float, low=1e-9, high=1)
    settings = _check_settings(chunk_size, options)
    request = runs.TrialRequest(
        minutes=minutes,
        seeds=check_value("seeds", seeds, kind=int, low=2),
        tokens=_check_token_count("tokens", tokens, settings),
        step_tokens=_check_token_count("step_tokens", step_tokens, settings),
        learning_rate=learning_rate,
        relatives=relatives,
        device=training.choose_device(device),
        threads=choose_worker_count(workers),
        progress=progress,
        folder=parse_local_output(output),
        clock=sizing.Clock(minutes),
    )
    attention_modes = _check_attention_modes(attention)
    max_records = check_value("sample", parse_count("sample", sample), kind=int, low=1)
    if model is None:
        check_bpe_can_be_trained()
    elif tokenizer is None:
        tokenizer = check_value("model", model, kind=str)
    else:
        raise DefragError("A --model is trained with its own tokenizer, so leave out --tokenizer.")

    packed_folders = open_packed_inputs(inputs)
    constraints = list_constraints(packed_folders)
    settings = inherit_constraints(settings, packed_folders, constraints).settings
    packer = Packer(settings)
    with request.clock.paused():
        packer.prepare()
        input_tokenizer = _load_input_tokenizer(tokenizer, settings, packed_folders)
        pretrained = None
        if model is not None:
            pretrained = trainees.Pretrained(str(model), input_tokenizer, settings.chunk_size)
    request.folder.mkdir(parents=True, exist_ok=True)
    has_tokenizer = bool(tokenizer or packed_folders)
    pool = _read_pool(inputs, input_tokenizer, packer, relatives, max_records, has_tokenizer)

    # A window that starts small would take from a pretrained model what it has already learned.
    arms = list_arms(settings, attention_modes, has_window=pretrained is None)
    is_bytes = input_tokenizer.definition is None
    token_ratio = _BYTES_PER_TOKEN if is_bytes else 1
    bench = runs.prepare_bench(pool, token_ratio, settings, pretrained, len(arms.all), request)
    setup = runs.describe_setup(bench, len(arms.all), settings.chunk_size)
    if progress:
        print(setup, file=sys.stderr)
    scores = HeldOutScores(runs.run_all_arms(bench, arms.all))

    scale = RunScale(
        tokens=bench.trained_tokens,
        min_tokens=bench.trainee.min_tokens,
        chunks_per_step=bench.size.chunks_per_step,
        chunk_size=settings.chunk_size,
        used_all_data=bench.trained_tokens < bench.size.tokens,
    )
    # Nobody can pack as the matched control does, and fine-tuning examples must stay whole.
    candidates = [arm for arm in arms.all if not arm.is_matched]
    has_examples = pool.is_example.any()
    if has_examples:
        candidates = [arm for arm in candidates if not Packer(arm.settings).cuts]
    winner, verdict = judge_arms(scores, arms, candidates, scale)
    if has_examples:
        verdict.append("The examples were taken as plain text, so these losses cover prompts too.")
    if winner:
        verdict += describe_recipe(winner, "YOURS" if is_bytes else input_tokenizer.name)

    arm_results = [scores.summarize_arm(arm, arms) for arm in arms.all]
    plot_path = request.folder / "trial.svg"
    write_plot(plot_path, arm_results, arms)
    return {
        "verdict": verdict,
        "winner": winner.name if winner else None,
        "too_small": winner is None,
        "step_cost": scores.estimate_step_cost(arms),
        "setup": setup,
        "seeds": scores.seeds,
        "arms": arm_results,
        "plot": str(plot_path),
    }


def _check_token_count(name: str, count: int | str | None, settings: Settings) -> int | None:
    """Return an optional number of tokens, such as "5M", which must come to at least one chunk."""
    if count is None:
        return None
    parsed = parse_count(name, count, "token")
    return int(check_value(name, parsed, kind=int, low=settings.chunk_size))


def _check_attention_modes(attention: Attention | Sequence[Attention]) -> list[Attention]:
    """Return one attention mode or several as a list, and raise an error for an unknown one."""
    modes = [attention] if isinstance(attention, str) else attention
    return [check_value("attention", mode, kind=str, choices=ATTENTION) for mode in modes]


def _check_settings(chunk_size: int, options: TrialOptions) -> Settings:
    """Return the checked settings. Filters, deduplication and mixing are errors: they need `pack`."""
    chunk_size = check_value("chunk_size", chunk_size, kind=int, low=32)
    settings = Settings.from_options(chunk_size, options)
    selection_options = settings.selection_options
    if selection_options:
        flag = format_flag(selection_options[0])
        raise DefragError(
            f"{flag} needs `pack`, because a trial does not select documents. Run `pack` with it "
            "first, and then run the trial on the packed folder."
        )
    return settings


def _load_input_tokenizer(
    source: TokenizerSource | None, settings: Settings, packed_folders: list[StoredFolder]
) -> Tokenizer:
    """Load the tokenizer that reads the input: the user's, a packed input's, or else "bytes"."""
    if not source:
        source = None if packed_folders else "bytes"
    return load_tokenizer(source, settings.options, packed_folders)


def _read_pool(
    inputs: Inputs,
    tokenizer: Tokenizer,
    packer: Packer,
    related_field: str | None,
    max_records: int,
    has_tokenizer: bool,
) -> Buffer:
    """Tokenize a random sample of the input, with the fields that planning and scoring need.

    `has_tokenizer` is false if the `tokenizer` is "bytes" only because the user named none.
    """
    settings = packer.settings
    fields = list(packer.fields)
    if related_field:
        fields.append(Field(CONSTRAINT, related_field))
    if not tokenizer.definition:
        # An example is longer in bytes than in the models' tokens, so it need not fit a chunk yet.
        settings = Settings(MAX_CHUNK_SIZE, settings.options)
    try:
        block_tokenizer = BlockTokenizer(tokenizer, settings, fields)
        pool, record_count = read_sample(inputs, block_tokenizer, max_records)
    except DefragError as error:
        blames_byte_tokenizer = re.search("of bytes|'bytes'", str(error))
        if blames_byte_tokenizer and not has_tokenizer:
            raise DefragError(
                "Token ids and conversations need their --tokenizer. Pass its name or its path."
            ) from error
        raise
    check_embeddings(settings.options, record_count)
    return pool
