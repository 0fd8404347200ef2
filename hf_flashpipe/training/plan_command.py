"""Kept for programs that import from here."""

from hf_flashpipe.commands.plan import run_plan as run_plan
