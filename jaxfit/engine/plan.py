"""The shape of the work for each device: how many fits and points go into a tile and a chunk."""

from typing import Any, NamedTuple

MAX_WIDTH = 65536  # a pointwise fit with more points is streamed
MAX_LANE_WIDTH = 4096  # beyond this a tile outgrows the cache, and fits go one at a time
MAX_LANE_PARAMS = 40  # likewise
MANY_PARAMS = 15  # from here on tiles are narrower
_WIDTHS = (32, 64, 256, 1024, 4096, 16384, MAX_WIDTH)
_CPU_CHUNK_BYTES = 2 << 20
_MAX_GPU_LANES = 1 << 18


class Plan(NamedTuple):
    """The static shape of a kernel.

    Attributes:
        lanes: fits in a tile; 0 for one fit at a time, by QR.
        tiles: tiles in a chunk, which is one call of the kernel. A call runs only those in use.
        depth: points in a block.
        width: room for points. A call runs only the blocks in use.
        cpu: whether to loop until done, inside one compiled function. A GPU would have to ask the
            host after each step, so there the number of steps is fixed.
    """

    lanes: int
    tiles: int
    depth: int
    width: int
    cpu: bool

    @property
    def chunk(self) -> int:
        return max(self.lanes, 1) * self.tiles


def padded(n_points: int, pointwise: bool, depth: int) -> int:
    """Room for `n_points`. Pointwise models round up to a few sizes, which share compilations."""
    if pointwise and n_points <= MAX_WIDTH:
        return next(width for width in _WIDTHS if width >= n_points)
    return -(-n_points // depth) * depth


def careful_plan(n_points: int, pointwise: bool, alone: bool) -> Plan:
    depth = min(padded(n_points, pointwise, 32), 256)
    width = padded(n_points, pointwise, depth)
    return Plan(0, 1 if alone else max(1, min(128, 65536 // width)), depth, width, True)


def cpu_plan(n_points: int, n_free: int, pointwise: bool) -> Plan:
    width = padded(n_points, pointwise, 4)
    # A whole-curve model holds its Jacobian for the tile.
    lanes = 32 if not pointwise and width * n_free > 4096 else 128 if n_free < MANY_PARAMS else 64
    return Plan(lanes, max(1, min(32, _CPU_CHUNK_BYTES // (8 * width * lanes))), 4, width, True)


def stretch_plan(on_cpu: bool, by_qr: bool) -> Plan:
    """For the sums over a stretch of one long curve, whose `width` points fill the lanes."""
    width = 1 << (18 if on_cpu else 20)
    if by_qr:
        return Plan(0, 1, 256, width, True)
    return Plan(128, 1, 4, width, True) if on_cpu else Plan(width // 64, 1, 64, width, False)


def gpu_plan(n_points: int, n_free: int, n_fits: int, device: Any) -> Plan:
    """One tile of all the points, and as many fits as suit the job and the card's free memory."""
    memory = device.memory_stats() or {}
    spare = memory.get("bytes_limit", 1 << 30) - memory.get("bytes_in_use", 0)
    per_fit = 8 * (n_points * (n_free + 6) + 8 * (n_free + 2) ** 2)
    lanes = 1 << 10
    while lanes < min(n_fits, _MAX_GPU_LANES) and 16 * lanes * per_fit < spare / 8:
        lanes *= 16  # few sizes, so few compilations
    return Plan(lanes, 1, n_points, n_points, False)
