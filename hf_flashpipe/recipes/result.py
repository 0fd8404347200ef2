"""Saves a recipe's result: the weights, the tokenizer and the card replace the earlier ones together."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, cast

from hf_flashpipe.checkpoints.result_folder import replacing, saving_to
from hf_flashpipe.console import progress, report
from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.distributed import signals
from hf_flashpipe.integrations.trainer.trainer import FlashPipeTrainer
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.adapters import merge_adapters
from hf_flashpipe.models.weights.uploading import files_in
from hf_flashpipe.models.weights.writing import write_generation_config
from hf_flashpipe.pipeline.saving import Extras, count_bytes, rehearse_save, require_room
from hf_flashpipe.pipeline.stage.saving import save_model
from hf_flashpipe.recipes.answers import ShowAnswers
from hf_flashpipe.recipes.cards import describe_run
from hf_flashpipe.recipes.metrics import METRICS
from hf_flashpipe.recipes.output_folder import MERGED_ADAPTER, leftovers
from hf_flashpipe.recipes.recipe import Recipe
from hf_flashpipe.reports.model_card import write_model_card

if TYPE_CHECKING:
    from peft import PeftModel


@dataclass(frozen=True)
class Result:
    """Its methods are collective, but for `upload`."""

    recipe: Recipe
    corpus: Corpus
    trainer: FlashPipeTrainer
    folder: Path
    shown: ShowAnswers
    _files: set[str] = field(default_factory=set)  # that it has written

    def rehearse(self) -> None:
        rehearse_save(self.trainer.model, self.folder, Extras(self._write_beside_weights))
        merged = count_bytes(self.trainer.model, only_trained=False) * (self.recipe.kind == "merged")
        require_room(self.folder, self.trainer.checkpoints.count_saved_bytes(self.trainer.model) + merged)

    def save(self) -> None:
        """The trained weights are safe before the last evaluation, which may fail."""
        trainer, extras = self.trainer, Extras(self._write_beside_weights, leftovers(self.folder, self.recipe))
        if self.recipe.kind == "merged":
            save_model(trainer.model, self.folder / MERGED_ADAPTER, Extras(self._write_for_prompting))
            self._evaluate_once()
            save_model(merge_adapters(cast("PeftModel", trainer.model)), self.folder, extras)
            return
        save_model(trainer.model, self.folder, extras)
        if self._evaluate_once():
            with replacing(self.folder) as new, saving_to(self.folder):
                if trainer.args.should_save:
                    self._write_card(new)

    def upload(self) -> None:
        """Whatever else lies in the folder, such as the data, stays here."""
        if self.trainer.uploads is None:
            return
        repository, has_adapter = self.trainer.uploads.repository, self.recipe.kind == "merged"
        progress(f"uploading to {repository.name}")
        files = [
            name
            for name in files_in(self.folder)
            if name in (*self._files, *METRICS) or (has_adapter and name.startswith(f"{MERGED_ADAPTER}/"))
        ]
        repository.upload(self.folder, files, "End of training")
        report(f"Uploaded it to {repository.url}")

    def _evaluate_once(self) -> bool:
        state = self.trainer.state
        is_done = any("eval_loss" in entry and entry["step"] == state.global_step for entry in state.log_history)
        evaluates = "eval" in self.corpus.parts and not is_done
        if not (evaluates or self.recipe.prompts) or signals.agreed():
            return False
        if evaluates:
            self.trainer.evaluate()
        return self.shown.show(state.global_step, self.trainer.args.should_save) or evaluates

    def _write_beside_weights(self, folder: Path) -> None:
        self._write_for_prompting(folder)
        self._write_card(folder)

    def _write_for_prompting(self, folder: Path) -> None:
        if self.corpus.has_pictures and self.corpus.encoder.processor:
            self.corpus.encoder.processor.save(folder)
        self.trainer.save_tokenizer(folder)
        self.corpus.prompt_format.save(folder)
        # PEFT leaves it to the base model, which may not stop where the template does.
        write_generation_config(without_adapters(self.trainer.model), folder)

    def _write_card(self, folder: Path) -> None:
        write_model_card(folder, describe_run(self.recipe, self.corpus, self.trainer, self.shown.answers))
        self._files.update(files_in(folder))
