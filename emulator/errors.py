"""The faults that the emulator reports."""


class KernelError(Exception):
    """A fault in a kernel. The scheduler fills in `line` and `place` as the error passes through it."""

    def __init__(self, reason, threads=()):
        super().__init__(reason)
        self.reason, self.threads = reason, threads
        self.line, self.place = None, ""

    def __str__(self):
        return f"{self.reason}\n{self.place}".rstrip()


class UnknownInstruction(KernelError):
    """An opcode, modifier or operand that the emulator does not model."""


class OutOfBounds(KernelError):
    """An access outside every live tensor, or outside every shared or local variable."""


class Misaligned(KernelError):
    """An address that is not a multiple of the size of the access."""


class UnwrittenRead(KernelError):
    """A read of memory that nothing wrote."""


class Race(KernelError):
    """Two conflicting accesses with no barrier or release/acquire chain between them."""


class AsyncNotAwaited(KernelError):
    """A use of the destination of st.async or cp.async that is not ordered after the wait for it."""


class PeerNotRunning(KernelError):
    """A use of another block's shared memory that is not ordered after its start, or before its exit."""


class BadBarrier(KernelError):
    """A barrier or warp-wide instruction used in a way that PTX leaves undefined."""


class Deadlock(KernelError):
    """No thread can advance."""


class Trap(KernelError):
    """The kernel executed `trap`."""
