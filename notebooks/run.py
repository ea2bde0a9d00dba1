"""Execute the notebooks of this folder, and stop at the first cell that fails."""

import argparse
import os
from pathlib import Path

import nbformat
from nbclient import NotebookClient

FOLDER = Path(__file__).resolve().parent


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="by default, all of them")
    parser.add_argument("--write", action="store_true", help="store the outputs in the notebooks")
    arguments = parser.parse_args()
    for path in arguments.notebooks or sorted(FOLDER.glob("*.ipynb")):
        print(path.name, flush=True)
        notebook = nbformat.read(path, as_version=4)
        client = NotebookClient(notebook, timeout=300, record_timing=False, coalesce_streams=True)
        client.execute(cwd=FOLDER, env=_environment())
        if arguments.write:
            nbformat.write(notebook, path)


def _environment() -> dict[str, str]:
    """A headless backend, as CI often sets, would leave the notebooks without their pictures."""
    return {name: value for name, value in os.environ.items() if name != "MPLBACKEND"}


if __name__ == "__main__":
    main()
