"""Every optimizer that the planner knows saves and resumes, with states that are too large for one piece."""

import importlib.util
import shutil
from unittest import mock

import pytest
import torch
from torch.utils._pytree import tree_leaves
from transformers import TrainingArguments
from transformers.training_args import OptimizerNames

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.checkpoints import optimizer_state, pieces
from hf_flashpipe.checkpoints.tensor_store import StoredTensors
from hf_flashpipe.planner.optimizers import OPTIMIZERS
from tests.pipelines import accelerator_for
from tests.tiny import ragged_batch, rows, tiny_model

TORCHAO = ["adamw_torch_8bit", "adamw_torch_4bit"]  # which `make test-torchao` runs
# The planner's few other names are other spellings of these.
OTHERS = sorted({name.value for name in OptimizerNames} & set(OPTIMIZERS) - set(TORCHAO))
VOCABULARY = pieces.PIECE_BYTES // 32 + 256  # so that even an 8-bit state of the head takes two pieces


def plain_tensors(optimizer):
    flat = [dict(optimizer_state.flattened(state)) for state in optimizer_state.states_of(optimizer).values()]
    return [leaf for leaf in tree_leaves(flat) if isinstance(leaf, torch.Tensor)]


def trained(folder, name, vocabulary, resume=None):
    """The weights, and the sizes of the optimizer's state, after a second step. Only a first run saves."""
    saving = {"save_strategy": "no"} if resume else {"save_steps": 1}
    options = {"max_steps": 2, "per_device_train_batch_size": 1, "learning_rate": 0.01, "lr_scheduler_type": "constant"}
    args = TrainingArguments(folder, optim=name, disable_tqdm=True, **options, **saving)
    model = tiny_model(vocab_size=vocabulary, num_hidden_layers=2)
    trainer = FlashPipeTrainer(model, args, flashpipe=FlashPipePlugin(partition="even"))
    trainer.train_dataset = rows(2)
    # torchao would compile its update, and optimi would run its own in Triton's interpreter.
    with torch.compiler.set_stance("force_eager"), mock.patch("optimi.utils.HAS_TRITON", False):
        trainer.train(resume)
    sizes = sorted((str(tensor.dtype), tensor.nbytes) for tensor in plain_tensors(trainer.optimizer))
    return [weight.detach() for weight in model.parameters()], sizes


def resumes(folder, name, vocabulary):
    weights, sizes = trained(folder, name, vocabulary)
    resumed_weights, resumed_sizes = trained(folder, name, vocabulary, str(folder / "checkpoint-1"))
    assert all(map(torch.equal, resumed_weights, weights)) and resumed_sizes == sizes


@pytest.fixture
def name(request):
    if request.param in TORCHAO and importlib.util.find_spec("torchao") is None:
        pytest.skip("torchao is not installed")
    return request.param


@pytest.mark.parametrize(
    "name", [*TORCHAO, *(pytest.param(name, marks=pytest.mark.exhaustive) for name in OTHERS)], indirect=True
)
def test_at_a_real_size_a_resumed_run_is_the_unbroken_one(name, ranks, tmp_path):
    ranks(2).run(resumes, tmp_path, name, VOCABULARY)
    shutil.rmtree(tmp_path)  # a gigabyte


def resumes_in_small_pieces(folder, name):
    with mock.patch.object(pieces, "PIECE_BYTES", 2**12), mock.patch.object(optimizer_state, "TURN_BYTES", 2**12):
        resumes(folder, name, 1024)


@pytest.mark.parametrize("name", ["ademamix_8bit", "grokadamw", "stable_adamw"], indirect=True)
@pytest.mark.sample(1)
def test_so_is_a_small_one_whose_state_is_read_in_many_turns(name, ranks, tmp_path):
    ranks(2).run(resumes_in_small_pieces, tmp_path, name)


def reads_of_a_resume(folder):
    accelerator = accelerator_for()
    stage = accelerator.prepare(tiny_model())
    optimizer = accelerator.prepare(torch.optim.AdamW(stage.parameters()))
    accelerator.backward(stage(**ragged_batch()).loss)
    optimizer.step()
    accelerator.save_state(folder)
    reads, stock = [], StoredTensors.read

    def read(stored, devices):
        tensors = stock(stored, devices)
        reads.append([tensor for name, tensor in tensors.items() if "exp_avg" in name])
        return tensors

    turn = max(weight.nbytes for weight in stage.parameters())
    with mock.patch.object(optimizer_state, "TURN_BYTES", turn), mock.patch.object(StoredTensors, "read", read):
        accelerator.load_state(folder)
    assert max(sum(tensor.nbytes for tensor in one) for one in reads) <= 2 * turn
    return {tensor.device.type for one in reads for tensor in one}


def test_a_resume_reads_the_moments_a_part_at_a_time_straight_onto_the_card(cards, tmp_path):
    assert cards.run(reads_of_a_resume, tmp_path) == [{"cuda"}] * 2


def test_a_paged_optimizer_gets_its_moments_back_in_paged_memory():
    from bitsandbytes.optim import PagedAdamW32bit

    weight = torch.nn.Parameter(torch.ones(4))
    optimizer, paged = PagedAdamW32bit([weight]), [torch.empty(4), torch.empty(4)]
    optimizer.get_state_buffer = mock.Mock(side_effect=paged)
    state = {"w/state1": torch.ones(4), "w/state2": torch.ones(4), "w/step": 1}
    optimizer_state.load_optimizer(optimizer, [{}], {weight: "w"}, mock.Mock(index={}, read=lambda _: {}), state)
    assert {optimizer.state[weight][key].data_ptr() for key in ("state1", "state2")} == {t.data_ptr() for t in paged}
    assert torch.equal(torch.stack(paged), torch.ones(2, 4))


@pytest.mark.parametrize("kind", [("os", "system"), ("torchao.gone", "State")])
def test_a_stored_state_can_name_nothing_but_a_tensor_class_that_the_run_has(kind):
    optimizer = torch.optim.AdamW([weight := torch.nn.Parameter(torch.ones(4))])
    state = {"w/exp_avg": {"flashpipe_wrapper": kind, "parts": [], "attributes": None, "shape": (4,)}}
    with pytest.raises(FlashPipeError, match=f"{'.'.join(kind)}, which this run lacks"):
        optimizer_state.load_optimizer(optimizer, [{}], {weight: "w"}, mock.Mock(index={}, read=lambda _: {}), state)
