"""Speaks fixed sentences, and checks that what comes out is speech."""

import dataclasses
import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

import bundle_spec
from bundle_spec import Session
from bundle_spec.progress import tracked
from bundle_spec.spec import read_manifest
from coreml_model_kit.defaults import DEFAULT_WHISPER
from coreml_model_kit.jobs.benchmark import describe_machine
from coreml_model_kit.jobs.extras import require_extra
from coreml_model_kit.runtime.speech.audio import levels_db, write_audio
from coreml_model_kit.runtime.speech.stream import Report, Speech, SpeechError
from mlprogram.types import Array

SAMPLES = "samples"
RESULTS = "speech_validation.json"

_WINDOW_S = 0.08
_AUDIBLE_DB = -50
_LEAST_AUDIBLE_SHARE = 0.25
_LONGEST_PAUSE_S = 3.0
# Syllables move the level by tens of decibels. A tone, noise or one frame repeated does not.
_DRONE_DB = 6
_DRONE_S = 2.0
_SHORTEST_DRONE_S = 0.7  # for a sound that is steady from one pause to the next

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Case:
    name: str
    text: str
    speak: Callable[[str], Speech]
    language: str = "en"
    is_private: bool = False  # it speaks in a person's own voice, so it is never recorded


@dataclass(frozen=True, kw_only=True)
class Sample:
    """Without a `report`, the model did not finish, and `problems` says why."""

    name: str
    text: str
    problems: tuple[str, ...]
    report: Report | None = None
    transcript: str | None = None
    word_error_rate: float | None = None


@dataclass(frozen=True, kw_only=True)
class Evaluation:
    """`digest` identifies the packages that spoke. The word error rate has no bound."""

    passed: bool
    stand_in: bool
    digest: str
    machine: str
    whisper: str | None
    samples: tuple[Sample, ...]


def evaluate_samples(
    session: Session,
    cases: Sequence[Case],
    *,
    distribution: str,
    whisper: str | None = DEFAULT_WHISPER,
    record: bool = False,
    samples: Path | None = None,
) -> Evaluation:
    """Speak the cases in order.

    `record` stores audio and results in the bundle. The audio also goes to the folder `samples`,
    which is `./samples` if it would otherwise go nowhere.
    """
    if record:
        read_manifest(session.path)  # fail before the work if there is no bundle.json
    elif samples is None:
        samples = Path(SAMPLES)
    transcriber = None
    if whisper is not None:
        require_extra(distribution, "verify")
        from coreml_model_kit.jobs.whisper import Transcriber, word_error_rate

        transcriber = Transcriber(whisper)
        if Path(whisper).is_dir():  # a bundle is public, so it records no path
            whisper = Path(whisper).name

    results, spoken = [], {}
    for case in tracked(cases, "Speaking"):
        try:
            spoken[case.name] = speech = case.speak(case.text)
        except SpeechError as error:
            results.append(Sample(name=case.name, text=case.text, problems=(str(error),)))
            continue
        rate = speech.report.sample_rate
        heard = transcriber.transcribe(speech.audio, rate, case.language) if transcriber else None
        errors = None if heard is None else word_error_rate(heard, case.text)
        results.append(
            Sample(
                name=case.name,
                text=case.text,
                problems=find_problems(speech.audio, rate),
                report=speech.report,
                transcript=heard,
                word_error_rate=errors,
            )
        )
        if samples is not None:
            _write(samples / f"{case.name}.wav", speech)

    evaluation = Evaluation(
        passed=not any(sample.problems for sample in results),
        stand_in=session.manifest.get("stand_in", False),
        digest=session.digest,
        machine=describe_machine(),
        whisper=whisper,
        samples=tuple(results),
    )
    if record:
        _record(session, evaluation, spoken, {case.name for case in cases if case.is_private})
    return evaluation


def _record(
    session: Session, evaluation: Evaluation, spoken: Mapping[str, Speech], private: Collection[str]
) -> None:
    for name in sorted(private):
        _log.warning("The sample %s is not recorded, since its voice is not published.", name)
    public = tuple(sample for sample in evaluation.samples if sample.name not in private)
    with bundle_spec.edit(session.path) as draft:
        for path, entry in draft.manifest["files"].items():  # a removed voice's samples too
            if path.startswith(f"{SAMPLES}/") and entry.get("measurement"):
                draft.remove(path)
        for sample in evaluation.samples:
            draft.remove(relative := f"{SAMPLES}/{sample.name}.wav")
            if sample.name in spoken and sample.name not in private:
                _write(draft.path(relative), spoken[sample.name])
                draft.add_measurement(relative)
        draft.write_json(
            RESULTS, dataclasses.asdict(dataclasses.replace(evaluation, samples=public))
        )
        draft.add_measurement(RESULTS)


def find_problems(audio: Array, rate: int) -> tuple[str, ...]:
    """Silence and droning in audio [samples, channels]. Both pass unnoticed by a parity check."""
    levels = levels_db(audio, rate, _WINDOW_S)
    audible = np.flatnonzero(levels > _AUDIBLE_DB)
    if len(audible) <= _LEAST_AUDIBLE_SHARE * len(levels):
        return (f"silence: only {len(audible) * _WINDOW_S:.1f} s can be heard",)

    problems = []
    pause = (np.diff(audible, prepend=-1, append=len(levels)).max() - 1) * _WINDOW_S
    if pause > _LONGEST_PAUSE_S:
        problems.append(f"silence: a pause of {pause:.1f} s")
    for sound in np.split(audible, np.flatnonzero(np.diff(audible) > 1) + 1):
        width = min(round(_DRONE_S / _WINDOW_S), len(sound))
        stretches = np.lib.stride_tricks.sliding_window_view(levels[sound], width)
        is_steady = np.ptp(stretches, axis=1) < _DRONE_DB
        if is_steady.any() and width * _WINDOW_S >= _SHORTEST_DRONE_S:
            start = sound[is_steady.argmax()] * _WINDOW_S
            problems.append(f"droning: the level stays within {_DRONE_DB} dB from {start:.1f} s on")
            break
    return tuple(problems)


def _write(path: Path, speech: Speech) -> None:
    rate, channels = speech.report.sample_rate, speech.audio.shape[1]
    write_audio(path, [speech.audio], rate=rate, channels=channels)
