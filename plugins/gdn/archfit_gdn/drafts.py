"""What both launchers need for a batch that verifies drafts."""

from torch import Tensor

from core import ArchfitError
from core.ops import Batch, RecurrenceRequest, RecurrentState


def update_tensors(
    request: RecurrenceRequest, state: RecurrentState, batch: Batch
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return the kernel arguments of `state.updates`, if those have room for the batch."""
    if batch.draft_rows > request.draft_rows:
        raise ArchfitError(
            f"the batch has draft_rows={batch.draft_rows}, "
            f"and the layer was built for draft_rows={request.draft_rows}"
        )
    if (updates := state.updates) is None or len(updates.kept) < len(batch.slots):
        raise ArchfitError(f"drafts need a state with updates for {len(batch.slots)} sequence(s)")
    return updates.keys, updates.values, updates.decays, updates.kept
