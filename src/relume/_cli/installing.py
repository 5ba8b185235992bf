"""`relume comb-install`."""

from __future__ import annotations

import shlex
from typing import Annotated

from typer import Option

from relume._cli.arguments import Json
from relume._cli.output import answering
from relume._shim import build


def comb_install(
    prefix: Annotated[str, Option(metavar="DIR", help="The folder that gets lib/ and include/.")],
    mpicc: Annotated[str, Option(metavar="COMMAND", envvar="MPICC", help="The C compiler of your MPI.")] = "mpicc",
    mpifort: Annotated[
        str | None,
        Option(
            metavar="COMMAND", help="The Fortran compiler of your MPI, or none. By default, it is the one beside mpicc."
        ),
    ] = None,
    is_json: Json = False,
) -> None:
    """Build and install libcombined.so, which gives C, C++ and Fortran programs partner-xor's five calls."""
    with answering(is_json) as output:
        installed = build.install(prefix, mpicc, mpifort)
        output.document(installed._asdict())
        for warning in installed.warnings:
            output.warn(" ".join(warning.split()))
        output.line(f"Installed in {installed.prefix}: {', '.join(installed.files)}.")
        output.line(f"The library runs {installed.python}, which every node must see. To use it:")
        output.line(f"  export PKG_CONFIG_PATH={shlex.quote(f'{installed.prefix}/lib/pkgconfig')}")
        for compiler, source in ((installed.mpicc, "program.c"), (installed.mpifort, "program.f90")):
            if compiler:
                output.line(f"  {compiler} {source} $(pkg-config --cflags --libs combined)")
