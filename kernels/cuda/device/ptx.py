"""The PTX instructions that Numba has no words for.

Addresses are plain integers: 32 bits in shared memory, and 64 in global memory.
"""

import functools
from collections.abc import Sequence
from typing import Any

from llvmlite import ir

from ..plan.arguments import HALVES
from .compiler import Jitted, primitive, types
from .lanes import F32, F64, I16, I32, SCALARS, Lanes, pack, unpack

I8, I64 = ir.IntType(8), ir.IntType(64)
int32, int64, void = types.int32, types.int64, types.void
_CONSTRAINT = {I16: "h", I32: "r", I64: "l", F32: "f", F64: "d"}
_SUFFIX = {I16: "b16", I32: "b32", F32: "f32", F64: "f64"}


def asm(builder: Any, text: str, inputs: Sequence[Any] = (), results: Sequence[Any] = ()) -> list[Any]:
    """Emits `text`, in program order. Its operands are numbered from $0, results first."""
    # "=&": some of these write a result before they have read all their inputs.
    constraints = [f"=&{_CONSTRAINT[kind]}" for kind in results] + [_CONSTRAINT[value.type] for value in inputs]
    kind = ir.VoidType() if not results else results[0] if len(results) == 1 else ir.LiteralStructType(results)
    signature = ir.FunctionType(kind, [value.type for value in inputs])
    value = builder.asm(signature, text, ",".join([*constraints, "~{memory}"]), inputs, True)
    value.attributes.add("convergent")
    return [value] if len(results) == 1 else [builder.extract_value(value, i) for i in range(len(results))]


def pure(builder: Any, text: str, inputs: Sequence[Any], result: Any) -> Any:
    """Emits `text`, which has one result and no side effect, so that it may be moved or dropped."""
    kinds = [value.type for value in inputs]
    constraints = "=" + ",".join(_CONSTRAINT[kind] for kind in (result, *kinds))
    return builder.asm(ir.FunctionType(result, kinds), text, constraints, inputs, False)


def _statement(text: str) -> Jitted:
    return primitive(void)(lambda builder: asm(builder, text) or None)


def if_positive(operand: int, text: str) -> str:
    """`text`, predicated on an operand being above zero. NVVM passes no predicate into assembly."""
    return f"{{\n\t.reg .pred p;\n\tsetp.gt.s32 p, ${operand}, 0;\n\t@p {text}\n\t}}"


def vector(kind: Any, count: int, start: int) -> tuple[str, str]:
    """The type suffix and the operand of an access to `count` values, which are operands `start` onwards."""
    names = ", ".join(f"${start + i}" for i in range(count))
    return (f"v{count}.{_SUFFIX[kind]}", f"{{{names}}}") if count > 1 else (_SUFFIX[kind], names)


def _register(name: str) -> Jitted:
    def read(builder: Any) -> Any:
        intrinsic = builder.module.declare_intrinsic(f"llvm.nvvm.read.ptx.sreg.{name}", fnty=ir.FunctionType(I32, []))
        return builder.call(intrinsic, [])

    return primitive(int32)(read)


thread, block_x, block_y, block_z = map(_register, ("tid.x", "ctaid.x", "ctaid.y", "ctaid.z"))
sync_warp = _statement("bar.warp.sync 0xffffffff;")
sync_block = _statement("bar.sync 0;")
sync_cluster = _statement("barrier.cluster.arrive.release;\n\tbarrier.cluster.wait.acquire;")
publish_barriers = _statement("fence.mbarrier_init.release.cluster;")
trap = _statement("trap;")


@primitive(int64)
def nanoseconds(builder: Any) -> Any:
    return asm(builder, "mov.u64 $0, %globaltimer;", results=[I64])[0]


@primitive(int32, int32)
def pinned(builder: Any, x: Any) -> Any:
    """x, by way of a shuffle with oneself. The assembler would otherwise work a thread's constant addresses out
    afresh at each step, from slow special registers, at the very points where the step waits for them."""
    return asm(builder, "shfl.sync.bfly.b32 $0, $1, 0, 31, 0xffffffff;", [x], [I32])[0]


@primitive(lambda x, distance: x, None, int32)
def butterfly(builder: Any, x: Any, distance: Any) -> Any:
    """The x of the thread whose number in the warp is this one's xor `distance`."""
    (value,) = unpack(builder, x)
    words = builder.bitcast(value, ir.VectorType(I32, 2 if value.type == F64 else 1))
    for i in map(I32, range(words.type.count)):
        inputs = [builder.extract_element(words, i), distance]
        (word,) = asm(builder, "shfl.sync.bfly.b32 $0, $1, $2, 31, 0xffffffff;", inputs, [I32])
        words = builder.insert_element(words, word, i)
    return pack(builder, [builder.bitcast(words, value.type)])


@functools.cache
def mma(dtype: str) -> Jitted:
    """`mma(a, b0, b1, c)`: a warp's (16, 8) @ (8, 8) + (16, 8), where K counts words of one TF32 or two 16-bit values.

    With g, t = divmod(lane, 4), a thread holds
    a: (g, t) (g+8, t) (g, t+4) (g+8, t+4)     b: (t, g) (t+4, g)     c: (g, 2t) (g, 2t+1) (g+8, 2t) (g+8, 2t+1)
    """
    kind, depth = (HALVES[dtype], 16) if dtype in HALVES else ("tf32", 8)
    text = f"mma.sync.aligned.m16n8k{depth}.row.col.f32.{kind}.{kind}.f32 "
    text += "{$0,$1,$2,$3}, {$4,$5,$6,$7}, {$8,$9}, {$10,$11,$12,$13};"

    @primitive(Lanes("float32", 4), Lanes("int32", 4), int32, int32, Lanes("float32", 4))
    def multiply(builder: Any, a: Any, b0: Any, b1: Any, c: Any) -> Any:
        return pack(builder, asm(builder, text, [*unpack(builder, a), b0, b1, *unpack(builder, c)], [F32] * 4))

    return multiply


# Shared memory.


@primitive(int32)
def shared_base(builder: Any) -> Any:
    """The address of the block's dynamic shared memory, a multiple of 128."""
    memory = builder.module.globals.get("shared")
    if memory is None:
        memory = ir.GlobalVariable(builder.module, ir.ArrayType(I8, 0), "shared", addrspace=3)
        memory.linkage, memory.align = "external", 128
    return builder.ptrtoint(memory, I32)


@functools.cache
def shared_loader(dtype: str, count: int) -> Jitted:
    """`load(address)` of `count` lanes in one access."""
    kind = SCALARS[dtype]
    suffix, operand = vector(kind, count, 0)

    @primitive(Lanes(dtype, count), int32)
    def load(builder: Any, address: Any) -> Any:
        text = f"ld.shared.{suffix} {operand}, [${count}];"
        return pack(builder, asm(builder, text, [address], [kind] * count))

    return load


def _storer(space: str, address_type: Any) -> Jitted:
    """`store(address, lanes)` of raw lanes in one access."""

    @primitive(void, address_type, None)
    def store(builder: Any, address: Any, lanes: Any) -> None:
        values = unpack(builder, lanes)
        suffix, operand = vector(values[0].type, len(values), 1)
        asm(builder, f"st.{space}.{suffix} [$0], {operand};", [address, *values])

    return store


store_shared = _storer("shared", int32)


# Messages through global memory. A barrier before the release, and one after the acquire, extend them to the block.

store_global = _storer("global", int64)
wait_for_copies = _statement("cp.async.wait_all;")


@primitive(void, int32, int64)
def increment_release(builder: Any, chosen: Any, counter: Any) -> None:
    """Adds 1, in the thread in which `chosen` holds."""
    asm(builder, if_positive(0, "red.release.gpu.global.add.u32 [$1], 1;"), [chosen, counter])


@primitive(int32, int64)
def load_acquire(builder: Any, counter: Any) -> Any:
    return asm(builder, "ld.acquire.gpu.global.u32 $0, [$1];", [counter], [I32])[0]


@primitive(void, int32, int32, int64)
def copy_async(builder: Any, live: Any, target: Any, source: Any) -> None:
    """Starts to copy 16 bytes from L2 to shared memory, past the registers and L1."""
    asm(builder, if_positive(0, "cp.async.cg.shared.global [$1], [$2], 16;"), [live, target, source])


# Clusters.


@primitive(void, int32)
def create_barrier(builder: Any, barrier: Any) -> None:
    """An mbarrier whose phase ends on one arrival, once the bytes that it announced are in."""
    asm(builder, "mbarrier.init.shared::cta.b64 [$0], 1;", [barrier])


@primitive(void, int32, int32, int32)
def expect_bytes(builder: Any, chosen: Any, barrier: Any, count: Any) -> None:
    """That arrival, made by the thread in which `chosen` holds. The bytes may come in before it."""
    text = if_positive(0, "mbarrier.arrive.expect_tx.shared::cta.b64 _, [$1], $2;")
    asm(builder, text, [chosen, barrier, count])


@primitive(int32, int32, int32)
def try_wait(builder: Any, barrier: Any, parity: Any) -> Any:
    """Sleeps for a while, or until the phase of this parity ends, and says whether it has."""
    text = "mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [$1], $2;"
    text = f"{{\n\t.reg .pred p;\n\t{text}\n\tselp.b32 $0, 1, 0, p;\n\t}}"
    return asm(builder, text, [barrier, parity], [I32])[0]


@primitive(void, int32, int32, int32, None)
def store_remote(builder: Any, rank: Any, address: Any, barrier: Any, lanes: Any) -> None:
    """Stores at `address` in block `rank` of the cluster, and counts the bytes on that block's `barrier`."""
    mapped = [asm(builder, "mapa.shared::cluster.u32 $0, $1, $2;", [a, rank], [I32])[0] for a in (address, barrier)]
    values = unpack(builder, lanes)
    suffix, operand = vector(values[0].type, len(values), 2)
    text = f"st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.{suffix} [$0], {operand}, [$1];"
    asm(builder, text, mapped + values)
