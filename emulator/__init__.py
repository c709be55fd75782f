"""Run compiled PTX on CPU tensors, behind a stand-in for the CUDA driver. See docs/emulator.md.

    driver = Driver(device=H100, seed=0)            # stands in for the module cuda.bindings.driver
    monkeypatch.setattr(backend, "driver", driver)
    driver.register(cubin, ptx)                     # before cuModuleLoadData(cubin); holds for every Driver
    with host_memory():                             # CPU tensors count as device memory in here
        layer(x)[0].sum().backward()
    driver.launches[-1].counters.instructions["mma"]

Driver(device=H100, seed=0, count=1)
    The functions of cuda.bindings.driver, with its argument types and (CUresult, ...) tuples; its types and enums are
    attributes too. A call that a real driver would refuse returns the real error code. A fault inside a kernel raises
    from cuLaunchKernelEx. No context is current until cuCtxSetCurrent, on each thread. `seed` picks the order in which
    warps and blocks advance; 0 is lockstep, the quickest. `driver.launches` lists each Launch(name, grid, block,
    cluster, shared, stream, counters); `grid` counts blocks.
    cuGetProcAddress gives cuLaunchKernelEx and cuMemsetD8Async as C functions. A fault cannot pass through their
    caller, so they return a status, and cuGetErrorName raises it.

Device, H100, A100, SM89, SM120
    Frozen dataclasses: `dataclasses.replace(H100, sm_count=8)`. `device.cc` is (major, minor).

host_memory()
    Inside it, `tensor.data_ptr()` makes the tensor's storage addressable, on any thread, and the results of
    torch.empty and its kin count as unwritten until torch or a kernel writes them.

run(ptx, *args, grid=1, block=32, cluster=1, shared=0, seed=0, name=None) -> Counters
    One launch without a driver. Arguments are CPU tensors, NumPy arrays, ints and floats, packed by parameter type.

Counters
    instructions (a Counter of warp instructions by opcode: "mma", "ld", "fma"...), barriers (warp arrivals),
    shared_wavefronts, bank_conflicts, global_sectors, minimum_sectors. `a - b` gives the difference of two launches.

KernelError, and its subclasses
    UnknownInstruction, OutOfBounds, Misaligned, UnwrittenRead, Deadlock, Race, PeerNotRunning (a missing cluster
    barrier at entry or exit), AsyncNotAwaited, BadBarrier, Trap. Each message names the PTX line and the threads.
"""

from .counters import Counters
from .devices import A100, H100, SM89, SM120, Device
from .driver import Driver, Launch
from .errors import (
    AsyncNotAwaited,
    BadBarrier,
    Deadlock,
    KernelError,
    Misaligned,
    OutOfBounds,
    PeerNotRunning,
    Race,
    Trap,
    UnknownInstruction,
    UnwrittenRead,
)
from .host import host_memory, run

__all__ = [
    "A100",
    "H100",
    "SM89",
    "SM120",
    "AsyncNotAwaited",
    "BadBarrier",
    "Counters",
    "Deadlock",
    "Device",
    "Driver",
    "KernelError",
    "Launch",
    "Misaligned",
    "OutOfBounds",
    "PeerNotRunning",
    "Race",
    "Trap",
    "UnknownInstruction",
    "UnwrittenRead",
    "host_memory",
    "run",
]
