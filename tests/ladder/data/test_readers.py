import json
import math
import pickle
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mesa_lit.core.errors import InputError
from mesa_lit.core.fingerprints import compute_fingerprint
from mesa_lit.ladder import own_data
from mesa_lit.ladder.data import arrays, units
from mesa_lit.ladder.data.frames import FrameStore, MappedArray, Segment
from mesa_lit.ladder.data.silos import PrivateData, pool_silos
from mesa_lit.ladder.own_data import load_silos
from mesa_lit.ladder.rungs import ANCHORED, CENTRALIZED, SHARED_SKETCH
from mesa_lit.ladder.training import local
from mesa_lit.ladder.training.federation import run_federated_simulation

RNG = np.random.default_rng(0)
EPISODES, STEPS = 12, 5
IMAGES = RNG.integers(0, 256, (EPISODES, STEPS + 1, 8, 8, 3), dtype=np.uint8)
ACTIONS = RNG.uniform(-1, 1, (EPISODES, STEPS, 2))
PADDED_ACTIONS = np.pad(ACTIONS, ((0, 0), (0, 1), (0, 0)), constant_values=np.nan)
FRAMES, COUNTS = IMAGES.reshape(-1, 8, 8, 3), np.arange(1, EPISODES + 1)
FLAT = {
    "observations": FRAMES,
    "actions": PADDED_ACTIONS.reshape(-1, 2),
    "episode_ends": 6 * COUNTS,
}
UNPADDED = FLAT | {"actions": ACTIONS.reshape(-1, 2)}
LAST_STEP = np.arange(EPISODES * STEPS) % STEPS == STEPS - 1
IS_EARLY = np.arange(EPISODES * STEPS) < 20

LAYOUTS = {
    "npz": {"a.npz": FLAT},
    "compressed": {"a.compressed.npz": FLAT},
    "ends from zero": {"a.npz": FLAT | {"episode_ends": 6 * COUNTS - 1}},
    "T + 1, ends count observations": {"a.npz": UNPADDED},
    "T + 1, ends count actions": {"a.npz": UNPADDED | {"episode_ends": 5 * COUNTS}},
    "terminated and truncated": {
        "a.npz": {
            " Obs": FRAMES,
            "action": ACTIONS.reshape(-1, 2),
            "terminated": LAST_STEP & IS_EARLY,
            "truncated": LAST_STEP & ~IS_EARLY,
        }
    },
    "episode axis": {"a.npz": {"observations": IMAGES, "actions": ACTIONS}},
    "channels first": {"a.npz": FLAT | {"observations": FRAMES.transpose(0, 3, 1, 2)}},
    "Fortran order": {"a.npz": FLAT | {"observations": np.asfortranarray(FRAMES)}},
    "big-endian floats to 255": {"a.npz": FLAT | {"observations": FRAMES.astype(">f4")}},
    "npy": {f"a/{name}.npy": array for name, array in FLAT.items()},
    "npz episodes": {
        f"a/episode_{i}.npz": {"pixels": IMAGES[i], "actions": ACTIONS[i]} for i in range(EPISODES)
    },
    "npy episodes": {
        name: array
        for i in range(EPISODES)
        for name, array in {f"a/{i}_obs.npy": IMAGES[i], f"a/{i}_actions.npy": ACTIONS[i]}.items()
    },
    "episode directories": {
        name: array
        for i in range(EPISODES)
        for name, array in {f"a/{i}/images.npy": IMAGES[i], f"a/{i}/action.npy": ACTIONS[i]}.items()
    },
}


def write_files(files, directory="data"):
    for name, content in files.items():
        (path := Path(directory, name)).parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, bytes):
            path.write_bytes(content)
        elif path.suffix == ".json":
            path.write_text(json.dumps(content))
        elif path.suffix == ".npy":
            np.save(path, content)
        else:
            (np.savez_compressed if "compressed" in name else np.savez)(path, **content)
    return directory


@pytest.fixture
def force_mapping(monkeypatch):
    monkeypatch.setattr(units, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr(arrays, "CHUNK_BYTES", 1000)
    monkeypatch.setattr(own_data, "FrameScanner", lambda: arrays.FrameScanner(0))


@pytest.mark.parametrize("is_mapped", [False, True])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_transitions(layout, is_mapped, request):
    if is_mapped:
        request.getfixturevalue("force_mapping")
    data = load_silos(write_files(LAYOUTS[layout]))
    (silo,) = data.silos
    expected = [frame for frame in range(64) if frame % 6 != 5]
    assert silo.transitions.tolist() == expected
    assert isinstance(silo.observations, FrameStore) == is_mapped
    assert isinstance(silo.observations[:], PrivateData)
    images = torch.from_numpy(FRAMES[:65]).movedim(-1, 1) / 255
    torch.testing.assert_close(silo.observations[:].as_subclass(torch.Tensor), images)
    actions = data.normalization.denormalize_actions(silo.actions[expected])
    np.testing.assert_allclose(actions, FLAT["actions"][expected], atol=1e-6)


@given(st.lists(st.integers(0, 11), min_size=1, max_size=20))
def test_frame_store_indexes_like_one_array(indices):
    values = np.arange(12.0)
    store = FrameStore(tuple(Segment(part, len(part)) for part in np.split(values, [1, 5])))
    assert store[indices][:, 0].tolist() == indices


@pytest.mark.parametrize("rung", [ANCHORED, CENTRALIZED])
def test_mapped_data_trains_like_data_in_memory(rung, request):
    directory = write_files({"b.npz": FLAT} | LAYOUTS["npz episodes"])

    def train():
        config = load_silos(directory).config(rounds=1, horizon=12, latent_dim=4, patch=4)
        return run_federated_simulation(config, rung, [0]).coordinators[0].model.weights()

    expected = train()
    request.getfixturevalue("force_mapping")
    assert torch.equal(train(), expected)


def test_mapped_floats_train_alike_from_a_table_and_from_disk(
    silo_folder, force_mapping, monkeypatch
):
    config = load_silos(silo_folder).config(rounds=1, horizon=3, latent_dim=4)
    monkeypatch.setattr(local, "CHUNK_BYTES", 100)
    expected = run_federated_simulation(config, ANCHORED, [0]).metrics
    monkeypatch.setattr(local, "_MAX_TABLE_BYTES", 0)
    assert run_federated_simulation(config, ANCHORED, [0]).metrics.equals(expected)


def test_mapped_images_are_neither_loaded_nor_pickled(force_mapping):
    data = load_silos(write_files({"a.npz": FLAT, "b.compressed.npz": FLAT}))
    store = pool_silos(data.silos).observations
    assert [(type(s.array), s.array.dtype) for s in store.segments] == [(MappedArray, "|u1")] * 2
    assert len(pickle.dumps(store)) < FRAMES.nbytes / 4


def test_fingerprint_and_reads_follow_the_file(force_mapping):
    first = load_silos(write_files({"a.npz": FLAT}))
    assert compute_fingerprint(first) == compute_fingerprint(load_silos("data"))
    changed = FRAMES.copy()
    changed[3, 0, 0, 0] ^= 1
    second = load_silos(write_files({"a.npz": FLAT | {"observations": changed}}))
    assert compute_fingerprint(first) != compute_fingerprint(second)
    with pytest.raises(InputError, match="a.npz has changed"):
        first.silos[0].observations[0]


def make_vector_files(scale=1.0, offset=0.0, action_scale=1.0, has_public=False):
    rng, files = np.random.default_rng(1), {}
    for name, count in {"north": 60, "south": 20, "public": 20}.items():
        actions = rng.uniform(-1, 1, (count, 7, 2))
        steps = np.concatenate([rng.uniform(-1, 1, (count, 1, 2)), 0.2 * actions], 1)
        observations = offset + np.multiply(scale, steps.cumsum(1))
        files[f"{name}.npz"] = {"observations": observations, "actions": action_scale * actions}
    return files if has_public else {name: files[name] for name in ("north.npz", "south.npz")}


@pytest.mark.parametrize("has_public", [False, True])
def test_result_does_not_depend_on_the_units(has_public):
    def measure(*arguments):
        data = load_silos(write_files(make_vector_files(*arguments, has_public)))
        config = data.config(latent_dim=4, rounds=1, horizon=30, warm_steps=5)
        metrics = run_federated_simulation(config, SHARED_SKETCH, [0]).metrics
        return metrics[["drift_deg", "effective_dim"]].to_numpy()

    expected = measure(1, 0, 1)
    assert expected[0, 1] > 1
    np.testing.assert_allclose(measure([0.01, 500], 1e6, 40), expected, rtol=1e-2)


def test_public_constants_do_not_depend_on_any_silo():
    files = make_vector_files(has_public=True)
    expected = compute_fingerprint(load_silos(write_files(files)).normalization)
    files["south.npz"] = {name: 3 * array + 1 for name, array in files["south.npz"].items()}
    assert compute_fingerprint(load_silos(write_files(files)).normalization) == expected


def test_declared_constants_are_used():
    declared = {
        "observation_mean": [1, 2],
        "observation_scale": 4,
        "action_low": -2,
        "action_high": 2,
    }
    files = make_vector_files()
    silo = load_silos(write_files(files | {"dataset.json": declared})).silos[0]
    raw = files["north.npz"]
    np.testing.assert_allclose(silo.observations[:8], (raw["observations"][0] - [1, 2]) / 4, 1e-6)
    np.testing.assert_allclose(silo.actions[:7], raw["actions"][0] / 2, 1e-6)
    unscaled = load_silos("data", normalize=False).silos[0]
    np.testing.assert_allclose(unscaled.observations[:8], raw["observations"][0], 1e-6)


def test_uint8_vectors_equal_the_same_floats():
    values = RNG.integers(0, 256, (72, 4), dtype=np.uint8)
    silos = [
        load_silos(write_files({"a.npz": FLAT | {"observations": array}})).silos[0]
        for array in (values, values / 255)
    ]
    torch.testing.assert_close(silos[0].observations, silos[1].observations)


def test_task_is_planned_in_the_recorded_units():
    class Episodes:
        def __init__(self, count, seed):
            generator = torch.Generator().manual_seed(seed)
            self.position, self.goal = 50 + 0.014 * (
                torch.rand(2, count, 2, generator=generator) - 0.5
            )

        def observe(self):
            return self.position

        def step(self, action):
            self.position = self.position + 0.01 * 0.2 * action / 40
            return (self.position - self.goal).norm(dim=1) < 0.001

    task = type("Task", (), {"steps": 10, "start": staticmethod(Episodes)})()
    data = load_silos(write_files(make_vector_files(0.01, 50, 40)), task)
    config = data.config(latent_dim=4, rounds=3, horizon=60, episodes=32)
    assert run_federated_simulation(config, SHARED_SKETCH, [0]).metrics.mpc_success[0] > 0.7


@pytest.mark.parametrize(
    ("shape", "axis", "expected"),
    [
        ((384, 4, 4), None, (384, 4, 4)),
        ((4, 4, 384), None, (384, 4, 4)),
        ((6, 8, 3), None, (3, 6, 8)),
        ((8, 8), None, (1, 8, 8)),
        ((4, 4, 4), "last", (4, 4, 4)),
        ((16, 3, 4), "first", (16, 3, 4)),
    ],
)
def test_channel_axis(shape, axis, expected):
    files = {"a.npz": FLAT | {"observations": RNG.normal(size=(72, *shape))}}
    data = load_silos(write_files(files | {"dataset.json": {"channel_axis": axis}}))
    assert data.held_out.shape[1:] == expected


def corrupt_archive(name):
    content = Path(write_files({name: FLAT}, "scratch"), name).read_bytes()
    return content[:200] + b"\xff" * 20 + content[220:]


def make_oversized_archive():
    with (
        zipfile.ZipFile("huge.npz", "w") as archive,
        archive.open("observations.npy", "w") as member,
    ):
        header = {"descr": "|u1", "fortran_order": False, "shape": (2**40, 8, 8, 3)}
        np.lib.format.write_array_header_1_0(member, header)
    return Path("huge.npz").read_bytes()


def drop_key(key):
    return {name: array for name, array in FLAT.items() if name != key}


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("b.npz", FLAT | {"observations": FRAMES + np.nan}, "b.npz: observations holds a NaN"),
        ("b.npz", FLAT | {"actions": np.full((72, 2), np.inf)}, "b.npz: actions holds a NaN"),
        ("b.npz", FLAT | {"observations": FRAMES[:, :6]}, r"b.npz: .*\[3, 6, 8\].* a.npz"),
        ("b.npz", FLAT | {"actions": np.zeros((72, 3))}, r"b.npz: its actions have shape \[3\]"),
        ("b.npz", FLAT | {"observations": np.array([{}] * 72)}, "b.npz: .*plain arrays"),
        ("b.npz", FLAT | {"actions": np.zeros((50, 2))}, "b.npz: .*one action for each frame"),
        ("b.npz", FLAT | {"episode_ends": [30, 10]}, "b.npz: .*rising indices"),
        ("b.npz", FLAT | {"obs": FRAMES}, "b.npz: it holds observations and obs"),
        ("b.npz", FLAT | {"observations": FRAMES + 0.0}, "b.npz: .*same units"),
        ("b.npz", FLAT | {"observations": np.zeros((72, 9, 3, 4))}, "b.npz: .*channel_axis"),
        ("b.npz", drop_key("actions"), "b.npz: it has no array named actions"),
        ("b.npz", drop_key("episode_ends"), "b.npz: it has no array named episode_ends"),
        ("b.npz", b"", "b.npz: the file is empty"),
        ("b.npz", b"text", "b.npz: cannot be read"),
        ("b.npz", lambda: corrupt_archive("x.npz"), "b.npz: cannot be read"),
        ("b.npz", lambda: corrupt_archive("x.compressed.npz"), "b.npz: cannot be read"),
        ("b.npz", make_oversized_archive, "b.npz: .*over the limit"),
        ("b.csv", b"1,2", "b.csv: unrecognised file"),
        ("b/0.pkl", b"1,2", "0.pkl: unrecognised file"),
        ("b/frames.npy", FRAMES, "frames.npy: unrecognised file"),
        ("b/actions.npy", ACTIONS, "no array named observations"),
        ("b/observations.npy", b"\x93NUMPY", "cannot be read"),
        ("a/0.npz", FLAT, "both named a"),
        ("b.lance/data", b"1", "b.lance: stable-worldmodel cannot read it"),
        ("dataset.json", b"{", "dataset.json: it is not valid JSON"),
        ("dataset.json", {"action_lo": 0}, "Did you mean 'action_low'"),
        ("dataset.json", {"action_low": [0] * 3, "action_high": 1}, "or a list of 2"),
        ("dataset.json", {"action_low": math.nan, "action_high": 1}, "finite number"),
        ("dataset.json", {"action_count": 3}, "a.npz: actions must be one column"),
    ],
)
def test_bad_input_names_the_file(name, content, cause):
    write_files({"a.npz": FLAT, name: content() if callable(content) else content})
    with pytest.raises(InputError, match=cause):
        load_silos("data")


def test_unread_documents_are_named():
    write_files({"a.npz": FLAT, "README.md": b"notes", ".DS_Store": b"1"})
    with pytest.warns(UserWarning, match=r"not read: README.md\.$"):
        assert len(load_silos("data").silos) == 1


def test_discrete_actions_with_an_episode_axis():
    arrays = {
        "obs": np.zeros((4, 6, 8, 8, 3), np.uint8),
        "actions": np.arange(20).reshape(4, 5) % 3,
    }
    (silo,) = load_silos(write_files({"a.npz": arrays})).silos
    assert silo.actions[silo.transitions].argmax(1).tolist() == [i % 3 for i in range(18)]
    Path("several/a").mkdir(parents=True)
    for name in ("0", "1"):
        np.savez(f"several/a/{name}", **arrays)
    with pytest.raises(InputError, match="could be one episode or several"):
        load_silos("several")


def test_image_sides_need_no_common_divisor():
    images = np.random.default_rng(0).integers(0, 256, (9, 19, 26, 3), np.uint8)
    data = load_silos(write_files({"a.npz": {"obs": images, "actions": np.arange(8.0)}}))
    simulation = run_federated_simulation(data.config(rounds=1, horizon=2), SHARED_SKETCH, [0])
    model = simulation.coordinators[0].model
    changed = data.held_out.clone()
    changed[..., -1, -1] += 1
    assert model.trunk.position.shape[2] <= 16
    assert not torch.allclose(model.encode(changed), model.encode(data.held_out))
