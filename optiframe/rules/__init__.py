"""The update rules. Importing a rule's module registers it."""

import importlib
import pkgutil

from optiframe.rules.base import RULES, Rule, Scalars, Slot, Slots, is_original, register_rule

__all__ = ["RULES", "Rule", "Scalars", "Slot", "Slots", "is_original", "register_rule"]

for _module in pkgutil.iter_modules(__path__):
    importlib.import_module(f"{__name__}.{_module.name}")
