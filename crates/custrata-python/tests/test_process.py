"""The GIL, Ctrl-C, fork and exit, each in a process of its own."""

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
