import itertools

import pytest
import torch
from transformers import GPT2Config, MambaConfig

from hf_flashpipe import FlashPipeError
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.limits import MAX_LENGTH
from tests.data.marked import chat, corpus_of, marked, pair, write_jsonl
from tests.tiny import tiny_config

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 2048, "rope_theta": 1e4}


def test_a_context_is_read_from_the_config():
    configs = tiny_config(), tiny_config(rope_parameters=YARN), GPT2Config(), MambaConfig()
    expected = Context(2048, True), Context(8192, True), Context(1024, False), Context(MAX_LENGTH, False)
    assert tuple(map(Context.of, configs)) == expected


def test_rows_are_whole_up_to_the_context(tmp_path):
    assert marked(write_jsonl(tmp_path, pair("q", "a" * 4996)), context=Context(5000)) == [f"<s>q\n⟦{'a' * 4996}</s>⟧"]


def test_plain_text_goes_on_in_windows_beyond_it_unless_it_is_to_be_cut(tmp_path):
    path = write_jsonl(tmp_path, {"text": "abcdefgh"})
    assert marked(path, context=Context(6)) == ["<s>⟦abcde⟧", "<s>e⟦fgh</s>⟧"]
    assert marked(path, max_length=6) == ["<s>⟦abcde⟧"]


@pytest.mark.parametrize("row", [pair("q", "a" * 60), chat("q", "a" * 60), {"input_ids": [5] * 61}], ids=str)
def test_another_row_is_refused_beyond_it(row, tmp_path):
    with pytest.raises(FlashPipeError, match=r"line 1, has \d+ tokens, but the model's context is 60") as refusal:
        marked(write_jsonl(tmp_path, row), context=Context(60))
    assert "beyond the context" not in str(refusal.value)  # which learned positions rule out


@pytest.mark.parametrize("workers", [0, 1])
def test_a_stream_counts_each_late_row_that_it_cuts_or_leaves_out_once(workers, monkeypatch, tmp_path):
    monkeypatch.setattr("hf_flashpipe.data.corpus.SAMPLED_ROWS", 3)
    rows = [*[pair("q", "a")] * 5, pair("q", "a" * 9), pair("q" * 9, "a"), pair("q", None), pair("q", "b" * 9)]
    stream = corpus_of(write_jsonl(tmp_path, *rows), streaming=True, max_length=8).training_rows(warns=False)
    loader = torch.utils.data.DataLoader(stream, batch_size=None, num_workers=workers)
    assert sum(row["uncut_length"] > 8 for row in itertools.islice(loader, 21)) == 6
    assert stream.describe() == ["9 rows were read, of which 2 were cut at data.max_length and 2 left out."]
