"""Orders tasks with the store's copies, which are queued on CuPy's default stream."""

from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from distributed.threadpoolexecutor import ThreadPoolExecutor


# Dask looks for "ThreadPoolExecutor" in the name.
class OrderedThreadPoolExecutor(ThreadPoolExecutor):
    """Makes the waits that non-blocking streams need, and none of them on the event loop."""

    def __init__(self, threads: int, cupy: Any) -> None:
        super().__init__(threads, thread_name_prefix="Dask-Default-Threads")  # type: ignore[no-untyped-call]
        self._cuda = cupy.cuda

    def submit(self, fn: Callable[..., Any], *args: Any, **kwargs: Any) -> Future[Any]:  # type: ignore[override]
        inputs_ready = self._record()

        def run() -> Any:
            # The task may pick any stream, so its inputs must be waited for on the host.
            inputs_ready.synchronize()
            try:
                return fn(*args, **kwargs)
            finally:
                self._cuda.Stream.null.wait_event(self._record())

        future: Future[Any] = super().submit(run)  # type: ignore[no-untyped-call]
        return future

    def _record(self) -> Any:
        event = self._cuda.Event(block=True, disable_timing=True)
        event.record(self._cuda.get_current_stream())
        return event
