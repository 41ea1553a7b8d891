"""From a spec and a model to a row for each parameter, without making any state."""

import math
import warnings
from collections.abc import Iterator
from typing import Any

from optiframe import backend
from optiframe.errors import OptiframeWarning, SpecError
from optiframe.explain.table import FROZEN, Explanation, Row
from optiframe.params import ParamInfo
from optiframe.plan import guesses
from optiframe.plan.plan import SAMPLE, Plan
from optiframe.schedules import nominal
from optiframe.spec import Spec, SpecLike


def explain(spec: SpecLike, model: Any) -> Explanation:
    """Each parameter's role, layout, rule, rate, decay and state size. It prints as a table.

    `model` is whatever `Optimizer` takes. What an optimizer would warn of stands under the table.

    A notebook shows it as HTML, where as in the text `!` marks a guess that the numbers depend on,
    and `?` any other. A row's `layout` is empty if the array is taken as it is stored, and its `lr`
    and `weight_decay` are those after groups and layer decay; of a schedule, the peak. Keras's
    frozen variables are not listed.
    """
    spec, model = Spec(spec), list(model) if isinstance(model, Iterator) else model
    if spec.is_traced:
        raise SpecError("explain needs a spec without traced settings.")
    infos, dtypes, untrained = backend.detect(model).describe(model, None)
    if not infos:
        raise ValueError("there are no parameters to explain")
    plan = Plan(spec, infos, dtypes=dtypes)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always", OptiframeWarning)
        plan.check_selectors()
    rows = [_row(plan, i, dtypes[i], x.name in untrained) for i, x in enumerate(plan.infos)]
    decisive = {info.name for info in plan.infos if guesses.that_matter(spec, info)}
    return Explanation(rows, decisive, [str(x.message).removesuffix(guesses.ADVICE) for x in said])


def _row(plan: Plan, index: int, dtype: Any, is_untrained: bool) -> Row:
    info, cohort = plan.infos[index], plan.cohort_of[index]
    told = (info.name, info.shape, info.role, _layout(info), bool(info.doubts))
    if cohort is None or is_untrained:
        return Row(*told, FROZEN, 0.0, 0.0, 0)
    factors = (plan.nominals[key] ** power for key, power in cohort.sources.factors)
    rate = plan.nominals[cohort.sources.rate] * math.prod(factors)
    decay = nominal(cohort.decay.value) if cohort.decay else 0.0
    width = 8 if "float64" in str(dtype) else 4
    size = sum(
        math.prod(info.shape if slot.shape is None else slot.shape) * (2 if slot.dtype else width)
        for name, slot in plan.slots(index).items()
        if name != SAMPLE  # Like the counts, it does not grow with the parameter.
    )
    return Row(*told, cohort.rule.name, float(rate), float(decay), size)


def _layout(info: ParamInfo) -> str:
    """The canonical axes, such as `8 x (out 64, in 16)` for a stack of eight."""
    sizes = list(map(str, info.slice_shape))
    if info.role == "kernel" and not info.bare:
        window = [f"window {'x'.join(sizes[2:])}"] * (len(sizes) > 2)
        sizes = [f"out {sizes[0]}", f"in {sizes[1]}", *window]
    elif info.canonical_shape == info.shape and not info.stacked:
        return ""
    one = ", ".join(sizes)
    return " x ".join([*map(str, info.stack_shape), f"({one})"]) if info.stacked else one
