"""A small backend from outside the package: mutable cells of NumPy arrays, changed in place.

It writes all that a new framework must: storage, an executor and a driver.
"""

import numpy as np

from optiframe.backend import Backend, Driver, register
from optiframe.base import trees
from optiframe.base.ops import NUMPY
from optiframe.params import describe_leaves
from optiframe.plan.plan import Plan
from optiframe.state import progress
from optiframe.state.storage import State, Storage
from optiframe.state.written import Written, of_member
from optiframe.step.run import pure_step


class Cell:
    def __init__(self, array):
        self.array = np.array(array)

    @property
    def shape(self):
        return self.array.shape

    def numpy(self):
        return self.array


def _assign(arrays, values):
    for name, value in values.items():
        arrays[name][...] = value


class CellStorage(Storage):
    xp = NUMPY

    def __init__(self, plan, cells, members):
        self.plan, self.cells, self.members, self.settings = plan, cells, members, {}
        self.state = State.first(NUMPY, plan, self.read_params(), members)

    def read_params(self):
        return [cell.array for cell in self.cells]

    def write_params(self, values):
        _assign(self.read_params(), dict(enumerate(values)))

    def read_slots(self, index):
        return self.state.slots[index]

    def write_slots(self, index, slots):
        _assign(self.state.slots[index], slots)

    def read_counters(self):
        return self.state.counters

    def write_counters(self, counters):
        _assign(self.state.counters, counters)

    def read_tallies(self):
        return self.state.tallies

    def write_tallies(self, columns):
        _assign(self.state.tallies, columns)

    def read_settings(self):
        return [self.settings]

    def write_settings(self, settings):
        (self.settings,) = settings


class CellDriver(Driver):
    def __init__(self, spec, params, members, infos):
        leaves = trees.flatten(params)
        dtypes = [cell.array.dtype for cell in leaves.values()]
        plan = Plan(spec, infos or describe_leaves(leaves, members), dtypes=dtypes)
        plan.check_selectors()
        self.params, self.storage = params, CellStorage(plan, list(leaves.values()), members)

    def step(self, grads, active):
        storage, skipped = self.storage, 0
        every = (storage.read_params(), grads, storage.state)
        for member in np.ndindex(storage.lead):
            params, grads, state = trees.mapped(lambda x, at=(*member, ...): x[at], every)
            enabled = active is None or bool(active[member])
            written = Written(of_member(storage.settings, *member or [0]))
            with np.errstate(all="ignore"):
                new = pure_step(NUMPY, self.plan, params, grads, state, written, enabled)
            results = trees.mapped(np.array, (new.params, new.state))  # Some are old views.
            trees.mapped(np.copyto, (params, state), results)
            skipped = max(skipped, int(new.skipped))
        progress.report_skip(
            self.plan, skipped, lambda: progress.first_not_finite(NUMPY, self.plan, grads)
        )

    def differentiate(self, loss_fn, args):
        """By central differences."""

        def slope(cell, at):
            value, ends = cell.array[at], []
            for shift in (2**-10, -(2**-10)):
                cell.array[at] = value + shift
                ends.append(np.sum(loss_fn(self.params, *args)))
            cell.array[at] = value
            return (ends[0] - ends[1]) * 2**9

        def gradient(cell):
            return np.reshape([slope(cell, at) for at in np.ndindex(cell.shape)], cell.shape)

        return loss_fn(self.params, *args), list(map(gradient, self.storage.cells))


class CellBackend(Backend):
    name = "cells"

    def handles(self, params):
        return any(isinstance(leaf, Cell) for leaf in trees.flatten(params).values())

    def driver(self, spec, params, members, infos):
        return CellDriver(spec, params, members, infos)


register(CellBackend())
