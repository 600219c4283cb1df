"""Immutable records that JAX sees as pytrees."""

import dataclasses
from typing import Any, Self, dataclass_transform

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

    def replace(self, **changes: Any) -> Self:
        """A copy with some fields changed."""
        tree = object.__new__(type(self))
        vars(tree).update(vars(self), **changes)
        return tree


def is_concrete(*trees: Any) -> bool:
    """Whether every value is known now, so that Python can look at it."""
    return not any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(trees))
