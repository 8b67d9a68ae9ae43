//! Families of histories that must never be called leaking.

use super::families::Family;
use super::synthetic::{Case, Dice, GIB, fill, ramp};
use crate::verdict::{HOUR, MINUTE, Unit};

pub const FAMILIES: &[Family] = &[
    ("steady pool", |dice| Case::new(dice, |_| 0.0)),
    ("heavy churn", heavy_churn),
    ("slow warm-up", slow_warm_up),
    ("late warm-up", late_warm_up),
    ("ramp to a cap", ramp_to_a_cap),
    ("lazy steps", lazy_steps),
    ("run ahead", run_ahead),
    ("level sawtooth", level_sawtooth),
    ("high water", high_water),
    ("batch jobs", batch_jobs),
    ("model load", model_load),
    ("first use of kernels", first_use_of_kernels),
    ("logarithmic cache", logarithmic_cache),
    ("square-root cache", square_root_cache),
    ("wandering load", wandering_load),
    ("random walk", random_walk),
    ("warm-up with outages", with_outages),
    ("warm-up, any sampling", any_sampling),
];

fn heavy_churn(dice: &mut Dice) -> Case {
    let (spread, mut noise) = (dice.scale(100.0, 10_000.0), dice.fork());
    Case::new(dice, move |_| spread * (5.0 + noise.normal()))
}

fn slow_warm_up(dice: &mut Dice) -> Case {
    let (size, tau) = (
        dice.scale(500.0, 30_000.0),
        dice.between(1.0, 15.0) * MINUTE,
    );
    Case::new(dice, move |t| size * fill(t, tau))
}

/// It starts with the first traffic, hours in.
fn late_warm_up(dice: &mut Dice) -> Case {
    let (size, tau) = (
        dice.scale(500.0, 60_000.0),
        dice.between(1.0, 30.0) * MINUTE,
    );
    let start = dice.between(1.0, 8.0) * HOUR;
    Case::new(dice, move |t| size * fill(t - start, tau))
}

fn ramp_to_a_cap(dice: &mut Dice) -> Case {
    let (cap, length) = (
        dice.scale(500.0, 60_000.0),
        dice.between(1.0, 18.0) * MINUTE,
    );
    let start = dice.between(0.0, 4.0) * HOUR;
    Case::new(dice, move |t| cap * ramp(t - start, length))
}

fn lazy_steps(dice: &mut Dice) -> Case {
    let steps = dice.jumps(|dice| dice.scale(10.0, 4096.0));
    Case::new(dice, steps)
}

/// HIP 7.2 when the host outruns a GPU: up to 24,600 signals within a second, then kept.
fn run_ahead(dice: &mut Dice) -> Case {
    let (mut jumps, mut noise) = (dice.jumps(|d| d.between(2000.0, 24_600.0)), dice.fork());
    Case::new(dice, move |t| {
        jumps(t) + noise.between(0.0, 10_000.0) * f64::from(noise.between(0.0, 1.0) < 0.02)
    })
}

fn level_sawtooth(dice: &mut Dice) -> Case {
    let (period, rate) = (dice.between(1.0, 15.0) * MINUTE, dice.scale(2.0, 60.0));
    Case::new(dice, move |t| rate * (t % period))
}

/// A pool that grows to the largest burst so far and never shrinks.
fn high_water(dice: &mut Dice) -> Case {
    let (burst, mut bursts, mut peak) = (dice.scale(10.0, 400.0), dice.fork(), 0.0_f64);
    Case::new(dice, move |_| {
        peak = peak.max(bursts.exponential(burst));
        peak
    })
}

fn batch_jobs(dice: &mut Dice) -> Case {
    let (period, length) = (
        dice.between(1.0, 3.0) * HOUR,
        dice.between(3.0, 20.0) * MINUTE,
    );
    let held = dice.scale(1000.0, 40_000.0);
    Case::new(dice, move |t| {
        held * ramp(t % period, MINUTE) * f64::from(t % period < length)
    })
}

fn model_load(dice: &mut Dice) -> Case {
    let (model, start) = (dice.model(), dice.pick(&[0.0, 3.0 * HOUR]));
    Case::bare(dice, Unit::Bytes, move |t| model(t - start))
}

fn first_use_of_kernels(dice: &mut Dice) -> Case {
    let (mut uses, kernels) = (dice.events(30.0 * MINUTE), dice.between(1.0, 9.0).floor());
    let curve = move |t| GIB * (20.0 + uses(t).min(kernels) * 15.0 / 1024.0);
    Case::bare(dice, Unit::Bytes, curve)
}

fn logarithmic_cache(dice: &mut Dice) -> Case {
    let (size, tau) = (dice.scale(50.0, 5000.0), dice.scale(10.0, 10.0 * MINUTE));
    Case::new(dice, move |t| size * (t / tau).ln_1p())
}

fn square_root_cache(dice: &mut Dice) -> Case {
    let hourly = dice.scale(50.0, 10_000.0);
    Case::new(dice, move |t| hourly * (t / HOUR).sqrt())
}

/// Objects that sessions hold for many minutes.
fn wandering_load(dice: &mut Dice) -> Case {
    let (hourly, memory) = (dice.scale(50.0, 5000.0), dice.between(5.0, 60.0) * MINUTE);
    let mut walk = dice.walk(hourly, memory);
    Case::new(dice, move |t| 3.0 * hourly + walk(t))
}

fn random_walk(dice: &mut Dice) -> Case {
    let hourly = dice.scale(50.0, 5000.0);
    let walk = dice.walk(hourly, f64::INFINITY);
    Case::new(dice, walk)
}

fn with_outages(dice: &mut Dice) -> Case {
    Case {
        outages: 0.2,
        ..slow_warm_up(dice)
    }
}

fn any_sampling(dice: &mut Dice) -> Case {
    let interval = dice.scale(1.0, 5.0 * MINUTE);
    Case {
        end: 3.0 * HOUR,
        ..slow_warm_up(dice).every(interval)
    }
}
