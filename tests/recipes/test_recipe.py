from pathlib import Path

import pytest

from benchmarks import shape_pictures
from hf_flashpipe import FlashPipeError, FlashPipePlugin
from hf_flashpipe.commands.launch import default_processes
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.recipes.recipe import Recipe
from tests.data.marked import chat, write_jsonl
from tests.recipes.runs import recipe_in

RECIPE = """
model: some/model
data: {train: train.jsonl}
flashpipe: {num_stages: 2}
training: {output_dir: out, learning_rate: 1e-4, eval_strategy: no}
"""


@pytest.fixture
def recipe(tmp_path):
    (tmp_path / "recipe.yaml").write_text(RECIPE)
    return tmp_path / "recipe.yaml"


def test_values_are_read_as_people_mean_them(recipe):
    read = Recipe.from_file(recipe, ["training.max_steps=4", "flashpipe.partition=[2, 3]", "data.separator=' = '"])
    assert read.training == {"output_dir": "out", "learning_rate": 1e-4, "eval_strategy": "no", "max_steps": 4}
    assert read.flashpipe == FlashPipePlugin(num_stages=2, partition=[2, 3]) and read.data.separator == " = "


def test_an_empty_lora_section_means_its_defaults_and_only_null_means_none(recipe):
    assert Recipe.from_file(recipe, ["lora="]).kind == "adapter"
    recipe.write_text(RECIPE + "lora:\n")
    assert (Recipe.from_file(recipe).kind, Recipe.from_file(recipe, ["lora=null"]).kind) == ("adapter", "full")


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("modle=x", r"Unknown key modle\. Did you mean model\?"),
        ("data.colour=x", r"Unknown key data\.colour.*max_length"),
        ("flashpipe.num_stage=2", r"Did you mean flashpipe\.num_stages\?"),
        ("training.max_step=2", r"Did you mean training\.max_steps\?"),
        ("training.max_steps=many", "training.max_steps is 'many'. It must be a whole number"),
        ("training.bf16=maybe", "true or false"),
        ("training.eval_strategy=epoch", "data.eval is not set"),
        ("training.output_dir=", "training.output_dir"),
        ("data=train.jsonl", "data is .* It must be `key: value` pairs"),
        ("data.max_length=0", "at least 2"),
        ("max_steps", "key=value"),
        ("lora.lora_r=8", r"Did you mean lora\.r\?"),
        ("training.max_length=8", r"Did you mean data\.max_length\?"),
        ("lora.r='16'", r"lora\.r is '16'"),
        ("lora.use_dora='no'", "true or false"),
        ("lora.modules_to_save=lm_head", "a list of names"),
        ("training.lr_scheduler_type=cosin", "one of: linear, cosine"),
        ("training.learning_rate=-1", "0 or more"),
        ("training.label_names=3", "a list"),
        ("training.report_to=wandbb", "Use none, or"),
        ("training.hub_model_id=a/b", "not training.push_to_hub"),
        ("lora.init_lora_weights=eva", r"lora\.init_lora_weights is 'eva'"),
        ("lora.layer_replication=[[0, 1]]", r"lora\.layer_replication is set, but a recipe can't honour it"),
        ("overwrite=please", "true or false"),
        ("flashpipe.num_stages=0", "positive whole number"),
        ("flashpipe.num_microbatches=true", "positive whole number"),
        ("flashpipe.schedule=zero-bubble", "one of: 1f1b, naive, gpipe, interleaved, zero_bubble, "),
        ("flashpipe.recompute=all", "one of: auto, none, selective, layer, stage"),
        ("flashpipe.vertical_sync=true", "Set flashpipe.schedule to pipedream"),
        ("flashpipe.num_chunks=3", "Set flashpipe.schedule to interleaved"),
        ("flashpipe.replicas=[2, 1, 1]", "one number for each of the 2 stages"),
        ("flashpipe.partition=[3, 0]", "each at least 0.5"),
    ],
)
def test_a_bad_setting_is_named(override, message, recipe):
    with pytest.raises(FlashPipeError, match=message):
        Recipe.from_file(recipe, [override])


@pytest.mark.parametrize(
    ("text", "message"), [(RECIPE + "model: other", "key model twice"), ("a: [", "not valid YAML"), ("- a", "pairs")]
)
def test_a_malformed_file_is_named(text, message, recipe):
    recipe.write_text(text)
    with pytest.raises(FlashPipeError, match=message):
        Recipe.from_file(recipe)


def test_all_mistakes_are_reported_at_once(recipe):
    keys = "modle", "data.max_length", "data.seed", "lora.r", "lora.rnk", "objective.beta", "training.max_steps"
    keys += "training.learning_rate", "flashpipe.schedule", "flashpipe.num_stage", "overwrite"
    with pytest.raises(FlashPipeError) as caught:
        Recipe.from_file(recipe, ["objective.name=dpo", "model=", *(f"{key}=bad" for key in keys)])
    title, *lines = str(caught.value).splitlines()
    assert title == "There are 12 mistakes." and all(any(key in line for line in lines) for key in keys)


@pytest.mark.parametrize("value", ["no", "'no'", "none", "null", "false"])
def test_report_to_no_means_none(value, recipe):
    assert Recipe.from_file(recipe, [f"training.report_to={value}"]).training_arguments().report_to == []


def test_a_tilde_is_the_home_folder_in_every_path(recipe, checkpoints, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "base").symlink_to(checkpoints[True])
    (tmp_path / "chat.jinja").write_text("{% for turn in messages %}{{ turn.content }}</s>{% endfor %}")
    write_jsonl(tmp_path, chat("Q", "A"))
    paths = "model=~/base", "data={train: ~/rows.jsonl, chat_template: ~/chat.jinja}", "flashpipe.partition=~/plan"
    read = Recipe.from_file("~/recipe.yaml", [*paths, "training={output_dir: ~/a, resume_from_checkpoint: ~/b}"])
    assert read.load_data(Pretrained(read.model))[0].template == "the chat template of chat.jinja"
    assert read.training == {"output_dir": f"{tmp_path}/a", "resume_from_checkpoint": f"{tmp_path}/b"}
    assert Recipe.from_file(recipe, ["lora.adapter=~/c"]).lora.adapter.name == f"{tmp_path}/c"
    with pytest.raises(FlashPipeError, match=f'partition is "{tmp_path}/plan"'):
        Settings.resolve(read.flashpipe, 2)


def test_a_script_finds_the_plugin_through_the_environment(recipe, monkeypatch):
    assert FlashPipePlugin.or_default(None) == FlashPipePlugin()
    monkeypatch.setenv("FLASHPIPE_CONFIG", str(recipe))
    assert FlashPipePlugin.or_default(None) == FlashPipePlugin.from_yaml(recipe) == FlashPipePlugin(num_stages=2)


@pytest.mark.parametrize(
    ("fields", "processes"),
    [
        ({"num_stages": 3}, 3),
        ({"replicas": [3, 1]}, 4),
        ({"partition": [2, 2, 1]}, 3),
        ({"partition": [2, 1, 1, 1, 1, 1], "schedule": "interleaved"}, 3),
    ],
)
def test_a_launch_starts_the_processes_that_the_recipe_needs(fields, processes):
    assert default_processes(FlashPipePlugin(**fields)) == processes


def test_the_shipped_recipes_are_valid(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shape_pictures.draw(Path("shapes"))  # which one recipe's prompts show
    recipes = [
        path for path in (Path(__file__).parents[2] / "configs").glob("*.yaml") if path.name != "accelerate.yaml"
    ]
    assert recipes and all(Recipe.from_file(path).model for path in recipes)


@pytest.mark.parametrize(
    ("installed", "overrides", "expected"),
    [
        (True, [], True),
        (False, [], False),
        (True, ["training.use_liger_kernel=false"], False),
        (True, ["training.use_cpu=true"], False),
    ],
)
def test_on_a_gpu_a_recipe_uses_liger_where_it_is_installed(installed, overrides, expected, monkeypatch, tmp_path):
    recipe = recipe_in(tmp_path, "model", *overrides)
    monkeypatch.setattr("torch.cuda.is_available", lambda: True)
    monkeypatch.setattr("hf_flashpipe.models.layer_kernels.liger.is_liger_kernel_available", lambda: installed)
    monkeypatch.setattr("hf_flashpipe.models.layer_kernels.liger.choose_backend", lambda *_: "triton")
    monkeypatch.setattr("hf_flashpipe.recipes.recipe.TrainingArguments", dict)
    assert recipe.training_arguments().get("use_liger_kernel", False) == expected


@pytest.mark.parametrize(
    ("cards", "overrides", "expected"),
    [
        ([(8, 0), (9, 0)], [], True),
        ([(8, 0), (7, 5)], [], False),
        ([(9, 0)], ["training.bf16=false"], False),
        ([(9, 0)], ["training.use_cpu=true"], False),
        ([], [], False),
    ],
)
def test_on_cards_with_bf16_a_recipe_uses_it_unless_told_otherwise(cards, overrides, expected, monkeypatch, tmp_path):
    recipe = recipe_in(tmp_path, "model", *overrides)
    monkeypatch.setattr("torch.cuda.is_available", lambda: bool(cards))
    monkeypatch.setattr("torch.cuda.device_count", lambda: len(cards))
    monkeypatch.setattr("torch.cuda.get_device_capability", cards.__getitem__)
    monkeypatch.setattr("hf_flashpipe.recipes.recipe.liger_can_run", lambda _: False)
    monkeypatch.setattr("hf_flashpipe.recipes.recipe.TrainingArguments", dict)
    assert recipe.training_arguments().get("bf16", False) == expected


def test_a_training_key_that_takes_a_list_is_given_one(recipe):
    assert Recipe.from_file(recipe, ["training.include_for_metrics=[loss]"]).training["include_for_metrics"] == ["loss"]
