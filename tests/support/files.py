"""A checkpoint's files, taken apart and put together again."""

import json

from safetensors.torch import load, save

SINGLE, INDEX = "model.safetensors", "model.safetensors.index.json"
COMMIT = "a" * 40


def take_tensors(folder):
    """Removes the folder's one file, and gives what it held."""
    tensors = load((folder / SINGLE).read_bytes())
    (folder / SINGLE).unlink()
    return dict(sorted(tensors.items()))


def put_tensors(folder, tensors, name=SINGLE):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(save(tensors, {"format": "pt"}))


def put_index(folder, weight_map):
    (folder / INDEX).write_text(json.dumps({"metadata": {}, "weight_map": weight_map}, indent=1))


def put_shards(folder, tensors, names=("a.safetensors", "b.safetensors")):
    """Deals the tensors out, so that fused ones span files. Gives the weight map."""
    weight_map = {key: names[index % len(names)] for index, key in enumerate(tensors)}
    for name in names:
        put_tensors(folder, {k: v for k, v in tensors.items() if weight_map[k] == name}, name)
    put_index(folder, weight_map)
    return weight_map


def split(content):
    """A safetensors file's header, and the bytes after it."""
    end = 8 + int.from_bytes(content[:8], "little")
    return json.loads(content[8:end]), content[end:]


def join(header, data=b""):
    text = header if isinstance(header, bytes) else json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def move_to_hub_cache(folder, cache, monkeypatch):
    """As the model "some/model", with the hub out of reach. Gives the snapshot's folder."""
    model = cache / "models--some--model"
    snapshot = model / "snapshots" / COMMIT
    for each in (snapshot, model / "blobs", model / "refs"):
        each.mkdir(parents=True)
    (model / "refs" / "main").write_text(COMMIT)
    for index, file in enumerate(sorted(folder.iterdir())):
        blob = file.rename(model / "blobs" / f"{index:064x}")
        (snapshot / file.name).symlink_to(f"../../blobs/{blob.name}")
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(cache))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return snapshot
