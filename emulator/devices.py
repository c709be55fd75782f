"""GPUs as plain descriptions, and how many blocks of a kernel each can hold."""

from dataclasses import dataclass

KB = 1024
MAX_THREADS, MAX_BLOCK, MAX_GRID = 1024, (1024, 1024, 64), (2**31 - 1, 65535, 65535)
REGISTERS = 65536  # per SM, and per block; in four equal files, each of which holds whole warps
DEFAULT_SHARED, RESERVED_SHARED = 48 * KB, KB  # per block
PORTABLE_CLUSTER = 8


def round_up(count, unit):
    return -(-count // unit) * unit


@dataclass(frozen=True)
class Device:
    name: str
    cc: tuple[int, int]
    sm_count: int
    shared_per_sm: int
    threads_per_sm: int
    blocks_per_sm: int
    l2_size: int
    max_cluster: int = 0  # 0 for a device that has no clusters
    sm_groups: tuple[int, ...] = ()  # a cluster's SMs come from one group (GPC); `sm_count` takes the first of them

    @property
    def shared_per_block(self):
        """The most that a kernel can opt in to."""
        return self.shared_per_sm - RESERVED_SHARED

    def occupancy(self, registers, threads, shared):
        """Blocks per SM; 0 if the block cannot launch at all. Registers go to a warp in units of 256."""
        warps = round_up(threads, 32) // 32
        return min(
            self.blocks_per_sm,
            self.threads_per_sm // 32 // warps,
            REGISTERS // 4 // round_up(32 * registers, 256) * 4 // warps,
            self.shared_per_sm // round_up(shared + RESERVED_SHARED, 128),
        )

    def resident_clusters(self, occupancy, size):
        if size == 1:
            return occupancy * self.sm_count
        groups = [min(sms, self.sm_count - sum(self.sm_groups[:n])) for n, sms in enumerate(self.sm_groups)]
        return sum(sms * occupancy // size for sms in groups if sms >= size)


# The groups vary from chip to chip. H100's are chosen to hold 15 clusters of 8 at one block per SM.
H100 = Device("Emulated H100", (9, 0), 132, 228 * KB, 2048, 32, 50 * KB**2, 16, (18, 18, 18, 18, 16, 16, 16, 12))
A100 = Device("Emulated A100", (8, 0), 108, 164 * KB, 2048, 32, 40 * KB**2)
SM89 = Device("Emulated RTX 4090", (8, 9), 128, 100 * KB, 1536, 24, 72 * KB**2)
SM120 = Device("Emulated RTX 5090", (12, 0), 170, 100 * KB, 1536, 24, 96 * KB**2, 8, (16,) * 8 + (14,) * 3)
DEVICES = {"sm_80": A100, "sm_89": SM89, "sm_90": H100, "sm_120": SM120}


def attributes(device):
    """CU_DEVICE_ATTRIBUTE_* values, by the rest of the name."""
    return {
        "COMPUTE_CAPABILITY_MAJOR": device.cc[0],
        "COMPUTE_CAPABILITY_MINOR": device.cc[1],
        "MULTIPROCESSOR_COUNT": device.sm_count,
        "WARP_SIZE": 32,
        "MAX_THREADS_PER_BLOCK": MAX_THREADS,
        "MAX_THREADS_PER_MULTIPROCESSOR": device.threads_per_sm,
        "MAX_BLOCKS_PER_MULTIPROCESSOR": device.blocks_per_sm,
        "MAX_REGISTERS_PER_BLOCK": REGISTERS,
        "MAX_REGISTERS_PER_MULTIPROCESSOR": REGISTERS,
        "MAX_SHARED_MEMORY_PER_BLOCK": DEFAULT_SHARED,
        "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": device.shared_per_block,
        "MAX_SHARED_MEMORY_PER_MULTIPROCESSOR": device.shared_per_sm,
        "RESERVED_SHARED_MEMORY_PER_BLOCK": RESERVED_SHARED,
        "L2_CACHE_SIZE": device.l2_size,
        "COOPERATIVE_LAUNCH": 1,
        "CLUSTER_LAUNCH": int(device.max_cluster > 0),
        **{f"MAX_BLOCK_DIM_{axis}": size for axis, size in zip("XYZ", MAX_BLOCK, strict=True)},
        **{f"MAX_GRID_DIM_{axis}": size for axis, size in zip("XYZ", MAX_GRID, strict=True)},
    }
