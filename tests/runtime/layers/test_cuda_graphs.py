import pytest
import torch
from torch._inductor import list_mode_options

from hf_flashpipe.runtime.layers.cuda_graphs import without_cuda_graphs


@pytest.mark.parametrize("mode", ["reduce-overhead", "max-autotune"])
def test_a_mode_keeps_all_but_its_graphs(mode):
    with pytest.warns(UserWarning, match="CUDA graphs"):
        keywords = without_cuda_graphs({"backend": "inductor", "mode": mode, "dynamic": True})
    assert keywords["options"] == list_mode_options(mode) | {"triton.cudagraphs": False} and keywords["dynamic"]
    torch.compile(torch.sin, **keywords)  # which refuses a mode beside options


def test_graphs_that_are_asked_for_in_other_ways_are_left_out_too():
    with pytest.warns(UserWarning, match="CUDA graphs"):
        assert without_cuda_graphs({"backend": "cudagraphs"})["backend"] == "aot_eager"
        assert not without_cuda_graphs({"options": {"triton.cudagraphs": True}})["options"]["triton.cudagraphs"]
        with torch._inductor.config.patch({"triton.cudagraphs": True}):
            assert not without_cuda_graphs({})["options"]["triton.cudagraphs"]


@pytest.mark.filterwarnings("error:.*CUDA graphs")
@pytest.mark.parametrize(
    "keywords", [{"mode": "max-autotune-no-cudagraphs"}, {"mode": "default"}, {"backend": "eager"}]
)
def test_settings_without_graphs_stay_as_they_are(keywords):
    assert without_cuda_graphs(keywords) == keywords
