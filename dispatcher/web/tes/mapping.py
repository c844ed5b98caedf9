"""Turns a task into a job, by its own fields, its backend parameters and the config's rules."""

import math
import re
from collections.abc import Container, Mapping
from functools import reduce
from typing import Any

from dispatcher.config.tes import JobKeys, TesSection, given
from dispatcher.documents.validate import Invalid, validate
from dispatcher.model.fields import canonical_key
from dispatcher.model.job_parts import deep_merged
from dispatcher.model.spec import STEP_LABEL, JobSpec
from dispatcher.model.tasks import TaskRecord
from dispatcher.model.units import MiB, quote
from dispatcher.web.tes import files
from dispatcher.web.tes.step_names import step_of
from dispatcher.web.tes.task import Executor, Resources, Task

_SAME_NAME_KEYS = """app priority spot retries max_runtime reuse expected_runtime deadline optimize
    right_size"""
PARAMETERS = {
    "gpus": "resources.gpu.count",
    "gpu_memory": "resources.gpu.memory",
    "gpu_models": "resources.gpu.models",
    "gpu_stack": "resources.gpu.stack",
    "gpu_cuda": "resources.gpu.cuda",
    "gpu_driver_version": "resources.gpu.driver_version",
    "gpu_capability": "resources.gpu.capability",
    "gpu_targets": "resources.gpu.targets",
    "arch": "resources.arch",
    "pools": "requires.pools",
    **{key: key for key in _SAME_NAME_KEYS.split()},
}
"""The supported backend parameters, each with the job key that it sets."""

_LISTS = "gpu_models", "gpu_targets", "pools"
_MAX_LABELS = 64
_NO_FILE = None, "", "/dev/null", "/dev/stdin", "/dev/stdout", "/dev/stderr"
_TES_FIELD_NAMES = {"steps": "executors", "scratch": "volumes"}


def job_for(
    task: Task, user: str, section: TesSection, right_sized_apps: Container[str] = ()
) -> tuple[JobSpec, TaskRecord]:
    """Return the job spec for a task, and the record from which the task is shown again.

    The task overrides the matching rules' `defaults`, and their `set` overrides the task. Raises
    `Invalid`, with TES's field names.
    """
    task, warnings = _without_unsupported(task)
    images = [executor.image for executor in task.executors]
    rules = [r for r in section.rules if r.match.holds(task.name, images, task.tags, user)]
    # Nextflow's own executors leave an image's entrypoint in place, and images rely on that.
    layers: list[dict[str, Any]] = [{"keep_entrypoint": True}] if task.from_nextflow else []
    layers += [given(rule.defaults) for rule in rules]
    layers += [_requested(task.resources), _parameters(task.resources.backend_parameters)]
    forced: dict[str, Any] = reduce(deep_merged, (given(rule.set) for rule in rules), {})
    layers += [given(rule.set) for rule in rules]
    job: dict[str, Any] = reduce(deep_merged, layers, {})
    if job.get("right_size", job.get("app") in right_sized_apps) and (step := step_of(task.name)):
        job["labels"] = {STEP_LABEL: step, **job.get("labels", {})}
    job |= {
        "name": task.name[:256] or None,
        "labels": _labels(task.tags, job.get("labels", {}), forced.get("labels", {})) or None,
        # The first executor's image is the job's, which a variant or a pool's build may replace.
        "image": images[0],
        "steps": [_step(each, images[0], forced.get("env", {})) for each in task.executors],
        "scratch": task.volumes or None,
        "writable": files.writable_of(task, job.get("volumes", {}).values()) or None,
        "inputs": files.inputs_of(task) or None,
        "outputs": files.outputs_of(task) or None,
    }
    if code_file := files.cromwell_exit_code_file(task):
        job["steps"][-1]["exit_code_file"] = code_file
    gpu_idle_timeout = job.pop("gpu_idle_timeout", None)
    try:
        spec = validate(JobSpec, job)
        if gpu_idle_timeout and spec.may_have_gpu:  # One rule may cover a whole pipeline.
            spec = validate(JobSpec, job | {"gpu_idle_timeout": gpu_idle_timeout})
    except Invalid as error:
        first = re.sub(r"^\w+", lambda key: _TES_FIELD_NAMES.get(key[0], key[0]), error.mistakes[0])
        raise Invalid(first) from None
    return spec, TaskRecord(
        task.name, task.tags, warnings, task.model_dump_json(exclude_unset=True)
    )


def _without_unsupported(task: Task) -> tuple[Task, list[str]]:
    """Return the task without its unknown backend parameters, and warnings of what has no effect.

    TES forbids storing an unknown backend parameter, and asks for a warning.
    """
    resources = task.resources
    warnings = []
    known = {
        k: v for k, v in resources.backend_parameters.items() if canonical_key(k) in PARAMETERS
    }
    for key in resources.backend_parameters:
        if key in known:
            continue
        if resources.backend_parameters_strict:
            advice = f"use one of {', '.join(PARAMETERS)}"
            raise Invalid(f"resources.backend_parameters: {quote(key)} is not known; {advice}")
        warnings.append(f"The backend parameter {quote(key)} is not known, and has no effect.")
    if warnings:
        kept = resources.model_copy(update={"backend_parameters": known})
        task = task.model_copy(update={"resources": kept})
    if resources.zones:
        warnings.append("resources.zones has no effect; the backend parameter pools chooses pools.")
    return task, warnings


def _requested(resources: Resources) -> dict[str, Any]:
    """Return the job keys for a task's resources.

    Workflow engines mean binary gigabytes, and send a zero for what they do not know.
    """
    sizes = {"memory": resources.ram_gb, "disk": resources.disk_gb}
    amounts: dict[str, Any] = {key: math.ceil(gb * 1024) * MiB for key, gb in sizes.items() if gb}
    if resources.cpu_cores:
        amounts["cpus"] = resources.cpu_cores
    requested: dict[str, Any] = {"resources": amounts} if amounts else {}
    if resources.preemptible is not None:
        requested["spot"] = "prefer" if resources.preemptible else "never"
    return requested


def _parameters(parameters: Mapping[str, str]) -> dict[str, Any]:
    """Return the job keys that the backend parameters set."""
    keys: dict[str, Any] = {}
    for given_name, text in parameters.items():
        if not text:
            continue
        name = canonical_key(given_name)
        value: Any = [word.strip() for word in text.split(",")] if name in _LISTS else text
        for key in reversed(PARAMETERS[name].split(".")):
            value = {key: value}
        try:
            keys = deep_merged(keys, given(validate(JobKeys, value)))
        except Invalid as error:
            why = error.mistakes[0].partition(": ")[2]
            raise Invalid(f"resources.backend_parameters.{name}: {why}") from None
    return keys


def _labels(
    tags: Mapping[str, str], rule_labels: Mapping[str, str], forced: Container[str]
) -> dict[str, str]:
    """Return the rules' labels, plus as many of the task's tags as are valid labels and fit."""
    labels = dict(rule_labels)
    for key, value in tags.items():
        if (
            key not in forced
            and (key in labels or len(labels) < _MAX_LABELS)
            and len(value) <= 256
            and re.fullmatch(r"[^\s=,]{1,128}", key)
        ):
            labels[key] = value
    return labels


def _step(executor: Executor, job_image: str, forced_env: Container[str]) -> dict[str, Any]:
    # A variable that a rule sets is in the job's env, which the step's own would override.
    env = {name: value for name, value in executor.env.items() if name not in forced_env}
    step = {key: value for key, value in (dict(executor) | {"env": env}).items() if value}
    for stream in ("stdin", "stdout", "stderr"):
        if step.get(stream) in _NO_FILE:
            step.pop(stream, None)
    if executor.image == job_image:
        del step["image"]
    return step
