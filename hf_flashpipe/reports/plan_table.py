"""A plan as a table, which reads the same in a terminal and in Markdown."""

from hf_flashpipe.planner.plan import Plan, StagePlan


def format_plan(plan: Plan) -> str:
    rows = [("stage", "layers", "modules", "replicas", "ms per micro-batch")]
    for number, stage in enumerate(plan.stages):
        time = "not timed" if stage.seconds is None else f"{stage.seconds * 1000:,.1f}"
        layers = len(_layer_numbers(stage) or stage.modules)
        rows.append((str(number), str(layers), _describe_modules(stage), str(stage.replicas), time))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = [[cell.ljust(width) for cell, width in zip(row, widths, strict=True)] for row in rows]
    lines.insert(1, ["-" * width for width in widths])
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def _short_names(stage: StagePlan) -> list[str]:
    return [name.rpartition(".")[2] for name in stage.modules]


def _layer_numbers(stage: StagePlan) -> list[str]:
    return [name for name in _short_names(stage) if name.isdigit()]


def _describe_modules(stage: StagePlan) -> str:
    names, numbers = _short_names(stage), _layer_numbers(stage)
    if not numbers:
        return ", ".join(names)
    layers = f"layers {numbers[0]}-{numbers[-1]}" if len(numbers) > 1 else f"layer {numbers[0]}"
    first = names.index(numbers[0])
    return ", ".join([*names[:first], layers, *names[first + len(numbers) :]])
