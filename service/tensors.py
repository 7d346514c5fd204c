"""Names, types and shapes of the tensors at a model's edges."""

from collections.abc import Collection, Sequence

from pydantic import BaseModel, Field

from service.errors import OctavoError, listing, nearest

Shape = list[int | None]


class TensorSpec(BaseModel):
    name: str
    dtype: str
    """NumPy's name for it, or `string`."""
    shape: Shape | None
    """None for a free dimension, or for the whole shape where even the rank is unknown."""
    aliases: list[str] = Field([], exclude_if=lambda aliases: not aliases)
    """Other names for it, such as the tensor behind a SavedModel's signature."""

    def with_shape(self, shape: Sequence[int | None] | None) -> "TensorSpec":
        return self.model_copy(update={"shape": None if shape is None else list(shape)})

    def name_among(self, names: Collection[str]) -> str | None:
        return next(filter(None, (find_name(name, names) for name in (self.name, *self.aliases))), None)

    def __str__(self) -> str:
        return f"{self.name} ({self.dtype} {shape_text(self.shape)})"


class ShapeRange(BaseModel):
    """The shapes that one input of an engine accepts, and the one that it is tuned for."""

    min: list[int]
    opt: list[int]
    max: list[int]

    def holds(self, shape: Sequence[int]) -> bool:
        return len(shape) == len(self.min) and all(
            a <= b <= c for a, b, c in zip(self.min, shape, self.max, strict=True)
        )


def shape_text(shape: Sequence[int | None] | None) -> str:
    if shape is None:
        return "[any shape]"
    return "[" + ",".join("?" if length is None else str(length) for length in shape) + "]"


def fits(shape: Sequence[int | None], declared: Sequence[int | None] | None) -> bool:
    if declared is None:
        return True
    return len(shape) == len(declared) and all(
        None in (length, wanted) or length == wanted for length, wanted in zip(shape, declared, strict=True)
    )


def find_name(name: str, known: Collection[str]) -> str | None:
    """A tensor's name as the model spells it, since `:0` is optional everywhere."""
    return next((n for n in (name, f"{name}:0", name.removesuffix(":0")) if n in known), None)


def resolve_name(name: str, known: Collection[str], option: str, usual: Sequence[str] = ()) -> str:
    """Like find_name, but refuses an unknown name. `usual` is offered when nothing resembles it."""
    if found := find_name(name, known):
        return found
    likely = nearest(name, known)
    hint = f"Did you mean {listing(likely)}?" if likely else f"The usual choices are {listing(usual or known)}."
    raise OctavoError("invalid_options", f"{option} names {name!r}, and there is no such tensor.", hint)
