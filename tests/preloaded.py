"""What the process that ranks are forked from has imported. Each rank would otherwise spend seconds on it."""

import contextlib
import gc
import importlib
import os

MODULES = ["hf_flashpipe.recipes.finetune", "tests.pipelines", "pytest"]
# These would start CUDA, which a fork can't inherit.
WITHOUT_A_CARD = [
    "peft.tuners.lora.bnb",
    "transformers.integrations.bitsandbytes",
    "hf_flashpipe.integrations.trl.sft",
    "hf_flashpipe.integrations.trl.dpo",
]

gc.disable()
for name in MODULES + WITHOUT_A_CARD * (os.environ.get("CUDA_VISIBLE_DEVICES") == ""):
    with contextlib.suppress(ModuleNotFoundError):
        importlib.import_module(name)
gc.freeze()  # each Trainer collects, which would go through all of it
gc.enable()
