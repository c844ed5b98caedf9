"""Joins the parts of this package into the one object that the daemon holds."""

from dispatcher.config import Config
from dispatcher.config.permissions import Permissions
from dispatcher.data import conflicts
from dispatcher.data.checkpoints import Checkpoints
from dispatcher.data.collection import Collector
from dispatcher.data.credentials import Credentials
from dispatcher.data.destinations import Destinations
from dispatcher.data.digests import Digests
from dispatcher.data.gang_rounds import Rounds
from dispatcher.data.homes import Homes
from dispatcher.data.inputs import Inputs
from dispatcher.data.job_outputs import JobOutputs
from dispatcher.data.kept import KeptFiles
from dispatcher.data.regions import Regions
from dispatcher.data.s3 import S3
from dispatcher.data.snapshots import Snapshots
from dispatcher.data.staging import Staging
from dispatcher.data.storage import Storage
from dispatcher.model.users import ADMIN
from dispatcher.store.history import History
from dispatcher.store.store import Store
from dispatcher.store.uploads import Uploads
from dispatcher.store.work import Work


class DataServices:
    """The services for jobs' data and images, under the current config."""

    def __init__(self, config: Config, store: Store, history: History) -> None:
        self.history = history
        self._store = store
        self.collector = Collector(lambda: self.kept)
        self.job_outputs = JobOutputs(history)
        self._key = store.identity.secret
        self.staging = Staging(Uploads(store, history), history)
        self.checkpoints = Checkpoints(self.staging, history)
        self.rounds = Rounds()
        self.digests = Digests(store, history)
        self.last_intact: dict[str, str] = {}
        """By reuse key, the job id after which intact outputs were last found. The next search
        starts there."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        """Apply a config, at start or after a reload, and rebuild the parts that depend on it."""
        self.settings = config.data
        self.rules = config.rules
        self._s3 = S3(config.data.storage.s3, config.data.storage.pays_for)
        homes = Homes(config, self._s3, self.history.engine)
        self.kept: KeptFiles = KeptFiles(homes, config, self._store, self.history)
        self.snapshots = Snapshots(self.kept)
        self.staging.unchecked_backend = self.storage_of(ADMIN).unchecked_backend
        self.credentials = Credentials(config.data, self._key)
        self.regions = Regions(config.data)
        self.inputs = Inputs(self.history)
        self.destinations = Destinations(self.staging.uploads)
        self.digests.settings = self.settings
        self.digests.credentials = self.credentials

    def permissions(self, user: str) -> Permissions:
        """Return what the user may use under the current config."""
        return Permissions(self.settings, self.rules, user)

    def storage_of(self, user: str) -> Storage:
        """Return the stores, limited to the user's current grants."""
        return Storage(self.permissions(user), self._s3, self.kept, self.history)

    def storage_for_attempt(self, work: Work) -> Storage:
        """Return the stores for an attempt, which keeps its job's URLs if a grant is withdrawn."""
        return self._storage_with_spares(self.permissions(work.user).for_attempt(work.spec), work)

    def storage_for_reuse(self, work: Work) -> Storage:
        """Return the stores for copying reused outputs to a job, under the current grants."""
        return self._storage_with_spares(self.permissions(work.user), work)

    def _storage_with_spares(self, permissions: Permissions, work: Work) -> Storage:
        spares = conflicts.spare_places(work.job, work.spec)
        return Storage(permissions.with_spares(spares), self._s3, self.kept, self.history)
