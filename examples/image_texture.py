"""Make a new image with the texture of yours, or of scikit-image's gravel.

python examples/image_texture.py [IMAGE] [--shrink FACTOR] [--shape ROWS COLUMNS] [--output FILE]

Needs the extra ``jax``, and scikit-image for the default texture.
"""

import argparse
import re
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import pymc_moments as pmm
from pymc_moments.common import check_count


def read(path, shrink=1):
    """Return the pixels as intensities, the right way up."""
    with Image.open(path) as file:
        # A phone's JPEG has further frames too, but they are previews and depth maps.
        if getattr(file, "n_frames", 1) > 1 and file.format != "MPO":
            raise ValueError(f"{path} holds {file.n_frames} frames. Save the one you want alone.")
        if len(file.getbands()) > 1 and re.search(";16[BLN]", str(file.tile)):
            raise ValueError(
                f"{path} has 16-bit channels, of which Pillow would read only the top 8 bits. "
                "Save it as 8-bit colour, or as 16-bit grey with no transparency."
            )
        image = ImageOps.exif_transpose(file)
    # A palette's indices, a printer's inks and hues are not intensities.
    if image.mode in ("P", "PA", "CMYK", "YCbCr", "LAB"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    if shrink > 1:
        image = image.resize([side // shrink for side in image.size], Image.Resampling.BOX)
    return np.asarray(image)


def check_writable(image, path):
    """Find a format that cannot hold these pixels now, and not after the long part."""
    file_format = Image.registered_extensions().get(path.suffix.lower())
    if file_format not in Image.SAVE:
        raise ValueError(f"--output needs an image suffix, such as .png or .tiff, got {path}")
    if image.itemsize > 1 and file_format != "TIFF" and (image.itemsize, file_format) != (2, "PNG"):
        raise ValueError(f"{file_format} cannot hold {image.dtype.name}. Give --output a .tiff.")
    Image.fromarray(image).save(BytesIO(), file_format)


def run(args):
    if args.image is None:
        from skimage.data import gravel

        image = gravel()[:256, :256]
    else:
        image = read(args.image, check_count("--shrink", args.shrink))
    suffix = "tiff" if image.itemsize > 2 else "png"
    output = args.output or Path(f"output/image_texture.{suffix}")
    check_writable(image, output)
    output.parent.mkdir(parents=True, exist_ok=True)

    result = pmm.synthesize_image(image, shape=args.shape, random_seed=args.seed)

    Image.fromarray(result.signal).save(output)
    print(result)
    print(f"Wrote {output}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="any file that Pillow reads")
    parser.add_argument("--shrink", type=int, default=1, help="divide the file's sides by this")
    parser.add_argument("--shape", nargs=2, type=int, metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--output", type=Path, help="by default in output/")
    parser.add_argument("--seed", type=int, default=0)
    try:
        run(parser.parse_args())
    except (OSError, ValueError, ImportError, Image.DecompressionBombError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
