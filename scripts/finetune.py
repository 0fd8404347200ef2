"""accelerate launch --config_file configs/accelerate.yaml --num_processes 2 scripts/finetune.py RECIPE [key=value]"""

import os
import sys

if __name__ == "__main__":
    if os.environ.get("LOCAL_RANK", "0") == "0":
        print("flashpipe: importing torch and transformers", file=sys.stderr, flush=True)
    from hf_flashpipe.commands.run_recipe import main

    sys.exit(main())
