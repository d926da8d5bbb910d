"""How confident and how right a teacher's opinions of whole images are."""

import statistics

import numpy as np


class Opinions:
    """Has, for each image, the top class's probability.

    Where the image's own class is known, it also has that class's, and whether it is the top one.
    """

    def __init__(self) -> None:
        self.top: list[float] = []
        self.own: list[float] = []
        self.right: list[bool] = []
        self._chance = 0.0

    def add(self, probabilities: np.ndarray, label: int | None) -> None:
        self._chance = 1 / len(probabilities)
        self.top.append(float(probabilities.max()))
        if label is not None:
            self.own.append(float(probabilities[label]))
            self.right.append(int(probabilities.argmax()) == label)

    def strength(self) -> float:
        """The mean probability of the images' classes or else the top ones: 0 is chance, 1 sure."""
        if not self.top or self._chance == 1:
            return 0.0
        return (statistics.fmean(self.own or self.top) - self._chance) / (1 - self._chance)

    def __str__(self) -> str:
        text = f"the top class's median probability is {statistics.median(self.top):.2f}"
        if not self.own:
            return text
        return (
            f"{text}; the folder's class has {statistics.median(self.own):.2f}, and is the top one "
            f'in {statistics.fmean(self.right):.0%}'
        )
