"""A class of the user's, named as file.py:Class or module.Class, with any options after a further colon."""

from __future__ import annotations

import importlib
import importlib.util
import os
import shlex
import sys
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

from dgcn.errors import UsageError


@dataclass(frozen=True)
class NamedClass:
    home: str
    """A file or a module."""
    name: str
    options: str = ""

    @classmethod
    def parse(cls, text: str) -> NamedClass | None:
        """None if the text names neither a file nor a module."""
        head, _, options = (part.strip() for part in text.partition(":"))
        if head.endswith(".py"):
            name, _, options = (part.strip() for part in options.partition(":"))
            if not name.isidentifier():
                raise UsageError(f"name the class after the file, as in {head}:MyClass")
            return cls(head, name, options)
        module, _, name = head.rpartition(".")
        return cls(module, name, options) if module and all(map(str.isidentifier, head.split("."))) else None

    @property
    def file(self) -> Path | None:
        return Path(os.path.abspath(os.path.expanduser(self.home))) if self.home.endswith(".py") else None

    @property
    def address(self) -> str:
        """Finds the class from any folder."""
        return f"{self.file}:{self.name}" if self.file else f"{self.home}.{self.name}"

    def load(self, role: str) -> object:
        """Runs the code, and returns what has the name there, if anything. `role` is for messages, such as "model"."""
        if self.file and not self.file.is_file():
            raise UsageError(f"the {role}'s file {self.home} does not exist")
        try:
            module = _run_file(self.file, role) if self.file else importlib.import_module(self.home)
        except Exception as error:
            place = f"{'file' if self.file else 'module'} {self.home}"
            raise UsageError(f"cannot import the {role}'s {place}: {type(error).__name__}: {error}") from error
        return getattr(module, self.name, None)

    def __str__(self) -> str:
        return f"{self.address}:{self.options}" if self.options else self.address


def refuse_unnamed(run: Path, flag: str, stored: str) -> None:
    """A run's folder may come from anyone, so the code that it names runs only if the user names it too."""
    if NamedClass.parse(stored) is not None:
        raise UsageError(
            f"{run} was trained with code of its own, which runs only if you name it; if you trust it, add {flag} "
            f"{shlex.quote(stored)}"
        )


def _run_file(path: Path, role: str) -> ModuleType:
    name = f"_dgcn_{role}_{path.stem}"
    found = importlib.util.spec_from_file_location(name, path)
    assert found is not None and found.loader is not None
    # Dataclasses, type hints and PyG's layers look their module up by name.
    module = sys.modules[name] = importlib.util.module_from_spec(found)
    sys.path.append(str(path.parent))  # for the files beside it
    try:
        found.loader.exec_module(module)
    except BaseException:
        del sys.modules[name]
        raise
    finally:
        sys.path.remove(str(path.parent))
    return module
