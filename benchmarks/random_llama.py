"""Writes a Llama of random weights into a folder, by default of Llama-3-8B's dimensions, which takes 16 GB."""

import argparse
import json
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import save_file
from tokenizers import Tokenizer, models
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerFast

from hf_flashpipe.models.families import Family
from hf_flashpipe.models.weights.loading import Pretrained

CONFIGS = Path(__file__).parents[1] / "configs"
LLAMA_3_8B, LORA_RECIPE = CONFIGS / "llama-3-8b.json", CONFIGS / "llama-3-8b-lora-2x24gb.yaml"
_TOY = {"num_hidden_layers": 4, "hidden_size": 256, "intermediate_size": 512, "head_dim": 8, "vocab_size": 512}


def write_checkpoint(config: PreTrainedConfig, folder: Path) -> dict[str, int]:
    """A shard for each module, and all layers alike. Returns their sizes in bytes."""
    model, bits = Pretrained(folder, config=config).empty_model(), np.random.default_rng(0)
    files: dict[str, str] = {}
    drawn: dict[tuple[str, torch.Size], torch.Tensor] = {}
    sizes = {}
    for module in Family.of(model).modules():
        wanted = [(name, parameter.shape) for name, parameter in model.get_submodule(module).named_parameters()]
        drawn = {key: drawn[key] if key in drawn else _random_weights(key[1], bits) for key in wanted}
        tensors = {f"{module}.{name}": tensor for (name, _), tensor in drawn.items()}
        save_file(tensors, folder / f"{module}.safetensors", metadata={"format": "pt"})
        files |= dict.fromkeys(tensors, f"{module}.safetensors")
        sizes[module] = sum(tensor.nbytes for tensor in tensors.values())
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)
    vocabulary = Tokenizer(models.WordLevel({"word": 0, "</s>": 1}))  # the rows are token ids already
    PreTrainedTokenizerFast(tokenizer_object=vocabulary, eos_token="</s>").save_pretrained(folder)
    return sizes


def _random_weights(shape: torch.Size, bits: np.random.Generator) -> torch.Tensor:
    """Ones for a norm. Else a random sign and mantissa at a size of 2⁻⁶, which is far quicker than drawing normals."""
    if len(shape) == 1:
        return torch.ones(shape, dtype=torch.bfloat16)
    values = bits.integers(2**16, size=tuple(shape), dtype=np.uint16) & 0x807F | 0x3C80
    return torch.from_numpy(values).view(torch.bfloat16)


def random_rows(model: Path, rows: int, tokens: int) -> torch.Tensor:
    vocabulary = AutoConfig.from_pretrained(model).vocab_size
    return torch.randint(vocabulary, (rows, tokens), generator=torch.Generator().manual_seed(0))


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--toy", action="store_true", help="shrink it, to rehearse on a CPU")
    arguments = parser.parse_args(argv)
    arguments.folder.mkdir(parents=True)
    sizes = write_checkpoint(AutoConfig.from_pretrained(LLAMA_3_8B, **_TOY if arguments.toy else {}), arguments.folder)
    print(f"Wrote {sum(sizes.values()) // 2:,} random parameters.")


if __name__ == "__main__":
    main()
