"""Folders on the file systems that differ in how they record a write through a memory map."""

import pytest

from tests.support.system import need, sh

on_each_file_system = pytest.mark.parametrize(
    "mounted", ["disk", "tmpfs", "ramfs", "overlay on disk", "overlay on tmpfs"], indirect=True
)


@pytest.fixture
def mounted(request, tmp_path):
    """A folder, on the kind of file system that an indirect parameter may name."""

    def mount(kind, folder, options="defaults"):
        need("mount", root=True)
        sh("mount", "-t", kind, "-o", options, kind, folder)
        request.addfinalizer(lambda: sh("umount", "--lazy", folder))

    kind = getattr(request, "param", "disk")
    (top := tmp_path / "mounted").mkdir()
    (layers := tmp_path / "layers").mkdir()
    if kind in ("tmpfs", "ramfs"):
        mount(kind, top)
    elif kind.startswith("overlay"):
        if kind == "overlay on tmpfs":
            mount("tmpfs", layers)
        elif sh("stat", "-f", "-c%T", layers).strip() in ("tmpfs", "overlayfs"):
            pytest.skip("the upper layer must be on a disk")
        for name in "lower", "upper", "work":
            (layers / name).mkdir()
        options = f"lowerdir={layers}/lower,upperdir={layers}/upper,workdir={layers}/work"
        mount("overlay", top, options)
    return top
