import torch

from hf_flashpipe.models import profiling
from hf_flashpipe.planner.profile import Timing, Workload
from tests.tiny import tiny_config


def test_one_part_at_a_time_is_held_and_the_random_state_is_kept(monkeypatch):
    held, models, time_stage = [], [], profiling.time_stage

    def observed(stage, microbatch, **kwargs):
        assert all(parameter.is_meta for model in models for parameter in model.parameters())
        assert len(microbatch.targets) == 2 * 4
        models.append(stage.model)
        held.append({".".join(name.split(".")[:3]).removesuffix(".weight") for name in stage.model.state_dict()})
        assert time_stage(stage, microbatch, **kwargs).backward_ms > 0
        return Timing(len(held), 0)

    monkeypatch.setattr(profiling, "time_stage", observed)
    config, state = tiny_config("qwen2", use_sliding_window=True, max_window_layers=3), torch.get_rng_state()
    profile = profiling.profile_model(
        config, Workload(2, 16, 0.25), dtype=torch.float32, autocast_dtype=None, device=torch.device("cpu")
    )
    assert held == [{"model.layers.0"}, {"model.layers.3"}, {"model.embed_tokens"}, {"model.norm", "lm_head"}]
    assert [timing.forward_ms for timing in (*profile.layers, profile.embedding, profile.head)] == [1, 1, 1, 2, 2, 3, 4]
    assert torch.equal(torch.get_rng_state(), state)
