"""Compiled code kept between runs. JAX runs what it finds there, so the folder must be private."""

import os
import stat
from pathlib import Path

import jax

from jaxfit.cli.terminal import tell


def enable() -> None:
    if jax.config.values["jax_compilation_cache_dir"]:  # the user has a cache of their own
        return
    try:
        home = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
        chosen = os.environ.get("JAXFIT_CACHE_DIR", Path(home, "jaxfit"))
        if not chosen:
            return
        folder = Path(chosen).resolve()
        folder.parent.mkdir(0o700, parents=True, exist_ok=True)
        folder.mkdir(0o700, exist_ok=True)
    except (OSError, RuntimeError):  # with no home to write to, the command is only slower
        return
    if not is_private(folder):
        tell("warning", f"others can write to {folder}, so it is not used; set JAXFIT_CACHE_DIR")
    elif os.access(folder, os.W_OK):
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


def is_private(folder: Path) -> bool:
    """Whether nobody else can write in the folder, or swap it for another."""
    if not hasattr(os, "getuid"):
        return folder.is_relative_to(Path.home())
    own = folder.stat()
    user = os.getuid()
    if own.st_uid != user or own.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return False
    for above in (parent.stat() for parent in folder.parents):
        # Many systems give each user a group of their own, and let that group write.
        others = stat.S_IWOTH | (stat.S_IWGRP if above.st_gid != user else 0)
        can_swap = above.st_mode & others and not above.st_mode & stat.S_ISVTX
        if above.st_uid not in (0, user) or can_swap:
            return False
    return True
