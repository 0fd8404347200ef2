"""Kept for programs that import from here."""

from hf_flashpipe.commands.launch import default_processes as default_processes
