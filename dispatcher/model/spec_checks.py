"""The checks of a job spec that span several of its keys."""

from dispatcher.model import arrays, data, interactive
from dispatcher.model.job_parts import JobParts
from dispatcher.model.steps import Step
from dispatcher.model.units import MiB

MAX_COMMAND_BYTES = MiB
"""The limit on a command and its environment together: half of Linux's default for a process."""

MAX_CONTENT_BYTES = MiB
"""The limit on all of a job's inline inputs together."""

MAX_ARGUMENT_BYTES = 127 * 1024
"""The limit on one argument. Linux refuses 128 KiB, and the engine's option adds a little."""


def check(spec: JobParts) -> None:
    """Raise `ValueError`, with a message for the user, unless the keys agree."""
    if spec.replicas and spec.replicas.count > 1 and (spec.checkpoint or not spec.outputs):
        raise ValueError("replicas are compared by their outputs; give some, and no checkpoint")
    interactive.check_keys(spec)
    if spec.nodes > 1:
        _check_gang(spec)
    for output in spec.outputs:
        if output.rank != "all" and output.rank >= spec.nodes:
            raise ValueError(
                f"the output {output.path} is from rank {output.rank}, but with nodes: "
                f"{spec.nodes} the last rank is {spec.nodes - 1}"
            )
    if spec.gpu_idle_timeout and not spec.may_have_gpu:
        raise ValueError(
            "gpu_idle_timeout is for a job with a GPU; ask for one in resources, or remove it"
        )
    if len({variant.name for variant in spec.variants}) < len(spec.variants):
        raise ValueError("two variants have one name; give each its own")
    for name, variant_spec in spec.variant_specs().items():
        try:
            _check_runnable(variant_spec)
        except ValueError as error:
            raise ValueError(f"variant {name}: {error}" if spec.variants else error) from None


def _check_gang(spec: JobParts) -> None:
    for key in ("replicas", "interruptible", "right_size", "stdin", "terminal", "idle_timeout"):
        if getattr(spec, key):
            raise ValueError(f"{key} is for jobs on one node; remove it, or nodes")


def _check_runnable(spec: JobParts) -> None:
    words = _words_of_steps(spec) if spec.steps else _words_of(spec, spec)
    if spec.setup:
        words += (spec.setup.run, *spec.setup.files)
    sizes = [len(word.encode()) for word in words]
    if spec.array:
        longest = arrays.longest_values(spec.array, (*words, spec.name or ""))
        sizes = [arrays.filled_size(word, longest) for word in words]
        if arrays.filled_size(spec.name or "", longest) > 256:
            raise ValueError("name is over 256 bytes once it is filled in; shorten it")
    if sum(sizes) > MAX_COMMAND_BYTES or max(sizes, default=0) > MAX_ARGUMENT_BYTES:
        raise ValueError(
            "command and env may hold 1 MiB together, and 127 KiB in any one value; "
            "put long text in the image"
        )
    if spec.setup and spec.image not in spec.images():
        raise ValueError(
            "setup installs on top of the job's own image, which its command or a step must "
            "run; give the job an image, or install as part of its command"
        )
    if spec.has_data:
        _check_data(spec)


def _words_of(spec: JobParts, program: Step | JobParts) -> tuple[str, ...]:
    if not program.command and not program.image:
        raise ValueError("command is required without an image; add command: [PROGRAM, ...]")
    if program.command and not program.command[0] and not spec.keep_entrypoint:
        raise ValueError("command starts with an empty word; start it with a program")
    return *program.command, *program.env, *program.env.values()


def _words_of_steps(spec: JobParts) -> tuple[str, ...]:
    if spec.command:
        raise ValueError("has both command and steps; make the command one of the steps")
    if len({bool(step.image or spec.image) for step in spec.steps}) > 1:
        raise ValueError("only some steps have an image; give the job one for the others")
    return tuple(word for step in spec.programs() for word in _words_of(spec, step))


def _check_data(spec: JobParts) -> None:
    if sum(len((each.content or "").encode()) for each in spec.inputs) > MAX_CONTENT_BYTES:
        raise ValueError("inputs may hold 1 MiB of content together; give larger ones a url")
    placed = [each.path for each in spec.inputs] + [s.path for s in spec.secrets if s.path]
    placed += spec.volumes.values()
    if spec.checkpoint:
        placed.append(spec.checkpoint.path)
    kept = [each.path for each in spec.outputs]
    data.check_layout(placed, kept, spec.volumes.values(), spec.workdir)
    named = placed + kept + [path for step in spec.steps for path in step.files]
    if (spec.scratch or spec.writable) and not spec.has_image:
        raise ValueError("scratch and writable are for jobs with an image; remove them")
    if not spec.has_image and (outside := [p for p in named if p.startswith("/")]):
        raise ValueError(f"{outside[0]} must be a relative path, since the job has no image")
    variables = [*set(spec.env).union(*(step.env for step in spec.steps))]
    variables += [each.env for each in spec.secrets if each.env]
    if len(set(variables)) < len(variables):
        raise ValueError("a secret's env is set twice; give it a variable of its own")
    if spec.project and not spec.has_image and any(step.workdir for step in spec.programs()):
        raise ValueError("a project is the workdir of a job without an image; remove workdir")
    for place, _ in spec.places():
        if place.scheme == "kept":
            raise ValueError(
                f"{place} is the dispatcher's own; take a kept output by its job, "
                "as in inputs: [{job: ID, output: PATH, path: PATH}]"
            )
