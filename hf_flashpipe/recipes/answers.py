"""A recipe's prompts, and the model's answers to them as it trains."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from accelerate.utils import send_to_device
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_flashpipe.console import report
from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.data.pictures.files import Folders, Picture, name_of
from hf_flashpipe.data.prompt_format import question
from hf_flashpipe.data.rows import naming_the_row
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.validation import checked, refuse_unknown_keys


@dataclass(frozen=True)
class Prompt:
    text: str
    pictures: tuple[Picture, ...] = ()

    @classmethod
    def read(cls, index: int, given: str | dict[str, Any]) -> "Prompt":
        if isinstance(given, str):
            return cls(given)
        refuse_unknown_keys(given, ["text", "images"], name := f"prompts[{index}]")
        images = given.get("images") or []
        with naming_the_row("The recipe", name):
            pictures = tuple(map(Folders().find, images if isinstance(images, list) else [images]))
        return cls(checked(str, given.get("text"), f"{name}.text"), pictures)

    def __str__(self) -> str:
        return "".join(f"[{name_of(picture)}] " for picture in self.pictures) + self.text


@dataclass(frozen=True)
class Answer:
    prompt: str
    step: int
    text: str


class ShowAnswers(TrainerCallback):
    """Greedy ones, at each evaluation. A prompt gets the form that the data's have."""

    def __init__(
        self, prompts: Sequence[Prompt], max_new_tokens: int, corpus: Corpus, model: Any, positions: int | None
    ) -> None:
        self.answers: list[Answer] = []
        self._model = model
        self._corpus = corpus
        self._most = max_new_tokens
        self._prompts = []
        for index, prompt in enumerate(prompts):
            with naming_the_row("The recipe", f"prompts[{index}]"):
                turns = [question(prompt.text, prompt.pictures)]
                inputs = corpus.prompt_format.inputs(corpus.encoder.tokenizer, turns, corpus.encoder.processor)
            self._prompts.append((str(prompt), inputs))
        if positions and any(own["input_ids"].numel() + max_new_tokens > positions for _, own in self._prompts):
            raise FlashPipeError(f"A prompt and max_new_tokens pass the model's {positions:,} positions. Shorten one.")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.show(state.global_step, args.should_save)

    def show(self, step: int, speaks: bool) -> bool:
        """Collective. Whether there was anything new."""
        if not self._prompts or (self.answers and self.answers[-1].step == step):
            return False
        tokenizer = self._corpus.encoder.tokenizer
        options = {"max_new_tokens": self._most, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        for prompt, inputs in self._prompts:
            generated = self._model.generate(**send_to_device(inputs, self._model.device), **options)
            text = tokenizer.decode(generated[0, inputs["input_ids"].numel() :], skip_special_tokens=True)
            self.answers.append(Answer(prompt, step, text))
            if speaks:
                report(f"\nStep {step}, prompt: {prompt!r}\nAnswer: {self.answers[-1].text!r}")
        return True
