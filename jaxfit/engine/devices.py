"""Which devices a job runs on."""

import functools
from typing import Any

import jax
from jaxlib import xla_client

# Below this many data values, the CPU is done before an accelerator has been fed.
_SMALL_JOB = 1 << 18


@functools.cache
def host_device() -> Any:
    """The CPU, which takes the single and the hard fits wherever the rest run."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out
        return jax.local_devices()[0]


@functools.cache
def inline_device() -> Any:
    """The CPU again, but running each program on the thread that calls it.

    JAX's own device hands it to another thread, which takes longer than a small fit and leaves the
    data in the wrong core's cache. The switch for that is global, so this is a client of our own.
    """
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=1)
    return client.devices()[0]


def choose_devices(device: Any, n_values: int) -> tuple[Any, ...]:
    """`device` is None, a platform such as "cpu" or "gpu", a JAX device, or a list of devices."""
    if device is None:
        if n_values < _SMALL_JOB or jax.default_backend() == "cpu":
            return (host_device(),)
        return tuple(jax.local_devices())
    if isinstance(device, str):
        try:
            return tuple(jax.local_devices(backend=device.lower()))
        except RuntimeError:
            raise ValueError(
                f"device={device!r} is not available: JAX sees {jax.default_backend()}. "
                "For an NVIDIA GPU, install jaxfit with its cuda extra"
            ) from None
    devices = tuple(device) if isinstance(device, list | tuple) else (device,)
    if not devices or not all(isinstance(each, jax.Device) for each in devices):
        raise TypeError(
            f"device must be 'cpu', 'gpu', a jax.Device or a list of them, not {device!r}"
        )
    return devices


def is_cpu(device: Any) -> bool:
    return device.platform == "cpu"
