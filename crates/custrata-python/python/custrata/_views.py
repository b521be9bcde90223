"""The views of a working set, which end together."""

from collections.abc import Iterable
from typing import Any, Self


def _release(views: Any) -> None:
    if isinstance(views, tuple | list | dict):
        within: Iterable[Any] = views.values() if isinstance(views, dict) else views
        for view in within:
            _release(view)
    else:
        views.release()


class _Views:
    def release(self) -> None:
        """Ends each view."""
        _release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.release()


class ViewTuple(_Views, tuple[Any, ...]):
    """A tuple of views that `with` or `release()` ends."""


class ViewList(_Views, list[Any]):
    """A list of views that `with` or `release()` ends."""


class ViewDict(_Views, dict[Any, Any]):
    """A dict of views that `with` or `release()` ends."""


def releasable(views: Any) -> Any:
    """Gives the outermost container `with` and `release()`, which a single view has already."""
    if hasattr(views, "_fields"):
        return type(type(views).__name__, (_Views, type(views)), {})(*views)
    for plain, kind in ((tuple, ViewTuple), (list, ViewList), (dict, ViewDict)):
        if isinstance(views, plain):
            return kind(views)
    return views
