"""The promise, for documents that pass through the stages in slices."""

import contextlib
import itertools
import os
from unittest import mock

import pytest
import torch
from peft import LoraConfig, get_peft_model

from hf_flashpipe.models.objectives.predictions import PredictingObjective
from hf_flashpipe.models.objectives.preferences import DPO
from hf_flashpipe.models.objectives.sequences import SequenceObjective
from hf_flashpipe.pipeline.pipeline import Pipeline
from hf_flashpipe.runtime.runner import Runner
from hf_flashpipe.schedules.catalogue import SCHEDULES
from tests.kernels.reference import interpreted, needs_triton
from tests.pipelines import accelerator_for, assert_same_step, with_lora
from tests.sweeps import sampled
from tests.tiny import assert_same_gradients, ragged_batch, relative_error, tiny_model

LENGTHS = (41, 5, 26, 2, 11, 3, 8)
FLUSHING = [name for name, schedule in SCHEDULES.items() if schedule.flushes]
RECURRENT = {
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 8, "shared_expert_intermediate_size": 8}
LATENT = {"kv_lora_rank": 8, "q_lora_rank": 8, "qk_rope_head_dim": 8, "qk_nope_head_dim": 4, "v_head_dim": 6}
FAMILIES = {
    "mistral": {"sliding_window": 6},
    "gemma2": {"sliding_window": 3, "attn_logit_softcapping": 0.5, "final_logit_softcapping": 1.0},
    "phi3": {"sliding_window": 20, "partial_rotary_factor": 0.5},
    "gpt_oss": {"sliding_window": 9, "num_local_experts": 4, "num_experts_per_tok": 2, "output_router_logits": True},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4, "first_k_dense_replace": 5},
    "qwen3_5_text": RECURRENT | {"initializer_range": 0.02},
    "qwen3_5_moe_text": RECURRENT | EXPERTS | {"initializer_range": 0.02, "output_router_logits": True},
    "lfm2": {"layer_types": ["conv", "full_attention", "conv", "conv", "full_attention"]},
}


def stage_and_whole(accelerator, family="llama", **config):
    """A random delta rule forgets within a token or two, which would hide a lost state, and magnifies rounding."""
    models = [tiny_model(family, **config) for _ in range(2)]
    for name, parameter in itertools.chain(*(model.named_parameters() for model in models)):
        if name.endswith("A_log"):
            parameter.data.fill_(-2)
    return accelerator.prepare(models[0]), models[1]


@contextlib.contextmanager
def in_slices(most_tokens):
    """Yields the batches that run inside, each of which must have had slices, and none above the limit."""
    with mock.patch.object(Runner, "_states", autospec=True, side_effect=Runner._states) as states:
        yield (batches := [])
    batches += [call.args[1] for call in states.call_args_list]
    assert batches
    for batch in batches:
        widths = [microbatch.input_ids.shape[1] for microbatch in batch.microbatches if microbatch.slice]
        assert len(widths) > 1 and max(widths) <= most_tokens


def sliced_step(family="llama", config=None, slice_tokens=7, batch=None, **plugin):
    accelerator = accelerator_for(slice_tokens=slice_tokens, **plugin)
    stage, whole = stage_and_whole(accelerator, family, **config or {})
    batch = batch or ragged_batch(LENGTHS)
    with in_slices(slice_tokens + 1) as batches:  # a recurrent layer gets no lone token
        assert_same_step(stage, whole, batch)
        with torch.no_grad():
            torch.testing.assert_close(stage(**batch).loss, whole(**batch).loss)
    return [list(microbatch.host_rows) for microbatch in batches[0].microbatches if microbatch.slice]


GRID = list(itertools.product(FLUSHING, ["none", "selective", "layer", "stage"]))


@pytest.mark.parametrize(("schedule", "recompute"), sampled(GRID, GRID[::3]))
def test_every_schedule_and_recomputation_gives_the_unsplit_gradients(schedule, recompute, ranks):
    config = {"tie_word_embeddings": True, "sliding_window": 9 if recompute in ("layer", "none") else None}
    ranks(2).run(sliced_step, "mistral", config, schedule=schedule, recompute=recompute)


@pytest.mark.parametrize(("processes", "slice_tokens"), [(1, 1), (3, 40), (4, 3)])
def test_any_length_of_slice_on_any_number_of_stages(processes, slice_tokens, ranks):
    ranks(processes).run(sliced_step, slice_tokens=slice_tokens)


@pytest.mark.parametrize("replicas", [[2, 2], [3, 1], [1, 3], [4]], ids=str)
def test_replicas_each_take_whole_chains(replicas, ranks):
    ranks(4).run(sliced_step, replicas=replicas)


def test_a_slice_shares_its_micro_batch_with_short_documents(ranks):
    [rows, _] = ranks(2).run(sliced_step, slice_tokens=16, batch=ragged_batch((41, 3, 2)), num_microbatches=1)
    assert rows[-1] == [0, 1, 2]


@pytest.mark.parametrize("recompute", ["none", "stage", "selective"])
@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.sample(9)
def test_each_kind_of_layer_matches_under_any_padding(family, recompute, ranks):
    batch = ragged_batch(LENGTHS)
    batch["attention_mask"][0, 12:17] = 0
    batch["labels"][0, 12:18] = -100
    ranks(2).run(sliced_step, family, FAMILIES[family], batch=batch, recompute=recompute)


def checkpointed_step(family, use_reentrant):
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=7), family, **FAMILIES[family])
    stage.gradient_checkpointing_enable({"use_reentrant": use_reentrant})
    with in_slices(8):
        assert_same_step(stage.train(), whole, ragged_batch(LENGTHS))


@pytest.mark.parametrize("use_reentrant", [False, True])
@pytest.mark.parametrize("family", ["gemma2", "qwen3_5_text"])
def test_transformers_own_checkpointing_works_on_slices(family, use_reentrant, ranks):
    ranks(2).run(checkpointed_step, family, use_reentrant)


def step_through_triton(backward):
    with mock.patch.dict(os.environ, FLASHPIPE_BACKEND="triton", FLASHPIPE_BACKWARD=backward):
        config = FAMILIES["gemma2"] | {"num_hidden_layers": 2, "sliding_window": 12}
        sliced_step("gemma2", config, slice_tokens=20, batch=ragged_batch((50, 4)))


@needs_triton
@interpreted
@pytest.mark.parametrize("backward", ["split", "atomic"])
def test_the_triton_kernels_give_the_same_gradients(backward, ranks):
    ranks(2).run(step_through_triton, backward)


def lora_step(options):
    torch.manual_seed(0)
    stage, whole = (
        accelerator_for(slice_tokens=7, recompute="stage").prepare(with_lora(**options)),
        with_lora(**options),
    )
    with in_slices(7):
        assert_same_step(stage, whole, ragged_batch(LENGTHS))


@pytest.mark.parametrize(
    "options", [{"target_modules": "all-linear"}, {"target_modules": ["q_proj"], "layers_to_transform": [3]}], ids=str
)
def test_adapters_match_wherever_the_first_trained_weight_is(options, ranks):
    ranks(2).run(lora_step, options)


def gradients_with_dropout(recompute):
    model = get_peft_model(
        tiny_model(attention_dropout=0.3), LoraConfig(r=4, lora_dropout=0.2, init_lora_weights=False)
    )
    stage = accelerator_for(slice_tokens=7, recompute=recompute).prepare(model).train()
    with in_slices(7):
        stage(**ragged_batch(LENGTHS)).loss.backward()
    return [parameter.grad.tolist() for parameter in stage.parameters() if parameter.requires_grad]


def test_recomputation_replays_the_dropout_of_a_slice(ranks):
    kept, *recomputed = (ranks(2).run(gradients_with_dropout, mode) for mode in ("none", "layer", "stage"))
    assert recomputed == [kept, kept]


def preference_step(family, recompute):
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=7, recompute=recompute), family, **FAMILIES[family])
    batch, loss = ragged_batch((30, 4, 6, 19, 5, 22), unlabelled=()), DPO(beta=0.5, loss_type=("sigmoid", "ipo"))
    targets = batch["labels"][:, 1:]
    logits = whole(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    log_probs = -torch.nn.functional.cross_entropy(logits.mT, targets, reduction="none").sum(1)
    data = DPO.data(log_probs.detach() + torch.linspace(-1, 1, 6), (targets != -100).sum(1))
    expected = loss(log_probs.view(2, -1).T, data.transpose(0, 1)).mean()
    expected.backward()
    for trains in (False, True):
        with in_slices(8), torch.set_grad_enabled(trains):
            output = stage(**batch, objective=SequenceObjective(loss, data))
        torch.testing.assert_close(output.loss, expected)
        torch.testing.assert_close(output.rows.log_prob, log_probs)
        torch.testing.assert_close(output.rows.loss.sum() / 3, expected)
    output.loss.backward()
    assert_same_gradients(stage, whole, 1e-4)  # the loss is a difference of sums that are a hundred times as large


@pytest.mark.parametrize(("family", "recompute"), [("mistral", "none"), ("lfm2", "stage")])
def test_dpo_weighs_each_slice_by_its_whole_pair(family, recompute, ranks):
    ranks(2).run(preference_step, family, recompute)


@torch.no_grad()
def predicted_logits():
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=7))
    batch = ragged_batch(LENGTHS)
    with in_slices(7):
        stage(**batch, objective=(objective := PredictingObjective(batch["labels"], None)))
    torch.testing.assert_close(objective.predictions, whole(**batch).logits * batch["attention_mask"][..., None])


def test_an_evaluation_gets_each_row_s_logits_in_one_piece(ranks):
    ranks(2).run(predicted_logits)


def backbone_step(family, plugin):
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=7, **plugin), family, **FAMILIES[family])
    batch = ragged_batch((41, 30, 26, 39))
    mask, outputs = batch["attention_mask"].flip(1), []
    for model in (stage, whole):
        with in_slices(8) if model is stage else contextlib.nullcontext():
            output = model(input_ids=batch["input_ids"], attention_mask=mask, output_hidden_states=True)
        routed = [logits.view(*mask.shape, -1) for logits in getattr(output, "router_logits", None) or ()]
        outputs.append([tensor[mask.bool()] for tensor in (output.logits, output.hidden_states[2], *routed)])
        sum(tensor.square().mean() for tensor in outputs[-1]).backward()
    assert all(relative_error(*pair) <= 1e-5 for pair in zip(*outputs, strict=True))
    assert_same_gradients(stage, whole)


@pytest.mark.parametrize(
    ("family", "plugin"),
    [
        ("mistral", {}),
        ("gpt_oss", {"recompute": "stage", "schedule": "zero_bubble_v"}),
        ("qwen3_5_moe_text", {"recompute": "layer"}),
    ],
    ids=str,
)
def test_a_caller_gets_the_outputs_of_rows_that_are_padded_on_the_left(family, plugin, ranks):
    ranks(2).run(backbone_step, family, plugin)


def packed_backbone_step():
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=7))
    ids, lengths = ragged_batch((40,))["input_ids"], [9, 3, 28]
    positions = torch.cat([torch.arange(length) for length in lengths])[None]
    with in_slices(7):
        ours = stage(input_ids=ids, position_ids=positions, cu_seq_lens_q=torch.tensor([0, 9, 12, 40])).logits
    exact = torch.cat([whole(input_ids=part).logits for part in ids.split(lengths, 1)], 1)
    torch.testing.assert_close(ours, exact)
    for logits in (ours, exact):
        logits.square().mean().backward()
    assert_same_gradients(stage, whole)


def test_the_documents_of_a_caller_s_packed_row_stay_apart(ranks):
    ranks(2).run(packed_backbone_step)


def rows_that_stay_whole(family, config, argument):
    ids, outputs = ragged_batch((28, 28))["input_ids"], []
    given = {
        "position_ids": torch.arange(28).expand(2, -1) % 14,
        "attention_mask": (torch.arange(28) > 4).expand(2, -1),
    }
    with mock.patch("hf_flashpipe.pipeline.language_model.say_once") as say:
        for slice_tokens in (7, "none"):
            stage, _ = stage_and_whole(accelerator_for(slice_tokens=slice_tokens), family, **config)
            outputs.append(stage.eval()(input_ids=ids, **{argument: given[argument]}).logits)
    assert torch.equal(*outputs)
    return say.call_args.args[0]


@pytest.mark.parametrize(
    ("family", "argument", "reason"),
    [("lfm2", "position_ids", "they are packed"), ("gpt2", "attention_mask", "Give position_ids")],
)
def test_rows_whose_slices_could_differ_stay_whole_and_the_run_says_why(family, argument, reason, ranks):
    assert reason in ranks(2).run(rows_that_stay_whole, family, FAMILIES.get(family, {}), argument)[0]


def compiled_step(recompute):
    stage, whole = stage_and_whole(accelerator_for(slice_tokens=16, recompute=recompute), num_hidden_layers=2)
    Pipeline.of(stage).compile_layers(backend="aot_eager", fullgraph=True)
    with in_slices(16):
        assert_same_step(stage, whole, ragged_batch((41,)))


@pytest.mark.parametrize("recompute", ["selective", pytest.param("layer", marks=pytest.mark.exhaustive)])
def test_compiled_layers_take_slices(recompute, ranks):
    ranks(1).run(compiled_step, recompute)
