"""Rounded updates, optimizer state that replicas share out, and a tied weight that the last stage alone trains."""

import copy
import io

import pytest
import torch
from transformers import AutoModelForCausalLM

from hf_flashpipe import FlashPipeError
from hf_flashpipe.distributed.transport import Transport
from hf_flashpipe.runtime import rounding
from hf_flashpipe.runtime.rounding import RoundedUpdates, round_stochastically_
from tests.checkpoints.test_resume import train, weight_bytes
from tests.pipelines import accelerator_for, stage_and_whole
from tests.tiny import assert_same_weights, ragged_batch, relative_error, tiny_model


@pytest.mark.parametrize("value", [1 + 2**-9, -3 - 2**-8, 0.75])
def test_rounding_goes_to_a_neighbour_and_is_right_on_average(value):
    rounded = round_stochastically_(torch.full((300, 400), value), seed=1)
    assert torch.equal(rounded.bfloat16().float(), rounded) and (rounded - value).abs().max() < abs(value) / 128
    assert rounded.double().mean().item() == pytest.approx(value, abs=2**-14)


def test_updates_too_small_for_bfloat16_add_up_all_the_same(monkeypatch):
    monkeypatch.setattr(rounding, "WIDENED_WEIGHTS", 10_000)
    *ours, stock = (torch.nn.Parameter(torch.ones(100, 100, dtype=torch.bfloat16)) for _ in range(3))
    optimizer, stock_optimizer = torch.optim.Adam(ours, lr=1e-3), torch.optim.Adam([stock], lr=1e-3)
    updates = RoundedUpdates(optimizer, lambda: dict(zip(ours, "ab", strict=True)))
    for weight in (*ours, stock):
        weight.grad = torch.ones_like(weight)
    for _ in range(100):
        updates.apply(optimizer)
        stock_optimizer.step()
    assert [weight.float().mean().item() for weight in (*ours, stock)] == pytest.approx([0.9, 0.9, 1], abs=2e-3)
    assert ours[0].dtype == ours[0].grad.dtype == torch.bfloat16 and not torch.equal(*ours)


def three_steps(kind="AdamW", closure=False, **plugin):
    """Beside the unsplit model. Returns the share of its weights that this rank has state for, and its largest send."""
    accelerator, sent, send = accelerator_for(**plugin), [0], Transport.send
    stage, whole = stage_and_whole(accelerator, tie_word_embeddings=True, vocab_size=4096)
    ours, exact = (getattr(torch.optim, kind)(model.parameters(), lr=0.01, eps=1e-3) for model in (stage, whole))
    ours = accelerator.prepare(ours)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Transport, "send", lambda *a, **k: sent.append(a[1].numel()) or send(*a, **k))
        for seed in range(3):
            batch = ragged_batch(seed=seed)
            own = {name: rows[accelerator.pipeline_index :: accelerator.num_pipelines] for name, rows in batch.items()}
            whole(**batch).loss.backward()
            norm = torch.nn.utils.clip_grad_norm_(whole.parameters(), 0.5)

            def gradients(own=own, norm=norm):
                stage(**own).loss.backward()
                torch.testing.assert_close(accelerator.clip_grad_norm_(stage.parameters(), 0.5), norm)

            ours.step(gradients) if closure else (gradients(), ours.step())
            exact.step(), ours.zero_grad(), exact.zero_grad()
    accelerator.drain()
    assert_same_weights(stage, whole)
    states = sum(weight.numel() for weight, state in ours.optimizer.state.items() if state)
    return states / sum(weight.numel() for weight in stage.parameters()), max(sent)


@pytest.mark.parametrize("options", [{}, {"kind": "Adagrad", "closure": True}], ids=str)
def test_replicas_share_out_the_state_and_train_the_same_model(options, ranks):
    shares = [share for share, _ in ranks(4).run(three_steps, num_stages=2, **options)]
    assert [sum(shares[:2]), sum(shares[2:])] == pytest.approx([1, 1]) and min(shares) > 0.05


def test_they_keep_it_whole_if_asked(ranks):
    assert [share for share, _ in ranks(2).run(three_steps, num_stages=1, shard_optimizer=False)] == [1, 1]


def partial_state_dict(stages):
    accelerator = accelerator_for(num_stages=stages)
    model = accelerator.prepare(tiny_model())
    optimizer = accelerator.prepare(torch.optim.AdamW(model.parameters()))
    model(**ragged_batch()).loss.backward()
    optimizer.step()
    optimizer.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    with pytest.raises(FlashPipeError, match="only this process's part"):
        torch.save(optimizer.state_dict(), io.BytesIO())


@pytest.mark.parametrize("stages", [1, 2])
def test_one_rank_s_part_of_an_optimizer_s_state_cannot_be_saved(stages, ranks):
    ranks(2).run(partial_state_dict, stages)


def test_a_head_that_trains_the_tied_weight_alone_sends_only_rows(ranks):
    table = 4096 * 32
    (_, _), (_, by_default) = ranks(2).run(three_steps)
    (first_states, first_sent), (last_states, last_sent) = ranks(2).run(three_steps, tied_weight="last")
    assert by_default == table and max(first_sent, last_sent) < table / 20
    assert first_states < 0.2 and last_states == 1


@pytest.mark.parametrize("layout", [{"num_stages": 2}, {"replicas": [2, 1, 1]}, {"replicas": [1, 3]}], ids=str)
def test_and_so_it_does_with_replicas(layout, ranks):
    ranks(4).run(three_steps, tied_weight="last", **layout)


LEAN = {"dropout": 0, "optim": "adamw_8bit", "learning_rate": 1e-3, "max_steps": 6}


@pytest.fixture(scope="module")
def lean_run(ranks, tmp_path_factory):
    folder = tmp_path_factory.mktemp("lean")
    return folder, ranks(2).run(train, folder, plugin={"dtype": "bfloat16"}, **LEAN)[0]


def test_a_run_in_fewer_bits_follows_one_in_float32(lean_run, ranks, tmp_path):
    folder, losses = lean_run
    assert losses == pytest.approx(ranks(2).run(train, tmp_path, **LEAN | {"optim": "adamw_torch"})[0], rel=0.01)
    assert AutoModelForCausalLM.from_pretrained(folder).dtype == torch.bfloat16 and losses[-1] < losses[2]


@pytest.mark.parametrize("optim", ["adamw_8bit", "adamw_torch_fused"])
@pytest.mark.sample(1)
def test_it_resumes_bit_for_bit(optim, ranks, tmp_path):
    settings = LEAN | {"optim": optim, "plugin": {"dtype": "bfloat16", "num_stages": 2, "tied_weight": "last"}}
    ranks(4).run(train, tmp_path / "a", **settings)
    ranks(4).run(train, tmp_path / "b", str(tmp_path / "a/checkpoint-4"), **settings)
    assert weight_bytes(tmp_path / "a") == weight_bytes(tmp_path / "b") != weight_bytes(tmp_path / "a/checkpoint-4")


@pytest.mark.parametrize(
    ("processes", "layout"), [(1, {}), (4, {"replicas": [3, 1], "partition": [1.5, 3.5]})], ids=str
)
def test_it_resumes_on_another_layout(processes, layout, lean_run, ranks, tmp_path):
    folder, _ = lean_run
    ranks(processes).run(train, tmp_path, str(folder / "checkpoint-4"), plugin={"dtype": "bfloat16", **layout}, **LEAN)
    ours, unbroken, start = (
        torch.cat([p.float().flatten() for p in AutoModelForCausalLM.from_pretrained(one).parameters()])
        for one in (tmp_path, folder, folder / "checkpoint-4")
    )
    assert relative_error(ours - start, unbroken - start) < 0.2  # another sum's order moves a few roundings


@pytest.mark.exhaustive
def test_a_checkpoint_of_shared_out_state_resumes_without_replicas(ranks, tmp_path):
    ranks(4).run(train, tmp_path / "a", dropout=0, plugin={"replicas": [3, 1], "tied_weight": "last"})
    ranks(2).run(train, tmp_path / "b", str(tmp_path / "a/checkpoint-4"), dropout=0)
    assert_same_weights(*(AutoModelForCausalLM.from_pretrained(tmp_path / name) for name in "ab"))


def progress_in_bfloat16(kind):
    """How far updates that are each too small for it take the norms' weights, as a share of float32's way."""
    from schedulefree import SGDScheduleFree

    class Own(torch.optim.SGD):
        pass

    moved = []
    for dtype in (torch.bfloat16, torch.float32):
        accelerator = accelerator_for()
        stage = accelerator.prepare(tiny_model(num_hidden_layers=2).to(dtype))
        build = {"torch's": torch.optim.SGD, "its own": Own, "schedule-free": SGDScheduleFree}[kind]
        optimizer = accelerator.prepare(build(stage.parameters(), lr=1e-3))
        norms = [weight for weight in stage.parameters() if weight.ndim == 1]
        optimizer.train()
        for _ in range(200):
            for weight in stage.parameters():
                weight.grad = torch.ones_like(weight)
            optimizer.step()
        optimizer.eval()
        assert {weight.dtype for weight in stage.parameters()} == {dtype}
        moved.append(1 - torch.cat(norms).float().mean().item())
    return moved[0] / moved[1]


@pytest.mark.parametrize("kind", ["torch's", "its own", "schedule-free"])
def test_weights_that_were_loaded_in_bfloat16_are_rounded_stochastically_by_any_optimizer(kind, ranks):
    assert ranks(2).run(progress_in_bfloat16, kind) == pytest.approx([1, 1], abs=0.1)


def refusals(folder, checkpoint):
    accelerator = accelerator_for(dtype="bfloat16")
    with pytest.raises(FlashPipeError, match="LBFGS runs the model inside its step"):
        accelerator.prepare(torch.optim.LBFGS(accelerator.prepare(tiny_model()).parameters()))
    with pytest.raises(FlashPipeError, match="from bitsandbytes to torch"):
        train(folder, checkpoint, plugin={"dtype": "bfloat16"}, **LEAN | {"optim": "adamw_torch"})


def test_lbfgs_and_another_optimizer_s_state_are_refused(lean_run, ranks, tmp_path):
    ranks(2).run(refusals, tmp_path, str(lean_run[0] / "checkpoint-4"))


def evaluate_between_schedule_free_steps():
    from schedulefree import SGDScheduleFree

    accelerator = accelerator_for(tied_weight="last")
    models = accelerator.prepare(tiny_model(tie_word_embeddings=True)), tiny_model(tie_word_embeddings=True)
    optimizers = [SGDScheduleFree(model.parameters(), lr=0.1) for model in models]
    accelerator.prepare(optimizers[0])
    losses = [], []
    for model, optimizer, seen in zip(models, optimizers, losses, strict=True):
        for _ in range(3):
            optimizer.train()
            model(**ragged_batch()).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            optimizer.eval()
            with torch.no_grad():
                seen.append(model(**ragged_batch()).loss)
    torch.testing.assert_close(*losses)


def test_the_first_stage_follows_a_tied_weight_that_a_schedule_free_optimizer_moves(ranks):
    ranks(2).run(evaluate_between_schedule_free_steps)
