"""The `relume` command."""

from __future__ import annotations

import io
import sys
from typing import Annotated

import typer

import relume
from relume._cli import checking, converting, drilling, importing, installing, listing, pruning, showing, stats, tagging

app = typer.Typer(
    name="relume",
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
    """See, verify, repair and convert checkpoints.

    A run is a folder, several folders, a pattern with {node}, or an s3://, gs:// or az:// URL.
    """


app.command("ls")(listing.ls)
app.command("show")(showing.show)
app.command("stats")(stats.stats)
app.command("verify")(checking.verify)
app.command("repair")(checking.repair)
app.command("diff")(converting.diff)
app.command("export")(converting.export)
app.command("import")(importing.import_)
app.command("prune")(pruning.prune)
app.command("tag")(tagging.tag)
app.command("mark-bad")(tagging.mark_bad)
app.command("drill")(drilling.drill)
app.command("comb-install")(installing.comb_install)


def main() -> None:
    """Run the command with this process's arguments."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # names may be in any script, and the locale may be ASCII
        sys.stdout.reconfigure(errors="backslashreplace")
    app(prog_name="relume")
