import os
import pathlib
import subprocess
import sys
import zipfile

ROOT = pathlib.Path(__file__).parents[1]
ONE_ROUND = """
import sys
sys.addaudithook(lambda event, _: sys.exit(event) if event == "socket.connect" else None)
import tff_lite as tff, keras, numpy as np
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, kernel_initializer="zeros")])
model.compile(keras.optimizers.SGD(0.25), "mse")
tff.fit(model, {"a": (np.ones((4, 1), "float32"), np.ones((4, 1), "float32"))}, rounds=1, verbose=False)
print(tff.__file__.startswith(sys.argv[1]), "tf_keras" in sys.modules, model.get_weights()[0].item())
"""


def test_the_wheel_is_pure_python_and_trains_with_keras_3_alone(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "--target", "wheel", "--directory", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True)
    [wheel] = tmp_path.glob("*-py3-none-any.whl")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    environment = {name: value for name, value in os.environ.items() if not name.startswith(("TF_", "KERAS"))}

    output = subprocess.check_output(
        [sys.executable, "-c", ONE_ROUND, tmp_path], cwd=tmp_path, env=environment, text=True
    )

    assert output.split() == ["True", "False", "0.5"]
