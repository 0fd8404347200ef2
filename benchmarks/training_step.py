"""Training steps of a Llama-3-8B-shaped model with random weights on one device: flashpipe attention beside sdpa."""

import argparse
import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from benchmarks.measure import peak_bytes, print_row
from hf_flashpipe.kernels.tuning.timing import DEVICE, median_seconds
from hf_flashpipe.models.attention import NAME

_LLAMA_3_8B = {
    "vocab_size": 128256,
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 8192,
    "rope_theta": 500000.0,
}
_TOY = {**_LLAMA_3_8B, "vocab_size": 256, "hidden_size": 256, "intermediate_size": 256}
_WIDTHS = (7, 10, 8, 9, 8, 15)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--layers", type=int, help="by default all 32 on a card of 70 GB or more, else 4")
    parser.add_argument("--tokens", type=int, help="by default 8192 on such a card, else 2048")
    parser.add_argument("--toy", action="store_true", help="shrink the widths, to rehearse on a CPU")
    parser.add_argument("--json", type=Path, help="also write the rows here")
    arguments = parser.parse_args(argv)
    roomy = DEVICE.type == "cuda" and torch.cuda.get_device_properties(DEVICE).total_memory > 70e9
    layers, tokens = arguments.layers or (32 if roomy else 4), arguments.tokens or (8192 if roomy else 2048)

    torch.manual_seed(0)
    config = AutoConfig.for_model("llama", num_hidden_layers=layers, **(_TOY if arguments.toy else _LLAMA_3_8B))
    with DEVICE:
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16 if DEVICE.type == "cuda" else None)
    model.train().gradient_checkpointing_enable()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.0)  # a real update, which leaves both the same weights
    input_ids = torch.randint(config.vocab_size, (1, tokens), device=DEVICE)

    def step(attention: str, position_ids: torch.Tensor) -> float:
        model.set_attn_implementation(attention)
        loss = model(input_ids, position_ids=position_ids, labels=input_ids, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    print(f"{layers} layers, {tokens} tokens, every layer checkpointed, SGD")
    print_row(("rows", "attention", "loss", "tokens/s", "peak MiB", "its time / ours"), _WIDTHS)
    rows: list[dict[str, Any]] = []
    for name, document in (("dense", tokens), ("packed", max(1, tokens // 16))):
        positions = torch.arange(tokens, device=DEVICE)[None] % document
        works = {attention: functools.partial(step, attention, positions) for attention in (NAME, "sdpa")}
        losses = {attention: work() for attention, work in works.items()}
        torch.testing.assert_close(losses[NAME], losses["sdpa"], rtol=2e-3, atol=0)
        seconds = median_seconds(works, rounds=3)
        for attention, work in works.items():
            figures = {
                "loss": round(losses[attention], 4),
                "tokens_per_second": round(tokens / seconds[attention]),
                "peak_mib": round(peak_bytes(work) / 2**20),
                "time_over_ours": round(seconds[attention] / seconds[NAME], 2),
            }
            print_row([name, attention, *figures.values()], _WIDTHS)
            rows.append({"rows": name, "attention": attention, "layers": layers, "tokens": tokens, **figures})
    if arguments.json:
        arguments.json.write_text(json.dumps(rows, indent=1), "utf-8")


if __name__ == "__main__":
    main()
