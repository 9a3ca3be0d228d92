"""A user-defined `evaluate` metric, for testing `score --metric`."""

import datasets
import evaluate


class LongerPredictions(evaluate.Metric):
    def _info(self):
        features = datasets.Features({name: datasets.Value("string") for name in ("predictions", "references")})
        return evaluate.MetricInfo(description="", citation="", features=features)

    def _compute(self, predictions, references):
        is_longer = [len(prediction) > len(reference) for prediction, reference in zip(predictions, references)]
        return {"count": is_longer.count(True)}
