"""All that an attempt needs besides its steps, in the order in which it is needed."""

from __future__ import annotations

import contextlib
import time

from .data import credentials, layout, volumes
from .data.cache import Cache
from .data.checkpoints import Checkpoints
from .data.failures import told_as
from .data.inputs import Inputs
from .data.layout import NO_DATA, Setting
from .data.outputs import Delivery, wanted
from .data.tree import Spot
from .data.view import View
from .data.web import Web
from .engine import remains, seeding
from .engine.engines import Engine, SetupFailed
from .engine.images import Pull
from .errand import Errand
from .folder import Folder
from .output import Output
from .protocol import Order, Result


class Provisions:
    def __init__(self, folder: Folder, order: Order, output: Output) -> None:
        self._folder = folder
        self._order = order
        self._data = order.get("data") or NO_DATA
        self._output = output
        self._scratch = folder.path / "scratch"
        self._undo = contextlib.ExitStack()
        self._role: credentials.Role | None = None
        self._saving: Errand | None = None
        self._renewing: Errand | None = None
        self.setting = Setting()
        self.checkpoints: Checkpoints | None = None
        self.image: list[str] | None = None
        """An engine and one of its images, with which to open up a container's files."""

    def prepare(self, errand: Errand, engine: Engine | None) -> None:
        volumes.require(self._data["volumes"])
        with told_as(SetupFailed, "Its directory could not be prepared"):
            self._scratch.mkdir(exist_ok=True)
            cache = Cache(self._folder, self._order)
            with cache.room_for(errand, 0):
                self.setting.view = view = self._lay_out(errand, engine, cache)
            self._fill(errand, view, cache)

    def make_room(self, errand: Errand, image: str) -> None:
        Pull(errand, self._order, Cache(self._folder, self._order), image).make_room()

    def begin_upkeep(self) -> None:
        """What goes on beside the steps."""
        if self.checkpoints:
            self._saving = Errand(self._folder).begin(self.checkpoints.keep_saving)
        if self._role:
            self._renewing = Errand(self._folder).begin(self._role.keep_renewing)

    def end_upkeep(self) -> None:
        for errand in filter(None, (self._saving, self._renewing)):
            errand.end()

    def last_save(self, exit_code: int) -> Errand | None:
        """Begins it, or if the job left a mess, gives the save that may be on its way."""
        if not self.checkpoints or not self._saving:
            return None
        if not self.checkpoints.is_whole_after(exit_code):
            self.checkpoints.begin_no_more()
            return self._saving
        self._saving.end()
        return Errand(self._folder).begin(self.checkpoints.save)

    def delivery(self, result: Result) -> Errand | None:
        """Begins the uploads that this result calls for. Their outcome is the amended result."""
        view, outputs = self.setting.view, wanted(self._data["outputs"], result)
        if not view or not outputs:
            return None
        self._folder.note("uploading", time.time())
        return Errand(self._folder).begin(
            lambda errand: Delivery(errand, view, self._open_up).deliver(outputs, result)
        )

    def close(self) -> None:
        try:
            remains.remove_scratch(self._folder, self.image)
        finally:
            self._undo.close()

    def _lay_out(self, errand: Errand, engine: Engine | None, cache: Cache) -> View:
        steps = [step for step in self._order["steps"] if step["image"]]
        if not steps or not engine:
            return layout.on_host(self._scratch, self._order["steps"][0])
        names = dict.fromkeys(step["image"] or "" for step in steps)
        images = [Pull(errand, self._order, cache, name).obtain(self._undo) for name in names]
        self.setting.images = {name: image.name for name, image in zip(names, images)}
        first = images[0]
        self.image = [engine.name, first.name]
        self._folder.note("image.json", self.image)
        view, covering = layout.in_container(
            self._scratch, self._order, steps[0], first.workdir, self.setting
        )
        if covering:
            seeding.seed(errand, engine, first.name, {path: view.places[path] for path in covering})
        return view

    def _fill(self, errand: Errand, view: View, cache: Cache) -> None:
        data = self._data
        if data is NO_DATA:
            return
        for volume in data["volumes"]:
            self.setting.mounts.append(volumes.attach(volume, view, self._undo))
        with contextlib.closing(Web(errand)) as web:
            Inputs(errand, web, view, cache).place(data["inputs"])
            layout.make_directories(view, data)
            if spec := data["checkpoint"]:
                self.checkpoints = Checkpoints(
                    spec, view, str(self._scratch), self._output.say, self._open_up_to_read
                )
                if spec["restore"]:
                    self.checkpoints.restore(errand, web, cache)
        if data["secrets"]:
            self._note_strays(view)
            secrets = data["secrets"]
            credentials.give_secrets(errand, secrets, view, self.setting, self._output, self._undo)
        if data["aws_role"]:
            self._role = credentials.Role(self._scratch, self._output)
            self._role.give(errand, self.setting, view.on_host)
        if self.checkpoints:
            self.checkpoints.note_start()

    def _note_strays(self, view: View) -> None:
        """Secret files in a workdir on the host must go even if this supervisor dies."""
        if view.on_host:
            spots = [view.find(s["path"]) for s in self._data["secrets"] if s["path"]]
            self._folder.note("strays.json", [[spot.root, spot.names] for spot in spots])

    def _open_up(self) -> bool:
        return remains.open_up(self.image, self._scratch)

    def _open_up_to_read(self, spot: Spot) -> bool:
        # Only the mount itself is given to the engine: the job could swap anything below it.
        mount, *below = spot.names or ("",)
        return remains.open_up(self.image, self._scratch / mount, "/".join(below), "a+rX")
