import pytest
import torch

from hf_flashpipe import FlashPipeError
from hf_flashpipe.kernels.tiles import Tile, Tiles, active_table, architecture_of, choose_tiles, write_table


def test_every_card_has_tiles_for_every_head_size():
    names = [architecture_of("cuda", arch) for arch in (80, 86, 89, 90, 100, 103, 120, 130)]
    assert names == ["sm_80", "sm_86", "sm_86", "sm_90", "sm_100", "sm_100", "sm_120", "sm_120"]
    for name in [*names, architecture_of("hip", "gfx942")]:
        assert [*active_table()[name]] == [64, 128, 256]
        assert choose_tiles(name, 80, torch.float16) == active_table()[name][128]


def test_a_version_1_table_replaces_only_the_entries_that_it_has(tmp_path, monkeypatch):
    built_in, own = active_table(), Tiles(*[Tile(32, 16, 4, 2, True)] * 4)
    write_table({"sm_90": {64: own}}, tmp_path / "tiles.json")
    tile = "[32, 16, 4, 2, true]"
    assert "".join((tmp_path / "tiles.json").read_text().splitlines()) == (
        '{"format_version": 1, "entries": [  {"architecture": "sm_90", "head_dim": 64, '
        f'"forward": {tile}, "decode": {tile}, "query_gradient": {tile}, "key_value_gradient": {tile}}}]}}'
    )
    monkeypatch.setenv("FLASHPIPE_TILES", str(tmp_path / "tiles.json"))
    assert active_table() == {**built_in, "sm_90": {**built_in["sm_90"], 64: own}}
    atomic = built_in["sm_90"][64].all_gradients  # which tables of the first release lack
    assert choose_tiles("sm_90", 64, torch.float16) == own._replace(all_gradients=atomic) and atomic


@pytest.mark.parametrize("text", ["{", '{"format_version": 2}', '{"format_version": 1, "entries": [{}]}'])
def test_a_malformed_table_is_refused(text, tmp_path, monkeypatch):
    (tmp_path / "tiles.json").write_text(text)
    monkeypatch.setenv("FLASHPIPE_TILES", str(tmp_path / "tiles.json"))
    with pytest.raises(FlashPipeError, match="Can't read the tile table"):
        active_table()
