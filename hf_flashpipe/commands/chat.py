"""`flashpipe chat`: talks to a model or an adapter in the terminal. Each process of a pipeline runs `main`."""

import argparse
import contextlib
import io
import math
import sys
from collections.abc import Sequence
from typing import Any

import torch
from accelerate import PartialState
from accelerate.utils import send_to_device
from jinja2 import TemplateError
from transformers import GenerationConfig, TextStreamer
from transformers.utils import ADAPTER_CONFIG_NAME, GENERATION_CONFIG_NAME

from hf_flashpipe.commands.run_recipe import report_once
from hf_flashpipe.data.encoding import picture_fault
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.pictures.files import Folders, Picture, open_picture
from hf_flashpipe.data.pictures.processor import PictureProcessor
from hf_flashpipe.data.prompt_format import PromptFormat, question
from hf_flashpipe.data.rows import BadRow
from hf_flashpipe.data.tokenizer import TOKENIZER_CONFIG, load_tokenizer
from hf_flashpipe.distributed.groups import wait_at_least
from hf_flashpipe.distributed.ranks import announce, count_ranks, gather_objects, own_rank
from hf_flashpipe.distributed.signals import exiting_at_once
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.setup import prepare_launch
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.models.weights.quantization import TYPES, bitsandbytes_config
from hf_flashpipe.models.weights.stored_adapter import StoredAdapter
from hf_flashpipe.paths import with_home
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.runtime.layers.slow_bfloat16 import cpu_lacks_bfloat16

_NEW_CHAT, _PICTURE = "/new", "/image"
_HOW = f"Each line is a message; `{_PICTURE} PATH` adds a picture to the next, {_NEW_CHAT} starts anew, and Ctrl-D ends"


def argument_parser() -> argparse.ArgumentParser:
    description = f"Talk to a model or an adapter. {_HOW}."
    parser = argparse.ArgumentParser(prog="flashpipe chat", description=description)
    add = parser.add_argument
    add("folder", type=with_home, help="a result's folder, or a name on the hub")
    add("--num_processes", type=int, default=1, help="the stages of a pipeline, for a model that outgrows one device")
    add("--system", help="a system prompt")
    add("--max_new_tokens", type=int, default=1024, help="in an answer; 1024 by default")
    add("--temperature", type=float, help="0 takes the likeliest token; by default as the model's generation config")
    add("--model", type=with_home, help="an adapter's base model; by default the one that it names")
    add("--quantization", choices=(*TYPES, "none"), help="of the weights; by default as an adapter met them")
    add("--trust_remote_code", action="store_true", help="run the model's own code")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    arguments = (parser := argument_parser()).parse_args(argv)
    if arguments.max_new_tokens < 1 or not 0 <= (arguments.temperature or 0) < math.inf:
        parser.error("--max_new_tokens must be at least 1, and --temperature 0 or more")
    with exiting_at_once():
        try:
            Chat(arguments).run()
        except FlashPipeError as error:
            report_once(str(error))
            return 1
    return 0


class Chat:
    """The first rank reads and prints, and all generate."""

    def __init__(self, arguments: argparse.Namespace) -> None:
        settings = prepare_launch(FlashPipePlugin(partition="even"), use_cpu=False)
        device = PartialState(cpu=not torch.cuda.is_available()).device
        wait_at_least(math.inf)  # for the user
        result, trusts = StoredAdapter(arguments.folder), arguments.trust_remote_code
        adapter = result if result.find(ADAPTER_CONFIG_NAME) else None
        pretrained = _base_of(arguments, adapter, device)
        self._tokenizer = load_tokenizer(result.name if result.find(TOKENIZER_CONFIG) else pretrained.name, trusts)
        self._format = PromptFormat.of(result.name, self._tokenizer)
        if arguments.system is not None and not self._format.is_chat:
            raise FlashPipeError(f"{result.name} was trained on plain text, which has no system prompt. Leave it out.")

        self._model = _load(pretrained, adapter, Cutter(settings, device, "no"))
        self._processor = PictureProcessor.of(pretrained, result.name, self._tokenizer, {})
        if result.find(GENERATION_CONFIG_NAME):  # which knows the template's end of turn
            without_adapters(self._model).generation_config = GenerationConfig.from_pretrained(result.name)
        self._context = Context.of(pretrained.config).tokens
        self._max_new_tokens = arguments.max_new_tokens
        self._opening = [] if arguments.system is None else [{"role": "system", "content": arguments.system}]
        self._sampling = {} if arguments.temperature is None else {"do_sample": arguments.temperature > 0}
        self._sampling |= {"temperature": arguments.temperature} if arguments.temperature else {}

    def run(self) -> None:
        announce(f"ready. {_HOW}")
        messages, pictures = list(self._opening), list[Picture]()
        while (line := gather_objects(_read_line() if own_rank() == 0 else None)[0]) is not None:
            if line.strip() == _NEW_CHAT:
                messages, pictures = list(self._opening), []
            elif line.split()[:1] == [_PICTURE]:
                pictures += self._read_picture(line.strip().removeprefix(_PICTURE))
            elif line.strip():
                turn, pictures = question(line, pictures), []
                if (answer := self._answer([*messages, turn])) is not None:
                    messages += [turn, {"role": "assistant", "content": answer}]

    def _read_picture(self, typed: str) -> list[Picture]:
        """A terminal quotes a file that is dropped on it. A mistake is told, and the chat goes on."""
        try:
            if fault := picture_fault(self._processor):
                raise BadRow(f"has a picture, but {fault}.")
            open_picture(picture := Folders().find(typed.strip().strip("'\"")))
        except BadRow as problem:
            announce(f"that line {problem}")
            return []
        return [picture]

    def _answer(self, messages: list[dict[str, Any]]) -> str | None:
        try:
            inputs = self._format.inputs(self._tokenizer, messages, self._processor)
        except BadRow as problem:
            announce(f"that message {problem}")
            return None
        except TemplateError as error:
            raise FlashPipeError(f"The chat template refuses this chat: {error}. Leave --system out.") from error
        ids = inputs["input_ids"][0]
        if (room := min(self._max_new_tokens, self._context - len(ids))) < 1:
            announce(f"that passes the model's context of {self._context:,} tokens. Shorten it, or type {_NEW_CHAT}")
            return None
        generated = self._model.generate(
            **send_to_device(inputs, self._model.device),
            max_new_tokens=room,
            pad_token_id=self._tokenizer.eos_token_id,
            streamer=TextStreamer(self._tokenizer, skip_prompt=True, skip_special_tokens=True),
            **self._sampling,
        )
        if generated.shape[1] - len(ids) == room:
            announce(f"the answer was stopped after {room:,} tokens")
        return str(self._tokenizer.decode(generated[0, len(ids) :], skip_special_tokens=True))


def _base_of(arguments: argparse.Namespace, adapter: StoredAdapter | None, device: torch.device) -> Pretrained:
    if adapter is None and arguments.model:
        raise FlashPipeError(f"--model names an adapter's base, but {arguments.folder} is no adapter. Leave it out.")
    name = adapter.base_name(arguments.model) if adapter else arguments.folder
    widens = device.type == "cpu" and cpu_lacks_bfloat16()
    options = {"dtype": torch.float32 if widens else "auto", "trust_remote_code": arguments.trust_remote_code}
    pretrained = Pretrained(name, **options)
    quantization = arguments.quantization or (adapter.base_quantization() if adapter else None)
    if quantization is None or quantization == "none":
        return pretrained
    return Pretrained(name, **options, quantization_config=bitsandbytes_config(quantization, pretrained.dtype))


def _load(pretrained: Pretrained, adapter: StoredAdapter | None, cutter: Cutter) -> Any:
    """Alone, the model is not cut, and so keeps transformers' own caches."""
    pretrained.agree_on_family()
    if adapter is not None:
        adapter = adapter.fitted_to(pretrained)
        adapter.require_fit(add_adapters(pretrained.empty_model(quantized=False), adapter.config(), seed=0))
    if count_ranks() > 1:
        with contextlib.redirect_stdout(io.StringIO()):  # its plan is for training
            model = cutter.load_pretrained(pretrained, None).model
    else:
        announce(f"loading the weights of {pretrained.name}")
        pretrained.load_into(model := pretrained.empty_model(cutter.device), cutter.device, has_bar=True)
    if adapter is not None:
        adapter.load_into(model := add_adapters(without_adapters(model), adapter.config(), seed=0))
    return model.eval()


def _read_line() -> str | None:
    try:
        return input("> " if sys.stdin.isatty() else "")
    except EOFError:
        return None


if __name__ == "__main__":
    sys.exit(main())
