"""A window changes what a token sees and nothing else, and follows the optimizer's step."""

import numpy as np
import pytest
import torch
from support import tiny_model
from test_balance import megatron, waiting
from transformers import Trainer, TrainingArguments

import defrag
from defrag import DefragError
from defrag.training import Collator, GrowingWindow, Masking, PackedDataset, PackedStream

SIZE = 24
# Each chunk's groups of fragments. The second has padding, and the last nothing else.
CHUNKS = [[[5, 4], [15]], [[7], [3, 9]], [[24]], []]
FORMS = [
    {"form": "position_ids"},
    {"form": "mask"},
    {"form": "padding_free"},
    {"form": "padding_free", "align": 4, "max_spans": 90},
]


def samples():
    return [
        {
            "input_ids": np.arange(SIZE) + SIZE * number + 1,  # no token comes twice
            "fragment_lens": [length for group in chunk for length in group],
            "fragment_groups": [n for n, group in enumerate(chunk) for _ in group],
        }
        for number, chunk in enumerate(CHUNKS)
    ]


def explicit_logits(model, sample, attention, window, align):
    """Return each token id's logits under a mask that is written out entry by entry."""
    lengths, groups = sample["fragment_lens"], sample["fragment_groups"]
    spans = {"document": range(len(lengths)), "group": groups, "chunk": [0] * len(lengths)}
    span = np.repeat(spans[attention], lengths).tolist()
    # With `align`, a token counts as standing where its block of the span starts.
    place = [i - (i - span.index(own)) % align for i, own in enumerate(span)]
    sees = torch.tensor([
        [k <= q and span[k] == span[q] and place[k] // window == place[q] // window for k in range(len(span))]
        for q in range(len(span))
    ])  # fmt: skip
    ids = torch.tensor(sample["input_ids"][: len(span)])
    mask = torch.where(sees, 0, -1e30)[None, None]
    logits = model(ids[None], attention_mask=mask, position_ids=sees.sum(1)[None] - 1).logits[0]
    return dict(zip(ids.tolist(), logits, strict=True))


def assert_same(batch, other):
    assert batch.keys() == other.keys()
    for key, value in batch.items():
        assert value.equal(other[key]) if torch.is_tensor(value) else value == other[key], key


@torch.no_grad()
@pytest.mark.parametrize("options", FORMS, ids=str)
@pytest.mark.parametrize("attention", ["chunk", "group", "document"])
def test_each_token_sees_what_an_explicit_mask_gives_it(flash_model, options, attention):
    eager, sdpa = tiny_model("gpt2", attn_implementation="eager"), tiny_model()
    models = [(eager, eager), (sdpa, sdpa), (sdpa, flash_model)]  # flash takes no 4D mask
    options = {"attention": attention, "fragments": True, "loss_weights": True, **options}
    plain = Collator(**options)(samples())
    for slow, fast in models[:2] if options["form"] == "mask" else models:
        for window in (1, 5, 8, 23, SIZE):
            batch = Collator(**options, window=window)(samples())
            assert_same(GrowingWindow(window, end=99, steps=9).apply(plain, 0), batch)
            assert all(
                batch[key].equal(plain[key]) for key in ("input_ids", "labels", "loss_weights")
            )
            lengths = batch["fragment_lens"].clip(min=0)
            assert lengths.sum(1).equal(plain["fragment_lens"].clip(min=0).sum(1))
            assert lengths.max() < window + options.get("align", 1)
            ours = {"labels", "loss_weights", "fragment_lens", "fragment_nums"}
            logits = fast(**{key: batch[key] for key in batch.keys() - ours}).logits.flatten(0, 1)
            found = dict(zip(batch["input_ids"].flatten().tolist(), logits, strict=True))
            for sample in samples()[:-1]:
                wanted = explicit_logits(slow, sample, attention, window, options.get("align", 1))
                assert all(torch.allclose(found[t], wanted[t], atol=2e-4) for t in wanted)
    assert_same(plain, Collator(**options)(samples()))


def test_an_encoder_and_a_bare_model_get_the_window_and_no_new_input():
    masked = {"masking": Masking(mask_id=200, vocab_size=260, special_ids=[])}
    for options in (masked, {"kernel_inputs": False}):
        window = GrowingWindow(5, end=9, steps=9, kernel_inputs=False)
        applied = window.apply(Collator(**options)(samples()), 0)
        assert_same(applied, Collator(**options, window=5)(samples()))
    with pytest.raises(DefragError, match="where its chunks start"):
        window.apply(Collator(form="padding_free", kernel_inputs=False)(samples()), 0)
    with pytest.raises(DefragError, match="max_spans is 12"):
        GrowingWindow(2, end=9, steps=9).apply(Collator(max_spans=12)(samples()), 0)


def test_the_schedule_grows_evenly_and_then_stays():
    window = GrowingWindow(end=8192, steps=1000)
    assert [window.at(step) for step in (0, 1, 500, 1000, 5000)] == [32, 40, 4112, 8192, 8192]
    with pytest.raises(DefragError, match="end must be at least 32"):
        GrowingWindow(end=16, steps=5)


def test_a_window_needs_a_model_that_isolates_attention_spans(flash_model, tmp_path, pack):
    for options in FORMS:
        defrag.check_isolation(tiny_model(), Collator(attention="chunk", window=512, **options))
    defrag.check_isolation(flash_model, Collator(attention="chunk", window=512))
    defrag.check_isolation(leaky := tiny_model("bloom"), whole := Collator(attention="chunk"))
    with pytest.raises(DefragError, match="does not isolate"):
        defrag.check_isolation(leaky, Collator(attention="chunk", window=512))
    arguments = TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    trainer = Trainer(leaky, arguments, whole, PackedDataset(pack(["some text"] * 9, 32)))
    with pytest.raises(DefragError, match="does not isolate"):
        GrowingWindow(4, end=32, steps=4).attach(trainer).train()


def test_under_trainer_the_window_follows_the_optimizers_step_even_after_resuming(pack, tmp_path):
    dataset = PackedDataset(pack(["x" * 63] * 8, 64))

    def windows(**how):
        model, seen = tiny_model(), []

        def note(model, _, inputs):
            if inputs["input_ids"].shape[1] == 64:  # and not the check of isolation
                seen.append((model.training, int(inputs["position_ids"].max()) + 1))

        model.register_forward_pre_hook(note, with_kwargs=True)
        arguments = TrainingArguments(
            tmp_path, max_steps=6, per_device_train_batch_size=1, gradient_accumulation_steps=2,
            dataloader_num_workers=1, dataloader_prefetch_factor=4, save_steps=3, use_cpu=True,
            eval_strategy="steps", eval_steps=2,
        )  # fmt: skip
        trainer = Trainer(model, arguments, Collator(), dataset, dataset)
        GrowingWindow(4, end=64, steps=5).attach(trainer).train(**how)
        assert {window for is_training, window in seen if not is_training} == {64}
        return [window for is_training, window in seen if is_training]

    assert (whole := windows()) == [4, 4, 16, 16, 28, 28, 40, 40, 52, 52, 64, 64]
    assert windows(resume_from_checkpoint=tmp_path / "checkpoint-3") == whole[6:]


@pytest.mark.filterwarnings("ignore")
def test_the_megatron_datasets_window_grows_with_the_step(pack):
    folder, window = pack(["x" * 63] * 8, 64), GrowingWindow(4, end=64, steps=3)
    plain, grown = (megatron(folder, 64, window=w, global_batch=2)[0] for w in (None, window))
    assert [int(sample["max_seqlen"]) for sample in grown] == [4, 4, 24, 24, 44, 44, 64, 64]
    assert grown[2]["position_ids"].tolist() == [i % 24 for i in range(64)]
    assert all(a["loss_mask"].equal(b["loss_mask"]) for a, b in zip(plain, grown, strict=True))
    assert megatron(folder, 64, "0,1,0", window=window, global_batch=2)[1][0]["max_seqlen"] == 64
    with pytest.raises(DefragError, match="max_spans is 8"):
        megatron(folder, 64, window=window, global_batch=2, max_spans=8)


def test_balancing_takes_the_window_into_account(pack):
    lengths = np.random.default_rng(0).integers(3, 63, 2500)
    folder = pack(["x" * n for n in lengths], 64, strategy="random")

    def waited(window, **options):
        stream = PackedStream(folder, batch_size=8, balance=True, drop_last=True, **options)
        rows = Collator(window=window, fragments=True)(list(stream))["fragment_lens"]
        return waiting(rows.clip(min=0).square().sum(1).numpy())

    early = GrowingWindow(4, end=20, steps=8)
    assert max(waited(20, balance_window=own) for own in (20, early)) < 1.03
    assert waited(20) > 1.08
