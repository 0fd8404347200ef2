import os
from unittest import mock

import pytest
import torch
from torch import nn
from transformers import AutoConfig, LlamaForCausalLM, OPTForCausalLM, Phi3ForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.models.exactness import check
from hf_flashpipe.models.exactness.check import agree_on_family, find_family
from hf_flashpipe.models.exactness.isolation import isolated
from hf_flashpipe.models.exactness.trial import Trial
from tests.pipelines import accelerator_for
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


class ForCardsAlone(LlamaForCausalLM):
    def forward(self, **inputs):
        if self.device.type != "cuda":
            raise RuntimeError("its kernel needs a card")
        assert os.environ["TRITON_F32_DEFAULT"] == torch.backends.cuda.matmul.fp32_precision == "ieee"
        return super().forward(**inputs)


class Broken(ForCardsAlone):
    def forward(self, **inputs):
        super().forward(**inputs)
        raise RuntimeError("out of resources")


def checked_on_a_card():
    torch.cuda.manual_seed(own_rank())
    state, config = torch.cuda.get_rng_state(), tiny_config(num_hidden_layers=2)
    with torch.backends.flags(fp32_precision="tf32"):
        assert find_family(ForCardsAlone, config).packs
        with pytest.raises(FlashPipeError, match=r"on cpu, .*needs a card; on cuda:\d, .*out of resources"):
            find_family(Broken, config)
        with isolated():
            weights = Trial.start(ForCardsAlone, config, seed=0).whole.lm_head.weight
        assert torch.backends.cuda.matmul.fp32_precision == "tf32"
    assert torch.equal(state, torch.cuda.get_rng_state())
    return weights.tolist()


def test_on_a_card_the_check_is_the_same_for_all_ranks_without_tf32_and_names_both_errors(cards):
    first, second = cards.run(checked_on_a_card)
    assert first == second


def verdicts_that_differ():
    accelerator_for()  # which joins the processes
    config = tiny_config(num_hidden_layers=2, rms_norm_eps=3e-6)  # that no other test has had checked
    with mock.patch.object(
        check, "_fault", lambda _, family, **__: "rounding" if own_rank() and family.packs else None
    ):
        assert find_family(LlamaForCausalLM, config).packs == (own_rank() == 0)
    return agree_on_family(LlamaForCausalLM, config).packs


def test_where_ranks_differ_the_most_cautious_verdict_holds_for_all(ranks):
    assert ranks(2).run(verdicts_that_differ) == [False, False]
