"""Looks up, pulls and removes images in each engine's local storage."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from ..base.attempt_dir import sync
from ..base.failures import Failure
from ..spec import ImageSource
from . import podman_images, sif
from .apptainer import Apptainer
from .docker import Docker
from .engines import EngineError, OciEngine
from .podman import Podman

SETUP_LABEL = "dispatcher.setup"
"""The label of every image that a job's setup has made."""
_DOCKER_HUB = ("docker.io", "index.docker.io", "registry-1.docker.io")
_LOCAL_TRANSPORT = re.compile(
    r"(containers-storage|dir|docker-archive|docker-daemon|oci|oci-archive|ostree|sif|tarball):"
)


class LocalImage(NamedTuple):
    """An image that is present on the worker."""

    name: str
    """The reference or file path to give the engine to run the image."""
    id: str
    """An id that differs between any two builds."""
    size: int
    config: Mapping[str, Any]
    """The image's settings, with the keys of an OCI image's `config`."""
    digest: str | None = None
    """The image's digest in its registry, if the engine has kept it."""
    registries: frozenset[str] = frozenset()
    """The registries in all the names that the engine has for the image."""

    @property
    def workdir(self) -> str:
        """The image's WORKDIR, or an empty string."""
        return self.config.get("WorkingDir") or ""

    @property
    def user(self) -> str:
        """The image's USER, or an empty string."""
        return self.config.get("User") or ""

    @property
    def runs_as_root(self) -> bool:
        """Whether the image's USER is root, or is not set."""
        return self.user in ("", "0", "root", "0:0", "root:root")

    @property
    def env(self) -> dict[str, str]:
        """The variables that the image sets."""
        pairs = (pair.partition("=") for pair in self.config.get("Env") or ())
        return {name: value for name, _, value in pairs}

    @property
    def volumes(self) -> list[str]:
        """The directories that Docker and Podman would cover with storage of their own."""
        return list(self.config.get("Volumes") or ())


class ImageStore(Protocol):
    """The place where one engine's images are kept on the worker."""

    is_agent_owned: bool
    """Whether the agent pulled every image in the store, so that none is the operator's."""

    def find(self, reference: str) -> LocalImage | None:
        """Return the local image for `reference`, or None. This never pulls."""

    def pull_command(
        self, source: ImageSource, login: dict[str, str] | None, temp_dir: Path
    ) -> tuple[list[str], dict[str, str]]:
        """Return the command that pulls `source`, and the variables to add to its environment.

        `temp_dir` is a private directory that the caller deletes afterwards.
        """

    def add(self, reference: str, temp_dir: Path) -> None:
        """Finish storing an image, after the command from `pull_command` has succeeded."""

    def remove(self, reference: str) -> bool:
        """Try to remove an image, and return whether it is gone."""

    def shares_file_system(self, directory: Path) -> bool:
        """Return whether the images are on the same file system as `directory`."""


def image_store_for(engine: str, home: Path, storage: str | None = None) -> ImageStore:
    """Return the store for the engine of that name. Apptainer's lies under the agent's `home`.

    The engine's `storage`, if it is given, lets Podman's store remember its answers.
    """
    if engine == Apptainer.name:
        return SifImageStore(home / "images")
    return OciImageStore(Docker if engine == Docker.name else Podman, storage)


class OciImageStore:
    """Docker's or Podman's own image storage, which others on the machine may also use."""

    is_agent_owned = False

    def __init__(self, engine: type[OciEngine], storage: str | None = None) -> None:
        self._engine = engine
        self._storage = storage

    def find(self, reference: str) -> LocalImage | None:
        # A setup's result is one user's, and an engine would find it by any prefix of its id.
        image = self.find_setup(reference)
        return None if image and SETUP_LABEL in (image.config.get("Labels") or ()) else image

    def find_setup(self, reference: str) -> LocalImage | None:
        """Do as `find` does, but also find the result of a setup, which no job may name."""
        try:
            if self._engine is Podman and self._storage:
                details = podman_images.details_of_image(reference, self._storage)
            else:
                details = self._engine.details_of("image", reference)
        except EngineError:
            return None
        id = f"sha256:{details['Id'].removeprefix('sha256:')}"
        size = details.get("Size") or 0
        config = details.get("Config") or {}
        names = [*(details.get("RepoTags") or ()), *(details.get("RepoDigests") or ())]
        registries = frozenset(map(_registry_of, names))
        return LocalImage(reference, id, size, config, _digest(reference, details), registries)

    def pull_command(
        self, source: ImageSource, login: dict[str, str] | None, temp_dir: Path
    ) -> tuple[list[str], dict[str, str]]:
        options = ["--quiet"]
        env = {}
        if self._engine is Podman:
            if _LOCAL_TRANSPORT.match(source["reference"]):
                raise Failure(
                    "it would read that name as a path on the worker; put a registry in front"
                )
            # Docker has no such option: its daemon's settings say which registries are insecure.
            if source["insecure"]:
                options.append("--tls-verify=false")
            if login:
                options.append(f"--authfile={temp_dir}/config.json")
        if login:
            pair = base64.b64encode(f"{login['username']}:{login['password']}".encode()).decode()
            auths = {key: {"auth": pair} for key in _auth_keys(source)}
            config: dict[str, object] = {"auths": auths}
            if self._engine is Docker:
                config.update(_docker_context(temp_dir))
                env["DOCKER_CONFIG"] = str(temp_dir)
            (temp_dir / "config.json").touch(0o600)
            (temp_dir / "config.json").write_text(json.dumps(config))
        return [self._engine.name, "pull", *options, "--", source["reference"]], env

    def add(self, reference: str, temp_dir: Path) -> None:
        pass

    def remove(self, reference: str) -> bool:
        try:
            self._engine.run("rmi", "--", reference)  # Never by force: others may be using it.
        except EngineError as error:
            return any(words in str(error).lower() for words in ("no such image", "not known"))
        return True

    def shares_file_system(self, directory: Path) -> bool:
        root = "{{.DockerRootDir}}" if self._engine is Docker else "{{.Store.GraphRoot}}"
        try:
            storage = self._engine.run("info", f"--format={root}").strip()
            return os.stat(storage).st_dev == directory.stat().st_dev
        except (EngineError, OSError):
            return False


def _registry_of(name: str) -> str:
    first, slash, _ = name.lower().partition("/")
    is_host = slash and (first == "localhost" or "." in first or ":" in first)
    return first if is_host and first not in _DOCKER_HUB else _DOCKER_HUB[0]


def _digest(reference: str, details: Mapping[str, Any]) -> str | None:
    """Return the image's registry digest. Docker lists one per repository that it pulled from."""
    repository = re.sub(r"(:[^:/@]+)?(@.*)?$", "", reference, count=1)
    pairs = (each.partition("@") for each in details.get("RepoDigests") or ())
    known = {name: digest for name, _, digest in pairs}
    hubs = re.sub(rf"^({'|'.join(_DOCKER_HUB)})/(library/)?", "", repository)
    return details.get("Digest") or known.get(repository) or known.get(hubs)


def _auth_keys(source: ImageSource) -> list[str]:
    """The keys under which an engine may look for the registry's login in an auth file.

    Docker and Podman look for the host exactly as the image spells it, capitals included.
    """
    hub = source["registry"] in _DOCKER_HUB
    keys = ["https://index.docker.io/v1/" if hub else source["registry"]]
    spelt = source["reference"].partition("/")[0]
    if spelt.lower() in (_DOCKER_HUB if hub else keys):
        keys.append(spelt)
    return keys


def _docker_context(temp_dir: Path) -> dict[str, str]:
    """Link the user's Docker contexts into `temp_dir`, and return the config that selects one.

    The usual config says which daemon to use, as with rootless Docker, so its replacement must too.
    """
    usual = Path(os.environ.get("DOCKER_CONFIG") or os.path.expanduser("~/.docker"))
    with contextlib.suppress(OSError, ValueError, KeyError):
        context = json.loads((usual / "config.json").read_text())["currentContext"]
        (temp_dir / "contexts").symlink_to(usual / "contexts")
        return {"currentContext": context}
    return {}


class SifImageStore:
    """A directory of SIF files that the agent manages, since Apptainer has no image store."""

    is_agent_owned = True

    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def _file(self, reference: str) -> Path:
        return self._directory / f"{hashlib.sha256(reference.encode()).hexdigest()[:32]}.sif"

    def find(self, reference: str) -> LocalImage | None:
        file = self._file(reference)
        try:
            status = file.stat()
            id = f"{file.name} {status.st_mtime_ns}"
            return LocalImage(str(file), id, status.st_size, sif.image_config(file))
        except FileNotFoundError:
            return None

    def pull_command(
        self, source: ImageSource, login: dict[str, str] | None, temp_dir: Path
    ) -> tuple[list[str], dict[str, str]]:
        env = {"APPTAINER_TMPDIR": os.environ.get("APPTAINER_TMPDIR") or str(temp_dir)}
        if login:
            env["APPTAINER_DOCKER_USERNAME"] = login["username"]
            env["APPTAINER_DOCKER_PASSWORD"] = login["password"]
        options = ["--disable-cache"]
        if source["insecure"]:
            options.append("--no-https")
        # Apptainer refuses a tag together with a digest. The other engines use the digest.
        reference = re.sub(r":[^:/@]+@", "@", source["reference"])
        target = f"{temp_dir}/image.sif"
        return [Apptainer.name, "--quiet", "pull", *options, target, f"docker://{reference}"], env

    def add(self, reference: str, temp_dir: Path) -> None:
        self._directory.mkdir(exist_ok=True)
        sync(temp_dir / "image.sif")
        (temp_dir / "image.sif").replace(self._file(reference))

    def remove(self, reference: str) -> bool:
        self._file(reference).unlink(missing_ok=True)
        return True

    def shares_file_system(self, directory: Path) -> bool:
        return True
