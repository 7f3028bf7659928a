"""One measured number, as the results file and the chart hold it."""

from typing import Any

import attrs
from attrs.validators import instance_of


@attrs.frozen(kw_only=True)
class Figure:
    name: str = attrs.field(validator=instance_of(str))
    """Unique in a run, and short enough to label a row of the chart."""

    configuration: dict[str, Any] = attrs.field(validator=instance_of(dict))
    """The shapes and settings, as JSON. Runs that differ in them cannot be compared."""

    value: float = attrs.field(validator=instance_of((int, float)))
    unit: str = attrs.field(validator=instance_of(str))
    """"share" is shown as a percentage, and "x" is a ratio. Others follow the number."""

    higher_is_better: bool = attrs.field(validator=instance_of(bool))
    details: dict[str, Any] = attrs.field(factory=dict)
    """What else was measured, as JSON."""

    @property
    def formatted(self) -> str:
        if self.unit == "share":
            return f"{self.value:.1%}"
        if self.unit == "x":
            return f"{round(self.value, 3):g}x"
        return f"{round(self.value, 2):g} {self.unit}"
