import pytest

from tests.ranks import Ranks
from tests.tiny import tiny_model, tiny_tokenizer


@pytest.fixture(scope="session")
def sources(tmp_path_factory):
    """Folders of a tiny Llama, by whether its head is tied. Its sizes suit 4-bit weights."""
    folders = {tied: tmp_path_factory.mktemp("model") for tied in (False, True)}
    for tied, folder in folders.items():
        tiny_model(hidden_size=64, intermediate_size=64, head_dim=16, tie_word_embeddings=tied).save_pretrained(folder)
        tiny_tokenizer().save_pretrained(folder)
    return folders


@pytest.fixture(scope="module")
def processes(tmp_path_factory):
    """`processes(name, count)` are ranks that only the tests of that name and count use."""
    groups, cache = {}, str(tmp_path_factory.mktemp("cache"))
    yield lambda name, count: groups.setdefault((name, count), Ranks(count, cache=cache, timeout=60))
    for group in groups.values():
        group.stop()
