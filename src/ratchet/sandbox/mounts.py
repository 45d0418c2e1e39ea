"""What a program sees of the file system: Python, the libraries that it links to, and the packages that are named."""

import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from importlib import metadata
from pathlib import Path

from packaging.requirements import Requirement

from ratchet.errors import InputError

PACKAGES = "/packages"
PYTHON = str(Path(getattr(sys, "_base_executable", sys.executable)).resolve())
"""Not that of a virtual environment, whose packages may hold reference answers."""
_SYSTEM = ("/usr/lib", "/usr/lib64", "/lib", "/lib64", "/etc/ld.so.cache")


def mounts(packages: Iterable[str]) -> Iterator[str]:
    """As bubblewrap's arguments."""
    prefixes = {Path(sys.base_prefix), Path(sys.base_prefix).resolve(), Path(PYTHON).parent.parent}
    own = {prefix / name for prefix in prefixes for name in ("lib", sys.platlibdir)}
    standard = Path(sysconfig.get_path("stdlib", vars={"installed_base": sys.base_prefix}))
    shown = [path for path in dict.fromkeys([*map(Path, _SYSTEM), *sorted(own), standard]) if path.exists()]
    above = {parent for path in [*shown, Path(PYTHON)] for parent in path.parents[:-1]} - {Path("/tmp")}
    for parent in [*sorted(above), PACKAGES, "/dev"]:  # left to itself, bubblewrap opens them to one user only
        yield from ("--dir", str(parent))
    for path in [*shown, Path(PYTHON)]:
        yield from ("--ro-bind", str(path), str(path))
    for device in ("/dev/null", "/dev/zero", "/dev/random", "/dev/urandom"):
        yield from ("--dev-bind", device, device)
    yield from ("--symlink", "/tmp", "/dev/shm", "--symlink", "/tmp/stdin", "/dev/stdin")
    installed = {*site.getsitepackages([*map(str, prefixes), "/usr", "/"]), *site.getsitepackages()}
    for folder in sorted(installed):
        if Path(folder).is_dir() and any(map(Path(folder).is_relative_to, shown)):
            yield from ("--tmpfs", folder, "--remount-ro", folder)
    for name, path in _folders(packages).items():
        yield from ("--ro-bind", str(path), f"{PACKAGES}/{name}")


def _folders(packages: Iterable[str]) -> dict[str, Path]:
    """The packages' top-level folders and modules, by name."""
    found: dict[str, Path] = {}
    names = list(packages)
    for name in names:  # which grows
        try:
            package = metadata.distribution(name)
        except (metadata.PackageNotFoundError, ValueError):
            raise InputError(f"sandbox.packages needs '{name}', which is not installed beside Ratchet.") from None
        tops = {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"} or {name}
        found |= {top: path for top in sorted(tops) if (path := Path(str(package.locate_file(top)))).exists()}
        for needed in map(Requirement, package.requires or ()):
            if needed.name not in names and (not needed.marker or needed.marker.evaluate({"extra": ""})):
                names.append(needed.name)
    return found
