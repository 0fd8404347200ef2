"""A small convolutional network as a pipeline. It learns in which quarter of a noisy picture a bright spot lies.

accelerate launch --config_file configs/accelerate.yaml --num_processes 2 scripts/sequential.py
"""

import torch
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from hf_flashpipe import FlashPipeAccelerator, FlashPipePlugin


def pictures(count: int) -> tuple[Tensor, Tensor]:
    images, quarters = torch.randn(count, 1, 16, 16), torch.randint(4, (count,))
    images[range(count), 0, 4 + 8 * (quarters // 2), 4 + 8 * (quarters % 2)] += 8
    return images, quarters


def block(channels: int, width: int) -> list[nn.Module]:
    return [nn.Conv2d(channels, width, 3, stride=2, padding=1), nn.BatchNorm2d(width), nn.ReLU()]


def main() -> None:
    torch.manual_seed(0)
    train, held_out = TensorDataset(*pictures(4096)), pictures(256)
    whole = nn.Sequential(*block(1, 16), *block(16, 32), nn.Flatten(), nn.Linear(512, 4))

    accelerator = FlashPipeAccelerator(FlashPipePlugin(schedule="gpipe", num_microbatches=4))
    model = accelerator.prepare_sequential(whole, nn.functional.cross_entropy, example=held_out[0][:16])
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    optimizer, loader = accelerator.prepare(optimizer, DataLoader(train, 64, shuffle=True))

    for images, quarters in loader:
        accelerator.backward(model(images, quarters).loss)
        optimizer.step()
        optimizer.zero_grad()
    with torch.no_grad():
        accelerator.print(f"Held-out loss: {model.eval()(*held_out).loss:.3f}. Guessing gives 1.386.")
    accelerator.end_training()


if __name__ == "__main__":
    main()
