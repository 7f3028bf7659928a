"""For each operation, the weights and the calls that a backend is tried with."""

from typing import Any

from core.ops import Request
from core.testing.exercises.base import Call, Exercise, Reach
from core.testing.exercises.load import LoadExercise
from core.testing.exercises.moe import MoeExercise
from core.testing.exercises.placement import PlacementExercise
from core.testing.exercises.rows import GemmExercise, LayerOpsExercise
from core.testing.exercises.sequences import AttentionExercise, RecurrenceExercise
from core.testing.tensors import Draw

__all__ = ["Call", "Exercise", "Reach", "exercise_for"]

_EXERCISES: dict[str, type[Exercise[Any]]] = {
    "gemm": GemmExercise,
    "attention": AttentionExercise,
    "recurrence": RecurrenceExercise,
    "moe": MoeExercise,
    "placement": PlacementExercise,
    "layer_ops": LayerOpsExercise,
    "load": LoadExercise,
}


def exercise_for(request: Request, draw: Draw, reach: Reach) -> Exercise[Any]:
    return _EXERCISES[request.op](request, draw, reach)
