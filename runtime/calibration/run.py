"""Calibrates a route's local model: runs the tasks, fits the rule, stores it and measures it."""

import asyncio
from collections.abc import Callable

from msgspec.structs import replace
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeRemainingColumn

from minicpm_runtime.core.errors import ConfigError
from minicpm_runtime.gateway.config.file import Config
from minicpm_runtime.gateway.strategies.deferral_rule import write_rule
from minicpm_runtime.gateway.strategies.local_first.route import LocalFirstRoute
from minicpm_runtime.runtime.calibration.fit import fit_rule
from minicpm_runtime.runtime.calibration.report import CalibrationReport, measure_rule
from minicpm_runtime.runtime.calibration.trials import Trial, TrialRunner, running_model
from minicpm_runtime.runtime.evaluation.tasks import Task
from minicpm_runtime.runtime.plan import Plan, obtain_models


def choose_route(config: Config, wanted: str | None) -> LocalFirstRoute:
    """Returns the named route, or else the first that can hand work to the cloud, beginning with the default."""
    routes = {str(route.id): route for route in config.routes_default_first if isinstance(route, LocalFirstRoute)}
    if not routes:
        raise ConfigError("calibrate needs a route of type capability_router; `minicpm-runtime init` writes one")
    if wanted and wanted not in routes:
        raise ConfigError(f"No capability_router has the id {wanted!r}; these do: {', '.join(routes)}")
    route = routes[wanted] if wanted else min(routes.values(), key=lambda each: each.cloud_target is None)
    if not config.targets[route.text_target].local:
        raise ConfigError(
            f'The text_target of {route.id} is not on llm_client = "runtime", so it has no file to store a rule for. '
            "The route goes by its classifier."
        )
    return route


def calibrate_route(
    plan: Plan, route: LocalFirstRoute, fitting: list[Task], held_out: list[Task], max_loss_points: float
) -> CalibrationReport:
    model = plan.config.targets[route.text_target].id
    workers = {name: each for name, each in plan.workers.items() if each.model == model and each.role == "text"}
    if not workers:
        raise ConfigError(f"The text_target of {route.id}, {model}, is not a text model; only those are calibrated")
    # Nothing that is started knows of the cloud.
    local_plan = replace(plan, config_text="", text_model=model, vision_model=None, workers=workers)
    obtain_models(local_plan)

    async def run(tasks: list[Task], on_trial: Callable[[], None]) -> tuple[list[Trial], str]:
        async with running_model(local_plan) as (target, digest):
            return await TrialRunner(plan.config, route, target).run(tasks, on_trial), digest

    columns = "{task.description}", BarColumn(), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), redirect_stdout=False) as progress:
        bar = progress.add_task(f"Running tasks on {model}", total=len(fitting) + len(held_out))
        trials, digest = asyncio.run(run(fitting + held_out, lambda: progress.advance(bar)))
    rule = fit_rule(trials[: len(fitting)], max_loss_points / 100)
    path = write_rule(digest, model, max_loss_points, rule)
    return measure_rule(
        rule,
        trials[len(fitting) :],
        model=model,
        rule_file=str(path),
        max_loss_points=max_loss_points,
        fitting_tasks=len(fitting),
    )
