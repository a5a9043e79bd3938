"""The real transformers, accelerate, TRL and torchdata still have each name that defrag reads from the stack.

If one of these tests fails after an upgrade, users of that release are no longer protected.
"""

import gc

import datasets
import pytest
import torch
import transformers
from accelerate.data_loader import prepare_data_loader
from support import GPT2, tiny_model
from torch.utils.data import DataLoader

from defrag.batches import callers

ROW = {"input_ids": [1, 2, 3], "labels": [1, 2, 3]}


class Witness(torch.utils.data.Dataset):
    """A dataset that notes what a function returns each time that it is asked for its length."""

    def __init__(self, look):
        self.look = look
        self.seen = []

    def __len__(self):
        self.seen.append(self.look())
        return 4

    def __getitem__(self, index):
        return ROW


class StreamWitness(torch.utils.data.IterableDataset):
    """A stream that notes what a function returns each time that it is given an epoch or is read."""

    def __init__(self, look):
        self.look = look
        self.at_set_epoch = []
        self.at_iteration = []

    def set_epoch(self, epoch):
        self.at_set_epoch.append(self.look())

    def __iter__(self):
        self.at_iteration.append(self.look())
        return iter([ROW] * 4)


@pytest.mark.parametrize("kind", [Witness, StreamWitness])
def test_a_dataset_finds_the_trainer_and_its_loader_in_training_and_evaluation(
    kind, tmp_path, monkeypatch
):
    monkeypatch.setattr(gc, "collect", int)  # most of such a run's time

    def look():
        return callers.find_calling_trainer(), callers.find_calling_data_loader()

    class Callback(transformers.TrainerCallback):
        def on_train_begin(self, *args, **kwargs):
            in_callback.append(callers.find_calling_trainer())

    in_callback = []
    train, held_out = kind(look), kind(look)
    arguments = transformers.TrainingArguments(
        tmp_path, max_steps=1, use_cpu=True, save_strategy="no"
    )
    trainer = transformers.Trainer(tiny_model(), arguments, None, train, callbacks=[Callback])
    trainer.train()
    trainer.evaluate(held_out)

    handler = trainer.callback_handler
    for dataset, loader in ((train, handler.train_dataloader), (held_out, handler.eval_dataloader)):
        seen = dataset.seen if kind is Witness else dataset.at_set_epoch
        assert (trainer, loader.base_dataloader) in seen
        assert loader.collate_fn is loader.base_dataloader.collate_fn
    assert in_callback == [None]
    assert look() == (None, None)


def test_accelerates_loaders_show_the_epoch_and_how_they_share_batches_out():
    stream = StreamWitness(callers.find_calling_accelerate_loaders)
    options = {"num_processes": 2, "process_index": 0, "dispatch_batches": False}
    loader = prepare_data_loader(DataLoader(stream), **options)
    loader.set_epoch(3)
    next(iter(loader))
    shard, outer = stream.at_iteration[0]
    assert (shard["num_processes"], shard["split_batches"]) == (2, False)
    assert (outer["iteration"], outer["torch_device_mesh"]) == (3, None)
    assert type(loader.dataset).__module__.startswith("accelerate.")
    assert loader.dataset.dataset is stream


def test_accelerates_dispatcher_shows_its_number_of_processes():
    from accelerate import Accelerator

    Accelerator(cpu=True)
    stream = StreamWitness(
        lambda: (callers.find_calling_accelerate_loaders(), callers.is_loading_for_other_ranks())
    )
    next(iter(prepare_data_loader(DataLoader(stream), dispatch_batches=True, put_on_device=True)))
    loaders, is_for_other_ranks = stream.at_iteration[0]
    assert (loaders[0]["state"].num_processes, loaders[0]["split_batches"]) == (1, False)
    assert not is_for_other_ranks


@pytest.mark.parametrize("packing", [False, True])
def test_a_data_set_sees_how_trl_prepares_it(tmp_path, packing):
    from trl import SFTConfig, SFTTrainer

    class Seen(Exception):
        pass

    class Rows(datasets.Dataset):
        def map(self, *args, **kwargs):
            raise Seen(callers.find_calling_trl_preparation())

        def select_columns(self, *args, **kwargs):
            return self

    config = SFTConfig(tmp_path, packing=packing, max_length=7, bf16=False, use_cpu=True)
    tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    with pytest.raises(Seen) as seen:
        SFTTrainer(tiny_model(), config, None, Rows.from_list([ROW]), processing_class=tokenizer)
    assert seen.value.args[0] == (7, "bfd" if packing else None)


def test_a_dataset_sees_that_a_stateful_loader_gives_it_its_state():
    from torchdata.stateful_dataloader import StatefulDataLoader

    class Stateful(Witness):
        def state_dict(self):
            return {"epoch": 0}

        def load_state_dict(self, state):
            loads.append(callers.is_called_by_stateful_loader())

    loads = []
    loader = StatefulDataLoader(Stateful(int))
    loader.load_state_dict(loader.state_dict())
    iter(loader)
    loader.dataset.load_state_dict({})
    assert loads == [True, False]
