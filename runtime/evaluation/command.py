"""The flags of `eval`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from minicpm_runtime.errors import ConfigError
from minicpm_runtime.runtime.daemon_commands import AdapterFlag, JsonFlag, MemoryFlag


def evaluate(
    config: Annotated[Path, Option(help="A TOML file with a capability_router route.")],
    route: Annotated[str | None, Option(help="The route's id, if the file has more than one.")] = None,
    tasks: Annotated[Path | None, Option(help="A JSON Lines file of tasks, in place of the shipped ones.")] = None,
    limit: Annotated[int | None, Option(min=1, help="Run only this many, spread evenly over the file.")] = None,
    send_tasks_to_cloud: Annotated[
        bool, Option("--send-tasks-to-cloud", help="Let the cloud-only side see your tasks, whatever the policy.")
    ] = False,
    reasoning_tokens: Annotated[int, Option(min=0, help="Room to think, added to each task's max_tokens.")] = 3000,
    adapter: AdapterFlag = None,
    gpu_memory_mb: MemoryFlag = None,
    as_json: JsonFlag = False,
) -> None:
    """Compare a route with its strong model alone. Exits with 1 on a policy violation."""
    import asyncio
    import signal

    import msgspec

    from minicpm_runtime.runtime.evaluation.report import Pair, table
    from minicpm_runtime.runtime.evaluation.run import Evaluation, choose_route
    from minicpm_runtime.runtime.evaluation.tasks import SHIPPED, read_tasks
    from minicpm_runtime.runtime.logs import configure_logs
    from minicpm_runtime.runtime.plan import Wishes, make_plan, obtain_models

    def show(pair: Pair) -> None:
        routed, cloud = ("pass" if attempt.passed else "FAIL" for attempt in (pair.routed, pair.cloud_only))
        print(f"{pair.id!r}: route {routed} ({pair.routed.model}), cloud only {cloud}", file=sys.stderr)

    configure_logs("eval")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    every = read_tasks(tasks or SHIPPED)
    count = min(limit or len(every), len(every))
    plan = make_plan(Wishes(config, adapter=adapter, gpu_memory_mb=gpu_memory_mb))
    chosen = choose_route(plan.config, route)
    if tasks and chosen.policy != "cloud_allowed" and not send_tasks_to_cloud:
        raise ConfigError(
            f"{chosen.id} is {chosen.policy}, but the cloud-only side sends each task to the cloud as it is. "
            f"If {tasks} may leave this machine, add --send-tasks-to-cloud."
        )
    obtain_models(plan)
    spread = [every[index * len(every) // count] for index in range(count)]
    for task in spread:
        task.max_tokens += reasoning_tokens
    report = asyncio.run(Evaluation(plan, chosen).run(spread, show))
    print(msgspec.json.encode(report).decode() if as_json else table(report))
    raise Exit(1 if report.routed.violations else 0)
