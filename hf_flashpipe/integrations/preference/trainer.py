"""DPO and KTO in the Trainer's loop, with the metrics that TRL logs."""

import collections
import contextlib
import functools
import itertools
import statistics
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers.trainer_utils import has_length

from hf_flashpipe.checkpoints.atomic_folder import verified
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.preference.reference import Reference, Rows, log_probs_of
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.batches import NO_LABEL
from hf_flashpipe.models.objectives.base import RowScores
from hf_flashpipe.models.objectives.preferences import DPO, KTO
from hf_flashpipe.models.objectives.sequences import SequenceObjective
from hf_flashpipe.pipeline.pipeline import evaluating


class PreferenceTrainer(FlashPipeTrainer):
    """A batch has two halves. For DPO they are the chosen and the rejected answers.

    For KTO they are the rows, which `desirable` judges, and their prompts with other rows' answers.
    """

    preference: DPO | KTO
    ref_model: nn.Module | None = None
    precomputes_reference = False  # even with adapters
    reference_batch_size: int | None = None
    disables_dropout = False  # TRL's trainer does that itself

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if not (schedule := self.pipeline.settings.schedule).flushes:
            raise FlashPipeError(
                f"Preference tuning needs a flush, which the {schedule.name} schedule lacks. Use 1f1b."
            )
        if self.token_loss or self.compute_metrics:
            name = "label_smoothing_factor" if self.token_loss else "compute_metrics"
            raise FlashPipeError(f"{name} is set, but preference tuning can't honour it. Leave it out.")
        self._metrics: dict[str, dict[str, list[float]]] = {m: collections.defaultdict(list) for m in ("train", "eval")}
        self._total_train_tokens = 0

    @functools.cached_property
    def reference(self) -> Reference:
        return Reference(self.model, self.pipeline, self.ref_model, self.precomputes_reference)

    def get_batch_samples(
        self, epoch_iterator: Iterator[Any], num_batches: int, device: torch.device
    ) -> tuple[list[Any], None]:
        """With no count of tokens, the Trainer takes the mean of an update's batches."""
        return list(itertools.islice(self._from_its_place(epoch_iterator), num_batches)), None

    def compute_loss(
        self, model: nn.Module, inputs: dict[str, Any], return_outputs: bool = False, num_items_in_batch: Any = None
    ) -> Any:
        rows, mode = _rows_of(inputs), "train" if model.training else "eval"
        reference = self.reference.log_probs(rows, is_untrained=not self.state.global_step)
        half, metrics = len(reference) // 2, {}
        if isinstance(self.preference, DPO):
            is_good = torch.arange(2 * half) < half
            data = DPO.data(reference, (rows["labels"][:, 1:] != NO_LABEL).sum(1).cpu())
        else:
            gain = log_probs_of(model, {name: values[half:] for name, values in rows.items()}) - reference[half:]
            divergence = self._gathered(gain.mean()).mean().clamp(min=0)
            rows, reference = {name: values[:half] for name, values in rows.items()}, reference[:half]
            is_good, metrics = inputs["desirable"].cpu(), {"kl": divergence}
            data = KTO.data(reference, is_good, divergence)
        with self._without_dropout():
            outputs = model(**rows, objective=SequenceObjective(self.preference, data), **self._balancing_arguments(1))

        metrics |= self._describe(outputs.rows, self.preference.beta * (outputs.rows.log_prob - reference), is_good)
        metrics |= {} if outputs.aux_loss is None else {"aux_loss": outputs.aux_loss}
        for name, value in metrics.items():
            self._metrics[mode][name].append(float(value))
        if model.training:
            self._total_train_tokens += int(self._gathered(rows["attention_mask"].sum()).sum())
        self._metrics[mode]["num_tokens"] = [self._total_train_tokens]
        return (outputs.loss, outputs) if return_outputs else outputs.loss

    def prediction_step(
        self, model: nn.Module, inputs: dict[str, Any], prediction_loss_only: bool, ignore_keys: list[str] | None = None
    ) -> Any:
        self._leave_on_a_signal()
        with torch.no_grad(), self.compute_loss_context_manager():
            return self.compute_loss(model, self._prepare_inputs(inputs)), None, None

    def log(self, logs: dict[str, float], start_time: float | None = None) -> None:
        mode, prefix = ("train", "") if self.model.training else ("eval", "eval_")
        logs.update({prefix + name: statistics.fmean(values) for name, values in self._metrics[mode].items()})
        self._metrics[mode].clear()
        super().log(logs, start_time)

    @contextlib.contextmanager
    def _without_dropout(self) -> Iterator[None]:
        """The reference has none. Evaluation mode also reaches the families that drop out by a function."""
        with contextlib.ExitStack() as stack:
            if self.disables_dropout:
                for part in self.pipeline.model.children():  # the model's own mode is for NEFTune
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
        if isinstance(self.preference, DPO):
            metrics["mean_token_accuracy"] = good["correct"] / good["tokens"].clamp(min=1)
            metrics["rewards/accuracies"] = (
                self._gathered((rewards[is_good] > rewards[~is_good]).sum()).sum() / good["rows"]
            )
        return metrics

    def _gathered(self, value: Tensor) -> Tensor:
        return self.accelerator.gather(value[None].to(self.args.device)).cpu()

    def _before_training(self, checkpoint: Path | None) -> None:
        if not self.reference.stores:
            return
        if checkpoint is not None:
            self.reference.load(verified(checkpoint))
        held_out = self.eval_dataset.values() if isinstance(self.eval_dataset, dict) else [self.eval_dataset]
        size = self.reference_batch_size or self.args.per_device_train_batch_size
        for dataset in (dataset for dataset in (self.train_dataset, *held_out) if dataset is not None):
            if not has_length(dataset):
                raise FlashPipeError(
                    "The reference model's log-probabilities are computed before training, which a stream doesn't "
                    "allow. Load the data whole, or train new LoRA adapters."
                )
            self.reference.precompute(dataset, lambda items: _rows_of(self.data_collator(items)), size)

    def _objective_settings(self) -> dict[str, Any]:
        return {f"objective.{name}": value for name, value in vars(self.preference).items()}

    def _save_beside_state(self, folder: Path) -> None:
        self.reference.save(folder)


def _rows_of(batch: dict[str, Any]) -> Rows:
    """TRL marks the answers with a mask."""
    ids = batch["input_ids"]
    labels = batch["labels"] if "labels" in batch else ids.masked_fill(batch["completion_mask"] == 0, NO_LABEL)
    if unknown := batch.keys() - {"input_ids", "attention_mask", "labels", "completion_mask", "desirable"}:
        raise FlashPipeError(
            f"The batch has {min(unknown)}, which preference tuning on a pipeline can't honour. Leave it out."
        )
    return {"input_ids": ids, "attention_mask": batch["attention_mask"], "labels": labels}
