"""All that work on jobs' data needs, under one config."""

from dispatcher.config import Config
from dispatcher.data.credentials import Credentials
from dispatcher.data.staging import Staging
from dispatcher.data.storage import Storage
from dispatcher.store.history import History
from dispatcher.store.store import Store
from dispatcher.store.uploads import Uploads


class Depot:
    def __init__(self, config: Config, store: Store, history: History) -> None:
        self.history, self._key = history, store.identity.secret
        self.staging = Staging(Uploads(store, history), Storage(config.data.storage, self.history))
        self.last_intact: dict[str, str] = {}
        """By key, the job after which one was lately found with its outputs whole."""
        self.configure(config)

    def configure(self, config: Config) -> None:
        self.settings, self.rules = config.data, config.rules
        self.storage = self.staging.storage = Storage(config.data.storage, self.history)
        self.credentials = Credentials(config.data, self._key)
