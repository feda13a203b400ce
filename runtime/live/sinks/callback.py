"""Predictions for a function of the user's."""

from copy import copy

from limphome.runtime.inference.prediction import Prediction
from limphome.runtime.live.consumer_queue import ConsumerQueue
from limphome.runtime.live.monitor import RunSummary
from limphome.runtime.live.sinks.base import Sink


class CallbackSink(Sink):
    def __init__(self, queue: ConsumerQueue[Prediction]) -> None:
        self._queue = queue

    def put(self, prediction: Prediction) -> None:
        self._queue.put(copy(prediction))

    def problems(self) -> list[str]:
        if not self._queue.lost:
            return []
        return ["The consumer of the predictions is too slow, and loses the oldest."]

    def count_losses(self, summary: RunSummary) -> None:
        summary.undelivered = self._queue.lost
