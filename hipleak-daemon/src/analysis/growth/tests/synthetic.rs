//! The parts that synthetic histories are made of.

use std::f64::consts::TAU;

use crate::analysis::thresholds::{HOUR, MINUTE};
use crate::model::Unit;

pub const GIB: f64 = 1024.0 * 1024.0 * 1024.0;

/// A level as a function of the process's age. It is asked in order of time.
pub type Curve = Box<dyn FnMut(f64) -> f64>;

/// A seeded source of parameters.
pub struct Dice(fastrand::Rng);

impl Dice {
    pub fn new(seed: u64) -> Self {
        Self(fastrand::Rng::with_seed(seed))
    }

    pub fn fork(&mut self) -> Self {
        Self(self.0.fork())
    }

    pub fn between(&mut self, low: f64, high: f64) -> f64 {
        low + (high - low) * self.0.f64()
    }

    /// Every order of magnitude is as likely.
    pub fn scale(&mut self, low: f64, high: f64) -> f64 {
        self.between(low.ln(), high.ln()).exp()
    }

    pub fn exponential(&mut self, mean: f64) -> f64 {
        -mean * (1.0 - self.0.f64()).ln()
    }

    pub fn normal(&mut self) -> f64 {
        self.exponential(2.0).sqrt() * self.between(0.0, TAU).cos()
    }

    pub fn pick(&mut self, choices: &[f64]) -> f64 {
        choices[self.0.usize(..choices.len())]
    }

    /// A runtime's own pool, full within a minute, plus the work in flight.
    pub fn warm_pool(&mut self) -> impl FnMut(f64) -> f64 + use<> {
        let (size, tau) = (self.scale(64.0, 8192.0), self.between(2.0, 20.0));
        let (in_flight, mut dice) = (self.between(0.0, 60.0), self.fork());
        move |t| size * fill(t, tau) + dice.between(0.0, in_flight)
    }

    /// Weights load for minutes, then a caching allocator settles.
    pub fn model(&mut self) -> impl Fn(f64) -> f64 + use<> {
        let (weights, loading) = (self.between(8.0, 140.0), self.between(0.5, 15.0) * MINUTE);
        let (cache, tau) = (self.between(0.5, 12.0), self.between(2.0, 20.0) * MINUTE);
        move |t| GIB * (weights * ramp(t, loading) + cache * fill(t - loading, tau))
    }

    /// The seconds worked so far by a server whose busy and idle spells have these means.
    pub fn work(&mut self, busy: f64, idle: f64) -> impl FnMut(f64) -> f64 + use<> {
        let mut dice = self.fork();
        let (mut worked, mut start, mut end) = (0.0, 0.0, dice.exponential(busy));
        move |t| {
            while end < t {
                worked += end - start;
                start = end + dice.exponential(idle);
                end = start + dice.exponential(busy);
            }
            worked + (t - start).max(0.0)
        }
    }

    /// The number of random events so far, `apart` seconds apart on average.
    pub fn events(&mut self, apart: f64) -> impl FnMut(f64) -> f64 + use<> {
        let mut dice = self.fork();
        let (mut count, mut next) = (0.0, dice.exponential(apart));
        move |t| {
            while next <= t {
                count += 1.0;
                next += dice.exponential(apart);
            }
            count
        }
    }

    /// One to four jumps within twelve hours, all kept.
    pub fn jumps(&mut self, mut size: impl FnMut(&mut Self) -> f64) -> Curve {
        let jumps: Vec<_> = (0..self.0.usize(1..=4))
            .map(|_| (self.between(0.0, 12.0 * HOUR), size(self)))
            .collect();
        Box::new(move |t| jumps.iter().filter(|j| j.0 <= t).map(|j| j.1).sum())
    }

    /// The work done so far at a rate that halves or doubles within minutes.
    fn wandering_work(&mut self) -> impl FnMut(f64) -> f64 + use<> {
        let (mut level, mut worked, mut last) = (self.walk(3.6, 4.0 * MINUTE), 0.0, 0.0);
        move |t| {
            worked += (t - last) * level(t).exp();
            last = t;
            worked
        }
    }

    /// A random walk that moves by about `hourly` in an hour, and is drawn back within `memory`.
    pub fn walk(&mut self, hourly: f64, memory: f64) -> impl FnMut(f64) -> f64 + use<> {
        let (mut dice, mut level, mut last) = (self.fork(), 0.0, 0.0);
        move |t| {
            level *= (-(t - last) / memory).exp();
            level += hourly * ((t - last) / HOUR).sqrt() * dice.normal();
            last = t;
            level
        }
    }
}

/// A number from the environment, for runs that are larger than the tests'.
pub fn setting(name: &str, default: u64) -> u64 {
    std::env::var(name).map_or(default, |text| text.parse().expect("a whole number"))
}

/// From 0 towards 1, ever more slowly.
pub fn fill(t: f64, tau: f64) -> f64 {
    1.0 - (-t.max(0.0) / tau).exp()
}

/// From 0 to 1 in a straight line.
pub fn ramp(t: f64, length: f64) -> f64 {
    (t / length).clamp(0.0, 1.0)
}

/// One synthetic process.
pub struct Case {
    pub curve: Curve,
    /// Its CPU time, where that is known.
    pub cpu: Option<Curve>,
    pub unit: Unit,
    pub interval: f64,
    /// The share of the time that is lost to outages of ten minutes or so.
    pub outages: f64,
    /// When its leak starts, if it has one.
    pub onset: Option<f64>,
    /// The end of the history. A leak must be called by then.
    pub end: f64,
}

impl Case {
    /// Twelve healthy hours of exactly this curve.
    pub fn bare(dice: &mut Dice, unit: Unit, curve: impl FnMut(f64) -> f64 + 'static) -> Self {
        Self {
            curve: Box::new(curve),
            cpu: None,
            unit,
            interval: dice.pick(&[10.0, 15.0, 30.0]),
            outages: 0.0,
            onset: None,
            end: 12.0 * HOUR,
        }
    }

    /// Twelve healthy hours of these objects on top of a warm pool.
    pub fn new(dice: &mut Dice, mut curve: impl FnMut(f64) -> f64 + 'static) -> Self {
        let mut pool = dice.warm_pool();
        Self::bare(dice, Unit::Objects, move |t| pool(t) + curve(t))
    }

    /// Twelve healthy hours of objects that follow the work done, under a load that wanders.
    /// The work is in seconds at the usual load.
    pub fn by_work(dice: &mut Dice, mut curve: impl FnMut(f64) -> f64 + 'static) -> Self {
        let (seed, idle) = (dice.0.u64(..), dice.between(0.0, 0.5));
        let [mut work, mut busy] = [(); 2].map(|()| Dice::new(seed).wandering_work());
        Self {
            cpu: Some(Box::new(move |t| busy(t) + idle * t)),
            ..Self::bare(dice, Unit::Objects, move |t| curve(work(t)))
        }
    }

    pub fn leaks(self, onset: f64, within: f64) -> Self {
        Self {
            onset: Some(onset),
            end: onset + within,
            ..self
        }
    }

    pub fn every(self, interval: f64) -> Self {
        Self { interval, ..self }
    }
}
