"""From a stage of the plan to device code: its loads, its arithmetic and its stores, each called when it suits."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from ...cell.graph import Value, leaves
from ...cell.operations import evaluate
from ...problem import RESET, SKIP
from ..plan import places
from ..plan.places import Stage
from .compiler import Jitted, int32, jit, primitive, table, types
from .lanes import I32, Lanes, arithmetic, pack, unpack
from .sites import Site, Sites

_BITS = {places.SKIPPED: SKIP, places.RESET: RESET}


class Code(NamedTuple):
    fetch: Callable[..., Jitted]  # (a, site) -> raw
    compute: Callable[..., Jitted]  # (a, site, raw, registers) -> a tuple for each group of results, then one to store
    store: Callable[..., None]  # (that last tuple, a, site)


def code(sites: Sites, stored: Stage, results: Sequence[Sequence[Value]] = (), held: Sequence[Value] = ()) -> Code:
    """`held` names the places that are in `registers`, which may be nested tuples. Any other is fetched."""
    groups = [*results, list(stored.values())]
    values = [value for group in groups for value in group]
    fetched = [leaf for leaf in leaves(values) if leaf not in held and leaf not in _BITS]
    reads_flag, load_flag = any(leaf in _BITS for leaf in leaves(values)), sites.flag
    fetch_all = table([(sites.kinds[leaf.operation].fetch, *leaf.detail) for leaf in fetched])
    finish_all = table([(sites.kinds[leaf.operation].finish,) for leaf in fetched], zipped=True)

    lanes = Lanes(sites.real, sites.lanes)
    result = types.BaseTuple.from_types([types.BaseTuple.from_types([lanes] * len(group)) for group in groups])

    @primitive(result, types.int32, None, None)
    def work_out(builder: Any, flag: Any, loaded: Any, registers: Any) -> Any:
        scalars = iter([*unpack(builder, loaded), *unpack(builder, registers)])
        known = {leaf: pack(builder, [next(scalars) for _ in range(sites.lanes)]) for leaf in (*fetched, *held)}
        known |= {leaf: builder.icmp_signed("!=", builder.and_(flag, I32(bit)), I32(0)) for leaf, bit in _BITS.items()}
        found = iter(evaluate(values, known.__getitem__, arithmetic(builder, sites.real, sites.coarse)))
        # A constant comes back as one number.
        return [[pack(builder, (unpack(builder, next(found)) * sites.lanes)[: sites.lanes]) for _ in g] for g in groups]

    @jit
    def fetch(a: Jitted, site: Site) -> Jitted:
        return fetch_all(a, site), load_flag(a, site) if reads_flag else int32(0)

    @jit
    def compute(a: Jitted, site: Site, raw: Jitted, registers: Jitted) -> Jitted:
        return work_out(raw[1], finish_all(raw[0], a, site), registers)

    return Code(fetch, compute, storer(sites, list(stored)))


def loader(sites: Sites, values: Sequence[Value]) -> Jitted:
    """`load(a, site)`: a tuple of `values`, all from memory."""
    fetch, compute, _ = code(sites, {}, [values])
    return jit(lambda a, site: compute(a, site, fetch(a, site), ())[0])


def storer(sites: Sites, targets: Sequence[Value]) -> Jitted:
    """`store(values, a, site)`, for as many of the values as there are `targets`."""
    return table([(sites.kinds[place.operation].store, *place.detail) for place in targets], zipped=True)
