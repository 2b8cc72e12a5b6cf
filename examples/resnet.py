"""ResNet-50 in Flax Linen, and the hints that pair it with Hugging Face's."""

import flax.linen as nn

HINTS = {
    "resnet.embedder.embedder": "stem",
    "resnet.encoder.stages.{stage}.layers.{block}": "block_{stage}_{block}",
    "layer.{n}": "unit_{n}",
    "convolution": "conv",
    "normalization": "norm",
    "classifier.1": "head",
}


class Unit(nn.Module):
    features: int
    size: int = 1
    stride: int = 1

    @nn.compact
    def __call__(self, x):
        # Explicit padding: at stride 2, "SAME" pads one side only, and torch both.
        x = nn.Conv(self.features, (self.size,) * 2, self.stride, self.size // 2, use_bias=False, name="conv")(x)
        return nn.BatchNorm(use_running_average=True, name="norm")(x)


class Bottleneck(nn.Module):
    features: int
    stride: int

    @nn.compact
    def __call__(self, x):
        y = nn.relu(Unit(self.features // 4, name="unit_0")(x))
        y = nn.relu(Unit(self.features // 4, 3, self.stride, name="unit_1")(y))
        y = Unit(self.features, name="unit_2")(y)
        return nn.relu(y + (x if x.shape == y.shape else Unit(self.features, 1, self.stride, name="shortcut")(x)))


class ResNet50(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.max_pool(nn.relu(Unit(64, 7, 2, name="stem")(images)), (3, 3), (2, 2), [(1, 1), (1, 1)])
        for stage, blocks in enumerate((3, 4, 6, 3)):
            for block in range(blocks):
                x = Bottleneck(256 << stage, 2 if stage and not block else 1, name=f"block_{stage}_{block}")(x)
        return nn.Dense(1000, name="head")(x.mean((1, 2)))
