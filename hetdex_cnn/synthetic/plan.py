"""Which shots a simulated survey has, and each IFU of them, observed from its own random stream."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from hetdex_cnn.core.aliases import Array
from hetdex_cnn.core.errors import InputError
from hetdex_cnn.core.threads import one_blas_thread, side_by_side
from hetdex_cnn.cutouts.batch import Cutouts
from hetdex_cnn.instrument.detector import READ_NOISE
from hetdex_cnn.instrument.extraction import ExtractedSpectra
from hetdex_cnn.survey.constants import SPECTRUM_WAVE
from hetdex_cnn.synthetic import sources, sparse, virus
from hetdex_cnn.synthetic.artifacts import artifact_mix
from hetdex_cnn.synthetic.frames import Observation, cut_out
from hetdex_cnn.synthetic.ifu import MOST_IN_A_SHOT, Conditions, Ifu, SimulatedShot
from hetdex_cnn.synthetic.sampler import ORDER, Sampled, joined, pack, paste, sample
from hetdex_cnn.synthetic.sources import NAMES, NOISE
from hetdex_cnn.synthetic.visits import SharedByNights, Visit

#: Each release's first id, and the year of its simulated shots.
RELEASES = {"hdr3": (3_000_000_000, 2020), "hdr4": (4_013_843_051, 2022), "hdr5": (5_000_000_001, 2024)}
#: The most IFUs on disk, the most that are searched in memory, the most cutouts, and visits to a field.
MOST_WRITTEN, MOST_SEARCHED, MOST_CUTOUTS, MOST_VISITS = 300, 30_000, 5_000_000, 10
#: The candidates in a shot of sampled cutouts.
CUTOUTS_PER_SHOT = 200
#: The lines that are offered to a packed shot, of which most find room.
_OFFERED = 330
#: In one shot of this many, an amplifier has a bad night.
_BAD_NIGHTS = 25
#: The search finds noise peaks this many arcsec past the outer fibres, where it finds hardly a line.
_NOISE_REACH = 1.4


@dataclass
class Observed:
    """One IFU's candidates, with their pixels either as cutouts or as whole frames."""

    release: str
    ifu: Ifu
    rows: Array  #: of `CANDIDATE`
    spectra: ExtractedSpectra  #: whole
    cutouts: Cutouts | None = None
    observation: Observation | None = None
    planted: Array | None = None  #: of `PLANTED`, if the IFU was searched blind
    #: The first candidate's id. The others follow it.
    first_id: int = 0

    @property
    def detectid(self) -> Array:
        return self.first_id + np.arange(len(self.rows))

    def first(self, n: int) -> Observed:
        """The same, with only the first ``n`` candidates."""
        cutouts = None if self.cutouts is None else self.cutouts[:n]
        return dataclasses.replace(self, rows=self.rows[:n], spectra=self.spectra[:n], cutouts=cutouts)


@dataclass(frozen=True)
class SurveyPlan:
    """A survey of ``shots`` shots with ``ifus`` IFUs in each.

    With ``cutouts``, it ends at that many candidates and keeps no frames. If ``sparse``, its candidates
    come from the blind search, and else from the quick sampler. Each run of ``visits`` shots is of one field.
    """

    seed: int
    conditions: Conditions
    shots: int
    ifus: int = 1
    sparse: bool = False
    cutouts: int | None = None
    visits: int = 1

    def stream(self, *purpose: int) -> np.random.Generator:
        """The random numbers for one purpose, which depend only on that and on the seed."""
        return np.random.Generator(np.random.SFC64([self.seed, *purpose]))  # the quickest of NumPy's

    def release(self, number: int) -> str:
        """A sparse survey is all in the last release: hdr3's catalog holds another S/N than the fit's."""
        return list(RELEASES)[-1 if self.sparse else number * len(RELEASES) // self.shots]

    def shot(self, number: int) -> SimulatedShot:
        if self.visits > 1:
            return self._visit(number)
        return SimulatedShot(self._shotid(number, 100), self.conditions, self.stream(1, number))

    def _visit(self, number: int) -> Visit:
        field, night = divmod(number, self.visits)
        first = self._visit(number - night) if night else None
        return Visit(self._shotid(number, 1), self.conditions, self.stream(1, number), field, night, first)

    def _shotid(self, number: int, shots_a_night: int) -> int:
        day, obsid = divmod(number, shots_a_night)
        date = RELEASES[self.release(number)][1] * 10_000 + (1 + day // 28) * 100 + 1 + day % 28
        return date * 1000 + 1 + obsid

    @functools.cached_property
    def mix(self) -> dict[str, float]:
        """This survey's shares of the kinds of artifact."""
        return artifact_mix(self.conditions.artifact_tilt, self.stream(2))

    @functools.cached_property
    def shares(self) -> Array:
        """(shots, families): what the quick sampler is to draw in each shot."""
        shots = [self.shot(number) for number in range(self.shots)]
        return sources.family_shares(shots, self.conditions, self.mix)

    def expected_per_ifu(self) -> float:
        """About how many lines and noise peaks the blind search will find in an IFU."""
        *lines, noise = np.mean([sources.per_ifu(self.shot(n)) for n in range(min(self.shots, 100))], axis=0)
        return float(sum(lines) * self.conditions.density + noise)

    def observations(self, cores: int) -> Iterator[Observed]:
        """Each IFU in turn, with ids for its candidates."""
        next_id = {release: first for release, (first, _) in RELEASES.items()}
        units = itertools.product(range(self.shots), range(self.ifus))
        if not self.sparse:
            _ = self.shares  # once, before the threads ask for it
        with one_blas_thread():
            # Frames are large, so only as many IFUs are begun as there are cores.
            for observed in side_by_side(lambda unit: self.observe(*unit), units, cores):
                observed.first_id = next_id[observed.release]
                next_id[observed.release] += len(observed.rows)
                yield observed

    def observe(self, number: int, ifu_number: int = 0) -> Observed:
        """One IFU of the shot with this ``number``."""
        rng = self.stream(3, number, ifu_number)
        if self.visits > 1:
            return self._visited(number, ifu_number, rng)
        is_packed = not self.sparse and self.cutouts is None
        ifu = Ifu(self.shot(number), rng, ifu_number, amplifiers=2 if is_packed else 4)
        if self.sparse:
            return self._searched(number, ifu, rng)
        return self._packed(number, ifu, rng) if is_packed else self._sampled(number, ifu, rng)

    def _visited(self, number: int, ifu_number: int, rng: np.random.Generator) -> Observed:
        # The numbers of the field's first shot, and of its first through this IFU, name the shared streams.
        of_sky = number - number % self.visits
        of_detector = of_sky + self._visit(number).ifus_since

        def ifu_in(shot: int) -> Ifu:
            return Ifu(self.shot(shot), self.stream(5, of_detector, ifu_number), ifu_number)

        shared = SharedByNights(
            first_on_sky=ifu_in(of_sky),
            sources=self.stream(6, of_sky, ifu_number),
            first_on_detector=ifu_in(of_detector),
            faults=self.stream(7, of_detector, ifu_number),
        )
        ifu = ifu_in(number)
        ifu.draw_sky_error(rng)
        return self._searched(number, ifu, rng, shared)

    def _searched(
        self, number: int, ifu: Ifu, rng: np.random.Generator, shared: SharedByNights | None = None
    ) -> Observed:
        searched = sparse.observe(ifu, self.mix, rng, shared)
        rows, extractor = searched.candidates, searched.extractor
        observed = Observed(
            self.release(number), ifu, rows, extractor.spectra(rows), planted=searched.planted
        )
        if self.cutouts is None:
            observed.observation = extractor.observation
        else:
            observed.cutouts = extractor.cutouts(rows)
        return observed

    def _packed(self, number: int, ifu: Ifu, rng: np.random.Generator) -> Observed:
        orders = self._orders(number, ifu, _OFFERED, rng)
        orders["position"], has_room = pack(ifu, orders["wave"], rng)
        orders = self._with_bad_night(number, ifu, orders[has_room], rng)
        extractor, rows = paste(ifu, orders, sample(ifu, orders, rng), rng)
        return Observed(
            self.release(number), ifu, rows, extractor.spectra(rows), observation=extractor.observation
        )

    def _sampled(self, number: int, ifu: Ifu, rng: np.random.Generator) -> Observed:
        assert self.cutouts is not None
        n = min(CUTOUTS_PER_SHOT, self.cutouts - number * CUTOUTS_PER_SHOT)
        orders = self._with_bad_night(number, ifu, self._orders(number, ifu, n, rng), rng)
        samples, centres = [], []
        while len(orders):
            samples.append(sample(ifu, orders, rng))
            centres.append(orders["wave"][samples[-1].order])
            # An order that yielded nothing is placed anew, so that its family keeps its share.
            orders = draw_orders(ifu, np.delete(orders["family"], samples[-1].order), rng)
        sampled = joined(samples)
        cutouts = cut_out(ifu, sampled.rows, sampled.stamps, np.concatenate(centres))
        return Observed(
            self.release(number), ifu, sampled.rows, _whole_spectra(ifu.shot, sampled, rng), cutouts
        )

    def _orders(self, number: int, ifu: Ifu, n: int, rng: np.random.Generator) -> Array:
        return draw_orders(ifu, rng.choice(len(NAMES), n, p=self.shares[number]), rng)

    def _with_bad_night(self, number: int, ifu: Ifu, orders: Array, rng: np.random.Generator) -> Array:
        """The orders; in a few shots, with most of those on the first amplifier made its artifacts."""
        family = NAMES.index("bad_amplifier")
        if number % _BAD_NIGHTS == 3 and self.shares[number, family] > 0:
            on_first = ifu.amplifier[ifu.nearest(orders["position"])[:, 0]] == 0
            orders["family"][on_first & (rng.random(len(orders)) < 0.7)] = family
        return orders


def draw_orders(ifu: Ifu, family: Array, rng: np.random.Generator) -> Array:
    """A row of `ORDER` for each number in ``family``."""
    orders = np.zeros(len(family), ORDER)
    orders["family"] = family
    is_noise = orders["family"] == NOISE
    orders["position"][~is_noise] = ifu.random_positions(np.sum(~is_noise), rng)
    orders["position"][is_noise] = ifu.random_positions(np.sum(is_noise), rng, _NOISE_REACH)
    orders["wave"], orders["width"] = sources.draw_lines(ifu.shot, orders["family"], rng)
    return orders


def _whole_spectra(shot: SimulatedShot, sampled: Sampled, rng: np.random.Generator) -> ExtractedSpectra:
    """The stretch of each spectrum that was fitted, with fresh noise on either side of it."""
    wave, flux, error = sampled.spectra.swapaxes(0, 1)
    each, bins = np.arange(len(wave))[:, None], np.searchsorted(SPECTRUM_WAVE, wave)
    noise = virus.column_noise(shot.sky_level * virus.sky(SPECTRUM_WAVE), READ_NOISE)
    shape = noise / virus.electrons_per_flux(SPECTRUM_WAVE, shot.throughput)
    errors = (np.median(error / shape[bins], axis=1, keepdims=True) * shape).astype(np.float32)
    # Resampling on to the bins mixes each column with its neighbour.
    white = rng.standard_normal((len(wave), len(SPECTRUM_WAVE) + 1), np.float32)
    fluxes = (0.79 * white[:, 1:] + 0.21 * white[:, :-1]) * errors * shot.excess(SPECTRUM_WAVE)
    fluxes += sampled.rows["continuum"][:, None]
    fluxes[each, bins], errors[each, bins] = flux, error
    apcor = np.broadcast_to(sampled.rows["apcor"][:, None], errors.shape)
    return ExtractedSpectra(np.broadcast_to(SPECTRUM_WAVE, errors.shape), fluxes, errors, apcor)


def checked_plan(
    seed: int, conditions: Conditions, shots: int, ifus: int, sparse: bool, cutouts: int | None, visits: int
) -> SurveyPlan:
    """The plan of a survey, unless it is past the limits or is not expected to yield a candidate."""
    _require_whole("seed", seed, 0, 2**63 - 1)
    _require_whole("shots", shots, 1, MOST_WRITTEN)
    _require_whole("ifus", ifus, 1, MOST_IN_A_SHOT)
    if cutouts is not None:
        _require_whole("cutouts", cutouts, 1, MOST_CUTOUTS)
    _require_whole("visits", visits, 1, MOST_VISITS)
    if visits > 1 and (not sparse or cutouts is not None):
        raise InputError("`visits=` needs whole frames on disk: pass `sparse=True`, and no `cutouts=`.")
    if shots % visits:
        raise InputError(f"`shots=` counts every visit, so it must be a multiple of {visits}, not {shots}.")
    if visits == 1 and conditions.lasting_faults != Conditions.lasting_faults:
        raise InputError("`lasting_faults=` describes a field that is seen again: also pass `visits=2`.")
    if not sparse:
        if ifus != 1 or conditions.density != 1:
            raise InputError("`ifus=` and `density=` describe a sparse survey: also pass `sparse=True`.")
        return SurveyPlan(
            seed, conditions, math.ceil(cutouts / CUTOUTS_PER_SHOT) if cutouts else shots, cutouts=cutouts
        )

    plan = SurveyPlan(
        seed, conditions, MOST_SEARCHED // ifus if cutouts else shots, ifus, sparse, cutouts, visits
    )
    if cutouts is None and shots * ifus > MOST_WRITTEN:
        raise InputError(
            f"{shots * ifus:,} IFUs of 230 MB are over the limit of {MOST_WRITTEN}. With `cutouts=`, the "
            "frames stay in memory."
        )
    expected = plan.expected_per_ifu() * plan.shots * ifus
    more = "Raise `density=` or `noise_excess=`"
    if cutouts is not None and 2 * cutouts > expected:
        raise InputError(
            f"A blind search of {MOST_SEARCHED:,} IFUs, which is the limit, is sure of only about "
            f"{expected / 2:,.0f} candidates. {more}, or ask for fewer `cutouts=`."
        )
    if expected < 0.5:
        raise InputError(f"These settings yield {expected:.2g} candidates on average. {more}, or `shots=`.")
    return plan


def _require_whole(name: str, value: int, least: int, most: int) -> None:
    if not isinstance(value, int | np.integer) or not least <= value <= most:
        raise InputError(f"`{name}=` must be a whole number from {least} to {most:,}, not {value!r}.")
