import numpy as np
import torch

from sapwood.control import nested


def test_stack_goes_by_key_and_position_and_keeps_strings_as_a_list():
    items = [{"a": [np.full(2, n), torch.ones(3) * n], "n": n, "name": f"e{n}", "none": None} for n in range(4)]
    stacked = nested.stack(items)
    assert stacked["a"][0].tolist() == [[n, n] for n in range(4)]
    assert torch.equal(stacked["a"][1], torch.arange(4.0)[:, None].expand(4, 3))
    assert isinstance(stacked["n"], np.ndarray) and stacked["n"].tolist() == [0, 1, 2, 3]
    assert (stacked["name"], stacked["none"]) == (["e0", "e1", "e2", "e3"], None)


def test_detach_reaches_into_dicts():
    data = nested.detach({"state": (torch.ones(1, requires_grad=True),), "name": "x"})
    assert not data["state"][0].requires_grad and data["name"] == "x"


def test_to_numpy_reaches_into_tuples():
    array, text = nested.to_numpy((torch.ones(2, requires_grad=True), "x"))
    assert isinstance(array, np.ndarray) and text == "x"


def test_slice_takes_arrays_and_tensors():
    grid = np.arange(6).reshape(2, 3)
    for dim in (1, -1):
        array, tensor, text = nested.slice([grid, torch.tensor(grid), "text"], 1, 3, dim)
        assert array.tolist() == tensor.tolist() == [[1, 2], [4, 5]] and text == "text"


def test_to_torch_takes_flipped_and_read_only_arrays():
    data = nested.to_torch(
        {"flipped": np.arange(3)[::-1], "fixed": np.broadcast_to(1.0, 2), "one": np.array(2), "n": 1}
    )
    assert [data[key].tolist() for key in ("flipped", "fixed", "one")] == [[2, 1, 0], [1, 1], 2]
    assert type(data["n"]) is int
