"""Make a new sound with the texture of your recording, or of simulated rain.

python examples/sound_texture.py [SOUND] [--duration SECONDS] [--output FILE]

Needs the extra ``jax``, and soundfile.
"""

import argparse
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
    if path is None:
        return rain(np.random.default_rng(1))
    with path.open("rb") as file:
        return soundfile.read(file)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("sound", nargs="?", type=Path, help="WAV, FLAC, Ogg, MP3 or AIFF")
    parser.add_argument("--duration", type=float, help="seconds, by default the input's, up to 10")
    parser.add_argument("--output", type=Path, default=Path("output/sound_texture.wav"))
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    if args.output.suffix[1:].upper() not in soundfile.available_formats():
        parser.error(f"--output needs a sound suffix, such as .wav or .flac, got {args.output}")

    try:
        sound, rate = read(args.sound)
        duration = min(len(sound) / rate, 10) if args.duration is None else args.duration
        args.output.parent.mkdir(parents=True, exist_ok=True)
        result = pmm.synthesize_sound(sound, rate, duration=duration, random_seed=args.seed)
        # Most formats clip beyond 1, so a louder result is turned down.
        soundfile.write(args.output, result.signal / max(1, np.abs(result.signal).max()), rate)
    except (OSError, ValueError, ImportError, soundfile.SoundFileError) as error:
        parser.exit(1, f"error: {error}\n")
    print(result)
    print(f"Wrote {args.output}")


if __name__ == "__main__":
    main()
