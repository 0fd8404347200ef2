import pytest
import torch
from torch import nn
from transformers import AutoConfig, LlamaForCausalLM, OPTForCausalLM, Phi3ForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.exactness.check import find_family
from tests.tiny import tiny_config


class WithZLoss(LlamaForCausalLM):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        if output.loss is not None:
            output.loss = output.loss + 0.01 * output.logits.logsumexp(-1).square().mean()
        return output


class WithSkipConnection(LlamaForCausalLM):
    """Only its gradient shows that the last layer looks back at the embedding."""

    def __init__(self, config):
        super().__init__(config)
        self.model.register_forward_pre_hook(self.note_model)
        self.model.layers[0].register_forward_pre_hook(self.note_input)
        self.model.layers[-1].register_forward_hook(self.add_input)

    def note_model(self, *_):
        self.first_input = None

    def note_input(self, _, arguments):
        self.first_input = arguments[0]

    def add_input(self, _, __, output):
        return output if self.first_input is None else output + self.first_input - self.first_input.detach()


class WithSharedLayers(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.layers[3].mlp = self.model.layers[1].mlp


class WithBatchStatistics(LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.model.norm = nn.BatchNorm1d(13)


@pytest.mark.parametrize(
    ("kind", "reason"),
    [
        (WithZLoss, r"a loss of [\d.]+ whole, and [\d.]+ when it is cut"),
        (WithSharedLayers, "model.layers.1 and model.layers.3 share a weight"),
        (WithBatchStatistics, "statistics of the whole batch"),
        (WithSkipConnection, r"changes the gradient of model.embed_tokens.weight by \d"),
    ],
)
def test_a_model_whose_cut_is_not_exact_is_refused_with_what_differed(kind, reason):
    with pytest.raises(FlashPipeError, match=f"{kind.__name__} .* can't be cut into stages exactly: .*{reason}"):
        find_family(kind, tiny_config())


def test_skipping_layers_at_random_is_refused_however_rare():
    with pytest.raises(FlashPipeError, match="layerdrop is 1e-09"):
        find_family(OPTForCausalLM, AutoConfig.for_model("opt", layerdrop=1e-9))


def test_a_model_of_true_width_is_checked_whatever_the_caller_s_modes_and_leaves_them_as_they_were():
    rope = {"rope_type": "longrope", "short_factor": [1.0] * 48, "long_factor": [4.0] * 48}
    config = AutoConfig.for_model("phi3", num_hidden_layers=2, max_position_embeddings=2**17, rope_parameters=rope)
    state = torch.get_rng_state()
    with torch.inference_mode(), torch.autocast("cpu"):
        family = find_family(Phi3ForCausalLM, config)
        assert torch.is_inference_mode_enabled() and torch.is_autocast_enabled("cpu")
    assert family.modules() == ("model.embed_tokens", "model.layers.0", "model.layers.1", "model.norm", "lm_head")
    assert family.packs and config.hidden_size == 3072 and torch.equal(state, torch.get_rng_state())
