"""Real clusters of worker processes, on loopback."""

import asyncio
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import dask
import dask.array as da
import distributed
import numpy as np
import pytest
from dask_support import KIB, LOOPBACK, MIB, wait_until
from distributed import Client, wait

import custrata
from custrata.dask import LocalCluster, Worker

TESTS = Path(__file__).parent


@pytest.fixture(autouse=True)
def patient_dask(tmp_path):
    """Also restores the environment, which a nanny changes."""
    environment = dict(os.environ)
    settings = {
        "temporary-directory": str(tmp_path),
        "distributed.comm.timeouts.connect": "10s",
        "distributed.admin.tick.limit": "60s",
    }
    with dask.config.set(settings):
        yield
    os.environ.clear()
    os.environ.update(environment)


def stats(dask_worker):
    return dask_worker.runtime.stats()["storage"]


def noise(shape, block_id):
    return np.random.default_rng(block_id).integers(1000, size=shape)


def transposed_once_open(block, gate):
    wait_until(gate.exists)
    return block.T


def test_data_four_times_the_budgets_survives_a_killed_worker(driver, tmp_path):
    if driver == "sim":
        os.environ.update(CUSTRATA_SIM_DEVICES="3", CUDA_VISIBLE_DEVICES="2,0")
    # The driver reads the environment once, and this process has started it already.
    script = "import sys, test_dask_cluster as t; t.kill_a_worker_midway(*sys.argv[1:])"
    run_python("-c", script, driver, str(tmp_path))


def kill_a_worker_midway(driver, folder):
    folder = Path(folder)
    budgets = {"device_budget": MIB, "pinned_budget": 2 * MIB, "host_budget": MIB}
    devices = None if driver == "sim" else [0, 0]
    dask.config.set({"distributed.comm.timeouts.connect": "5s"})
    cluster = LocalCluster(
        devices=devices, driver=driver, local_directory=folder, **budgets, **LOOPBACK
    )
    with cluster, Client(cluster) as client:
        gpus = client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        assert len(gpus) == 2
        assert driver != "sim" or sorted(gpus.values()) == ["0", "2"]

        side, blocks = 256, 8
        chunks = ((side,) * blocks,) * 2
        x = da.map_blocks(noise, (side, side), chunks=chunks, meta=np.empty((0, 0), int)).persist()
        assert x.nbytes == 4 * 2 * sum(budgets.values())
        wait(x)
        before = client.run(stats)
        for tiers in before.values():
            assert 0 < tiers["pinned"]["peak_bytes"] <= 2 * MIB
            assert tiers["host"]["peak_bytes"] <= MIB
        assert sum(tiers["disk"]["bytes"] for tiers in before.values()) >= 24 * MIB
        wait_until(lambda: cluster.scheduler.memory.spilled >= 24 * MIB)

        victim = max(before, key=lambda address: before[address]["disk"]["bytes"])
        where = client.run(lambda dask_worker: (os.getpid(), dask_worker.local_directory))
        pid, directory = where[victim]
        assert any(Path(directory).rglob("*.spill"))

        gate = folder / "gate"
        held_up = x.map_blocks(transposed_once_open, gate, meta=x._meta)
        answer = client.compute((x.T + 2 * held_up).sum(axis=0))
        wait_until(lambda: client.run(executing, workers=[victim])[victim])
        os.kill(pid, signal.SIGKILL)
        gate.touch()

        parts = [[noise((side, side), (i, j)) for j in range(blocks)] for i in range(blocks)]
        expected = np.block(parts).T + 2 * np.block([[part.T for part in row] for row in parts])
        np.testing.assert_array_equal(answer.result(timeout=90), expected.sum(axis=0))

        wait_until(lambda: len(cluster.scheduler.workers.keys() - {victim}) == 2)
        after = client.run(os.getenv, "CUDA_VISIBLE_DEVICES")
        assert sorted(after.values()) == sorted(gpus.values())
        assert not Path(directory).exists()
        assert any(tiers["disk"]["bytes_out"] for tiers in client.run(stats).values())
    assert not any(folder.rglob("*.spill"))


def executing(dask_worker):
    return dask_worker.state.executing_count


def run_python(*arguments):
    command = [sys.executable, *arguments]
    done = subprocess.run(command, cwd=TESTS, capture_output=True, text=True, timeout=110)
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_dask_worker_joins_a_scheduler_and_obeys_its_memory_monitor(driver, tmp_path):
    worker_class = "dask_support.SimulatedWorker" if driver == "sim" else "custrata.dask.Worker"
    scheduler = distributed.LocalCluster(n_workers=0, processes=True, **LOOPBACK)
    with scheduler, Client(scheduler) as client:
        command = [sys.executable, "-m", "dask", "worker", scheduler.scheduler_address]
        command += ["--worker-class", worker_class, "--nthreads", "1", "--memory-limit", "2GB"]
        command += ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        command += ["--local-directory", str(tmp_path)]
        environment = os.environ | {"CUSTRATA_DEVICE_BUDGET": "3MiB", "CUSTRATA_HOST_BUDGET": "0"}
        environment["DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL"] = "1GB"
        with subprocess.Popen(command, cwd=TESTS, env=environment) as process:
            try:
                client.wait_for_workers(1, timeout=60)
                check_the_monitor(client)
                check_prefetching(client, tmp_path / "gate")
            finally:
                process.terminate()
    assert not any(tmp_path.rglob("*.spill"))


def check_the_monitor(client):
    def tiers():
        (figures,) = client.run(stats).values()
        return figures

    budgets = [tiers()[tier]["budget"] for tier in ("device", "pinned", "host", "disk")]
    assert budgets == [3 * MIB, 800_000_000, 0, 10**9]
    arrays, text = client.map(np.full, [16 * KIB] * 8, range(8)), client.submit(str, "a" * 999)
    wait([*arrays, text])
    assert tiers()["pinned"]["bytes"] == MIB

    def report_high_memory(dask_worker):
        dask_worker.monitor.get_process_memory = lambda: 1_500_000_000

    client.run(report_high_memory)
    wait_until(lambda: not any(client.run(lambda dask_worker: dask_worker.data.fast).values()))
    assert tiers()["disk"]["bytes"] == MIB
    (all_stats,) = client.run(lambda dask_worker: dask_worker.runtime.stats()).values()
    assert all_stats["pinned_pool"]["reserved_bytes"] == 0
    wait_until(lambda: client.cluster.scheduler.memory.spilled > MIB)
    assert [array[-1] for array in client.gather(arrays)] == list(range(8))
    assert text.result() == "a" * 999


def check_prefetching(client, gate):
    def note_prefetches(dask_worker):
        dask_worker.prefetched = []
        dask_worker.data.prefetch = dask_worker.prefetched.extend

    def ask(question):
        (answer,) = client.run(question).values()
        return answer

    first, second = client.scatter([np.ones(1), np.ones(2)])
    client.run(note_prefetches)
    tasks = [client.submit(transposed_once_open, first, gate)]
    wait_until(lambda: ask(executing))
    tasks += [client.submit(len, first, priority=2), client.submit(len, second, priority=1)]
    wait_until(lambda: ask(lambda dask_worker: len(dask_worker.state.ready)) == 2)
    gate.touch()
    wait(tasks)
    assert ask(lambda dask_worker: dask_worker.prefetched) == [second.key]


def with_worker(check, **options):
    """Gives `check` a worker in this process, and a client. On a GPU it would take over CuPy."""

    async def run():
        async with (
            distributed.Scheduler(host="127.0.0.1", dashboard_address="127.0.0.1:0") as scheduler,
            Worker(scheduler.address, host="127.0.0.1", driver="sim", **options) as worker,
            Client(scheduler.address, asynchronous=True) as client,
        ):
            await check(worker, client)

    asyncio.run(run())


@pytest.mark.parametrize(
    ("variables", "options", "spills"),
    [
        ({}, {}, False),
        ({"CUSTRATA_CACHE_DIR": "cache"}, {}, False),
        ({}, {"disk_budget": "1GB"}, True),
        ({"CUSTRATA_DISK_BUDGET": "1GB"}, {}, True),
    ],
)
def test_with_dasks_spilling_off_only_a_disk_budget_brings_the_disk_back(
    tmp_path, monkeypatch, variables, options, spills
):
    async def check(worker, client):
        arrays = client.map(np.full, [128 * KIB] * 8, range(8))
        assert [array[-1] for array in await client.gather(arrays)] == list(range(8))
        assert any(tmp_path.rglob("*.spill")) == spills

    monkeypatch.chdir(tmp_path)
    os.environ.update(variables)
    off = {"distributed.worker.memory.target": False, "distributed.worker.memory.spill": False}
    with dask.config.set(off):
        with_worker(check, pinned_budget=2 * MIB, host_budget=0, **options)


@pytest.mark.parametrize("max_spill", [False, "1GB"])
def test_with_our_folder_off_dasks_own_store_spills(tmp_path, max_spill):
    async def check(worker, client):
        arrays = client.map(np.full, [128 * KIB] * 8, range(8))
        await wait(arrays)
        assert worker.data.evict() > 0 and worker.data.spilled_total.disk > 0
        assert [array[-1] for array in await client.gather(arrays)] == list(range(8))
        assert not any(tmp_path.rglob("*.spill"))

    os.environ["CUSTRATA_CACHE_DIR"] = "off"
    with dask.config.set({"distributed.worker.memory.max-spill": max_spill}):
        with_worker(check)
        with pytest.raises(ValueError, match="CUSTRATA_CACHE_DIR"):
            with_worker(check, disk_budget="1GB")


@pytest.mark.parametrize(
    ("target", "options", "budgets"),
    [
        (0.3, {}, [12, 3]),
        (False, {}, [28, 7]),
        (0.6, {"pinned_budget": 0.5, "host_budget": "20%"}, [30, 12]),
        (0.6, {"pinned_budget": 1e9, "host_budget": 0}, [1, 0]),
    ],
)
def test_host_budgets_follow_dasks_thresholds_and_the_workers_limit(
    monkeypatch, target, options, budgets
):
    async def check(worker, _):
        found = [stats(worker)[tier]["budget"] for tier in ("pinned", "host")]
        assert found == [budget * 10**9 for budget in budgets]

    monkeypatch.setattr(distributed.system, "MEMORY_LIMIT", 1 << 40)
    with dask.config.set({"distributed.worker.memory.target": target}):
        with_worker(check, memory_limit="60GB", **options)


def test_a_worker_without_a_memory_limit_keeps_headroom_in_each_budget():
    async def check(worker, _):
        lines = dict(line.split(None, 1) for line in worker.runtime.describe().splitlines())
        for tier in ("device", "pinned", "host"):
            assert lines[f"{tier}_soft_limit"] != lines[f"{tier}_budget"]

    with_worker(check, memory_limit=0)


def add_one_in_place(array):
    array += 1
    return array


def test_results_share_their_inputs_bytes_unless_the_task_changed_them():
    async def check(worker, client):
        base = client.submit(np.ones, (256, 256))
        views = [client.submit(view, base) for view in (np.asarray, np.transpose, np.ravel)]
        await wait(views)
        assert stats(worker)["objects"] == 1
        changed = client.submit(add_one_in_place, views[1])
        assert (await changed == 2).all()
        assert stats(worker)["objects"] == 2
        assert all((array == 1).all() for array in await client.gather([base, *views]))

    with_worker(check)


def test_each_worker_writes_a_profile_of_its_own(driver, tmp_path, capfd):
    def upload(dask_worker):
        dask_worker.runtime.array(np.ones(100 + dask_worker.name, "u1")).numpy()

    variables = {"CUSTRATA_PROFILE": "1", "CUSTRATA_TIMELINE": str(tmp_path / "run.json")}
    cluster = LocalCluster(devices=[0, "cuda:0"], env=variables, driver=driver, **LOOPBACK)
    with cluster, Client(cluster) as client:
        client.run(upload)
    assert capfd.readouterr().err.count("copy host to device") == 2
    events = [json.loads(path.read_text())["traceEvents"] for path in tmp_path.glob("run*.json")]
    assert sorted(them[-1]["args"]["bytes"] for them in events) == [100, 101]


def test_scaling_gives_each_gpu_at_most_one_worker(driver):
    with LocalCluster(devices=[0, 0], n_workers=0, driver=driver, **LOOPBACK) as cluster:
        specs = cluster.worker_spec = {1: cluster.new_spec}
        specs.update(cluster.new_worker_spec())
        assert sorted(specs) == [0, 1]
        with pytest.raises(custrata.InvalidInputError, match="3 workers on 2 GPUs"):
            cluster.scale(3)
        specs.clear()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"devices": []}, "`devices` must list"),
        ({"devices": [-1]}, "`devices` must list"),
        ({"devices": [99]}, "`devices` must list"),
        ({"devices": "0"}, "`devices` must list"),
        ({"n_workers": 99}, "cannot run 99 workers"),
        ({"processes": False}, "leave out"),
        ({"worker_class": distributed.Worker}, "leave out"),
    ],
)
def test_impossible_clusters_are_refused(driver, options, message):
    with pytest.raises(custrata.InvalidInputError, match=message):
        LocalCluster(driver=driver, **options, **LOOPBACK)


def test_a_bad_budget_reaches_the_caller(driver):
    with pytest.raises(RuntimeError) as raised:
        LocalCluster(devices=[0], device_budget="lots", driver=driver, **LOOPBACK)
    assert isinstance(raised.value.__cause__, custrata.InvalidInputError)
    assert "lots" in str(raised.value.__cause__)


def test_a_worker_refuses_a_gpu_that_was_chosen_too_late(make_runtime):
    os.environ["CUDA_VISIBLE_DEVICES"] = "1"
    with pytest.raises(custrata.InvalidInputError, match="__main__"):
        Worker(host="127.0.0.1", driver="sim")


def test_the_example(driver):
    output = run_python(str(TESTS.parent / "examples" / "dask_cluster.py"), "--driver", driver)
    assert "MiB correctly" in output
    assert "'disk': 0}" not in output
