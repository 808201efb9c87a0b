"""Checks that Hugging Face's `generate()` gives eager's tokens under Nautilus, in f32. Needs `transformers`.

A case is a small model, how it runs its experts if it has any, and a cache. The exit status is 1 if one gives other
tokens or logits, or leaves an operator to PyTorch. Without a GPU the kernels run in the emulator, which is slow.
"""

import argparse
import math
import os
import sys
import time
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1]))  # the checkout serves where Nautilus is not installed

import torch
import transformers
from workers import Result, Workers

from nautilus.frontends.pytorch.backend import backend
from nautilus.frontends.pytorch.report import GraphReport

MODELS = ("llama", "qwen3_moe", "qwen3_moe:grouped_mm", "qwen3_moe:batched_mm", "mixtral")
CASES = [f"{model}/{cache}" for model in MODELS for cache in ("dynamic", "static")]
_TOLERANCE = 1e-4  # of logits


def small_model(name: str, layers: int) -> Any:
    """A model with random weights, which are large enough that each token depends on those before it."""
    family, _, experts = name.partition(":")
    sizes = {"vocab_size": 96, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": layers}
    sizes |= {"num_attention_heads": 4, "num_key_value_heads": 2, "bos_token_id": 0}
    if family != "llama":
        sizes |= {"num_local_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    config = transformers.AutoConfig.for_model(family, eos_token_id=None, initializer_range=0.2, **sizes)
    torch.manual_seed(0)
    chosen = {"experts_implementation": experts} if experts else {}
    return transformers.AutoModelForCausalLM.from_config(config, **chosen).eval()


def check(case: str, device: str | None = None, layers: int = 2, tokens: int = 8) -> Result:
    """Generates from two prompts, one of them padded, in eager PyTorch and then with the model's forward compiled."""
    name, cache = case.split("/")
    model = small_model(name, layers).to(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    prompt = torch.tensor([[1, 2, 3, 4, 5], [0, 0, 6, 7, 8]], device=model.device)
    options = {"attention_mask": (prompt > 0).long(), "max_new_tokens": tokens, "pad_token_id": 0}
    options |= {"cache_implementation": cache, "disable_compile": True}  # or else it calls Inductor for a static cache
    wanted = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
    reports, start = list[GraphReport](), time.monotonic()
    torch._dynamo.reset()
    model.forward = torch.compile(model.forward, backend=backend, options={"report": reports.append})
    found = model.generate(prompt, output_logits=True, return_dict_in_generate=True, **options)
    error = float((torch.stack(found.logits) - torch.stack(wanted.logits)).abs().max())
    faults = sorted({f"{x.operator}: {x.reason}" for report in reports for x in report.fallbacks})
    if not (torch.equal(found.sequences, wanted.sequences) and error <= _TOLERANCE):
        faults.append(f"it gives {found.sequences.tolist()}, and eager {wanted.sequences.tolist()}")
    result = {"graphs": len(reports), "error": error, "seconds": time.monotonic() - start}
    return result | ({"failure": "\n".join(faults)} if faults else {})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("cases", nargs="*", metavar="CASE", default=CASES, help=f"by default {', '.join(CASES)}")
    parser.add_argument("--deadline", type=float, default=math.inf, metavar="SECONDS", help="stop by then")
    options = parser.parse_args()
    if unknown := [case for case in options.cases if case not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}; choose from {', '.join(CASES)}")
    passed, jobs = 0, min(len(os.sched_getaffinity(0)), len(options.cases))
    with Workers(jobs, keeps_to_a_core=False, is_fresh=True) as workers:
        for case, result in workers.run(check, options.cases, math.inf, time.monotonic() + options.deadline):
            if "graphs" in result:
                print(f"{case}: {result['graphs']} graphs, error {result['error']:.1e}, {result['seconds']:.0f} s")
            if "failure" in result:
                print(f"{case}: FAILED\n{result['failure']}")
            passed += "failure" not in result
            sys.stdout.flush()
    print(f"{passed} of {len(options.cases)} passed.")
    return int(passed < len(options.cases))


if __name__ == "__main__":
    sys.exit(main())
