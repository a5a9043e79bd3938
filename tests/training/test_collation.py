"""Real models and trainers compute in a packed chunk what they would for each span alone."""

from itertools import groupby
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import GPT2, load, tiny_model, topical

import defrag
from defrag.training import Collator, Masking, PackedDataset

RECORDS = topical(40, topics=8, words=(8, 20))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return defrag.pack(
        RECORDS,
        tmp_path_factory.mktemp("c"),
        tokenizer="bytes",
        chunk_size=384,
        fill=0.9,
        threshold=0.2,
    )


def spans_alone(folder, attention):
    """Return for each chunk the tokens of each attention span, read straight from the files."""
    chunks, spans = load(folder.path)
    key = {"chunk": "chunk", "group": "group", "document": "offset"}[attention]
    return [
        [
            torch.tensor(
                [[t for s in run for t in chunks[number][s["offset"] :][: s["length"]].tolist()]]
            )
            for _, run in groupby(rows, lambda s: s[key])
        ]
        for number, rows in groupby(spans, lambda s: s["chunk"])
    ]


def mean_loss(model, spans):
    with torch.no_grad():
        return np.average(
            [model(x, labels=x).loss.item() for x in spans], weights=[x.numel() - 1 for x in spans]
        )


@pytest.mark.parametrize("form", ["position_ids", "padding_free", "mask"])
@pytest.mark.parametrize("attention", ["group", "chunk", "document"])
@pytest.mark.parametrize(("kind", "kernel"), [("llama", "sdpa"), ("gpt2", "eager")])
def test_logits_and_loss_equal_those_of_the_spans_alone(folder, form, attention, kind, kernel):
    model, alone = tiny_model(kind, attn_implementation=kernel), spans_alone(folder, attention)[:3]
    batch = Collator(attention=attention, form=form)([PackedDataset(folder)[i] for i in range(3)])
    with torch.no_grad():
        output = model(**batch)
        expected = [torch.cat([model(x).logits[0] for x in row]) for row in alone]
    for found, wanted in zip(
        output.logits, [torch.cat(expected)] if form == "padding_free" else expected, strict=True
    ):
        torch.testing.assert_close(found[: len(wanted)], wanted, atol=2e-4, rtol=0)
    assert output.loss.item() == pytest.approx(
        mean_loss(model, [x for row in alone for x in row]), rel=1e-5
    )
    if form == "padding_free":
        assert batch["cu_seq_lens_q"].dtype == torch.int32
        assert batch["cu_seq_lens_q"].diff().tolist() == [x.numel() for row in alone for x in row]


def test_a_related_document_changes_the_logits_and_an_unrelated_one_does_not(folder):
    sample = next(
        s
        for s in PackedDataset(folder)
        if s["fragment_groups"][:2] == [0, 0] and s["fragment_groups"][-1] > 0
    )
    changed = {**sample, "input_ids": sample["input_ids"].clone()}
    changed["input_ids"][:20] = 65
    model = tiny_model()
    before, after = (model(**Collator()([s])).logits[0] for s in (sample, changed))
    moved = [
        part.max() > 1e-3
        for part in (before - after)
        .abs()[: sum(sample["fragment_lens"])]
        .split(sample["fragment_lens"])
    ]
    assert moved == [group == 0 for group in sample["fragment_groups"]]


def test_padding_is_masked_by_position_and_fragments_have_no_cap(pack):
    batch = Collator(attention="document", fragments=True)(
        list(PackedDataset(pack([[0, 0]] * 150, 302, strategy="best-fit")))
    )
    assert sorted(batch["fragment_nums"].tolist()) == [50, 100] and batch[
        "fragment_lens"
    ].shape == (2, 100)
    for labels, count in zip(
        batch["labels"].tolist(), batch["fragment_nums"].tolist(), strict=True
    ):
        assert labels == [-100, 0, 256] * count + [-100] * (302 - 3 * count)


def test_samples_without_boundaries_are_refused():
    with pytest.raises(defrag.DefragError, match="no boundaries"):
        Collator()([{"input_ids": [1, 2, 3], "labels": [1, 2, 3]}])


@pytest.mark.parametrize("route", ["Trainer, folder", "Trainer, pack_dataset", "SFTTrainer"])
def test_trainers_first_loss_is_that_of_the_spans_alone(tmp_path, monkeypatch, route):
    import datasets
    from transformers import AutoTokenizer, Trainer, TrainingArguments
    from trl import SFTConfig, SFTTrainer

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    tokenizer = AutoTokenizer.from_pretrained(GPT2, pad_token="<|endoftext|>")
    model = tiny_model(vocab_size=len(tokenizer))
    rows = defrag.pack_dataset(
        datasets.Dataset.from_list(RECORDS[:12]),
        tokenizer=tokenizer,
        chunk_size=160,
        output=tmp_path / "packed",
        threshold=0.2,
    )
    folder = defrag.PackedFolder(tmp_path / "packed")
    alone = [x for row in spans_alone(folder, "group") for x in row]
    assert len(folder) < len(alone) < 12
    expected = mean_loss(model, alone)
    settings = {
        "output_dir": tmp_path, "max_steps": 3, "per_device_train_batch_size": len(folder), "logging_steps": 1,
        "use_cpu": True, "learning_rate": 1e-2, "save_strategy": "no", "bf16": False,
    }  # fmt: skip
    if route == "SFTTrainer":
        trainer = SFTTrainer(
            model,
            SFTConfig(packing=False, max_length=None, padding_free=True, **settings),
            train_dataset=rows,
            processing_class=tokenizer,
        )
    else:
        dataset = PackedDataset(folder) if "folder" in route else rows
        trainer = Trainer(
            model, TrainingArguments(**settings), Collator(), dataset, processing_class=tokenizer
        )
    trainer.train()
    losses = [entry["loss"] for entry in trainer.state.log_history[:3]]
    assert losses[0] == pytest.approx(expected, abs=2e-4) and losses[2] < losses[0]


ANSWERS = ["x", "yy", "zzzzzzz"]


def rows_of_examples(attention):
    import datasets

    pairs = {"prompt": ["?"] * 3, "completion": ANSWERS}
    rows = defrag.pack_batch(pairs, tokenizer="bytes", chunk_size=32, attention=attention)
    return datasets.Dataset.from_dict(rows)


@pytest.mark.parametrize(("attention", "dropped"), [("chunk", []), ("document", ["doc_lengths"])])
def test_the_loss_weights_of_each_example_add_up_to_one(tmp_path, attention, dropped):
    from transformers import TrainingArguments

    from defrag.training import WeightedLossTrainer

    rows = rows_of_examples(attention)
    (lengths,), rows = rows["doc_lengths"], rows.remove_columns(dropped)
    assert sorted(lengths) == [len(answer) + 2 for answer in ANSWERS]
    model, batch = tiny_model(), Collator(loss_weights=True)(list(rows))
    expected = [weight for n in lengths for weight in [0] + [1 / (n - 1)] * (n - 1)]
    assert batch.pop("loss_weights")[0].tolist() == pytest.approx(expected)
    losses = torch.nn.functional.cross_entropy(
        model(**batch).logits[0, :-1], batch["labels"][0, 1:], reduction="none"
    )
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True, save_strategy="no")
    result = WeightedLossTrainer(model, arguments, Collator(loss_weights=True), rows).train()
    assert result.training_loss == pytest.approx(
        losses.detach().numpy() @ expected[1:] / 3, rel=1e-5
    )


def test_rows_that_do_not_tell_their_examples_apart_get_no_weights():
    rows = rows_of_examples("chunk")
    for dropped in (["doc_lengths"], ["doc_lengths", "doc_ids", "seq_lengths"]):
        assert "labels" in Collator()(list(rows.remove_columns(dropped)))
        with pytest.raises(defrag.DefragError, match="needs a row's doc_lengths"):
            Collator(loss_weights=True)(list(rows.remove_columns(dropped)))
    with pytest.raises(defrag.DefragError, match="do not cover it"):
        Collator(loss_weights=True)([rows[0] | {"doc_lengths": [3]}])


@pytest.fixture
def recut(pack):
    """Return four samples: one of four tokens, one of a single token, and two of only padding."""
    samples = PackedDataset(pack(["abcd"], 16), chunk_size=4)
    assert [sample["fragment_lens"] for sample in samples] == [[4], [1], [], []]
    return samples


@pytest.mark.parametrize("form", ["position_ids", "padding_free", "mask"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_batch_without_labels_has_no_loss_and_no_gradient(recut, form, kind):
    model = tiny_model(kind)
    loader = torch.utils.data.DataLoader(recut, collate_fn=Collator(form=form), num_workers=1)
    for batch in list(loader)[1:]:
        assert (batch["labels"] == -100).all()
        for loss in (model(**batch).loss, model(**batch | {"num_items_in_batch": 7}).loss):
            loss.backward()
            assert type(loss) is torch.Tensor and loss.item() == 0
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_masked_batch_without_labels_has_no_gradient(recut):
    from transformers import BertConfig, BertForMaskedLM

    shape = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = BertForMaskedLM(BertConfig(vocab_size=260, **shape))
    collate = Collator(masking=Masking(mask_id=259, vocab_size=260, special_ids=[256]))
    model(**collate([recut[1]])).loss.backward()
    assert not any(weight.grad.any() for weight in model.parameters())


def test_a_compiled_model_takes_a_batch_without_labels(recut):
    model = torch.compile(tiny_model(), backend="aot_eager")
    assert model(**Collator()([recut[2]])).loss.item() == 0
    model = torch.compile(tiny_model(), backend="aot_eager", fullgraph=True)
    model(**Collator(max_spans=2)([recut[2]])).loss.backward()
    assert not any(weight.grad.any() for weight in model.parameters())


@pytest.mark.parametrize("accumulated", [1, 4])
def test_trainer_learns_from_the_labelled_batches_alone(recut, tmp_path, accumulated):
    from transformers import Trainer, TrainingArguments

    expected, model, text = tiny_model(), tiny_model(), torch.tensor([list(b"abcd")])
    (loss := expected(text, labels=text).loss).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=1, per_device_eval_batch_size=1, num_train_epochs=1,
        gradient_accumulation_steps=accumulated, optim="sgd", learning_rate=0.5, max_grad_norm=0,
        lr_scheduler_type="constant", logging_steps=1, logging_nan_inf_filter=False, use_cpu=True,
        save_strategy="no",
    )  # fmt: skip
    trainer = Trainer(model, arguments, Collator(), recut)
    trainer.train()
    *empty, last = sorted(entry["loss"] for entry in trainer.state.log_history[:-1])
    assert empty == [0] * (4 // accumulated - 1) and last == pytest.approx(loss.item(), abs=1e-3)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    assert trainer.evaluate(recut)["eval_loss"] == pytest.approx(
        model(text, labels=text).loss.item()
    )


def test_pack_dataset_takes_slices_and_streams_and_can_be_saved(tmp_path, monkeypatch):
    import datasets

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    whole = datasets.Dataset.from_dict(
        {"id": range(60), "input_ids": [[i, 100 + i] for i in range(60)]}
    )
    for part in (
        whole.select(range(20, 50)),
        whole.shuffle(seed=0).select(range(30)),
        whole.skip(30).to_iterable_dataset(3),
    ):
        defrag.pack_dataset(part, tokenizer="bytes", chunk_size=12).save_to_disk(tmp_path / "saved")
        rows = datasets.load_from_disk(tmp_path / "saved", keep_in_memory=True)
        assert all(sum(row["seq_lengths"]) == len(row["input_ids"]) for row in rows)
        assert all(
            row["input_ids"] == [t for i in map(int, row["doc_ids"]) for t in (i, 100 + i, 256)]
            for row in rows
        )
        assert sorted(int(i) for row in rows for i in row["doc_ids"]) == sorted(
            row["id"] for row in part
        )


@pytest.mark.filterwarnings("ignore")
def test_megatrons_builder_serves_each_group_as_an_attention_span(folder):
    from megatron.core.datasets.blended_megatron_dataset_builder import (
        BlendedMegatronDatasetBuilder,
    )
    from megatron.core.datasets.gpt_dataset import GPTDatasetConfig

    from defrag.training import MegatronPackedDataset

    config = GPTDatasetConfig(
        random_seed=1, sequence_length=384, blend=([str(folder.path)], None), split="1,0,0",
        tokenizer=SimpleNamespace(vocab_size=260, eod=256, unique_identifiers={}),
        reset_position_ids=False, reset_attention_mask=False, eod_mask_loss=False,
    )  # fmt: skip
    train, _, _ = BlendedMegatronDatasetBuilder(
        MegatronPackedDataset, [len(folder) + 1, 0, 0], lambda: True, config
    ).build()
    expected = {tuple(row[0][0].tolist()): row for row in spans_alone(folder, "group")}
    assert len(train) == 2 * len(folder) and not train[None]["loss_mask"].any()
    for batch in torch.utils.data.DataLoader(torch.utils.data.Subset(train, range(len(folder))), 2):
        for i, tokens in enumerate(batch["tokens"].tolist()):
            row = expected.pop(next(key for key in expected if tuple(tokens[: len(key)]) == key))
            lengths = [x.numel() for x in row]
            assert batch["labels"][i][batch["loss_mask"][i] > 0].tolist() == [
                t for x in row for t in x[0, 1:].tolist()
            ]
            assert batch["position_ids"][i][: sum(lengths)].tolist() == [
                p for n in lengths for p in range(n)
            ]
            assert batch["cu_seqlens"][i].unique().tolist() == [0, *np.cumsum(lengths[:-1]), 384]
    assert not expected
