"""The GIL, Ctrl-C, fork and exit, each in a process of its own."""

import json
import textwrap

import pytest
from support import run_python

START = """
import ctypes, os, signal, sys, threading, time, warnings
import numpy as np
import custrata
from foreign import Library, View, libc
gpu = custrata.Runtime(driver=sys.argv[1], cache_dir=sys.argv[2])
library = Library(gpu)
"""


@pytest.fixture
def run(driver, tmp_path):
    return lambda code: run_python(START + textwrap.dedent(code), driver, tmp_path)


def test_a_wait_lets_threads_run_and_ends_on_ctrl_c(run):
    printed = run("""
        signal.signal(signal.SIGINT, signal.default_int_handler)
        stream, stored = gpu.stream(), gpu.store([1, 2])
        buffer, source = stored.write(), gpu.array([3, 4])
        gpu.synchronize()
        gate, opener = os.pipe()
        hold = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: os.read(gate, 1))
        library.call("cuLaunchHostFunc", stream.handle, ctypes.cast(hold, ctypes.c_void_p), 0)
        buffer.copy_from(source, stream=stream)
        interface = lambda: buffer.__cuda_array_interface__
        for wait in [stream.synchronize, gpu.synchronize, buffer.numpy, stored.numpy, interface]:
            try:
                threading.Timer(0.03, os.kill, [os.getpid(), signal.SIGINT]).start()
                wait()
            except KeyboardInterrupt:
                print("interrupted")
        os.write(opener, b".")
        print(stored.numpy())
    """)
    assert printed == "interrupted\n" * 5 + "[3 4]\n"


HOLD = """
def hold(stream):
    # Blocks the stream until a byte is written to the descriptor that this returns.
    gate, opener = os.pipe()
    holds.append(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _: os.read(gate, 1)))
    library.call("cuLaunchHostFunc", stream.handle, ctypes.cast(holds[-1], ctypes.c_void_p), 0)
    return opener
holds = []
def press(*delays):
    for delay in delays:
        threading.Timer(delay, os.kill, [os.getpid(), signal.SIGINT]).start()
signal.signal(signal.SIGINT, signal.default_int_handler)
"""


@pytest.mark.parametrize("version", [12000, 13000])
def test_ctrl_c_ends_the_waits_inside_transfers_and_loses_nothing(driver, tmp_path, version):
    program = """
        budgets = dict(device_budget="1MiB", pinned_budget="1MiB", host_budget=0)
        gpu = custrata.Runtime(driver=sys.argv[1], cache_dir=sys.argv[2], **budgets)
        values = np.ones(1 << 20, "u1")
        stream, source, other = gpu.stream(), gpu.array(values * 7), gpu.store(values)
        waits = {
            "evict": lambda: stored.evict("disk"),
            "persist": lambda: stored.persist("key"),
            "store": lambda: (stored.evict(), gpu.store(values)),
            "read": lambda: other.read().numpy(),
            "scan": lambda: [view.numpy() for view in gpu.scan([other])],
            "prefetched": lambda: (other.prefetch(), time.sleep(0.02), other.read().numpy()),
            "upload": lambda: stored.write().copy_from(values * 7),
            "synchronize": gpu.synchronize,
        }
        for name, wait in waits.items():
            stored = gpu.store(values)
            other.evict("disk")
            with stored.write() as view:
                gpu.synchronize()
                opener = hold(stream)
                view.copy_from(source, stream=stream)
            guard = threading.Timer(5, os.write, [opener, b"."])
            guard.start()
            try:
                press(0.1)
                wait()
                print(name, "did not wait")
                time.sleep(1)
            except KeyboardInterrupt:
                if guard.finished.is_set():
                    print(name, "went on")
            guard.cancel(), os.write(opener, b".")
            assert (stored.numpy() == 7).all() and (other.numpy() == 1).all()
    """
    if version != 13000 and driver != "sim":
        pytest.skip("only the simulator plays an older driver")
    restart = f"import custrata; custrata._native._restart_simulator(0, version={version})"
    assert run_python(restart + START + HOLD + textwrap.dedent(program), driver, tmp_path) == ""


def test_ctrl_c_does_not_make_an_unchanged_view_count_as_written(run):
    program = """
        # With no room below the device, an object that counts as written could never leave it.
        gpu = custrata.Runtime(driver=sys.argv[1], pinned_budget=0, host_budget=0)
        stored, stream = gpu.lazy(4, "i4", lambda: np.arange(4, dtype="i4")), gpu.stream()
        view = View.of(stored.read(), stream.handle)
        gpu.synchronize()
        opener = hold(stream)
        view.close()
        try:
            press(0.1)
            stored.evict()
        except KeyboardInterrupt:
            print("interrupted")
        os.write(opener, b".")
        stored.evict()
        print(stored.is_in("device"), stored.read().numpy())
    """
    assert run(HOLD + textwrap.dedent(program)) == "interrupted\nFalse [0 1 2 3]\n"


def test_a_programs_own_handler_runs_after_the_wait_and_a_second_ctrl_c_ends_that(run):
    program = """
        signal.signal(signal.SIGINT, lambda *_: print("handled", stored.tier))
        stream, stored, source = gpu.stream(), gpu.store([1, 2]), gpu.array([3, 4])
        for presses in [(0.1, 0.3), (0.1,)]:
            with stored.write() as view:
                opener = hold(stream)
                view.copy_from(source, stream=stream)
            press(*presses)
            opening = threading.Timer(20 if len(presses) == 2 else 0.3, os.write, [opener, b"."])
            opening.start()
            try:
                stored.persist("key")
                print(gpu.open("key").numpy())
            except KeyboardInterrupt:
                print("interrupted")
                opening.cancel(), os.write(opener, b".")
    """
    printed = run(HOLD + textwrap.dedent(program)).splitlines()
    assert printed == ["handled device"] * 2 + ["interrupted", "handled device", "[3 4]"]


def test_a_forked_child_is_refused_and_harms_nothing(run):
    printed = run("""
        stored, spilled = gpu.store([1, 2]), gpu.store([3, 4])
        spilled.evict("disk")
        checked, watched = gpu.store([5]), View.of(gpu.store([6]).read())
        View.of(checked.read()).close()
        view, theirs = View.of(stored), gpu.from_dlpack(library.array(np.ones(2)))
        warnings.simplefilter("ignore", DeprecationWarning)
        if os.fork() == 0:
            for call in [stored.numpy, theirs.numpy, gpu.stats, lambda: gpu.zeros(1)]:
                try:
                    call()
                except custrata.ShutDownError as error:
                    print("spawn" in str(error))
            view.close(), watched.close()
            del stored, spilled, checked, theirs, gpu
            sys.exit()
        print(os.wait()[1], stored.numpy(), spilled.numpy(), theirs.numpy())
        del theirs
    """)
    assert printed == "True\n" * 4 + "0 [1 2] [3 4] [1. 1.]\n"


def test_a_fault_is_reported_from_then_on_and_spares_the_host(run, driver):
    if driver != "sim":
        pytest.skip("only the simulator is sure to fault between two allocations")
    printed = run("""
        stored, theirs = gpu.store([1, 2]), library.array(np.ones(3, "u1"))
        first, freed, last = [library.alloc(4096) for _ in range(3)]
        library.call("cuMemsetD8Async", first, 0, 4096, theirs.stream)
        library.call("cuMemFree", freed)
        with_a_hole = theirs.described(data=(first, False), strides=((last - first) // 2,))
        for call in [lambda: gpu.array(with_a_hole).numpy(), gpu.synchronize, stored.read]:
            try:
                call()
            except custrata.DeviceFaultError as error:
                print("ILLEGAL_ADDRESS" in str(error))
        print(stored.numpy())
    """)
    assert printed == "True\n" * 3 + "[1 2]\n"


def test_a_fault_does_not_bring_back_the_value_from_before_a_write(run, driver):
    if driver != "sim":
        pytest.skip("only the simulator is sure to fault between two allocations")
    printed = run("""
        stored, theirs = gpu.store(np.ones(2, "u1")), library.array(np.ones(3, "u1"))
        view = View.of(stored.read(), theirs.stream)
        library.call("cuMemsetD8Async", view.address, 2, 2, theirs.stream)
        first, freed, last = [library.alloc(4096) for _ in range(3)]
        library.call("cuMemsetD8Async", first, 0, 4096, theirs.stream)
        library.call("cuMemFree", freed)
        with_a_hole = theirs.described(data=(first, False), strides=((last - first) // 2,))
        for call in [lambda: gpu.array(with_a_hole).numpy(), view.close, stored.numpy]:
            try:
                call()
            except custrata.DeviceFaultError:
                print("fault")
    """)
    assert printed == "fault\n" * 2


def test_exit_is_clean_with_everything_alive(run, tmp_path):
    run("""
        stored, spilled = gpu.store(np.ones(100)), gpu.store([1])
        spilled.evict("disk")
        capsule = stored.__dlpack__()
        # This deleter runs after the interpreter has gone.
        managed = View.of(stored).managed
        libc.__cxa_atexit(managed.deleter, ctypes.c_void_p(ctypes.addressof(managed)), None)
        theirs, stream = library.array(np.ones(100)).described(), library.stream()
        started = threading.Semaphore(0)
        def work():
            while True:
                gpu.store(theirs, stream=stream).numpy()
                started.release()
        for _ in range(2):
            threading.Thread(target=work, daemon=True).start()
        for _ in range(6):
            started.acquire()
    """)


def test_exit_under_daemon_threads_leaves_no_files_and_a_whole_profile(run, tmp_path, monkeypatch):
    monkeypatch.setenv("CUSTRATA_TIMELINE", str(tmp_path / "run.json"))
    run("""
        spilled, matrix = gpu.store([1]), np.ones((512, 512))
        spilled.evict("disk")
        gpu.array([1]).numpy()
        started = threading.Semaphore(0)
        def for_ever(*_, **__):
            started.release()
            while True:
                time.sleep(0.001)
        class Slow:
            __array__ = for_ever
        def repeat(job):
            job(), started.release()
            while True:
                job()
        jobs = [
            lambda: repeat(lambda: gpu.store(matrix.T).evict("disk")),
            lambda: repeat(lambda: gpu.array(matrix.astype(">f4")).numpy()),
            lambda: gpu.store(Slow()),
            lambda: gpu.scan(for_ever() for _ in [0]),
            gpu.lazy(1, "u1", for_ever).numpy,
        ]
        for job in jobs:
            threading.Thread(target=job, daemon=True).start()
            started.acquire()
        # Gives those threads time to want the GIL while Python finalizes.
        class Last:
            def __del__(self, sleep=time.sleep):
                sleep(0.05)
        sys.modules["last"] = type(sys)("last")
        sys.modules["last"].last = Last()
    """)
    assert [path.name for path in tmp_path.iterdir()] == ["run.json"]
    events = json.loads((tmp_path / "run.json").read_text())["traceEvents"]
    assert "copy host to device" in [event["name"] for event in events]


def test_closing_writes_the_profile_though_objects_live_on(make_runtime, tmp_path, monkeypatch):
    monkeypatch.setenv("CUSTRATA_TIMELINE", str(tmp_path / "run.json"))
    with make_runtime() as gpu:
        _buffer = gpu.array([1])
    assert "copy host to device" in (tmp_path / "run.json").read_text()
