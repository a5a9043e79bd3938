"""A batch isolates its spans under every attention implementation, or the user gets an error."""

import os
import subprocess
import sys

import pytest
import torch
import transformers
from support import tiny_model

import defrag
from defrag import DefragError
from defrag.training import Collator, PackedDataset, WeightedLossTrainer

SHAPE = {"vocab_size": 260, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2}
SHAPE |= {"num_attention_heads": 2, "num_key_value_heads": 2, "initializer_range": 0.2}


def built(kind, **options):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SHAPE, **options)
    return transformers.AutoModelForCausalLM.from_config(config).eval()


@pytest.mark.parametrize("rows", [1, 3])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"attention": "chunk"},
        {"max_spans": 9},
        {"form": "padding_free", "align": 8, "max_spans": 9},
    ],
    ids=str,
)
def test_flash_attention_and_sdpa_isolate_attention_spans(flash_model, rows, options):
    for model in (flash_model, tiny_model()):
        assert defrag.check_isolation(model, Collator(**options), rows) is None


def test_check_isolation_uses_the_given_collator_and_batch_size(flash_model):
    bare = Collator(kernel_inputs=False)
    defrag.check_isolation(flash_model, bare, batch_size=1)
    with pytest.raises(DefragError, match="does not isolate"):
        defrag.check_isolation(flash_model, bare, batch_size=2)
    with pytest.raises(DefragError, match="does not"):
        defrag.check_isolation(flash_model, mask=True)
    with pytest.raises(DefragError, match="does not isolate"):
        defrag.check_isolation(tiny_model(), lambda samples: bare(samples) | {"use_cache": True})


@pytest.mark.parametrize("form", ["position_ids", "padding_free", "mask"])
@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("lfm2", {"layer_types": ["conv", "full_attention"]}),
        ("qwen3_5_text", {"layer_types": ["linear_attention", "full_attention"], "head_dim": 16}),
        (
            "bamba",
            {
                "attn_layer_indices": [1],
                "mamba_n_heads": 4,
                "mamba_d_state": 8,
                "mamba_chunk_size": 8,
            },
        ),
    ],
)
def test_recurrent_layers_without_their_kernels_refuse_instead_of_leaking(kind, options, form):
    model = built(kind, **options)
    with pytest.raises(DefragError, match="does not isolate"):
        defrag.check_isolation(model, Collator(form="position_ids", kernel_inputs=False))
    with pytest.raises(DefragError, match="can't keep packed sequences apart"):
        defrag.check_isolation(model, Collator(form=form))
    defrag.check_isolation(model, Collator(attention="chunk"))


def test_align_pads_each_span_and_max_spans_pads_cu_seq_lens():
    sample = {"input_ids": range(1, 10), "fragment_lens": [3, 2, 3], "fragment_groups": [0, 1, 1]}
    batch = Collator(form="padding_free", align=4, max_spans=4, loss_weights=True)([sample])
    assert batch["input_ids"].tolist() == [[1, 2, 3, 0, 4, 5, 6, 7, 8, 0, 0, 0]]
    assert batch["labels"].clip(min=0).tolist() == [[0, 2, 3, 0, 0, 5, 6, 7, 8, 0, 0, 0]]
    assert ((batch["loss_weights"] > 0) == (batch["labels"] > 0)).all()
    assert (
        batch["seq_idx"].tolist() == [[0] * 4 + [1] * 8] and batch["seq_idx"].dtype == torch.int32
    )
    assert (batch["cu_seq_lens_q"].tolist(), batch["max_length_q"]) == ([0, 4, 12, 12, 12], 8)
    assert Collator()([sample] * 2)["cu_seq_lens_k"].tolist() == [0, 3, 8, 9, 12, 17, 18]
    with pytest.raises(DefragError, match="4 attention spans, but max_spans is 3"):
        Collator(form="padding_free", max_spans=3)([sample] * 2)
    with pytest.raises(DefragError, match="align needs"):
        Collator(align=2)


def test_the_weighted_trainer_adds_the_load_balancing_loss_of_experts(pack, tmp_path):
    rows = [{"input_ids": list(range(i, i + 8)), "labels": list(range(i, i + 8))} for i in (0, 50)]
    dataset = PackedDataset(pack(rows, 8))
    model = built(
        "mixtral", num_local_experts=4, output_router_logits=True, router_aux_loss_coef=0.5
    )
    outputs = [model(**Collator()([sample])) for sample in dataset]
    assert outputs[0].aux_loss > 1
    arguments = transformers.TrainingArguments(
        tmp_path, per_device_train_batch_size=1, gradient_accumulation_steps=2, max_steps=1,
        use_cpu=True, save_strategy="no",
    )  # fmt: skip
    result = WeightedLossTrainer(model, arguments, Collator(loss_weights=True), dataset).train()
    assert result.training_loss == pytest.approx(sum(o.loss.item() for o in outputs) / 2, rel=1e-5)


TRL_RECIPE = """
import datasets, torch, trl, defrag
from support import GPT2, tiny_model, topical
from transformers import AutoTokenizer
tokenizer = AutoTokenizer.from_pretrained(GPT2)
texts = datasets.Dataset.from_list(topical(12, words=(8, 20)))
rows = defrag.pack_dataset(texts, tokenizer=tokenizer, chunk_size=160)
model = tiny_model(vocab_size=len(tokenizer))
spans = [x[None] for row in rows for x in torch.tensor(row["input_ids"]).split(row["seq_lengths"])]
alone = sum(model(x, labels=x).loss.item() * (x.numel() - 1) for x in spans) / sum(x.numel() - 1 for x in spans)
config = trl.SFTConfig("run", packing=False, max_length=None, padding_free=True, bf16=False, max_steps=1,
                       per_device_train_batch_size=len(rows), save_strategy="no")
loss = trl.SFTTrainer(model, config, train_dataset=rows, processing_class=tokenizer).train().training_loss
print(trl.__version__, len(spans) > len(rows), abs(loss - alone) < 2e-4)
"""


def test_the_trl_recipe_isolates_on_a_version_that_needs_padding_free(tmp_path):
    install = "-m", "pip", "install", "--quiet", "--no-deps", "--target", tmp_path / "old"
    subprocess.run([sys.executable, *install, "trl==1.17.1"], check=True, capture_output=True)
    paths = os.pathsep.join(map(str, [tmp_path / "old", *sys.path]))
    environment = os.environ | {"PYTHONPATH": paths, "HF_DATASETS_CACHE": str(tmp_path)}
    done = subprocess.run(
        [sys.executable, "-c", TRL_RECIPE],
        cwd=tmp_path,
        env=environment,
        capture_output=True,
        text=True,
    )
    assert done.stdout.split()[-3:] == ["1.17.1", "True", "True"], done.stderr


def test_the_weighted_trainer_refuses_a_model_that_leaks(pack, tmp_path):
    dataset = PackedDataset(pack([{"prompt": f"q{i}", "completion": "a"} for i in range(9)], 32))
    arguments = transformers.TrainingArguments(tmp_path, max_steps=1, use_cpu=True)
    model = tiny_model("bloom")
    before = model.lm_head.weight.clone()
    with pytest.raises(DefragError, match="BloomForCausalLM does not isolate"):
        WeightedLossTrainer(model, arguments, Collator(loss_weights=True), dataset).train()
    assert model.lm_head.weight.equal(before)
