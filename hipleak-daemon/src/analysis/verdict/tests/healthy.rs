//! Families of histories that hold no leak.

use std::f64::consts::TAU;

use super::families::Family;
use super::synthetic::{Case, Dice, GIB, fill, ramp};
use crate::analysis::thresholds::{DAY, HOUR, MINUTE};
use crate::model::Unit;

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
    ("wandering load", wandering_load),
    ("warm-up with outages", with_outages),
    ("warm-up, any sampling", any_sampling),
    ("sessions", sessions),
    ("s-curve", s_curve),
    ("graph capture", graph_capture),
    ("model swaps", model_swaps),
    ("waves", |dice| waves(dice, 5.0, 45.0)),
    ("day after evening", day_after_evening),
    ("doubling pool", doubling_pool),
    ("slow collector", slow_collector),
    ("warm-up by work", warm_up_by_work),
    ("compiling cache", compiling_cache),
];

/// Healthy too, but some of each family look just like a leak for half an hour or more.
pub const LOOKALIKES: &[Family] = &[
    ("square-root cache", square_root_cache),
    ("popular keys", popular_keys),
    ("random walk", random_walk),
    ("slow waves", |dice| waves(dice, 45.0, 240.0)),
    ("two models", two_models),
    ("high water in bytes", high_water_in_bytes),
    ("many lazy steps", many_lazy_steps),
    ("restarts", restarts),
    ("log cache by work", logarithmic_cache_by_work),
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

/// Sessions arrive at random, and each holds some objects for a random time.
fn sessions(dice: &mut Dice) -> Case {
    let (hold, each) = (dice.between(2.0, 20.0) * MINUTE, dice.scale(1.0, 100.0));
    let (apart, mut random) = (hold / dice.scale(10.0, 200.0), dice.fork());
    let (mut next, mut ends) = (0.0, Vec::new());
    Case::new(dice, move |t| {
        while next <= t {
            ends.push(next + random.exponential(hold));
            next += random.exponential(apart);
        }
        ends.retain(|&end| end > t);
        each * ends.len() as f64
    })
}

/// A balancer sends ever more traffic to a new replica.
fn s_curve(dice: &mut Dice) -> Case {
    let (size, length) = (
        dice.scale(500.0, 60_000.0),
        dice.between(5.0, 25.0) * MINUTE,
    );
    let start = dice.between(0.0, 4.0) * HOUR;
    Case::new(dice, move |t| {
        size * (1.0 - (TAU / 2.0 * ramp(t - start, length)).cos()) / 2.0
    })
}

/// A graph for each batch size, one after the other.
fn graph_capture(dice: &mut Dice) -> Case {
    let (graphs, each) = (dice.between(5.0, 70.0), dice.scale(10.0, 800.0));
    let length = dice.between(2.0, 18.0) * MINUTE;
    Case::new(dice, move |t| each * (graphs * ramp(t, length)).floor())
}

fn two_models(dice: &mut Dice) -> Case {
    let (first, second, later) = (dice.model(), dice.model(), dice.between(0.5, 4.0) * HOUR);
    Case::bare(dice, Unit::Bytes, move |t| first(t) + second(t - later))
}

fn model_swaps(dice: &mut Dice) -> Case {
    let (models, period) = (
        [(); 3].map(|()| dice.model()),
        dice.between(0.5, 3.0) * HOUR,
    );
    let curve = move |t: f64| {
        let turn = (t / period).floor() % 3.0;
        models[usize::from(turn > 0.5) + usize::from(turn > 1.5)](t % period)
    };
    Case::bare(dice, Unit::Bytes, curve)
}

/// A worker is replaced like clockwork under the same labels. The samples may catch each
/// restart a little later in its warm-up than the last.
fn restarts(dice: &mut Dice) -> Case {
    let (mut life, period) = (slow_warm_up(dice), dice.between(0.3, 3.0) * HOUR);
    Case::bare(dice, Unit::Objects, move |t| (life.curve)(t % period))
}

/// The period lies between `shortest` and `longest` minutes.
fn waves(dice: &mut Dice, shortest: f64, longest: f64) -> Case {
    let (size, period) = (
        dice.scale(100.0, 20_000.0),
        dice.between(shortest, longest) * MINUTE,
    );
    let phase = dice.between(0.0, TAU);
    Case::new(dice, move |t| {
        size * (1.0 + (phase + TAU * t / period).sin())
    })
}

/// Objects follow the day's load, which is first seen falling from its peak.
fn day_after_evening(dice: &mut Dice) -> Case {
    let size = dice.scale(100.0, 20_000.0);
    let case = Case::new(dice, move |t| size * (1.0 + (TAU * t / DAY).cos()));
    Case {
        end: 2.0 * DAY,
        ..case.every(2.0 * MINUTE)
    }
}

/// It doubles whenever a demand that levels off outgrows it.
fn doubling_pool(dice: &mut Dice) -> Case {
    let (demand, tau) = (
        dice.scale(500.0, 30_000.0),
        dice.between(5.0, 120.0) * MINUTE,
    );
    Case::new(dice, move |t| {
        (1.0 + demand * fill(t, tau)).log2().ceil().exp2()
    })
}

/// A caching allocator keeps what the longest prompt so far took.
fn high_water_in_bytes(dice: &mut Dice) -> Case {
    let (model, typical, mut prompts) = (dice.model(), dice.scale(0.05, 2.0) * GIB, dice.fork());
    let mut peak = 0.0_f64;
    Case::bare(dice, Unit::Bytes, move |t| {
        peak = peak.max(prompts.exponential(typical));
        model(t) + peak
    })
}

fn many_lazy_steps(dice: &mut Dice) -> Case {
    let mut steps = [(); 4].map(|()| dice.jumps(|dice| dice.scale(10.0, 4096.0)));
    Case::new(dice, move |t| steps.iter_mut().map(|step| step(t)).sum())
}

/// A cache of kernels by shape: new shapes come at random, and ever more rarely.
fn popular_keys(dice: &mut Dice) -> Case {
    let (hourly, power) = (dice.scale(20.0, 2000.0), dice.between(0.2, 0.5));
    let mut keys = dice.events(1.0);
    Case::new(dice, move |t| keys(hourly * (t / HOUR).powf(power)))
}

fn slow_collector(dice: &mut Dice) -> Case {
    let (period, rate) = (dice.between(8.0, 20.0) * MINUTE, dice.scale(2.0, 120.0));
    Case::new(dice, move |t| rate * (t % period))
}

fn warm_up_by_work(dice: &mut Dice) -> Case {
    let (size, tau) = (
        dice.scale(100.0, 30_000.0),
        dice.between(1.0, 15.0) * MINUTE,
    );
    Case::by_work(dice, move |work| size * fill(work, tau))
}

fn logarithmic_cache_by_work(dice: &mut Dice) -> Case {
    let (size, tau) = (dice.scale(10.0, 1000.0), dice.scale(10.0, 10.0 * MINUTE));
    Case::by_work(dice, move |work| size * (work / tau).ln_1p())
}

/// Compiling its kernels is most of the work, so by CPU time it looks straight.
fn compiling_cache(dice: &mut Dice) -> Case {
    let (size, tau) = (dice.scale(100.0, 3000.0), dice.between(1.0, 15.0) * MINUTE);
    Case {
        cpu: Some(Box::new(move |t| 0.5 * tau * fill(t, tau) + 0.01 * t)),
        ..Case::new(dice, move |t| size * fill(t, tau))
    }
}
