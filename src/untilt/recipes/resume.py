"""What a run has finished, kept in the cache until the whole run has, so that a killed run picks up from there."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from datetime import date
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

lazy from torch import Tensor

from untilt import caching, processes
from untilt.biases import Bias
from untilt.edits.changes import changes_on
from untilt.edits.edit import Edit
from untilt.errors import InputError
from untilt.methods.saved import Saved
from untilt.model import Editable
from untilt.progress import console
from untilt.verify.guard import Guard
from untilt.writing import staged


class Finished:
    """Each result is named by all that it depends on, the edits applied so far included, so none can be stale."""

    def __init__(self, model: Editable, guard: Guard, seed: int) -> None:
        text = [guard.passages(part) + guard.asked(part) for part in ("fit", "tune", "check")]
        self.model, self.used = model, set[str]()
        reader = repr(model.processor), getattr(model.processor, "chat_template", None)
        if "strftime_now" in str(reader):  # its prompts tell the date
            reader += (date.today(),)  # type: ignore[assignment]
        self.source = caching.digest(version("untilt"), model.fingerprint(), guard.model_dump(), text, seed, reader)

    def table(self, bias: Bias | None, work: Callable[[], Tensor]) -> Tensor:
        """The table of a bias, or with None that of the guard's text."""
        key = f"{self._name(bias)}/table"
        if (table := caching.recall(key)) is None:
            caching.keep(key, table := work())
        return table

    def edits(self, method: Any, bias: Bias, work: Callable[[], Sequence[Edit]]) -> Sequence[Edit]:
        if isinstance(method, Saved):  # its file may have changed
            return work()
        folder, found = caching.folder() / self._name(bias, method.model_dump()), []
        with suppress(InputError, OSError):
            if files := sorted(folder.glob("*.safetensors")):  # the limit on the cache may have taken some
                found = [Edit.load(file) for file in files] * all(
                    file.stem.endswith(f"-{len(files)}") for file in files
                )
        if all(processes.from_each(bool(found))):
            console.print(f"{method.method}: taken up from an unfinished run.")
            return found
        edits = work()
        with suppress(OSError), staged(folder) as unfinished:
            for number, edit in enumerate(edits):
                edit.save(unfinished / f"{number:09}-{len(edits)}.safetensors")
        caching.trim()
        return edits

    def forget(self) -> None:
        """Each folder is moved away first, so that another run never finds half of one."""
        for name in self.used:
            with suppress(OSError), TemporaryDirectory(dir=caching.folder()) as bin:
                (caching.folder() / name).rename(Path(bin, "finished"))

    def _name(self, bias: Bias | None, *more: object) -> str:
        applied = [
            (change.kind, {**vars(change), **{name: caching.checksum(one) for name, one in change.tensors().items()}})
            for change in changes_on(self.model)
        ]
        examples = bias and (bias.options.model_dump(), [_described(example) for example in bias.every_example()])
        self.used.add(name := f"unfinished/{caching.digest(self.source, applied, examples, more)}")
        return name


def _described(example: Any) -> object:
    """A picture is known by its file's size and date."""
    values = [part for value in vars(example).values() for part in (value if isinstance(value, tuple) else [value])]
    return [
        (value, value.stat().st_size, value.stat().st_mtime_ns) if isinstance(value, Path) else value
        for value in values
    ]
