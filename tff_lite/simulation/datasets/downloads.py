"""Fetches public files into a cache that processes can share. A file there is always whole."""

import lzma
import os
import shutil
from pathlib import Path

from tff_lite.program.files import PathLike, replacing


def fetch(url: str, checksum: str, cache_dir: PathLike | None, subfolder: str = "") -> Path:
    """Returns the cached copy of `url`, unpacked if it is `.lzma`. `checksum` reads like "sha256:...".

    The cache is `cache_dir`, else `$TFF_LITE_CACHE`, else the system's folder for caches.
    """
    import filelock
    import pooch

    root = cache_dir or os.environ.get("TFF_LITE_CACHE") or pooch.os_cache("tff_lite")
    folder, name = Path(root).expanduser() / subfolder, url.rpartition("/")[2]
    target = folder / name.removesuffix(".lzma")
    if target.exists():  # Before locking, so that a read-only cache works.
        return target
    folder.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(folder / f"{name}.lock"):
        if target.exists():
            return target
        try:
            download = Path(pooch.retrieve(url, checksum, name, folder, progressbar=True))
        except (OSError, ValueError) as error:
            form = "unpacked copy" if target.name != name else "copy"
            raise OSError(
                f"Could not download {url}: {error} You can put your own {form} at {target}."
            ) from None
        if download.name != target.name:
            with lzma.open(download) as packed, replacing(target) as partial, partial.open("wb") as file:
                shutil.copyfileobj(packed, file, 1 << 20)
            download.unlink()
    return target
