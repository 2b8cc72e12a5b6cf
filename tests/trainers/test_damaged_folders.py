"""Any one file of a source is lost, emptied, cut, flipped or given other JSON, and the source is converted.

That ends in a BridgeError that names the file or a key, with nothing written, or else it succeeds. Where the damage
can be known, a success gives the same state as before, or a new warning.

The trainers' folders are here, and the variants of the formats that tests/formats/test_damage.py does not make.
"""

import json
import random
import re
import resource
import shutil
import struct
import time
import warnings
from functools import partial
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
import tensorstore as ts
import torch
import torch.distributed.checkpoint as dcp
from flax import serialization
from safetensors.torch import save_file
from torch.distributed.checkpoint._extension import ZStandard
from torch.distributed.checkpoint.filesystem import SerializationFormat

import bridge
from bridge.core.tensor import LazyTensor
from bridge.core.tree import dotted, flatten
from bridge.pipeline.checkpoints import open_checkpoint
from tests.support import DATA, LONG, stock
from tests.support.hugging_face import edit
from tests.support.messages import refusal, with_warnings

RUNS = DATA / "runs"
TENSORS = {"first.weight": stock.noise((9, 7)), "second.weight": stock.noise((5,), "bfloat16")}
ARRAYS = {"kernel": stock.numpy(TENSORS["first.weight"]), "counts": np.arange(5)}


# The samples. Each is made in an empty folder, all of whose files may be damaged.


class Sample(NamedTuple):
    source: Path
    reading: dict | None = None  # the arguments of `open`
    exclude: tuple = ()


def stored(path, folder, exclude=(), **reading):
    copy = shutil.copytree if path.is_dir() else shutil.copy
    return Sample(Path(copy(path, folder / path.name)), reading, exclude)


def with_adapter(base, adapter, folder):
    adapter = stored(RUNS / "peft" / adapter, folder).source
    return stored(RUNS / "peft/bases" / base, folder, adapter=adapter)


def megatron_run(folder):
    step = bridge.open(RUNS / "megatron/masters", whole=True)["iteration"]
    shutil.copytree(RUNS / "megatron/masters", folder / f"iter_{step:07d}")
    (folder / "latest_checkpointed_iteration.txt").write_text(str(step))
    return Sample(folder)


def our_universal(folder):
    like = RUNS / "deepspeed/zero2-fp16-warmup/checkpoint"
    bridge.convert(like, folder / "out", like=like)
    return Sample(folder / "out")


def quantized(tensors, file, config, folder):
    save_file(tensors, folder / "model.safetensors")
    (folder / file).write_text(json.dumps(config))
    return Sample(folder, {"dequantize": True})


def fp8(scale_shape):
    return {"up.weight": torch.ones(8, 12).to(torch.float8_e4m3fn), "up.weight_scale": torch.full(scale_shape, 2.0)}


def mxfp4():
    blocks = stock.noise((2, 3, 1, 16), "uint8")
    return {"up_proj_blocks": blocks, "up_proj_scales": torch.full((2, 3, 1), 127, dtype=torch.uint8)}


def by_dcp(writer, folder, **options):
    dcp.save(dict(TENSORS), storage_writer=writer(str(folder), **options), no_dist=True)
    return Sample(folder)


def indexed(index, shard, format, folder):
    weight_map = {name: shard.format(number) for number, name in enumerate(TENSORS, 1)}
    for name, file in weight_map.items():
        stock.save({name: TENSORS[name]}, folder / file, format)
    (folder / index).write_text(json.dumps({"metadata": {"total_size": 262}, "weight_map": weight_map}))
    return Sample(folder)


def flax_folder(folder):
    (folder / "flax_model.msgpack").write_bytes(serialization.to_bytes(ARRAYS))
    return Sample(folder)


def by_orbax(folder, **options):
    tree = {**ARRAYS, "name": "text", "step": 3, "on_device": jax.numpy.ones(4)}
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder / "tree", tree)
    return Sample(folder / "tree")


def encoded(driver, metadata, folder):
    """One array of stock Orbax's, which TensorStore has written again in another encoding."""
    source = by_orbax(folder, use_ocdbt=False, use_zarr3=driver == "zarr3").source
    shutil.rmtree(source / "kernel")
    spec = {"driver": driver, "kvstore": f"file://{source}/kernel", "metadata": metadata}
    kernel = ARRAYS["kernel"]
    ts.open(spec, create=True, shape=kernel.shape, dtype=kernel.dtype).result().write(kernel).result()
    return Sample(source)


def orbax_step(folder):
    items = ocp.args.Composite(
        state=ocp.args.StandardSave(ARRAYS),
        config=ocp.args.JsonSave({"rate": 0.1}),
        key=ocp.args.JaxRandomKeySave(jax.random.key(3)),
        generator=ocp.args.NumpyRandomKeySave(np.random.RandomState(1).get_state()),
        array=ocp.args.ArraySave(ARRAYS["counts"]),
    )
    options = ocp.CheckpointManagerOptions(enable_async_checkpointing=False)
    with ocp.CheckpointManager(folder, options=options) as manager:
        manager.save(3, args=items)
    return Sample(folder / "3")


def orbax_v1(folder):
    bridge.convert(ARRAYS, folder / "out", to="orbax", orbax_layout="v1")
    return Sample(folder / "out")


FP8 = {"quant_method": "fp8", "weight_block_size": [4, 6]}
MODELOPT = {"quantization": {"quant_algo": "FP8", "quantized_layers": {"up": {"quant_algo": "FP8"}}}}
MXFP4 = {"quant_method": "mxfp4"}
SHARDING = {"name": "sharding_indexed", "configuration": {"chunk_shape": [3, 7], "codecs": ["bytes", "gzip"]}}

SAMPLES = {
    "lightning-file": partial(stored, RUNS / "lightning/manual.ckpt", whole=True),
    "lightning-objects": partial(stored, RUNS / "lightning/objects.ckpt", whole=True),
    "lightning-sharded": partial(stored, RUNS / "lightning/sharded.ckpt", whole=True),
    "megatron-masters": partial(stored, RUNS / "megatron/masters", whole=True),
    "megatron-distributed": partial(stored, RUNS / "megatron/distributed", whole=True),
    "megatron-run": megatron_run,
    "our-universal": our_universal,
    "zero2-elastic": partial(stored, RUNS / "deepspeed/zero2-elastic/checkpoint", exclude=("optim",)),
    "trainer-weights": partial(stored, RUNS / "hugging_face/trainer-frozen/checkpoint-3"),
    "adapter": partial(stored, RUNS / "peft/patterns", whole=True),
    "adapter-weights": partial(stored, RUNS / "peft/plain"),
    "merged-patterns": partial(with_adapter, "llama", "patterns"),
    "merged-pickled": partial(with_adapter, "llama", "pickled"),
    "merged-dora": partial(with_adapter, "gpt2", "gpt2-dora"),
    "merged-tokens": partial(with_adapter, "tied", "tied-tokens"),
    "merged-classifier": partial(with_adapter, "tied", "classifier"),
    "compressed-block": partial(stored, RUNS / "quantized/block", dequantize=True),
    "compressed-group": partial(stored, RUNS / "quantized/group", dequantize=True),
    "fp8": partial(quantized, fp8((2, 2)), "config.json", {"quantization_config": FP8}),
    "modelopt": partial(quantized, fp8(()), "hf_quant_config.json", MODELOPT),
    "mxfp4": partial(quantized, mxfp4(), "config.json", {"quantization_config": MXFP4}),
    "dcp-two-ranks": partial(stored, DATA / "torch-2.3/dcp"),
    "dcp-safetensors": partial(by_dcp, dcp.FileSystemWriter, serialization_format=SerializationFormat.SAFETENSORS),
    "dcp-zstd": partial(by_dcp, dcp.FileSystemWriter, _extensions=[ZStandard()]),
    "dcp-hugging-face": partial(by_dcp, dcp.HuggingFaceStorageWriter, save_distributed=True),
    "torch-ranks": partial(stored, DATA / "torch-2.3/ranks"),
    "safetensors-index": partial(indexed, "model.safetensors.index.json", "part-{}.safetensors", "safetensors"),
    "torch-index": partial(indexed, "pytorch_model.bin.index.json", "pytorch_model-0000{}-of-00002.bin", "torch"),
    "flax-folder": flax_folder,
    "ocdbt": by_orbax,
    "ocdbt-zarr3": partial(by_orbax, use_zarr3=True),
    "zarr2": partial(by_orbax, use_ocdbt=False),
    "blosc": partial(encoded, "zarr", {"compressor": {"id": "blosc"}, "chunks": [4, 4]}),
    "zarr3-sharded": partial(encoded, "zarr3", {"codecs": [SHARDING]}),
    "orbax-step": orbax_step,
    "orbax-0.2.6": partial(stored, DATA / "early-orbax/0.2.6/default"),
    "orbax-aggregate": partial(stored, DATA / "early-orbax/0.5.3/aggregate"),
    "our-orbax-v1": orbax_v1,
    "our-step-with-rules": partial(stored, DATA / "format-1/ruled/7"),
    "our-dcp": partial(stored, DATA / "format-1/dcp"),
    "our-shards": partial(stored, DATA / "format-1/shards"),
}
for name in ("zero0", "zero0-bf16", "zero1", "zero2-fp16-warmup", "zero3", "universal-zero1", "universal-zero3"):
    SAMPLES[name] = partial(stored, RUNS / "deepspeed" / name / "checkpoint")
for run in sorted((RUNS / "hugging_face").iterdir()):
    SAMPLES[run.name] = partial(stored, run / "checkpoint-3", whole=True)

# The default suite takes a cheap sample of each family, with the same damage at every run.
QUICK = ["trainer-lora", "accelerate-fsdp", "zero3", "universal-zero3", "lightning-sharded", "megatron-masters"]
QUICK += ["merged-dora", "compressed-block", "modelopt", "safetensors-index", "orbax-0.2.6"]
SECONDS_EACH = 3  # in the long run


# The kinds of damage. Each gives a file's new content, or None for no file, and says what it did.


def lose(data, chance):
    return None, "lost"


def empty(data, chance):
    return b"", "emptied"


def cut(data, chance):
    size = chance.randrange(len(data))
    return data[:size], f"cut to {size} bytes"


def flip(data, chance):
    near_an_end = chance.randrange(-min(len(data), 1000), min(len(data), 1000))  # where the metadata is
    at = chance.choice([near_an_end, chance.randrange(len(data))])
    mask = chance.choice([1 << chance.randrange(8), 0xFF])
    flipped = bytearray(data)
    flipped[at] ^= mask
    return bytes(flipped), f"flipped by {mask:#x} at {at}"


def retype(data, chance):
    root = {"top": json_in(data)}
    path, holder = chance.choice(list(places_in(root)))
    others = [None, True, -7, 2**40, 0.5, "text", [], [[1]], {}, {"key": [1]}]
    holder[path[-1]] = chance.choice([other for other in others if type(other) is not type(holder[path[-1]])])
    return with_json(data, root["top"]), f"given {holder[path[-1]]!r} at {dotted(path)}"


def drop_key(data, chance):
    document = json_in(data)
    path, holder = chance.choice(list(places_in(document)))
    del holder[path[-1]]
    return with_json(data, document), f"left without the key {dotted(path)}"


def replace_file(file, content):
    if content is None:
        file.unlink()
    else:
        file.write_bytes(content)


def header_size(data):
    """That of a safetensors file's JSON, or 0 for any other file."""
    return struct.unpack_from("<Q", data)[0] if data[7:9] == b"\0{" else 0


def json_in(data):
    size = header_size(data)
    try:
        return json.loads(data[8 : 8 + size] if size else data)
    except ValueError:
        return None


def with_json(data, document):
    text = json.dumps(document).encode()
    size = header_size(data)
    return struct.pack("<Q", len(text)) + text + data[8 + size :] if size else text


def places_in(node, path=()):
    """The path of each value below `node`, with the object or array that holds it. Of an array, the first few."""
    if isinstance(node, dict | list):
        for key in list(node) if isinstance(node, dict) else range(min(len(node), 3)):
            yield (*path, key), node
            yield from places_in(node[key], (*path, key))


def trials(folder, chance):
    """Files to damage, each with a kind of damage: one of each kind, or in the long run, as many as time allows."""
    files = sorted(file for file in folder.rglob("*") if file.is_file() and file.stat().st_size)
    with_json_keys = [file for file in files if any(places_in(json_in(file.read_bytes())))]
    targets = dict.fromkeys([lose, empty, cut, flip], files)
    if with_json_keys:
        targets |= dict.fromkeys([retype, drop_key], with_json_keys)
    for damage in targets:
        yield chance.choice(targets[damage]), damage

    weights = [{flip: 3, retype: 5, drop_key: 2}.get(damage, 1) for damage in targets]
    deadline = time.monotonic() + SECONDS_EACH
    while LONG and time.monotonic() < deadline:
        (damage,) = chance.choices(list(targets), weights)
        yield chance.choice(targets[damage]), damage


# What must hold.

# Files that a sound folder may lack, and that no other tells of. The random states are those of the last of 3 ranks.
OPTIONAL = ("bridge.json", "training_args.bin", "scaler.pt", "custom_checkpoint_0.pkl", "random_states_2.pkl")
ENTRY_LINE = r"^[^/\s]\S*: |\n  .+?: "  # alone, or in a list of problems
ONLY_A_FOLDER = "not a checkpoint|Name one of them"


class Outcome(NamedTuple):
    state: dict
    warnings: set


def converted(sample, output):
    with warnings.catch_warnings(record=True, action="always") as caught:
        source = bridge.open(sample.source, **sample.reading or {})
        report = bridge.convert(source, output, exclude=sample.exclude)
    state = {}
    for path, leaf in flatten(open_checkpoint(output).tree).items():
        state[dotted(path)] = (repr(leaf), leaf.load().tobytes()) if isinstance(leaf, LazyTensor) else repr(leaf)
    output.unlink()
    return Outcome(state, {*report.notes, *(str(warning.message) for warning in caught)})


def can_be_known(name, file, damage):
    """Whether the other files, or a checksum, show this damage to the sample `name`."""
    if damage is lose:
        is_early_chunk = name == "orbax-0.2.6" and file.name[0].isdigit()  # that release left out chunks of zeros
        return file.name not in OPTIONAL and not is_early_chunk
    if damage is flip:
        is_torch_zip = file.suffix in (".pt", ".pth", ".bin", ".pkl", ".ckpt", ".distcp") and name != "dcp-safetensors"
        is_carried = file.name == "training_args.bin"  # as bytes, those between the zip's records too
        return name.startswith("our-") or (is_torch_zip and not is_carried)
    return damage in (empty, cut)


def leads_to(file, message):
    """Whether an error names the file or an entry. A lost file that no other lists leaves only its folder to name."""
    if file.name in message or re.search(ENTRY_LINE, message) or "never committed" in message:
        return True
    if file.name == ".metadata" and f"{file.parent} " in message:
        return True
    if file.name.endswith("optim_states.pt") and "or a partition is damaged" in message:
        return True
    return not file.exists() and bool(re.search(ONLY_A_FOLDER, message))


def peak_memory():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def fault_in(name, sample, output, sound, file, damage):
    """What is wrong with how the damaged sample converts, if anything."""
    try:
        outcome = converted(sample, output)
    except bridge.BridgeError as error:
        if any(output.parent.iterdir()):
            return "it left files behind"
        if not leads_to(file, str(error)):
            return f"the error names neither the file nor a key: {error}"
        return None
    except Exception as error:
        return f"it raised {error!r}"
    changed = [key for key in sound.state | outcome.state if sound.state.get(key) != outcome.state.get(key)]
    is_silent = outcome.warnings <= sound.warnings
    if changed and is_silent and can_be_known(name, file, damage):
        return f"it silently gave other state for {changed[:3]}"
    return None


@pytest.mark.timeout(300)  # scripts/faults.sh sets no limit, and a hang is a fault
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", SAMPLES if LONG else QUICK)
def test_damage_is_named_or_harmless(name, tmp_path):
    folder, output = tmp_path / "in", tmp_path / "out/state.pt"
    folder.mkdir()
    output.parent.mkdir()
    sample = SAMPLES[name](folder)
    sound = converted(sample, output)
    chance = random.Random(None if LONG else name)

    faults = []
    peak_before = peak_memory()
    for file, damage in trials(folder, chance):
        original = file.read_bytes()
        content, done = damage(original, chance)
        replace_file(file, content)
        fault = fault_in(name, sample, output, sound, file, damage)
        if fault:
            faults.append(f"{file.relative_to(folder)} was {done}, and {fault}")
        file.write_bytes(original)
    assert not faults, "\n".join(faults)
    assert peak_memory() - peak_before < 400 << 20  # importing transformers takes half of that


# What the long run has found.


def setting(*keys, to):
    def change(config):
        for key in keys[:-1]:
            config = config[key]
        config[keys[-1]] = to

    return change


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    ("name", "file", "change"),
    [
        ("compressed-block", "config.json", setting("quantization_config", "sparsity_config", to=[1])),
        ("fp8", "config.json", setting("quantization_config", "weight_block_size", to=[{}, 6])),
        ("merged-classifier", "adapter_config.json", setting("modules_to_save", to="score")),
        ("merged-classifier", "adapter_config.json", setting("target_modules", to="(")),
        ("merged-tokens", "config.json", setting("architectures", to=7)),
        ("megatron-masters", "metadata.json", setting("sharded_backend", to=None)),
    ],
)
def test_a_setting_of_another_type_is_refused_with_its_file(name, file, change, tmp_path):
    sample = SAMPLES[name](tmp_path)
    edit(next(tmp_path.rglob(file)), change)
    assert file in refusal(bridge.open, sample.source, **sample.reading)


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("accelerate-fsdp", "scheduler.bin", None),
        ("trainer-lora", "training_args.bin", b""),
        ("adapter", "adapter_config.json", None),
    ],
)
def test_a_file_that_a_run_can_do_without_is_warned_of(name, file, content, tmp_path):
    source = SAMPLES[name](tmp_path).source
    replace_file(source / file, content)
    assert file in with_warnings(bridge.open, source, whole=True)[1]


@pytest.mark.parametrize(
    ("name", "file", "content"),
    [
        ("trainer-frozen", "model.safetensors.index.json", None),
        ("trainer-fsdp-full", "pytorch_model_fsdp.bin", None),
        ("trainer-lora", "adapter_model.safetensors", None),
        ("zero0", "latest", b"global_step\xcc"),
    ],
)
def test_the_file_that_leads_to_the_weights_is_named(name, file, content, tmp_path):
    source = SAMPLES[name](tmp_path).source
    replace_file(source / file, content)
    assert file in refusal(bridge.open, source, whole=True)


def orbax_list_with(change, folder):
    """A checkpoint of a list, with a change to the keys that lead to its second item."""
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, {"rows": [np.zeros(2), np.ones(2)]})
    metadata = json.loads((folder / "_METADATA").read_text())
    change(metadata["tree_metadata"]["('rows', '1')"]["key_metadata"])
    (folder / "_METADATA").write_text(json.dumps(metadata))
    return folder


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (list.clear, "_METADATA is damaged"),
        (setting(1, "key", to="0"), "_METADATA is damaged"),
        (setting(1, "key", to="-7"), "rows.-7: "),
    ],
)
def test_an_orbax_leaf_without_a_sound_path_is_refused(change, words, tmp_path):
    assert words in refusal(bridge.open, orbax_list_with(change, tmp_path / "in"))


def test_a_position_beside_a_name_becomes_a_key_that_torch_loads(tmp_path):
    source = orbax_list_with(setting(1, "key_type", to=2), tmp_path / "in")
    bridge.convert(source, tmp_path / "out.pt")
    assert bridge.verify(tmp_path / "out.pt").ok
    rows = torch.load(tmp_path / "out.pt")["rows"]
    assert {key: row.tolist() for key, row in rows.items()} == {0: [0, 0], "1": [1, 1]}
