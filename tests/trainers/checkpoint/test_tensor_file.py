import json
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes  # noqa: F401  (teaches NumPy the names of the narrow types)
import numpy as np
import pytest
import safetensors
from safetensors.numpy import save_file

from trainers.checkpoint.store import CheckpointError, DamagedError
from trainers.checkpoint.tensor_file import Stored, TensorFile, write_tensors

FILE = Path("model.safetensors")
TYPES = [
    *("bool", "int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"),
    *("bfloat16", "float16", "float32", "float64", "complex64"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz", "float8_e8m0fnu"),
]


@pytest.fixture
def arrays():
    """A matrix, a scalar and an empty array of every type, which the library has saved in `FILE`."""
    random = np.random.default_rng(0)
    arrays = {
        f"{kind}.{name}": random.integers(0, 2 if kind == "bool" else 100, shape).astype(kind)
        for kind in TYPES
        for name, shape in {"matrix": (6, 5), "scalar": (), "empty": (0, 3)}.items()
    }
    save_file(arrays, FILE, {"format": "pt"})
    return arrays


def bits(array):
    return array.dtype, array.shape, array.tobytes()


def test_every_type_is_read_to_the_bit_whole_or_in_parts(arrays):
    file = pickle.loads(pickle.dumps(TensorFile(FILE)))
    assert file.tensors == {name: Stored(array.shape, array.dtype) for name, array in arrays.items()}
    for name, array in arrays.items():
        assert bits(file.read(name)) == bits(array)
        if name.endswith("matrix"):
            assert bits(file.read(name, 1, 3)) == bits(array[2:4])


def test_the_library_finds_the_same_tensors_in_a_file_that_we_wrote(arrays):
    values = [(name, 0, array) for name, array in arrays.items() if array.size < 2]
    values += [(name, row, array[row]) for name, array in arrays.items() if array.size > 1 for row in range(5, -1, -1)]
    write_tensors(ours := Path("ours"), TensorFile(FILE).tensors, values, {"format": "pt"})
    assert dict(safetensors.deserialize(ours.read_bytes())) == dict(safetensors.deserialize(FILE.read_bytes()))
    assert safetensors.safe_open(ours, "numpy").metadata() == {"format": "pt"}


def test_reading_imports_no_framework(arrays):
    code = f"import sys, pathlib; from {TensorFile.__module__} import TensorFile; "
    code += f"TensorFile(pathlib.Path('{FILE}')).read('bfloat16.matrix'); print({{'jax', 'torch'}} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


@pytest.mark.parametrize(
    ("damage", "advice"),
    [
        (lambda content: content[:-1], "Copy it again"),
        (lambda content: content[:20], "Copy it again"),
        (lambda content: b"", "Copy it again"),
        (lambda content: content + b"\0", "Copy it again"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
)
def test_a_damaged_file_is_refused_with_advice(arrays, damage, advice):
    FILE.write_bytes(damage(FILE.read_bytes()))
    with pytest.raises(DamagedError, match=advice):
        TensorFile(FILE)


def test_four_bit_weights_are_refused_without_being_called_damaged():
    header = json.dumps({"weight": {"dtype": "F4", "shape": [2], "data_offsets": [0, 1]}}).encode()
    FILE.write_bytes(len(header).to_bytes(8, "little") + header + b"\0")
    with pytest.raises(CheckpointError, match="of type F4") as refusal:
        TensorFile(FILE)
    assert not isinstance(refusal.value, DamagedError)
