import importlib.util

import pytest
import torch

from hf_flashpipe import torch_private
from tests.kernels.interpreter import teach_bfloat16


@pytest.fixture
def true_bfloat16(monkeypatch):
    """Returns a function that tells whether a kernel has loaded bfloat16."""
    if torch.cuda.is_available() or importlib.util.find_spec("triton") is None:
        return lambda: True
    return teach_bfloat16(monkeypatch)


@pytest.fixture
def card_operators(monkeypatch):
    """Without a card, the stand-in's cuDNN and FlashAttention take CPU tensors."""
    from tests.stand_in_card.operators import KERNELS

    for name in ("cudnn_attention", "cudnn_attention_backward", "flash_attention", "flash_attention_backward"):
        if not torch.cuda.is_available():
            monkeypatch.setattr(torch_private, name, KERNELS[getattr(torch_private, name)])
