"""Settings, statistics and streams."""

import inspect
import pickle
import shutil

import numpy as np
import pytest
from support import PART, address_of, assert_same, part

import custrata


def test_settings_take_numbers_and_text(make_runtime, driver, monkeypatch):
    monkeypatch.setenv("CUSTRATA_HOST_BUDGET", "3MB")
    gpu = make_runtime(0, device_budget=" 1.5 mib", pinned_budget=4096, streams=2)
    stats = gpu.stats()["storage"]
    assert [stats[tier]["budget"] for tier in ["device", "pinned", "host"]] == [3 << 19, 4096, 3e6]
    assert (gpu.device, gpu.driver) == (0, driver)
    assert "1.5 MiB" in gpu.describe()
    first, second, third = gpu.stream(), gpu.stream(), gpu.stream()
    assert first == third != second and len({first, second, third}) == 2


@pytest.mark.parametrize("half", [0.5, np.float32(0.5), "0.5", "50%"])
def test_a_share_is_of_the_whole_tier(make_runtime, tmp_path, half):
    def budgets(value):
        settings = {f"{tier}_budget": value for tier in ["device", "host", "disk"]}
        stats = make_runtime(cache_dir=tmp_path, **settings).stats()["storage"]
        return [stats[tier]["budget"] for tier in ["device", "host", "disk"]]

    whole = budgets(1.0)
    assert min(whole) > 1 << 20 and whole[2] == shutil.disk_usage(tmp_path).total
    assert budgets(half) == [size // 2 for size in whole]
    assert budgets(8e9) == [8_000_000_000] * 3 and budgets(np.int64(1)) == [1] * 3


def test_the_signature_lists_every_setting(make_runtime):
    names = [line.split()[0] for line in make_runtime().describe().splitlines()]
    assert sorted(inspect.signature(custrata.Runtime).parameters) == sorted(names)
    for mistake in [{"device_bugdet": None}, {"device_budget": [1]}, {"cache_dir": False}]:
        with pytest.raises(TypeError):
            make_runtime(**mistake)


def test_a_tilde_is_the_home_folder(make_runtime, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("CUSTRATA_CACHE_DIR", "~/variable\r")
    make_runtime(), make_runtime(cache_dir="~/argument")
    made = sorted(str(path.relative_to(tmp_path)) for path in tmp_path.glob("*/*"))
    assert made == ["home/argument", "home/variable"]


def test_devices_are_named_as_in_pytorch(make_runtime, driver):
    last = custrata.device_count(driver) - 1
    assert make_runtime(f"cuda:{last}").device == make_runtime(np.int64(last)).device == last
    number = type("Number", (), {"__index__": lambda _: last})()
    assert make_runtime(number).device == last
    if last:
        with pytest.raises(custrata.InvalidInputError, match="cuda:0"):
            make_runtime("cuda")
    else:
        assert make_runtime("cuda").device == 0


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"device": 99}, "99"),
        ({"device": -1}, '"-1" names no device'),
        ({"device_budget": "lots"}, "not a size"),
        ({"device_budget": 1 << 64}, "too large"),
        ({"device_budget": 1.5}, 'device_budget: "1.5" needs a unit'),
        ({"device_budget": True}, "not a size"),
        ({"device_budget": float("nan")}, "not a size"),
        ({"cache_dir": "$SCRATCH/kv"}, "only a shell expands"),
        ({"device_budget": 2, "device_soft_limit": 3}, "device_soft_limit"),
        ({"streams": 0}, "streams"),
        ({"cache_dir": ""}, "cache_dir"),
    ],
)
def test_a_bad_setting_is_named(make_runtime, settings, words):
    with pytest.raises(custrata.InvalidInputError, match=words):
        make_runtime(**settings)


def test_only_auto_falls_back(monkeypatch, tmp_path, capfd):
    with pytest.raises(ValueError, match="auto, cuda or sim"):
        custrata.Runtime(driver="gpu")
    monkeypatch.setenv("CUSTRATA_DRIVER", str(tmp_path / "missing.so"))
    for call in [custrata.Runtime, custrata.device_count]:
        with pytest.raises(custrata.NoDriverError, match=r"missing\.so") as caught:
            call()
    assert type(pickle.loads(pickle.dumps(caught.value))) is custrata.NoDriverError
    assert caught.exconly().startswith("custrata.NoDriverError")
    assert custrata.Runtime(driver="auto").driver == "sim"
    assert "runs on the simulator" in capfd.readouterr().err


def test_devices_do_not_mix(gpu, make_runtime, driver):
    if custrata.device_count(driver) < 2:
        pytest.skip("needs two GPUs")
    other = make_runtime(1)
    assert other.zeros(1).__dlpack_device__() == (2, 1)
    with pytest.raises(ValueError, match="another device"):
        gpu.array(other.zeros(1))
    with pytest.raises(ValueError, match="another device"):
        gpu.array([1], stream=other.stream())


def test_trim_gives_idle_memory_back(gpu):
    buffer, stored = gpu.zeros(PART, "u1"), gpu.store(part(1))
    pools = ["device_pool", "pinned_pool"]
    assert [gpu.stats()[pool]["requested_bytes"] for pool in pools] == [PART, PART]
    reserved = sum(gpu.stats()[pool]["reserved_bytes"] for pool in pools)
    del buffer, stored
    gpu.synchronize()
    assert gpu.trim() == reserved
    assert [gpu.stats()[pool]["reserved_bytes"] for pool in pools] == [0, 0]


def test_streams_order_other_libraries_work(gpu, library):
    class Theirs:
        handle = library.stream()

        def __cuda_stream__(self):
            return 0, self.handle

    buffer, ours = gpu.zeros(PART, "u1"), gpu.stream()
    address = address_of(buffer)
    assert ours.__cuda_stream__() == (0, ours.handle)
    for byte, other in enumerate([Theirs(), Theirs.handle], 1):
        library.fill_late(address, PART, byte, Theirs.handle)
        ours.wait_for(other)
        ours.synchronize()
        assert ours.is_idle()
        assert_same(library.read(address, PART, library.stream()), part(byte))
    library.fill_late(address, PART, 3, library.stream())
    gpu.synchronize()
    assert_same(library.read(address, PART, library.stream()), part(3))
    with pytest.raises(TypeError, match="not a stream"):
        ours.wait_for("default")


def test_only_a_runtime_makes_objects():
    for made in [custrata.Buffer, custrata.Stored, custrata.Stream]:
        with pytest.raises(TypeError):
            made()
