"""Turns a job into the attempt spec that its worker runs.

The spec holds no secret and no credential for data: the worker requests those by RPC.
"""

from typing import cast

from dispatcher.agent import spec as agent_spec
from dispatcher.config.data import DataSettings
from dispatcher.config.permissions import Permissions
from dispatcher.core.effects import StartAttempt
from dispatcher.data.contract import AFTER_PINNING, DataError
from dispatcher.data.digests import sources_of
from dispatcher.fleet import rank_specs
from dispatcher.model.data import bare
from dispatcher.model.interactive import TERMINAL_IDLE_TIMEOUT
from dispatcher.model.rules import PoolRules, Rules
from dispatcher.model.spec import JobSpec
from dispatcher.model.steps import Step
from dispatcher.model.units import MILLICPUS
from dispatcher.model.urls import ImageName, cache_key_of
from dispatcher.store.work import Work

_HOME = "/home/dispatcher"


def attempt_spec_for(
    start: StartAttempt, work: Work, pool: PoolRules, settings: DataSettings, rules: Rules
) -> agent_spec.AttemptSpec:
    """Return the attempt spec for a `StartAttempt` command.

    Raises `DataError` if the config no longer provides or allows what the job needs.
    """
    build = pool.apps.get(work.spec.app or "")
    if work.pin and work.pin.key and work.pin.versions.builds.get(pool.name) != build:
        raise DataError(f"The build of its app in pool {pool.name} changed {AFTER_PINNING}")
    permissions = Permissions(settings, rules, work.user)
    if denial := permissions.denial(work.spec):
        raise DataError(f"It lacks a grant: {denial}.")
    spec = work.spec.variant_spec(start.variant, build)
    if not spec.has_image and work.user not in pool.allow_processes:
        denial = f"pools.{pool.name}.allow_processes does not name {work.user}"
        raise DataError(f"The config has changed: it has no image, and {denial}.")
    need = spec.resources.gpu.need() if start.gpus else None
    env = {"DISPATCHER_ATTEMPT": str(start.number)}
    if not spec.reuse:
        env["DISPATCHER_JOB_ID"] = work.job
        env["DISPATCHER_SUBMISSION_ID"] = work.submission
    mounts = [bare(path) for path in spec.scratch]
    defaults = {}
    ids = permissions.ids_on_volumes if spec.volumes and spec.has_image else None
    terminal = cast(agent_spec.Terminal, spec.terminal.model_dump()) if spec.terminal else None
    if ids:  # The image has no such user, and its HOME belongs to a different one.
        mounts.append(_HOME)
        defaults = {"HOME": _HOME, "USER": work.user, "LOGNAME": work.user}
    if terminal:
        defaults["TERM"] = terminal["name"]
    # A pool's own build is the operator's choice, and so needs no grant.
    images = {image: _image(image, work, settings) for image in spec.images()}
    build_image = build.image if build else None
    for name in images.keys() - {build_image}:
        images[name]["closed_registries"] = permissions.closed_registries
    gpu_idle_timeout, gpu_idle_pool = _gpu_idle_limit(spec, pool) if start.gpus else (None, None)
    return {
        "container": start.container,
        "variant": start.variant,
        "steps": [
            _step(
                step,
                spec.keep_entrypoint,
                rank_specs.variables(start, spec, defaults | step.env | env),
            )
            for step in spec.programs()
        ],
        "itemised": bool(spec.steps),
        "mounts": mounts,
        "data": _data(start, work, pool) if spec.has_data else None,
        "images": images,
        "setup": _setup(start, work, spec, rules),
        "cache_size": pool.cache_size,
        "engine": start.engine,
        "user": {"uid": ids[0], "gid": ids[1]} if ids else None,
        "cpus": min(spec.resources.cpus, start.millicpus / MILLICPUS),
        "memory": start.memory,
        "disk": start.disk,
        "gpus": list(start.gpus),
        "gpu_stack": need.stack if need else "cuda",
        "max_runtime": start.max_runtime,
        "stop_grace": spec.grace,
        "tolerate_oom": spec.tolerate_oom,
        "log_size": start.log_size,
        "stdin": spec.stdin,
        "terminal": terminal,
        "idle_timeout": spec.idle_timeout or (TERMINAL_IDLE_TIMEOUT if terminal else None),
        "gpu_idle_timeout": gpu_idle_timeout,
        "gpu_idle_pool": gpu_idle_pool,
        "gang": rank_specs.gang_of(start),
    }


def _gpu_idle_limit(spec: JobSpec, pool: PoolRules) -> tuple[float | None, str | None]:
    """Return the shorter of the two `gpu_idle_timeout`s, and the pool's name if it is its."""
    own, bound = spec.gpu_idle_timeout, pool.gpu_idle_timeout
    if bound and not (own and own < bound):
        return bound, pool.name
    return own, None


def _step(step: Step, keep_entrypoint: bool, env: dict[str, str]) -> agent_spec.Step:
    return {
        "image": step.image,
        "argv": list(step.command),
        "keep_entrypoint": keep_entrypoint,
        "env": env,
        "workdir": step.workdir,
        "stdin": step.stdin,
        "stdout": step.stdout,
        "stderr": step.stderr,
        "exit_code_file": step.exit_code_file,
        "ignore_failure": step.ignore_error,
    }


def _setup(start: StartAttempt, work: Work, spec: JobSpec, rules: Rules) -> agent_spec.Setup | None:
    if not (spec.setup and spec.image):
        return None
    timeout, limited_by = spec.setup.timeout, "setup.timeout"
    # A budget holds back only the cost of max_runtime.
    if rules.user(work.user).budget and start.max_runtime and start.max_runtime < timeout:
        timeout, limited_by = start.max_runtime, "max_runtime"
    return {
        "image": spec.image,
        "run": spec.setup.run,
        "files": [bare(path) for path in spec.setup.files],
        "env": spec.env,
        "timeout": timeout,
        "limited_by": limited_by,
        "user": work.user,
        "mark": spec.setup.cache_key(work.user, work.spec.variant_spec(start.variant).image or ""),
    }


def volumes_of(pool: PoolRules) -> list[agent_spec.Volume]:
    """Return all of the pool's volumes, so that a worker can report which ones it lacks."""
    return [
        {"source": volume.path, "target": name, "read_only": volume.read_only}
        for name, volume in pool.volumes.items()
    ]


def _image(reference: str, work: Work, settings: DataSettings) -> agent_spec.Image:
    digest = work.pin.versions.images.get(reference) if work.pin else None
    return {
        "mark": cache_key_of(reference),
        "sources": sources_of(reference, digest, settings),
        "floating": not (digest or ImageName.parse(reference).pinned),
        "closed_registries": [],
    }


def _data(start: StartAttempt, work: Work, pool: PoolRules) -> agent_spec.Data:
    spec = work.spec
    checkpoint = spec.checkpoint
    may_resume = start.number > 1 or bool(work.resume_from)
    return {
        "inputs": [
            {
                "path": bare(i.path),
                "name": i.name_in_directory,
                "content": i.content,
                "url": i.source,
                "mark": cache_key_of(source) if (source := i.url or i.upload) else None,
                "is_upload": bool(i.upload),
            }
            for i in spec.all_inputs
        ],
        "outputs": [
            {
                "path": bare(output.path),
                "directory": output.path.endswith("/"),
                "optional": output.optional or spec.is_attended,
                # A shell exits with its last command's code, which must not cost its outputs.
                "always": output.when == "always" or spec.terminal is not None,
                "make_directory": output.make_directory,
                "syntax": output.syntax,
                "is_for_peer": not output.is_from(start.gang.rank if start.gang else 0),
            }
            for output in spec.outputs
        ],
        "writable": [bare(path) for path in spec.writable],
        "volumes": [_volume(name, work, pool) for name in spec.volumes],
        "secrets": [
            {"name": s.name, "env": s.env, "path": s.path and bare(s.path)} for s in spec.secrets
        ],
        "checkpoint": {
            "path": bare(checkpoint.path),
            "every": checkpoint.every,
            "restore": may_resume,
        }
        if checkpoint
        else None,
        "aws_role": spec.aws_role is not None,
    }


def _volume(name: str, work: Work, pool: PoolRules) -> agent_spec.Volume:
    if (volume := pool.volumes.get(name)) is None:
        raise DataError(f"Pool {pool.name} no longer has volume {name}.")
    if not volume.admits(work.user):
        raise DataError(f"Volume {name} of pool {pool.name} no longer names {work.user}.")
    pinned = work.pin.versions.volumes.get(name) if work.pin else None
    if pinned not in (None, volume.version):
        raise DataError(f"Volume {name} changed from version {pinned} {AFTER_PINNING}")
    target = bare(work.spec.volumes[name])
    return {"source": volume.path, "target": target, "read_only": volume.read_only}
