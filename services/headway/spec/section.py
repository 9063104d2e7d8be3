"""What every block of a run file is made of."""

from typing import Annotated, ClassVar

from pydantic import BaseModel, ConfigDict, Field, StrictInt
from pydantic.alias_generators import to_camel

Count = Annotated[StrictInt, Field(ge=1, lt=2**31)]
Positive = Annotated[float, Field(gt=0)]
Share = Annotated[float, Field(ge=0, le=1)]
Text = Annotated[str, Field(min_length=1, max_length=4096)]


class Section(BaseModel):
    model_config = ConfigDict(
        alias_generator=to_camel,
        serialize_by_alias=True,
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        use_attribute_docstrings=True,
    )

    rules: ClassVar[dict[str, str]] = {}
    """What the API server checks besides the fields' types: CEL expressions, and what it says when one is false."""
    immutable: ClassVar[tuple[str, ...]] = ()
    """The keys that the API server lets nobody change, because checkpoints depend on them."""
