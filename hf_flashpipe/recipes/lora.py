"""A recipe's `lora` section, and what it is checked against before a run."""

import copy
import dataclasses
from collections.abc import Sequence
from typing import Annotated, Any, Self

import torch
from torch import Tensor
from torch.nn.functional import normalize
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.models.adapters import adapts_one_side_of_a_tie, add_adapters
from hf_flashpipe.models.empty import build_empty_model
from hf_flashpipe.models.families import embedding_weight, without_adapters
from hf_flashpipe.validation import checked, one_of, refuse_unknown_keys

# LoraConfig's other fields need a pass over data, quantized weights or the whole model.
_SUPPORTED = (
    *("r", "lora_alpha", "lora_dropout", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora"),
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "init_lora_weights"),
    *("modules_to_save", "trainable_token_indices", "ensure_weight_tying", "bias", "lora_bias", "task_type"),
)
_CHOICES = {
    "merge": (True, False),
    "task_type": ("CAUSAL_LM",),
    "init_lora_weights": (True, False, "gaussian", "orthogonal"),
    "bias": ("none", "all", "lora_only"),
}
_ROWS_PER_BLOCK = 4096
_TINY_NORM = 0.01  # of the median
_SAME_DIRECTION = 0.999  # in SmolLM2, trained tokens stay below 0.98


@dataclasses.dataclass(frozen=True)
class LoraSettings:
    fields: dict[str, Any]  # LoraConfig's
    merge: bool = False

    @classmethod
    def from_section(cls, section: dict[str, Any]) -> Self:
        from peft import LoraConfig

        refuse_unknown_keys(section, [*(field.name for field in dataclasses.fields(LoraConfig)), "merge"], "lora")
        for key, value in section.items():
            if key in _CHOICES:
                checked(Annotated[object, one_of(*_CHOICES[key])], value, f"lora.{key}")
            if key not in (*_SUPPORTED, "merge"):
                raise FlashPipeError(f"lora.{key} is set, but a recipe can't honour it. Use: {', '.join(_SUPPORTED)}.")
        return cls({key: value for key, value in section.items() if key != "merge"}, section.get("merge", False))

    def config(self) -> Any:
        """A new one each time, as PEFT writes into it."""
        from peft import LoraConfig

        try:
            return LoraConfig(**{"task_type": "CAUSAL_LM", **copy.deepcopy(self.fields)})
        except (ValueError, TypeError) as error:
            raise FlashPipeError(f"The recipe's lora section is not valid: {error}") from error

    def check(self, config: PreTrainedConfig) -> None:
        """Try the adapters on a model that has no weights."""
        adapted = add_adapters(build_empty_model(config, torch.float32), self.config(), seed=0)
        if self.merge and adapts_one_side_of_a_tie(without_adapters(adapted)):
            raise FlashPipeError(
                "lora.merge is set, but the model ties its head to its embedding, and adapters on those can't be "
                "merged into one shared weight. Use lora.trainable_token_indices for them, or don't merge."
            )

    def untrained_tokens_warning(
        self, model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, used: Sequence[int]
    ) -> str | None:
        """`model` is the first stage with its adapters, and `used` the special tokens in the data."""
        embedding = model.get_input_embeddings()
        chosen = self.fields.get("trainable_token_indices") or []
        chosen = chosen.get("embed_tokens", []) if isinstance(chosen, dict) else chosen
        if not chosen and any(parameter.requires_grad for parameter in embedding.parameters()):
            return None
        if not (ids := find_untrained(embedding_weight(model), [token for token in used if token not in chosen])):
            return None
        needed = sorted({*ids, *chosen})
        fix = needed if model.config.tie_word_embeddings else f"{{embed_tokens: {needed}, lm_head: {needed}}}"
        return (
            f"The embeddings of {', '.join(tokenizer.convert_ids_to_tokens(ids))} look untrained, and LoRA leaves "
            "them frozen, so the model can't learn to read or write these tokens. Set lora.trainable_token_indices "
            f'to {fix}, or set data.chat_template to "default", or start from an instruct model.'
        )


@torch.no_grad()
def find_untrained(embedding: Tensor, candidates: Sequence[int]) -> list[int]:
    """Weight decay takes an unseen token's embedding to zero, as in Llama-3.

    If it is tied to the head, the loss instead pushes all unseen tokens the same way, as in SmolLM2.
    """
    rows = embedding[list(candidates)].float()
    norms, alike = [], torch.zeros(len(rows), device=rows.device)
    for block in embedding.split(_ROWS_PER_BLOCK):
        norms.append(block.float().norm(dim=1))
        alike += (normalize(rows) @ normalize(block.float()).T > _SAME_DIRECTION).sum(1)
    untrained = (rows.norm(dim=1) < _TINY_NORM * torch.cat(norms).median()) | (alike > 1)  # one is the token itself
    return [token for token, flag in zip(candidates, untrained.tolist(), strict=True) if flag]
