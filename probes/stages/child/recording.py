"""Following what a side is, such as a generator or a module, and telling of each stage that it gives."""

from __future__ import annotations

import dis
import functools
import inspect
import itertools
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

MOST_CALLS = 4


class Recorder:
    """`side` is the Server."""

    def __init__(self, side: Any, module_inputs: bool) -> None:
        self._side, self._module_inputs = side, module_inputs
        self._tensors, self._modules, self._files = side.tensors, side.modules, side.files

    def follow(self, subject: Any) -> None:
        """A function may give stages, or a module or another function that does."""
        for _ in range(MOST_CALLS):
            pair = isinstance(subject, (tuple, list)) and len(subject) == 2 and self._modules.is_module(subject[0])
            if pair or self._modules.is_module(subject):
                subject = self._run_module(*(subject if pair else (subject, None)))
            elif callable(subject) and not self._tensors.library_of(subject):
                subject = self._side.arguments.call(subject)
            else:
                break
        if inspect.isgenerator(subject):
            self._drain(subject)
        elif inspect.iscoroutine(subject) or inspect.isasyncgen(subject):
            self._side.refuse("is async. Name a plain function or generator")
        elif isinstance(subject, Mapping) or self._is_pair(subject):
            self._give(self._modules.OUTPUT, subject)
        elif isinstance(subject, Iterable) and not isinstance(subject, str) and not self._tensors.library_of(subject):
            for position, item in zip(getattr(subject, "_fields", range(sys.maxsize)), subject):
                self._give(str(position), item)
        elif subject is not None:
            self._give(self._modules.OUTPUT, subject)

    def _run_module(self, model: Any, examples: Any) -> Any:
        """Returns its generator, if its forward names the stages itself."""
        call = self._side.arguments.for_module(model, examples)
        if training := self._modules.training_layers(model):
            self._side.note("training", f"is in training mode, which changes what {training[0]} computes. Call .eval()")
        on_output = functools.partial(self.record, hooked=True)
        on_input = functools.partial(self.record, hooked=True, event="module_input") if self._module_inputs else None
        with self._modules.hooked(model, on_output, on_input) as refused:
            output = call()
        if refused:
            self._side.note("unhooked", f"has TorchScript modules, such as {refused[0]}, whose stages cannot be seen")
        if inspect.isgenerator(output):
            return output
        is_object = not self._tensors.library_of(output) and not isinstance(output, (Mapping, tuple, list))
        self.record(self._modules.OUTPUT, getattr(output, "__dict__", output) if is_object else output, hooked=True)
        return None

    def _drain(self, generator: Any) -> None:
        """Each yield is answered with its own value, or in isolated mode with the baseline's."""
        answer, position = None, 0
        while True:
            try:
                item = generator.send(answer)
            except StopIteration as stop:
                if stop.value is not None:
                    self._give(self._modules.OUTPUT, stop.value)
                return
            overwritten: list[Callable[[], bool]] = []
            uses_answer = _uses_answer(generator)
            answer = self._give(str(position), item, overwritten, uses_answer)
            answer, item, position = answer if uses_answer else None, None, position + 1
            if not all(is_held() for is_held in overwritten):
                self._side.tell("not_fed")

    def _is_pair(self, item: Any) -> bool:
        return isinstance(item, (tuple, list)) and len(item) == 2 and any(isinstance(each, str) for each in item)

    def _give(self, fallback: str, item: Any, overwritten: Any = None, can_replace: bool = False) -> Any:
        name, value = "" if isinstance(item, Mapping) else fallback, item
        if self._is_pair(item):
            name, value = item if isinstance(item[0], str) else item[::-1]
        elif isinstance(item, tuple) and len(item) == 2 and type(item[0]) is int:  # as enumerate gives
            name, value = item
        # What is not given by a running generator has been computed already, and cannot be fed anything.
        return self.record(name, value, live=overwritten is not None, overwritten=overwritten, can_replace=can_replace)

    def record(
        self,
        name: Any,
        value: Any,
        *,
        hooked: bool = False,
        live: bool = True,
        event: str = "stage",
        overwritten: list[Callable[[], bool]] | None = None,
        can_replace: bool = True,
    ) -> Any:
        """Returns what the side should go on with."""
        try:
            if not hooked and (hollow := self._tensors.without_tensor(str(name), value)):
                self._side.note("skipped", f"gives no tensor for {', '.join(hollow[:6])}, so nothing there is compared")
            parts = itertools.count()  # of those that are tensors, so that the first of them begins a new value
            for full_name, leaf in self._tensors.leaves(str(name), value):
                if not (entry := self._write(full_name, leaf, hooked, event)):
                    continue
                entry.update(name=full_name, call=str(name), part=next(parts), live=live, hooked=hooked)
                if not (feed := self._side.tell(event, **entry).get("feed")):
                    continue
                if self._files.overwrite(leaf, feed):
                    if overwritten is not None:
                        overwritten.append(self._tensors.watch_memory(leaf))
                elif can_replace and leaf is value and (made := self._files.remade(leaf, feed)) is not None:
                    return made
                else:
                    self._side.tell("not_fed")
        except self._tensors.Unreadable as error:
            self._side.refuse(f'gave the stage "{name}", which {error}')
        return value

    def _write(self, name: str, leaf: Any, hooked: bool, event: str) -> Any:
        if (library := self._tensors.library_of(leaf)) is None:
            if not hooked:
                raise self._tensors.Unreadable(
                    f"holds a {type(leaf).__name__}. Yield (name, tensor), with a numpy, torch or ttnn tensor"
                )
            if event == "stage":
                self._side.note("skipped", f"gives a {type(leaf).__name__}, which is no tensor and is not compared")
            return None
        try:
            if library == "ttnn":
                self._side.devices.vouch_for(leaf)
            return self._files.write(leaf)
        except OSError as error:
            return self._side.tell("unavailable", message=f'could not save "{name}": {error.strerror}. Check TMPDIR')


def _uses_answer(generator: Any) -> bool:
    """Whether it waits at `x = yield ...`, and not at a bare yield."""
    while generator.gi_yieldfrom is not None:
        generator = generator.gi_yieldfrom
        if not inspect.isgenerator(generator):
            return False
    return _keeps_value(generator.gi_code, generator.gi_frame.f_lasti)


@functools.lru_cache(1024)
def _keeps_value(code: Any, offset: int) -> bool:
    following = (each.opname for each in dis.get_instructions(code) if each.offset > offset)
    return next((name for name in following if name != "RESUME"), "POP_TOP") != "POP_TOP"
