"""Small made-up models and machines."""

import itertools
from dataclasses import replace

from hf_flashpipe.planner.hardware import Cluster, Link
from hf_flashpipe.planner.job import Job
from hf_flashpipe.planner.profile import Layer, Profile, Workload

MB = 10**6
FAST = Link(1e15)


def transformer(layers=12, head_ms=0.0, slowdown=1.0, tied=False):
    """At 100 tokens, a layer takes 30 ms, weighs 10 MB and saves 20 MB."""
    embedding = Layer("embedding", 0, 0, MB, 10 * MB, saved_bytes=0)
    head = Layer("head", head_ms * slowdown, 0, MB, 10 * MB, saved_bytes=0)
    costs = {"weight_backward_ms": 10 * slowdown, "saved_bytes": 20 * MB, "deferred_bytes": 10 * MB}
    body = (Layer(f"layers.{index}", 10 * slowdown, 20 * slowdown, MB, 10 * MB, **costs) for index in range(layers))
    return Profile(tuple(body), (embedding,), (head,), tied=tied, tokens=100)


def in_halves(profile):
    """Attention takes a third of each layer."""

    def halved(layer):
        third = {name: getattr(layer, name) / 3 for name in ("forward_ms", "backward_ms", "weight_backward_ms")}
        sizes = {name: getattr(layer, name) // 3 for name in ("parameter_bytes", "saved_bytes", "deferred_bytes")}
        return layer.in_halves(replace(layer, **third, **sizes)).named(
            layer.name, [f"{layer.name}.a", f"{layer.name}.m"]
        )

    return replace(profile, layers=tuple(map(halved, profile.layers)))


def job_on(workers, profile=None, *, memory=None, link=FAST, nodes=None, documents=16, **settings):
    """Unless `settings` say otherwise, with one stage per worker and one document per micro-batch."""
    cluster = Cluster.uniform(profile or transformer(), workers, memory and memory * MB, link, nodes)
    return Job(cluster, Workload(documents, 100), **{"num_stages": workers, "num_microbatches": documents, **settings})


def divisions(total, parts):
    """Every way to cut `range(total)` into so many ranges."""
    for cuts in itertools.combinations(range(1, total), parts - 1):
        yield [range(*ends) for ends in itertools.pairwise([0, *cuts, total])]


def lengths(prediction):
    return [len(span) for span in prediction.cut]
