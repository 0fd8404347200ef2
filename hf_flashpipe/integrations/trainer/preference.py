"""DPO and KTO in the Trainer's loop, with the metrics that TRL logs."""

import collections
import contextlib
import functools
import itertools
import statistics
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import has_length

from hf_flashpipe.checkpoints.atomic_folder import verified
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.trainer.losses import Count, Losses
from hf_flashpipe.integrations.trainer.reference import PICTURE_DIGESTS, Reference, Rows, for_the_model, log_probs_of
from hf_flashpipe.models.batches import NO_LABEL
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.objectives.base import RowScores
from hf_flashpipe.models.objectives.preferences import DPO, KTO
from hf_flashpipe.models.objectives.sequences import SequenceObjective
from hf_flashpipe.models.pictures.batch import PICTURE_ARGUMENTS
from hf_flashpipe.pipeline.pipeline import evaluating

if TYPE_CHECKING:
    from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer


@dataclass(frozen=True)
class Preference:
    loss: DPO | KTO
    precomputes_reference: bool = False  # even with adapters
    reference_batch_size: int | None = None
    disables_dropout: bool = False  # TRL's trainer does that itself


class PreferenceLosses(Losses):
    """A batch has two halves. For DPO they are the chosen and the rejected answers.

    For KTO they are the rows, which `desirable` judges, and their prompts with other rows' answers.
    """

    def __init__(self, trainer: "FlashPipeTrainer", preference: Preference) -> None:
        super().__init__(trainer)
        if not (schedule := trainer.cutter.settings.schedule).flushes:
            raise FlashPipeError(
                f"Preference tuning needs a flush, which the {schedule.name} schedule lacks. Use 1f1b."
            )
        if trainer.args.label_smoothing_factor or trainer.compute_metrics:
            name = "compute_metrics" if trainer.compute_metrics else "label_smoothing_factor"
            raise FlashPipeError(f"{name} is set, but preference tuning can't honour it. Leave it out.")
        self.preference = preference
        self.metrics: dict[str, dict[str, list[float]]] = {m: collections.defaultdict(list) for m in ("train", "eval")}
        self._tokens_trained = 0

    @functools.cached_property
    def reference(self) -> Reference:
        trainer = self._trainer
        other = getattr(trainer, "ref_model", None)
        return Reference(
            trainer.model, lambda: trainer.pipeline.splitter.sharing, other, self.preference.precomputes_reference
        )

    def take_batches(self, batches: Iterator[Any], count: int, device: torch.device) -> tuple[list[Any], None]:
        """With no count of tokens, the Trainer takes the mean of an update's batches."""
        return list(itertools.islice(batches, count)), None

    def compute(
        self, model: nn.Module, inputs: dict[str, Any], count: Count, *, measures: bool = False
    ) -> tuple[Tensor, Any]:
        rows, mode, loss = _rows_of(inputs), "train" if model.training else "eval", self.preference.loss
        reference = self.reference.log_probs(rows, is_untrained=not self._trainer.state.global_step)
        half, metrics = len(reference) // 2, {}
        if isinstance(loss, DPO):
            is_good = torch.arange(2 * half) < half
            data = DPO.data(reference, (rows["labels"][:, 1:] != NO_LABEL).sum(1).cpu())
        else:
            rows, mismatched = ({name: values.chunk(2)[side] for name, values in rows.items()} for side in (0, 1))
            gain = log_probs_of(model, mismatched) - reference[half:]
            divergence = self._gathered(gain.mean()).mean().clamp(min=0)
            reference = reference[:half]
            is_good, metrics = inputs["desirable"].cpu(), {"kl": divergence}
            data = KTO.data(reference, is_good, divergence)
        with self._without_dropout():
            outputs = model(
                **for_the_model(rows), objective=SequenceObjective(loss, data), **self._balancing_arguments(1)
            )

        metrics |= self._describe(outputs.rows, loss.beta * (outputs.rows.log_prob - reference), is_good)
        metrics |= {} if outputs.aux_loss is None else {"aux_loss": outputs.aux_loss}
        for name, value in metrics.items():
            self.metrics[mode][name].append(float(value))
        if model.training:
            self._tokens_trained += int(self._gathered(rows["attention_mask"].sum()).sum())
        self.metrics[mode]["num_tokens"] = [self._tokens_trained]
        return outputs.loss, outputs

    def predict(self, model: nn.Module, inputs: dict[str, Any], loss_only: bool, ignore_keys: list[str] | None) -> Any:
        trainer = self._trainer
        with torch.no_grad(), trainer.compute_loss_context_manager():
            return trainer.compute_loss(model, trainer._prepare_inputs(inputs)), None, None

    def add_metrics(self, logs: dict[str, float]) -> None:
        mode, prefix = ("train", "") if self._trainer.model.training else ("eval", "eval_")
        logs.update({prefix + name: statistics.fmean(values) for name, values in self.metrics[mode].items()})
        self.metrics[mode].clear()

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """The reference has none. Evaluation mode also reaches the families that drop out by a function."""
        with contextlib.ExitStack() as stack:
            if self.preference.disables_dropout:
                for part in without_adapters(self._trainer.model).children():  # the model's own mode is for NEFTune
                    stack.enter_context(evaluating(part))
            yield

    def _describe(self, scores: RowScores, rewards: Tensor, is_good: Tensor) -> dict[str, Tensor]:
        """Over all processes' rows."""
        by_row = {"rows": torch.ones_like(rewards), "reward": rewards, **scores._asdict()}
        sums = torch.stack(
            [torch.stack([values[side].sum() for values in by_row.values()]) for side in (is_good, ~is_good)]
        )
        good, bad = (dict(zip(by_row, side, strict=True)) for side in self._gathered(sums).sum(0))
        metrics = {"entropy": (good["entropy"] + bad["entropy"]) / (good["tokens"] + bad["tokens"]).clamp(min=1)}
        for name, side in (("chosen", good), ("rejected", bad)):
            if side["rows"]:
                metrics[f"logits/{name}"] = side["mean_logit"] / side["tokens"].clamp(min=1)
                metrics[f"rewards/{name}"], metrics[f"logps/{name}"] = (
                    side["reward"] / side["rows"],
                    side["log_prob"] / side["rows"],
                )
        if good["rows"] and bad["rows"]:
            metrics["rewards/margins"] = metrics["rewards/chosen"] - metrics["rewards/rejected"]
        if isinstance(self.preference.loss, DPO):
            metrics["mean_token_accuracy"] = good["correct"] / good["tokens"].clamp(min=1)
            metrics["rewards/accuracies"] = (
                self._gathered((rewards[is_good] > rewards[~is_good]).sum()).sum() / good["rows"]
            )
        return metrics

    def _gathered(self, value: Tensor) -> Tensor:
        return self._trainer.accelerator.gather(value[None].to(self._trainer.args.device)).cpu()

    def start(self, checkpoint: Path | None) -> None:
        trainer = self._trainer
        if not self.reference.stores:
            return
        if checkpoint is not None:
            self.reference.load(verified(checkpoint))
        held_out = trainer.eval_dataset.values() if isinstance(trainer.eval_dataset, dict) else [trainer.eval_dataset]
        size = self.preference.reference_batch_size or trainer.args.per_device_train_batch_size
        for dataset in (dataset for dataset in (trainer.train_dataset, *held_out) if dataset is not None):
            if not has_length(dataset):
                raise FlashPipeError(
                    "The reference model's log-probabilities are computed before training, which a stream doesn't "
                    "allow. Load the data whole, or train new LoRA adapters."
                )
            self.reference.precompute(dataset, lambda items: _rows_of(trainer.data_collator(items)), size)

    def settings(self) -> dict[str, Any]:
        return {f"objective.{name}": value for name, value in vars(self.preference.loss).items()}

    def save(self, folder: Path) -> None:
        self.reference.save(folder)


def _rows_of(batch: dict[str, Any]) -> Rows:
    """TRL marks the answers with a mask."""
    ids = batch["input_ids"]
    labels = batch["labels"] if "labels" in batch else ids.masked_fill(batch["completion_mask"] == 0, NO_LABEL)
    of_pictures = batch.keys() & {*PICTURE_ARGUMENTS, PICTURE_DIGESTS} if PICTURE_DIGESTS in batch else set()
    kept = {name: batch[name] for name in ("input_ids", "attention_mask", *of_pictures)}
    if unknown := batch.keys() - {*kept, "labels", "completion_mask", "desirable"}:
        raise FlashPipeError(
            f"The batch has {min(unknown)}, which preference tuning on a pipeline can't honour. Leave it out."
        )
    return kept | {"labels": labels}
