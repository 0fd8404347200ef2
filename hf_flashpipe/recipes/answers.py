"""A recipe's prompts, and the model's answers to them as it trains."""

from dataclasses import dataclass
from typing import Any

import torch
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from hf_flashpipe.console import report
from hf_flashpipe.data.corpus import Corpus
from hf_flashpipe.errors import FlashPipeError


@dataclass(frozen=True)
class Answer:
    prompt: str
    step: int
    text: str


class ShowAnswers(TrainerCallback):
    """Greedy ones, at each evaluation. A prompt gets the form that the data's have."""

    def __init__(
        self, prompts: list[str], max_new_tokens: int, corpus: Corpus, model: Any, positions: int | None
    ) -> None:
        self.answers: list[Answer] = []
        self._model = model
        self._corpus = corpus
        self._most = max_new_tokens
        self._prompts = {
            prompt: corpus.prompt_format.encode(corpus.encoder.tokenizer, [{"role": "user", "content": prompt}])
            for prompt in prompts
        }
        if positions and max(map(len, self._prompts.values()), default=0) + max_new_tokens * bool(prompts) > positions:
            raise FlashPipeError(f"A prompt and max_new_tokens pass the model's {positions:,} positions. Shorten one.")

    def on_evaluate(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: Any) -> None:
        self.show(state.global_step, args.should_save)

    def show(self, step: int, speaks: bool) -> bool:
        """Collective. Whether there was anything new."""
        if not self._prompts or (self.answers and self.answers[-1].step == step):
            return False
        tokenizer = self._corpus.encoder.tokenizer
        options = {"max_new_tokens": self._most, "do_sample": False, "pad_token_id": tokenizer.eos_token_id}
        for prompt, ids in self._prompts.items():
            row = torch.tensor([ids], device=self._model.device)
            generated = self._model.generate(input_ids=row, attention_mask=torch.ones_like(row), **options)
            self.answers.append(
                Answer(prompt, step, tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True))
            )
            if speaks:
                report(f"\nStep {step}, prompt: {prompt!r}\nAnswer: {self.answers[-1].text!r}")
        return True
