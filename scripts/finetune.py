"""accelerate launch --config_file configs/accelerate.yaml --num_processes 2 scripts/finetune.py RECIPE [key=value]"""

import sys

from hf_flashpipe.commands.finetune import main

if __name__ == "__main__":
    sys.exit(main())
