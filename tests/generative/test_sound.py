import sys

import jax
import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose, assert_array_equal
from scipy.signal import hilbert, resample

import pymc_moments as pmm
from examples import sound_texture

RATE = 4000
RAIN, _ = sound_texture.rain(np.random.default_rng(0), RATE, seconds=2, n_drops=60)


def run(signal=RAIN, rate=RATE, **options):
    return pmm.synthesize_sound(signal, rate, **{"random_seed": 0, "progressbar": False} | options)


def snr(wanted, found):
    return {
        name: 20 * np.log10(np.linalg.norm(values) / np.linalg.norm(found[name] - values))
        for name, values in wanted.items()
    }


def plain_statistics(sound):
    """Follow the definitions at 20 kHz in the time domain, with no floors or downsampling."""

    def filtered(x, offsets):
        return np.fft.irfft(np.fft.rfft(x) * np.cos(np.pi / 2 * np.clip(offsets, -1, 1)))

    def standard(x):
        return (x - x.mean(-1, keepdims=True)) / x.std(-1, keepdims=True)

    erbs = np.log(228.8455 + np.fft.rfftfreq(len(sound), 1 / 20_000).clip(20))
    bands = filtered(sound - sound.mean(), 31 * (erbs - erbs[0]) / np.ptp(erbs) - np.c_[:32])
    envelopes = resample(np.abs(hilbert(bands)) ** 0.3, len(sound) // 50, axis=1)
    z = standard(envelopes)
    hertz = np.fft.rfftfreq(z.shape[1], 1 / 400).clip(1e-9)
    modulations = filtered(z[:, None], 2 * (hertz / np.geomspace(0.5, 200, 20)[:, None] - 1))
    octaves = standard(filtered(z[:, None], np.log2(hertz / 100) + np.c_[6:-1:-1]))
    slow, fast = hilbert(octaves[:, :-1]), hilbert(octaves[:, 1:])
    within = (np.abs(slow) * np.exp(-2j * np.angle(slow)) * fast).mean(-1) / 2

    def pairs(x, offsets):
        return np.concatenate([(x[:-k] * x[k:]).mean(-1) for k in offsets])

    return {
        "band_variance": bands.var(1),
        "envelope_mean": envelopes.mean(1),
        "envelope_variation": envelopes.var(1) / envelopes.mean(1) ** 2,
        "envelope_skew": (z**3).mean(1),
        "envelope_kurtosis": (z**4).mean(1),
        "envelope_correlation": pairs(z, [1, 2, 3, 5, 8, 11, 16, 21]),
        "modulation_power": modulations.var(-1),
        "modulation_across_bands": pairs(octaves[:, 1:], [1, 2]),
        "modulation_within_bands": np.stack([within.real, within.imag], -1),
    }


def test_statistics_agree_with_their_plain_definitions():
    t = np.arange(40_000) / 20_000
    sound = np.random.default_rng(0).normal(size=len(t)) * (0.3 + np.exp(-30 * (t % 0.2)))
    ratios = snr(plain_statistics(sound), pmm.sound_statistics(sound, 20_000))
    assert min(ratios.values()) > 34, ratios  # Within the default tolerance of a synthesis.


@pytest.mark.parametrize(("rate", "n_bands"), [(8000, 24), (20_000, 32), (44_100, 38)])
def test_a_modulated_tone_has_its_closed_form_at_any_rate(rate, n_bands):
    t = np.arange(2 * rate) / rate
    envelope = 1 + 0.5 * np.cos(2 * np.pi * 4.5 * t)
    found = pmm.sound_statistics(envelope ** (1 / 0.3) * np.sin(2 * np.pi * 1000 * t), rate)
    band = found["band_variance"].argmax()
    assert (len(found["band_variance"]), band) == (n_bands, 13)
    assert_allclose(found["band_variance"].sum(), np.mean(envelope ** (2 / 0.3)) / 2, rtol=1e-4)
    assert_allclose(found["envelope_variation"][band], 0.5**2 / 2, rtol=0.01)
    assert_allclose(found["envelope_kurtosis"][band], 1.5, rtol=0.01)
    assert_allclose(found["modulation_power"][band, 7], 1, rtol=0.01)  # Centred on 4.55 Hz.
    assert_allclose(found["envelope_kurtosis"][20:], 0, atol=1e-4)  # Silent bands.


def test_ends_that_do_not_meet_are_not_heard_as_a_click():
    t = np.arange(20_000) / 20_000
    hiss = 0.003 * np.random.default_rng(0).normal(size=len(t))
    found = pmm.sound_statistics(np.cos(2 * np.pi * 60.5 * t) + hiss, 20_000)
    assert found["envelope_kurtosis"][20:].max() < 6


def test_channels_are_averaged_and_integers_do_not_overflow():
    samples = (RAIN * 30_000 / np.abs(RAIN).max()).astype(np.int16)
    stereo = pmm.cochleagram(np.column_stack([samples, samples]), RATE)
    assert_allclose(stereo, pmm.cochleagram(samples * 1e-9, RATE) * 1e9**0.3)


def test_jax_can_trace_the_statistics():
    shapes = jax.eval_shape(lambda x: pmm.sound_statistics(x, RATE), RAIN)
    for name, values in pmm.sound_statistics(RAIN, RATE).items():
        assert shapes[name].shape == values.shape


@pytest.fixture(scope="module")
def result():
    return run()


def test_a_new_sound_reaches_30_db_in_every_family(result):
    assert result.converged
    ratios = snr(pmm.sound_statistics(RAIN, RATE), pmm.sound_statistics(result.signal, RATE))
    assert min(ratios.values()) > 30
    del ratios["band_variance"]  # It is reported band by band.
    assert_allclose(result.snr[list(ratios)], list(ratios.values()), atol=0.1)
    assert abs(np.corrcoef(result.signal, RAIN)[0, 1]) < 0.1


def test_units_do_not_matter_and_a_short_output_is_cut_from_a_longer_one(result):
    stereo = np.column_stack([RAIN, RAIN]) * 2.0**40
    assert_array_equal(run(stereo, duration=0.25).signal / 2.0**40, result.signal[:1000])


def test_a_short_sound_gives_a_longer_one_of_odd_length():
    short = RAIN[: RATE * 3 // 4]
    result = run(short, duration=6001 / RATE)
    assert result.converged
    assert result.signal.shape == (6001,)
    wanted, found = (pmm.sound_statistics(x, RATE) for x in (short, result.signal))
    found["modulation_power"] = found["modulation_power"][:, -16:]
    assert min(snr(wanted, found).values()) > 30


@pytest.mark.parametrize("function", ["sound_statistics", "cochleagram", "synthesize_sound"])
@pytest.mark.parametrize(
    ("signal", "rate", "message"),
    [
        (np.zeros(RATE), RATE, "silent"),
        (np.full((RATE, 2), [0.1, 0.3]), RATE, "silent"),
        (np.column_stack([RAIN, -RAIN]), RATE, "cancel"),
        (np.floor(2**15 * np.column_stack([RAIN, -RAIN])), RATE, "cancel"),
        (np.append(RAIN, np.nan), RATE, "NaN"),
        (RAIN[:400], RATE, "0.1 s.*too short"),
        (np.stack([RAIN, RAIN]), RATE, "transpose"),
        (np.broadcast_to(0, 10**10), 44_100, "limit.*Cut it"),
        (RAIN, 44.1, "samples per second"),
        (RAIN, "44100", "samples per second"),
    ],
)
def test_bad_sounds_are_refused(function, signal, rate, message):
    with pytest.raises(ValueError, match=message):
        getattr(pmm, function)(signal, rate)


@pytest.mark.parametrize(
    ("duration", "message"), [(0, "positive"), (np.nan, "positive"), (44_100, "limit")]
)
def test_bad_durations_are_refused(duration, message):
    with pytest.raises(ValueError, match=message):
        run(duration=duration)


def test_the_example_turns_a_file_into_a_file(tmp_path, monkeypatch, result):
    source, output = tmp_path / "in.wav", tmp_path / "new" / "out.flac"
    soundfile.write(source, RAIN, RATE, "DOUBLE")
    monkeypatch.setattr(sys, "argv", ["", str(source), f"--output={output}"])
    sound_texture.main()
    written, rate = soundfile.read(output)
    assert rate == RATE
    assert_allclose(written, result.signal, atol=2**-23)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["rain", "fire"])
def test_recordings_reach_30_db_in_every_family(shared_data, name):
    sound, rate = soundfile.read(shared_data / "sound" / f"{name}.ogg")
    found = pmm.sound_statistics(run(sound, rate).signal, rate)
    assert min(snr(pmm.sound_statistics(sound, rate), found).values()) > 30
