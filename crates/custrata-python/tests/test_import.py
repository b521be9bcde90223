"""We use another library's memory."""

import ctypes
import weakref

import numpy as np
import pytest
from foreign import View
from support import PART, address_of, assert_same, eventually, part

import custrata

VIEWS = [
    lambda a: a.T,
    lambda a: a[::-1, ::-2, ::-1],
    lambda a: a[1:, 1:3],
    lambda a: a[..., 3],
    lambda a: a[1, 2, 3, ...],
    lambda a: a[:, :0, ::2],
    lambda a: a[:, None, :, 1:].swapaxes(0, 2),
    lambda a: np.broadcast_to(a[1, 2], (3, 8)),
]


@pytest.mark.parametrize("legacy", [False, True])
def test_a_buffer_shares_the_producers_memory(gpu, library, legacy):
    values = np.arange(12.0).reshape(3, 4)
    theirs = library.array(values, lambda a: a[1:], legacy=legacy)
    buffer = gpu.from_dlpack(theirs, copy=False)
    assert_same(buffer.numpy(), values[1:])
    assert (address_of(buffer), buffer.readonly) == (theirs.address + 32, False)
    library.fill_late(theirs.address, values.nbytes, 0, library.stream())
    assert_same(buffer.numpy(), np.zeros((2, 4)))
    buffer.copy_from(values[:2])
    assert_same(library.read(theirs.address + 32, 64, library.stream()).view("f8"), np.arange(8.0))
    assert theirs.lent == 1
    del buffer
    eventually(lambda: len(theirs.deleted) == 1)


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4", "c16"])
def test_any_strides_are_packed(gpu, library, dtype):
    values = np.arange(96).astype(dtype).reshape(3, 4, 8)
    for select in VIEWS:
        theirs = library.array(values, select)
        assert_same(gpu.from_dlpack(theirs).numpy(), select(values))
        assert_same(gpu.store(theirs.described()).numpy(), select(values))


def test_copy_false_refuses_what_must_be_copied(gpu, library):
    for source in [library.array(np.eye(3), np.transpose), np.eye(3)]:
        with pytest.raises(ValueError, match="must be copied"):
            gpu.from_dlpack(source, copy=False)


@pytest.mark.parametrize("described", [False, True])
def test_the_source_may_change_once_a_copy_returns(gpu, library, described):
    for copy in [gpu.array, gpu.store, lambda source: gpu.from_dlpack(source, copy=True)]:
        theirs = library.array(part(1))
        ours = copy(theirs.described() if described else theirs)
        assert theirs.lent == 0
        library.call("cuMemsetD8Async", theirs.address, 2, PART, library.stream())
        assert_same(ours.numpy(), part(1))


def test_a_copy_on_a_stream_keeps_the_source_until_it_is_done(gpu, library):
    theirs, stream = library.array(part(1)), library.stream()
    library.stall(stream)
    stored = gpu.store(theirs, stream=stream)
    library.fill_late(theirs.address, PART, 2, stream)
    library.destroy(stream)
    eventually(lambda: theirs.lent == 0)
    assert stored.tier == "device"
    assert_same(stored.numpy(), part(1))


def test_an_overlapping_source_is_read_first(gpu, library):
    values = np.arange(100)
    theirs = library.array(values)
    buffer = gpu.from_dlpack(theirs)
    buffer.copy_from(theirs.described(data=(theirs.address + 99 * 8, False), strides=(-8,)))
    assert_same(buffer.numpy(), values[::-1])


def test_an_import_can_be_exported_again(gpu, library):
    theirs, stream = library.array(part(1)), library.stream()
    view = View.of(gpu.from_dlpack(theirs), stream)
    assert_same(library.read(view.address, PART, stream), part(1))
    assert (view.address, theirs.lent) == (theirs.address, 1)
    view.close()
    eventually(lambda: theirs.lent == 0)


def test_read_only_stays_so(gpu, library):
    theirs = library.array(part(1), tamper=lambda managed: setattr(managed, "flags", 1))
    assert gpu.from_dlpack(theirs).readonly
    assert gpu.from_dlpack(theirs.described(data=(theirs.address, True))).readonly
    assert not gpu.from_dlpack(theirs, copy=True).readonly


def test_an_interface_keeps_its_object_alive(gpu, library):
    described = library.array(part(1)).described()
    buffer, alive = gpu.from_dlpack(described), weakref.ref(described)
    del described
    assert_same(buffer.numpy(), part(1))
    assert alive()
    del buffer
    assert not alive()


def one(number):
    return (ctypes.c_int64 * 1)(number)


@pytest.mark.parametrize(
    ("field", "value", "words"),
    [
        ("major", 2, "DLPack 2.0"),
        ("code", 3, "type 3"),
        ("lanes", 4, "4 lanes"),
        ("ndim", -1, "shape"),
        ("ndim", 65, "shape"),
        ("shape", None, "shape"),
        ("shape", one(-1), "shape"),
        ("shape", one(1 << 50), "not in GPU memory"),
        ("strides", one(1 << 62), "not in GPU memory"),
        ("data", 0, "not in GPU memory"),
        ("device_type", 1, "__dlpack_device__"),
        ("device_type", 10, "device type 10"),
        ("device_id", 1, "another device"),
    ],
)
def test_a_bad_tensor_is_refused_and_deleted(gpu, library, field, value, words):
    def tamper(managed):
        setattr(managed if field == "major" else managed.tensor, field, value)

    theirs = library.array(part(1), tamper=tamper)
    with pytest.raises((BufferError, custrata.InvalidInputError), match=words):
        gpu.from_dlpack(theirs)
    assert (len(theirs.tensors), theirs.lent) == (1, 0)


def test_null_strides_and_a_null_deleter_are_allowed(gpu, library):
    def tamper(managed):
        managed.tensor.strides, managed.deleter = None, type(managed.deleter)()

    assert_same(gpu.from_dlpack(library.array(np.eye(3), tamper=tamper)).numpy(), np.eye(3))


def test_a_capsule_is_taken_once(gpu):
    class Replayer:
        capsule = gpu.zeros(3).__dlpack__()

        def __dlpack_device__(self):
            return 2, 0

        def __dlpack__(self, **_):
            return self.capsule

    gpu.array(Replayer())
    with pytest.raises(BufferError, match="consumed"):
        gpu.array(Replayer())


def test_a_bad_interface_is_refused(gpu, library):
    theirs, on_host = library.array(np.arange(4)), np.arange(4)
    for changes in [
        {"data": (on_host.ctypes.data, False)},
        {"data": None},
        {"shape": (-4,)},
        {"strides": (8, 8)},
        {"stream": -1},
        {"typestr": ">i8"},
        {"typestr": "|O"},
        {"mask": theirs},
    ]:
        with pytest.raises((TypeError, custrata.InvalidInputError)):
            gpu.array(theirs.described(**changes))


def refuse(error):
    def method(*_, **__):
        raise error

    return method


@pytest.mark.parametrize(
    "protocols",
    [
        {"__dlpack__": refuse(TypeError), "__dlpack_device__": lambda _: (1, 0)},
        {"__dlpack__": refuse(BufferError), "__dlpack_device__": refuse(BufferError)},
        {"__dlpack__": refuse(BufferError), "__dlpack_device__": lambda _: (8, 0)},
        {"__dlpack__": refuse(BufferError)},
        {"__cuda_array_interface__": property(refuse(RuntimeError))},
    ],
)
def test_what_refuses_its_own_protocol_is_taken_through_numpy(gpu, protocols):
    values = np.array([True, False])
    column = type("Column", (), protocols | {"__array__": lambda *_, **__: values})()
    for take in (gpu.store, gpu.array, gpu.from_dlpack):
        assert_same(take(column).numpy(), values)
    with pytest.raises(custrata.InvalidInputError, match="must be copied"):
        gpu.from_dlpack(column, copy=False)


@pytest.mark.parametrize("error", [BufferError, KeyboardInterrupt])
def test_if_numpy_fails_too_the_first_refusal_is_raised(gpu, error):
    methods = {"__dlpack__": None, "__dlpack_device__": refuse(error), "__array__": refuse(OSError)}
    with pytest.raises(error):
        gpu.store(type("Tensor", (), methods)())


def test_a_table_that_gives_objects_is_taken_if_they_are_numbers(gpu):
    def table(*rows):
        return type("Table", (), {"__array__": lambda *_, **__: np.array(rows, object)})()

    assert_same(gpu.store(table([True, 1.5], [False, 2])).numpy(), np.array([[1, 1.5], [0, 2]]))
    for rows in [[1, None]], [[1, "2"]], [[1], [2, 3]]:
        with pytest.raises(TypeError, match="missing values"):
            gpu.store(table(*rows))


def test_integers_that_nulls_or_other_columns_turn_into_floats_are_never_rounded(gpu):
    def source(values, **declared):
        return type("Source", (), {"__array__": lambda *_, **__: np.array(values), **declared})()

    large, schema = 2**53 + 1, type("Schema", (), {"types": ["double", "uint64"]})
    for rounded in [
        source([large, np.nan], type="int64"),
        source([-large, np.nan], dtype="Int64"),
        source([[0.5, large]], dtypes=["float64", "int64"]),
        source([[0.5, large]], schema=schema),
        source([[np.nan, large]], dtype="Array(Int64, shape=(2,))"),
        source([large, np.nan], dtype=type("Category", (), {"categories": np.array([large])})),
    ]:
        with pytest.raises(custrata.InvalidInputError, match="float64 would round"):
            gpu.store(rounded)
    for exact in [source([7, np.nan], type="int64"), source([[1e300, 7]], schema=schema)]:
        assert_same(gpu.store(exact).numpy(), np.asarray(exact))
