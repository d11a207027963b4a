"""The command `eval`."""

import sys
from pathlib import Path

from click import IntRange, command, option

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.runtime.commands.flags import NAME, PATH, POSITIVE, adapter_flag, json_flag, memory_flag

tasks_flag = option("--tasks", type=PATH, help="A JSON Lines file of tasks, in place of the built-in ones.")
limit_flag = option("--limit", type=POSITIVE, help="Run only this many, spread evenly over the file.")
reasoning_flag = option(
    "--reasoning-tokens", type=IntRange(min=0), default=3000, help="Room to think, added to each max_tokens."
)


@command("eval")
@option("--config", type=PATH, required=True, help="A TOML file with a capability_router route.")
@option("--route", type=NAME, help="The route's id, if the file has more than one.")
@tasks_flag
@option("--held-out", is_flag=True, help="Run only the half of the tasks that `calibrate` does not fit to.")
@limit_flag
@option("--send-tasks-to-cloud", is_flag=True, help="Let the cloud-only side see your tasks, whatever the policy.")
@reasoning_flag
@adapter_flag
@memory_flag
@json_flag
def evaluate(
    config: Path,
    route: str | None,
    tasks: Path | None,
    held_out: bool,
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
    from minicpm_runtime.runtime.evaluation.tasks import BUILT_IN_TASKS, read_tasks, sample_tasks, split_tasks
    from minicpm_runtime.runtime.plan import Overrides, make_plan, obtain_models

    def show(pair: TaskResult) -> None:
        routed, cloud = ("pass" if attempt.passed else "FAIL" for attempt in (pair.routed, pair.cloud_only))
        print(f"{pair.id!r}: route {routed} ({pair.routed.model}), cloud only {cloud}", file=sys.stderr)

    configure_logs("eval")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    all_tasks = read_tasks(tasks or BUILT_IN_TASKS)
    sample = sample_tasks(split_tasks(all_tasks)[1] if held_out else all_tasks, limit, reasoning_tokens)
    if not sample:
        raise ConfigError(f"{tasks} has only one task, so none is held out")
    plan = make_plan(Overrides(config, adapter=adapter, gpu_memory_mb=gpu_memory_mb))
    chosen = choose_route(plan.config, route)
    if tasks and chosen.policy != "cloud_allowed" and not send_tasks_to_cloud:
        raise ConfigError(
            f"{chosen.id} is {chosen.policy}, but the cloud-only side sends each task to the cloud as it is. "
            f"If {tasks} may leave this machine, add --send-tasks-to-cloud."
        )
    obtain_models(plan)
    report = asyncio.run(Evaluation(plan, chosen).run(sample, show))
    print(msgspec.json.encode(report).decode() if as_json else table(report))
    sys.exit(1 if report.routed.violations else 0)
