"""A script's `BitsAndBytesConfig` covers fused experts. The oracle is the whole model, with those dequantized."""

import accelerate
import pytest
import torch
from peft import get_peft_model
from transformers import AutoModelForCausalLM

from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.runtime.layers.quantized import is_4bit
from tests.integrations.launch.launches import launched, never_alone
from tests.models.experts.test_four_bits import ON_EXPERTS, rounded, save_tiny, store_in_mxfp4, with_rounded_weights
from tests.models.weights.test_quantization import lora, nf4
from tests.tiny import ragged_batch, relative_error


def adapted(model):
    torch.manual_seed(7)
    return get_peft_model(model, lora(**ON_EXPERTS))


def script(folder):
    model = adapted(
        AutoModelForCausalLM.from_pretrained(folder / "model", dtype=torch.float32, quantization_config=nf4())
    )
    assert is_4bit(model.base_model.model.model.layers[2].mlp.experts.get_base_layer().down_proj)
    alone = model(**ragged_batch()).loss.item() if own_rank() == 0 else None
    prepared = accelerate.Accelerator(cpu=True).prepare(model)
    with never_alone():
        (loss := prepared(**ragged_batch()).loss).backward()
    gradients = {name: weight.grad.tolist() for name, weight in model.named_parameters() if weight.requires_grad}
    model.merge_and_unload().save_pretrained(folder / "merged")
    return alone, loss.item(), gradients


@pytest.mark.parametrize("source", ["qwen3_moe", "gpt_oss", "gpt_oss in MXFP4"])
@pytest.mark.sample(1)
def test_a_script_trains_merges_and_saves_4_bit_experts(source, processes, tmp_path):
    folder = save_tiny(tmp_path / "model", source.split()[0])
    whole = adapted(with_rounded_weights(folder, **store_in_mxfp4(folder) if "MXFP4" in source else {}))
    (expected := whole(**ragged_batch()).loss).backward()
    [(alone, loss, gradients), _] = processes("ours", 2).run(launched, script, tmp_path)
    assert alone == pytest.approx(expected.item(), rel=1e-5) == loss
    assert (
        max(relative_error(torch.tensor(own), whole.get_parameter(name).grad) for name, own in gradients.items()) < 1e-5
    )
    saved, merged = AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), whole.merge_and_unload()
    ours, exact = (model.model.layers[1].mlp.experts.down_proj.data.float() for model in (saved, merged))
    assert relative_error(ours, rounded(exact)) < 1e-2
