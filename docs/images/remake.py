"""Remake the pictures in this folder by running the code blocks of the guide."""

import contextlib
import re
import tempfile
from pathlib import Path

from PIL import Image

HERE = Path(__file__).resolve().parent
BLOCK = re.compile(r"^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)

with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
    exec("\n".join(BLOCK.findall((HERE.parent / "guide.md").read_text("utf-8"))), {})
    for path in Path().glob("*.png"):
        with Image.open(path) as picture:  # a palette makes the file about a third of the size
            picture.convert("RGB").quantize(128, Image.Quantize.FASTOCTREE).save(HERE / path.name, optimize=True)
