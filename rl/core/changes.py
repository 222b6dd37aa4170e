"""Changing an agent's key in mid-run: the value reaches all its users, or the assignment raises."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from numbers import Real
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from rl.core.checks import Check, annotated_check
from rl.core.errors import ArgumentError, ConfigError

Place = tuple[Any, str]  # An object, and the name of its attribute.


class Key(NamedTuple):
    """How a key changes in mid-run. By default the agent reads it from its attribute of the same name."""

    places: Sequence[Place] = ()  # Where else the value is kept.
    check: Check | None = None  # By default, the check in the agent's annotation of the key.
    shown: bool = True  # Whether the agent has it as an attribute. False for a value that training changes.
    trained: str = ""  # While training changes the value: under which setting. It then takes no schedule.


def plain_keys(*names: str) -> dict[str, Key]:
    """Keys that the agent keeps only as attributes of the same names."""
    return dict.fromkeys(names, Key())


class Keyed(nn.Module):
    """A module whose constructor's keys can be assigned as attributes, once `declare_keys` has been called.

    A changeable key is also a plain attribute. Reading one costs nothing, `compile` treats it like any other
    number, and a resume restores it by assignment.
    """

    _key_names: tuple[str, ...] = ()

    def changeable_keys(self) -> dict[str, Key]:
        """All other keys are fixed. A subclass's own key needs no entry if it is kept as an attribute."""
        return {}

    def idle_keys(self) -> dict[str, str]:
        """The keys that have no effect at the other keys' present values, each with the reason."""
        return {}

    def declare_keys(self, given: Mapping[str, Any], own: Collection[str] = ()) -> None:
        """Called after the constructor with its `given` keys. `own` names the keys that subclasses add."""
        keys, record = self.changeable_keys(), _records.setdefault(self, _Record())
        for name, key in keys.items():
            held = {getattr(*place) for place in key.places}
            if key.shown and held and not hasattr(self, name):
                vars(self)[name] = getattr(*key.places[0])
            elif key.shown and held and is_plain(value := getattr(self, name)) and value not in held:
                # A subclass's constructor has set the attribute. If it kept its argument there and passed
                # another value up, such as gamma**2, the value that it passed up must stay.
                if value == given.get(name):
                    record.conflicting.append(name)
                else:
                    self._change(name, key, value)
        # A subclass's attribute stays an ordinary attribute, even if it has a key's name.
        ordinary = {
            name
            for name, value in vars(self).items()
            if (
                not keys[name].shown or not (is_plain(value) or isinstance(value, Tensor))
                if name in keys
                else name in own or not is_plain(value) or (value is None and given.get(name) is not None)
            )
        }
        ordinary.update(record.conflicting)
        record.fixed = {name: value for name, value in given.items() if name not in {*keys, *ordinary}}
        vars(self)["_key_names"] = tuple(sorted({*given, *keys} - ordinary))

    def overwritten_keys(self) -> list[str]:
        """The keys that a subclass's constructor has reassigned, to no effect, after they were used."""
        record = _records.get(self, _Record())
        changed = [name for name, value in record.fixed.items() if vars(self).get(name, value) != value]
        return changed + record.conflicting

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._key_names:
            self.set_key(name, value)
        else:
            super().__setattr__(name, value)

    def can_change(self, name: str) -> bool:
        return name in self.changeable_keys()

    def leave_to_schedule(self, name: str) -> None:
        """From now on an assignment to the key raises, since the schedule would overwrite it."""
        keys = self.changeable_keys()
        if name in keys and keys[name].trained:
            raise ConfigError(f"agent.{name} is set by training, {keys[name].trained}. Turn that off.")
        names = {name} | ({f"{name}_schedule"} & keys.keys())
        _records.setdefault(self, _Record()).scheduled |= dict.fromkeys(names, name)
        vars(self)["_key_names"] = tuple(sorted({*self._key_names, *names}))

    def set_key(self, name: str, value: Any, forced: bool = False) -> None:
        """Runs for `agent.NAME = value`, where NAME is a key.

        The run's own changes are `forced`: they also set a key that is scheduled, or idle for now.
        """
        key, present = self.changeable_keys().get(name), getattr(self, name, None)
        if scheduled := _records.get(self, _Record()).scheduled.get(name):
            if not forced:
                raise ConfigError(f"agent.{name} cannot be assigned, as schedules.{scheduled} sets it.")
            key = key or Key()
        if not is_plain(value) and (not key.places if key else not is_plain(present)):
            super().__setattr__(name, value)  # A tensor for a coefficient, or a part named like a key.
            return
        if isinstance(value, (Tensor, np.ndarray, np.generic)) and value.reshape(-1).shape == (1,):
            value = value.item()
        if key is None:
            if not is_plain(value) or _records.get(self, _Record()).fixed.get(name, self) != value:
                raise ConfigError(
                    f"agent.{name} cannot change once the agent is built. Give it on the command line. "
                    "If it is an attribute of your subclass, rename that attribute. These keys can change: "
                    f"{', '.join(sorted(self.changeable_keys())) or 'its own attributes'}."
                )
        elif not forced and (why := self.idle_keys().get(name)) and value != present:
            raise ConfigError(f"agent.{name} has no effect {why}.")
        else:
            self._change(name, key, value)

    def _change(self, name: str, key: Key, value: Any) -> None:
        check = key.check or annotated_check(type(self), name)
        try:
            value = check(name, value) if check else value
        except ArgumentError as error:
            raise ConfigError(f"agent.{error}") from None
        if len({getattr(*place) for place in key.places} - {value}) > 1:
            raise ConfigError(
                f"agent.{name} stands for several values, which have been set apart. Set each where it is."
            )
        for owner, attribute in (*key.places, *_records.get(self, _Record()).places.get(name, ())):
            setattr(owner, attribute, value)
        if key.shown and name not in self._modules and not callable(getattr(type(self), name, None)):
            super().__setattr__(name, value)


class _Record:
    """An agent's fixed keys and buffer. As attributes, `compile` and checkpoints would have to track them."""

    def __init__(self) -> None:
        self.fixed: dict[str, Any] = {}
        self.conflicting: list[str] = []  # Changeable keys whose attribute differs from the value in use.
        self.scheduled: dict[str, str] = {}  # The keys that a schedule sets, each with that schedule's key.
        self.places: dict[str, list[Place]] = {}  # Where a subclass's parts keep a key.
        self.buffer: Callable[[], Any] = lambda: None


_records: weakref.WeakKeyDictionary[Keyed, _Record] = weakref.WeakKeyDictionary()


def note_buffer(agent: Keyed, buffer: Any) -> None:
    _records.setdefault(agent, _Record()).buffer = weakref.ref(buffer)


def add_places(agent: Keyed, name: str, places: Sequence[Place]) -> None:
    """From now on, a change of the key also reaches these places."""
    _records.setdefault(agent, _Record()).places.setdefault(name, []).extend(places)


def buffer_of(agent: Keyed) -> Any:
    """The buffer that the agent learns from; None outside a run."""
    return _records.get(agent, _Record()).buffer()


def is_plain(value: Any) -> bool:
    return value is None or isinstance(value, (Real, str, np.generic))
