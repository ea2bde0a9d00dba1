"""The GPU tests and the headline benchmark, written to a file: python -m benchmarks.gpu [FILE]"""

import os
import subprocess
import sys
from pathlib import Path

# Several processes use the card in turn, so none may reserve most of its memory.
ENVIRONMENT = {**os.environ, "XLA_PYTHON_CLIENT_PREALLOCATE": "false"}
STEPS = [
    ["-c", "import jax, sys; sys.exit(jax.default_backend() != 'gpu' and 'JAX sees no GPU.')"],
    [
        "-m",
        "pytest",
        "-q",
        "tests/test_scale.py",
        "tests/test_reference.py",
        "-k",
        "real_gpu or hardest_nist",
    ],
    ["-m", "benchmarks.headline", "--fits", "2000000"],
]

if __name__ == "__main__":
    for step in STEPS:
        done = subprocess.run(
            [sys.executable, *step], env=ENVIRONMENT, stdout=subprocess.PIPE, text=True
        )
        print(done.stdout, end="")
        if step is STEPS[-1]:
            Path(sys.argv[1] if len(sys.argv) > 1 else "gpu-benchmark.md").write_text(done.stdout)
        if done.returncode:
            sys.exit(done.returncode)
