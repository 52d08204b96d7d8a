"""Each tensor's range: by the method that was asked for, or else by what reads the tensor."""

from collections.abc import Mapping

from calibrate.collect.statistics import Statistics
from calibrate.methods import ranges as methods
from calibrate.refine.consumers import Demands
from calibrate.rules.rule import INT8, Table
from qtools.dtypes import BITS, Range
from qtools.graph import Model

NEED_HISTOGRAMS = ("percentile", "mse", "kl")


def ranges_by_readers(model: Model, table: Table, statistics: Statistics, precision: str) -> dict[str, Range]:
    found, observed = Demands(model, table, statistics, precision).ranges(), statistics.ranges()
    for name, step in statistics.grids.items() if precision == INT8 else []:
        if name in found and (exact := methods.on_grid(step, observed[name], 255)):
            found[name] = exact
    return found


def ranges_by_method(
    statistics: Statistics, chosen: Mapping[str, str], precision: str, percentiles: Range | None
) -> dict[str, Range]:
    """`chosen` names each tensor's method. One without a histogram, such as a loop's inner tensor, keeps min/max."""
    found, extremes, steps = statistics.ranges(), statistics.per_sample() if chosen else {}, 2 ** BITS[precision] - 1
    for name in chosen.keys() & found.keys():
        match chosen[name], statistics.histograms.get(name):
            case "sample-percentile", _:
                found[name] = methods.sample_percentile(*extremes[name], percentiles or methods.SAMPLE_PERCENTILES)
            case "moving-average", _:
                found[name] = methods.moving_average(*extremes[name])
            case "percentile", histogram if histogram:
                found[name] = methods.percentile(histogram, percentiles or methods.VALUE_PERCENTILES)
            case "mse", histogram if histogram:
                found[name] = methods.mse(histogram, steps)
            case "kl", histogram if histogram:
                found[name] = methods.kl(histogram, steps)
    return found
