"""What each part of a model costs, and so what a stage would."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Workload:
    """A typical step's data. The head runs on labelled tokens only, so their share moves the best cut."""

    documents: int
    document_length: int
    labelled_share: float = 1.0


@dataclass(frozen=True)
class Timing:
    forward_ms: float
    backward_ms: float

    @property
    def total_ms(self) -> float:
        return self.forward_ms + self.backward_ms


@dataclass(frozen=True)
class Profile:
    """Times for one micro-batch, without recomputation."""

    embedding: Timing
    layers: tuple[Timing, ...]
    head: Timing

    def stage_seconds(self, span: range, recompute: str) -> float:
        """Forward and backward of the stage that holds these layers, with the embedding or head if it is an end."""
        layers, is_last = self.layers[span.start : span.stop], span.stop == len(self.layers)
        total_ms = sum(layer.total_ms for layer in layers)
        # The last stage's backward follows its forward at once, so the executor has no cause to run it again.
        if recompute == "layer" or (recompute == "stage" and not is_last):
            total_ms += sum(layer.forward_ms for layer in layers)
        if span.start == 0:
            total_ms += self.embedding.total_ms
        if is_last:
            total_ms += self.head.total_ms
        return total_ms / 1000
