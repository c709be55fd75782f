"""The native player, on C functions that note what they are given."""

import ctypes

import pytest

from rnnfast_kernels.cuda.runtime.playlist import ARGUMENTS, HANDLE, STREAM, Function, Later, Playlist


class Listener:
    def __init__(self, count, fails_at=None):
        self.calls = []

        def note(*arguments):
            self.calls.append(arguments)
            return -7 if len(self.calls) == fails_at else 0

        def fail(status):
            raise OSError(status)

        self._callback = ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)(note)
        self.function = Function(ctypes.cast(self._callback, ctypes.c_void_p).value, fail)


def test_every_argument_arrives_whole():
    listener, playlist, values = Listener(ARGUMENTS), Playlist(), [(-2) ** (40 + n) for n in range(ARGUMENTS - 2)]
    playlist.call(listener.function, STREAM, HANDLE, *values)
    playlist.finish()(5, 6, [])
    assert listener.calls == [(5, 6, *values)]


def test_addresses_move_with_each_repetition_and_null_stays_null():
    listener, playlist = Listener(3), Playlist()
    first, second = playlist.slot(), playlist.slot()
    with playlist.repeat(3):
        playlist.call(listener.function, first.moving(-8) + 16, second + 4, Later(None, 1, 1))
    with playlist.repeat(1):
        playlist.call(listener.function, first, 0, 9)
    play = playlist.finish()
    for addresses, fixed in (([100, 200], 204), ([100, 0], 0)):
        listener.calls.clear()
        play(0, 0, addresses)
        assert listener.calls == [(116, fixed, 1), (108, fixed, 2), (100, fixed, 3), (100, 0, 9)]


def test_a_failure_stops_the_playlist():
    listener, playlist = Listener(0, fails_at=2), Playlist()
    with playlist.repeat(5):
        playlist.call(listener.function)
    with pytest.raises(OSError, match="-7"):
        playlist.finish()(0, 0, [])
    assert len(listener.calls) == 2
