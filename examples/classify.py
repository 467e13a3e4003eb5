"""Reads scikit-learn's handwritten digits, to show that nothing here is tied to forecasting."""

import numpy as np
from sklearn.datasets import load_digits
from torch import nn

from trainkit_estimator import PTSEstimator, PTSPredictor, Standardize, Trainer


class Classifier(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(64, 256), nn.ReLU(), nn.Dropout(0.3), nn.Linear(256, 10)
        )

    def forward(self, pixels, label=None):
        """Return the loss if there is a label, and the digit if there is none."""
        scores = self.layers(pixels)
        return scores.argmax(1) if label is None else nn.functional.cross_entropy(scores, label)


class DigitEstimator(PTSEstimator):
    def create_transformation(self):
        return Standardize("pixels")

    def create_training_network(self, device):
        return Classifier().to(device)

    def create_predictor(self, transformation, trained_network, device):
        return PTSPredictor(trained_network, 256, None, None, device, transformation)


def main():
    images, labels = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(labels))
    entries = [{"pixels": images[i], "label": labels[i]} for i in order]
    test, validation, training = entries[:400], entries[400:600], entries[600:]

    trainer = Trainer(epochs=50, num_batches_per_epoch=None, patience=10, seed=0)
    predictor = DigitEstimator(trainer).train(training, validation)

    guesses = predictor.predict({"pixels": entry["pixels"]} for entry in test)
    accuracy = np.mean([guess == entry["label"] for guess, entry in zip(guesses, test)])
    print(f"Accuracy on {len(test)} unseen digits: {accuracy:.1%}")


if __name__ == "__main__":
    main()
