"""Tiny random models and batches, and the unsplit model as the oracle."""

import string

import torch
from tokenizers import Tokenizer, decoders, models, processors
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from hf_flashpipe.models.empty import build_empty_model, use_attention
from hf_flashpipe.models.exactness.check import find_family

VOCABULARY, LAYERS = 104, 5


def tiny_config(model_type="llama", **changes):
    sizes = {
        "vocab_size": VOCABULARY,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_hidden_layers": LAYERS,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": 8,
        "initializer_range": 0.1,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    return AutoConfig.for_model(model_type, **{**sizes, **changes})


def tiny_model(model_type="llama", *, attention="eager", seed=0, **changes):
    torch.manual_seed(seed)
    return AutoModelForCausalLM.from_config(tiny_config(model_type, **changes), attn_implementation=attention)


def tiny_tokenizer():
    """One token per character, after a BOS. Like Llama's, it has no padding token."""
    vocabulary = {token: index for index, token in enumerate(["<unk>", "<s>", "</s>", *string.printable])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    tokenizer.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer, bos_token="<s>", eos_token="</s>", unk_token="<unk>")


def ragged_batch(lengths=(23, 5, 17, 2, 11, 30, 8), *, seed=0, unlabelled=(5,)):
    """Padded on the right, with prompts of random length. The rows in `unlabelled` have no label at all."""
    generator = torch.Generator().manual_seed(seed)
    input_ids = torch.randint(3, VOCABULARY, (len(lengths), max(lengths)), generator=generator)
    columns, lengths = torch.arange(max(lengths)), torch.tensor(lengths)[:, None]
    prompts = (torch.rand(lengths.shape, generator=generator) * lengths).long()
    labels = input_ids.masked_fill((columns >= lengths) | (columns < prompts), -100)
    labels[[row for row in unlabelled if row < len(labels)]] = -100
    return {"input_ids": input_ids, "attention_mask": (columns < lengths).long(), "labels": labels}


def relative_error(ours, exact):
    return ((ours - exact).norm() / exact.norm()).item()


def assert_same_gradients(stage, whole, tolerance=1e-5):
    """Every raw gradient of this rank. Returns their names, so that a test can see that none is missing."""
    expected = dict(whole.named_parameters())
    for name, parameter in stage.named_parameters():
        if expected[name].grad is None:
            assert parameter.grad is None, name
        else:
            assert relative_error(parameter.grad, expected[name].grad) <= tolerance, name
    return set(dict(stage.named_parameters()))


def assert_same_weights(ours, exact, tolerance=1e-5):
    expected = dict(exact.named_parameters())
    for name, parameter in ours.named_parameters():
        assert relative_error(parameter, expected[name]) <= tolerance, name


def rows(count=12):
    batch = ragged_batch([5 + 7 * index % 13 for index in range(count)], unlabelled=())
    return [{name: values[index] for name, values in batch.items()} for index in range(count)]


def accepted(model):
    """A whole model that knows its family, as one does once it is loaded or prepared."""
    find_family(type(model), model.config).attach_to(model)
    return model


def empty_model(config, dtype=torch.float32):
    model = accepted(build_empty_model(MODEL_FOR_CAUSAL_LM_MAPPING[type(config)], config, dtype))
    use_attention(model)
    return model
