"""A first run times the candidates. The times are dictated here; the kernels run, and are checked, for real."""

import contextlib
import io
import os
from unittest import mock

import pytest
import torch

from hf_flashpipe import FlashPipeError, torch_private
from hf_flashpipe.distributed.ranks import own_rank
from hf_flashpipe.kernels import choices
from hf_flashpipe.kernels.backends.interface import Scoring
from hf_flashpipe.kernels.mask import build_mask
from tests.kernels.interpreter import teach_bfloat16
from tests.kernels.reference import interpreted, random_inputs
from tests.pipelines import accelerator_for
from tests.tiny import ragged_batch, relative_error, tiny_model

selection = pytest.importorskip("hf_flashpipe.kernels.selection")
candidates = pytest.importorskip("hf_flashpipe.kernels.candidates")
pytestmark = interpreted
SMALL = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}


class Process:
    """A new one, on a card whose `fastest` kernels take half the time of the others."""

    def __init__(self, monkeypatch, cache, *fastest):
        self.trials, self.ran, self._fastest = [], [], fastest
        choices._load.cache_clear()
        monkeypatch.setenv("FLASHPIPE_CACHE", str(cache))
        monkeypatch.delenv("FLASHPIPE_BACKEND", raising=False)
        monkeypatch.setattr(selection, "selector", selection.Selector())
        monkeypatch.setattr("hf_flashpipe.kernels.tuning.trial.median_seconds", self._time)
        monkeypatch.setattr(selection.selector, "choose", self._noting(selection.selector.choose))

    def _time(self, works, *_):
        self.trials.append(list(works))
        return {name: 0.001 if name in self._fastest else 0.002 for name in works}

    def _noting(self, choose):
        def noted(*args):
            self.ran.append(choose(*args))
            return self.ran[-1]

        return noted

    def choose(self, length, direction="forward", scoring=None):
        query, key, *_ = random_inputs(length, dtype=torch.float16)
        mask = build_mask(torch.arange(length)[None], length, causal=True)._replace(whole_rows=True)
        return selection.selector.choose(direction, query, key, mask, scoring or Scoring(0.25))


@pytest.fixture
def process(monkeypatch, tmp_path, card_operators):
    return lambda *fastest: Process(monkeypatch, tmp_path, *fastest)


def test_the_fastest_is_taken_said_and_kept_for_the_next_process(process, capsys):
    first, state = process("cuDNN"), torch.get_rng_state()
    assert [first.choose(length) for length in (256, 240, 256)] == ["cuDNN"] * 3
    assert first.trials == [["Triton", "cuDNN", "torch flash"]] and torch.equal(state, torch.get_rng_state())
    assert capsys.readouterr().out == (
        "flashpipe attention takes cuDNN for the forward, rows of about 256 tokens, 2/1 heads of 16 in float16 "
        "(cuDNN 1 ms, Triton 2 ms, torch flash 2 ms)\n"
    )
    second = process("torch flash")
    assert second.choose(256) == "cuDNN" and not second.trials and "earlier run" in capsys.readouterr().out
    assert second.choose(256, scoring=Scoring(0.25, softcap=5.0)) == "Triton"
    assert second.choose(64) == "torch flash"


@pytest.mark.parametrize(
    ("operator", "direction"), [("flash_attention", "forward"), ("flash_attention_backward", "backward")]
)
def test_a_kernel_that_is_wrong_or_cannot_run_is_left_out(operator, direction, process, monkeypatch, capsys):
    right = getattr(torch_private, operator)
    faulty = {
        (32, "torch flash is not exact"): lambda *args, scale: right(*args, scale=1.01 * scale),
        (64, "torch flash can't run (no kernel image)"): mock.Mock(side_effect=RuntimeError("no kernel image\nmore")),
    }
    for (length, reason), kernel in faulty.items():
        monkeypatch.setattr(torch_private, operator, kernel)
        assert process("torch flash").choose(length, direction) == candidates.DEFAULTS[direction]
        assert reason in capsys.readouterr().out


def test_a_card_on_which_our_own_kernel_is_wrong_stops_the_run(process, monkeypatch):
    stock = candidates.CANDIDATES["forward"]["Triton"].run
    wrong = candidates.Candidate(lambda inputs, mask, scoring: stock(inputs, mask, scoring._replace(scale=0.26)))
    monkeypatch.setitem(candidates.CANDIDATES["forward"], "Triton", wrong)
    with pytest.raises(FlashPipeError, match=r"forward of flashpipe's attention is not exact.*FLASHPIPE_BACKEND=torch"):
        process().choose(32)


def test_no_kernel_is_started_once_the_time_is_up_and_the_next_process_goes_on(process, monkeypatch):
    clock, stock = [0.0], torch_private.flash_attention_backward

    def slow(*args, **options):
        clock[0] += 50
        return stock(*args, **options)

    monkeypatch.setattr("time.monotonic", lambda: clock[0])
    monkeypatch.setattr(torch_private, "flash_attention_backward", slow)
    first = process("torch flash", "Triton atomic")
    assert [first.choose(length, "backward") for length in (32, 64)] == ["torch flash"] * 2
    assert first.trials == [["Triton split", "torch flash"]]
    monkeypatch.setattr(torch_private, "flash_attention_backward", stock)
    assert process("Triton atomic").choose(32, "backward") == "Triton atomic"


def gradients_of(model, batch, names):
    model.zero_grad()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(**{name: values.cuda() for name, values in batch.items()}, use_cache=False).loss
    loss.backward()
    return torch.cat([model.get_parameter(name).grad.flatten() for name in names])


@contextlib.contextmanager
def first_run(cache, *fastest):
    with pytest.MonkeyPatch.context() as monkeypatch, contextlib.redirect_stdout(io.StringIO()) as said:
        teach_bfloat16(monkeypatch)
        yield Process(monkeypatch, cache, *fastest), said


def with_the_name_alone(cache):
    ours, stock = (tiny_model(attention=name, **SMALL).cuda() for name in ("flashpipe", "sdpa"))
    batch, names = ragged_batch((240,), unlabelled=()), list(dict(ours.named_parameters()))
    with first_run(cache, "cuDNN") as (process, _):
        assert relative_error(gradients_of(ours, batch, names), gradients_of(stock, batch, names)) < 0.02
        assert process.ran == ["cuDNN"] * 4
        short = ragged_batch((20,), unlabelled=())
        for untimed in (
            mock.patch.dict(os.environ, FLASHPIPE_BACKEND="triton"),
            mock.patch.dict(os.environ, FLASHPIPE_BACKWARD="atomic"),
            mock.patch.object(torch, "are_deterministic_algorithms_enabled", lambda: True),
        ):
            with untimed:
                gradients_of(ours, short, names)
        assert len(process.ran) == 4


def test_the_name_alone_takes_the_fastest_unless_a_kernel_is_forced_or_torch_is_deterministic(cards, tmp_path):
    cards.run(with_the_name_alone, tmp_path)


def in_a_pipeline(cache):
    accelerator = accelerator_for(num_microbatches=1, accelerate={"mixed_precision": "bf16"})
    whole, batch = tiny_model(**SMALL).cuda(), ragged_batch((40, 25), unlabelled=())
    with first_run(cache, ["torch flash", "Triton atomic"][own_rank()]) as (process, said):
        stage = accelerator.prepare(tiny_model(**SMALL))
        names = list(dict(stage.named_parameters()))
        for _ in range(2):
            assert relative_error(gradients_of(stage, batch, names), gradients_of(whole, batch, names)) < 0.03
    return process.ran, said.getvalue().count("flashpipe attention takes")


def test_stages_time_between_steps_and_agree_though_their_times_differ(cards, tmp_path):
    (first, said_by_first), (last, said_by_last) = cards.run(in_a_pipeline, tmp_path)
    assert first == last and said_by_first + said_by_last == 2
    assert first[:2] == ["Triton", "Triton split"] and first[3] in ("torch flash", "Triton atomic")
