"""What people write around a model. Nothing here knows of flashpipe.

Each idiom is a script. It takes a `Script`, and returns what a process has seen, to be compared with DDP's.
"""

import contextlib
import copy
import gc
import shutil
import weakref

import accelerate
import datasets
import peft
import torch
import torch.distributed as dist
import transformers
import trl
from safetensors.torch import load_file, save_file
from torch import nn
from transformers import AutoModelForCausalLM, AutoTokenizer

from tests.tiny import tiny_config

IDIOMS = {}
PROMPT = torch.tensor([[1, 9, 12]])


def idiom(function):
    IDIOMS[function.__name__] = function
    return function


class Script:
    def __init__(self, source, folder):
        self.source, self.folder = source, folder
        self.accelerator = accelerate.Accelerator(cpu=True)
        self.rank, self.is_first = self.accelerator.process_index, self.accelerator.is_main_process
        transformers.set_seed(0)
        ids = torch.randint(3, 100, (4 * self.accelerator.num_processes, 9), generator=torch.Generator().manual_seed(1))
        self.rows = [{"input_ids": row, "labels": row} for row in ids]
        self.batch = {"input_ids": ids[self.rank :: 4], "labels": ids[self.rank :: 4]}

    def load(self, **options):
        return AutoModelForCausalLM.from_pretrained(self.source, **options)

    def with_lora(self, model=None, **fields):
        fields = {"r": 2, "lora_alpha": 1, "target_modules": "all-linear", "init_lora_weights": False} | fields
        return peft.get_peft_model(model or self.load(), peft.LoraConfig(task_type="CAUSAL_LM", **fields))

    def train(self, model, optimizer=None, **options):
        optimizer = optimizer or torch.optim.SGD(trained(model).values(), lr=0.1)
        loader = torch.utils.data.DataLoader(self.rows, batch_size=2)
        self.wrapped = None  # DDP's hooks leave with its wrapper
        self.accelerator.free_memory()
        self.wrapped, self.optimizer, self.loader = self.accelerator.prepare(model, optimizer, loader)
        return self.train_on(**options)

    def train_on(self, loss=lambda outputs: outputs.loss, before=None, after=None):
        """Two updates. `before` and `after` run on either side of each, and what they return is kept."""
        self.wrapped.train()
        seen = []
        for batch in self.loader:
            self.accelerator.backward(value := loss(self.wrapped(**batch)))
            seen += [value.item(), before and before()]
            self.optimizer.step()
            seen.append(after and after())
            self.optimizer.zero_grad()
        return seen

    def trainer(self, model, kind=None, callbacks=None, keywords=(), **fields):
        usual = {"per_device_train_batch_size": 2, "num_train_epochs": 1, "learning_rate": 0.1, "optim": "sgd"}
        quiet = {"save_strategy": "no", "use_cpu": True, "disable_tqdm": True, "logging_steps": 1}
        is_seq2seq = kind is transformers.Seq2SeqTrainer
        arguments = transformers.Seq2SeqTrainingArguments if is_seq2seq else transformers.TrainingArguments
        args = arguments(self.folder / "trainer", **usual | quiet | fields)
        data = {"train_dataset": self.rows, "eval_dataset": self.rows[:4]}
        return (kind or transformers.Trainer)(model, args, callbacks=callbacks, **data | dict(keywords))

    def saved(self, name):
        dist.barrier()
        return {
            key: values
            for file in (self.folder / name).glob("*.safetensors")
            for key, values in load_file(file).items()
        }


def trained(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def adam(model):
    return torch.optim.AdamW(trained(model).values(), lr=1e-2, eps=1e-3)


def losses(trainer):
    return [
        [entry[key] for key in ("loss", "grad_norm", "eval_loss") if key in entry]
        for entry in trainer.state.log_history
    ]


# Reading


@idiom
def count_and_list_parameters(script):
    model = script.with_lora()
    script.train(model)
    listed = [(name, tuple(p.shape), str(p.dtype), p.requires_grad) for name, p in script.wrapped.named_parameters()]
    return listed, model.get_nb_trainable_parameters(), model.num_parameters(), model.get_memory_footprint()


@idiom
def print_and_convert_a_weight(script):
    script.train(model := script.load())
    weight = model.model.layers[-1].mlp.up_proj.weight
    values = weight.detach()
    return (
        repr(weight)[:25],
        f"{values[0, 0]:.3f}",
        values.cpu().numpy()[3].tolist(),
        values.T[2:4].tolist(),
        weight.std(),
    )


@idiom
def log_gradients_on_the_first_process_after_the_update(script):
    model = script.load()
    return script.train(model, after=lambda: script.is_first and [p.grad.norm() for p in model.parameters()])


@idiom
def multiply_by_a_weight_into_a_given_tensor(script):
    script.train(model := script.load())
    products = [torch.zeros(1, 64), torch.zeros(1, 64)]
    for layer, product in zip(model.model.layers[::4], products, strict=True):
        torch.mm(torch.ones(1, 64), layer.mlp.up_proj.weight.detach().T, out=product)
    return products


@idiom
def go_on_from_a_call_s_cache(script):
    script.train(model := script.load())
    with torch.no_grad():
        first = model(PROMPT)
        name = next(name for name, value in first.items() if isinstance(value, transformers.Cache))
        return model(PROMPT[:, :1], **{name: copy.deepcopy(first[name])}).logits


@idiom
def penalise_the_gradient_of_a_loss_on_logits(script):
    wrapped = script.accelerator.prepare(model := script.load(attn_implementation="eager"))
    weights = [model.model.layers[0].mlp.up_proj.weight, model.model.norm.weight]
    loss = wrapped(script.batch["input_ids"]).logits.square().mean()
    gradients = torch.autograd.grad(loss, weights, create_graph=True)
    (loss + sum(gradient.square().sum() for gradient in gradients)).backward()
    return gradients, [parameter.grad for parameter in model.parameters()]


@idiom
def keep_each_step_s_gradients(script):
    model = script.load()
    return script.train(model, before=lambda: [p.grad for p in model.parameters()][::9])


@idiom
def keep_copies_and_aliases_of_the_weights(script):
    model = script.load()
    aliases, moved = model.state_dict(), {name: p.detach().to(torch.float64) for name, p in model.named_parameters()}
    copies = script.train(model, after=lambda: copy.deepcopy(model.state_dict()))
    return aliases, moved, copies


@idiom
def read_before_and_after_a_write(script):
    script.train(model := script.load())
    seen = []
    for parameter in model.parameters():
        seen.append(parameter.sum().item())
        parameter.data.mul_(0.5)
        parameter.data[..., :2] += 1
        seen.append(parameter.sum().item())
    return seen, script.train(model), model.state_dict()


@idiom
def flatten_all_weights(script):
    script.train(model := script.load())
    nn.utils.vector_to_parameters(nn.utils.parameters_to_vector(model.parameters()) * 0.9, model.parameters())
    return script.train(model), model.state_dict()


@idiom
def copy_the_trained_model(script):
    script.train(model := script.load())
    earlier = copy.deepcopy(model)
    script.train(model)
    with torch.no_grad():
        return earlier(**script.batch).loss, model(**script.batch).loss


@idiom
def give_a_weight_to_another_module(script):
    script.train(model := script.load())
    head = nn.Linear(64, 104, bias=False)
    head.weight.data = model.lm_head.weight.data
    return head(torch.ones(64))


# Writing


@idiom
def update_by_hand(script):
    model = script.accelerator.prepare(script.load())
    for _ in range(2):
        model(**script.batch).loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        model.zero_grad(set_to_none=False)
    return model.state_dict()


@idiom
def evaluate_an_average_and_swap_back(script):
    model = script.load()
    average = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    def evaluate():
        kept = {name: parameter.data for name, parameter in model.named_parameters()}
        for name, parameter in model.named_parameters():
            parameter.data = average[name].lerp_(parameter.detach(), 0.3)
        with torch.no_grad():
            loss = model(**script.batch).loss
        for name, parameter in model.named_parameters():
            parameter.data = kept[name]
        return loss

    return script.train(model, after=evaluate), model.state_dict(), average


@idiom
def try_other_weights_on_the_first_process(script):
    model = script.load()

    def evaluate():
        if script.is_first:
            kept = copy.deepcopy(model.state_dict())
            model.load_state_dict({name: values * 0.5 for name, values in kept.items()})
            with torch.no_grad():
                loss = model(**script.batch).loss
            model.load_state_dict(kept)
            return loss

    return script.train(model, after=evaluate), model.state_dict()


@idiom
def torch_s_own_average(script):
    model = script.load()
    average = torch.optim.swa_utils.AveragedModel(model, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.6))
    script.train(model, after=lambda: average.update_parameters(model))
    return average.state_dict()


@idiom
def initialise_differently_on_each_process(script):
    torch.manual_seed(script.rank)
    model = script.with_lora()
    nn.init.normal_(model.base_model.model.model.norm.weight)
    return script.train(model), model.state_dict()


@idiom
def load_on_the_first_process_and_broadcast(script):
    script.train(model := script.load())
    if script.is_first:
        model.load_state_dict(script.load().state_dict())
    for parameter in model.parameters():
        dist.broadcast(parameter.data, 0)
    return script.train(model), model.state_dict()


@idiom
def build_from_a_config(script):
    model = AutoModelForCausalLM.from_config(tiny_config(tie_word_embeddings=True))
    return script.train(model, adam(model)), model.state_dict()


@idiom
def resize_between_two_trainings(script):
    script.train(model := script.load())
    model.resize_token_embeddings(110)
    return script.train(copy.deepcopy(model)), model.state_dict()


@idiom
def add_adapters_after_generating(script):
    model = script.load()
    before = model.generate(PROMPT, max_new_tokens=3)
    model.resize_token_embeddings(112)
    adapted = script.with_lora(model, modules_to_save=["norm"])
    return before, script.train(adapted), adapted.state_dict()


@idiom
def keep_every_other_layer(script):
    model = script.load(use_cache=False)
    model.model.layers = nn.ModuleList(model.model.layers[::2])
    model.config.num_hidden_layers = 3
    return script.train(model), model.state_dict()


@idiom
def cast_after_training(script):
    script.train(model := script.load())
    model.to(torch.bfloat16).save_pretrained(script.folder / "half")
    return {name: (str(values.dtype), values.float().mean()) for name, values in script.saved("half").items()}


@idiom
def delete_the_checkpoint_after_loading(script):
    own = shutil.copytree(script.source, script.folder / f"copy-{script.rank}")
    model = AutoModelForCausalLM.from_pretrained(own)
    shutil.rmtree(own)
    return script.train(model)


@idiom
def load_pickled_weights(script):
    own = shutil.copytree(script.source, script.folder / f"copy-{script.rank}")
    torch.save(load_file(own / "model.safetensors"), own / "pytorch_model.bin")
    (own / "model.safetensors").unlink()
    return script.train(AutoModelForCausalLM.from_pretrained(own))


@idiom
def load_in_turns_with_a_layer_more(script):
    with script.accelerator.main_process_first():
        model = script.load(num_hidden_layers=6)
    return script.train(model)


@idiom
def train_experts(script):
    if script.is_first:
        AutoModelForCausalLM.from_config(tiny_config("mixtral", num_local_experts=3)).save_pretrained(
            script.folder / "a"
        )
    dist.barrier()
    script.train(model := AutoModelForCausalLM.from_pretrained(script.folder / "a"))
    model.save_pretrained(script.folder / "b")
    return script.saved("b"), model.generate(PROMPT, max_new_tokens=2)


# Gradients and optimizers


@idiom
def clip_in_several_ways(script):
    model = script.load()

    def clip():
        nn.utils.clip_grad_value_(model.parameters(), 0.05)
        some = nn.utils.clip_grad_norm_(model.model.layers[-1].parameters(), 0.1, norm_type=torch.inf)
        total = nn.utils.get_total_norm([p.grad for p in model.parameters()])
        return some, total, script.accelerator.clip_grad_norm_(model.parameters(), 0.5)

    return script.train(model, before=clip), model.state_dict()


@idiom
def mask_and_drop_gradients(script):
    model = script.load()

    def change():
        model.get_input_embeddings().weight.grad[:50] = 0
        model.model.norm.weight.grad = None
        model.model.layers[0].input_layernorm.weight.grad = torch.ones(64)

    return script.train(model, before=change), model.state_dict()


@idiom
def clamp_gradients_in_a_hook(script):
    model = script.load()
    for parameter in model.model.layers[3].parameters():
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return script.train(model), model.state_dict()


@idiom
def penalise_the_distance_from_the_start(script):
    model = script.with_lora()
    start = {name: parameter.detach().clone() for name, parameter in trained(model).items()}

    def loss(outputs):
        return outputs.loss + (1 + script.rank) * sum((p - start[n]).square().sum() for n, p in trained(model).items())

    return script.train(model, loss=loss), model.state_dict()


@idiom
def accumulate_with_and_without_sync(script):
    model = script.accelerator.prepare(script.load())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)  # which is never prepared
    with model.no_sync():
        (model(**script.batch).loss + model.module.model.norm.weight.sum() * script.rank).backward()
    model(input_ids=PROMPT + script.rank, labels=PROMPT).loss.backward()
    model(**script.batch).loss.backward()
    optimizer.step()
    return model.state_dict()


@idiom
def take_gradients_on_the_first_process_alone(script):
    script.train(model := script.load())
    if script.is_first:
        return torch.autograd.grad(model(**script.batch).loss, list(model.parameters()))


@idiom
def read_and_change_the_optimizer_s_state(script):
    script.train(model := script.load(), optimizer := adam(model))
    seen = copy.deepcopy(optimizer.state_dict())
    for state in optimizer.state.values():
        state["exp_avg"].zero_()
    del optimizer.state[model.model.norm.weight]
    optimizer.param_groups[0]["lr"] /= 2
    script.train(model, optimizer)
    return seen["state"], seen["param_groups"][0]["params"], optimizer.state_dict()["state"], model.state_dict()


@idiom
def resume_from_one_file(script):
    script.train(model := script.load(), optimizer := adam(model))
    if script.is_first:
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict()}, script.folder / "all.pt")
    dist.barrier()
    saved, model = torch.load(script.folder / "all.pt"), script.load()
    model.load_state_dict(saved["model"])
    (optimizer := adam(model)).load_state_dict(saved["optimizer"])
    return script.train(model, optimizer), model.state_dict()


@idiom
def save_and_load_accelerate_s_state(script):
    script.train(model := script.load(), adam(model))
    script.accelerator.save_state(script.folder / "state")
    dist.barrier()
    before, later = copy.deepcopy(model.state_dict()), script.train_on()
    script.accelerator.load_state(script.folder / "state")
    return before, later, copy.deepcopy(model.state_dict()), script.train_on()


@idiom
def save_accelerate_s_state_on_the_first_process(script):
    script.train(model := script.load(), adam(model))
    if script.is_first:
        script.accelerator.save_state(script.folder / "state")
    return script.saved("state")


class SharedStepSize(torch.optim.Optimizer):
    """As in Prodigy, each weight's update depends on all the gradients."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.3})

    @torch.no_grad()
    def step(self, closure=None):
        [group] = self.param_groups
        moving = [parameter for parameter in group["params"] if parameter.grad is not None]
        group["size"] = group["lr"] / sum(parameter.grad.square().sum().item() for parameter in moving) ** 0.5
        for parameter in moving:
            momentum = self.state[parameter].setdefault("momentum", torch.zeros_like(parameter))
            parameter.sub_(momentum.lerp_(parameter.grad, 0.5), alpha=group["size"])


@idiom
def share_one_step_size(script):
    model = script.load()
    return script.train(model, SharedStepSize(model.parameters())), model.state_dict()


class KeepsItsOwnTable(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1})
        self.sums = {}

    @torch.no_grad()
    def step(self, closure=None):
        [group] = self.param_groups
        for parameter in (parameter for parameter in group["params"] if parameter.grad is not None):
            self.sums[parameter] = self.sums.get(parameter, 0) + parameter.grad
            parameter.sub_(self.sums[parameter], alpha=group["lr"])


@idiom
def keep_state_outside_the_optimizer_s_state(script):
    optimizer = KeepsItsOwnTable((model := script.load()).parameters())
    return script.train(model, optimizer), list(optimizer.sums.values())


@idiom
def switch_a_schedule_free_optimizer(script):
    import schedulefree

    model = script.load()
    (optimizer := schedulefree.SGDScheduleFree(model.parameters(), lr=0.1)).train()
    script.train(model, optimizer)
    optimizer.eval()
    return model.state_dict()


@idiom
def wrap_with_torch_s_own_ddp(script):
    model = nn.parallel.DistributedDataParallel(script.load(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(2):
        optimizer.zero_grad()
        model(**script.batch)["loss"].backward()
        optimizer.step(lambda: None)
    return model.state_dict()


# Calls


@idiom
def compute_the_loss_from_logits(script):
    model = script.load()
    return script.train(model, loss=lambda out: out.loss + out.logits.logsumexp(-1).square().mean()), model.state_dict()


@idiom
def unpack_the_outputs(script):
    script.train(model := script.load())
    with torch.inference_mode():
        loss, logits = model(**script.batch)[:2]
        outputs = model(**script.batch, output_hidden_states=True, use_cache=False)
        return loss, logits, list(model(**script.batch).keys()), outputs.hidden_states, model.model(PROMPT)[0]


@idiom
def train_on_padding_and_on_embeddings(script):
    model = script.accelerator.prepare(script.load())
    mask = (torch.arange(9) < 6 + script.rank).long().expand_as(script.batch["labels"])
    model(**script.batch, attention_mask=mask).loss.backward()
    model(inputs_embeds=model.module.get_input_embeddings()(PROMPT), labels=PROMPT).loss.backward()
    return [parameter.grad for parameter in model.parameters()]


@idiom
def collect_activations_in_a_hook(script):
    model, seen = script.load(), []
    script.train(model)
    with model.model.layers[0].mlp.register_forward_hook(lambda _, __, output: seen.append(output.detach())):
        script.train(model)
    return seen, script.train(model)


@idiom
def evaluate_unequal_numbers_of_batches(script):
    script.train(model := script.load())
    with torch.no_grad():
        total = sum(model(input_ids=PROMPT + row, labels=PROMPT).loss for row in range(1 + 2 * script.rank))
    return script.accelerator.gather(total)


@idiom
def sample_with_a_seed_for_each_process(script):
    script.train(model := script.with_lora())
    torch.manual_seed(script.rank)
    samples = model.eval().generate(input_ids=PROMPT, max_new_tokens=4 + script.rank, do_sample=True)
    with model.disable_adapter():
        return samples, script.is_first and model.generate(input_ids=PROMPT, max_new_tokens=3, num_beams=2)


@idiom
def generate_in_many_ways(script):
    script.train(model := script.with_lora())
    torch.manual_seed(script.rank)
    ids = torch.tensor([[0, 0, 5, 9, 14], [7, 30, 8, 21, 11]])[script.rank % 2 :]
    prompts = {"input_ids": ids, "attention_mask": (ids > 0).long(), "pad_token_id": 0, "max_new_tokens": 3}
    scores = []

    def without_adapters(tokens, logits):
        with model.disable_adapter():
            scores.append(logits - model(tokens).logits[:, -1])
        return scores[-1]

    ways = [
        {"max_new_tokens": 2 + script.rank, "do_sample": True, "num_return_sequences": 2},
        {"num_beams": 1 + script.rank % 2},
        {"logits_processor": [without_adapters]},
        {"guidance_scale": 2.0},
        {"use_cache": script.is_first},
        {"cache_implementation": "static"},
    ]
    found = [model.eval().generate(**prompts | way) for way in ways]
    whole = model.generate(**prompts, return_dict_in_generate=True)
    model.generate(**prompts, past_key_values=(cache := transformers.DynamicCache()))
    with contextlib.suppress(ValueError):
        model.generate(**prompts, **{"temperatur": 1} if script.is_first else {})
    with model.disable_adapter():
        found.append(model.generate(**prompts))
    found.append(model.generate(input_ids=PROMPT, max_new_tokens=4, prompt_lookup_num_tokens=2))
    return found, scores, whole.past_key_values.layers[-1].keys, cache.layers[-1].keys


@idiom
def distil_from_a_teacher(script):
    teacher, model = script.load().requires_grad_(False), script.accelerator.prepare(script.with_lora())
    ids = script.batch["input_ids"]
    nn.functional.mse_loss(model(ids).logits, teacher(ids).logits).backward()
    return [parameter.grad for parameter in trained(model).values()]


class WithValueHead(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model, self.value = model, nn.Linear(64, 1)

    def forward(self, **batch):
        outputs = self.model(**batch, output_hidden_states=True)
        return outputs.loss + self.value(outputs.hidden_states[-1]).square().mean()


@idiom
def wrap_the_model_in_a_module(script):
    model = WithValueHead(script.load())
    return script.train(model, adam(model), loss=lambda loss: loss), model.state_dict()


class Scaled(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, **batch):
        return self.model(**batch).loss / 2


@idiom
def wrap_the_model_s_loss_in_a_module(script):
    model = Scaled(script.load())
    return script.train(model, loss=lambda loss: loss), model.state_dict()


# Saving


@idiom
def save_adapters_in_every_way(script):
    script.train(model := script.with_lora(modules_to_save=["norm"]))
    if script.is_first:
        save_file(peft.get_peft_model_state_dict(model), script.folder / "adapter.safetensors")
        model.save_pretrained(script.folder / "selected", selected_adapters=["default"])
        model.save_pretrained(
            script.folder / "copies", state_dict={n: p.detach() * 2 for n, p in trained(model).items()}
        )
    model.save_pretrained(script.folder / "usual")
    saved = [script.saved(name) for name in (".", "selected", "copies", "usual")]
    return saved, (script.folder / "usual/README.md").exists()


@idiom
def merge_on_the_first_process(script):
    script.train(model := script.with_lora(use_dora=True))
    if script.is_first:
        model.merge_and_unload().save_pretrained(script.folder / "merged", max_shard_size="100KB")
    return script.saved("merged")


@idiom
def merge_and_train_on(script):
    script.train(model := script.with_lora())
    model = script.with_lora(model.merge_and_unload(), target_modules=["v_proj"])
    return script.train(model), model.state_dict()


@idiom
def pickle_the_model(script):
    script.train(model := script.load())
    torch.save(model, script.folder / f"{script.rank}.pt")
    return torch.load(script.folder / f"{script.rank}.pt", weights_only=False)(**script.batch).loss


@idiom
def save_through_the_accelerator_and_load_again(script):
    script.train(model := script.load())
    script.accelerator.save_model(script.wrapped, script.folder / "plain")
    model.save_pretrained(script.folder / "variant", variant="ours")
    model.save_pretrained(script.folder / "model", state_dict=script.accelerator.get_state_dict(script.wrapped))
    saved = [script.saved(name) for name in ("plain", "variant", "model")]
    again = script.is_first and AutoModelForCausalLM.from_pretrained(script.folder / "model")
    return saved, again and again.generate(PROMPT, max_new_tokens=3)


@idiom
def use_transformers_own_adapters(script):
    model = script.load()
    model.add_adapter(peft.LoraConfig(r=2, init_lora_weights=False))
    script.train(model)
    model.save_pretrained(script.folder / "adapter")
    saved, again = script.saved("adapter"), script.load()
    again.load_adapter(str(script.folder / "adapter"), is_trainable=True)
    return saved, script.train(again), AutoModelForCausalLM.from_pretrained(script.folder / "adapter")(PROMPT).logits


@idiom
def train_and_merge_4_bit_weights(script):
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_use_double_quant=True)
    model = peft.prepare_model_for_kbit_training(script.load(quantization_config=settings, device_map="cpu"))
    seen = script.train(model := script.with_lora(model))
    logits, state = model(PROMPT).logits, copy.deepcopy(model.state_dict())
    model.merge_and_unload().save_pretrained(script.folder / "merged")
    scales = {name: values.shape for name, values in script.saved("merged").items() if "quant_state" not in name}
    again = script.with_lora(AutoModelForCausalLM.from_pretrained(script.folder / "merged", device_map="cpu"))
    return seen, logits, state, scales, len(script.train(again))


@idiom
def train_and_merge_8_bit_weights(script):
    settings = transformers.BitsAndBytesConfig(load_in_8bit=True)
    model = peft.prepare_model_for_kbit_training(script.load(quantization_config=settings, device_map="cpu"))
    seen = script.train(model := script.with_lora(model))
    logits, state = model(PROMPT).logits, copy.deepcopy(model.state_dict())
    alone = script.is_first and model(PROMPT).logits
    model.merge_and_unload().save_pretrained(script.folder / "merged")
    shapes = {name: values.shape for name, values in script.saved("merged").items()}
    again = script.with_lora(AutoModelForCausalLM.from_pretrained(script.folder / "merged", device_map="cpu"))
    return seen, logits, alone, state, shapes, len(script.train(again))


@idiom
def drop_the_model(script):
    script.train(model := script.load(), adam(model))
    reference = weakref.ref(model)
    del model, script.wrapped, script.optimizer
    script.accelerator.free_memory()
    gc.collect()
    return reference() is None


# Trainers


@idiom
def resume_a_trainer_and_load_its_best_model(script):
    fields = {"optim": "adamw_torch", "adam_epsilon": 1e-3, "learning_rate": 1e-2, "num_train_epochs": 2}
    fields |= {"save_strategy": "steps", "eval_strategy": "steps", "save_steps": 1, "eval_steps": 1}
    script.trainer(script.load(), **fields).train()
    dist.barrier()
    trainer = script.trainer(model := script.load(), **fields, load_best_model_at_end=True, greater_is_better=True)
    trainer.train(str(script.folder / "trainer/checkpoint-2"))
    return losses(trainer), model.state_dict(), trainer.optimizer.state_dict()["state"]


@idiom
def change_the_model_after_the_trainer_is_built(script):
    trainer = script.trainer(model := script.load(), gradient_checkpointing=True, gradient_accumulation_steps=2)
    with torch.no_grad():
        before = model(**script.batch).loss
    model.model.layers[:3].requires_grad_(False)
    model.lm_head.weight.data *= 2
    trainer.train()
    return before, losses(trainer), model.state_dict()


@idiom
def predict_with_a_loss_on_logits(script):
    class Focused(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            labels, outputs = inputs.pop("labels"), model(**inputs)
            loss = nn.functional.cross_entropy(outputs.logits[:, -2], labels[:, -1])
            return (loss, outputs) if return_outputs else loss

    trainer = script.trainer(
        script.load(), Focused, keywords={"preprocess_logits_for_metrics": lambda x, _: x.amax(-1)}
    )
    trainer.train()
    return losses(trainer), torch.tensor(trainer.predict(script.rows[:4]).predictions)


@idiom
def smooth_labels_under_a_hook(script):
    model = script.load()
    model.model.layers[2].register_forward_hook(lambda _, __, output: output / 2)
    trainer = script.trainer(model, label_smoothing_factor=0.1, eval_strategy="epoch")
    trainer.train()
    return losses(trainer)


@idiom
def generate_in_a_seq2seq_trainer(script):
    trainer = script.trainer(script.load(), transformers.Seq2SeqTrainer, predict_with_generate=True)
    trainer.model.config.pad_token_id = trainer.model.generation_config.pad_token_id = 0
    trainer.train()
    trainer.save_model(script.folder / "model")
    return (
        losses(trainer),
        torch.tensor(trainer.predict(script.rows[:4], max_length=12).predictions),
        script.saved("model"),
    )


@idiom
def save_in_a_subclass_s_own_way(script):
    class OnlyNorms(transformers.Trainer):
        def _save(self, output_dir=None, state_dict=None):
            if self.args.should_save:
                super()._save(output_dir, {n: p for n, p in self.model.state_dict().items() if "norm" in n})

    trainer = script.trainer(script.load(), OnlyNorms)
    trainer.train()
    trainer.save_model(script.folder / "model")
    return script.saved("model")


@idiom
def train_a_classifier(script):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(script.source, pad_token_id=0)
    rows = [{"input_ids": row["input_ids"], "labels": index % 2} for index, row in enumerate(script.rows)]
    trainer = script.trainer(model, keywords={"train_dataset": rows})
    trainer.train()
    trainer.save_model(script.folder / "model")
    return losses(trainer), script.saved("model")


def trl_s_run(script, trainer, config, rows, **fields):
    quiet = {"use_cpu": True, "bf16": False, "save_strategy": "no", "logging_steps": 1, "disable_tqdm": True}
    args = config(
        script.folder, max_steps=2, per_device_train_batch_size=2, optim="sgd", learning_rate=0.1, **quiet | fields
    )
    tokenizer = AutoTokenizer.from_pretrained(script.source)
    trainer = trainer(
        str(script.source), args=args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer
    )
    trainer.train()
    return losses(trainer), trainer.model.state_dict()


PAIRS = [{"prompt": f"ask {row}", "chosen": " yes" * (1 + row % 2), "rejected": " no"} for row in range(16)]


@idiom
def supervise_with_trl(script):
    return trl_s_run(script, trl.SFTTrainer, trl.SFTConfig, [{"text": "ask " * (1 + row % 3)} for row in range(16)])


@idiom
def prefer_with_trl(script):
    return trl_s_run(script, trl.DPOTrainer, trl.DPOConfig, PAIRS)


@idiom
def override_dpo_s_loss(script):
    class Halved(trl.DPOTrainer):
        def _compute_loss(self, *args, **kwargs):
            return super()._compute_loss(*args, **kwargs) / 2

    return trl_s_run(script, Halved, trl.DPOConfig, PAIRS)


@idiom
def use_another_of_trl_s_trainers(script):
    rows = [{"prompt": f"ask {row}", "completion": " yes" * (1 + row % 3), "label": row % 3 > 0} for row in range(16)]
    return trl_s_run(script, trl.KTOTrainer, trl.KTOConfig, rows)
