"""Make a new image with the texture of yours, or of scikit-image's gravel.

python examples/image_texture.py [IMAGE] [--shape ROWS COLUMNS] [--output FILE]

Needs the extra ``jax``, and scikit-image for the default texture.
"""

import argparse
from io import BytesIO
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps

import pymc_moments as pmm


def read(path):
    if path is None:
        from skimage.data import gravel

        return gravel()[:256, :256]
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    # A palette's indices and a printer's inks are not intensities.
    if image.mode in ("P", "PA", "CMYK", "YCbCr"):
        image = image.convert("RGBA" if image.has_transparency_data else "RGB")
    return np.asarray(image)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("image", nargs="?", type=Path, help="any file that Pillow reads")
    parser.add_argument("--shape", nargs=2, type=int, metavar=("ROWS", "COLUMNS"))
    parser.add_argument("--output", type=Path, default=Path("output/image_texture.png"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    file_format = Image.registered_extensions().get(args.output.suffix.lower())
    if file_format not in Image.SAVE:
        parser.error(f"--output needs an image suffix, such as .png or .tiff, got {args.output}")

    try:
        image = read(args.image)
        # A trial in memory finds a format that cannot hold these pixels, before the long part.
        Image.fromarray(image).save(BytesIO(), file_format)
        args.output.parent.mkdir(parents=True, exist_ok=True)
        result = pmm.synthesize_image(image, shape=args.shape, random_seed=args.seed)
        Image.fromarray(result.signal).save(args.output)
    except (OSError, ValueError, ImportError) as error:
        parser.exit(1, f"error: {error}\n")
    print(result)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
