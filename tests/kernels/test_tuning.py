"""What is learnt about a card. Triton's interpreter stands in for one, and torch's CPU attention for cuDNN."""

import shutil
from collections import Counter
from dataclasses import replace
from unittest import mock

import pytest
import torch
from hf_flashpipe.kernels.tuning.cudnn_trial import try_cudnn

from hf_flashpipe import FlashPipeError, cli, flash_attention, torch_private
from hf_flashpipe.kernels import backends, choices
from hf_flashpipe.kernels.attention import attend, masked_attention
from hf_flashpipe.kernels.interface import Scoring
from hf_flashpipe.kernels.reference import output_and_gradients
from hf_flashpipe.kernels.tiles import Tile, active_table, smaller_tiles
from hf_flashpipe.kernels.tuning.cases import Case
from hf_flashpipe.models.batches import split_documents
from tests.kernels.reference import assert_exact, interpreted, random_inputs
from tests.tiny import VOCABULARY, ragged_batch

OutOfResources = pytest.importorskip("triton.runtime.errors").OutOfResources
triton_backend = pytest.importorskip("hf_flashpipe.kernels.triton.backend")
pytestmark = interpreted
CPU = torch.device("cpu")


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("FLASHPIPE_CACHE", str(tmp_path))


def start_a_new_process():
    choices._load.cache_clear()


def card_with_room_for(monkeypatch, most):
    """Returns the tiles that it is given."""
    stock, tried = triton_backend._launch, []

    def launch(kernel, tile, *args, **kwargs):
        tried.append(tile)
        if (size := tile.outer * tile.inner * tile.stages) > most:
            raise OutOfResources(size, most, "shared memory")
        stock(kernel, tile, *args, **kwargs)

    monkeypatch.setattr(triton_backend, "_launch", launch)
    return tried


@pytest.mark.parametrize("queries", [3, 70])
def test_a_tile_that_does_not_fit_gives_way_to_a_smaller_one_for_good(queries, monkeypatch, capsys):
    tried, inputs = card_with_room_for(monkeypatch, 2048), random_inputs(queries, 70, dtype=torch.float16)
    assert_exact(output_and_gradients(flash_attention, inputs, causal=True, backend="triton"), inputs, causal=True)
    assert len(tried) > 3

    start_a_new_process()
    tried.clear()
    output_and_gradients(flash_attention, inputs, causal=True, backend="triton")
    assert len(tried) == 3 and {tile.outer * tile.inner * tile.stages for tile in tried} == {2048}


def test_tiles_shrink_to_the_least_and_then_the_error_names_the_way_out(monkeypatch):
    assert [*smaller_tiles(Tile(128, 128, 8, 3))][-1] == Tile(16, 16, 8, 1)
    card_with_room_for(monkeypatch, 100)
    with pytest.raises(FlashPipeError, match=r"needs 256 of shared memory.*FLASHPIPE_BACKEND=torch"):
        flash_attention(*random_inputs(20)[:3], backend="triton")


@pytest.fixture
def cudnn(monkeypatch):
    """Returns its calls. Results are computed in float32 and rounded once."""
    calls = Counter()

    def forward(query, key, value, bias, wants_log_sum_exp, *, is_causal, scale):
        calls["forward", len(query), query.shape[2]] += 1
        wide = (tensor.float() for tensor in (query, key, value))
        output, log_sum_exp = torch_private.fused_cpu_attention(*wide, is_causal=is_causal, scale=scale)
        return output.to(query.dtype), log_sum_exp[..., None]

    def backward(*tensors, is_causal, scale, **_):
        *heads, log_sum_exp = (tensor.float() for tensor in tensors)
        grads = torch_private.fused_cpu_attention_backward(*heads, log_sum_exp[..., 0], 0.0, is_causal, scale=scale)
        return [grad.to(tensors[0].dtype) for grad in grads]

    monkeypatch.setattr(torch_private, "cudnn_attention", forward)
    monkeypatch.setattr(torch_private, "cudnn_attention_backward", backward)
    return calls


def test_torch_s_own_cudnn_operators_take_our_arguments():
    from hf_flashpipe.kernels import cudnn_backend

    query, key, value, output_grad = (tensor.to("meta") for tensor in random_inputs(256, dim=64, dtype=torch.bfloat16))
    results = cudnn_backend.forward(query, key, value, None, Scoring(0.1))
    grads = cudnn_backend.backward([output_grad, query, key, value, *results], None, Scoring(0.1))
    assert [tensor.shape for tensor in (*results, *grads)] == [query.shape, (1, 2, 256), query.shape, *[key.shape] * 2]


def test_equal_documents_become_cudnn_s_rows(cudnn):
    case = Case("packed", 48, document=16, heads=4, key_heads=2, dim=16)
    inputs, options = case.inputs(), {"mask": case.mask(), "scoring": Scoring(0.25), "backend": "cudnn"}
    results = output_and_gradients(attend, inputs, **options)
    assert_exact(results, inputs, causal=True, document_ids=torch.arange(48)[None] // 16)
    assert cudnn == {("forward", 3, 16): 1}


def test_cudnn_is_turned_down_if_it_is_wrong_or_cannot_run(cudnn, monkeypatch):
    case, right = Case("dense", 32, heads=2, key_heads=1, dim=16), torch_private.cudnn_attention
    wrong = lambda *args, scale, **options: right(*args, scale=1.01 * scale, **options)  # noqa: E731
    for stand_in, reason in ((wrong, "not exact"), (mock.Mock(side_effect=RuntimeError("no plan")), "no plan")):
        monkeypatch.setattr(torch_private, "cudnn_attention", stand_in)
        [verdict] = try_cudnn([case], rounds=1)
        assert not verdict.wins and reason in verdict.reason


def test_tune_keeps_what_was_fastest_and_later_runs_and_the_doctor_use_it(cudnn, monkeypatch, capsys):
    def fewer_warps_win(works, rounds):
        return {"": sum(tile.warps for tile in works[""].args[-1].values())}

    timings = [{"cudnn": 1, "triton": 2}, {"cudnn": 2, "triton": 1}]  # whole rows of 32, then documents of 16
    monkeypatch.setattr("hf_flashpipe.kernels.tuning.tile_sweep.median_seconds", fewer_warps_win)
    monkeypatch.setattr("hf_flashpipe.kernels.tuning.cudnn_trial.median_seconds", mock.Mock(side_effect=timings))
    tried = card_with_room_for(monkeypatch, 128 * 128 * 2)  # so the table's own forward tile doesn't fit
    assert cli.main(["tune", "--head_dim", "16", "--rounds", "1"]) == 0

    start_a_new_process()
    forward = active_table()["sm_90"][64].forward._replace(warps=4, stages=2)
    flash_attention(*random_inputs(20, dtype=torch.float16)[:3], backend="triton")
    assert tried[-1] == forward and choices.choices_for(CPU).cudnn_wins == {16: {32: True, 16: False}}

    monkeypatch.setattr("hf_flashpipe.commands.doctor.choose_backend", lambda *_: "triton")
    cli.main(["doctor"])
    report = capsys.readouterr().out
    assert f"tiles, 64     tuned: forward {tuple(forward)}" in report and "tiles, 128    built in" in report
    assert "as timed at 32 tokens" in report and "smaller tile" in report


def test_auto_takes_cudnn_only_where_it_won_and_only_for_plain_causal_documents(cudnn, monkeypatch):
    def takes_cudnn(lengths, window=None, dtype=torch.bfloat16, **options):
        batch = split_documents(ragged_batch(lengths), VOCABULARY).pack([[*range(len(lengths))]], 1.0, CPU)[0]
        inputs = random_inputs(sum(lengths), dtype=dtype)[:3]
        with mock.patch("hf_flashpipe.kernels.attention.attend", return_value=inputs[0]) as attended:
            masked_attention(*inputs, replace(batch.mask_spec, window=window).mask(True, None, None), **options)
        return attended.call_args.kwargs["backend"] == "cudnn"

    monkeypatch.setattr("hf_flashpipe.kernels.attention.choose_backend", lambda *_: "triton")
    assert not takes_cudnn([512])
    choices.choices_for(CPU).cudnn_wins[16] = {256: False, 512: True}
    assert takes_cudnn([512]) and takes_cudnn([768, 768]) and takes_cudnn([512], window=512)
    assert not any(map(takes_cudnn, ([256], [513], [512, 768])))
    others = {"window": 511, "dtype": torch.float16, "softcap": 5.0, "dropout_p": 0.1, "backend": "triton"}
    assert not any(takes_cudnn([512], **{name: value}) for name, value in others.items())
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert not takes_cudnn([512])


def test_a_call_that_goes_to_cudnn_compiles_as_one_graph(cudnn, monkeypatch):
    monkeypatch.setattr("hf_flashpipe.kernels.attention.choose_backend", lambda *_: "triton")
    choices.choices_for(CPU).cudnn_wins[16] = {256: True}
    compiled = torch.compile(flash_attention, fullgraph=True, backend="aot_eager", dynamic=True)
    inputs = random_inputs(256, dtype=torch.bfloat16)
    assert_exact(output_and_gradients(compiled, inputs, causal=True), inputs, causal=True)
    assert cudnn == {("forward", 1, 256): 1}


def test_a_damaged_cache_costs_a_warning_and_nothing_more():
    choices.choices_for(CPU).save_tuning()
    (choices.choices_for(CPU).folder / "cudnn.json").write_text("{")
    start_a_new_process()
    with pytest.warns(UserWarning, match="damaged"):
        assert triton_backend.tiles_for(CPU, 64, torch.float16) == active_table()["sm_90"][64]


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ({"FLASHPIPE_CACHE": ""}, "nothing could be kept"),
        ({"FLASHPIPE_CACHE": "/dev/null/cache"}, "Can't write"),
        ({"FLASHPIPE_TILES": "tiles.json"}, "would override"),
        ({"TRITON_INTERPRET": "0"}, "no GPU"),
    ],
    ids=str,
)
def test_tune_refuses_at_once_where_its_result_would_be_of_no_use(variables, message, monkeypatch, capsys):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    assert cli.main(["tune"]) == 1 and message in capsys.readouterr().err


@pytest.mark.parametrize(("missing", "message"), [("compiler", "no C compiler.*gcc"), ("headers", "python3-dev")])
def test_what_triton_lacks_to_build_its_launcher_is_named(missing, message, monkeypatch, tmp_path):
    from triton.runtime.build import compile_module_from_src

    if missing == "headers":
        if not shutil.which("gcc"):
            pytest.skip("needs a compiler")
        monkeypatch.setattr("sysconfig.get_paths", lambda *_, **__: {"include": str(tmp_path)})
    else:
        monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CC", raising=False)
    driver = mock.Mock()
    driver.active.get_current_target = lambda: compile_module_from_src("#include <Python.h>\n", "launcher")
    monkeypatch.setattr("triton.runtime.driver", driver)
    monkeypatch.setattr(backends, "triton_is_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.raises(FlashPipeError, match=message):
        backends.choose_backend("auto", torch.device("cuda"), torch.bfloat16)
