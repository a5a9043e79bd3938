"""A batch that a trainer spreads over devices stays isolated, or is refused before the first step.

A CPU cannot start those modes. So each trainer is told that it is in one, and what the mode does
to a batch or a model is done with torch's and accelerate's own code.
"""

import functools
import gc
import os
import pickle
import re
import subprocess
import sys
from pathlib import Path

import datasets
import pytest
import torch
from accelerate import ParallelismConfig
from accelerate.big_modeling import _attach_context_parallel_hooks
from accelerate.state import AcceleratorState
from support import GPT2, tiny_model, topical
from test_balance import megatron
from torch.nn.parallel._functions import Scatter
from torch.nn.parallel.scatter_gather import scatter_kwargs
from torch.utils.data import DataLoader
from transformers import AutoTokenizer, Trainer, TrainerCallback, TrainingArguments
from trl import SFTConfig, SFTTrainer

import defrag
from defrag import DefragError
from defrag.training import Collator, GrowingWindow, PackedDataset, WeightedLossTrainer

RECORDS = topical(60, topics=30, words=(2, 6))
CONTEXT, SEQUENCE = {"cp_size": 2}, {"sp_size": 2}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return defrag.pack(RECORDS, tmp_path_factory.mktemp("p"), tokenizer="bytes", chunk_size=96)


@functools.cache
def gpt2():
    return AutoTokenizer.from_pretrained(GPT2)


class Stepped(Exception):
    """Carries the inputs of the first step."""


@pytest.fixture
def first_step(folder, tmp_path, monkeypatch):
    """Return a function that runs a trainer in a parallel mode, and gives its first step's inputs."""

    def run(
        collator,
        mode=None,
        gpus=1,
        rows=2,
        model=None,
        window=None,
        kind=Trainer,
        data=None,
        **options,
    ):
        def step(model, inputs, *_):
            raise Stepped(inputs)

        options |= {"max_steps": 1, "per_device_train_batch_size": rows, "use_cpu": True}
        parts = model or tiny_model(), collator, PackedDataset(folder) if data is None else data
        if kind is SFTTrainer:
            arguments = SFTConfig(tmp_path, packing=False, max_length=None, bf16=False, **options)
            options = {"processing_class": gpt2()}
        else:
            arguments, options = TrainingArguments(tmp_path, **options), {}
        trainer = kind(parts[0], arguments, *parts[1:], **options)
        arguments._n_gpu, trainer.training_step = gpus, step
        trainer._train_batch_size = arguments.train_batch_size
        with monkeypatch.context() as patch, pytest.raises(Stepped) as stepped:
            # Only once the model is prepared, which would need the other ranks.
            chosen = (
                AcceleratorState._shared_state,
                "parallelism_config",
                mode and ParallelismConfig(**mode),
            )
            trainer.add_callback(begin := TrainerCallback())
            begin.on_train_begin = lambda *_, **__: patch.setitem(*chosen)
            patch.setattr(gc, "collect", int)  # most of such a run's time
            (window.attach(trainer) if window else trainer).train()
        return stepped.value.args[0]

    return run


@torch.no_grad()
def assert_isolated(model, batch):
    logits = model(**batch).logits
    for found, ids, positions in zip(
        logits, batch["input_ids"], batch["position_ids"], strict=True
    ):
        spans = ids.tensor_split((positions == 0).nonzero()[1:, 0])
        alone = torch.cat([model(span[None]).logits[0] for span in spans])
        assert torch.allclose(found, alone, atol=2e-4)


@pytest.mark.parametrize("window", [None, GrowingWindow(40, end=96, steps=2)])
def test_data_parallel_gets_every_row_isolated(first_step, flash_model, monkeypatch, window):
    monkeypatch.setattr(Scatter, "apply", lambda gpus, _, dim, whole: whole.chunk(len(gpus), dim))
    for model, rows in ((tiny_model(), 2), (flash_model, 1)):
        batch = first_step(Collator(), gpus=4, rows=rows, model=model, window=window)
        parts = scatter_kwargs((), batch, range(4))[1]
        assert [len(part["input_ids"]) for part in parts] == [rows] * 4
        for part in parts:
            assert_isolated(model, part)
    (hybrid := tiny_model()).config.layer_types = ["linear_attention", "full_attention"]
    for model in (flash_model, hybrid):
        with pytest.raises(DefragError, match="cu_seq_lens, which Trainer would cut up"):
            first_step(Collator(), gpus=2, model=model, window=window)


@pytest.mark.parametrize("workers", [0, 1])
def test_an_unsupported_parallelism_is_refused_even_in_a_loader_worker(first_step, workers):
    with pytest.raises(DefragError, match="cannot split a padding-free batch"):
        first_step(Collator(form="padding_free"), gpus=2, dataloader_num_workers=workers)
    with pytest.raises(DefragError, match="context parallelism"):
        first_step(Collator(), CONTEXT, dataloader_num_workers=workers)


def test_a_pickled_collator_tells_a_worker_the_trainers_parallelism(first_step, folder):
    """Pickling stands in for a spawned worker, which would take seconds to start."""
    sent = first_step(lambda _: {"collator": pickle.dumps(Collator())}, gpus=2)["collator"]
    for workers in (0, 1):
        loader = DataLoader(
            PackedDataset(folder), 4, collate_fn=pickle.loads(sent), num_workers=workers
        )
        assert {"cu_seq_lens_q" in batch for batch in loader} == {not workers}


def test_context_parallelism_takes_only_whole_chunks(first_step, pack):
    _attach_context_parallel_hooks(hooked := tiny_model())
    with pytest.raises(DefragError, match="does not isolate"):
        defrag.check_isolation(hooked)
    batch = first_step(Collator(attention="chunk"), CONTEXT)
    labelled = batch["labels"] != -100
    found, wanted = (model(**batch).logits[labelled] for model in (hooked, tiny_model()))
    assert torch.allclose(found, wanted, atol=2e-4)
    first_step(Collator(), CONTEXT, data=PackedDataset(pack(RECORDS, 96, strategy="pad")))
    first_step(Collator(attention="chunk", form="padding_free"), CONTEXT, rows=1)
    for options in ({"window": 8}, {"form": "padding_free"}):
        with pytest.raises(DefragError, match="context parallelism"):
            first_step(Collator(attention="chunk", **options), CONTEXT)


def test_context_parallelism_is_noticed_in_a_plain_loop(folder, monkeypatch):
    config, samples = ParallelismConfig(**CONTEXT), [PackedDataset(folder)[0]]
    monkeypatch.setitem(AcceleratorState._shared_state, "parallelism_config", config)
    with pytest.raises(DefragError, match="context parallelism"):
        Collator()(samples)
    whole = Collator(attention="chunk")(samples)
    with pytest.raises(DefragError, match="needs whole rows"):
        GrowingWindow(8, end=96, steps=2).apply(whole, 0)


def test_sequence_parallelism_needs_flash_attention_and_one_row(first_step, flash_model):
    batch = first_step(Collator(form="padding_free"), SEQUENCE, model=flash_model)
    # DeepSpeed parts every tensor along the tokens.
    assert {v.shape for v in batch.values() if torch.is_tensor(v)} == {batch["input_ids"].shape}
    assert_isolated(flash_model, batch)
    first_step(Collator(attention="chunk"), SEQUENCE)
    for options in ({"model": flash_model}, {"rows": 1}):
        with pytest.raises(DefragError, match="sequence parallelism"):
            first_step(Collator(kernel_inputs=False), SEQUENCE, **options)


@pytest.mark.parametrize("mode", [CONTEXT, SEQUENCE], ids=str)
def test_a_window_and_the_weighted_loss_need_whole_rows(first_step, mode):
    whole = Collator(attention="chunk", loss_weights=True)
    for options in ({"window": GrowingWindow(8, end=96, steps=2)}, {"kind": WeightedLossTrainer}):
        with pytest.raises(DefragError, match="needs whole rows"):
            first_step(whole, mode, **options)


def test_the_result_of_pack_dataset_refuses_a_trl_trainer_whose_parallelism_would_leak(
    first_step, monkeypatch, tmp_path
):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    texts, options = datasets.Dataset.from_list(RECORDS), {"tokenizer": "bytes", "chunk_size": 96}
    parted, whole = (defrag.pack_dataset(texts, **options, attention=a) for a in (None, "chunk"))
    derived = parted.shuffle(0).map(dict).filter(bool).train_test_split(2)["train"]
    trl = {"kind": SFTTrainer, "padding_free": True}
    for data, mode, rows in (
        (parted, CONTEXT, 1), (pickle.loads(pickle.dumps(derived)), CONTEXT, 1),
        (parted, SEQUENCE, 1), (whole, CONTEXT, 2),
    ):  # fmt: skip
        with pytest.raises(DefragError, match="parallelism"):
            first_step(None, mode, rows=rows, data=data, **trl)
    assert (first_step(None, CONTEXT, rows=1, data=whole, **trl)["position_ids"] == 0).sum() == 1
    first_step(None, data=derived, **trl)


@pytest.mark.filterwarnings("ignore")
def test_megatrons_context_parallelism_needs_aligned_spans(folder):
    two = {"context_parallel_size": 2}
    hybrid = two | {"hybrid_context_parallel": True, "data_parallel_size": 2}
    window = {"attention": "chunk", "window": GrowingWindow(5, end=96, steps=2), "global_batch": 2}
    for config, options, wanted in (
        (two, {}, 4),
        (two, {"align": 2}, 4),
        (two, window, 4),
        (hybrid, {"align": 4}, 8),
    ):
        with pytest.raises(DefragError, match=f"set align = {wanted}"):
            megatron(folder, 96, config=config, **options)
    for length, options in (
        (96, {"attention": "chunk"}),
        (128, {"align": 4}),
        (128, {"align": 4, **window}),
    ):
        samples = megatron(folder, length, config=two, **options)[0]
        assert not any((sample["cu_seqlens"] % 4).any() for sample in samples)


TORCHTITAN = """
import sys
import numpy as np
from torch.nn.attention.flex_attention import and_masks, create_mask
from torch.utils.data import DataLoader as StatefulDataLoader
from torchtitan.models.common.attention import attention as titan
from defrag.training import Collator, PackedStream

stream = PackedStream(sys.argv[1], batch_size=2)
{recipe}
samples = list(stream)
for number, batch in enumerate(loader):
    # Each token's group, from the samples alone. A row's padding is one more.
    spans = [
        (row, group)
        for row, one in enumerate(samples[2 * number :][:2])
        for group in [*np.repeat(one["fragment_groups"], one["fragment_lens"]).tolist(), *[-1] * 96][:96]
    ]
    wanted = torch.tensor([[a == b for b in spans] for a in spans]).tril()
    for own in (titan.get_document_mask_mod, titan.get_efficient_causal_mask_mod_for_packed_document):
        mask = and_masks(titan.get_causal_mask_mod(), own(batch["positions"]))
        assert create_mask(mask, 1, 1, 192, 192, "cpu")[0, 0].equal(wanted)
    ends = titan.create_varlen_metadata_for_document(
        batch["positions"], padding_mask=batch["padding_mask"],
        max_num_documents=max_num_documents, max_context_length=96,
    ).cu_seq_q
    assert ends.unique().tolist() == [0, *(i for i in range(1, 192) if spans[i] != spans[i - 1]), 192]
    assert batch["padding_mask"].tolist() == [group < 0 for _, group in spans]
    follows = [a == b and a[1] >= 0 for a, b in zip(spans, [*spans[1:], None])]
    assert batch["labels"].equal(batch["input"].roll(-1).where(torch.tensor(follows), -100))
print("batches:", number + 1)
"""


def test_the_torchtitan_recipe_builds_masks_that_match_the_attention_spans(folder, tmp_path):
    """torchtitan runs in its own process, since it pins other packages and patches torch."""
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--no-compile", "--target", tmp_path
    wanted = "torchtitan==0.4.0", "spmd_types==0.3.1", "torch_remat==0.2.2"
    subprocess.run([sys.executable, *install, *wanted], check=True, capture_output=True)
    page = (Path(__file__).parents[2] / "docs/reference/training.md").read_text()
    (recipe,) = (
        b for b in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "torchtitan" in b
    )
    done = subprocess.run(
        [sys.executable, "-c", TORCHTITAN.format(recipe=recipe), folder.path],
        env=os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert done.stdout.endswith(f"batches: {-(-len(folder) // 2)}\n"), done.stderr
