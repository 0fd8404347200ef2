"""Peak memory of the head and the loss, forward and backward: ours beside transformers' own."""

import argparse
from collections.abc import Sequence

import torch
from transformers.loss.loss_utils import ForCausalLMLoss

from benchmarks.measure import DEVICE, peak_bytes
from hf_flashpipe.kernels.loss import chunked_loss
from hf_flashpipe.runtime.layers.linear import WeightGradientRouter


def main(argv: Sequence[str] | None = None) -> None:
    on_gpu = DEVICE.type == "cuda"
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--vocabulary", type=int, default=128256)
    parser.add_argument("--width", type=int, default=4096 if on_gpu else 64, help="on a CPU, 4096 takes minutes")
    arguments = parser.parse_args(argv)
    tokens, vocabulary, dtype = arguments.tokens, arguments.vocabulary, torch.bfloat16 if on_gpu else torch.float32

    head = torch.nn.Linear(arguments.width, vocabulary, bias=False, device=DEVICE, dtype=dtype)
    head.weight.grad = torch.zeros_like(head.weight)  # as after a step's first micro-batch
    hidden = torch.randn(tokens, arguments.width, device=DEVICE, dtype=dtype, requires_grad=True)
    targets = torch.randint(vocabulary, (tokens,), device=DEVICE)

    stock = peak_bytes(lambda: ForCausalLMLoss(head(hidden), targets, vocabulary, shift_labels=targets).backward())
    WeightGradientRouter().take_over(head)
    ours = peak_bytes(
        lambda: chunked_loss(
            head, hidden, targets, torch.full_like(targets, 1 / tokens, dtype=torch.float32), vocabulary=vocabulary
        )
    )
    print(f"Beyond the head and its gradient: stock {stock / 1e9:.2f} GB, ours {ours / 1e9:.2f} GB, {ours / stock:.3f}")


if __name__ == "__main__":
    main()
