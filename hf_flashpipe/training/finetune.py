"""Kept for programs that import from here."""

from hf_flashpipe.commands.finetune import main as main

if __name__ == "__main__":
    raise SystemExit(main())
