"""The source of a plugin whose backends each have one fault, which only drafts bring out."""

import attrs
import torch

import core
from core.ops import Batch
from core.ops.attention import ReferenceAttention
from core.ops.recurrence import ReferenceRecurrence

ARCHFIT_API = 1


class AppliesDraftsAtOnce(ReferenceRecurrence):
    def __call__(self, qkv, z, b, a, state, batch):
        out = super().__call__(qkv, z, b, a, state, batch)
        if batch.draft_rows:
            self.commit(keeping(batch.draft_rows, state), batch)
        return out


class IgnoresKept(ReferenceRecurrence):
    def commit(self, state, batch):
        super().commit(keeping(batch.draft_rows, state), batch)


class CommitsNothing(ReferenceRecurrence):
    def __call__(self, *arguments):
        return ReferenceRecurrence(self.request, self.weights)(*arguments)

    def commit(self, state, batch):
        pass


class CommitsPadding(ReferenceRecurrence):
    def commit(self, state, batch):
        spans = [attrs.evolve(span, slot=span.slot % len(state.memory)) for span in batch.spans]
        super().commit(state, Batch.pack(spans, batch.slots.device))


class KeepsAShortRing(ReferenceRecurrence):
    def _convolve(self, x, ring, span, draft_rows):
        return super()._convolve(x, ring[: self.request.conv_width], span, draft_rows)


class RecordsNoDecayOfMamba2(ReferenceRecurrence):
    def __call__(self, qkv, z, b, a, state, batch):
        out = super().__call__(qkv, z, b, a, state, batch)
        if batch.draft_rows and self.request.mamba2:
            state.updates.decays[: len(batch.spans)] = 1
        return out


class RecordsForEverySequence(ReferenceRecurrence):
    def __call__(self, qkv, z, b, a, state, batch):
        out = super().__call__(qkv, z, b, a, state, batch)
        if batch.draft_rows:
            state.updates.values[len(batch.spans) :] = 0
        return out


class ResetsKept(ReferenceRecurrence):
    def commit(self, state, batch):
        super().commit(state, batch)
        state.updates.kept.zero_()


def keeping(rows, state):
    kept = torch.full_like(state.updates.kept, rows)
    return attrs.evolve(state, updates=attrs.evolve(state.updates, kept=kept))


class SeesLaterDrafts(ReferenceAttention):
    def __call__(self, q, k, v, gate, cache, batch):
        right = Unmasked if batch.draft_rows else ReferenceAttention
        return right(self.request, self.weights)(q, k, v, gate, cache, batch)


class Unmasked(ReferenceAttention):
    def _attend(self, q, keys, values, mask):
        return super()._attend(q, keys, values, torch.ones_like(mask))


class DraftsShareOneWindow(ReferenceAttention):
    def _attend(self, q, keys, values, mask):
        has_drafts = len(mask) <= self.request.draft_rows
        return super()._attend(q, keys, values, mask | mask[0] if has_drafts else mask)


class DraftsLackTheScales(ReferenceAttention):
    def __call__(self, q, k, v, gate, cache, batch):
        out = super().__call__(q, k, v, gate, cache, batch)
        return out / self.weights.v_scale if batch.draft_rows else out


def reads_spans(request, weights, device):
    """It goes by the host's lengths of sequences with drafts, which a replay does not renew."""
    from archfit_paged_attention.attention import PagedAttention

    right = PagedAttention(request, weights, device)

    def attend(q, k, v, gate, cache, batch):
        out, end = right(q, k, v, gate, cache, batch), max(s.start + s.count for s in batch.spans)
        return out * (batch.positions < end)[:, None, None] if batch.draft_rows else out

    return attend


def backend(wrong, *features):
    return core.Backend(
        name=wrong.__name__,
        build=lambda request, weights, device: wrong(request, weights),
        priority=-5,
        targets=["cpu", "sm_70"],
        dtypes=["float32"],
        features=["draft_rows", *features],
        capturable=False,
    )


@core.hookimpl
def recurrence_backends():
    faults = [AppliesDraftsAtOnce, IgnoresKept, CommitsNothing, CommitsPadding, KeepsAShortRing]
    faults += [RecordsForEverySequence, ResetsKept]
    return [*map(backend, faults), backend(RecordsNoDecayOfMamba2, "mamba2")]


@core.hookimpl
def attention_backends():
    return [
        backend(SeesLaterDrafts),
        backend(DraftsShareOneWindow, "window"),
        backend(DraftsLackTheScales, "kv_fp8"),
        core.Backend(
            name="reads_spans",
            build=reads_spans,
            priority=-5,
            targets=["sm_80"],
            dtypes=["bfloat16"],
            features=["draft_rows"],
            capturable=True,
        ),
    ]
