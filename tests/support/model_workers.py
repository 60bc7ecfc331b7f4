"""A model with liger-kernel and fla-core in a worker process of each start method that the arguments name."""

import hashlib
import multiprocessing
import sys

import torch
import triton

import build_farm


def work(results):
    from benchmarks.generate import make_model

    timings = []
    do_bench = triton.testing.do_bench
    triton.testing.do_bench = lambda *args, **kwargs: timings.append(None) or do_bench(*args, **kwargs)
    model, digest = make_model("both", "small", "cuda"), hashlib.sha256()
    for batch, length in ((1, 17), (2, 128)):
        prompt = torch.arange(3, 3 + batch * length, device="cuda").view(batch, length)
        options = {"max_new_tokens": 4, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
        for logits in model.generate(prompt, attention_mask=torch.ones_like(prompt), **options).logits:
            assert logits.isfinite().all()
            digest.update(logits.float().cpu().numpy().tobytes())
    counts = build_farm.counts()
    results.put((digest.hexdigest(), len(timings), counts.hits, counts.inexact_hits + counts.misses))


if __name__ == "__main__":
    for method in sys.argv[1:]:
        context = multiprocessing.get_context(method)
        (worker := context.Process(target=work, args=(results := context.SimpleQueue(),))).start()
        worker.join()
        if worker.exitcode:
            sys.exit(worker.exitcode)
        print("result", *results.get())
