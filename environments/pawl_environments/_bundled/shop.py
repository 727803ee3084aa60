"""What the bundled environments draw their tasks from."""

from abc import abstractmethod
from collections.abc import Iterable
from random import Random

from pawl_environments._types import Environment, Task

ITEMS = ("lamp", "kettle", "chair", "rug", "clock", "mirror", "vase", "toaster", "blanket", "desk", "fan", "shelf")
COLOURS = ("red", "blue", "green", "white", "black", "grey", "yellow", "brown", "pink", "orange")

_TASKS = 2000


class Generated(Environment):
    def tasks(self) -> Iterable[Task]:
        return (self.draw(Random(seed)) for seed in range(_TASKS))

    @abstractmethod
    def draw(self, rng: Random) -> Task: ...
