"""Builds libcombined.so for this Python and the user's MPI, tries it, and only then installs it."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from string import Template
from typing import NamedTuple

import relume
from relume._shim.start import INTERFACE
from relume._storage import Folder
from relume.errors import CheckpointError

_SOURCES = Path(__file__).parent
_LIBRARY, _HEADER, _MODULE = "libcombined.so", "combined.h", "combined.mod"
_PKG_CONFIG = """\
prefix={prefix}
libdir=${{prefix}}/lib
includedir=${{prefix}}/include

Name: combined
Description: Checkpoint/restart for MPI programs, by Relume. Compile with the MPI's own wrappers.
Version: {version}
Cflags: -I${{includedir}}
Libs: -L${{libdir}} -Wl,-rpath,${{libdir}} -lcombined
"""
_FORTRAN_TYPES = (
    *(f"integer(c_int{bits}_t)" for bits in (8, 16, 32, 64)),
    *("real(c_float)", "real(c_double)", "complex(c_float_complex)", "complex(c_double_complex)"),
    *("logical", "character(*)"),
)
_MAX_RANK = 7

# A contiguous pointer makes the compiler refuse what would be restored wrongly: a temporary copy, a strided section,
# or a variable that is no target, and so may be kept in a register. An argument of any type and rank can't be one.
_PROTECT = """
  integer function {name}(data) result(status)
    {declaration}
    if (associated(data)) then
      status = protect_bytes(c_loc(data), {elements} * (storage_size(data, c_size_t) / 8))
    else
      status = protect_bytes(c_null_ptr, 1_c_size_t)
    end if
  end function
"""


class Installed(NamedTuple):
    """The result of an installation: its files, and the programs that it was made with."""

    prefix: str
    files: list[str]
    python: str
    mpicc: str
    mpifort: str | None
    warnings: list[str]


def install(prefix: str, mpicc: str, mpifort: str | None) -> Installed:
    """With no `mpifort`, the one beside `mpicc` is tried. With "none", there is no Fortran module."""
    if sys.platform != "linux":
        raise CheckpointError("libcombined.so can be built only on Linux. Python programs can use relume.comb.")
    folder, c = Folder(prefix), _find_compiler(mpicc, "--mpicc")
    includes, settings = _python_includes(), _settings(c)
    warnings: list[str] = []
    # In the prefix, since the temporary folder may not allow programs to run.
    os.makedirs(folder.location, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".comb-install-", dir=folder.location) as scratch:
        Path(scratch, "installation.h").write_text(settings)
        flags = ["-O2", "-fPIC", "-pthread", "-I.", *includes]
        _run([*c, *flags, "-c", _SOURCES / "combined.c", "-o", "shim.o"], scratch, "compile C")
        try:
            linker = _build_with_fortran(_fortran_compiler(mpifort, c), scratch) if mpifort != "none" else None
        except CheckpointError as error:
            if mpifort is not None:
                raise
            warnings.append(f"there is no Fortran module, since {error}")
            linker = None
        if linker is None:
            _link(c, ["shim.o"], scratch)
        _try(c, scratch)
        files = {f"lib/{_LIBRARY}": Path(scratch, _LIBRARY), f"include/{_HEADER}": _SOURCES / _HEADER}
        files |= {f"include/{_MODULE}": Path(scratch, _MODULE)} if linker else {}
        contents = {name: path.read_bytes() for name, path in files.items()}
    escaped = re.sub(r"""([\s\\"'#])""", r"\\\1", folder.location)
    contents["lib/pkgconfig/combined.pc"] = os.fsencode(_PKG_CONFIG.format(prefix=escaped, version=relume.__version__))
    for name, data in contents.items():
        folder.put(name, data)  # by a rename, so that a running job keeps the library that it has
    if linker is None:
        folder.delete(f"include/{_MODULE}")  # an earlier one would not link
    used = shlex.join(linker) if linker else None
    return Installed(folder.location, list(contents), sys.executable, shlex.join(c), used, warnings)


def _find_compiler(command: str, option: str) -> list[str]:
    try:
        name, *flags = shlex.split(command)
    except ValueError:
        name, flags = command, []
    for program, more in ((command, []), (name, flags)):
        if path := shutil.which(os.path.expanduser(program)):
            return [os.path.abspath(path), *more]
    raise CheckpointError(
        f"the compiler {command!r} was not found. Load your MPI's module or install its development package, "
        f"or give its path with {option}."
    )


def _fortran_compiler(mpifort: str | None, c: list[str]) -> list[str]:
    if mpifort is not None:
        return _find_compiler(mpifort, "--mpifort")
    # One from elsewhere on PATH might belong to another MPI.
    folder, name = os.path.split(c[0])
    for wrapper in ("mpifort", "mpif90") if "mpicc" in name else ():
        if path := shutil.which(os.path.join(folder, name.replace("mpicc", wrapper))):
            return [path]
    raise CheckpointError(f"no mpifort lies beside {c[0]}. If you need the module, name a compiler with --mpifort.")


def _python_includes() -> list[str]:
    folders = dict.fromkeys(sysconfig.get_path(name) for name in ("include", "platinclude"))
    if not any(Path(folder, "Python.h").exists() for folder in folders):
        raise CheckpointError(
            f"{sys.executable} has no Python.h in {next(iter(folders))}. Install its development package, such as "
            "python3-dev or python3-devel."
        )
    flags = [f"-I{folder}" for folder in folders]
    # Debian's pyconfig.h includes one from the system's folder, where conda's compiler does not look.
    home = Path(sysconfig.get_path("include"))
    is_split = (home.parent / (sysconfig.get_config_var("MULTIARCH") or "-") / home.name).is_dir()
    return [*flags, "-idirafter", str(home.parent)] if is_split else flags


def _libpython() -> str:
    # conda's Python is linked statically and names only that library, but has the shared one too.
    stem = f"libpython{sysconfig.get_config_var('LDVERSION')}.so"
    folders = dict.fromkeys([os.path.join(sys.base_exec_prefix, "lib"), sysconfig.get_config_var("LIBDIR") or "/lib"])
    for folder in folders:
        for name in (f"{stem}.1.0", stem):
            if os.path.isfile(path := os.path.join(folder, name)):
                return path
    raise CheckpointError(
        f"{sys.executable} has no shared library: {stem} is not in {' or '.join(folders)}. Install its libpython "
        "package, or install Relume in a Python that was built with --enable-shared."
    )


def _search_path() -> list[str]:
    """Where this process finds its packages, which may be through PYTHONPATH or the user's own folder."""
    folders = sys.path if sys.flags.isolated or getattr(sys.flags, "safe_path", False) else sys.path[1:]
    return list(dict.fromkeys(map(os.path.abspath, [*folders, str(_SOURCES.parents[1])])))


def _settings(c: list[str]) -> str:
    def literal(text: str) -> str:
        return '"' + "".join(f"\\{byte:03o}" for byte in os.fsencode(text)) + '"'

    strings = {"PYTHON": sys.executable, "LIBPYTHON": _libpython(), "MPICC": shlex.join(c)}
    return (
        f"#define INTERFACE {INTERFACE}\n"
        + "".join(f"#define {name} {literal(text)}\n" for name, text in strings.items())
        + f"static const char *const SEARCH_PATH[] = {{{', '.join(map(literal, _search_path()))}}};\n"
    )


def _fortran_source(template: str) -> str:
    """`template`, with a `COMB_Protect` for each type and rank."""
    functions = {}
    for number, (kind, rank) in enumerate(product(_FORTRAN_TYPES, range(_MAX_RANK + 1))):
        name, array = f"protect_{number}", f"contiguous, dimension({','.join(':' * rank)}), " if rank else ""
        functions[name] = _PROTECT.format(
            name=name,
            declaration=f"{kind}, pointer, {array}intent(in) :: data",
            elements="size(data, kind=c_size_t)" if rank else "1",
        )
    names = "\n".join(f"    module procedure {name}" for name in functions)
    return Template(template).substitute(protect_names=names, protect_functions="".join(functions.values()))


def _build_with_fortran(compiler: list[str], scratch: str) -> list[str]:
    Path(scratch, "combined.F90").write_text(_fortran_source((_SOURCES / "combined.F90.in").read_text()))
    command = [*compiler, "-O1", "-fPIC", "-c", "combined.F90", "-o", "module.o"]
    try:
        _run([*command, "-DHAS_MPI_F08"], scratch, "compile Fortran")
    except CheckpointError:
        _run(command, scratch, "compile Fortran")
    _link(compiler, ["shim.o", "module.o"], scratch)
    return compiler


def _link(compiler: list[str], objects: list[str], scratch: str) -> None:
    # --as-needed keeps Fortran's libraries out of C programs. With nodelete, dlclose leaves MPI's hook in place.
    flags = ["-shared", "-Wl,--as-needed", f"-Wl,-soname,{_LIBRARY}", "-Wl,-z,nodelete"]
    _run([*compiler, *flags, *objects, "-o", _LIBRARY, "-ldl", "-lpthread", "-lm"], scratch, "link a shared library")


def _try(c: list[str], scratch: str) -> None:
    """A wrong mpi4py may crash, so this is a process of its own."""
    _run([*c, _SOURCES / "probe.c", "-o", "probe", f"./{_LIBRARY}"], scratch, "link a program")
    preloaded = f"{os.environ.get('LD_PRELOAD', '')} ./{_LIBRARY}"  # a search could find an earlier installation
    code, output = _output(["./probe"], scratch, os.environ | {"LD_PRELOAD": preloaded})
    if code:
        cause = output.rpartition("COMB_Init failed: ")[2] if "Traceback" not in output else output
        crash = f"It died of signal {-code}. Is mpi4py built for the MPI of {c[0]}? " if code < 0 else ""
        raise CheckpointError(f"nothing was installed, since the library does not start: {crash}{cause}")


def _output(command: Sequence[str | Path], scratch: str, environment: dict[str, str] | None = None) -> tuple[int, str]:
    done = subprocess.run(
        command,
        cwd=scratch,
        env=environment,
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
    )
    return done.returncode, done.stdout.decode(errors="replace").strip()[-1500:]


def _run(command: Sequence[str | Path], scratch: str, purpose: str) -> None:
    code, output = _output(command, scratch)
    if code:
        raise CheckpointError(
            f"{command[0]} can't {purpose}. See that it is MPI's wrapper, and that the compiler which it calls is "
            f"installed and on PATH. It says: {output}"
        )
