"""Programs around the objects of science libraries. Each gives what to track, its step, and its outcome."""

import datetime
import os
import signal
import warnings
import zoneinfo
from hashlib import sha256

import ase.build
import emcee
import gymnasium
import keras
import numpy as np
import pandas as pd
import scipy.integrate
import scipy.sparse
import torch
import xarray
from ase.calculators.emt import EMT
from ase.md.langevin import Langevin
from sklearn.linear_model import SGDClassifier
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import StandardScaler
from stable_baselines3 import PPO
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

import relume


def solvers():
    def slope(time, y):
        return [y[1], 5 * (1 - y[0] ** 2) * y[1] - y[0]]

    names = ("RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA")
    found = {name: getattr(scipy.integrate, name)(slope, 0, [2.0, 0.0], 1000, rtol=1e-6) for name in names}

    def step(number):
        for each in [*found.values()] * 9:
            each.step()

    return found, step, lambda: [(each.t, each.y, each.nfev) for each in found.values()]


def sparse_matrices():
    rng = np.random.default_rng(0)
    first = scipy.sparse.random_array((9, 9), density=0.2, rng=rng)
    state = {name: first.asformat(name) for name in ("csr", "csc", "coo", "lil", "dok", "dia", "bsr")}
    state["old"] = scipy.sparse.csr_matrix(first)

    def step(number):
        state["lil"][number, 0] = state["dok"][0, number] = rng.random()
        for name in ("csr", "csc", "coo", "dia", "bsr", "old"):
            state[name] = type(state[name])(state[name] + state[name].T * rng.random() + state["lil"])
        state["csr"].data *= 0.5

    return {"state": state, "rng": rng}, step, lambda: [(type(each), each.toarray()) for each in state.values()]


def tables():
    days = pd.date_range("2024-03-28", periods=9, tz="Europe/Berlin")
    grid = xarray.DataArray(np.zeros((3, 2)), dims=("x", "y"), coords={"x": [0.5, 1.5, 2.5]}, attrs={"unit": "K"})
    fixed = pd.DataFrame({"energy": np.zeros(9, "float32"), "phase": pd.Categorical(["a"] * 9, ["a", "b"])}, days)
    state = {"log": pd.DataFrame(), "series": pd.Series([], dtype="Int64"), "fields": xarray.Dataset({"heat": grid})}

    def step(number):
        row = pd.DataFrame({"name": [f"step {number}"], "when": [days[number]], "value": [np.random.rand()]})
        state["log"] = pd.concat([state["log"], row], ignore_index=True)
        state["series"].loc[number] = number if number % 2 else pd.NA
        fixed.iloc[number] = [np.float32(fixed["energy"].sum() + 1), "b"]
        state["fields"]["heat"] += np.random.rand()
        state["fields"][f"mean {number}"] = state["fields"]["heat"].mean("y")
        state["times"] = xarray.concat([*[state.get("times", grid)][: number - 1], grid * number], "time")

    def outcome():
        found = fixed, state["log"], state["series"]
        frames = [(each.to_csv(), str(each.dtypes), repr(each.index)) for each in found]
        return frames, repr(state["fields"].to_dict()), repr(state["times"].to_dict())

    return {"state": state, "fixed": fixed}, step, outcome


def partial_fit():
    models = {
        "scaler": StandardScaler(),
        "linear": SGDClassifier(random_state=0),
        "network": MLPRegressor(hidden_layer_sizes=(4,), random_state=np.random.RandomState(0)),
    }

    def step(number):
        rows = np.random.rand(16, 3)
        scaled = models["scaler"].partial_fit(rows).transform(rows)
        models["linear"].partial_fit(scaled, rows[:, 0] > 0.5, classes=[False, True])
        models["network"].partial_fit(scaled, rows.sum(1))

    return models, step, lambda: (models["scaler"].var_, models["linear"].coef_, models["network"].coefs_)


def sampler():
    walkers = emcee.EnsembleSampler(8, 2, lambda point: -(point @ point))
    start = np.random.rand(8, 2)
    return {"sampler": walkers}, lambda number: walkers.run_mcmc(None if number > 1 else start, 3), walkers.get_chain


def molecular_dynamics():
    atoms = ase.build.bulk("Cu", cubic=True)
    atoms.calc = EMT()
    dynamics = Langevin(atoms, 0.5, temperature_K=900, friction=0.02, fixcm=False, rng=np.random.default_rng(0))
    return {"dynamics": dynamics}, lambda _: dynamics.run(4), lambda: (atoms.arrays, dynamics.nsteps)


def environment():
    world, seen = gymnasium.wrappers.NormalizeObservation(gymnasium.make("CartPole-v1")), []
    world.reset(seed=0)
    world.action_space.seed(0)

    def step(number):
        for _ in range(15):
            observation, _, is_over, is_cut, _ = world.step(world.action_space.sample())
            seen.append(world.reset()[0] if is_over or is_cut else observation)

    return {"world": world, "seen": seen}, step, lambda: seen


def reinforcement_learning():
    worlds = VecNormalize(make_vec_env("CartPole-v1", 2, seed=0))
    agent = PPO("MlpPolicy", worlds, n_steps=16, batch_size=16, n_epochs=2, seed=0, device="cpu")

    def outcome():
        lengths = [each["l"] for each in agent.ep_info_buffer]
        return agent.policy.parameters_to_vector(), worlds.obs_rms.mean, agent.num_timesteps, lengths

    return {"agent": agent}, lambda _: agent.learn(32, reset_num_timesteps=False), outcome


def keras_model():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    model = keras.Sequential(
        [keras.Input((4,)), layers.Dense(8, "relu"), layers.BatchNormalization(), layers.Dropout(0.2), layers.Dense(1)]
    )
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.1, 20)), "mse")

    def step(number):
        rows = np.random.rand(16, 4).astype("float32")
        model.train_on_batch(rows, rows.sum(1))

    return {"model": model}, step, model.get_weights


def clock_and_counter():
    state = {"now": datetime.datetime(2024, 7, 1, 2, 30, tzinfo=zoneinfo.ZoneInfo("Europe/Berlin")), "big": 7**9000}

    def step(number):
        state["now"] += datetime.timedelta(days=30)
        state["big"] *= -(state["big"] % 1000 + 2)

    return {"state": state}, step, lambda: (state["now"].isoformat(), state["now"].tzinfo.key, hex(state["big"]))


def _plain(value):
    if isinstance(value, (list, tuple, dict)):
        return [*map(_plain, value.items() if isinstance(value, dict) else value)]
    return (str(value.dtype), value.shape, value.tobytes()) if isinstance(value, np.ndarray) else repr(value)


def run(program, options=None, kill=None):
    """Eight steps, with a save after every second. With `options`, there is no Checkpointer."""
    np.random.seed(0)
    torch.manual_seed(0)
    objects, step, outcome = globals()[program]()

    def loop(numbers):
        with open("steps", "w", buffering=1) as steps:
            for number in numbers:
                print(number, file=steps)
                step(number)
                if kill and number == kill[0]:
                    os.kill(os.getpid(), signal.SIGKILL)

    warnings.simplefilter("error", relume.CheckpointWarning)
    if options:
        loop(range(1, 9))
    else:
        with relume.Checkpointer("run", every=2, background=False) as ckpt:
            ckpt.track(**objects)
            loop(ckpt.steps(8))
    return sha256(repr(_plain(outcome())).encode()).hexdigest()
