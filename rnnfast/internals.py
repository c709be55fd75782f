"""Every private part of torch that rnnfast uses. Each is here for speed, or because torch has no public way."""

import torch

# (shape, strides, dtype): half the time of `torch.empty_strided`, which a small call would notice.
empty_cpu = torch._C._dynamo.guards._empty_strided_cpu
