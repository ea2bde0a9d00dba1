"""The host side of fitting: kernels, rounds, threads and devices."""
