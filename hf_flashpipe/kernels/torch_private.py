"""The private parts of torch that we use."""

import torch

# `scaled_dot_product_attention` runs these two on a CPU, but hides the log-sum-exp that our backward needs.
fused_cpu_attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu.default
fused_cpu_attention_backward = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward.default

# And these two where it chooses cuDNN.
cudnn_attention = torch.ops.aten._scaled_dot_product_cudnn_attention.default
cudnn_attention_backward = torch.ops.aten._scaled_dot_product_cudnn_attention_backward.default

# Fails on the device, so the host need not wait for the value.
assert_on_device = torch._assert_async
