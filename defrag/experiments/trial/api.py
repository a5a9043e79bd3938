"""The shape of a trial's result.

`trial`: whether a model learns more from a packing, by training small ones.
"""

import re
import time
from collections.abc import Sequence
from typing import Annotated, TypedDict, Unpack

from defrag.documents.buffer import TIE, Field
from defrag.experiments.results import Estimate
from defrag.experiments.sampling import read_sample
from defrag.options import (
    ATTENTION,
    MAX_CHUNK_SIZE,
    Attention,
    PackOptions,
    Settings,
    StrPath,
    described,
)
from defrag.plan.planner import Packer
from defrag.plan.retrieval import check_embeddings
from defrag.read.inputs import Inputs, packed_inputs
from defrag.run.inheriting import inherit_ties
from defrag.support.errors import DefragError, checked, count_of, flag_of, require
from defrag.support.stores import local_output
from defrag.support.workers import worker_count
from defrag.tokenize.blocks import Tokenizing
from defrag.tokenize.load import TokenizerSource, load_tokenizer


class ArmResult(TypedDict):
    name: Annotated[str, "Its strategy, its attention, and whether the window grows."]
    losses: Annotated[dict[str, float], "Held-out nats a token, by context, and their 'mean'."]
    saved: Annotated[dict[str, Estimate], "Against the control: by document if alone, else random."]


class Trial(TypedDict):
    verdict: Annotated[list[str], "What it all means, and the flags and the collator to use."]
    winner: Annotated[str, "The arm with the lowest mean loss."]
    too_small: Annotated[bool, "Whether the run cannot tell the user's arms from the controls."]
    setup: Annotated[str, "What was trained, in words."]
    seeds: Annotated[int, "Those that every arm has finished."]
    arms: Annotated[list[ArmResult], "The controls, and then the user's."]
    plot: Annotated[str, "The path of an SVG file."]


@described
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
    **options: Unpack[PackOptions],
) -> Trial:
    """Train small models on the packing that the `options` give, and on fair controls.

    Args:
        inputs, chunk_size, workers, progress: As for `pack`.
        tokenizer: Needed only to read token ids and conversations. The models get a small BPE.
        minutes: Sizes the models and their data.
        output: A folder for the plot and the finished runs, which are not trained again.
        attention: The user's packing is an arm with each of these.
        seeds: Runs of each arm.
        relatives: A field of linked ids or of shared values, which says who a held-out text's
            relative is. By default, its nearest neighbour by BM25.
        sample: Most records to choose the data from.
        device: "cpu", or a GPU such as "cuda:1". By default a GPU, if there is one.
    """
    minutes = checked("minutes", minutes, kind=float, low=0.01)
    seeds, deadline = checked("seeds", seeds, kind=int, low=2), time.monotonic() + 60 * minutes
    require("torch", "torch")
    from defrag.experiments.trial.model import chosen_device
    from defrag.experiments.trial.running import Budget, run_trial

    budget = Budget(
        minutes, seeds, deadline, chosen_device(device), worker_count(workers), progress
    )
    given = [attention] if isinstance(attention, str) else attention
    modes = [checked("attention", mode, kind=str, choices=ATTENTION) for mode in given]
    asked = Settings.of(checked("chunk_size", chunk_size, kind=int, low=32), options)
    for name in asked.chooses:
        raise DefragError(
            f"{flag_of(name)} needs `pack`; run the trial on the folder that it makes"
        )
    packed, most = (
        packed_inputs(inputs),
        checked("sample", count_of("sample", sample), kind=int, low=1),
    )
    heritage = inherit_ties(asked, packed, [run for folder in packed for run in folder.runs])
    (packer := Packer(settings := heritage.settings)).prepare()
    loaded = load_tokenizer(tokenizer or (None if packed else "bytes"), settings.options, packed)
    (folder := local_output(output)).mkdir(parents=True, exist_ok=True)
    fields = packer.fields + ([Field(TIE, relatives)] if relatives else [])
    # Without a tokenizer, text is read as bytes, in which every example is longer.
    reading = settings if loaded.definition else Settings(MAX_CHUNK_SIZE, settings.options)
    try:
        pool, records = read_sample(inputs, Tokenizing(loaded, reading, fields), most)
    except DefragError as error:
        if tokenizer or packed or not re.search("of bytes|'bytes'", str(error)):
            raise
        raise DefragError("token ids and conversations need their --tokenizer") from error
    check_embeddings(settings.options, records)
    return run_trial(pool, loaded, settings, modes, relatives, budget, folder)
