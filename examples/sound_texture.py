"""Make a new sound with the texture of your recording, or of simulated rain.

python examples/sound_texture.py [SOUND] [--duration SECONDS] [--output FILE]

Needs the extra ``jax``, and soundfile.
"""

import argparse
from io import BytesIO
from pathlib import Path

import numpy as np
import soundfile

import pymc_moments as pmm


def rain(rng, rate=20_000, seconds=3, n_drops=250):
    """Simulate drops that ring briefly, each at its own pitch, over a hiss."""
    sound = 0.01 * rng.standard_normal(rate * seconds)
    t = np.arange(rate // 50) / rate
    for start in rng.integers(len(sound) - len(t), size=n_drops):
        pitch, size = rng.lognormal(np.log(2000), 0.5), rng.exponential(0.08)
        sound[start : start + len(t)] += size * np.sin(2 * np.pi * pitch * t) * np.exp(-t * 500)
    return sound, rate


def read(path):
    with path.open("rb") as file:  # libsndfile calls a missing file a "System error"
        try:
            return soundfile.read(file)
        except soundfile.LibsndfileError as error:
            raise ValueError(f"{path}: {error.error_string} Save it as WAV or FLAC.") from None


def choose_encoding(path, rate):
    """Find a format that cannot hold this sound now, and not after the long part."""
    file_format = path.suffix[1:].upper()
    if file_format not in soundfile.available_formats():
        raise ValueError(f"--output needs a sound suffix, such as .wav or .flac, got {path}")
    # 16 bits would turn a faint field recording into steps.
    subtype = "PCM_24" if soundfile.check_format(file_format, "PCM_24") else None
    encoding = {"format": file_format, "subtype": subtype}
    try:
        soundfile.write(BytesIO(), np.zeros(1000), rate, **encoding)
    except soundfile.LibsndfileError as error:
        raise ValueError(f"{path}: {error.error_string} Give --output a .wav.") from None
    return encoding


def run(args):
    sound, rate = rain(np.random.default_rng(1)) if args.sound is None else read(args.sound)
    duration = min(len(sound) / rate, 10) if args.duration is None else args.duration
    encoding = choose_encoding(args.output, rate)
    args.output.parent.mkdir(parents=True, exist_ok=True)

    result = pmm.synthesize_sound(sound, rate, duration=duration, random_seed=args.seed)

    # Most formats clip beyond 1, so a louder result is turned down.
    peak = np.abs(result.signal).max()
    soundfile.write(args.output, result.signal / max(1, peak), rate, **encoding)
    print(result)
    print(f"Wrote {args.output}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", nargs="?", type=Path, help="WAV, FLAC, Ogg, MP3 or AIFF")
    parser.add_argument("--duration", type=float, help="seconds, by default the input's, up to 10")
    parser.add_argument("--output", type=Path, default=Path("output/sound_texture.wav"))
    parser.add_argument("--seed", type=int, default=0)
    try:
        run(parser.parse_args())
    except (OSError, ValueError, ImportError, soundfile.SoundFileError) as error:
        parser.exit(1, f"error: {error}\n")


if __name__ == "__main__":
    main()
