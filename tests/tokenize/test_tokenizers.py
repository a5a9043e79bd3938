"""Tokenizers are found and loaded as users name them, and give the ids that `tokenizers` gives."""

import hashlib
import http.server
import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from support import EOS, GPT2, SMOL, TEXTS, assert_holds, data_files, topical, unpack, write
from tokenizers import Tokenizer

from defrag import DefragError, verify
from defrag.report import audit_inputs
from defrag.tokenize import fast
from defrag.tokenize import tokenizer as tokenizer_module


def expected_ids(name, texts, eos):
    reference = Tokenizer.from_pretrained(name)
    reference.encode_special_tokens = True
    reference.no_truncation()
    reference.no_padding()
    return [[*reference.encode(text, add_special_tokens=False).ids, eos] for text in texts]


@pytest.mark.parametrize(("name", "eos"), [(GPT2, 50256), (SMOL, 2)])
def test_ids_equal_the_reference_and_spelled_special_tokens_stay_text(pack, name, eos):
    texts = [*TEXTS, "It ends with <|endoftext|> or <|im_end|>, 12345 times."]
    documents = unpack(pack(texts, 16, name).path)
    assert list(documents.values()) == expected_ids(name, texts, eos)
    assert all(ids.count(eos) == 1 for ids in documents.values())


def test_a_unigram_model_does_not_find_its_eos_in_text(pack):
    (ids,) = unpack(pack(["struck <s>out</s> here"], 64, "google-t5/t5-small").path).values()
    assert ids.count(1) == 1 and ids[-1] == 1


def test_stored_truncation_and_padding_are_ignored(pack):
    name, texts = "sentence-transformers/all-MiniLM-L6-v2", ["short", "many words here " * 200]
    assert_holds(pack(texts, 64, name, bos=False).path, expected_ids(name, texts, 102))


def test_eos_comes_from_the_configuration_or_an_option(pack, tmp_path):
    with open(hf_hub_download(GPT2, "tokenizer.json"), "rb") as source:
        path = write(tmp_path / "mine" / "tokenizer.json", source.read())
    with pytest.raises(DefragError, match=r"names no EOS.*--eos"):
        pack(["hi"], 8, path)
    assert unpack(pack(["hi"], 8, path, eos="!").path) == {0: [5303, 0]}
    assert unpack(pack(["hi"], 8, path, eos="7").path) == {0: [5303, 7]}
    write(path.with_name("tokenizer_config.json"), json.dumps({"eos_token": {"content": "#"}}))
    assert unpack(pack(["hi"], 8, path.parent).path) == {0: [5303, 2]}


def test_bos_and_eos_are_added_once(pack):
    assert_holds(pack(["ab", "", "c"], bos=True).path, [[257, 97, 98, EOS], [], [257, 99, EOS]])
    given = [{"token": [5, 0]}, {"token": []}, {"token": [257, 6, EOS]}]
    assert_holds(pack(given).path, [[5, 0, EOS], [], [257, 6, EOS]])
    assert_holds(pack(given, bos=True).path, [[257, 5, 0, EOS], [], [257, 6, EOS]])


def test_token_ids_are_packed_into_the_same_chunks_as_their_texts(pack, records):
    texts = [record["text"] for record in records]
    from_ids = pack((np.frombuffer(text.encode(), np.uint8) for text in texts), 2048)
    assert all(
        np.array_equal(a.tokens, b.tokens) for a, b in zip(from_ids, pack(texts, 2048), strict=True)
    )


@pytest.mark.parametrize("name", [GPT2, "bytes"])
def test_half_an_emoji_becomes_a_replacement_character(pack, name):
    assert unpack(pack(["ok", "cut \ud83d"], 64, name).path) == unpack(
        pack(["ok", "cut \ufffd"], 64, name).path
    )


def test_after_a_mismatch_the_reference_back_end_tokenizes_everything(pack, monkeypatch, caplog):
    real = fast.FastBackend._run_gigatoken
    monkeypatch.setattr(
        fast.FastBackend,
        "_run_gigatoken",
        lambda self, text: real(self, text.replace(b"Glaciers", b"Rivers")),
    )
    assert_holds(pack(TEXTS, 64, GPT2).path, expected_ids(GPT2, TEXTS, 50256))
    assert "tokenizing everything again" in caplog.text


@pytest.fixture
def rare_mistake(monkeypatch):
    """Return texts, and a function that makes the fast back end wrong where `pack` does not check."""
    monkeypatch.setattr(audit_inputs, "_MAX_TOKENS_WITHOUT_FAST", 0)
    real = fast.FastBackend._run_gigatoken

    def start():
        monkeypatch.setattr(
            fast.FastBackend,
            "_run_gigatoken",
            lambda self, text: real(self, text.replace(b"Glaciers", b"Rivers")),
        )

    return ["The first text is always checked.", "Glaciers move.", "The end."], start


def test_a_mistake_that_verify_shares_with_pack_is_found_by_its_sample_or_on_request(
    pack, rare_mistake, monkeypatch
):
    texts, start_mistake = rare_mistake
    start_mistake()
    folder = pack(texts, 64, GPT2).path
    assert verify(folder, texts)["against_inputs"]
    with pytest.raises(DefragError, match="document 1 has other tokens"):
        verify(folder, texts, independent=True)
    monkeypatch.setattr(audit_inputs, "_AUDITED_SHARE", 1)
    with pytest.raises(DefragError, match="document 1 has other tokens"):
        verify(folder, texts)
    with pytest.raises(DefragError, match="name the inputs too"):
        verify(folder, independent=True)


def test_verify_does_not_blame_a_folder_for_its_own_mistake(pack, rare_mistake, caplog):
    texts, start_mistake = rare_mistake
    folder = pack(texts, 64, GPT2).path
    start_mistake()
    assert verify(folder, texts)["against_inputs"]
    assert "all inputs are checked again" in caplog.text
    with pytest.raises(DefragError, match="document 2 has other tokens"):
        verify(folder, [*texts[:2], "The start."])


def test_examples_have_the_same_ids_and_targets_on_either_back_end(pack, monkeypatch):
    texts = [*TEXTS, *(record["text"] for record in topical(300))]
    examples = [{"prompt": text[:21], "completion": text[21:] + "!"} for text in texts]
    for first in range(0, len(texts) - 4, 4):
        turns = zip(["user", "assistant"] * 2, texts[first : first + 4], strict=True)
        examples.append({"messages": [{"role": role, "content": text} for role, text in turns]})
    folders = []
    for limit in (0, 1 << 40):
        monkeypatch.setattr(tokenizer_module, "_MIN_CHARACTERS_FOR_FAST", limit)
        folders.append(data_files(pack(examples, 4096, SMOL).path))
    assert folders[0] == folders[1]


def test_a_long_text_tokenized_in_pieces_has_the_same_ids(pack, monkeypatch):
    monkeypatch.setattr(tokenizer_module, "_PIECE_BYTES", 1000)
    monkeypatch.setattr(tokenizer_module, "_BATCH_BYTES", 2000)
    texts = ["é  \n\n".join(record["text"] for record in topical(60)), "short", "京都の寺🌊" * 2000]
    assert_holds(pack(texts, 512, GPT2).path, expected_ids(GPT2, texts, 50256))


@pytest.mark.parametrize(
    ("name", "message"),
    [("./nowhere", "no such file"), ("not a name", "not a local path"), (3, "must be a name")],
)
def test_a_missing_tokenizer_is_named(pack, name, message):
    with pytest.raises(DefragError, match=message):
        pack(TEXTS, 64, name)


@pytest.mark.parametrize("name", [SMOL, "google-t5/t5-small"])
def test_a_template_spells_special_tokens_and_a_value_does_not(pack, name):
    from tokenizers import Tokenizer

    reference = Tokenizer.from_pretrained(name)
    token = reference.id_to_token(0)
    records = [{"m": {"n": 7}, "text": "two words"}, {"m": {"n": None}, "text": f"a{token}b"}]
    records.append({"m": {"n": None}, "text": ""})
    packed = pack(records, tokenizer=name, text_template=token + r"{m.n}\n{{{text}}}")
    first, second = unpack(packed.path).values()
    assert first[:-1] == reference.encode(token + "7\n{two words}", add_special_tokens=False).ids
    assert second[0] == 0 and 0 not in second[1:-1] and len(second) > 7
    assert verify(packed, records)["against_inputs"]


@pytest.mark.parametrize(
    ("template", "said"),
    [
        ("{titel}", "line 1: The record has no field 'titel'"),
        ("text", "names no field"),
        ("{text", "brace"),
    ],
)
def test_a_wrong_template_is_refused(pack, template, said):
    with pytest.raises(DefragError, match=said):
        pack(["a"], text_template=template)


def test_a_file_that_a_mirror_lacks_is_asked_for_once(tmp_path):
    """The mirror's 404 names no commit, so the Hub's client does not cache the absence itself."""
    files = {"config.json": b'{"eos_token_id": 7}'}
    files["tokenizer.json"] = Path(hf_hub_download(GPT2, "tokenizer.json")).read_bytes()
    asked = []

    class Mirror(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            asked.append(name := self.path.rpartition("/")[2])
            body = files.get(name, b"")
            self.send_response(200 if body else 404)
            self.send_header("Content-Length", len(body))
            if body:
                self.send_header("ETag", hashlib.sha1(body).hexdigest())
                self.send_header("X-Repo-Commit", "0" * 40)
            else:
                self.send_header("X-Error-Code", "EntryNotFound")
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        do_HEAD = do_GET

    script = (
        "import defrag; print(defrag.pack(['hi'], 'out', tokenizer='some/model', chunk_size=2, "
        "strategy='pad', overwrite=True)[0].tokens.tolist())"
    )
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Mirror) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        environment = os.environ | {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HUB_CACHE": str(tmp_path / "hub"),
            "NO_PROXY": "127.0.0.1",
        }
        runs = []
        for _ in range(2):
            asked.clear()
            said = subprocess.check_output(
                [sys.executable, "-c", script], cwd=tmp_path, env=environment, text=True
            )
            runs.append((said, "tokenizer_config.json" in asked))
        server.shutdown()
    assert runs == [("[5303, 7]\n", True), ("[5303, 7]\n", False)] and not asked
