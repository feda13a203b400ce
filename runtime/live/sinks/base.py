"""What takes a run's predictions, beside the recording."""

from abc import ABC, abstractmethod

from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.live.monitor import RunSummary


class Sink(ABC):
    @abstractmethod
    def put(self, prediction: Prediction) -> None:
        """Take a prediction, on the tick's thread. This must neither block nor raise."""

    @abstractmethod
    def problems(self) -> list[str]:
        """Return a sentence for each thing that has gone wrong so far. A run tells each once."""

    @abstractmethod
    def count_losses(self, summary: RunSummary) -> None:
        """Enter the predictions that did not get through."""
