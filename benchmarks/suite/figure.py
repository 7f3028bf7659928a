"""What a section reports."""

from typing import Any

import attrs
from attrs.validators import instance_of


@attrs.frozen(kw_only=True)
class Figure:
    name: str = attrs.field(validator=instance_of(str))
    """Unique in the suite, and short enough to label a row of the chart."""

    configuration: dict[str, Any] = attrs.field(validator=instance_of(dict))
    """The shapes and settings, as JSON. Runs that differ in them cannot be compared."""

    value: float = attrs.field(validator=instance_of((int, float)))
    unit: str = attrs.field(validator=instance_of(str))
    """"share" is shown as a percentage, and "x" is a ratio. Others follow the number."""

    bar: float = attrs.field(validator=instance_of((int, float)))
    higher_is_better: bool = attrs.field(validator=instance_of(bool))
    details: dict[str, Any] = attrs.field(factory=dict)
    """What else was measured, as JSON."""

    @property
    def meets_bar(self) -> bool:
        return self.value >= self.bar if self.higher_is_better else self.value <= self.bar

    def show(self, number: float) -> str:
        if self.unit == "share":
            return f"{number:.1%}"
        if self.unit == "x":
            return f"{round(number, 3):g}x"
        return f"{round(number, 2):g} {self.unit}"

    def __str__(self) -> str:
        bar = f"{'at least' if self.higher_is_better else 'at most'} {self.show(self.bar)}"
        verdict = "met" if self.meets_bar else "MISSED"
        return f"{self.name}: {self.show(self.value)} ({bar}: {verdict})"
