"""For each operation, the weights and the calls that a backend is tried with."""

from core.testing.exercises.base import (
    Call,
    Exercise,
    Reach,
    Variation,
    exercise_class,
    exercise_for,
)

__all__ = ["Call", "Exercise", "Reach", "Variation", "exercise_class", "exercise_for"]
