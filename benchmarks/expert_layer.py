"""One layer's experts at Qwen3-30B-A3B's true size, with LoRA: ours in 4 bits beside PEFT's, which stay in bfloat16.

A step is a forward and a backward. The peak includes the weights, the adapters and their gradients.
"""

import argparse
import functools
import statistics
from collections.abc import Sequence

import torch
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from transformers import Qwen3MoeConfig
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeExperts

from benchmarks.measure import peak_bytes
from hf_flashpipe.kernels.tuning.timing import DEVICE
from hf_flashpipe.models.experts.four_bits import await_4_bits
from hf_flashpipe.models.experts.lora import take_over_expert_adapters
from hf_flashpipe.models.weights.quantization import bitsandbytes_config
from hf_flashpipe.pipeline.profiling.chunk import now_ms
from hf_flashpipe.planner.hardware import GIB
from hf_flashpipe.reports.tables import format_table
from hf_flashpipe.runtime.layers.quantized import dequantize, quantizing_on_arrival, stored_bytes

_SIZES = {"hidden_size": 2048, "moe_intermediate_size": 768, "num_experts_per_tok": 8}
_STACKS = ("gate_up_proj", "down_proj")
_LEAST_SPEED, _MOST_MEMORY = 1.0, 0.4


def _layers(experts: int, rank: int) -> dict[str, nn.ModuleDict]:
    """With the same adapters, and the same values in their experts."""
    with torch.device("meta"):
        configs = (Qwen3MoeConfig(**_SIZES, num_experts=experts, experts_implementation="grouped_mm") for _ in range(2))  # type: ignore[call-arg,arg-type]
        ours, stock = (nn.ModuleDict({"experts": Qwen3MoeExperts(config).bfloat16()}) for config in configs)
    await_4_bits(ours, bitsandbytes_config("nf4", torch.bfloat16).to_dict())  # type: ignore[arg-type]
    for name in _STACKS:
        values = torch.empty(getattr(stock["experts"], name).shape, dtype=torch.bfloat16).uniform_(-0.03, 0.03)
        with quantizing_on_arrival(DEVICE):
            setattr(ours["experts"], name, nn.Parameter(values, requires_grad=False))
        setattr(stock["experts"], name, nn.Parameter(dequantize(getattr(ours["experts"], name)), requires_grad=False))
    take_over_expert_adapters()
    for layer in (ours, stock):
        torch.manual_seed(0)
        targets = [f"experts.{name}" for name in _STACKS]
        inject_adapter_in_model(
            LoraConfig(r=rank, target_modules=[], target_parameters=targets, init_lora_weights=False), layer
        )
        for weight in filter(lambda weight: weight.requires_grad, layer.parameters()):
            weight.data = weight.data.float()  # as `get_peft_model` has them
    return {"flashpipe, in 4 bits": ours, "PEFT": stock}


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--experts", type=int, default=128)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--repeats", type=int, default=3)
    arguments = parser.parse_args(argv)
    layers = _layers(arguments.experts, arguments.rank)
    hidden = torch.randn(arguments.tokens, _SIZES["hidden_size"], device=DEVICE).bfloat16().requires_grad_()
    weights, chosen = (
        torch.randn(arguments.tokens, arguments.experts, device=DEVICE).softmax(1).topk(_SIZES["num_experts_per_tok"])
    )
    weights, output_grad = weights.bfloat16().requires_grad_(), torch.randn_like(hidden)

    def step(layer: nn.ModuleDict) -> float:
        layer.zero_grad()
        start = now_ms(DEVICE)
        layer["experts"](hidden, chosen, weights).backward(output_grad)
        return now_ms(DEVICE) - start

    peaks = [
        sum(map(stored_bytes, layer.parameters())) + peak_bytes(functools.partial(step, layer))
        for layer in layers.values()
    ]
    turns = [list(map(step, layers.values())) for _ in range(arguments.repeats)]
    times = [statistics.median(own) for own in zip(*turns, strict=True)]
    ours, stock = (
        torch.cat([p.grad.flatten() for p in layer.parameters() if p.grad is not None]) for layer in layers.values()
    )
    rows = [(name, f"{ms:,.0f}", f"{peak / GIB:.2f}") for name, ms, peak in zip(layers, times, peaks, strict=True)]
    print(format_table(("", "ms a step", "peak in GiB"), rows))
    speed, memory = times[1] / times[0], peaks[0] / peaks[1]
    print(f"Speed {speed:.2f} (at least {_LEAST_SPEED}), in {memory:.2f} of the memory (at most {_MOST_MEMORY}).")
    print(f"The adapters' gradients differ by {(ours - stock).norm() / stock.norm():.2%}, in bfloat16.")


if __name__ == "__main__":
    main()
