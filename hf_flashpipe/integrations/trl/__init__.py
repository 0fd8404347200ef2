"""TRL's trainers on a pipeline."""

import importlib.util

if importlib.util.find_spec("trl") is None:
    raise ModuleNotFoundError("This trainer needs TRL. Install it with: pip install trl", name="trl")
