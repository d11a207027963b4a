"""How often drafts are right, on real weights; and apart from that, what they cost and gain on this adapter.

    python benchmarks/drafts.py record REAL.gguf REPLIES.json    # greedy replies, by transformers
    python benchmarks/drafts.py acceptance REPLIES.json
    python benchmarks/drafts.py speed ANY.gguf REPLIES.json [--contexts 0 8192] [--penalties]

`speed` runs the real engine, but swaps each token that the GPU samples for the recorded one. So a stand-in does the
work of its full size, and drafts are accepted or rejected as they would have for the recorded model.
"""

import argparse
import json
import random
import statistics
import sys
import time
from collections import deque
from pathlib import Path

from msgspec.structs import replace

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))

from minicpm_runtime.core.conversation import Sampling
from minicpm_runtime.worker.speculative import STEP_SIZES, NgramProposer
from minicpm_runtime.worker.step import SampledToken, SamplingParams, Span, Step, pages_for
from support.engines import generate, loaded

SAMPLED = Sampling(temperature=1.0, top_k=40, top_p=0.95)
PENALISED = replace(SAMPLED, repetition_penalty=1.1, presence_penalty=0.5, frequency_penalty=0.5)
FIXED_DRAFT = 7


def acceptance(replies):
    """Prints how often drafts are accepted if every match gets one of seven tokens, whatever it costs."""
    print(f"{'':24}{'tokens':>8}{'first accepted':>18}{f'tokens a step with drafts of {FIXED_DRAFT}':>32}")
    for kind, tasks in replies.items():
        total = right = steps = 0
        for task in tasks:
            tokens, reply, next_step = list(task["prompt"]), task["reply"], 0
            proposer = NgramProposer(tokens)
            for index, token in enumerate(reply):
                draft = proposer.propose(0, FIXED_DRAFT) if proposer.acceptance_probabilities(0, 1) else []
                kept = next((n for n, each in enumerate(draft) if [each] != reply[index + n :][:1]), len(draft))
                right += kept > 0
                if index == next_step:
                    steps, next_step = steps + 1, index + kept + 1
                tokens.append(token)
            total += len(reply)
        print(f"{kind:24}{total:8,}{right / total:18.0%}{total / steps:32.2f}")


def step_milliseconds(runner, sampling, context, tokens, runs):
    """Times one step from launch to results, with nothing else in flight."""
    pages = range(pages_for(context + tokens))
    runner.grow_cache(len(pages))
    recurrent = any(layer.recurrent for layer in runner.decoder.layers)
    runner.grow_cache(tokens + 1, recurrent=True)
    times = []
    for run in range(runs + 2):
        span = Span(
            0,
            context,
            [0] * tokens,
            pages,
            len(pages) * bool(run),
            SamplingParams(sampling, 0),
            state_slots={context + slot: slot for slot in range(tokens + 1)} if recurrent else {},
            num_draft_tokens=tokens - 1,
        )
        started = time.perf_counter()
        runner.launch(Step([span]))
        runner.collect()
        times.append(time.perf_counter() - started)
    return 1000 * statistics.median(times[2:])


class Replay:
    """Replaces the tokens that an engine's runner samples with recorded ones."""

    def __init__(self, engine):
        self._engine, self._launch, self._collect = engine, engine.runner.launch, engine.runner.collect
        engine.runner.launch, engine.runner.collect = self.launch, self.collect
        self._positions = deque()

    def launch(self, step):
        spans = [span for each in (step, *step.extra_steps) for span in each.spans]
        self._positions.append([position for span in spans for position in span.sample_positions])
        self._launch(step)

    def collect(self):
        self._collect()
        return [SampledToken(self._tokens[position]) for position in self._positions.popleft()]

    def speed(self, tasks, sampling, context):
        """Tokens a second after the first of each reply."""
        count = seconds = 0
        for task in tasks:
            prompt, times = random.Random(0).choices(range(1000), k=context) + task["prompt"], []
            self._tokens = prompt + task["reply"]
            note_time = lambda _, times=times: times.append(time.perf_counter())  # noqa: E731
            reply = generate(self._engine, prompt, len(task["reply"]), note_time, sampling=sampling)
            assert reply.tokens == task["reply"]
            count, seconds = count + len(times) - 1, seconds + times[-1] - times[0]
        return count / seconds


def speed(model, replies, sampling, contexts, runs):
    speeds = {}
    for drafts in (False, True):
        with loaded(model, checked_shaders=False, drafts=drafts) as engine:
            if drafts:
                print(f"{engine.adapter.name}: ms for a step of {', '.join(map(str, (1, *STEP_SIZES)))} tokens")
                for context in contexts:
                    sizes = (1, *STEP_SIZES)
                    times = [step_milliseconds(engine.runner, sampling, context + 128, size, runs) for size in sizes]
                    print(f"after {context + 128:<8,}" + "".join(f"{each:8.2f}" for each in times))
            replay = Replay(engine)
            for context in contexts:
                replay.speed(next(iter(replies.values()))[:1], sampling, context)  # to compile and time steps
                for kind, tasks in replies.items():
                    speeds.setdefault((kind, context), []).append(replay.speed(tasks, sampling, context))
    print(f"\n{'tokens a second':24}{'context':>8}{'plain':>10}{'drafts':>10}")
    for (kind, context), (plain, drafted) in speeds.items():
        print(f"{kind:24}{context:8,}{plain:10,.1f}{drafted:10,.1f}{drafted / plain:8.2f}x")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("command", choices=["record", "acceptance", "speed"])
    parser.add_argument("model", type=Path, nargs="?")
    parser.add_argument("replies", type=Path)
    parser.add_argument("--contexts", type=int, nargs="+", default=[0, 8192], help="random tokens before each prompt")
    parser.add_argument("--runs", type=int, default=15, help="of each timed step")
    parser.add_argument("--penalties", action="store_true", help="sample with all three penalties")
    options = parser.parse_args()
    if options.command == "record":
        from draft_tasks import record

        options.replies.write_text(json.dumps(record(options.model)))
    elif options.command == "acceptance":
        acceptance(json.loads(options.replies.read_text()))
    else:
        sampling = PENALISED if options.penalties else SAMPLED
        speed(options.model, json.loads(options.replies.read_text()), sampling, options.contexts, options.runs)


if __name__ == "__main__":
    main()
