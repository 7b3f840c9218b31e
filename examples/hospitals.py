"""Four hospitals learn to detect heart disease together, without pooling their patients.

python examples/hospitals.py --csv heart_4_hospitals.csv

The table is UCI's Heart Disease data (A. Janosi, W. Steinbrunn, M. Pfisterer and R. Detrano; CC BY 4.0):
its four `processed.*.data` files, joined under a header, with a `hospital` column.
"""

import tff_lite as tff  # isort: skip  (first, so that it can choose TensorFlow's start-up defaults)

import keras
import numpy as np
from absl import app, flags

_CSV = flags.DEFINE_string("csv", None, "The table of patients.", required=True)
_PLOT = flags.DEFINE_string("plot", None, "Where to save a plot of the run.")
_SEED = flags.DEFINE_integer("seed", 0, "Decides the split, the first weights and the shuffles.")


def main(_):
    keras.utils.set_random_seed(_SEED.value)
    datasets = tff.simulation.datasets

    patients = datasets.read_table(_CSV.value, "hospital", required=["num"])
    patients["ill"] = (patients.pop("num") > 0).astype(float)
    patients["chol"] = patients["chol"].replace(0, np.nan)  # Two hospitals write 0 for "not measured".
    train, test, preprocessing = datasets.load_table(
        patients, "hospital", "ill", categorical=["cp", "restecg", "slope", "thal"], seed=_SEED.value
    )

    model = keras.Sequential([keras.Input((preprocessing.num_features,)), keras.layers.Dense(1, "sigmoid")])
    model.compile(keras.optimizers.SGD(0.1), "binary_crossentropy", metrics=["accuracy"])
    history = tff.fit(model, train, rounds=30, batch_size=16, validation_data=test)

    print(f"\nOn each hospital's held-out patients:\n{tff.evaluate(model, test)}")
    print(f"\nBeside pooling the patients, and each hospital alone:\n{history.baselines(test)['accuracy']}")
    if _PLOT.value:
        history.plot(_PLOT.value)


if __name__ == "__main__":
    app.run(main)
