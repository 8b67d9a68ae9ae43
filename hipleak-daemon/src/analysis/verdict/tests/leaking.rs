//! Families of leaks, each with the time within which it must be called.

use std::f64::consts::TAU;

use super::families::Family;
use super::synthetic::{Case, Dice, GIB, fill};
use crate::analysis::thresholds::{DAY, HOUR, MINUTE};
use crate::model::Unit;

pub const FAMILIES: &[Family] = &[
    ("flood", flood),
    ("late flood", late_flood),
    ("noisy flood", noisy_flood),
    ("brisk", brisk),
    ("per request", per_request),
    ("late onset", late_onset),
    ("drip", drip),
    ("under heavy churn", under_heavy_churn),
    ("staircase", staircase),
    ("rising sawtooth", rising_sawtooth),
    ("buffer leak", buffer_leak),
    ("accelerating", accelerating),
    ("random bursts", random_bursts),
    ("after a release", after_a_release),
    ("under batch jobs", under_batch_jobs),
    ("after a warm-up", after_a_warm_up),
    ("daily load", daily_load),
    ("a stream a minute", a_stream_a_minute),
    ("drip over days", drip_over_days),
    ("with outages", with_outages),
    ("any sampling", any_sampling),
    ("flood in bursts", flood_in_bursts),
    ("between restarts", between_restarts),
    ("long idle spells", long_idle_spells),
    ("beside jumps", beside_jumps),
    ("under waves", under_waves),
    ("under wandering load", under_wandering_load),
    ("slowing to a half", slowing_to_a_half),
    ("late in bytes", late_in_bytes),
    ("staircase in bytes", staircase_in_bytes),
    ("bytes under batches", bytes_under_batches),
    ("uneven stairs", uneven_stairs),
    ("partial collections", partial_collections),
    ("at a wandering rate", at_a_wandering_rate),
];

fn since(t: f64, onset: f64) -> f64 {
    (t - onset).max(0.0)
}

fn flood(dice: &mut Dice) -> Case {
    let (rate, mut work) = (dice.scale(3000.0, 20_000.0), dice.work(30.0, 5.0));
    Case::new(dice, move |t| rate * work(t)).leaks(0.0, 3.0 * MINUTE)
}

fn late_flood(dice: &mut Dice) -> Case {
    let onset = dice.scale(MINUTE, DAY);
    let case = Case::new(dice, move |t| 3000.0 * since(t, onset));
    case.every(30.0).leaks(onset, 3.0 * MINUTE)
}

fn noisy_flood(dice: &mut Dice) -> Case {
    let (spread, mut noise) = (dice.between(1000.0, 10_000.0), dice.fork());
    let case = Case::new(dice, move |t| 4300.0 * t + noise.between(0.0, spread));
    case.every(5.0).leaks(0.0, 3.0 * MINUTE)
}

fn brisk(dice: &mut Dice) -> Case {
    let (onset, rate) = (dice.between(0.0, HOUR), dice.scale(200.0, 1000.0));
    Case::new(dice, move |t| rate * since(t, onset)).leaks(onset, 10.0 * MINUTE)
}

fn per_request(dice: &mut Dice) -> Case {
    let (rate, mut work) = (dice.scale(20.0, 500.0), dice.work(60.0, 120.0));
    Case::new(dice, move |t| rate * work(t)).leaks(0.0, 45.0 * MINUTE)
}

fn late_onset(dice: &mut Dice) -> Case {
    let (onset, rate) = (dice.between(2.0, 8.0) * HOUR, dice.scale(5.0, 500.0));
    Case::new(dice, move |t| rate * since(t, onset)).leaks(onset, 30.0 * MINUTE)
}

fn drip(dice: &mut Dice) -> Case {
    let rate = dice.scale(0.03, 0.5);
    Case::new(dice, move |t| rate * t).leaks(0.0, 3.0 * HOUR)
}

fn under_heavy_churn(dice: &mut Dice) -> Case {
    let (rate, spread) = (dice.scale(2.0, 50.0), dice.scale(100.0, 1000.0));
    let mut noise = dice.fork();
    let curve = move |t| rate * t + spread * (5.0 + noise.normal());
    Case::new(dice, curve).leaks(0.0, 2.0 * HOUR)
}

fn staircase(dice: &mut Dice) -> Case {
    let (period, batch) = (dice.between(10.0, 45.0) * MINUTE, dice.scale(100.0, 5000.0));
    Case::new(dice, move |t| batch * (t / period).floor()).leaks(0.0, 7.0 * period)
}

fn rising_sawtooth(dice: &mut Dice) -> Case {
    let (period, rate) = (dice.between(1.0, 8.0) * MINUTE, dice.scale(10.0, 200.0));
    let kept = dice.between(0.05, 0.3);
    let curve = move |t: f64| rate * (t % period + kept * (t - t % period));
    Case::new(dice, curve).leaks(0.0, 90.0 * MINUTE)
}

fn buffer_leak(dice: &mut Dice) -> Case {
    let (model, mut work) = (dice.model(), dice.work(30.0, 30.0));
    let rate = dice.between(0.5, 4.0) * GIB / HOUR;
    let curve = move |t| model(t) + 2.0 * rate * work(t);
    Case::bare(dice, Unit::Bytes, curve).leaks(0.0, 3.0 * HOUR)
}

fn accelerating(dice: &mut Dice) -> Case {
    let (hourly, power) = (dice.scale(1000.0, 50_000.0), dice.between(1.5, 3.0));
    Case::new(dice, move |t| hourly * (t / HOUR).powf(power)).leaks(0.0, 90.0 * MINUTE)
}

/// An error path loses a batch, at random moments.
fn random_bursts(dice: &mut Dice) -> Case {
    let (apart, batch) = (dice.between(2.0, 15.0) * MINUTE, dice.scale(50.0, 2000.0));
    let mut events = dice.events(apart);
    Case::new(dice, move |t| batch * events(t)).leaks(0.0, 40.0 * apart)
}

fn after_a_release(dice: &mut Dice) -> Case {
    let (held, onset) = (dice.scale(1e4, 1e6), dice.between(1.0, 4.0) * HOUR);
    let rate = dice.scale(5.0, 100.0);
    let curve = move |t| if t < onset { held } else { rate * (t - onset) };
    Case::new(dice, curve).leaks(onset, 35.0 * MINUTE)
}

fn under_batch_jobs(dice: &mut Dice) -> Case {
    let (period, held) = (
        dice.between(10.0, 60.0) * MINUTE,
        dice.scale(5000.0, 60_000.0),
    );
    let rate = dice.scale(0.2, 2.0);
    let curve = move |t: f64| rate * t + held * f64::from(t % period > 0.3 * period);
    Case::new(dice, curve).leaks(0.0, 8.0 * period)
}

fn after_a_warm_up(dice: &mut Dice) -> Case {
    let (size, tau) = (
        dice.scale(500.0, 30_000.0),
        dice.between(1.0, 15.0) * MINUTE,
    );
    let rate = dice.scale(0.2, 5.0);
    Case::new(dice, move |t| size * fill(t, tau) + rate * t).leaks(0.0, 3.0 * HOUR)
}

/// The rate follows the day, from a tenth of its mean to nearly twice it.
fn daily_load(dice: &mut Dice) -> Case {
    let (rate, phase) = (dice.scale(0.2, 20.0), dice.between(0.0, DAY));
    let radian = DAY / TAU;
    let swell = move |t: f64| 0.9 * radian * ((t + phase) / radian).sin();
    Case::new(dice, move |t| rate * (t + swell(t) - swell(0.0))).leaks(0.0, 12.0 * HOUR)
}

fn a_stream_a_minute(dice: &mut Dice) -> Case {
    let (mut events, mut noise) = (dice.events(MINUTE), dice.fork());
    let curve = move |t| 4.0 + events(t) + noise.between(0.0, 3.0);
    Case::bare(dice, Unit::Objects, curve).leaks(0.0, 4.0 * HOUR)
}

fn drip_over_days(dice: &mut Dice) -> Case {
    let daily = dice.scale(20.0, 200.0);
    let case = Case::new(dice, move |t| daily * t / DAY);
    case.every(MINUTE).leaks(0.0, 3.0 * DAY)
}

fn with_outages(dice: &mut Dice) -> Case {
    let rate = dice.scale(0.5, 50.0);
    Case {
        outages: 0.2,
        ..Case::new(dice, move |t| rate * t).leaks(0.0, 3.0 * HOUR)
    }
}

fn any_sampling(dice: &mut Dice) -> Case {
    let (rate, interval) = (dice.scale(2.0, 50.0), dice.scale(1.0, 5.0 * MINUTE));
    let case = Case::new(dice, move |t| rate * t);
    case.every(interval).leaks(0.0, 45.0 * MINUTE)
}

fn flood_in_bursts(dice: &mut Dice) -> Case {
    let (rate, mut work) = (dice.scale(6000.0, 20_000.0), dice.work(10.0, 10.0));
    let onset = dice.between(0.0, HOUR);
    Case::new(dice, move |t| rate * work(since(t, onset))).leaks(onset, 5.0 * MINUTE)
}

/// A supervisor replaces the worker before it dies.
fn between_restarts(dice: &mut Dice) -> Case {
    let (rate, period) = (dice.scale(2.0, 100.0), dice.between(40.0, 180.0) * MINUTE);
    let phase = dice.between(0.0, period);
    Case::new(dice, move |t| rate * ((t + phase) % period)).leaks(0.0, 70.0 * MINUTE)
}

fn long_idle_spells(dice: &mut Dice) -> Case {
    let (rate, mut work) = (
        dice.scale(1.0, 100.0),
        dice.work(5.0 * MINUTE, 20.0 * MINUTE),
    );
    Case::new(dice, move |t| rate * work(t)).leaks(0.0, 12.0 * HOUR)
}

fn beside_jumps(dice: &mut Dice) -> Case {
    let (rate, mut jumps) = (
        dice.scale(0.1, 5.0),
        dice.jumps(|d| d.between(2000.0, 24_600.0)),
    );
    Case::new(dice, move |t| rate * t + jumps(t)).leaks(0.0, 4.0 * HOUR)
}

fn under_waves(dice: &mut Dice) -> Case {
    let (size, period) = (dice.scale(100.0, 5000.0), dice.between(5.0, 45.0) * MINUTE);
    let rate = dice.scale(0.2, 5.0);
    let curve = move |t: f64| rate * t + size * (1.0 + (TAU * t / period).sin());
    Case::new(dice, curve).leaks(0.0, 8.0 * HOUR)
}

fn under_wandering_load(dice: &mut Dice) -> Case {
    let (hourly, memory) = (dice.scale(50.0, 2000.0), dice.between(5.0, 60.0) * MINUTE);
    let (mut walk, rate) = (
        dice.walk(hourly, memory),
        dice.scale(2.0, 20.0) * hourly / HOUR,
    );
    Case::new(dice, move |t| rate * t + walk(t)).leaks(0.0, 8.0 * HOUR)
}

/// The leak slows the work that causes it.
fn slowing_to_a_half(dice: &mut Dice) -> Case {
    let (rate, tau) = (dice.scale(1.0, 100.0), dice.between(10.0, 120.0) * MINUTE);
    Case::new(dice, move |t| rate * (t + tau * fill(t, tau))).leaks(0.0, 3.0 * HOUR)
}

fn late_in_bytes(dice: &mut Dice) -> Case {
    let (model, onset) = (dice.model(), dice.between(2.0, 6.0) * HOUR);
    let rate = dice.scale(0.2, 100.0) * GIB / HOUR;
    let curve = move |t| model(t) + rate * since(t, onset);
    Case::bare(dice, Unit::Bytes, curve).leaks(onset, 2.0 * HOUR)
}

fn staircase_in_bytes(dice: &mut Dice) -> Case {
    let (model, period) = (dice.model(), dice.between(10.0, 45.0) * MINUTE);
    let batch = dice.scale(0.1, 4.0) * GIB;
    let curve = move |t: f64| model(t) + batch * (t / period).floor();
    Case::bare(dice, Unit::Bytes, curve).leaks(0.0, 2.0 * HOUR + 7.0 * period)
}

/// The activations in flight are far larger than an hour's loss.
fn bytes_under_batches(dice: &mut Dice) -> Case {
    let (model, rate) = (dice.model(), dice.between(0.5, 4.0) * GIB / HOUR);
    let (in_flight, mut noise) = (dice.between(0.5, 8.0) * GIB, dice.fork());
    let curve = move |t| model(t) + rate * t + noise.between(0.0, in_flight);
    Case::bare(dice, Unit::Bytes, curve).leaks(0.0, 6.0 * HOUR)
}

fn uneven_stairs(dice: &mut Dice) -> Case {
    let (period, batch) = (dice.between(5.0, 30.0) * MINUTE, dice.scale(100.0, 5000.0));
    let (mut random, mut next, mut lost) = (dice.fork(), period, 0.0);
    let curve = move |t| {
        while next <= t {
            next += period * random.between(0.5, 1.5);
            lost += batch * random.between(0.5, 1.5);
        }
        lost
    };
    Case::new(dice, curve).leaks(0.0, 14.0 * period)
}

/// A collector runs at random moments, and misses a share of what piled up.
fn partial_collections(dice: &mut Dice) -> Case {
    let (apart, rate) = (dice.between(1.0, 8.0) * MINUTE, dice.scale(2.0, 100.0));
    let (kept, mut random) = (dice.between(0.05, 0.3), dice.fork());
    let (mut last, mut next) = (0.0, apart);
    let curve = move |t| {
        while next <= t {
            (last, next) = (next, next + random.exponential(apart));
        }
        rate * (t - last + kept * last)
    };
    Case::new(dice, curve).leaks(0.0, 3.0 * HOUR)
}

fn at_a_wandering_rate(dice: &mut Dice) -> Case {
    let rate = dice.scale(0.3, 30.0);
    Case::by_work(dice, move |work| rate * work).leaks(0.0, 35.0 * MINUTE)
}
