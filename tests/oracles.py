"""Reference implementations of the transformations, with one library call per image, for tests and benchmarks.

Each maps a float32 [H,W,C] array in [0,1] to another. The parameters are independent of those in the catalog.
"""

import io
import warnings
from functools import partial

import cv2
import numpy as np
import torch
from PIL import Image
from scipy import ndimage
from skimage import color, filters, morphology, restoration, transform, util
from sklearn.cluster import MiniBatchKMeans


def to_uint8(image):
    return np.rint(image * 255).astype(np.uint8)


def apply_per_channel(function):
    return lambda image: np.stack([function(np.ascontiguousarray(plane)) for plane in image.transpose(2, 0, 1)], -1)


def rotate_image(image, degrees):
    height, width = image.shape[:2]
    return cv2.warpAffine(
        image, cv2.getRotationMatrix2D(((width - 1) / 2, (height - 1) / 2), degrees, 1), (width, height)
    )


def shift_image(image, right, down):
    height, width = image.shape[:2]
    return cv2.warpAffine(
        image, np.float32([[1, 0, 0.15 * right * width], [0, 1, 0.15 * down * height]]), (width, height)
    )


def warp_affine(image, points):
    size = image.shape[1::-1]
    source_points = np.float32([(0.25, 0.25), (0.25, 0.5), (0.5, 0.25)]) * np.float32(size)
    return cv2.warpAffine(image, cv2.getAffineTransform(source_points, np.float32(points) * np.float32(size)), size)


def apply_cartoon_effect(image, method, levels, passes, block, offset, diameter, sigma):
    colors = pixels = to_uint8(image)
    sizes = []
    for _ in range(levels):
        sizes.append(colors.shape[:2])
        colors = cv2.pyrDown(colors)
    for _ in range(passes):
        colors = cv2.bilateralFilter(colors, diameter, sigma, 30)
    for height, width in reversed(sizes):
        colors = cv2.pyrUp(colors)[:height, :width]
    grayscale = cv2.cvtColor(pixels, cv2.COLOR_RGB2GRAY) if pixels.shape[2] == 3 else pixels
    mask = cv2.adaptiveThreshold(cv2.medianBlur(grayscale, 3), 255, method, cv2.THRESH_BINARY, block, offset)
    return cv2.bitwise_and(colors, colors, mask=mask) / np.float32(255)


def to_lab(image):
    return color.rgb2lab(np.broadcast_to(image, (*image.shape[:2], 3)))


def quantize_colors(image, clusters):
    lab = to_lab(image)
    model = MiniBatchKMeans(clusters, random_state=0)
    labels = model.fit_predict(lab.reshape(-1, 3))
    return color.lab2rgb(model.cluster_centers_[labels].reshape(lab.shape))[..., : image.shape[2]]


def distort_image(image, axis):
    result = image.copy()
    lines = result.swapaxes(0, 1) if axis == "x" else result
    for index, line in enumerate(lines):
        line[:] = np.roll(line, int(len(line) / 5 * np.sin(2 * np.pi * index / len(lines))), axis=0)
    return result


def compute_edges(image, operator):
    grayscale = color.rgb2gray(image) if image.shape[2] == 3 else image[..., 0]
    return np.repeat(operator(grayscale)[..., None], image.shape[2], 2)


def encode_and_decode(image, name, **options):
    pil_image = Image.fromarray(to_uint8(image if image.shape[2] == 3 else image[..., 0]))
    buffer = io.BytesIO()
    pil_image.save(buffer, name, **options)
    return np.asarray(Image.open(buffer).convert(pil_image.mode)) / np.float32(255)


def denoise_non_local_means(image, fast):
    sigma = restoration.estimate_sigma(image, average_sigmas=True, channel_axis=-1)
    return restoration.denoise_nl_means(image, 5, 6, 0.8 * sigma, fast_mode=fast, channel_axis=-1)


def reconstruct_plane(plane, inverse, start, stop):
    height, width = plane.shape
    side = max(height, width)
    top = (side - height) // 2
    left = (side - width) // 2
    square = np.pad(plane.astype(float), ((top, side - height - top), (left, side - width - left)))
    angles = np.linspace(start, stop, 28, endpoint=False)
    return inverse(transform.radon(square, angles), angles)[top : top + height, left : left + width]


def compute_rank_gradient(plane):
    return filters.rank.gradient(filters.rank.median(to_uint8(plane), morphology.disk(2)), morphology.disk(1)) / 255


FEATURE_STATISTICS = {"mean": 0.3, "deviation": 0.35}
_SHIFT_DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
_SHIFT_DIRECTIONS |= {"top_left": (-1, -1), "top_right": (1, -1), "bottom_left": (-1, 1), "bottom_right": (1, 1)}
_AFFINE_TARGET_POINTS = {
    "vertical_compress": [(0.25, 0.32), (0.25, 0.48), (0.5, 0.32)],
    "vertical_stretch": [(0.25, 0.2), (0.25, 0.55), (0.5, 0.2)],
    "horizontal_compress": [(0.32, 0.25), (0.32, 0.5), (0.43, 0.25)],
    "horizontal_stretch": [(0.2, 0.25), (0.2, 0.5), (0.55, 0.25)],
    "both_compress": [(0.28, 0.28), (0.28, 0.47), (0.47, 0.28)],
    "both_stretch": [(0.22, 0.22), (0.22, 0.55), (0.55, 0.22)],
}
_MORPHOLOGY_OPERATIONS = {"erosion": cv2.MORPH_ERODE, "dilation": cv2.MORPH_DILATE, "opening": cv2.MORPH_OPEN}
_MORPHOLOGY_OPERATIONS |= {"closing": cv2.MORPH_CLOSE, "gradient": cv2.MORPH_GRADIENT}
_MEAN = cv2.ADAPTIVE_THRESH_MEAN_C
_GAUSSIAN = cv2.ADAPTIVE_THRESH_GAUSSIAN_C
_CARTOON_PRESETS = {
    "mean_type1": (_MEAN, 0, 3, 9, 9, 9, 300),
    "mean_type2": (_MEAN, 1, 100, 3, 9, 9, 300),
    "mean_type3": (_MEAN, 2, 0, 9, 7, 9, 100),
    "mean_type4": (_MEAN, 0, 3, 5, 5, 25, 300),
    "gaussian_type1": (_GAUSSIAN, 1, 10, 9, 9, 250, 300),
    "gaussian_type2": (_GAUSSIAN, 1, 100, 3, 9, 250, 300),
    "gaussian_type3": (_GAUSSIAN, 2, 0, 9, 7, 250, 100),
    "gaussian_type4": (_GAUSSIAN, 1, 10, 5, 5, 25, 300),
}
_NOISE_MODES = {name: name for name in ("gaussian", "localvar", "poisson", "salt", "pepper", "speckle")} | {
    "salt_pepper": "s&p"
}
_RNG = np.random.default_rng(0)

ORACLES = {
    **{f"rotate{degrees}": partial(rotate_image, degrees=degrees) for degrees in (90, 180, 270)},
    **{f"shift_{direction}": partial(shift_image, right=x, down=y) for direction, (x, y) in _SHIFT_DIRECTIONS.items()},
    **{
        f"flip_{axis}": partial(cv2.flip, flipCode=code)
        for axis, code in (("horizontal", 1), ("vertical", 0), ("both", -1))
    },
    **{
        f"affine_{direction}": partial(warp_affine, points=points)
        for direction, points in _AFFINE_TARGET_POINTS.items()
    },
    **{
        f"morph_{kind}": partial(cv2.morphologyEx, op=op, kernel=np.ones((2, 2), np.uint8))
        for kind, op in _MORPHOLOGY_OPERATIONS.items()
    },
    "augment_samplewise_std_norm": lambda image: (image - image.mean()) / (image.std() + 1e-6),
    "augment_feature_std_norm": lambda image: (image - FEATURE_STATISTICS["mean"]) / FEATURE_STATISTICS["deviation"],
    **{
        f"cartoon_{name}": lambda image, values=values: apply_cartoon_effect(image, *values)
        for name, values in _CARTOON_PRESETS.items()
    },
    **{f"quant_{count}_clusters": partial(quantize_colors, clusters=count) for count in (4, 8)},
    **{f"distort_{axis}": partial(distort_image, axis=axis) for axis in "xy"},
    **{f"noise_{name}": partial(util.random_noise, mode=mode, rng=_RNG) for name, mode in _NOISE_MODES.items()},
    **{
        f"filter_{name}": partial(compute_edges, operator=getattr(filters, name))
        for name in ("sobel", "roberts", "scharr", "prewitt")
    },
    "filter_gaussian": partial(ndimage.gaussian_filter, sigma=(1, 1, 0)),
    "filter_median": partial(ndimage.median_filter, size=(3, 3, 1)),
    "filter_minimum": partial(ndimage.minimum_filter, size=(3, 3, 1)),
    "filter_maximum": partial(ndimage.maximum_filter, size=(3, 3, 1)),
    "filter_rank": partial(ndimage.rank_filter, rank=5, size=(3, 3, 1)),
    "filter_entropy": apply_per_channel(
        lambda plane: filters.rank.entropy(to_uint8(plane), morphology.disk(2)) / np.log2(13)
    ),
    **{
        f"compress_jpeg_quality_{quality}": partial(encode_and_decode, name="JPEG", quality=quality)
        for quality in (80, 50, 30, 10)
    },
    **{
        f"compress_png_compression_{level}": partial(encode_and_decode, name="PNG", compress_level=level)
        for level in (1, 5, 8)
    },
    "denoise_tv_chambolle": partial(restoration.denoise_tv_chambolle, weight=0.4, channel_axis=-1),
    # With channel_axis, scikit-image starts each channel from the one source_points, so each channel gets its own call.
    "denoise_tv_bregman": apply_per_channel(partial(restoration.denoise_tv_bregman, weight=2)),
    "denoise_wavelet": partial(restoration.denoise_wavelet, wavelet="haar", method="VisuShrink", channel_axis=-1),
    "denoise_nl_means": partial(denoise_non_local_means, fast=False),
    "denoise_nl_means_fast": partial(denoise_non_local_means, fast=True),
    "geo_swirl": partial(transform.swirl, strength=3, radius=65, mode="reflect"),
    "geo_iradon": apply_per_channel(partial(reconstruct_plane, inverse=transform.iradon, start=-100, stop=128)),
    "geo_iradon_sart": apply_per_channel(
        partial(reconstruct_plane, inverse=transform.iradon_sart, start=-150, stop=150)
    ),
    "seg_gradient": apply_per_channel(compute_rank_gradient),
    "compress_webp": partial(encode_and_decode, name="WEBP", quality=50),
}


def to_arrays(images):
    return np.ascontiguousarray(images.permute(0, 2, 3, 1).numpy())


def apply_oracle(oracle, images):
    """Apply `oracle` to each of `images` [N,C,H,W], and return the clipped outputs as one tensor."""
    with warnings.catch_warnings(action="ignore"):
        outputs = np.stack([oracle(image).reshape(image.shape) for image in to_arrays(images)])
    return torch.from_numpy(outputs).float().clamp(0, 1).permute(0, 3, 1, 2)
