"""The figure of error against sample size."""

from collections import defaultdict

from matplotlib import colormaps, ticker
from matplotlib.figure import Figure

from jaxbreg.studies.configs.design import Cell, Design
from jaxbreg.studies.configs.summary import Errors, truth_of


def error_figure(design: Design, errors: dict[Cell, Errors]) -> Figure:
    """A panel for each outlier count, and in it a line for each estimator."""
    figure = Figure(figsize=(3.6 * len(design.outliers) + 3.4, 4.6), layout="constrained")
    panels = figure.subplots(1, len(design.outliers), sharey=True, squeeze=False)[0]
    names = list(dict.fromkeys(estimator.name for estimator in design.estimators))
    sizes, lines = sorted(design.sizes), {}
    for outliers, axes in zip(design.outliers, panels, strict=True):
        seen: defaultdict[str, int] = defaultdict(int)
        for name, alpha in (e for e in design.estimators_for(outliers) if not e.recipe.is_test):
            (lines[name if alpha is None else f"{name}, α = {alpha:g}"],) = axes.loglog(
                sizes,
                [errors[Cell(name, alpha, n, outliers)].mean for n in sizes],
                ["o-", "s--", "^:", "d-."][seen[name] % 4],
                color=colormaps["tab10"](names.index(name) % 10),
                markersize=4,
            )
            seen[name] += 1
        axes.set(title=f"{outliers} outliers", xlabel="n")
        axes.set_xticks(sizes, map(str, sizes))
        axes.xaxis.set_minor_locator(ticker.NullLocator())
        axes.grid(alpha=0.3)
    panels[0].set_ylabel(f"mean {'relative' if truth_of(design) else 'absolute'} error of L1")
    labels = sorted(lines)
    figure.legend(
        [lines[label] for label in labels], labels, loc="outside right center", fontsize=8
    )
    return figure
