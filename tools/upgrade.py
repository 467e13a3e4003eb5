"""Migrate a checkpoint of format 1, 2 or 3 to format 4, which `trainkit_estimator.py` reads.

    python tools/upgrade.py run.pt

The original stays beside it, as `run.pt.v3`. A sharded checkpoint keeps its folder, which both
files then name. The interrupted pass continues in its old order, with other random augmentation.
"""

from __future__ import annotations

import argparse
import json
import random
import re
import sys
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch

sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
import trainkit_estimator as kit

State = dict[str, Any]
TARGET = 4  # The oldest format that `Checkpoint` reads.
# The attributes of torch's and timm's schedulers that no step changes.
SCHEDULE_SETTINGS = re.compile(
    "base_lrs|base_values|T_max|T_0|T_mult|eta_min|gamma|step_size|milestones|total_(steps|iters)"
    "|(start_|end_)?factor|power|patience|t_initial|lr_min|warmup_t"
)


def upgrade(path: Path) -> str:
    """Migrate the file, and say what was done."""
    content, _ = kit._read_file(path, "checkpoint", kit._CHECKPOINT_VERSION)
    version = content["version"]
    if version >= TARGET:
        return f"{path} has format {version}, which opens as it is"
    original = path.with_name(f"{path.name}.v{version}")
    if original.exists() and not original.samefile(path):
        raise FileExistsError(f"{original} is in the way of the original: move it")
    with kit._written_beside(path, migrated(content, path)) as temporary:
        if not original.exists():
            kit._link_or_copy(path, original)
        temporary.replace(path)
    return f"Upgraded {path}, and kept the original as {original}"


def migrated(content: State, path: Path) -> State:
    old = retagged(content, {})
    if old["version"] == 1:
        add_what_version_1_lacks(old)
    is_trainers = "updater" in old["shared"] and "losses" in old["ranks"][0]
    classes = {name: old["settings"].get(name) for name in old["shared"]}
    if is_trainers:
        classes = rearrange_trainers_parts(old)
    new = {
        "format": old["format"],
        "version": TARGET,
        "epoch": old["epoch"] - old["under_way"],
        "step": old["step"],
        "seed": old["settings"].get("seed"),
        **parts("shared", old["shared"], classes, old),
        "ranks": [rank_state(own, old) for own in old["ranks"]],
        "shards": old.get("shards"),
        "saves": {},  # So the folder, which the original needs too, is never deleted.
    }
    if new["shards"]:
        new["index"] = zlib.crc32((path.with_name(new["shards"]) / ".metadata").read_bytes())
    for state in new["shared"].values():
        if isinstance(state, dict) and "param_groups" in state:
            state.pop("loose", None)  # They are among its notes.
    return new


def retagged(value: Any, layouts: dict[str, str]) -> Any:
    """Spell the types that are no builtins as format 4 does."""
    if type(value) in (list, tuple):
        return type(value)(retagged(item, layouts) for item in value)
    if not isinstance(value, dict):
        return value
    if "__floats__" in value:
        return value["__floats__"].tolist()
    if "__shard__" in value:
        where, dtype, shape, layout = value["__shard__"]
        live_key = where.removeprefix("state")
        like = layouts.setdefault(layout, live_key) if "['state']" in live_key else live_key
        layouts.setdefault(layout, live_key)
        return {"__shard__": [where, like, dtype, shape]}
    result: Any = {key: retagged(item, layouts) for key, item in value.items()}
    if "__part__" in result:
        return {"__scheduler__": result["__part__"]}
    return kit._with_metadata(result)


# ---- Parts ---------------------------------------------------------------------------------------


def parts(key: str, states: State, classes: State, old: State) -> State:
    """Return the states, notes and kinds of some parts. A kind of None stands for any."""
    generators = old["ranks"][0]["batches"]["rng"].get("parts", {})
    notes = {}
    kinds = {}
    for name, state in states.items():
        flags = [flag for flag in old["flags"] if f"{flag[1]}.".startswith(f"{name}.")]
        notes[name] = {"flags": flags, "built": {}, "in_place": dict(in_place(name, state, old))}
        if name in generators:
            states[name] = generator_state(state)
        elif isinstance(state, dict) and "param_groups" in state:
            notes[name] = optimizer_notes(state, old)
        elif isinstance(state, dict) and state.keys() & {"_last_lr", "base_values"}:
            state.pop("initial checksums", None)
            built = {k: v for k, v in state.items() if SCHEDULE_SETTINGS.fullmatch(k)}
            notes[name]["built"] = kit._pack(built, name, torch.Tensor.tolist)
        is_wrapper = str(classes.get(name)).startswith(("Accelerated", "Fabric"))
        kinds[name] = None if is_wrapper else classes.get(name)
    return {key: states, "notes": notes, "kinds": kinds}


def in_place(where: str, state: object, old: State) -> Iterator[tuple[str, bool]]:
    """Say which tensors in a dict to fill: all but copies of a network's weights, and sums."""
    if not isinstance(state, dict) or hasattr(state, "_metadata"):
        return
    shared = [part for part in old["shared"].values() if isinstance(part, dict)]
    is_copy = any(hasattr(part, "_metadata") and part.keys() == state.keys() for part in shared)
    trained = {id(tensor) for part in shared for tensor in part.get("loose", {}).values()}
    for key, item in () if is_copy else state.items():
        if isinstance(item, (dict, torch.Tensor)):
            is_sum = getattr(item, "shape", None) == () and id(item) not in trained
            is_weights = hasattr(item, "_metadata")
            yield f"{where}[{key!r}]", not (is_sum or is_weights)
            yield from in_place(f"{where}[{key!r}]", item, old)


def optimizer_notes(state: State, old: State) -> State:
    compiled = {  # The old formats leave `_orig_mod` out of the optimizer's names.
        f"{name}.{key}".replace("._orig_mod", ""): f"{name}.{key}"
        for name, part in old["shared"].items()
        if hasattr(part, "_metadata")
        for key in part
    }
    groups = state["param_groups"][: state.pop("given_groups", None)]
    rates = state.pop("rates", None) or []
    built: dict[tuple[int, str], object] = {}
    for index, group in enumerate(groups):
        scheduled = {"lr", "params", "param_names"}
        scheduled |= {"momentum", "betas"} if "max_momentum" in group else set()
        built |= {(index, key): value for key, value in group.items() if key not in scheduled}
        if index < len(rates) and "initial_lr" not in group:
            built[index, "lr"] = rates[index]
    names = [{compiled.get(n, n): None for n in group} for group in state.pop("names", [])]
    return {
        "built": kit._pack(built, "optimizer", torch.Tensor.tolist),
        "groups": len(groups),
        "names": names,
        "loose": state.get("loose", {}),
    }


def rearrange_trainers_parts(old: State) -> State:
    """Turn a `Trainer`'s parts into today's. Return the classes that are known."""
    position = old["shared"]["position"]
    updater = old["shared"].pop("updater")
    updater["optimizer"]["rates"] = updater["rates"]
    old["shared"] |= {
        key: updater[key] for key in ("optimizer", "scheduler", "scaler") if key in updater
    }
    schedule = old["settings"].get("scheduler") or ""
    settings = {key: position[key] for key in ("epochs", "monitor", "maximize")}
    if schedule and "Plateau" not in schedule:
        settings["scheduler_every"] = "epoch" if "by epoch" in schedule else "update"
    if position["history"] and "validation_loss" in position["history"][-1]:
        settings["validation"] = True
    classes = position.get("callbacks", old.get("callbacks"))
    means = []
    for own in old["ranks"]:
        means.append(means_state(own.pop("losses"), own.pop("step", {}).get("unit")))
        if not old["under_way"]:
            means[-1]["sums"] = {}  # They are in the history already.
        own.pop("validation", None)
        states = {key: own.pop(key) for key in list(own) if key.startswith("callback ")}
        if states:
            own["callbacks"] = dict(zip(callback_keys(list(states), classes), states.values()))
    if classes is not None:
        settings["stateful callbacks"] = sorted(old["ranks"][0].get("callbacks", {}))
    kept = {key: position[key] for key in ("stopping", "history", "best_epoch", "best_weights")}
    counts = {"epoch": old["epoch"], "best_value": position["best_loss"]}
    old["shared"] |= {"position": {**kept, **counts, "settings": settings}, "means": means}
    return {"optimizer": old["settings"]["optimizer"], "scheduler": re.split("[ ,]", schedule)[0]}


def callback_keys(old_keys: list[str], classes: State | None) -> list[object]:
    """Version 1 has no classes, so its callbacks go by their order."""
    if classes is None:
        return list(range(len(old_keys)))
    names = [classes[key] for key in old_keys]
    return [f"{name} {names[: index + 1].count(name)}" for index, name in enumerate(names)]


def means_state(losses: State, unit: tuple[int, int] | None) -> State:
    scale = unit[0] / unit[1] if unit else 1  # An unreduced loss now weighs its elements.
    sums = {"loss": (losses["total"] * scale, losses["rows"] * scale), **losses.get("sums", {})}
    latest = {"loss": losses["latest"], **losses.get("metrics", {})}
    return {"sums": sums if losses["rows"] else {}, "latest": latest}


# ---- The position in the data --------------------------------------------------------------------


def rank_state(own: State, old: State) -> State:
    place = own["batches"]
    states = {name: state for name, state in own.items() if name != "batches"}
    at_start = (place["epoch_rng"] or {}).get("parts", {})
    data = {
        "used": old["used"],
        "has_ended": old["under_way"] and place["spent"],
        "is_fixed": True,
        "cursors": {None: cursor_state(place, old)},
        "fingerprints": {},
    }
    if (size := old["settings"].get("dataset size")) is not None and old["under_way"]:
        data["fingerprints"] = {None: {"size": size}}
    return {
        **parts("per_rank", states, {}, old),
        "metrics": {},
        "at_epoch_start": {
            f"per_rank {name}" if name in states else name: generator_state(state)
            for name, state in at_start.items()
        },
        "data": data,
        "seeds": {"base": [], "common": None},
    }


def cursor_state(place: State, old: State) -> State:
    state = place["loader"]
    if not place["used"]:  # Between two passes.
        is_usable = place["ran_out"] and not place["generators"]
        cursor = {"epoch": place["pass"], "samples": 0, "start": {}, "layout": {}}
        return {**cursor, "state": state if is_usable else None}
    layout = {"ranks": len(old["ranks"])}
    if "order" in place:
        layout["order"] = place["order"]
    cursor = {"epoch": place["pass"] - 1, "start": order(place["start"]), "state": state}
    size = old["settings"].get("batch size")
    if size is None and not place.get("order"):  # Its batch sampler may know the size.
        return {**cursor, "batches": place["used"], "layout": layout}
    width = place.get("width") or size * layout["ranks"]
    if size is not None:
        layout |= {"batch size": size, "ranks": width // size}
    return {**cursor, "samples": place.get("offset", 0) + place["used"] * width, "layout": layout}


def order(start: State) -> State:
    """Return the states that the pass was shuffled from."""
    name, keys, *rest = start["rng"]["numpy"]
    numpy = np.random.RandomState()
    numpy.set_state((name, keys["__ndarray__"].numpy(), *rest))
    states = {
        "random": start["rng"]["python"],
        "numpy.random": json.dumps(numpy.get_state(legacy=False), default=np.ndarray.tolist),
        "torch:default_generator": start["rng"]["cpu"],
    }
    for key, state in start["generators"].items():  # Such as "/sampler/generator (torch)".
        states[re.sub(r"^/(loader/)?(\w*_dataloader/)?| \(.*", "", key).replace("/", ".")] = state
    # Before its sampler drew, a `DataLoader` took a seed for its workers. Now it draws none.
    source = "generator" if "generator" in states else "torch:default_generator"
    after = dict(states)
    if isinstance(states[source], torch.Tensor):
        generator = torch.Generator().set_state(states[source])
        torch.empty((), dtype=torch.int64).random_(generator=generator)
        after[source] = generator.get_state()
    return {
        key: {path: generator_state(state) for path, state in each.items()}
        for key, each in (("order", states), ("sampler's order", after))
    }


def generator_state(state: object) -> object:
    return kit._pack(state.numpy().tobytes(), "") if isinstance(state, torch.Tensor) else state


def add_what_version_1_lacks(old: State) -> None:
    """Only a `Trainer` wrote it. It seeded each epoch, and kept no state from the epoch's start."""
    position = old["shared"]["position"]
    position.update(monitor="validation_loss", maximize=False)
    epoch = position["epoch"]
    used = position["used"]
    old.update(epoch=epoch, under_way=used > 0, step=position["step"], used=used, flags=[])
    for rank, own in enumerate(old["ranks"]):
        rng = own["batches"]["rng"]
        if (seed := old["settings"]["seed"]) is not None:
            words = np.random.SeedSequence([seed, epoch, rank]).generate_state(4).tolist()
            name, keys, *rest = np.random.RandomState(words[1]).get_state()
            rng = rng | {
                "python": random.Random(words[0]).getstate(),
                "numpy": kit._pack((name, np.array(keys, np.int64), *rest), ""),
                "cpu": torch.Generator().manual_seed(words[2]).get_state(),
            }
        generator = own["batches"]["generator"]
        generators = {} if generator is None else {"/generator": generator}
        own["batches"] |= {"pass": epoch, "used": used, "spent": False, "ran_out": True}
        own["batches"] |= {"loader": None, "epoch_rng": None, "generators": generators}
        own["batches"]["start"] = {"rng": rng, "generators": generators}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("file", type=Path, help="stop its run first")
    try:
        print(upgrade(parser.parse_args().file.expanduser().resolve()))
    except (OSError, ValueError) as error:
        parser.exit(1, f"{error}\n")


if __name__ == "__main__":
    main()
