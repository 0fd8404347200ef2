"""A save takes tensors to the disk a piece at a time."""

from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.checkpoints import pieces
from hf_flashpipe.models.weights import writing
from tests.observers import PeakBytes
from tests.pipelines import accelerator_for
from tests.tiny import assert_same_weights, ragged_batch, tiny_model

PIECE = 4096


def model_of(vocabulary, lora):
    model = tiny_model(vocab_size=vocabulary, num_hidden_layers=2)
    config = LoraConfig(r=2, modules_to_save=["lm_head"], init_lora_weights=False)
    return get_peft_model(model, config) if lora else model


class PeakOfCopies(PeakBytes):
    """Views of the model are no copies, and the meta device holds nothing."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.is_view or (kwargs or {}).get("device") == torch.device("meta"):
            return operator(*args, **kwargs or {})
        return super().__torch_dispatch__(operator, types, args, kwargs)


def peak_of_a_save(folder, vocabulary, lora):
    accelerator = accelerator_for()
    stage = accelerator.prepare(model_of(vocabulary, lora))
    optimizer = accelerator.prepare(torch.optim.AdamW(stage.parameters(), lr=0.0))
    accelerator.backward(stage(**ragged_batch()).loss)
    optimizer.step()
    with mock.patch.object(pieces, "PIECE_BYTES", PIECE), PeakOfCopies() as memory:
        accelerator.save_state(folder)
        accelerator.save_model(stage, folder)

    moments = [state["exp_avg"].clone() for state in optimizer.state.values()]
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    accelerator.load_state(folder)
    torch.testing.assert_close([state["exp_avg"] for state in optimizer.state.values()], moments, rtol=0, atol=0)
    saved = PeftModel.from_pretrained(model_of(vocabulary, False), folder) if lora else None
    assert_same_weights(stage, saved or AutoModelForCausalLM.from_pretrained(folder), tolerance=0)
    return memory.peak


@pytest.mark.parametrize("lora", [False, True])
def test_a_model_of_ten_times_the_size_is_saved_whole_in_no_more_memory(lora, ranks, tmp_path):
    small, large = (ranks(2).run(peak_of_a_save, tmp_path / str(size), size, lora) for size in (1001, 10_010))
    assert large == small and PIECE <= max(large) <= 2 * PIECE


def failed_adapter_save(folder):
    accelerator = accelerator_for()
    stage = accelerator.prepare(model_of(1001, lora=True))
    full = mock.Mock(side_effect=OSError("No space left"))
    with mock.patch.object(writing, "write_safetensors", full), pytest.raises(FlashPipeError, match="No space"):
        accelerator.save_model(stage, folder)
    accelerator.save_model(stage, folder)


def test_a_first_rank_that_cannot_write_leaves_no_other_waiting_to_send(ranks, tmp_path):
    ranks(2).run(failed_adapter_save, tmp_path)
    assert any("lm_head" in name for name in load_file(tmp_path / "adapter_model.safetensors"))


def test_the_library_reads_every_kind_of_tensor_that_we_write(tmp_path):
    tensors = {
        "flags": torch.tensor([True, False, True]),
        "half": torch.randn(3, 5).bfloat16().T,
        "scalar": torch.tensor(7),
        "empty": torch.empty(0, 4),
        "é": torch.randn(2, 3, 2, 2).to(memory_format=torch.channels_last),
    }
    entries = pieces.in_file_order({name: pieces.Entry(t.dtype, t.shape) for name, t in tensors.items()})
    pieces.write_safetensors(tmp_path / "file", entries, (pieces.on_host(tensors[name]) for name in entries))
    torch.testing.assert_close(load_file(tmp_path / "file"), tensors, rtol=0, atol=0)
