"""The command `eval`."""

import sys
from pathlib import Path

from click import IntRange, command, option

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.runtime.commands.flags import NAME, PATH, POSITIVE, adapter_flag, json_flag, memory_flag


@command("eval")
@option("--config", type=PATH, required=True, help="A TOML file with a capability_router route.")
@option("--route", type=NAME, help="The route's id, if the file has more than one.")
@option("--tasks", type=PATH, help="A JSON Lines file of tasks, in place of the built-in ones.")
@option("--limit", type=POSITIVE, help="Run only this many, spread evenly over the file.")
@option("--send-tasks-to-cloud", is_flag=True, help="Let the cloud-only side see your tasks, whatever the policy.")
@option("--reasoning-tokens", type=IntRange(min=0), default=3000, help="Room to think, added to each max_tokens.")
@adapter_flag
@memory_flag
@json_flag
def evaluate(
    config: Path,
    route: str | None,
    tasks: Path | None,
    limit: int | None,
    send_tasks_to_cloud: bool,
    reasoning_tokens: int,
    adapter: str | None,
    gpu_memory_mb: int | None,
    as_json: bool,
) -> None:
    """Compare a route with its strong model alone. Exits with 1 on a policy violation."""
    import asyncio
    import signal

    import msgspec

    from minicpm_runtime.core.logs import configure_logs
    from minicpm_runtime.runtime.evaluation.report import TaskResult, table
    from minicpm_runtime.runtime.evaluation.run import Evaluation, choose_route
    from minicpm_runtime.runtime.evaluation.tasks import BUILT_IN_TASKS, read_tasks
    from minicpm_runtime.runtime.plan import Overrides, make_plan, obtain_models

    def show(pair: TaskResult) -> None:
        routed, cloud = ("pass" if attempt.passed else "FAIL" for attempt in (pair.routed, pair.cloud_only))
        print(f"{pair.id!r}: route {routed} ({pair.routed.model}), cloud only {cloud}", file=sys.stderr)

    configure_logs("eval")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    all_tasks = read_tasks(tasks or BUILT_IN_TASKS)
    count = min(limit or len(all_tasks), len(all_tasks))
    plan = make_plan(Overrides(config, adapter=adapter, gpu_memory_mb=gpu_memory_mb))
    chosen = choose_route(plan.config, route)
    if tasks and chosen.policy != "cloud_allowed" and not send_tasks_to_cloud:
        raise ConfigError(
            f"{chosen.id} is {chosen.policy}, but the cloud-only side sends each task to the cloud as it is. "
            f"If {tasks} may leave this machine, add --send-tasks-to-cloud."
        )
    obtain_models(plan)
    sample = [all_tasks[index * len(all_tasks) // count] for index in range(count)]
    for task in sample:
        task.max_tokens += reasoning_tokens
    report = asyncio.run(Evaluation(plan, chosen).run(sample, show))
    print(msgspec.json.encode(report).decode() if as_json else table(report))
    sys.exit(1 if report.routed.violations else 0)
