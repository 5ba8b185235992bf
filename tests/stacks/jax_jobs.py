"""JAX programs. Run as a script, it is one process of several."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import linen, nnx, struct
from flax.training.train_state import TrainState
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import relume
from tests.frameworks.jobs import Fate, error_of, run_docs
from tests.support.alone import heard, resume, save


def on(*axes):
    return NamedSharding(Mesh(np.array(jax.devices()), ("x",)), PartitionSpec(*axes))


def bits(tree):
    def one(leaf):
        leaf = jax.random.key_data(leaf) if jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key) else leaf
        whole = np.asarray(jax.jit(lambda each: each, out_shardings=on())(leaf))
        return [str(whole.dtype), whole.tobytes().hex()[:4096], float(whole.astype(float).sum())]

    return [one(jnp.asarray(each)) for each in jax.tree.leaves(tree)]


class Network(linen.Module):
    @linen.compact
    def __call__(self, inputs):
        hidden = linen.Dense(12, param_dtype=jnp.bfloat16)(inputs)
        return linen.Dense(6)(linen.Dropout(0.2, deterministic=False)(hidden))


def linen_train(kill=None, options=None, devices=None, total=6, seed=0):
    if devices:
        jax.config.update("jax_num_cpu_devices", devices)
    model, fate = Network(), Fate(kill)
    tx = optax.chain(optax.clip_by_global_norm(1), optax.adamw(optax.cosine_decay_schedule(0.05, 6)))

    def start():
        params = model.init(jax.random.key(seed), jnp.zeros((1, 6)))
        train = TrainState.create(apply_fn=model.apply, params=params, tx=tx)
        # The last is large enough for its copies to be shared out.
        return {"train": train, "key": jax.random.key(seed + 1), "table": jnp.full((600, 500), seed, jnp.float32)}

    def advance(state):
        key, data, dropout = jax.random.split(state["key"], 3)
        train, inputs = state["train"], jax.random.normal(data, (4, 6))
        gradients = jax.grad(lambda each: jnp.mean(train.apply_fn(each, inputs, rngs={"dropout": dropout}) ** 2))
        table = state["table"] + jnp.arange(600.0)[:, None]
        return {"train": train.apply_gradients(grads=gradients(train.params)), "key": key, "table": table}

    layout = jax.tree.map(lambda each: on(None, "x") if each.ndim == 2 else on(), jax.eval_shape(start))
    layout["table"] = on()
    state, advance = jax.jit(start, out_shardings=layout)(), jax.jit(advance, out_shardings=layout, donate_argnums=0)
    with heard() as texts, relume.Checkpointer("run", **{"every": 2} | (options or {}), on_event=fate.on_event) as ckpt:
        ckpt.track(state=state)
        for step in ckpt.steps(total):
            fate.during(step)
            state.update(advance(state))
    kernel = state["train"].params["params"]["Dense_0"]["kernel"]
    return {"bits": bits(state), "warnings": texts, "block": list(kernel.addressable_shards[0].data.shape)}


class Layers(nnx.Module):
    def __init__(self, rngs, width=6):
        self.first, self.norm = nnx.Linear(4, width, rngs=rngs), nnx.BatchNorm(width, rngs=rngs)
        self.dropout, self.last = nnx.Dropout(0.2, rngs=rngs), nnx.Linear(width, 1, rngs=rngs)

    def __call__(self, inputs):
        self.sow(nnx.Intermediate, "seen", inputs.mean(), reduce_fn=lambda old, new: new)
        return self.last(self.dropout(self.norm(self.first(inputs))))


def nnx_train(kill=None, options=None):
    model, rngs, fate = Layers(nnx.Rngs(0)), nnx.Rngs(data=1), Fate(kill)
    optimizer, mean = nnx.Optimizer(model, optax.adamw(0.05), wrt=nnx.Param), nnx.metrics.Average()

    @nnx.jit
    def advance(model, optimizer, rngs, mean):
        inputs = jax.random.normal(rngs.data(), (5, 4))
        loss, gradients = nnx.value_and_grad(lambda model: jnp.mean(model(inputs) ** 2))(model)
        optimizer.update(model, gradients)
        mean.update(values=loss)

    with heard() as texts, relume.Checkpointer("run", **{"every": 2} | (options or {}), on_event=fate.on_event) as ckpt:
        ckpt.track(model=model, optimizer=optimizer, rngs=rngs, mean=mean)
        for step in ckpt.steps(6):
            fate.during(step)
            advance(model, optimizer, rngs, mean)
    return {"bits": bits(nnx.state((model, optimizer, rngs, mean), nnx.Not(nnx.Intermediate))), "warnings": texts}


@struct.dataclass
class Labelled:
    value: jax.Array
    size: int = struct.field(pytree_node=False)


@struct.dataclass
class Layer:
    weight: jax.Array
    activation: object


def kinds():
    jax.config.update("jax_num_cpu_devices", 2)
    weak, cut = jnp.full(2, 1.5), jax.device_put(jnp.arange(8.0).reshape(2, 4), on("x"))
    keys = jax.random.split(jax.random.key(3, impl="rbg"), 2)
    save("a", state={"weak": weak, "cut": cut, "keys": keys, "none": jnp.zeros((0, 2)), "node": Labelled(weak, 1)})
    state = {"cut": jax.ShapeDtypeStruct((2, 4), jnp.float32, sharding=on(None, "x")), "node": Labelled(weak * 0, 2)}
    with heard() as texts:
        resume("a", state=state)
    found = {
        "weak": str((state["weak"] * jnp.ones(2, jnp.bfloat16)).dtype),
        "is_free": not state["weak"].committed,
        "cut": [each.data.tolist() for each in state["cut"].addressable_shards],
        "keys": bool((state["keys"] == keys).all()),
        "empty": list(state["none"].shape),
        "node": state["node"].value.tolist(),
        "static": texts,
        "read": relume.open("a")["state"]["cut"].tolist(),
        "no node": error_of(lambda: resume("a", state={})),
        "bare": error_of(lambda: save("b", state=Labelled(weak, 1))),
    }
    save("old", state={"cut": bytearray(np.arange(8, dtype="f4"))})  # as the first release took a JAX array
    resume("old", state=(old := {"cut": cut * 0}))
    found["old"] = [each.data.tolist() for each in old["cut"].addressable_shards]
    with jax.enable_x64():
        save("c", state={"wide": jnp.ones(2, jnp.float64)})
    found["wide"] = error_of(lambda: resume("c", state={}))
    save("d", model=Layers(nnx.Rngs(0)))
    other = Layers(nnx.Rngs(0))
    other.more = nnx.Param(jnp.ones(1))
    found["more"] = error_of(lambda: resume("d", model=other))
    found["wider"] = error_of(lambda: resume("d", model=Layers(nnx.Rngs(0), 7)))
    save("g", state={"node": Labelled({"inner": {"old": weak}}, 1), "code": Layer(weak, jax.nn.relu)})
    found["nested"] = error_of(lambda: resume("g", state={"node": Labelled({"inner": {"new": weak}}, 1)}))
    resume("g", state=(coded := {"node": Labelled({"inner": {"old": weak}}, 1), "code": Layer(weak * 0, jnp.negative)}))
    found["code"] = coded["code"].activation(coded["code"].weight).tolist()
    jax.jit(lambda each: each + 1, donate_argnums=0)(cut)
    found["donated"] = error_of(lambda: save("e", state={"cut": cut}))
    with heard() as found["rebound"], relume.Checkpointer("f") as ckpt:
        params, held = {"layer": {"w": weak}}, {"w": weak}
        ckpt.track(params=params, fine={"held": held})
        params = jax.tree.map(jnp.negative, params)
        ckpt.save(1)
    return found


def with_reference(total):
    """The script keeps its first parameters, in the very dicts that the state begins with."""
    first = {"layer": {"w": jnp.ones(2)}}
    state = {"train": TrainState.create(apply_fn=None, params=first, tx=optax.sgd(0.5)), "average": first}
    held = state["held"] = {"sum": jnp.zeros(2)}
    with relume.Checkpointer("run") as ckpt:
        ckpt.track(state=state)
        for _ in ckpt.steps(total):
            state["train"] = state["train"].apply_gradients(grads=first)
            state["average"] = jax.tree.map(jnp.add, state["average"], first)
            held["sum"] += 1
    return [each.tolist() for each in jax.tree.leaves([first, state["train"].params, state["average"], held])]


def plain_arrays(kill=None):
    """As a script had to keep them for the first release. Its sums are exact on any CPU."""
    state, fate = {"params": {"w": jnp.arange(6.0).reshape(2, 3)}, "key": jax.random.PRNGKey(1)}, Fate(kill)
    with relume.Checkpointer("run", every=2, on_event=fate.on_event) as ckpt:
        ckpt.track(state=state)
        for step in ckpt.steps(4):
            fate.during(step)
            state["key"], key = jax.random.split(state["key"])
            state["params"] = {"w": state["params"]["w"] + jax.random.randint(key, (2, 3), 0, 100)}
    return bits(state)


def manual_page():
    def train_step(state, key):
        return state.apply_gradients(grads={"w": jax.random.normal(key)})

    state = TrainState.create(apply_fn=None, params={"w": jnp.zeros(())}, tx=optax.sgd(0.1))
    return int(run_docs("JAX", {"train_state": state, "train_step": train_step})["state"]["train"].step)


if __name__ == "__main__":
    import os

    port, arguments = sys.argv[1], json.loads(sys.argv[2])
    os.environ |= {"RANK": os.environ["PMI_RANK"]}
    place = int(os.environ["PMI_SIZE"]), int(os.environ["PMI_RANK"])
    if arguments.pop("has_group", True):
        from mpi4py import MPI  # noqa: F401
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(address, *place, coordinator_bind_address=address, cluster_detection_method="deactivate")
    Path(f"{place[1]}.json").write_text(json.dumps(linen_train(**arguments)))
