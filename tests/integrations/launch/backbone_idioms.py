"""Scripts that compute their own loss, or generate. Each must run on the stages, and none knows of flashpipe."""

import peft
import torch
import transformers
from torch import nn
from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTokenClassification

from tests.integrations.launch.idioms import adam, losses, trained
from tests.tiny import tiny_model

BACKBONE_IDIOMS = {}


def idiom(function):
    BACKBONE_IDIOMS[function.__name__] = function
    return function


def own_rows(script, step=0):
    """Each process has other rows, of another number and width, with padding on both sides."""
    generator = torch.Generator().manual_seed(10 * step + script.rank)
    ids = torch.randint(3, 100, (3 + script.rank % 2, 7 + script.rank), generator=generator)
    mask = torch.ones_like(ids)
    mask[0, :2] = mask[1, -3:] = 0
    return {"input_ids": ids, "attention_mask": mask}


def entropy(logits):
    return -(logits.softmax(-1) * logits.log_softmax(-1)).sum(-1).mean()


def train(script, model, loss, optimizer=None):
    """Two updates on `loss(wrapped model, rows)`. Returns the losses, the last gradients and the weights."""
    optimizer = optimizer or torch.optim.SGD(trained(model).values(), lr=0.1)
    script.wrapped, optimizer = script.accelerator.prepare(model.train(), optimizer)
    seen = []
    for step in range(2):
        optimizer.zero_grad()
        (value := loss(script.wrapped, own_rows(script, step))).backward()
        seen.append(value.item())
        gradients = [parameter.grad + 0 for parameter in trained(model).values()]
        optimizer.step()
    return seen, gradients, trained(model)


def labelled(rows):
    labels = rows["input_ids"].masked_fill(rows["attention_mask"] == 0, -100)
    labels[:, :3] = -100
    return rows | {"labels": labels}


@idiom
def loss_on_all_logits(script):
    return train(script, script.load(), lambda model, rows: entropy(model(**rows).logits))


@idiom
def labels_on_padding(script):
    return train(script, script.load(), lambda model, rows: model(**rows, labels=rows["input_ids"]).loss)


@idiom
def loss_and_logits_of_one_call(script):
    def loss(model, rows):
        outputs = model(**labelled(rows))
        return outputs.loss + entropy(outputs.logits)

    return train(script, script.load(), loss)


@idiom
def loss_on_hidden_states(script):
    def loss(model, rows):
        outputs = model(**rows, output_hidden_states=True, return_dict=False, use_cache=False)
        return entropy(outputs[0]) + sum(place * state.square().mean() for place, state in enumerate(outputs[1]))

    return train(script, script.load(), loss)


@idiom
def two_calls_and_one_backward(script):
    def loss(model, rows):
        first, second = model(**rows).logits, model(rows["input_ids"].flip(1), logits_to_keep=2).logits
        return (first[:, -2:] * second).mean()

    return train(script, script.load(), loss)


@idiom
def a_call_that_only_one_process_uses(script):
    def loss(model, rows):
        extra = model(rows["input_ids"] + 1).logits
        return entropy(model(**rows).logits) + (entropy(extra) if script.is_first else 0)

    return train(script, script.load(), loss)


@idiom
def a_backward_that_never_comes(script):
    script.kept = []

    def loss(model, rows):
        script.kept.append(model(**rows).logits)
        return entropy(model(rows["input_ids"]).logits)

    return train(script, script.load(), loss)


@idiom
def reference_between_a_call_and_its_backward(script):
    model = script.with_lora()
    model.gradient_checkpointing_enable()

    def loss(wrapped, rows):
        logits = wrapped(**rows).logits
        with torch.no_grad(), model.disable_adapter():
            reference = model(**rows).logits
        return (logits - reference).square().mean()

    return train(script, model, loss)


@idiom
def switch_reentrant_checkpointing_on_after_the_cut(script):
    model = script.with_lora()

    def loss(wrapped, rows):
        with torch.no_grad():
            wrapped(**rows)
        model.gradient_checkpointing_enable({"use_reentrant": True})
        return entropy(wrapped(**rows, use_cache=False).logits)

    with torch.no_grad():
        model(**own_rows(script))
    return train(script, model, loss)


@idiom
def adapter_on_the_head(script):
    model = script.with_lora(target_modules=["q_proj", "lm_head"])
    return train(script, model, lambda model, rows: entropy(model(**rows).logits))


@idiom
def only_the_head_trains(script):
    model = script.load()
    model.model.layers.requires_grad_(False)
    model.model.norm.requires_grad_(False)
    model.model.embed_tokens.requires_grad_(model.config.tie_word_embeddings)
    return train(script, model, lambda model, rows: entropy(model(**rows).logits))


@idiom
def weigh_losses_on_logits_differently(script):
    return train(script, script.load(), lambda model, rows: script.rank * entropy(model(**rows).logits))


@idiom
def weigh_the_model_s_losses_differently(script):
    return train(script, script.load(), lambda model, rows: (1 + script.rank) * model(**labelled(rows)).loss)


@idiom
def weigh_by_each_batch(script):
    def loss(model, rows):
        return script.rank * rows["input_ids"].float().mean() / 50 * model(**labelled(rows)).loss

    return train(script, script.load(), loss)


@idiom
def accumulate_without_syncing(script):
    def loss(model, rows):
        with model.no_sync():
            entropy(model(rows["input_ids"].flip(0)).logits).backward()
        return entropy(model(**rows).logits)

    model = script.load()
    return train(script, model, loss, adam(model))


@idiom
def call_the_decoder_and_use_the_head_s_weight(script):
    model = script.load()
    model.forward = lambda **rows: entropy(model.model(**rows).last_hidden_state @ model.lm_head.weight.T)
    return train(script, model, lambda model, rows: model(**rows))


@idiom
def distil_from_a_deeper_teacher(script):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "head_dim": 16, "num_hidden_layers": 7}
    tiny_model(seed=1, **sizes).save_pretrained(script.folder / "teacher")
    torch.distributed.barrier()
    teacher = transformers.AutoModelForCausalLM.from_pretrained(script.folder / "teacher")

    def loss(model, rows):
        return nn.functional.mse_loss(model(**rows).logits, teacher(**rows).logits.detach())

    return train(script, script.load(), loss)


@idiom
def balance_experts_by_their_logits(script):
    experts = {"num_local_experts": 4, "num_experts_per_tok": 2, "router_aux_loss_coef": 1.0}
    tiny_model("mixtral", **experts).save_pretrained(script.folder / "experts")
    torch.distributed.barrier()

    def loss(model, rows):
        outputs = model(**rows, output_router_logits=True)
        return entropy(outputs.logits) + outputs.aux_loss

    return train(script, transformers.AutoModelForCausalLM.from_pretrained(script.folder / "experts"), loss)


def train_and_reload(script, auto_class, loss, **options):
    model = auto_class.from_pretrained(script.source, pad_token_id=0, **options)
    model.dropout = nn.Identity()
    seen = train(script, model, loss)
    model.save_pretrained(script.folder / "out")
    return seen, script.saved("out"), transformers.AutoConfig.from_pretrained(script.folder / "out").architectures


@idiom
def classify_rows(script):
    def loss(model, rows):
        return model(**rows, labels=rows["input_ids"][:, 3] % 3).loss

    return train_and_reload(script, AutoModelForSequenceClassification, loss, num_labels=3)


@idiom
def classify_tokens(script):
    def loss(model, rows):
        return model(**rows, labels=rows["input_ids"] % 3).loss

    return train_and_reload(script, AutoModelForTokenClassification, loss, num_labels=3)


@idiom
def embed_rows(script):
    def loss(model, rows):
        pooled = model(**rows).last_hidden_state.mean(1)
        return (pooled @ pooled.T).logsumexp(1).mean() / 64

    return train_and_reload(script, AutoModel, loss)


@idiom
def classify_with_adapters_in_a_trainer_of_one_s_own(script):
    class Weighted(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs["input_ids"])
            loss = nn.functional.cross_entropy(outputs.logits, inputs["labels"], torch.tensor([1.0, 3.0]))
            return (loss, outputs) if return_outputs else loss

    script.rows = [row | {"labels": row["input_ids"][0] % 2} for row in script.rows]
    model = AutoModelForSequenceClassification.from_pretrained(script.source, pad_token_id=0)
    model = peft.get_peft_model(model, peft.LoraConfig(task_type="SEQ_CLS", init_lora_weights=False))
    (trainer := script.trainer(model, Weighted, save_strategy="epoch")).train()
    trainer.save_model(script.folder / "out")
    return losses(trainer), trainer.predict(script.rows).predictions, script.saved("out")


@idiom
def a_loss_function_that_needs_whole_rows(script):
    def sharpest_row(outputs, labels, num_items_in_batch=None):
        return outputs.logits.log_softmax(-1).amax(-1).mean(1).softmax(0)[0] + 0

    trainer = script.trainer(model := script.load(), keywords={"compute_loss_func": sharpest_row})
    trainer.train()
    return losses(trainer), trainer.evaluate()["eval_loss"], trained(model)


@idiom
def add_noise_under_a_loss_on_logits(script):
    """The noise is other than DDP's, so only its size is compared."""
    distances = []

    class Probing(transformers.Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            outputs = model(inputs["input_ids"], output_hidden_states=True)
            clean = self.model.get_input_embeddings().weight[inputs["input_ids"]]
            distances.append(round((outputs.hidden_states[0] - clean).abs().max().item(), 1))
            return entropy(outputs.logits)

    script.trainer(script.load(), Probing, neftune_noise_alpha=24.0).train()
    return distances


@idiom
def scale_a_float16_loss(script):
    """The first scale overflows. Only what float16's rounding leaves alone is compared."""
    model = script.load()
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**30, backoff_factor=2.0**-20, growth_interval=2)
    wrapped, optimizer, seen = nn.parallel.DistributedDataParallel(model), adam(model), []
    for step in range(4):
        before, rows = model.lm_head.weight + 0, own_rows(script, step)
        with torch.autocast("cpu", torch.float16):
            loss = wrapped(**labelled(rows)).loss if step < 3 else entropy(wrapped(**rows).logits)
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        seen.append((scaler.get_scale(), torch.equal(before, model.lm_head.weight)))
    return seen


@idiom
def sample_with_each_process_s_own_generator(script):
    model, rows = script.load().train(), own_rows(script)
    rows["attention_mask"][1] = 1
    torch.manual_seed(script.rank)
    sampled = model.generate(**rows, do_sample=True, max_new_tokens=3 + 4 * script.rank, pad_token_id=0)
    beams = model.generate(**rows, num_beams=2, max_new_tokens=9 - 2 * script.rank, pad_token_id=0)
    return sampled, beams, torch.rand(())


@idiom
def sample_after_an_update(script):
    model = script.load()
    train(script, model, lambda model, rows: entropy(model(**rows).logits))
    torch.manual_seed(script.rank)
    return model.generate(own_rows(script)["input_ids"], do_sample=True, max_new_tokens=5, pad_token_id=0)
