"""Earlier releases' pickles look for these inner classes in this package's modules."""

import sys

from optiframe.upgrade.pickles import Attributes

Plan = Cohort = Sources = RateWatch = UnitWatch = Attributes
sys.modules[f"{__name__}.plan"] = sys.modules[f"{__name__}.progress"] = sys.modules[__name__]
