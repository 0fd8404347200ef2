"""LoRA steps on one device: flashpipe beside stock PEFT and PEFT with Liger, and where each one's time goes.

All have the shipped recipe's adapters, a fused AdamW and, on a GPU, bf16. Each runs in a process of its own, as Liger
patches transformers for good. A peer gets the fastest of the ways to pass its rows that fit.
"""

import argparse
import contextlib
import functools
import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from peft import get_peft_model
from torch import Tensor
from torch.autograd import DeviceType
from torch.profiler import profile
from transformers import AutoModelForCausalLM
from transformers.integrations.liger import apply_liger_kernel

from benchmarks.measure import print_row
from benchmarks.processes import run_on_processes
from benchmarks.random_llama import LORA_RECIPE, random_rows
from hf_flashpipe import FlashPipeAccelerator
from hf_flashpipe.integrations.setup import load_stage
from hf_flashpipe.kernels.tuning.timing import DEVICE, median_seconds
from hf_flashpipe.models.layer_kernels.liger import liger_can_run
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.planner.estimate import count_weights
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.recipes.recipe import Recipe

Step = Callable[[], Tensor]

OURS, TOKENS_PER_SECOND, OVER_BEST_PEER = "flashpipe", 15_000, 1.25  # the targets, on an H100
_ON_GPU = DEVICE.type == "cuda"
_DTYPE = torch.bfloat16 if _ON_GPU else torch.float32
# By the name of a GPU's kernel or a CPU's operator. The first that matches counts.
_KINDS = {
    "attention": r"^((specialised_)?forward|delta|(query|key_value)_gradient)_kernel|attention|flash|fmha|sdpa",
    "matrix products": r"gemm|nvjet|cutlass|cublas|splitk|^aten::(add|b)?mm_?$",
    "loss": r"cross_entropy|softmax|nll_loss",
    "Liger's layers": r"rms_norm|rope|swiglu|geglu",
    "optimizer": r"multi_tensor|adam",
    "other": r"",
}


def kind_of(kernel: str) -> str:
    return next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel, re.IGNORECASE))


def _adapters() -> Any:
    lora = Recipe.from_file(str(LORA_RECIPE)).lora
    assert lora is not None
    return lora.config()


def _optimizer(model: torch.nn.Module) -> torch.optim.Optimizer:
    """A real update that changes nothing, so that every step has the same loss."""
    return torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=0.0, fused=True)


def _our_ways(model: Path, rows: Tensor) -> Iterator[tuple[str, Step]]:
    accelerator, liger = FlashPipeAccelerator(mixed_precision="bf16" if _ON_GPU else "no"), liger_can_run(DEVICE)
    accelerator.cutter.workload, accelerator.cutter.liger = Workload(*rows.shape), {} if liger else None
    stage = load_stage(accelerator.cutter, str(model), _adapters(), 0, dtype=_DTYPE)
    stage = accelerator.prepare(stage.train())
    optimizer = accelerator.prepare(_optimizer(stage))

    def step() -> Tensor:
        loss = stage(input_ids=rows, labels=rows).loss
        accelerator.backward(loss)
        accelerator.clip_grad_norm_(stage.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach()

    yield "as planned" + ", with Liger" * liger, step


def _peft_ways(model: Path, rows: Tensor, *, liger: bool) -> Iterator[tuple[str, Step]]:
    base = AutoModelForCausalLM.from_pretrained(model, dtype=_DTYPE, attn_implementation="sdpa", device_map=DEVICE)
    adapted, rows, fitted = get_peft_model(base, _adapters()).train(), rows.to(DEVICE), list[int]()
    if liger:
        apply_liger_kernel(adapted, {})
    optimizer = _optimizer(adapted)

    def step(per_pass: int) -> Tensor:
        optimizer.zero_grad()
        total = torch.zeros((), device=DEVICE)
        for part in rows.split(per_pass):
            with torch.autocast(DEVICE.type, torch.bfloat16, enabled=_ON_GPU):
                loss = adapted(input_ids=part, labels=part, use_cache=False).loss * (len(part) / len(rows))
            loss.backward()
            total += loss.detach()
        torch.nn.utils.clip_grad_norm_(adapted.parameters(), 1.0)
        optimizer.step()
        fitted.append(per_pass)
        return total

    yield "1 row a pass", functools.partial(step, 1)
    if fitted:
        yield "2 rows a pass", functools.partial(step, 2)
    else:
        adapted.gradient_checkpointing_enable()
        yield "1 row a pass, checkpointed", functools.partial(step, 1)


_CONTENDERS: dict[str, Callable[[Path, Tensor], Iterator[tuple[str, Step]]]] = {
    OURS: _our_ways,
    "PEFT": functools.partial(_peft_ways, liger=False),
    "PEFT with Liger": functools.partial(_peft_ways, liger=True),
}


def _measure(contender: str, model: Path, rows: Tensor, rounds: int) -> dict[str, Any]:
    timed = []
    for way, step in _CONTENDERS[contender](model, rows):
        with contextlib.suppress(*[torch.OutOfMemoryError] * (contender != OURS)):
            loss = float(step())
            timed.append((median_seconds({way: step}, rounds)[way], way, loss, step))
    seconds, way, loss, step = min(timed, key=lambda entry: entry[0])

    with profile() as profiler:
        float(step())
    spent = Counter[str]()
    for event in profiler.key_averages():
        if not event.is_user_annotation and event.device_type == (DeviceType.CUDA if _ON_GPU else DeviceType.CPU):
            spent[event.key] += event.self_device_time_total if _ON_GPU else event.self_cpu_time_total
    shares = {kind: sum(t for name, t in spent.items() if kind_of(name) == kind) / 1e6 / seconds for kind in _KINDS}
    return {
        "contender": contender,
        "way": way,
        "loss": loss,
        "tokens_per_second": rows.numel() / seconds,
        "shares": shares | {"idle": max(0.0, 1 - sum(shares.values()))},
        "slowest_kernels": {name[:120]: time / 1e6 / seconds for name, time in spent.most_common(20)},
    }


def flops_per_token(model: Path, tokens: int) -> float:
    """The forward and the input's gradient; attention's backward counts as 2.5 forwards. Adapters are left out."""
    shape = shape_of(Pretrained(model).empty_model())
    layers = (4 * count_weights(layer.active_linears) + 3.5 * 2 * tokens * layer.query_width for layer in shape.layers)
    return sum(layers) + 4 * shape.hidden * shape.vocabulary


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="a folder, such as one from benchmarks.random_llama")
    parser.add_argument("--rows", type=int, default=4, help="in a step")
    parser.add_argument("--tokens", type=int, default=4096, help="in a row")
    parser.add_argument("--rounds", type=int, default=2, help="timed steps; the median counts")
    parser.add_argument("--json", type=Path, help="also write the results here, after each contender")
    arguments = parser.parse_args(argv)
    rows, results = random_rows(arguments.model, arguments.rows, arguments.tokens), list[dict[str, Any]]()

    for contender in _CONTENDERS:
        if "Liger" in contender and not liger_can_run(DEVICE):
            print(f"{contender} was not run: it needs a GPU and liger-kernel. flashpipe too goes without.")
            continue
        results.append(
            run_on_processes(1, _measure, contender, arguments.model, rows, arguments.rounds, on_gpus=_ON_GPU)
        )
        ours, *peers = results
        torch.testing.assert_close(results[-1]["loss"], ours["loss"], rtol=2e-3, atol=0)
        ours["meets_target"] = ours["tokens_per_second"] >= TOKENS_PER_SECOND
        if peers:
            ours["over_best_peer"] = ours["tokens_per_second"] / max(peer["tokens_per_second"] for peer in peers)
            ours["meets_target"] &= ours["over_best_peer"] >= OVER_BEST_PEER
        if arguments.json:
            arguments.json.write_text(json.dumps(results, indent=1), "utf-8")

    header = ["contender", "way", "loss", "tokens/s", "TFLOP/s", *ours["shares"]]
    widths, flops = [15, 26, 7, *map(len, header[3:])], flops_per_token(arguments.model, arguments.tokens)
    print_row(header, widths)
    for result in results:
        speed, shares = result["tokens_per_second"], (f"{share:.0%}" for share in result["shares"].values())
        figures = f"{result['loss']:.4f}", f"{speed:,.0f}", f"{speed * flops / 1e12:.3g}"
        print_row([result["contender"], result["way"], *figures, *shares], widths)
    print(
        f"flashpipe trains {ours['tokens_per_second']:,.0f} tokens/s, {ours['over_best_peer']:.2f} times the best "
        f"peer's speed. On an H100 the targets are {TOKENS_PER_SECOND:,} and {OVER_BEST_PEER}."
    )


if __name__ == "__main__":
    main()
