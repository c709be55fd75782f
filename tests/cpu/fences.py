"""Tensors in guarded memory, so that a kernel's overrun cannot go unseen."""

import torch

from tests.cpu.guard import Guard

_empty = torch.empty


class Fences(Guard):
    def like(self, tensor):
        """An unwritten tensor with the same shape and strides."""
        if not tensor.is_cpu or not tensor.numel():
            return tensor
        extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        storage = torch.from_numpy(self.bytes(extent * tensor.itemsize)).untyped_storage()
        return _empty(0, dtype=tensor.dtype).set_(storage, 0, tensor.shape, tensor.stride())

    def copy(self, tensor):
        return self.like(tensor).copy_(tensor)

    def around(self, allocate):
        return lambda *args, **kwargs: self.like(allocate(*args, **kwargs))
