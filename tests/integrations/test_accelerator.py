import copy
import json
import shutil
from unittest import mock

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM, OPTConfig, OPTForCausalLM, default_data_collator

from hf_flashpipe import FlashPipeError
from hf_flashpipe.models.weights import writing
from hf_flashpipe.pipeline.pipeline import Pipeline
from tests.pipelines import accelerator_for, assert_same_step, stage_and_whole, with_lora
from tests.tiny import assert_same_weights, ragged_batch, rows, tiny_model


def optimizer_and_scheduler(model):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.9, weight_decay=0.01)
    return optimizer, torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)


def train_and_save(source, target, loaded_whole):
    accelerator = accelerator_for(num_microbatches=2, accelerate={"gradient_accumulation_steps": 2})
    model = AutoModelForCausalLM.from_pretrained(source) if loaded_whole else accelerator.load_model(source)
    optimizer, scheduler = optimizer_and_scheduler(model)
    loader = DataLoader(rows(), batch_size=3, shuffle=True, collate_fn=default_data_collator)
    torch.manual_seed(accelerator.process_index)  # unseeded scripts must shuffle alike too
    optimizer, model, loader, scheduler = accelerator.prepare(optimizer, model, loader, scheduler)
    assert set(optimizer.param_groups[0]["params"]) == set(model.parameters())

    seen = []
    for _ in range(2):
        for batch in loader:
            with accelerator.accumulate(model):
                accelerator.backward(model(**batch).loss)
                if accelerator.sync_gradients:
                    accelerator.clip_grad_norm_(model.parameters(), 1.0)
                optimizer.step()
                scheduler.step()
                optimizer.zero_grad()
            seen.append(batch)
    accelerator.save_model(model, target, max_shard_size="50KB")

    whole = AutoModelForCausalLM.from_pretrained(source, attn_implementation="eager")
    optimizer, scheduler = optimizer_and_scheduler(whole)
    for pair in zip(seen[::2], seen[1::2], strict=True):
        sum(whole(**batch).loss / 2 for batch in pair).backward()
        torch.nn.utils.clip_grad_norm_(whole.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    saved, report = AutoModelForCausalLM.from_pretrained(target, output_loading_info=True)
    assert len(seen) == 8 and not any(report.values())
    assert_same_weights(model, saved, tolerance=0)
    assert_same_weights(saved, whole)

    with torch.no_grad():
        loss = model.eval()(**seen[0]).loss
        torch.testing.assert_close(accelerator.gather_for_metrics(loss), whole(**seen[0]).loss[None])
        assert accelerator.reduce(loss) == loss and accelerator.gather_for_metrics(["text"]) == ["text"]


@pytest.mark.parametrize(("processes", "tied", "loaded_whole"), [(1, True, False), (2, True, True), (4, False, False)])
def test_an_ordinary_loop_trains_and_saves_what_one_process_would(
    processes, tied, loaded_whole, ranks, checkpoints, tmp_path
):
    shutil.copy(checkpoints[True] / "model.safetensors", tmp_path)  # an earlier result must not shadow the new one
    ranks(processes).run(train_and_save, checkpoints[tied], tmp_path, loaded_whole)
    assert len(json.loads((tmp_path / "plan.json").read_text())["stages"]) == processes


def failed_save(folder):
    accelerator = accelerator_for()
    stage, _ = stage_and_whole(accelerator)
    write = (
        writing.write_safetensors if accelerator.is_main_process else mock.Mock(side_effect=OSError("No space left"))
    )
    with (
        mock.patch.object(writing, "write_safetensors", write),
        pytest.raises((FlashPipeError, OSError), match="No space"),
    ):
        accelerator.save_model(stage, folder)


def test_a_save_that_fails_on_one_rank_stops_all_and_keeps_the_earlier_model(ranks, checkpoints, tmp_path):
    shutil.copytree(checkpoints[True], tmp_path, dirs_exist_ok=True)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    ranks(2).run(failed_save, tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def save_adapter(folder, options):
    accelerator, expected = accelerator_for(), with_lora(**options)
    stage = accelerator.prepare(with_lora(**options))
    for model in (stage, expected):
        for parameter in model.parameters():
            parameter.data += 0.01 * parameter.requires_grad
    accelerator.save_model(stage, folder)
    assert_same_weights(PeftModel.from_pretrained(tiny_model(tie_word_embeddings=True), folder), expected, tolerance=0)


@pytest.mark.parametrize("options", [{}, {"modules_to_save": ["embed_tokens", "lm_head"]}], ids=str)
def test_a_saved_adapter_holds_every_stage(options, ranks, tmp_path):
    ranks(3).run(save_adapter, tmp_path, options)


def adapt_a_loaded_stage(source, target):
    accelerator = accelerator_for(num_microbatches=2)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False)
    stage = accelerator.prepare(get_peft_model(accelerator.load_model(source), config))
    accelerator.save_model(stage, target)
    whole = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source), target, is_trainable=True)
    assert_same_step(stage, whole, ragged_batch())


def test_adapters_can_be_added_after_load_model(ranks, checkpoints, tmp_path):
    ranks(3).run(adapt_a_loaded_stage, checkpoints[True], tmp_path)


def tied_weight_from_an_unseeded_config():
    accelerator = accelerator_for()
    stage = accelerator.prepare(tiny_model(seed=accelerator.process_index, tie_word_embeddings=True))
    return stage.model.embed_tokens.weight.tolist()


def test_both_copies_of_a_tied_weight_start_equal(ranks):
    first, last = ranks(2).run(tied_weight_from_an_unseeded_config)
    assert first == last


def plan_for(partition, **config):
    return Pipeline.of(accelerator_for(partition=partition).prepare(tiny_model(**config))).plan


def test_all_ranks_end_with_one_plan_and_its_file_gives_it_again(ranks, tmp_path):
    first, *others = ranks(3).run(plan_for, "profile")
    assert others == [first] * 2 and all(stage.seconds > 0 for stage in first.stages)
    first.save(tmp_path / "plan.json")
    assert ranks(3).run(plan_for, tmp_path / "plan.json") == [first] * 3


SKIPS_LAYERS = {"layerdrop": 0.1, "num_hidden_layers": 2, "hidden_size": 12, "ffn_dim": 12, "vocab_size": 16}


def misuses(folder):
    accelerator = accelerator_for()
    stage = accelerator.prepare(accelerator.load_model(folder))
    for misuse, message in [
        (lambda: stage(**ragged_batch(seed=accelerator.process_index)), "different batches"),
        (lambda: stage.push_to_hub("unused", variant="fp16"), "can't honour variant"),
        (lambda: stage.save_pretrained("unused", variant="fp16"), "can't honour variant"),
        (lambda: copy.deepcopy(stage), "copy.deepcopy can't work"),
        (lambda: accelerator.save_state("unused", safe_serialization=False), "safe_serialization"),
        (lambda: stage.model(ragged_batch(seed=accelerator.process_index)["input_ids"]), "different batches"),
        (lambda: accelerator.prepare(OPTForCausalLM(OPTConfig(**SKIPS_LAYERS))), "OPTForCausalLM"),
        (lambda: accelerator.prepare(tiny_model(num_hidden_layers=1)), "only 1 layers"),
        (lambda: accelerator_for(num_stages=4), "num_stages is 4, but 2 processes"),
        (lambda: accelerator_for(partition=[1, 1]).load_model(folder), "add up to 5"),
        (lambda: accelerator_for(partition="evn").load_model(folder), "no such plan file"),
    ]:
        with pytest.raises(FlashPipeError, match=message):
            misuse()
    assert stage(**ragged_batch()).loss > 0


def test_misuse_is_refused_on_every_rank_and_leaves_the_pipeline_working(ranks, checkpoints):
    ranks(2).run(misuses, checkpoints[True])
