"""Runs a script on the stand-in card: `accelerate launch ... -m tests.stand_in_card script.py arguments`."""

import runpy
import sys

from tests import stand_in_card

stand_in_card.install()
del sys.argv[0]
with stand_in_card.checked():
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as end:
        if end.code:
            raise
