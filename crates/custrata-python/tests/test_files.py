"""Stored objects from users' files, and many keys at once."""

import errno
import json
import os
import resource

import ml_dtypes
import numpy as np
import pytest

import custrata

SAFETENSORS_TYPES = {
    "BOOL": np.bool_,
    "U8": np.uint8,
    "I64": np.int64,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
    "C64": np.complex64,
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
}


def save_safetensors(path, arrays):
    names = {np.dtype(dtype): name for name, dtype in SAFETENSORS_TYPES.items()}
    header, data = {"__metadata__": {"format": "pt"}}, b""
    for name, array in arrays.items():
        offsets = [len(data), len(data) + array.nbytes]
        header[name] = {"dtype": names[array.dtype], "shape": array.shape, "data_offsets": offsets}
        data += array.tobytes()
    text = json.dumps(header).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def assert_same(stored, array):
    assert (stored.shape, stored.dtype) == (array.shape, array.dtype.name)
    assert stored.read().numpy().tobytes() == stored.numpy().tobytes() == array.tobytes()


def test_a_checkpoint_is_a_dict_of_stored_objects(gpu, tmp_path):
    values = np.arange(21).reshape(3, 7)
    arrays = {name: values.astype(dtype) for name, dtype in SAFETENSORS_TYPES.items()}
    arrays |= {"scalar": np.array(2.5), "empty": np.zeros((0, 4), np.float32)}
    tensors = gpu.open_safetensors(save_safetensors(tmp_path / "a.safetensors", arrays))
    assert list(tensors) == sorted(arrays)
    assert {stored.tier for stored in tensors.values()} == {None}
    for name, array in arrays.items():
        assert_same(tensors[name], array)


def test_a_write_is_kept_and_the_file_is_not_touched(gpu, tmp_path):
    path = save_safetensors(tmp_path / "a.safetensors", {"w": np.ones(5, np.float32)})
    before, stored = path.read_bytes(), gpu.open_safetensors(tmp_path)["w"]
    stored.write().copy_from(np.full(5, 2, np.float32))
    stored.evict("disk")
    assert (stored.numpy().tolist(), path.read_bytes()) == ([2] * 5, before)


def test_errors_name_the_file(gpu, tmp_path):
    path = save_safetensors(tmp_path / "a.safetensors", {"w": np.ones(5, np.float32)})
    stored = gpu.open_safetensors(path)["w"]
    os.truncate(path, 20)
    for attempt in [stored.read, stored.numpy, lambda: gpu.open_safetensors(path)]:
        with pytest.raises(custrata.DiskError, match=r"a\.safetensors (is|was) cut short"):
            attempt()
    with pytest.raises(custrata.InvalidInputError, match=r"a\.safetensors is not a \.npy file"):
        gpu.open_npy(path)
    with pytest.raises(OSError, match=r"missing\.npy") as caught:
        gpu.open_npy(tmp_path / "missing.npy")
    assert caught.value.errno == errno.ENOENT


def test_more_shards_than_descriptors(gpu, tmp_path):
    shard = lambda i: tmp_path / f"{i:03}.safetensors"  # noqa: E731
    for i in range(300):
        save_safetensors(shard(i), {str(i): np.full(3, i)})
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, limits[1]))
    try:
        tensors = gpu.open_safetensors(tmp_path)
        for i in [0, 299]:
            save_safetensors(tmp_path / "new", {str(i): np.full(3, -1)}).rename(shard(i))
        assert [tensors[str(i)].numpy()[0] for i in range(299)] == list(range(299))
        with pytest.raises(custrata.DiskError, match=r"299\.safetensors was replaced"):
            tensors["299"].numpy()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)


@pytest.mark.parametrize("order", "CF")
@pytest.mark.parametrize("dtype", ["?", "u1", "<i2", "<f2", ">f4", "<f8", ">i8", ">c8", "<c16"])
def test_a_numpy_file_is_a_list_of_whole_rows(gpu, tmp_path, dtype, order):
    array = (np.arange(7 * 3 * 4).reshape(7, 3, 4) % 61).astype(dtype, order=order)
    np.save(tmp_path / "a.npy", array)
    parts = gpu.open_npy(tmp_path / "a.npy", part_size=4 * array[0].nbytes - 1)
    native = array.astype(array.dtype.newbyteorder("="))
    for part, rows in zip(parts, [native[:3], native[3:6], native[6:]], strict=True):
        assert_same(part, rows)


@pytest.mark.parametrize(
    ("shape", "part_shapes"),
    [((), [()]), ((0, 3), [(0, 3)]), ((5, 0), [(5, 0)]), ((2, 9), [(1, 9)] * 2), ((2,), [(2,)])],
)
def test_there_is_always_a_part_and_a_part_has_a_row(gpu, tmp_path, shape, part_shapes):
    np.save(tmp_path / "a.npy", np.ones(shape))
    parts = gpu.open_npy(str(tmp_path / "a.npy"), part_size="16B")
    assert [part.numpy().shape for part in parts] == part_shapes


@pytest.mark.parametrize(
    ("array", "cause"),
    [
        (np.array(["text"]), "type '<U4'"),
        (np.array([None]), r"type '\|O"),
        (np.zeros(2, "datetime64[s]"), r"type '<M8\[s\]'"),
        (np.zeros(2, np.longdouble), "type '<f16'"),
        (np.zeros(2, "i4,f4"), "holds records"),
    ],
)
def test_what_is_not_numbers_is_refused(gpu, tmp_path, array, cause):
    np.save(tmp_path / "a.npy", array)
    with pytest.raises(custrata.InvalidInputError, match=cause):
        gpu.open_npy(tmp_path / "a.npy")


def test_many_keys_keep_their_shapes_and_types(gpu):
    arrays = {"a": np.arange(6.0).reshape(2, 3), "b": np.ones(4, ml_dtypes.bfloat16)}
    objects = {key: gpu.store(array) for key, array in arrays.items()}
    with objects["a"].write() as view:
        arrays["a"] += 1
        view.copy_from(arrays["a"])
        gpu.persist_all(objects)
    b, missing, a = gpu.open_all(["b", "missing", "a"])
    assert missing is None
    assert_same(a, arrays["a"])
    assert_same(b, arrays["b"])
    assert [it.shape for it in gpu.open_all(arrays, dtype="uint8")] == [(48,), (8,)]


def test_mistakes_with_many_keys_write_nothing(gpu, make_runtime):
    stored = gpu.store_zeros(3)
    for other, cause in [(stored, "named twice"), (make_runtime().store_zeros(3), "another")]:
        with pytest.raises(custrata.InvalidInputError, match=cause):
            gpu.persist_all({"a": stored, "b": other})
    with pytest.raises(TypeError, match="list of keys"):
        gpu.open_all("key")
    assert gpu.keys() == []
