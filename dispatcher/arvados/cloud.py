"""Adapts a cloud driver to Arvados's conventions: its type names, its tags and its user data."""

import hmac
import secrets
import shlex
from collections.abc import Sequence
from dataclasses import replace

import asyncssh

from dispatcher.arvados import guard, translation
from dispatcher.arvados.cluster import Cluster
from dispatcher.arvados.drivers import owner_tags
from dispatcher.documents.validate import Invalid
from dispatcher.model.states import WorkerMode
from dispatcher.model.units import GiB
from dispatcher.model.worker import PendingLaunch
from drivers.contract import Driver, Instance, InstanceState, InstanceType, Launch, Offer

SECRET_FILE = "/var/run/arvados-instance-secret"
_MAX_USER_DATA = {"ec2": 16_384, "azure": 65_535}
_ARCHITECTURES = "amd64", "arm64"


class Cloud:
    """Translates between the driver's offers and instances, and the cluster's types and tags."""

    def __init__(self, cluster: Cluster, driver: Driver, key: asyncssh.SSHKey) -> None:
        self.driver = driver
        self._cluster = cluster
        self._vms = cluster.vms
        self._public_key = " ".join(key.export_public_key().decode().split()[:2])
        self._seed = secrets.token_bytes(32)
        excess = len(self._user_data(self._secret("")).encode()) - _MAX_USER_DATA[self._vms.Driver]
        if excess > 0:
            raise Invalid(
                f"Containers.CloudVMs.InstanceInitCommand: is {excess:,} bytes too long for an "
                "instance's user data; move some of it into the image"
            )

    def provider_types(self) -> list[InstanceType]:
        """Return the provider's types to ask the driver about, each once for every architecture.

        The config does not say which architecture its image has.
        """
        provided = {each.name: each for each in map(self._provider_type, self._cluster.types)}
        return [replace(each, arch=arch) for each in provided.values() for arch in _ARCHITECTURES]

    def _provider_type(self, name: str) -> InstanceType:
        listed = self._cluster.types[name]
        return InstanceType(
            name=listed.ProviderType,
            cpus=listed.VCPUs,
            memory=listed.RAM,
            price=listed.Price,
            spot_price=listed.Price,
            disk=0,
        )

    def offers(self, provided: Sequence[Offer]) -> list[Offer]:
        """Return the driver's offers under the cluster's type names, sizes and prices."""
        arch = min((offer.instance_type.arch for offer in provided), default=None)
        return [
            replace(
                offer,
                instance_type=self._core_type(name),
                price=listed.Price,
                max_provisioning=self._max_provisioning(offer),
            )
            for name, listed in self._cluster.types.items()
            for offer in provided
            if offer.instance_type.arch == arch
            if (offer.instance_type.name, offer.spot) == (listed.ProviderType, listed.Preemptible)
        ]

    def _max_provisioning(self, offer: Offer) -> int | None:
        """Return how many instances may be in creation at once, or None for no limit.

        `MaxConcurrentInstanceCreateOps` counts instances, since Arvados makes one in each call, and
        on Azure a call lasts until its VM is made.
        """
        limits = offer.max_provisioning, self._vms.MaxConcurrentInstanceCreateOps
        return min(filter(None, limits), default=None)

    def _core_type(self, name: str) -> InstanceType:
        slots = self._vms.MaxRunningContainersPerInstance
        return translation.instance_type_of(name, self._cluster.types[name], slots)

    def launch(self, pending: PendingLaunch, store_id: str) -> Launch:
        """Return the driver's launch request, with the tags and the secret that Arvados expects."""
        name = pending.offer.instance_type.name
        listed = self._cluster.types[name]
        secret = self._secret(pending.token)
        own = {"InstanceType": name, "InstanceSecret": secret}
        return Launch(
            token=pending.token,
            offer=replace(pending.offer, instance_type=self._provider_type(name)),
            count=pending.count,
            tags={
                **self._vms.ResourceTags,
                **pending.tags(store_id),
                **owner_tags(self._cluster),
                **self.tags_for(WorkerMode.RUN),
                **{self._vms.TagKeyPrefix + key: value for key, value in own.items()},
            },
            boot_script=self._user_data(secret),
            blank_disk=listed.AddedScratch,
            max_price=listed.Price,
        )

    def _secret(self, token: str) -> str:
        return hmac.new(self._seed, token.encode(), "sha1").hexdigest()

    def _user_data(self, secret: str) -> str:
        """Return the boot script: the guard, the instance's secret, and perhaps the SSH key."""
        lines = [
            "#!/bin/sh",
            guard.start_command(self._vms),
            f"umask 0177 && printf %s {secret} >{SECRET_FILE}",
        ]
        if self._vms.DeployPublicKey:
            user = shlex.quote(self._vms.DriverParameters.AdminUsername)
            lines += [
                f'(umask 077 && cd "$(getent passwd {user} | cut -d: -f6)/" && mkdir -p .ssh &&',
                f" printf '\\n%s\\n' '{self._public_key}' >>.ssh/authorized_keys &&",
                f" chown {user} .ssh .ssh/authorized_keys)",
            ]
        return "\n".join([*lines, self._vms.InstanceInitCommand, ""])

    def tag(self, instance: Instance, key: str) -> str:
        """Return one of Arvados's tags of the instance, by its key without the prefix, or ""."""
        return instance.tags.get(self._vms.TagKeyPrefix + key, "")

    def mode_of(self, instance: Instance) -> WorkerMode:
        """Return the mode that the instance's `IdleBehavior` tag names. The default is to run."""
        modes = {mode.value: mode for mode in WorkerMode}
        return modes.get(self.tag(instance, "IdleBehavior"), WorkerMode.RUN)

    def tags_for(self, mode: WorkerMode) -> dict[str, str]:
        """Return the tag that records a worker's mode on its instance."""
        return {f"{self._vms.TagKeyPrefix}IdleBehavior": mode.value}

    def running_if_held(self, instance: Instance) -> Instance:
        """Return a held, stopped instance as running, so that the core does not terminate it."""
        held = instance.state is InstanceState.STOPPED and self.mode_of(instance) is WorkerMode.HOLD
        return replace(instance, state=InstanceState.RUNNING) if held else instance

    def offer_of(self, instance: Instance, offers: Sequence[Offer]) -> Offer:
        """Return the offer for an adopted instance, by its `InstanceType` tag.

        If that type has left the config, the offer is a placeholder of no known size, and the
        worker will only drain.
        """
        name = self.tag(instance, "InstanceType")
        for offer in offers:
            if offer.instance_type.name == name:
                return offer
        listed = self._cluster.types.get(name)
        if not listed:
            return Offer(
                instance_type=InstanceType(name=name, cpus=1, memory=GiB, price=0), price=0
            )
        return Offer(
            instance_type=self._core_type(name),
            image=self._vms.ImageID,
            price=listed.Price,
            spot=listed.Preemptible,
        )
