"""A Dask worker with a runtime of its own."""

import asyncio
import importlib
import importlib.util
import os
from contextlib import suppress
from typing import Any, Literal

import distributed
from dask.typing import Key
from distributed.worker_state_machine import ExecuteSuccessEvent, StateMachineEvent

from custrata import InvalidInputError, Runtime, Tier, device_count
from custrata._native import _budget_in_bytes, _is_cache_dir_off
from custrata.dask._store import Store
from custrata.dask._streams import OrderedThreadPoolExecutor

_MEMORY_TIERS: tuple[Tier, ...] = ("device", "pinned", "host")
# Default budgets, as shares of the memory at which Dask would spill. The rest is for Dask's own
# store and for tasks' inputs.
_HOST_SHARES = {"pinned_budget": 4 / 6, "host_budget": 1 / 6}
_DASKS_DEFAULT_TARGET = 0.6

Driver = Literal["cuda", "sim", "auto"]


class Worker(distributed.Worker):
    """A `distributed.Worker` on the first visible GPU, whose results spill through the tiers.

    Budgets are bytes, text like "8GiB", or shares like 0.8; a share of host memory is of the
    worker's memory limit. One that is left out comes from the environment variable of its name,
    such as CUSTRATA_DEVICE_BUDGET, or has a default. Other arguments are `distributed.Worker`'s.
    `runtime` holds the results, and has their statistics.
    """

    runtime: Runtime

    def __init__(
        self,
        *args: Any,
        device_budget: float | str | None = None,
        pinned_budget: float | str | None = None,
        host_budget: float | str | None = None,
        disk_budget: float | str | None = None,
        driver: Driver = "cuda",
        **kwargs: Any,
    ) -> None:
        _check_visible_devices(driver)
        super().__init__(*args, **kwargs)
        memory = self.memory_manager
        given = {
            "device_budget": device_budget,
            "pinned_budget": pinned_budget,
            "host_budget": host_budget,
            "disk_budget": disk_budget,
        }
        settings: dict[str, Any] = {name: size for name, size in given.items() if size is not None}
        thresholds = [
            it for it in (memory.memory_target_fraction, memory.memory_spill_fraction) if it
        ]
        # A disk budget asks for the disk tier, whatever Dask's settings are.
        has_disk = bool(thresholds or disk_budget is not None or _variable("disk_budget"))
        # With CUSTRATA_CACHE_DIR=off, only Dask's own store spills, under Dask's `max-spill`.
        has_disk = has_disk and not _is_cache_dir_off()
        if limit := memory.memory_limit:
            threshold = limit * min(thresholds, default=_DASKS_DEFAULT_TARGET)
            defaults = {name: round(threshold * share) for name, share in _HOST_SHARES.items()}
            settings = _unless_in_environment(**defaults) | _with_shares_of(limit, settings)
        defaults_for_disk = _unless_in_environment(
            disk_budget=None if memory.max_spill is False else memory.max_spill,
            # Dask removes this folder after the worker, however that ends.
            cache_dir=os.path.join(self.local_directory, "custrata"),
        )
        if has_disk:
            settings = defaults_for_disk | settings
        elif _variable("cache_dir"):
            settings.setdefault("disk_budget", 0)
        self.runtime = _runtime_with_headroom(driver=driver, **settings)

        cupy: Any = None
        if self.runtime.driver == "cuda" and importlib.util.find_spec("cupy"):
            cupy = importlib.import_module("cupy")
            # In one pool, a task that lacks room makes stored results spill.
            importlib.import_module("custrata.cupy").install(runtime=self.runtime)
            executor = kwargs.get("executor") or {}
            if isinstance(executor, dict) and "default" not in executor:
                self.executors["default"] = OrderedThreadPoolExecutor(self.state.nthreads, cupy)
        self._cupy = cupy
        self._store = Store(self.runtime, memory.data, cupy, has_disk)
        memory.data = self.state.data = self._store

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        """Runs a task, and meanwhile fetches the next one's inputs."""
        # The event loop runs this callback once the task has its inputs and is on its thread.
        self.loop.add_callback(self._prefetch_next_inputs)
        event = await super().execute(key, stimulus_id=stimulus_id)
        if isinstance(event, ExecuteSuccessEvent) and self._store.is_compared_on_the_device(
            event.value
        ):
            # Wait for the task's kernels on another thread, or the comparison would block the loop.
            await asyncio.to_thread(self._cupy.cuda.Stream.null.synchronize)
        return event

    async def close(self, *args: Any, **kwargs: Any) -> str | None:  # type: ignore[override]
        """Also writes the profile, since a worker's process need not exit normally."""
        if hasattr(self, "runtime"):
            self.runtime._end_profile()
        outcome: str | None = await super().close(*args, **kwargs)
        return outcome

    def _prefetch_next_inputs(self) -> None:
        if self.state.ready:
            self._store.prefetch(task.key for task in self.state.ready.peek().dependencies)


def _variable(setting: str) -> str:
    return os.environ.get(f"CUSTRATA_{setting.upper()}", "").strip()


def _unless_in_environment(**defaults: Any) -> dict[str, Any]:
    return {name: value for name, value in defaults.items() if not _variable(name)}


def _with_shares_of(limit: int, settings: dict[str, Any]) -> dict[str, Any]:
    """Takes shares of host memory from the worker's limit, as the machine has other workers."""
    resolved = dict(settings)
    for tier in ("pinned", "host"):
        for name in (f"{tier}_budget", f"{tier}_soft_limit", f"{tier}_pool_limit"):
            # A bad value is left for the runtime to refuse, since its error names the setting.
            with suppress(InvalidInputError, TypeError):
                resolved[name] = _budget_in_bytes(settings.get(name, _variable(name)), limit)
    return resolved


def _runtime_with_headroom(**settings: Any) -> Runtime:
    """Keeps an eighth of each budget free in the background, so the event loop seldom spills."""
    # Only a runtime can resolve the budgets to bytes. This probe never takes any memory.
    probe = Runtime(**settings)
    stats = probe.stats()["storage"]
    budgets = {tier: stats[tier]["budget"] for tier in _MEMORY_TIERS}
    soft_limits = {f"{tier}_soft_limit": size and size * 7 // 8 for tier, size in budgets.items()}
    # Pass the budgets on, as a process's second runtime gets smaller defaults.
    settings |= {f"{tier}_budget": size for tier, size in budgets.items()}
    return Runtime(**settings, **_unless_in_environment(**soft_limits))


def _check_visible_devices(driver: Driver) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and device_count(driver) > len(visible.split(",")):
        raise InvalidInputError(
            "CUDA was started before this worker was given its GPU, so workers would share one; "
            'move code that uses the GPU under `if __name__ == "__main__":`'
        )
