//! Rates and forecasts.

use super::assert_near;
use super::synthetic::{Dice, GIB, ramp};
use crate::analysis::verdict::{DAY, Growth, HOUR, MINUTE, Trend, time_to_exhaustion};

const MB: f64 = 1e6;

/// The growth after each sample.
fn follow(interval: f64, end: f64, mut curve: impl FnMut(f64) -> f64) -> Vec<(f64, Growth)> {
    let mut trend = Trend::default();
    let times = (0..).map(|index| f64::from(index) * interval);
    let observe = |at| {
        trend.observe(at, curve(at));
        (at, trend.growth())
    };
    times.take_while(|&at| at <= end).map(observe).collect()
}

/// Asserts the rate at every sample from `from` on.
#[track_caller]
fn assert_rate(growths: &[(f64, Growth)], from: f64, rate: f64, share: f64) {
    let later: Vec<_> = growths.iter().filter(|(at, _)| *at >= from).collect();
    assert!(!later.is_empty());
    for (at, growth) in later {
        let error = (growth.per_second - rate).abs();
        assert!(error <= share * rate, "{growth:?} at {at}, not {rate}");
    }
}

#[test]
fn a_fast_leak_has_its_rate_after_half_a_minute() {
    for interval in [1.0, 5.0] {
        let mut noise = Dice::new(1);
        let curve = |t: f64| 300.0 * MB * ramp(t, 0.5) + MB * (t + noise.between(0.0, 1.0));
        assert_rate(&follow(interval, 10.0 * MINUTE, curve), 35.0, MB, 0.15);
    }
}

#[test]
fn a_drift_shows_through_a_collectors_sawtooth() {
    let mut noise = Dice::new(2);
    let curve = |t: f64| 1000.0 * t + MB * (t % 20.0 + noise.between(0.0, 2.0));
    assert_rate(&follow(5.0, 6.0 * HOUR, curve), 3.0 * HOUR, 1000.0, 0.2);
}

#[test]
fn bursts_are_averaged() {
    let curve = |t: f64| MB * ((t / 180.0).floor() * 60.0 + (t % 180.0).min(60.0));
    assert_rate(&follow(5.0, 2.0 * HOUR, curve), HOUR, MB / 3.0, 0.2);
}

#[test]
fn a_flood_takes_over_from_a_drift() {
    let curve = |t: f64| 1000.0 * t + MB * (t - 3.0 * HOUR).max(0.0);
    let growths = follow(5.0, 3.2 * HOUR, curve);
    assert_rate(&growths, 3.0 * HOUR + 40.0, MB, 0.2);
}

#[test]
fn a_step_is_no_growth_and_nor_is_growth_that_stopped() {
    assert_rate(
        &follow(5.0, HOUR, |t| GIB * ramp(t - 600.0, 8.0)),
        0.0,
        0.0,
        0.0,
    );
    for length in [2.0 * MINUTE, 2.0 * HOUR] {
        let growths = follow(5.0, length + HOUR, |t| GIB * ramp(t, length));
        assert_rate(&growths, length + MINUTE, 0.0, 0.0);
    }
}

#[test]
fn the_forecast_at_half_time_is_close() {
    for seed in 0..30 {
        let mut dice = Dice::new(seed);
        let (life, start) = (dice.scale(90.0, 2.0 * HOUR), dice.between(0.0, GIB));
        let (rate, chunk) = (GIB / life, dice.scale(4096.0, 4.0 * MB));
        let used = |t: f64| start * ramp(t, 2.0) + (rate * t / chunk).floor() * chunk;
        let &(at, growth) = follow(5.0, life / 2.0, used).last().unwrap();
        let left = time_to_exhaustion(start + GIB - used(at), growth);
        assert_near(left.unwrap(), life - at, 0.1);
    }
}

#[test]
fn a_prompt_cache_has_a_forecast_only_if_a_limit_is_near() {
    let used = |t: f64| 17.0 * MB * (t / 2.0).floor().min(470.0);
    let growths = follow(5.0, HOUR, used);
    let last_forecast = |limit: f64| {
        let in_sight = |&&(at, growth): &&_| time_to_exhaustion(limit - used(at), growth).is_some();
        growths.iter().rfind(in_sight).map(|(at, _)| *at)
    };
    assert_eq!(last_forecast(256.0 * GIB), None);
    assert_near(last_forecast(9.0 * GIB).unwrap(), 940.0, 0.1);
}

#[test]
fn a_forecast_stays_within_what_was_seen() {
    let growth = |per_second, span| Growth { per_second, span };
    assert_eq!(time_to_exhaustion(600.0, growth(1.0, MINUTE)), Some(600.0));
    assert_eq!(time_to_exhaustion(-5.0, growth(1.0, MINUTE)), Some(0.0));
    assert_eq!(time_to_exhaustion(HOUR, growth(1.0, MINUTE)), None);
    assert_eq!(time_to_exhaustion(8.0 * DAY, growth(1.0, 8.0 * DAY)), None);
    assert_eq!(time_to_exhaustion(0.0, Growth::default()), None);
    assert_eq!(time_to_exhaustion(f64::NAN, growth(1.0, MINUTE)), None);
}
