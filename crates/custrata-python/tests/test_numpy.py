"""NumPy arrays, in and out."""

import ml_dtypes
import numpy as np
import pytest
from support import assert_same

import custrata

CUBE = np.arange(60).reshape(3, 4, 5)
DTYPES = ["?", "i1", "i2", "i4", "i8", "u1", "u2", "u4", "u8", "f2", "f4", "f8", "c8", "c16"]
EXTRA = [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2]
SHAPES = {
    "0-d": np.array(2.5),
    "empty": np.zeros((3, 0, 2)),
    "transposed": CUBE.T,
    "stepped": CUBE[::2, ::-1, 1],
    "broadcast": np.broadcast_to(np.int16(7), (2, 3)),
    "unaligned": np.frombuffer(bytes(range(33)), "u4", offset=1),
    "deep": np.ones((1,) * 31 + (2,)),
    "scalar": np.float32(3),
    "list": [[1, 2], [3, 4]],
}


@pytest.fixture(params=["array", "store", "from_dlpack"])
def put(gpu, request):
    return getattr(gpu, request.param)


def test_every_dtype_comes_back(put):
    for dtype in DTYPES + EXTRA:
        values = CUBE.astype(dtype)
        ours = put(values)
        assert (ours.shape, ours.dtype, ours.nbytes) == (CUBE.shape, values.dtype, values.nbytes)
        assert_same(ours.numpy(), values)


def test_every_shape_comes_back(put):
    for values in SHAPES.values():
        found = put(values).numpy()
        assert_same(found, np.asarray(values))
        assert found.flags.c_contiguous and found.flags.writeable


def test_big_endian_arrays_are_converted(put):
    assert_same(put(CUBE.astype(">c8").T).numpy(), CUBE.astype("c8").T)


def test_the_source_may_change_at_once(put):
    values = np.ones(1000)
    ours = put(values)
    values[:] = 2
    assert_same(ours.numpy(), np.ones(1000))


def test_other_elements_are_refused(put):
    records = np.zeros(2, "i4,f4")
    for values in [None, "text", [object()], records, np.zeros(2, "M8[s]"), np.zeros(2, "g")]:
        with pytest.raises(TypeError, match="not supported"):
            put(values)
    with pytest.raises(TypeError, match="masked"):
        put(np.ma.array([1, 2], mask=[False, True]))
    with pytest.raises(TypeError, match=r"PyCapsule.*an array that has __dlpack__"):
        put(CUBE.__dlpack__())


def test_numpy_converts_and_takes_dlpack(put):
    ours = put(CUBE)
    assert_same(np.asarray(ours), CUBE)
    assert_same(np.array(ours, dtype="f4"), CUBE.astype("f4"))
    assert_same(np.from_dlpack(ours, device="cpu"), CUBE)
    with pytest.raises(ValueError, match="copy"):
        np.asarray(ours, copy=False)
    with pytest.raises(BufferError, match="copied"):
        np.from_dlpack(ours, device="cpu", copy=False)


def test_a_write_to_what_looks_like_a_view_is_an_error(put):
    ours = put(CUBE)
    for array in [np.asarray(ours), np.asarray(ours, CUBE.dtype)]:
        with pytest.raises(ValueError, match="read-only"):
            array += 1
    for array in [ours.numpy(), np.array(ours), np.asarray(ours, "f4")]:
        array += 1
    assert_same(ours.numpy(), CUBE)


def test_tensors_on_the_host_are_copied(put):
    class OnlyDLPack:
        def __init__(self, array):
            self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__

    for name in ["0-d", "empty", "transposed", "stepped", "broadcast"]:
        assert_same(put(OnlyDLPack(SHAPES[name])).numpy(), SHAPES[name])


@pytest.mark.parametrize("name", ["zeros", "store_zeros"])
def test_zeros(gpu, name):
    zeros = getattr(gpu, name)
    gpu.array(np.ones(6))  # leaves ones in the pool
    assert_same(zeros(6).numpy(), np.zeros(6, "f4"))
    assert zeros(6, None).dtype == "float32"
    assert_same(zeros([2, np.int64(3)], int).numpy(), np.zeros((2, 3), int))
    assert_same(zeros((), "bfloat16").numpy(), np.zeros((), ml_dtypes.bfloat16))
    assert_same(zeros((0, 1 << 40)).numpy(), np.zeros((0, 1 << 40), "f4"))
    for shape in [-1, (2, -1), 1 << 63, (1 << 40, 0, 1 << 40), (1,) * 65, range(1 << 60)]:
        with pytest.raises(custrata.InvalidInputError):
            zeros(shape)
    for shape in [1.5, "3", None]:
        with pytest.raises(TypeError):
            zeros(shape)


def test_copy_from_needs_the_same_shape_and_type(gpu):
    buffer = gpu.zeros(CUBE.shape, CUBE.dtype)
    for source in [CUBE, gpu.array(CUBE + 1), gpu.store(CUBE + 2), buffer]:
        buffer.copy_from(source)
        assert_same(buffer.numpy(), np.asarray(source))
    for source in [CUBE.T, CUBE.astype("f8")]:
        with pytest.raises(ValueError, match=r"into int64\[3, 4, 5\]"):
            buffer.copy_from(source)
    assert_same(buffer.numpy(), CUBE + 2)
