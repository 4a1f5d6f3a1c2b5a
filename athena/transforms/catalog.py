"""Every built-in transformation by name, with the Athena paper's presets for 28x28 images, and the built-in sets."""

from athena.core.errors import build_unknown_name_error
from athena.transforms.builtin import CatalogEntry
from athena.transforms.ops import (
    cartoon,
    clustering,
    codecs,
    entropy,
    filters,
    geometry,
    intensity,
    masks,
    noise,
    non_local_means,
    radon,
    rank_filters,
    total_variation,
    wavelets,
)

_SHIFT_DIRECTIONS = {
    "left": (-1, 0),
    "right": (1, 0),
    "up": (0, -1),
    "down": (0, 1),
    "top_left": (-1, -1),
    "top_right": (1, -1),
    "bottom_left": (-1, 1),
    "bottom_right": (1, 1),
}
# The fractions to which 0.25 and 0.5 of each side move: (width, height).
_AFFINE_CONTROL_POINTS = {
    "vertical_compress": ([0.25, 0.5], [0.32, 0.48]),
    "vertical_stretch": ([0.25, 0.5], [0.2, 0.55]),
    "horizontal_compress": ([0.32, 0.43], [0.25, 0.5]),
    "horizontal_stretch": ([0.2, 0.55], [0.25, 0.5]),
    "both_compress": ([0.28, 0.47], [0.28, 0.47]),
    "both_stretch": ([0.22, 0.55], [0.22, 0.55]),
}
_CARTOON_PARAMETERS = ("levels", "passes", "block", "offset", "diameter", "sigma_colour")
_CARTOON_PRESETS = {
    "mean": [(0, 3, 9, 9, 9, 300), (1, 100, 3, 9, 9, 300), (2, 0, 9, 7, 9, 100), (0, 3, 5, 5, 25, 300)],
    "gaussian": [(1, 10, 9, 9, 250, 300), (1, 100, 3, 9, 250, 300), (2, 0, 9, 7, 250, 100), (1, 10, 5, 5, 25, 300)],
}

_ATHENA72: dict[str, CatalogEntry] = {
    **{f"rotate{degrees}": CatalogEntry(geometry.rotate_images, {"degrees": degrees}) for degrees in (90, 180, 270)},
    **{
        f"shift_{direction}": CatalogEntry(geometry.shift_images, {"right": 0.15 * x, "down": 0.15 * y})
        for direction, (x, y) in _SHIFT_DIRECTIONS.items()
    },
    **{
        f"flip_{axis}": CatalogEntry(geometry.flip_images, {"axis": axis})
        for axis in ("horizontal", "vertical", "both")
    },
    **{
        f"affine_{direction}": CatalogEntry(geometry.stretch_images, {"across": x, "down": y})
        for direction, (x, y) in _AFFINE_CONTROL_POINTS.items()
    },
    **{
        f"morph_{kind}": CatalogEntry(rank_filters.apply_morphology, {"kind": kind}, "smooth")
        for kind in ("erosion", "dilation", "opening", "closing", "gradient")
    },
    "augment_samplewise_std_norm": CatalogEntry(intensity.standardize_per_image, gradient="smooth"),
    "augment_feature_std_norm": CatalogEntry(
        intensity.standardize_per_channel, gradient="smooth", compute_statistics=intensity.compute_channel_statistics
    ),
    **{
        f"cartoon_{window}_type{number}": CatalogEntry(
            cartoon.apply_cartoon_effect,
            {"window": window, **dict(zip(_CARTOON_PARAMETERS, values, strict=True))},
            "smooth",
        )
        for window, presets in _CARTOON_PRESETS.items()
        for number, values in enumerate(presets, 1)
    },
    **{
        f"quant_{count}_clusters": CatalogEntry(clustering.quantize_colors, {"clusters": count}, "identity")
        for count in (4, 8)
    },
    **{f"distort_{axis}": CatalogEntry(geometry.distort_images, {"axis": axis}) for axis in "xy"},
    "noise_gaussian": CatalogEntry(noise.add_gaussian_noise, is_randomized=True),
    "noise_localvar": CatalogEntry(noise.add_local_variance_noise, is_randomized=True),
    # ONNX has no operator for Poisson samples.
    "noise_poisson": CatalogEntry(
        noise.add_poisson_noise, gradient="identity", is_randomized=True, is_capturable=False
    ),
    "noise_salt": CatalogEntry(noise.add_salt_and_pepper_noise, {"salt": 1.0}, is_randomized=True),
    "noise_pepper": CatalogEntry(noise.add_salt_and_pepper_noise, {"salt": 0.0}, is_randomized=True),
    "noise_salt_pepper": CatalogEntry(noise.add_salt_and_pepper_noise, is_randomized=True),
    "noise_speckle": CatalogEntry(noise.add_speckle_noise, is_randomized=True),
    **{
        f"filter_{name}": CatalogEntry(filters.compute_edge_magnitude, {"operator": name})
        for name in ("sobel", "roberts", "scharr", "prewitt")
    },
    "filter_gaussian": CatalogEntry(filters.apply_gaussian_filter),
    "filter_median": CatalogEntry(rank_filters.apply_median_filter, gradient="smooth"),
    "filter_minimum": CatalogEntry(rank_filters.apply_minimum_filter, gradient="smooth"),
    "filter_maximum": CatalogEntry(rank_filters.apply_maximum_filter, gradient="smooth"),
    "filter_rank": CatalogEntry(rank_filters.apply_rank_filter, gradient="smooth"),
    "filter_entropy": CatalogEntry(entropy.compute_local_entropy, gradient="smooth"),
    **{
        f"compress_jpeg_quality_{quality}": CatalogEntry(codecs.compress_jpeg, {"quality": quality}, "smooth")
        for quality in (80, 50, 30, 10)
    },
    **{
        f"compress_png_compression_{level}": CatalogEntry(
            intensity.reduce_bit_depth, {"bits": 8}, "identity", alias_of="bit_depth"
        )
        for level in (1, 5, 8)
    },
    "denoise_tv_chambolle": CatalogEntry(total_variation.denoise_chambolle, gradient="smooth"),
    "denoise_tv_bregman": CatalogEntry(total_variation.denoise_bregman, gradient="smooth"),
    "denoise_wavelet": CatalogEntry(wavelets.denoise_wavelet, gradient="smooth"),
    "denoise_nl_means": CatalogEntry(non_local_means.denoise_non_local_means, gradient="smooth"),
    "denoise_nl_means_fast": CatalogEntry(non_local_means.denoise_non_local_means, {"fast": True}, "smooth"),
    "geo_swirl": CatalogEntry(geometry.swirl_images),
    "geo_iradon": CatalogEntry(radon.reconstruct_by_back_projection),
    "geo_iradon_sart": CatalogEntry(radon.reconstruct_by_sart),
    "seg_gradient": CatalogEntry(rank_filters.compute_segmentation_gradient, gradient="smooth"),
}

CATALOG = {
    "clean": CatalogEntry(geometry.copy_images),
    **_ATHENA72,
    "bit_depth": CatalogEntry(intensity.reduce_bit_depth, gradient="smooth"),
    "deskew": CatalogEntry(geometry.deskew_images),
    "tone_curve": CatalogEntry(intensity.apply_tone_curve, gradient="smooth"),
    "random_resize_pad": CatalogEntry(geometry.resize_and_pad_randomly, is_randomized=True),
    "compress_webp": CatalogEntry(codecs.compress_webp, gradient="smooth", is_capturable=False),
    "mask_rectangles": CatalogEntry(masks.mask_rectangles, {"rectangles": [[0, 0, 4, 4]]}, is_mask=True),
    "pixel_partition": CatalogEntry(masks.keep_pixel_partition, is_mask=True),
}

SETS = {
    "default": [
        "rotate90",
        "flip_horizontal",
        "shift_top_left",
        "affine_both_stretch",
        "distort_x",
        "geo_swirl",
        "morph_dilation",
        "morph_gradient",
        "filter_median",
        "filter_gaussian",
        "filter_sobel",
        "bit_depth",
        "compress_jpeg_quality_30",
        "denoise_wavelet",
    ],
    "athena72": list(_ATHENA72),
    "all": list(CATALOG),
}


def names(collection: str = "all") -> list[str]:
    """List the catalog names in a built-in set.

    Args:
        collection: "default", "athena72", or "all" for the whole catalog.

    Returns:
        The names, in the order of the set.

    Raises:
        AthenaError: If `collection` is unknown.
    """
    if collection not in SETS:
        raise build_unknown_name_error("transformation set", collection, SETS)
    return list(SETS[collection])
