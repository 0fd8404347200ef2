import gc
import itertools
import os
import tempfile

import pytest
import torch

from tests.ranks import Ranks

# Triton reads this when it is first imported. Without a GPU the real kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ.update(TRITON_INTERPRET="1", CUDA_VISIBLE_DEVICES="")
os.environ["HF_HUB_OFFLINE"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the package anew
os.environ["FLASHPIPE_CACHE"] = ""
_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = os.environ["HF_MODULES_CACHE"] = _CACHE.name


@pytest.hookimpl(tryfirst=True)  # before -m selects
def pytest_collection_modifyitems(items):
    sampled = [item for item in items if item.get_closest_marker("sample") and "exhaustive" not in item.keywords]
    for _, cases in itertools.groupby(sampled, lambda item: item.function):
        cases = list(cases)
        [count] = cases[0].get_closest_marker("sample").args
        for case in set(cases) - {cases[turn * len(cases) // count] for turn in range(count)}:
            case.add_marker("exhaustive")


def pytest_collection_finish():
    gc.freeze()  # each Trainer collects, which would go through all that was imported


@pytest.fixture(scope="session")
def ranks():
    """`ranks(3).run(function, ...)` calls a module-level function on three processes."""
    groups = {}
    yield lambda count: groups.setdefault(count, Ranks(count, cache=_CACHE.name))
    for group in groups.values():
        group.stop()


@pytest.fixture(scope="session")
def cards():
    """`cards.run(function, ...)` calls it on two ranks with a stand-in card each, and fails on what those note."""
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("the stand-in is for machines without a card")
    with Ranks(2, cache=_CACHE.name, stand_in=True) as ranks:
        yield ranks


@pytest.fixture(scope="session")
def checkpoints(tmp_path_factory):
    """Folders of a tiny Llama with its tokenizer, by whether its head is tied."""
    from tests.tiny import tiny_model, tiny_tokenizer

    folders = {}
    for tied in (False, True):
        folders[tied] = tmp_path_factory.mktemp("tied" if tied else "untied")
        tiny_model(tie_word_embeddings=tied).save_pretrained(folders[tied], max_shard_size="10GB" if tied else "60KB")
        tiny_tokenizer().save_pretrained(folders[tied])
    return folders
