import os

import torch

# Triton reads this when it is first imported. Without a GPU the real kernels run in its interpreter.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
