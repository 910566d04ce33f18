"""Nested dicts, lists and arrays as one `.npz`, and back.

The array `header` holds JSON: `{"format": "optsolve", "version": 1, "record": node}`. A
node is `null`, or has one of these keys:

- `array`: the name of an array in the file. A `dtype` beside it is one NumPy lacks.
- `literal`: a number, a boolean or text.
- `dict`: pairs of a key and a node.
- `list` or `tuple`: nodes.
- `leaves`: the nodes of another pytree, which the reader must be shown.
- `absent`: a leaf such as a function, which the reader takes from that pytree.
"""

import json
import os
import shutil
import uuid
import zipfile
import zlib
from pathlib import Path
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

VERSION = 1
_LITERALS = bool, int, float, str
# What reading a damaged file can raise.
DAMAGE = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    LookupError,
    AttributeError,
    TypeError,
)

Node = dict[str, Any] | None


def _is_none(x: Any) -> bool:
    return x is None


def _encoded_array(x: Any, arrays: dict[str, np.ndarray], name: str) -> Node:
    if not isinstance(getattr(x, "dtype", np.dtype(complex)), np.dtype):
        raise TypeError(f"`result` holds a random key at {name}. Keep its `key_data`.")
    while name in arrays:
        name += "_"
    array = arrays[name] = np.asarray(x)
    if array.dtype.isbuiltin == 1:
        return {"array": name}
    arrays[name] = array.view(f"u{array.dtype.itemsize}")
    return {"array": name, "dtype": array.dtype.name}


def _encoded(x: Any, arrays: dict[str, np.ndarray], name: str) -> Node:
    def child(key: Any, item: Any) -> Node:
        safe = "".join(c if c.isalnum() else "_" for c in str(key))[:64]
        return _encoded(item, arrays, f"{name}.{safe}")

    if x is None:
        return None
    if eqx.is_array(x) or isinstance(x, complex):
        return _encoded_array(x, arrays, name)
    if type(x) in _LITERALS:
        return {"literal": x}
    if type(x) is dict and all(isinstance(key, _LITERALS) for key in x):
        return {"dict": [[key, child(key, item)] for key, item in x.items()]}
    if type(x) in (list, tuple):
        return {type(x).__name__: [child(*pair) for pair in enumerate(x)]}
    if jax.tree_util.all_leaves([x]):
        return {"absent": True}
    return {"leaves": [child(*x) for x in enumerate(jax.tree.leaves(x, _is_none))]}


def write(path: Any, record: dict[str, Any]) -> None:
    arrays: dict[str, Any] = {}
    header = {"format": "optsolve", "version": VERSION}
    text = json.dumps(header | {"record": _encoded(record, arrays, "result")})
    target = Path(path).resolve()
    draft = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        with draft.open("xb") as file:
            if target.exists():  # so that a private file stays private
                shutil.copymode(target, draft)
            np.savez(file, allow_pickle=False, header=np.array(text), **arrays)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(target)
    except OSError as error:
        if error.filename is None:
            raise
        # Name the user's file, and not the draft.
        raise OSError(error.errno, error.strerror, os.fspath(path)) from None
    finally:
        draft.unlink(missing_ok=True)


class Reader:
    def __init__(self, path: Any):
        try:
            with (
                Path(path).open("rb") as file,
                np.load(file, allow_pickle=False) as npz,
            ):
                self._arrays = dict(npz)
            header = json.loads(self._arrays["header"].item())
            version = {"optsolve": header["version"]}[header["format"]]
            self.fields: dict[str, Node] = dict(
                header["record"]["dict"] if version <= VERSION else ()
            )
        except (*DAMAGE, ValueError) as error:
            raise damaged(path) from error
        if version > VERSION:
            raise ValueError(
                f"{str(path)!r} is in format {version}, and this optsolve reads up to "
                f"{VERSION}. Upgrade optsolve."
            )

    def __call__(self, field: str, like: PyTree = None) -> Any:
        return self._decoded(self.fields[field], like)

    def _array(self, node: dict[str, Any]) -> Any:
        array = self._arrays[node["array"]]
        array = array.view(jnp.dtype(node["dtype"])) if "dtype" in node else array
        # Without `jax_enable_x64`, JAX would drop half the digits.
        whole = jax.dtypes.canonicalize_dtype(array.dtype) == array.dtype
        return jax.device_put(array) if whole else array

    def _other(self, nodes: list[Node], like: PyTree) -> PyTree:
        leaves, treedef = jax.tree.flatten(like, _is_none)
        if like is None or len(leaves) != len(nodes):
            raise _needs_like(f"a pytree of your own with {len(nodes)} leaves")
        return treedef.unflatten(map(self._decoded, nodes, leaves))

    def _decoded(self, node: Node, like: PyTree) -> Any:
        def child(key: Any, node: Node) -> Any:
            items = dict(enumerate(like)) if type(like) in (list, tuple) else like
            return self._decoded(node, items.get(key) if type(items) is dict else None)

        match node:
            case None:
                return None
            case {"array": _}:
                return self._array(node)
            case {"literal": value}:
                return value
            case {"dict": pairs}:
                return {key: child(key, item) for key, item in pairs}
            case {"list": items} | {"tuple": items}:
                found = [child(*pair) for pair in enumerate(items)]
                return found if "list" in node else tuple(found)
            case {"leaves": items}:
                return self._other(items, like)
            case {"absent": _} if like is None:
                raise _needs_like("a function or another object")
            case {"absent": _}:
                return like
        raise KeyError(node)


def _needs_like(what: str) -> ValueError:
    return ValueError(
        f"The file holds {what}, which it cannot name. Pass `like=`: the `p0` or `y0` "
        "that was solved from, or a result of the same structure."
    )


def damaged(path: Any) -> ValueError:
    return ValueError(
        f"{str(path)!r} is not a whole file from `optsolve.save`. It is cut short, "
        "damaged or of another kind."
    )
