"""The kernels that transformers takes from the hub for a card. The hub's are stand-ins, which count their calls."""

import contextlib
import logging
import warnings
from collections import Counter
from unittest import mock

import pytest
from torch import nn
from transformers import AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5

from hf_flashpipe import FlashPipeError
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.models.exactness.check import find_family
from hf_flashpipe.models.layer_kernels.choice import LayerKernels
from hf_flashpipe.models.transformers_private import takes_hub_kernels_unasked
from hf_flashpipe.pipeline.profiling.model import ModelProfiler
from hf_flashpipe.planner.profile import Workload
from tests.models.exactness.architectures import assert_same_gradients, padded_batch, tiny_whole
from tests.pipelines import accelerator_for

kernels = pytest.importorskip("kernels")
pytestmark = pytest.mark.skipif(not takes_hub_kernels_unasked(), reason="this transformers has no such default")
DELTA_RULE, NORM = "chunk_gated_delta_rule", "RMSNormZeroCentered"
HYBRID = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}


class Repository:
    def __init__(self, stock, calls, name, error, ignored):
        def forward(module, *args, **options):
            calls[name] += 1
            result = stock.forward(module, *args, **{key: options[key] for key in options.keys() - ignored})
            return result * (1 + error) if error else result

        forward.__wrapped__ = stock.forward  # whose signature it must have
        self._layer = type(name, (nn.Module,), {"forward": forward})

    def load(self):
        return self._layer


@contextlib.contextmanager
def hub_with(norm_error=0.0, ignored=frozenset()):
    calls, modes = Counter(), (kernels.Mode.TRAINING, kernels.Mode.INFERENCE)
    stocks = {DELTA_RULE: type(modeling_qwen3_5.torch_chunk_gated_delta_rule), NORM: modeling_qwen3_5.Qwen3_5RMSNorm}
    errors, mapping = {DELTA_RULE: 0.0, NORM: norm_error}, {}
    for name, stock in stocks.items():
        by_mode = {mode: Repository(stock, calls, f"{name} {mode.name}", errors[name], ignored) for mode in modes}
        mapping[name] = {"cuda": by_mode}
    with mock.patch("transformers.integrations.hub_kernels.get_kernel_mapping_transformers", lambda: mapping):
        yield calls


@pytest.fixture(scope="module")
def hybrid(tmp_path_factory):
    tiny_whole("qwen3_5_text", **HYBRID).save_pretrained(folder := tmp_path_factory.mktemp("hybrid"))
    return folder


def assert_exact_step(stage, source):
    whole = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager", use_kernels=False).cuda()
    for model in (stage, whole):
        model(**{name: values[:3].cuda() for name, values in padded_batch().items()}, use_cache=False).loss.backward()
    assert_same_gradients(stage, whole)


def kernels_of_a_run(source, loader):
    accelerator = accelerator_for(num_microbatches=1)
    with hub_with() as calls:
        if loader == "ours":
            stage = accelerator.prepare(accelerator.load_model(source))
        else:
            stage = accelerator.prepare(AutoModelForCausalLM.from_pretrained(source, device_map="cuda"))
        assert LayerKernels.of(stage).names == [f"the hub's {NORM}", f"the hub's {DELTA_RULE}"]
        calls.clear()
        assert_exact_step(stage.eval().train().eval(), source)
        with pytest.raises(FlashPipeError, match="keeps the kernels that it was checked and planned with"):
            stage.set_use_kernels(False)
    return set(calls)


@pytest.mark.parametrize("loader", ["ours", "transformers'"])
def test_a_hybrid_takes_the_hub_s_kernels_and_keeps_those_that_were_checked(loader, cards, hybrid):
    first, last = cards.run(kernels_of_a_run, hybrid, loader)
    assert first == {f"{DELTA_RULE} TRAINING", f"{NORM} TRAINING"} and last == {f"{NORM} TRAINING"}


def with_a_delta_rule_that_ignores(source, ignored):
    accelerator = accelerator_for(num_microbatches=1)
    with hub_with(ignored=ignored):
        stage = accelerator.prepare(accelerator.load_model(source))
    return stage.flashpipe_family.slicing_fault, len(LayerKernels.of(stage).names)


def test_a_kernel_that_cannot_continue_from_a_state_stays_and_documents_stay_whole(cards, hybrid):
    assert cards.run(with_a_delta_rule_that_ignores, hybrid, set()) == [(None, 2)] * 2
    [(fault, kept), _] = cards.run(with_a_delta_rule_that_ignores, hybrid, {"initial_state"})
    assert fault.startswith("with its kernels, a small test model's gradient") and kept == 2


def with_a_norm_that_is_wrong_on_the_last_card(source):
    accelerator = accelerator_for(num_microbatches=1)
    with hub_with(norm_error=0.01 * own_rank()) as calls, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        stage = accelerator.prepare(accelerator.load_model(source))
        calls.clear()
        assert_exact_step(stage, source)
    return set(calls), [str(warning.message) for warning in caught if "goes on without" in str(warning.message)]


def test_a_kernel_that_is_wrong_on_one_card_is_left_out_on_all(cards, hybrid):
    (first, [warning]), last = cards.run(with_a_norm_that_is_wrong_on_the_last_card, hybrid)
    assert first == {f"{DELTA_RULE} TRAINING"} and last == (set(), [])
    assert f"without the hub's {NORM}" in warning and "errs by" in warning


def profiles_with_and_without(source):
    found, stock = [], ModelProfiler.measure

    def measure(profiler):
        calls.clear()
        profile = stock(profiler)
        found[-1].update(calls)  # a noisy profile is measured twice
        return profile

    with hub_with() as calls, mock.patch.object(ModelProfiler, "measure", measure):
        for options in ({}, {"use_kernels": False}):
            found.append(set())
            accelerator = accelerator_for()
            accelerator.cutter.workload = Workload(2, 8)
            accelerator.load_model(source, **options)
    return found


@pytest.mark.exhaustive
def test_the_profile_is_of_the_kernels_that_will_run(cards, hybrid):
    assert cards.run(profiles_with_and_without, hybrid) == [[{f"{DELTA_RULE} TRAINING", f"{NORM} TRAINING"}, set()]] * 2


def test_the_check_leaves_transformers_its_word_on_missing_kernels(caplog, monkeypatch):
    monkeypatch.setattr(logging.getLogger("transformers"), "propagate", True)
    model = tiny_whole("qwen3_5_text", **HYBRID, rms_norm_eps=2e-6)  # a config that no other test has had checked
    logging.Logger.warning_once.cache_clear()
    caplog.clear()
    find_family(type(model), model.config)
    assert not caplog.text
    model(**padded_batch(), use_cache=False)
    assert "flash-linear-attention" in caplog.text
