"""What each optimizer keeps for a trained weight."""

from dataclasses import dataclass

WIDENED_WEIGHTS = 2**26  # that are in float32 at once in a rounded update, unless one tensor has more
EIGHT_BIT = "adamw_8bit"

_BYTE = 1 + 4 / 256  # a quantized state's, with a float32 scale for each block


@dataclass(frozen=True)
class OptimizerState:
    copies: int = 0  # in the weight's dtype, or in float32 where updates are rounded
    own_bytes: float = 0.0  # in a format of the optimizer's
    embedding_bytes: float | None = None  # in the place of `own_bytes`

    def bytes_for(self, weights: float, of_embeddings: float = 0, copy_size: int = 4) -> float:
        more = 0.0 if self.embedding_bytes is None else self.embedding_bytes - self.own_bytes
        return weights * (self.copies * copy_size + self.own_bytes) + of_embeddings * more


def _bitsandbytes(name: str, states: int) -> dict[str, OptimizerState]:
    """The Trainer keeps an embedding's states in 32 bits. Paged ones leave the card only when it is full."""
    forms = {"8bit": OptimizerState(0, states * _BYTE, states * 4), "32bit": OptimizerState(0, states * 4)}
    return {f"{paged}{name}_{bits}": state for paged in ("", "paged_") for bits, state in forms.items()}


# By the Trainer's names.
OPTIMIZERS = {
    **dict.fromkeys(("sgd", "adafactor"), OptimizerState(0)),
    **dict.fromkeys(("adagrad", "rmsprop", "schedule_free_sgd"), OptimizerState(1)),
    **dict.fromkeys(("adamw", "adamw_torch", "adamw_torch_fused", "stable_adamw"), OptimizerState(2)),
    **dict.fromkeys(("schedule_free_adamw", "schedule_free_radam"), OptimizerState(2)),
    "grokadamw": OptimizerState(3),
    **_bitsandbytes("adamw", 2),
    **_bitsandbytes("ademamix", 3),
    **_bitsandbytes("lion", 1),
    **_bitsandbytes("rmsprop_bnb", 1),
    "adamw_bnb_8bit": _bitsandbytes("adamw", 2)[EIGHT_BIT],
    "ademamix": OptimizerState(0, 12),
    "rmsprop_bnb": OptimizerState(0, 4),
    "adamw_torch_8bit": OptimizerState(0, 2 * _BYTE),
    "adamw_torch_4bit": OptimizerState(0, 2 * (0.5 + 4 / 128)),
}
