"""The command `calibrate`."""

import math
from pathlib import Path

from click import FloatRange, command, echo, option

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.runtime.commands.flags import NAME, adapter_flag, config_flag, json_flag, memory_flag
from minicpm_runtime.runtime.evaluation.command import limit_flag, reasoning_flag, tasks_flag

MIN_TASKS = 10


@command
@config_flag
@option("--route", type=NAME, help="A capability_router's id. Left out, the first that can reach the cloud.")
@tasks_flag
@option("--max-loss", type=FloatRange(0, 100), default=5, metavar="POINTS", help="Wrong local answers in 100 tasks.")
@limit_flag
@reasoning_flag
@adapter_flag
@memory_flag
@json_flag
def calibrate(
    config: Path | None,
    route: str | None,
    tasks: Path | None,
    max_loss: float,
    limit: int | None,
    reasoning_tokens: int,
    adapter: str | None,
    gpu_memory_mb: int | None,
    as_json: bool,
) -> None:
    """Fit and store the rule by which a local reply is kept. Makes no cloud call."""
    import signal

    import msgspec

    from minicpm_runtime.core.logs import configure_logs
    from minicpm_runtime.runtime.calibration.report import table
    from minicpm_runtime.runtime.calibration.run import calibrate_route, choose_route
    from minicpm_runtime.runtime.evaluation.tasks import BUILT_IN_TASKS, read_tasks, sample_tasks, split_tasks
    from minicpm_runtime.runtime.plan import Overrides, make_plan

    configure_logs("calibrate")
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    if math.isnan(max_loss):
        raise ConfigError("--max-loss must be a number from 0 to 100")
    all_tasks = read_tasks(tasks or BUILT_IN_TASKS)
    count = min(limit or len(all_tasks), len(all_tasks))
    if count < MIN_TASKS:
        raise ConfigError(f"{count} tasks are too few to fit a rule to; give at least {MIN_TASKS}, and better 300")
    plan = make_plan(Overrides(config, adapter=adapter, gpu_memory_mb=gpu_memory_mb))
    chosen = choose_route(plan.config, route)
    fitting, held_out = split_tasks(all_tasks)
    fitting = sample_tasks(fitting, count - count // 2, reasoning_tokens)
    held_out = sample_tasks(held_out, count // 2, reasoning_tokens)
    report = calibrate_route(plan, chosen, fitting, held_out, max_loss)
    echo(msgspec.json.encode(report).decode() if as_json else table(report))
    if not (chosen.cloud_target and chosen.use_calibration):
        echo(f"{chosen.id} does not use the rule, since it is local_only or sets use_calibration = false.", err=True)
