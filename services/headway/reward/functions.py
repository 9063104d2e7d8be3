"""Loading a run's reward functions and calling them. This runs in the child process, as `python -m`.

`headway validate` waits for it to start, so it imports neither numpy nor pydantic.
"""

import asyncio
import importlib.util
import inspect
import math
import sys
import traceback
from array import array
from collections.abc import Collection, Mapping
from functools import cache
from itertools import islice
from pathlib import Path
from types import ModuleType
from typing import Any

from headway.errors import BadInputError
from headway.registry import suggest
from headway.reward.builtin import REWARDS, RewardFunction
from headway.runtime.user_code import answer_calls, copy_of

_ALWAYS_GIVEN = ("prompts", "completions", "completion_ids")
Arguments = Mapping[str, list[Any]]
"""By name, a list with one value for each answer. Token ids stand as the bytes of 32-bit numbers."""


class _WrongShapeError(Exception):
    pass


class Function:
    def __init__(self, entry: Mapping[str, Any], columns: Collection[str] | None) -> None:
        self.weight = entry["weight"]
        self.label = entry["name"] or str(entry["python"]).rpartition(":")[2]
        self._call = _import_function(entry["python"]) if entry["python"] else REWARDS[self.label]
        parameters = inspect.signature(self._call).parameters.values()
        self._takes_all = any(each.kind is each.VAR_KEYWORD for each in parameters)
        named = [each for each in parameters if each.kind not in (each.VAR_KEYWORD, each.VAR_POSITIONAL)]
        self._names = {each.name for each in named}
        for each in named:
            if columns is not None and each.default is each.empty and each.name not in (*_ALWAYS_GIVEN, *columns):
                raise BadInputError(
                    f"the reward function '{self.label}' needs `{each.name}`, which is neither a column of the data "
                    f"({', '.join(columns)}) nor one of {', '.join(_ALWAYS_GIVEN)}"
                )

    def __call__(self, arguments: Arguments, loop: asyncio.Runner) -> list[float | None]:
        # Copied, so that a function that edits its arguments does not change what the next one sees.
        given = copy_of({name: values for name, values in arguments.items() if self._takes_all or name in self._names})
        if "completion_ids" in given:
            given["completion_ids"] = [array("i", ids).tolist() for ids in given["completion_ids"]]
        result = self._call(**given)
        if inspect.iscoroutine(result):
            result = loop.run(result)
        count = len(arguments["completions"])
        is_a_series = hasattr(result, "__iter__") and not isinstance(result, str | Mapping)
        if not is_a_series or len(result := list(islice(result, count + 1))) != count:
            raise _WrongShapeError(f"must return a list of {count} rewards, one for each answer, not {result!r:.200}")
        return [None if value is None else float(value) for value in result]


class WeightedSum:
    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._functions = [Function(entry, settings["columns"]) for entry in settings["functions"]]
        # One loop for all calls, because a client that an async function keeps is tied to its loop.
        self._loop = asyncio.Runner()

    def __call__(self, arguments: Arguments) -> dict[str, Any]:
        """Each answer's reward, or None. A function that gives None adds nothing; one that fails voids the answer."""
        errors: list[str] = []
        parts = [self._attempt(function, arguments, errors) for function in self._functions]
        rewards: list[float | None] = []
        for values in zip(*parts, strict=True):
            terms = [f.weight * value for f, value in zip(self._functions, values, strict=True) if value is not None]
            rewards.append(sum(terms) if terms and math.isfinite(sum(terms)) else None)
        return {"rewards": rewards, "error": errors[0] if errors else None}

    def _attempt(self, function: Function, arguments: Arguments, errors: list[str]) -> list[float | None]:
        count, name = len(arguments["completions"]), f"the reward function '{function.label}'"
        try:
            values = function(arguments, self._loop)
        except _WrongShapeError as error:
            errors.append(f"{name} {error}")
            return [math.nan] * count
        except Exception as error:  # User code may raise anything.
            errors.append(f"{name} raised:\n{_user_traceback(error)}")
            if count == 1:
                return [math.nan]
            # One odd answer should not cost the others their rewards.
            singly = ({key: values[index : index + 1] for key, values in arguments.items()} for index in range(count))
            return [self._attempt(function, one, errors)[0] for one in singly]
        if any(value is not None and not math.isfinite(value) for value in values):
            errors.append(f"{name} returned a value that is not finite")
        return values


def _user_traceback(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename != __file__]
    return "".join([*traceback.format_list(frames), *traceback.format_exception_only(error)]).rstrip()[-4000:]


def _import_function(reference: str) -> RewardFunction:
    file, _, name = reference.rpartition(":")
    module = _import_file(Path(file))
    function: RewardFunction | None = getattr(module, name, None)
    if not callable(function):
        known = [key for key, value in vars(module).items() if inspect.isfunction(value) and not key.startswith("_")]
        raise BadInputError(f"unknown reward function '{name}' in {file}; {suggest(name, known)}")
    return function


@cache
def _import_file(path: Path) -> ModuleType:
    # Under its own name, unless that would hide a module that is in use, as math.py would.
    name = f"_user_{path.stem}" if path.stem in sys.modules else path.stem
    spec = importlib.util.spec_from_file_location(name, path)
    if not path.is_file() or not spec or not spec.loader:
        raise BadInputError(f"unknown reward function: there is no Python file {path}")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    sys.path.insert(0, str(path.parent))
    try:
        spec.loader.exec_module(module)
    except (Exception, SystemExit) as error:  # User code may raise anything.
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == str(path)]
        place = f"{path}, line {lines[-1]}" if lines else path
        raise BadInputError(f"cannot load the reward file {place}: {type(error).__name__}: {error}") from None
    return module


if __name__ == "__main__":
    answer_calls(WeightedSum)
