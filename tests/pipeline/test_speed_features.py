"""What is there for speed changes no result, and does what it is there for."""

import contextlib
import os
import sys
import tempfile
from collections import Counter
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoModelForCausalLM, TrainingArguments
from transformers.models.llama import modeling_llama

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.models.liger import TESTED_TYPES
from hf_flashpipe.models.shape import shape_of
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.planner.estimate import Method, estimate_profile
from hf_flashpipe.planner.hardware import DEVICES
from hf_flashpipe.planner.profile import Profile, Workload
from hf_flashpipe.runtime.executor import Executor
from tests.distributed.wire import recording_calls
from tests.kernels.reference import interpreted, needs_triton
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole
from tests.ranks import Ranks
from tests.tiny import VOCABULARY, accepted, assert_same_gradients, ragged_batch, tiny_model


class ReadsOfTheDevice(TorchDispatchMode):
    """The operators whose result the host needs before it can go on."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator is torch.ops.aten.index.Tensor:
            reads = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            reads = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(operator.tags)
        self.seen += [str(operator)] if reads else []
        return operator(*args, **kwargs or {})

    def copies_to_the_host(self):
        """On a CPU these run no operator. Triton's interpreter makes its own, which a GPU would not."""

        def noted(name):
            stock = getattr(torch.Tensor, name)

            def method(*args, **kwargs):
                self.seen += [] if sys._getframe(1).f_globals["__name__"].startswith("triton") else [name]
                return stock(*args, **kwargs)

            return method

        return mock.patch.multiple(torch.Tensor, **{name: noted(name) for name in ("tolist", "cpu", "numpy")})


def reads_while_executing(schedule):
    stage, _ = stage_and_whole(
        accelerator_for(schedule=schedule, num_microbatches=1, recompute="layer"), num_hidden_layers=2
    )
    reads, run = ReadsOfTheDevice(), Executor.run

    def observed(*args):
        with reads, reads.copies_to_the_host():
            run(*args)

    with mock.patch.object(Executor, "run", observed), mock.patch.dict(os.environ, FLASHPIPE_BACKEND="triton"):
        stage(**ragged_batch((9, 5)))
    return reads.seen


@needs_triton
@interpreted
def test_the_executor_never_waits_for_a_value_from_the_device(ranks):
    assert ranks(2).run(reads_while_executing, "zero_bubble") == [[], []]


def largest_message():
    stage, whole = stage_and_whole(accelerator_for(num_microbatches=2), tie_word_embeddings=True)
    with recording_calls() as calls:
        assert_same_step(stage, whole, ragged_batch((9, 5), unlabelled=()))
    sent = [call[4] for call in calls if call[0] == "post" and call[4][:2] != ("to", torch.distributed.get_rank())]
    return max(description[-2] for description in sent)


def test_the_first_stage_sends_only_the_rows_of_a_tied_embedding_that_it_used(ranks):
    first, last = ranks(2).run(largest_message)
    assert first <= (9 + 5) * 32 and last == VOCABULARY * 32


def graphs_after_each_step(recompute, schedule):
    torch.compiler.reset()
    accelerator = accelerator_for(
        num_microbatches=2, recompute=recompute, schedule=schedule, accelerate={"dynamo_backend": "eager"}
    )
    stage, whole = stage_and_whole(accelerator, "mistral", sliding_window=6)
    counts = []
    with mock.patch.dict(torch._dynamo.utils.counters, clear=True) as counters:
        for lengths in [(23, 5, 17), (40, 19), (3, 4, 7, 29)]:
            assert_same_step(stage, whole, ragged_batch(lengths))
            counts.append(counters["stats"]["unique_graphs"])
        assert not counters["graph_break"], counters["graph_break"]
    return counts


@pytest.mark.parametrize(
    ("recompute", "schedule"), [("selective", "1f1b"), ("layer", "1f1b"), ("layer", "zero_bubble")]
)
def test_all_layers_share_one_compiled_graph_for_every_length(recompute, schedule, ranks):
    assert ranks(2).run(graphs_after_each_step, recompute, schedule) == [[1, 1, 1]] * 2


def compiled_and_split(backend, recompute, partition):
    torch.compiler.reset()
    settings = {"schedule": "zero_bubble", "partition": partition, "num_microbatches": 3, "recompute": recompute}
    stage, whole = stage_and_whole(accelerator_for(**settings, accelerate={"dynamo_backend": backend}))
    deferred, stock = [], Executor._weight_backward

    def counting(executor, action, state):
        deferred.append(len(state.deferred[action.chunk]))
        stock(executor, action, state)

    with mock.patch.object(Executor, "_weight_backward", counting):
        assert_same_step(stage, whole, ragged_batch())
    return deferred


@pytest.mark.parametrize(
    ("backend", "recompute"),
    [
        ("aot_eager", "none"),
        *(pytest.param("inductor", mode, marks=pytest.mark.exhaustive) for mode in ("none", "selective", "layer")),
    ],
)
def test_a_compiled_layer_defers_every_weight_gradient(backend, recompute, ranks):
    partition, linears = ([2.5, 2.5], [18, 17]) if backend == "inductor" else ([3, 2], [21, 14])
    assert ranks(2).run(compiled_and_split, backend, recompute, partition) == [[count] * 3 for count in linears]


def profiled_layer(**accelerate):
    torch.compiler.reset()
    accelerator = accelerator_for(accelerate=accelerate)
    accelerator.cutter.workload = Workload(2, 64)
    return saved_layer(accelerator.prepare(tiny_model(num_hidden_layers=2)))


def saved_layer(stage):
    with tempfile.TemporaryDirectory() as folder:
        Pipeline.of(stage).batch_planner.save(Path(folder))
        return Profile.load(Path(folder, "profile.json")).layers[0]


def test_the_profile_is_of_the_compiled_layer(ranks):
    [eager], [compiled] = (ranks(1).run(profiled_layer, dynamo_backend=name) for name in ("no", "aot_eager"))
    assert compiled.deferred_bytes == 0 < eager.deferred_bytes  # under 1F1B its backward is left whole
    assert compiled.selectively_saved < compiled.saved != eager.saved


@contextlib.contextmanager
def interpreter_fit_for_liger():
    """Unlike the compiler, it has no libdevice, and leaves a kernel's float arguments as Python's."""
    import triton.language as tl
    from triton.runtime import interpreter

    def converted(argument, stock=interpreter._implicit_cvt):
        if not isinstance(argument, float):
            return stock(argument)
        return tl.tensor(interpreter.TensorHandle(np.array([argument], np.float32), tl.float32), tl.float32)

    with (
        mock.patch.object(interpreter, "_implicit_cvt", converted),
        mock.patch("liger_kernel.ops.rms_norm.rsqrt", lambda x: tl.rsqrt(x)),
        mock.patch("liger_kernel.ops.geglu.tanh", lambda x: 2 / (1 + tl.exp(-2 * x)) - 1),
    ):
        yield


def step_with_liger(source, target):
    """Its backward passes write over their inputs, which a weight gradient that was deferred may still need."""
    whole = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    batch = ragged_batch((4, 3), unlabelled=())
    whole(**batch).loss.backward()
    plugin = FlashPipePlugin(partition="even", recompute="none", schedule="zero_bubble", num_microbatches=2)
    stage = FlashPipeTrainer(source, TrainingArguments(target, use_liger_kernel=True), flashpipe=plugin).model
    with interpreter_fit_for_liger():
        stage(**batch).loss.backward()
    assert_same_gradients(stage, whole)
    assert "liger" in modeling_llama.apply_rotary_pos_emb.__module__
    patched = (name for name, module in stage.named_modules() if "Liger" in module._get_name())
    return Counter(name.rpartition(".")[2] for name in patched)


@needs_triton
@interpreted
def test_liger_takes_over_each_stage_s_layers(checkpoints, tmp_path):
    with Ranks(2) as fresh:  # Liger patches transformers for good
        first, last = fresh.run(step_with_liger, checkpoints[False], tmp_path)
    in_a_layer = ("mlp", "input_layernorm", "post_attention_layernorm")
    assert first == dict.fromkeys(in_a_layer, 3) and last == dict.fromkeys(in_a_layer, 2) | {"norm": 1}


def selective_step_with_liger(target, family, config, profiled):
    """It rotates queries and keys in place, over results that a selective checkpoint keeps."""

    def adapted():
        model = tiny_model(family, num_hidden_layers=1, **config)
        return get_peft_model(model, LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False))

    whole, batch = adapted(), ragged_batch((4, 3), unlabelled=())
    whole(**batch).loss.backward()
    plugin, args = (
        FlashPipePlugin(partition="even", recompute="selective"),
        TrainingArguments(target, use_liger_kernel=True),
    )
    with (
        interpreter_fit_for_liger(),
        mock.patch.multiple("hf_flashpipe.profiling.chunk", _LEAST_REPEATS=1, _MOST_MS=0),
    ):
        rows = [{"input_ids": [1] * 4}] if profiled else None
        stage = FlashPipeTrainer(adapted(), args, train_dataset=rows, flashpipe=plugin).model
        stage(**batch).loss.backward()
    assert_same_gradients(stage, whole)
    if profiled:
        method = Method(4, 4, lora_rank=2, layer_kernels="liger")
        estimate = (
            estimate_profile(shape_of(accepted(whole.get_base_model())), method, DEVICES["l40s"], Workload(1, 4))
            .at(4)
            .layers[0]
        )
        return estimate.saved, saved_layer(stage).saved


@needs_triton
@interpreted
@pytest.mark.parametrize(
    ("family", "config", "profiled"),
    [
        ("llama", {"hidden_size": 64, "intermediate_size": 224, "head_dim": 16}, True),
        ("llama", {"hidden_act": "relu"}, False),
        *(pytest.param(family, {}, False, marks=pytest.mark.exhaustive) for family in TESTED_TYPES),
        pytest.param("phi3", {"partial_rotary_factor": 0.5}, False, marks=pytest.mark.exhaustive),
    ],
    ids=str,
)
def test_liger_is_exact_under_selective_recomputation_and_is_what_gets_profiled(family, config, profiled, tmp_path):
    with Ranks(1) as fresh:
        [saved] = fresh.run(selective_step_with_liger, tmp_path, family, config, profiled)
    if profiled:
        assert saved[0] == pytest.approx(saved[1], rel=0.05)


@needs_triton
def test_liger_s_own_loss_is_refused(tmp_path):
    options = {"use_liger_kernel": True, "liger_kernel_config": {"fused_linear_cross_entropy": True}}
    with pytest.raises(FlashPipeError, match="fuses its own loss"):
        FlashPipeTrainer("never read", TrainingArguments(tmp_path, **options))
