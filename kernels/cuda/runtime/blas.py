"""A link's matrix products, through cublasGemmEx, which unlike `torch.mm` takes its precision per call."""

import ctypes
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

from ...cell.step import Link
from ...problem import Problem
from ..plan.arguments import SIZES
from .playlist import HANDLE, Function, Playlist

DATA_TYPES = {"float32": 0, "float64": 1, "float16": 2, "bfloat16": 14}
# On float32, plain COMPUTE_32 would follow the handle's math mode, whatever torch's setting for this kind of call.
COMPUTE_32, COMPUTE_32_PEDANTIC, COMPUTE_64, COMPUTE_TF32 = 68, 69, 70, 77
DEFAULT_ALGORITHM = -1
_SCALARS = {kind: (kind * 2)(0, 1) for kind in (ctypes.c_float, ctypes.c_double)}


class Matrix(NamedTuple):
    """Row-major. Distances count elements."""

    address: Any
    pitch: int  # from one row to the next
    head: int = 0  # from one head's part to the next


class Factors(NamedTuple):
    """`result = source @ weight.T` for `rows` rows, or the gradients of any of them."""

    link: Link
    result: Matrix
    source: Matrix
    parameters: Sequence[Any]  # the addresses of all of one direction's
    rows: int


def _fail(status: int) -> NoReturn:
    raise RuntimeError(f"cuBLAS failed with status {status}")


class Blas:
    """Products in one dtype and precision. 16-bit types are summed in float32."""

    def __init__(self, dtype: str, tf32: bool, find: Callable[[str], int]) -> None:
        """`find` gives the address of one of cuBLAS's functions."""
        self._gemm, self._batched = (Function(find(n), _fail) for n in ("cublasGemmEx", "cublasGemmStridedBatchedEx"))
        self._type, self._size = DATA_TYPES[dtype], SIZES[dtype]
        single = COMPUTE_TF32 if tf32 else COMPUTE_32_PEDANTIC
        self._compute = {"float32": single, "float64": COMPUTE_64}.get(dtype, COMPUTE_32)
        scalar = ctypes.c_double if dtype == "float64" else ctypes.c_float
        self._zero, self._one = (ctypes.addressof(_SCALARS[scalar]) + n * ctypes.sizeof(scalar) for n in (0, 1))

    def result(self, playlist: Playlist, problem: Problem, f: Factors) -> None:
        for result, source, weight, units, width in self._blocks(problem, f):
            self.multiply(playlist, "NT", result, source, weight, f.rows, units, width, f.link.heads)

    def source_gradient(self, playlist: Playlist, problem: Problem, f: Factors, add: bool) -> None:
        for n, (result, source, weight, units, width) in enumerate(self._blocks(problem, f)):
            self.multiply(playlist, "NN", source, result, weight, f.rows, width, units, f.link.heads, add or n > 0)

    def weight_gradient(self, playlist: Playlist, problem: Problem, f: Factors) -> None:
        for result, source, weight, units, width in self._blocks(problem, f):
            self.multiply(playlist, "TN", weight, result, source, units, width, f.rows, f.link.heads)

    def _blocks(self, problem: Problem, f: Factors) -> Iterator[tuple[Matrix, Matrix, Matrix, int, int]]:
        """The three matrices, and the shape of a head's weights. Only within one gate are heads evenly spaced."""
        link, units = f.link, problem.units(f.link)
        assert link.weight
        width, own = problem.width(link.source) // link.heads, units // link.heads
        for gate in range(link.gates if link.heads > 1 else 1):
            result = Matrix(f.result.address + self._size * gate * units, f.result.pitch, own)
            offset = self._size * (link.weight.gate + gate) * units * width
            weight = Matrix(f.parameters[link.weight.parameter] + offset, width, own * width)
            yield result, f.source._replace(head=width), weight, own if link.heads > 1 else link.gates * units, width

    def multiply(
        self,
        playlist: Playlist,
        form: str,
        out: Matrix,
        a: Matrix,
        b: Matrix,
        m: int,
        n: int,
        k: int,
        heads: int = 1,
        add: bool = False,
    ) -> None:
        """out (m, n) = a @ b, summed over k, or += with `add`. A "T" in `form`, such as "NT", transposes a factor."""
        batched = heads > 1

        def described(matrix: Matrix) -> tuple[Any, ...]:
            return matrix.address, self._type, matrix.pitch, *[matrix.head] * batched

        # cuBLAS reads matrices by columns, so it sees each one transposed, and computes out.T = b.T @ a.T.
        playlist.call(
            self._batched if batched else self._gemm,
            *(HANDLE, form[1] == "T", form[0] == "T", n, m, k),
            *(self._one, *described(b), *described(a), self._one if add else self._zero, *described(out)),
            *(*[heads] * batched, self._compute, DEFAULT_ALGORITHM),
        )
