"""How values pass between threads in a persistent kernel. This is all that tells the tiers apart.

A message is a buffer that many threads fill and then all read from shared memory. Messages alternate between two
buffers, and no part of message n+1 is sent until its sender has read message n. So whoever has received message n+1
knows that nobody still reads message n, and may send n+2 over it: one wait per message is enough.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

from ..plan.geometry import BARRIER_BYTES, SIGNAL_BYTES, Geometry, ceil
from . import ptx
from .compiler import Jitted, each, int32, jit

# Waits are bounded in time, not in tries, which a sanitizer or a shared GPU would use up.
PATIENCE_NS = 20 * 10**9


class Line(NamedTuple):
    """A block's connection to its group."""

    base: int  # the address of its shared memory
    tiles: int  # how many the group takes in turn
    rank: int
    mail: int  # the grid tier's addresses: the group's messages, and its count of those posted
    signal: int


class Message(NamedTuple):
    """Each tile has its own series of messages, numbered from 0. Tiles are received in order."""

    number: int
    tile: int
    line: Line


class Exchange(NamedTuple):
    """A place in a message is given as `base` plus its offset in the message."""

    send: Callable[..., None]  # (rank of the receiving block, place, lanes, message)
    receive: Callable[..., int]  # (message): waits for all of it, and returns what to add to a place to read it
    open: Callable[..., None]  # (line), before the first message
    post: Callable[..., None]  # (message), by every thread, after the block's last send for it
    close: Callable[..., None]  # (line), after the last message has been received
    everyone: tuple[int, ...] = (0,)  # the ranks to send to, so that all blocks get the same


@jit
def _nothing(_: Jitted) -> None:
    pass


def _waiter(arrived: Jitted) -> Jitted:
    """`wait(address, value)`, until `arrived` says so of them."""

    @jit
    def wait(address: int, value: int) -> None:
        if not arrived(address, value):
            deadline = ptx.nanoseconds() + PATIENCE_NS
            while not arrived(address, value):
                if ptx.nanoseconds() > deadline:
                    ptx.trap()

    return wait


@functools.cache
def within(sync: Jitted, start: int, spacing: int) -> Exchange:
    """Messages among the threads that `sync` joins, a warp or a block, in two buffers `spacing` bytes apart."""

    @jit
    def send(rank: int, place: int, lanes: Jitted, message: Message) -> None:
        ptx.store_shared(place + start + (message.number & 1) * spacing, lanes)

    @jit
    def receive(message: Message) -> int:
        sync()
        return int32(start + (message.number & 1) * spacing)

    return Exchange(send, receive, _nothing, _nothing, _nothing)


def between_blocks(g: Geometry) -> Exchange:
    """Messages among all the blocks that share the weights."""
    if g.tier == "block":
        return within(ptx.sync_block, g.tile_start, g.group_bytes * g.within_warp)
    if g.tier == "cluster":
        return _in_cluster(g.blocks, g.tile_start + g.parked_bytes, g.tile_bytes, g.group_bytes)
    return _in_grid(g.blocks, g.threads, g.tile_start, g.tile_bytes, g.group_bytes, g.mail_bytes)


@functools.cache
def _in_cluster(blocks: int, start: int, stride: int, size: int) -> Exchange:
    """Senders store into the receiver's shared memory, where an mbarrier counts the bytes."""
    wait = _waiter(ptx.try_wait)

    @jit
    def buffer(message: Message) -> int:
        return int32(start + message.tile * stride + BARRIER_BYTES + (message.number & 1) * size)

    @jit
    def barrier(message: Message) -> int:
        return int32(message.line.base + start + message.tile * stride + (message.number & 1) * 8)

    @jit
    def open_(line: Line) -> None:
        if ptx.thread() == 0:
            for tile in range(line.tiles):
                ptx.create_barrier(line.base + start + tile * stride)
                ptx.create_barrier(line.base + start + tile * stride + 8)
            ptx.publish_barriers()
        ptx.sync_cluster()  # no block may be sent to before it runs and has its barriers

    @jit
    def send(rank: int, place: int, lanes: Jitted, message: Message) -> None:
        ptx.store_remote(rank, place + buffer(message), barrier(message), lanes)

    @jit
    def receive(message: Message) -> int:
        ptx.expect_bytes(ptx.thread() == 0, barrier(message), size)
        wait(barrier(message), int32(message.number >> 1 & 1))
        ptx.sync_warp()  # threads may leave the wait apart, and mma needs the whole warp
        return buffer(message)

    @jit
    def close(line: Line) -> None:
        ptx.sync_cluster()  # no block may exit while a store between it and a peer is on its way

    return Exchange(send, receive, open_, _nothing, close, tuple(range(blocks)))


@jit
def _has_reached(signal: int, count: int) -> bool:
    return int32(ptx.load_acquire(signal) - count) >= 0  # also once the counter has wrapped round


@functools.cache
def _in_grid(blocks: int, threads: int, start: int, stride: int, size: int, mail_bytes: int) -> Exchange:
    """Senders store into global memory, and receivers copy from there.

    A flag costs a fence and a trip to L2, so one serves all tiles of a step: each block adds 1 to the group's counter
    after its last tile, and waits for all blocks before its first. Nobody posts step n+1 before the count for step n
    is complete, so a quick block cannot make up for a slow one. Each copy after the first runs during the turn before.
    """
    wait = _waiter(_has_reached)
    inbox = size if mail_bytes > size else 0
    rounds, ragged = tuple(16 * threads * i for i in range(ceil(size, 16 * threads))), size % (16 * threads) > 0

    @jit
    def mailbox(rank: int, number: int, tile: int, line: Line) -> int:
        return line.mail + int32((2 * tile + (number & 1)) * mail_bytes + rank * inbox)

    @jit
    def buffer(tile: int, line: Line) -> int:
        return int32(start + line.tiles * stride + (tile & 1) * size)

    @jit
    def send(rank: int, place: int, lanes: Jitted, message: Message) -> None:
        number, tile, line = message
        ptx.store_global(mailbox(rank, number, tile, line) + int32(place - line.base), lanes)

    @jit
    def post(message: Message) -> None:
        if int32(message.tile + 1) == message.line.tiles:
            ptx.sync_block()
            ptx.increment_release(ptx.thread() == 0, message.line.signal)

    @jit
    def copy_round(offset: int, target: int, source: int) -> None:
        live = not ragged or offset + 16 * ptx.thread() < size
        ptx.copy_async(live, target + offset, source + offset)

    @jit
    def copy(number: int, tile: int, line: Line) -> None:
        own = int32(16 * ptx.thread())
        target, source = int32(line.base + buffer(tile, line) + own), mailbox(line.rank, number, tile, line) + own
        each(copy_round, rounds, target, source)

    @jit
    def receive(message: Message) -> int:
        number, tile, line = message
        if tile == 0:
            if ptx.thread() == 0:
                wait(line.signal, int32((number + 1) * blocks))
            ptx.sync_block()
            copy(number, tile, line)
        ptx.wait_for_copies()
        ptx.sync_block()
        if int32(tile + 1) < line.tiles:
            copy(number, int32(tile + 1), line)
        return buffer(tile, line)

    return Exchange(send, receive, _nothing, post, _nothing)


@jit
def connect(a: Jitted, group: int, rank: int, tiles: int, mail_bytes: int) -> Line:
    """`group` is numbered over all directions and heads."""
    base = ptx.pinned(ptx.shared_base())
    return Line(base, tiles, rank, a.mail + group * tiles * 2 * mail_bytes, a.signals + group * SIGNAL_BYTES)
