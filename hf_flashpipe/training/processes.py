"""Makes sure that the processes that were asked for exist and know of each other."""

import os

import torch
from accelerate.utils import parse_flag_from_env

from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.runtime.gpus import refuse_unusable_gpu
from hf_flashpipe.runtime.groups import order_launches
from hf_flashpipe.training.accelerate_private import forget_lone_process_state
from hf_flashpipe.training.arrangement import arrange
from hf_flashpipe.training.plugin import FlashPipePlugin


def launched_processes() -> int:
    if torch.distributed.is_initialized():
        return torch.distributed.get_world_size()
    return int(os.environ.get("WORLD_SIZE", "1"))


def prepare_launch(plugin: FlashPipePlugin, *, use_cpu: bool) -> None:
    """Check the launch against the plugin, and let accelerate find the other processes. Call it before accelerate."""
    processes = launched_processes()
    _check_process_count(plugin, processes)
    if not (use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")):
        refuse_unusable_gpu()
    if processes == 1:
        return

    order_launches()
    local_processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    if use_cpu or not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"  # without it, each CPU process believes that it is alone
    elif local_processes > gpus and _would_use_nccl():
        raise FlashPipeError(
            f"{local_processes} processes were started on a machine with {gpus} GPU(s), and each needs its own. "
            f"Launch with --num_processes {gpus}."
        )
    forget_lone_process_state()


def _would_use_nccl() -> bool:
    if torch.distributed.is_initialized():
        return torch.distributed.get_backend() != "gloo"
    return not parse_flag_from_env("ACCELERATE_USE_CPU")


def _check_process_count(plugin: FlashPipePlugin, processes: int) -> None:
    # accelerate's single-process launcher names a master only if it was asked for more processes than it starts.
    fell_back = {"ACCELERATE_DYNAMO_BACKEND", "MASTER_ADDR"} <= set(os.environ) and "RANK" not in os.environ
    if processes == 1 and fell_back and plugin.num_stages != 1:
        raise FlashPipeError(
            "accelerate launch was asked for several processes but started only one, as it does with --cpu, with "
            "distributed_type MULTI_CPU or NO, and with no config on a CPU. Launch with --multi_gpu or "
            "--config_file configs/accelerate.yaml, which serve CPUs too, or set flashpipe.num_stages to 1."
        )
    arrange(plugin, processes)  # refuses a number of processes that the stages and replicas don't fit
