"""Fit from a file, save the model, and predict in another process that never sees the training rows."""

import subprocess
import sys
import tempfile
from pathlib import Path

from transreg import datasets, lm, load, predict, save

with tempfile.TemporaryDirectory() as directory:
    training, saved, new = (Path(directory, name) for name in ("mpg.csv", "model.json", "new.csv"))
    datasets.load("mpg").to_csv(training, index=False)
    new.write_text("displ,drv\n1.8,f\n5.7,r\n")

    save(lm("log(hwy) ~ ns(displ, 3) + drv", training), saved)
    training.unlink()

    # The file holds the knots, the levels and the coefficients.
    print(predict(load(saved), new, scale="original", interval="prediction").round(1))

    command = ["transreg", "predict", saved, new, "--scale", "original", "--interval", "prediction"]
    print(subprocess.run([sys.executable, "-m", *command], capture_output=True, text=True, check=True).stdout)
