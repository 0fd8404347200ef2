"""What is learnt about a card's tiles. Triton's interpreter stands in for one."""

import shutil
from unittest import mock

import pytest
import torch

from hf_flashpipe import FlashPipeError, cli, flash_attention
from hf_flashpipe.kernels import choices
from hf_flashpipe.kernels.backends import choice
from hf_flashpipe.kernels.reference import output_and_gradients
from hf_flashpipe.kernels.tiles import SPECIALISED_TILES, Tile, active_table, smaller_tiles
from tests.kernels.reference import assert_exact, interpreted, random_inputs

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


def test_tune_keeps_what_was_fastest_and_later_runs_and_the_doctor_use_it(monkeypatch, capsys):
    def fewer_warps_win(works, rounds):
        return {"": sum(tile.warps for tile in works[""].args[-1].values())}

    def the_last_wins(works, *_):
        return {name: 1 / (place + 1) for place, name in enumerate(works)}

    monkeypatch.setattr("hf_flashpipe.kernels.tuning.tile_sweep.median_seconds", fewer_warps_win)
    monkeypatch.setattr("hf_flashpipe.kernels.tuning.trial.median_seconds", the_last_wins)
    tried = card_with_room_for(monkeypatch, 128 * 128 * 2)  # so the table's own forward tile doesn't fit
    assert cli.main(["tune", "--head_dim", "16", "--rounds", "1"]) == 0

    start_a_new_process()
    forward = active_table()["sm_90"][64].forward._replace(warps=4, stages=2)
    flash_attention(*random_inputs(20, dtype=torch.float16)[:3], backend="triton")
    assert tried[-1] == forward
    assert triton_backend.tiles_for(CPU, 16, torch.float16).specialised_forward == SPECIALISED_TILES["sm_90"][0]

    monkeypatch.setattr("hf_flashpipe.commands.doctor.choose_backend", lambda *_: "triton")
    capsys.readouterr()
    cli.main(["doctor"])
    report = capsys.readouterr().out
    assert f"tiles, 64     tuned: forward {tuple(forward)}" in report and "tiles, 128    built in" in report
    assert "Triton specialised, Triton: forward, rows of about 32 tokens" in report and "smaller tile" in report
    assert "Triton atomic, Triton split: backward" in report


def test_a_damaged_cache_costs_a_warning_and_nothing_more():
    choices.choices_for(CPU).save_tuning()
    (choices.choices_for(CPU).folder / "rankings.json").write_text("{")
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
    monkeypatch.setattr(choice, "triton_is_interpreted", lambda: False)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (9, 0))
    with pytest.raises(FlashPipeError, match=message):
        choice.choose_backend("auto", torch.device("cuda"), torch.bfloat16)
