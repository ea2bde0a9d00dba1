"""Which parameters enter a program linearly, read from its operations."""

import functools
from collections.abc import Collection

import numpy as np

from jaxfit.model.program import Program

# Linear in all their operands together.
_ADDITIVE = frozenset(
    """add add_any sub neg broadcast_in_dim reshape squeeze copy transpose rev slice concatenate
    pad stack unstack split tile cumsum reduce_sum reduce_window_sum fft real imag complex conj
    """.split()  # noqa: SIM905
)
_PRODUCTS = frozenset({"mul", "dot_general", "conv_general_dilated"})
# Linear in the first operand while the others stand still.
_IN_FIRST = frozenset({"div", "gather", "dynamic_slice"})


@functools.lru_cache(maxsize=256)
def linear_inputs(program: Program, candidates: tuple[int, ...]) -> tuple[int, ...]:
    """A largest run of `candidates` (input slots) in which the output is jointly linear."""
    chosen: list[int] = []
    for slot in candidates:
        if _is_affine(program, [*chosen, slot]):
            chosen.append(slot)
    return tuple(chosen)


def _is_affine(program: Program, slots: Collection[int]) -> bool:
    moving = set(slots)
    for op in program.ops:
        moves = [slot in moving for slot in op.inputs]
        if not any(moves):
            continue
        name = op.primitive.name
        if not (
            name in _ADDITIVE
            or (name in _PRODUCTS and sum(moves) == 1)
            or (name in _IN_FIRST and not any(moves[1:]))
            or (name == "select_n" and not moves[0])
            or (name == "integer_pow" and op.params["y"] == 1)
            or (name == "convert_element_type" and np.dtype(op.params["new_dtype"]).kind in "fc")
        ):
            return False
        moving.update(op.outputs)
    return True
