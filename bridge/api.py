"""The verbs: `open`, `to_jax`, `to_torch`, `convert`, `plan`, `inspect`, `verify` and `diff`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from bridge.core.errors import InvalidType, warn
from bridge.core.ranks import Reach
from bridge.formats.orbax.options import OrbaxOptions
from bridge.interop.in_memory import Ends, transfer_once
from bridge.pipeline.checkpoints import anchored, open_checkpoint
from bridge.pipeline.convert import Conversion
from bridge.pipeline.destination import format_for, run_for, side_of, stated_format
from bridge.pipeline.diff.run import run_diff
from bridge.pipeline.ends import in_whole_shape, open_ends
from bridge.pipeline.inspect import summarise, summarise_values
from bridge.pipeline.measures import Tolerance
from bridge.pipeline.opened import Opening, lazy_state
from bridge.pipeline.participants import ranks_for
from bridge.pipeline.plan import Options, plan_for, summarised
from bridge.pipeline.reading import Reading
from bridge.pipeline.source import open_source
from bridge.pipeline.storable import storable_plan
from bridge.pipeline.verify import run_verification
from bridge.planning.sections import Framework
from bridge.planning.selection import globs
from bridge.reports.difference import Difference
from bridge.reports.progress import shown
from bridge.reports.results import Plan, Report, Summary
from bridge.storage.urls import is_path
from bridge.types import (
    ByteSize,
    Direction,
    DTypeLike,
    Format,
    Globs,
    Items,
    JaxMesh,
    LearningRate,
    Like,
    OrbaxLayout,
    PathLike,
    ProcessGroup,
    Progress,
    RulesLike,
    Source,
    TorchMesh,
)


def open(
    source: PathLike, *, whole: bool = False, dequantize: bool = False, adapter: PathLike | None = None
) -> Mapping[Any, Any]:
    """Open a checkpoint as a read-only mapping of lazy tensors. It reads metadata only.

    The result is a `source` or a `like` for every verb, alone or inside a dict, and still streams in constant memory.
    A tensor has `shape` and `dtype`, and `tensor[...]` or `tensor[10:20]` reads just that part into NumPy. It is not
    collective.

    Args:
        source: A checkpoint's path in any format, a trainer's folder, or `hf://ORG/NAME`. It is never changed.
        whole: Give all that a trainer saved: "model" by parameter name, with the float32 masters where there are any,
            "optim" as `get_state` has it, and the rest under further keys. Objects of unknown classes are carried
            unopened. As `like`, the result makes `convert` write a folder that the trainer resumes from.
        dequantize: Apply the scales of FP8 and MXFP4 weights, in float32, and drop them.
        adapter: The path of a PEFT LoRA adapter, to merge into the weights as they are read.

    Returns:
        The checkpoint's entries, in nested mappings. Tied tensors are one object.

    Raises:
        BridgeError: If `source` is not a checkpoint or its metadata cannot be read, or if `dequantize` or `adapter`
            does not fit it.

    Examples:
        >>> import bridge, tempfile, torch
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     torch.save({"weight": torch.arange(6).reshape(3, 2)}, f"{folder}/model.pt")
        ...     weight = bridge.open(f"{folder}/model.pt")["weight"]
        ...     weight.shape, weight[1:, 0].tolist()
        ((3, 2), [2, 4])
    """
    if not is_path(source):
        raise InvalidType(f"open takes a checkpoint's path, not {type(source).__name__}.")
    if adapter is not None and not is_path(adapter):
        raise InvalidType(f"adapter is the path of an adapter's folder, not {type(adapter).__name__}.")
    source = anchored(source)
    reading = Reading(whole, dequantize, None if adapter is None else anchored(adapter))
    checkpoint = open_checkpoint(source, reading)
    if whole:
        checkpoint = replace(checkpoint, tree=in_whole_shape(checkpoint))
    for note in checkpoint.notes:
        warn(note)
    return lazy_state(Opening(source, reading, checkpoint))


def to_jax(
    source: Source,
    *,
    like: Like | None = None,
    rules: RulesLike = (),
    mesh: JaxMesh | None = None,
    copy: bool = True,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    direction: Direction | None = None,
    group: ProcessGroup | None = None,
    progress: Progress = None,
) -> Any:
    """Load a checkpoint, or state in memory, as JAX arrays.

    Each device's shard is read straight from the source. With sharded live state this is collective: every rank of its
    mesh must call it.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        like: A template for the destination's structure, dtypes and shardings: a pytree, a module of either kind, a
            state dict or a checkpoint's path. Its arrays may be abstract or meta.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        mesh: The mesh to shard over. A checkpoint's tensors are cut along their first axis, and live shards keep their
            placements. With neither `mesh` nor `like`, a checkpoint loads unsharded.
        copy: True gives a snapshot. False shares the source's memory where no layout changes and the data is aligned to
            64 bytes.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is on JAX's side and the destination is not.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.
        progress: True for a bar, False for none, or a function of the bytes done and the total. By default only
            notebooks show a bar.

    Returns:
        A pytree of `jax.Array`, in the containers of `like`, or else in those that the source and the rules give.

    Raises:
        BridgeError: If the source cannot be read, or does not fit the rules or `like`. It lists all the problems at
            once.

    Examples:
        >>> import bridge, torch
        >>> state = {"fc.weight": torch.ones(2, 3)}
        >>> params = bridge.to_jax(state, rules=bridge.Rule("fc.weight", "fc/kernel", "o i -> i o"))
        >>> params["fc"]["kernel"].shape
        (3, 2)
    """
    options = Options(rules, direction, None, subtree, globs(include), globs(exclude), dtype)
    return transfer_once(Ends.open(source, like, options, group), Framework.JAX, mesh, copy, progress)


def to_torch(
    source: Source,
    *,
    like: Like | None = None,
    rules: RulesLike = (),
    mesh: TorchMesh | None = None,
    copy: bool = True,
    lr: LearningRate | None = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    direction: Direction | None = None,
    group: ProcessGroup | None = None,
    progress: Progress = None,
) -> Any:
    """Load a checkpoint, or state in memory, as torch tensors.

    It mirrors `to_jax`, and takes the same rules. With DTensors on either side this is collective: every rank of their
    mesh must call it.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        like: A template for the destination's structure, dtypes and shardings: a pytree, a module of either kind, a
            state dict or a checkpoint's path. Its arrays may be abstract or meta.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        mesh: The DeviceMesh to shard over. A checkpoint's tensors are cut along their first axis, and live shards keep
            their placements. With neither `mesh` nor `like`, a checkpoint loads unsharded.
        copy: True gives a snapshot. False shares the source's memory where no layout changes and the data is aligned to
            64 bytes.
        lr: The learning rate that a torch optimizer goes on with, where an Optax state has moved on under a schedule: a
            number, one for each group, or a function of the step.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is on JAX's side and the destination is not.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.
        progress: True for a bar, False for none, or a function of the bytes done and the total. By default only
            notebooks show a bar.

    Returns:
        A state dict, with DTensors where `like` has them or `mesh` asks for them.

    Raises:
        BridgeError: If the source cannot be read, or does not fit the rules or `like`. It lists all the problems at
            once.

    Examples:
        >>> import bridge, jax.numpy as jnp
        >>> params = {"fc": {"kernel": jnp.ones((3, 2))}}
        >>> state = bridge.to_torch(params, rules=bridge.Rule("fc.weight", "fc/kernel", "o i -> i o"))
        >>> state["fc.weight"].shape
        torch.Size([2, 3])
    """
    options = Options(rules, direction, lr, subtree, globs(include), globs(exclude), dtype)
    return transfer_once(Ends.open(source, like, options, group, mesh), Framework.TORCH, mesh, copy, progress)


def convert(
    source: Source,
    destination: PathLike,
    *,
    to: Format | None = None,
    like: Like | None = None,
    rules: RulesLike = (),
    direction: Direction | None = None,
    lr: LearningRate | None = None,
    step: int | None = None,
    item: Items = "default",
    step_prefix: str | None = None,
    step_digits: int | None = None,
    orbax_layout: OrbaxLayout = "v0",
    numpy_leaves: bool = False,
    max_memory: ByteSize = "512MiB",
    overwrite: bool = False,
    resume: bool = False,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    group: ProcessGroup | None = None,
    progress: Progress = None,
) -> Report:
    """Stream `source` into a new checkpoint, which appears complete or not at all.

    With sharded live state this is collective: every rank must call it, and each writes its own shards. So must every
    process that has shards of a `jax.distributed` job's arrays, which needs no torch.distributed. Any other source is
    converted by this process alone, unless `group` is given.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        destination: The path or URL to write. If `like` is a trainer's checkpoint that was opened whole, it becomes
            one of that kind, which the trainer resumes from.
        to: The format: "orbax", "dcp", "safetensors", "torch", "msgpack" or "npz". By default `step`, a trainer's whole
            `like` or the destination's suffix tells. With none of those, a source on JAX's side gives "dcp" (or
            "safetensors" or "orbax", if `like` is that or a pytree), and any other gives "orbax", unless the rules have
            `formats`, or `like` is only a config.
        like: A template for the destination's structure, dtypes and shardings: a pytree, a module of either kind, a
            state dict or a checkpoint's path. Its arrays may be abstract or meta. A folder with a Hugging Face
            config.json and no weights gives the names and shapes of its model, and leaves the dtypes as they are.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is on JAX's side and the destination is not.
        lr: The learning rate that a torch optimizer goes on with, where an Optax state has moved on under a schedule: a
            number, one for each group, or a function of the step.
        step: Write `destination/STEP/ITEM`, as Orbax's CheckpointManager does.
        item: The name of the step's item. A list of names makes an item of each of those top-level keys.
        step_prefix: Name the step's folder `PREFIX_STEP`, as a manager with this `step_prefix` does.
        step_digits: Pad the step's number with zeros, as a manager with this `step_format_fixed_length` does.
        orbax_layout: With "v1", write what `ocp.v1.save` does: a folder of items, even with no `step`. The default item
            is then called "state".
        numpy_leaves: Mark Orbax's leaves as NumPy arrays, and not `jax.Array`s. A restore with no shardings then gives
            them on every host, and not on the first device, but does not check their shapes.
        max_memory: A bound on each process's buffers, in bytes or as in "2GiB". It holds for larger tensors too.
        overwrite: Replace a checkpoint at `destination`, once the new one is complete. Other files in its folder stay.
            What another pipeline stage of this job wrote there by itself is never replaced.
        resume: Record the work as it is stored, and go on from what a killed or failed call with `resume` stored. If
            the source or the options have changed since, start again. It does nothing for tensors in memory.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        group: A process group whose ranks share the work, or hold the state together as pipeline stages do. All of them
            must then call this.
        progress: True for a bar, False for none, or a function of the bytes done and the total. By default only
            notebooks show a bar.

    Returns:
        A `Report` of what was written, with the `plan` that was followed. Warnings are in its `notes`, and are also
        raised as Python warnings.

    Raises:
        BridgeError: If the source cannot be read or does not fit the rules, `like` or the format, or if the destination
            is taken or cannot be written. No partial checkpoint is left.

    Examples:
        >>> import bridge, tempfile, torch
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     report = bridge.convert({"fc.weight": torch.ones(2, 3)}, f"{folder}/out", dtype="bfloat16")
        >>> report.format, report.tensors, report.nbytes
        ('orbax', 1, 12)
    """
    options = Options(rules, direction, lr, subtree, globs(include), globs(exclude), dtype)
    live_state = [] if is_path(source) else [source]
    ranks = ranks_for(live_state, group, reach=Reach.ROOT)
    orbax = OrbaxOptions(step_prefix, step_digits, orbax_layout, numpy_leaves)
    conversion = Conversion(
        source, destination, to, like, options, step, item, max_memory, overwrite, resume=resume, orbax=orbax
    )
    prepared = conversion.prepare(ranks)
    with shown(progress) as callback:
        report = prepared.run(ranks, callback)
    for note in prepared.warnings:
        warn(note)
    return report


def plan(
    source: Source,
    *,
    to: Format | None = None,
    like: Like | None = None,
    rules: RulesLike = (),
    direction: Direction | None = None,
    lr: LearningRate | None = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    group: ProcessGroup | None = None,
) -> Plan:
    """Work out what `convert` would do to every entry, and write nothing.

    With sharded live state this is collective: every rank of its mesh must call it.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        to: The format: "orbax", "dcp", "safetensors", "torch", "msgpack" or "npz". By default a source on JAX's side
            gives "dcp" (or "safetensors" or "orbax", if `like` is that or a pytree), and any other gives "orbax",
            unless the rules have `formats`, or `like` is only a config.
        like: A template for the destination's structure, dtypes and shardings: a pytree, a module of either kind, a
            state dict or a checkpoint's path. Its arrays may be abstract or meta.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is on JAX's side and the destination is not.
        lr: The learning rate that a torch optimizer goes on with, where an Optax state has moved on under a schedule: a
            number, one for each group, or a function of the step.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.

    Returns:
        A `Plan`, which prints as a table.

    Raises:
        BridgeError: If the source cannot be read, or does not fit the rules, `like` or the format. It lists all the
            problems at once.

    Examples:
        >>> import bridge, torch
        >>> rule = bridge.Rule("fc.weight", "fc/kernel", "o i -> i o")
        >>> (entry,) = bridge.plan({"fc.weight": torch.ones(2, 3)}, rules=rule).entries
        >>> entry.destination, entry.shape, entry.status
        ('fc/kernel', (3, 2), 'exact')
    """
    options = Options(rules, direction, lr, subtree, globs(include), globs(exclude), dtype)
    ranks = ranks_for([source, like], group)
    options = ranks.run_checked(options.collected)
    opened, template = open_ends(source, like, options, ranks, options.selection)
    format, options = format_for(opened, template, options, stated_format(template, to))
    planned = plan_for(opened, side_of(format), template, options, written=True)
    storable_plan(planned, format, abstract=True)
    run = run_for(template, format)
    return summarised(planned, run.trainer.name if run else format)


def inspect(
    source: Source, *, stats: bool = False, group: ProcessGroup | None = None, progress: Progress = None
) -> Summary:
    """List the entries of a checkpoint or a state, with their shapes, dtypes, sizes and shardings.

    Without `stats` it reads no tensor data. With sharded live state this is collective: every rank of its mesh must
    call it.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        stats: Stream the data too, and give each tensor's minimum, maximum and norm, and its counts of NaN and Inf.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.
        progress: With `stats`, True for a bar, False for none, or a function of the bytes done and the total. By
            default only notebooks show a bar.

    Returns:
        A `Summary`, which prints as a table.

    Raises:
        BridgeError: If `source` is not a checkpoint or a tree, or its metadata cannot be read, or with `stats`, its
            data.

    Examples:
        >>> import bridge, torch
        >>> summary = bridge.inspect({"fc.weight": torch.ones(2, 3), "step": 7})
        >>> [(entry.name, entry.shape) for entry in summary.entries]
        [('fc.weight', (2, 3)), ('step', None)]
        >>> bridge.inspect({"w": torch.tensor([3.0, -4.0, torch.nan])}, stats=True).entries[0].stats
        Statistics(minimum=-4.0, maximum=3.0, norm=5.0, nan=1, inf=0)
    """
    if not stats:
        return summarise(open_source(source, ranks_for([source], group)))
    ranks = ranks_for([source], group, reach=Reach.ROOT)
    with shown(progress) as callback:
        return summarise_values(open_source(source, ranks), ranks, callback)


def verify(
    source: Source,
    converted: Source | None = None,
    *,
    like: Like | None = None,
    rules: RulesLike = (),
    direction: Direction | None = None,
    lr: LearningRate | None = None,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    group: ProcessGroup | None = None,
    progress: Progress = None,
) -> Report:
    """Check `source` against its checksums, or compare the bits of `converted` with what converting `source` gives.

    Give the options that the conversion had. With sharded live state this is collective: every rank of its mesh must
    call it.

    Args:
        source: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, a torch module, or a tree
            of torch, JAX or NumPy arrays. It is never changed.
        converted: What `source` was converted to, as a path or a tree. With none, only checksums are checked.
        like: A template for the destination's structure, dtypes and shardings: a pytree, a module of either kind, a
            state dict or a checkpoint's path. Its arrays may be abstract or meta.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            With none, tensors keep their names and shapes.
        direction: Which way the rules run, "to_jax" or "to_torch". By default they run torch to JAX, unless the source
            is on JAX's side and the destination is not.
        lr: The learning rate that a torch optimizer goes on with, where an Optax state has moved on under a schedule: a
            number, one for each group, or a function of the step.
        subtree: The dotted name of the one branch to take. Its prefix is dropped.
        include: Globs on dotted names. Only what they match is taken, and a branch covers all below it.
        exclude: Globs on the dotted names to leave out.
        dtype: The dtype to cast the model's floating-point tensors to. Optimizer moments, counters and scales are never
            cast.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.
        progress: True for a bar, False for none, or a function of the bytes done and the total. By default only
            notebooks show a bar.

    Returns:
        A `Report`. A mismatch is not an error: it makes `ok` false, and is named in `problems`.

    Raises:
        BridgeError: If a checkpoint cannot be opened, or the source does not fit the rules or `like`.

    Examples:
        >>> import bridge, tempfile, torch
        >>> state = {"w": torch.ones(2)}
        >>> with tempfile.TemporaryDirectory() as folder:
        ...     _ = bridge.convert(state, f"{folder}/out")
        ...     bridge.verify(state, f"{folder}/out").ok, bridge.verify({"w": torch.zeros(2)}, f"{folder}/out").ok
        (True, False)
    """
    options = Options(rules, direction, lr, subtree, globs(include), globs(exclude), dtype)
    with shown(progress) as callback:
        return run_verification(source, converted, like, options, callback, group)


def diff(
    a: Source,
    b: Source,
    *,
    rules: RulesLike = (),
    atol: float = 0,
    rtol: float = 0,
    subtree: str | None = None,
    include: Globs = (),
    exclude: Globs = (),
    dtype: DTypeLike | None = None,
    direction: Direction | None = None,
    group: ProcessGroup | None = None,
    progress: Progress = None,
) -> Difference:
    """Measure how far apart the values of two checkpoints or states are, whatever their formats and dtypes.

    An element is within the tolerance if `|a - b| <= atol + rtol * |b|`. A NaN matches only a NaN, an infinity only
    itself, and plain values must be equal. Both sides stream in bounded memory. With sharded live state this is
    collective: every rank of its mesh must call it.

    Args:
        a: A checkpoint's path in any format, `hf://ORG/NAME`, what `open` returns, or a tree of torch, JAX or NumPy
            arrays. It is never changed.
        b: The same, for the reference that relative differences are measured against.
        rules: How names and layouts correspond: a `Rule` or another statement, a TOML file's path, or a list of those.
            Either side may be the torch one. With none, a side that was converted from the other supplies its own.
        atol: The absolute tolerance.
        rtol: The relative tolerance.
        subtree: The dotted name of the one branch to compare. A side that does not have it is taken whole.
        include: Globs on either side's dotted names. Only what they match is compared.
        exclude: Globs on either side's dotted names, to leave out.
        dtype: Round the model's floating-point tensors to this dtype first, on both sides. Optimizer moments, counters
            and scales are never rounded.
        direction: Which way the rules run from `a` to `b`, "to_jax" or "to_torch". By default the names tell, and if
            they fit both ways, the formats.
        group: A process group whose ranks hold the state together, as pipeline stages do. All of them must then call
            this.
        progress: True for a bar, False for none, or a function of the bytes done and the total. By default only
            notebooks show a bar.

    Returns:
        A `Difference`, which is true if the two agree. An entry that only one side has, that has another shape or that
        cannot be read is not an error: it makes `ok` false.

    Raises:
        BridgeError: If a checkpoint cannot be opened, a tolerance is negative, or the selection leaves nothing.

    Examples:
        >>> import bridge, torch
        >>> a = {"w": torch.tensor([1.0, 2.5])}
        >>> b = {"w": torch.tensor([1.0, 2.0], dtype=torch.bfloat16)}
        >>> (entry,) = bridge.diff(a, b).entries
        >>> entry.status, entry.max_abs, entry.max_rel
        ('different', 0.5, 0.25)
        >>> bridge.diff(a, b, atol=0.5).ok
        True
    """
    options = Options(rules, direction, None, subtree, globs(include), globs(exclude), dtype)
    tolerance = Tolerance(atol, rtol)
    with shown(progress) as callback:
        return run_diff(a, b, options, tolerance, callback, group)
