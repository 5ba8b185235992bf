"""The `relume` command. It only parses and prints.

Each verb is a function that runs inside `output.answering`, which makes a failure one line and an exit code. `places`
turns its arguments into a run, with the other processes of a `launch` if there are any, and the engine does the work.
"""

from __future__ import annotations

import io
import re
import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import relume
from relume._cli import checking, converting, copying, listing, programs, showing, stats, tending
from relume._storage import bare


class _Verbs(TyperGroup):
    """The group of verbs. It takes the secrets out of every URL before a verb or a usage error can repeat them."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        if args[:1] != ["drill"]:  # whose words are another program's
            args = [
                re.sub(r"(?s)^(-[\w-]+=|-\w)?(.*)", lambda each: (each[1] or "") + bare(each[2]), word) for word in args
            ]
        return super().parse_args(ctx, args)


app = typer.Typer(
    name="relume",
    cls=_Verbs,
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"relume {relume.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """See, verify, repair, copy and convert checkpoints.

    A run is a folder, several folders, a pattern with {node}, or an s3://, gs:// or az:// URL.
    """


app.command("ls")(listing.ls)
app.command("show")(showing.show)
app.command("stats")(stats.stats)
app.command("verify")(checking.verify)
app.command("repair")(checking.repair)
app.command("copy")(copying.copy)
app.command("diff")(converting.diff)
app.command("export")(converting.export)
app.command("import")(converting.import_)
app.command("prune")(tending.prune)
app.command("tag")(tending.tag)
app.command("mark-bad")(tending.mark_bad)
app.command("drill")(programs.drill)
app.command("comb-install")(programs.comb_install)


def main() -> None:
    """Run the command with this process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be in any script, and the locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="relume")
