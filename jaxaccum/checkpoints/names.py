"""Ways around the folder names that Orbax and TensorStore do not take as plain text."""

import contextlib
import pathlib
import re
import tempfile
from collections.abc import Iterator

# They would read these as a pattern, a separator, a URL or a lock, or cannot encode them.
_MISREAD = re.compile(r"[\[*?\\\ud800-\udfff]|(:|\.__lock)$")


@contextlib.contextmanager
def plainly_named(folder: pathlib.Path) -> Iterator[pathlib.Path]:
    """`folder`, or a link to it with a name that Orbax takes as it is."""
    if not any(map(_MISREAD.search, folder.parts[1:])):
        yield folder
        return
    with tempfile.TemporaryDirectory() as scratch:
        link = pathlib.Path(scratch, "folder")
        link.symlink_to(folder, target_is_directory=True)
        yield link


@contextlib.contextmanager
def with_its_arrays(checkpoint: pathlib.Path) -> Iterator[pathlib.Path]:
    """As `plainly_named`, for reading the arrays of a checkpoint.

    Up to format version 3, a bracket in the folder's name made Orbax leave the arrays' index in the
    subfolder where it was written. Links show such a checkpoint as it should have been.
    """
    arrays = checkpoint / "arrays"
    written = arrays / "ocdbt.process_0"
    if (arrays / "manifest.ocdbt").exists() or not written.exists():
        with plainly_named(checkpoint) as plain:
            yield plain
        return
    with tempfile.TemporaryDirectory() as scratch:
        view = pathlib.Path(scratch)
        (view / "arrays").mkdir()
        for source in checkpoint.iterdir():
            if source != arrays:
                (view / source.name).symlink_to(source)
        for name, source in {x.name: x for x in (*arrays.iterdir(), *written.iterdir())}.items():
            (view / "arrays" / name).symlink_to(source)
        yield view
