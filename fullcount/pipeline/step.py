"""What every step is: a function of its settings and of one execution."""

import os
import pkgutil
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar

from fullcount.engine import Parallelism
from fullcount.engine.user_modules import UserModule
from fullcount.pipeline.artifact import Artifacts
from fullcount.pipeline.data_files import named_files
from fullcount.storage.digests import digest_of, file_digests
from fullcount.storage.paths import scheme_of

# Before a step's name, where it is repeated on other rows.
REFIT, BACKTEST = "Refit", "Backtest"


def plain_step(name: str) -> str:
    return name.removeprefix(REFIT).removeprefix(BACKTEST)


@dataclass(frozen=True)
class Execution:
    """`work_dir` is on the outputs' disk, and survives until the step succeeds."""

    inputs: Artifacts
    outputs: Artifacts
    parallelism: Parallelism
    work_dir: Path

    def input_folder(self, key: str) -> Path | None:
        return Path(self.inputs[key][0].uri).absolute() if self.inputs.get(key) else None


class Settings:
    """The base of each step's frozen dataclass. None of these loads the step's libraries."""

    # As "module:function" in `steps`. It is imported only if it has to run.
    FUNCTION: ClassVar[str]
    # Each output's type by its key. The first is the main one.
    OUTPUTS: ClassVar[Mapping[str, str]] = {}
    # Whether the memory budget can change the result.
    FOLLOWS_MEMORY: ClassVar[bool] = False
    # Whether more memory only makes it more exact, so that such a result serves a smaller budget.
    GAINS_FROM_MEMORY: ClassVar[bool] = False
    # If its `files` are large, worker processes start with the step and import these meanwhile.
    WORKER_IMPORTS: ClassVar[Sequence[str]] = ()

    def function(self) -> Callable[[Any, Execution], None]:
        return pkgutil.resolve_name(f"{__package__}.steps.{self.FUNCTION}")

    def outputs(self) -> dict[str, str]:
        return dict(self.OUTPUTS)

    def parameters(self) -> dict[str, Any]:
        """The settings as plain data, under the names that a TFX component has for them."""
        return dict(vars(self))

    def resolved(self) -> "Settings":
        """The same, with what only the start of a run can settle."""
        return self

    def files(self) -> Sequence[str]:
        """What the step reads from outside its input artifacts."""
        return ()

    def outside_state(self) -> dict[str, Any]:
        """Whatever else decides its result, besides its parameters and the content of `files`."""
        return {}

    def modules(self) -> Sequence[UserModule]:
        return ()

    def links(self, inputs: Artifacts) -> dict[str, dict[str, Any]]:
        """By output, the custom properties that name inputs. A reused result gets today's."""
        return {}

    def shared_files(self, inputs: Artifacts, digests: Mapping[str, str]) -> Mapping[str, str]:
        """The digests of the files whose units' results are worth keeping for later runs.

        `digests` are those of `files`.
        """
        return {}

    def why_stale(self, properties: Mapping[str, Any]) -> str | None:
        """Why an intact result with these main properties no longer holds, outside its folders."""
        return None

    def reads_examples_itself(self) -> bool:
        """Whether it needs their files on this machine even where workers run its jobs."""
        return False

    def is_distributed(self) -> bool:
        """Whether other processes execute it too and wait for this one, so that none may skip."""
        return False

    @property
    def module_digest(self) -> str | None:
        """Makes TFX's cache notice an edit."""
        file = getattr(self, "module_file", None)
        if not isinstance(file, str) or scheme_of(file):
            return None
        data = file_digests(filter(os.path.isfile, self.named_files()))
        return digest_of([*self.code.values(), *data.values()])

    @property
    def module_folder(self) -> Path:
        return Path(getattr(self, "module_file", None) or "module").resolve().parent

    def named_files(self) -> list[str]:
        """The data files that the modules may read, as far as that shows without running them."""
        return named_files(self.code, getattr(self, "custom_config", None), self.module_folder)

    def recall_code(self, earlier: Mapping[str, str]) -> None:
        """Takes an earlier run's `code` if none of it changed, so that no module has to be run."""
        named = {str(file) for module in self.modules() for file in module.files(may_run=False)}
        with suppress(OSError):
            if named <= earlier.keys() and file_digests(earlier) == earlier:
                vars(self)["code"] = dict(earlier)

    @cached_property
    def code(self) -> dict[str, str]:
        """The digests of the modules' files."""
        return file_digests(file for module in self.modules() for file in module.files())
