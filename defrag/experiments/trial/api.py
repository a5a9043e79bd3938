"""`trial` checks its arguments, samples the corpus, runs every arm and reports what they show.

An arm is one way to pack and attend. The user's packing is compared with two controls, random
packing and best fit. Importing this module does not import torch; calling `trial` does.
"""

import re
import sys
import time
from collections.abc import Sequence
from typing import Annotated, TypedDict, Unpack

from defrag.documents.buffer import CONSTRAINT, Buffer, Field
from defrag.experiments.sampling import read_sample
from defrag.experiments.trial.data import check_bpe_can_be_trained
from defrag.experiments.trial.verdict import (
    ArmResult,
    HeldOutScores,
    describe_recipe,
    judge_arms,
    write_plot,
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

# What to do about a trial that was too small to tell, depending on what it ran out of.
_GIVE_MORE_TIME = "Give it more --minutes, or a GPU."
_GIVE_MORE_DATA = "It used all the data that it drew: give it more, or more --seeds."


class Trial(TypedDict):
    """The result of `trial`."""

    verdict: Annotated[
        list[str], "These sentences say what the losses mean, and which flags and collator to use."
    ]
    winner: Annotated[str, "This is the name of the arm with the lowest mean held-out loss."]
    too_small: Annotated[
        bool, "This is true if the trial was too small to tell your packing from the controls."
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
    minutes: float = 10,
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
    """Train small models on your packing and on fair controls, and compare their held-out losses.

    Your packing is the one that `pack` would make with the same `options`. Each combination of a
    packing and an attention mode that is trained on is called an arm.

    Args:
        inputs: A file, a glob, a folder or a packed folder; a list of `Path`s; or any iterable of
            texts, records or lists of token ids.
        chunk_size: The number of tokens in every chunk, at least 32. It counts the tokens of a
            small BPE that the trial learns for its models.
        tokenizer: A Hugging Face name, a path or a tokenizer object. It is needed only to read
            token ids and conversations, since the models have their own BPE.
        minutes: The time to aim for, which decides the size of the models and of their data. Two
            seeds always finish, even if they take longer.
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
    minutes = check_value("minutes", minutes, kind=float, low=0.01)
    seeds = check_value("seeds", seeds, kind=int, low=2)
    deadline = time.monotonic() + 60 * minutes
    import_extra("torch", "torch")
    check_bpe_can_be_trained()
    from defrag.experiments.trial import model, runs

    budget = runs.TrialBudget(
        minutes=minutes,
        seeds=seeds,
        deadline=deadline,
        device=model.choose_device(device),
        threads=choose_worker_count(workers),
        progress=progress,
    )
    attention_modes = _check_attention_modes(attention)
    settings = _check_settings(chunk_size, options)
    packed_folders = open_packed_inputs(inputs)
    max_records = check_value("sample", parse_count("sample", sample), kind=int, low=1)

    constraints = list_constraints(packed_folders)
    settings = inherit_constraints(settings, packed_folders, constraints).settings
    packer = Packer(settings)
    packer.prepare()
    input_tokenizer = _load_input_tokenizer(tokenizer, settings, packed_folders)
    is_bytes = input_tokenizer.definition is None
    folder = parse_local_output(output)
    folder.mkdir(parents=True, exist_ok=True)
    has_tokenizer = bool(tokenizer or packed_folders)
    pool = _read_pool(inputs, input_tokenizer, packer, relatives, max_records, has_tokenizer)

    arms = runs.list_arms(settings, attention_modes)
    token_ratio = _BYTES_PER_TOKEN if is_bytes else 1
    bench = runs.prepare_bench(pool, token_ratio, settings, relatives, len(arms), budget, folder)
    setup = runs.describe_setup(bench, len(arms), seeds, settings.chunk_size)
    if progress:
        print(setup, file=sys.stderr)
    scores = HeldOutScores(runs.run_all_arms(bench, arms, budget))

    # Fine-tuning examples must stay whole, so an arm that cuts documents cannot be recommended.
    has_examples = pool.is_example.any()
    usable_arms = [arm for arm in arms if not (has_examples and Packer(arm.settings).cuts)]
    had_enough_data = bench.corpus.lengths.sum() >= bench.size.tokens
    remedy = _GIVE_MORE_TIME if had_enough_data else _GIVE_MORE_DATA
    winner, too_small, verdict = judge_arms(scores, usable_arms, remedy)
    if has_examples:
        verdict.append("The examples were taken as plain text, so these losses cover prompts too.")
    tokenizer_name = "YOURS" if is_bytes else input_tokenizer.name
    verdict += describe_recipe(winner, tokenizer_name, too_small=too_small)

    arm_results = [scores.summarize_arm(arm.name) for arm in arms]
    plot_path = folder / "trial.svg"
    write_plot(plot_path, arm_results)
    return {
        "verdict": verdict,
        "winner": winner.name,
        "too_small": too_small,
        "setup": setup,
        "seeds": scores.seeds,
        "arms": arm_results,
        "plot": str(plot_path),
    }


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
        raise DefragError(f"{flag} needs `pack`; run the trial on the folder that it makes")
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
            raise DefragError("token ids and conversations need their --tokenizer") from error
        raise
    check_embeddings(settings.options, record_count)
    return pool
