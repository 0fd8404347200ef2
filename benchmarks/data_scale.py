"""Time and memory of tokenising a large file, and of finding it in the cache. Each figure is from a fresh process."""

import argparse
import csv
import json
import multiprocessing
import os
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path

import datasets
import psutil

from benchmarks.measure import print_row
from hf_flashpipe.commands.shipping_orders import shipping_orders
from hf_flashpipe.data.corpus import load_corpus
from hf_flashpipe.data.lengths import Context
from hf_flashpipe.data.settings import DataSettings
from hf_flashpipe.data.tokenizer import load_tokenizer

_COLUMNS = ("file", "rows", "file MB", "tokens", "first s", "first MB", "cached s", "cached MB", "cache MB on disk")
_KINDS = ("pairs.jsonl", "pairs.csv", "chats.json")


def write_rows(path: Path, rows: int) -> None:
    orders = shipping_orders(2048)
    pairs = ((f"Order {row}: {orders[row % 2048]['prompt']}", orders[row % 2048]["completion"]) for row in range(rows))
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".csv":
            csv.writer(file).writerow(("prompt", "completion"))
            csv.writer(file).writerows(pairs)
        elif path.suffix == ".jsonl":
            file.writelines(json.dumps({"prompt": prompt, "completion": answer}) + "\n" for prompt, answer in pairs)
        else:
            for row, (prompt, answer) in enumerate(pairs):
                messages = [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]
                file.write(("," if row else "[") + json.dumps({"messages": messages}))
            file.write("]")


def measure(path: Path, model: str) -> tuple[float, float, int]:
    """Seconds, the peak of the memory that was added in MB, and the tokens.

    Mapped pages of the cache don't count: the system drops them when it needs room.
    """
    datasets.disable_progress_bars()
    tokenizer, process, done = load_tokenizer(model), psutil.Process(), threading.Event()

    def own_bytes() -> int:
        memory = process.memory_info()
        return memory.rss - getattr(memory, "shared", 0)

    def watch() -> None:
        while not done.wait(0.02):
            samples.append(own_bytes())

    samples = [own_bytes()]
    threading.Thread(target=watch, daemon=True).start()
    start = time.perf_counter()
    part = load_corpus(DataSettings(str(path)), tokenizer, len(tokenizer), Context()).parts["train"]
    seconds = time.perf_counter() - start
    done.set()
    return seconds, (max(own_bytes(), *samples) - samples[0]) / 1e6, int(part.column("length").sum())


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="whose tokenizer to use")
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000])
    parser.add_argument("--files", nargs="+", choices=_KINDS, default=_KINDS)
    arguments = parser.parse_args(argv)

    widths = [max(len(name), 11) for name in _COLUMNS]
    print_row(_COLUMNS, widths)
    for kind in arguments.files:
        for rows in arguments.rows:
            with tempfile.TemporaryDirectory() as folder:
                path, cache = Path(folder, kind), Path(folder, "cache")
                os.environ["HF_DATASETS_CACHE"] = str(cache)
                write_rows(path, rows)
                with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
                    first, cached = (pool.apply(measure, (path, arguments.model)) for _ in range(2))
                on_disk = sum(file.stat().st_size for file in cache.rglob("*.arrow"))
                figures = [f"{figure:,.1f}" for figure in (*first[:2], *cached[:2], on_disk / 1e6)]
                print_row([kind, f"{rows:,}", f"{path.stat().st_size / 1e6:,.0f}", f"{first[2]:,}", *figures], widths)


if __name__ == "__main__":
    main()
