"""Our ids are AutoTokenizer's, whatever files a tokenizer comes in; and its process ends."""

import json
import string
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import sentencepiece

import core
from core.checkpoint.hub import open_repository
from core.text.tokenizer import Tokenizer
from support.models import edit_json, write_tokenizer
from support.tokenizers import byte_fallback, byte_level, ours, theirs, write_files

TEXTS = ["hello there", " 12 e\u0301\n猫", "<s>a</s> b<|note|>c<|im_end|>", "im " * 40]


def tokens_added_by_the_config(folder):
    added = {"262": {"content": "<|im_end|>", "special": True}, "263": {"content": "<|note|>"}}
    write_files(folder, byte_level(["<|im_end|>"]), "qwen3", added_tokens_decoder=added)


def a_class_that_overrules_the_file(folder):
    write_files(folder, byte_fallback(), tokenizer_class="LlamaTokenizerFast", legacy=False)


def vocab_and_merges_with_the_older_side_files(folder):
    byte_level().model.save(str(write_files(folder, model_type="qwen2")))
    (folder / "added_tokens.json").write_text('{"<|note|>": 262, "<|im_end|>": 263}')
    (folder / "special_tokens_map.json").write_text('{"eos_token": "<|im_end|>"}')


def train_sentencepiece(path):
    with path.open("wb") as file:
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=iter([*TEXTS[:2], string.ascii_lowercase] * 9),
            model_writer=file,
            model_type="bpe",
            vocab_size=310,
            byte_fallback=True,
            minloglevel=2,
        )


def sentencepiece_alone(folder):
    write_files(folder, tokenizer_class="LlamaTokenizer", add_bos_token=True)
    train_sentencepiece(folder / "tokenizer.model")


def a_class_in_python(folder):
    write_files(folder, tokenizer_class="GPTSw3Tokenizer", eos_token="</s>")
    train_sentencepiece(folder / "spiece.model")


def truncation_and_padding_left_in_a_versioned_file(folder):
    byte_fallback().save(str(folder / "tokenizer.json"))
    codec = byte_level()
    codec.enable_truncation(3)
    codec.enable_padding(length=50, pad_token="!")
    codec.save(str(folder / "tokenizer.4.0.json"))
    write_files(folder, model_max_length=4, fast_tokenizer_files=["tokenizer.4.0.json"])


@pytest.mark.parametrize(
    "write",
    [
        tokens_added_by_the_config,
        a_class_that_overrules_the_file,
        vocab_and_merges_with_the_older_side_files,
        sentencepiece_alone,
        a_class_in_python,
        truncation_and_padding_left_in_a_versioned_file,
    ],
)
def test_ids_text_and_stop_token_are_transformers(tmp_path, write):
    write(tmp_path)
    tokenizer, oracle = ours(tmp_path), theirs(tmp_path)
    for text in TEXTS:
        ids = tokenizer.encode(text)
        assert ids == oracle(text).input_ids
        assert 3 < len(ids) != 50
        decoded = oracle.decode(ids, skip_special_tokens=True)
        assert tokenizer.detokenizer([]).add(ids, last=True) == decoded
    assert tokenizer.stop_tokens == {oracle.eos_token_id} - {None}


def test_a_config_that_transformers_would_refuse_keeps_its_tokenizer(tmp_path):
    write_files(tmp_path, byte_level(), "qwen3")
    expected = theirs(tmp_path)(TEXTS[1]).input_ids
    edit_json(tmp_path / "config.json", hidden_size=128.0, rms_norm_eps=None)
    edit_json(tmp_path / "tokenizer_config.json", additional_special_tokens=[{"content": "<a>"}])
    assert ours(tmp_path).encode(TEXTS[1]) == expected


def test_a_class_of_the_checkpoints_own_is_passed_over(tmp_path):
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')\nclass Own: ...")
    code = {"auto_map": {"AutoTokenizer": ["own.Own", None]}, "tokenizer_class": "Own"}
    write_files(tmp_path, codec := byte_fallback(), trust_remote_code=True, **code)
    assert ours(tmp_path).encode(TEXTS[2]) == codec.encode(TEXTS[2]).ids
    assert not (tmp_path / "ran").exists()


def test_a_byte_level_vocabulary_that_names_a_class_for_sentencepiece(tmp_path):
    write_files(tmp_path, codec := byte_level(), tokenizer_class="LlamaTokenizerFast")
    assert ours(tmp_path).encode(TEXTS[1]) == codec.encode(TEXTS[1]).ids


def test_settings_alone_are_no_tokenizer(tmp_path):
    with pytest.raises(core.ArchfitError, match="prompts must be token ids"):
        ours(write_files(tmp_path, model_type="qwen3")).encode("text")


def test_a_vocabulary_that_the_class_does_not_read_is_no_empty_tokenizer(tmp_path):
    (write_files(tmp_path, model_type="qwen3") / "vocab.txt").write_text("a\nb\n")
    with pytest.raises(core.ArchfitError, match="Qwen2Tokenizer finds no vocabulary"):
        ours(tmp_path)


def children():
    return {child.pid for child in psutil.Process().children()}


@pytest.mark.usefixtures("cold_children")
def test_the_process_ends_with_its_llm_or_a_failed_load(editable):
    write_tokenizer(editable)
    before = children()
    with core.LLM(editable, device="cpu") as llm:
        assert len(children() - before) == 1
    with pytest.raises(core.ArchfitError, match="has been closed"):
        llm.generate("w1")
    Tokenizer(open_repository(editable))  # and dropped
    (editable / "tokenizer.json").write_text(json.dumps({"added_tokens": []}))
    with pytest.raises(core.ArchfitError, match=r"the tokenizer of .* failed"):
        core.LLM(editable, device="cpu")
    (editable / "model.safetensors").unlink()
    with pytest.raises(core.ArchfitError, match=r"no model\.safetensors"):
        core.LLM(editable, device="cpu")
    assert children() <= before


def test_threads_and_an_interrupt_get_their_own_answers(tmp_path, monkeypatch):
    def is_right(text):
        return tokenizer.encode(text) == codec.encode(text).ids

    def interrupt(_):
        raise KeyboardInterrupt

    tokenizer = ours(write_files(tmp_path, codec := byte_level()))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(is_right, map(str, range(200))))

    (tmp_path / "tokenizer.json").unlink()
    with monkeypatch.context() as patch:
        patch.setattr("pickle.load", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tokenizer.encode("first")
    assert is_right("second")
