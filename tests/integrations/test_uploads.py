import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from datasets import Dataset
from transformers import AutoModelForCausalLM, TrainingArguments

from hf_flashpipe import FlashPipeError, FlashPipePlugin, FlashPipeTrainer
from hf_flashpipe.checkpoints.atomic_folder import verified
from hf_flashpipe.distributed.meetings import stand_by
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.uploading import Repository
from hf_flashpipe.recipes.finetune import finetune
from tests.hub import READER, WRITER, Hub, logged_in
from tests.pipelines import accelerator_for
from tests.recipes.runs import recipe_in
from tests.tiny import assert_same_weights, rows

NAME = "someone/tuned"
PUSHING = "training.push_to_hub=true", f"training.hub_model_id={NAME}", "training.max_steps=2", "data.eval=null"


@pytest.fixture
def hub():
    with Hub() as mock_hub:
        yield mock_hub


def on_hub(endpoint, token, function, *args, **kwargs):
    """Returns the refusal, if there is one."""
    with logged_in(endpoint, token):
        try:
            function(*args, **kwargs)
        except FlashPipeError as error:
            return str(error)
    return None


def assert_same_model(*folders):
    assert_same_weights(*map(AutoModelForCausalLM.from_pretrained, folders), tolerance=0)


def test_a_recipe_uploads_its_result_alone_to_a_private_repository(hub, ranks, checkpoints, tmp_path):
    (tmp_path / "out").mkdir()
    (tmp_path / "out/customers.csv").write_text("secret")
    hub.files[NAME] = {"model.safetensors": b"earlier", "adapter_config.json": b"{}", "NOTES": b"theirs"}
    recipe = recipe_in(tmp_path, checkpoints[True], *PUSHING, f"training.hub_token={WRITER}", "training.save_steps=2")
    assert ranks(2).run(on_hub, hub.endpoint, "", finetune, recipe) == [None, None]
    local = {path.name for path in (tmp_path / "out").iterdir()}
    assert local ^ hub.files[NAME].keys() == {"customers.csv", "checkpoint-2", "NOTES"} and hub.is_private[NAME]
    assert hub.commits == ["Training in progress, step 2", "End of training"]
    assert not any(WRITER.encode() in content for content in hub.files[NAME].values())
    assert_same_model(hub.download(NAME, tmp_path / "copy"), tmp_path / "out")


def without_weights(recipe):
    with mock.patch.object(Pretrained, "load_into", side_effect=AssertionError("weights were read")):
        finetune(recipe)


@pytest.mark.parametrize("token", ["", "hf_expired", READER])
@pytest.mark.sample(2)
def test_a_token_that_cannot_write_is_refused_before_any_weights_load(token, hub, ranks, checkpoints, tmp_path):
    refusals = ranks(2).run(
        on_hub, hub.endpoint, token, without_weights, recipe_in(tmp_path, checkpoints[True], *PUSHING)
    )
    assert all(f"Can't push to {NAME}" in refusal and "hf auth login" in refusal for refusal in refusals)


def test_a_failed_upload_stops_no_training_and_loses_nothing(hub, ranks, checkpoints, tmp_path):
    hub.takes_commits = False
    recipe = recipe_in(tmp_path, checkpoints[True], *PUSHING, "training.save_steps=1")
    refusal, _ = ranks(2).run(on_hub, hub.endpoint, WRITER, finetune, recipe)
    assert f"all is kept in {tmp_path / 'out'}" in refusal and "out of storage" in refusal
    assert_same_model(tmp_path / "out", tmp_path / "out/checkpoint-2")


@pytest.mark.exhaustive
def test_the_command_that_a_failed_upload_advises_works(hub, checkpoints, tmp_path):
    def upload(folder):
        Repository.open(NAME, None, None).upload(folder, ["config.json"], "First try")

    folder, hub.takes_commits = shutil.copytree(checkpoints[True], tmp_path / "it's a folder"), False
    command = re.search("`(hf upload .*?)`", on_hub(hub.endpoint, WRITER, upload, folder))[1]
    hub.takes_commits = True
    settings = {"HF_ENDPOINT": hub.endpoint, "HF_TOKEN": WRITER, "HF_HUB_OFFLINE": "0", "HF_HOME": str(tmp_path)}
    settings |= dict.fromkeys(("HF_HUB_DISABLE_XET", "HF_HUB_DISABLE_UPDATE_CHECK", "HF_HUB_DISABLE_TELEMETRY"), "1")
    program, *arguments = shlex.split(command)
    subprocess.run(
        [Path(sys.executable).with_name(program), *arguments], env=os.environ | settings, check=True, timeout=120
    )
    assert_same_model(hub.download(NAME, tmp_path / "copy"), folder)


def train_and_push(source, folder, **options):
    args = TrainingArguments(folder, max_steps=2, save_steps=1, hub_model_id=NAME, disable_tqdm=True, **options)
    trainer = FlashPipeTrainer(source, args, train_dataset=rows(), flashpipe=FlashPipePlugin(partition="even"))
    trainer.train()
    trainer.save_model() if args.push_to_hub else trainer.push_to_hub(tags="mine")


def test_a_trainer_pushes_its_checkpoints_whole_and_then_its_model(hub, ranks, checkpoints, tmp_path):
    options = {"push_to_hub": True, "hub_strategy": "checkpoint", "hub_always_push": True, "save_total_limit": 1}
    assert (
        ranks(2).run(on_hub, hub.endpoint, WRITER, train_and_push, checkpoints[True], tmp_path, **options) == [None] * 2
    )
    assert len(hub.commits) == 5 and hub.commits[-1] == "Model save"
    copy = hub.download(NAME, tmp_path / "copy")
    assert_same_model(copy, tmp_path)
    assert verified(copy / "last-checkpoint") and "README.md" in hub.files[NAME]


def test_a_trainer_saves_before_it_meets_a_bad_token(hub, ranks, checkpoints, tmp_path):
    refusal, _ = ranks(2).run(on_hub, hub.endpoint, READER, train_and_push, checkpoints[True], tmp_path)
    assert f"is saved in {tmp_path}" in refusal
    assert_same_model(tmp_path, tmp_path / "checkpoint-2")


def push_by_trl(source, folder):
    from trl import SFTConfig

    from hf_flashpipe import FlashPipeSFTTrainer

    args = SFTConfig(folder, max_steps=1, push_to_hub=True, hub_model_id=NAME, bf16=False, disable_tqdm=True)
    data, plugin = Dataset.from_list([{"text": "a few words"}]), FlashPipePlugin(partition="even")
    trainer = FlashPipeSFTTrainer(str(source), args, train_dataset=data, flashpipe=plugin)
    trainer.train()
    trainer.push_to_hub(dataset_name="someone/words")


@pytest.mark.exhaustive
def test_trl_s_trainer_pushes_with_its_own_card(hub, ranks, checkpoints, tmp_path):
    assert ranks(2).run(on_hub, hub.endpoint, WRITER, push_by_trl, checkpoints[True], tmp_path) == [None, None]
    assert b"someone/words" in hub.files[NAME]["README.md"]
    assert_same_model(hub.download(NAME, tmp_path / "copy"), tmp_path)


def push_from_the_first(source, folder):
    accelerator = accelerator_for()
    model = accelerator.prepare(accelerator.load_model(source))
    try:
        if accelerator.is_main_process:
            model.save_pretrained(folder, push_to_hub=True) if folder else model.push_to_hub(NAME, private=True)
    finally:
        stand_by()


@pytest.mark.parametrize("folder", [None, "tuned"])
@pytest.mark.sample(1)
def test_a_cut_model_is_pushed_whole_by_the_first_process_alone(folder, hub, ranks, checkpoints, tmp_path):
    arguments = hub.endpoint, WRITER, push_from_the_first, checkpoints[False], folder and tmp_path / folder
    assert ranks(2).run(on_hub, *arguments) == [None, None]
    assert_same_model(hub.download(NAME, tmp_path / "copy"), checkpoints[False])
    hub.takes_commits = False
    kept = Path(re.search(r"kept in (\S+)\. ", ranks(2).run(on_hub, *arguments)[0])[1])
    assert_same_model(kept, checkpoints[False])
    shutil.rmtree(kept)
