"""A cluster on this machine, with a worker for each GPU."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import distributed

from custrata import InvalidInputError, device_count
from custrata._native import _device_number
from custrata.dask._worker import Driver, Worker


class LocalCluster(distributed.LocalCluster):
    """A `distributed.LocalCluster` with a `Worker` process for each GPU, on loopback.

    `devices` picks GPUs among the visible ones, as 1 or "cuda:1"; each entry is one worker. Other
    arguments are `distributed.LocalCluster`'s, and `Worker`'s, which apply to each worker.
    """

    def __init__(
        self,
        *,
        devices: Iterable[int | str] | None = None,
        n_workers: int | None = None,
        threads_per_worker: int = 1,
        dashboard_address: str | None = "127.0.0.1:8787",
        driver: Driver = "cuda",
        **kwargs: Any,
    ) -> None:
        self._gpus = _name_gpus(devices, driver)
        if n_workers is None:
            n_workers = len(self._gpus)
        self._check_size(n_workers)
        if kwargs.pop("processes", None) is False or "worker_class" in kwargs:
            raise InvalidInputError(
                "each GPU gets a custrata Worker in a process of its own; "
                "leave out `processes` and `worker_class`"
            )
        # Divide by the number of GPUs, not of workers, since the cluster may be scaled up.
        kwargs.setdefault("memory_limit", distributed.system.MEMORY_LIMIT // len(self._gpus))
        super().__init__(  # type: ignore[no-untyped-call]
            n_workers=n_workers,
            threads_per_worker=threads_per_worker,
            dashboard_address=dashboard_address,
            worker_class=_GpuNanny,
            gpus=self._gpus,
            driver=driver,
            **kwargs,
        )

    def new_worker_spec(self) -> dict[int, Any]:
        """Names a new worker after the first free entry of `devices`."""
        self._check_size(len(self.worker_spec) + 1)
        return {min(set(range(len(self._gpus))) - set(self.worker_spec)): self.new_spec}

    def _check_size(self, workers: int) -> None:
        if not 0 <= workers <= len(self._gpus):
            raise InvalidInputError(
                f"cannot run {workers} workers on {len(self._gpus)} GPUs; "
                "to share a GPU, repeat it in `devices` and give a `device_budget`"
            )


class _GpuNanny(distributed.Nanny):
    """Shows its worker one GPU, which is then the current one in every thread and library."""

    def __init__(
        self,
        scheduler: str,
        *,
        name: int,
        gpus: list[str],
        env: Mapping[str, str] | None = None,
        **kwargs: Any,
    ) -> None:
        env = {**(env or {}), "CUDA_VISIBLE_DEVICES": gpus[name]}
        super().__init__(scheduler, name=name, env=env, worker_class=Worker, **kwargs)


def _name_gpus(devices: Iterable[int | str] | None, driver: Driver) -> list[str]:
    """What CUDA_VISIBLE_DEVICES must be to show each of `devices` alone."""
    count, chosen = device_count(driver), []
    if not isinstance(devices, str):
        devices = list(range(count) if devices is None else devices)
        with suppress(InvalidInputError):
            chosen = [_device_number(device, driver) for device in devices]
    if not chosen or max(chosen) >= count:
        raise InvalidInputError(
            f"`devices` must list numbers below {count}, the number of visible GPUs, "
            f'or names like "cuda:0", and is {devices!r}'
        )
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    names = visible.split(",") if visible else range(count)
    return [str(names[device]).strip() for device in chosen]
