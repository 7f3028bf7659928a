"""Takes every path of Volta's attention on ragged shapes: a script for compute-sanitizer."""

from core.ops import AttentionRequest
from support.rig import trial

COMMON = {"dtype": "float16", "heads": 6, "kv_heads": 2, "gated": True, "draft_rows": 3}
REQUESTS = [
    AttentionRequest(**COMMON, head_dim=256),
    AttentionRequest(**COMMON, head_dim=80, page_size=5, window=19, kv_fp8=True, sinks=True),
]
STEPS = [
    ([(0, 1), None, (70, 1), (0, 70), (5, 0), (30, 3)], 0),
    ([(1100, 2)], 0),  # Without a window, this prompt is split.
    ([(31, 3), None], 3),
]


def main():
    for request in REQUESTS:
        ours = trial("paged_attention.volta", request)
        for chunks, draft_rows in STEPS:
            assert ours.op(*ours.exercise.arguments(chunks, draft_rows=draft_rows)).isfinite().all()


if __name__ == "__main__":
    main()
