"""The process that the `startup` section times. It prints when each phase ended, as JSON.

The imports are one of the phases, so this module must not import torch or `benchmarks.common`.

python -m benchmarks.end_to_end.startup_process CHECKPOINT PROMPT_TOKENS
"""

import json
import logging
import sys
import time


def main(checkpoint: str, tokens: str) -> None:
    from core import LLM

    ends = {"imports": time.time()}

    def note_the_load(record: logging.LogRecord) -> bool:
        match record.msg, record.args:
            case str(message), (_, float(seconds), _) if message.startswith("loaded "):
                ends.update(selection=record.created - seconds, load=record.created)
        return True

    logging.getLogger("archfit").setLevel(logging.INFO)
    logging.getLogger("archfit").addFilter(note_the_load)
    llm, prompt = LLM(checkpoint), "7" * int(tokens)  # a token for each digit
    ends["graphs and warm-up"] = time.time()
    llm.generate([prompt], max_new_tokens=1)
    ends["first token"] = time.time()
    if not llm.logits(prompt[:32]).isfinite().all():
        sys.exit("the logits are not finite")
    print(json.dumps(ends))


if __name__ == "__main__":
    main(*sys.argv[1:])
