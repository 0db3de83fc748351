"""Atomic updates: a query sees a model before an update or after it, never between.

A model's `__dict__` is its snapshot. An update runs on a draft with a shallow copy of that
dictionary, and then publishes the copy by one assignment. A query reads the reference once and
takes no lock. For this to hold, an update assigns attributes and never mutates their values.
"""

import functools
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, cast

# Kept outside the models, so that they pickle and copy. A forked child starts with none held.
_update_locks: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_update_locks.clear)


def take_snapshot[Model](model: Model, **overrides: Any) -> Model:
    """Return the model as it is now. A later update of either does not affect the other."""
    snapshot = object.__new__(type(model))
    snapshot.__dict__ = model.__dict__ | overrides if overrides else model.__dict__
    return snapshot


def snapshot_query[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that reads fitted state, so that `self` is one snapshot throughout."""

    @functools.wraps(method)
    def query(self: Any, *args: Any, **kwargs: Any) -> Any:
        return method(take_snapshot(self), *args, **kwargs)

    return cast(Method, query)


def atomic_update[Method: Callable[..., Any]](method: Method) -> Method:
    """Decorate a method that changes fitted state. If it raises, the model stays as it was.

    Updates of one model run one at a time, so none is lost.
    """

    @functools.wraps(method)
    def update(self: Any, *args: Any, **kwargs: Any) -> Any:
        with _update_locks.setdefault(self, threading.RLock()):
            draft = object.__new__(type(self))
            draft.__dict__ = self.__dict__.copy()
            result = method(draft, *args, **kwargs)
            self.__dict__ = draft.__dict__
        return self if result is draft else result

    return cast(Method, update)
