"""With no call by the user, a Trainer's batches are right, or it is refused before its first step."""

import functools
import gc
import pickle
import sys
from types import SimpleNamespace

import datasets
import pytest
import torch
import transformers
from support import GPT2, tiny_model
from test_balance import megatron
from test_isolation import SHAPE, built
from torchdata.stateful_dataloader import StatefulDataLoader
from transformers import Seq2SeqTrainer, Seq2SeqTrainingArguments, Trainer
from trl import SFTConfig, SFTTrainer

import defrag
from defrag import DefragError
from defrag.training import (
    Collator,
    GrowingWindow,
    Masking,
    OnTheFlyStream,
    PackedDataset,
    PackedStream,
)

EXAMPLES = [{"prompt": f"question {i}? ", "completion": "yes" * (1 + i % 3)} for i in range(6)]
PACKING = {"tokenizer": "bytes", "chunk_size": 64, "strategy": "best-fit"}
STEP = {"max_steps": 1, "use_cpu": True, "save_strategy": "no", "disable_tqdm": True}


@pytest.fixture(autouse=True)
def no_garbage_collection(monkeypatch):
    monkeypatch.setattr(gc, "collect", int)  # most of a tiny run's time


@functools.cache
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(GPT2, pad_token="!")


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    """Return the same examples as each kind of data set, and as rows of one example each."""
    home = tmp_path_factory.mktemp("guard")
    records = datasets.Dataset.from_list(EXAMPLES)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", home / "cache")
        rows = defrag.pack_dataset(records, output=home / "packed", **PACKING)
        single = defrag.pack_dataset(records, output=home / "pad", **PACKING | {"strategy": "pad"})
    return {
        "dataset": PackedDataset(home / "packed"),
        "stream": PackedStream(home / "packed", batch_size=8),
        "on the fly": OnTheFlyStream(EXAMPLES, batch_size=8, **PACKING),
        "rows": rows,
        "derived rows": pickle.loads(pickle.dumps(rows.shuffle(0).map(dict).select_columns(rows.column_names))),
        "iterable rows": rows.to_iterable_dataset().shuffle(0).map(dict),
        "plain rows": datasets.Dataset.from_dict(rows.to_dict()),
        "single rows": single,
        "single dataset": PackedDataset(home / "pad"),
        "single on the fly": OnTheFlyStream(EXAMPLES, batch_size=8, **PACKING | {"strategy": "pad"}),
    }  # fmt: skip


@pytest.fixture
def make(tmp_path):
    def make_trainer(model, collator, dataset, kind=Trainer, **options):
        if kind is SFTTrainer:
            arguments = SFTConfig(tmp_path, bf16=False, **STEP | options)
        else:
            arguments = Seq2SeqTrainingArguments(tmp_path, **STEP | options)
        # Without a collator, Trainer chooses one by its tokenizer.
        needs_tokenizer = collator is None or kind is SFTTrainer
        return kind(
            model,
            arguments,
            collator,
            dataset,
            processing_class=tokenizer() if needs_tokenizer else None,
        )

    return make_trainer


@torch.no_grad()
def loss_alone(model):
    """Return the mean loss over all completions, with each example run by itself."""
    total = count = 0
    for example in EXAMPLES:
        prompt = list(example["prompt"].encode())
        completion = [*example["completion"].encode(), 256]
        labels = torch.tensor([[-100] * len(prompt) + completion])
        total += model(torch.tensor([prompt + completion]), labels=labels).loss * len(completion)
        count += len(completion)
    return pytest.approx(float(total / count), rel=1e-4)


def wrapped(samples):
    return Collator()(samples)


KINDS = ["dataset", "stream", "on the fly", "rows", "derived rows", "iterable rows"]


COLLATORS = {
    "none": lambda: None,
    "default": lambda: transformers.default_data_collator,
    "causal": lambda: transformers.DataCollatorForLanguageModeling(tokenizer(), mlm=False),
    "seq2seq": lambda: transformers.DataCollatorForSeq2Seq(tokenizer()),
    "flattening": transformers.DataCollatorWithFlattening,
    "wrapped": lambda: wrapped,
}


@pytest.mark.parametrize(
    ("kind", "collator"),
    [*zip(KINDS, COLLATORS, strict=True), ("rows", "none"), ("iterable rows", "causal")],
)
def test_any_collator_gives_the_loss_of_the_examples_alone(make, data, kind, collator):
    model = tiny_model()
    expected = loss_alone(model)
    trainer = make(model, COLLATORS[collator](), None, Seq2SeqTrainer)
    assert trainer.evaluate(data[kind])["eval_loss"] == expected
    assert make(model, COLLATORS[collator](), data[kind]).train().training_loss == expected


@pytest.mark.parametrize(
    ("kind", "workers"),
    [*((kind, 0) for kind in KINDS), ("on the fly", 1), ("plain rows", 0), ("plain rows", 1)],
)
def test_a_model_that_leaks_is_refused_untouched(make, data, kind, workers):
    model = tiny_model("bloom")
    before = model.lm_head.weight.clone()
    collator = Collator() if kind == "plain rows" else wrapped
    options = {"dataloader_num_workers": workers, "remove_unused_columns": False}
    with pytest.raises(DefragError, match="does not isolate"):
        make(model, collator, data[kind], **options).train()
    with pytest.raises(DefragError, match="does not isolate"):
        make(model, collator, None, **options).evaluate(data[kind])
    assert model.lm_head.weight.equal(before)


@pytest.mark.parametrize("kind", ["single rows", "single dataset", "single on the fly"])
def test_one_example_in_a_row_suits_any_model(make, data, kind):
    for model in (tiny_model("bloom"), built("lfm2", layer_types=["conv", "full_attention"])):
        expected = loss_alone(model)
        assert make(model, None, data[kind]).train().training_loss == expected


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda batch: {"labels": batch["input_ids"]}, "would train on tokens that have no label"),
        (lambda batch: {"attention_mask": torch.ones_like(batch["labels"])}, "2D attention_mask"),
        (lambda batch: {"position_ids": torch.ones_like(batch["labels"]).cumsum(1)}, "run across"),
    ],
)
def test_a_function_that_spoils_the_batch_is_refused(make, data, change, message):
    def collate(samples):
        batch = Collator()(samples)
        return batch | change(batch)

    with pytest.raises(DefragError, match=message):
        make(tiny_model(), collate, data["dataset"]).train()


def test_stock_collators_that_cannot_be_replaced_are_refused(make, data):
    with_column = data["rows"].map(lambda row: {"attention_mask": [1] * len(row["labels"])})
    for dataset, message in (
        (data["rows"].select_columns(["input_ids", "labels"]), "have lost seq_lengths"),
        (with_column, "does not isolate"),
    ):
        with pytest.raises(DefragError, match=message):
            make(tiny_model(), None, dataset, per_device_train_batch_size=1).train()


class WithOwnLoader(Trainer):
    def get_train_dataloader(self):
        return torch.utils.data.DataLoader(self.train_dataset, 8, collate_fn=self.data_collator)


@pytest.mark.parametrize("kind", ["dataset", "rows"])
def test_a_subset_or_a_loader_of_your_own_gets_the_right_batches_too(make, data, kind):
    subset = torch.utils.data.Subset(data[kind], range(len(data[kind])))
    for dataset, trainer_class in ((subset, Trainer), (data[kind], WithOwnLoader)):
        model = tiny_model()
        expected = loss_alone(model)
        trainer = make(model, COLLATORS["causal"](), dataset, trainer_class)
        assert trainer.train().training_loss == expected


@pytest.mark.parametrize("kind", ["stream", "on the fly", "iterable rows"])
def test_cu_seq_lens_of_a_stream_reaches_the_model_whole(make, data, kind):
    model = tiny_model()
    batches = []
    model.register_forward_pre_hook(lambda _, __, inputs: batches.append(inputs), with_kwargs=True)
    make(model, Collator(), data[kind]).train()
    assert len(batches[-1]["cu_seq_lens_q"]) > len(EXAMPLES)
    assert batches[-1]["cu_seq_lens_q"][-1] == batches[-1]["input_ids"].numel()


def test_evaluating_the_training_data_leaves_its_epoch_alone(make, tmp_path):
    folder = defrag.pack(EXAMPLES, tmp_path / "pad", **PACKING | {"strategy": "pad"})
    dataset = PackedDataset(folder)
    dataset.set_epoch(3)
    seen = []

    def collate(samples):
        seen.extend(sample["chunk"] for sample in samples)
        return Collator()(samples)

    make(tiny_model(), collate, None).evaluate(dataset)
    assert seen == list(range(len(EXAMPLES))) and dataset.state_dict()["epoch"] == 3


def test_a_compute_loss_that_drops_the_positions_is_refused(make, data):
    class Forgetful(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(input_ids=inputs["input_ids"], labels=inputs["labels"]).loss

    class Careful(Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs).loss

    with pytest.raises(DefragError, match="calls the model without position_ids"):
        make(tiny_model(), Collator(), data["dataset"], Forgetful).train()
    assert make(tiny_model(), Collator(), data["dataset"], Careful).train().global_step == 1


def test_a_masked_language_model_is_refused_a_batch_without_masking(make, data):
    shape = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.BertForMaskedLM(transformers.BertConfig(vocab_size=260, **shape))
    with pytest.raises(DefragError, match="no token of the batch is masked"):
        make(model, Collator(attention="chunk"), data["dataset"]).train()


def test_trl_may_not_cut_the_rows_or_discard_their_spans(make, data):
    for kind, options, message in (
        ("rows", {"packing": True}, "would discard the attention spans"),
        ("iterable rows", {"packing": True}, "would discard the attention spans"),
        ("derived rows", {"max_length": 30}, "would cut rows"),
        ("single rows", {"packing": True, "packing_strategy": "wrapped"}, "would discard"),
    ):
        with pytest.raises(DefragError, match=message):
            make(tiny_model(), None, data[kind], SFTTrainer, **options)
    for kind, options in (("rows", {}), ("iterable rows", {}), ("single rows", {"packing": True})):
        model = tiny_model()
        expected = loss_alone(model)
        assert (
            make(model, None, data[kind], SFTTrainer, **options).train().training_loss == expected
        )
    with pytest.raises(DefragError, match="does not isolate"):
        make(built("mamba"), None, data["single rows"], SFTTrainer, padding_free=True).train()


def test_the_check_runs_once_and_changes_nothing(make, data):
    def train(collator, dataset):
        model = tiny_model(attn_implementation="eager")
        for layer in model.model.layers:
            layer.self_attn.attention_dropout = 0.5
        calls = []
        model.register_forward_pre_hook(lambda *_: calls.append(torch.rand(1)))
        options = {"max_steps": 3, "train_sampling_strategy": "sequential"}
        make(model, collator, dataset, **options).train()
        return model.state_dict(), len(calls)

    samples = list(data["dataset"])
    batch = Collator()(samples)
    unguarded, guarded = train(lambda _: dict(batch), [0]), train(Collator(), samples)
    torch.testing.assert_close(guarded[0], unguarded[0], rtol=0, atol=0)
    assert (unguarded[1], guarded[1]) == (3, 3 + 4)


LOCAL_LAYERS = {
    "mistral": {"sliding_window": 5},
    "gemma2": {"sliding_window": 5, "head_dim": 16},
    "llama4_text": {
        "attention_chunk_size": 5,
        "no_rope_layers": [1, 0],
        "head_dim": 16,
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
}


@pytest.mark.parametrize("kind", LOCAL_LAYERS)
def test_the_4d_mask_keeps_local_attention(make, data, kind):
    routes = [(Trainer, data["dataset"])]
    if kind == "gemma2":  # TRL takes no mask for each layer type.
        routes.append((SFTTrainer, data["rows"]))
    for trainer_kind, dataset in routes:
        model = built(kind, **LOCAL_LAYERS[kind])
        expected = loss_alone(model)
        trainer = make(model, Collator(form="mask"), dataset, trainer_kind)
        assert trainer.train().training_loss == expected

    model = built(kind, **LOCAL_LAYERS[kind])
    collator = Collator(form="mask", model_config=model.config)
    batch = GrowingWindow(64, end=64, steps=1).apply(collator(list(data["dataset"])), 0)
    assert model(**batch).loss.item() == loss_alone(model)
    defrag.check_isolation(model, lambda samples: collator(samples))


def test_check_isolation_refuses_a_mask_that_is_wider_than_a_window_it_cannot_probe():
    model = built("mistral", sliding_window=100)
    with pytest.raises(DefragError, match="sliding_attention over 100 tokens"):
        defrag.check_isolation(model, mask=True)
    defrag.check_isolation(model, mask=True, chunk_size=100)
    defrag.check_isolation(model)


def test_an_encoder_keeps_its_sliding_window(make, pack):
    special = {f"{name}_token_id": 256 for name in ("pad", "bos", "eos", "cls", "sep")}
    model = transformers.ModernBertForMaskedLM(
        transformers.ModernBertConfig(local_attention=8, **SHAPE, **special)
    )
    dataset = PackedDataset(pack(["a first text of some length", "and then another one"], 64))
    masking = Masking(mask_id=259, vocab_size=260, special_ids=[256])
    collator = Collator(attention="document", masking=masking)
    logits = torch.tensor(make(model, collator, None).predict(dataset).predictions[0])
    lengths = dataset[0]["fragment_lens"]
    spans = collator([dataset[0]])["input_ids"][:, : sum(lengths)].split(lengths, dim=1)
    alone = torch.cat([model(span).logits[0] for span in spans])
    assert len(spans) == 2
    torch.testing.assert_close(logits[: len(alone)], alone, atol=2e-4, rtol=0)


@pytest.mark.parametrize("workers", [0, 1])
def test_a_state_saved_between_epochs_does_not_undo_set_epoch(packed, workers):
    def open_loader():
        def get_epoch(samples):
            return samples[0]["epoch"]

        options = {"collate_fn": get_epoch, "num_workers": workers}
        return StatefulDataLoader(PackedDataset(packed), len(packed), **options)

    loader = open_loader()
    assert list(loader) == [0]
    state = loader.state_dict()
    resumed = open_loader()
    resumed.load_state_dict(state)
    resumed.dataset.set_epoch(1)
    assert list(resumed) == [1]

    resumed.load_state_dict(state)  # With no epoch set for this pass, the state's epoch counts.
    assert list(resumed) == [0]
    resumed.dataset.set_epoch(2)
    resumed.dataset.load_state_dict(loader.dataset.state_dict())
    assert list(resumed) == [0]


@pytest.mark.filterwarnings("ignore")
def test_megatron_is_refused_where_it_would_ignore_the_spans(pack, monkeypatch):
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    folder = pack(["some text"] * 9, 32)
    # The installed release is older than this field, which is off by default.
    monkeypatch.setattr(GPTDatasetConfig, "inter_document_masking", False, raising=False)
    with pytest.raises(DefragError, match="--dataloader-inter-document-masking"):
        megatron(folder, 32)
    assert "cu_seqlens" not in megatron(folder, 32, attention="chunk")[0][0]

    with monkeypatch.context() as patch:  # Megatron-LM's training package is not on PyPI.
        global_vars = SimpleNamespace(_GLOBAL_ARGS=SimpleNamespace(sft=True))
        patch.setitem(sys.modules, "megatron.training.global_vars", global_vars)
        assert "cu_seqlens" in megatron(folder, 32)[0][0]
    monkeypatch.setattr(GPTDatasetConfig, "inter_document_masking", True)
    assert "cu_seqlens" in megatron(folder, 32)[0][0]
