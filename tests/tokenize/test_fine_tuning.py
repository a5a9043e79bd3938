"""Fine-tuning examples keep their targets through packing, loading, training and exporting."""

import json

import numpy as np
import pytest
import torch
from support import EOS, SMOL, jsonl, tiny_model, topical, write

import defrag
from defrag import DefragError
from defrag.training import (
    Collator,
    LengthSortedSampler,
    Masking,
    OnTheFlyStream,
    PackedDataset,
    weighted_loss,
)


def chat(*contents, system=None):
    turns = [
        {"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(contents)
    ]
    return {"messages": [{"role": "system", "content": system}] * bool(system) + turns}


def examples(folder):
    """Return the tokens and the target tokens of each example in a folder."""
    found = {}
    for chunk in folder:
        for offset, doc, _, length, _ in chunk.spans.tolist():
            tokens = chunk.tokens[offset : offset + length]
            found[doc] = tokens.tolist(), tokens[chunk.targets[offset : offset + length]].tolist()
    return found


def labelled(count=14):
    rng = np.random.default_rng(0)
    rows = [
        (rng.integers(1, 256, size=rng.integers(6, 30)).tolist(), rng.integers(1, 5))
        for _ in range(count)
    ]
    return [{"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]} for ids, prompt in rows]


TEMPLATES = {
    "its own": None,
    "marks turns": "{% for m in messages %}<|im_start|>{{ m.role }}\n"
    "{% if m.role == 'assistant' %}{% generation %}"
    "{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}",
    "rewrites turns": "{% for m in messages %}{{ bos_token }}{{ m.role }}{% if loop.last %} (last){% endif %}\n"
    "{{ m.content }}{{ eos_token }}{{ '\\n' }}{% endfor %}",
}


@pytest.mark.parametrize("template", TEMPLATES)
def test_conversations_equal_the_template_and_train_on_answers_only(pack, template):
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained(SMOL)
    tokenizer.chat_template = TEMPLATES[template] or tokenizer.chat_template
    rows = [
        chat("Hi", "Hi", "Say 42 in 日本語", "四十二。", "Bye", "Bye!"),
        chat("assistant", "user:\n\n1. x", system="Be brief."),
    ]
    found = examples(pack(rows, 256, SMOL if template == "its own" else tokenizer))
    for doc, row in enumerate(rows):
        assert found[doc][0] == tokenizer.apply_chat_template(row["messages"], return_dict=False)
        answers = [m["content"] + "<|im_end|>" for m in row["messages"] if m["role"] == "assistant"]
        assert tokenizer.decode(found[doc][1]) == "".join(answers)


def test_a_completion_after_a_conversation_trains_only_itself(pack):
    messages = chat("a", "first", "b", "second")["messages"]
    folder = pack([{"prompt": messages[:3], "completion": messages[3:]}], 128, SMOL)
    assert folder._tokenizer.decode(examples(folder)[0][1]) == "second<|im_end|>"


def test_completions_labels_and_arrays_get_the_right_targets(pack, tmp_path):
    assert examples(pack([{"prompt": "ab", "completion": "c"}])) == {
        0: ([97, 98, 99, EOS], [99, EOS])
    }
    expected = {0: ([0, 5, 0], [5, 0]), 1: ([7, 0, 8], [8])}
    assert (
        examples(
            pack(
                [
                    {"input_ids": [0, 5, 0], "labels": [0, 5, 0]},
                    {"input_ids": [7, 0, 8], "labels": [-100, -100, 8]},
                ]
            )
        )
        == expected
    )
    (tmp_path / "in").mkdir()
    np.save(tmp_path / "in/inputs.npy", [[0, 5, 0, 0, 0], [7, 0, 8, 0, 0]])
    np.save(tmp_path / "in/labels.npy", [[-100, 5, 0, -100, -100], [-100, -100, 8, -100, -100]])
    assert examples(pack(tmp_path / "in")) == expected


@pytest.mark.parametrize(
    ("row", "options", "message"),
    [
        (chat("q", "long " * 99), {}, "line 2: The example has .* --too-long"),
        (
            chat("long " * 99, "a"),
            {"too_long": "truncate"},
            r"line 2: .*no target tokens \(tokens to train on\) once it is truncated",
        ),
        (chat("q"), {}, "line 2: .*no target tokens"),
        (chat("<|im_end|>", "a"), {}, "line 2: .*control token"),
        ({"messages": [{"role": "user"}]}, {}, "line 2: Message 1 needs"),
        (chat("q", "a"), {"strategy": "random"}, "never split"),
    ],
)
def test_faulty_examples_are_refused_with_their_cause(pack, row, options, message):
    with pytest.raises(DefragError, match=message):
        pack([chat("q", "a"), row], 64, SMOL, **options)


def test_wrong_labels_and_unsuitable_options_are_refused(pack, tmp_path):
    with pytest.raises(DefragError, match="labels are not shifted"):
        pack([{"input_ids": [1, 2, 3], "labels": [2, 3, -100]}])
    with pytest.raises(DefragError, match="3 token ids, but 2 labels"):
        pack([{"input_ids": [1, 2, 3], "labels": [1, 2]}])
    with pytest.raises(DefragError, match="no chat template"):
        pack([chat("q", "a")])
    with pytest.raises(DefragError, match="cannot carry labels"):
        defrag.export(pack(labelled()), tmp_path / "m", format="megatron")


def test_the_ledger_counts_skipped_and_truncated_examples(pack):
    rows = [{"prompt": "p", "completion": "c" * n} for n in (3, 14, 15, 30)]
    cut, skipped = (pack(rows, 16, too_long=choice) for choice in ("truncate", "skip"))
    assert [len(tokens) for _, (tokens, _) in sorted(examples(cut).items())] == [5, 16, 16, 16]
    assert (
        cut.report()["ledger"]["tokens_left_out"] == {"truncated": 17}
        and cut.report()["ledger"]["examples_truncated"] == 2
    )
    ledger = skipped.report()["ledger"]
    assert (ledger["records_set_aside"], ledger["tokens_left_out"], ledger["tokens_in"]) == (
        {"too long": 2},
        {"too long": 49},
        70,
    )
    assert [
        json.loads(line)["record"]
        for line in (skipped.path / "set-aside.jsonl").read_text().splitlines()
    ] == rows[2:]
    ledger = pack(
        [chat("<|im_end|>", "a"), chat("q")], 64, SMOL, allow_control_tokens=True, on_error="skip"
    ).report()["ledger"]
    assert ledger["examples_with_control_tokens"] == 1 and ledger["records_set_aside"] == {
        "no target tokens": 1
    }


def mean_losses(model, rows):
    return [
        model(**{key: torch.tensor([value]) for key, value in row.items()}).loss for row in rows
    ]


@pytest.mark.parametrize("form", ["position_ids", "padding_free"])
@pytest.mark.parametrize("source", ["folder", "shuffled", "on the fly"])
def test_weighted_loss_is_the_sum_of_example_means(pack, tmp_path, form, source):
    model, folder = tiny_model(), pack(labelled(), 61)
    if source == "on the fly":
        samples = OnTheFlyStream(labelled(), tokenizer="bytes", chunk_size=61, batch_size=4)
    else:
        samples = PackedDataset(
            folder if source == "folder" else defrag.shuffle(folder, tmp_path / "s", shard_chunks=2)
        )
    batch = Collator(form=form, loss_weights=True)(list(samples))
    weights = batch.pop("loss_weights")
    loss = weighted_loss(model(**batch).logits, batch["labels"], weights)
    assert loss.item() == pytest.approx(sum(mean_losses(model, labelled())).item(), rel=1e-5)


def test_the_trainers_gradient_is_right_under_accumulation(pack, tmp_path):
    from transformers import TrainingArguments

    from defrag.training import WeightedLossTrainer

    expected, model, folder = tiny_model(), tiny_model(), pack(labelled(), 61)
    (loss := torch.stack(mean_losses(expected, labelled())).mean()).backward()
    torch.optim.SGD(expected.parameters(), 0.5).step()
    arguments = TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=len(folder), max_steps=1,
        optim="sgd", learning_rate=0.5, max_grad_norm=0, use_cpu=True, save_strategy="no",
    )  # fmt: skip
    result = WeightedLossTrainer(
        model, arguments, Collator(loss_weights=True), PackedDataset(folder)
    ).train()
    assert len(folder) > 2 and result.training_loss == pytest.approx(loss.item(), rel=1e-5)
    torch.testing.assert_close(model.state_dict(), expected.state_dict())
    with pytest.raises(DefragError, match="loss_weights=True"):
        WeightedLossTrainer(model, arguments, Collator(), PackedDataset(folder)).train()


def test_longalign_and_sorted_exports_hold_every_example(pack, tmp_path):
    rows, folder = labelled(), pack(labelled(), 61)
    expected = sorted((row["input_ids"], row["labels"]) for row in rows)
    defrag.export(folder, tmp_path / "p", format="longalign", longalign_length=61)
    inputs, labels, weights = (
        np.load(tmp_path / f"p/{name}_pack.npy") for name in ("inputs", "labels", "weights")
    )
    assert (inputs.dtype, labels.dtype, weights.dtype) == (np.int64, np.int64, np.float32)
    found = []
    for row, ends in enumerate(json.loads((tmp_path / "p/attention_masks_pack.json").read_text())):
        assert (
            ends[0] == 0
            and ends[-1] == 61
            and not inputs[row, ends[-2] :].any()
            and (labels[row, ends[-2] :] == -100).all()
        )
        for at in map(slice, ends[:-2], ends[1:-1]):
            found.append((inputs[row, at].tolist(), labels[row, at].tolist()))
            np.testing.assert_allclose(
                weights[row, at], (labels[row, at] >= 0) / (labels[row, at] >= 0).sum()
            )
    assert sorted(found) == expected

    defrag.export(folder, tmp_path / "s", format="sorted", batch_size=4)
    inputs, labels = (np.load(tmp_path / f"s/{name}_sort.npy") for name in ("inputs", "labels"))
    lengths = [np.flatnonzero(row >= 0)[-1] + 1 for row in labels]
    assert (
        sorted(
            (i[:n].tolist(), t[:n].tolist())
            for i, t, n in zip(inputs, labels, lengths, strict=True)
        )
        == expected
    )
    by_length = sorted(lengths, reverse=True)
    assert sorted(lengths[i : i + 4] for i in range(0, 14, 4)) == sorted(
        by_length[i : i + 4] for i in range(0, 14, 4)
    )


@pytest.mark.parametrize(("count", "ranks"), [(103, 1), (97, 3), (100, 3), (3, 3)])
def test_sorted_batches_drop_nothing(count, ranks):
    lengths = np.random.default_rng(0).permutation(count)
    samplers = [
        LengthSortedSampler(lengths, 4, rank=rank, world_size=ranks) for rank in range(ranks)
    ]
    found = [list(sampler) for sampler in samplers]
    assert sorted(i for rank in found for batch in rank for i in batch) == list(range(count))
    assert all(len(rank) == len(samplers[0]) and all(rank) for rank in found)
    assert all(np.ptp(lengths[batch]) < 4 * ranks for batch in found[0][:-1])
    samplers[0].set_epoch(1)
    assert count == 3 or list(samplers[0]) != found[0]


def test_masked_batches_isolate_documents_in_an_encoder(pack):
    from transformers import BertConfig, BertForMaskedLM

    dataset = PackedDataset(pack(topical(12, words=(8, 14)), 256, fill=0.7))
    collate = Collator(
        attention="document",
        masking=Masking(mask_id=259, vocab_size=260, special_ids=[256, 257, 258]),
    )
    batch, original = collate([dataset[0]]), dataset[0]
    chosen = batch["labels"][0] != -100
    assert (
        torch.equal(batch["labels"][0][chosen], original["input_ids"][chosen])
        and EOS not in batch["labels"]
    )
    assert (
        torch.equal(batch["input_ids"][0][~chosen], original["input_ids"][~chosen])
        and 259 in batch["input_ids"]
    )
    assert torch.equal(collate([original])["labels"], batch["labels"])
    assert not torch.equal(collate([{**original, "epoch": 1}])["labels"], batch["labels"])
    config = BertConfig(
        vocab_size=260,
        hidden_size=16,
        num_hidden_layers=1,
        num_attention_heads=2,
        initializer_range=0.3,
    )
    model, (first, second) = BertForMaskedLM(config).eval(), original["fragment_lens"][:2]
    alone = model(batch["input_ids"][:, first : first + second]).logits
    torch.testing.assert_close(
        model(**batch).logits[:, first : first + second], alone, atol=1e-4, rtol=0
    )


def test_trl_masks_become_targets_and_labels_after_plain_ids_are_refused(pack):
    masked = {"input_ids": [1, 2, 3, 4], "completion_mask": [0, 0, 1, 1]}
    assert examples(pack([masked])) == {0: ([1, 2, 3, 4], [3, 4])}
    with pytest.raises(DefragError, match=r"line 2 is a fine-tuning example"):
        pack([{"input_ids": [1, 2]}, *labelled(1)])


def test_sharegpt_system_text_tools_and_turn_weights_are_honoured(pack, tmp_path, monkeypatch):
    template = (
        "{{ strftime_now('%Y') }}{{ tools[0].name }}{% for m in messages %}[{{ m.role }}]{{ m.content }}"
        ".{% endfor %}{% if add_generation_prompt %}[assistant]{% endif %}"
    )
    turns = [("human", "q", 1), ("gpt", "bad", 0), ("human", "r", 1), ("gpt", "good", 1)]
    record = {
        "conversations": [{"from": who, "value": text, "weight": w} for who, text, w in turns],
        "system": "s",
        "tools": '[{"name": "add"}]',
    }
    path, options = write(tmp_path / "in.jsonl", jsonl([record])), {}
    options["chat_template"] = write(tmp_path / "template", template)
    monkeypatch.setenv("SOURCE_DATE_EPOCH", "0")
    folder = pack(path, **options)
    text, trained = map(bytes, examples(folder)[0])
    assert text == b"1970add[system]s.[user]q.[assistant]bad.[user]r.[assistant]good."
    assert trained == b"good."
    monkeypatch.delenv("SOURCE_DATE_EPOCH")
    defrag.verify(folder.path, path)  # on another day

    record["conversations"][1]["from"] = "narrator"
    with pytest.raises(DefragError, match="no known role"):
        pack([record], **options)


def test_pack_dataset_says_what_it_set_aside(caplog):
    rows = [{"prompt": "a", "completion": "b" * n} for n in (5, 500)]
    assert len(defrag.pack_dataset(rows, tokenizer="bytes", chunk_size=64, too_long="skip")) == 1
    assert "'too long': 1" in caplog.text
