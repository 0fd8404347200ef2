"""torchao's emulation on a CPU. `make test-torchao` runs these, as `make install` leaves it out."""

import importlib.util

import pytest
import torch

from hf_flashpipe import FlashPipeError
from hf_flashpipe.runtime.layers.fp8 import require_fp8
from tests.pipelines import accelerator_for
from tests.recipes.runs import loaded_as_the_card_says, read_lines, run_on
from tests.tiny import ragged_batch, relative_error, tiny_model

needs_torchao = pytest.mark.skipif(importlib.util.find_spec("torchao") is None, reason="torchao is not installed")


def test_without_torchao_the_extra_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda _: None)
    with pytest.raises(FlashPipeError, match=r"hf_flashpipe\[fp8\]"):
        require_fp8(torch.device("cpu"), emulate=True)


@needs_torchao
@pytest.mark.parametrize(("capability", "is_taken"), [((8, 0), False), ((8, 9), True), ((9, 0), True)])
def test_a_card_without_float8_is_refused_by_name(capability, is_taken, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "A100")
    if is_taken:
        assert require_fp8(torch.device("cuda"), emulate=False) is None
    else:
        with pytest.raises(FlashPipeError, match="A100 has no float8"):
            require_fp8(torch.device("cuda"), emulate=False)


def errors_beside_bf16(**plugin):
    results = []
    for fp8 in (False, "emulate"):
        accelerator = accelerator_for(fp8=fp8, num_microbatches=2, **plugin)
        stage = accelerator.prepare(tiny_model(initializer_range=0.02))
        with torch.autocast("cpu", torch.bfloat16):
            loss = stage(**ragged_batch()).loss
        loss.backward()
        results.append((loss, torch.cat([parameter.grad.flatten() for parameter in stage.parameters()])))
    converted = [name for name, module in stage.named_modules() if type(module).__name__ == "Float8Linear"]
    return len(converted), *(relative_error(ours, bf16) for bf16, ours in zip(*results, strict=True))


@needs_torchao
@pytest.mark.parametrize("plugin", [{}, {"schedule": "zero_bubble", "recompute": "selective"}], ids=str)
def test_the_layers_products_err_by_float8_s_rounding_and_no_more(plugin, ranks):
    counts, losses, gradients = zip(*ranks(2).run(errors_beside_bf16, partition=[2.5, 2.5], **plugin), strict=True)
    assert counts == (2 * 7 + 4, 2 * 7 + 3)
    assert max(losses) < 1e-3 and 1e-3 < min(gradients) <= max(gradients) < 2**-3  # a gradient has 2 bits after its 1


@needs_torchao
@pytest.mark.parametrize("lora", [[], ["lora.r=16", "training.bf16=false"]], ids=["full", "lora"])
def test_a_recipe_trains_in_it_and_saves_an_ordinary_model(lora, ranks, checkpoints, tmp_path):
    folder = run_on(
        ranks(2), tmp_path, checkpoints[False], "flashpipe.fp8=emulate", "flashpipe.partition=profile", *lora
    )
    losses = [line["loss"] for line in read_lines(folder / "metrics.jsonl") if "loss" in line]
    assert losses[-1] < losses[0] and "emulated fp8" in (folder / "README.md").read_text()
    assert "Float8" not in str(loaded_as_the_card_says(folder))
