"""Takes every kind of row through the kernels, for compute-sanitizer."""

import torch

from core.ops import SamplingRequest
from core.testing.exercises import Reach, exercise_for
from core.testing.tensors import Rng
from core.testing.trial import offer_for
from support.rig import WHERE, here

request = SamplingRequest(dtype="bfloat16", vocabulary=8203, max_rows=33)
sample = offer_for("sampling.radix", request).build(request, None, here())
exercise = exercise_for(request, Rng(WHERE), Reach(rows=33, sequences=33))
for call in (*exercise.largest(), *exercise.edge_calls()):
    sample(*call.make_arguments())
torch.cuda.synchronize()
