"""The `quivers` command. Each command imports what it needs when it runs, so that `--help` is instant."""

from __future__ import annotations

import io
import sys
from typing import Any

import click

from quivers.cli.changepoints import detect, watch
from quivers.cli.check import check
from quivers.cli.common import INTERRUPTED, note
from quivers.cli.compare import compare, criticise
from quivers.cli.draft import draft
from quivers.cli.editing import format_files, lsp
from quivers.cli.effects import effects, summary
from quivers.cli.fit import calibrate, fit
from quivers.cli.predict import predict, simulate
from quivers.errors import QuiversError


class _Commands(click.Group):
    def main(self, *arguments: Any, **options: Any) -> Any:
        # As on standard error, a character that the encoding lacks is spelt out.
        if isinstance(sys.stdout, io.TextIOWrapper):
            sys.stdout.reconfigure(errors="backslashreplace")
        return super().main(*arguments, **options)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except QuiversError as error:
            raise click.ClickException(str(error)) from None
        except KeyboardInterrupt:
            note("Interrupted.")
            ctx.exit(INTERRUPTED)


@click.group(
    cls=_Commands,
    commands=[
        calibrate,
        check,
        compare,
        criticise,
        detect,
        draft,
        effects,
        fit,
        format_files,
        lsp,
        predict,
        simulate,
        summary,
        watch,
    ],
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="quivers")
def main() -> None:
    """Fit Bayesian models written in the Quivers language."""
