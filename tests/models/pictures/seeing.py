"""Tiny vision models, and batches as their processors give them. None of this uses the product's own examples."""

import torch
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoConfig, AutoModelForImageTextToText

PICTURE, PATCH = 60, 4
_TEXT = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 4, "head_dim": 8}
_TEXT |= {"num_attention_heads": 4, "num_key_value_heads": 2, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"patch_size": PATCH, "image_size": 4 * PATCH}
_QWEN_TOWER = {"hidden_size": 16, "intermediate_size": 16, "depth": 3, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": PATCH}
_AXES = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
_WINDOWS = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"] * 2}
_RECURRENT = {"layer_types": ["linear_attention", "full_attention"] * 2, "linear_num_key_heads": 2}
_RECURRENT |= {"linear_num_value_heads": 2, "linear_key_head_dim": 8, "linear_value_head_dim": 8}
_PER_LAYER = {"hidden_size_per_layer_input": 8, "vocab_size_per_layer_input": 64, "num_kv_shared_layers": 2}
# The text model's settings, the tower's, and those of the whole.
_SETTINGS = {
    "idefics3": ({}, _TOWER, {"scale_factor": 2, "pad_token_id": 0}),
    "llava": ({}, _TOWER | {"image_size": 2 * PATCH}, {}),
    "qwen2_5_vl": ({"rope_parameters": _AXES}, _QWEN_TOWER | {"fullatt_block_indexes": [1], "window_size": 16}, {}),
    "qwen3_vl": ({"rope_parameters": _AXES}, _QWEN_TOWER | {"deepstack_visual_indexes": [0, 1, 2]}, {}),
    "qwen3_5": ({"rope_parameters": _AXES} | _RECURRENT, _QWEN_TOWER, {}),
    "gemma3": (_WINDOWS, _TOWER, {"mm_tokens_per_image": 4}),
    "mistral3": ({"model_type": "mistral"}, _TOWER | {"image_size": 8 * PATCH, "head_dim": 8}, {}),
    "gemma4": (
        _WINDOWS | _PER_LAYER | {"use_bidirectional_attention": "vision", "global_head_dim": 8},
        _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "pooling_kernel_size": 2, "position_embedding_size": 16},
        {},
    ),
}
FAMILIES = list(_SETTINGS)
_OPENS = 57  # each of Qwen's pictures
# Numbers are runs of text, and pairs are pictures of so many tokens. Two pictures touch.
ROWS = ([9], [2, (2, 3), 1, (1, 2), (2, 2), 6], [(3, 1), 4], [3, (1, 1), 12], [5])


def tiny_seeing(family, **changes):
    text, tower, whole = _SETTINGS[family]
    config = AutoConfig.for_model(family, text_config=_TEXT | text, vision_config=tower, **whole, **changes)
    config.image_token_id, config.vision_start_token_id = PICTURE, _OPENS
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():  # many start at zero
            parameter.add_(torch.randn_like(parameter), alpha=0.05)
            if name.endswith("A_log"):  # strong decays magnify rounding
                parameter.fill_(-2.0)
    return model


def picture_batch(family, rows=ROWS, *, seed=0, side="right"):
    generator = torch.Generator().manual_seed(seed)

    def tokens(part):
        if isinstance(part, int):
            return torch.randint(3, 50, (part,), generator=generator).tolist()
        if family == "mistral3":  # which ends each line of a picture with a token
            return ([PICTURE] * part[1] + [55]) * part[0]
        count = 4 if family in ("idefics3", "llava", "gemma3") else part[0] * part[1]
        return [_OPENS, *[PICTURE] * count, 56] if family.startswith("qwen") else [PICTURE] * count

    lists = [torch.tensor([token for part in row for token in tokens(part)]) for row in rows]
    ids, mask = (pad_sequence(own, True, 0, side) for own in (lists, list(map(torch.ones_like, lists))))
    starts = mask.cumsum(1) == 1
    batch = {
        "input_ids": ids,
        "attention_mask": mask,
        "labels": ids.masked_fill((mask == 0) | (ids == PICTURE) | starts, -100),
    }
    if family.startswith(("qwen", "gemma")):
        batch["token_type_ids" if family == "gemma3" else "mm_token_type_ids"] = (ids == PICTURE).long()
    sizes = [[part for part in row if isinstance(part, tuple)] for row in rows]
    return batch | (_pixels(family, sizes, generator) if any(sizes) else {})


def _pixels(family, by_row, generator):
    grids = 2 * torch.tensor([size for row in by_row for size in row])

    def random(*shape):
        return torch.rand(shape, generator=generator)

    if family.startswith("qwen"):
        patches = random(int(grids.prod(1).sum()), 6 * PATCH**2)
        return {"pixel_values": patches, "image_grid_thw": torch.nn.functional.pad(grids, (1, 0), value=1)}
    if family == "mistral3":
        return {"pixel_values": random(len(grids), 3, *(grids.amax(0) * PATCH).tolist()), "image_sizes": grids * PATCH}
    if family == "gemma4":
        places = [torch.cartesian_prod(torch.arange(height), torch.arange(width)).flip(1) for height, width in grids]
        places = pad_sequence(places, True, -1)
        return {"pixel_values": random(*places.shape[:2], 3 * PATCH**2), "image_position_ids": places}
    side = PATCH * (2 if family == "llava" else 4)
    if family != "idefics3":
        return {"pixel_values": random(len(grids), 3, side, side)}
    tiles = pad_sequence([random(len(row), 3, side, side) for row in by_row], True)
    mask = tiles.any(2)
    mask[..., 1:2, :, 2 * PATCH :] = False  # narrow ones
    return {"pixel_values": tiles, "pixel_attention_mask": mask}
