"""Earlier releases' pickles look for their classes under these names."""

import sys
from typing import Any

from optiframe_jax import upgrade


class OptiframeState:
    def __new__(cls, *fields: Any) -> Any:
        return upgrade.unpickled(*fields)


def ParamStates(trees: Any, others: Any, tallies: Any) -> dict[str, Any]:
    return {"trees": trees, "by_param": others, "tallies": tallies}


sys.modules["optiframe_jax.param_states"] = sys.modules[__name__]
