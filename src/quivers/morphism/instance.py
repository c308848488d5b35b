"""A program at one set of shapes, with everything that has been derived or compiled for them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable
from dataclasses import replace
from typing import Any, TypeVar

from torch import Tensor

from quivers.model.arrows import Arrow, build_model
from quivers.model.builder import Builder, Shapes, Survey
from quivers.model.centring import Centring, Recentred
from quivers.model.density import Density
from quivers.model.sites import Param

T = TypeVar("T")


class Instance:
    def __init__(self, arrow: Arrow, survey: Survey, look_up: Callable[[Param], Tensor], shapes: Shapes) -> None:
        builder = Builder(survey, shapes)
        build_model(arrow, builder)
        self.model = builder.model
        self.model.params = [replace(param, look_up=look_up) for param in self.model.params]
        absent = {key for key, gaps in shapes.gaps if gaps is None}
        self.data_axes = {key: builder.axes(axes) for key, axes in shapes.axes if key not in absent}
        self.has_host_calls = bool(builder.functions)
        self.density = Density(self.model)
        self.centring = Centring()
        self._kept: dict[Hashable, Any] = {}

    def recentred(self, centring: Centring) -> Instance:
        def make() -> Instance:
            other = copy.copy(self)
            other.density, other.centring, other._kept = Recentred(self.density, centring), centring, {}
            return other

        return self if centring == self.centring else self.kept(centring, make)

    def kept(self, purpose: Hashable, make: Callable[[], T]) -> T:
        """Make something once for all data of these shapes."""
        if purpose not in self._kept:
            self._kept.setdefault(purpose, make())
        return self._kept[purpose]
