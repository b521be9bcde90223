"""A Dask worker with a runtime of its own."""

import importlib
import importlib.util
import os
from typing import Any, Literal

import distributed
from dask.typing import Key
from distributed.worker_state_machine import StateMachineEvent

from custrata import InvalidInputError, Runtime, Tier, device_count
from custrata.dask._store import Store
from custrata.dask._streams import OrderedThreadPoolExecutor

_MEMORY_TIERS: tuple[Tier, ...] = ("device", "pinned", "host")
# Together well below the 70% of the memory limit at which Dask's monitor steps in.
_PINNED_SHARE, _HOST_SHARE = 0.4, 0.1


class Worker(distributed.Worker):
    """A `distributed.Worker` on the first visible GPU, whose results spill through the tiers.

    Budgets are bytes, or text like "8GiB". One that is left out comes from the environment
    variable of its name, such as CUSTRATA_DEVICE_BUDGET, or has a default. Other arguments are
    `distributed.Worker`'s. `runtime` holds the results, and has their statistics.
    """

    runtime: Runtime

    def __init__(
        self,
        *args: Any,
        device_budget: int | str | None = None,
        pinned_budget: int | str | None = None,
        host_budget: int | str | None = None,
        disk_budget: int | str | None = None,
        driver: Literal["cuda", "sim"] = "cuda",
        **kwargs: Any,
    ) -> None:
        _check_visible_devices(driver)
        super().__init__(*args, **kwargs)
        memory = self.memory_manager
        limit = memory.memory_limit
        settings = _unless_in_environment(
            pinned_budget=limit and int(limit * _PINNED_SHARE),
            host_budget=limit and int(limit * _HOST_SHARE),
            disk_budget=None if memory.max_spill is False else memory.max_spill,
            # Dask removes this folder after the worker, however that ends.
            cache_dir=os.path.join(self.local_directory, "custrata"),
        )
        given = {
            "device_budget": device_budget,
            "pinned_budget": pinned_budget,
            "host_budget": host_budget,
            "disk_budget": disk_budget,
        }
        settings |= {name: size for name, size in given.items() if size is not None}
        self.runtime = _runtime_with_headroom(driver=driver, **settings)

        cupy = None
        if driver == "cuda" and importlib.util.find_spec("cupy"):
            cupy = importlib.import_module("cupy")
            # In one pool, a task that lacks room makes stored results spill.
            importlib.import_module("custrata.cupy").install(runtime=self.runtime)
            executor = kwargs.get("executor") or {}
            if isinstance(executor, dict) and "default" not in executor:
                self.executors["default"] = OrderedThreadPoolExecutor(self.state.nthreads, cupy)
        self._store = Store(self.runtime, others=memory.data, cupy=cupy)
        memory.data = self.state.data = self._store

    async def execute(self, key: Key, *, stimulus_id: str) -> StateMachineEvent:
        """Runs a task, and meanwhile fetches the next one's inputs."""
        # The loop gets to this once the task has its own inputs and is on its thread.
        self.loop.add_callback(self._prefetch_next_inputs)
        return await super().execute(key, stimulus_id=stimulus_id)

    def _prefetch_next_inputs(self) -> None:
        if self.state.ready:
            self._store.prefetch(task.key for task in self.state.ready.peek().dependencies)


def _unless_in_environment(**defaults: Any) -> dict[str, Any]:
    return {
        name: value
        for name, value in defaults.items()
        if not os.environ.get(f"CUSTRATA_{name.upper()}", "").strip()
    }


def _runtime_with_headroom(**settings: Any) -> Runtime:
    """Keeps an eighth of each budget free in the background, so the event loop seldom spills."""
    # Only a runtime knows what the budgets come to. This one never takes any memory.
    probe = Runtime(**settings)
    stats = probe.stats()["storage"]
    budgets = {tier: stats[tier]["budget"] for tier in _MEMORY_TIERS}
    soft_limits = {f"{tier}_soft_limit": size and size * 7 // 8 for tier, size in budgets.items()}
    return Runtime(**settings, **_unless_in_environment(**soft_limits))


def _check_visible_devices(driver: Literal["cuda", "sim"]) -> None:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible and device_count(driver) > len(visible.split(",")):
        raise InvalidInputError(
            "CUDA was started before this worker was given its GPU, so workers would share one; "
            'move code that uses the GPU under `if __name__ == "__main__":`'
        )
