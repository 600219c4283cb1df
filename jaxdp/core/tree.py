"""Immutable records that JAX sees as pytrees."""

import dataclasses
import json
from typing import Any, NoReturn, Self, dataclass_transform

import jax


def static(*, default: Any = dataclasses.MISSING) -> Any:
    """Mark a field as structure, not data: a new value means a new compilation."""
    return dataclasses.field(default=default, metadata={"static": True})


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(static,))
class Tree:
    """A frozen dataclass and a pytree.

    JAX rebuilds pytrees around gradients and placeholders, so rebuilding skips `__init__`.
    """

    def __init_subclass__(cls, kw_only: bool = False) -> None:
        super().__init_subclass__()
        has_no_repr = cls.__repr__ is object.__repr__
        dataclasses.dataclass(frozen=True, eq=False, repr=has_no_repr, kw_only=kw_only)(cls)
        fields = dataclasses.fields(cls)  # type: ignore[arg-type]
        fixed = [field.name for field in fields if field.metadata.get("static")]
        data = [field.name for field in fields if field.name not in fixed]

        def flatten(tree: Tree) -> tuple[list[Any], tuple[Any, ...]]:
            values = vars(tree)
            return [values[name] for name in data], tuple([values[name] for name in fixed])

        def flatten_with_keys(tree: Tree) -> tuple[list[Any], tuple[Any, ...]]:
            leaves, structure = flatten(tree)
            return list(zip(map(jax.tree_util.GetAttrKey, data), leaves, strict=True)), structure

        def unflatten(structure: tuple[Any, ...], leaves: Any) -> Tree:
            tree = object.__new__(cls)
            vars(tree).update(zip(data + fixed, (*leaves, *structure), strict=True))
            return tree

        jax.tree_util.register_pytree_with_keys(cls, flatten_with_keys, unflatten, flatten)
        jax.export.register_pytree_node_serialization(
            cls,
            serialized_name=f"{cls.__module__}.{cls.__qualname__}",
            serialize_auxdata=lambda structure: json.dumps(
                structure, default=_unexportable
            ).encode(),
            deserialize_auxdata=lambda text: _as_tuples(json.loads(text)),
        )

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), **changes)
        return tree


def _unexportable(value: Any) -> NoReturn:
    raise TypeError(
        "jax.export can't store a model that holds a step function or a mesh of devices; pass "
        "mdp.to_sparse(), or build the model inside the exported function"
    )


def _as_tuples(value: Any) -> Any:
    return tuple(map(_as_tuples, value)) if isinstance(value, list) else value


def is_concrete(*trees: Any) -> bool:
    """Whether every value is known now, so that Python can look at it."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
