"""A small trained model with samples, to try qtools on. NOTICE.txt gives the data's credit and licence."""

from dataclasses import dataclass
from pathlib import Path

__all__ = ["Example", "example"]

_CLASS_NAMES = (
    "T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot",
)  # fmt: skip


@dataclass(frozen=True)
class Example:
    model: Path  # a float .tflite: `image` [1, 28, 28, 1] from 0 to 1, to `probabilities` [1, 10]
    calibration: Path  # an .npz with `image`: 200 training images
    evaluation: Path  # an .npz with `image` and `labels`: 1000 test images
    class_names: tuple[str, ...]
    language_model: Path  # a float .tflite: 64 ASCII codes as `tokens`, to the logits of each next one


def example() -> Example:
    """The files of a MobileNet-like classifier of Fashion-MNIST (Zalando Research, MIT licence), and a tiny
    language model."""
    folder = Path(__file__).parent
    return Example(
        folder / "model.tflite",
        folder / "calibration.npz",
        folder / "evaluation.npz",
        _CLASS_NAMES,
        folder / "characters.tflite",
    )
