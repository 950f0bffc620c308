"""pytorch-forecasting's quick start, which validates, and whose series differ in length."""

import pytest
from lightning_kit import assert_same_change, seeded, trainer, weights

from ort_strategy import ORTStrategy, report

pytestmark = pytest.mark.slow
forecasting = pytest.importorskip("pytorch_forecasting", reason="needs the extra `stacks`")


@pytest.mark.parametrize("name", ["TemporalFusionTransformer", "DeepAR"])
def test_a_fit_with_validation_takes_at_most_six_exports(name):
    from pytorch_forecasting.data.examples import generate_ar_data

    data = generate_ar_data(timesteps=100, n_series=20, seed=0)
    columns = {"time_idx": "time_idx", "target": "value", "group_ids": ["series"], "add_relative_time_idx": True}
    lengths = {"min_encoder_length": 10, "max_encoder_length": 30, "min_prediction_length": 1}
    training = forecasting.TimeSeriesDataSet(
        data[data.time_idx < 90], time_varying_unknown_reals=["value"], max_prediction_length=10, **columns, **lengths
    )
    validation = forecasting.TimeSeriesDataSet.from_dataset(training, data, predict=True, stop_randomization=True)

    def fit(strategy):
        model = seeded(lambda: getattr(forecasting, name).from_dataset(training, optimizer="sgd", learning_rate=0.1))
        start, loaders = weights(model), (training.to_dataloader(), validation.to_dataloader(train=False))
        seeded(lambda: trainer(strategy, limit_train_batches=4, num_sanity_val_steps=2).fit(model, *loaders))
        return model, start

    (eager, start), (model, _) = fit("auto"), fit(ORTStrategy({"strict": True, "torch_rng": True}))
    assert_same_change(start, weights(eager), weights(model))
    found = report(model)
    assert found.arithmetic.on_ort >= 0.9 * found.arithmetic.total > 0 and found.exports <= 6, str(found)
