"""`quivers summary` and `quivers effects`: tables for a paper, from a saved fit."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from quivers.cli.common import (
    FILE,
    FORMAT,
    PICTURE,
    UNRELIABLE,
    WITHOUT,
    after_saving,
    check_shown,
    echo_table,
    plain_warnings,
    printing,
    probability,
    refuse_overwriting,
)


@click.command()
@click.argument("result", type=FILE)
@click.option("--show", multiple=True, metavar="NAME", help="Summarise this latent, index or `let`. May be repeated.")
@click.option("--draws", "as_draws", is_flag=True, help="Print the draws as CSV, with a column for each element.")
@probability(0.9)
@FORMAT
def summary(result: Path, show: tuple[str, ...], as_draws: bool, prob: float, form: str | None) -> None:
    """Summarise the RESULT that `quivers fit --output` saved."""
    if as_draws and form not in (None, "csv"):
        raise click.UsageError("--draws prints CSV, so it cannot go with another --format.")
    from quivers.data import write_table
    from quivers.results.result import read_result

    fitted = read_result(result)
    check_shown(show, fitted.binding.model.named)
    with printing():
        if as_draws:
            write_table(fitted.to_polars(show or None).to_dict())
        else:
            echo_table(fitted.summary(show or None, prob), form)
    click.get_current_context().exit(0 if fitted.converged else UNRELIABLE)


@click.command()
@click.argument("result", type=FILE)
@click.argument("predictors", nargs=-1)
@click.option("--means", is_flag=True, help="Give the outcome's mean at each level of one predictor.")
@click.option(
    "--contrasts",
    "kind",
    type=click.Choice(["difference", "ratio", "odds_ratio"]),
    help="Compare each pair of levels of one predictor.",
)
@click.option("--reference", metavar="LEVEL", help="With --contrasts: compare the others with this level alone.")
@click.option("--level", "levels", multiple=True, help="With --means or --contrasts: use this value. May be repeated.")
@click.option("--by", metavar="COLUMN", help="Give them at each level of this column.")
@click.option("--at", multiple=True, metavar="COLUMN=VALUE", help="Hold a column at this value. May be repeated.")
@click.option(
    "--groups",
    type=click.Choice(["population", "fitted"]),
    default="population",
    help="Average over the population of any groups, which is the default, or over those that were fitted.",
)
@WITHOUT
@click.option("--outcome", metavar="NAME", help="The `observe` or `let` to average, if not the only outcome.")
@click.option("--plot", type=PICTURE, help="Save a figure of the outcome against one predictor, over the data.")
@probability(0.95)
@FORMAT
def effects(
    result: Path,
    predictors: tuple[str, ...],
    means: bool,
    kind: str | None,
    reference: str | None,
    levels: tuple[str, ...],
    at: tuple[str, ...],
    plot: Path | None,
    form: str | None,
    **options: Any,
) -> None:
    """Give the average marginal effects of PREDICTORS, by default all, from the RESULT of `quivers fit --output`."""
    for is_faulty, message in (
        ((means or kind or plot) and len(predictors) != 1, "--means, --contrasts and --plot take one predictor."),
        (means and kind, "Give --means or --contrasts, but not both."),
        (reference and not kind, "--reference goes with --contrasts."),
        (levels and not (means or kind), "--level goes with --means or --contrasts."),
        (any("=" not in each for each in at), "Write --at COLUMN=VALUE."),
    ):
        if is_faulty:
            raise click.UsageError(message)
    refuse_overwriting([plot], [result])
    from quivers.results.result import read_result

    fitted = read_result(result)
    options["at"] = dict(each.split("=", 1) for each in at)
    with plain_warnings():
        if kind:
            table = fitted.contrasts(predictors[0], levels=levels or None, reference=reference, kind=kind, **options)
        elif means:
            table = fitted.marginal_means(predictors[0], levels=levels or None, **options)
        else:
            table = fitted.marginal_effects(predictors or None, **options)
        with after_saving((plot, lambda path: fitted.plot_effect(predictors[0], path, **options))):
            echo_table(table, form)
    click.get_current_context().exit(0 if fitted.converged else UNRELIABLE)
