"""The module names under which earlier releases' pickles look for classes."""

import sys

from optiframe.plan import plan
from optiframe.state import progress

sys.modules[f"{__name__}.plan"], sys.modules[f"{__name__}.progress"] = plan, progress
