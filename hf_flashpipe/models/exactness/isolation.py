"""Keeps a check apart from the program that asked for it."""

import contextlib
import logging
import warnings
from collections.abc import Iterator

import torch
from accelerate.utils import patch_environment

from hf_flashpipe.kernels.precision import exact_float32
from hf_flashpipe.patches.liger import without_liger


@contextlib.contextmanager
def isolated() -> Iterator[None]:
    """Isolate the check from the caller's autocast, float32 precision, random state and logging."""
    logger = logging.getLogger("transformers")
    with contextlib.ExitStack() as stack:
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.CRITICAL)
        # Or the check would use up what the real model has to say once, such as that it lacks its fast kernels.
        for name in ("warning_once", "info_once"):
            stack.callback(setattr, logging.Logger, name, getattr(logging.Logger, name))
            setattr(logging.Logger, name, lambda *_, **__: None)
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(1)  # on busy cores, threads spend ten times the work on waiting for each other
        for context in (
            warnings.catch_warnings(action="ignore"),
            exact_float32(),
            torch.random.fork_rng(devices=[]),
            torch.inference_mode(False),
            torch.enable_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
            # Triton takes TF32 whatever torch's setting is.
            patch_environment(FLASHPIPE_BACKEND="torch", TRITON_F32_DEFAULT="ieee"),
            without_liger(),
        ):
            stack.enter_context(context)
        yield
