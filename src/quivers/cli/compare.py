"""`quivers compare` and `quivers criticise`: rank saved fits, and check one."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import click

from quivers.cli.common import (
    FILE,
    FORMAT,
    PICTURE,
    SEED,
    UNRELIABLE,
    after_saving,
    echo_table,
    plain_warnings,
    printing,
    probability,
    refuse_overwriting,
)


@click.command()
@click.argument("results", type=FILE, nargs=-1, required=True)
@click.option("--method", type=click.Choice(["loo", "kfold", "forecast", "evidence"]), help="By default, loo.")
@click.option("--folds", type=int, help="For kfold: how many. By default 10.")
@click.option("--by", metavar="COLUMN", help="For kfold: leave out whole groups. For forecast: the time.")
@click.option("--start", type=int, help="For forecast: how many times come before the first. By default half.")
@click.option("--horizon", type=int, help="For forecast: how many times each covers. By default 1.")
@click.option("--no-refit", is_flag=True, help="For loo: do not refit where Pareto k is high.")
@click.option("--outcome", multiple=True, metavar="NAME", help="Score only this `observe`. May be repeated.")
@click.option("--pointwise", is_flag=True, help="For one result: give each value's or group's own elpd.")
@click.option("--max-seconds", default=600.0, show_default=True, help="For each model's refits in loo, or each fit.")
@SEED
@FORMAT
def compare(results: tuple[Path, ...], no_refit: bool, pointwise: bool, form: str | None, **options: Any) -> None:
    """Rank the RESULTS that `quivers fit --output` saved, best first. For one result, give its own figures."""
    if pointwise and (len(results) > 1 or options["method"] == "evidence"):
        raise click.UsageError("--pointwise takes one result, and a method of cross-validation.")
    if len({path.resolve() for path in results}) < len(results):
        raise click.UsageError("A result is given twice.")
    from quivers.comparison import ranking
    from quivers.results.result import read_result

    names = [path.stem for path in results]
    names = names if len(set(names)) == len(names) else list(map(str, results))
    options |= {"refit": False if no_refit else None, "outcome": options["outcome"] or None}
    with plain_warnings():
        table = ranking.compare(dict(zip(names, map(read_result, results), strict=True)), **options)
    shown: Any = table.estimates[names[0]] if len(results) == 1 else table
    with printing():
        echo_table(shown.pointwise if pointwise else shown, form)
    click.get_current_context().exit(0 if table.converged else UNRELIABLE)


@click.command()
@click.argument("result", type=FILE)
@click.option("--statistic", multiple=True, metavar="NAME", help="Such as mean, sd, max or zeros. May be repeated.")
@click.option("--by", metavar="COLUMN", help="Check each group of this column.")
@click.option("--prior", is_flag=True, help="Draw the replicates from the prior.")
@click.option("--outcome", metavar="NAME", help="The `observe` to check, if there are several.")
@click.option("--sensitivity", is_flag=True, help="Give the sensitivity to the priors instead, by power scaling.")
@click.option("--plot", type=PICTURE, help="Save the figure.")
@probability(0.9)
@SEED
@FORMAT
def criticise(
    result: Path, statistic: tuple[str, ...], sensitivity: bool, plot: Path | None, form: str | None, **options: Any
) -> None:
    """Give a predictive check of the RESULT that `quivers fit --output` saved."""
    if sensitivity and (statistic or any(options[name] for name in ("by", "prior", "outcome"))):
        raise click.UsageError("--sensitivity does not go with --statistic, --by, --prior or --outcome.")
    refuse_overwriting([plot], [result])
    from quivers.comparison.checks import predictive_check
    from quivers.comparison.sensitivity import prior_sensitivity
    from quivers.results.result import read_result

    fitted = read_result(result)
    with plain_warnings():
        table = prior_sensitivity(fitted) if sensitivity else predictive_check(fitted, statistic or None, **options)
        with after_saving((plot, table.plot)):
            echo_table(table, form)
    click.get_current_context().exit(UNRELIABLE if table.converged is False else 0)
