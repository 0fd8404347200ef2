"""What comes before training: the processes find each other, and the run gets its cutter and its workload."""

import contextlib
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from accelerate import PartialState
from accelerate.utils import DynamoBackend, TorchDynamoPlugin, parse_flag_from_env
from transformers import PreTrainedModel, TrainingArguments

from hf_flashpipe.distributed.gpus import refuse_unusable_gpu
from hf_flashpipe.distributed.groups import order_launches
from hf_flashpipe.distributed.launcher import watch_launcher
from hf_flashpipe.distributed.ranks import private_randomness
from hf_flashpipe.errors import FlashPipeError
from hf_flashpipe.integrations.accelerate.private import forget_lone_process_state
from hf_flashpipe.limits import MAX_BATCH_ROWS, require_within
from hf_flashpipe.models.batches import NO_LABEL
from hf_flashpipe.models.families import without_adapters
from hf_flashpipe.models.weights.adapters import add_adapters
from hf_flashpipe.models.weights.loading import Pretrained
from hf_flashpipe.pipeline.cutter import Cutter
from hf_flashpipe.pipeline.plugin import FlashPipePlugin
from hf_flashpipe.pipeline.settings import Settings
from hf_flashpipe.pipeline.whole.meeting import workload_of
from hf_flashpipe.pipeline.whole.model import WholeModel
from hf_flashpipe.planner.profile import Workload
from hf_flashpipe.runtime.layers.cuda_graphs import without_cuda_graphs

if TYPE_CHECKING:
    from peft import PeftConfig, PeftModel

_SAMPLED_ROWS = 64


def launch_cutter() -> Cutter | None:
    """That of `flashpipe launch`, if it runs this process."""
    return vars(WholeModel).get("launch_cutter")


def settings_for(plugin: object, *, use_cpu: bool) -> Settings:
    """Those of the launch, or else of the plugin that one of our own classes was given."""
    cutter = launch_cutter()
    return cutter.settings if cutter else prepare_launch(FlashPipePlugin.or_default(plugin), use_cpu=use_cpu)


def prepare_launch(plugin: FlashPipePlugin, *, use_cpu: bool) -> Settings:
    """Check the launch against the plugin, and let accelerate find the other processes. Call it before accelerate."""
    processes = dist.get_world_size() if dist.is_initialized() else int(os.environ.get("WORLD_SIZE", "1"))
    # accelerate's single-process launcher names a master only if it was asked for more processes than it starts.
    fell_back = {"ACCELERATE_DYNAMO_BACKEND", "MASTER_ADDR"} <= set(os.environ) and "RANK" not in os.environ
    if processes == 1 and fell_back and plugin.num_stages != 1:
        raise FlashPipeError(
            "accelerate launch was asked for several processes but started only one, as it does with --cpu, with "
            "distributed_type MULTI_CPU or NO, and with no config on a CPU. Launch with --multi_gpu or "
            "--config_file configs/accelerate.yaml, which serve CPUs too, or set flashpipe.num_stages to 1."
        )
    settings = Settings.resolve(plugin, processes)
    if not (use_cpu or parse_flag_from_env("ACCELERATE_USE_CPU")):
        refuse_unusable_gpu()
    watch_launcher(settings.timeout_seconds)
    if processes > 1:
        _find_other_processes(use_cpu)
    return settings


def trainer_cutter(settings: Settings, args: TrainingArguments) -> Cutter:
    PartialState(cpu=args.device.type == "cpu")  # `args` shares this state, which `prepare_launch` may have reset
    compiling = compile_options(TorchDynamoPlugin(backend=args.torch_compile_backend, mode=args.torch_compile_mode))
    liger = (args.liger_kernel_config or {}) if args.use_liger_kernel else None
    return Cutter(
        settings,
        args.device,
        args.mixed_precision,
        gradient_checkpointing=bool(args.gradient_checkpointing),
        compiling=compiling,
        liger=liger,
        batch_per_process=launch_cutter() is not None,
    )


def compile_options(dynamo: TorchDynamoPlugin) -> dict[str, Any] | None:
    return None if dynamo.backend == DynamoBackend.NO else without_cuda_graphs(dynamo.to_kwargs())


def load_stage(
    cutter: Cutter, name: str | os.PathLike[str], adapters: "PeftConfig | None", seed: int, /, **options: Any
) -> "PreTrainedModel | PeftModel":
    """Collective. `options` are `from_pretrained`'s keywords."""
    model = without_adapters(cutter.load_pretrained(pretrained := Pretrained(name, **options), adapters).model)
    if adapters is None:
        return model
    adapted = add_adapters(model, adapters, seed)
    pretrained.freeze_tower(model)
    return adapted


def step_workload(
    args: TrainingArguments, length: int, labelled_share: float = 1.0, longest: int = 0, rows_per_item: int = 1
) -> Workload:
    require_within(MAX_BATCH_ROWS, args.per_device_train_batch_size, "per_device_train_batch_size")
    workload = Workload(args.per_device_train_batch_size * rows_per_item, length, labelled_share, longest)
    return workload.with_optimizer(getattr(args.optim, "value", args.optim), args.gradient_accumulation_steps > 1)


def sample_rows(dataset: Any, column: str = "input_ids") -> list[Mapping[str, Any]]:
    """Spread over the data. None unless it is already tokenised and can be indexed."""
    if not _can_be_sampled(dataset):
        return []
    rows = (dataset[index] for index in range(0, len(dataset), -(-len(dataset) // _SAMPLED_ROWS)))
    return list(itertools.takewhile(lambda row: isinstance(row, Mapping) and column in row, rows))


def sample_workload(rows: Sequence[Mapping[str, Any]], args: TrainingArguments) -> Workload | None:
    if not rows:
        return None
    tokens = labelled = longest = 0
    for row in rows:
        length = int(sum(row["attention_mask"])) if "attention_mask" in row else len(row["input_ids"])
        tokens, longest = tokens + length, max(longest, length)
        labelled += int((torch.as_tensor(row["labels"]) != NO_LABEL).sum()) if "labels" in row else length
    return step_workload(args, max(1, tokens // len(rows)), min(1.0, labelled / max(1, tokens)), longest)


def collated_workload(
    dataset: Any, collate: Callable[[list[Any]], Any], args: TrainingArguments, config: Any
) -> Workload | None:
    """Collective. For data that only its collator tokenises. A stream isn't looked at, which might use up its rows."""
    batch: Any = {}
    if _can_be_sampled(dataset):
        indices = torch.linspace(0, len(dataset) - 1, args.per_device_train_batch_size).long().tolist()
        # The Trainer may drop columns that the collator can't take, and reports any other error itself.
        with contextlib.suppress(Exception), private_randomness(0, args.device):
            batch = dict(collate([dataset[index] for index in indices]))
    if (found := workload_of(config, batch)) is None:
        return None
    planned = step_workload(args, found.document_length, found.labelled_share, found.longest_document)
    return replace(planned, documents=found.documents, pictures=found.pictures, picture_tokens=found.picture_tokens)


def _can_be_sampled(dataset: Any) -> bool:
    is_stream = isinstance(dataset, torch.utils.data.IterableDataset)
    return not is_stream and hasattr(dataset, "__len__") and len(dataset) > 0


def _find_other_processes(use_cpu: bool) -> None:
    order_launches()
    local_processes, gpus = int(os.environ.get("LOCAL_WORLD_SIZE", "1")), torch.cuda.device_count()
    on_nccl = dist.get_backend() != "gloo" if dist.is_initialized() else not parse_flag_from_env("ACCELERATE_USE_CPU")
    if use_cpu or not torch.cuda.is_available():
        os.environ["ACCELERATE_USE_CPU"] = "true"  # without it, each CPU process believes that it is alone
    elif local_processes > gpus and on_nccl:
        raise FlashPipeError(
            f"{local_processes} processes were started on a machine with {gpus} GPU(s), and each needs its own. "
            f"Launch with --num_processes {gpus}."
        )
    forget_lone_process_state()
