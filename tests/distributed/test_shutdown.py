import os
import subprocess
import sys

import pytest

from tests.ranks import LOOPBACK

# gloo's threads get the core only while the main thread sleeps, as on a busy machine.
SCRIPT = """
import atexit, os, pathlib, weakref
import torch, torch.distributed as dist

atexit.register(lambda: print("held" if reference() is not None else "freed"))
import hf_flashpipe.distributed.groups

dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
core = {min(os.sched_getaffinity(0))}
for thread in pathlib.Path("/proc/self/task").iterdir():
    os.sched_setaffinity(int(thread.name), core)
    if "gloo" in (thread / "comm").read_text():
        os.sched_setscheduler(int(thread.name), os.SCHED_IDLE, os.sched_param(0))
tensor = torch.ones(2**20)
reference = weakref.ref(tensor)
dist.all_gather([torch.empty_like(tensor)], tensor, async_op=True)
del tensor
"""


@pytest.mark.skipif(sys.platform != "linux", reason="it sets the priority of threads")
def test_a_process_exits_only_after_gloo_has_freed_its_last_tensors():
    ended = subprocess.run(
        [sys.executable, "-c", SCRIPT], env=os.environ | LOOPBACK, capture_output=True, text=True, timeout=120
    )
    assert (ended.returncode, ended.stdout) == (0, "freed\n"), ended.stderr
