"""Idioms that change the inside of a model, so that it is no longer the one whose cut was checked."""

import copy
import types

import peft
import torch
import transformers
from torch import nn
from torch.nn.utils import prune
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from tests.integrations.launch.idioms import idiom, losses, trained


class Centred(nn.Module):
    """It mixes a row's tokens, and so would mix the documents of a micro-batch."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, hidden, *args, **kwargs):
        return self.inner(hidden - hidden.mean(1, keepdim=True), *args, **kwargs)


class InFloat32(nn.Sequential):
    def forward(self, hidden):
        return super().forward(hidden).float()


@idiom
def wrap_each_layer(script):
    model = script.load()
    model.model.layers = nn.ModuleList(map(Centred, model.model.layers))
    return script.train(model), model.state_dict()


@idiom
def wrap_an_mlp_for_one_step(script):
    model = script.load()
    layer = model.model.layers[-1]

    def toggle():
        layer.mlp = layer.mlp.inner if isinstance(layer.mlp, Centred) else Centred(layer.mlp)

    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    return script.train(model, optimizer, after=toggle), script.train_on(), model.state_dict()


@idiom
def wrap_the_head_under_a_trainer(script):
    model = script.load()
    model.lm_head = InFloat32(model.lm_head)
    trainer = script.trainer(script.with_lora(model, target_modules=["q_proj"]))
    trainer.train()
    return losses(trainer), trained(model)


@idiom
def replace_a_module_s_forward(script):
    model = script.load()
    mlp = model.model.layers[-1].mlp
    mlp.forward = types.MethodType(lambda own, hidden: type(own).forward(own, hidden - hidden.mean(1, True)), mlp)
    return script.train(model), model.state_dict()


@idiom
def register_an_attention_function(script):
    def sharper(module, query, *args, **kwargs):
        return sdpa_attention_forward(module, 2 * query, *args, **kwargs)

    transformers.AttentionInterface.register("sharper", sharper)
    model = script.load(attn_implementation="sharper")
    return script.train(model), model.state_dict()


@idiom
def share_a_weight_between_layers(script):
    model = script.load()
    model.model.layers[-1].mlp.up_proj.weight = model.model.layers[0].mlp.up_proj.weight
    return script.train(model), model.state_dict()


@idiom
def share_a_bank_of_vectors_between_adapters(script):
    config = peft.VBLoRAConfig(task_type="CAUSAL_LM", r=2, num_vectors=4, vector_length=16, target_modules=["q_proj"])
    trainer = script.trainer(model := peft.get_peft_model(script.load(), config), learning_rate=10.0)
    trainer.train()
    return losses(trainer), trained(model)


@idiom
def insert_a_copy_of_a_layer(script):
    model = script.load()
    model.model.layers.insert(2, copy.deepcopy(model.model.layers[1]))
    model.config.num_hidden_layers += 1
    for index, layer in enumerate(model.model.layers):
        layer.self_attn.layer_idx = index
    return script.train(model), model.state_dict()


@idiom
def give_the_head_more_rows_than_the_embedding(script):
    model = script.load(tie_word_embeddings=False)
    model.config.vocab_size *= 2
    model.set_output_embeddings(nn.Linear(model.config.hidden_size, model.config.vocab_size))
    return script.train(model), model.state_dict()


@idiom
def prune_and_train(script):
    model = script.load()
    for layer in model.model.layers:
        prune.l1_unstructured(layer.mlp.up_proj, "weight", 0.3)
    return script.train(model), model.state_dict()


@idiom
def call_with_other_parameters(script):
    script.train(model := script.load())
    with torch.no_grad():
        smaller = {name: 0.9 * parameter for name, parameter in model.named_parameters()}
        return torch.func.functional_call(model, smaller, (), script.batch).loss, model(**script.batch).loss
