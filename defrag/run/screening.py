"""Stage 2, first part: the rules that need only a document itself."""

import numpy as np

from defrag.documents.buffer import ID
from defrag.documents.store import Store
from defrag.documents.table import Fate, FateRules
from defrag.folder.report import Contamination, Found
from defrag.run.job import Job
from defrag.run.splitting import held_out
from defrag.select.decontamination import Evaluation, Questions
from defrag.support.arrays import Array, arrow_to_numpy
from defrag.support.files import load_array, load_value, save_array, save_value
from defrag.support.workers import Workers


def screen(job: Job, evaluation: Evaluation | None, workers: Workers) -> list[Contamination] | None:
    """Save each block's fates so far, and its matches."""
    for name, array in evaluation.questions._asdict().items() if evaluation else ():
        save_array(job.buffers / f"questions-{name}.npy", array)
    matched = workers.over_blocks("screening", _screen, job, len(job.store().index))
    matches = (match for position in matched for match in matches_in(job, position))
    return evaluation.with_matches(matches) if evaluation else None


def matches_in(job: Job, position: int) -> list[tuple[int, Found]]:
    """Each with the number of its evaluation file."""
    return list(load_value(job.buffers / f"matches-{position}.json") or ())


def _screen(job: Job, positions: list[int]) -> list[int]:
    """Gives those of the blocks that have matches."""
    rules, questions = FateRules(job.settings, job.recipe["removed"]), None
    fields = [field for field in rules.fields() if field in (ID, *job.tokenizing.fields)]
    if job.settings.options["decontaminate"]:
        questions = Questions(
            *(load_array(job.buffers / f"questions-{n}.npy") for n in Questions._fields)
        )
    store, matched = job.store(prefetch=bool(questions or job.heritage.sides)), []
    for position in positions:
        block, first_doc = store.block(position), int(store.index["first_doc"][position])
        documents = store.buffer(store.filled([position]), fields)
        fates = np.full(len(block.table), Fate.NO_TOKENS, np.uint8)
        if "filtered" in block.table.column_names:
            fates = np.maximum(fates, arrow_to_numpy(block.table["filtered"]))
        rows = documents.docs - first_doc
        inputs = fingerprints(job, store, position)[rows]
        fates[rows] = rules.fates(documents, inputs, held_out(job, store, documents.docs))
        if questions and len(left := np.flatnonzero(fates[rows] <= Fate.HELD_OUT)):
            matches = []
            for match in questions.matches(documents.take(left).whole()):
                fates[row := int(rows[left[match.row]])] = Fate.CONTAMINATED
                found = Found(
                    doc=first_doc + row,
                    id=block.table["id"][row].as_py(),
                    line=match.line,
                    words=match.words,
                )
                matches.append((match.file, found))
            save_value(job.buffers / f"matches-{position}.json", matches)
            matched += [position] if matches else []
        save_array(job.screened_path(position), fates)
    return matched


def fingerprints(job: Job, store: Store, position: int) -> Array:
    """Of the input of each of a block's records."""
    first, origins = store.index["input"][position], store.block(position).origins()
    entries = job.recipe["inputs"][first : first + origins.max(initial=0) + 1]
    return np.array([entry["fingerprint"] for entry in entries], object).take(origins)
