"""The twin of `benchmarks.networks.decoder`."""

from torch import nn

from .diffusion import NormFirstBlock, norm_first_conv
from .layers import Conv
from .workload import Workload, images

_LATENT_CHANNELS = 4


def workload(tiny: bool) -> Workload:
    batch, size, widths = (1, 4, (16, 8)) if tiny else (4, 64, (512, 512, 256, 128))
    model = nn.Sequential(Conv(_LATENT_CHANNELS, widths[0], 3))
    for channels, width in zip((widths[0], *widths), widths[:-1]):
        model.extend(
            [NormFirstBlock(channels, width), nn.Upsample(scale_factor=2), Conv(width, width, 3)]
        )
    model.extend([NormFirstBlock(widths[-2], widths[-1]), norm_first_conv(widths[-1], 3)])
    return Workload(model, images(batch, size, _LATENT_CHANNELS))
