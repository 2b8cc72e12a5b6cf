"""One training run: FSDP2 on 3 ranks, then sharded NNX on 4 devices, then FSDP2 on 2 ranks.

python -m examples.migration FOLDER
"""

import json
import sys
from pathlib import Path

import jax
import numpy as np
import orbax.checkpoint as ocp
from flax import nnx
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import bridge
from examples import tiny_flax, tiny_torch
from examples.launching import torchrun

FIRST, SECOND, END = 20, 40, tiny_torch.STEPS


def train_in_torch(ranks, until, save_to, *resume_from):
    torchrun(ranks, "examples.tiny_torch", until, save_to, *resume_from)
    return json.loads(Path(f"{save_to}.json").read_text())


def migrate(folder):
    """The losses of each leg."""
    print(f"1. FSDP2 on 3 ranks trains to step {FIRST}.", flush=True)
    legs = {"FSDP2, 3 ranks": train_in_torch(3, FIRST, folder / "torch")}

    print("2. Its checkpoint becomes an Orbax step in the Flax model's own shape.")
    model = nnx.eval_shape(lambda: tiny_flax.Transformer(nnx.Rngs(0)))
    rules = bridge.infer_rules(tiny_torch.Transformer(), model)
    transformation = bridge.to_optax(folder / "torch", like=model, rules=rules, schedule=tiny_flax.SCHEDULE)
    optimizer = nnx.eval_shape(lambda model: nnx.Optimizer(model, transformation, wrt=nnx.Param), model)
    like = {"model": nnx.state(model), "optimizer": nnx.state(optimizer)}
    print(bridge.convert(folder / "torch", folder / "jax", like=like, rules=rules, step=FIRST))
    print(checked(bridge.verify(folder / "torch", folder / "jax" / str(FIRST))))

    print(f"3. A stock CheckpointManager restores it on 4 devices, and NNX trains to step {SECOND}.")
    mesh = Mesh(jax.devices()[:4], "fsdp")

    def sharded(leaf):
        return leaf.update(sharding=NamedSharding(mesh, PartitionSpec(*["fsdp"][: leaf.ndim])))

    with ocp.CheckpointManager(folder / "jax") as manager:
        state = manager.restore(manager.latest_step(), args=ocp.args.StandardRestore(jax.tree.map(sharded, like)))
        nnx.update(model, state["model"])
        nnx.update(optimizer, state["optimizer"])
        assert len(model.embed.embedding[...].addressable_shards) == 4
        legs["NNX, 4 devices"] = tiny_flax.train(model, optimizer, SECOND)
        manager.save(SECOND, args=ocp.args.StandardSave({"model": nnx.state(model), "optimizer": nnx.state(optimizer)}))

    print("4. What JAX saved goes back to DCP.")
    back = {"like": folder / "torch", "rules": rules, "lr": tiny_flax.SCHEDULE}
    print(bridge.convert(folder / "jax" / str(SECOND), folder / "back", **back))
    print(checked(bridge.verify(folder / "jax" / str(SECOND), folder / "back", **back)))

    print(f"5. Stock FSDP2 on 2 ranks resumes from it, and trains to step {END}.", flush=True)
    legs["FSDP2, 2 ranks"] = train_in_torch(2, END, folder / "end", folder / "back")
    return legs


def checked(report):
    assert report.ok, report
    return report


def plot(unbroken, legs):
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4.2), layout="constrained")
    top, bottom = figure.subplots(2, sharex=True, height_ratios=(3, 1))
    top.plot(unbroken, color="0.75", linewidth=6, label="unbroken torch run")
    start = 0
    for name, losses in legs.items():
        steps = np.arange(start, start := start + len(losses))
        top.plot(steps, losses, ".-", linewidth=1, label=name)
        bottom.plot(steps, np.abs(np.subtract(losses, np.take(unbroken, steps))) * 1e6, ".")
    top.set(ylabel="loss")
    top.legend(frameon=False)
    bottom.set(xlabel="step", ylabel="difference\n(millionths)")
    return figure


def main(folder):
    legs = migrate(folder)
    unbroken = tiny_torch.train(*tiny_torch.build(), END)
    difference = np.abs(np.concatenate(list(legs.values())) - unbroken).max()
    plot(unbroken, legs).savefig(folder / "loss.png", dpi=110)
    print(
        f"The loss went from {unbroken[0]:.2f} to {unbroken[-1]:.2f}, within {difference:.1e} of an unbroken torch run."
    )
    print(f"The plot is {folder / 'loss.png'}")
    return difference


if __name__ == "__main__":
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    sys.exit(int(main(Path(sys.argv[1]).absolute()) > 1e-4))
