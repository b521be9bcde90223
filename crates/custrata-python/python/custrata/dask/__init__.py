"""Dask workers whose CuPy and NumPy results spill through custrata's tiers."""

from custrata.dask._cluster import LocalCluster
from custrata.dask._worker import Worker

__all__ = ["LocalCluster", "Worker"]
