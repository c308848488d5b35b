"""Attributes that are computed at first use, on objects that threads share."""

from __future__ import annotations

import functools
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    cached_property = functools.cached_property
else:

    class cached_property(functools.cached_property):
        """Threads that race all get the first result.

        From Python 3.12 the standard one keeps the last, which would free machine code that another thread is running.
        """

        def __get__(self, instance, owner=None):
            return self if instance is None else vars(instance).setdefault(self.attrname, self.func(instance))
